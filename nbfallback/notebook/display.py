"""A run in its cell: the live view while this cell works on it, and otherwise its card, drawn from the journal.

No cell waits for a click: a pause ends the cell, and Stop is for the background. However the work ends, the variable
is set and the live view is closed. Until the run has its answer, its card follows whatever anyone does with it.
"""

import threading
from collections.abc import Sequence
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython

from nbfallback.agent import Agent
from nbfallback.errors import NbfallbackError, RunBusyError, RunPausedError
from nbfallback.notebook import figures, live, widgets
from nbfallback.notebook.buttons import DecisionButtons, has_buttons
from nbfallback.notebook.cell_output import CellOutput, LiveOutput
from nbfallback.notebook.code_cells import code_of
from nbfallback.notebook.displays import open_displays
from nbfallback.notebook.outcome import NoRun, OutputVariable, shorten
from nbfallback.notebook.watcher import RunWatcher
from nbfallback.notebook.widgets import Widget, close
from nbfallback.render import Bundle, Extras, mimebundle, notice
from nbfallback.render.templates import CELL, macros
from nbfallback.render.view import MOVED, STATUSES
from nbfallback.run import Run, RunStream, variable_of
from nbfallback.runner.changes import revision
from nbfallback.runner.decisions import is_ready_to_continue
from nbfallback.runner.view import RunView
from nbfallback.store.revisions import Revision, RunChange

_CLICK_IS_QUEUED = "Your click is recorded, and the run goes on as soon as the kernel is free."
_DELETED = "This run has since been deleted from the journal."
_NO_NEW_CELL = "A replay adds no new cell. Copy the code from here."
_CODE_IS_DUE = "If the code has no cell yet, run this one again. That replays the answer, with no request."


class _Remarks(NamedTuple):
    """What this cell has to add to the card of one revision of its run."""

    revision: Revision | None = None
    notes: tuple[str, ...] = ()
    log: str = ""


