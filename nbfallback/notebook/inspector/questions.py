"""A call that waits for the user, with a button for each answer that fits it."""

from collections.abc import Callable
from functools import partial

import ipywidgets as widgets

from nbfallback.card import style
from nbfallback.card.conversation import pretty
from nbfallback.errors import UsageError
from nbfallback.journal.records import Decision
from nbfallback.notebook.inspector.panel import button, column, html, make, row
from nbfallback.run import Run
from nbfallback.runner.decisions import Question

_LABELS = {"approve": "Approve", "deny": "Deny", "reuse": "Reuse result", "retry": "Retry", "resolve": "Supply result"}
_LONGEST_ARGUMENTS = 50_000


def question_box(question: Question, act: Callable[[Callable[[Run], object]], None]) -> widgets.VBox:
    prompt = "Reason for a denial (optional)" if question.reason == "approval" else "The result, if it did happen"
    typed = make(widgets.Text, "grow", placeholder=prompt)

    def answer(decision: Decision, run: Run) -> None:
        if decision == "resolve" and not typed.value.strip():
            raise UsageError("Type the call's result first. The model will be given that text.")
        said = [typed.value] if decision in ("deny", "resolve") else []
        getattr(run, decision)(*said, call=question.key)

    # For a repeated write, retrying is approving.
    choices = [each for each in question.choices if each != "retry" or question.reason != "repeat"]
    buttons = [button(_LABELS[each], partial(act, partial(answer, each))) for each in choices]
    asked = style.callout(
        style.AMBER,
        style.span(f"{style.MONO};font-weight:600", style.one_line(question.tool, 64)),
        f" {style.printable(question.situation)}.",
        style.code_block(pretty(question.arguments), _LONGEST_ARGUMENTS),
    )
    return column(html(asked), row(*buttons, typed, classes="bar answers"), classes="ruled")
