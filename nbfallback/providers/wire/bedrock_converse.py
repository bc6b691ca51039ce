"""Amazon Bedrock's Converse protocol, which all of its chat models speak."""

from collections.abc import Sequence
from functools import cached_property
from hashlib import blake2b
from typing import Any
from urllib.parse import quote

import msgspec

from nbfallback.messages import (
    Document,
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
    ToolSpec,
    Usage,
)
from nbfallback.providers.wire import schemas
from nbfallback.providers.wire.event_stream import EventStreamReader
from nbfallback.providers.wire.reader import BLOCK_OVERHEAD, Count, EventData, WireStruct, parse_arguments
from nbfallback.providers.wire.writer import Writer, without_nones

_CACHE_POINT = {"cachePoint": {"type": "default"}}


class RequestWriter(Writer):
    history_field = "messages"
    roles_must_alternate = True

    @cached_property
    def path(self) -> str:  # type: ignore[override]
        return f"/model/{quote(self.model, safe='')}/converse-stream"

    def options(self, request: Request) -> Json:
        settings = self.settings
        system = schemas.system_with_schema(request)  # few of Bedrock's models can be held to a schema
        sampling = self.sampling(reasons=self.reasons)
        config = {
            "maxTokens": settings.max_tokens,
            "temperature": min(sampling["temperature"], 1.0) if "temperature" in sampling else None,
            "topP": sampling.get("top_p"),
            "stopSequences": settings.stop if settings.stop and self.family.takes_stop else None,
        }
        tools = [_tool(tool) for tool in request.tools or _past_tools(request)]
        cache_point = [_CACHE_POINT] if self.cache_plan(request).system else []
        return {
            "system": [{"text": system}, *cache_point] if system else None,
            "additionalModelRequestFields": self._reasoning(),
            "inferenceConfig": without_nones(config) or None,
            "toolConfig": {"tools": tools} if tools else None,
        }

    def _reasoning(self) -> Json | None:
        """Each maker's models take an effort in a field of their own."""
        if self.effort and "gpt-oss" in self.model:
            return {"reasoning_effort": self.effort}
        if self.effort and self.family.maker in ("openai", "xai"):
            return {"reasoning": {"effort": self.effort}}
        return None

    @property
    def marks_cache(self) -> bool:
        return "amazon.nova" in self.model

    def mark_cache(self, item: Json) -> None:
        if "text" in item["content"][-1]:  # the only kind of block that Nova is known to take one after
            item["content"].append(_CACHE_POINT)

    def user(self, parts: Sequence[Part]) -> Json:
        content = [_block(part) for part in parts]
        if any(isinstance(part, Document) for part in parts) and not any(isinstance(part, Text) for part in parts):
            content.append({"text": "(attached)"})  # it refuses a document that comes with no text
        return {"role": "user", "content": content}

    def assistant(self, turn: Message, results: Sequence[ToolResult]) -> list[Json]:
        messages: list[Json] = [{"role": "assistant", "content": [block for block in map(_block, turn.parts) if block]}]
        return [*messages, self.user(results)] if results else messages


def _tool(tool: ToolSpec) -> Json:
    fields = {"name": tool.name, "description": tool.description or None, "inputSchema": {"json": tool.parameters}}
    return {"toolSpec": without_nones(fields)}


def _past_tools(request: Request) -> list[ToolSpec]:
    """Converse refuses a history with tool calls unless the request has tools, which a follow-up may not."""
    names = dict.fromkeys(schemas.safe_name(call.name) for turn in request.messages for call in turn.tool_calls)
    return [ToolSpec(name or "unnamed", "No longer available. Do not call it.", {"type": "object"}) for name in names]


