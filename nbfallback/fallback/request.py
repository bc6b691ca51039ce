"""One request to a chain. This is where a fallback is decided.

- The first delta or proper finish commits the chain to its candidate. No output of a loser reaches the consumer.
- After the commit nothing switches, unless `restart_midstream` asks for a visible fresh start.
- Each try is reported in the stream, as an `AttemptStarted` and then an `AttemptEnded`.
"""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import aclosing
from itertools import islice

from msgspec.structs import replace

from nbfallback import clock
from nbfallback.errors import ModelError
from nbfallback.events import AttemptEnded, Delta, ModelEvent, Restarted
from nbfallback.fallback.admission import Admission, Traffic
from nbfallback.fallback.attempt import stream_attempt
from nbfallback.fallback.policy import Candidate
from nbfallback.fallback.race import Arrival, Race, Racer, is_output
from nbfallback.messages import Attempt, Request, Response
from nbfallback.providers.model import Reply, is_simulated


class ChainRequest:
    def __init__(self, candidates: Iterable[Candidate], request: Request, traffic: Traffic) -> None:
        self._waiting = deque(Admission(candidate, request, traffic) for candidate in candidates)
        self._request = request
        self._attempts: list[Attempt] = []
        self._latest: Admission
        """The candidate whose attempt decides what happens next."""

    async def reply(self) -> Reply:
        """Try the candidates in turn, until one answers or an error is no reason to move on."""
        while True:
            committed = False
            for event in self._before_turn():
                yield self._noted(event)
            if not await self._waiting[0].take_turn():
                continue
            try:
                async with aclosing(self._next_turn()) as items:
                    async for item in items:
                        if isinstance(item, Delta):
                            committed = True
                            yield item
                        else:
                            yield self._noted(item)
                return
            except ModelError as error:
                error.attempts = tuple(self._attempts)
                if not committed and self._latest.asks_again(error):
                    self._waiting.appendleft(self._latest)
                elif not self._moves_on(error, committed):
                    raise
                elif committed:
                    yield Restarted(self._latest.candidate.label, error.message)

    def _noted(self, item: ModelEvent | Response) -> ModelEvent | Response:
        """The attempts are kept for the response, or for the error."""
        if isinstance(item, AttemptEnded):
            self._attempts.append(item.attempt)
        return replace(item, attempts=tuple(self._attempts)) if isinstance(item, Response) else item

    def _before_turn(self) -> list[ModelEvent]:
        events: list[ModelEvent] = [*self._skip_those_down()]
        if waiting := self._waiting[0].expected_wait():
            events.append(waiting)
        return events

    def _moves_on(self, error: ModelError, committed: bool) -> bool:
        candidate = self._latest.candidate
        if not self._waiting or (committed and not candidate.restart_midstream):
            return False
        return candidate.falls_back(error)

    def _skip_those_down(self) -> list[AttemptEnded]:
        """The last candidate is never among them: skipping it would turn a cool-down into a failure."""
        skipped = []
        while reason := self._waiting[0].skip_reason(later=islice(self._waiting, 1, None)):
            down = self._waiting.popleft()
            if not down.has_failed:  # Otherwise its own attempts tell the story.
                label, simulated = down.candidate.label, is_simulated(down.candidate.model)
                attempt = Attempt(label, "skipped", time.time(), cost=0.0, simulated=simulated, note=reason)
                skipped.append(AttemptEnded(attempt))
        return skipped

    def _next_turn(self) -> Reply:
        self._latest = first = self._waiting.popleft()
        attempt = stream_attempt(first, self._request)
        may_be_joined = first.candidate.hedge_after is not None or first.hurry_at() is not None
        return self._race(first, attempt) if may_be_joined and self._waiting else attempt

    async def _race(self, first: Admission, attempt: Reply) -> Reply:
        """Like one attempt, but a silent candidate is joined by the next. The first to give output wins."""
        race = Race()
        try:
            race.start(first, attempt)
            while True:
                arrival = await race.next_arrival(self._patience(race))
                for item in await self._follow(race, arrival):
                    yield item
                    if isinstance(item, Response):
                        return
        except ModelError:
            for event in await race.close():
                yield event
            raise
        finally:
            await race.close()

    async def _follow(self, race: Race, arrival: Arrival | None) -> Sequence[ModelEvent | Response]:
        """Act on what has happened in the race. Returns what the consumer is told of it."""
        if arrival is None:
            return self._hedge_if_due(race)
        racer, item = arrival
        if isinstance(item, BaseException):
            self._drop_out(race, racer, item)
            return self._hedge(race)
        if not (racer is race.winner and is_output(item) and race.losers):
            return [item]
        # They are first in line again, should the winner break off and `restart_midstream` be set.
        self._waiting.extendleft(loser.admission for loser in reversed(race.losers) if not loser.is_probe)
        return [*map(AttemptEnded, await race.end_losers()), item]

    def _patience(self, race: Race) -> float | None:
        """How long to wait for output before looking at whether the next candidate should join."""
        if race.winner or not self._waiting:
            return None
        due = [at for at in (race.racers[-1].hedge_at, race.racers[-1].admission.hurry_at()) if at is not None]
        return min(min(due) - clock.monotonic(), 10 * clock.LONGEST_NAP) if due else None

    def _hedge_if_due(self, race: Race) -> list[AttemptEnded]:
        newest, now = race.racers[-1], clock.monotonic()
        hurry_at = newest.admission.hurry_at()
        if race.winner:
            return []
        if newest.hedge_at is not None and newest.hedge_at <= now:
            return self._hedge(race)
        if hurry_at is not None and hurry_at <= now:
            newest.is_probe = True
            return self._hedge(race, note=newest.admission.hurry())
        return []

    def _hedge(self, race: Race, note: str | None = None) -> list[AttemptEnded]:
        """Start the next candidate too. Returns those that were skipped to get to it."""
        if race.winner or not self._waiting:
            return []
        skipped = self._skip_those_down()
        admission = self._waiting.popleft()
        admission.send_now()
        race.start(admission, stream_attempt(admission, self._request, hedged=True, note=note))
        return skipped

    def _drop_out(self, race: Race, racer: Racer, error: BaseException) -> None:
        """Raise the error, unless the race can go on without this candidate."""
        race.racers.remove(racer)
        others_go_on = bool(race.racers) and racer is not race.winner
        if not (others_go_on and isinstance(error, ModelError) and racer.admission.candidate.falls_back(error)):
            self._latest = racer.admission
            raise error
