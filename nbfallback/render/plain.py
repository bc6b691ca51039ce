"""The card as plain text, for a terminal, and as Markdown. Times are in square brackets, where nbval finds them."""

import re
from collections.abc import Iterator

from nbfallback.render import conversation, facts, style, timeline
from nbfallback.render.facts import Extras
from nbfallback.render.markdown import LONGEST
from nbfallback.runner.state import Call
from nbfallback.runner.view import RunView

_ACTIVE = re.compile(r"<[A-Za-z/!?]|!\[|\]\(|\]:|\$|\\[(\[]|\\begin")
"""What another renderer might run, load or typeset."""


def plain(run: RunView, extras: Extras) -> str:
    text, partial = facts.body(run)
    shown = "Partial text, not an answer:\n" * partial + style.clip(text, LONGEST).strip("\n")
    return "\n\n".join(filter(None, ["\n".join(_head(run)), shown, "\n".join(_foot(run, extras))]))


def as_markdown(run: RunView, extras: Extras) -> str:
    text, partial = facts.body(run)
    shown = style.clip(text, LONGEST)
    if shown and (extras.format != "markdown" or _ACTIVE.search(shown)):
        shown = _fenced(shown)
    details = _fenced("\n".join([*_head(run), *_foot(run, extras)]))
    return "\n\n".join(filter(None, [details, "Partial text, not an answer:" * partial, shown]))


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _bar(bar: timeline.Bar, width: int) -> str:
    name = style.one_line(bar.attempt.model, 80)
    return f"  {bar.mark[0]} {name:{width}}  {bar.verdict} [{style.duration(bar.attempt.seconds)}]"


def _head(run: RunView) -> Iterator[str]:
    status, state = facts.STATUSES[run.status], run.state
    title = f"{status.symbol} {status.label} {facts.byline(run)}".strip()
    yield " · ".join([title, *(mark.label.lower() for mark in facts.marks(run))])
    bars = timeline.lay_out(state.steps, state.pinned, run.earlier_attempts)
    width = min(max((len(bar.attempt.model) for bar in bars), default=0), 40)
    for bar in timeline.abridge(bars):
        yield f"  {bar}" if isinstance(bar, str) else _bar(bar, width)
    for item in conversation.abridge_work(state.steps):
        if isinstance(item, Call):
            outcome, content = conversation.outcome_of(item)
            symbol, _, word = conversation.mark(outcome)
            result = content and f"→ {style.one_line(content, 80)}"
            yield "  " + " ".join(
                filter(None, [symbol, conversation.signature(item.name, item.arguments), word, result])
            )
        elif isinstance(item, str):
            yield f"  {item}"


def _foot(run: RunView, extras: Extras) -> Iterator[str]:
    yield from (note.text for note in facts.notes(run, extras))
    for question in run.pending[: facts.MOST_QUESTIONS]:
        call = f"{style.one_line(question.tool, 64)}({style.clip(question.arguments, 4000)})"
        yield f"{call} {style.printable(question.situation)}."
    if run.pending:
        yield facts.advice(run, run.pending, extras.variable)
    yield " · ".join([*facts.totals(run), *["no request sent"] * run.replayed, f"run {run.id}"])
