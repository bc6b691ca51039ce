"""A run in its cell: the live view, then the card, then buttons that carry it on in the same place.

No cell waits for a click, since a busy kernel receives none: a pause ends the cell, and Stop is for the
background. However a run ends, its variable is set and its view is closed.
"""

import threading
from collections.abc import Iterator
from typing import Any

from IPython.core.getipython import get_ipython

from nbfallback.agent import Agent
from nbfallback.errors import NbfallbackError, RunPausedError
from nbfallback.events import Event, RunStarted
from nbfallback.notebook.feed import Feed
from nbfallback.notebook.outcome import NoRun, OutputVariable, shorten
from nbfallback.notebook.painter import Painter
from nbfallback.notebook.threads import in_thread
from nbfallback.notebook.widgets import HIDE_LOST_WIDGET, HIDE_PAUSE_ERROR, Slot, close, note_cell, shows_widgets
from nbfallback.render import Extras, mimebundle, notice
from nbfallback.run import Run
from nbfallback.streams import RunStream

MOST_ASKING = 20
_asking: dict["Showing", Run] = {}
"""The cells that show buttons, oldest first."""
in_background: dict["Showing", "Stretch"] = {}


class Stretch:
    """Work on a run, from its start or a decision to its end, pause or failure."""

    def __init__(self, stream: RunStream) -> None:
        self.stream, self.feed = stream, Feed()
        self.painter: Painter | None = None
        self.error: BaseException | None = None
        self.is_detached = self.is_concluded = False
        self._events: Iterator[Event] = iter(stream)

    def follow(self, until_live: bool = False) -> bool:
        """Take in events, and keep the error that ends them. True if the run goes on."""
        try:
            return self._take(until_live)
        except BaseException as error:
            self.error = self.error or error
            return False

    def _take(self, until_live: bool) -> bool:
        for event in self._events:
            if type(event) is RunStarted and not event.replayed and (run := self.stream.run):
                self.feed.recall(run.steps)
            self.feed.take(event)
            if until_live and self.feed.is_live:
                return True
        return False

    def end(self) -> Run | None:
        """The run, unless it only seems finished because its reads were never checked again."""
        self.stream.__exit__()
        run = self.stream.run
        return None if run and run.status == "done" and not self.feed.run_id else run


