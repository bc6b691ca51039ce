"""Questions that pause a run, and the user's answers to them."""

import shlex
import time
from textwrap import indent
from typing import NamedTuple

from nbfallback.errors import RunPausedError, UsageError
from nbfallback.runner.session import current_session
from nbfallback.runner.state import Call, State
from nbfallback.store.records import (
    Decision,
    DecisionEntry,
    Entry,
    OriginEntry,
    PinEntry,
    QuestionEntry,
    Reason,
    ResultEntry,
    Status,
)
from nbfallback.text import clip, printable
from nbfallback.tools.data.listing import code_in

CHOICES: dict[Reason, tuple[Decision, ...]] = {
    "approval": ("approve", "deny"),
    "doubt": ("retry", "resolve"),
    "repeat": ("approve", "reuse", "deny", "resolve"),
}
_WHY_IT_NEEDS_APPROVAL = {
    "import": " here: its run was imported, and may have gone on where it came from",
    "stale": ": it failed before, and the data that the model had read for it has changed since",
}
_ABOUT_CODE = (
    "It works on copies of your variables, but it is not in a sandbox, and can do whatever you can. "
    "Approved code runs again whenever the cell does"
)
_WHY_IT_MAY_REPEAT = {
    "prompt": "another run of this prompt",
    "cell": "an earlier version of this cell, or this cell with other data,",
    "unknown cell": "a cell that may have been this one",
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
    earlier_tool: str | None = None
    earlier_arguments: str | None = None
    cause: str | None = None
    """Why a repeat is suspected, or why a tool that normally needs no approval needs one."""
    run_id: str = ""
    code: str | None = None
    """What a call of the python tool would run."""

    @property
    def choices(self) -> tuple[Decision, ...]:
        reusable = self.earlier_result is not None and self.earlier_tool in (None, self.tool)
        return tuple(choice for choice in CHOICES[self.reason] if choice != "reuse" or reusable)

    @property
    def situation(self) -> str:
        if self.code is not None:
            return f"needs your approval{_WHY_IT_NEEDS_APPROVAL.get(self.cause or '', '')}. {_ABOUT_CODE}"
        if self.reason == "approval":
            return f"needs your approval{_WHY_IT_NEEDS_APPROVAL.get(self.cause or '', '')}"
        if self.reason == "doubt":
            ending = f"raised {clip(self.error, 200)}" if self.error else "left no result"
            began = f"began {self.tries} times" if self.tries > 1 else "began"
            return f"is in doubt: it {began} and {ending}, so it may or may not have taken effect"
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(self.earlier_at))
        if self.cause in _WHY_IT_MAY_REPEAT:
            who = _WHY_IT_MAY_REPEAT[self.cause]
            return f"may repeat a write: {who} called {self.earlier_tool} on {when} (run {self.earlier_run})"
        verb = "begun" if self.earlier_result is None else "done"
        return f"was already {verb} by run {self.earlier_run} on {when}"

    @property
    def advice(self) -> str:
        """For an error's message. In a notebook a variable called `run` may well hold another run."""
        return self.advice_for(None if current_session().shell else "run")

    def advice_for(self, variable: str | None, is_one_of_several: bool = False) -> str:
        """How to answer it through this variable or, with none, by the run's id."""
        if variable is None:
            which = f" --call {self.position}" if is_one_of_several else ""
            flags = " or ".join("--result TEXT" if choice == "resolve" else f"--{choice}" for choice in self.choices)
            if self.code is not None and not is_one_of_several:
                flags = "--approve, --approve-all or --deny"
            opening = "Check, then answer" if self.reason == "doubt" else "Answer"
            return f"{opening} with {resume_command(self.run_id)}{which} {flags}"
        if self.code is not None:
            words = f"Answer with {variable}.approve(), {variable}.approve_all() or {variable}.deny()."
        elif self.reason == "approval":
            words = f"Answer with {variable}.approve() or {variable}.deny()."
        elif self.reason == "doubt":
            words = f"Check, then {variable}.retry() to do it again, or {variable}.resolve(result) if it happened."
        else:
            instead = "reuse() takes that result" if "reuse" in self.choices else "resolve(result) skips it"
            words = f"{variable}.approve() does it again; {variable}.{instead}."
        return f"{words} Add call={self.position} for this one alone." if is_one_of_several else words


