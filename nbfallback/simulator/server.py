"""The simulator behind a socket. It listens on the loopback interface only, and takes any key or none."""

import asyncio
import math
import socket
import threading
import time
from collections import deque
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self, cast

import msgspec

from nbfallback.errors import ModelError, UsageError
from nbfallback.messages import FinishReason, Json, Response, Usage
from nbfallback.providers.failures import kind_of_status
from nbfallback.providers.model import Model
from nbfallback.providers.registry import check_protocol, resolve_model
from nbfallback.simulator.connection import Connection, Headers
from nbfallback.simulator.encoders.anthropic import AnthropicEncoder
from nbfallback.simulator.encoders.base import ResponseEncoder
from nbfallback.simulator.encoders.gemini import GeminiEncoder
from nbfallback.simulator.encoders.openai import ChatEncoder, ResponsesEncoder
from nbfallback.simulator.faults import Fault
from nbfallback.simulator.limits import RateLimit
from nbfallback.simulator.model import NAMES, SimulatedModel, from_spec
from nbfallback.simulator.script import Conversation
from nbfallback.text import did_you_mean

KEPT_LOG = 100_000
LOGGED_PROMPT_LENGTH = 1000
_MAX_NAME_LENGTH = 256
_KEY = "simulated-key"
_CLIENTS = {
    "openai-chat": ("openai-chat", "/v1"),
    "openai-responses": ("openai-responses", "/v1"),
    "anthropic": ("anthropic", ""),
    "gemini": ("google", ""),
}
"""For each protocol, the provider that uses it and the path of its base URL."""
ROUTES: dict[str, type[ResponseEncoder]] = {
    "/chat/completions": ChatEncoder,
    "/responses": ResponsesEncoder,
    "/messages": AnthropicEncoder,
    ":streamGenerateContent": GeminiEncoder,
    ":generateContent": GeminiEncoder,
}
"""By how the path ends, so that a base URL works with or without `/v1`."""


@dataclass(slots=True)
class LogEntry:
    """One request that reached a model."""

    model: str
    protocol: str
    prompt: str
    step: int
    """How many replies the model had already given to this prompt."""
    at: float
    outcome: str = "open"
    """Then `ok`, the name of a fault, or `disconnected` if the client hung up first."""


