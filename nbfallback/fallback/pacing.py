"""When the next request to one model may be sent. No I/O, and the time is always passed in.

Three things can hold a request back, and it waits for whichever takes longest:

- `StatedPace`: the limits that the user gave.
- `ReportedLimit`: what the provider's headers say is left.
- `LearnedPace`: how many requests the provider has admitted between its refusals.
"""

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from math import ceil
from typing import NamedTuple

from nbfallback.fallback.policy import LONGEST_WAIT
from nbfallback.providers.limits import Allowance, StatedLimits

Amounts = Mapping[str, float]
"""What a request takes of each unit in which a limit can be counted."""


class Sent(NamedTuple):
    at: float
    totals: Amounts
    """All that had been sent by then, this request included."""


class StatedPace:
    """Even spacing, since providers may enforce a limit for a minute second by second."""

    def __init__(self) -> None:
        self.free_at = 0.0

    def send(self, now: float, limits: StatedLimits, tokens: float, share: float) -> None:
        gap = 60 / share * max(1 / limits.rpm if limits.rpm else 0, tokens / limits.tpm if limits.tpm else 0)
        # A request that wakes a little late must not push back all those after it.
        self.free_at = max(self.free_at, now - min(gap / 2, 0.05)) + gap


class ReportedLimit:
    """One limit in a provider's headers: what was left at its latest reply, less what has been sent since."""

    ROUNDING = 1.05
    """Some vendors give the time of a reset in whole seconds."""
    SLACK = 0.01

    def __init__(self, allowance: Allowance, sent: Sent, now: float) -> None:
        self._refills = False
        """Whether it comes back bit by bit. Until that is seen, it is taken to come back all at once."""
        self._first_reset = (0.0, 0.0)
        """The earliest and the latest that the reset could be, by the first reply in the present period."""
        self._allowance, self._sent = allowance, sent
        self.read(allowance, sent, now)

    def read(self, allowance: Allowance, sent: Sent, now: float) -> None:
        earliest, latest = self._first_reset
        if now > earliest - self.ROUNDING:
            self._first_reset = sent.at + allowance.reset_seconds, now + allowance.reset_seconds
        elif sent.at + allowance.reset_seconds > latest + self.ROUNDING:
            self._refills = True  # The reset moves as more is used, which that of a fixed window never does.
        # Requests can overtake each other, so one that was sent earlier may have the later news.
        is_close = self._sent.at - sent.at < 0.1
        if sent.at >= self._sent.at or (is_close and allowance.remaining < self._allowance.remaining):
            self._allowance, self._sent = allowance, sent

    def free_at(self, totals: Amounts, wanted: Amounts) -> float:
        allowance, unit = self._allowance, self._allowance.unit
        # A count of tokens is only an estimate, so room is left for a mistake.
        needed = min(wanted[unit] * (1 if unit == "requests" else 1.5), allowance.limit)
        missing = needed + totals[unit] - self._sent.totals[unit] - allowance.remaining
        used = allowance.limit - allowance.remaining
        if missing <= 0 or used <= 0:
            return 0.0
        periods = missing / used if self._refills else ceil(missing / used)
        return self._sent.at + periods * allowance.reset_seconds + self.SLACK


class _Mark(NamedTuple):
    """A moment at which the provider had nothing left, and how many requests it had admitted until then."""

    at: float
    admitted: float


class _RandomRefusals:
    """The suspicion that a provider refuses at random, as an overloaded one does. Slowing down is then no use.

    It is put to a trial at a much faster pace, and dropped unless more requests get through that way. After that,
    requests are not paced until so many are refused in a row that chance can't explain it.
    """

    EVIDENCE = 12

    def __init__(self, sends: int, now: float, paced_rate: float) -> None:
        self._sends_before, self._began, self._paced_rate = sends, now, paced_rate
        self._refused: deque[float] = deque(maxlen=self.EVIDENCE)
        """The numbers of the latest requests to be refused."""
        self.gap = 1 / (8 * paced_rate)
        """Seconds between requests. It is 0 once the trial is over."""

    def is_disproved(self, number: float, sent_at: float) -> bool:
        self._refused.append(number)
        if len(self._refused) < self.EVIDENCE:
            return False
        if not self.gap:
            return max(self._refused) - min(self._refused) < self.EVIDENCE
        self.gap = 0.0
        admitted = number - self._sends_before - self.EVIDENCE
        return admitted <= 1.5 * self._paced_rate * (sent_at - self._began) + 2


