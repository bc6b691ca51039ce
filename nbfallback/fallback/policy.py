"""From an error to a decision: whether another try could help, and how long to wait for it."""

import random
from collections.abc import Callable, Sequence

from nbfallback.errors import ErrorKind, ModelError
from nbfallback.messages import Attempt

OUTAGES = frozenset({"rate_limit", "quota", "overloaded", "server", "timeout", "network", "incomplete", "malformed"})
FIRST_WAIT = 0.5
LONGEST_BACKOFF = 8.0
LONGEST_HINT = 60.0

# With the shared generator, a notebook's `random.seed` would put all workers in step, and we would disturb its draws.
_jitter = random.SystemRandom()


def is_retryable(error: BaseException) -> bool:
    """Whether the provider is at fault, not the request or the key. The default for `fall_back_on`."""
    return isinstance(error, ModelError) and error.kind in OUTAGES


_TYPICAL_ERRORS: list[tuple[ErrorKind, int | None]] = [
    ("bad_request", 400), ("context_overflow", 400), ("filtered", 400), ("bad_request", 422),
    ("auth", 401), ("auth", 403), ("not_found", 404), ("quota", 402), ("quota", 429), ("rate_limit", 429),
    ("server", 500), ("server", 502), ("overloaded", 503), ("timeout", 504), ("overloaded", 529),
    ("timeout", None), ("network", None), ("incomplete", None), ("malformed", None),
]  # fmt: skip


def verdicts_of(test: Callable[[ModelError], bool]) -> list[str]:
    """Describe a `fall_back_on` function, for a run's id, by what it says of typical errors. Its code is not stable."""
    verdicts = []
    for kind, status in _TYPICAL_ERRORS:
        try:
            if test(ModelError("", kind=kind, http_status=status, model="")):
                verdicts.append(f"{kind}:{status}")
        except Exception:  # It wanted a field that only a real error has.
            verdicts.append("?")
    return verdicts


def retry_wait(retry: int, failures: Sequence[Attempt]) -> float:
    """Seconds before retry number `retry`: until the first of the failed candidates is worth asking again."""
    backoff = min(FIRST_WAIT * 2.0 ** min(retry - 1, 16), LONGEST_BACKOFF)
    hints = [failure.retry_after or 0.0 for failure in failures if failure.outcome in OUTAGES]
    hint = min([*hints, LONGEST_HINT]) if hints else 0.0
    return max(hint, backoff / 2) + _jitter.uniform(0, backoff / 2)