class Server:
    """A running server. `serve` makes one; `close`, or the end of a `with` block, stops it."""

    def __init__(self, models: dict[str, SimulatedModel], port: int) -> None:
        try:
            listener = socket.create_server(("127.0.0.1", port), backlog=1024)
        except (OSError, OverflowError) as error:
            raise UsageError(f"Can't listen on port {port}: {error}. Choose another, or 0 for any.") from None
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.connection_count = 0
        self._named = models
        self._by_spec = lru_cache(maxsize=1000)(from_spec)
        self._request_count = 0
        self._log: deque[LogEntry] = deque(maxlen=KEPT_LOG)
        self._connections: set[Connection] = set()
        self._loop = asyncio.SelectorEventLoop()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=[listener], name="nbfallback-serve", daemon=True)
        self._thread.start()

    def __repr__(self) -> str:
        return f"<simulator server at {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()

    def __getitem__(self, name: str) -> SimulatedModel:
        """The model that answers to this name: one given to `serve`, or else any `sim/` name."""
        name = name.removeprefix("sim/")
        if len(name) > _MAX_NAME_LENGTH:
            raise UsageError(f"A model's name has {_MAX_NAME_LENGTH} characters at most.")
        try:
            return self._named.get(name) or self._by_spec(name)
        except UsageError:
            if near := did_you_mean(name, self._named):
                raise UsageError(f"This server has no model {name!r}.{near}") from None
            raise

    def set(
        self,
        name: str,
        health: str | int | Fault | None = None,
        *,
        latency: float | None = None,
        pace: float | None = None,
        limit: RateLimit | None = None,
    ) -> None:
        """Change a model's health (a fault, or `"ok"`), speed or limit, also for the answers under way."""
        self[name].set(health, latency=latency, pace=pace, limit=limit)

    def request_count(self, name: str | None = None) -> int:
        """How many requests one model has had, or all of them together."""
        return self._request_count if name is None else self[name].request_count

    @property
    def log(self) -> list[LogEntry]:
        """The latest requests, oldest first."""
        return list(self._log)

    def model(self, name: str, protocol: str = "openai-chat", **options: Any) -> Model:
        """A real client for one of this server's models. `options` are those of `resolve_model`."""
        check_protocol(protocol)
        provider, path = _CLIENTS[protocol]
        options.setdefault("api_key", _KEY)
        model: Any = resolve_model(f"{provider}/{name}", base_url=self.url + path, **options)
        model.simulated = True
        return cast(Model, model)

    @property
    def environment(self) -> dict[str, str]:
        """Variables that point a process's `openai/`, `anthropic/` and `google/` models, or an SDK, here."""
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "ANTHROPIC_BASE_URL": self.url,
            "GOOGLE_GEMINI_BASE_URL": self.url,
        } | dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY"], _KEY)

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._listen(listener))

    async def _listen(self, listener: socket.socket) -> None:
        server = await self._loop.create_server(self._connect, sock=listener, backlog=1024)
        await self._stop.wait()
        server.close()
        for connection in list(self._connections):
            connection.abort()

    def _connect(self) -> Connection:
        self.connection_count += 1
        return Connection(self._handle, _refuse, self._connections)

    async def _handle(self, connection: Connection, body: bytes) -> None:
        encoder_type = _encoder_for(connection.path)
        if connection.method == "GET" and (connection.path == "/" or connection.path.endswith("/models")):
            names = [*self._named, *NAMES]
            listed = [{"id": name, "object": "model", "created": 0, "owned_by": "sim"} for name in names]
            _send_json(connection, 200, {"object": "list", "data": listed})
        elif connection.method != "POST" or not encoder_type:
            _refuse(connection, 404, f"POST to a path that ends in one of: {', '.join(ROUTES)}.")
        else:
            try:
                parsed = encoder_type.parse_request(connection.path, body)
                model = self[parsed.model]
            except UsageError as error:
                _refuse(connection, 404, str(error))
            except ModelError as error:
                _send_error(connection, error)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                _refuse(connection, 400, f"Invalid request: {error}")
            else:
                await self._run_model(connection, encoder_type(parsed), model)

    async def _run_model(self, connection: Connection, encoder: ResponseEncoder, model: SimulatedModel) -> None:
        parsed = encoder.parsed
        conversation = Conversation(parsed.request)
        prompt = conversation.prompt[:LOGGED_PROMPT_LENGTH]
        entry = LogEntry(parsed.model, encoder.protocol, prompt, step=conversation.step, at=time.time())
        self._log.append(entry)
        self._request_count += 1
        try:
            await _ReplySender(connection, encoder).send(model, entry)
        except asyncio.CancelledError:
            entry.outcome = "disconnected"
            raise
        except Exception as error:
            # Not a 500, which a client would retry or fall back from, hiding the broken script.
            entry.outcome = "400"
            _refuse(connection, 400, f"The script could not answer this request: {error!r}")


def _refuse(connection: Connection, status: int, message: str) -> None:
    _send_error(connection, ModelError(message, kind=kind_of_status(status), http_status=status))


def _encoder_for(path: str) -> type[ResponseEncoder] | None:
    return next((encoder for ending, encoder in ROUTES.items() if path.endswith(ending)), None)


def _send_json(connection: Connection, status: int, body: Json, headers: Headers = ()) -> None:
    data = msgspec.json.encode(body)
    connection.start(status, [("content-type", "application/json"), ("content-length", str(len(data))), *headers])
    connection.write(data)
    connection.end()


