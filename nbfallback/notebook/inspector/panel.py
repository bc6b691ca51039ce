"""What the inspector and the playground share: a live panel in a cell, with a static snapshot behind it.

- The snapshot is an output of its own, kept up to date, so a saved notebook needs no widget state.
- One thread a panel does its chores, and rests in proportion to what each one cost.
- Closing a panel ends its thread and closes each of its widgets. A panel that is shown closes the one whose
  place it takes, and the oldest past `MOST_OPEN`.
"""

import contextvars
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, TypeVar

import ipywidgets as widgets

from nbfallback.errors import NbfallbackError
from nbfallback.notebook.inspector.parts import Bundle
from nbfallback.notebook.widgets import Slot, close
from nbfallback.render import style

W = TypeVar("W", bound=widgets.DOMWidget)
MOST_OPEN = 4
# In a trusted notebook that is opened again, this hides the error that stands where the widget was.
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ .jp-OutputArea-child .nbf-snapshot):not(:has(.nbf-desk)){display:none}</style>"
)
_open: dict[Hashable, "Panel"] = {}


@dataclass
class Chore:
    work: Callable[[], None]
    every: float
    rest: float = 30
    """It waits at least this many times as long as it took."""
    due: float = 0.0
    problem: str = ""


class Panel(ABC):
    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held while the panel's state or widgets change."""
        self.root: widgets.Box
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._slot: Slot
        self._snapshot: Slot
        self._saved: Bundle = {}
        self.notice = html()
        """What came of the last click. A panel puts it near its buttons."""
        self._trouble = html()

    @abstractmethod
    def snapshot(self) -> Bundle: ...

    @abstractmethod
    def chores(self) -> list[Chore]: ...

    def assemble(self, head: list[widgets.Widget], *body: widgets.Widget) -> None:
        sheet = html(f"<style>{files(__package__).joinpath('panel.css').read_text('utf-8')}</style>", "off")
        closer = button("Close", self.dismiss, "quiet", tooltip="Stop, and leave a snapshot")
        top = row(*head, closer, classes="bar head ruled")
        self.root = column(sheet, top, self._trouble, *body, classes="desk")

    def show(self, place: Hashable) -> None:
        for earlier in [_open.get(place), *list(_open.values())[: 1 - MOST_OPEN]]:
            if earlier:
                earlier.close()
        _open[place] = self
        self._saved = self._bundle()
        self._slot = Slot()
        self._snapshot = Slot(self._saved)
        self._slot.show(self.root)
        # With this cell's context, so that what the thread sends is addressed to this cell.
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=[self._work], name="nbfallback-panel", daemon=True)
        self._thread.start()

    def dismiss(self) -> None:
        """What the Close button does."""
        self.close()

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        for place in [place for place, panel in _open.items() if panel is self]:
            del _open[place]
        if self._thread:
            self._thread.join()
            self._save()
            self._slot.clear()
        close(self.root)

    def tell(self, text: str = "", colour: str = style.RED) -> None:
        self.notice.value = style.callout(colour, style.clip(text, 2000)) if text else ""

    def guarded(self, action: Callable[[], object]) -> Callable[..., None]:
        """A widget's callback. The kernel would send its error to a log that nobody reads."""

        def callback(*_: object) -> None:
            self.tell()
            try:
                action()
            except NbfallbackError as error:
                self.tell(str(error))

        return callback

    def _bundle(self) -> Bundle:
        with self.lock:
            bundle = self.snapshot()
        return {**bundle, "text/html": f'<div class="nbf-snapshot">{_HIDE_DEAD_WIDGET}{bundle["text/html"]}</div>'}

    def _save(self) -> None:
        if (bundle := self._bundle()) != self._saved:
            self._saved = bundle
            self._snapshot.show(bundle)

    def _work(self) -> None:
        chores = [*self.chores(), Chore(self._save, 1.0, rest=10)]
        for chore in chores:
            chore.due += time.monotonic() + chore.every
        while not self._closed.wait(min(chore.due for chore in chores) - time.monotonic()):
            chore = min(chores, key=lambda chore: chore.due)
            with self.lock:
                began, chore.problem = time.monotonic(), ""
                try:
                    chore.work()
                except NbfallbackError as error:  # a server that is restarting, say: the next round tries again
                    chore.problem = style.clip(str(error), 2000)
                ended = time.monotonic()
            chore.due = ended + max(chore.every, min(chore.rest * (ended - began), 20))
            problem = next((chore.problem for chore in chores if chore.problem), "")
            self._trouble.value = problem and style.callout(style.RED, problem)


def make(kind: Callable[..., W], classes: str = "", **traits: Any) -> W:
    return kind(_dom_classes=[f"nbf-{name}" for name in classes.split()], **traits)


def html(value: str = "", classes: str = "") -> widgets.HTML:
    """`value` is trusted, so outside text reaches it through the card's helpers, which escape."""
    return make(widgets.HTML, classes, value=value)


def row(*children: widgets.Widget, classes: str = "bar") -> widgets.HBox:
    return make(widgets.HBox, classes, children=children)


def column(*children: widgets.Widget, classes: str = "") -> widgets.VBox:
    return make(widgets.VBox, classes, children=children)


def button(label: str, action: Callable[[], object], classes: str = "", **traits: Any) -> widgets.Button:
    made = make(widgets.Button, classes, description=label, **traits)
    made.on_click(lambda _: action())
    return made


def reveal(widget: widgets.DOMWidget, shown: object) -> None:
    (widget.remove_class if shown else widget.add_class)("nbf-off")
