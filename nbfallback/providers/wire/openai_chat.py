"""Chat Completions, as OpenAI, Mistral and the many compatible servers speak it."""

from collections.abc import Sequence
from typing import Any

import msgspec

from nbfallback.errors import ErrorKind
from nbfallback.messages import (
    FinishReason,
    Image,
    Json,
    Message,
    Reasoning,
    Request,
    Response,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from nbfallback.providers import schemas
from nbfallback.providers.failures import failure_in_stream
from nbfallback.providers.presets import Dialect
from nbfallback.providers.settings import Settings
from nbfallback.providers.wire import openai_models
from nbfallback.providers.wire.chat_calls import CallJoiner
from nbfallback.providers.wire.reader import Count, Frame, Reader, Shape
from nbfallback.providers.wire.writer import Writer, data_url, encode, present


class RequestWriter(Writer):
    history_field = "messages"
    path = "/chat/completions"

    def __init__(self, spec: str, model: str, settings: Settings, dialect: Dialect) -> None:
        super().__init__(spec, model, settings, dialect)
        self.id_rule = r"[A-Za-z0-9]{9}" if dialect.mistral_history else r"[A-Za-z0-9_-]{1,40}"
        self.alternates = dialect.mistral_history

    def options(self, request: Request) -> Json:
        settings, dialect = self.settings, self.dialect
        effort = openai_models.effort(self.model, settings)
        tools = [{"type": "function", "function": msgspec.structs.asdict(tool)} for tool in request.tools]
        return {
            "model": self.model,
            "stream": True,
            "stream_options": {"include_usage": True} if dialect.asks_for_usage else None,
            "tools": tools or None,
            "response_format": self._format(request),
            dialect.limit_field: settings.max_tokens,
            dialect.seed_field: settings.seed,
            "stop": settings.stop or None,
            **openai_models.sampling(self.model, settings),
            **({"reasoning": effort and {"effort": effort}} if dialect.nested_effort else {"reasoning_effort": effort}),
        }

    def _format(self, request: Request) -> Json | None:
        output, support = request.output, self.dialect.schema
        if not output or not schemas.is_object(output) or support == "never":
            return None
        if request.tools and support != "always":
            return None
        if support == "json_mode":
            return {"type": "json_object"}
        return {"type": "json_schema", "json_schema": schemas.openai_format(output)}

    def preamble(self, request: Request) -> list[Json]:
        # A server that enforces a schema as a grammar never shows it to the model.
        shown = self.dialect.schema == "always" and request.output and schemas.is_object(request.output)
        system = request.system if shown else schemas.system_with_schema(request)
        return [{"role": "system", "content": system}] if system else []

    def user(self, parts: Sequence[Text | Image]) -> Json:
        if len(texts := [part.text for part in parts if isinstance(part, Text)]) == len(parts):
            return {"role": "user", "content": "\n\n".join(texts)}
        content = [
            {"type": "text", "text": part.text}
            if isinstance(part, Text)
            else {"type": "image_url", "image_url": {"url": data_url(part)}}
            for part in parts
        ]
        return {"role": "user", "content": content}

    def assistant(self, turn: Message, results: Sequence[ToolResult]) -> list[Json]:
        message: Json = {"role": "assistant", "content": turn.text or None}
        if results:
            message["tool_calls"] = [_past_call(call) for call in turn.tool_calls]
            if self.dialect.needs_reasoning:
                message["reasoning_content"] = ""
        for part in turn.parts:
            if isinstance(part, Reasoning) and part.opaque:  # it goes back in the form that it came in
                if "details" in part.opaque:
                    message["reasoning_details"] = part.opaque["details"]
                elif part.opaque.get("field") == "thinking":
                    thought = {"type": "thinking", "thinking": [{"type": "text", "text": part.text}]}
                    said = [{"type": "text", "text": turn.text}] if turn.text else []
                    message["content"] = [present({**thought, "signature": part.opaque.get("signature")}), *said]
                elif part.opaque.get("field") and (results or self.dialect.needs_reasoning):
                    message["reasoning_content"] = part.text
        return [message, *({"role": "tool", "tool_call_id": r.call_id, "content": r.content} for r in results)]


def _past_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {**(call.opaque or {}).get("extras", {}), "id": call.id, "type": "function", "function": function}


class _Content(Shape):
    """Mistral's content may be a list of these."""

    text: str | None = None
    thinking: "str | list[_Content] | None" = None
    signature: str | None = None


class _Delta(Shape):
    content: str | list[_Content] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[Json] | None = None
    function_call: Json | None = None


class _Choice(Shape):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _Details(Shape):
    cached_tokens: Count = None
    cache_write_tokens: Count = None
    reasoning_tokens: Count = None


class _Usage(Shape):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    prompt_cache_hit_tokens: Count = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Groq(Shape):
    usage: _Usage | None = None
    error: str | None = None


class _Chunk(Frame):
    object: str | None = None
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: _Groq | None = None

    @property
    def failed(self) -> bool:
        return bool(self.error) or self.object == "error"


_CUT_SHORT: dict[str, FinishReason] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "filtered",
}
_FAILED: dict[str, ErrorKind] = {"error": "server", "abort": "incomplete", "insufficient_system_resource": "overloaded"}
_DETAIL_WORDS = {"reasoning.text": "text", "reasoning.summary": "summary"}


