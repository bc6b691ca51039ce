"""A run, and what can be done with it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from nbfallback.blocking import block_on
from nbfallback.errors import NbfallbackError, UsageError
from nbfallback.fallback.chain import Chain, Models, as_chain
from nbfallback.providers.model import Model
from nbfallback.runner import branches, transcript
from nbfallback.runner.config import AgentConfig, Options, describe_candidates, recorded_chain
from nbfallback.runner.context import RunContext
from nbfallback.runner.decisions import CHOICES, Question, decide
from nbfallback.runner.loop import Execution, RunRequest
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.session import current_session
from nbfallback.runner.state import State
from nbfallback.runner.view import ReplayInfo, RunView
from nbfallback.store.records import Decision, Entry, PinEntry
from nbfallback.text import clip, well_formed
from nbfallback.values import encode_result

if TYPE_CHECKING:
    from pandas import DataFrame

RUN_THE_CELL = "Recorded. No agent in this process holds the run's tools, so run its cell again to continue."
RESUME_THE_FORK = "Recorded. Continue it with `agent.resume(run)`, on an agent that has its models and tools."
Which = int | str | None
"""Picks a waiting call by position, tool name or its question's key. None picks all that the answer fits."""


class Run(RunView):
    """One run, as this process last saw it.

    A decision is recorded at once. If an agent here holds the run's tools, the run is then resumed, and this
    object follows it; `resume=False` only records.
    """

    @property
    def text(self) -> str:
        if self.status != "done":
            # It may have been finished through another object, or in the background.
            stored = RunRecorder.find(self.recorder.store, self.id)
            if stored and stored.status == "done":
                self.recorder, self.info = stored, ReplayInfo()
        return super().text

    def approve(self, call: Which = None, *, resume: bool = True) -> Self:
        """Let a call run that waits for approval, or that may repeat another run's write."""
        return self._decide("approve", call, "", resume)

    def deny(self, reason: str = "", call: Which = None, *, resume: bool = True) -> Self:
        """Refuse a call. The model is told so, and why."""
        if not isinstance(reason, str):
            raise UsageError(f"deny takes a reason in words, not {clip(repr(reason), 40)}. To pick a call, use call=.")
        return self._decide("deny", call, well_formed(reason), resume)

    def reuse(self, call: Which = None, *, resume: bool = True) -> Self:
        """Take the result of the earlier write, rather than write again."""
        return self._decide("reuse", call, "", resume)

    def resolve(self, result: Any, call: Which = None, *, resume: bool = True) -> Self:
        """Supply the result of a call that is in doubt. The tool is not run."""
        return self._decide("resolve", call, encode_result(result), resume)

    def retry(self, call: Which = None, *, resume: bool = True) -> Self:
        """Run a call that is in doubt again. With none, resume a run that stopped, or one whose write failed."""
        if call is not None or self.pending:
            return self._decide("retry", call, "", resume)
        if resume and (self.status != "done" or self.failed_calls):
            self._resume()
        return self

    def repin(self, model: str | Model, *, resume: bool = True) -> Self:
        """Move the run's later steps to another model: one of its candidates, or any other."""
        config = self._usable_config()
        if config and isinstance(model, str) and model in config.chain.labels:
            chain = config.chain.only(model)
        else:
            chain = as_chain(model)
        if len(chain.labels) != 1:
            raise UsageError("A run is pinned to one model. To try several, use run.fork(model=[...]).")
        self._amend(lambda state: [] if state.pinned == chain.spec else [PinEntry(chain.spec, "repinned")])
        if config := config or self._usable_config(chain):
            self.config = replace(config, repinned=chain)
            current_session().remember(self.recorder.store, self.recorder.line, self.config)
        return self._resume_if_ready(resume)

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
            resume: False records the fork, and asks no model yet.
        """
        if not isinstance(results, Mapping | None):
            raise UsageError("results maps a call's position or tool name to its result, as in {'weather': 'rain'}.")
        chain = None if model is None else as_chain(model)
        source = RunRecorder.load(self.recorder.store, self.id)
        recorder = branches.fork(source, step, describe_candidates(chain) if chain else None, results or {})
        forked = Run(recorder, self._usable_config(chain))
        if forked.config and resume:
            forked._resume()
            return forked
        forked._amend(lambda state: [])
        current_session().note_used(recorder.store, [recorder.id])
        if forked.config:
            current_session().remember(recorder.store, recorder.line, forked.config)
        elif forked.status != "done":
            forked.info = ReplayInfo(notice=RESUME_THE_FORK)
        return forked

    def diff(self, other: "Run") -> "DataFrame":
        """Both runs side by side: a row for each model, text, call and result, and whether they are the same."""
        if not isinstance(other, Run):
            raise UsageError(f"diff takes another Run, such as journal[run_id], not a {type(other).__name__}.")
        return transcript.diff(self.state, other.state)

    def _usable_config(self, chain: Chain | None = None) -> AgentConfig | None:
        """What can resume the run here: the config that it had, or else a new one if it needs no code."""
        if config := self.config or current_session().recall(self.recorder.store, self.state.header):
            return replace(config.latest(), chain=chain) if chain else config.latest()
        request = self.state.request
        if request.tools or request.output:
            return None
        chain = chain or recorded_chain(request)
        return AgentConfig(chain, system=request.system) if chain else None

    def _decide(self, decision: Decision, call: Which, content: str, resume: bool) -> Self:
        questions = self._pick(decision, call)
        if decision == "retry":
            self._require_no_call_running()

        def entries(state: State) -> list[Entry]:
            return [entry for question in questions for entry in decide(state, question, decision, content)]

        self._amend(entries)
        return self._resume_if_ready(resume)

    def _require_no_call_running(self) -> None:
        for call in self.state.waiting:
            if call.intent and call.intent.idempotency_key in self.recorder.store.running_calls:
                raise UsageError(f"{call.name} is still running here, as a thread can't be stopped. Let it end first.")

    def _pick(self, decision: Decision, call: Which) -> list[Question]:
        """Only questions that this object has shown can be answered through it."""
        if isinstance(call, bool):
            raise UsageError(f"{decision}({call}) is ambiguous. Call approve() or deny() with no argument.")
        picked = [each for each in self.pending if call in (None, each.key, each.position, each.tool)]
        fitting = [each for each in picked if decision in CHOICES[each.reason]] or picked
        if len(fitting) > 1 and decision == "resolve":
            raise UsageError(f"Several calls are waiting ({_listed(fitting)}). Pick one with call=position.")
        # The cell that decided may be running again, and that must not stop Run All.
        if fitting or self._was_decided(decision, call):
            return fitting
        if self.pending:
            situation = f"waits for {_listed(self.pending)}, not for {call!r}"
        else:
            situation = f"is {self.status}, with no open question"
        raise UsageError(f"Run {self.id!r} {situation}, so there is nothing to {decision}.")

    def _was_decided(self, decision: Decision, call: Which) -> bool:
        return any(
            given.decision == decision and call in (None, given.question, each.position, each.name)
            for each in self.tool_calls
            for given in each.decisions
        )

    def _amend(self, entries: Callable[[State], list[Entry]]) -> None:
        options = self.config.options if self.config else Options()
        self.recorder = block_on(lambda task: self.recorder.amend(entries, options.claim_ttl))

    def _resume_if_ready(self, resume: bool) -> Self:
        if resume and not self.pending and self.status != "done":
            self._resume()
        return self

    def _resume(self) -> None:
        config = self._usable_config()
        if config is None:
            self.info = ReplayInfo(notice=RUN_THE_CELL)
            return
        request, context = RunRequest(self.recorder.first_of_line(), config), RunContext()
        block_on(lambda task: execute(request, replace(context, calling_thread=task), self._follow))

    def _follow(self, run: "Run") -> None:
        self.recorder, self.config, self.info = run.recorder, run.config, run.info

    def _repr_mimebundle_(self, **_: Any) -> Any:
        from nbfallback.render import mimebundle

        return mimebundle(self)


def _listed(questions: list[Question]) -> str:
    return ", ".join(f"{question.position}: {question.tool}" for question in questions)


async def execute(request: RunRequest, context: RunContext, on_run: Callable[[Run], None] | None = None) -> Run:
    """Take a request to its answer. `on_run` gets the run as soon as there is one, and so does an error's `run`."""
    latest: Run | None = None

    def note(view: RunView) -> None:
        nonlocal latest
        latest = Run(view.recorder, view.config, view.info)
        if on_run:
            on_run(latest)

    try:
        result = await Execution(request, context, note).run()
    except NbfallbackError as error:
        error.run = latest
        raise
    return Run(result.recorder, result.config, result.info)
