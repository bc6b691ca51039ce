"""Widgets as extras: they appear in a blank output, only where someone can use them, and leave nothing behind."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.resources import files
from typing import Any
from uuid import uuid4

from IPython.core.getipython import get_ipython
from IPython.display import publish_display_data

BLANK = {"text/plain": ""}
HIDE_LOST_WIDGET = (
    '<style class="nbf-lost">.jp-OutputArea-child:has(.nbf-lost) + * .jp-OutputArea-output:not(:has(*)) '
    "{display:none}</style>"
)
"""Ends an output that a widget follows. Reopened with another kernel, that would read "model not found"."""
HIDE_PAUSE_ERROR = (
    '<style class="nbf-gone-on">.jp-OutputArea-child:has(.nbf-gone-on) + * + *:has([data-mime-type*=stderr]) '
    "{display:none}</style>"
)
"""Ends a card that a button has carried on. The error that ended its cell can't be updated, only hidden."""
_publish: Callable[..., None] = publish_display_data


def in_kernel() -> bool:
    return hasattr(get_ipython(), "kernel")


def shows_widgets() -> bool:
    """nbclient and nbval take no input, and neither can they click."""
    if not in_kernel():
        return False
    shell: Any = get_ipython()
    configured = getattr(shell.magics_manager.registry.get("AgentMagics"), "widgets", None)
    return bool(
        (shell.get_parent() or {}).get("content", {}).get("allow_stdin", True) if configured is None else configured
    )


def note_cell() -> Callable[[], object]:
    """A function for a click's handler to call, so that what it prints goes to the cell that is running now."""
    shell: Any = get_ipython()
    return partial(shell.set_parent, shell.get_parent()) if in_kernel() else lambda: None


class Slot:
    """An output that any thread can change later, in the cell that made it.

    nbval compares an output as first shown with the output as saved, so a slot that starts blank must end blank.
    """

    def __init__(self, bundle: Mapping[str, Any] = BLANK) -> None:
        self._id = uuid4().hex if in_kernel() else None
        self._publish(bundle, update=False)

    def show(self, content: Any) -> None:
        """A widget or a MIME bundle. A terminal can't change an output, so it gets a new one."""
        if not isinstance(content, Mapping):
            view = {"model_id": content.model_id, "version_major": 2, "version_minor": 0}
            content = {**BLANK, "application/vnd.jupyter.widget-view+json": view}
        self._publish(content, update=True)

    def _publish(self, bundle: Mapping[str, Any], update: bool) -> None:
        self._blank = bundle is BLANK
        options = {"transient": {"display_id": self._id}, "update": update} if self._id else {}
        if self._id or not self._blank:
            _publish(dict(bundle), **options)

    def clear(self) -> None:
        if not self._blank:
            self.show(BLANK)


def close(widget: Any) -> None:
    """Close a widget with its children, and the layouts and styles that ipywidgets would leave open."""
    parts = [*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)]
    widget.close()
    for part in filter(None, parts):
        close(part)


def html(markup: str = "", *classes: str) -> Any:
    from ipywidgets import HTML

    return HTML(str(markup), _dom_classes=("nbf-html", *classes))


def box(*children: Any, classes: tuple[str, ...] = ()) -> Any:
    from ipywidgets import VBox

    return VBox(children, _dom_classes=classes)


def panel(*children: Any, classes: tuple[str, ...] = ()) -> Any:
    """A box that brings the style sheet for the widgets in it."""
    return box(html(_style_sheet(), "nbf-hidden"), *children, classes=("nbf-panel", *classes))


def button(label: str, on_click: Callable[[], object], primary: bool = False) -> Any:
    from ipywidgets import Button

    made = Button(description=label, _dom_classes=("nbf-button", *["nbf-primary"] * primary))
    made.on_click(lambda _: on_click())
    return made


@cache
def _style_sheet() -> str:
    return f"<style>{files(__package__).joinpath('widgets.css').read_text('utf-8')}</style>"
