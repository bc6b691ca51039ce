"""Server-sent events, in which every protocol but Bedrock's streams its reply."""

from codecs import BOM_UTF8

from nbfallback.errors import ModelError

MAX_EVENT_BYTES = 16 * 2**20


class EventParser:
    """Splits bytes into events. Only CR and LF end a line: U+2028 inside a JSON string does not."""

    def __init__(self) -> None:
        self.stray = bytearray()
        """Lines that belong to no event, such as a bare JSON error or an HTML page."""
        self._partial_line = bytearray()
        self._after_cr = False
        self._name = b""
        self._data = bytearray()
        """The event's data lines so far, each with a line feed after it."""

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        """The name, which may be empty, and the data of each event that this chunk completes."""
        if not chunk:
            return []
        lines = chunk.splitlines()
        if self._after_cr and chunk.startswith(b"\n"):  # a CRLF was split between two chunks
            del lines[0]
        self._after_cr = chunk.endswith(b"\r")
        rest = lines.pop() if chunk[-1] not in b"\r\n" else b""
        if lines and self._partial_line:
            lines[0] = bytes(self._partial_line) + lines[0]
            self._partial_line.clear()
        if rest:
            _append_within_limit(self._partial_line, rest)
        events = []
        for line in lines:
            if line:
                self._field(line)
                continue
            if data := bytes(self._data).removesuffix(b"\n"):
                events.append((self._name, data))
            self._name, self._data = b"", bytearray()
        return events

    def end(self) -> list[tuple[bytes, bytes]]:
        """The last event, if no blank line followed it. Its data may be cut short."""
        return self.feed(b"\n\n\n")

    def _field(self, line: bytes) -> None:
        line = line.removeprefix(BOM_UTF8)
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"event":
            self._name = value.strip()
        elif field in (b"data", b"error"):
            if field == b"error":  # older llama.cpp builds report failures in this field
                self._name = field
            _append_within_limit(self._data, value + b"\n")
        elif field not in (b"", b"id", b"retry"):
            _append_within_limit(self.stray, line + b"\n")


def _append_within_limit(buffer: bytearray, more: bytes) -> None:
    buffer += more
    if len(buffer) > MAX_EVENT_BYTES:
        buffer.clear()
        raise ModelError(f"The server sent over {MAX_EVENT_BYTES >> 20} MB with no end of an event.", kind="malformed")