class ReplyReader(Reader):
    decoder = msgspec.json.Decoder(_Chunk)

    def __init__(self) -> None:
        super().__init__()
        self._refused = False
        self._calls = CallJoiner(self.draft)
        self._details: list[tuple[Json, list[str]]] = []

    def read(self, frame: _Chunk) -> None:
        self.served_model = frame.model or self.served_model
        if usage := frame.usage or (frame.x_groq and frame.x_groq.usage):
            self._read_usage(usage)
        if frame.x_groq and frame.x_groq.error:
            self.fail(f"The reply was stopped early: {frame.x_groq.error}", "server")
        for choice in frame.choices or ():
            if choice.index:
                continue
            if delta := choice.delta:
                self._read_delta(delta)
            elif choice.message and not self.draft.blocks:  # the server ignored `stream`
                self._read_delta(choice.message)
            if choice.error:
                self.failure = failure_in_stream(encode(choice.error))
            elif (reason := choice.finish_reason) and reason != "null":
                if reason in _FAILED:
                    self.fail(f"The reply ended with the finish reason {reason!r}.", _FAILED[reason])
                else:
                    self._finish(_CUT_SHORT.get(reason.lower()), closed=False)

    def read_done(self) -> None:
        self._finish(None, closed=True)

    def _finish(self, reason: FinishReason | None, *, closed: bool) -> None:
        self.finish_with("filtered" if self._refused else reason or self.finish or "stop", closed=closed)

    def _read_usage(self, usage: _Usage) -> None:
        if usage.prompt_tokens is None and usage.completion_tokens is None:
            return
        prompt, completion = usage.prompt_tokens_details or _Details(), usage.completion_tokens_details or _Details()
        self.usage = Usage(
            usage.prompt_tokens or 0,
            usage.completion_tokens or 0,
            prompt.cached_tokens or usage.prompt_cache_hit_tokens or 0,
            prompt.cache_write_tokens or 0,
            completion.reasoning_tokens or 0,
        )

    def _read_delta(self, delta: _Delta) -> None:
        draft = self.draft
        if delta.reasoning_content:
            draft.block(Reasoning, 0).opaque["field"] = "reasoning_content"
        if thought := delta.reasoning_content or delta.reasoning:
            draft.reasoning(0, thought)
        if delta.reasoning_details:
            self._read_details(delta.reasoning_details, shown=bool(thought))
        if isinstance(delta.content, list):
            self._read_content(delta.content)
        else:
            draft.text(0, delta.content)
        if delta.refusal:
            self._refused = True
            draft.text(0, delta.refusal)
        for fields in delta.tool_calls or ():
            self._calls.add(fields)
        if delta.function_call:
            self._calls.add({"function": delta.function_call})

    def _read_content(self, chunks: list[_Content]) -> None:
        for chunk in chunks:
            if chunk.thinking is not None:
                opaque = self.draft.block(Reasoning, 0).opaque
                opaque.update(present({"field": "thinking", "signature": chunk.signature}))
                pieces = chunk.thinking
                self.draft.reasoning(0, pieces if isinstance(pieces, str) else "".join(p.text or "" for p in pieces))
            self.draft.text(0, chunk.text)

    def _read_details(self, pieces: list[Json], *, shown: bool) -> None:
        """OpenRouter streams each signed block in pieces, and wants it back whole."""
        self.draft.block(Reasoning, 0)  # it comes before the text, even if it has no words
        for piece in pieces:
            field = _DETAIL_WORDS.get(str(piece.get("type")), "")
            words = str(piece.get(field) or "")
            self.draft.spend(sum(len(str(value)) for name, value in piece.items() if name not in ("type", "format")))
            if not shown:
                self.draft.reasoning(0, words)
            last = self._details[-1][0] if self._details else {}
            if not field or any(last.get(name) != piece.get(name) for name in ("type", "index")):
                self.draft.spend(100)
                self._details.append((present(piece), []))
            detail, wording = self._details[-1]
            detail.update({name: value for name, value in piece.items() if value})
            wording.append(words)

    def response(self, spec: str, cost: float | None) -> Response:
        for detail, wording in self._details:
            if field := _DETAIL_WORDS.get(str(detail.get("type"))):
                detail[field] = "".join(wording)
            self.draft.block(Reasoning, 0).opaque.setdefault("details", []).append(detail)
        return super().response(spec, cost)
