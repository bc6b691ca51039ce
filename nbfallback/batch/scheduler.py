"""Working through a batch: a few rows at a time, until all have ended or it is halted.

Finished rows go first, since they are free; then new ones; then earlier failures, oldest first. So rows that always
fail never keep the others from their turn.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import anyio
from anyio.lowlevel import checkpoint
from msgspec.structs import replace

from nbfallback import clock
from nbfallback.batch.executor import BatchConfig, BatchExecutor, RowGate, RowOutcome, RowRequest, explain
from nbfallback.batch.plan import Job, Plan
from nbfallback.batch.progress import BatchProgress, ProgressCounter
from nbfallback.batch.rows import Rows
from nbfallback.batch.table import table
from nbfallback.blocking import Task
from nbfallback.errors import JournalError, LimitError, RunBusyError, UsageError, require_choice, require_number
from nbfallback.journal import Journal
from nbfallback.messages import CostTotal
from nbfallback.providers.families import family_of
from nbfallback.runner.config import AgentConfig
from nbfallback.runner.context import BatchScope, in_worker_thread
from nbfallback.runner.identity import require_effects
from nbfallback.runner.session import current_session
from nbfallback.runner.view import EARLY_ENDINGS
from nbfallback.store.records import digest
from nbfallback.store.writes import note_cell
from nbfallback.text import first_few, plural, printable, well_formed

if TYPE_CHECKING:
    from pandas import DataFrame

MOST_JOBS = 1000
TICK_SECONDS = 0.1
BUSY_SECONDS = 0.2
CACHED_CHARACTERS, CACHE_SECONDS = 4000, 10.0
FAILURES_TO_STOP, SECONDS_TO_STOP = 32, 120.0
"""A batch stops after so many failures in a row if no row has succeeded yet, or if none has for so many seconds."""
_HOW_TO_REDO = "redo='fallback' (--redo fallback) asks the first model again for the others' rows."
Report = Callable[[BatchProgress], None]


def batch_config(agent: AgentConfig, rows: Rows, sample: int, redo: str | None = None) -> BatchConfig:
    require_effects(agent)
    require_number("sample", sample, 1, whole=True)
    if redo is not None:
        require_choice("redo", redo, ["fallback"])
    # The data is no part of the id, so that rows which are added later belong to the same batch.
    batch_id = digest("batch", [well_formed(text) for text in rows.outline], agent.digest, int(sample))
    replay_only = agent.options.replay_only or current_session().replay_only
    return BatchConfig(agent, batch_id, _name_of(rows), int(sample), replay_only, redo=bool(redo) and not replay_only)


class Batch:
    def __init__(self, journal: Journal, config: BatchConfig, rows: Rows, *, jobs: int, client: Any) -> None:
        agent = config.agent
        require_number("jobs", jobs, 1, whole=True)
        if jobs > MOST_JOBS:
            raise UsageError(f"jobs is {jobs:,}, and the limit is {MOST_JOBS:,}: each takes a connection. Use fewer.")
        self._agent, self._rows, self._jobs = agent, rows, int(jobs)
        self._session = current_session()
        self._cell = self._session.current_cell()
        self._lines: set[str] = set()
        scope = BatchScope(config.id, self._lines)
        if client is None:
            self._executor = BatchExecutor(journal.store, config, scope)
        else:
            from nbfallback.batch.dask import DaskExecutor

            self._executor = DaskExecutor(journal, config, scope, client)
        self._plan = Plan(self._executor.store, rows, config, self._executor.budget.spent)
        self._counter = ProgressCounter(len(rows), agent.chain.labels)
        self._queue: deque[Job] = deque()
        self._busy: deque[tuple[float, Job]] = deque()
        """The jobs that another worker has, each with the time at which to look at it again."""
        self._failures_in_a_row, self._failing_since, self._last_error = 0, 0.0, ""
        self._workers = 0
        self._unmade_writes = 0
        """How many rows are paused before a call, or were answered although their write failed."""
        self.partial: DataFrame | None = None
        """The rows so far, if it was interrupted or stopped."""

    def run(self, report: Report) -> "DataFrame":
        """The first interrupt halts the batch, and the second cancels what is in flight."""
        task: Task[None] = Task()
        with self._keeping_partial(report):
            try:
                for progress in self._prepare():
                    report(progress)
                task.start(lambda: self._work(task.send))
                _report_all(task, report)
                task.result()
            except KeyboardInterrupt:
                self._executor.halt()
                if self._workers:
                    _report_all(task, report)
                raise
            finally:
                task.cancel()
            return self._result()

    async def arun(self, report: Report) -> "DataFrame":
        with self._keeping_partial(report):
            chunks = self._prepare()
            while progress := await in_worker_thread(lambda: next(chunks, None)):
                report(progress)
            await self._work(report)
            return self._result()

    @contextmanager
    def _keeping_partial(self, report: Report) -> Iterator[None]:
        """However the batch ends, the last report is of its end."""
        try:
            yield
        except BaseException as error:
            self.partial = error.partial = self._result()  # type: ignore[attr-defined]
            raise
        finally:
            report(self._progress())

    def _progress(self) -> BatchProgress:
        notes = list(self._rows.notes)
        if rows := self._counter.replayed_writes:
            notes.append(
                f"{plural(rows, 'row')} had written in an earlier call, and did not write again: see `replayed`."
            )
        if mixed := self._mixed_models():
            notes.append(mixed)
        traffic = self._executor.traffic_report()
        skips = [f"Rows are passing {label} by. {reason}" for label, reason in traffic.skipped.items()]
        return replace(
            self._counter.progress(self._executor.budget.spent.value, traffic.seconds),
            cooling=tuple(traffic.skipped),
            waiting=(*traffic.waiting.values(), *skips) if self._workers else (),
            busy=len(self._busy),
            stopping=self._executor.halted,
            notes=tuple(notes),
        )

    def warnings(self, result: "DataFrame") -> Iterator[str]:
        """What a card would point out, for a caller who has none."""
        if mixed := self._mixed_models():
            yield mixed
        if self._unmade_writes:
            yield f"A call failed or waits for a decision in {plural(self._unmade_writes, 'row')}: see `error`."
        caveats = result["error"][result["status"] == "done"].dropna()
        if len(caveats):
            yield f"The answer has a caveat in {plural(len(caveats), 'row')}: see `error`. The first: {caveats.iloc[0]}"

    def _mixed_models(self) -> str | None:
        """A warning, if the answers so far are not all from the first model."""
        wins = {model: rows for model, rows in self._counter.wins.items() if rows}
        first = self._agent.chain.labels[0]
        if len(wins) == 1 and first not in wins and self._counter.has_new_answers:
            return f"No row was answered by {first}: all are from {next(iter(wins))}. {_HOW_TO_REDO}"
        if len(wins) < 2:
            return None
        shares = first_few([f"{rows:,} by {model}" for model, rows in wins.items()])
        return f"The rows were answered by more than one model ({shares}): see `model`. {_HOW_TO_REDO}"

    def _result(self) -> "DataFrame":
        return table(self._rows.index, list(self._plan.job_of_row), self._agent)

    def _prepare(self) -> Iterator[BatchProgress]:
        """Render every row and replay what can simply be looked up. It reports after each chunk."""
        executor, counted, waiting = self._executor, 0, []
        # Now `journal[run_id].approve()` finds the tools, also for a row that this process never works on.
        self._session.remember(executor.store, executor.config.id, self._agent)
        for new in self._plan.chunks():
            for job in new:
                if job.outcome.status == "pending":
                    waiting.append(job)
                else:
                    self._keep(job, job.outcome)
            for job in self._plan.job_of_row[counted:]:
                self._counter.count(job.outcome, rows=1)
            counted = len(self._plan.job_of_row)
            yield self._progress()
        self._lines.update(self._plan.lines)
        self._session.note_used(executor.store, self._lines)
        self._queue.extend(sorted(waiting, key=lambda job: (not job.was_done, job.tried_at)))
        self._vouch_for_recent_winners()
        if sum(not job.was_done for job in waiting) > 1:
            executor.scope.shared_opening = self._plan.shared_opening
        has_new_work = any(not job.was_done for job in waiting)
        if has_new_work:
            executor.budget.require_prices(self._agent.chain)
            self._note_cell()
        else:
            with suppress(JournalError):  # A read-only journal still replays.
                self._note_cell()

    def _vouch_for_recent_winners(self) -> None:
        """After a restart, the limit may still be used up by this batch's own rows. That is no outage."""
        latest: dict[str | None, float] = {}
        for job in self._plan.jobs.values():
            if job.summary and job.was_done:
                latest[job.summary.model] = max(job.summary.updated_at, latest.get(job.summary.model, 0.0))
        for candidate in self._agent.chain.candidates:
            if candidate.label in latest:
                health = self._executor.health.of(candidate.label, candidate.model)
                answered_at = clock.monotonic() - (clock.wall() - latest[candidate.label])
                health.vouched_at = max(health.vouched_at, answered_at)

    def _note_cell(self) -> None:
        """All rows are noted before any starts, so that a new row knows which earlier ones the batch still has."""
        if self._cell and self._agent.has_guarded_tools and self._lines:
            with self._executor.store.driver.writing() as db:
                note_cell(db, self._lines, self._cell)

    async def _work(self, report: Report) -> None:
        if not self._queue:
            return
        self._workers = min(self._jobs, len(self._queue))
        async with self._executor.opened(), anyio.create_task_group() as group:
            group.start_soon(self._tick, report)
            for number in range(self._workers):
                group.start_soon(self._run_jobs, group.cancel_scope, number > 0 and self._pays_for_cache_writes)
        if error := self._executor.error:
            # The rows that were in flight have added to what the budget's message says was spent.
            raise (self._executor.budget.refusal() if isinstance(error, LimitError) else None) or error

    @cached_property
    def _pays_for_cache_writes(self) -> bool:
        shared = len(self._agent.system or "") + len(self._executor.scope.shared_opening or "")
        return shared >= CACHED_CHARACTERS and family_of(self._agent.chain.candidates[0].model.spec).cache_breakpoints

    async def _wait_for_first_output(self) -> None:
        """A prefix is in the cache once one request has begun to answer. Until then, each pays to write it."""
        with anyio.move_on_after(CACHE_SECONDS):
            while not (self._executor.has_heard_back or self._executor.halted):
                await anyio.sleep(0.02)

    @contextmanager
    def _halting_on_error(self) -> Iterator[None]:
        """The error is raised once the other rows have been saved. So is a `SystemExit`, which would end the loop."""
        try:
            yield
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            self._executor.halt(error)

    async def _tick(self, report: Report) -> None:
        with self._halting_on_error():
            while True:
                self._counter.take_reading()
                report(self._progress())
                await anyio.sleep(TICK_SECONDS)

    async def _run_jobs(self, all_tasks: anyio.CancelScope, waits_for_cache: bool) -> None:
        with self._halting_on_error():
            if waits_for_cache:
                await self._wait_for_first_output()
            while job := await self._next_job():
                await self._run_job(job)
        self._workers -= 1
        if not self._workers:
            all_tasks.cancel()

    async def _next_job(self) -> Job | None:
        await checkpoint()
        while self._busy and not self._queue and not self._executor.halted:
            look_again_at, _ = self._busy[0]
            if look_again_at <= clock.monotonic():
                return self._busy.popleft()[1]
            await anyio.sleep(BUSY_SECONDS)
        if self._executor.halted or not self._queue:
            return None
        return self._queue.popleft() if self._queue[0].was_done or self._may_start() else None

    def _may_start(self) -> bool:
        has_lasted = clock.monotonic() - self._failing_since > SECONDS_TO_STOP
        if self._failures_in_a_row >= FAILURES_TO_STOP and (has_lasted or not self._counter.has_answers):
            message = (
                f"{self._failures_in_a_row} rows have failed one after another. The last:\n{self._last_error}\n"
                "Put that right, then run it again: it goes on with the rows that were not tried."
            )
            self._executor.halt(LimitError(message))
        return self._executor.may_request()

    async def _run_job(self, job: Job) -> None:
        gate, outcome = RowGate(self._executor), RowOutcome("interrupted")
        try:
            outcome = await self._run_row(job, gate) or outcome
        except RunBusyError:
            self._busy.append((clock.monotonic() + BUSY_SECONDS, job))
            outcome = RowOutcome("pending")
        finally:
            self._settle(job, outcome, CostTotal(gate.attempts))

    async def _run_row(self, job: Job, gate: RowGate) -> RowOutcome | None:
        read = partial(self._rows.message, job.position)
        try:
            message = await in_worker_thread(read) if self._rows.reads_files else read()
        except UsageError as error:  # Its file has gone since the batch began.
            return RowOutcome("failed", error=str(error))
        row = RowRequest(message, job.duplicate, job.was_done, is_new=not job.tried_at)
        return await self._executor.run_row(row, gate)

    def _settle(self, job: Job, outcome: RowOutcome, counted: CostTotal) -> None:
        """`counted` is what the row has spent in this call, which the budget has seen."""
        counted.add(job.outcome.cost)
        if outcome.run_id is None:
            outcome = replace(outcome, run_id=job.outcome.run_id, cost=counted.value)
        elif outcome.cost is None or outcome.cost > counted.known:  # Another worker has spent on this run too.
            extra = None if outcome.cost is None else outcome.cost - counted.known
            self._executor.budget.spent.add(extra, outcome.model)
        self._keep(job, outcome)
        self._counter.count(job.outcome, job.rows)
        if outcome.status == "paused" or (outcome.status == "failed" and outcome.text is not None):
            self._unmade_writes += job.rows
        if outcome.status == "failed" and outcome.text is None:
            if not self._failures_in_a_row:
                self._failing_since = clock.monotonic()
            self._failures_in_a_row += 1
            self._last_error = outcome.error or ""
        elif outcome.status not in ("pending", "interrupted"):
            self._failures_in_a_row = 0

    def _keep(self, job: Job, outcome: RowOutcome) -> None:
        if self._agent.output and outcome.text is not None:
            try:
                job.value = self._agent.output.parse(outcome.text)
            except Exception as error:  # A validator has changed, which the schema does not show.
                cause = next((why for why in EARLY_ENDINGS.values() if why in (outcome.error or "")), None)
                cause = cause or f"The recorded answer no longer fits: {explain(error)}"
                message = f"{cause}\nAnother `sample` asks afresh."
                outcome = replace(outcome, status="failed", text=None, error=message, replayed=False)
        job.outcome = outcome


def _report_all(task: Task[None], report: Report) -> None:
    for progress in task.items():
        report(progress)


def _name_of(rows: Rows) -> str:
    """The template on one line. A long one keeps its end, which is where the columns usually are."""
    template = printable(" ".join(rows.outline[0].split())) if rows.outline else ""
    return template if len(template) <= 100 else f"{template[:60]}…{template[-39:]}"
