"""Threads that are used again, since ipykernel opens a socket for each thread that shows something.

They are daemons, unlike a ThreadPoolExecutor's, so that a run in the background does not hold up a restart.
"""

import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue

Job = Callable[[], object]
_idle: list[SimpleQueue[Job]] = []


def in_thread(job: Job) -> None:
    """What the job prints or displays goes to the cell that is running now."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="nbfallback notebook", daemon=True).start()
    inbox.put(partial(copy_context().run, job))


def _serve(inbox: SimpleQueue[Job]) -> None:
    while True:
        inbox.get()()
        _idle.append(inbox)
