"""What the four protocols have in common: a request to read, and a reply made of blocks to write."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import msgspec

from nbfallback.errors import ModelError
from nbfallback.events import ReasoningDelta, TextDelta, ToolCallDelta
from nbfallback.messages import (
    FinishReason,
    Json,
    Message,
    Part,
    Request,
    ToolCall,
    ToolResult,
    Usage,
    Value,
)
from nbfallback.simulator.script import call_id

Role = Literal["user", "assistant", "tool"]
Kind = Literal["text", "reasoning", "call"]
SIGNATURE = "c2ltdWxhdGVk"
CREATED = 1_735_689_600


class Asked(Value, frozen=True):
    model: str
    request: Request
    stream: bool
    max_tokens: int | None


@dataclass
class Block:
    """A run of text, a run of reasoning, or one tool call."""

    kind: Kind
    index: int
    position: int = 0
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """For the protocols that carry an object. None if the script wrote something else."""
        try:
            return msgspec.json.decode(self.text or "{}", type=dict[str, Any])
        except msgspec.DecodeError:
            return None


class Speaker(ABC):
    """Writes one reply. Each method returns the bytes of a stream; `whole` is for a caller who wants none."""

    protocol: ClassVar[str]

    def __init__(self, asked: Asked) -> None:
        self.asked = asked
        self.blocks: list[Block] = []

    @staticmethod
    @abstractmethod
    def read(path: str, body: bytes) -> Asked:
        """Raises `msgspec.DecodeError` or a `bad_request` where a provider would answer 400."""

    @staticmethod
    @abstractmethod
    def refusal(error: ModelError) -> tuple[int, Json]:
        """The HTTP status and body for an error."""

    @abstractmethod
    def whole(self, reason: FinishReason, usage: Usage) -> Json: ...

    @abstractmethod
    def interruption(self, error: ModelError) -> bytes:
        """An error inside a stream that began with HTTP 200."""

    @abstractmethod
    def opening(self) -> bytes:
        """What the provider sends before it has any output."""

    def say(self, delta: TextDelta | ReasoningDelta | ToolCallDelta) -> bytes:
        at, block = len(self.blocks), None
        if isinstance(delta, ToolCallDelta):
            text = delta.arguments
            if delta.name:
                block = Block("call", at, delta.position, call_id(self.asked.request, delta.position), delta.name)
        else:
            text = delta.text
            kind: Kind = "text" if isinstance(delta, TextDelta) else "reasoning"
            if not at or self.blocks[-1].kind != kind:
                block = Block(kind, at)
        frames = b""
        if block:
            frames = self._end_last() + self._begin(block)
            self.blocks.append(block)
        if text:
            self.blocks[-1].pieces.append(text)
            frames += self._piece(self.blocks[-1], text)
        return frames

    def finish(self, reason: FinishReason, usage: Usage) -> bytes:
        return self._end_last() + self._closing(reason, usage)

    def _end_last(self) -> bytes:
        return self._end(self.blocks[-1]) if self.blocks else b""

    def _begin(self, block: Block) -> bytes:
        return b""

    def _end(self, block: Block) -> bytes:
        return b""

    @abstractmethod
    def _piece(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def _closing(self, reason: FinishReason, usage: Usage) -> bytes: ...


def frame(data: Json, event: str | None = None) -> bytes:
    return (f"event: {event}\n".encode() if event else b"") + b"data: " + msgspec.json.encode(data) + b"\n\n"


def bad_request(message: str) -> ModelError:
    return ModelError(message, kind="bad_request", http_status=400)


def history(turns: Iterable[tuple[Role, Part]]) -> tuple[Message, ...]:
    """Parts gathered into messages. As with a real provider, each call needs exactly one result."""
    messages: list[tuple[Role, list[Part]]] = []
    unanswered: dict[str, str] = {}
    for role, part in turns:
        starts = not messages or messages[-1][0] != role
        if starts and unanswered and role != "tool":
            break
        if isinstance(part, ToolCall):
            if part.id in unanswered:
                raise bad_request(f"Two tool calls have the id {part.id!r}.")
            unanswered[part.id] = part.name
        elif isinstance(part, ToolResult):
            if part.call_id not in unanswered:
                raise bad_request(f"The tool result {part.call_id!r} answers no call in the turn before it.")
            part = msgspec.structs.replace(part, name=unanswered.pop(part.call_id))
        if starts:
            messages.append((role, []))
        messages[-1][1].append(part)
    if unanswered:
        raise bad_request(f"The tool call {next(iter(unanswered))!r} has no result.")
    if not messages:
        raise bad_request("The request holds no message.")
    return tuple(Message(role, tuple(parts)) for role, parts in messages)
