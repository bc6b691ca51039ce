"""A run in its cell: the live view while the cell works on it, and otherwise its card.

No cell waits for a click: a pause ends the cell, and Stop is for the background. However the work ends, the variable
is set and the live view is closed.
"""

import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from IPython.core.getipython import get_ipython

from nbfallback.agent import Agent
from nbfallback.errors import NbfallbackError, RunPausedError
from nbfallback.notebook import figures, live, widgets
from nbfallback.notebook.card import RunCard
from nbfallback.notebook.cell_output import CellOutput, LiveOutput
from nbfallback.notebook.code_cells import CodeCells
from nbfallback.notebook.follower import CardFollower
from nbfallback.notebook.outcome import NoRun, OutputVariable, shorten
from nbfallback.notebook.watcher import RunWatcher
from nbfallback.render import Extras, notice
from nbfallback.render.view import MOVED, STATUSES
from nbfallback.run import Run
from nbfallback.runner.view import RunView
from nbfallback.streams import RunStream


class RunDisplay:
    """All that one cell shows of its run, also after the cell has ended.

    Args:
        in_background: For a run in the background, the kernel's set of the displays that are at work there.
    """

    def __init__(
        self,
        agent: Agent,
        variable: OutputVariable,
        extras: Extras,
        follower: CardFollower,
        code_cells: CodeCells,
        in_background: "set[RunDisplay] | None",
    ) -> None:
        self.card = RunCard(CellOutput(), variable, extras, self._resume)
        self._agent, self._follower, self._code_cells = agent, follower, code_cells
        self._in_background = in_background
        self._lock = threading.RLock()
        self._watcher: RunWatcher | None = None
        """Set while this display works on the run."""
        self._live: LiveOutput | live.StatusLine | None = None
        self._run: Run | None = None

    @property
    def run_id(self) -> str:
        watcher = self._watcher
        return (watcher.state.run_id or watcher.stream.line) if watcher else ""

    def show(self, stream: RunStream) -> None:
        """Run it in this cell, which fails if the run does."""
        card, watcher = self.card, self._watch(stream)
        card.has_cell_ended = True
        if card.extras.format == "code" and self._run:
            self._code_cells.expect(self._run)
        if watcher.error and watcher.background_cell is None:
            card.has_cell_failed = True
            if card.has_buttons:
                card.output.keep_error_in_widget()
            raise watcher.error

    def stop(self) -> None:
        """Stop the run, if it is in the background."""
        watcher = self._watcher
        if watcher and watcher.background_cell is not None:
            watcher.error = watcher.error or KeyboardInterrupt()
            self._conclude(watcher)  # in this thread, since the run's own may be deep in a tool

    def works_on(self, stream: RunStream) -> bool:
        watcher = self._watcher
        return watcher is not None and watcher.stream.has_same_request(stream)

    @property
    def is_unseen(self) -> bool:
        """Whether it works for a cell whose outputs have been wiped."""
        watcher = self._watcher
        return watcher is not None and watcher.is_unseen

    def mark_unseen(self) -> None:
        if watcher := self._watcher:
            watcher.is_unseen = True

    def move_here(self, variable: OutputVariable, extras: Extras) -> bool:
        """Show its work in the cell that is running now. False if that work has ended meanwhile."""
        with self._lock:
            watcher = self._watcher
            if watcher is None:
                return False
            moved = notice(MOVED, f"Run {self.run_id} is shown in the cell that ran it last.")
            self._end_live_view(partial(self.card.output.finish, moved))
            self.card = RunCard(CellOutput(), variable, extras, self._resume)
            self.card.has_cell_ended, watcher.is_unseen = True, False
            self._start_live_view(watcher)
            self._show_as_in_background(watcher)
            return True

    def _resume(self, run: Run) -> None:
        shell: Any = get_ipython()
        shell.set_parent(self.card.output.request)  # so that what a tool prints goes to the run's cell
        try:
            stream = self._agent.stream_resume(run)
        except NbfallbackError as error:
            self.card.show(self._run or run, [str(error)])
        else:
            self._watch(stream)

    def _watch(self, stream: RunStream) -> RunWatcher:
        if self._in_background is None:
            return self._work(stream)
        context = copy_context()
        context.run(figures.keep_apart)
        return context.run(self._work, stream)

    def _work(self, stream: RunStream) -> RunWatcher:
        watcher = RunWatcher(stream, has_stop_button=self._in_background is not None and self.card.output.has_widgets)
        self._watcher = watcher
        try:
            self.card.withdraw()
            # What stops a run before any work, such as a missing key, fails even a background cell.
            if watcher.follow(until_live=True):
                self._start_live_view(watcher)
                if self._in_background is not None:
                    self._show_as_in_background(watcher)
                    self._in_background.add(self)
                    widgets.start_in_thread("nbfallback-background", partial(self._finish_in_background, watcher))
                    return watcher
                watcher.follow()
            self._conclude(watcher)
        except KeyboardInterrupt as interrupt:  # it may land anywhere, the clean-up included
            watcher.error = interrupt
            self._conclude(watcher)
        return watcher

    def _show_as_in_background(self, watcher: RunWatcher) -> None:
        output = self.card.output
        watcher.background_cell = output.request
        run = watcher.stream.run if watcher.state.run_id else None
        self.card.variable.set(run or NoRun("running", "It is still running in the background."))
        if not output.has_widgets:
            output.show(live.started(self.run_id, watcher.state, "`%agent stop` stops it."))

    def _finish_in_background(self, watcher: RunWatcher) -> None:
        if watcher.state.running_tools():  # A recheck was announced before the run came to this thread.
            figures.before_tool()
        watcher.follow()
        self._conclude(watcher)

    def _start_live_view(self, watcher: RunWatcher) -> None:
        output, is_in_background = self.card.output, self._in_background is not None
        if output.has_widgets:
            on_stop = self.stop if is_in_background else None
            view = partial(live.LiveCard, watcher.state, self.run_id, self.card.extras.format != "text", on_stop)
            self._live = LiveOutput(output, view, live.FRAME_SECONDS, first_after=live.FRAME_SECONDS)
        elif not is_in_background:
            self._live = live.StatusLine(watcher.state)
        if self._live:
            self._live.start()

    def _end_live_view(self, replace_it: Callable[[], object]) -> None:
        """Its widgets are closed only once something else is shown, so that the cell is never blank."""
        if self._live:
            self._live.stop()
        try:
            replace_it()
        finally:
            if isinstance(self._live, LiveOutput):
                self._live.close()
        self._live = None

    def _conclude(self, watcher: RunWatcher) -> None:
        with self._lock:
            if self._watcher is not watcher:
                return
            self._run = watcher.end() or self._run
            self._end_live_view(partial(self._show_outcome, watcher))
            self._watcher = None
            if self._in_background is not None:
                self._in_background.discard(self)
        if watcher.is_unseen:
            self.card.wipe()
        elif self._run:
            self._follower.follow(self.card, self._run.last_seen().recorder)

    def _show_outcome(self, watcher: RunWatcher) -> None:
        """Set the variable, and show the card. There is none where the cell's error says it all."""
        card, run, error = self.card, self._run, watcher.error
        is_after_cell = card.has_cell_ended or watcher.background_cell is not None
        if run is None:
            no_run = NoRun.because_of(error)
            if is_after_cell:
                card.variable.set(no_run)
            card.output.finish(notice(STATUSES[no_run.status], no_run.error) if is_after_cell else None)
            return
        card.variable.set(run)
        notes, ended = [], run.snapshot()
        if error and _card_explains(error, ended):
            _shorten_beside_card(error, ended)
        elif error and is_after_cell:
            notes.append(str(error))
        elif error:
            card.output.finish(None)
            return
        if card.extras.format == "code" and not self._code_cells.is_due(ended):
            notes.append("A replay adds no new cell. Copy the code from here.")
        card.show(run, notes, log="\n".join(watcher.state.trace.lines()))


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
