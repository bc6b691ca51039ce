"""Doing some work within limits, and stopping it when the caller is cancelled.

DuckDB's own limits have gaps: `SELECT range(400000000)` passes its memory limit and ignores an interrupt. So on Linux
the work is done in a fork, which sees the frames without a copy and can be killed. Forking a process that has threads
is not safe elsewhere, so there the work runs in a thread and is asked to stop.
"""

import gc
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, NoReturn, Protocol

import anyio

from nbfallback.errors import ToolError
from nbfallback.tools.data import MEGABYTE, Limits
from nbfallback.values import describe_exception

CAN_FORK = sys.platform == "linux"
POLL_SECONDS = 0.02
_slots = threading.Semaphore(2)
"""Each job may use all of its memory limit, so few run at once."""
_starting = threading.Lock()
"""A fork must not begin while another job is being prepared, or it could inherit a lock that is held."""

warnings.filterwarnings("ignore", ".*fork", DeprecationWarning, __name__)  # Python 3.12 warns of the threads.


class Job(Protocol):
    def run(self) -> Any: ...

    def interrupt(self) -> None: ...


async def run_limited(prepare: Callable[[], Job], limits: Limits) -> Any:
    """The job's result. Every failure is a `ToolError`."""
    cancelled = threading.Event()

    def work() -> Any:
        with _slots:
            return None if cancelled.is_set() else (_in_fork if CAN_FORK else _in_thread)(prepare, limits, cancelled)

    try:
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
    finally:
        cancelled.set()


def _in_thread(prepare: Callable[[], Job], limits: Limits, cancelled: threading.Event) -> Any:
    job, deadline = prepare(), time.monotonic() + limits.seconds
    pool = ThreadPoolExecutor(1, "nbfallback-query")
    future = pool.submit(job.run)
    pool.shutdown(wait=False)
    while not wait([future], POLL_SECONDS).done:
        if cancelled.is_set() or time.monotonic() > deadline:
            while not wait([future], POLL_SECONDS).done:  # An interrupt between two statements is lost.
                job.interrupt()
            raise limits.out_of_time()
    return future.result()


def _in_fork(prepare: Callable[[], Job], limits: Limits, cancelled: threading.Event) -> Any:
    import psutil

    with _starting:
        job, parent = prepare(), psutil.Process()
        most_memory = _private_memory(parent) + limits.megabytes * MEGABYTE
        reader, writer = Pipe(duplex=False)
        pid = os.fork()
        if pid == 0:
            _be_the_child(job, writer, parent.pid)
        writer.close()
    deadline = time.monotonic() + limits.seconds
    try:
        while not reader.poll(POLL_SECONDS):
            if cancelled.is_set() or time.monotonic() > deadline:
                raise limits.out_of_time()
            if _private_memory(psutil.Process(pid)) > most_memory:
                raise limits.out_of_memory()
        result = reader.recv()
    except (EOFError, psutil.NoSuchProcess):
        raise ToolError("The query's process died, perhaps for lack of memory.") from None
    finally:
        reader.close()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    if isinstance(result, ToolError):
        raise result
    return result


def _private_memory(process: Any) -> int:
    """Without mapped files, so that scanning a frame that lies in one does not count."""
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def _be_the_child(job: Job, writer: Any, parent: int) -> NoReturn:
    try:
        gc.disable()  # The parent's garbage may own its sockets and files.
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The interrupt may be meant for another cell.
        warnings.simplefilter("ignore")
        volunteer_for_oom_killer()
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
        try:
            writer.send(job.run())
        except Exception as error:
            writer.send(ToolError(str(error) if isinstance(error, ToolError) else describe_exception(error)))
    finally:
        os._exit(0)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def volunteer_for_oom_killer() -> None:
    """If a container runs out of memory below our limit, Linux then ends this process and not the user's kernel."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")
