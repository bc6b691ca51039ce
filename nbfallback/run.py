"""A run, and what can be done with it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from nbfallback.blocking import block_on
from nbfallback.errors import NbfallbackError, UsageError
from nbfallback.fallback.chain import Models, as_chain
from nbfallback.providers.model import Model
from nbfallback.runner import branches, transcript
from nbfallback.runner.config import AgentConfig, Host, Limits
from nbfallback.runner.decisions import CHOICES, Question, decide
from nbfallback.runner.live import remember, repinned, revive
from nbfallback.runner.loop import Execution, amend
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import State
from nbfallback.runner.view import ReplayInfo, RunView
from nbfallback.store.records import Decision, Entry, PinEntry
from nbfallback.text import well_formed
from nbfallback.values import encode_result

if TYPE_CHECKING:
    from pandas import DataFrame

RUN_THE_CELL = "Recorded. No agent in this process holds the run's tools, so run its cell again to continue."
Which = int | str | None
"""Picks a waiting call by position, tool name or its question's key. None picks all that the answer fits."""


class Run(RunView):
    """One run, as this process last saw it.

    A decision is recorded at once. If an agent here holds the run's tools, the run then goes on, and this
    object follows it; `resume=False` only records.
    """

    def __init__(
        self, recorder: RunRecorder, visit: ReplayInfo | None = None, config: AgentConfig | None = None
    ) -> None:
        super().__init__(recorder, visit or ReplayInfo(), config.output if config else None)
        self._config = config

    @property
    def text(self) -> str:
        if self.status != "done" and (now := RunRecorder.find(self._recorder.store, self.id)) and now.status == "done":
            self._recorder, self._visit = (
                now,
                ReplayInfo(),
            )  # it was finished through another object, or in the background
        return super().text

    def approve(self, call: Which = None, *, resume: bool = True) -> Self:
        """Let a call run that waits for approval, or that repeats another run's write."""
        return self._decide("approve", call, "", resume)

    def deny(self, reason: str = "", call: Which = None, *, resume: bool = True) -> Self:
        """Refuse a call. The model is told so, and why."""
        if not isinstance(reason, str):
            raise UsageError(f"deny takes a reason in words, not {reason!r:.40}. To pick a call, use call=.")
        return self._decide("deny", call, well_formed(reason), resume)

    def reuse(self, call: Which = None, *, resume: bool = True) -> Self:
        """Take the result of the same write in another run, rather than do it again."""
        return self._decide("reuse", call, "", resume)

    def resolve(self, result: Any, call: Which = None, *, resume: bool = True) -> Self:
        """Supply the result of a call that is in doubt. The tool is not run."""
        return self._decide("resolve", call, encode_result(result), resume)

    def retry(self, call: Which = None, *, resume: bool = True) -> Self:
        """Run a call that is in doubt again. With none, continue a run that failed or was interrupted."""
        if call is None and not self.pending:
            return self._go_on() if resume and self.status != "done" else self
        return self._decide("retry", call, "", resume)

    def repin(self, model: str | Model, *, resume: bool = True) -> Self:
        """Move the run's later steps to another model: one of its candidates, or any other."""
        config = self._live_config()
        if config and isinstance(model, str) and model in config.chain.labels:
            chain = config.chain.only(model)
        else:
            chain = as_chain(model)
        if len(chain.labels) != 1:
            raise UsageError("A run is pinned to one model. To try several, use run.fork(model=[...]).")
        pin = PinEntry(chain.spec, "repinned")
        self._amend(lambda state: [] if state.pin and state.pin.model == pin.model else [pin])
        repinned[self._recorder.store.token, chain.spec] = chain
        self._config = config or revive(self._recorder, chain)
        return self._go_on() if resume and self.status != "done" and not self.pending else self

    def fork(
        self,
        step: int = 1,
        *,
        model: Models | None = None,
        results: Mapping[int | str, Any] | None = None,
        resume: bool = True,
    ) -> "Run":
        """A new run that keeps the steps before `step` and asks from there. This run stays as it is.

        Args:
            step: Counted from 1.
            model: Other candidates for the fork. Without them it keeps the pin.
            results: Keep the step's response too, and replace these results, by position or tool name.
        """
        if not isinstance(results, Mapping | None):
            raise UsageError("results maps a call's position or tool name to its result, as in {'weather': 'rain'}.")
        chain = None if model is None else as_chain(model)
        source = RunRecorder.load(self._recorder.store, self.id)
        recorder = branches.fork(source, step, AgentConfig(chain).candidates if chain else None, results or {})
        config = self._live_config() or revive(source, chain)
        if config and chain:
            config = replace(config, chain=chain)
        if config and resume:
            return Run(recorder, config=config)._go_on()
        if config:
            remember(recorder.store, recorder.line, config)
        advice = "Recorded. Continue it with `agent.resume(run)`, on an agent that has its models and tools."
        forked = Run(recorder, config=config)._amend(lambda state: [])
        forked._visit = ReplayInfo(notice=None if config or forked.status == "done" else advice)
        return forked

    def diff(self, other: "Run") -> "DataFrame":
        """Both runs side by side: a row for each model, text, call and result, and whether they are the same."""
        if not isinstance(other, Run):
            raise UsageError(f"diff takes another Run, such as journal[run_id], not a {type(other).__name__}.")
        return transcript.diff(self.state, other.state)

    def _live_config(self) -> AgentConfig | None:
        config = self._config or revive(self._recorder)
        return config and config.latest()

    def _decide(self, decision: Decision, call: Which, content: str, resume: bool) -> Self:
        questions = self._pick(decision, call)
        self._amend(lambda state: [e for question in questions for e in decide(state, question, decision, content)])
        return self._go_on() if resume and not self.pending and self.status != "done" else self

    def _pick(self, decision: Decision, call: Which) -> list[Question]:
        """Only questions that this object has shown can be answered through it."""
        if isinstance(call, bool):
            raise UsageError(f"{decision}({call}) is ambiguous. Call approve() or deny() with no argument.")
        picked = [each for each in self.pending if call in (None, each.key, each.position, each.tool)]
        fitting = [each for each in picked if decision in CHOICES[each.reason]] or picked
        if len(fitting) > 1 and decision == "resolve":
            listing = ", ".join(f"{each.position}: {each.tool}" for each in fitting)
            raise UsageError(f"Several calls are waiting ({listing}). Pick one with call=position.")
        if fitting:
            return fitting
        # The cell that decided is being run again, which must not stop Run All.
        for each in self.tool_calls:
            for given in each.decisions:
                if given.decision == decision and call in (None, given.question, each.position, each.name):
                    return []
        waiting = ", ".join(f"{each.position}: {each.tool}" for each in self.pending)
        state = f"waits for {waiting}, not for {call!r}" if waiting else f"is {self.status}, with no open question"
        raise UsageError(f"Run {self.id!r} {state}, so there is nothing to {decision}.")

    def _amend(self, entries: Callable[[State], list[Entry]]) -> Self:
        ttl = self._config.limits.claim_ttl if self._config else Limits().claim_ttl
        self._recorder = block_on(lambda task: amend(self._recorder, entries, ttl))
        return self

    def _go_on(self) -> Self:
        config = self._live_config()
        if config is None:
            self._visit = ReplayInfo(notice=RUN_THE_CELL)
            return self
        execution = Execution(entry_point(self._recorder), config)
        try:
            block_on(lambda task: perform(execution, Host(on_calling_thread=task.on_calling_thread)))
        finally:
            vars(self).update(vars(run_of(execution) or self))
        return self

    def _repr_mimebundle_(self, **_: Any) -> Any:
        from nbfallback.render import mimebundle

        return mimebundle(self)


def entry_point(recorder: RunRecorder) -> RunRecorder:
    """A branch is reached through its line's first run, as its cell would reach it."""
    return (recorder.line != recorder.id and RunRecorder.find(recorder.store, recorder.line)) or recorder


def run_of(execution: Execution) -> Run | None:
    visit = ReplayInfo(execution.replayed, tuple(execution.stale), execution.earlier_attempts)
    return Run(execution.recorder, visit, execution.config) if execution.recorder else None


async def perform(execution: Execution, host: Host) -> Run:
    try:
        await execution.run(host)
    except NbfallbackError as error:
        error.run = run_of(execution)
        raise
    run = run_of(execution)
    assert run
    return run
