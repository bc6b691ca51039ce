"""Made-up models and outages, for teaching and tests. One script drives `sim/` and the loopback server."""

from typing import TYPE_CHECKING, Any

from nbfallback.simulator.faults import fail, inject
from nbfallback.simulator.limits import RateLimit
from nbfallback.simulator.model import simulate
from nbfallback.simulator.script import call, think

if TYPE_CHECKING:
    from nbfallback.simulator.server import serve

__all__ = ["RateLimit", "call", "fail", "inject", "serve", "simulate", "think"]


def __getattr__(name: str) -> Any:
    if name != "serve":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nbfallback.simulator.server import serve

    return serve