class RunDisplay:
    """All that one cell shows of its run, also after the cell has ended."""

    def __init__(self, agent: Agent, variable: OutputVariable, extras: Extras, background: bool) -> None:
        self.output = CellOutput()
        self._agent, self._variable, self._extras, self._background = agent, variable, extras, background
        self._open = open_displays()
        self._lock = threading.RLock()
        self._watcher: RunWatcher | None = None
        """Set while this display itself works on the run."""
        self._live: LiveOutput | live.StatusLine | None = None
        self._run: Run | None = None
        self._remarks = _Remarks()
        self._has_cell_ended = self._has_cell_failed = self._is_click_queued = self._is_wiped = False
        self._may_have_widgets = self.output.has_widgets
        self._buttons: Widget = None
        self._buttons_are_for: object = None
        self._changes: Sequence[RunChange] | None = None
        self._drawn: tuple[Revision, str | None] | None = None
        """The revision that the card shows, and the variable that its advice names."""

    @property
    def run_id(self) -> str:
        watcher = self._watcher
        return (watcher.state.run_id or watcher.stream.line) if watcher else ""

    def show(self, stream: RunStream) -> None:
        """Run it in this cell, which fails if the run does."""
        for other in self._open.in_background.copy():
            if self._take_over(other, stream):
                return
        self._open.stop_orphans()
        try:
            watcher = self._watch(stream)
        finally:
            self._has_cell_ended = True
        if self._extras.format == "code" and self._run:
            self._open.code_cells.expect(self._run)
        if watcher.error and watcher.background_cell is None:
            self._has_cell_failed = True
            if self._buttons:
                self.output.keep_error_in_widget()
            raise watcher.error

    def _take_over(self, other: Any, stream: RunStream) -> bool:
        """If that display works on this very request in the background, have it do so in this cell from now on."""
        if not other.works_on(stream):
            return False
        # Python callers would share the run. A cell must not, or it would take the run up again after a Stop.
        if not self._background:
            raise RunBusyError("This run is going on in the background. Wait for it, or stop it with `%agent stop`.")
        return bool(other.move_to(self.output, self._variable, self._extras))

    def works_on(self, stream: RunStream) -> bool:
        watcher = self._watcher
        return watcher is not None and watcher.stream.has_same_request(stream)

    def move_to(self, output: CellOutput, variable: OutputVariable, extras: Extras) -> bool:
        """False if its work has ended meanwhile."""
        with self._lock:
            watcher = self._watcher
            if watcher is None:
                return False
            self._stop_live_view()
            self.output.finish(notice(MOVED, f"Run {self.run_id} is shown in the cell that ran it last."))
            self._close_live_view()
            self.output, self._variable, self._extras = output, variable, extras
            self._may_have_widgets, self._is_wiped, watcher.is_unseen = output.has_widgets, False, False
            self._start_live_view(watcher)
            self._show_as_in_background(watcher)
            return True

    def stop(self) -> None:
        """Stop the run, if it is in the background."""
        watcher = self._watcher
        if watcher and watcher.background_cell is not None:
            watcher.error = watcher.error or KeyboardInterrupt()
            self._conclude(watcher)  # in this thread, since the run's own may be deep in a tool

    # Working on the run

    def _watch(self, stream: RunStream) -> RunWatcher:
        if not self._background:
            return self._work(stream)
        context = copy_context()
        context.run(figures.keep_apart)
        return context.run(self._work, stream)

    def _work(self, stream: RunStream) -> RunWatcher:
        watcher = RunWatcher(stream, has_stop_button=self._background and self.output.has_widgets)
        try:
            with self._lock:
                self._watcher = watcher
            # What stops a run before any work, such as a missing key, fails even a background cell.
            if watcher.follow(until_live=True):
                self._start_live_view(watcher)
                if self._background:
                    self._show_as_in_background(watcher)
                    self._open.in_background.add(self)
                    widgets.start_in_thread("nbfallback-background", partial(self._finish_in_background, watcher))
                    return watcher
                watcher.follow()
            self._conclude(watcher)
        except KeyboardInterrupt as interrupt:  # it may land anywhere, the clean-up included
            watcher.error = interrupt
            self._conclude(watcher)
        return watcher

    def _show_as_in_background(self, watcher: RunWatcher) -> None:
        watcher.background_cell = self.output.request
        run = watcher.stream.run if watcher.state.run_id else None
        self._variable.set(run or NoRun("running", "It is still running in the background."))
        if not self.output.has_widgets:
            self.output.show(live.started(self.run_id, watcher.state, "`%agent stop` stops it."))

    def _finish_in_background(self, watcher: RunWatcher) -> None:
        if watcher.state.running_tools():  # A recheck was announced before the run came to this thread.
            figures.before_tool()
        watcher.follow()
        self._conclude(watcher)

    def _start_live_view(self, watcher: RunWatcher) -> None:
        if self.output.has_widgets:
            on_stop = self.stop if self._background else None
            view = partial(live.LiveCard, watcher.state, self.run_id, self._extras.format != "text", on_stop)
            self._live = LiveOutput(self.output, view, live.FRAME_SECONDS, first_after=live.FRAME_SECONDS)
        elif not self._background:
            self._live = live.StatusLine(watcher.state)
        if self._live:
            self.output.drop_error()
            self._live.start()

    def _stop_live_view(self) -> None:
        if self._live:
            self._live.stop()

    def _close_live_view(self) -> None:
        if isinstance(self._live, LiveOutput):
            self._live.close()
        self._live = None

    def _conclude(self, watcher: RunWatcher) -> None:
        with self._lock:
            if self._watcher is not watcher:
                return
            try:
                self._run = run = watcher.end() or self._run
            finally:
                self._stop_live_view()
            is_after_cell = self._has_cell_ended or watcher.background_cell is not None
            if run:
                self._variable.set(run)
                is_shown = self._show_outcome(run.snapshot(), watcher, is_after_cell)
            else:
                is_shown = False
                self._show_outcome_without_run(watcher.error, is_after_cell)
            self._close_live_view()
            self._watcher = None
            self._open.in_background.discard(self)
            if self._is_wiped:
                self.wipe()
        if run and is_shown and self.output.has_widgets and run.status != "done" and not self._is_wiped:
            self._open.follow(self, run.recorder)

    def _show_outcome(self, run: RunView, watcher: RunWatcher, is_after_cell: bool) -> bool:
        """There is no card where the cell's error says it all."""
        error, notes = watcher.error, []
        if error and _card_explains(error, run):
            _shorten_beside_card(error, run)
        elif error and is_after_cell:
            notes.append(str(error))
        elif error:
            self.output.finish(None)
            return False
        if self._extras.format == "code" and run.replayed and not self._open.code_cells.is_due(run):
            notes.append(_NO_NEW_CELL)
        self._remarks = _Remarks(revision(run), tuple(notes), "\n".join(watcher.state.trace.lines()))
        self._draw(run)
        return True

    def _show_outcome_without_run(self, error: BaseException | None, is_after_cell: bool) -> None:
        if is_after_cell:
            no_run = NoRun.because_of(error)
            self._variable.set(no_run)
            self.output.finish(notice(STATUSES[no_run.status], no_run.error))
        else:
            self.output.finish(None)

    # Following the journal

    def refresh(self, changes: Sequence[RunChange]) -> None:
        """`changes` are those of the run's line. It is called often, and does little if they are as before."""
        with self._lock:
            if self._watcher or not (self._run and self._drawn) or self._is_wiped:
                return
            _, variable = self._drawn
            if changes == self._changes and (variable is None or self._variable.holds(variable, self._run)):
                return
            self._changes, run = changes, self._run.snapshot()
            if not changes:
                self._open.unfollow(self)
                self._may_have_widgets = False
                self._remark(_DELETED)
            elif (revision(run), self._variable_of(run)) != self._drawn:
                self._draw(run)

    def give_up_widgets(self) -> None:
        with self._lock:
            if self._may_have_widgets and self._run and not self._watcher:
                self._may_have_widgets = False
                self._draw(self._run.snapshot())

    def wipe(self) -> None:
        """Its cell is being run again, or was deleted."""
        with self._lock:
            self._is_wiped = True
            self._open.unfollow(self)
            if self._watcher:
                self._watcher.is_unseen = True
            else:
                self.output.discard()

    @property
    def is_wiped(self) -> bool:
        return self._is_wiped

    def _variable_of(self, run: RunView) -> str | None:
        return variable_of(run, preferred=self._extras.variable)

    def _remark(self, note: str) -> None:
        with self._lock:
            if self._run and not (self._watcher or self._is_wiped):
                run = self._run.snapshot()
                self._remarks = _Remarks(revision(run), (note,))
                self._draw(run)

    def _draw(self, run: RunView) -> None:
        if self._drawn and self._drawn[0] != revision(run):
            self.output.drop_error()
        self._drawn = revision(run), self._variable_of(run)
        old_buttons, bundle = self._buttons, self._card(run)
        self._choose_buttons(run)
        if run.status == "done" or not self._may_have_widgets:
            self.output.finish(bundle)
        else:
            self.output.show(bundle, self._buttons)
        if old_buttons and old_buttons is not self._buttons:
            close(old_buttons)
        if run.status == "done":
            self._open.unfollow(self)

    def _card(self, run: RunView) -> Bundle:
        remarks = self._remarks if self._remarks.revision == revision(run) else _Remarks()
        notes, is_done = [*self._extras.notes, *remarks.notes], run.status == "done"
        if self._is_click_queued and is_ready_to_continue(run.state, run.status):
            notes.append(_CLICK_IS_QUEUED)
        offers_code = is_done and self._has_cell_ended and self._extras.format == "code"
        if offers_code:
            notes.append(_CODE_IS_DUE)
        bundle = mimebundle(run, self._extras._replace(notes=notes, log=remarks.log, variable=self._variable_of(run)))
        if offers_code:
            bundle["text/html"] += str(macros(CELL).add_cell_button(code_of(run.text)))
        if is_done and self._has_cell_failed:
            bundle["text/html"] += str(macros(CELL).hide_error())
        return bundle

    def _choose_buttons(self, run: RunView) -> None:
        """They are kept while they ask the same, so that nothing is lost of what the user has typed."""
        is_waiting_for_kernel = self._is_click_queued and not run.pending
        if not (self._may_have_widgets and has_buttons(run)) or is_waiting_for_kernel:
            self._buttons = None
            return
        subject = run.pending or revision(run)
        if self._buttons is None or subject != self._buttons_are_for:
            self._buttons = DecisionButtons(
                run, self._resume, self._remark, on_recorded=self._note_click, are_replacing=self._has_cell_ended
            ).root
            self._buttons_are_for = subject

    def _note_click(self) -> None:
        with self._lock:
            self._is_click_queued = True
            if self._run and not (self._watcher or self._is_wiped):
                self._draw(self._run.snapshot())

    def _resume(self, decided: Run) -> None:
        """What a click leads to, in the kernel's own turn."""
        with self._lock:
            was_queued, self._is_click_queued = self._is_click_queued, False
            if self._watcher or self._is_wiped or not was_queued:
                return
            run = decided.snapshot()
            if run.pending or run.status in ("done", "running"):
                self._draw(run)
                return
        shell: Any = get_ipython()
        shell.set_parent(self.output.request)  # so that what a tool prints goes to the run's cell
        try:
            self._watch(self._agent.stream_resume(decided))
        except NbfallbackError as error:
            self._remark(str(error))


def _card_explains(error: BaseException, run: RunView) -> bool:
    return isinstance(error, RunPausedError | KeyboardInterrupt) or str(error) == run.error


def _shorten_beside_card(error: BaseException, run: RunView) -> None:
    """The card has the details, so the cell's error needs only a line."""
    if isinstance(error, RunPausedError):
        tools = ", ".join(dict.fromkeys(question.tool for question in run.pending))
        shorten(error, f"The cell stopped to ask about {tools}.")  # this stays true once a button has resumed it
    elif isinstance(error, KeyboardInterrupt):
        shorten(error, "Stopped.")
    elif isinstance(error, NbfallbackError):
        shorten(error, str(error).partition("\n")[0])
