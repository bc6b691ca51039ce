"""Puts a simulated model's reply on the wire, or its fault, in the way that a provider's would look."""

import math
from contextlib import aclosing
from dataclasses import dataclass

import msgspec

from nbfallback.errors import ModelError
from nbfallback.messages import Json, Response, Usage
from nbfallback.simulator.connection import Connection, Headers
from nbfallback.simulator.faults import Fault
from nbfallback.simulator.model import SimulatedModel
from nbfallback.simulator.speakers.anthropic import AnthropicSpeaker
from nbfallback.simulator.speakers.base import Speaker
from nbfallback.simulator.speakers.gemini import GeminiSpeaker
from nbfallback.simulator.speakers.openai_chat import ChatSpeaker
from nbfallback.simulator.speakers.openai_responses import ResponsesSpeaker

ROUTES: dict[str, type[Speaker]] = {
    "/chat/completions": ChatSpeaker,
    "/responses": ResponsesSpeaker,
    "/messages": AnthropicSpeaker,
    ":streamGenerateContent": GeminiSpeaker,
    ":generateContent": GeminiSpeaker,
}
"""By how the path ends, so that a base URL works with or without `/v1`."""


@dataclass(slots=True)
class Logged:
    """One request that reached a model."""

    model: str
    protocol: str
    prompt: str
    """Its first 1,000 characters."""
    step: int
    """How many replies the model had already given to this prompt."""
    at: float
    outcome: str = "open"
    """Then `ok`, the name of a fault, or `disconnected` if the client hung up first."""


def speaker_for(path: str) -> type[Speaker] | None:
    return next((speaker for ending, speaker in ROUTES.items() if path.endswith(ending)), None)


def send_json(connection: Connection, status: int, body: Json, headers: Headers = ()) -> None:
    data = msgspec.json.encode(body)
    connection.start(status, [("content-type", "application/json"), ("content-length", str(len(data))), *headers])
    connection.write(data)
    connection.end()


def send_error(connection: Connection, error: ModelError) -> None:
    wait = error.retry_after
    hints = [] if wait is None else [("retry-after", str(math.ceil(wait))), ("retry-after-ms", f"{wait * 1000:.0f}")]
    send_json(connection, *(speaker_for(connection.path) or ChatSpeaker).refusal(error), hints)


class Exchange:
    def __init__(self, connection: Connection, speaker: Speaker) -> None:
        self._connection, self._speaker = connection, speaker
        self._streams = speaker.asked.stream
        self._opened = False

    async def play(self, model: SimulatedModel, entry: Logged) -> None:
        """The outcome is logged before the client can know it, so a test may read it at once."""
        asked = self._speaker.asked
        async with aclosing(model.perform(asked.request, asked.max_tokens, timed=False)) as performance:
            async for item in performance:
                if isinstance(item, Fault):
                    entry.outcome = item.name
                    self._fail(item)
                elif isinstance(item, Response):
                    entry.outcome = "ok"
                    self._finish(item)
                elif self._streams:
                    self._open()
                    self._connection.write(self._speaker.say(item))
                else:
                    self._speaker.say(item)

    def _open(self) -> None:
        if not self._opened:
            self._opened = True
            self._connection.start(200, [("content-type", "text/event-stream; charset=utf-8")])
            self._connection.write(self._speaker.opening() if self._streams else b"")

    def _finish(self, response: Response) -> None:
        ending = response.finish_reason, response.usage or Usage()
        if self._streams:
            self._open()
            self._connection.write(self._speaker.finish(*ending))
            self._connection.end()
        else:
            send_json(self._connection, 200, self._speaker.whole(*ending))

    def _fail(self, fault: Fault) -> None:
        error = fault.error()
        if error.kind == "network" or (error.kind == "incomplete" and not self._streams):
            # Headers go first, or a client would take this for a stale connection and quietly ask again.
            self._open()
            self._connection.drop()
        elif not self._opened and (error.http_status or not self._streams):
            send_error(self._connection, error)
        else:
            self._open()
            if error.kind != "incomplete":
                self._connection.write(self._speaker.interruption(error))
            self._connection.end()