class Showing:
    def __init__(self, agent: Agent, outlet: OutputVariable, extras: Extras, background: bool) -> None:
        self._agent, self._outlet, self._extras, self._background = agent, outlet, extras, background
        self._widgets = shows_widgets()
        self._return_to_cell = note_cell()
        self._lock = threading.Lock()
        self._run: Run | None = None
        self._card: Slot | None = None
        self._below: Slot | None = None
        self._buttons: Any = None
        self._asked: list[str] = []

    def show(self, stream: RunStream) -> Run | None:
        """Run it in this cell, which fails if the run does. In the background, there is no run to return yet."""
        slot = Slot()
        if self._background:
            self._card, self._below = slot, Slot()
        stretch = self._drive(stream, slot)
        if stretch.is_detached:
            return None
        if stretch.error:
            raise stretch.error
        return self._run

    def stop(self) -> None:
        if stretch := in_background.get(self):
            stretch.error = stretch.error or KeyboardInterrupt()
            self._conclude(stretch)  # here, since its own thread may be deep in a tool

    def _drive(self, stream: RunStream, slot: Slot) -> Stretch:
        stretch = Stretch(stream)
        try:
            # What stops a run before any work, such as a missing key, fails even a background cell.
            if stretch.follow(until_live=True):
                on_stop = self.stop if self._background else None
                stretch.painter = Painter(stretch.feed, slot, self._widgets, self._extras.format != "text", on_stop)
                stretch.painter.start()
                if self._background:
                    return self._detach(stretch, slot)
                stretch.follow()
            self._conclude(stretch)
        except KeyboardInterrupt as interrupt:  # it may land anywhere, the clean-up included
            stretch.error = interrupt
            self._conclude(stretch)
        return stretch

    def _detach(self, stretch: Stretch, slot: Slot) -> Stretch:
        def finish() -> None:
            stretch.follow()
            self._conclude(stretch)

        run = stretch.stream.run if stretch.feed.run_id else None
        self._outlet.set(run or NoRun("running", "It is still running in the background."))
        if not self._widgets:
            slot.show(notice("running", "It runs in the background. `%agent stop` stops it."))
        in_background[self] = stretch
        in_thread(finish)
        stretch.is_detached = True
        return stretch

    def _conclude(self, stretch: Stretch) -> None:
        with self._lock:
            if stretch.is_concluded:
                return
            try:
                bundle = self._outcome(stretch)  # first, so that the card follows the live view at once
            finally:
                if stretch.painter:
                    stretch.painter.stop()
            if bundle:
                self._draw(bundle)
            stretch.is_concluded = True
            in_background.pop(self, None)

    def _outcome(self, stretch: Stretch) -> dict[str, str] | None:
        """Set the variable, and make the card. None where the cell's error says it all."""
        run, error = stretch.end(), stretch.error
        stopped = isinstance(error, KeyboardInterrupt)
        reason = "It was interrupted." if stopped else str(error)
        if run or self._run:
            self._run = run = run or self._run
            self._outlet.set(run)
        elif stretch.painter and self._background:
            self._outlet.set(NoRun("interrupted" if stopped else "failed", reason))
            return notice("interrupted" if stopped else "failed", reason)
        if run is None:
            return None
        extras = self._extras._replace(log=str(stretch.feed.log))
        if isinstance(error, RunPausedError):
            # Worded to stay true once a button has carried the run on.
            shorten(error, f"The cell stopped to ask about {', '.join(dict.fromkeys(q.tool for q in run.pending))}.")
        elif error and stopped:
            shorten(error, "Stopped.")
        elif isinstance(error, NbfallbackError) and reason == run.error:
            shorten(error, reason.partition("\n")[0])
        elif error and reason != run.error:
            if not (self._asked or (self._background and stretch.painter)):  # the cell is still there to fail
                return None
            extras = extras._replace(notes=(*extras.notes, reason))
        return mimebundle(run, extras)

    def _draw(self, bundle: dict[str, str]) -> None:
        run = self._run
        if run and run.pending and self._widgets:
            bundle["text/html"] += HIDE_LOST_WIDGET
        if self._asked and run and run.status == "done" and not self._background:
            bundle["text/html"] += HIDE_PAUSE_ERROR
        if self._card:
            self._card.show(bundle)
        else:
            self._card = Slot(bundle)
        self.withdraw()
        for other, waiting in _asking.copy().items():
            if (run and waiting.id == run.id) or len(_asking) >= MOST_ASKING:
                other.withdraw()
        if run and run.pending:
            self._below = self._below or Slot()
            if self._widgets:
                self._ask(run, self._below)

    def _ask(self, run: Run, slot: Slot) -> None:
        from nbfallback.notebook.buttons import decision_buttons

        _watch_for_decisions()
        self._asked, _asking[self] = [question.key for question in run.pending], run
        self._buttons = decision_buttons(run, self._go_on)
        slot.show(self._buttons)

    def withdraw(self) -> None:
        """Take the buttons away."""
        _asking.pop(self, None)
        buttons, self._buttons = self._buttons, None
        if buttons and self._below:
            self._below.clear()
            close(buttons)

    def _go_on(self, run: Run) -> None:
        assert self._card
        self._return_to_cell()
        self.withdraw()
        extras = self._extras
        if not run.pending:
            try:
                self._drive(self._agent.stream_resume(run), self._card)
                return
            except NbfallbackError as error:
                extras = extras._replace(notes=(*extras.notes, str(error)))
        self._draw(mimebundle(run, extras))


def _withdraw_buttons(*_: object) -> None:
    """Those whose questions were answered in code."""
    for showing, run in _asking.copy().items():
        if [question.key for question in run.pending] != showing._asked:
            showing.withdraw()


def _watch_for_decisions() -> None:
    events = get_ipython().events  # type: ignore[union-attr]
    if _withdraw_buttons not in events.callbacks["post_run_cell"]:
        events.register("post_run_cell", _withdraw_buttons)
