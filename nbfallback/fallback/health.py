"""What the rows of a batch have learned about the health of its candidates. It lasts for one call of `map`.

- A candidate that fails several times in a row is skipped, but for one probe at ever longer intervals.
- A retry hint holds for every row: the candidate is skipped, or waited for if no other will do.
- One success ends a cool-down. Nothing is skipped unless a later candidate seems well.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nbfallback.clock import monotonic
from nbfallback.fallback.policy import LONGEST_HINT, OUTAGES
from nbfallback.messages import Attempt

FAILURES_TO_COOL = 8
"""Enough that a candidate which refuses one request in three is hardly ever taken for dead."""
FIRST_COOL_DOWN, LONGEST_COOL_DOWN = 1.0, 60.0
_NOT_THE_ROWS_FAULT = OUTAGES | {"auth", "not_found"}


@dataclass(slots=True)
class _Health:
    failures: int = 0
    cool_down: float = FIRST_COOL_DOWN
    probe_at: float = 0.0
    hinted_until: float = 0.0

    @property
    def is_down(self) -> bool:
        return self.failures >= FAILURES_TO_COOL


class CircuitBreaker:
    def __init__(self, labels: Sequence[str], down: Iterable[str] = ()) -> None:
        self._labels = labels
        self._health = {label: _Health() for label in labels}
        for label in down:
            self._health[label] = _Health(FAILURES_TO_COOL, probe_at=monotonic() + LONGEST_COOL_DOWN)

    def observe(self, attempt: Attempt) -> None:
        health = self._health.get(attempt.model)
        if health is None:  # The run was repinned to a model outside the chain.
            return
        if attempt.outcome == "ok":
            health.failures, health.cool_down = 0, FIRST_COOL_DOWN
        elif attempt.outcome in _NOT_THE_ROWS_FAULT:
            health.failures += 1
            if health.failures == FAILURES_TO_COOL:
                health.probe_at = monotonic() + health.cool_down
            if attempt.retry_after:
                health.hinted_until = max(health.hinted_until, monotonic() + min(attempt.retry_after, LONGEST_HINT))

    def skips(self, label: str) -> bool:
        """Whether the request that is about to be made should pass this candidate by. If not, it may be the probe."""
        health, now = self._health[label], monotonic()
        if self._is_well(label, now):
            return False
        if not any(self._is_well(later, now) for later in self._labels[self._labels.index(label) + 1 :]):
            return health.hinted_until > now
        if max(health.probe_at, health.hinted_until) > now:
            return True
        health.cool_down = min(health.cool_down * 2, LONGEST_COOL_DOWN)
        health.probe_at = now + health.cool_down
        return False

    def wait(self, pin: str | None) -> float:
        """Seconds until a run, which may be pinned, has a candidate that has not asked to be left alone."""
        allowed = [health for label, health in self._health.items() if pin in (None, label)]
        working = [health for health in allowed if not health.is_down]
        return min((health.hinted_until for health in working or allowed), default=0.0) - monotonic()

    def cooling(self) -> tuple[str, ...]:
        now = monotonic()
        return tuple(label for label in self._labels if not self._is_well(label, now))

    def _is_well(self, label: str, now: float) -> bool:
        health = self._health[label]
        return not health.is_down and health.hinted_until <= now
