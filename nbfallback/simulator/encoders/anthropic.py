"""Anthropic's Messages."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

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
    sse_event,
    text_of,
    to_messages,
)

_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "filtered": "refusal"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class _Block(Struct):
    type: str
    text: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: str | list[Content] = ""
    is_error: bool = False


class _Message(Struct):
    role: Literal["user", "assistant"]
    content: str | list[_Block]


class _Tool(Struct):
    name: str
    input_schema: Json | None = None
    """A provider's own tool has none, and the simulator never uses one."""
    description: str = ""


class _OutputConfig(Struct):
    format: Format | None = None


class _Body(Struct):
    model: str
    messages: list[_Message]
    max_tokens: Annotated[int, Meta(ge=1)]
    system: str | list[Content] | None = None
    tools: list[_Tool] | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    stream: bool = False


def _parts_with_roles(messages: list[_Message]) -> Iterator[tuple[Role, Part]]:
    for message in messages:
        blocks = [_Block("text", message.content)] if isinstance(message.content, str) else message.content
        for block in blocks:
            if block.type == "tool_result":
                yield "tool", ToolResult(block.tool_use_id, "", text_of(block.content), block.is_error)
            elif block.type == "tool_use":
                yield message.role, ToolCall(block.id, block.name, msgspec.json.encode(block.input).decode())
            else:
                yield message.role, IMAGE if block.type in ("image", "document") else Text(block.text)


class AnthropicEncoder(ResponseEncoder):
    protocol = "anthropic"

    @staticmethod
    def parse_request(path: str, body: bytes) -> ParsedRequest:
        sent = msgspec.json.decode(body, type=_Body)
        request = Request(
            to_messages(_parts_with_roles(sent.messages)),
            text_of(sent.system) or None,
            tuple(
                ToolSpec(t.name, t.description, t.input_schema) for t in sent.tools or () if t.input_schema is not None
            ),
            sent.output_config.format.spec if sent.output_config.format else None,
        )
        return ParsedRequest(sent.model, request, sent.stream, sent.max_tokens)

    @staticmethod
    def error_response(error: ModelError) -> tuple[int, Json]:
        status = error.http_status or 529
        kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        fields: Json = {"type": kind, "message": error.message}
        if error.kind == "quota" and status == 429:
            fields["details"] = {"error_code": "enforced_spend_limit_reached"}
        return status, {"type": "error", "error": fields, "request_id": "req_sim"}

    def whole_reply(self, reason: FinishReason, usage: Usage) -> Json:
        return self._message([_block(block) for block in self.blocks], _REASONS[reason], usage)

    def stream_error(self, error: ModelError) -> bytes:
        _, body = self.error_response(error)
        return sse_event(body, "error")

    def stream_start(self) -> bytes:
        return _event("message_start", message=self._message([], None, Usage())) + _event("ping")

    def _block_start(self, block: Block) -> bytes:
        return _event("content_block_start", index=block.index, content_block=_block(block))

    def _block_delta(self, block: Block, text: str) -> bytes:
        kind, field = _DELTAS[block.kind]
        return _event("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def _block_end(self, block: Block) -> bytes:
        stop = _event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        signature = {"type": "signature_delta", "signature": SIGNATURE}
        return _event("content_block_delta", index=block.index, delta=signature) + stop

    def _final_events(self, reason: FinishReason, usage: Usage) -> bytes:
        delta = {"stop_reason": _REASONS[reason], "stop_sequence": None}
        return _event("message_delta", delta=delta, usage=_usage(usage)) + _event("message_stop")

    def _message(self, content: list[Json], reason: str | None, usage: Usage) -> Json:
        return {
            "id": "msg_sim",
            "type": "message",
            "role": "assistant",
            "model": self.parsed.model,
            "content": content,
            "stop_reason": reason,
            "stop_sequence": None,
            "usage": _usage(usage),
        }


def _event(kind: str, **fields: object) -> bytes:
    return sse_event({"type": kind, **fields}, kind)


def _block(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": block.arguments or {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE if block.pieces else ""}
    return {"type": "text", "text": block.text}


def _usage(usage: Usage) -> Json:
    return {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
