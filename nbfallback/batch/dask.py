"""Rows on a Dask cluster: one task a row, and Dask decides where.

The budget, the cool-downs and the count of rows in flight stay with the caller, who briefs each task and hears of its
attempts. Dask runs a lost worker's task again; the journal is what makes that safe.
"""

import asyncio
import dataclasses
import io
import pickle
import pkgutil
import socket
import threading
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

import anyio

from nbfallback.batch.budget import Budget
from nbfallback.batch.outcome import Outcome, explain
from nbfallback.batch.shift import Hand, Order, Shift, Terms
from nbfallback.blocking import Task
from nbfallback.errors import JournalError, NbfallbackError, RunBusyError, UsageError
from nbfallback.fallback.health import CircuitBreaker
from nbfallback.journal import Journal
from nbfallback.messages import Attempt
from nbfallback.runner.config import in_worker_thread
from nbfallback.store.sqlite import FileDriver
from nbfallback.store.store import Store

try:
    import cloudpickle  # type: ignore[import-untyped]
    import distributed
except ImportError as error:
    raise UsageError("A batch on a cluster needs Dask. Install nbfallback with its `dask` extra.") from error

CLOSE_SECONDS = 10.0
_LOST = "Its Dask worker died each time that it was tried. Check what its tools do, then run it again."


@dataclasses.dataclass
class _Briefing:
    order: Order
    budget: Budget
    down: tuple[str, ...]


@dataclasses.dataclass
class _Return:
    outcome: Outcome | None = None
    attempts: tuple[Attempt, ...] = ()
    fault: Exception | None = None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # A notebook's dataclass travels by value, and pydantic would take a copy of this sentinel for a default.
        if value is dataclasses.MISSING:
            return pkgutil.resolve_name, ("dataclasses:MISSING",)
        return super().reducer_override(value)


class ClusterShift(Shift):
    def __init__(self, journal: Journal, terms: Terms, client: Any) -> None:
        super().__init__(journal.store, terms)
        if not isinstance(client, distributed.Client):
            raise UsageError(f"client is a dask.distributed.Client, not a {type(client).__name__}.")
        try:
            _Pickler(payload := io.BytesIO()).dump((journal, terms))
        except NbfallbackError:
            raise
        except Exception as error:
            raise UsageError(
                f"The agent can't be sent to the workers: {explain(error)}. "
                "Have each tool open its own connections and files."
            ) from None
        self._client: Any = client
        self._post = _Post(payload.getvalue(), self.store.token, terms.run_ids)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        try:
            await in_worker_thread(self._open)
            yield
        finally:
            with anyio.move_on_after(CLOSE_SECONDS, shield=True), suppress(Exception):  # the cluster may be gone
                await in_worker_thread(lambda: self._client.unregister_worker_plugin(self._post.name))

    def _open(self) -> None:
        driver = self.store.driver
        with driver.writing() as db, db.transaction():
            driver.announce(self.store.token)
        try:
            self._client.register_plugin(self._post)
            self._client.run(_check, self._post.name)
        except NbfallbackError:
            raise
        except Exception as error:
            raise UsageError(
                f"The Dask workers can't take the batch: {explain(error)}. "
                "Check that the client is open, and that each worker can import nbfallback and the tools."
            ) from None
        self._executor = self._client.get_executor(pure=False)

    def halt(self, fault: Exception | None = None) -> None:
        if not self.halted:
            threading.Thread(target=self._halt_workers, name="nbfallback-halt", daemon=True).start()
        super().halt(fault)

    def _halt_workers(self) -> None:
        with suppress(Exception):  # a row that does not hear of it just runs to its end
            self._client.run(_halt, self._post.name, on_error="ignore")

    async def _carry_out(self, order: Order, hand: Hand) -> Outcome:
        if not order.was_done:
            await hand.before_request()
        briefing = _Briefing(order, self.budget, tuple(takewhile(hand.is_cooling, self.terms.config.chain.labels[:-1])))
        try:
            back: _Return = await asyncio.wrap_future(self._executor.submit(nbfallback_row, self._post.name, briefing))
        except distributed.KilledWorker:
            return Outcome("failed", error=_LOST)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise UsageError("Dask cancelled a row, as when its cluster closes. Run it again to continue.") from None
        for attempt in back.attempts:
            hand.observe(attempt)
        if isinstance(back.fault, RunBusyError):
            raise back.fault
        if back.fault:
            self.halt(back.fault)
        return back.outcome or Outcome("interrupted")


class _Post(distributed.WorkerPlugin):
    """The batch on one worker. As a plugin it is sent once, and also reaches workers that join later."""

    def __init__(self, payload: bytes, token: str, run_ids: set[str]) -> None:
        self.name = f"nbfallback-{uuid.uuid4().hex}"
        self._payload, self._token, self._host = payload, token, socket.gethostname()
        self._run_ids = run_ids  # still empty when the payload is made
        self._rows: dict[Shift, Task[_Return]] = {}
        self._first_writes: set[str] = set()
        self._halted = False

    @cached_property
    def joined(self) -> tuple[Store, Terms]:
        """The caller's liveness lock can be seen only through the very journal that the caller has."""
        journal, terms = pickle.loads(self._payload)
        store, here = journal.store, socket.gethostname()
        is_remote_file = isinstance(store.driver, FileDriver) and here != self._host
        if is_remote_file or not (journal.exists() and store.driver.is_alive(self._token, same_host=True)):
            raise JournalError(
                f"The Dask worker on {here} does not share the journal {journal.name}, so it could repeat a write. "
                "Use a PostgreSQL URL that leads every machine to the same server."
            )
        return store, terms._replace(run_ids=self._run_ids)

    def take(self, briefing: _Briefing) -> _Return:
        try:
            shift = Shift(*self.joined)
        except NbfallbackError as error:
            return _Return(fault=error)
        shift.budget = Budget(**vars(briefing.budget))  # a worker in the caller's process is handed the original
        shift.weather = CircuitBreaker(shift.terms.config.chain.labels, briefing.down)
        shift.first_writes = self._first_writes
        task = self._rows[shift] = Task()
        shift.halted = self._halted
        try:
            task.start(lambda: _take(shift, briefing.order))
            return task.result()
        except KeyboardInterrupt:  # how a cancelled task ends
            return _Return()
        finally:
            del self._rows[shift]

    def halt(self) -> None:
        self._halted = True
        for shift in list(self._rows):
            shift.halt()

    def teardown(self, worker: Any) -> None:
        """Dask can't cancel a task that has started."""
        self.halt()
        for task in list(self._rows.values()):
            task.cancel(wait=False)


async def _take(shift: Shift, order: Order) -> _Return:
    hand = Hand(shift)
    try:
        outcome = await shift.take(order, hand)
    except RunBusyError as error:
        return _Return(None, tuple(hand.attempts), error)
    return _Return(outcome, tuple(hand.attempts), shift.fault)


def nbfallback_row(name: str, briefing: _Briefing) -> _Return:
    """Its name is what Dask's dashboard shows."""
    post: Any = distributed.get_worker().plugins.get(name)
    # A row mostly waits, so it gives its place among the worker's threads to the next.
    distributed.secede()  # type: ignore[no-untyped-call]
    return post.take(briefing) if post else _Return()


def _check(name: str, dask_worker: Any) -> None:
    _ = dask_worker.plugins[name].joined


def _halt(name: str, dask_worker: Any) -> None:
    dask_worker.plugins[name].halt()
