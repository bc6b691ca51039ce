"""What a run or a batch shows in its cell: static output that is true whenever it is saved, and a widget below it.

A page that is reloaded can no longer be sent updates to an output, but it does get its widgets back. So when the
widget finds itself on a second page, it shows the static output's present content too, and hides the outdated one.
"""

import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from IPython.core.getipython import get_ipython

from nbfallback.notebook import clicks, widgets
from nbfallback.notebook.widgets import Refresh, RefreshThread, Slot, Widget, close, column, make, styled_column
from nbfallback.render import Bundle
from nbfallback.render.templates import CELL, macros

SAVE_SECONDS = 5.0
"""Between updates of the static output that stands behind a live view."""


class _Frame:
    """A cell's outermost widget. It stays the same while its content changes, because a saved notebook names it."""

    def __init__(self, page: str, on_views_changed: Callable[[], None]) -> None:
        self.is_on_a_new_page = False
        self._page, self._on_views_changed = page, on_views_changed
        self._times_shown = 0
        self._copy = make("HTMLMath", "html")
        self._content = column()
        self._errors = column(classes="errors")
        self.root = styled_column(self._copy, self._content, self._errors, classes="cell frame")
        self.root.observe(self._count_views, "_view_count")
        self.root.set_trait("_view_count", 0)  # The front end keeps this count once it is a number.

    @property
    def is_on_screen(self) -> bool:
        return bool(self.root.get_state("_view_count")["_view_count"])

    def _count_views(self, change: Any) -> None:
        if change.old is None:
            return
        if change.new > change.old:
            self._times_shown += 1
            self.is_on_a_new_page |= self._times_shown > 1 or page_of(widgets.current_request()) != self._page
        self._on_views_changed()

    def draw(self, static_html: str, content: Widget, is_live_view: bool) -> None:
        shows_copy = self.is_on_a_new_page and bool(static_html) and not is_live_view
        self._copy.value = static_html if shows_copy else ""
        self._content.children = [content] if content else []
        if shows_copy or is_live_view:
            self.root.add_class("nbf-covers")
        else:
            self.root.remove_class("nbf-covers")

    def add_error_output(self) -> Widget:
        self._errors.children = [make("Output")]
        return self._errors.children[0]

    def drop_error(self) -> None:
        captured, self._errors.children = self._errors.children, []
        for output in captured:
            close(output)


def page_of(request: dict[str, Any]) -> str:
    return str(request.get("header", {}).get("session", ""))


