"""A run's card in its cell, with its buttons. It is drawn from the journal, and drawn again whenever that changes."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nbfallback.notebook.buttons import DecisionButtons, has_buttons
from nbfallback.notebook.cell_output import CellOutput
from nbfallback.notebook.code_cells import code_of
from nbfallback.notebook.outcome import OutputVariable
from nbfallback.notebook.widgets import Widget, close
from nbfallback.render import Bundle, Extras, mimebundle
from nbfallback.render.templates import CARD, CELL, macros
from nbfallback.render.view import is_settled
from nbfallback.run import Run, variable_of
from nbfallback.runner.branches import latest_retry
from nbfallback.runner.changes import revision
from nbfallback.runner.decisions import is_ready_to_continue
from nbfallback.runner.view import RunView
from nbfallback.store.revisions import Revision, RunChange

_CLICK_IS_QUEUED = "Your click is recorded, and the run goes on as soon as the kernel is free."
_CODE_IS_DUE = "If the code has no cell yet, run this one again. That replays the answer, with no request."
_DELETED = "This run has since been deleted from the journal."


class _Remarks(NamedTuple):
    """What the cell has to add to the card of one revision of its run."""

    revision: Revision | None = None
    notes: Sequence[str] = ()
    log: str = ""


class RunCard:
    """`resume` is called in the kernel's own turn, once a click has left the run ready to go on."""

    def __init__(
        self, output: CellOutput, variable: OutputVariable, extras: Extras, resume: Callable[[Run], None]
    ) -> None:
        self.output, self.variable, self.extras = output, variable, extras
        self.run: Run | None = None
        """None while the card is not on show: its cell is working on the run, or has been wiped."""
        self.has_cell_ended = False
        self.has_cell_failed = False
        self._resume = resume
        self._lock = threading.RLock()
        self._remarks = _Remarks()
        self._may_have_widgets = output.has_widgets
        self._is_click_queued = False
        self._buttons: Widget = None
        self._buttons_are_for: object = None
        self._changes: Sequence[RunChange] | None = None
        self._drawn_revision: Revision | None = None
        self._drawn_variable: str | None = None

    @property
    def has_buttons(self) -> bool:
        return self._buttons is not None

    @property
    def may_change(self) -> bool:
        run = self.run
        return run is not None and not is_settled(run.last_seen())

    def show(self, run: Run, notes: Sequence[str] = (), log: str = "") -> None:
        """The notes and the log of events are dropped once the run has moved on."""
        with self._lock:
            self.run, now = run, run.snapshot()
            self._remarks = _Remarks(revision(now), notes, log)
            self._draw(now)

    def withdraw(self) -> None:
        """Leave the output to someone else, until the next `show`."""
        with self._lock:
            self.run = None

    def wipe(self) -> None:
        """The cell's outputs are gone."""
        with self._lock:
            self.withdraw()
            self.output.discard()

    def refresh(self, changes: Sequence[RunChange]) -> None:
        """`changes` are those of the run's line. It is called often, and does little if they are as before."""
        with self._lock:
            if self.run is None:
                return
            name = self._drawn_variable
            if changes == self._changes and (name is None or self.variable.holds(name, self.run)):
                return
            self._changes = changes
            if not changes:
                self._may_have_widgets = False
                self._remark(_DELETED)
                self.withdraw()
                return
            now = self._latest(self.run)
            if revision(now) != self._drawn_revision or self._variable_of(now) != self._drawn_variable:
                self._draw(now)

    def give_up_widgets(self) -> None:
        with self._lock:
            if self.run and self._may_have_widgets:
                self._may_have_widgets = False
                self._draw(self.run.snapshot())

    def _latest(self, run: Run) -> RunView:
        """A `Run` keeps the answer that it has. But if its write failed and was tried again, the cell has another."""
        now = run.snapshot()
        retried = latest_retry(now.recorder) if now.status == "done" else now.recorder
        if retried is now.recorder:
            return now
        self.run = Run(retried, run.config)
        self.variable.set(self.run)
        return self.run.snapshot()

    def _variable_of(self, run: RunView) -> str | None:
        return variable_of(run, preferred=self.extras.variable)

    def _draw(self, run: RunView) -> None:
        if revision(run) != self._drawn_revision:
            self.output.drop_error()
        self._drawn_revision, self._drawn_variable = revision(run), self._variable_of(run)
        old_buttons, bundle = self._buttons, self._bundle(run)
        self._choose_buttons(run)
        if self._may_have_widgets and not is_settled(run):
            self.output.show(bundle, self._buttons)
        else:
            self.output.finish(bundle)
        if old_buttons and old_buttons is not self._buttons:
            close(old_buttons)

    def _bundle(self, run: RunView) -> Bundle:
        remarks = self._remarks if self._remarks.revision == revision(run) else _Remarks()
        notes, ending = [*self.extras.notes, *remarks.notes], ""
        if self._is_click_queued and is_ready_to_continue(run.state, run.status):
            notes.append(_CLICK_IS_QUEUED)
        if run.status == "done" and self.has_cell_ended and self.extras.format == "code":
            notes.append(_CODE_IS_DUE)
            ending += str(macros(CARD).add_cell_button(code_of(run.text)))
        if run.status == "done" and self.has_cell_failed:
            ending += str(macros(CELL).hide_error())
        bundle = mimebundle(run, self.extras._replace(notes=notes, log=remarks.log, variable=self._drawn_variable))
        return {**bundle, "text/html": bundle["text/html"] + ending}

    def _choose_buttons(self, run: RunView) -> None:
        """They are kept while they ask the same, so that nothing is lost of what the user has typed."""
        subject = run.pending or revision(run)
        is_waiting_for_kernel = self._is_click_queued and not run.pending
        if is_waiting_for_kernel or not (self._may_have_widgets and has_buttons(run)):
            self._buttons = None
        elif self._buttons is None or subject != self._buttons_are_for:
            self._buttons_are_for = subject
            self._buttons = DecisionButtons(
                run, self._after_click, self._remark, on_recorded=self._note_click, are_replacing=self.has_cell_ended
            ).root

    def _remark(self, note: str) -> None:
        with self._lock:
            if self.run:
                self.show(self.run, [note])

    def _note_click(self) -> None:
        with self._lock:
            self._is_click_queued = True
            if self.run:
                self._draw(self.run.snapshot())

    def _after_click(self, decided: Run) -> None:
        """Of several clicks that have waited for the kernel, the first resumes the run for them all."""
        with self._lock:
            was_queued, self._is_click_queued = self._is_click_queued, False
            if not (was_queued and self.run):
                return
            now = decided.snapshot()
            if now.pending or now.status in ("done", "running"):
                self._draw(self.run.snapshot())
                return
        self._resume(decided)
