"""Anthropic's Messages protocol."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

import msgspec

from nbfallback.messages import (
    FinishReason,
    Image,
    Json,
    Message,
    Part,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from nbfallback.providers.settings import THINKING_BUDGETS
from nbfallback.providers.wire import schemas
from nbfallback.providers.wire.reader import BLOCK_OVERHEAD, Count, EventData, Reader, WireStruct, parse_arguments
from nbfallback.providers.wire.writer import Writer, base64, without_nones

DEFAULT_MAX_TOKENS = 16384
"""The protocol has no default of its own."""
_MIN_THINKING_BUDGET = 1024


class RequestWriter(Writer):
    history_field = "messages"
    path = "/messages"
    roles_must_alternate = True

    @cached_property
    def _version(self) -> tuple[int, int] | None:
        """Claude's generation, which decides what it takes. None for another model on this protocol."""
        match = re.search(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d)(?!\d))?", self.model)
        return (int(match[1]), int(match[2] or 0)) if match else None

    def _before(self, *version: int) -> bool:
        return self._version is not None and self._version < version

    def _since(self, *version: int) -> bool:
        return self._version is not None and self._version >= version

    def headers(self, request: Request, given: dict[str, str]) -> dict[str, str]:
        headers = {"anthropic-version": "2023-06-01", **given}  # later versions refuse `temperature` for every model
        if self._has_bound_thinking(request):
            betas = [given.get("anthropic-beta"), "thinking-binding-controls-2026-08-01"]
            headers["anthropic-beta"] = ",".join(filter(None, betas))
        return headers

    def _has_bound_thinking(self, request: Request) -> bool:
        """Newer models tie their thinking to the system prompt and tools, and refuse it once those have changed."""
        binds = self._since(5, 1) and self.settings.reasoning_effort != "none"
        return binds and any(map(self._has_own_thinking, request.messages))

    def _has_own_thinking(self, turn: Message) -> bool:
        return turn.origin == self.spec and any(isinstance(p, Reasoning) and p.opaque for p in turn.parts)

    def options(self, request: Request) -> Json:
        settings = self.settings
        thinking, max_tokens = self._thinking(request)
        schema = self._schema(request)
        effort = settings.reasoning_effort if settings.wants_reasoning and not self._before(4, 6) else None
        output = {
            "effort": "low" if effort == "minimal" else effort,
            "format": {"type": "json_schema", "schema": schema} if schema else None,
        }
        # Another vendor's model on this protocol may ignore the schema, so it is also told in words.
        system = request.system if schema and self._version else schemas.system_with_schema(request)
        takes_sampling = not self._since(4, 7) and not (thinking and settings.wants_reasoning)
        tools = [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in request.tools]
        return {
            "model": self.model,
            "stream": True,
            "max_tokens": max_tokens,
            "system": system or None,
            "tools": tools or None,
            "thinking": thinking,
            "output_config": without_nones(output) or None,
            "stop_sequences": settings.stop or None,
            **(self._sampling() if takes_sampling else {}),
        }

    def _sampling(self) -> Json:
        """Claude takes `temperature` or `top_p` but not both, and no temperature above 1."""
        temperature = self.settings.temperature
        return {"top_p": self.settings.top_p} if temperature is None else {"temperature": min(temperature, 1.0)}

    def _schema(self, request: Request) -> Json | None:
        output = request.output
        if output is None or self._before(4, 5) or schemas.is_recursive(output.schema):
            return None
        return schemas.strict_schema(output.schema)

    def _thinking(self, request: Request) -> tuple[Json | None, int]:
        """The `thinking` field, and `max_tokens`, which has to leave room for it."""
        settings = self.settings
        limit = settings.max_tokens or (4096 if self._before(3, 7) else DEFAULT_MAX_TOKENS)
        if settings.reasoning_effort == "none":
            return {"type": "disabled"}, limit
        if not self._before(4, 6):
            thinking: Json = {"type": "adaptive", "display": "summarized"} if settings.wants_reasoning else {}
            if self._has_bound_thinking(request):
                thinking |= {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
            return thinking or None, limit
        # Older models take a budget, but not in a tool loop that began without their own thinking.
        tool_loop = list(takewhile(lambda turn: turn.role != "user", reversed(request.messages)))
        began_without_thinking = bool(tool_loop) and not self._has_own_thinking(tool_loop[-1])
        if not settings.reasoning_effort or self._before(3, 7) or began_without_thinking:
            return None, limit
        budget = THINKING_BUDGETS[settings.reasoning_effort]
        limit = settings.max_tokens or min(limit + budget, 32000)
        budget = max(min(budget, limit * 3 // 4), _MIN_THINKING_BUDGET)
        if budget >= limit:
            return None, limit
        return {"type": "enabled", "budget_tokens": budget}, limit

    def user(self, parts: Sequence[Text | Image]) -> Json:
        return {"role": "user", "content": [_block(part) for part in parts]}

    def assistant(self, turn: Message, results: Sequence[ToolResult]) -> list[Json]:
        messages: list[Json] = [{"role": "assistant", "content": [block for block in map(_block, turn.parts) if block]}]
        if results:
            messages.append({"role": "user", "content": [_block(result) for result in results]})
        return messages


def _block(part: Part) -> Json | None:
    match part:
        case Text(text) if text.strip():
            return {"type": "text", "text": text}
        case Image(media_type):
            return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": base64(part)}}
        case Reasoning(text, {"signature": signature}):
            return {"type": "thinking", "thinking": text, "signature": signature}
        case Reasoning(_, {"redacted": data}):
            return {"type": "redacted_thinking", "data": data}
        case ToolCall(call_id, name, arguments):
            return {"type": "tool_use", "id": call_id, "name": name, "input": parse_arguments(arguments)}
        case ToolResult(call_id, _, content, is_error):
            return {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error}
    return None


class _Usage(WireStruct):
    input_tokens: Count = None
    output_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None


class _Message(WireStruct):
    model: str | None = None
    usage: _Usage | None = None


class _Piece(WireStruct):
    """A block's start, a delta of one, or the message's delta."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    data: Any = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    stop_reason: str | None = None


class _Event(EventData):
    type: str = ""
    index: int | None = None
    delta: _Piece | None = None
    content_block: _Piece | None = None
    message: _Message | None = None
    usage: _Usage | None = None

    @property
    def failed(self) -> bool:
        return bool(self.error) or self.type == "error"


_CONTENT_EVENTS = ("message_start", "message_delta", "content_block_start", "content_block_delta")
_CUT_SHORT: dict[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "filtered",
}


class ReplyReader(Reader):
    decoder = msgspec.json.Decoder(_Event)
    essential_events = (*Reader.essential_events, *_CONTENT_EVENTS)

    def __init__(self) -> None:
        super().__init__()
        self._counts: dict[str, int] = defaultdict(int)
        self._stop_reason: str | None = None

    def read(self, event: _Event) -> None:
        match event.type:
            case "content_block_delta" if event.delta:
                self._read_piece(event.index, event.delta)
            case "content_block_start" if event.content_block:
                block = event.content_block
                if block.type == "tool_use":
                    self.reply.add_call(event.index, call_id=block.id, name=block.name, arguments=block.input)
                elif block.type == "redacted_thinking":
                    self._add_opaque(event.index, "redacted", str(block.data))
                elif block.type in ("text", "thinking"):
                    self._read_piece(event.index, block)
            case "message_start" if event.message:
                self.served_model = event.message.model
                self._read_usage(event.message.usage)
            case "message_delta":
                if event.delta and event.delta.stop_reason:
                    self._stop_reason = event.delta.stop_reason
                self._read_usage(event.usage)
            case "message_stop":
                self._stop()

    def _read_piece(self, index: int | None, piece: _Piece) -> None:
        reply = self.reply
        if piece.text:
            reply.add_text(index, piece.text)
        elif piece.partial_json:
            if (ToolCall, index) in reply.blocks:  # the server's own tools stream their input too
                reply.add_call(index, arguments=piece.partial_json)
        else:
            reply.add_text(index, piece.thinking, Reasoning)
            if piece.signature:
                self._add_opaque(index, "signature", piece.signature)

    def _add_opaque(self, index: int | None, name: str, value: str) -> None:
        self.reply.count_size(len(value) + BLOCK_OVERHEAD)
        opaque = self.reply.block(Reasoning, index).opaque
        opaque[name] = opaque.get(name, "") + value

    def _read_usage(self, usage: _Usage | None) -> None:
        if usage is None:
            return
        counts = self._counts
        counts.update(without_nones(msgspec.structs.asdict(usage)))  # running totals, of which an event may have some
        read, written = counts["cache_read_input_tokens"], counts["cache_creation_input_tokens"]
        total_input = counts["input_tokens"] + read + written
        self.usage = Usage(total_input, counts["output_tokens"], cache_read_tokens=read, cache_write_tokens=written)

    def _stop(self) -> None:
        reason = self._stop_reason
        if reason is None:
            self.fail("The message stopped with no stop reason.", "incomplete")
        elif reason == "schema_enforcement_failed":
            self.fail("The model could not keep to the schema.", "malformed")
        elif reason == "model_context_window_exceeded" and not self.reply.has_output:
            self.fail("The prompt fills the model's context window.", "context_overflow")
        else:
            self.finish_with(_CUT_SHORT.get(reason, "stop"), closed=True)
