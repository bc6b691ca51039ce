"""Rows on a Dask cluster: one task a row, and Dask decides where.

The budget and the count of rows in flight stay with the caller, who learns of each task's attempts. Each worker watches
the candidates' health and paces its own rows, as another kernel would. Dask runs a lost worker's task again; the
journal is what makes that safe.
"""

import asyncio
import dataclasses
import io
import pickle
import pkgutil
import socket
import threading
import uuid
from collections import ChainMap
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from typing import Any

import anyio

from nbfallback.batch.executor import BatchConfig, BatchExecutor, RowGate, RowOutcome, RowRequest, explain
from nbfallback.blocking import Task
from nbfallback.errors import JournalError, NbfallbackError, RunBusyError, UsageError
from nbfallback.events import AttemptEnded
from nbfallback.fallback.admission import BatchTraffic, TrafficReport
from nbfallback.fallback.health import HealthScope
from nbfallback.journal import Journal
from nbfallback.messages import Attempt, Request
from nbfallback.runner.context import BatchScope, in_worker_thread
from nbfallback.store.driver import Owner
from nbfallback.store.sqlite import FileDriver
from nbfallback.store.store import Store

try:
    import cloudpickle  # type: ignore[import-untyped]
    import distributed
except ImportError as error:
    raise UsageError("A batch on a cluster needs Dask. Install nbfallback with its `dask` extra.") from error

CLOSE_SECONDS = 10.0
REPORT_SECONDS = 0.5
_LOST = "Its Dask worker died each time that it was tried. Check what its tools do, then run it again."


@dataclasses.dataclass
class _RowTask:
    row: RowRequest
    spent: float
    """What the batch had cost when the row was sent."""


@dataclasses.dataclass
class _RowResult:
    outcome: RowOutcome | None = None
    attempts: tuple[Attempt, ...] = ()
    error: BaseException | None = None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # A notebook's dataclass travels by value, and pydantic would take a copy of this sentinel for a default.
        if value is dataclasses.MISSING:
            return pkgutil.resolve_name, ("dataclasses:MISSING",)
        return super().reducer_override(value)


class DaskExecutor(BatchExecutor):
    def __init__(self, journal: Journal, config: BatchConfig, scope: BatchScope, client: Any) -> None:
        super().__init__(journal.store, config, scope)
        if not isinstance(client, distributed.Client):
            raise UsageError(f"client is a dask.distributed.Client, not a {type(client).__name__}.")
        payload = io.BytesIO()
        try:
            _Pickler(payload).dump((journal, config))
        except NbfallbackError:
            raise
        except Exception as error:
            raise UsageError(
                f"The agent can't be sent to the workers: {explain(error)}. "
                "Have each tool open its own connections and files."
            ) from None
        self._client: Any = client
        self._plugin = _WorkerPlugin(payload.getvalue(), self.store.owner, scope)
        self._report = TrafficReport({}, {})

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        try:
            await in_worker_thread(self._open)
            reports = asyncio.create_task(self._collect_reports())
            try:
                yield
            finally:
                reports.cancel()
        finally:
            with anyio.move_on_after(CLOSE_SECONDS, shield=True), suppress(Exception):  # The cluster may be gone.
                await in_worker_thread(lambda: self._client.unregister_worker_plugin(self._plugin.name))

    async def _collect_reports(self) -> None:
        while True:
            await anyio.sleep(REPORT_SECONDS)
            with suppress(Exception):  # The rows themselves report a cluster that has gone.
                by_worker = await in_worker_thread(lambda: self._client.run(_report, self._plugin.name))
                self._report = TrafficReport(
                    waiting=dict(ChainMap(*(report.waiting for report in by_worker.values()))),
                    skipped=dict(ChainMap(*(report.skipped for report in by_worker.values()))),
                    seconds=max(report.seconds for report in by_worker.values()),
                )

    def traffic_report(self) -> TrafficReport:
        return self._report

    def _open(self) -> None:
        self.store.announce()
        try:
            self._plugin.workers = max(len(self._client.nthreads()), 1)
            self._client.register_plugin(self._plugin)
            self._client.run(_check, self._plugin.name)
        except NbfallbackError:
            raise
        except Exception as error:
            raise UsageError(
                f"The Dask workers can't take the batch: {explain(error)}. "
                "Check that the client is open, and that each worker can import nbfallback and the tools."
            ) from None
        self._pool = self._client.get_executor(pure=False)

    def halt(self, error: BaseException | None = None) -> None:
        if not self.halted:
            threading.Thread(target=self._halt_workers, name="nbfallback-halt", daemon=True).start()
        super().halt(error)

    def _halt_workers(self) -> None:
        with suppress(Exception):  # A row that does not hear of it just runs to its end.
            self._client.run(_halt, self._plugin.name, on_error="ignore")

    async def _execute(self, row: RowRequest, gate: RowGate) -> RowOutcome:
        if row.was_done and not self.config.redo:
            return await self._send(row, gate)
        request = Request((row.message,), self.config.agent.system)
        async with self.budget.reserving(self.config.agent.chain, request, gate.attempts, gate.waiting):
            await gate.before_request()
            return await self._send(row, gate)

    async def _send(self, row: RowRequest, gate: RowGate) -> RowOutcome:
        try:
            future = self._pool.submit(nbfallback_row, self._plugin.name, _RowTask(row, self.budget.spent.known))
            result: _RowResult = await asyncio.wrap_future(future)
        except distributed.KilledWorker:
            return RowOutcome("failed", error=_LOST)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise UsageError("Dask cancelled a row, as when its cluster closes. Run it again to continue.") from None
        for attempt in result.attempts:
            gate.observe(AttemptEnded(attempt))
            self.budget.spent.add_attempt(attempt)
        if isinstance(result.error, RunBusyError):
            raise result.error
        if result.error:
            self.halt(result.error)
        return result.outcome or RowOutcome("interrupted")


