"""The bridge from blocking code to the async core: one event loop in one thread, started on first use.

The calling thread stays free for events and for sync tools, which expect the notebook's own thread.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal

from nbfallback.errors import UsageError

T = TypeVar("T")
CLEAN_UP_SECONDS = 2.0
POLL_SECONDS = 0.1
"""Waits are short because not every signal ends one: not on Windows, and not if another thread receives it."""


class _Portal(NamedTuple):
    portal: BlockingPortal
    loop: asyncio.AbstractEventLoop
    thread: threading.Thread
    exits: ExitStack


_current: _Portal | None = None
_lock = threading.Lock()
_parents_portals: list[_Portal | None] = []


def _open() -> _Portal:
    global _current
    with _lock:
        if _current is None or not _current.thread.is_alive():
            exits = ExitStack()
            portal = exits.enter_context(start_blocking_portal())
            loop, thread = portal.call(lambda: (asyncio.get_running_loop(), threading.current_thread()))
            _current = _Portal(portal, loop, thread, exits)
            atexit.register(_close)  # Registered late, so that it runs before the journals are closed.
        return _current


def _close() -> None:
    global _current
    closing, _current = _current, None
    if closing and closing.thread.is_alive():
        closing.portal.call(closing.portal.stop, True)  # A plain exit would wait for background runs.
        closing.exits.close()


def _start_afresh() -> None:
    """A forked child has no portal thread. It keeps the parent's object, whose clean-up would wait for one."""
    global _current, _lock
    _parents_portals.append(_current)
    _current, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


class Cancelled(KeyboardInterrupt):
    """The outcome of a task that was stopped."""


class _SyncCall(NamedTuple):
    work: Callable[[], Any]
    done: "asyncio.Future[Any]"


class Task(Generic[T]):
    """A coroutine on the portal. Make it before the `try` that starts it: an interrupt can land anywhere."""

    def __init__(self) -> None:
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._portal: _Portal | None = None
        self._scope: anyio.CancelScope | None = None
        self._cancelled = False
        self._is_done = False
        self._result: T
        self._error: BaseException | None = Cancelled()
        """It stays so unless the coroutine returns or raises."""
        self._ended = threading.Lock()
        self._ended.acquire()
        self.thread_id = threading.get_ident()
        """The thread that reads `items()`, and so runs the sync calls."""
        self.send: Callable[[Any], None] = self._inbox.put
        """Hand an item to the thread that reads `items()`."""

    def start(self, work: Callable[[], Awaitable[T]]) -> None:
        portal = _open()
        if threading.current_thread() is portal.thread:
            raise UsageError("An async tool can't block on another run. Use `await agent.arun(...)`.")
        self._portal = portal
        portal.portal.start_task_soon(self._main, work)

    async def _main(self, work: Callable[[], Awaitable[T]]) -> None:
        try:
            with anyio.CancelScope() as self._scope:
                if not self._cancelled:
                    self._result = await work()
                    self._error = None
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            # Left to escape from a task, `SystemExit` would end the event loop that all runs share.
            self._error = error
        finally:
            self._is_done = True
            self._ended.release()
            self._inbox.put(self)

    async def run(self, work: Callable[[], Any]) -> Any:
        """Have the calling thread do some blocking work."""
        call = _SyncCall(work, asyncio.get_running_loop().create_future())
        self._inbox.put(call)
        return await call.done

    def items(self) -> Iterator[Any]:
        """What the coroutine sends, until it ends. The sync calls that it asks for are run on the way."""
        while not self._is_done or not self._inbox.empty():
            self.thread_id = threading.get_ident()
            try:
                item = self._inbox.get(timeout=POLL_SECONDS)
            except Empty:
                continue
            if type(item) is _SyncCall:
                if not self._cancelled:
                    item.done.get_loop().call_soon_threadsafe(_deliver, item.done, item.work())
            elif item is not self:
                yield item

    def result(self) -> T:
        for _ in self.items():
            pass
        if self._error is not None:
            raise self._error
        return self._result

    def cancel(self, wait: bool = True) -> None:
        """Stop the coroutine if it still runs, and wait a moment for it to close sockets and release claims."""
        self._cancelled = True
        if self._portal is None or self._is_done:
            return
        with suppress(RuntimeError):  # The loop has closed.
            self._portal.loop.call_soon_threadsafe(lambda: self._scope.cancel() if self._scope else None)
            if wait and self._scope and self._ended.acquire(timeout=CLEAN_UP_SECONDS):
                self._ended.release()


def _deliver(future: "asyncio.Future[Any]", value: Any) -> None:
    if not future.done():
        future.set_result(value)


def block_on(work: Callable[[Task[T]], Awaitable[T]]) -> T:
    task: Task[T] = Task()
    # The loop stays in a function of its own: on Python 3.11 and 3.12, an interrupt in a `while True` that
    # directly opens a `try` can skip its `finally`.
    try:
        task.start(lambda: work(task))
        return task.result()
    finally:
        task.cancel()
