"""A run while it is being worked on: `LiveState` folds its events, and `LiveCard` or `StatusLine` shows them."""

import shutil
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple

from msgspec.structs import replace

from nbfallback import events
from nbfallback.errors import describe
from nbfallback.messages import Attempt
from nbfallback.notebook.streaming_text import StreamingText
from nbfallback.notebook.widgets import Refresh, RefreshThread, Widget, button, close, column, html
from nbfallback.render import Bundle, notice
from nbfallback.render.style import date, model_name
from nbfallback.render.templates import CARD, CELL, macros
from nbfallback.render.timeline import RUNNING, Bar, Timeline, timeline
from nbfallback.render.view import SIMULATED, STARTED, STATUSES, CallView, call_view, present_state
from nbfallback.runner.state import Step
from nbfallback.text import clip, one_line, printable

FRAME_SECONDS = 0.04
"""JupyterLab drops messages past 1,000 a second, so deltas are never sent one by one."""
TICK_SECONDS = 0.25
"""Between redraws of what changes without an event, such as the bars and the clock."""
MOST_CALLS = 8
MOST_LOG_LINES = 20
LONGEST_REASONING = 1500


class EventTrace:
    """The events with their times, in bounded space. A long series of deltas is counted and not listed."""

    LISTED_DELTAS = 5
    LINES_AT_EACH_END = 80
    INDENT = " " * 11

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._first_lines: list[str] = []
        self._last_lines: deque[str] = deque(maxlen=self.LINES_AT_EACH_END)
        self._line_count = 0
        self._kind = ""
        self._deltas_in_a_row = 0

    def add(self, event: events.Event) -> None:
        if type(event).__name__ != self._kind:
            for line in self._unlisted_deltas():
                self._write(line)
            self._kind, self._deltas_in_a_row = type(event).__name__, 0
        if isinstance(event, events.Delta):
            self._deltas_in_a_row += 1
        if self._deltas_in_a_row <= self.LISTED_DELTAS:
            self._write(f"{time.monotonic() - self._began:7.3f} s  {_describe(event)}")

    def lines(self) -> list[str]:
        lines = list(self._first_lines)
        dropped = self._line_count - 2 * self.LINES_AT_EACH_END
        if dropped > 0:
            lines.append(f"{self.INDENT}… {dropped:,} more lines")
        return [*lines, *self._last_lines.copy(), *self._unlisted_deltas()]

    def _unlisted_deltas(self) -> list[str]:
        unlisted = self._deltas_in_a_row - self.LISTED_DELTAS
        return [f"{self.INDENT}… {unlisted:,} more {self._kind}"] if unlisted > 0 else []

    def _write(self, line: str) -> None:
        self._line_count += 1
        if self._line_count <= self.LINES_AT_EACH_END:
            self._first_lines.append(line)
        else:
            self._last_lines.append(line)


def _describe(event: events.Event) -> str:
    if isinstance(event, events.AttemptEnded):
        attempt = event.attempt
        status = f", http_status={attempt.http_status}" if attempt.http_status else ""
        return printable(f"AttemptEnded(model={attempt.model!r}, outcome={attempt.outcome!r}{status})")
    return f"{clip(repr(event).removesuffix(')'), 138)})"


class _Wait(NamedTuple):
    verb: str
    reason: str
    until: float


