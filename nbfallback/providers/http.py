"""One streamed POST, over connections that every model on an event loop shares.

httpx's own pool takes time quadratic in its idle connections. So each transport here holds one connection,
and a plain list holds the idle transports. Going straight to a transport also means that no redirect is
followed and no cookie kept.
"""

import os
import ssl
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import suppress
from functools import cache
from ipaddress import ip_address, ip_network
from time import monotonic
from typing import NamedTuple, Self, cast
from urllib.request import getproxies, proxy_bypass

import anyio
import httpx
from anyio.lowlevel import current_token

from nbfallback.errors import ModelError
from nbfallback.messages import Value
from nbfallback.providers import keys
from nbfallback.providers.failures import MAX_ERROR_BODY, failure_of_reply
from nbfallback.providers.limits import report_headers

MAX_IDLE_CONNECTIONS = 128
KEEP_ALIVE_SECONDS = 30
CONNECT_SECONDS = 5.0
"""For reaching a host, and again for the TLS handshake. A firewall that drops packets gives no other sign."""

_HEADERS = {
    "content-type": "application/json",
    "accept": "text/event-stream, application/json",
    "accept-encoding": "identity",  # a compressor holds deltas back
    "user-agent": "nbfallback",
}
_LIMITS = httpx.Limits(max_connections=1, keepalive_expiry=KEEP_ALIVE_SECONDS)
_BROKEN = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
_CONNECTION_ERRORS: dict[type, str] = {
    ConnectionRefusedError: "Connection refused",
    ConnectionResetError: "Connection reset by peer",
    ConnectionAbortedError: "Connection aborted",
    BrokenPipeError: "Broken pipe",
}
"""By class, since asyncio's own messages leave the cause out, and `os.strerror` does not know Windows' numbers."""
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
)
"""Where Debian, Red Hat and SUSE keep their authorities. The OpenSSL that comes with conda does not look there."""
_thread_state = threading.local()


