"""Running a batch's rows: what they share, how each ends, and how they are brought to a halt.

A halt lets a request or a tool that is under way finish and be saved, and cancels a run wherever it would next
start one or wait. So a halt never loses what was paid for, and never puts a write in doubt.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Literal, NamedTuple

import anyio
from anyio.lowlevel import checkpoint
from msgspec import Struct

from nbfallback.errors import (
    JournalError,
    LimitError,
    ModelError,
    NbfallbackError,
    RunBusyError,
    RunPausedError,
    UsageError,
)
from nbfallback.events import AttemptEnded, Delta, Event
from nbfallback.fallback.admission import BatchTraffic, TrafficReport
from nbfallback.fallback.health import HealthScope
from nbfallback.fallback.policy import is_spent
from nbfallback.messages import Attempt, Message
from nbfallback.run import Run, execute
from nbfallback.runner.budget import Budget
from nbfallback.runner.config import AgentConfig
from nbfallback.runner.context import BatchScope, Gate, RunContext
from nbfallback.runner.identity import propose
from nbfallback.runner.loop import RunRequest
from nbfallback.runner.view import EARLY_ENDINGS, RunView
from nbfallback.store.store import Store
from nbfallback.text import clip
from nbfallback.values import describe_exception

_ANSWER_FOR_ALL = (
    'For every row at once, use on_repeat (--on-repeat): "approve" does it again, "reuse" takes the earlier result.'
)


class BatchConfig(NamedTuple):
    """What holds for every row."""

    agent: AgentConfig
    id: str
    name: str
    sample: int
    replay_only: bool
    redo: bool = False
    """Whether the rows that a later candidate has answered are asked of the first again."""


class RowRequest(NamedTuple):
    message: Message
    duplicate: int | str
    was_done: bool
    is_new: bool


class RowOutcome(Struct, frozen=True, gc=False):
    status: Literal["done", "failed", "paused", "interrupted", "pending"]
    run_id: str | None = None
    cost: float | None = 0.0
    model: str | None = None
    text: str | None = None
    """A row whose write failed has an answer, although its status is `failed`."""
    error: str | None = None
    """For a row that is done, what is amiss with its answer."""
    replayed: bool = False
    simulated: bool = False
    wrote: bool = False


class BatchExecutor:
    def __init__(self, store: Store, config: BatchConfig, scope: BatchScope) -> None:
        self.store, self.config, self.scope = store, config, scope
        self.health, self.traffic = HealthScope(), BatchTraffic(config.agent.options.on_rate_limit)
        self.budget = Budget(config.agent.options.max_cost, "This batch")
        self.halted = self.has_heard_back = False
        self.error: BaseException | None = None
        """The first error that would hit every row."""
        self._gates: set[RowGate] = set()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """A cluster has work to do before the first row and after the last."""
        yield

    def traffic_report(self) -> TrafficReport:
        return self.traffic.report()

    def halt(self, error: BaseException | None = None) -> None:
        """Any thread may call it."""
        self.error = self.error or error
        self.halted = True
        for gate in list(self._gates):
            gate.wake()

    def may_request(self) -> bool:
        if not self.halted and (refusal := self.budget.refusal()):
            self.halt(refusal)
        return not self.halted

    async def run_row(self, row: RowRequest, gate: "RowGate") -> RowOutcome | None:
        """None if the row was halted. Raises `RunBusyError` if another worker has it."""
        self._gates.add(gate)
        try:
            with gate.cancel_scope:
                return await self._execute(row, gate)
            return None
        finally:
            self._gates.discard(gate)

    async def _execute(self, row: RowRequest, gate: "RowGate") -> RowOutcome:
        config, runs = self.config, list[Run]()
        context = RunContext(
            observers=(gate.observe,),
            gate=gate,
            budget=self.budget,
            health=self.health,
            traffic=self.traffic,
            batch=self.scope,
            replay_only=config.replay_only,
        )
        try:
            proposed = propose(
                self.store,
                config.agent,
                row.message,
                sample=config.sample,
                batch=config.id,
                batch_name=config.name,
                duplicate=row.duplicate,
            )
        except UsageError as error:  # Something is wrong with this row's own prompt.
            return _stopped(None, error)
        try:
            is_new = row.is_new and not config.replay_only
            request = RunRequest(proposed, config.agent, is_new=is_new, duplicate=row.duplicate, redo=config.redo)
            return _answered(await execute(request, context, runs.append))
        except RunBusyError:
            raise
        except Exception as error:
            if self._hits_every_row(error):
                self.halt(error)
            return _stopped(runs[-1].last_seen() if runs else None, error)

    def _hits_every_row(self, error: Exception) -> bool:
        if isinstance(error, LimitError):
            return self.config.replay_only or self.budget.refusal() is not None
        if not isinstance(error, ModelError):
            return isinstance(error, JournalError | UsageError)
        # While one candidate has credit, other rows may get through to it.
        out_of_credit = is_spent(error) and all(is_spent(each) or each.outcome == "skipped" for each in error.attempts)
        return out_of_credit or error.kind in ("auth", "not_found")


class RowGate(Gate):
    """Cancels one row when the batch halts: at once if it is waiting, and otherwise before it starts anything new."""

    def __init__(self, executor: BatchExecutor) -> None:
        self.cancel_scope = anyio.CancelScope()
        self.attempts: list[Attempt] = []
        """Those that the row has made in this call."""
        self._executor = executor
        self._loop = asyncio.get_running_loop()
        self._is_waiting = False

    def observe(self, event: Event) -> None:
        if type(event) is AttemptEnded:
            self.attempts.append(event.attempt)
        if type(event) is AttemptEnded or isinstance(event, Delta):
            self._executor.has_heard_back = True

    async def before_request(self) -> None:
        self._executor.may_request()
        await self._stop_if_halted()

    async def before_tools(self) -> None:
        await self._stop_if_halted()

    async def _stop_if_halted(self) -> None:
        if self._executor.halted:
            self.cancel_scope.cancel()
            await checkpoint()

    @asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        await self._stop_if_halted()
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = False
        await self._stop_if_halted()

    def wake(self) -> None:
        """The batch has halted, so end a wait. Any thread may call it."""
        with suppress(RuntimeError):  # The event loop has closed.
            self._loop.call_soon_threadsafe(self._cancel_if_waiting)

    def _cancel_if_waiting(self) -> None:
        if self._is_waiting:
            self.cancel_scope.cancel()


def _answered(run: Run) -> RowOutcome:
    """A row has no card of its own, so whatever a card would point out goes into its `error`."""
    caveats = [*run.warnings, *_failed_reads(run)]
    if run.finish_reason in EARLY_ENDINGS:
        caveats.append(EARLY_ENDINGS[run.finish_reason])
    return RowOutcome(
        status="failed" if run.failed_calls else "done",
        run_id=run.id,
        cost=run.cost,
        model=run.model,
        text=run.text,
        error="\n".join(caveats) or None,
        replayed=run.replayed,
        simulated=run.simulated,
        wrote=run.state.wrote,
    )


def _failed_reads(run: Run) -> list[str]:
    last_reads = {call.name: call.result for call in run.tool_calls if call.result and call.result.effect == "read"}
    failed = [result for result in last_reads.values() if result.outcome == "error"]
    return [f"The model answered after {result.name} raised {clip(result.content, 300)}" for result in failed]


def _stopped(run: RunView | None, error: Exception) -> RowOutcome:
    message = explain(error)
    if run is None:
        return RowOutcome("failed", error=message)
    is_paused = isinstance(error, RunPausedError)
    if is_paused and any(question.reason == "repeat" for question in run.pending):
        message = f"{message}\n{_ANSWER_FOR_ALL}"
    status: Literal["paused", "failed"] = "paused" if is_paused else "failed"
    return RowOutcome(status, run_id=run.id, cost=run.cost, model=run.model, error=message, simulated=run.simulated)


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, NbfallbackError) else describe_exception(error)