def _block(part: Part) -> Json | None:
    """Bytes are left as they are, since the JSON encoder writes them in base64."""
    match part:
        case Text(text) if text.strip():
            return {"text": text}
        case Image(media_type, data):
            return {"image": {"format": media_type.partition("/")[2], "source": {"bytes": data}}}
        case Document(media_type, data, name):
            # Names must differ, and may hold few marks.
            name = f"{schemas.safe_name(name).replace('_', '-')}-{blake2b(data).hexdigest()[:6]}".lstrip("-")
            return {"document": {"format": media_type.partition("/")[2], "name": name, "source": {"bytes": data}}}
        case Reasoning(text, {"signature": signature}):
            return {"reasoningContent": {"reasoningText": {"text": text, "signature": signature}}}
        case Reasoning(_, {"redacted": data}):
            return {"reasoningContent": {"redactedContent": data}}
        case ToolCall(call_id, name, arguments):
            return {"toolUse": {"toolUseId": call_id, "name": name, "input": parse_arguments(arguments)}}
        case ToolResult(call_id, _, content, is_error):
            text = f"Error: {content}" if is_error else content  # only some models take the field `status`
            return {"toolResult": {"toolUseId": call_id, "content": [{"text": text if text.strip() else "(empty)"}]}}
    return None


class _ToolUse(WireStruct, rename="camel"):
    tool_use_id: str | None = None
    name: str | None = None
    input: Any = None
    type: str | None = None


class _Reasoning(WireStruct, rename="camel"):
    text: str | None = None
    signature: str | None = None
    redacted_content: str | None = None


class _Piece(WireStruct, rename="camel"):
    text: str | None = None
    tool_use: _ToolUse | None = None
    reasoning_content: _Reasoning | None = None


class _Usage(WireStruct, rename="camel"):
    input_tokens: Count = None
    output_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_write_input_tokens: Count = None


class _Event(EventData, rename="camel"):
    """No two types of event have a field in common that means different things, so one struct serves for all."""

    content_block_index: int | None = None
    start: _Piece | None = None
    delta: _Piece | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None


_EVENT_TYPES = ("contentBlockStart", "contentBlockDelta", "messageStop", "metadata")
_CUT_SHORT: dict[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "filtered",
    "content_filtered": "filtered",
}


class ReplyReader(EventStreamReader):
    decoder = msgspec.json.Decoder(_Event)

    def event_data(self, event_type: str, payload: bytes) -> bytes:
        return payload if event_type in _EVENT_TYPES else b""

    def read(self, event: _Event) -> None:
        index = event.content_block_index
        if event.start and (call := event.start.tool_use) and call.type != "server_tool_use":
            self.reply.add_call(index, call_id=call.tool_use_id, name=call.name)
        if event.delta:
            self._read_delta(index, event.delta)
        if event.stop_reason:
            self._stop(event.stop_reason)
        if usage := event.usage:
            read, written = usage.cache_read_input_tokens or 0, usage.cache_write_input_tokens or 0
            self.usage = Usage((usage.input_tokens or 0) + read + written, usage.output_tokens or 0, read, written)
            self.closed = self.finish is not None

    def _read_delta(self, index: int | None, delta: _Piece) -> None:
        reply = self.reply
        reply.add_text(index, delta.text)
        if delta.tool_use and (ToolCall, index) in reply.blocks:  # the server's own tools stream their input too
            reply.add_call(index, arguments=delta.tool_use.input)
        if thought := delta.reasoning_content:
            reply.add_text(index, thought.text, Reasoning)
            for name, value in {"signature": thought.signature, "redacted": thought.redacted_content}.items():
                if value:
                    reply.count_size(len(value) + BLOCK_OVERHEAD)
                    opaque = reply.block(Reasoning, index).opaque
                    opaque[name] = opaque.get(name, "") + value

    def _stop(self, reason: str) -> None:
        if reason.startswith("malformed"):
            self.fail(f"The reply ended with {reason}.", "malformed")
        elif reason == "model_context_window_exceeded" and not self.reply.has_output:
            self.fail("The prompt fills the model's context window.", "context_overflow")
        else:
            self.finish_with(_CUT_SHORT.get(reason, "stop"), closed=False)
