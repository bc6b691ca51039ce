"""Keeping the figures of a run in the background apart from those of the cell that is running.

pyplot has one list of open figures for the whole process. A tool would draw on the running cell's current figure, and
whichever cell ended next would show the result. So such a run gets a list of its own.
"""

import sys
from collections import OrderedDict
from contextvars import ContextVar
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_own_figures: ContextVar[OrderedDict[int, Any]] = ContextVar("own_figures")


class _OpenFigures:
    """Stands in for the class attribute in which pyplot keeps that list."""

    def __init__(self, shared: OrderedDict[int, Any]) -> None:
        self._shared = shared

    def __get__(self, *_: object) -> OrderedDict[int, Any]:
        return _own_figures.get(self._shared)


def keep_apart() -> None:
    """From now on, in this context and in its copies."""
    _own_figures.set(OrderedDict())


def before_tool() -> None:
    """matplotlib is imported here because the tool may import it and plot in the same breath."""
    if find_spec("matplotlib"):
        registry = import_module("matplotlib._pylab_helpers").Gcf
        if not isinstance(vars(registry)["figs"], _OpenFigures):
            registry.figs = _OpenFigures(registry.figs)


def after_tool() -> None:
    """Show and close what the tool has drawn, as the end of a cell would."""
    if _own_figures.get(None) and "inline" in sys.modules["matplotlib"].get_backend():
        sys.modules["matplotlib.pyplot"].show(close=True)
