"""Reading a reply, in the three stages that every protocol shares.

`EventParser` splits bytes into server-sent events. A protocol's `Reader` decodes each event. `ReplyBuilder`
collects the text, reasoning and tool calls, and makes a delta of each piece.

A reply is an answer only if `Reader.finish` is set and `Reader.failure` is not. Deltas that came before a failure
are still handed on, so the outcome does not depend on how the bytes were split.
"""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable
from time import monotonic
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from nbfallback.errors import ErrorKind, ModelError
from nbfallback.events import ModelEvent, ReasoningDelta, TextDelta, ToolCallDelta
from nbfallback.messages import Citation, FinishReason, Json, Message, Part, Reasoning, Response, Text, ToolCall, Usage
from nbfallback.providers.failures import failure_in_stream, plain_text
from nbfallback.providers.think_tags import ThinkTagFilter, separate_reasoning
from nbfallback.providers.wire.sse import EventParser
from nbfallback.text import well_formed

MAX_BODY_BYTES = 256 * 2**20
MAX_REPLY_SIZE = 16_000_000
"""In characters. The longest replies that models can write are a tenth of this."""
DELTA_OVERHEAD, BLOCK_OVERHEAD = 16, 1000
"""What each delta and each block counts towards that size, so that a flood of tiny ones is bounded too."""
SILENT_WORK_TIMEOUTS = 3
"""For how many idle timeouts keep-alives count as progress, while a model thinks or searches with nothing to show."""

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=10**12)] | None
BlockKind = type[Text | Reasoning | ToolCall]
_decode_object = msgspec.json.Decoder(Json).decode


def parse_arguments(arguments: str) -> Json | None:
    """A call's arguments, or None unless they are one whole JSON object."""
    try:
        return _decode_object(arguments)
    except (ValueError, RecursionError):
        return None


def new_call_id() -> str:
    return os.urandom(5).hex()[:9]


def read_as(struct: type[T], fields: Json, noun: str) -> T:
    """For JSON that is first decoded as it is, because some of it must be sent back."""
    try:
        return msgspec.convert(fields, struct, strict=False)
    except ValueError as error:
        raise ModelError(f"{noun} is not what the protocol promises: {error}", kind="malformed") from None


def describe_server_tool(name: Any, given: Any) -> str:
    """What a provider's own tool was asked to do, in a line."""
    fields = given if isinstance(given, dict) else {}
    queries = fields.get("queries") or fields.get("query")
    if queries and "web" in str(name).lower():
        return f"Searched the web: {'; '.join(map(str, queries)) if isinstance(queries, list) else queries}"
    return f"Opened {fields['url']}" if fields.get("url") else f"Used the provider's tool {name}."


class Block(msgspec.Struct):
    """One text, reasoning or tool call of a reply."""

    kind: BlockKind
    position: int
    """How many tool calls came before it."""
    pieces: list[str] = []
    opaque: Json = {}
    citations: list[Citation] = []
    id: str = ""
    name: str = ""
    cut_off: bool = False
    high_surrogate: str = ""
    """The first half of a character whose second half should come in the next piece."""

    @property
    def content(self) -> str:
        return "".join(self.pieces)


