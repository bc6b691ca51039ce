"""What a caller brings to a run: who watches it, what it may spend, and where its sync tools run."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import anyio

from nbfallback.errors import UsageError
from nbfallback.events import Event
from nbfallback.fallback.admission import BatchTraffic
from nbfallback.fallback.health import HealthScope
from nbfallback.runner.budget import Budget
from nbfallback.runner.session import current_session
from nbfallback.store.writes import CellExecution

T = TypeVar("T")
Observer = Callable[[Event], None]


async def in_worker_thread(work: Callable[[], T]) -> T:
    """For sync tools and journal reads, which must not hold up the event loop that all runs share."""
    # Each has a limiter of its own, because the shared one would hold a large batch to 40 tools at a time.
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


class CallingThread(Protocol):
    """The thread of a blocking caller. It is idle while the run goes on, and so can run the sync tools."""

    thread_id: int

    async def run(self, work: Callable[[], Any]) -> Any: ...


class Gate:
    """Admits each of a run's requests and tool calls. This one admits everything; a batch's may wait or cancel."""

    async def before_request(self) -> None:
        pass

    async def before_tools(self) -> None:
        pass

    async def before_write(self) -> None:
        """Just before a call with effects records its intent."""

    def waiting(self) -> AbstractAsyncContextManager[None]:
        """The run is inside this whenever it waits to send a request. Nothing is lost if it is cancelled there."""
        return nullcontext()


@dataclass
class BatchScope:
    """What the write guard needs to know of the batch that a run is a row of."""

    id: str
    lines: Collection[str]
    """The rows that it has now. An earlier call of `map` may have had others, which have since been edited."""
    searches: dict[Any, Any] = field(default_factory=dict)
    """The guard's searches are kept, because a second search would also have to scan this batch's own writes."""
    shared_opening: str | None = None
    """The text with which every row's prompt starts. None unless several rows are still to be asked."""


current_run: ContextVar["CallingRun | None"] = ContextVar("current_run", default=None)
"""Set while a tool runs, so that an agent which the tool calls knows its caller."""


@dataclass(frozen=True)
class RunContext:
    observers: tuple[Observer, ...] = ()
    gate: Gate = field(default_factory=Gate)
    budget: Budget | None = None
    """One that is shared with other runs. Without it, the run has a budget of its own."""
    health: HealthScope = field(default_factory=HealthScope)
    traffic: BatchTraffic | None = None
    batch: BatchScope | None = None
    calling_thread: CallingThread | None = None
    """Where sync tools run. Without it, they run in worker threads."""
    caller: "CallingRun | None" = field(default_factory=current_run.get)
    cell: CellExecution | None = None
    """The notebook cell that asks for the run. A resume has none: the run still belongs to the cell that asked."""
    run_code: Callable[..., Awaitable[Any]] | None = None
    """`Scratch.call`, which runs a call of the python tool in the run's own kernel."""
    replay_only: bool = field(default_factory=lambda: current_session().replay_only)

    def __post_init__(self) -> None:
        for observer in self.observers:
            if not callable(observer) or inspect.iscoroutinefunction(observer):
                raise UsageError("on_event takes a plain function. To await each event, use `agent.astream`.")

    def emit(self, event: Event) -> None:
        for observer in self.observers:
            observer(event)

    async def before_write(self) -> None:
        """Whoever can stop the calling run can also stop the writes of the runs that its tools start."""
        await self.gate.before_write()
        if self.caller:
            await self.caller.context.before_write()

    async def run_sync(self, work: Callable[[], Any]) -> Any:
        return await (self.calling_thread.run(work) if self.calling_thread else in_worker_thread(work))


@dataclass(frozen=True)
class CallingRun:
    """The run from one of whose tools another run was started."""

    run_id: str
    context: RunContext


class ClaimHolder:
    """The task that works on a run. Another task that wants the same run asks it whether waiting is safe."""

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self._task = asyncio.current_task()
        self._loop_thread_id = threading.get_ident()

    @property
    def is_stopping(self) -> bool:
        return self._task is not None and self._task.cancelling() > 0

    def depends_on(self, waiter: "ClaimHolder") -> bool:
        """Whether this task could never finish while the other waited for it."""
        caller = waiter.context.caller
        while caller:
            if caller.context is self.context:
                return True
            caller = caller.context.caller
        both_are_async = not (self.context.calling_thread or waiter.context.calling_thread)
        return not both_are_async and self.thread_id == waiter.thread_id

    @property
    def thread_id(self) -> int:
        """Of the thread that has to be free for the task to make progress."""
        blocked = self.context.calling_thread
        return blocked.thread_id if blocked else self._loop_thread_id
