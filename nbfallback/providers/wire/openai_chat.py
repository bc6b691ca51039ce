"""Chat Completions, the protocol of OpenAI, Mistral and the many compatible servers."""

from collections.abc import Sequence
from typing import Any

import msgspec

from nbfallback.errors import ErrorKind, ModelError
from nbfallback.messages import (
    Document,
    FinishReason,
    Json,
    Media,
    Message,
    Reasoning,
    Request,
    Response,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from nbfallback.providers.failures import failure_in_stream
from nbfallback.providers.families import Maker
from nbfallback.providers.presets import Dialect
from nbfallback.providers.settings import Effort, Settings
from nbfallback.providers.wire import schemas
from nbfallback.providers.wire.chat_calls import CallJoiner, rejected_call
from nbfallback.providers.wire.reader import (
    BilledUsage,
    Count,
    EventData,
    Reader,
    TokenDetails,
    WireStruct,
)
from nbfallback.providers.wire.writer import Writer, data_url, encode, file_name, without_nones


class RequestWriter(Writer):
    history_field = "messages"
    path = "/chat/completions"

    def __init__(self, spec: str, model: str, settings: Settings, dialect: Dialect, maker: Maker | None = None) -> None:
        super().__init__(spec, model, settings, dialect, maker)
        self.call_id_pattern = r"[A-Za-z0-9]{9}" if dialect.mistral_history else r"[A-Za-z0-9_-]{1,40}"
        self.roles_must_alternate = dialect.mistral_history

    @property
    def marks_cache(self) -> bool:
        mark = self.dialect.cache_mark
        is_understood = mark == "cache_control" or (mark is not None and self.family.maker == "openai")
        return self.family.cache_breakpoints and is_understood

    @property
    def server_efforts(self) -> tuple[Effort, ...]:
        can_turn_off = self.family.thinking_off == "disabled"  # this protocol has no word for Claude's other way
        return tuple(effort for effort in self.dialect.efforts if effort != "none" or can_turn_off)

    @property
    def takes_pdf(self) -> bool:
        return self.dialect.documents != "never" and (self.family.reads_pdf or self.dialect.converts_documents)

    def options(self, request: Request) -> Json:
        settings, dialect, effort = self.settings, self.dialect, self.effort
        tools = [{"type": "function", "function": msgspec.structs.asdict(tool)} for tool in request.tools]
        sampling = self.sampling(reasons=self.reasons)
        if dialect.greedy_needs_top_p and sampling.get("temperature") == 0:
            sampling["top_p"] = 1
        spares_write = dialect.cache_mark == "prompt_cache_breakpoint" and self.cache_plan(request).unused_tail
        return {
            "model": self.model,
            "stream": True,
            "stream_options": {"include_usage": True} if dialect.asks_for_usage else None,
            "tools": tools or None,
            "response_format": self._format(request),
            dialect.limit_field: settings.max_tokens,
            dialect.seed_field: settings.seed,
            "stop": settings.stop if settings.stop and self.family.takes_stop else None,
            **sampling,
            "reasoning": {"effort": effort} if effort and dialect.nested_effort else None,
            "reasoning_effort": None if dialect.nested_effort else effort,
            "prompt_cache_options": {"mode": "explicit"} if spares_write else None,
        }

    def _format(self, request: Request) -> Json | None:
        output, support = self.enforced_output(request), self.dialect.schema
        if not output or not schemas.is_object(output) or support == "never" or (request.tools and support != "always"):
            return None
        if support == "json_mode":
            return {"type": "json_object"}
        return {"type": "json_schema", "json_schema": schemas.openai_format(output)}

    def preamble(self, request: Request) -> list[Json]:
        # A server that enforces a schema as a grammar never shows it to the model.
        sees_schema = self.dialect.schema == "always" and self.family.maker == "openai" and self._format(request)
        system = request.system if sees_schema else schemas.system_with_schema(request)
        if not system:
            return []
        message = {"role": "system", "content": system}
        if self.cache_plan(request).system:
            self.mark_cache(message)
        return [message]

    def mark_cache(self, item: Json) -> None:
        content = item["content"]
        if item["role"] == "assistant" or not content:
            return
        if isinstance(content, str):
            content = item["content"] = [{"type": "text", "text": content}]
        is_anthropics = self.dialect.cache_mark == "cache_control"
        content[-1][self.dialect.cache_mark] = {"type": "ephemeral"} if is_anthropics else {"mode": "explicit"}

    def user(self, parts: Sequence[Text | Media]) -> Json:
        texts = [part.text for part in parts if isinstance(part, Text)]
        if len(texts) == len(parts):
            return {"role": "user", "content": "\n\n".join(texts)}
        return {"role": "user", "content": [*map(self._content, parts)]}

    def _content(self, part: Text | Media) -> Json:
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        if not isinstance(part, Document):
            return {"type": "image_url", "image_url": {"url": data_url(part)}}
        if self.dialect.documents == "document_url":
            return {"type": "document_url", "document_url": data_url(part), "document_name": file_name(part)}
        return {"type": "file", "file": {"filename": file_name(part), "file_data": data_url(part)}}

    def assistant(self, turn: Message, results: Sequence[ToolResult]) -> list[Json]:
        message: Json = {"role": "assistant", "content": turn.text or None}
        if results:
            message["tool_calls"] = [_past_call(call) for call in turn.tool_calls]
            if self.dialect.needs_reasoning:
                message["reasoning_content"] = ""
        for part in turn.parts:
            if isinstance(part, Reasoning) and part.opaque:  # reasoning goes back in the field that it came in
                if "details" in part.opaque:
                    message["reasoning_details"] = part.opaque["details"]
                elif part.opaque.get("field") == "thinking":
                    thought = {"type": "thinking", "thinking": [{"type": "text", "text": part.text}]}
                    text = [{"type": "text", "text": turn.text}] if turn.text else []
                    message["content"] = [without_nones({**thought, "signature": part.opaque.get("signature")}), *text]
                elif part.opaque.get("field") == "reasoning":
                    if results and self.dialect.takes_reasoning:
                        message["reasoning"] = part.text
                elif part.opaque.get("field") and (results or self.dialect.needs_reasoning):
                    message["reasoning_content"] = part.text
        return [message, *({"role": "tool", "tool_call_id": r.call_id, "content": r.content} for r in results)]


def _past_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    extras = call.opaque.get("extras", {}) if call.opaque else {}
    return {**extras, "id": call.id, "type": "function", "function": function}


class _Content(WireStruct):
    """Mistral's content may be a list of these."""

    text: str | None = None
    thinking: "str | list[_Content] | None" = None
    signature: str | None = None


class _Delta(WireStruct):
    content: str | list[_Content] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[Json] | None = None
    function_call: Json | None = None
    annotations: Any = None


class _Choice(WireStruct):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _Usage(BilledUsage):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    total_tokens: Count = None
    prompt_cache_hit_tokens: Count = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None


class _Groq(WireStruct):
    usage: _Usage | None = None
    error: str | None = None


class _Chunk(EventData):
    object: str | None = None
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: _Groq | None = None
    citations: Any = None
    """Perplexity repeats its list of URLs in each chunk."""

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
_DETAIL_TEXT_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary"}


class ReplyReader(Reader):
    decoder = msgspec.json.Decoder(_Chunk)

    def __init__(self) -> None:
        super().__init__()
        self._refused = False
        self._calls = CallJoiner(self.reply)
        self._details: list[tuple[Json, list[str]]] = []
        self._listed_urls: list[Any] = []
        self._rejected_call: ToolCall | None = None

    def read(self, event: _Chunk) -> None:
        self.served_model = event.model or self.served_model
        if event.usage:
            self._read_usage(event.usage)
        elif event.x_groq and event.x_groq.usage:
            self._read_usage(event.x_groq.usage)
        if isinstance(event.citations, list):
            self._listed_urls = event.citations
        if event.x_groq and event.x_groq.error:
            self.fail(f"The reply was stopped early: {event.x_groq.error}", "server")
        for choice in event.choices or ():
            if not choice.index:  # only the first choice is the reply
                self._read_choice(choice)

    def _read_choice(self, choice: _Choice) -> None:
        if choice.delta:
            self._read_delta(choice.delta)
        elif choice.message and not self.reply.blocks:  # the server ignored `stream`
            self._read_delta(choice.message)
        reason = choice.finish_reason
        if choice.error:
            self.failure = failure_in_stream(encode(choice.error))
        elif reason in _FAILED:
            self.fail(f"The reply ended with the finish reason {reason!r}.", _FAILED[reason])
        elif reason and reason != "null":
            self._finish(_CUT_SHORT.get(reason.lower()), closed=False)

    def read_refusal(self, body: bytes) -> None:
        self._rejected_call = rejected_call(body)

    def response_with_rejected_call(self, spec: str, error: ModelError) -> Response | None:
        if self._rejected_call is None:
            return None
        call = msgspec.structs.replace(self._rejected_call, rejected=error.message)
        message = Message("assistant", (*self.reply.parts(cut_short=False), call), origin=spec)
        return Response(message, "tool_calls", spec, self.served_model, error.usage, error.cost)

    def read_done(self) -> None:
        self._finish(None, closed=True)

    def _finish(self, reason: FinishReason | None, *, closed: bool) -> None:
        if self._refused:
            reason = "filtered"
        self.finish_with(reason or self.finish or "stop", closed=closed)

    def _read_usage(self, usage: _Usage) -> None:
        if usage.prompt_tokens is None and usage.completion_tokens is None:
            return
        prompt = usage.prompt_tokens_details or TokenDetails()
        completion = usage.completion_tokens_details or TokenDetails()
        input_tokens, output_tokens = usage.prompt_tokens or 0, usage.completion_tokens or 0
        # xAI and Google leave reasoning out of `completion_tokens`, and count it only in the total.
        left_out = max((usage.total_tokens or 0) - input_tokens - output_tokens, 0) if input_tokens else 0
        self.billed = usage.billed
        self.usage = Usage(
            input_tokens=input_tokens,
            output_tokens=output_tokens + left_out,
            cache_read_tokens=prompt.cached_tokens or usage.prompt_cache_hit_tokens or 0,
            cache_write_tokens=prompt.cache_write_tokens or 0,
            reasoning_tokens=completion.reasoning_tokens or left_out,
        )

    def _read_delta(self, delta: _Delta) -> None:
        reply = self.reply
        thought = delta.reasoning_content or delta.reasoning
        if thought:
            reply.block(Reasoning, 0).opaque["field"] = "reasoning_content" if delta.reasoning_content else "reasoning"
            reply.add_text(0, thought, Reasoning)
        if delta.reasoning_details:
            self._read_details(delta.reasoning_details, already_streamed=bool(thought))
        if isinstance(delta.content, list):
            self._read_content(delta.content)
        else:
            reply.add_text(0, delta.content)
        if delta.refusal:
            self._refused = True
            reply.add_text(0, delta.refusal)
        for fields in delta.tool_calls or ():
            self._calls.add(fields)
        if delta.function_call:
            self._calls.add({"function": delta.function_call})
        for annotation in delta.annotations if isinstance(delta.annotations, list) else ():
            match annotation:
                case {"url_citation": dict(page)}:
                    reply.add_citation(0, page.get("url"), page.get("title"))

    def _read_content(self, chunks: list[_Content]) -> None:
        for chunk in chunks:
            if chunk.thinking is not None:
                opaque = self.reply.block(Reasoning, 0).opaque
                opaque.update(without_nones({"field": "thinking", "signature": chunk.signature}))
                thought = chunk.thinking
                if isinstance(thought, list):
                    thought = "".join(piece.text or "" for piece in thought)
                self.reply.add_text(0, thought, Reasoning)
            self.reply.add_text(0, chunk.text)

    def _read_details(self, pieces: list[Json], *, already_streamed: bool) -> None:
        """OpenRouter streams each signed block in pieces, and wants it back whole."""
        self.reply.block(Reasoning, 0)  # the reasoning comes before the answer, even if it is empty
        for piece in pieces:
            field = _DETAIL_TEXT_FIELDS.get(str(piece.get("type")), "")
            text = str(piece.get(field) or "")
            kept = [value for name, value in piece.items() if name not in ("type", "format")]
            self.reply.count_size(sum(len(str(value)) for value in kept))
            if not already_streamed:
                self.reply.add_text(0, text, Reasoning)
            last = self._details[-1][0] if self._details else {}
            continues_last = last.get("type") == piece.get("type") and last.get("index") == piece.get("index")
            if not (field and continues_last):
                self.reply.count_size(100)
                self._details.append((without_nones(piece), []))
            detail, texts = self._details[-1]
            detail.update({name: value for name, value in piece.items() if value})
            texts.append(text)

    def response(self, spec: str, cost: float | None) -> Response:
        for detail, texts in self._details:
            if field := _DETAIL_TEXT_FIELDS.get(str(detail.get("type"))):
                detail[field] = "".join(texts)
            self.reply.block(Reasoning, 0).opaque.setdefault("details", []).append(detail)
        for url in self._listed_urls:
            self.reply.add_citation(0, url, None)
        return super().response(spec, cost)
