"""A run in progress, as its events have told it. One thread adds events while another reads."""

import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from nbfallback import events
from nbfallback.messages import Attempt
from nbfallback.render import style
from nbfallback.render.timeline import RUNNING, Bar, lay_out
from nbfallback.runner.state import Step

_DELTAS = (events.TextDelta, events.ReasoningDelta, events.ToolCallDelta)


class Activity(NamedTuple):
    """A tool call."""

    name: str
    arguments: str
    outcome: str = "running"
    content: str = ""


class Log:
    """The events with their times, in bounded space: a long series of deltas is counted, not listed."""

    LISTED_DELTAS, ENDS = 5, 80

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._first: list[str] = []
        self._last: deque[str] = deque(maxlen=self.ENDS)
        self._lines = self._series = 0
        self._kind: type | None = None

    def add(self, event: events.Event) -> None:
        if type(event) is not self._kind:
            if self._series > self.LISTED_DELTAS:
                self._write(self._unlisted())
            self._kind, self._series = type(event), 0
        self._series += type(event) in _DELTAS
        if self._series <= self.LISTED_DELTAS:
            self._write(f"{time.monotonic() - self._began:7.3f} s  {_describe(event)}")

    def _unlisted(self) -> str:
        return f"{'':11}… {self._series - self.LISTED_DELTAS:,} more {self._kind and self._kind.__name__}"

    def _write(self, line: str) -> None:
        self._lines += 1
        (self._first if self._lines <= self.ENDS else self._last).append(line)

    def __str__(self) -> str:
        skipped = self._lines - 2 * self.ENDS
        lines = [*self._first, *[f"{'':11}… {skipped:,} more lines"] * (skipped > 0), *self._last.copy()]
        return "\n".join(lines + [self._unlisted()] * (self._series > self.LISTED_DELTAS))


def _describe(event: events.Event) -> str:
    if isinstance(event, events.AttemptEnded):
        attempt = event.attempt
        status = f", http_status={attempt.http_status}" if attempt.http_status else ""
        return style.printable(f"AttemptEnded(model={attempt.model!r}, outcome={attempt.outcome!r}{status})")
    text = repr(event)
    return text if len(text) <= 140 else f"{text[:138]}…)"


class Feed:
    def __init__(self) -> None:
        self.log = Log()
        self.began = time.time()
        self.run_id = ""
        self.pin: str | None = None
        self.is_live = False
        """There is work to watch: it is no plain replay."""
        self.changes = 0
        """Counts all events but deltas."""
        self.text: list[str] = []
        """This step's. A new list means that the earlier text is void."""
        self.reasoning: list[str] = []
        self.calls: dict[tuple[int, int], Activity] = {}
        self.drafting = ""
        """The tool whose arguments are being written."""
        self.retry_at = 0.0
        self._step = 1
        self._ended: dict[int, list[Attempt]] = {}
        self._open: dict[str, Attempt] = {}
        self._silent = False

    def recall(self, steps: Sequence[Step]) -> None:
        """Take in what a resumed run had done before."""
        for step in steps:
            if earlier := [attempt for attempt in step.attempts if attempt.started_at < self.began]:
                self._ended[step.number] = earlier
                for call in step.calls:
                    if call.result:
                        done = Activity(call.name, call.arguments, call.result.outcome, call.result.content)
                        self.calls[call.step, call.position] = done

    def take(self, event: events.Event) -> None:
        self.log.add(event)
        if type(event) in _DELTAS:
            self._hear(event)
            return
        match event:
            case events.RunStarted():
                self.run_id, self.pin, self.is_live = event.run_id, event.pin, self.is_live or not event.replayed
            case events.StepStarted(step):
                self._step, self.text, self.reasoning = step, [], []
            case events.Restarted():
                self.text, self.reasoning = [], []
            case events.AttemptStarted(model, hedged, simulated):
                self._open[model] = Attempt(model, RUNNING, time.time(), hedged=hedged, simulated=simulated)
                self._silent = True
            case events.AttemptEnded(attempt):
                self._open.pop(attempt.model, None)
                self._ended.setdefault(self._step, []).append(attempt)
                self.drafting = ""
            case events.RetryScheduled(seconds):
                self.retry_at = time.time() + seconds
            case events.Pinned(model):
                self.pin = model
            case events.ToolStarted(step, position, name, arguments):
                self.calls[step, position], self.is_live = Activity(name, arguments), True
            case events.ToolEnded(step, position, name, outcome, content):
                arguments = self.calls.get((step, position), Activity(name, "")).arguments
                self.calls[step, position] = Activity(name, arguments, outcome, content)
        self.changes += 1

    def _hear(self, delta: events.Event) -> None:
        if isinstance(delta, events.TextDelta):
            self.text.append(delta.text)
        elif isinstance(delta, events.ReasoningDelta):
            self.reasoning.append(delta.text)
        elif isinstance(delta, events.ToolCallDelta):
            self.drafting = delta.name or self.drafting
        if self._silent and len(self._open) == 1:  # a hedge's loser has ended by now
            (attempt,) = self._open.values()
            self._open[attempt.model] = replace(attempt, first_output=time.time() - attempt.started_at)
            self._silent, self.changes = False, self.changes + 1

    def bars(self) -> list[Bar]:
        now = time.time()
        steps = {number: list(attempts) for number, attempts in self._ended.copy().items()}
        for attempt in self._open.copy().values():
            steps.setdefault(self._step, []).append(replace(attempt, seconds=now - attempt.started_at))
        return lay_out((Step(number, attempts) for number, attempts in steps.items()), self.pin)

    def running_tools(self) -> list[str]:
        return [call.name for call in self.calls.copy().values() if call.outcome == "running"]

    def doing(self) -> tuple[str, str]:
        """What is going on, as a verb and the rest."""
        attempts = list(self._open.copy().values())
        if tools := self.running_tools():
            return "Running", ", ".join(dict.fromkeys(tools))
        if attempts and attempts[0].first_output is None:
            return "Waiting", f"for {' and '.join(attempt.model for attempt in attempts)}"
        if attempts and self.drafting:
            return "Calling", self.drafting
        if attempts:
            return "Streaming" if self.text else "Thinking", f"from {attempts[0].model}" * bool(self.text)
        wait = self.retry_at - time.time()
        return ("Retrying", f"in {wait:.1f} s") if wait > 0 else ("Working", "")
