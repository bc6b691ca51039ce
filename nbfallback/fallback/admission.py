"""Whether and when one request goes to one candidate, given the candidate's health.

| The candidate        | A single run                                | A row of a batch                     |
|----------------------|---------------------------------------------|--------------------------------------|
| Has a stated limit   | Waits its turn                              | Waits its turn                       |
| Is rate limited      | Moves on, and skips it while its hint lasts | Is paced, and asks again             |
| Has just failed      | Moves on                                    | Asks again for a few seconds         |
| Is down              | Skips it, but for a probe now and then      | The same                             |
| Is down by a timeout | A probe is hurried: the next one joins it   | The same, and when all rows stall    |

Nothing is skipped or hurried unless a later candidate could answer instead.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import anyio

from nbfallback import clock
from nbfallback.errors import ModelError, describe
from nbfallback.events import Waiting
from nbfallback.fallback.health import FAILURES_TO_SKIP, LATELY, Failure, HealthScope, shared_health
from nbfallback.fallback.pacing import Sent
from nbfallback.fallback.policy import LONGEST_WAIT, OUTAGES, Candidate, is_spent, is_too_large
from nbfallback.messages import Request, Usage
from nbfallback.providers.limits import StatedLimits, header_listener, read_allowances
from nbfallback.providers.model import stated_limits_of
from nbfallback.tokens import rough_tokens

OnRateLimit = Literal["wait", "fall_back"]
OWN_REFUSALS, OWN_FAILURES = 10, 4
"""How often a row may fail on a model that answers other rows in between, or whose hints it has obeyed.

After that, it is the row that is at fault: it may be larger than a whole limit, say.
"""
STALL_SECONDS = 10.0
"""When a model that was answering a batch gives no output at all for this long, rows don't wait for its deadline."""
_NOT_THE_REQUESTS_FAULT = OUTAGES | {"auth", "not_found"}
_BLIP = "it has just failed, and may be back in a moment"
_STALL = ModelError("No request has had any output.", kind="timeout")
_jitter = random.SystemRandom()


class Wait(NamedTuple):
    until: float
    reason: str


class TrafficReport(NamedTuple):
    """By label, a sentence for each candidate that rows wait for, and for each that they pass by."""

    waiting: dict[str, str]
    skipped: dict[str, str]
    seconds: float = 0.0
    """The longest of those waits."""


@dataclass
class BatchTraffic:
    """What the rows of a batch share, besides health."""

    on_rate_limit: OnRateLimit = "wait"
    share: float = 1.0
    """This process's part of a stated limit, when the batch runs on several."""
    waits: dict["Admission", Wait] = field(default_factory=dict)
    """The rows that are waiting, but for those that only queue behind another."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The candidates that the latest row to reach them passed by, and why."""

    def report(self) -> TrafficReport:
        soonest: dict[str, Wait] = {}
        for admission, wait in sorted(self.waits.copy().items(), key=lambda item: item[1]):
            soonest.setdefault(admission.candidate.label, wait)
        sentences = {}
        for label, wait in soonest.items():
            left = wait.until - clock.monotonic()
            outlook = f" The next request goes in {left:.0f} s." if left >= 1 else ""
            sentences[label] = f"Waiting for {label}: {wait.reason}.{outlook}"
        longest = max((wait.until - clock.monotonic() for wait in soonest.values()), default=0.0)
        return TrafficReport(sentences, self.skipped.copy(), longest)


class Traffic(NamedTuple):
    """The circumstances of a request. The defaults are those of a chain that is used with no agent."""

    health: HealthScope
    batch: BatchTraffic | None = None
    preferred: tuple[str, ...] = ()
    """The labels of the candidates that go first in their chains, such as the winner of the turn before."""
    may_retry: bool = False
    is_retry: bool = False
    """A retry skips nothing, because a cool-down must not be what fails a run."""
    waiting: Callable[[], AbstractAsyncContextManager[None]] = nullcontext
    """Every wait is made inside this, so that a batch can end it."""
    inside: str | None = None
    """For a chain that a candidate uses, that candidate's label. One request must not be counted twice."""


