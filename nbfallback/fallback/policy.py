"""From an error to a decision: whether to move on, whether another try could help, and how long to wait for it."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import get_args

from nbfallback.errors import ErrorKind, ModelError, UsageError
from nbfallback.messages import Attempt, Json, Value
from nbfallback.providers.model import Model
from nbfallback.text import did_you_mean

OUTAGES = frozenset({"rate_limit", "quota", "overloaded", "server", "timeout", "network", "incomplete", "malformed"})
FIRST_WAIT = 0.5
LONGEST_BACKOFF = 8.0
LONGEST_HINT = 60.0
LONGEST_WAIT = 120.0
"""A rate limit that would take longer than this to pass is a quota that has been spent."""

# With the shared generator, a notebook's `random.seed` would put all workers in step, and we would disturb its draws.
_jitter = random.SystemRandom()


def is_retryable(error: BaseException) -> bool:
    """Whether the provider is at fault, not the request or the key. The default for `fall_back_on`."""
    return isinstance(error, ModelError) and error.kind in OUTAGES


def is_spent(error: ModelError | Attempt) -> bool:
    """Whether it tells of a limit that is not worth waiting for."""
    kind = error.kind if isinstance(error, ModelError) else error.outcome
    return kind == "quota" or (kind == "rate_limit" and (error.retry_after or 0) > LONGEST_WAIT)


def is_too_large(error: ModelError) -> bool:
    """Whether this one request is over a whole limit, so that no wait can help it."""
    return error.kind == "rate_limit" and (error.http_status == 413 or "too large" in error.message.lower())


def is_worth_retrying(error: ModelError) -> bool:
    """Whether another round could end better, and soon."""
    failures = [attempt for attempt in error.attempts if attempt.outcome in OUTAGES]
    hints = [failure.retry_after or 0 for failure in failures if is_spent(failure)]
    all_are_hours_away = len(hints) == len(failures) and min(hints, default=0) > LONGEST_WAIT
    return is_retryable(error) and not all_are_hours_away and not (is_too_large(error) and len(failures) == 1)


class FallBackKinds(Value, frozen=True):
    """The `fall_back_on` for a list of kinds, which it adds to the usual ones."""

    kinds: tuple[str, ...]

    def __call__(self, error: ModelError) -> bool:
        return is_retryable(error) or error.kind in self.kinds


def fall_back_test(given: Callable[[ModelError], bool] | Iterable[str]) -> Callable[[ModelError], bool]:
    if callable(given):
        return given
    if not isinstance(given, Iterable):
        raise UsageError("fall_back_on takes a list of kinds of error, or a function from a ModelError to a bool.")
    kinds, known = [given] if isinstance(given, str) else list(given), get_args(ErrorKind)
    for kind in kinds:
        if kind not in known:
            hint, others = did_you_mean(str(kind), known), ", ".join(each for each in known if each not in OUTAGES)
            raise UsageError(f"There is no kind of error {kind!r}.{hint} Those that can be added: {others}.")
    added = tuple(sorted(set(kinds) - OUTAGES))
    return FallBackKinds(added) if added else is_retryable


class Candidate(Value, frozen=True):
    """A model, and when to move on from it. With no test given, it moves on by `is_retryable`."""

    label: str
    model: Model
    fall_back_on: tuple[Callable[[ModelError], bool], ...] = ()
    hedge_after: float | None = None
    restart_midstream: bool = False

    def falls_back(self, error: ModelError) -> bool:
        return any(test(error) for test in self.fall_back_on or (is_retryable,))

    @property
    def wraps_a_chain(self) -> bool:
        return "," in self.model.spec  # Only a chain's spec has commas.

    @property
    def options(self) -> Json:
        """The options that are not at their defaults, as JSON."""
        options: Json = {}
        if self.fall_back_on not in ((), (is_retryable,)):
            options["fall_back_on"] = [verdicts_of(test) for test in self.fall_back_on]
        if self.hedge_after is not None:
            options["hedge_after"] = self.hedge_after
        if self.restart_midstream:
            options["restart_midstream"] = True
        return options


_TYPICAL_ERRORS: list[tuple[ErrorKind, int | None]] = [
    ("bad_request", 400), ("context_overflow", 400), ("filtered", 400), ("bad_request", 422),
    ("auth", 401), ("auth", 403), ("not_found", 404), ("quota", 402), ("quota", 429), ("rate_limit", 429),
    ("server", 500), ("server", 502), ("overloaded", 503), ("timeout", 504), ("overloaded", 529),
    ("timeout", None), ("network", None), ("incomplete", None), ("malformed", None),
]  # fmt: skip


def verdicts_of(test: Callable[[ModelError], bool]) -> list[str]:
    """Describe a `fall_back_on` function, for a run's id, by what it says of typical errors. Its code is not stable."""
    if isinstance(test, FallBackKinds):
        return list(test.kinds)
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
