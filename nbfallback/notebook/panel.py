"""What the inspector and the outage board have in common."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar

from markupsafe import Markup

from nbfallback.errors import NbfallbackError
from nbfallback.notebook.cell_output import page_of
from nbfallback.notebook.styles import style_sheet
from nbfallback.notebook.widgets import (
    Refresh,
    RefreshThread,
    Slot,
    Widget,
    button,
    close,
    current_request,
    html,
    make,
    row,
    styled_column,
)
from nbfallback.render import Bundle
from nbfallback.render.style import RED, excerpt
from nbfallback.render.templates import CARD, PANEL, macros
from nbfallback.render.view import as_of

MOST_OPEN_PANELS = 4


class Panel(ABC):
    """A view with controls that stays open after its cell has ended: the inspector, or the outage board.

    Its static snapshot is an output of its own and is kept up to date, so a saved notebook needs no widget state.
    It is dated, because a page that has been loaded anew hears of no more updates to its outputs.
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
        self._page = ""
        self._keeps_root = False

    @abstractmethod
    def draw(self) -> None:
        """Make every widget agree with the panel's state. Call it through `redraw`."""

    @abstractmethod
    def snapshot(self) -> Bundle: ...

    @abstractmethod
    def refreshes(self) -> list[Refresh]: ...

    def assemble(self, head: list[Widget], *body: Widget, classes: str) -> None:
        close_button = button("Close", self._press_close, "quiet", tooltip="Stop, and leave a snapshot")
        top = row(*head, close_button, classes="bar head ruled")
        styles = html(style_sheet("panel.css"), "off")
        self.root = styled_column(styles, top, self._problem_notice, *body, classes=f"panel {classes}")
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
        self._place, self._page = place, page_of(current_request())
        self._open_panels[place] = self
        with self.lock:
            self._saved = self.snapshot()
        self._slot = Slot()
        self._snapshot_slot = Slot(_behind_panel(self._saved))
        self._slot.show(self.root)
        refreshes = [*self.refreshes(), Refresh(self._save_snapshot, every=1.0, slowdown=10)]
        self._thread = RefreshThread(*map(self._reporting_problems, refreshes), lock=self.lock)
        self._thread.start()

    def _press_close(self) -> None:
        # A page that has been loaded anew has an old snapshot, so there the last one is shown in the panel's place.
        self._keeps_root = page_of(current_request()) != self._page
        self.dismiss()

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
        if self._keeps_root:
            styles, controls = self.root.children[:2], self.root.children[2:]
            self.root.children = [*styles, make("HTMLMath", "html", value=dated(self._saved)["text/html"])]
            self.root.add_class("nbf-closed")
            for control in controls:
                close(control)
        else:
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

    def _save_snapshot(self) -> None:
        with self.lock:
            snapshot = self.snapshot()
        if snapshot != self._saved:
            self._saved = snapshot
            self._snapshot_slot.show(_behind_panel(snapshot))


def dated(snapshot: Bundle) -> Bundle:
    line = f"{as_of(time.time())} Run the cell again for the present state."
    page = macros(PANEL).dated(Markup(snapshot["text/html"]), line)
    return {"text/plain": f"{snapshot['text/plain']}\n{line}", "text/html": str(page)}


def _behind_panel(snapshot: Bundle) -> Bundle:
    bundle = dated(snapshot)
    return {**bundle, "text/html": str(macros(PANEL).behind_panel(Markup(bundle["text/html"])))}


def _callout(text: str, colour: str) -> str:
    return str(macros(CARD).callout(colour, excerpt(text, 2000))) if text else ""
