"""The one thread that writes to a journal.

A run's writes commit in the order of submission, whether or not anyone still waits for them. Those that queue up
during a commit share the next one. The event loop never waits for a disk or a lock.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from nbfallback import clock
from nbfallback.errors import JournalError
from nbfallback.store.driver import Connection, DeadlockError, Driver

T = TypeVar("T")
Write = Callable[[Connection], Any]
IDLE_SECONDS = 2.0
LARGEST_GROUP = 256


class _Job(NamedTuple):
    run_id: str
    write: Write
    then: Callable[[], None] | None
    future: "asyncio.Future[Any]"


class Writer:
    def __init__(self, driver: Driver, heartbeat: Write, interval: Callable[[], float | None]) -> None:
        """`interval` gives the seconds between heartbeats, or None while none is needed."""
        self._driver = driver
        self._heartbeat = heartbeat
        self._interval = interval
        self._last_heartbeat = 0.0
        self._queue: SimpleQueue[_Job] = SimpleQueue()
        self._lock = threading.Lock()
        self._running = False

    def submit(
        self, run_id: str, write: Callable[[Connection], T | Exception], then: Callable[[], None] | None = None
    ) -> "asyncio.Future[T]":
        """`write` shares a transaction, so it refuses by returning an error, which the future raises.

        `then` is called once the transaction has ended, well or badly.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        with self._lock:
            self._queue.put(_Job(run_id, write, then, future))
            if not self._running:
                threading.Thread(target=self._work, name="nbfallback-journal", daemon=True).start()
                self._running = True
        return future

    def _work(self) -> None:
        self._last_heartbeat = idle_since = clock.monotonic()
        while True:
            self._beat_if_due()
            if group := self._next_group():
                self._carry_out(group)
                idle_since = clock.monotonic()
            elif self._interval() is None and clock.monotonic() > idle_since + IDLE_SECONDS:
                with self._lock:
                    if self._queue.empty():
                        self._running = False
                        return

    def _beat_if_due(self) -> None:
        interval, now = self._interval(), clock.monotonic()
        if interval is None:
            self._last_heartbeat = now
        elif now >= self._last_heartbeat + interval:
            self._last_heartbeat = now
            self._commit([self._heartbeat])  # If this fails, so will the run's next write, which reports it.

    def _next_group(self) -> list[_Job]:
        try:
            group = [self._queue.get(timeout=min(self._interval() or clock.LONGEST_NAP, clock.LONGEST_NAP))]
        except Empty:
            return []
        while len(group) < LARGEST_GROUP and not self._queue.empty():
            group.append(self._queue.get())
        return sorted(group, key=attrgetter("run_id"))  # Every process then locks rows in the same order.

    def _carry_out(self, group: list[_Job]) -> None:
        outcomes = self._commit([job.write for job in group])
        for job, outcome in zip(group, outcomes, strict=True):
            if job.then:
                job.then()
            with suppress(RuntimeError):  # Its event loop has closed.
                job.future.get_loop().call_soon_threadsafe(_settle, job.future, outcome)

    def _commit(self, writes: list[Write], tries: int = 5) -> list[Any]:
        try:
            with self._driver.writing() as db:
                return [write(db) for write in writes]
        except Exception as error:
            if isinstance(error, DeadlockError) and tries > 1:
                return self._commit(writes, tries - 1)
            known = isinstance(error, JournalError)
            message = str(error) if known else f"The journal {self._driver.name} can't be written: {error!r}."
            failures = [JournalError(message) for _ in writes]
            for failure in failures:
                failure.__cause__ = error.__cause__ if known else error
            return failures


def _settle(future: "asyncio.Future[Any]", outcome: Any) -> None:
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
