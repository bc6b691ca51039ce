"""How far a batch has come, counted in rows."""

from collections import Counter, deque
from collections.abc import Sequence

from nbfallback.batch.executor import RowOutcome
from nbfallback.clock import monotonic
from nbfallback.messages import Value

RATE_WINDOW = 120.0
"""Long enough to take in the pauses of a limit for a minute."""


class BatchProgress(Value, frozen=True):
    total: int
    done: int
    """Answered by this call."""
    replayed: int
    """Answered from the journal."""
    failed: int
    paused: int
    cost: float | None
    """US dollars that these rows have cost, in this call and before. None if unknown."""
    wins: dict[str, int]
    """Answered rows by candidate."""
    seconds: float
    rate: float | None
    """Rows a second of late, not counting those that were looked up at the start."""
    simulated: bool = False
    cooling: tuple[str, ...] = ()
    """The candidates that rows are passing by, because they are down."""
    waiting: tuple[str, ...] = ()
    """A sentence for each candidate that rows are waiting for or passing by, with the reason and the time left."""
    busy: int = 0
    """Runs that another worker has, and that are being waited for."""
    stopping: bool = False
    notes: tuple[str, ...] = ()

    @property
    def left(self) -> int:
        return self.total - self.done - self.replayed - self.failed - self.paused

    @property
    def seconds_left(self) -> float | None:
        return self.left / self.rate if self.rate else None


class ProgressCounter:
    def __init__(self, total: int, labels: Sequence[str]) -> None:
        self._total = total
        self._began = monotonic()
        self._rows: Counter[str] = Counter()
        self.wins = Counter(dict.fromkeys(labels, 0))
        self.replayed_writes = 0
        """Rows whose effect is one that an earlier call had."""
        self._simulated = False
        self._readings: deque[tuple[float, int]] = deque()

    @property
    def has_answers(self) -> bool:
        return any(self.wins.values())

    @property
    def has_new_answers(self) -> bool:
        return self._rows["done"] > 0

    def count(self, outcome: RowOutcome, rows: int) -> None:
        if outcome.status == "done":
            self._rows["replayed" if outcome.replayed else "done"] += rows
            self.wins[outcome.model or ""] += rows
        elif outcome.status in ("failed", "paused"):
            self._rows[outcome.status] += rows
        if outcome.replayed and outcome.wrote:
            self.replayed_writes += rows
        self._simulated |= outcome.simulated

    def take_reading(self) -> None:
        """The rate is measured from the oldest reading that is still recent."""
        now = monotonic()
        self._readings.append((now, self._rows.total()))
        while self._readings[0][0] < now - RATE_WINDOW:
            self._readings.popleft()

    def progress(self, cost: float | None, pause: float) -> BatchProgress:
        """`pause` is how long the rows must still wait for a model."""
        rows, now = self._rows, monotonic()
        since, before = self._readings[0] if self._readings else (now, rows.total())
        # Until a pause has been sat through, the rate says nothing of how long the rest will take.
        is_measured = rows.total() > before and now - since > max(pause, 0) and (pause < 5 or now - self._began > 60)
        rate = (rows.total() - before) / (now - since) if is_measured else None
        return BatchProgress(
            total=self._total,
            done=rows["done"],
            replayed=rows["replayed"],
            failed=rows["failed"],
            paused=rows["paused"],
            cost=cost,
            wins=dict(self.wins),
            seconds=now - self._began,
            rate=rate,
            simulated=self._simulated,
        )
