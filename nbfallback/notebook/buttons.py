"""Buttons that answer a paused run's questions. Each is tied to one question, so a late click can't answer another."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from nbfallback.errors import NbfallbackError, UsageError
from nbfallback.notebook.widgets import box, button, html, panel
from nbfallback.render import style
from nbfallback.render.conversation import signature
from nbfallback.render.facts import MOST_QUESTIONS
from nbfallback.run import Run
from nbfallback.runner.decisions import Question

DOUBLE_CLICK_SECONDS = 0.8
_LABELS = {
    "approval": {"approve": "Approve", "deny": "Deny"},
    "doubt": {"retry": "Retry", "resolve": "Supply result"},
    "repeat": {"approve": "Do it again", "reuse": "Reuse result", "deny": "Deny"},
}


def decision_buttons(run: Run, on_decided: Callable[[Run], object]) -> Any:
    """A click records the decision, and leaves it to `on_decided` to continue the run."""
    from ipywidgets import Button, Text

    questions, complaint = run.pending[:MOST_QUESTIONS], html()

    def decide(question: Question, decision: str, field: Any) -> None:
        try:
            if decision != "resolve":
                getattr(run, decision)(call=question.key, resume=False)
            elif field.value.strip():
                run.resolve(field.value, call=question.key, resume=False)
            else:
                raise UsageError("Type what the call returned, for the model to read.")
        except NbfallbackError as error:
            complaint.value = style.div(style.SMALL, style.glyph("✕", style.RED), style.clip(str(error), 500))
        else:
            on_decided(run)

    def row(question: Question) -> Any:
        controls: list[Any] = []
        for decision, label in _LABELS[question.reason].items():
            field = Text(placeholder="What it returned") if decision == "resolve" else None
            if decision in question.choices:
                first = not controls and question.reason == "approval"  # repeating a write is never the default
                controls += filter(None, [field, button(label, partial(decide, question, decision, field), first)])
        if len(questions) > 1:
            controls.append(
                html(style.span(f"{style.SMALL};{style.MONO}", signature(question.tool, question.arguments)))
            )
        return box(*controls, classes=("nbf-row",))

    rows = list(map(row, questions))
    if any(call.decisions for call in run.tool_calls):
        _hold_back([control for each in rows for control in each.children if isinstance(control, Button)])
    return panel(*rows, complaint)


def _hold_back(buttons: list[Any]) -> None:
    """They appear where the last ones were clicked, and the second half of a double click must not answer them."""

    def disable(disabled: bool) -> None:
        for each in buttons:
            each.disabled = disabled

    disable(True)
    timer = threading.Timer(DOUBLE_CLICK_SECONDS, disable, [False])
    timer.daemon = True
    timer.start()
