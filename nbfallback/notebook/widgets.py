"""The widget kit: outputs that can be changed, small widgets, the thread that refreshes them, and panels.

Widgets are extras. They appear in a blank output, only where someone can use them, and leave nothing behind.
ipywidgets is imported when the first one is made, since a replayed cell needs none.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.resources import files
from queue import Empty, SimpleQueue
from typing import Any, ClassVar
from uuid import uuid4

from IPython.core.getipython import get_ipython
from IPython.display import publish_display_data
from markupsafe import Markup

from nbfallback.errors import NbfallbackError
from nbfallback.render import Bundle
from nbfallback.render.style import RED, excerpt
from nbfallback.render.templates import CARD, PANEL, macros

Widget = Any
"""ipywidgets has no type annotations."""

MOST_OPEN_PANELS = 4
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
    return column(html(_style_sheet(), "off"), *children, classes=classes)


def button(label: str, on_click: Callable[[], object], classes: str = "", **traits: Any) -> Widget:
    widget = make("Button", f"button {classes}", description=label, **traits)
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
    widget.close()
    for part in parts:
        if part is not None:
            close(part)


@cache
def _style_sheet() -> str:
    return str(macros(CARD).style_sheet(files(__package__).joinpath("widgets.css").read_text("utf-8")))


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


class Panel(ABC):
    """A view with controls that stays open after its cell has ended: the inspector, or the outage board.

    Its static snapshot is an output of its own and is kept up to date, so a saved notebook needs no widget state.
    """

    _open_panels: ClassVar[dict[Hashable, "Panel"]] = {}
    """By the place where each is shown, oldest first."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held while the panel's state or its widgets change."""
        self.root: Widget = None
        self.notice = html()
        """What came of the last click. A panel puts it near its buttons."""
        self._problems: dict[Refresh, str] = {}
        self._problem_notice = html()
        self._thread: RefreshThread | None = None
        self._is_drawing = False
        self._is_closed = False

    @abstractmethod
    def draw(self) -> None:
        """Make every widget agree with the panel's state. Call it through `redraw`."""

    @abstractmethod
    def snapshot(self) -> Bundle: ...

    @abstractmethod
    def refreshes(self) -> list[Refresh]: ...

    def assemble(self, head: list[Widget], *body: Widget) -> None:
        close_button = button("Close", self.dismiss, "quiet", tooltip="Stop, and leave a snapshot")
        top = row(*head, close_button, classes="bar head ruled")
        self.root = styled_column(top, self._problem_notice, *body, classes="panel")
        self.redraw()

    def redraw(self) -> None:
        with self.lock:
            self._is_drawing = True
            try:
                self.draw()
            finally:
                self._is_drawing = False

    def show(self, place: Hashable) -> None:
        """Closes the panel that was shown in the same place, and the oldest past `MOST_OPEN_PANELS`."""
        newest_first = list(reversed(self._open_panels.values()))
        for surplus in newest_first[MOST_OPEN_PANELS - 1 :]:
            surplus.close()
        if place in self._open_panels:
            self._open_panels[place].close()
        self._place = place
        self._open_panels[place] = self
        self._saved = self._snapshot_bundle()
        self._slot = Slot()
        self._snapshot_slot = Slot(self._saved)
        self._slot.show(self.root)
        refreshes = [*self.refreshes(), Refresh(self._save_snapshot, every=1.0, slowdown=10)]
        self._thread = RefreshThread(*map(self._reporting_problems, refreshes), lock=self.lock)
        self._thread.start()

    def dismiss(self) -> None:
        """What the Close button does."""
        self.close()

    def close(self) -> None:
        """End the panel's thread, close its widgets, and leave its snapshot."""
        if self._is_closed:
            return
        self._is_closed = True
        if self._thread:
            del self._open_panels[self._place]
            self._thread.stop()
            self._save_snapshot()
            self._slot.clear()
        close(self.root)

    def tell(self, text: str = "", colour: str = RED) -> None:
        self.notice.value = _callout(text, colour)

    @contextmanager
    def showing_errors(self) -> Iterator[None]:
        """Show a click's error in the panel. The kernel would send it to a log that nobody reads."""
        self.tell()
        try:
            yield
        except NbfallbackError as error:
            self.tell(str(error))

    def handler(self, action: Callable[[], object]) -> Callable[..., None]:
        """A control's callback, which acts and then redraws. It ignores the changes that `draw` itself makes."""

        def handle(*_: object) -> None:
            with self.lock:
                if self._is_drawing:
                    return
                with self.showing_errors():
                    try:
                        action()
                    finally:
                        self.redraw()

        return handle

    def _reporting_problems(self, refresh: Refresh) -> Refresh:
        """A refresh can fail for a while, as when a database restarts. The panel says so until a round succeeds."""

        def work() -> None:
            try:
                refresh.work()
                self._problems.pop(refresh, None)
            except NbfallbackError as error:
                self._problems[refresh] = str(error)
            self._problem_notice.value = _callout(next(iter(self._problems.values()), ""), RED)

        return replace(refresh, work=work)

    def _snapshot_bundle(self) -> Bundle:
        with self.lock:
            bundle = self.snapshot()
        return {**bundle, "text/html": str(macros(PANEL).behind_panel(Markup(bundle["text/html"])))}

    def _save_snapshot(self) -> None:
        bundle = self._snapshot_bundle()
        if bundle != self._saved:
            self._saved = bundle
            self._snapshot_slot.show(bundle)


def _callout(text: str, colour: str) -> str:
    return str(macros(CARD).callout(colour, excerpt(text, 2000))) if text else ""
