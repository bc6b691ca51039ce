"""From an error to a decision: whether another try could help, and how long to wait for it."""

import random
from collections.abc import Sequence

from nbfallback.errors import ModelError
from nbfallback.messages import Attempt

OUTAGES = frozenset({"rate_limit", "quota", "overloaded", "server", "timeout", "network", "incomplete", "malformed"})
FIRST_WAIT = 0.5
LONGEST_BACKOFF = 8.0
LONGEST_HINT = 60.0

# Not the shared generator: a notebook's `random.seed` would put all workers in step, and be disturbed by us.
_jitter = random.SystemRandom()


def is_retryable(error: BaseException) -> bool:
    """Whether the provider is at fault, not the request or the key. The default for `fall_back_on`."""
    return isinstance(error, ModelError) and error.kind in OUTAGES


def retry_wait(retry: int, failures: Sequence[Attempt]) -> float:
    """Seconds before retry number `retry`: until the first of the failed candidates is worth asking again."""
    backoff = min(FIRST_WAIT * 2.0 ** min(retry - 1, 16), LONGEST_BACKOFF)
    hints = [failure.retry_after or 0.0 for failure in failures if failure.outcome in OUTAGES]
    hint = min([*hints, LONGEST_HINT]) if hints else 0.0
    return max(hint, backoff / 2) + _jitter.uniform(0, backoff / 2)
