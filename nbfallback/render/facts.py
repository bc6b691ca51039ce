"""What a card says about a run, whatever its format."""

import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbfallback.render import style
from nbfallback.render.conversation import signature
from nbfallback.runner.decisions import Question
from nbfallback.runner.state import Call
from nbfallback.runner.view import EARLY_ENDINGS, RunView

MOST_QUESTIONS = 16


class Mark(NamedTuple):
    symbol: str
    label: str
    colour: str


class Note(NamedTuple):
    text: str
    colour: str = style.BLUE


class Extras(NamedTuple):
    """What the cell knows and the run does not."""

    format: str = "markdown"
    notes: Sequence[str] = ()
    log: str = ""
    variable: str | None = "run"
    """The name that holds the run, if any does, for advice that can be typed as it stands."""


STATUSES = {
    "done": Mark("✓", "Answered", style.GREEN),
    "paused": Mark("‖", "Paused", style.AMBER),
    "failed": Mark("✕", "Failed", style.RED),
    "interrupted": Mark("■", "Interrupted", style.GREY),
    "running": Mark("●", "Running", style.BLUE),
}
_AFRESH = "A new sample asks afresh, and writes again."
REPLAYED = Mark("↺", "Replayed", style.BLUE)
SIMULATED = Mark("◇", "Simulated", style.VIOLET)


def byline(run: RunView) -> str:
    """What follows the status."""
    if not run.model:
        return ""
    model = style.one_line(run.model, 80)
    return f"by {model}" if run.status == "done" else f"on {model}"


def marks(run: RunView) -> list[Mark]:
    state = run.state
    first = state.steps[0].attempts if state.steps else []
    fell_back = run.model is not None and run.model != state.request.candidates[0].label
    origin = state.origin and state.origin.reason
    applies = {
        Mark("↪", "Fallback", style.AMBER): fell_back and any(each.model != run.model for each in first),
        REPLAYED: run.replayed,
        Mark("↳", "Branched", style.BLUE): origin == "branch",
        Mark("↳", "Forked", style.BLUE): origin == "fork",
        Mark("!", "Stale", style.RED): run.stale,
        Mark("↯", "Injected fault", style.VIOLET): any(each.injected for each in state.attempts),
        SIMULATED: run.simulated or (bool(first) and all(each.simulated for each in first)),
    }
    return [mark for mark, shown in applies.items() if shown]


def notes(run: RunView, extras: Extras) -> Iterator[Note]:
    state = run.state
    if run.stale:
        changed = f"Stale: {_listed(run.stale_reads)} now gives another result."
        yield Note(f"{changed} This run has written, so it was not asked again. {_AFRESH}", style.RED)
    if run.replayed and (writes := [c for c in state.calls if c.result and c.result.effect not in (None, "read")]):
        yield Note(f"A receipt from {style.date(state.records[-1].at)}. Not repeated: {_listed(writes)}.")
    if state.origin and state.origin.reason == "branch":
        origin = state.origin
        yield Note(
            f"{origin.tool} gave a new result, so it branched from run {state.header.origin} at step {origin.step}."
        )
    elif state.origin:
        yield Note(f"Forked from run {state.header.origin} at step {state.origin.step}.")
    if state.pin and state.pin.reason == "repinned":
        yield Note(f"Repinned to {style.one_line(state.pin.model, 80)}.")
    if run.finish_reason in EARLY_ENDINGS:
        yield Note(EARLY_ENDINGS[run.finish_reason], style.AMBER)
    elif run.status == "done" and not run.text.strip():
        yield Note("The model finished without saying anything.", style.AMBER)
    if run.replayed and extras.format == "code":
        yield Note("A replay adds no new cell. Copy the code from here.", style.GREY)
    if run.status == "failed" and run.error:
        yield Note(style.clip(run.error, 2000), style.RED)
    if run.status == "interrupted":
        yield Note("Finished steps are saved. Run it again to continue from them.", style.GREY)
    yield from (Note(style.clip(text, 1000)) for text in (run.notice, *extras.notes) if text)


def _listed(calls: Sequence[Call]) -> str:
    names = ", ".join(signature(call.name, call.arguments, 60) for call in calls[:5])
    return names + f" and {len(calls) - 5:,} more" * (len(calls) > 5)


def advice(run: RunView, questions: Sequence[Question], variable: str | None) -> str:
    """How to answer in code."""
    one = questions[0].position if len(questions) == 1 < len(run.pending) else None
    if variable:
        words = " ".join(dict.fromkeys(question.advice for question in questions)).replace("run.", f"{variable}.")
        return words if one is None else f"{words} Add call={one} for this one alone."
    flags = {"--result TEXT" if choice == "resolve" else f"--{choice}": 0 for q in questions for choice in q.choices}
    return f"Answer with %agent resume {shlex.quote(run.id)}{f' --call {one}' * (one is not None)} {' or '.join(flags)}"


def body(run: RunView) -> tuple[str, bool]:
    """The answer, or else the text that got through before the run stopped, and whether it is that."""
    if run.status == "done":
        return run.text, False
    last = run.state.steps[-1] if run.state.steps else None
    text = last.attempts[-1].partial_text if last and last.attempts and not last.response else ""
    return text, bool(text)


def totals(run: RunView) -> list[str]:
    usage, state = run.usage, run.state
    cached = f" ({usage.cache_read_tokens:,} cached)" * bool(usage.cache_read_tokens)
    tokens = f"{usage.input_tokens:,} tokens in{cached}, {usage.output_tokens:,} out"
    served = state.steps[-1].attempts[-1].served_model if state.steps and state.steps[-1].attempts else None
    facts = [
        tokens if usage.input_tokens or usage.output_tokens else "",
        style.money(run.cost) + " at the time" * bool(run.replayed and run.cost),
        f"served as {style.one_line(served, 60)}" if served and served not in (run.model or served) else "",
        f"follows {style.one_line(state.header.parent, 60)}" if state.header.parent else "",
    ]
    return [fact for fact in facts if fact]
