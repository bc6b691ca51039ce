"""Google's Gemini protocol."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import msgspec

from nbfallback.messages import Json, Media, Message, Reasoning, Request, Text, ToolCall, ToolResult, Usage
from nbfallback.providers.families import Maker
from nbfallback.providers.presets import Dialect
from nbfallback.providers.settings import EFFORTS, THINKING_BUDGETS, Effort, Settings
from nbfallback.providers.wire import schemas
from nbfallback.providers.wire.reader import Count, EventData, Reader, WireStruct, describe_server_tool, parse_arguments
from nbfallback.providers.wire.writer import Writer, base64, without_nones

UNSIGNED = "skip_thought_signature_validator"
"""What Gemini takes in place of a signature on a call that another model made."""
_MIN_THINKING_BUDGET = 128


class RequestWriter(Writer):
    history_field = "contents"
    roles_must_alternate = True

    def __init__(self, spec: str, model: str, settings: Settings, dialect: Dialect, maker: Maker | None = None) -> None:
        super().__init__(spec, model.removeprefix("models/"), settings, dialect, maker)
        self.path = f"/models/{quote(self.model, safe='')}:streamGenerateContent?alt=sse"

    @property
    def server_efforts(self) -> tuple[Effort, ...]:
        return EFFORTS if self.family.maker == "google" else ("minimal", "low", "medium", "high")

    @property
    def result_media_types(self) -> tuple[str, ...]:
        return self.family.result_media_types

    def options(self, request: Request) -> Json:
        settings = self.settings
        output = self.enforced_output(request)
        system = request.system if output else schemas.system_with_schema(request)
        sampling = self.sampling(reasons=self.reasons)
        config = {
            "maxOutputTokens": settings.max_tokens,
            "temperature": sampling.get("temperature"),
            "topP": sampling.get("top_p"),
            "stopSequences": settings.stop or None,
            "seed": settings.seed,
            "thinkingConfig": self._thinking() or None,
            "responseMimeType": "application/json" if output else None,
            "responseJsonSchema": schemas.gemini_schema(output.schema) if output else None,
        }
        tools = [
            {"name": t.name, "description": t.description, "parametersJsonSchema": schemas.gemini_schema(t.parameters)}
            for t in request.tools
        ]
        mixes_tools = tools and self.provider_tools and self.family.schema == "always"  # older models can't
        return {
            "systemInstruction": {"parts": [{"text": system}]} if system else None,
            "tools": [{"functionDeclarations": tools}] if tools else None,
            "toolConfig": {"includeServerSideToolInvocations": True} if mixes_tools else None,
            "generationConfig": without_nones(config) or None,
        }

    def _thinking(self) -> Json:
        effort = self.effort
        thinking: Json = {}
        if effort and not self.family.takes_budget:
            thinking["thinkingLevel"] = effort.upper()
        elif effort and self.settings.reasoning_effort == "none":
            thinking["thinkingBudget"] = 0 if effort == "none" else _MIN_THINKING_BUDGET
        elif effort:
            thinking["thinkingBudget"] = THINKING_BUDGETS[effort]
        if self.reasons:
            thinking["includeThoughts"] = True
        return thinking

    def user(self, parts: Sequence[Text | Media]) -> Json:
        return {"role": "user", "parts": [{"text": p.text} if isinstance(p, Text) else _inline(p) for p in parts]}

    def assistant(self, turn: Message, results: Sequence[ToolResult]) -> list[Json]:
        content: list[Json] = []
        responses: list[Json] = []
        for part in turn.parts:
            opaque = getattr(part, "opaque", None) or {}
            signature = opaque.get("signature")
            if isinstance(part, ToolCall):
                if not responses and turn.origin != self.spec:  # only a turn's first call must be signed
                    signature = UNSIGNED
                # Only ids that Gemini made are sent. It pairs the other calls with their results by name and order.
                function = without_nones({"id": opaque.get("id"), "name": part.name})
                call = {**function, "args": parse_arguments(part.arguments)}
                content.append(without_nones({"functionCall": call, "thoughtSignature": signature}))
                result = results[len(responses)]
                outcome = {"error" if result.is_error else "output": result.content}
                response = {**function, "response": outcome, "parts": [*map(_inline, result.media)] or None}
                responses.append({"functionResponse": without_nones(response)})
            elif "part" in opaque:
                content.append(opaque["part"])
            elif isinstance(part, Reasoning) and signature:
                content.append({"text": part.text, "thought": True, "thoughtSignature": signature})
            elif isinstance(part, Text) and (part.text or signature):
                content.append(without_nones({"text": part.text, "thoughtSignature": signature}))
        model_turn = {"role": "model", "parts": content}
        return [model_turn, {"role": "user", "parts": responses}] if responses else [model_turn]


def _inline(media: Media) -> Json:
    return {"inlineData": {"mimeType": media.media_type, "data": base64(media)}}


class _Call(WireStruct):
    id: str | None = None
    name: str | None = None
    args: Any = None


class _Part(WireStruct, rename="camel", omit_defaults=True):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _Call | None = None
    # The parts of Google's own tools:
    tool_call: Json | None = None
    tool_response: Json | None = None
    executable_code: Json | None = None
    code_execution_result: Json | None = None


class _Content(WireStruct):
    parts: list[_Part] | None = None


class _Source(WireStruct):
    web: Json | None = None


class _Grounding(WireStruct, rename="camel"):
    web_search_queries: list[str] | None = None
    grounding_chunks: list[_Source] | None = None


class _Candidate(WireStruct, rename="camel"):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    grounding_metadata: _Grounding | None = None


class _Usage(WireStruct, rename="camel"):
    prompt_token_count: Count = None
    candidates_token_count: Count = None
    cached_content_token_count: Count = None
    thoughts_token_count: Count = None
    tool_use_prompt_token_count: Count = None


class _Feedback(WireStruct, rename="camel"):
    block_reason: str | None = None


class _Chunk(EventData, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    model_version: str | None = None
    prompt_feedback: _Feedback | None = None


_FILTERED = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "LANGUAGE", "IMAGE_SAFETY")


class ReplyReader(Reader):
    decoder = msgspec.json.Decoder(_Chunk)

    def __init__(self) -> None:
        super().__init__()
        self._key = 0
        """The key of the current block. Neighbouring pieces of text share one."""
        self._counts: dict[str, int] = defaultdict(int)
        self._queries: set[str] = set()

    def read(self, event: _Chunk) -> None:
        self.served_model = event.model_version or self.served_model
        if event.prompt_feedback and event.prompt_feedback.block_reason:
            self.fail(f"The prompt was blocked: {event.prompt_feedback.block_reason}.", "filtered")
        for candidate in event.candidates or ():
            if not candidate.index:  # only the first candidate is the reply
                self._read_candidate(candidate)
        self._read_usage(event.usage_metadata or _Usage())

    def _read_candidate(self, candidate: _Candidate) -> None:
        if candidate.content:
            for part in candidate.content.parts or ():
                self._read_part(part)
        if candidate.grounding_metadata:
            self._read_grounding(candidate.grounding_metadata)
        reason = candidate.finish_reason
        if reason == "STOP":
            self.finish_with("stop", closed=False)
        elif reason in ("MAX_TOKENS", "CONTINUATION"):
            self.finish_with("length", closed=False)
        elif reason in _FILTERED:
            self.finish_with("filtered", closed=False)
        elif reason and reason != "FINISH_REASON_UNSPECIFIED":
            self.fail(f"The reply ended with {reason}. {candidate.finish_message or ''}", "malformed")

    def _read_grounding(self, grounding: _Grounding) -> None:
        """It comes with or after the text that it supports, and may be repeated."""
        if queries := [query for query in grounding.web_search_queries or () if query and query not in self._queries]:
            self._queries.update(queries)
            self.reply.add_server_step("searches", describe_server_tool("web_search", {"queries": queries}), {})
        for source in grounding.grounding_chunks or ():
            if source.web:
                self.reply.add_citation(self._key, source.web.get("uri"), source.web.get("title"))

    def _read_server_part(self, part: _Part) -> None:
        words = "Ran code." if part.executable_code else ""
        if part.tool_call:
            given = part.tool_call.get("args")
            words = describe_server_tool(part.tool_call.get("toolType"), given)
            if isinstance(given, dict) and isinstance(given.get("queries"), list):
                self._queries.update(map(str, given["queries"]))
        self.reply.add_server_step(self._key + 1, words, {"part": msgspec.to_builtins(part)})
        self._key += 2

    def _read_part(self, part: _Part) -> None:
        if part.tool_call or part.tool_response or part.executable_code or part.code_execution_result:
            self._read_server_part(part)
            return
        call, signature = part.function_call, part.thought_signature
        kind = Reasoning if part.thought else Text
        if not call and not signature:
            self.reply.add_text(self._key, part.text, kind)
            return
        # A call or a signed part gets a block of its own, because it must be sent back exactly as it came.
        own_key = self._key + 1
        self._key += 2
        if call:
            block = self.reply.add_call(own_key, call_id=call.id, name=call.name, arguments=call.args)
            block.opaque = without_nones({"id": call.id or None, "signature": signature})
        else:
            self.reply.add_text(own_key, part.text, kind)
            self.reply.block(kind, own_key).opaque = {"signature": signature}
        self.reply.count_size(len(signature or ""))

    def _read_usage(self, new: _Usage) -> None:
        """These are running totals, and an event may leave some out."""
        counts = self._counts
        counts.update({name: count for name, count in msgspec.structs.asdict(new).items() if count})
        if not counts:
            return
        self.usage = Usage(
            input_tokens=counts["prompt_token_count"] + counts["tool_use_prompt_token_count"],
            output_tokens=counts["candidates_token_count"] + counts["thoughts_token_count"],
            cache_read_tokens=counts["cached_content_token_count"],
            reasoning_tokens=counts["thoughts_token_count"],
            web_searches=self._search_count(),
        )

    def _search_count(self) -> int:
        """Before Gemini 3, Google charges for a prompt that searched and not for each query."""
        is_older = (self.served_model or "").startswith(("gemini-1.", "gemini-2."))
        return min(len(self._queries), 1) if is_older else len(self._queries)