def resume_command(variable_or_id: str) -> str:
    session, command = current_session(), f"%agent resume {shlex.quote(variable_or_id)}"
    return f"%load_ext nbfallback and then {command}" if session.shell and not session.magics else command


def approved_calls(state: State) -> list[Call]:
    """The calls that the user has let go ahead, and that have yet to run."""
    return [call for step in state.steps[-1:] for call in step.calls if call.cleared and call.is_runnable]


def has_approved_all(state: State) -> bool:
    """Whether the user has approved all of this run's code. That holds for no branch, and in no other journal."""
    return any(
        isinstance(record.entry, DecisionEntry) and record.entry.covers_later_calls and not record.inherited
        for record in state.records[state.header.imported :]
    )


def is_ready_to_continue(state: State, status: Status) -> bool:
    """Whether the run waits only to be resumed, after a decision, a repin or a fork. It is stored as interrupted."""
    if status != "interrupted" or state.waiting:
        return False
    match state.records[-1].entry:
        case PinEntry(reason="repinned") | OriginEntry(reason="fork"):
            return True
        case ResultEntry(outcome="denied" | "supplied" | "reused"):
            return True
    return bool(approved_calls(state))


def open_questions(state: State) -> list[Question]:
    return [_question(state, call, call.question) for call in state.waiting if call.question]


def _question(state: State, call: Call, asked: QuestionEntry) -> Question:
    arguments = code_in(state.request.tools, call.name, call.arguments) or {}
    return Question(
        key=call.question_key,
        reason=asked.reason,
        tool=call.name,
        arguments=call.arguments,
        step=call.step,
        position=call.position,
        error=call.error,
        tries=call.tries,
        earlier_run=asked.earlier_run,
        earlier_at=asked.earlier_at,
        earlier_result=asked.earlier_result,
        earlier_tool=asked.earlier_tool,
        earlier_arguments=asked.earlier_arguments,
        cause=asked.cause,
        run_id=state.header.run_id,
        code=arguments.get("code"),
    )


def set_off(code: str) -> str:
    """Code as a paragraph of its own in plain text."""
    return f"\n\n{indent(printable(code), '    ')}\n"


def paused(state: State) -> RunPausedError:
    questions = open_questions(state)
    lines = [f"Run {state.header.run_id!r} is paused."]
    for question in questions[:5]:
        if question.code is None:
            lines.append(f"{question.tool}({clip(question.arguments, 300)}) {question.situation}.")
        else:
            lines.append(f"{question.tool} {question.situation}:{set_off(question.code)}")
        if question.earlier_arguments and question.cause != "arguments":
            lines.append(f"The earlier call was {question.earlier_tool}({clip(question.earlier_arguments, 300)}).")
    if state.origin and state.origin.reason == "branch":
        lines.append(
            f"{state.origin.tool} gave a new result, so the model was asked again. "
            "If it always does, name the run, which turns rechecks off."
        )
    lines += dict.fromkeys(question.advice for question in questions)
    return RunPausedError("\n".join(lines))


def decide(
    state: State, question: Question, decision: Decision, content: str = "", covers_later_calls: bool = False
) -> list[Entry]:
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
    entries: list[Entry] = [DecisionEntry(*call.address, question.key, decision, covers_later_calls)]
    if decision == "deny":
        refusal = f"The user denied this call, and it was not run. {content}".strip()
        entries.append(ResultEntry(*call.address, refusal, "denied"))
    elif decision == "resolve":
        entries.append(ResultEntry(*call.address, content, "supplied", "write"))
    elif decision == "reuse":
        entries.append(ResultEntry(*call.address, question.earlier_result or "", "reused", "write"))
    return entries
