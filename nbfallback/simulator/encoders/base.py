"""What the four protocols have in common: a request to read, and a reply made of blocks to write."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from nbfallback.errors import ModelError
from nbfallback.events import Delta, TextDelta, ToolCallDelta
from nbfallback.messages import (
    FinishReason,
    Image,
    Json,
    Message,
    OutputSpec,
    Part,
    Request,
    ToolCall,
    ToolResult,
    Usage,
    Value,
)
from nbfallback.providers.wire.reader import parse_arguments
from nbfallback.simulator.script import call_id

Role = Literal["user", "assistant", "tool"]
BlockKind = Literal["text", "reasoning", "call"]
TokenLimit = Annotated[int, Meta(ge=1)] | None

IMAGE = Image("image/*", b"")
"""Stands for any attachment. A simulated model counts it, but can't look at it."""
SIGNATURE = "c2ltdWxhdGVk"


class ParsedRequest(Value, frozen=True):
    model: str
    request: Request
    stream: bool
    max_tokens: int | None


class Block(Struct):
    """One text, reasoning or tool call of a reply."""

    kind: BlockKind
    index: int
    position: int = 0
    """A call's place among the calls, whereas `index` is its place among all blocks."""
    id: str = ""
    name: str = ""
    pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """For the protocols that carry an object. None if the script wrote something else."""
        return parse_arguments(self.text or "{}")


class ResponseEncoder(ABC):
    """Encodes one reply: as a stream, with the methods that return bytes, or at the end as `whole_reply`."""

    protocol: ClassVar[str]

    def __init__(self, parsed: ParsedRequest) -> None:
        self.parsed = parsed
        self.blocks: list[Block] = []

    @staticmethod
    @abstractmethod
    def parse_request(path: str, body: bytes) -> ParsedRequest:
        """Raises `msgspec.DecodeError` or a `ModelError` where a provider would answer 400."""

    @staticmethod
    @abstractmethod
    def error_response(error: ModelError) -> tuple[int, Json]:
        """The HTTP status and body for an error."""

    @abstractmethod
    def whole_reply(self, reason: FinishReason, usage: Usage) -> Json: ...

    def stream_error(self, error: ModelError) -> bytes:
        """An error inside a stream that began with HTTP 200."""
        _, body = self.error_response(error)
        return sse_event(body)

    def stream_start(self) -> bytes:
        """What the provider sends before it has any output."""
        return b""

    def add_delta(self, delta: Delta) -> bytes:
        events = b""
        if block := self._block_started_by(delta):
            events = self._end_last_block() + self._block_start(block)
            self.blocks.append(block)
        text = delta.arguments if isinstance(delta, ToolCallDelta) else delta.text
        if text:
            self.blocks[-1].pieces.append(text)
            events += self._block_delta(self.blocks[-1], text)
        return events

    def _block_started_by(self, delta: Delta) -> Block | None:
        index = len(self.blocks)
        if isinstance(delta, ToolCallDelta):
            if not delta.name:  # only a call's first delta has its name
                return None
            block_id = call_id(self.parsed.request, delta.position)
            return Block("call", index, position=delta.position, id=block_id, name=delta.name)
        kind: BlockKind = "text" if isinstance(delta, TextDelta) else "reasoning"
        return None if self.blocks and self.blocks[-1].kind == kind else Block(kind, index)

    def stream_end(self, reason: FinishReason, usage: Usage) -> bytes:
        return self._end_last_block() + self._final_events(reason, usage)

    def _end_last_block(self) -> bytes:
        return self._block_end(self.blocks[-1]) if self.blocks else b""

    def _block_start(self, block: Block) -> bytes:
        return b""

    def _block_end(self, block: Block) -> bytes:
        return b""

    @abstractmethod
    def _block_delta(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def _final_events(self, reason: FinishReason, usage: Usage) -> bytes: ...


def sse_event(data: Json, name: str | None = None) -> bytes:
    name_line = f"event: {name}\n".encode() if name else b""
    return name_line + b"data: " + msgspec.json.encode(data) + b"\n\n"


def _bad_request(message: str) -> ModelError:
    return ModelError(message, kind="bad_request", http_status=400)


def to_messages(parts_with_roles: Iterable[tuple[Role, Part]]) -> tuple[Message, ...]:
    """Parts gathered into messages. As with a real provider, each call needs exactly one result."""
    messages: list[tuple[Role, list[Part]]] = []
    unanswered: dict[str, str] = {}
    for role, part in parts_with_roles:
        starts_message = not messages or messages[-1][0] != role
        if starts_message and unanswered and role != "tool":
            break
        if isinstance(part, ToolCall):
            if part.id in unanswered:
                raise _bad_request(f"Two tool calls have the id {part.id!r}.")
            unanswered[part.id] = part.name
        elif isinstance(part, ToolResult):
            if part.call_id not in unanswered:
                raise _bad_request(f"The tool result {part.call_id!r} answers no call in the turn before it.")
            part = msgspec.structs.replace(part, name=unanswered.pop(part.call_id))
        if starts_message:
            messages.append((role, []))
        messages[-1][1].append(part)
    if unanswered:
        raise _bad_request(f"The tool call {next(iter(unanswered))!r} has no result.")
    if not messages:
        raise _bad_request("The request holds no message.")
    return tuple(Message(role, tuple(parts)) for role, parts in messages)


class Content(Struct):
    """A part of a message, in the form that OpenAI and Anthropic share."""

    type: str
    text: str | None = None


class Format(Struct):
    name: str = "output"
    schema: Json | None = None

    @property
    def spec(self) -> OutputSpec | None:
        return None if self.schema is None else OutputSpec(self.name, self.schema)


def text_of(content: str | list[Content] | None) -> str:
    return content if isinstance(content, str) else "".join(part.text or "" for part in content or ())
