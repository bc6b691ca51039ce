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
from nbfallback.messages import Usage
from nbfallback.providers.model import Model, is_simulated

BLIP_SECONDS = 8.0
"""Failures that go on for longer than this are an outage."""
RATE_LIMIT_SECONDS = 75.0
"""The same for refusals, which may last until the turn of a minute."""
UNPROVEN_SECONDS = 2.0
"""The same for a made-up fault in a model that has not answered lately, so that a lesson does not drag."""
LATELY = 300.0
SLOW_FAILURE, SLOW_STATUS = 4.0, 20.0
"""Seconds from which a failure is slow: without an HTTP status, as when a host drops packets, and with one."""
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
        if self.error.http_status:
            return self.seconds >= SLOW_STATUS and self.error.kind != "rate_limit"
        return self.seconds >= SLOW_FAILURE or self.error.kind == "timeout"


class ModelHealth:
    """A circuit breaker and a pacer for one model at one endpoint. Several threads use it, each holding `lock`."""

    def __init__(self, is_shared: bool) -> None:
        self.is_shared = is_shared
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
        self.is_down = False
        """For a new request that has another model to turn to. See `is_down_for`."""
        self._is_beyond_doubt = self._may_be_answering = self.has_failed_a_retry = False
        self._any_failing_for = self._new_failing_for = 0.0
        """For how many seconds requests have failed, and for how many new ones have."""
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

    def note_failure(self, failure: Failure, is_conclusive: bool, is_new_request: bool = True) -> None:
        """A conclusive failure needs no others to show that the model is down."""
        now, hint = failure.at, failure.error.retry_after
        if self.failure and not self.is_down and now - self.failure.at > RATE_LIMIT_SECONDS + LONGEST_COOL_DOWN:
            self._heal()  # These are two troubles, not one long one.
        self.failure = failure
        self.failures += 1
        if hint:
            self.hinted_until = max(self.hinted_until, now + min(hint, 2 * LONGEST_COOL_DOWN))
        since = self._failing_since.setdefault(failure.error.kind == "rate_limit", now)
        self._may_be_answering = since - max(self.answered_at, self.vouched_at) < LATELY or self.unanswered > 0
        self._any_failing_for = now - since
        if is_new_request:
            self._new_failing_for = now - since
        self._is_beyond_doubt |= is_conclusive
        self.is_down = self.is_down_for(has_backup=True, has_failed=False)

    def is_down_for(self, *, has_backup: bool, has_failed: bool) -> bool:
        """Whether a request should stop waiting for this model.

        One that has failed here gives up first. The others do once a new request has failed too, because a few bad
        rows that fill all the jobs look just like an outage.
        """
        if self.failure is None or self._is_beyond_doubt or (has_backup and self.is_down):
            return self.failure is not None
        error, seconds = self.failure.error, self._any_failing_for if has_failed else self._new_failing_for
        is_worth_a_wait = self._may_be_answering or (self.is_shared and not has_backup)
        if is_worth_a_wait and error.kind == "rate_limit":
            return seconds > RATE_LIMIT_SECONDS
        patience = BLIP_SECONDS if is_worth_a_wait or self.is_shared else UNPROVEN_SECONDS
        return seconds > patience or (error.retry_after or 0) > BLIP_SECONDS

    @property
    def next_probe_in_blip(self) -> float:
        """While a model keeps failing, requests go one at a time, so as not to add to its trouble."""
        since = self._failing_since.get(False)
        if since is None or self.failures < 3 or not self.has_failed_a_retry:
            return 0.0
        return self.sent_at + min(0.1 + (self.sent_at - since) / 3, 1.0)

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