class _Route(NamedTuple):
    scheme: str
    host: str
    port: int | None
    proxy: str | None

    def __repr__(self) -> str:
        address = f"{self.host}:{self.port}" if self.port else self.host
        return f"{address} through the proxy {keys.public_url(self.proxy)}" if self.proxy else address

    def connect(self) -> httpx.AsyncHTTPTransport:
        try:
            context = _ssl_context(self.scheme, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
            return httpx.AsyncHTTPTransport(verify=context, limits=_LIMITS, proxy=self.proxy)
        except OSError as error:
            problem = f"The certificates in SSL_CERT_FILE or SSL_CERT_DIR can't be read: {error}."
        except ImportError:
            problem = "A SOCKS proxy is set. Install httpx[socks] to use it."
        except (ValueError, httpx.InvalidURL):
            problem = "The proxy setting, such as HTTPS_PROXY, is not an http, https or socks5 URL."
        raise ModelError(problem, kind="network")


@cache
def _ssl_context(scheme: str, cert_file: str | None, cert_dir: str | None) -> ssl.SSLContext:
    """Cached, as loading certificates takes 20 ms. httpx reads the two settings itself: they only key the cache."""
    if scheme != "https":
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # httpx wants a context even for plain HTTP, but never uses it
    if cert_file or cert_dir:
        return httpx.create_ssl_context()
    if sys.platform in ("win32", "darwin"):
        import truststore

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # Elsewhere the store is a file, which truststore would load again for every connection.
    context = httpx.create_ssl_context()  # certifi's authorities, for a container that has none
    context.load_default_certs()
    for bundle in _SYSTEM_BUNDLES:
        with suppress(OSError):
            context.load_verify_locations(bundle)
    return context


class _IdleConnection(Value, frozen=True):
    route: _Route
    transport: httpx.AsyncHTTPTransport
    expires_at: float


class _Pool:
    """The idle connections of one event loop in one process, oldest first."""

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.shutdown_hook = self._close_at_shutdown()
        self._idle: list[_IdleConnection] = []

    async def _close_at_shutdown(self) -> AsyncGenerator[None, None]:
        # An event loop closes its suspended generators as it shuts down. It offers no other such hook.
        try:
            yield
        finally:
            self.owner = None
            while self._idle:
                await _close(self._idle.pop().transport)

    def take(self, route: _Route) -> httpx.AsyncHTTPTransport | None:
        for position in reversed(range(len(self._idle))):
            if self._idle[position].route == route:
                return self._idle.pop(position).transport
        return None

    async def keep(self, route: _Route, transport: httpx.AsyncHTTPTransport) -> None:
        now = monotonic()
        self._idle.append(_IdleConnection(route, transport, expires_at=now + KEEP_ALIVE_SECONDS))
        while self._idle and (len(self._idle) > MAX_IDLE_CONNECTIONS or self._idle[0].expires_at < now):
            await _close(self._idle.pop(0).transport)


async def _current_pool() -> _Pool:
    owner = os.getpid(), current_token()
    pool: _Pool | None = getattr(_thread_state, "pool", None)
    if pool is None or pool.owner != owner:
        pool = _thread_state.pool = _Pool(owner)
        await anext(pool.shutdown_hook)
    return pool


async def _close(resource: httpx.AsyncHTTPTransport | httpx.AsyncByteStream) -> None:
    with anyio.CancelScope(shield=True):
        await resource.aclose()


class HttpStream:
    """A request and its reply. Leaving the block frees the connection, and turns httpx's errors into ours."""

    chunks: AsyncGenerator[bytes, None]

    def __init__(self, url: str, headers: Mapping[str, str], body: bytes, read_timeout: float) -> None:
        """`read_timeout` bounds each wait on the socket, and raises `TimeoutError`."""
        try:
            target = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise ModelError(f"The URL is not valid: {error}", kind="not_found") from None
        scheme, host, port = target.scheme, target.raw_host.decode(), target.port
        self._route = _Route(scheme, host, port, proxy_for(scheme, host, port))
        self._request = httpx.Request(
            "POST",
            target,
            headers={**_HEADERS, **headers},
            content=body,
            extensions={"timeout": {"connect": CONNECT_SECONDS, "read": read_timeout}},
        )
        self._transport: httpx.AsyncHTTPTransport | None = None
        self._body: httpx.AsyncByteStream | None = None
        self._reusable = False

    async def __aenter__(self) -> Self:
        self._pool = await _current_pool()
        self._callers_error = sys.exception()
        return self

    async def send(
        self, timeout: float, error_body_timeout: float, on_refusal: Callable[[bytes], None] | None = None
    ) -> None:
        """Wait for the reply's headers, after which `chunks` has its body. Raises unless the status is a success."""
        with anyio.fail_after(timeout):
            response = await self._response()
        assert isinstance(response.stream, httpx.AsyncByteStream)
        self._headers, self._body = response.headers, response.stream
        self.chunks = cast("AsyncGenerator[bytes, None]", aiter(response.stream))
        report_headers(response.headers)
        if response.status_code >= 300:
            body = await self._error_body(error_body_timeout)
            if on_refusal:
                on_refusal(body)
            raise failure_of_reply(response.status_code, response.headers, body)

    async def _response(self) -> httpx.Response:
        self._transport = self._pool.take(self._route)
        if self._transport is not None:
            with suppress(*_BROKEN):  # the server may have just closed this idle connection, which is no failure
                return await self._transport.handle_async_request(self._request)
        self._transport = self._route.connect()
        return await self._transport.handle_async_request(self._request)

    async def _error_body(self, seconds: float) -> bytes:
        """As much of an error's body as arrives in that time. The status alone is enough to go on."""
        body = bytearray()
        with anyio.move_on_after(seconds), suppress(httpx.TransportError, OSError):
            async for chunk in self.chunks:
                body += chunk
                if len(body) > MAX_ERROR_BODY:
                    break
            else:
                self.mark_reusable()
        return bytes(body[:MAX_ERROR_BODY])

    def mark_reusable(self) -> None:
        """Note that the body was read to its end, so that the connection can be used again."""
        self._reusable = self._headers.get("connection", "").lower() != "close"

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self._body is not None:
            await self.chunks.aclose()
            await _close(self._body)
        if self._transport is not None and self._reusable:
            await self._pool.keep(self._route, self._transport)
        elif self._transport is not None:
            await _close(self._transport)
        if isinstance(error, httpx.ConnectTimeout):
            message = f"The connection to {self._route!r} failed: no answer came within {CONNECT_SECONDS:g} s."
            raise ModelError(message, kind="network")
        if isinstance(error, httpx.TimeoutException):
            raise TimeoutError
        if isinstance(error, httpx.TransportError | ssl.SSLError | UnicodeError):
            verb = "broke" if isinstance(error, _BROKEN) else "failed"
            reason = _reason(error, self._callers_error)
            raise ModelError(f"The connection to {self._route!r} {verb}: {reason}", kind="network")


def _reason(error: BaseException, callers_error: BaseException | None) -> str:
    """The message of the innermost cause, since httpx's own is often empty or "All connection attempts failed"."""
    reason = "it was closed"
    cause: BaseException | None = error
    while cause is not None and cause is not callers_error:
        if type(cause) in _CONNECTION_ERRORS:
            reason = _CONNECTION_ERRORS[type(cause)]
        elif str(cause):
            reason = str(cause)
        cause = cause.exceptions[0] if isinstance(cause, ExceptionGroup) else cause.__cause__ or cause.__context__
    return f"{reason.rstrip('.')}."


def proxy_for(scheme: str, host: str, port: int | None) -> str | None:
    """The proxy that the usual settings name for this host. Loopback addresses are always reached directly."""
    if is_loopback(host):
        return None
    proxies = getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{host}:{port}" if port else host):
        return None
    for exempt in proxies.get("no", "").split(","):
        with suppress(ValueError):  # clusters list whole networks, which urllib does not read
            if ip_address(host) in ip_network(exempt.strip(), strict=False):
                return None
    return proxy if "://" in proxy else f"http://{proxy}"


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host.rstrip(".").split(".")[-1] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified
