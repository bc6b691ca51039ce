"""The view model: what is said about a run, as frozen values that hold no HTML.

`mimebundle` hands the result of `card_view` to the macro `run_card` in card.html, which lays it out.

The card, the live view, the inspector and the outage board are all drawn from these values. Every list is bounded,
and a `str` in a list of values stands for the items that were left out. Long texts are clipped as they are drawn.
"""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nbfallback.messages import Attempt, Citation, Message
from nbfallback.render.code import CodeView, Sent, code_view, what_was_sent
from nbfallback.render.style import AMBER, BLUE, GREEN, GREY, RED, VIOLET, Mark, date, excerpt, model_name, money
from nbfallback.render.timeline import RUNNING, Timeline, timeline
from nbfallback.runner.decisions import Question, approved_calls, is_ready_to_continue, resume_command
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import Call, Step
from nbfallback.runner.view import EARLY_ENDINGS, RunView, describe_calls
from nbfallback.text import one_line, plural, printable
from nbfallback.tools.data.listing import data_tools_of

MOST_STEPS = 12
MOST_STEPS_WITH_CODE = 50
"""Queries and code are results in their own right, and not only the way to an answer."""
MOST_CALLS_IN_A_STEP = 12
MOST_QUESTIONS = 16
MOST_SOURCES = 30


STATUSES = {
    "done": Mark("✓", "Answered", GREEN),
    "paused": Mark("‖", "Paused", AMBER),
    "failed": Mark("✕", "Failed", RED),
    "interrupted": Mark("■", "Interrupted", GREY),
    "running": Mark("●", "Running", BLUE),
}
STARTED = Mark("●", "Started", BLUE)
MOVED = Mark("↳", "Moved", GREY)
APPROVED = Mark("▶", "Approved", BLUE)
READY = Mark("▶", "Ready to continue", BLUE)
REPLAYED = Mark("↺", "Replayed", BLUE)
SIMULATED = Mark("◇", "Simulated", VIOLET)
_CALL_MARKS = {
    "ok": Mark("✓", "", GREEN),
    RUNNING: Mark("●", "running", BLUE),
    "waiting": Mark("‖", "waiting", AMBER),
    "approved": Mark("»", "approved", BLUE),
    "in doubt": Mark("?", "in doubt", AMBER),
    "unfinished": Mark("–", "no result", GREY),
    "denied": Mark("–", "denied", GREY),
    "supplied": Mark("✓", "supplied by you", BLUE),
    "reused": Mark("↺", "reused", BLUE),
    "invalid": Mark("✕", "not run", RED),
}


class Extras(NamedTuple):
    """What a notebook cell adds to its run's card: the format that it asked for, its notes, and the events."""

    format: str = "markdown"
    notes: Sequence[str] = ()
    log: str = ""
    variable: str | None = "run"
    """The name that holds the run, if any does, for advice that can be typed as it stands."""
    badges: Sequence[Mark] = ()


class Note(NamedTuple):
    text: str
    colour: str = BLUE


class CallView(NamedTuple):
    name: str
    arguments: str
    outcome: str = RUNNING
    content: str = ""
    """Its result or its error."""
    code: CodeView | None = None

    @property
    def mark(self) -> Mark:
        return _CALL_MARKS.get(self.outcome, Mark("✕", self.outcome, RED))


class StepView(NamedTuple):
    """A model's response on the way to the answer."""

    reasoning: str
    text: str
    repair: str | None
    """What the model was told, if the text did not fit the schema."""
    calls: Sequence[CallView | str]


class QuestionView(NamedTuple):
    tool: str
    arguments: str
    situation: str
    advice: str
    """How to answer this question alone."""
    earlier: CallView | None
    """The write that it may repeat, unless that was the very same call."""
    code: str | None = None


class CardView(NamedTuple):
    run_id: str
    status: Mark
    byline: str
    badges: Sequence[Mark]
    timeline: Timeline
    steps: Sequence[StepView | str]
    text: str
    """The answer or, if the run stopped before it had one, the text that had arrived."""
    is_partial: bool
    format: str
    has_schema: bool
    notes: Sequence[Note]
    questions: Sequence[QuestionView]
    hidden_questions: int
    advice: str
    """How to answer all of the questions."""
    totals: tuple[str, ...]
    recorded_at: float | None
    """Set only for a replay."""
    log: str
    sources: Sequence[Citation] = ()
    sent: Sent | None = None
    dateline: str = ""
    """For saved output of an unfinished run: when it was drawn, and how to learn what has happened since."""


