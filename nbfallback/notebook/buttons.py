"""The buttons that take a run on: answers to its questions, or a way to continue it.

They act on the run as it was when they were made, so a late click answers no other question. Each row counts once.
"""

import threading
from collections.abc import Callable
from functools import partial

from nbfallback.errors import NbfallbackError, UsageError
from nbfallback.notebook.widgets import Widget, button, html, make, row, styled_column
from nbfallback.render.style import model_name
from nbfallback.render.templates import CELL, macros
from nbfallback.render.view import MOST_QUESTIONS
from nbfallback.run import Run
from nbfallback.runner.changes import revision
from nbfallback.runner.decisions import Question, is_ready_to_continue
from nbfallback.runner.view import RunView
from nbfallback.text import signature

DOUBLE_CLICK_SECONDS = 0.8
_LABELS = {
    "approval": {"approve": "Approve", "deny": "Deny"},
    "doubt": {"retry": "Retry", "resolve": "Supply result"},
    "repeat": {"approve": "Do it again", "reuse": "Reuse result", "deny": "Deny"},
}
_Record = Callable[[Run], object]


def has_buttons(run: RunView) -> bool:
    return bool(run.pending or run.next_model or is_ready_to_continue(run.state, run.status))


class DecisionButtons:
    """A click records its decision, if it can at once, although a cell is running.

    Args:
        on_decided: Called in the kernel's own turn, to resume the run.
        on_recorded: Called before that, in any thread.
        on_refused: Gets the reason why a click came too late, since the buttons, which show it too, may soon be gone.
        are_replacing: They appear where other buttons were, so the second half of a double click must miss them.
    """

    def __init__(
        self,
        run: RunView,
        on_decided: Callable[[Run], object],
        on_refused: Callable[[str], object] = lambda reason: None,
        *,
        on_recorded: Callable[[], object] = lambda: None,
        are_replacing: bool = False,
    ) -> None:
        self._shown = shown = RunView(run.recorder, run.config, run.info)
        self._on_decided, self._on_refused, self._on_recorded = on_decided, on_refused, on_recorded
        self._lock = threading.Lock()
        self._buttons: list[tuple[str, Widget]] = []
        """Each with the name of its row."""
        self._recorded: dict[str, Run | None] = {}
        """By row, the run after its click. It becomes None once `on_decided` has had it."""
        self._refusal = html()
        questions = shown.pending[:MOST_QUESTIONS]
        rows = [self._question_row(question, labelled=len(questions) > 1) for question in questions]
        self.root = styled_column(*(rows or [self._continue_row()]), self._refusal, classes="cell")
        if are_replacing or any(call.decisions for call in shown.tool_calls):
            for _, each in self._buttons:
                each.disabled = True
            timer = threading.Timer(DOUBLE_CLICK_SECONDS, self._enable_unused)
            timer.daemon = True
            timer.start()

    def _question_row(self, question: Question, labelled: bool) -> Widget:
        controls = []
        call = signature(question.tool, question.arguments)
        for decision, label in _LABELS[question.reason].items():
            if decision not in question.choices:
                continue
            if decision == "resolve":
                field = make("Text", placeholder="What it returned")
                supply = partial(_supply, question, field)
                # What was typed reaches the field only in the kernel's turn, so this click has to wait for that too.
                controls += [field, self._button(question.key, label, call, supply, at_once=False)]
            else:
                is_default = question.reason == "approval" and decision == "approve"  # repeating a write never is
                answer = partial(getattr(Run, decision), call=question.key, resume=False)
                controls.append(self._button(question.key, label, call, answer, is_default=is_default))
        if question.code is not None:
            approve_all = partial(Run.approve_all, resume=False)
            controls.insert(1, self._button(question.key, "Approve all code in this run", call, approve_all))
        if labelled:
            controls.append(html(macros(CELL).call_label(question)))
        return row(*controls, classes="row")

    def _continue_row(self) -> Widget:
        model = self._shown.next_model

        def repin(run: Run) -> None:
            if self._has_moved_on(run):
                raise UsageError("The run has moved on since that button was shown, so the click did nothing.")
            if model:
                run.repin(model, resume=False)

        label = f"Continue on {model_name(model)}" if model else "Continue"
        return row(self._button("continue", label, f"run {self._shown.id}", repin), classes="row")

    def _button(
        self, name: str, label: str, target: str, record: _Record, *, is_default: bool = False, at_once: bool = True
    ) -> Widget:
        def on_click() -> None:
            self._record_once(name, record)
            with self._lock:
                run = self._recorded.get(name)
                if run:
                    self._recorded[name] = None
            if run:
                self._on_decided(run)

        on_arrival = partial(self._record_once, name, record) if at_once else None
        made = button(label, on_click, "primary" if is_default else "", on_arrival, tooltip=f"{label}: {target}")
        self._buttons.append((name, made))
        return made

    def _record_once(self, name: str, record: _Record) -> None:
        with self._lock:
            if name in self._recorded:
                return
            run = Run(self._shown.recorder, self._shown.config, self._shown.info)
            try:
                record(run)
            except NbfallbackError as error:
                self._refusal.value = macros(CELL).refusal(str(error))
                if self._has_moved_on(run):
                    self._on_refused(str(error))
                return
            self._recorded[name] = run
            for row_name, each in self._buttons:
                if row_name == name:
                    each.disabled = True
            self._on_recorded()

    def _enable_unused(self) -> None:
        with self._lock:
            for name, each in self._buttons:
                each.disabled = name in self._recorded

    def _has_moved_on(self, run: Run) -> bool:
        return revision(run.snapshot()) != revision(self._shown)


def _supply(question: Question, field: Widget, run: Run) -> None:
    if not field.value.strip():
        raise UsageError("Type what the call returned, for the model to read.")
    run.resolve(field.value, call=question.key, resume=False)
