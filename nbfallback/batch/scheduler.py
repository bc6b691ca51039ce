"""Working through a batch: a few rows at a time, until all have ended or it is halted.

Finished rows go first, since they are free; then new ones; then earlier failures, oldest first. So rows that always
fail never keep the others from their turn.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any, get_args

import anyio
from anyio.lowlevel import checkpoint
from msgspec.structs import replace

from nbfallback.batch.outcome import Outcome, explain
from nbfallback.batch.plan import Job, Plan
from nbfallback.batch.progress import BatchProgress, ProgressCounter
from nbfallback.batch.rows import Rows
from nbfallback.batch.shift import Hand, Order, Shift, Terms
from nbfallback.batch.table import table
from nbfallback.errors import LimitError, RunBusyError, UsageError, require_number
from nbfallback.journal import Journal
from nbfallback.runner.config import AgentConfig, OnRepeat
from nbfallback.runner.identity import require_effects
from nbfallback.runner.live import remember
from nbfallback.runner.model_step import require_prices
from nbfallback.store.records import digest
from nbfallback.text import did_you_mean, well_formed

if TYPE_CHECKING:
    from pandas import DataFrame

MOST_JOBS = 1000
TICK_SECONDS = 0.1
BUSY_SECONDS = 0.2
HOPELESS_ROWS, HOPELESS_SECONDS = 32, 120.0
"""So many failures running stop a batch: at once if it has no answer at all, or else when they have lasted."""


class Batch:
    def __init__(
        self,
        journal: Journal,
        config: AgentConfig,
        frame: Any,
        template: str,
        jobs: int,
        sample: int,
        on_repeat: OnRepeat,
        variables: Mapping[str, Any] | None,
        client: Any,
    ) -> None:
        _check(config, jobs, sample, on_repeat)
        self._jobs, self._output = int(jobs), config.output
        self._rows = Rows(frame, template, variables)
        # Not the data: rows that are added later belong to the same batch.
        batch = digest("batch", [well_formed(text) for text in self._rows.outline], config.digest, int(sample))
        terms = Terms(config, batch, int(sample), on_repeat, set())
        if client is None:
            self._shift = Shift(journal.store, terms)
        else:
            from nbfallback.batch.dask import ClusterShift

            self._shift = ClusterShift(journal, terms, client)
        self._plan = Plan(self._shift.store, self._rows, terms, self._shift.budget)
        self._tally = ProgressCounter(len(self._rows), config.chain.labels)
        self._queue: deque[Job] = deque()
        self._busy: deque[tuple[float, Job]] = deque()
        self._failures, self._failing_since, self._last_error = 0, 0.0, ""
        self._workers = 0
        self.halt = self._shift.halt

    @property
    def is_working(self) -> bool:
        return self._workers > 0

    def progress(self) -> BatchProgress:
        shift = self._shift
        now = {"cooling": shift.weather.cooling(), "busy": len(self._busy), "stopping": shift.halted}
        return replace(self._tally.progress(), **now, notes=tuple(self._rows.notes))

    def result(self) -> "DataFrame":
        return table(self._rows.index, self._plan.job_of_row, self._output)

    def prepare(self) -> Iterator[None]:
        """Render every row and replay what can simply be looked up. It pauses often, and makes no request."""
        shift, counted, waiting = self._shift, 0, []
        # So that `journal[run_id].approve()` finds the tools, also for a row that this process never works on.
        remember(shift.store, shift.terms.batch, shift.terms.config)
        for new in self._plan.chunks():
            for job in new:
                self._tally.charge(job.outcome.cost)
                if job.outcome.status == "pending":
                    waiting.append(job)
                elif self._output:
                    self._record(job, job.outcome)
            for job in self._plan.job_of_row[counted:]:
                self._tally.count(job.outcome, 1)
            counted = len(self._plan.job_of_row)
            yield
        self._queue.extend(sorted(waiting, key=lambda job: (not job.was_done, job.tried_at)))
        if shift.budget.limit is not None and any(not job.was_done for job in waiting):
            require_prices(shift.terms.config.chain)

    async def work(self, report: Callable[[BatchProgress], None]) -> None:
        if not self._queue:
            return
        self._workers = min(self._jobs, len(self._queue))
        async with self._shift.opened(), anyio.create_task_group() as group:
            group.start_soon(self._tick, report)
            for _ in range(self._workers):
                group.start_soon(self._work, group.cancel_scope)
        if self._shift.fault:
            raise self._shift.fault

    async def _tick(self, report: Callable[[BatchProgress], None]) -> None:
        try:
            while True:
                self._tally.mark()
                report(self.progress())
                await anyio.sleep(TICK_SECONDS)
        except Exception as error:
            self.halt(error)

    async def _work(self, everything: anyio.CancelScope) -> None:
        try:
            while job := await self._next():
                await self._take(job)
        except Exception as error:
            self.halt(error)
        self._workers -= 1
        if not self._workers:
            everything.cancel()

    async def _next(self) -> Job | None:
        await checkpoint()  # a replay may await nothing
        while self._busy and not self._queue and not self._shift.halted:
            if self._busy[0][0] <= monotonic():
                return self._busy.popleft()[1]
            await anyio.sleep(BUSY_SECONDS)
        if self._shift.halted or not self._queue or not (self._queue[0].was_done or self._may_start()):
            return None
        return self._queue.popleft()

    def _may_start(self) -> bool:
        if self._failures >= HOPELESS_ROWS and (
            not self._tally.has_answers or monotonic() - self._failing_since > HOPELESS_SECONDS
        ):
            advice = "Put that right, then run it again: it goes on with the rows that were not tried."
            self.halt(LimitError(f"{self._failures} rows running have failed. The last:\n{self._last_error}\n{advice}"))
        return self._shift.may_request()

    async def _take(self, job: Job) -> None:
        before, hand = job.outcome, Hand(self._shift)
        outcome, busy = None, False
        try:
            order = Order(self._rows.prompt(job.position), job.duplicate, job.was_done)
            outcome = await self._shift.take(order, hand)
        except RunBusyError:
            self._busy.append((monotonic() + BUSY_SECONDS, job))
            busy = True
        finally:
            seen = None if before.cost is None else before.cost + sum(each.cost or 0.0 for each in hand.attempts)
            outcome = outcome or Outcome("pending" if busy else "interrupted")
            self._settle(job, outcome if outcome.run_id else replace(outcome, run_id=before.run_id, cost=seen), seen)

    def _settle(self, job: Job, outcome: Outcome, seen: float | None) -> None:
        """`seen` is what the budget knows the run to have cost. Another worker may have spent more on it."""
        self._shift.budget.spent += max((outcome.cost or 0.0) - (seen or 0.0), 0.0)
        self._tally.charge(None if outcome.cost is None else outcome.cost - (job.outcome.cost or 0.0))
        self._record(job, outcome)
        self._tally.count(job.outcome, job.rows)
        if outcome.status == "failed":
            self._failing_since = self._failing_since if self._failures else monotonic()
            self._failures, self._last_error = self._failures + 1, outcome.error or ""
        elif outcome.status in ("done", "paused"):
            self._failures = 0

    def _record(self, job: Job, outcome: Outcome) -> None:
        if self._output and outcome.text is not None:
            try:
                job.value = self._output.parse(outcome.text)
            except Exception as error:  # a validator has changed, which the schema does not show
                message = f"The recorded answer no longer fits: {explain(error)}\nAnother `sample` asks afresh."
                outcome = replace(outcome, status="failed", text=None, error=message, replayed=False)
        job.outcome = outcome


def _check(config: AgentConfig, jobs: int, sample: int, on_repeat: str) -> None:
    require_effects(config)
    require_number("sample", sample, 1, whole=True)
    require_number("jobs", jobs, 1, whole=True)
    if jobs > MOST_JOBS:
        raise UsageError(f"jobs is {jobs:,}, and the limit is {MOST_JOBS:,}: each takes a connection. Use fewer.")
    if on_repeat not in (choices := get_args(OnRepeat)):
        hint = did_you_mean(str(on_repeat), choices)
        raise UsageError(f"on_repeat is 'ask', 'approve' or 'reuse', not {on_repeat!r:.40}.{hint}")
