"""A run in its cell: the live view, then the card, then buttons that resume it in the same place.

No cell waits for a click, since a busy kernel receives none: a pause ends the cell, and Stop is for the
background. However a run ends, its variable is set and its live view is closed.
"""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

from IPython.core.getipython import get_ipython

from nbfallback.agent import Agent
from nbfallback.errors import NbfallbackError, RunBusyError, RunPausedError
from nbfallback.events import Event, RunStarted
from nbfallback.notebook import widgets
from nbfallback.notebook.buttons import DecisionButtons
from nbfallback.notebook.live import LiveOutput, LiveState
from nbfallback.notebook.outcome import NoRun, OutputVariable, shorten
from nbfallback.notebook.widgets import Slot, Widget, close
from nbfallback.render import Bundle, Extras, mimebundle, notice
from nbfallback.render.templates import CARD, macros
from nbfallback.run import Run, RunStream

MOST_DISPLAYS_WITH_BUTTONS = 20


class RunWatcher:
    """Follows one stream of a run, from its start or a decision to its end, pause or failure."""

    def __init__(self, stream: RunStream) -> None:
        self.stream = stream
        self.state = LiveState()
        self.live_output: LiveOutput | None = None
        self.error: BaseException | None = None
        self.is_in_background = False
        self.is_concluded = False
        self._events: Iterator[Event] = iter(stream)

    def follow(self, until_live: bool = False) -> bool:
        """Take in events, and keep the error that ends them. Returns whether the run goes on."""
        try:
            return self._take_events(until_live)
        except BaseException as error:
            self.error = self.error or error
            return False

    def _take_events(self, until_live: bool) -> bool:
        # The loop has a function of its own, because in Python 3.11 an interrupt can skip a `try` round a loop.
        for event in self._events:
            if isinstance(event, RunStarted) and not event.replayed and (run := self.stream.run):
                self.state.recall(run.steps)
            self.state.add(event)
            if until_live and self.state.is_live:
                return True
        return False

    def end(self) -> Run | None:
        """Stop the stream, and return the run."""
        self.stream.__exit__()
        return self.stream.run


