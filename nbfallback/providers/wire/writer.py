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
from typing import Any

import msgspec

from nbfallback.messages import (
    UNKNOWN_OUTCOME,
    Image,
    Json,
    Message,
    Part,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
)
from nbfallback.providers.presets import Dialect
from nbfallback.providers.settings import Settings
from nbfallback.providers.wire.reader import parse_arguments
from nbfallback.providers.wire.schemas import safe_name
from nbfallback.text import well_formed

NO_REPLY = Message("assistant", (Text("(no reply)"),))


class _EncodedTurn(msgspec.Struct):
    """An assistant turn and its tool results, with what their encoding depends on."""

    position: int
    results: Message | None
    call_ids: list[str]
    data: bytes


class Writer(ABC):
    history_field: str
    path: str
    call_id_pattern = r"[A-Za-z0-9_-]{1,64}"
    roles_must_alternate = False
    """A user turn can't follow tool results directly."""

    def __init__(self, spec: str, model: str, settings: Settings, dialect: Dialect) -> None:
        self.spec, self.model, self.settings, self.dialect = spec, model, settings, dialect
        self._cache_key = f"{spec} {self.history_field}"

    @abstractmethod
    def options(self, request: Request) -> Json:
        """Every field of the body but the history. Those that are None are left out."""

    @abstractmethod
    def user(self, parts: Sequence[Text | Image]) -> Json: ...

    @abstractmethod
    def assistant(self, turn: Message, results: Sequence[ToolResult]) -> list[Json]:
        """An assistant turn that is valid for this model, followed by the results of its calls."""

    def preamble(self, request: Request) -> list[Json]:
        """What goes into the history ahead of its first turn."""
        return []

    def headers(self, request: Request, given: dict[str, str]) -> dict[str, str]:
        """The endpoint's headers, with any that the protocol adds."""
        return given

    def body(self, request: Request) -> bytes:
        options = encode(_merged(without_nones(self.options(request)), self.settings.extra_body or {}))
        history = b",".join([*map(encode, self.preamble(request)), *self._history(request.messages)])
        # The history is already bytes, so it is spliced in as the first field of the options' object.
        rest = b"}" if options == b"{}" else b"," + options[1:]
        return b'{"%b":[%b]%b' % (self.history_field.encode(), history, rest)

    def _history(self, messages: Sequence[Message]) -> list[bytes]:
        encoded: list[bytes] = []
        used_ids: set[str] = set()
        after_results = False
        for position, (turn, following) in enumerate(zip_longest(messages, messages[1:])):
            if turn.role == "assistant":
                results = following if following and following.role == "tool" else None
                assistant = self._encoded_assistant(turn, results, position, used_ids)
                encoded.append(assistant.data)
                used_ids.update(assistant.call_ids)
                after_results = bool(assistant.call_ids)
            elif turn.role == "user" or _result_images(turn):
                if after_results and self.roles_must_alternate:
                    encoded += map(encode, self.assistant(NO_REPLY, ()))
                after_results = False
                if self._cache_key not in turn.encodings:
                    turn.encodings[self._cache_key] = encode(self.user(_user_parts(turn)))
                encoded.append(turn.encodings[self._cache_key])
        return encoded

    def _encoded_assistant(self, turn: Message, results: Message | None, position: int, used: set[str]) -> _EncodedTurn:
        # One Message may be in several histories, with other results or after other call ids.
        cached: _EncodedTurn | None = turn.encodings.get(self._cache_key)
        if cached and cached.position == position and cached.results is results and used.isdisjoint(cached.call_ids):
            return cached
        valid = self._valid_turn(turn, position, used)
        items = self.assistant(valid, _paired_results(valid.tool_calls, results))
        encoded = _EncodedTurn(position, results, [call.id for call in valid.tool_calls], b",".join(map(encode, items)))
        turn.encodings[self._cache_key] = encoded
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
        return valid if ids or valid.text.strip() else NO_REPLY


def _paired_results(calls: Sequence[ToolCall], results: Message | None) -> list[ToolResult]:
    """One result for each call, matched by position, since a provider's ids may repeat."""
    given = (part for part in results.parts if isinstance(part, ToolResult)) if results else iter(())
    unknown = ToolResult("", "", UNKNOWN_OUTCOME, is_error=True)
    return [msgspec.structs.replace(next(given, unknown), call_id=call.id, name=call.name) for call in calls]


def _user_parts(turn: Message) -> list[Text | Image]:
    """Providers refuse blank text, and a turn with no parts."""
    parts = [part for part in turn.parts if isinstance(part, Image) or (isinstance(part, Text) and part.text.strip())]
    return parts or _result_images(turn) or [Text("(empty message)")]


def _result_images(turn: Message) -> list[Text | Image]:
    """Not every protocol takes an image inside a tool's result, so such images follow the results as a user's turn."""
    parts: list[Text | Image] = []
    for part in turn.parts:
        if isinstance(part, ToolResult) and part.media:
            parts += [
                Text(f"The tool {part.name} returned:"),
                *(each for each in part.media if isinstance(each, Image)),
            ]
    return parts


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


def base64(image: Image) -> str:
    return b64encode(image.data).decode()


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{base64(image)}"
