"""Hedging: attempts that run at the same time, of which the first to give output wins."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass, field

import anyio

from nbfallback import clock
from nbfallback.events import AttemptEnded, AttemptStarted, Delta, ModelEvent
from nbfallback.fallback.admission import Admission
from nbfallback.fallback.attempt import OpenAttempts
from nbfallback.messages import Attempt, Response
from nbfallback.providers.model import Reply


def is_output(item: object) -> bool:
    """A reply that finishes properly counts, even if it is empty."""
    return item.attempt.outcome == "ok" if isinstance(item, AttemptEnded) else isinstance(item, Delta | Response)


@dataclass(eq=False)
class Racer:
    admission: Admission
    hedge_at: float | None
    is_probe: bool = False
    """It was hurried. If it loses, it stays open until its first output, which shows that its model is back."""
    open_attempts: OpenAttempts = field(default_factory=OpenAttempts)
    task: asyncio.Task[None] = field(init=False)


Arrival = tuple[Racer, ModelEvent | Response | BaseException]
_open_probes: set[asyncio.Task[None]] = set()
"""An event loop holds its tasks only weakly."""


class Race:
    """Each attempt runs in a task of its own. The first output cancels the others."""

    def __init__(self) -> None:
        self.racers: list[Racer] = []
        self.winner: Racer | None = None
        self.losers: list[Racer] = []
        self._arrivals: asyncio.Queue[Arrival] = asyncio.Queue()

    def start(self, admission: Admission, attempt: Reply) -> None:
        hedge_after = admission.candidate.hedge_after
        racer = Racer(admission, None if hedge_after is None else clock.monotonic() + hedge_after)
        racer.task = asyncio.create_task(self._run(racer, attempt))
        self.racers.append(racer)

    async def _run(self, racer: Racer, attempt: Reply) -> None:
        try:
            async with aclosing(attempt):
                async for item in attempt:
                    if racer not in self.racers:  # It is a probe that has lost, and health has now heard from it.
                        return
                    racer.open_attempts.see(item)
                    if self.winner is None and is_output(item):
                        self._win(racer)
                    self._arrivals.put_nowait((racer, item))
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # Left to escape from a task, `SystemExit` would end the event loop.
            if racer in self.racers:
                self._arrivals.put_nowait((racer, error))

    def _win(self, winner: Racer) -> None:
        """There is no await in here, so that no other racer can give output first."""
        self.winner = winner
        self.losers = [racer for racer in self.racers if racer is not winner and not racer.task.done()]
        for loser in self.losers:
            if loser.is_probe:
                self.racers.remove(loser)
                _open_probes.add(loser.task)
                loser.task.add_done_callback(_open_probes.discard)
            else:
                loser.task.cancel()

    async def next_arrival(self, patience: float | None) -> Arrival | None:
        """None if nothing came in time."""
        try:
            async with asyncio.timeout(patience):
                return await self._arrivals.get()
        except TimeoutError:
            return None

    async def end_losers(self) -> list[Attempt]:
        losers, self.losers = self.losers, []
        await _wait_for([loser for loser in losers if not loser.is_probe])
        return [attempt for loser in losers for attempt in loser.open_attempts.cancel()]

    async def close(self) -> list[AttemptStarted | AttemptEnded]:
        """Cancel whatever still runs. Returns the events that are needed to account for every attempt."""
        for racer in self.racers:
            racer.task.cancel()
        await _wait_for(self.racers)
        everyone = [*self.racers, *self.losers]
        unread = [self._arrivals.get_nowait()[1] for _ in range(self._arrivals.qsize())]
        cancelled = [AttemptEnded(attempt) for racer in everyone for attempt in racer.open_attempts.cancel()]
        return [item for item in unread if isinstance(item, AttemptStarted | AttemptEnded)] + cancelled


async def _wait_for(racers: list[Racer]) -> None:
    """Give cancelled attempts a moment to close their sockets."""
    if unfinished := [racer.task for racer in racers if not racer.task.done()]:
        with anyio.CancelScope(shield=True):
            await asyncio.wait(unfinished, timeout=1)
