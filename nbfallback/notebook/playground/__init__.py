"""`%agent playground`: an outage board over the real runner, a journal of its own, and real worker processes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbfallback.notebook.playground.opening import Playground as Playground
    from nbfallback.notebook.playground.opening import show as show

__all__ = ["Playground", "show"]


def __getattr__(name: str) -> Any:
    # Loaded on first use: a worker imports this package too, and has no need of IPython or the server.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.opening"), name)
