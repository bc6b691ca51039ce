"""OpenAI's Chat Completions, with reasoning in the field that compatible servers use."""

from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from nbfallback.errors import ModelError
from nbfallback.messages import (
    FinishReason,
    Json,
    Part,
    Request,
    ToolCall,
    ToolResult,
    Usage,
)
from nbfallback.simulator.speakers.base import CREATED, Asked, Block, Role, Speaker, frame, history
from nbfallback.simulator.speakers.shapes import Content, Format, Function, Limit, parts_of, text_of

_CODES = {
    "rate_limit": ("rate_limit_error", "rate_limit_exceeded"),
    "quota": ("insufficient_quota", "insufficient_quota"),
    "overloaded": ("server_error", "server_is_overloaded"),
    "server": ("server_error", "server_error"),
    "timeout": ("server_error", "timeout"),
    "auth": ("invalid_request_error", "invalid_api_key"),
    "not_found": ("invalid_request_error", "model_not_found"),
    "context_overflow": ("invalid_request_error", "context_length_exceeded"),
}
_FIELDS = {"text": "content", "reasoning": "reasoning_content"}


class _Called(Struct):
    name: str
    arguments: str


class _Call(Struct):
    id: str
    function: _Called


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Content] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str = ""


class _Tool(Struct):
    function: Function


class _ResponseFormat(Struct):
    json_schema: Format = msgspec.field(default_factory=Format)


class _Body(Struct):
    model: str
    messages: list[_Message]
    tools: list[_Tool] | None = None
    response_format: _ResponseFormat | None = None
    stream: bool | None = None
    max_tokens: Limit = None
    max_completion_tokens: Limit = None


def openai_refusal(error: ModelError) -> tuple[int, Json]:
    kind, code = _CODES.get(error.kind, ("invalid_request_error", None))
    return error.http_status or 503, {"error": {"message": error.message, "type": kind, "param": None, "code": code}}


def _turns(messages: list[_Message]) -> Iterator[tuple[Role, Part]]:
    for message in messages:
        if message.role == "tool":
            yield "tool", ToolResult(message.tool_call_id, "", text_of(message.content))
        elif message.role == "user" or message.role == "assistant":
            calls = [ToolCall(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()]
            yield from ((message.role, part) for part in [*parts_of(message.content), *calls])


class ChatSpeaker(Speaker):
    protocol = "openai-chat"
    refusal = staticmethod(openai_refusal)

    @staticmethod
    def read(path: str, body: bytes) -> Asked:
        sent = msgspec.json.decode(body, type=_Body)
        system = [text_of(m.content) for m in sent.messages if m.role in ("system", "developer")]
        request = Request(
            history(_turns(sent.messages)),
            "\n".join(system) or None,
            tuple(tool.function.spec for tool in sent.tools or ()),
            sent.response_format.json_schema.spec if sent.response_format else None,
        )
        return Asked(sent.model, request, bool(sent.stream), sent.max_completion_tokens or sent.max_tokens)

    def whole(self, reason: FinishReason, usage: Usage) -> Json:
        message: Json = {"role": "assistant", "content": None}
        for block in self.blocks:
            if block.kind == "call":
                message.setdefault("tool_calls", []).append(_call(block))
            else:
                message[_FIELDS[block.kind]] = (message.get(_FIELDS[block.kind]) or "") + block.text
        choice = {"index": 0, "message": message, "finish_reason": _reason(reason)}
        return self._envelope("chat.completion", choices=[choice], usage=_usage(usage))

    def interruption(self, error: ModelError) -> bytes:
        return frame(self.refusal(error)[1])

    def opening(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""})

    def _begin(self, block: Block) -> bytes:
        if block.kind != "call":
            return b""
        return self._chunk({"tool_calls": [{"index": block.position, **_call(block)}]})

    def _piece(self, block: Block, text: str) -> bytes:
        if block.kind != "call":
            return self._chunk({_FIELDS[block.kind]: text})
        return self._chunk({"tool_calls": [{"index": block.position, "function": {"arguments": text}}]})

    def _closing(self, reason: FinishReason, usage: Usage) -> bytes:
        counts = self._envelope("chat.completion.chunk", choices=[], usage=_usage(usage))
        return self._chunk({}, _reason(reason)) + frame(counts) + b"data: [DONE]\n\n"

    def _chunk(self, delta: Json, reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return frame(self._envelope("chat.completion.chunk", choices=[choice]))

    def _envelope(self, kind: str, **fields: object) -> Json:
        return {"id": "chatcmpl-sim", "object": kind, "created": CREATED, "model": self.asked.model, **fields}


def _call(block: Block) -> Json:
    return {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": block.text}}


def _reason(reason: FinishReason) -> str:
    return "content_filter" if reason == "filtered" else reason


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
