"""Splits bytes into server-sent events, with the same result wherever the bytes were cut.

It works on bytes, so only CR and LF end a line: U+2028 inside a JSON string does not.
"""

from codecs import BOM_UTF8

from nbfallback.errors import ModelError

MAX_EVENT_BYTES = 16 * 2**20

Event = tuple[bytes, bytes]
"""Its name, which may be empty, and its data."""


class EventParser:
    def __init__(self) -> None:
        self.stray = bytearray()
        """Lines that belong to no event, such as a bare JSON error or an HTML page."""
        self._unfinished = bytearray()
        self._after_cr = False
        self._name = b""
        self._data: bytes | bytearray | None = None

    def feed(self, chunk: bytes) -> list[Event]:
        if not chunk:
            return []
        lines = chunk.splitlines()
        if self._after_cr and chunk[0] == 10:
            del lines[0]
        self._after_cr = chunk[-1] == 13
        rest = lines.pop() if chunk[-1] not in b"\r\n" else b""
        if lines and self._unfinished:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
        if rest:
            _grow(self._unfinished, rest)
        events = []
        for line in lines:
            if not line:
                if self._data:
                    events.append((self._name, bytes(self._data)))
                self._name, self._data = b"", None
            elif self._data is None and line.startswith(b"data: "):
                self._data = line[6:]
            else:
                self._field(line)
        return events

    def end(self) -> list[Event]:
        """The last event, if no blank line followed it. Its data may be cut short."""
        return self.feed(b"\n\n\n")

    def _field(self, line: bytes) -> None:
        line = line.removeprefix(BOM_UTF8)
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"event":
            self._name = value.strip()
        elif field in (b"data", b"error"):
            if field == b"error":  # older llama.cpp builds report failures so
                self._name = field
            if self._data is None:
                self._data = value
            else:
                self._data = self._data if isinstance(self._data, bytearray) else bytearray(self._data)
                _grow(self._data, b"\n" + value)
        elif field not in (b"", b"id", b"retry"):
            _grow(self.stray, line + b"\n")


def _grow(buffer: bytearray, more: bytes) -> None:
    buffer += more
    if len(buffer) > MAX_EVENT_BYTES:
        buffer.clear()
        raise ModelError(f"The server sent over {MAX_EVENT_BYTES >> 20} MB with no end of an event.", kind="malformed")