current_traffic: ContextVar[Traffic | None] = ContextVar("current_traffic", default=None)
"""Set by a run while it streams. It can't be an argument, since a user's wrapper may stand in between."""


class Admission:
    """One request's dealings with one candidate, which may take several attempts."""

    def __init__(self, candidate: Candidate, request: Request, traffic: Traffic) -> None:
        self._inner_traffic = traffic._replace(inside=candidate.label)
        is_watched_elsewhere = candidate.wraps_a_chain or candidate.label == traffic.inside
        if is_watched_elsewhere:
            traffic = Traffic(HealthScope(shares=False))
        self.candidate, self._request, self._traffic, self._batch = candidate, request, traffic, traffic.batch
        self._health = traffic.health.of(candidate.label, candidate.model)
        self._limits = StatedLimits() if is_watched_elsewhere else stated_limits_of(candidate.model)
        # A stated limit is no fault, so it holds across runs even for a simulated model.
        self._stated = shared_health(candidate.label, candidate.model) if any(self._limits) else None
        self._has_next = self._has_backup = False
        self._failures = self._own_failures = 0
        self._answers_at_failure = -1
        self._back_off = Wait(0.0, "")
        self._sent: Sent
        self._probe_seconds: float | None = None
        self._has_output = False

    @cached_property
    def _tokens(self) -> int:
        return rough_tokens(self._request)

    @property
    def _is_paced(self) -> bool:
        return self._batch is not None and (self._batch.on_rate_limit == "wait" or not self._has_backup)

    @property
    def _is_down(self) -> bool:
        if not self._is_paced:
            return not self.seems_well()
        return self._health.is_down_for(has_backup=self._has_backup, has_failed=self.has_failed)

    @property
    def _waits_longer_than_the_last(self) -> bool:
        """A timeout says nothing to a request whose user has given it a much longer deadline."""
        failure = self._health.failure
        if failure is None or failure.error is _STALL or failure.error.kind != "timeout" or failure.error.http_status:
            return False
        deadline: float | None = getattr(self.candidate.model, "first_output_timeout", None)
        return self._health.is_shared and deadline is not None and deadline > 1.5 * failure.seconds

    def skip_reason(self, later: Iterable["Admission"]) -> str | None:
        """Why the request should pass this candidate by, if it should. Otherwise it may have become the probe."""
        now, later = clock.monotonic(), list(later)
        self._has_next = bool(later)
        self._has_backup = any(each.seems_well() for each in later)
        with self._health.lock:
            self._health.forget_if_old(now)
            reason = self._skip_reason(now) if self._has_backup and not self._traffic.is_retry else None
        if self._batch and reason:
            self._batch.skipped[self.candidate.label] = reason
        return reason

    @property
    def has_failed(self) -> bool:
        return self._failures > 0

    def seems_well(self) -> bool:
        return not self._health.is_down and self._health.failures < FAILURES_TO_SKIP

    def _skip_reason(self, now: float) -> str | None:
        health, failure = self._health, self._health.failure
        if self._batch and not self._is_paced and self._stated and self._stated.stated_pace.free_at > now:
            return "It is at the limit that was stated for it."
        if failure is None or not self.candidate.falls_back(failure.error) or self._waits_longer_than_the_last:
            return None
        if self._is_down and (self.has_failed or not health.take_probe(now)):
            again = max(health.probe_at, health.hinted_until, now) - now
            return f"It {_what_happened(failure, now)}. It is asked again in {again:.0f} s."
        if not (self._is_down or self._is_paced) and health.hinted_until > now:
            return f"It {_what_happened(failure, now)}, and asked for {health.hinted_until - now:.0f} s more."
        return None

    def expected_wait(self) -> Waiting | None:
        now = clock.monotonic()
        with self._health.lock:
            wait = max(self._back_off, self._wait(now))
        return Waiting(self.candidate.label, wait.reason, wait.until - now) if wait.until > now else None

    def _wait(self, now: float) -> Wait:
        """Until when nobody may send to this candidate."""
        health, waits = self._health, [Wait(0.0, "")]
        if self._stated:
            waits.append(Wait(self._stated.stated_pace.free_at, "requests are spaced out to keep to its stated limit"))
        if not self._is_paced:
            return max(waits)
        failure = health.failure
        if failure and not is_spent(failure.error) and (self._is_down or failure.error.kind != "rate_limit"):
            waits.append(Wait(health.hinted_until, "it asked for a pause"))
        if not self._is_down:
            waits.append(Wait(health.pacer.free_at(now, health.amounts(self._tokens)), "it is rate limited"))
            waits.append(Wait(health.next_probe_in_blip, _BLIP))
        return max(waits)

    async def take_turn(self) -> bool:
        """Wait until the request may be sent, and count it as sent. False if the candidate went down meanwhile."""
        if not (self._is_paced or self._stated):
            self.send_now()
            return True
        was_down, health = self._is_down, self._health
        # A request that has failed goes ahead of the new ones, or a large one might never find room.
        new_requests = nullcontext() if self._failures else health.queue("new")
        async with self._traffic.waiting():
            while self._back_off.until > clock.monotonic() and not self._is_down:
                await self._sleep(self._back_off)
            async with new_requests, health.queue("all"):
                while was_down or not self._is_down:
                    wait = self._send_or_wait()
                    if wait is None:
                        return True
                    await self._sleep(wait)
        return False

    def _send_or_wait(self) -> Wait | None:
        now = clock.monotonic()
        with self._health.lock:
            wait = self._wait(now)
            if wait.until > now:
                return wait
            if self._is_paced and self._health.pacer.is_starting(now):
                return Wait(now + 0.005, "")
            self._send(now)
            return None

    async def _sleep(self, wait: Wait) -> None:
        """Only for a moment, because news from other requests may shorten the wait."""
        waits = self._batch.waits if self._batch and wait.reason else {}
        waits[self] = wait
        try:
            await anyio.sleep(min(max(wait.until - clock.monotonic(), 0), clock.LONGEST_NAP))
        finally:
            del waits[self]

    def send_now(self) -> None:
        with self._health.lock:
            self._send(clock.monotonic())

    def _send(self, now: float) -> None:
        health = self._health
        amounts, health.sent_at = health.amounts(self._tokens), now
        self._sent = health.pacer.send(now, amounts)
        self._probe_seconds = None if self._waits_longer_than_the_last else health.probe_seconds
        if self._stated:
            self._stated.stated_pace.send(now, self._limits, amounts["tokens"], self._batch.share if self._batch else 1)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """An attempt is made inside this."""
        health, traffic = self._health, current_traffic.get()
        self._has_output = False
        with health.lock:
            health.unanswered += 1
        header_listener.set(self._saw_headers)
        current_traffic.set(self._inner_traffic)
        try:
            yield
        finally:
            # `reset` would fail for a stream that is dropped, and is then closed in another context.
            header_listener.set(None)
            current_traffic.set(traffic)
            with health.lock:
                if self._has_output:
                    health.streaming -= 1
                else:
                    health.unanswered -= 1

    def _saw_headers(self, headers: Mapping[str, str]) -> None:
        now = clock.monotonic()
        allowances = read_allowances(headers, sent_at=clock.wall() - (now - self._sent.at))
        with self._health.lock:
            self._health.pacer.read(allowances, self._sent, now)
            if any(allowance.remaining < allowance.limit for allowance in allowances):
                self._health.vouched_at = now

    def saw_output(self) -> None:
        if self._has_output:
            return
        now, health, self._has_output = clock.monotonic(), self._health, True
        with health.lock:
            health.unanswered -= 1
            health.streaming += 1
            health.note_output(now, now - self._sent.at)
        if self._batch:
            self._batch.skipped.pop(self.candidate.label, None)

    def answered(self, usage: Usage | None) -> None:
        self.saw_output()
        with self._health.lock:
            self._health.answered_at = clock.monotonic()
            if usage:
                self._health.note_usage(usage, self._tokens)

    def failed(self, error: ModelError) -> None:
        now, health = clock.monotonic(), self._health
        if self._has_output or error.kind not in _NOT_THE_REQUESTS_FAULT or is_too_large(error):
            return
        failure, hint = Failure(copy(error), now, now - self._sent.at), error.retry_after or 0.0
        with health.lock:
            is_conclusive = is_spent(error) or (failure.is_slow and health.answered_at < self._sent.at)
            if error.kind == "rate_limit" and not is_conclusive:
                is_conclusive = health.pacer.reported_free_at(health.amounts(self._tokens)) - now > LONGEST_WAIT
                health.pacer.learned.refuse(self._sent, now, error.retry_after)
            health.note_failure(failure, is_conclusive, not (self.has_failed or self._traffic.is_retry))
            self._own_failures += health.answers > self._answers_at_failure or hint > 0
            health.has_failed_a_retry |= health.answers == self._answers_at_failure
            self._answers_at_failure = health.answers
        self._failures += 1
        if error.kind == "rate_limit":  # The pacer holds the others back. This only makes room for a large request.
            self._back_off = Wait(now + max(hint, 0.01 * 2 ** (self._own_failures - 1)), "it is rate limited")
        else:
            seconds = min(0.1 * 2**self._failures, 1.5) * _jitter.uniform(0.7, 1)
            self._back_off = Wait(now + max(hint, seconds), _BLIP)

    def asks_again(self, error: ModelError) -> bool:
        """After a failure with no output, whether the request stays with this candidate."""
        if not (self._is_paced and self._traffic.may_retry and error.kind in OUTAGES) or self._is_down:
            return False
        if is_too_large(error) or Failure(error, 0.0, clock.monotonic() - self._sent.at).is_slow:
            return False
        return self._own_failures < (OWN_REFUSALS if error.kind == "rate_limit" else OWN_FAILURES)

    def hurry_at(self) -> float | None:
        """When the next candidate should join this attempt if it is still silent. It can move as others answer."""
        health = self._health
        if not self._has_next:
            return None
        if self._probe_seconds is not None:
            hurry_at = self._sent.at + self._probe_seconds
        elif self._batch and self._sent.at - health.answered_at < LATELY:
            with health.lock:
                silence = max(STALL_SECONDS, 4 * max(health.first_output_seconds))
            last_heard = clock.monotonic() if health.streaming else health.answered_at
            hurry_at = max(self._sent.at, last_heard) + silence
        else:
            return None
        return hurry_at if self.candidate.falls_back(health.failure.error if health.failure else _STALL) else None

    def hurry(self) -> str:
        """Note that the next candidate joins. Returns the reason."""
        now, health, label = clock.monotonic(), self._health, self.candidate.label
        silent = now - self._sent.at
        with health.lock:
            if self._probe_seconds is not None and health.failure:
                return f"{label} {_what_happened(health.failure, now)}, so it was given only {silent:.2g} s."
            health.note_failure(Failure(_STALL, now, silent), is_conclusive=True)
        return f"{label} had answered no row for {silent:.0f} s."


def _what_happened(failure: Failure, now: float) -> str:
    error, ago = failure.error, f"{now - failure.at:.0f} s ago" if now - failure.at >= 1 else "just now"
    if error.kind == "timeout" and not error.http_status:
        return f"timed out {ago}"
    return f"failed {ago} ({describe(error.kind, error.http_status)})"
