"""A run's events as they happen, for blocking and for async code. Leaving early interrupts the run."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Self

import anyio

from nbfallback.blocking import Cancelled, Task
from nbfallback.errors import RunUnfinishedError
from nbfallback.events import Event
from nbfallback.run import Run, perform, run_of
from nbfallback.runner.config import Host
from nbfallback.runner.loop import Execution

LEFT_EARLY = "The stream was left early, which interrupted its run. Run it again to continue."


class RunStream:
    """Iterate for the events, then call `result()`. Sync tools run in the thread that iterates."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._task: Task[Run] = Task()
        self._started = self._in_block = False

    def __enter__(self) -> Self:
        self._in_block = True
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._task.cancel()

    def __iter__(self) -> Iterator[Event]:
        task = self._task
        try:
            if not self._started:
                self._started = True
                task.start(lambda: perform(self._execution, Host(task.send, task.on_calling_thread)))
            yield from task.items()
            task.result()
        finally:
            if not self._in_block:
                task.cancel()

    def result(self) -> Run:
        try:
            for _ in self:
                pass
        except Cancelled:
            raise RunUnfinishedError(LEFT_EARLY) from None
        return self._task.result()

    @property
    def run(self) -> Run | None:
        """The run as far as it has come, also after an error or an interrupt. None if nothing is recorded."""
        return run_of(self._execution)


class AsyncRunStream:
    """Iterate for the events, then await `result()`."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._task: asyncio.Task[Run] | None = None
        self._in_block = False

    def _started(self) -> "asyncio.Task[Run]":
        if self._task is None:
            self._task = asyncio.create_task(perform(self._execution, Host(self._events.put_nowait)))
            self._task.add_done_callback(lambda task: self._events.put_nowait(None))
        return self._task

    async def __aenter__(self) -> Self:
        self._in_block = True
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._task and self._task.cancel():
            with anyio.CancelScope(shield=True):
                await asyncio.wait([self._task])

    async def __aiter__(self) -> AsyncIterator[Event]:
        task, events = self._started(), self._events
        try:
            while not (task.done() and events.empty()):
                if event := await events.get():
                    yield event
            task.result()
        finally:
            if not self._in_block:
                await self.__aexit__()

    async def result(self) -> Run:
        if self._task and self._task.cancelled():
            raise RunUnfinishedError(LEFT_EARLY)
        return await self._started()

    @property
    def run(self) -> Run | None:
        """The run as far as it has come, also after an error or a cancellation."""
        return run_of(self._execution)
