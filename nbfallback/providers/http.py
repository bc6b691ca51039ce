"""One streamed POST, over connections that every model on an event loop shares.

httpx's own pool takes time quadratic in its idle connections. So each transport here holds one connection,
and a plain list holds the idle transports. Going straight to a transport also means that no redirect is
followed and no cookie kept.
"""

import os
import ssl
import sys
import threading
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from time import monotonic
from typing import NamedTuple, Self, cast

import anyio
import httpx
from anyio.lowlevel import current_token

from nbfallback.errors import ModelError
from nbfallback.providers import keys
from nbfallback.providers.proxies import proxy_for

MAX_IDLE_CONNECTIONS = 128
KEEP_ALIVE_SECONDS = 30
MAX_ERROR_BODY = 64 * 1024

_HEADERS = {
    "content-type": "application/json",
    "accept": "text/event-stream, application/json",
    "accept-encoding": "identity",  # a compressor holds deltas back
    "user-agent": "nbfallback",
}
_LIMITS = httpx.Limits(max_connections=1, keepalive_expiry=KEEP_ALIVE_SECONDS)
_BROKEN = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
_parse_url = lru_cache(maxsize=256)(httpx.URL)


class _Route(NamedTuple):
    scheme: str
    host: str
    port: int | None
    proxy: str | None

    def __repr__(self) -> str:
        via = f" through the proxy {keys.public_url(self.proxy)}" if self.proxy else ""
        return f"{self.host}{f':{self.port}' if self.port else ''}{via}"

    def connect(self) -> httpx.AsyncHTTPTransport:
        try:
            authorities = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
            context = _trusting(*authorities) if self.scheme == "https" else _trusting_nobody()
            return httpx.AsyncHTTPTransport(verify=context, limits=_LIMITS, proxy=self.proxy)
        except OSError as error:
            problem = f"The certificates in SSL_CERT_FILE or SSL_CERT_DIR can't be read: {error}."
        except ImportError:
            problem = "A SOCKS proxy is set. Install httpx[socks] to use it."
        except (ValueError, httpx.InvalidURL):
            problem = "The proxy setting, such as HTTPS_PROXY, is not an http, https or socks5 URL."
        raise ModelError(problem, kind="network")


@cache
def _trusting(*_settings: str | None) -> ssl.SSLContext:
    return httpx.create_ssl_context()  # it reads the settings itself; they are only the cache's key


@cache
def _trusting_nobody() -> ssl.SSLContext:
    """For plain HTTP, where httpx wants a context that it will not use. Loading certificates takes 20 ms."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class _Pool:
    """The idle connections of one event loop in one process, oldest first."""

    _of_thread = threading.local()

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._idle: list[tuple[_Route, httpx.AsyncHTTPTransport, float]] = []
        self._lifetime = self._until_the_loop_ends()

    @classmethod
    async def current(cls) -> "_Pool":
        owner = os.getpid(), current_token()
        pool: _Pool | None = getattr(cls._of_thread, "pool", None)
        if pool is None or pool._owner != owner:
            pool = cls._of_thread.pool = cls(owner)
            await anext(pool._lifetime)
        return pool

    async def _until_the_loop_ends(self) -> AsyncGenerator[None, None]:
        # A loop closes its suspended generators as it shuts down. It offers no other such hook.
        try:
            yield
        finally:
            self._owner = None
            while self._idle:
                await _close(self._idle.pop()[1])

    def take(self, route: _Route) -> httpx.AsyncHTTPTransport | None:
        for position in reversed(range(len(self._idle))):
            if self._idle[position][0] == route:
                return self._idle.pop(position)[1]
        return None

    async def keep(self, route: _Route, transport: httpx.AsyncHTTPTransport) -> None:
        now = monotonic()
        idle = self._idle
        idle.append((route, transport, now + KEEP_ALIVE_SECONDS))
        while idle and (len(idle) > MAX_IDLE_CONNECTIONS or idle[0][2] < now):
            await _close(idle.pop(0)[1])


async def _close(resource: httpx.AsyncHTTPTransport | httpx.AsyncByteStream) -> None:
    with anyio.CancelScope(shield=True):
        await resource.aclose()


class Exchange:
    """A request and its reply. Leaving the block frees the connection, and turns httpx's errors into ours."""

    status: int
    headers: Mapping[str, str]
    chunks: AsyncGenerator[bytes, None]

    def __init__(self, url: str, headers: Mapping[str, str], body: bytes, read_timeout: float) -> None:
        """`read_timeout` bounds each wait on the socket, and raises `TimeoutError`."""
        try:
            target = _parse_url(url)
        except httpx.InvalidURL as error:
            raise ModelError(f"The URL is not valid: {error}", kind="not_found") from None
        scheme, host, port = target.scheme, target.raw_host.decode(), target.port
        self._route = _Route(scheme, host, port, proxy_for(scheme, host, port))
        self._request = httpx.Request(
            "POST",
            target,
            headers={**_HEADERS, **headers},
            content=body,
            extensions={"timeout": {"read": read_timeout}},
        )
        self._transport: httpx.AsyncHTTPTransport | None = None
        self._body: httpx.AsyncByteStream | None = None
        self._reusable = False

    async def __aenter__(self) -> Self:
        self._pool = await _Pool.current()
        self._callers_error = sys.exception()
        return self

    async def send(self) -> None:
        """Wait for the reply's status and headers."""
        response = None
        if transport := self._pool.take(self._route):
            self._transport = transport
            with suppress(*_BROKEN):  # the server may have closed it as we wrote, which is no failure
                response = await transport.handle_async_request(self._request)
        if response is None:
            self._transport = self._route.connect()
            response = await self._transport.handle_async_request(self._request)
        assert isinstance(response.stream, httpx.AsyncByteStream)
        self.status, self.headers, self._body = response.status_code, response.headers, response.stream
        self.chunks = cast("AsyncGenerator[bytes, None]", response.stream.__aiter__())

    async def error_body(self, seconds: float) -> bytes:
        """As much of a refusal's body as comes in that time. Its status already says what matters."""
        body = bytearray()
        with anyio.move_on_after(seconds), suppress(httpx.TransportError, OSError):
            async for chunk in self.chunks:
                body += chunk
                if len(body) > MAX_ERROR_BODY:
                    break
            else:
                self.drained()
        return bytes(body[:MAX_ERROR_BODY])

    def drained(self) -> None:
        """Note that the body was read to its end, so that the connection can serve again."""
        self._reusable = self.headers.get("connection", "").lower() != "close"

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self._body is not None:
            await self.chunks.aclose()
            await _close(self._body)
        if self._transport is not None:
            await (self._pool.keep(self._route, self._transport) if self._reusable else _close(self._transport))
        if isinstance(error, httpx.TimeoutException):
            raise TimeoutError
        if isinstance(error, httpx.TransportError | ssl.SSLError | UnicodeError):
            verb = "broke" if isinstance(error, _BROKEN) else "failed"
            reason = _reason(error, self._callers_error)
            raise ModelError(f"The connection to {self._route!r} {verb}: {reason}", kind="network")


def _reason(error: BaseException, unrelated: BaseException | None) -> str:
    """The innermost words, since httpx's own are often empty or just "All connection attempts failed"."""
    reason = "it was closed"
    cause: BaseException | None = error
    while cause is not None and cause is not unrelated:
        refused = isinstance(cause, ConnectionError) and cause.errno
        reason = os.strerror(refused) if refused else str(cause) or reason
        cause = cause.exceptions[0] if isinstance(cause, ExceptionGroup) else cause.__cause__ or cause.__context__
    return f"{reason.rstrip('.')}."