def card_view(run: RunView, extras: Extras | None = None) -> CardView:
    extras = extras or Extras()
    run = RunView(run.recorder, run.config, run.info)  # A `Run` might move on between two of the readings below.
    state, pending = run.state, run.pending
    is_done = run.status == "done"
    text = run.text if is_done else _partial_text(state.steps)
    return CardView(
        run_id=run.id,
        status=status_mark(run),
        byline=_byline(run),
        badges=(*extras.badges, *_badges(run)),
        timeline=timeline(state.steps, state.pinned, run.earlier_attempts),
        steps=_steps(run.recorder, is_running=run.status == "running"),
        text=text,
        is_partial=bool(text) and not is_done,
        format=extras.format,
        has_schema=bool(state.request.output),
        notes=(
            *_history_notes(run),
            *_ending_notes(run),
            *_next_steps(run, extras),
            *_given_notes(run, extras),
        ),
        questions=tuple(_question(run, question, extras) for question in pending[:MOST_QUESTIONS]),
        hidden_questions=max(len(pending) - MOST_QUESTIONS, 0),
        advice=" ".join(dict.fromkeys(question.advice_for(extras.variable) for question in pending)),
        totals=tuple(_totals(run)),
        recorded_at=state.records[-1].at if run.replayed else None,
        log=extras.log,
        sources=state.answer.message.citations[:MOST_SOURCES] if state.answer else (),
        sent=what_was_sent(state),
    )


def status_mark(run: RunView) -> Mark:
    """The stored status says how work on a run ended. This says what the run waits for."""
    if is_ready_to_continue(run.state, run.status):
        return APPROVED if approved_calls(run.state) else READY
    return STATUSES["paused" if run.pending and run.status == "interrupted" else run.status]


def is_settled(run: RunView) -> bool:
    """Whether its card will stay true. A write that failed may yet be tried again."""
    return run.status == "done" and not run.failed_calls


def as_of(at: float) -> str:
    """Opens a sentence about something that may have changed by the time that saved output is read."""
    return f"This is how it stood on {date(at)}."


def present_state(run_id: str) -> str:
    return f"For its present state, run its cell again, or %journal {shlex.quote(run_id)}"


def _byline(run: RunView) -> str:
    if not run.model:
        return ""
    model = model_name(run.model)
    return f"by {model}" if run.status == "done" else f"on {model}"


def turn_badge(chat: str, turn: int) -> Mark:
    return Mark("»", f"Turn {turn} of {one_line(chat, 40)}", BLUE)


def _badges(run: RunView) -> tuple[Mark, ...]:
    state = run.state
    first_attempts = state.steps[0].attempts if state.steps else []
    is_on_a_later_candidate = run.model not in (None, state.request.candidates[0].label)
    tried_another = any(attempt.model != run.model for attempt in first_attempts)
    was_moved = state.pin is not None and state.pin.reason == "moved"
    tried_only_simulators = bool(first_attempts) and all(attempt.simulated for attempt in first_attempts)
    origin = state.origin.reason if state.origin else None
    applies = {
        Mark("↪", "Fallback", AMBER): was_moved or (is_on_a_later_candidate and tried_another),
        REPLAYED: run.replayed,
        Mark("↳", "Branched", BLUE): origin == "branch",
        Mark("↳", "Forked", BLUE): origin == "fork",
        Mark("↳", "Tried again", BLUE): origin in ("retry", "empty", "redo"),
        Mark("!", "Stale", RED): run.stale,
        Mark("✕", "Write failed", RED): bool(run.failed_calls),
        Mark("!", "Partial data", AMBER): run.is_partial,
        Mark("↯", "Injected fault", VIOLET): any(attempt.injected for attempt in state.attempts),
        SIMULATED: run.simulated or tried_only_simulators,
    }
    return tuple(badge for badge, shown in applies.items() if shown)


def _steps(recorder: RunRecorder, is_running: bool) -> tuple[StepView | str, ...]:
    state = recorder.state

    def views(steps: Sequence[Step]) -> tuple[StepView, ...]:
        return tuple(_step(recorder, step, step.response.message, is_running) for step in steps if step.response)

    most = MOST_STEPS_WITH_CODE if data_tools_of(state.request.tools) else MOST_STEPS
    if len(state.steps) <= most:
        return views(state.steps)
    ends = most // 2 - 1
    between = state.steps[ends:-ends]
    calls = plural(sum(len(step.calls) for step in between), "tool call")
    return (*views(state.steps[:ends]), f"… {len(between):,} more steps, {calls}", *views(state.steps[-ends:]))


def _step(recorder: RunRecorder, step: Step, message: Message, is_running: bool) -> StepView:
    calls: list[CallView | str] = [
        call_view(call, is_running)._replace(code=code_view(recorder, call))
        for call in step.calls[:MOST_CALLS_IN_A_STEP]
    ]
    if len(step.calls) > MOST_CALLS_IN_A_STEP:
        calls.append(f"… {plural(len(step.calls) - MOST_CALLS_IN_A_STEP, 'more tool call')}")
    return StepView(reasoning=message.reasoning, text=message.text, repair=step.repair, calls=tuple(calls))


