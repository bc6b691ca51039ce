"""What is known of each model's health, from all the requests that this process has made of it.

This file keeps the facts. `admission.py` decides what one request makes of them.
"""

import asyncio
import math
import os
import threading
from collections import deque
from collections.abc import Hashable
from statistics import median
from typing import NamedTuple
from weakref import WeakValueDictionary

from nbfallback.errors import ModelError
from nbfallback.fallback.pacing import Amounts, Pacer, StatedPace
from nbfallback.fallback.policy import LONGEST_WAIT
from nbfallback.messages import Usage
from nbfallback.providers.model import Model, is_simulated

BLIP_SECONDS = 8.0
"""Failures that go on for longer than this are an outage."""
RATE_LIMIT_SECONDS = 75.0
"""The same for refusals, which may last until the turn of a minute."""
UNPROVEN_SECONDS = 2.0
"""The same for a model that has not answered lately."""
LATELY = 300.0
SLOW_FAILURE = 4.0
FAILURES_TO_SKIP = 8
"""For requests that don't wait. It is enough that a model which fails one in three is hardly ever taken for dead."""
FIRST_COOL_DOWN, LONGEST_COOL_DOWN = 1.0, 30.0
FORGET_AFTER = 900.0


class Failure(NamedTuple):
    error: ModelError
    at: float
    seconds: float

    @property
    def is_slow(self) -> bool:
        """Whether it would cost the next request a long wait to find out the same."""
        ran_out_of_time = self.error.kind == "timeout" and not self.error.http_status
        return ran_out_of_time or (self.seconds >= SLOW_FAILURE and self.error.kind != "rate_limit")


class ModelHealth:
    """A circuit breaker and a pacer for one model at one endpoint. Several threads use it, each holding `lock`."""

    def __init__(self, is_shared: bool) -> None:
        self._is_shared = is_shared
        self.lock = threading.Lock()
        self.pacer, self.stated_pace = Pacer(), StatedPace()
        self.unanswered = self.streaming = 0
        """How many open requests have had no output yet, and how many have."""
        self.answers = 0
        self.sent_at = 0.0
        self.answered_at = -math.inf
        self.vouched_at = -math.inf
        """When it was last known to work by other means: a journal's rows, or headers that state its limit."""
        self.first_output_seconds: deque[float] = deque(maxlen=50)
        self._input_ratio, self._output_tokens = 1.0, 0.0
        self._queues: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        self._heal()

    def _heal(self) -> None:
        self.failure: Failure | None = None
        """The latest, unless there has been output since."""
        self.failures = 0
        self.is_down = self.has_failed_a_retry = False
        self.hinted_until = self.probe_at = 0.0
        self._cool_down = FIRST_COOL_DOWN
        self._failing_since: dict[bool, float] = {}
        """Apart for rate limits (True) and for other failures."""

    def queue(self, name: str) -> asyncio.Lock:
        """Each event loop has its own, so that one which is blocked holds up no other."""
        with self.lock:
            return self._queues.setdefault(hash((name, asyncio.get_running_loop())), asyncio.Lock())

    def amounts(self, rough_tokens: int) -> Amounts:
        """What a request of this size will take of each kind of limit, going by earlier ones."""
        input_tokens = rough_tokens * self._input_ratio
        return {
            "requests": 1,
            "tokens": input_tokens + self._output_tokens,
            "input-tokens": input_tokens,
            "output-tokens": self._output_tokens,
        }

    def note_output(self, now: float, seconds: float) -> None:
        self._heal()
        self.answers += 1
        self.answered_at = now
        self.first_output_seconds.append(seconds)
        self.pacer.count_reply()

    def note_usage(self, usage: Usage, rough_tokens: int) -> None:
        weight = max(1 / max(self.answers, 1), 0.2)
        self._input_ratio += weight * (usage.input_tokens / rough_tokens - self._input_ratio)
        self._output_tokens += weight * (usage.output_tokens - self._output_tokens)

    def note_failure(self, failure: Failure, is_conclusive: bool) -> None:
        """A conclusive failure needs no others to show that the model is down."""
        now, hint = failure.at, failure.error.retry_after
        if self.failure and not self.is_down and now - self.failure.at > RATE_LIMIT_SECONDS + LONGEST_COOL_DOWN:
            self._heal()  # These are two troubles, not one long one.
        self.failure = failure
        self.failures += 1
        if hint:
            self.hinted_until = max(self.hinted_until, now + min(hint, 2 * LONGEST_COOL_DOWN))
        is_rate_limit = failure.error.kind == "rate_limit"
        since = self._failing_since.setdefault(is_rate_limit, now)
        patience = self._patience(is_rate_limit, since)
        is_back_too_late = (hint or 0) > (
            LONGEST_WAIT if patience == RATE_LIMIT_SECONDS else max(patience, BLIP_SECONDS)
        )
        self.is_down |= is_conclusive or is_back_too_late or now - since > patience

    @property
    def next_probe_in_blip(self) -> float:
        """While a model keeps failing, requests go one at a time, so as not to add to its trouble."""
        since = self._failing_since.get(False)
        if since is None or self.failures < 3 or not self.has_failed_a_retry:
            return 0.0
        return self.sent_at + min(0.1 + (self.sent_at - since) / 3, 1.0)

    def _patience(self, is_rate_limit: bool, failing_since: float) -> float:
        may_be_answering = failing_since - max(self.answered_at, self.vouched_at) < LATELY or self.unanswered > 0
        if may_be_answering:
            return RATE_LIMIT_SECONDS if is_rate_limit else BLIP_SECONDS
        # Another process may have used up a real model's limit just before.
        return BLIP_SECONDS if is_rate_limit and self._is_shared else UNPROVEN_SECONDS

    def forget_if_old(self, now: float) -> None:
        if self.failure and now - self.failure.at > FORGET_AFTER:
            self._heal()

    @property
    def probe_seconds(self) -> float | None:
        """After a slow failure, how long a request waits for this model alone. Nine such waits are under a deadline."""
        if not (self.is_down and self.failure and self.failure.is_slow):
            return None
        return max(self.failure.seconds / 10, 2 * median(self.first_output_seconds or [0.0]))

    def take_probe(self, now: float) -> bool:
        """Whether a request may see if the model is back. The first may at once, and later ones ever more rarely."""
        if now < max(self.probe_at, self.hinted_until):
            return False
        self.probe_at = now + max(self._cool_down, min(4 * (self.probe_seconds or 0), 1.5 * LONGEST_COOL_DOWN))
        self._cool_down = min(self._cool_down * 2, LONGEST_COOL_DOWN)
        return True


_shared: dict[Hashable, ModelHealth] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.clear)  # A child would inherit locks that no thread of its own holds.


def shared_health(label: str, model: Model) -> ModelHealth:
    # The label tells apart two candidates that differ only in their keys.
    key = label, getattr(model, "identity", {}).get("endpoint") or type(model)
    return _shared.get(key) or _shared.setdefault(key, ModelHealth(is_shared=True))


class HealthScope:
    """The health that one run or one batch goes by. Made-up faults stay in it, so that a lesson is repeatable."""

    def __init__(self, shares: bool = True) -> None:
        self._shares = shares
        self._models: dict[str, ModelHealth] = {}

    def of(self, label: str, model: Model) -> ModelHealth:
        if label not in self._models:
            is_real = self._shares and not is_simulated(model) and "injected" not in getattr(model, "identity", {})
            self._models.setdefault(label, shared_health(label, model) if is_real else ModelHealth(is_shared=False))
        return self._models[label]
