"""What reading a reply has in common across protocols: bytes in, deltas out, and at last one verdict.

A reply is an answer only if `finish` is set and `failure` is not. Deltas that came before a failure are
still handed on, so the outcome does not depend on how the bytes were split.
"""

import json
from abc import ABC, abstractmethod
from time import monotonic
from typing import Annotated, Any, ClassVar

import msgspec

from nbfallback.errors import ErrorKind, ModelError
from nbfallback.events import ModelEvent
from nbfallback.messages import FinishReason, Message, Response, ToolCall, Usage
from nbfallback.providers.failures import failure_in_stream, plain_text
from nbfallback.providers.wire.draft import Draft
from nbfallback.providers.wire.sse import EventParser
from nbfallback.text import well_formed

MAX_BODY_BYTES = 256 * 2**20

Count = Annotated[int, msgspec.Meta(ge=0, le=10**12)] | None


class Shape(msgspec.Struct, gc=False):
    """The fields that we read from a provider's JSON. Any may be missing or null."""


class Frame(Shape):
    """One event's data."""

    error: Any = None

    @property
    def failed(self) -> bool:
        return bool(self.error)


class Reader(ABC):
    decoder: ClassVar[msgspec.json.Decoder[Any]]
    event_names: ClassVar[tuple[str, ...]] = ("", "message")
    """Events that must be readable. One of any other name may hold anything."""

    def __init__(self) -> None:
        self.draft = Draft()
        self.usage: Usage | None = None
        self.served_model: str | None = None
        self.finish: FinishReason | None = None
        self.finished_at = 0.0
        self.closed = False
        """The protocol's last event has come."""
        self.failure: ModelError | None = None
        self._parser = EventParser()
        self._room = MAX_BODY_BYTES

    @abstractmethod
    def read(self, frame: Any) -> None:
        """Add one decoded event to the draft."""

    def read_done(self) -> None:  # noqa: B027
        """`data: [DONE]` has come. Gateways add it to every protocol, but it proves something in only one."""

    def finish_with(self, reason: FinishReason, *, closed: bool) -> None:
        self.finish, self.closed, self.finished_at = reason, closed, monotonic()

    def fail(self, message: str, kind: ErrorKind) -> None:
        self.failure = ModelError(message, kind=kind)

    def feed(self, chunk: bytes) -> list[ModelEvent]:
        try:
            self._room -= len(chunk)
            if self._room < 0:
                raise ModelError(f"The reply passed the limit of {MAX_BODY_BYTES >> 20} MB.", kind="malformed")
            for name, data in self._parser.feed(chunk):
                if self.failure is None and not self.closed and not self._event(name, data):
                    self.fail(f"An event is not what the protocol promises: {plain_text(data)}", "malformed")
        except ModelError as error:
            self.failure = error
        events, self.draft.events = self.draft.events, []
        return events

    def end(self) -> list[ModelEvent]:
        """No more bytes will come. An event that they stopped inside counts for nothing."""
        try:
            if self.failure is None and not self.closed:
                for name, data in self._parser.end():
                    self._event(name, data)
            self._read_stray(bytes(self._parser.stray).strip())
            self.draft.release_held()
        except ModelError as error:
            self.failure = error
        return self.draft.events

    def _read_stray(self, stray: bytes) -> None:
        """Gemini reports errors as bare JSON, and a server that does not stream sends one whole object."""
        if not stray or self.failure:
            return
        self._event(b"", stray)
        cut_inside_a_field_name = b"data".startswith(stray) or b"event".startswith(stray)
        if not (self.finish or self.failure or self.draft.blocks or cut_inside_a_field_name):
            self.fail(f"The reply is not an event stream: {plain_text(stray)}", "malformed")

    def _event(self, name: bytes, data: bytes) -> bool:
        """Whether it could be read."""
        try:
            frame = self.decoder.decode(data)
        except (ValueError, RecursionError):
            return self._unusual_event(name, data)
        self._read(name, data, frame)
        return True

    def _read(self, name: bytes, data: bytes, frame: Frame) -> None:
        self.read(frame)  # even an error may carry usage
        if frame.failed or name == b"error":
            self.failure = failure_in_stream(data)

    def _unusual_event(self, name: bytes, data: bytes) -> bool:
        if data.strip() == b"[DONE]":
            self.read_done()
            return True
        value = None
        try:
            # Python's parser lets lone surrogates through, and the draft mends them.
            value = json.loads(data.decode(errors="replace"))
            frame = msgspec.convert(value, self.decoder.type, strict=False)
        except (ValueError, RecursionError):
            fields = value if isinstance(value, dict) else {}
            if name == b"error" or fields.get("error"):
                self.failure = failure_in_stream(data)
                return True
            return (name.decode(errors="replace") or fields.get("type", "")) not in self.event_names or data.isspace()
        self.draft.has_surrogates = True
        self._read(name, data, frame)
        return True

    def response(self, spec: str, cost: float | None) -> Response:
        assert self.finish is not None
        cut_short = self.finish in ("length", "filtered")
        parts = self.draft.parts(cut_short=cut_short)
        calls = any(isinstance(part, ToolCall) for part in parts)
        reason: FinishReason = self.finish if cut_short else "tool_calls" if calls else "stop"
        response = Response(Message("assistant", parts, spec), reason, spec, self.served_model, self.usage, cost)
        if self.draft.has_surrogates:  # in ids, names and signatures too
            text = json.dumps(msgspec.to_builtins(response), ensure_ascii=False)
            return msgspec.convert(json.loads(well_formed(text)), Response)
        return response
