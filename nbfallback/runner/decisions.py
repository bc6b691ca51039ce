"""Questions that pause a run, and the user's answers to them."""

import time
from typing import NamedTuple

from nbfallback.errors import RunPausedError, UsageError
from nbfallback.runner.invoke import under_way
from nbfallback.runner.state import Call, State
from nbfallback.store.records import Decision, DecisionEntry, Entry, Reason, ResultEntry

CHOICES: dict[Reason, tuple[Decision, ...]] = {
    "approval": ("approve", "deny"),
    "doubt": ("retry", "resolve"),
    "repeat": ("approve", "reuse", "deny", "retry", "resolve"),
}


class Question(NamedTuple):
    """A call that waits for the user."""

    key: str
    """Names this question and no later one about the same call."""
    reason: Reason
    tool: str
    arguments: str
    step: int
    position: int
    error: str | None = None
    """What a call in doubt raised, if it did."""
    tries: int = 0
    earlier_run: str | None = None
    earlier_at: float | None = None
    earlier_result: str | None = None

    @property
    def choices(self) -> tuple[Decision, ...]:
        reusable = self.earlier_result is not None
        return tuple(choice for choice in CHOICES[self.reason] if choice != "reuse" or reusable)

    @property
    def situation(self) -> str:
        if self.reason == "approval":
            return "needs your approval"
        if self.reason == "doubt":
            ending = f"raised {self.error:.200}" if self.error else "left no result"
            began = f"began {self.tries} times" if self.tries > 1 else "began"
            return f"is in doubt: it {began} and {ending}, so it may or may not have taken effect"
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(self.earlier_at))
        verb = "begun" if self.earlier_result is None else "done"
        return f"was already {verb} by run {self.earlier_run} on {when}"

    @property
    def advice(self) -> str:
        if self.reason == "approval":
            return "Answer with run.approve() or run.deny()."
        if self.reason == "doubt":
            return "Check, then run.retry() to do it again, or run.resolve(result) if it happened."
        instead = "run.reuse() takes that result" if "reuse" in self.choices else "run.resolve(result) skips it"
        return f"run.approve() does it again; {instead}."


def open_questions(state: State) -> list[Question]:
    return [
        Question(
            *(
                call.question_key,
                asked.reason,
                call.name,
                call.arguments,
                call.step,
                call.position,
                call.fault,
            ),
            *(call.tries, asked.earlier_run, asked.earlier_at, asked.earlier_result),
        )
        for call in state.waiting
        if (asked := call.question)
    ]


def paused(state: State) -> RunPausedError:
    questions = open_questions(state)
    lines = [f"{each.tool}({_brief(each.arguments)}) {each.situation}." for each in questions[:5]]
    advice = dict.fromkeys(each.advice for each in questions)
    if state.origin and state.origin.tool:
        lines.append(
            f"{state.origin.tool} gave a new result, so the model was asked again. "
            "If it always does, name the run, which turns rechecks off."
        )
    return RunPausedError("\n".join([f"Run {state.header.run_id!r} is paused.", *lines, *advice]))


def _brief(arguments: str) -> str:
    return arguments if len(arguments) <= 300 else f"{arguments[:300]}…"


def decide(state: State, question: Question, decision: Decision, content: str = "") -> list[Entry]:
    """What records the decision. The first answer wins; giving it again adds nothing."""
    call: Call = state.steps[question.step - 1].calls[question.position]
    if not (call.question and call.question_key == question.key):
        given = next((each.decision for each in call.decisions if each.question == question.key), None)
        if given == decision:
            return []
        how = f"was already answered with {given}()" if given else "has since finished"
        raise UsageError(f"That call to {call.name} {how}, and the first answer stands. Run the cell again.")
    if decision not in question.choices:
        raise UsageError(f"{call.name} {question.situation}, which {decision}() does not answer. {question.advice}")
    if decision == "retry" and call.intent and call.intent.idempotency_key in under_way:
        raise UsageError(f"{call.name} is still running here, as a thread can't be stopped. Let it end, then check.")
    entries: list[Entry] = [DecisionEntry(*call.address, question.key, decision)]
    if decision == "deny":
        refusal = f"The user denied this call, and it was not run. {content}".strip()
        entries.append(ResultEntry(*call.address, refusal, "denied"))
    elif decision == "resolve":
        entries.append(ResultEntry(*call.address, content, "supplied", "write"))
    elif decision == "reuse":
        entries.append(ResultEntry(*call.address, question.earlier_result or "", "reused", "write"))
    return entries
