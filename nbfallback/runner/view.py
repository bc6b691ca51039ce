"""A run, to look at. `Run` adds what can be done with it."""

import json
from typing import Any, NamedTuple

from nbfallback.errors import ModelError, RunUnfinishedError
from nbfallback.messages import Attempt, FinishReason, Usage
from nbfallback.output import Output, unfenced
from nbfallback.runner.decisions import Question, open_questions
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import Call, State, Step
from nbfallback.store.records import Status

EARLY_ENDINGS = {
    "length": "The answer was cut short at the token limit. Raise max_tokens for the rest.",
    "filtered": "The provider's content filter withheld this answer, or part of it.",
}


class ReplayInfo(NamedTuple):
    """How this process came by the run. None of it is in the journal."""

    replayed: bool = False
    stale: tuple[Call, ...] = ()
    earlier_attempts: tuple[Attempt, ...] = ()
    notice: str | None = None


class RunView:
    def __init__(self, recorder: RunRecorder, visit: ReplayInfo, output: Output | None = None) -> None:
        self._recorder, self._visit, self._output = recorder, visit, output

    @property
    def state(self) -> State:
        return self._recorder.state

    @property
    def id(self) -> str:
        return self._recorder.id

    @property
    def status(self) -> Status:
        """`done`, `paused`, `failed`, `interrupted` or `running`."""
        return self._recorder.status

    @property
    def error(self) -> str | None:
        return self._recorder.error

    @property
    def notice(self) -> str | None:
        """What to do next, after a decision that could not be acted on here."""
        return self._visit.notice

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
        if not self.state.request.output:
            return text
        try:
            return self._output.parse(text) if self._output else json.loads(unfenced(text))
        except ValueError as error:
            why = (
                EARLY_ENDINGS.get(self.finish_reason or "")
                or f"It no longer fits: {self._output and self._output.complaint(text)}."
            )
            failure = ModelError(why, kind="invalid_output", model=self.model, partial_text=text)
            failure.advice = "`run.text` has the answer as it is, and another `sample` asks afresh."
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
    def replayed(self) -> bool:
        """The answer came from the journal, with no request."""
        return self._visit.replayed

    @property
    def stale(self) -> bool:
        """A `read` now gives another result, but the run has written, so it was not asked again."""
        return bool(self._visit.stale)

    @property
    def stale_reads(self) -> tuple[Call, ...]:
        return self._visit.stale

    @property
    def simulated(self) -> bool:
        return self.state.simulated

    @property
    def usage(self) -> Usage:
        return Usage.total(attempt.usage for attempt in self.state.attempts)

    @property
    def cost(self) -> float | None:
        """US dollars that this run has cost, once, whether or not it was just replayed. None if unknown."""
        return self.state.cost

    @property
    def attempts(self) -> list[Attempt]:
        """Its own. Those that a branch inherited are in `steps`."""
        return list(self.state.attempts)

    @property
    def earlier_attempts(self) -> tuple[Attempt, ...]:
        """The failures at which the run had stopped, when this process took it up again."""
        return self._visit.earlier_attempts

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

    def __str__(self) -> str:
        return self.text if self.status == "done" else repr(self)

    def __repr__(self) -> str:
        marks = [self.status, *["replayed"] * self.replayed, *["stale"] * self.stale]
        marks += ["simulated"] * self.simulated
        detail = f": {self.text!r:.80}" if self.status == "done" else f". {self.notice}" if self.notice else ""
        return f"<Run {self.id} {', '.join(marks)}{f' by {self.model}' if self.model else ''}{detail}>"
