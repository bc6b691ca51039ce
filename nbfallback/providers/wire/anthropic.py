"""Anthropic's Messages protocol."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import msgspec

from nbfallback.messages import (
    Document,
    FinishReason,
    Image,
    Json,
    Media,
    Message,
    Part,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from nbfallback.providers.families import Maker
from nbfallback.providers.presets import Dialect
from nbfallback.providers.settings import THINKING_BUDGETS, Settings
from nbfallback.providers.wire import schemas
from nbfallback.providers.wire.reader import (
    BLOCK_OVERHEAD,
    DELTA_OVERHEAD,
    Count,
    EventData,
    Reader,
    WireStruct,
    describe_server_tool,
    parse_arguments,
    read_as,
)
from nbfallback.providers.wire.writer import Writer, base64, without_nones

DEFAULT_MAX_TOKENS = 16384
"""The protocol has no default of its own. This one is for a model whose limit is not known."""
_MIN_THINKING_BUDGET = 1024
_CACHE_MARK = {"cache_control": {"type": "ephemeral"}}


class RequestWriter(Writer):
    history_field = "messages"
    path = "/messages"
    roles_must_alternate = True

    def __init__(self, spec: str, model: str, settings: Settings, dialect: Dialect, maker: Maker | None = None) -> None:
        super().__init__(spec, model, settings, dialect, maker)
        if self.family.maker is None:  # it may be Claude under a gateway's name, so it keeps to the protocol's limits
            self.family = msgspec.structs.replace(
                self.family, sampling="without_reasoning", temperature_alone=True, recursive_schemas=False
            )

    @property
    def marks_cache(self) -> bool:
        return True

    @property
    def result_media_types(self) -> tuple[str, ...]:
        return self.family.result_media_types

    def headers(self, request: Request, given: dict[str, str]) -> dict[str, str]:
        headers = {"anthropic-version": "2023-06-01", **given}  # later versions refuse `temperature` for every model
        if self._has_bound_thinking(request):
            betas = [given.get("anthropic-beta"), "thinking-binding-controls-2026-08-01"]
            headers["anthropic-beta"] = ",".join(filter(None, betas))
        return headers

    def _has_bound_thinking(self, request: Request) -> bool:
        return self.family.binds_thinking and self.reasons and any(map(self._has_own_thinking, request.messages))

    def _has_own_thinking(self, turn: Message) -> bool:
        return any("signature" in state or "redacted" in state for state in self._own_state(turn))

    def _own_state(self, turn: Message) -> list[Json]:
        parts = turn.parts if turn.origin == self.spec else ()
        return [part.opaque for part in parts if isinstance(part, Reasoning) and part.opaque]

    def options(self, request: Request) -> Json:
        thinking, max_tokens = self._thinking(request)
        enforced = self.enforced_output(request)
        schema = schemas.strict_schema(enforced.schema) if enforced else None
        effort = None if self.effort == "none" or self.family.takes_budget else self.effort
        output = {
            "effort": "low" if effort == "minimal" else effort,
            "format": {"type": "json_schema", "schema": schema} if schema else None,
        }
        # Another vendor's model on this protocol may ignore the schema, so it is also told in words.
        sees_schema = schema and self.family.maker == "anthropic"
        system: Any = request.system if sees_schema else schemas.system_with_schema(request)
        tools = [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in request.tools]
        if self.cache_plan(request).system:
            if system and system.strip():
                system = [{"type": "text", "text": system, **_CACHE_MARK}]
            elif tools:
                tools[-1] |= _CACHE_MARK
        return {
            "model": self.model,
            "stream": True,
            "max_tokens": max_tokens,
            "system": system or None,
            "tools": tools or None,
            "thinking": thinking,
            "output_config": without_nones(output) or None,
            "stop_sequences": self.settings.stop or None,
            "container": self._container(request) if self.provider_tools else None,
            **self.sampling(reasons=self.reasons and thinking is not None),
        }

    def _container(self, request: Request) -> str | None:
        """Where the server has been running its own code during this turn."""
        ids = [state.get("container") for turn in _tool_loop(request) for state in self._own_state(turn)]
        return next(filter(None, reversed(ids)), None)

    def _thinking(self, request: Request) -> tuple[Json | None, int]:
        """The `thinking` field, and `max_tokens`, which has to leave room for it."""
        family, given = self.family, self.settings.max_tokens
        limit = min(filter(None, [given, family.max_output_tokens]), default=DEFAULT_MAX_TOKENS)
        if self.effort == "none":
            return {"type": family.thinking_off}, limit
        if not self.reasons:
            return None, limit
        if not family.takes_budget:
            thinking: Json = {"type": "adaptive", "display": "summarized"}
            if self._has_bound_thinking(request):
                thinking["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
            return thinking, limit
        # Older models take a budget, but not in a tool loop that began without their own thinking.
        tool_loop = _tool_loop(request)
        if tool_loop and not self._has_own_thinking(tool_loop[0]):
            return None, limit
        budget = THINKING_BUDGETS[self.effort or "medium"]
        if not given and not family.max_output_tokens:
            limit = min(limit + budget, 32000)
        budget = max(min(budget, limit * 3 // 4), _MIN_THINKING_BUDGET)
        if budget >= limit:
            return None, limit
        return {"type": "enabled", "budget_tokens": budget}, limit

    def ended(self, turn: Message) -> Message:
        """A turn that was cut short may have used a server's tool and got no result."""
        answered = [_server_block(part).get("tool_use_id") for part in turn.parts]
        parts = tuple(
            part for part in turn.parts if _server_block(part).get("id") in answered or not _is_server_use(part)
        )
        return Message("assistant", parts, turn.origin)

    def mark_cache(self, item: Json) -> None:
        if item["role"] == "user":
            item["content"][-1] |= _CACHE_MARK

    def user(self, parts: Sequence[Text | Media]) -> Json:
        return {"role": "user", "content": [_block(part) for part in parts]}

    def assistant(self, turn: Message, results: Sequence[ToolResult]) -> list[Json]:
        messages: list[Json] = [{"role": "assistant", "content": [block for block in map(_block, turn.parts) if block]}]
        if results:
            messages.append({"role": "user", "content": [_block(result) for result in results]})
        return messages


