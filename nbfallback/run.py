"""A run: an object that follows it in the journal, and what can be done with it."""

import inspect
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from nbfallback.blocking import block_on
from nbfallback.errors import LimitError, NbfallbackError, NbfallbackWarning, RunUnfinishedError, UsageError
from nbfallback.fallback.chain import Chain, Models, as_chain
from nbfallback.messages import Citation
from nbfallback.providers.model import Model
from nbfallback.runner import branches, changes
from nbfallback.runner.config import AgentConfig, AgentOptions, describe_candidates, recorded_chain
from nbfallback.runner.context import RunContext
from nbfallback.runner.decisions import CHOICES, Question, decide
from nbfallback.runner.loop import Execution, RunRequest
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.scratch import Scratch, rebuild_variables
from nbfallback.runner.session import current_session
from nbfallback.runner.state import State
from nbfallback.runner.transcript import diff_table
from nbfallback.runner.view import ReplayInfo, RunView
from nbfallback.store.export import adopt
from nbfallback.store.records import Decision, Entry, PinEntry
from nbfallback.text import clip, well_formed
from nbfallback.tools.data.listing import data_tools_of
from nbfallback.tools.data.python import PythonTool
from nbfallback.values import encode_result

if TYPE_CHECKING:
    from pandas import DataFrame

RUN_THE_CELL = "Recorded. No agent in this process holds the run's tools, so run its cell again to continue."
RESUME_THE_FORK = "Recorded. Continue it with `agent.resume(run)`, on an agent that has its models and tools."
Which = int | str | None
"""Picks a waiting call by position, tool name or its question's key. None picks all that the answer fits."""


