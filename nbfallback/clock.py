"""The clock that times health checks, heartbeats and a batch's patience. A test can move it, and need not wait."""

import time

LONGEST_NAP = 0.1
"""Whoever waits on this clock looks at it this often, and so notices when it has been moved."""

_ahead = 0.0


def monotonic() -> float:
    """Seconds, for durations within this process."""
    return time.monotonic() + _ahead


def wall() -> float:
    """Seconds since 1970, for times that other processes read."""
    return time.time() + _ahead


def advance(seconds: float) -> None:
    global _ahead
    _ahead += seconds