class ReplyBuilder:
    """An assistant turn as it streams in. Pieces with the same kind and key belong to one block."""

    def __init__(self) -> None:
        self.events: list[ModelEvent] = []
        """Deltas that have not been handed on yet."""
        self.blocks: dict[tuple[BlockKind, Hashable], Block] = {}
        self.has_surrogates = False
        self.call_count = 0
        self._size = 0
        self._think_tags = ThinkTagFilter()

    def block(self, kind: BlockKind, key: Hashable) -> Block:
        block = self.blocks.get((kind, key))
        if block is None:
            self.count_size(BLOCK_OVERHEAD)
            block = self.blocks[kind, key] = Block(kind, self.call_count)
            if kind is ToolCall:
                self.call_count += 1
        return block

    def add_text(self, key: Hashable, text: str | None, kind: BlockKind = Text) -> None:
        """Add to a block of text or, if `kind` says so, of reasoning."""
        piece = self._add_piece(self.block(kind, key), text) if text else ""
        if not piece:
            return
        if kind is Reasoning:
            self.events.append(ReasoningDelta(piece))
        elif self._think_tags.is_done:
            self.events.append(TextDelta(piece))
        else:
            self.events += self._think_tags.feed(piece)

    def add_citation(self, key: Hashable, url: Any, title: Any) -> None:
        if url and isinstance(url, str):
            citation = Citation(url, title if isinstance(title, str) else "")
            self.count_size(len(citation.url) + len(citation.title) + DELTA_OVERHEAD)
            self.block(Text, key).citations.append(citation)

    def add_server_step(self, key: Hashable, words: str, opaque: Json) -> None:
        """A use of one of the provider's own tools. It is shown as reasoning, and `opaque` goes back to the model."""
        self.count_size(len(str(opaque)))
        self.block(Reasoning, key).opaque = opaque
        self.add_text(key, f"\n{words}\n" if words else "", Reasoning)

    def add_call(
        self, key: Hashable, *, call_id: str | None = None, name: str | None = None, arguments: Any = None
    ) -> Block:
        """Add to a call. The first id and name stand, and `arguments` is a piece of JSON text or a whole value."""
        block = self.block(ToolCall, key)
        new_name = well_formed(name) if name and not block.name else ""
        block.name += new_name
        if call_id and not block.id:
            block.id = call_id
        if arguments and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        piece = self._add_piece(block, arguments) if arguments else ""
        if new_name or piece:
            self.count_size(len(new_name) + len(call_id or ""))
            self.events.append(ToolCallDelta(block.position, new_name, piece))
        return block

    def _add_piece(self, block: Block, text: str) -> str:
        self.count_size(len(text) + DELTA_OVERHEAD)
        if self.has_surrogates:  # a server may split the two halves of an emoji between deltas
            text, block.high_surrogate = block.high_surrogate + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, block.high_surrogate = text[:-1], text[-1]
            text = well_formed(text)
        block.pieces.append(text)
        return text

    def count_size(self, characters: int) -> None:
        """Count something that is kept in memory towards the limit of a reply."""
        self._size += characters
        if self._size > MAX_REPLY_SIZE:
            raise ModelError(f"The reply passed the limit of {MAX_REPLY_SIZE:,} characters.", kind="malformed")

    def flush(self) -> None:
        """The stream has ended. Half a character becomes a replacement character, and half a tag is no tag."""
        for (kind, key), block in self.blocks.items():
            if block.high_surrogate:
                block.high_surrogate = ""
                if kind is ToolCall:
                    self.add_call(key, arguments="\ufffd")
                else:
                    self.add_text(key, "\ufffd", kind)
        self.events += self._think_tags.flush()

    @property
    def has_output(self) -> bool:
        return any(block.pieces or block.name for block in self.blocks.values())

    def text_so_far(self) -> str:
        return Message("assistant", self.parts(cut_short=True)).text

    def parts(self, *, cut_short: bool) -> tuple[Part, ...]:
        blocks = [
            block for block in self.blocks.values() if block.pieces or block.name or block.opaque or block.citations
        ]
        calls = [block for block in blocks if block.kind is ToolCall]
        parts: list[Part] = []
        used_ids: set[str] = set()
        for block in blocks:
            content, opaque = block.content, block.opaque or None
            if block.kind is Text:
                parts.append(Text(content, opaque, tuple(dict.fromkeys(block.citations))))
            elif block.kind is Reasoning:
                parts.append(Reasoning(content, opaque))
            else:
                call_id = block.id if block.id and block.id not in used_ids else new_call_id()
                used_ids.add(call_id)
                # The last call may look whole and not be: some servers close its brackets themselves.
                unfinished = cut_short and (block is calls[-1] or parse_arguments(content) is None)
                cut_off = block.cut_off or unfinished
                arguments = "{}" if not cut_off and content.strip() in ("", "null") else content
                parts.append(ToolCall(call_id, block.name, arguments, cut_off=cut_off, opaque=opaque))
        return separate_reasoning(tuple(parts), cut_short=cut_short)


class WireStruct(msgspec.Struct, gc=False):
    """The fields that we read from a provider's JSON. Any may be missing or null."""


class TokenDetails(WireStruct):
    """The breakdown of a token count, on both of OpenAI's protocols."""

    cached_tokens: Count = None
    cache_write_tokens: Count = None
    reasoning_tokens: Count = None


class BilledUsage(WireStruct):
    """What OpenRouter adds to the usage of both of OpenAI's protocols."""

    cost: Any = None
    is_byok: Any = None
    cost_details: Any = None

    @property
    def billed(self) -> float | None:
        """With the user's own key for the upstream provider, `cost` is only the gateway's fee."""
        amounts = [self.cost]
        if self.is_byok is True:
            details = self.cost_details if isinstance(self.cost_details, dict) else {}
            amounts.append(details.get("upstream_inference_cost"))
        are_dollars = all(type(amount) in (int, float) and 0 <= amount < 1e6 for amount in amounts)
        return float(sum(amounts)) if are_dollars else None


class EventData(WireStruct):
    """The JSON of one event."""

    error: Any = None

    @property
    def failed(self) -> bool:
        return bool(self.error)


