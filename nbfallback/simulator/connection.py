"""One kept-alive HTTP/1.1 connection of the loopback server.

A request is answered in a task that is cancelled when the client hangs up, so no stall outlives its caller.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import cast
from urllib.parse import unquote

import h11

MAX_REQUEST_BYTES = 32 * 2**20
Headers = Sequence[tuple[str, str]]


class Connection(asyncio.Protocol):
    method = path = ""
    _transport: asyncio.Transport

    def __init__(
        self,
        handle: Callable[["Connection", bytes], Awaitable[None]],
        refuse: Callable[["Connection", int, str], None],
        connections: set["Connection"],
    ) -> None:
        self._handle, self._refuse, self._connections = handle, refuse, connections
        self._http = h11.Connection(h11.SERVER)
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._body: list[bytes] = []
        self._received = 0
        self._unsent: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # Otherwise each small write waits 40 ms for the client to acknowledge the one before.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        if self._task:
            self._task.cancel()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._http.our_state is h11.MUST_CLOSE:
            # Let a refused client finish sending, or it would see a reset and not the reason.
            if self._received > 4 * MAX_REQUEST_BYTES:
                self.abort()
        elif self._received > MAX_REQUEST_BYTES:
            self._reject(413, f"A request may hold {MAX_REQUEST_BYTES // 2**20} MB at most.")
        else:
            self._http.receive_data(data)
            self._read()

    def start(self, status: int, headers: Headers) -> None:
        if self._http.our_state is not h11.SEND_RESPONSE or self._http.their_state is h11.SEND_BODY:
            headers = [*headers, ("connection", "close")]
        self._send(h11.Response(status_code=status, headers=list(headers)))

    def write(self, data: bytes) -> None:
        """Whatever is written with no pause in between goes out as one chunk."""
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(data)

    def end(self) -> None:
        self._flush()
        self._send(h11.EndOfMessage())

    def drop(self) -> None:
        """Hang up, once all that was written has gone."""
        self._flush()
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def _read(self) -> None:
        try:
            while not self._task:
                event = self._http.next_event()
                if event is h11.NEED_DATA:
                    break
                if isinstance(event, h11.Request):
                    self.method = event.method.decode()
                    self.path = unquote(event.target.partition(b"?")[0])
                    if self._http.they_are_waiting_for_100_continue:
                        self._send(h11.InformationalResponse(status_code=100, headers=[]))
                elif isinstance(event, h11.Data):
                    self._body.append(event.data)
                else:
                    self._task = self._loop.create_task(self._serve())
        except h11.RemoteProtocolError as error:
            self._reject(error.error_status_hint, "That is not a valid HTTP request.")

    async def _serve(self) -> None:
        body = b"".join(self._body)
        self._body, self._received = [], 0
        try:
            await self._handle(self, body)
        finally:
            reusable = self._http.our_state is h11.DONE and self._http.their_state is h11.DONE
            if not reusable:
                self.drop()
        if reusable:
            self._task = None
            self._http.start_next_cycle()
            self._read()

    def _reject(self, status: int, message: str) -> None:
        self._body = []
        if self._task:
            self.abort()
        else:
            self._refuse(self, status, message)
            self._transport.write_eof()

    def _flush(self) -> None:
        data, self._unsent = b"".join(self._unsent), []
        if data and self.method != "HEAD":
            self._send(h11.Data(data=data))

    def _send(self, event: h11.Event) -> None:
        if not self._transport.is_closing():
            self._transport.write(self._http.send(event) or b"")
