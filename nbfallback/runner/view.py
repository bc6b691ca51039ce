"""A run, to look at: its facts and its warnings. `Run` adds what can be done with it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from nbfallback.errors import ModelError, RunUnfinishedError
from nbfallback.messages import Attempt, FinishReason, Usage
from nbfallback.output import plain_json
from nbfallback.runner.config import AgentConfig
from nbfallback.runner.decisions import Question, is_ready_to_continue, open_questions
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import Call, State, Step
from nbfallback.store.records import Status
from nbfallback.text import clip, first_few, one_line, signature
from nbfallback.values import Answer, is_cut, is_partial, unshown_in
from nbfallback.values.cells import cells_in, describe_cells

EARLY_ENDINGS = {
    "length": "The answer was cut short at the token limit. Raise max_tokens for the rest.",
    "filtered": "The provider's content filter withheld this answer, or part of it.",
}


PARTIAL_PROMPT = "Partial data: the prompt holds only a part of a value, so a change in the rest goes unnoticed."
_NOT_ASKED_AGAIN = "This run has written, so it was not asked again. A new sample asks afresh, and can write again."

_ORIGINS = {
    "branch": "{tool} gave a new result, so it branched from {run} at step {step}.",
    "retry": "{tool} had failed in {run} at step {step}, so it was tried again.",
    "empty": "The answer of {run} was empty, so the model was asked again.",
    "redo": "A fallback had answered in {run}, so the first model was asked again.",
    "fork": "Forked from {run} at step {step}.",
}
_REJECTIONS = {"invalid_output": "gave no answer that fits the schema", "filtered": "withheld its answer"}


class ReboundWrite(NamedTuple):
    """A write that was made while its tool was bound to something other than it is now."""

    tool: str
    name: str
    then: str
    now: str

    def __str__(self) -> str:
        if "#" in self.then + self.now:  # Only digests of the values were kept.
            return f"{self.tool} wrote to its old target, with another {self.name} than it has now"
        return f"{self.tool} wrote to its old target, with {self.name}={self.then}, and now has {self.name}={self.now}"


class ReplayInfo(NamedTuple):
    """How this process came by the run. None of it is in the journal."""

    replayed: bool = False
    stale_reads: tuple[Call, ...] = ()
    unchecked_reads: tuple[Call, ...] = ()
    """Those that need an approval which was not given in this journal."""
    rebound_writes: tuple[ReboundWrite, ...] = ()
    superseded_tools: frozenset[str] = frozenset()
    """Those that a follow-up or a fork has since called, so that their failed calls here are not tried again."""
    earlier_attempts: tuple[Attempt, ...] = ()
    not_redone: str | None = None
    """Why a fallback's answer stands, although a redo was asked for."""
    notice: str | None = None

    @property
    def changes(self) -> list[str]:
        """What makes the run stale."""
        reads = [f"{describe_calls(self.stale_reads)} now gives another result"] if self.stale_reads else []
        return [*reads, *map(str, self.rebound_writes)]


