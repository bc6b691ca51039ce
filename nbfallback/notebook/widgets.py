"""The widget kit: outputs that can be changed, small widgets, and the thread that refreshes them.

Widgets are extras. They appear in a blank output, only where someone can use them, and leave nothing behind.
ipywidgets is imported when the first one is made, since a replayed cell needs none.
"""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any
from uuid import uuid4

from IPython.core.getipython import get_ipython
from IPython.display import publish_display_data

from nbfallback.notebook import clicks
from nbfallback.notebook.styles import style_sheet
from nbfallback.render import Bundle

Widget = Any
"""ipywidgets has no type annotations."""

LONGEST_WAIT = 20.0
_BLANK = {"text/plain": ""}


def in_kernel() -> bool:
    return hasattr(get_ipython(), "kernel")


def current_request() -> dict[str, Any]:
    """The front end's message that asked for the running cell. It is empty outside a kernel."""
    shell: Any = get_ipython()
    request = shell.get_parent() if in_kernel() else None
    return request or {}


def shows_widgets() -> bool:
    """Whether someone is there to use them. nbclient and nbval take no input, and neither can they click."""
    if not in_kernel():
        return False
    shell: Any = get_ipython()
    configured = getattr(shell.magics_manager.registry.get("AgentMagics"), "widgets", None)
    if configured is not None:
        return bool(configured)
    return bool(current_request().get("content", {}).get("allow_stdin", True))


class Slot:
    """An output that any thread can change later, in the cell that made it.

    nbval compares an output as first shown with the output as saved, so a slot that starts blank must end blank.
    """

    def __init__(self, bundle: Mapping[str, Any] = _BLANK) -> None:
        self._id = uuid4().hex if in_kernel() else None
        self._publish(bundle, update=False)

    def show(self, content: Bundle | Widget) -> None:
        """A terminal can't change an output, so it gets a new one."""
        if not isinstance(content, Mapping):
            view = {"model_id": content.model_id, "version_major": 2, "version_minor": 0}
            content = {**_BLANK, "application/vnd.jupyter.widget-view+json": view}
        self._publish(content, update=True)

    def clear(self) -> None:
        if not self._is_blank:
            self.show(_BLANK)

    def _publish(self, bundle: Mapping[str, Any], update: bool) -> None:
        self._is_blank = bundle is _BLANK
        publish: Callable[..., None] = publish_display_data
        if self._id:
            publish(dict(bundle), transient={"display_id": self._id}, update=update)
        elif not self._is_blank:
            publish(dict(bundle))


def make(kind: str, classes: str = "", **traits: Any) -> Widget:
    """A widget of the ipywidgets class named `kind`. Each word of `classes` is a class of widgets.css, less `nbf-`."""
    import ipywidgets

    return getattr(ipywidgets, kind)(_dom_classes=[f"nbf-{name}" for name in classes.split()], **traits)


def html(value: str = "", classes: str = "") -> Widget:
    """`value` is trusted, so text from outside must reach it through a template, which escapes."""
    return make("HTML", f"html {classes}", value=value)


def row(*children: Widget, classes: str = "bar") -> Widget:
    return make("HBox", classes, children=children)


def column(*children: Widget, classes: str = "") -> Widget:
    return make("VBox", classes, children=children)


def styled_column(*children: Widget, classes: str) -> Widget:
    """An outermost box, which brings the style sheet for the widgets in it."""
    return column(html(style_sheet("widgets.css"), "off"), *children, classes=classes)


def button(
    label: str,
    on_click: Callable[[], object],
    classes: str = "",
    on_arrival: Callable[[], object] | None = None,
    **traits: Any,
) -> Widget:
    """`on_arrival` is for what can't wait until a busy kernel is free; see `clicks.listen`."""
    widget = make("Button", f"button {classes}", description=label, **traits)
    if on_arrival:
        clicks.listen(widget, on_click, on_arrival)
    else:
        widget.on_click(lambda _: on_click())
    return widget


def set_visible(widget: Widget, visible: bool) -> None:
    if visible:
        widget.remove_class("nbf-off")
    else:
        widget.add_class("nbf-off")


def close(widget: Widget) -> None:
    """Close a widget with its children, and the layouts and styles that ipywidgets would leave open."""
    parts = [*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)]
    clicks.close_when_handled(widget)
    for part in parts:
        if part is not None:
            close(part)


_Inbox = SimpleQueue[tuple[str, Callable[[], object]]]
_idle_threads: list[_Inbox] = []


def start_in_thread(name: str, job: Callable[[], object]) -> None:
    """Start a job whose output goes to the cell that is running now.

    Threads are used again, because ipykernel opens a socket for each thread that shows something. Unlike a
    ThreadPoolExecutor's, they are daemons, so that a run in the background does not hold up a restart.
    """
    try:
        inbox = _idle_threads.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_do_jobs, args=[inbox], daemon=True).start()
    inbox.put((name, partial(copy_context().run, job)))


def _do_jobs(inbox: _Inbox) -> None:
    thread = threading.current_thread()
    while True:
        thread.name, job = inbox.get()
        job()
        del job  # or an idle thread would keep its last view alive
        thread.name = "nbfallback-idle"
        _idle_threads.append(inbox)


@dataclass(frozen=True, eq=False)
class Refresh:
    """Work that keeps a view up to date."""

    work: Callable[[], object]
    every: float
    """Seconds between rounds."""
    slowdown: float = 0
    """After a slow round it waits this many times as long as the round took, up to `LONGEST_WAIT` seconds."""
    first_after: float | None = None
    """Seconds before the first round, if that is not `every`."""


class RefreshThread:
    """Refreshes a view from a thread of its own, since the cell's thread may be busy with a tool, or have ended.

    Kernel > Interrupt never lands in this thread, so widgets that it makes and closes are never left half made.

    Args:
        on_end: Called in the thread, after its last round.
        lock: Held during each round.
    """

    def __init__(
        self, *refreshes: Refresh, on_end: Callable[[], object] | None = None, lock: "threading.RLock | None" = None
    ) -> None:
        self._refreshes = refreshes
        self._on_end = on_end
        self._lock = lock or threading.RLock()
        self._is_stopping = False
        self._wake: SimpleQueue[None] = SimpleQueue()  # unlike an Event, it is safe to interrupt
        self._running = threading.Lock()

    def start(self) -> None:
        start_in_thread("nbfallback-refresh", self._run)

    def stop(self) -> None:
        """Once this returns, the thread changes nothing more."""
        self._is_stopping = True
        self._wake.put(None)
        with self._running:
            pass

    def _run(self) -> None:
        with self._running:
            try:
                self._refresh_until_stopped()
            finally:
                if self._on_end:
                    self._on_end()

    def _refresh_until_stopped(self) -> None:
        due = {refresh: time.monotonic() + (refresh.first_after or refresh.every) for refresh in self._refreshes}
        while True:
            refresh = min(due, key=lambda each: due[each])
            with suppress(Empty):
                self._wake.get(timeout=max(due[refresh] - time.monotonic(), 0))
            if self._is_stopping:
                return
            with self._lock:
                began = time.monotonic()
                refresh.work()
                ended = time.monotonic()
            wait_after_slow_round = min(refresh.slowdown * (ended - began), LONGEST_WAIT)
            due[refresh] = ended + max(refresh.every, wait_after_slow_round)
