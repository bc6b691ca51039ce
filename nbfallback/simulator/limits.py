"""Rate limits for a simulated model, kept as providers keep them and reported in each vendor's headers."""

import math
import threading
from datetime import UTC, datetime
from typing import Literal, NamedTuple, get_args

from nbfallback import clock
from nbfallback.errors import UsageError, require_choice, require_number
from nbfallback.messages import Value

Window = Literal["bucket", "fixed"]
HeaderStyle = Literal["none", "retry-after", "openai", "anthropic", "openrouter"]
LIMIT_OPTIONS = ("requests", "tokens", "per", "window", "headers")
WORD_OPTIONS = ("window", "headers")


class RateLimit(Value, frozen=True):
    """So many requests and tokens every `per` seconds."""

    requests: float | None = None
    tokens: float | None = None
    per: float = 60.0
    window: Window = "bucket"
    """A bucket refills all the time. A fixed window gives back the whole limit at the end of each period."""
    headers: HeaderStyle = "none"

    def __post_init__(self) -> None:
        if self.requests is None and self.tokens is None:
            raise UsageError("A rate limit needs `requests` or `tokens`, as in sim/ok:requests=20:per=1.")
        for name in ("requests", "tokens"):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), 1)
        require_number("per", self.per, 0.001)
        require_choice("window", self.window, get_args(Window))
        require_choice("headers", self.headers, get_args(HeaderStyle))


class Verdict(NamedTuple):
    admitted: bool
    headers: dict[str, str]
    retry_after: float | None = None


class RateLimiter:
    def __init__(self, limit: RateLimit) -> None:
        self.limit = limit
        sizes = {"requests": limit.requests, "tokens": limit.tokens}
        self._sizes = {unit: size for unit, size in sizes.items() if size}
        self._left = dict(self._sizes)
        self._filled_at: float | None = None
        """The periods of a fixed window are counted from the first request."""

    def admit(self, tokens: int, now: float) -> Verdict:
        wanted = {"requests": 1, "tokens": tokens}
        with _lock:
            self._refill(now)
            short = [unit for unit, left in self._left.items() if left < wanted[unit]]
            if not short:
                self._left = {unit: left - wanted[unit] for unit, left in self._left.items()}
                return Verdict(True, self._headers(now))
            wait = max(self._seconds_until(unit, wanted[unit], now) for unit in short)
            hints = {"openai": wait, "anthropic": math.ceil(wait), "retry-after": math.ceil(wait)}
            return Verdict(False, self._headers(now), hints.get(self.limit.headers))

    def _refill(self, now: float) -> None:
        if self._filled_at is None:
            self._filled_at = now
        periods = max(now - self._filled_at, 0) / self.limit.per
        if self.limit.window == "fixed":
            periods = math.floor(periods)
        self._filled_at += periods * self.limit.per
        self._left = {unit: min(self._left[unit] + periods * size, size) for unit, size in self._sizes.items()}

    def _seconds_until(self, unit: str, amount: float, now: float) -> float:
        assert self._filled_at is not None
        if self.limit.window == "fixed":
            return self._filled_at + self.limit.per - now
        return (amount - self._left[unit]) / self._sizes[unit] * self.limit.per

    def _headers(self, now: float) -> dict[str, str]:
        headers: dict[str, str] = {}
        for unit, size in self._sizes.items():
            seconds = self._seconds_until(unit, size, now)
            moment = clock.wall() + seconds
            if self.limit.headers == "openai":
                name, reset = f"x-ratelimit-{{}}-{unit}", f"{seconds:.3f}s"
            elif self.limit.headers == "anthropic":
                name = f"anthropic-ratelimit-{unit}-{{}}"
                reset = f"{datetime.fromtimestamp(math.ceil(moment), UTC):%Y-%m-%dT%H:%M:%SZ}"
            elif self.limit.headers == "openrouter" and unit == "requests":
                name, reset = "x-ratelimit-{}", str(math.ceil(moment * 1000))
            else:
                continue
            fields = {"limit": str(int(size)), "remaining": str(int(self._left[unit])), "reset": reset}
            headers |= {name.format(field): value for field, value in fields.items()}
        return headers


_lock = threading.Lock()
"""One for all limiters, so that a model can still be pickled."""
