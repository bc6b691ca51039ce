"""Chat Completions, the protocol of OpenAI, Mistral and the many compatible servers."""

from collections.abc import Sequence
from typing import Any

import msgspec

from nbfallback.errors import ErrorKind, ModelError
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
from nbfallback.providers.failures import failure_in_stream
from nbfallback.providers.presets import Dialect
from nbfallback.providers.settings import Settings, openai_effort, openai_sampling
from nbfallback.providers.wire import schemas
from nbfallback.providers.wire.reader import (
    Block,
    Count,
    EventData,
    Reader,
    ReplyBuilder,
    TokenDetails,
    WireStruct,
    parse_arguments,
)
from nbfallback.providers.wire.writer import Writer, data_url, encode, without_nones


class RequestWriter(Writer):
    history_field = "messages"
    path = "/chat/completions"

    def __init__(self, spec: str, model: str, settings: Settings, dialect: Dialect) -> None:
        super().__init__(spec, model, settings, dialect)
        self.call_id_pattern = r"[A-Za-z0-9]{9}" if dialect.mistral_history else r"[A-Za-z0-9_-]{1,40}"
        self.roles_must_alternate = dialect.mistral_history

    def options(self, request: Request) -> Json:
        settings, dialect = self.settings, self.dialect
        effort = openai_effort(self.model, settings)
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
            **openai_sampling(self.model, settings),
            "reasoning": {"effort": effort} if effort and dialect.nested_effort else None,
            "reasoning_effort": None if dialect.nested_effort else effort,
        }

    def _format(self, request: Request) -> Json | None:
        output, support = schemas.object_output(request), self.dialect.schema
        if not output or support == "never" or (request.tools and support != "always"):
            return None
        if support == "json_mode":
            return {"type": "json_object"}
        return {"type": "json_schema", "json_schema": schemas.openai_format(output)}

    def preamble(self, request: Request) -> list[Json]:
        # A server that enforces a schema as a grammar never shows it to the model.
        model_sees_schema = self.dialect.schema == "always" and schemas.object_output(request) is not None
        system = request.system if model_sees_schema else schemas.system_with_schema(request)
        return [{"role": "system", "content": system}] if system else []

    def user(self, parts: Sequence[Text | Image]) -> Json:
        texts = [part.text for part in parts if isinstance(part, Text)]
        if len(texts) == len(parts):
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
            if isinstance(part, Reasoning) and part.opaque:  # reasoning goes back in the field that it came in
                if "details" in part.opaque:
                    message["reasoning_details"] = part.opaque["details"]
                elif part.opaque.get("field") == "thinking":
                    thought = {"type": "thinking", "thinking": [{"type": "text", "text": part.text}]}
                    text = [{"type": "text", "text": turn.text}] if turn.text else []
                    message["content"] = [without_nones({**thought, "signature": part.opaque.get("signature")}), *text]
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


class _Choice(WireStruct):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _Usage(WireStruct):
    prompt_tokens: Count = None
    completion_tokens: Count = None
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

    def read(self, event: _Chunk) -> None:
        self.served_model = event.model or self.served_model
        if event.usage:
            self._read_usage(event.usage)
        elif event.x_groq and event.x_groq.usage:
            self._read_usage(event.x_groq.usage)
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
        self.usage = Usage(
            input_tokens=usage.prompt_tokens or 0,
            output_tokens=usage.completion_tokens or 0,
            cache_read_tokens=prompt.cached_tokens or usage.prompt_cache_hit_tokens or 0,
            cache_write_tokens=prompt.cache_write_tokens or 0,
            reasoning_tokens=completion.reasoning_tokens or 0,
        )

    def _read_delta(self, delta: _Delta) -> None:
        reply = self.reply
        if delta.reasoning_content:
            reply.block(Reasoning, 0).opaque["field"] = "reasoning_content"
        thought = delta.reasoning_content or delta.reasoning
        if thought:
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
        return super().response(spec, cost)


class _Function(WireStruct):
    name: str | None = None
    arguments: Any = None


class _CallPiece(WireStruct):
    index: int | None = None
    id: str | int | None = None
    type: Any = None
    function: _Function | None = None


class CallJoiner:
    """Joins the pieces of tool calls. Servers omit, repeat and reuse both indexes and ids."""

    def __init__(self, reply: ReplyBuilder) -> None:
        self._reply = reply
        self._latest: Block | None = None
        self._by_index: dict[int, Block] = {}
        self._by_id: dict[str, Block] = {}

    def add(self, fields: Json) -> None:
        try:
            piece = msgspec.convert(fields, _CallPiece)
        except ValueError as error:
            raise ModelError(f"A tool call is not what the protocol promises: {error}", kind="malformed") from None
        function = piece.function or _Function()
        call_id = "" if piece.id in (None, "null") else str(piece.id)
        known = self._continued_call(piece.index, call_id, function)
        if known is None and not (call_id or function.name or function.arguments):
            return
        position = known.position if known else self._reply.call_count
        block = self._reply.add_call(position, call_id=call_id, name=function.name, arguments=function.arguments)
        if known is None:
            self._latest = block
        if piece.index is not None:
            self._by_index[piece.index] = block
        self._by_id[block.id] = block
        extras = {name: value for name, value in fields.items() if value and name not in piece.__struct_fields__}
        if extras:  # such as a signature, which the server wants back
            self._reply.count_size(len(str(extras)))
            block.opaque.setdefault("extras", {}).update(extras)

    def _continued_call(self, index: int | None, call_id: str, function: _Function) -> Block | None:
        """The call that a piece adds to, or None if it starts one."""
        if index is None and call_id:
            return self._by_id.get(call_id, None if function.name else self._latest)
        if index is not None and index not in self._by_index:
            return self._by_id.get(call_id) if call_id and not function.name else None
        block = self._latest if index is None else self._by_index[index]
        if block is None or not (function.name and block.name):
            return block
        if call_id and block.id:
            return block if call_id == block.id else self._by_id.get(call_id)
        repeats_name = function.name == block.name and not _starts_new_arguments(block, function.arguments)
        return block if repeats_name else None


def _starts_new_arguments(block: Block, arguments: Any) -> bool:
    """Whether these arguments open an object when the call already has a whole one."""
    opens = isinstance(arguments, dict) or str(arguments).lstrip().startswith("{")
    closed = opens and bool(block.pieces) and block.pieces[-1].rstrip().endswith("}")
    return closed and parse_arguments(block.content) is not None
