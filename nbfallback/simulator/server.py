"""The simulator behind a socket. It listens on the loopback interface only, and takes any key or none."""

import asyncio
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Self

import msgspec

from nbfallback.errors import ModelError, UsageError
from nbfallback.providers.failures import kind_of_status
from nbfallback.providers.model import Model
from nbfallback.providers.registry import resolve_model
from nbfallback.simulator.connection import Connection
from nbfallback.simulator.conversation import Conversation
from nbfallback.simulator.exchange import ROUTES, Exchange, Logged, send_error, send_json, speaker_for
from nbfallback.simulator.faults import Fault
from nbfallback.simulator.model import NAMES, SimulatedModel, from_spec
from nbfallback.simulator.speakers.base import Speaker
from nbfallback.text import did_you_mean

KEPT_LOG = 100_000
_LONGEST_NAME = 256
_KEY = "simulated-key"
_CLIENTS = {
    "openai-chat": ("openai-chat", "/v1"),
    "openai-responses": ("openai-responses", "/v1"),
    "anthropic": ("anthropic", ""),
    "gemini": ("google", ""),
}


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
        self._log: deque[Logged] = deque(maxlen=KEPT_LOG)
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
        if len(name) > _LONGEST_NAME:
            raise UsageError(f"A model's name has {_LONGEST_NAME} characters at most.")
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
    ) -> None:
        """Change a model's health (a fault, or `"ok"`) or speed, also for the answers under way."""
        self[name].set(health, latency=latency, pace=pace)

    def request_count(self, name: str | None = None) -> int:
        """How many requests one model has had, or all of them together."""
        return self._request_count if name is None else self[name].request_count

    @property
    def log(self) -> list[Logged]:
        """The latest requests, oldest first."""
        return list(self._log)

    def model(self, name: str, protocol: str = "openai-chat", **options: Any) -> Model:
        """A real client for one of this server's models. `options` are those of `resolve_model`."""
        if protocol not in _CLIENTS:
            hint = did_you_mean(protocol, _CLIENTS)
            raise UsageError(f"There is no protocol {protocol!r}.{hint} Protocols: {', '.join(_CLIENTS)}.")
        provider, path = _CLIENTS[protocol]
        model = resolve_model(f"{provider}/{name}", base_url=self.url + path, **{"api_key": _KEY, **options})
        vars(model)["simulated"] = True
        return model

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
        return Connection(self._answer, _refuse, self._connections)

    async def _answer(self, connection: Connection, body: bytes) -> None:
        speaker = speaker_for(connection.path)
        if connection.method == "GET" and (connection.path == "/" or connection.path.endswith("/models")):
            names = [*self._named, *NAMES]
            listed = [{"id": name, "object": "model", "created": 0, "owned_by": "sim"} for name in names]
            send_json(connection, 200, {"object": "list", "data": listed})
        elif connection.method != "POST" or not speaker:
            _refuse(connection, 404, f"POST to a path that ends in one of: {', '.join(ROUTES)}.")
        else:
            try:
                asked = speaker.read(connection.path, body)
                model = self[asked.model]
            except UsageError as error:
                _refuse(connection, 404, str(error))
            except ModelError as error:
                send_error(connection, error)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                _refuse(connection, 400, f"Invalid request: {error}")
            else:
                await self._play(connection, speaker(asked), model)

    async def _play(self, connection: Connection, speaker: Speaker, model: SimulatedModel) -> None:
        asked = speaker.asked
        heard = Conversation(asked.request)
        entry = Logged(asked.model, speaker.protocol, heard.prompt[:1000], heard.replies, time.time())
        self._log.append(entry)
        self._request_count += 1
        try:
            await Exchange(connection, speaker).play(model, entry)
        except asyncio.CancelledError:
            entry.outcome = "disconnected"
            raise
        except Exception as error:
            # Not a 500, which a client would retry or fall back from, hiding the broken script.
            entry.outcome = "400"
            _refuse(connection, 400, f"The script could not answer this request: {error!r}")


def _refuse(connection: Connection, status: int, message: str) -> None:
    send_error(connection, ModelError(message, kind=kind_of_status(status), http_status=status))


def serve(*models: SimulatedModel, port: int = 0, **named: SimulatedModel | str) -> Server:
    """Start a server in a thread of its own. It answers to every `sim/` name, and to these models.

    Args:
        models: From `simulate`, each served under its own name.
        port: 0 takes any free one.
        named: A model or a `sim/` name for each name, as in `primary="429", backup="ok"`.
    """
    served = {}
    for name, model in [*((None, model) for model in models), *named.items()]:
        if name and isinstance(model, str):
            model = from_spec(model.removeprefix("sim/"), called=name)
        if not isinstance(model, SimulatedModel):
            raise UsageError(f"serve() can't serve {model!r}. Give it simulate(...), or a name as in primary='ok'.")
        if (name := name or model.name) in served:
            raise UsageError(f"Two models are called {name!r}. Give each its own name.")
        served[name] = model
    return Server(served, port)


def serve_forever(port: int = 0, announce: Callable[[str], object] = print) -> None:
    """Say where the server is and how to point clients at it, then serve until Ctrl-C."""
    with serve(port=port) as server, suppress(KeyboardInterrupt):
        variables = "\n".join(f"  export {name}={value}" for name, value in server.environment.items())
        announce(
            f"Simulated models at {server.url}\n{variables}\n"
            f"The model's name chooses what happens: {', '.join(NAMES)}, or an HTTP status.\n"
            "Ctrl-C stops it."
        )
        while True:
            time.sleep(3600)
