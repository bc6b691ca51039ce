"""The pacer against the simulator's limits in simulated time, so that an hour of traffic takes a moment."""

import heapq
import math
import random
from collections import deque
from itertools import count

import pytest

from nbfallback import clock
from nbfallback.fallback.pacing import Pacer
from nbfallback.providers.limits import read_allowances
from nbfallback.simulator.limits import RateLimit, RateLimiter

LATENCY, ROUND_TRIP, START = 1.0, 0.1, 1.8e9


class Traffic:
    """`jobs` rows at a time, each sent again until it is admitted."""

    def __init__(self, limit, sizes, jobs, seed, refuses_at_random=0.0):
        self.now, self.refusals = START, 0
        self._limiter, self._pacer, self._random = RateLimiter(limit), Pacer(), random.Random(seed)
        self._waiting, self._later = deque(sizes[:jobs]), deque(sizes[jobs:])
        self._events, self._order, self._is_asleep = [], count(), False
        self._refuses_at_random = refuses_at_random

    def run(self):
        self._send()
        while self._events:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        return self.now - START

    def _after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def _send(self):
        while self._waiting and not self._is_asleep:
            amounts = {"requests": 1, "tokens": self._waiting[0]}
            wait = self._pacer.free_at(self.now, amounts) - self.now
            if wait > 0 or self._pacer.is_starting(self.now):
                self._is_asleep = True
                self._after(min(max(wait, 0.002), 0.1), self._wake)
            else:
                sent = self._pacer.send(self.now, amounts)
                self._after(ROUND_TRIP * self._random.uniform(0.4, 0.6), self._arrive, self._waiting.popleft(), sent)

    def _wake(self):
        self._is_asleep = False
        self._send()

    def _arrive(self, tokens, sent):
        verdict = self._limiter.admit(tokens, self.now)
        if self._random.random() < self._refuses_at_random:
            verdict = verdict._replace(admitted=False)
        self._after(ROUND_TRIP / 2 + LATENCY * verdict.admitted, self._reply, tokens, sent, verdict)

    def _reply(self, tokens, sent, verdict):
        self._pacer.read(read_allowances(verdict.headers, sent.at), sent, self.now)
        if verdict.admitted:
            self._pacer.count_reply()
            self._waiting.extend([self._later.popleft()] if self._later else [])
        else:
            self.refusals += 1
            self._pacer.learned.refuse(sent, self.now, verdict.retry_after)
            self._waiting.appendleft(tokens)
        self._send()


@pytest.mark.parametrize("unit", ["requests", "tokens"])
@pytest.mark.parametrize("window", ["bucket", "fixed"])
@pytest.mark.parametrize("headers", ["none", "retry-after", "openai", "anthropic"])
@pytest.mark.parametrize("seed", range(3))
def test_a_limit_for_a_minute_is_used_in_full_with_few_refusals(unit, window, headers, seed, monkeypatch):
    chance = random.Random(seed)
    a_minute = chance.randrange(40, 200)
    sizes = [chance.randrange(50, 400) for _ in range(int(a_minute * 6.5))]
    limit = RateLimit(**{unit: a_minute * (225 if unit == "tokens" else 1)}, window=window, headers=headers)
    traffic = Traffic(limit, sizes, jobs=chance.choice([16, 32, 64]), seed=seed)
    monkeypatch.setattr(clock, "wall", lambda: traffic.now)
    minutes = (sum(sizes) / limit.tokens) if limit.tokens else len(sizes) / limit.requests
    ideal = 60 * ((math.ceil(minutes) if window == "fixed" else minutes) - 1) + LATENCY
    assert traffic.run() < 1.1 * ideal
    assert traffic.refusals < (0.03 * len(sizes) if headers in ("openai", "anthropic") else 0.1 * len(sizes) + 140)


@pytest.mark.parametrize("share", [0.05, 0.3])
def test_refusals_at_random_do_not_bring_the_pace_to_a_standstill(share):
    traffic = Traffic(RateLimit(requests=1e9), [100] * 2000, jobs=16, seed=0, refuses_at_random=share)
    assert traffic.run() < 2 * 2000 / 16 * (LATENCY + ROUND_TRIP)
