"""How far a batch has come, counted in rows."""

from collections import Counter, deque
from collections.abc import Sequence
from time import monotonic

from nbfallback.batch.outcome import Outcome
from nbfallback.messages import Value

RATE_WINDOW = 30.0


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
        self._wins = Counter(dict.fromkeys(labels, 0))
        self._cost: float | None = 0.0
        self._simulated = False
        self._marks: deque[tuple[float, int]] = deque()

    @property
    def has_answers(self) -> bool:
        return any(self._wins.values())

    def count(self, outcome: Outcome, rows: int) -> None:
        if outcome.status in ("done", "failed", "paused"):
            self._rows["replayed" if outcome.replayed else outcome.status] += rows
        if outcome.status == "done" and outcome.model:
            self._wins[outcome.model] += rows
        self._simulated = self._simulated or outcome.simulated

    def charge(self, cost: float | None) -> None:
        self._cost = None if cost is None or self._cost is None else self._cost + cost

    def mark(self) -> None:
        """Take a reading for the rate."""
        now = monotonic()
        self._marks.append((now, self._rows.total()))
        while self._marks[0][0] < now - RATE_WINDOW:
            self._marks.popleft()

    def progress(self) -> BatchProgress:
        rows, now = self._rows, monotonic()
        since, before = self._marks[0] if self._marks else (now, rows.total())
        rate = (rows.total() - before) / (now - since) if rows.total() > before and now > since else None
        counts = rows["done"], rows["replayed"], rows["failed"], rows["paused"]
        wins = dict(self._wins)
        return BatchProgress(self._total, *counts, self._cost, wins, now - self._began, rate, self._simulated)