def _send_error(connection: Connection, error: ModelError, headers: Headers = ()) -> None:
    encoder_type = _encoder_for(connection.path) or ChatEncoder
    status, body = encoder_type.error_response(error)
    wait = error.retry_after
    hints = [] if wait is None else [("retry-after", str(math.ceil(wait))), ("retry-after-ms", f"{wait * 1000:.0f}")]
    _send_json(connection, status, body, [*headers, *hints])


class _ReplySender:
    """Sends a simulated model's reply, or its fault, in the way that a provider's would look."""

    def __init__(self, connection: Connection, encoder: ResponseEncoder) -> None:
        self._connection, self._encoder = connection, encoder
        self._streaming = encoder.parsed.stream
        self._started = False
        self._headers: Headers = ()

    async def send(self, model: SimulatedModel, entry: LogEntry) -> None:
        """The outcome is logged before the client can know it, so a test may read it at once."""
        parsed = self._encoder.parsed
        async with aclosing(model.generate(parsed.request, parsed.max_tokens, with_timeouts=False)) as items:
            async for item in items:
                if isinstance(item, dict):
                    self._headers = list(item.items())
                elif isinstance(item, Fault):
                    entry.outcome = item.name
                    self._fail(item.error())
                elif isinstance(item, Response):
                    entry.outcome = "ok"
                    self._finish(item.finish_reason, item.usage or Usage())
                elif self._streaming:
                    self._start()
                    self._connection.write(self._encoder.add_delta(item))
                else:
                    self._encoder.add_delta(item)

    def _start(self) -> None:
        if not self._started:
            self._started = True
            self._connection.start(200, [("content-type", "text/event-stream; charset=utf-8"), *self._headers])
            self._connection.write(self._encoder.stream_start() if self._streaming else b"")

    def _finish(self, reason: FinishReason, usage: Usage) -> None:
        if self._streaming:
            self._start()
            self._connection.write(self._encoder.stream_end(reason, usage))
            self._connection.end()
        else:
            _send_json(self._connection, 200, self._encoder.whole_reply(reason, usage), self._headers)

    def _fail(self, error: ModelError) -> None:
        if error.kind == "network" or (error.kind == "incomplete" and not self._streaming):
            # Headers go first, or a client would take this for a stale connection and quietly ask again.
            self._start()
            self._connection.drop()
        elif not self._started and (error.http_status or not self._streaming):
            _send_error(self._connection, error, self._headers)
        else:
            self._start()
            if error.kind != "incomplete":
                self._connection.write(self._encoder.stream_error(error))
            self._connection.end()


def serve(*models: SimulatedModel, port: int = 0, **named: SimulatedModel | str) -> Server:
    """Start a server in a thread of its own. It answers to every `sim/` name, and to these models.

    Args:
        models: From `simulate`, each served under its own name.
        port: 0 takes any free one.
        named: A model or a `sim/` name for each name, as in `primary="429", backup="ok"`.
    """
    served = {}
    unnamed = [("", model) for model in models]
    for name, model in [*unnamed, *named.items()]:
        if name and isinstance(model, str):
            model = from_spec(model.removeprefix("sim/"), alias=name)
        if not isinstance(model, SimulatedModel):
            raise UsageError(f"serve() can't serve {model!r}. Give it simulate(...), or a name as in primary='ok'.")
        name = name or model.name
        if name in served:
            raise UsageError(f"Two models are called {name!r}. Give each its own name.")
        served[name] = model
    return Server(served, port)


def serve_forever(port: int = 0) -> None:
    """Say where the server is and how to point clients at it, then serve until Ctrl-C."""
    with serve(port=port) as server, suppress(KeyboardInterrupt):
        variables = "\n".join(f"  export {name}={value}" for name, value in server.environment.items())
        print(
            f"Simulated models at {server.url}\n{variables}\n"
            f"The model's name chooses what happens: {', '.join(NAMES)}, or an HTTP status.\n"
            "Ctrl-C stops it.",
            flush=True,
        )
        while True:
            time.sleep(3600)
