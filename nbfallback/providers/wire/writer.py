"""Writing a request, as far as every protocol does it alike.

A history may hold turns that other models wrote, so each turn is first made valid for the model that will read it.
The same history always gives the same request. Each turn is encoded once and cached on its `Message`, so a step
of a long run costs only a join.
"""

import json
import re
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Sequence
from hashlib import blake2b
from itertools import zip_longest
from typing import Any, Literal

import msgspec

from nbfallback.errors import ModelError, UsageError
from nbfallback.messages import (
    UNKNOWN_OUTCOME,
    Document,
    Image,
    Json,
    Media,
    Message,
    OutputSpec,
    Part,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
)
from nbfallback.providers.families import Maker, family_of, nearest_effort
from nbfallback.providers.presets import Dialect
from nbfallback.providers.settings import EFFORTS, Effort, Settings
from nbfallback.providers.wire.caching import CachePlan, plan_caching
from nbfallback.providers.wire.reader import parse_arguments
from nbfallback.providers.wire.schemas import is_within_limits, safe_name
from nbfallback.text import well_formed

NO_REPLY = Message("assistant", (Text("(no reply)"),))
PDF = "application/pdf"

Feature = Literal["summaries", "reasoning", "sampling", "schema", "caching", "images", "documents"]
_REFUSALS: dict[Feature, str] = {
    "summaries": r"reasoning[ .]summar",  # OpenAI keeps them from organisations that it has not verified
    "reasoning": r"^\W*reasoning_effort\W* (is not|must be)|does not support thinking"
    r"|encrypted content is not supported"
    r"|(unsupported parameter|unrecognized request argument supplied): \W?reasoning[._]effort",
    "sampling": r"unsupported (parameter|value): \W?(temperature|top_p)|(temperature|top_p)\W? is deprecated",
    "schema": r"schema is too complex|grammar is too large|too many (optional )?parameters|output_config\.format"
    r"|invalid schema for response_format|json_schema\W? is not supported|too many states for serving",
    "caching": r"cache_control|prompt_cache|prompt caching",
    "images": r"image input is not|support (image|multimodal|vision)|not a multimodal model|content must be a string"
    r"|unknown variant \W?image_url|missing data required for image",
    "documents": r"input_file\W? is not supported|unsupported content\[\]\.type|unknown variant \W?(file|document)",
}
"""How servers word their refusal of something that a request can do without."""


class _EncodedTurn(msgspec.Struct):
    """An assistant turn and its tool results, with what their encoding depends on."""

    position: int
    following: Message | None
    call_ids: list[str]
    data: bytes


class Writer(ABC):
    history_field: str
    path: str
    call_id_pattern = r"[A-Za-z0-9_-]{1,64}"
    roles_must_alternate = False
    """A user turn can't follow tool results directly."""

    def __init__(self, spec: str, model: str, settings: Settings, dialect: Dialect, maker: Maker | None = None) -> None:
        self.spec, self.model, self.settings, self.dialect = spec, model, settings, dialect
        self.family = family_of(model, maker)
        self.refused: frozenset[Feature] = frozenset()
        """What the server has refused. A name does not always tell a model's family, as with an Azure deployment."""

    @abstractmethod
    def options(self, request: Request) -> Json:
        """Every field of the body but the history. Those that are None are left out."""

    @abstractmethod
    def user(self, parts: Sequence[Text | Media]) -> Json: ...

    @abstractmethod
    def assistant(self, turn: Message, results: Sequence[ToolResult]) -> list[Json]:
        """An assistant turn that is valid for this model, followed by the results of its calls."""

    def preamble(self, request: Request) -> list[Json]:
        """What goes into the history ahead of its first turn."""
        return []

    def headers(self, request: Request, given: dict[str, str]) -> dict[str, str]:
        """The endpoint's headers, with any that the protocol adds."""
        return given

    def ended(self, turn: Message) -> Message:
        """An assistant turn that a prompt follows, without what is valid only while a turn goes on."""
        return turn

    def mark_cache(self, item: Json) -> None:
        """Mark an item of the history as the end of a prefix to cache."""
        return

    @property
    def marks_cache(self) -> bool:
        return False

    @property
    def server_efforts(self) -> tuple[Effort, ...]:
        return EFFORTS

    @property
    def takes_pdf(self) -> bool:
        return self.family.reads_pdf

    @property
    def result_media_types(self) -> tuple[str, ...]:
        """What goes inside a tool's result. Other media follow the results, as a user's turn."""
        return ()

    @property
    def effort(self) -> Effort | None:
        """The nearest to the user's reasoning effort that the model and its server both take."""
        wanted = self.settings.reasoning_effort
        if wanted is None or "reasoning" in self.refused:
            return None
        return nearest_effort(wanted, tuple(level for level in self.family.efforts if level in self.server_efforts))

    @property
    def reasons(self) -> bool:
        return self.family.reasons_by_default if self.effort is None else self.effort != "none"

    def sampling(self, *, reasons: bool) -> Json:
        """Those of `temperature` and `top_p` that the user gave and the model takes."""
        when, temperature = self.family.sampling, self.settings.temperature
        if when == "never" or (when == "without_reasoning" and reasons) or "sampling" in self.refused:
            return {}
        if self.family.temperature_alone and temperature is not None:
            return {"temperature": min(temperature, 1.0)}
        return without_nones({"temperature": temperature, "top_p": self.settings.top_p})

    @property
    def provider_tools(self) -> bool:
        """Whether the user has turned on any of the provider's own tools, such as its web search."""
        return bool((self.settings.extra_body or {}).get("tools"))

    def enforced_output(self, request: Request) -> OutputSpec | None:
        """The request's output, if the model can be held to its schema."""
        output, when = request.output, self.family.schema
        if output is None or when == "never" or "schema" in self.refused:
            return None
        if when == "without_tools" and (request.tools or self.provider_tools):
            return None
        return output if is_within_limits(output.schema, self.family) else None

    def cache_plan(self, request: Request) -> CachePlan:
        is_left_to_user = not {"cache_control", "prompt_cache_options"}.isdisjoint(self.settings.extra_body or ())
        if not self.marks_cache or is_left_to_user or "caching" in self.refused:
            return CachePlan()
        return plan_caching(request)

    def note_refusal(self, error: ModelError) -> bool:
        """If the error names something that requests can do without, they do so from now on."""
        named = {feature for feature, words in _REFUSALS.items() if re.search(words, error.message, re.IGNORECASE)}
        if error.kind != "bad_request":
            named &= {"images", "documents"}  # llama.cpp refuses them with a 500, and OpenRouter with a 404
        self.refused |= named
        return bool(named)

    def check_request(self, request: Request) -> None:
        """Refuse media in a prompt that the model can't take. Those in a tool's result are described to it instead."""
        for part in (part for turn in request.messages if turn.role == "user" for part in turn.parts):
            if isinstance(part, Media) and not self._takes(part):
                if isinstance(part, Image) and self.family.image_types:
                    advice = f"Convert it to one of: {', '.join(self.family.image_types)}."
                elif isinstance(part, Image):
                    advice = "It reads only text. Use a model that reads images."
                else:
                    advice = "Send its text, or use a model that reads PDFs, as OpenAI's, Claude and Gemini do."
                raise UsageError(f"{self.spec} can't take {_described(part)}. {advice}")

    def _takes(self, media: Media) -> bool:
        if isinstance(media, Document):
            return media.media_type == PDF and self.takes_pdf
        return self.family.image_types is None or media.media_type in self.family.image_types

    def body(self, request: Request) -> bytes:
        options = encode(_merged(without_nones(self.options(request)), self.settings.extra_body or {}))
        history = b",".join([*map(encode, self.preamble(request)), *self._history(request)])
        # The history is already bytes, so it is spliced in as the first field of the options' object.
        rest = b"}" if options == b"{}" else b"," + options[1:]
        return b'{"%b":[%b]%b' % (self.history_field.encode(), history, rest)

    def _history(self, request: Request) -> list[bytes]:
        messages = request.messages
        key = f"{self.spec} {type(self)} {self.dialect} {self.family.maker} {self.refused}"  # what decides an encoding
        encoded: list[bytes] = []
        used_ids: set[str] = set()
        after_results = False
        plan = self.cache_plan(request)
        before_last_reply, opening = 0, plan.opening
        for position, (turn, following) in enumerate(zip_longest(messages, messages[1:])):
            if turn.role == "assistant":
                before_last_reply = len(encoded)
                assistant = self._encoded_assistant(turn, following, position, used_ids, key)
                encoded.append(assistant.data)
                used_ids.update(assistant.call_ids)
                after_results = bool(assistant.call_ids)
                continue
            if opening and _starts_with(turn, opening):
                data, opening = encode(self._prompt_with_marked_opening(turn, opening)), ""
            else:
                data = self._encoded_user(turn, key)
            if data:
                if after_results and self.roles_must_alternate:
                    encoded += map(encode, self.assistant(NO_REPLY, ()))
                after_results = False
                encoded.append(data)
        if plan.before_last_reply and before_last_reply:
            encoded[before_last_reply - 1] = self._with_cache_mark(encoded[before_last_reply - 1])
        if plan.whole and messages[-1].role != "assistant":
            encoded[-1] = self._with_cache_mark(encoded[-1])
        return encoded

    def _encoded_user(self, turn: Message, key: str) -> bytes:
        """A prompt, or the media that follow a turn of results. It is empty if there are none."""
        if key not in turn.encodings:
            if turn.role == "user":
                parts = _sendable(turn.parts) or [Text("(empty message)")]
            else:
                parts = self._media_after_results(turn)
            turn.encodings[key] = encode(self.user(parts)) if parts else b""
        return bytes(turn.encodings[key])

    def _prompt_with_marked_opening(self, turn: Message, opening: str) -> Json:
        item = self.user([Text(opening)])
        self.mark_cache(item)
        first, *others = turn.parts
        assert isinstance(first, Text)
        if parts := _sendable([Text(first.text.removeprefix(opening)), *others]):
            rest = self.user(parts)["content"]
            item["content"] += [{"type": "text", "text": rest}] if isinstance(rest, str) else rest
        return item

    def _with_cache_mark(self, encoded_items: bytes) -> bytes:
        """Marks move with each step, so they are put on a copy and never into a turn's kept encoding."""
        items = json.loads(b"[%b]" % encoded_items)
        self.mark_cache(items[-1])
        return b",".join(map(encode, items))

    def _media_after_results(self, results: Message) -> list[Text | Media]:
        parts: list[Text | Media] = []
        for result in results.parts:
            if isinstance(result, ToolResult):
                shown = filter(self._can_show, result.media)
                if media := [each for each in shown if each.media_type not in self.result_media_types]:
                    parts += [Text(f"The tool {result.name} returned:"), *media]
        return parts

    def _can_show(self, media: Media) -> bool:
        return self._takes(media) and ("images" if isinstance(media, Image) else "documents") not in self.refused

    def _valid_result(self, result: ToolResult) -> ToolResult:
        """The result with only the media that go inside it, and with a note for each that the model can't take."""
        if not result.media:
            return result
        notes = [
            f"[The tool also returned {_described(each)}, which this model can't take, so it is not shown.]"
            for each in result.media
            if not self._can_show(each)
        ]
        inside = tuple(
            each for each in filter(self._can_show, result.media) if each.media_type in self.result_media_types
        )
        return msgspec.structs.replace(result, content="\n".join(filter(None, [result.content, *notes])), media=inside)

    def _encoded_assistant(
        self, turn: Message, following: Message | None, position: int, used: set[str], key: str
    ) -> _EncodedTurn:
        # One Message may be in several histories, with other results or after other call ids.
        cached: _EncodedTurn | None = turn.encodings.get(key)
        if (
            cached
            and cached.position == position
            and cached.following is following
            and used.isdisjoint(cached.call_ids)
        ):
            return cached
        results = following if following and following.role == "tool" else None
        valid = self._valid_turn(self.ended(turn) if following and not results else turn, position, used)
        items = self.assistant(valid, [*map(self._valid_result, _paired_results(valid.tool_calls, results))])
        call_ids = [call.id for call in valid.tool_calls]
        encoded = turn.encodings[key] = _EncodedTurn(position, following, call_ids, b",".join(map(encode, items)))
        return encoded

    def _valid_turn(self, turn: Message, position: int, used_ids: set[str]) -> Message:
        """The turn without another model's reasoning and signatures, with well-formed calls, and never empty."""
        is_own = turn.origin == self.spec
        parts: list[Part] = []
        ids: set[str] = set()
        for index, part in enumerate(turn.parts):
            if isinstance(part, ToolCall):
                call_id, salt = part.id, f"{position}:{index}"
                while call_id in used_ids or call_id in ids or not re.fullmatch(self.call_id_pattern, call_id):
                    salt += f":{call_id!a}"
                    call_id = blake2b(salt.encode()).hexdigest()[:9]  # nine alphanumerics fit every pattern
                ids.add(call_id)
                arguments = "{}" if part.cut_off or parse_arguments(part.arguments) is None else part.arguments
                name = safe_name(part.name) or "unnamed"
                parts.append(ToolCall(call_id, name, arguments, opaque=part.opaque if is_own else None))
            elif is_own and isinstance(part, Text | Reasoning):
                parts.append(part)
            elif isinstance(part, Text) and part.text:
                parts.append(Text(part.text))
        valid = Message("assistant", tuple(parts), turn.origin)
        # A turn that the server paused may hold nothing but its own tools' blocks.
        has_server_blocks = any(isinstance(part, Reasoning) and "block" in (part.opaque or ()) for part in parts)
        return valid if ids or valid.text.strip() or has_server_blocks else NO_REPLY


def _paired_results(calls: Sequence[ToolCall], results: Message | None) -> list[ToolResult]:
    """One result for each call, matched by position, since a provider's ids may repeat."""
    given = (part for part in results.parts if isinstance(part, ToolResult)) if results else iter(())
    unknown = ToolResult("", "", UNKNOWN_OUTCOME, is_error=True)
    return [msgspec.structs.replace(next(given, unknown), call_id=call.id, name=call.name) for call in calls]


def _sendable(parts: Sequence[Part]) -> list[Text | Media]:
    """Providers refuse blank text."""
    return [part for part in parts if isinstance(part, Media) or (isinstance(part, Text) and part.text.strip())]


def _starts_with(turn: Message, opening: str) -> bool:
    first = turn.parts[0] if turn.parts else None
    return isinstance(first, Text) and first.text.startswith(opening)


def _described(media: Media) -> str:
    if isinstance(media, Image):
        return f"an image ({media.media_type})"
    kind = "a PDF" if media.media_type == PDF else f"a file of the type {media.media_type}"
    return f"{kind} ({media.name})" if media.name else kind


def _merged(body: Json, extra: Json) -> Json:
    """The body with the user's `extra_body` merged into it."""
    for name, value in extra.items():
        if value is None:
            body.pop(name, None)
        elif isinstance(value, dict) and isinstance(body.get(name), dict):
            body[name] = _merged({**body[name]}, value)
        elif name == "tools" and isinstance(value, list | tuple):  # a provider's own tools join the user's
            body[name] = [*body.get(name, ()), *value]
        else:
            body[name] = value
    return body


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return well_formed(json.dumps(value, ensure_ascii=False)).encode()


def without_nones(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def base64(media: Media) -> str:
    return b64encode(media.data).decode()


def data_url(media: Media) -> str:
    return f"data:{media.media_type};base64,{base64(media)}"


def file_name(document: Document) -> str:
    """OpenAI requires a name, and tells a file's type by its ending."""
    name = document.name or "document"
    return name if name.lower().endswith(".pdf") else f"{name}.pdf"
