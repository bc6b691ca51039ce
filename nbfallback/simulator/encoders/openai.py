"""OpenAI's Chat Completions, with reasoning in the field that compatible servers use, and Responses."""

from collections.abc import Iterator
from itertools import count
from typing import Literal

import msgspec
from msgspec import Struct

from nbfallback.errors import ModelError
from nbfallback.messages import FinishReason, Json, Part, Request, Text, ToolCall, ToolResult, ToolSpec, Usage
from nbfallback.simulator.encoders.base import (
    IMAGE,
    SIGNATURE,
    Block,
    Content,
    Format,
    ParsedRequest,
    ResponseEncoder,
    Role,
    TokenLimit,
    sse_event,
    text_of,
    to_messages,
)

_CREATED = 1_735_689_600
_ERROR_CODES = {
    "rate_limit": ("rate_limit_error", "rate_limit_exceeded"),
    "quota": ("insufficient_quota", "insufficient_quota"),
    "overloaded": ("server_error", "server_is_overloaded"),
    "server": ("server_error", "server_error"),
    "timeout": ("server_error", "timeout"),
    "auth": ("invalid_request_error", "invalid_api_key"),
    "not_found": ("invalid_request_error", "model_not_found"),
    "context_overflow": ("invalid_request_error", "context_length_exceeded"),
}


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, self.description or "", self.parameters or {})


def _parts_of(content: str | list[Content] | None) -> list[Part]:
    if isinstance(content, list):
        return [IMAGE if part.text is None else Text(part.text) for part in content]
    return [Text(content or "")]


def _error_response(error: ModelError) -> tuple[int, Json]:
    kind, code = _ERROR_CODES.get(error.kind, ("invalid_request_error", None))
    return error.http_status or 503, {"error": {"message": error.message, "type": kind, "param": None, "code": code}}


# Chat Completions

_CHAT_FIELDS = {"text": "content", "reasoning": "reasoning_content"}


class _ChatFunction(Struct):
    name: str
    arguments: str


class _ChatCall(Struct):
    id: str
    function: _ChatFunction


class _ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Content] | None = None
    tool_calls: list[_ChatCall] | None = None
    tool_call_id: str = ""


class _ChatTool(Struct):
    function: _Function


class _ResponseFormat(Struct):
    json_schema: Format = msgspec.field(default_factory=Format)


class _ChatBody(Struct):
    model: str
    messages: list[_ChatMessage]
    tools: list[_ChatTool] | None = None
    response_format: _ResponseFormat | None = None
    stream: bool | None = None
    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None


def _chat_parts(messages: list[_ChatMessage]) -> Iterator[tuple[Role, Part]]:
    for message in messages:
        if message.role == "tool":
            yield "tool", ToolResult(message.tool_call_id, "", text_of(message.content))
        elif message.role == "user" or message.role == "assistant":
            for part in _parts_of(message.content):
                yield message.role, part
            for call in message.tool_calls or ():
                yield message.role, ToolCall(call.id, call.function.name, call.function.arguments)


