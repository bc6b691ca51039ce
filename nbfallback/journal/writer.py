"""The one thread that writes to a journal.

Writes commit in the order of submission, whether or not anyone still waits for them. Those that queue up
during a commit share the next one. The event loop never waits for a disk or a lock.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from nbfallback.errors import JournalError
from nbfallback.journal.driver import Connection, Driver

T = TypeVar("T")
Write = Callable[[Connection], Any]
IDLE_SECONDS = 2.0
LARGEST_GROUP = 256


class Writer:
    def __init__(self, driver: Driver, heartbeat: Write, pulse: Callable[[], float | None]) -> None:
        """`pulse` gives the seconds between heartbeats, or None while none is needed."""
        self._driver = driver
        self._heartbeat = heartbeat
        self._pulse = pulse
        self._queue: SimpleQueue[tuple[Write, Callable[[], None] | None, asyncio.Future[Any]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._running = False

    def submit(
        self, write: Callable[[Connection], T | Exception], then: Callable[[], None] | None = None
    ) -> "asyncio.Future[T]":
        """`write` shares a transaction, so it refuses by returning an error, which the future raises.

        `then` is called once the transaction has ended, well or badly.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        with self._lock:
            self._queue.put((write, then, future))
            if not self._running:
                threading.Thread(target=self._work, name="nbfallback-journal", daemon=True).start()
                self._running = True
        return future

    def _work(self) -> None:
        last_beat = time.monotonic()
        while True:
            pulse, now = self._pulse(), time.monotonic()
            if pulse is None:
                last_beat = now
            elif now >= last_beat + pulse:
                last_beat = now
                self._commit([self._heartbeat])  # if it fails, so will the run's next write
            try:
                group = [self._queue.get(timeout=IDLE_SECONDS if pulse is None else last_beat + pulse - now)]
            except Empty:
                with self._lock:
                    if pulse is None and self._queue.empty():
                        self._running = False
                        return
                continue
            while len(group) < LARGEST_GROUP and not self._queue.empty():
                group.append(self._queue.get())
            outcomes = self._commit([write for write, _, _ in group])
            for (_, then, future), outcome in zip(group, outcomes, strict=True):
                if then:
                    then()
                with suppress(RuntimeError):  # its loop has closed
                    future.get_loop().call_soon_threadsafe(_settle, future, outcome)

    def _commit(self, writes: list[Write]) -> list[Any]:
        try:
            with self._driver.writing() as db, db.transaction():
                return [write(db) for write in writes]
        except Exception as error:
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