class Run(RunView):
    """One run, which follows the journal until it has its answer, and never changes after that.

    A decision is recorded at once. It answers only the questions that this object has shown, whatever has happened
    since. If an agent here holds the run's tools, the run is then resumed; `resume=False` only records.
    """

    _recorder: RunRecorder

    def __init__(self, recorder: RunRecorder, config: AgentConfig | None, info: ReplayInfo | None = None) -> None:
        super().__init__(recorder, config, info)
        self._made_at = time.time()
        self.captured_variables: Mapping[str, Any] | None = None
        """What its scratch kernel held, if this process has run its code."""

    @property
    def recorder(self) -> RunRecorder:
        """Every fact about the run is read through this, so this is where it catches up with the journal."""
        seen = self._recorder
        latest = changes.catch_up(seen, branches_since=self._made_at)
        if latest is not seen and self._recorder is seen:  # Another thread may have got further meanwhile.
            self._recorder = latest
            self.info = self.info._replace(notice=None) if latest.id == seen.id else ReplayInfo()
        return self._recorder

    @recorder.setter
    def recorder(self, recorder: RunRecorder) -> None:
        self._recorder = recorder

    def snapshot(self) -> RunView:
        """The run as it is now, in an object that does not follow it."""
        return RunView(self.recorder, self.config, self.info)

    def last_seen(self) -> RunView:
        """The run as this object last saw it. The journal is not read."""
        return RunView(self._recorder, self.config, self.info)

    # These read several facts, which must all be of one moment.

    @property
    def text(self) -> str:
        return self.snapshot().text

    @property
    def pending(self) -> list[Question]:
        return self.snapshot().pending

    @property
    def notice(self) -> str | None:
        return self.snapshot().notice

    def __repr__(self) -> str:
        return repr(self.snapshot())

    @property
    def citations(self) -> tuple[Citation, ...]:
        """The pages that the answer cites, if the provider searched the web for it."""
        answer = self.state.answer
        return answer.message.citations if answer else ()

    @property
    def variables(self) -> Mapping[str, Any]:
        """The values that the model's code has left in its scratch kernel."""
        if self.captured_variables is None:
            now, config = self.snapshot(), self._usable_config()
            if now.status != "done":
                raise RunUnfinishedError(
                    f"Run {self.id!r} is {now.status}, and has no variables until it has finished."
                )
            tool = config.tools.get("python") if config else None
            if not isinstance(tool, PythonTool):
                if "python" in data_tools_of(now.state.request.tools):
                    raise UsageError(
                        f"A journal holds no values. Run the cell of run {self.id!r} again to rebuild them."
                    )
                raise UsageError(f"Run {self.id!r} has no variables, because it had no python_tool (--python).")
            self.captured_variables = block_on(lambda task: rebuild_variables(tool, now.recorder))
        return self.captured_variables

    def approve(self, call: Which = None, *, resume: bool = True) -> Self:
        """Let a call run that waits for approval, or that may repeat another run's write."""
        return self._decide("approve", call, "", resume)

    def approve_all(self, *, resume: bool = True) -> Self:
        """Let all of this run's code run: what waits, what the model has yet to write, and what came by import."""
        shown = self.last_seen() if self.last_seen().pending else self.snapshot()
        questions = [question for question in shown.pending if question.code is not None]
        if "python" not in data_tools_of(shown.state.request.tools) or (shown.pending and not questions):
            raise UsageError(f"Run {self.id!r} does not wait to run code. To let other calls run, use approve().")

        def entries(state: State) -> list[Entry]:
            return [entry for each in questions for entry in decide(state, each, "approve", covers_later_calls=True)]

        self._amend(shown.recorder, entries)
        recorder = self.recorder
        adopts = recorder.state.header.imported > 0 and not recorder.state.waiting
        if adopts:
            adopt(recorder.store, recorder.id)
            self.recorder = RunRecorder.load(recorder.store, recorder.id)
        if resume and adopts and self.status == "done":
            self._resume()  # Its code can now be rechecked.
        return self.resume() if resume else self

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
        if call is not None or self.last_seen().pending:
            return self._decide("retry", call, "", resume)
        if resume and (self.status != "done" or self.failed_calls):
            self._resume()
        return self

    def resume(self) -> Self:
        """Continue a run that has stopped. It answers no question, and leaves a run that has one as it is."""
        now = self.snapshot()
        if not now.pending and now.status != "done":
            self._resume()
        return self

    def repin(self, model: str | Model, *, resume: bool = True) -> Self:
        """Move the run's later steps to another model: one of its candidates, or any other."""
        config = self._usable_config()
        if config and isinstance(model, str) and model in config.chain.labels:
            chain = config.chain.only(model)
        else:
            chain = _chain_of(model)
        if len(chain.labels) != 1:
            raise UsageError("A run is pinned to one model. To try several, use its fork(model=[...]).")
        pin = PinEntry(chain.spec, "repinned")
        self._amend(self.recorder, lambda state: [] if state.pinned == pin.model else [pin])
        if config := config or self._usable_config(chain):
            self.config = replace(config, repinned=chain)
            current_session().remember(self.recorder.store, self.recorder.line, self.config)
        return self.resume() if resume else self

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
            resume: False records the fork, and asks no model yet. Otherwise a fork that could not be run here
                is refused, and nothing is recorded.
        """
        if not isinstance(results, Mapping | None):
            raise UsageError("results maps a call's position or tool name to its result, as in {'weather': 'rain'}.")
        chain = None if model is None else _chain_of(model)
        source = RunRecorder.load(self.recorder.store, self.id)
        recorder = branches.fork(source, step, describe_candidates(chain) if chain else None, results or {})
        forked = Run(recorder, self._usable_config(chain))
        if resume and recorder.status != "done":
            self.check_fork(chain)
        if resume and forked.config:
            forked._resume()
            return forked
        forked._amend(recorder, lambda state: [])
        current_session().note_used(recorder.store, [recorder.id])
        if forked.config:
            current_session().remember(recorder.store, recorder.line, forked.config)
        elif forked.status != "done":
            forked.info = ReplayInfo(notice=RESUME_THE_FORK)
        return forked

    def check_fork(self, model: Models | None = None) -> None:
        """Raise if a fork, on these models or else on the run's own, could not be run here."""
        config = self._usable_config(None if model is None else _chain_of(model))
        if config is None:
            raise UsageError(
                f"No agent in this process has the tools and models of run {self.id!r}, and a journal holds no code. "
                "Run its cell first, which replays it, and then fork."
            )
        if config.options.replay_only or current_session().replay_only:
            raise LimitError("Replay-only mode calls no model, and a new fork would. Turn replay-only off.")
        chain, pin = config.chain, self.state.pin
        if pin and model is None:  # The fork keeps the pin, so the other candidates need no key.
            chain = chain.only(pin.route[0]) if pin.route[0] in chain.labels else config.repinned or chain
        chain.check_ready()

    def diff(self, other: "Run") -> "DataFrame":
        """Both runs side by side: a row for each model, text, call and result, and whether they are the same."""
        if not isinstance(other, Run):
            raise UsageError(f"diff takes another Run, such as journal[run_id], not a {type(other).__name__}.")
        return diff_table(self.recorder, other.recorder)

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
        shown = self.last_seen()
        if not (shown.pending or _was_decided(shown, decision, call)):
            shown = self.snapshot()  # It may have paused since it was last looked at.
        questions = _pick(shown, decision, call)
        if decision == "retry":
            _require_no_call_running(shown)

        def entries(state: State) -> list[Entry]:
            return [entry for question in questions for entry in decide(state, question, decision, content)]

        self._amend(shown.recorder, entries)
        return self.resume() if resume else self

    def _amend(self, recorder: RunRecorder, entries: Callable[[State], list[Entry]]) -> None:
        options = self.config.options if self.config else AgentOptions()
        self.recorder = block_on(lambda task: recorder.amend(entries, options.claim_ttl))

    def _resume(self) -> None:
        config = self._usable_config()
        if config is None:
            self.info = ReplayInfo(notice=RUN_THE_CELL)
            return
        execute_blocking(RunRequest(self.recorder.first_of_line(), config), RunContext(), self._follow)
        warn_about(self)

    def _follow(self, run: "Run") -> None:
        self.recorder, self.config, self.info = run.last_seen().recorder, run.config, run.info
        self.captured_variables = run.captured_variables

    def _repr_mimebundle_(self, **_: Any) -> Any:
        from nbfallback.render import Extras, mimebundle

        return mimebundle(self, Extras(variable=variable_of(self)))


