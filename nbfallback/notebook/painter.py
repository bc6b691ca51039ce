"""Shows a run's progress from a thread of its own, since the cell's thread may be busy with a tool.

That thread makes and closes the widgets, so an interrupt can't leave one half made. A run that replays, or
ends within a blink, gets none.
"""

import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from nbfallback.notebook.feed import Feed
from nbfallback.notebook.threads import in_thread
from nbfallback.notebook.widgets import Slot
from nbfallback.render.style import one_line

FRAME_SECONDS = 0.04
"""JupyterLab drops messages past 1,000 a second, so deltas are never sent one by one."""


class StatusLine:
    """A terminal's live view: one line, wiped at the end."""

    def __init__(self, feed: Feed) -> None:
        self._feed, self._line = feed, ""

    def paint(self) -> None:
        feed, width = self._feed, shutil.get_terminal_size().columns - 2
        status = f"● {' '.join(feed.doing())}"
        tail = "".join(feed.text[-width:])[-max(width - len(status) - 2, 1) :]
        self._write("" if feed.running_tools() else one_line(f"{status}: {tail}" if tail else status, width))

    def close(self) -> None:
        self._write("")

    def _write(self, line: str) -> None:
        if line != self._line:
            self._line = line
            print(f"\r\x1b[K\x1b[?7l{line}\x1b[?7h\r", end="", flush=True)  # unwrapped: a character may be wide


class Painter:
    def __init__(
        self, feed: Feed, slot: Slot, widgets: bool, as_markdown: bool, on_stop: Callable[[], None] | None
    ) -> None:
        self._feed, self._slot, self._widgets = feed, slot, widgets
        self._as_markdown, self._on_stop = as_markdown, on_stop
        self._stopping = False
        self._wake: SimpleQueue[None] = SimpleQueue()  # unlike an Event, it is safe to interrupt
        self._painting = threading.Lock()

    def start(self) -> None:
        if self._widgets or (sys.stdout.isatty() and not self._on_stop):
            in_thread(self._run)

    def stop(self) -> None:
        """Returns once the view has left its slot."""
        self._stopping = True
        self._wake.put(None)
        with self._painting:
            pass

    def _next_frame(self) -> bool:
        with suppress(Empty):
            self._wake.get(timeout=FRAME_SECONDS)
        return not self._stopping

    def _run(self) -> None:
        with self._painting:
            if self._next_frame():
                self._animate()

    def _animate(self) -> None:
        from nbfallback.notebook.live import LiveView

        view = LiveView(self._feed, self._on_stop, self._as_markdown) if self._widgets else StatusLine(self._feed)
        try:
            view.paint()
            if isinstance(view, LiveView):
                self._slot.show(view.widget)
            while self._next_frame():
                view.paint()
        finally:
            self._slot.clear()
            view.close()