class LiveState:
    """A run in progress, as its events have told it.

    One thread adds events while another reads, so the methods that read work on copies.
    """

    def __init__(self) -> None:
        self.trace = EventTrace()
        self.began = time.time()
        self.run_id = ""
        self.pin: str | None = None
        self.step = 1
        self.is_live = False
        """Work has begun, which it never does in a plain replay."""
        self.changes = 0
        """Goes up whenever more than the text or the reasoning has changed."""
        self.text: list[str] = []
        """The pieces of this step's text. It becomes a new list when the text so far is to be dropped."""
        self.reasoning: list[str] = []
        self.calls: dict[tuple[int, int], CallView] = {}
        """By step and position."""
        self.open_attempts: dict[str, Attempt] = {}
        """By model. There are two only during a hedge."""
        self._ended_attempts: dict[int, list[Attempt]] = {}
        self._tool_being_written = ""
        self._wait: _Wait | None = None
        self.held_since: float | None = None
        """Set while a write waits until the kernel can say whether the run is still wanted."""

    def recall(self, steps: Sequence[Step]) -> None:
        """Take in what a resumed run had done before."""
        for step in steps:
            earlier = [attempt for attempt in step.attempts if attempt.started_at < self.began]
            if earlier:
                self._ended_attempts[step.number] = earlier
                self.calls.update({(call.step, call.position): call_view(call) for call in step.calls if call.result})

    def add(self, event: events.Event) -> None:
        self.trace.add(event)
        if isinstance(event, events.Delta):
            self._add_delta(event)
            return
        match event:
            case events.RunStarted():
                self.run_id, self.pin = event.run_id, event.pin
                self.is_live = self.is_live or not event.replayed
            case events.StepStarted():
                self.step, self.text, self.reasoning = event.step, [], []
            case events.Pinned():
                self.pin = event.model
            case events.ToolStarted():
                self.calls[event.step, event.position] = CallView(event.name, event.arguments)
                self.is_live = True
            case events.ToolEnded():
                started = self.calls.get((event.step, event.position), CallView(event.name, ""))
                self.calls[event.step, event.position] = started._replace(outcome=event.outcome, content=event.content)
            case _:
                self._add_attempt_event(event)
        self.changes += 1

    def _add_attempt_event(self, event: events.Event) -> None:
        match event:
            case events.AttemptStarted():
                self._wait = None
                if not event.hedged:
                    self.open_attempts.clear()
                self.open_attempts[event.model] = Attempt(
                    event.model, RUNNING, time.time(), hedged=event.hedged, simulated=event.simulated
                )
            case events.AttemptEnded():
                self.open_attempts.pop(event.attempt.model, None)
                self._ended_attempts.setdefault(self.step, []).append(event.attempt)
                self._tool_being_written = ""
            case events.Restarted():
                self.text, self.reasoning = [], []
            case events.RetryScheduled():
                self._wait = _Wait("Retrying", self._last_failure(), time.time() + event.seconds)
            case events.Waiting():
                reason = f"for {model_name(event.model)}: {event.reason}"
                self._wait = _Wait("Waiting", reason, time.time() + event.seconds)

    def _last_failure(self) -> str:
        failed = [attempt for attempt in self._ended_attempts.get(self.step, []) if attempt.error]
        if not failed:
            return ""
        return f"after {describe(failed[-1].outcome, failed[-1].http_status)} from {model_name(failed[-1].model)}"

    def _add_delta(self, delta: events.Delta) -> None:
        if isinstance(delta, events.TextDelta):
            self.text.append(delta.text)
        elif isinstance(delta, events.ReasoningDelta):
            self.reasoning.append(delta.text)
        elif delta.name:
            self._tool_being_written = delta.name
        for attempt in list(self.open_attempts.values()):  # only the winner, since a hedge's loser has ended by now
            if attempt.first_output is None:
                self.open_attempts[attempt.model] = replace(attempt, first_output=time.time() - attempt.started_at)
                self.changes += 1

    def timeline(self) -> Timeline:
        steps = {number: list(attempts) for number, attempts in self._ended_attempts.copy().items()}
        for attempt in self.open_attempts.copy().values():
            steps.setdefault(self.step, []).append(replace(attempt, seconds=time.time() - attempt.started_at))
        return timeline([Step(number, attempts) for number, attempts in steps.items()], self.pin)

    def running_tools(self) -> list[str]:
        return [call.name for call in self.calls.copy().values() if call.outcome == RUNNING]

    def activity(self) -> tuple[str, str]:
        """What is going on, as a verb and the rest of the phrase."""
        held_since, tools = self.held_since, self.running_tools()
        if held_since and time.time() > held_since + TICK_SECONDS:
            return "Holding", "a write until the running cell has ended, in case you have stopped this run"
        if tools:
            return "Running", ", ".join(dict.fromkeys(tools))
        attempts = list(self.open_attempts.copy().values())
        if not attempts:
            return self._activity_between_attempts()
        if attempts[0].first_output is None:
            return "Waiting", f"for {' and '.join(attempt.model for attempt in attempts)}"
        if self._tool_being_written:
            return "Calling", self._tool_being_written
        return ("Streaming", f"from {attempts[0].model}") if self.text else ("Thinking", "")

    def _activity_between_attempts(self) -> tuple[str, str]:
        now, wait = time.time(), self._wait
        if wait is None:
            return "Working", ""
        return wait.verb, f"{wait.reason} · {ceil(wait.until - now)} s left" if wait.until > now else wait.reason


def started(run_id: str, state: LiveState, *advice: str) -> Bundle:
    """What a saved notebook holds of a run that is being worked on."""
    words = [f"Run {run_id} had not finished when this was written.", *advice, present_state(run_id)]
    return notice(STARTED._replace(label=f"Started on {date(state.began)}"), " ".join(words))