class CellOutput:
    """Make it while its cell runs. After `reserve`, any thread may change it at any time."""

    def __init__(self) -> None:
        self.has_widgets = widgets.shows_widgets()
        self.request = widgets.current_request()
        self.cell_id: str | None = self.request.get("metadata", {}).get("cellId")
        """Given by the front ends whose page can be reloaded, JupyterLab and Notebook 7 among them."""
        self._lock = threading.RLock()
        self._slots: tuple[Slot, Slot] | None = None
        self._frame: _Frame | None = None
        self._is_in_use = False
        """Whether the frame is in its slot."""
        self._html = ""
        self._content: Widget = None
        self._is_live_view = False

    def reserve(self, first: Bundle | None = None) -> tuple[Slot, Slot]:
        """There are two outputs even without widgets, so that nbval sees as many as a user has saved."""
        if self._slots is None:
            self._slots = (Slot(first) if first else Slot()), Slot()
        return self._slots

    def show(self, bundle: Bundle | None, content: Widget = None, *, is_live_view: bool = False) -> None:
        """Set the static output, and the widget that goes below it. A live view goes in its place."""
        with self._lock:
            self._html = bundle["text/html"] if bundle else ""
            self._content, self._is_live_view = content, is_live_view
            needs_frame = content is not None or (self.has_widgets and self.cell_id is not None)
            self._show_static(bundle, before_widget=needs_frame)
            if needs_frame:
                self._show_frame()
            else:
                self._withdraw_frame()

    def finish(self, bundle: Bundle | None) -> None:
        """Set the static output, and leave no widget, unless a page that was reloaded depends on it."""
        with self._lock:
            self._html = bundle["text/html"] if bundle else ""
            self._content, self._is_live_view = None, False
            self._show_static(bundle, before_widget=False)
            self._withdraw_frame()

    def remove_buttons(self) -> None:
        with self._lock:
            if not self._is_live_view:
                self._content = None
                self._draw_frame()

    def discard(self) -> None:
        """The cell's outputs are gone."""
        with self._lock:
            if self._frame:
                close(self._frame.root)
            self._frame = None  # Only now, so that a second call can finish what an interrupt broke off.

    def keep_error_in_widget(self) -> None:
        """Have the error that is about to end the cell shown in the widget.

        An error in the cell's own output could never be removed, and a click may yet take the run to its answer.
        """
        code = self.request.get("content", {}).get("code", "").strip()
        is_whole_cell = code.startswith("%%agent") or (code.startswith("%agent") and "\n" not in code)
        if not (self._frame and self._is_in_use and self.cell_id and is_whole_cell):
            return
        shell: Any = get_ipython()
        output = self._frame.add_error_output()
        output.msg_id = self.request["header"]["msg_id"]  # It now takes in whatever the cell shows.

        def release() -> None:
            shell.events.unregister("post_execute", release)
            output.msg_id = ""

        # It goes first, or the figures that matplotlib shows at the end of the cell would be taken in too.
        shell.events.callbacks["post_execute"].insert(0, release)

    def drop_error(self) -> None:
        with self._lock:
            if self._frame:
                self._frame.drop_error()

    def _show_static(self, bundle: Bundle | None, before_widget: bool) -> None:
        if bundle is None:
            if self._slots:
                self._slots[0].clear()
            return
        if before_widget:
            bundle = {**bundle, "text/html": bundle["text/html"] + str(macros(CELL).hide_lost_widget())}
        if self._slots:
            self._slots[0].show(bundle)
        else:
            self.reserve(bundle)

    def _show_frame(self) -> None:
        if self._frame and not (self._is_in_use or self._frame.is_on_a_new_page):
            self.discard()  # Shown a second time, it would take itself to be on a new page.
        self._frame = self._frame or _Frame(page_of(self.request), self._on_views_changed)
        self._draw_frame()
        if not self._is_in_use:
            self._is_in_use = True
            self.reserve()[1].show(self._frame.root)

    def _withdraw_frame(self) -> None:
        if self._frame is None:
            return
        self.reserve()[1].clear()
        self._is_in_use = False
        if self.cell_id:
            self._frame.drop_error()
            self._draw_frame()
            clicks.when_free(self._on_views_changed)  # A kernel that is busy has not heard who shows the frame.
        else:
            self.discard()

    def _draw_frame(self) -> None:
        if self._frame:
            self._frame.draw(self._html, self._content, self._is_live_view)

    def _on_views_changed(self) -> None:
        with self._lock:
            if self._frame and not (self._is_in_use or self._frame.is_on_screen):
                self.discard()
            self._draw_frame()


class LiveView(Protocol):
    root: Widget

    def draw(self) -> None: ...

    def summary(self) -> Bundle:
        """What a notebook that is saved meanwhile holds in the view's place. It must stay true for ever."""


class LiveOutput:
    """Keeps a live view drawn in a cell, from `start` until `stop`. Work that ends within one frame is never shown."""

    def __init__(self, output: CellOutput, make_view: Callable[[], LiveView], refresh_every: float, first_after: float):
        self._output, self._make_view = output, make_view
        self._view: LiveView | None = None
        self._saved: Bundle | None = None
        self._saved_at = 0.0
        self._thread = RefreshThread(Refresh(self._draw, every=refresh_every, first_after=first_after))

    def start(self) -> None:
        self._output.reserve()
        self._output.drop_error()
        self._thread.start()

    def stop(self) -> None:
        """The view stays as it is until the output is given other content, so that the cell is never blank."""
        self._thread.stop()

    def close(self) -> None:
        if self._view:
            close(self._view.root)

    def _draw(self) -> None:
        self._view = self._view or self._make_view()
        self._view.draw()
        if self._saved is None or time.monotonic() > self._saved_at + SAVE_SECONDS:
            summary, self._saved_at = self._view.summary(), time.monotonic()
            if summary != self._saved:
                self._saved = summary
                self._output.show(summary, self._view.root, is_live_view=True)