def call_view(call: Call, is_running: bool = False) -> CallView:
    """While its run is being worked on, a call that has begun is not in doubt."""
    if call.result:
        return CallView(call.name, call.arguments, call.result.outcome, call.result.content)
    if is_running and call.intent and not call.error:
        outcome = RUNNING
    elif call.question:
        outcome = "in doubt" if call.question.reason == "doubt" else "waiting"
    elif call.cleared:
        outcome = "approved"
    else:
        outcome = "raised" if call.error else "unfinished"
    return CallView(call.name, call.arguments, outcome, call.error or "")


def _partial_text(steps: Sequence[Step]) -> str:
    if not steps or steps[-1].response or not steps[-1].attempts:
        return ""
    return steps[-1].attempts[-1].partial_text


def _history_notes(run: RunView) -> Iterator[Note]:
    """What is amiss with the answer, where the run came from, and what a replay did not do again."""
    state = run.state
    for warning in run.warnings:
        yield Note(excerpt(warning, 1000), RED if run.stale or run.failed_calls else AMBER)
    writes = [call for call in state.calls if call.wrote]
    if run.replayed and writes:
        yield Note(f"A receipt from {date(state.records[-1].at)}. Not repeated: {describe_calls(writes)}.")
    for note in run.notes:
        yield Note(excerpt(note, 1000))


def _ending_notes(run: RunView) -> Iterator[Note]:
    if run.finish_reason in EARLY_ENDINGS:
        yield Note(EARLY_ENDINGS[run.finish_reason], AMBER)
    if run.status == "failed" and run.error:
        yield Note(excerpt(run.error, 2000), RED)


def _next_steps(run: RunView, extras: Extras) -> Iterator[Note]:
    """What will happen next, and what the reader can do about it."""
    command = resume_command(extras.variable or run.id)
    resuming = f"when its cell is run again, or after {command}"
    approved = approved_calls(run.state) if run.status in ("paused", "interrupted") else []
    if approved:
        when = "once the other calls have their answers." if run.pending else resuming
        yield Note(f"Approved, and not run yet: {describe_calls(approved)}. It will run {when}")
    elif is_ready_to_continue(run.state, run.status):
        yield Note(f"Nothing more is needed from you. The model will be asked {resuming}")
    elif run.status == "interrupted" and not run.pending:
        yield Note("Finished steps are saved. Run it again to continue from them.", GREY)
    if model := run.next_model:
        line = f"{extras.variable}.repin({model!r})" if extras.variable else f"{command} --repin {shlex.quote(model)}"
        yield Note(excerpt(f"To continue on {model_name(model)} instead: {line}", 1000))
    denied = [call for call in run.state.calls if call.result and call.result.outcome == "denied"]
    if denied and run.status == "done":
        way = "another name" if run.state.is_named else f"--sample {run.state.request.sample + 1}"
        hint = f"Running it again replays that. To be asked again, run it with {way}."
        yield Note(f"You denied {describe_calls(denied)}. {hint}", GREY)


def _given_notes(run: RunView, extras: Extras) -> Iterator[Note]:
    """Sentences that the run or the cell has already worded, such as advice."""
    for text in (run.notice, *extras.notes):
        if text:
            yield Note(excerpt(text, 1000))


def _question(run: RunView, question: Question, extras: Extras) -> QuestionView:
    earlier = None
    if question.earlier_tool and question.earlier_arguments is not None and question.cause != "arguments":
        tool, result = one_line(question.earlier_tool, 64), question.earlier_result
        earlier = CallView(tool, question.earlier_arguments, "in doubt" if result is None else "ok", result or "")
    return QuestionView(
        earlier=earlier,
        code=question.code,
        tool=one_line(question.tool, 64),
        arguments=question.arguments,
        situation=printable(question.situation),
        advice=question.advice_for(extras.variable, is_one_of_several=len(run.pending) > 1),
    )


def cost_words(cost: float | None, attempts: Iterable[Attempt]) -> str:
    """A reply that broke off before it reported its usage is billed too, at an amount that nobody was told."""
    if any(attempt.cost is None and attempt.first_output is not None for attempt in attempts):
        return f"at least {money(cost)}" if cost else money(None)
    return money(cost)


def _totals(run: RunView) -> Iterator[str]:
    usage, cost, state = run.usage, run.cost, run.state
    if usage.input_tokens or usage.output_tokens:
        cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
        yield f"{usage.input_tokens:,} tokens in{cached}, {usage.output_tokens:,} out"
    words = cost_words(cost, state.attempts)
    yield f"{words} at the time" if run.replayed and cost else words
    last_attempts = state.steps[-1].attempts if state.steps else []
    served = last_attempts[-1].served_model if last_attempts else None
    if served and run.model and served not in run.model:
        yield f"served as {one_line(served, 60)}"
    if state.header.parent:
        yield f"follows {one_line(state.header.parent, 60)}"