class StatusLine:
    """A terminal's live view: one line, which is wiped at the end. Where there is no terminal it shows nothing."""

    def __init__(self, state: LiveState) -> None:
        self._state = state
        self._line = ""
        self._thread = RefreshThread(Refresh(self._draw, every=FRAME_SECONDS), on_end=lambda: self._write(""))

    def start(self) -> None:
        if sys.stdout.isatty():
            self._thread.start()

    def stop(self) -> None:
        self._thread.stop()

    def _draw(self) -> None:
        if self._state.running_tools():  # a tool may print
            self._write("")
            return
        width = shutil.get_terminal_size().columns - 2
        status = f"● {' '.join(self._state.activity())}"
        tail = _ending(self._state.text, max(width - len(status) - 2, 1))
        self._write(one_line(f"{status}: {tail}" if tail else status, width))

    def _write(self, line: str) -> None:
        if line != self._line:
            self._line = line
            # Wrapping is switched off while the line is written, because some characters are two columns wide.
            print(f"\r\x1b[K\x1b[?7l{line}\x1b[?7h\r", end="", flush=True)


def _ending(pieces: list[str], length: int) -> str:
    """The last characters of a text. No piece is empty, so that many pieces are enough."""
    return "".join(pieces[-length:])[-length:]


class LiveCard:
    """The card as widgets. Each `draw` sends only what has changed, in bounded size."""

    def __init__(self, state: LiveState, run_id: str, as_markdown: bool, on_stop: Callable[[], None] | None) -> None:
        self._state, self._run_id = state, run_id
        self._drawn_changes = -1
        self._drawn_at = 0.0
        self._head = html(classes="head")
        self._calls = column()
        self._call_widgets: dict[tuple[int, int], tuple[CallView, Widget]] = {}
        self._reasoning_fold = html(classes="fold")
        self._reasoning = html(classes="folded")
        self._text = StreamingText(as_markdown)
        self._foot = html()
        self._log = html(classes="folded")
        children = [
            self._head,
            column(self._calls, self._reasoning_fold, self._reasoning, classes="work"),
            self._text.root,
            self._foot,
            column(html(macros(CELL).empty_fold("Events"), "fold"), self._log, classes="events"),
        ]
        if on_stop:
            children.append(button("Stop", on_stop, on_arrival=on_stop, tooltip=f"Stop run {run_id}"))
        self.root = column(*children, classes="cell live")

    def summary(self) -> Bundle:
        return started(self._state.run_id or self._run_id, self._state)

    def draw(self) -> None:
        state = self._state
        self._text.draw(state.text)
        if state.changes == self._drawn_changes and time.monotonic() < self._drawn_at + TICK_SECONDS:
            return
        self._drawn_changes, self._drawn_at = state.changes, time.monotonic()
        self._draw_head()
        self._draw_calls()
        reasoning = _ending(state.reasoning, LONGEST_REASONING)
        if len(reasoning) == LONGEST_REASONING:
            reasoning = f"…{reasoning}"
        self._reasoning_fold.value = macros(CELL).empty_fold("Reasoning") if reasoning else ""
        self._reasoning.value = macros(CELL).live_reasoning(reasoning)
        self._foot.value = macros(CARD).footer([f"{time.time() - state.began:.0f} s", "live"], state.run_id)
        self._log.value = macros(CELL).live_log("\n".join(state.trace.lines()[-MOST_LOG_LINES:]))

    def _draw_head(self) -> None:
        attempts = self._state.timeline()
        verb, rest = self._state.activity()
        latest = attempts.bars[-1] if attempts.bars else None
        badges = [SIMULATED] if isinstance(latest, Bar) and latest.attempt.simulated else []
        header = macros(CARD).header(STATUSES["running"]._replace(label=verb), one_line(rest, 500), badges)
        self._head.value = header + macros(CARD).timeline(attempts)

    def _draw_calls(self) -> None:
        """Each call has a widget of its own, so that one which the reader has opened stays open."""
        before, self._call_widgets = self._call_widgets, {}
        for key, call in sorted(self._state.calls.copy().items())[-MOST_CALLS:]:
            drawn_call, widget = before.pop(key) if key in before else (None, html())
            if call is not drawn_call:
                widget.value = macros(CARD).tool_call(call)
            self._call_widgets[key] = call, widget
        self._calls.children = [widget for _, widget in self._call_widgets.values()]
        for _, widget in before.values():
            close(widget)