def _tool_loop(request: Request) -> list[Message]:
    """The turns since the last prompt."""
    return list(takewhile(lambda turn: turn.role != "user", reversed(request.messages)))[::-1]


def _server_block(part: Part) -> Json:
    return dict((part.opaque or {}).get("block", {})) if isinstance(part, Reasoning) else {}


def _is_server_use(part: Part) -> bool:
    return str(_server_block(part).get("type")).endswith("_tool_use")


def _block(part: Part) -> Json | None:
    match part:
        case Text(text, opaque) if text.strip():
            return without_nones({"type": "text", "text": text, "citations": (opaque or {}).get("citations")})
        case Image():
            return {"type": "image", "source": _source(part)}
        case Document(name=name):
            return without_nones({"type": "document", "source": _source(part), "title": name or None})
        case Reasoning(_, {"block": dict(block)}):
            return block
        case Reasoning(text, {"signature": signature}):
            return {"type": "thinking", "thinking": text, "signature": signature}
        case Reasoning(_, {"redacted": data}):
            return {"type": "redacted_thinking", "data": data}
        case ToolCall(call_id, name, arguments):
            return {"type": "tool_use", "id": call_id, "name": name, "input": parse_arguments(arguments)}
        case ToolResult(call_id, _, text, is_error, media):
            # An error's result may hold only text.
            is_error = is_error and not media
            content = [block for block in map(_block, [Text(text), *media]) if block] if media else text
            return {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error}
    return None


def _source(media: Media) -> Json:
    return {"type": "base64", "media_type": media.media_type, "data": base64(media)}


class _UsageDetails(WireStruct):
    thinking_tokens: Count = None
    web_search_requests: Count = None


class _Usage(WireStruct):
    input_tokens: Count = None
    output_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None
    output_tokens_details: _UsageDetails | None = None
    server_tool_use: _UsageDetails | None = None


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
    citation: Json | None = None
    citations: list[Json] | None = None
    stop_reason: str | None = None
    container: Json | None = None