class Reader(ABC):
    """Reads one reply. A protocol supplies the `decoder` of its events, and `read`."""

    decoder: ClassVar[msgspec.json.Decoder[Any]]
    essential_events: ClassVar[tuple[str, ...]] = ("", "message")
    """An event with one of these names fails the reply if it can't be decoded. Any other is skipped."""

    def __init__(self) -> None:
        self.reply = ReplyBuilder()
        self.usage: Usage | None = None
        self.billed: float | None = None
        """US dollars, where the server says what it charged."""
        self.served_model: str | None = None
        self.finish: FinishReason | None = None
        self.finished_at = 0.0
        self.closed = False
        """The protocol's last event has come."""
        self.paused = False
        """The server stopped in the middle of its own tools, and goes on if it is sent the turn so far."""
        self.failure: ModelError | None = None
        self._open_work: set[Hashable] = set()
        self._progressed_at = 0.0
        self._parser = EventParser()
        self._bytes_read = 0

    @abstractmethod
    def read(self, event: Any) -> None:
        """Add one decoded event to the reply."""

    def read_done(self) -> None:
        """`data: [DONE]` has come. Gateways add it to every protocol, but only in Chat Completions is it a finish."""
        return

    def read_refusal(self, body: bytes) -> None:
        """See the body of an error, whether it came with an error status or inside the stream."""
        return

    def response_with_rejected_call(self, spec: str, error: ModelError) -> Response | None:
        """If the error says only that the model called a tool wrongly, the reply that holds that call."""
        return None

    def begin_work(self, key: Hashable) -> None:
        """A block of reasoning, or of the server's own tools, has opened. It may show nothing for minutes."""
        self.reply.count_size(DELTA_OVERHEAD)
        self._open_work.add(key)
        self._progressed_at = monotonic()

    def end_work(self, key: Hashable) -> None:
        self._open_work.discard(key)

    def is_working(self, idle_timeout: float) -> bool:
        """Whether the chunk that was just fed shows progress although it gave no delta."""
        return bool(self._open_work) and monotonic() - self._progressed_at < SILENT_WORK_TIMEOUTS * idle_timeout

    def finish_with(self, reason: FinishReason, *, closed: bool) -> None:
        self.finish, self.closed, self.finished_at = reason, closed, monotonic()

    def fail(self, message: str, kind: ErrorKind) -> None:
        self.failure = ModelError(message, kind=kind)

    def feed(self, chunk: bytes) -> list[ModelEvent]:
        """The deltas that this chunk completes."""
        try:
            self._bytes_read += len(chunk)
            if self._bytes_read > MAX_BODY_BYTES:
                raise ModelError(f"The reply passed the limit of {MAX_BODY_BYTES >> 20} MB.", kind="malformed")
            for name, data in self._parser.feed(chunk):
                if self.failure or self.closed:
                    break
                if not self._read_event(name, data):
                    self.fail(f"An event is not what the protocol promises: {plain_text(data)}", "malformed")
        except ModelError as error:
            self.failure = error
        events, self.reply.events = self.reply.events, []
        if events and self._open_work:
            self._progressed_at = monotonic()
        return events

    def end(self) -> list[ModelEvent]:
        """The last deltas, once no more bytes will come. An event that was cut short is ignored."""
        try:
            if self.failure is None and not self.closed:
                for name, data in self._parser.end():
                    self._read_event(name, data)
            self._read_stray(bytes(self._parser.stray).strip())
            self.reply.flush()
        except ModelError as error:
            self.failure = error
        return self.reply.events

    def _read_stray(self, stray: bytes) -> None:
        """Gemini reports errors as bare JSON, and a server that does not stream sends one whole object."""
        if not stray or self.failure:
            return
        self._read_event(b"", stray)
        cut_inside_a_field_name = b"data".startswith(stray) or b"event".startswith(stray)
        if not (self.finish or self.failure or self.reply.blocks or cut_inside_a_field_name):
            self.fail(f"The reply is not an event stream: {plain_text(stray)}", "malformed")

    def _read_event(self, name: bytes, data: bytes) -> bool:
        """Returns False for an essential event that can't be decoded."""
        try:
            event = self.decoder.decode(data)
        except (ValueError, RecursionError):
            value = None
            try:
                # Python's own parser is slower, but it accepts lone surrogates, which the builder then mends.
                value = json.loads(data.decode(errors="replace"))
                event = msgspec.convert(value, self.decoder.type, strict=False)
            except (ValueError, RecursionError):
                return self._read_undecodable(name, data, fields=value if isinstance(value, dict) else {})
            self.reply.has_surrogates = True
        self.read(event)  # even an error may carry usage
        if event.failed or name == b"error":
            self.read_refusal(data)
            self.failure = failure_in_stream(data)
        return True

    def _read_undecodable(self, name: bytes, data: bytes, fields: Json) -> bool:
        if data.strip() == b"[DONE]":
            self.read_done()
        elif name == b"error" or fields.get("error"):
            self.failure = failure_in_stream(data)
        elif not data.isspace():
            event_name = name.decode(errors="replace") or fields.get("type", "")
            return event_name not in self.essential_events
        return True

    def response(self, spec: str, cost: float | None) -> Response:
        assert self.finish is not None
        cut_short = self.finish in ("length", "filtered")
        parts = self.reply.parts(cut_short=cut_short)
        reason = self.finish
        if not cut_short:
            reason = "tool_calls" if any(isinstance(part, ToolCall) for part in parts) else "stop"
        message = Message("assistant", parts, origin=spec)
        response = Response(message, reason, model=spec, served_model=self.served_model, usage=self.usage, cost=cost)
        if self.reply.has_surrogates:  # ids and signatures may hold some too
            text = json.dumps(msgspec.to_builtins(response), ensure_ascii=False)
            return msgspec.convert(json.loads(well_formed(text)), Response)
        return response
