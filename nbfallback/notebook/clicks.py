"""Hearing a click while the kernel is busy.

A kernel handles a widget's messages only between cells. But ipykernel 7 reads them in a thread of its own, where a
click can be seen as it arrives. An older kernel reads nothing during a cell, so there `all_heard` waits for its end.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import cache, partial
from typing import Any

from IPython.core.getipython import get_ipython

_CLICK = {"method": "custom", "content": {"event": "click"}}
_SETTLE_SECONDS = 0.02

_lock = threading.Lock()
_on_arrival: dict[str, Callable[[], object]] = {}
"""By the id of a button."""
_queued: dict[str, Callable[[], object] | None] = {}
"""The buttons whose click has arrived and waits for the kernel, each with what is to be done after that."""
_on_cell_request: set[Callable[[dict[str, Any]], object]] = set()
_worker = ThreadPoolExecutor(1, "nbfallback-clicks")


def listen(button: Any, on_click: Callable[[], object], on_arrival: Callable[[], object]) -> None:
    """Call `on_click` in the kernel's own turn and, if the kernel allows it, `on_arrival` at once in another thread."""
    button_id, context = button.model_id, copy_context()

    def handle() -> None:
        try:
            on_click()
        finally:
            with _lock:
                afterwards = _queued.pop(button_id, None)
            if afterwards:
                afterwards()

    button.on_click(lambda _: _in_main_thread(handle))
    _on_arrival[button_id] = partial(context.run, on_arrival)
    _watch_messages(_kernel())


def _in_main_thread(action: Callable[[], object]) -> None:
    """A click can reach a subshell. A tool that it leads to must not run there, beside a cell and off its thread."""
    kernel = _kernel()
    if kernel is None or threading.current_thread() is threading.main_thread():
        action()
        return

    def interruptibly() -> None:
        kernel.pre_handler_hook()
        try:
            with suppress(KeyboardInterrupt):
                action()
        finally:
            kernel.post_handler_hook()

    kernel.io_loop.add_callback(copy_context().run, interruptibly)


def listen_for_cells(on_arrival: Callable[[dict[str, Any]], object]) -> None:
    """If the kernel allows it, pass on each request to run a cell as it arrives. `on_arrival` must be quick."""
    _on_cell_request.add(on_arrival)
    _watch_messages(_kernel())


def close_when_handled(widget: Any) -> None:
    """Close a widget. A button whose click is queued stays open for it, or the kernel would drop the click."""
    if widget.comm is None:
        return
    with _lock:
        _on_arrival.pop(widget.model_id, None)
        if widget.model_id in _queued:
            _queued[widget.model_id] = widget.close
            return
    widget.close()


async def all_heard() -> None:
    """Wait until each click that has reached the kernel has been acted on."""
    kernel = _kernel()
    if not hasattr(kernel, "shell_stream"):
        return
    # It has to be quiet twice running, because a message that has just been read is in no queue for an instant.
    quiet = 0
    while quiet < 2:
        quiet = quiet + 1 if await asyncio.wrap_future(_read_messages(kernel)) else 0
        await asyncio.sleep(_SETTLE_SECONDS)
    await asyncio.wrap_future(_worker.submit(lambda: None))


def when_free(action: Callable[[], object]) -> None:
    """Call `action` in the kernel's thread, once it has handled the messages that reached it while it was busy."""
    loop = _kernel().io_loop
    loop.add_callback(loop.call_later, 1.0, action)


def _kernel() -> Any:
    return getattr(get_ipython(), "kernel", None)


def _read_messages(kernel: Any) -> "Future[bool]":
    """Have the thread that reads the kernel's messages take in all that have come. True if none is left unheard."""
    is_quiet: Future[bool] = Future()

    def read() -> None:
        if is_quiet.set_running_or_notify_cancel():
            kernel.shell_stream.flush()
            is_quiet.set_result(not hasattr(kernel, "msg_queue") or kernel.msg_queue.empty())

    kernel.shell_stream.io_loop.add_callback(read)
    return is_quiet


@cache
def _watch_messages(kernel: Any) -> None:
    if not (getattr(kernel, "shell_channel_thread", None) and hasattr(kernel, "shell_channel_thread_main")):
        return

    def receive(frames: list[Any]) -> Any:
        if _on_arrival or _on_cell_request:
            with suppress(Exception):  # The kernel must get every message, and reports one that it can't read.
                _notice(kernel.session, frames)
        return kernel.shell_channel_thread_main(frames)

    kernel.shell_stream.io_loop.add_callback(kernel.shell_stream.on_recv, receive, copy=False)


def _notice(session: Any, frames: list[Any]) -> None:
    _, parts = session.feed_identities(frames, copy=False)
    message = session.deserialize(parts, content=False, copy=False)  # This checks its signature.
    content = session.unpack(message["content"])
    if message["msg_type"] == "execute_request":
        for listener in _on_cell_request.copy():
            listener({**message, "content": content})
    elif message["msg_type"] == "comm_msg" and content["data"] == _CLICK:
        with _lock:
            if on_arrival := _on_arrival.get(content["comm_id"]):
                _queued.setdefault(content["comm_id"], None)
                _worker.submit(on_arrival)