class RunDisplay:
    """All that one cell shows of its run, also after the cell has ended."""

    def __init__(self, agent: Agent, variable: OutputVariable, extras: Extras, background: bool) -> None:
        self._agent = agent
        self._variable = variable
        self._extras = extras
        self._background = background
        self._has_widgets = widgets.shows_widgets()
        self._open = open_displays()
        self._cell_request = widgets.current_request()
        self._lock = threading.Lock()
        self._watcher: RunWatcher | None = None
        self._run: Run | None = None
        self._card_slot: Slot | None = None
        self._buttons_slot: Slot | None = None
        self._buttons: Widget = None
        self._asked: list[str] = []
        """The keys of the questions that the latest buttons were made for."""

    @property
    def run_id(self) -> str:
        """Empty until the run has started."""
        return self._watcher.state.run_id if self._watcher else ""

    @property
    def line(self) -> str:
        return self._watcher.stream.line if self._watcher else ""

    def show(self, stream: RunStream) -> Run | None:
        """Run it in this cell, which fails if the run does. In the background, there is no run to return yet."""
        # Python callers would share the run. A cell must not, or it would take the run up again after a Stop.
        if any(other.line == stream.line for other in self._open.in_background.copy()):
            raise RunBusyError("This run is going on in the background. Wait for it, or stop it with `%agent stop`.")
        slot = Slot()
        if self._background:  # an output can be added only while its cell is running
            self._card_slot, self._buttons_slot = slot, Slot()
        watcher = self._watch(stream, slot)
        if watcher.is_in_background:
            return None
        if watcher.error:
            raise watcher.error
        return self._run

    def stop(self) -> None:
        """Stop the run, if it is in the background."""
        watcher = self._watcher
        if watcher and self in self._open.in_background:
            watcher.error = watcher.error or KeyboardInterrupt()
            self._conclude(watcher)  # in this thread, since the run's own may be deep in a tool

    def _watch(self, stream: RunStream, slot: Slot) -> RunWatcher:
        self._watcher = watcher = RunWatcher(stream)
        try:
            # What stops a run before any work, such as a missing key, fails even a background cell.
            if watcher.follow(until_live=True):
                watcher.live_output = LiveOutput(
                    watcher.state,
                    slot,
                    widgets=self._has_widgets,
                    as_markdown=self._extras.format != "text",
                    on_stop=self.stop if self._background else None,
                )
                watcher.live_output.start()
                if self._background:
                    self._move_to_background(watcher, slot)
                    return watcher
                watcher.follow()
            self._conclude(watcher)
        except KeyboardInterrupt as interrupt:  # it may land anywhere, the clean-up included
            watcher.error = interrupt
            self._conclude(watcher)
        return watcher

    def _move_to_background(self, watcher: RunWatcher, slot: Slot) -> None:
        def finish() -> None:
            watcher.follow()
            self._conclude(watcher)

        run = watcher.stream.run if watcher.state.run_id else None
        self._variable.set(run or NoRun("running", "It is still running in the background."))
        if not self._has_widgets:
            slot.show(notice("running", "It runs in the background. `%agent stop` stops it."))
        self._open.in_background.add(self)
        widgets.start_in_thread("nbfallback-background", finish)
        watcher.is_in_background = True

    def _conclude(self, watcher: RunWatcher) -> None:
        with self._lock:
            if watcher.is_concluded:
                return
            try:
                bundle = self._outcome(watcher)  # made first, so that the card follows the live view at once
            finally:
                if watcher.live_output:
                    watcher.live_output.stop()
            if bundle:
                self._draw(bundle)
            watcher.is_concluded = True
            self._open.in_background.discard(self)

    def _outcome(self, watcher: RunWatcher) -> Bundle | None:
        """Set the variable, and make the card. Returns None where the cell's error says it all."""
        self._run = run = watcher.end() or self._run
        error = watcher.error
        went_to_background = self._background and watcher.live_output is not None
        if run is None:
            return self._outcome_without_run(error) if went_to_background else None
        self._variable.set(run)
        extras = self._extras._replace(log="\n".join(watcher.state.trace.lines()))
        if error and not _card_explains(error, run):
            cell_has_ended = went_to_background or bool(self._asked)
            if not cell_has_ended:
                return None
            extras = extras._replace(notes=(*extras.notes, str(error)))
        elif error:
            _shorten_beside_card(error, run)
        return mimebundle(run, extras)

    def _outcome_without_run(self, error: BaseException | None) -> Bundle:
        no_run = NoRun.because_of(error)
        self._variable.set(no_run)
        return notice(no_run.status, no_run.error)

    def _draw(self, bundle: Bundle) -> None:
        run = self._run
        if run and run.pending and self._has_widgets:
            bundle["text/html"] += str(macros(CARD).hide_lost_widget())
        if run and run.status == "done" and self._asked and not self._background:
            bundle["text/html"] += str(macros(CARD).hide_pause_error())
        if self._card_slot:
            self._card_slot.show(bundle)
        else:
            self._card_slot = Slot(bundle)
        self.remove_buttons()
        with_buttons = self._open.with_buttons
        for other, run_id in with_buttons.copy().items():
            shows_the_same_run = run is not None and run_id == run.id
            if shows_the_same_run or len(with_buttons) >= MOST_DISPLAYS_WITH_BUTTONS:
                other.remove_buttons()
        if run and run.pending:
            self._ask(run)

    def _ask(self, run: Run) -> None:
        # The slot is made even without widgets, so that nbval sees the same outputs as a user has saved.
        self._buttons_slot = self._buttons_slot or Slot()
        if self._has_widgets:
            self._asked = [question.key for question in run.pending]
            self._open.with_buttons[self] = run.id
            self._buttons = DecisionButtons(run, self._resume).root
            self._buttons_slot.show(self._buttons)

    def remove_buttons(self) -> None:
        self._open.with_buttons.pop(self, None)
        buttons, self._buttons = self._buttons, None
        if buttons and self._buttons_slot:
            self._buttons_slot.clear()
            close(buttons)

    def remove_answered_buttons(self) -> None:
        if self._run and [question.key for question in self._run.pending] != self._asked:
            self.remove_buttons()

    def _resume(self, run: Run) -> None:
        assert self._card_slot
        shell: Any = get_ipython()
        shell.set_parent(self._cell_request)  # so that what a tool prints goes to the run's cell
        self.remove_buttons()
        extras = self._extras
        if not run.pending:
            try:
                self._watch(self._agent.stream_resume(run), self._card_slot)
                return
            except NbfallbackError as error:
                extras = extras._replace(notes=(*extras.notes, str(error)))
        self._draw(mimebundle(run, extras))


class OpenDisplays:
    """The displays of a shell that outlive their cells."""

    def __init__(self) -> None:
        self.with_buttons: dict[RunDisplay, str] = {}
        """Those that ask a question, oldest first, and the ids of their runs."""
        self.in_background: set[RunDisplay] = set()

    def stop_in_background(self, run_ids: Sequence[str]) -> int:
        """Stop these runs, or all of them if none is named. Returns how many were stopped."""
        chosen = [display for display in self.in_background.copy() if not run_ids or display.run_id in run_ids]
        for display in chosen:
            display.stop()
        return len(chosen)

    def after_cell(self, *_: object) -> None:
        """The cell may have answered a question in code."""
        for display in list(self.with_buttons):
            display.remove_answered_buttons()


def open_displays() -> OpenDisplays:
    shell: Any = get_ipython()
    if "nbfallback_displays" not in shell.meta:
        shell.meta.nbfallback_displays = OpenDisplays()
        shell.events.register("post_run_cell", shell.meta.nbfallback_displays.after_cell)
    displays: OpenDisplays = shell.meta.nbfallback_displays
    return displays


def _card_explains(error: BaseException, run: Run) -> bool:
    return isinstance(error, RunPausedError | KeyboardInterrupt) or str(error) == run.error


def _shorten_beside_card(error: BaseException, run: Run) -> None:
    """The card has the details, so the cell's error needs only a line."""
    if isinstance(error, RunPausedError):
        tools = ", ".join(dict.fromkeys(question.tool for question in run.pending))
        shorten(error, f"The cell stopped to ask about {tools}.")  # this stays true once a button has resumed it
    elif isinstance(error, KeyboardInterrupt):
        shorten(error, "Stopped.")
    elif isinstance(error, NbfallbackError):
        shorten(error, str(error).partition("\n")[0])