class _Event(EventData):
    type: str = ""
    index: int | None = None
    delta: _Piece | None = None
    content_block: Json | None = None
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
        self._server_blocks: dict[int | None, tuple[Json, list[str]]] = {}
        """The open blocks of the server's own tools, each with the pieces of its input."""

    def read(self, event: _Event) -> None:
        match event.type:
            case "content_block_delta" if event.delta:
                self._read_piece(event.index, event.delta)
            case "content_block_start" if event.content_block:
                self._start_block(event.index, event.content_block)
            case "content_block_stop":
                self._stop_block(event.index)
            case "message_start" if event.message:
                self.served_model = event.message.model
                self._read_usage(event.message.usage)
            case "message_delta":
                if event.delta and event.delta.stop_reason:
                    self._stop_reason = event.delta.stop_reason
                if event.delta and event.delta.container:
                    self.reply.add_server_step("container", "", {"container": event.delta.container.get("id")})
                self._read_usage(event.usage)
            case "message_stop":
                self._stop()

    def _start_block(self, index: int | None, fields: Json) -> None:
        kind = str(fields.get("type"))
        if kind.endswith(("_tool_use", "_tool_result")):
            self.reply.count_size(len(str(fields)) + BLOCK_OVERHEAD)
            self._server_blocks[index] = fields, []
            self.begin_work(index)
        elif kind in ("text", "thinking", "redacted_thinking", "tool_use"):
            block = read_as(_Piece, fields, "A content block")
            if kind == "tool_use":
                self.reply.add_call(index, call_id=block.id, name=block.name, arguments=block.input)
            elif kind == "redacted_thinking":
                self._add_opaque(index, "redacted", str(block.data))
            else:
                self._read_piece(index, block)
            if kind.endswith("thinking"):
                self.begin_work(index)

    def _stop_block(self, index: int | None) -> None:
        self.end_work(index)
        if index not in self._server_blocks:
            return
        block, pieces = self._server_blocks.pop(index)
        words = ""
        if block["type"].endswith("_tool_use"):
            block["input"] = parse_arguments("".join(pieces)) or block.get("input") or {}
            words = describe_server_tool(block.get("name"), block["input"])
        self.reply.add_server_step(index, words, {"block": block})

    def _read_piece(self, index: int | None, piece: _Piece) -> None:
        reply = self.reply
        if piece.text:
            reply.add_text(index, piece.text)
        elif piece.partial_json:
            if (ToolCall, index) in reply.blocks:
                reply.add_call(index, arguments=piece.partial_json)
            elif index in self._server_blocks:
                reply.count_size(len(piece.partial_json) + DELTA_OVERHEAD)
                self._server_blocks[index][1].append(piece.partial_json)
        else:
            reply.add_text(index, piece.thinking, Reasoning)
            if piece.signature:
                self._add_opaque(index, "signature", piece.signature)
        for citation in [piece.citation] if piece.citation else piece.citations or ():
            reply.count_size(len(str(citation)))
            reply.block(Text, index).opaque.setdefault("citations", []).append(citation)
            reply.add_citation(index, citation.get("url"), citation.get("title"))

    def _add_opaque(self, index: int | None, name: str, value: str) -> None:
        self.reply.count_size(len(value) + BLOCK_OVERHEAD)
        opaque = self.reply.block(Reasoning, index).opaque
        opaque[name] = opaque.get(name, "") + value

    def _read_usage(self, usage: _Usage | None) -> None:
        if usage is None:
            return
        counts = self._counts
        for fields in (usage, usage.output_tokens_details, usage.server_tool_use):
            reported = msgspec.structs.asdict(fields) if fields else {}
            # These are running totals, of which an event may have only some.
            counts.update({name: count for name, count in reported.items() if isinstance(count, int)})
        read, written = counts["cache_read_input_tokens"], counts["cache_creation_input_tokens"]
        self.usage = Usage(
            input_tokens=counts["input_tokens"] + read + written,
            output_tokens=counts["output_tokens"],
            cache_read_tokens=read,
            cache_write_tokens=written,
            reasoning_tokens=counts["thinking_tokens"],
            web_searches=counts["web_search_requests"],
        )

    def _stop(self) -> None:
        reason = self._stop_reason
        if reason is None:
            self.fail("The message stopped with no stop reason.", "incomplete")
        elif reason == "schema_enforcement_failed":
            self.fail("The model could not keep to the schema.", "malformed")
        elif reason == "model_context_window_exceeded" and not self.reply.has_output:
            self.fail("The prompt fills the model's context window.", "context_overflow")
        else:
            self.paused = reason == "pause_turn"
            self.finish_with(_CUT_SHORT.get(reason, "stop"), closed=True)