class RunView(Answer):
    def __init__(self, recorder: RunRecorder, config: AgentConfig | None, info: ReplayInfo | None = None) -> None:
        self.recorder, self.config, self.info = recorder, config, info or ReplayInfo()

    @property
    def state(self) -> State:
        return self.recorder.state

    @property
    def id(self) -> str:
        return self.recorder.id

    @property
    def status(self) -> Status:
        """`done`, `paused`, `failed`, `interrupted` or `running`."""
        return self.recorder.status

    @property
    def error(self) -> str | None:
        return self.recorder.error

    @property
    def notice(self) -> str | None:
        """What to do next, after a decision that could not be acted on here."""
        return self.info.notice

    @property
    def prompt(self) -> str:
        return self.state.request.prompt.text

    @property
    def text(self) -> str:
        """The answer. It raises for a run that has none, so that nothing stands in for one."""
        answer = self.state.answer
        if answer is None or self.status != "done":
            usual = "Wait for it." if self.status == "running" else "Run it again to continue."
            advice = self.notice or (self.pending[0].advice if self.pending else usual)
            raise RunUnfinishedError(f"Run {self.id!r} is {self.status}, and has no answer yet. {advice}")
        return answer.message.text

    @property
    def output(self) -> Any:
        """The answer as the output type; as plain JSON if no agent holds the type; as text if there is none."""
        text = self.text
        spec = self.state.request.output
        if not spec:
            return text
        output = self.config.output if self.config else None
        try:
            return output.parse(text) if output else plain_json(text, spec)
        except ValueError as error:
            complaint = output.complaint(text) if output else error
            why = EARLY_ENDINGS.get(self.finish_reason or "", f"It no longer fits: {complaint}.")
            failure = ModelError(why, kind="invalid_output", model=self.model, partial_text=text)
            failure.advice = "The run's `text` has the answer as it is, and another `sample` asks afresh."
            raise failure from error

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.state.answer.finish_reason if self.state.answer else None

    @property
    def model(self) -> str | None:
        """The spec of the model that answered or, until then, of the one that the run is pinned to."""
        source = self.state.answer or self.state.pin
        return source.model if source else None

    @property
    def next_model(self) -> str | None:
        """If the run failed on the model that it is pinned to, the candidate that `repin` would best be given."""
        recorded, pinned = [info.label for info in self.state.request.candidates], self.state.pinned
        labels = list(self.config.chain.labels) if self.config else recorded
        if self.status != "failed" or pinned is None or not self.state.steps[self.state.answered :]:
            return None
        later = labels[labels.index(pinned) + 1 :] if pinned in labels else []
        return next((label for label in [*later, *labels] if label != pinned), None)

    @property
    def notes(self) -> list[str]:
        """Where the run came from, how it came to be with its model and which cells it was sent, if there is news."""
        state, notes = self.state, []
        if origin := state.origin:
            source = f"run {state.header.origin}"
            notes.append(_ORIGINS[origin.reason].format(tool=origin.tool, run=source, step=origin.step))
        for rejection in state.rejections:
            notes.append(f"{one_line(rejection.model, 80)} {_REJECTIONS[rejection.kind]}, so the next model was asked.")
        if state.pin and state.pin.reason == "moved":
            notes.append(f"Moved to {one_line(state.pin.model, 80)}, because the model before it stayed down.")
        elif state.pin and state.pin.reason == "repinned" and not (origin and origin.reason == "redo"):
            notes.append(f"Repinned to {one_line(state.pin.model, 80)}.")
        if cells := cells_in(state.request.prompt):
            notes.append(describe_cells(cells))
        asked = self.config.request_fields["candidates"] if self.config else None
        if self.replayed and not state.header.named and asked not in (None, state.request.candidates):
            labels = one_line(",".join(info.label for info in state.request.candidates), 200)
            notes.append(f"This answer is reused from when the chain was {labels}. Another sample asks afresh.")
        return notes

    @property
    def replayed(self) -> bool:
        """The answer came from the journal, with no request."""
        return self.info.replayed

    @property
    def stale(self) -> bool:
        """Its data or a tool's target has changed, but the run has written, so it was not asked again."""
        return bool(self.info.stale_reads or self.info.rebound_writes)

    @property
    def stale_reads(self) -> tuple[Call, ...]:
        return self.info.stale_reads

    @property
    def turn(self) -> int:
        """Its place in its conversation, counted from 1. The turns of a `history` count."""
        return len(self.recorder.turns_before()) + 1

    @property
    def dropped_turns(self) -> int:
        """How many of the conversation's oldest turns were not sent, because they did not fit the model's context."""
        return self.state.dropped_turns

    @property
    def simulated(self) -> bool:
        return self.state.simulated

    @property
    def usage(self) -> Usage:
        return Usage.total(attempt.usage for attempt in self.state.attempts)

    @property
    def cost(self) -> float | None:
        """US dollars that this run has cost, once, whether or not it was just replayed. None if unknown."""
        return self.state.cost.value

    @property
    def attempts(self) -> list[Attempt]:
        """Its own. Those that a branch inherited are in `steps`."""
        return list(self.state.attempts)

    @property
    def earlier_attempts(self) -> tuple[Attempt, ...]:
        """The failures at which the run had stopped, when this process took it up again."""
        return self.info.earlier_attempts

    @property
    def steps(self) -> list[Step]:
        return list(self.state.steps)

    @property
    def tool_calls(self) -> list[Call]:
        return self.state.calls

    @property
    def pending(self) -> list[Question]:
        """The calls that wait for a decision. A `write` that is running right now is not in doubt."""
        return [] if self.status == "running" else open_questions(self.state)

    @property
    def failed_calls(self) -> list[Call]:
        """The calls with effects that raised `ToolError`, and so did nothing."""
        return self.state.failed_calls

    @property
    def is_partial(self) -> bool:
        """Whether the model saw only a part of a value in the prompt, or of a tool's result."""
        return is_partial(self.prompt) or bool(self._partial_results())

    def _partial_results(self) -> list[Call]:
        return [call for call in self.state.calls if call.result and is_partial(call.result.content)]

    @property
    def warnings(self) -> list[str]:
        """The reasons not to take the answer at face value, each in a sentence or two."""
        warnings = []
        for call in self.failed_calls if self.status == "done" else ():
            error = clip(call.result.content, 300) if call.result else ""
            outlook = "Running it again tries the call again."
            if call.name in self.info.superseded_tools:
                outlook = f"It is not tried again, because a follow-up or fork has since called {call.name}."
            warnings.append(f"{call.name} failed, and did nothing: {error}\n{outlook}")
        warnings += self._reused_unseen()
        warnings += [f"Stale: {change}. {_NOT_ASKED_AGAIN}" for change in self.info.changes]
        if self.info.unchecked_reads:
            names = describe_calls(self.info.unchecked_reads)
            warnings.append(f"Not rechecked: {names} was not approved here, so its data may have changed.")
        if self.status == "done" and self.state.has_empty_answer:
            outlook = (
                "It is not asked again: the run has written." if self.state.wrote else "Running it again asks again."
            )
            warnings.append(f"The model finished without saying anything. {outlook}")
        if self.info.not_redone:
            warnings.append(f"Not redone: {self.info.not_redone}.")
        if dropped := self.dropped_turns:
            turns = "turn 1" if dropped == 1 else f"turns 1 to {dropped}"
            warnings.append(f"The conversation has outgrown the model's context, so the model was not sent {turns}.")
        if is_partial(self.prompt):
            warnings.append(PARTIAL_PROMPT)
        return list(dict.fromkeys(warnings + self._result_warnings()))

    def _result_warnings(self) -> list[str]:
        warnings, cut = [], []
        for call in self._partial_results():
            content = call.result.content if call.result else ""
            warnings += [f"Not shown: {call.name} returned {what}." for what in unshown_in(content)]
            if is_cut(content):
                cut.append(call)
        if cut:
            warnings.append(
                f"Partial data: the result of {describe_calls(cut)} was cut, so a change in the rest goes unnoticed."
            )
        return warnings

    def _reused_unseen(self) -> list[str]:
        """`on_repeat` reuses a result unseen, although the earlier call may have been for somebody else."""
        if not (self.config and self.config.options.on_repeat == "reuse"):
            return []
        warnings = []
        for call in self.state.calls:
            asked, was_reused = call.last_answered, call.result is not None and call.result.outcome == "reused"
            if was_reused and asked and asked.earlier_arguments and asked.cause != "arguments":
                earlier = signature(call.name, asked.earlier_arguments)
                warnings.append(f"{describe_calls([call])} was not made. It reused the result of {earlier}.")
        return warnings

    def __str__(self) -> str:
        return self.text if self.status == "done" else repr(self)

    def __repr__(self) -> str:
        applies = {
            "ready to continue" if is_ready_to_continue(self.state, self.status) else self.status: True,
            "replayed": self.replayed,
            "stale": self.stale,
            "a write failed": bool(self.failed_calls),
            "partial data": self.is_partial,
            "simulated": self.simulated,
        }
        text = f"Run {self.id} {', '.join(mark for mark, shown in applies.items() if shown)}"
        if self.model:
            text += f" by {self.model}"
        if self.status == "done":
            text += f": {clip(repr(self.text), 80)}"
        elif self.notice:
            text += f". {self.notice}"
        return f"<{text}>"


def describe_calls(calls: Iterable[Call]) -> str:
    return first_few([signature(call.name, call.arguments, 60) for call in calls])
