"""A run's events as they happen. Leaving a stream early interrupts its run."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Self

import anyio

from nbfallback.blocking import Cancelled, Task
from nbfallback.errors import RunUnfinishedError
from nbfallback.events import Event
from nbfallback.run import Run, execute, warn_about
from nbfallback.runner.context import RunContext
from nbfallback.runner.loop import RunRequest

LEFT_EARLY = "The stream was left early, which interrupted its run. Run it again to continue."


class _Stream:
    def __init__(self, request: RunRequest, context: RunContext) -> None:
        self.request, self._context = request, context
        self.line = request.proposed.line
        """Equal for streams of the same request."""
        self.gate = context.gate
        """Admits the run's requests and writes. It can be replaced until the stream starts."""
        self.is_in_block = False
        """In a `with` block it is the block's end that interrupts the run, and not the loop's."""
        self.run: Run | None = None
        """The run as far as it has come, also after an error or an interrupt. None if nothing is recorded."""

    def has_same_request(self, other: "_Stream") -> bool:
        ours, theirs = self.request.proposed, other.request.proposed
        return ours.store is theirs.store and ours.line == theirs.line and ours.state.request == theirs.state.request

    async def _execute(self, context: RunContext) -> Run:
        return await execute(self.request, replace(context, gate=self.gate), self._keep)

    def _keep(self, run: Run) -> None:
        self.run = run


class RunStream(_Stream):
    """Iterate for the events, then call `result()`. Sync tools run in the thread that iterates."""

    def __init__(self, request: RunRequest, context: RunContext) -> None:
        super().__init__(request, context)
        self._task: Task[Run] = Task()
        self._is_started = False

    def __enter__(self) -> Self:
        self.is_in_block = True
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._task.cancel()

    def __iter__(self) -> Iterator[Event]:
        task = self._task
        try:
            if not self._is_started:
                self._is_started = True
                context = replace(self._context, observers=(task.send,), calling_thread=task)
                task.start(lambda: self._execute(context))
            yield from task.items()
            task.result()
        finally:
            if not self.is_in_block:
                task.cancel()

    def result(self) -> Run:
        try:
            for _ in self:
                pass
        except Cancelled:
            raise RunUnfinishedError(LEFT_EARLY) from None
        return warn_about(self._task.result())


class AsyncRunStream(_Stream):
    """Iterate for the events, then await `result()`."""

    def __init__(self, request: RunRequest, context: RunContext) -> None:
        super().__init__(request, context)
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._task: asyncio.Task[Run] | None = None

    def _started(self) -> "asyncio.Task[Run]":
        if self._task is None:
            context = replace(self._context, observers=(self._events.put_nowait,))
            self._task = asyncio.create_task(self._execute(context))
            self._task.add_done_callback(lambda task: self._events.put_nowait(None))
        return self._task

    async def __aenter__(self) -> Self:
        self.is_in_block = True
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._task and self._task.cancel():
            with anyio.CancelScope(shield=True):
                await asyncio.wait([self._task])

    def __aiter__(self) -> AsyncIterator[Event]:
        return _AsyncEvents(self, self._started(), self._events)

    async def result(self) -> Run:
        if self._task and (self._task.cancelled() or self._task.cancelling()):
            raise RunUnfinishedError(LEFT_EARLY)
        return warn_about(await self._started())


class _AsyncEvents:
    """Not an async generator, whose clean-up would come only some time after a `break`, when the next run has begun."""

    def __init__(
        self, stream: AsyncRunStream, task: "asyncio.Task[Run]", events: "asyncio.Queue[Event | None]"
    ) -> None:
        self._stream, self._task, self._events = stream, task, events

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        try:
            while not (self._task.done() and self._events.empty()):
                if event := await self._events.get():
                    return event
        except asyncio.CancelledError:
            if not self._stream.is_in_block:
                await self._stream.__aexit__()
            raise
        self._task.result()
        raise StopAsyncIteration

    def __del__(self) -> None:
        if not self._stream.is_in_block:
            with suppress(RuntimeError):  # Its event loop has closed.
                self._task.cancel()