class ChatEncoder(ResponseEncoder):
    protocol = "openai-chat"
    error_response = staticmethod(_error_response)

    @staticmethod
    def parse_request(path: str, body: bytes) -> ParsedRequest:
        sent = msgspec.json.decode(body, type=_ChatBody)
        system = [text_of(m.content) for m in sent.messages if m.role in ("system", "developer")]
        request = Request(
            to_messages(_chat_parts(sent.messages)),
            "\n".join(system) or None,
            tuple(tool.function.spec for tool in sent.tools or ()),
            sent.response_format.json_schema.spec if sent.response_format else None,
        )
        return ParsedRequest(sent.model, request, bool(sent.stream), sent.max_completion_tokens or sent.max_tokens)

    def whole_reply(self, reason: FinishReason, usage: Usage) -> Json:
        message: Json = {"role": "assistant", "content": None}
        for block in self.blocks:
            if block.kind == "call":
                message.setdefault("tool_calls", []).append(_chat_call(block))
            else:
                field = _CHAT_FIELDS[block.kind]
                message[field] = (message.get(field) or "") + block.text
        choice = {"index": 0, "message": message, "finish_reason": _chat_reason(reason)}
        return self._envelope("chat.completion", choices=[choice], usage=_chat_usage(usage))

    def stream_start(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""})

    def _block_start(self, block: Block) -> bytes:
        if block.kind != "call":
            return b""
        return self._chunk({"tool_calls": [{"index": block.position, **_chat_call(block)}]})

    def _block_delta(self, block: Block, text: str) -> bytes:
        if block.kind != "call":
            return self._chunk({_CHAT_FIELDS[block.kind]: text})
        return self._chunk({"tool_calls": [{"index": block.position, "function": {"arguments": text}}]})

    def _final_events(self, reason: FinishReason, usage: Usage) -> bytes:
        counts = self._envelope("chat.completion.chunk", choices=[], usage=_chat_usage(usage))
        return self._chunk({}, _chat_reason(reason)) + sse_event(counts) + b"data: [DONE]\n\n"

    def _chunk(self, delta: Json, reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return sse_event(self._envelope("chat.completion.chunk", choices=[choice]))

    def _envelope(self, kind: str, **fields: object) -> Json:
        return {"id": "chatcmpl-sim", "object": kind, "created": _CREATED, "model": self.parsed.model, **fields}


def _chat_call(block: Block) -> Json:
    return {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": block.text}}


def _chat_reason(reason: FinishReason) -> str:
    return "content_filter" if reason == "filtered" else reason


def _chat_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


# Responses

_INCOMPLETE = {"length": "max_output_tokens", "filtered": "content_filter"}
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_DELTAS = {"text": "output_text", "reasoning": "reasoning_summary_text", "call": "function_call_arguments"}
_PARTS = {"text": "content_part", "reasoning": "reasoning_summary_part"}
_INDEX_FIELDS: dict[str, Json] = {"text": {"content_index": 0, "logprobs": []}, "reasoning": {"summary_index": 0}}


class _Item(Struct):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[Content] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: str | list[Content] = ""


class _Tool(_Function):
    name: str = ""
    """A provider's own tool has none, and the simulator never uses one."""


class _TextOptions(Struct):
    format: Format = msgspec.field(default_factory=Format)


class _ResponsesBody(Struct):
    model: str
    input: str | list[_Item]
    instructions: str | None = None
    tools: list[_Tool] | None = None
    text: _TextOptions | None = None
    stream: bool | None = None
    max_output_tokens: TokenLimit = None


def _responses_parts(items: list[_Item]) -> Iterator[tuple[Role, Part]]:
    for item in items:
        if item.type == "function_call":
            yield "assistant", ToolCall(item.call_id, item.name, item.arguments)
        elif item.type == "function_call_output":
            yield "tool", ToolResult(item.call_id, "", text_of(item.output))
        elif item.type == "reasoning":
            yield "assistant", Text("")
        elif item.role == "user" or item.role == "assistant":
            yield from ((item.role, part) for part in _parts_of(item.content))


class ResponsesEncoder(ResponseEncoder):
    protocol = "openai-responses"
    error_response = staticmethod(_error_response)

    def __init__(self, parsed: ParsedRequest) -> None:
        super().__init__(parsed)
        self._sequence = count()

    @staticmethod
    def parse_request(path: str, body: bytes) -> ParsedRequest:
        sent = msgspec.json.decode(body, type=_ResponsesBody)
        items = [_Item(content=sent.input)] if isinstance(sent.input, str) else sent.input
        system = [text_of(item.content) for item in items if item.role in ("system", "developer")]
        request = Request(
            to_messages(_responses_parts(items)),
            "\n".join(filter(None, [sent.instructions, *system])) or None,
            tuple(tool.spec for tool in sent.tools or () if tool.name),
            sent.text.format.spec if sent.text else None,
        )
        return ParsedRequest(sent.model, request, bool(sent.stream), sent.max_output_tokens)

    def whole_reply(self, reason: FinishReason, usage: Usage) -> Json:
        return self._response(
            "incomplete" if reason in _INCOMPLETE else "completed",
            output=[_item(block, "completed") for block in self.blocks],
            incomplete_details={"reason": _INCOMPLETE[reason]} if reason in _INCOMPLETE else None,
            usage={
                "input_tokens": usage.input_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.input_tokens + usage.output_tokens,
            },
        )

    def stream_error(self, error: ModelError) -> bytes:
        # OpenAI documents these fields flat and sends them nested, so clients look in either place.
        _, body = self.error_response(error)
        fields = body["error"]
        failed = self._response("failed", error={"code": fields["code"], "message": error.message})
        return self._event("error", {**fields, "error": fields}) + self._event("response.failed", {"response": failed})

    def stream_start(self) -> bytes:
        begun = {"response": self._response("in_progress")}
        return self._event("response.created", begun) + self._event("response.in_progress", begun)

    def _block_start(self, block: Block) -> bytes:
        added = self._block_event(block, "output_item.added", item=_item(block, "in_progress"))
        return added + self._part(block, "added")

    def _block_delta(self, block: Block, text: str) -> bytes:
        return self._block_event(block, f"{_DELTAS[block.kind]}.delta", delta=text)

    def _block_end(self, block: Block) -> bytes:
        content = {"arguments" if block.kind == "call" else "text": block.text}
        return (
            self._block_event(block, f"{_DELTAS[block.kind]}.done", **content)
            + self._part(block, "done")
            + self._block_event(block, "output_item.done", item=_item(block, "completed"))
        )

    def _final_events(self, reason: FinishReason, usage: Usage) -> bytes:
        response = self.whole_reply(reason, usage)
        return self._event(f"response.{response['status']}", {"response": response})

    def _part(self, block: Block, suffix: str) -> bytes:
        if block.kind == "call":
            return b""
        return self._block_event(block, f"{_PARTS[block.kind]}.{suffix}", part=_content(block))

    def _block_event(self, block: Block, kind: str, **fields: object) -> bytes:
        place = {} if "item" in fields else {"item_id": _item_id(block), **_INDEX_FIELDS.get(block.kind, {})}
        return self._event(f"response.{kind}", {"output_index": block.index, **place, **fields})

    def _event(self, kind: str, fields: Json) -> bytes:
        return sse_event({**fields, "type": kind, "sequence_number": next(self._sequence)}, kind)

    def _response(self, status: str, **fields: object) -> Json:
        return {
            "id": "resp_sim",
            "object": "response",
            "created_at": _CREATED,
            "model": self.parsed.model,
            "status": status,
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            **fields,
        }


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_sim{block.index}"


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "summary_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _item(block: Block, status: str) -> Json:
    item = {"id": _item_id(block), "status": status}
    if block.kind == "call":
        return {**item, "type": "function_call", "call_id": block.id, "name": block.name, "arguments": block.text}
    content = [_content(block)] if block.pieces else []
    if block.kind == "reasoning":
        return {**item, "type": "reasoning", "summary": content, "encrypted_content": SIGNATURE}
    return {**item, "type": "message", "role": "assistant", "content": content}