class _WorkerPlugin(distributed.WorkerPlugin):
    """The batch on one worker. As a plugin it is sent once, and also reaches workers that join later."""

    def __init__(self, payload: bytes, caller: Owner, scope: BatchScope) -> None:
        self.name = f"nbfallback-{uuid.uuid4().hex}"
        self._payload, self._caller = payload, caller
        self._scope = scope
        """It is not in the payload, which is made before the rows are known, to refuse a bad agent at once."""
        self._rows: dict[BatchExecutor, Task[_RowResult]] = {}
        self._halted = False
        self.workers = 1
        """How many there were at the start. Each keeps to its share of a stated rate limit."""

    @cached_property
    def joined(self) -> tuple[Store, BatchConfig]:
        """The caller's liveness lock can be seen only through the very journal that the caller has."""
        journal, config = pickle.loads(self._payload)
        store, here = journal.store, socket.gethostname()
        is_remote_file = isinstance(store.driver, FileDriver) and here != self._caller.host
        sees_caller = journal.exists() and store.driver.is_alive(self._caller.token, same_host=True, last_heard=0)
        if is_remote_file or not sees_caller:
            raise JournalError(
                f"The Dask worker on {here} does not share the journal {journal.name}, so it could repeat a write. "
                "Use a PostgreSQL URL that leads every machine to the same server."
            )
        return store, config

    @cached_property
    def shared(self) -> tuple[HealthScope, BatchTraffic]:
        """What all the rows on this worker have in common."""
        _, config = self.joined
        return HealthScope(), BatchTraffic(config.agent.options.on_rate_limit, share=1 / self.workers)

    def run_row(self, sent: _RowTask) -> _RowResult:
        try:
            store, config = self.joined
        except NbfallbackError as error:
            return _RowResult(error=error)
        executor = BatchExecutor(store, config, self._scope)
        executor.budget.spent.add(sent.spent)
        executor.health, executor.traffic = self.shared
        task = self._rows[executor] = Task()
        executor.halted = self._halted
        try:
            task.start(lambda: _run_row(executor, sent.row))
            return task.result()
        except KeyboardInterrupt:  # This is how a cancelled task ends.
            return _RowResult()
        finally:
            del self._rows[executor]

    def halt(self) -> None:
        self._halted = True
        for executor in list(self._rows):
            executor.halt()

    def teardown(self, worker: Any) -> None:
        """Dask can't cancel a task that has started."""
        self.halt()
        for task in list(self._rows.values()):
            task.cancel(wait=False)


async def _run_row(executor: BatchExecutor, row: RowRequest) -> _RowResult:
    gate = RowGate(executor)
    try:
        outcome = await executor.run_row(row, gate)
    except RunBusyError as error:
        return _RowResult(None, tuple(gate.attempts), error)
    return _RowResult(outcome, tuple(gate.attempts), executor.error)


def nbfallback_row(name: str, sent: _RowTask) -> _RowResult:
    """Its name is what Dask's dashboard shows."""
    plugin: Any = distributed.get_worker().plugins.get(name)
    # A row mostly waits, so it gives its place among the worker's threads to the next.
    distributed.secede()  # type: ignore[no-untyped-call]
    return plugin.run_row(sent) if plugin else _RowResult()


def _check(name: str, dask_worker: Any) -> None:
    _ = dask_worker.plugins[name].shared


def _report(name: str, dask_worker: Any) -> TrafficReport:
    plugin: _WorkerPlugin = dask_worker.plugins[name]
    _, traffic = plugin.shared
    return traffic.report()


def _halt(name: str, dask_worker: Any) -> None:
    dask_worker.plugins[name].halt()
