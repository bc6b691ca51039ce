"""AWS's binary event stream, in which Bedrock sends what other providers send as server-sent events.

A message is its length, the length of its headers, a checksum of those two, the headers, the payload, and a checksum
of all that. Numbers are big-endian.
"""

import json
import struct
from abc import abstractmethod
from collections.abc import Iterator
from zlib import crc32

from nbfallback.errors import ModelError
from nbfallback.events import ModelEvent
from nbfallback.providers.failures import failure_of_reply, plain_text
from nbfallback.providers.wire.reader import Reader
from nbfallback.providers.wire.sse import MAX_EVENT_BYTES

_PRELUDE = struct.Struct(">III")
_CHECKSUM_BYTES = 4
_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
"""By a header's type. The other types are bytes and strings, which start with their length."""
_STATUSES = {
    "validationexception": 400,
    "accessdeniedexception": 403,
    "modeltimeoutexception": 408,
    "throttlingexception": 429,
    "serviceunavailableexception": 503,
}


class EventStreamReader(Reader):
    """Turns each message into a server-sent event, which is then read as for any other provider."""

    def __init__(self) -> None:
        super().__init__()
        self._unread = bytearray()

    @abstractmethod
    def event_data(self, event_type: str, payload: bytes) -> bytes:
        """The JSON that `decoder` takes for this message. Raises `ValueError` if the payload is not as promised."""

    def feed(self, chunk: bytes) -> list[ModelEvent]:
        self._unread += chunk
        frames, failure = [], None
        try:
            for headers, payload in self._messages():
                frames.append(self._frame(headers, payload))
        except ModelError as error:
            failure = error
        except (ValueError, IndexError, RecursionError):
            failure = ModelError("A message of the event stream is damaged.", kind="malformed")
        events = super().feed(b"".join(frames))
        if not self.closed:
            self.failure = self.failure or failure
        return events

    def _frame(self, headers: dict[str, str], payload: bytes) -> bytes:
        if headers.get(":message-type", "event") != "event":
            name = headers.get(":exception-type") or headers.get(":error-code", "")
            body = payload or json.dumps({"message": headers.get(":error-message", name)}).encode()
            raise failure_of_reply(_STATUSES.get(name.lower(), 500), {}, body)
        data = self.event_data(headers.get(":event-type", ""), payload)
        return b"data: %b\n\n" % b" ".join(data.splitlines())

    def _messages(self) -> Iterator[tuple[dict[str, str], bytes]]:
        unread = self._unread
        while len(unread) >= _PRELUDE.size:
            length, headers_length, checksum = _PRELUDE.unpack_from(unread)
            payload_start = _PRELUDE.size + headers_length
            if crc32(unread[:8]) != checksum or not payload_start + _CHECKSUM_BYTES <= length <= MAX_EVENT_BYTES:
                raise ModelError(f"The reply is not an AWS event stream: {plain_text(bytes(unread))}", kind="malformed")
            if len(unread) < length:
                return
            message = bytes(unread[: length - _CHECKSUM_BYTES])
            if crc32(message) != int.from_bytes(unread[len(message) : length]):
                raise ValueError
            del unread[:length]
            yield _read_headers(message[_PRELUDE.size : payload_start]), message[payload_start:]


def _read_headers(data: bytes) -> dict[str, str]:
    headers = {}
    position = 0
    while position < len(data):
        name_end = position + 1 + data[position]
        name, value_type, start = data[position + 1 : name_end], data[name_end], name_end + 1
        if value_type in _VALUE_BYTES:
            position = start + _VALUE_BYTES[value_type]
        else:
            position = start + 2 + int.from_bytes(data[start : start + 2])
            headers[name.decode()] = data[start + 2 : position].decode(errors="replace")
    return headers