class LearnedPace:
    """A pace for a provider that does not say what its limit is.

    Each refusal shows that the allowance is used up, so the requests admitted between two refusals give the rate at
    which it comes back. Requests are then spaced out at that rate, and gradually faster in case the limit has risen.
    Refusals with nothing admitted in between are a streak, in which single requests probe at ever longer intervals.
    """

    SHORTEST_PAUSE, LONGEST_PAUSE = 0.02, 4.0
    MEASURED_REQUESTS = 30
    REQUESTS_TO_DOUBLE = 60
    MARGIN = 1.5
    """Requests' worth of time that is left unused after a refusal. Without it the next would be refused too."""

    def __init__(self) -> None:
        self.rate: float | None = None
        """Requests a second."""
        self._best_rate = 0.0
        self._marks: deque[_Mark] = deque(maxlen=10)
        self._random: _RandomRefusals | None = None
        self._sends = self._refusals = self._sends_at_refusal = 0
        self._sent_at = self._due_at = self._paused_until = self._streak_began = 0.0
        self._round_trip = 0.5
        """The least time that a refusal has taken to arrive."""
        self._idle = 0.0
        """Seconds in which a request could have been sent, but none was wanted. They say nothing about the limit."""
        self._obeyed_one_second = False

    def free_at(self) -> float:
        if not self._marks:
            return max(self._paused_until, self._sent_at + self._random.gap if self._random else 0.0)
        # A refusal takes a round trip to arrive, so requests go one by one at first, and then ever closer together.
        since_refusal = self._sends - self._sends_at_refusal
        gap = 1.5 * self._round_trip / (1 + since_refusal / 5)
        if self.rate and since_refusal > 1:
            gap = min(gap, 0.1 / self.rate)
        return max(self._paused_until, self._due_at, self._sent_at + gap)

    def send(self, now: float, idle: float) -> None:
        self._sends += 1
        self._sent_at = now
        if self._marks:
            self._idle += max(idle, 0)
        if self.rate:
            # The fewer requests the rate was measured over, the sooner a higher one is tried.
            measured = self._marks[-1].admitted - self._marks[0].admitted
            to_double = min(3 * max(measured, 1), max(self.REQUESTS_TO_DOUBLE, 30 * self.rate * self._round_trip))
            speed_up = 1 + ((self._sends - self._sends_at_refusal) / to_double) ** 3
            self._due_at += 1 / (self.rate * speed_up)

    def refuse(self, sent: Sent, now: float, hint: float | None) -> None:
        self._refusals += 1
        self._round_trip = min(self._round_trip, now - sent.at)
        number = sent.totals["requests"]
        # One second is the least that `Retry-After` can say, and may stand for far less. Holding all requests back
        # for so long each time would lose most of the allowance, so after the first only the refused one waits.
        if hint == 1 and self._marks:
            hint = None
        if hint:
            self._paused_until = max(self._paused_until, now + hint)
        if number <= self._sends_at_refusal:  # It was on its way when the last refusal arrived.
            if self._marks:
                self._marks[-1] = self._marks[-1]._replace(admitted=self._marks[-1].admitted - 1)
            return
        if self._random and not hint and not self._random.is_disproved(number, sent.at):
            return
        continues_streak = bool(self._marks) and number == self._sends_at_refusal + 1
        self._random, self._sends_at_refusal = None, self._sends
        if not continues_streak:
            self._streak_began = sent.at
            if self._obeyed_one_second:  # That pause may have been far too long to measure the rate by.
                self._marks.clear()
            self._obeyed_one_second = hint == 1
            self._measure(_Mark(self._sent_at - self._idle, self._sends - self._refusals))
        self._pause(now, is_hinted=bool(hint))

    def _measure(self, mark: _Mark) -> None:
        marks = self._marks
        marks.append(mark)
        while len(marks) > 2 and self._is_enough_to_measure(marks[1], mark):
            marks.popleft()
        admitted, seconds = mark.admitted - marks[0].admitted, mark.at - marks[0].at
        self.rate = admitted / seconds if admitted > 0 and seconds > 0 else None
        if self.rate and admitted >= 5:
            self._best_rate = max(self._best_rate, self.rate)
            if self.rate < self._best_rate / 2.5:
                self._random = _RandomRefusals(self._sends, self._sent_at, self.rate)
                self.rate, self._best_rate = None, 0.0
                marks.clear()

    def _is_enough_to_measure(self, first: _Mark, last: _Mark) -> bool:
        return last.admitted - first.admitted >= self.MEASURED_REQUESTS and last.at - first.at > 10 * self._round_trip

    def _pause(self, now: float, is_hinted: bool) -> None:
        streak = now - self._streak_began
        interval = min(1 / self.rate, 30) if self.rate else 0.0
        if not is_hinted:
            pause = max(min(streak / 2, self.LONGEST_PAUSE), interval, self.SHORTEST_PAUSE)
            self._paused_until = max(self._paused_until, now + pause)
        # What has come back during a pause that was asked for, or at the end of a window, can be used at once.
        is_a_window = streak > 2 * interval + 3 * self._round_trip
        refills_from = self._streak_began if is_hinted or is_a_window else now
        self._due_at = refills_from + self.MARGIN * interval


class Pacer:
    FIRST_WAVE, WAVE_SECONDS = 8, 0.25
    """Until the first replies show how the provider takes it, only so many requests are sent, or for so long."""

    def __init__(self) -> None:
        self.learned = LearnedPace()
        self._reported: dict[str, ReportedLimit] = {}
        self._totals: Counter[str] = Counter()
        self._replies = 0
        self._first_wave_at = 0.0

    def free_at(self, now: float, wanted: Amounts) -> float:
        """When a request of this size may go."""
        reported = self.reported_free_at(wanted)
        if reported - now > LONGEST_WAIT:  # It is sent, so that the provider's refusal can show a spent quota.
            reported = 0.0
        return max(reported, self.learned.free_at())

    def reported_free_at(self, wanted: Amounts) -> float:
        return max((limit.free_at(self._totals, wanted) for limit in self._reported.values()), default=0.0)

    def is_starting(self, now: float) -> bool:
        """Whether enough requests are out for now, given how few replies there have been."""
        waves = min((now - self._first_wave_at) / self.WAVE_SECONDS, 20)
        allowed: int = self.FIRST_WAVE * 4 ** int(waves) + 4 * self._replies
        return self._totals["requests"] >= allowed

    def send(self, now: float, amounts: Amounts) -> Sent:
        self.learned.send(now, idle=now - self.free_at(now, amounts))
        self._totals.update(amounts)
        if self._totals["requests"] <= self.FIRST_WAVE:
            self._first_wave_at = now
        return Sent(now, dict(self._totals))

    def count_reply(self) -> None:
        self._replies += 1

    def read(self, allowances: Iterable[Allowance], sent: Sent, now: float) -> None:
        for allowance in allowances:
            if limit := self._reported.get(allowance.name):
                limit.read(allowance, sent, now)
            else:
                self._reported[allowance.name] = ReportedLimit(allowance, sent, now)