def variable_of(run: RunView, preferred: str | None = None) -> str | None:
    """A name by which the notebook's code can reach this very run, if it has one."""
    shell, recorder = current_session().shell, run.recorder
    names = []
    for name, value in list(shell.user_ns.items()) if shell else ():
        # Names such as `_` soon hold something else. `isinstance` would run the code of a proxy object.
        if issubclass(type(value), Run) and not name.startswith("_"):
            held = value.last_seen().recorder
            if held.id == recorder.id and held.store is recorder.store:
                names.append(name)
    return preferred if preferred in names else next(iter(names), None)


def _chain_of(models: Models) -> Chain:
    """In a notebook, a name may be one that `%agent alias` has made."""
    aliases = current_session().aliases
    if isinstance(models, str):
        return as_chain(",".join(aliases.get(name.strip(), name) for name in models.split(",")))
    if isinstance(models, list | tuple):
        return as_chain([_chain_of(each) if isinstance(each, str) and each in aliases else each for each in models])
    return as_chain(models)


def _pick(run: RunView, decision: Decision, call: Which) -> list[Question]:
    if isinstance(call, bool):
        raise UsageError(f"{decision}({call}) is ambiguous. Call approve() or deny() with no argument.")
    picked = [each for each in run.pending if call in (None, each.key, each.position, each.tool)]
    fitting = [each for each in picked if decision in CHOICES[each.reason]] or picked
    if len(fitting) > 1 and decision == "resolve":
        raise UsageError(f"Several calls are waiting ({_listed(fitting)}). Pick one with call=position.")
    # The cell that decided may be running again, and that must not stop Run All.
    if fitting or _was_decided(run, decision, call):
        return fitting
    if run.pending:
        situation = f"waits for {_listed(run.pending)}, not for {call!r}"
    else:
        situation = f"is {run.status}, with no open question"
    raise UsageError(f"Run {run.id!r} {situation}, so there is nothing to {decision}.")


def _was_decided(run: RunView, decision: Decision, call: Which) -> bool:
    return any(
        given.decision == decision and call in (None, given.question, each.position, each.name)
        for each in run.tool_calls
        for given in each.decisions
    )


def _require_no_call_running(run: RunView) -> None:
    for call in run.state.waiting:
        if call.intent and call.intent.idempotency_key in run.recorder.store.running_calls:
            raise UsageError(f"{call.name} is still running here, as a thread can't be stopped. Let it end first.")


def _listed(questions: list[Question]) -> str:
    return ", ".join(f"{question.position}: {question.tool}" for question in questions)


def warn_about(run: Run) -> Run:
    """A Python caller may never look at the card, which is where these would show."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("nbfallback."):  # Point at the user's own line.
        frame, level = frame.f_back, level + 1
    for warning in run.warnings:
        warnings.warn(f"Run {run.id!r}: {warning}", NbfallbackWarning, stacklevel=level)
    return run


def execute_blocking(request: RunRequest, context: RunContext, on_run: Callable[[Run], None] | None = None) -> Run:
    """Like `execute`, with the sync tools in the calling thread."""
    return block_on(lambda task: execute(request, replace(context, calling_thread=task), on_run))


async def execute(request: RunRequest, context: RunContext, on_run: Callable[[Run], None] | None = None) -> Run:
    """Take a request to its answer. `on_run` gets the run as soon as there is one, and so does an error's `run`."""
    latest: Run | None = None

    def note(view: RunView) -> None:
        nonlocal latest
        latest = Run(view.recorder, view.config, view.info)
        if on_run:
            on_run(latest)

    with closing(Scratch()) as scratch:
        try:
            result = await Execution(request, replace(context, run_code=scratch.call), note).run()
        except NbfallbackError as error:
            error.run = latest
            raise
        run, tool = Run(result.recorder, result.config, result.info), request.config.tools.get("python")
        if isinstance(tool, PythonTool) and not context.batch:  # A batch's table has no place for variables.
            run.captured_variables = await scratch.finish(tool, result.recorder)
            if on_run:
                on_run(run)
    return run
