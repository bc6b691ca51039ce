"""One request to a chain. This is where a fallback is decided.

- The first delta or proper finish commits the chain to its candidate. No output of a loser reaches the consumer.
- After the commit nothing switches, unless `restart_midstream` asks for a visible fresh start.
- Each try is reported in the stream, as an `AttemptStarted` and then an `AttemptEnded`.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
import msgspec
from msgspec.structs import replace

from nbfallback.errors import ErrorKind, ModelError, UsageError
from nbfallback.events import AttemptEnded, AttemptStarted, Delta, ModelEvent, Restarted, TextDelta
from nbfallback.fallback.health import CircuitBreaker
from nbfallback.fallback.policy import is_retryable, verdicts_of
from nbfallback.messages import Attempt, Json, Request, Response, Value
from nbfallback.providers.model import Model, Reply, is_simulated

T = TypeVar("T")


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


class ChainRequest:
    def __init__(self, candidates: Iterable[Candidate], request: Request, health: CircuitBreaker | None) -> None:
        self._waiting = deque(candidates)
        self._request, self._health = request, health
        self._latest: Candidate
        """The candidate whose attempt decides what happens next."""

    async def reply(self) -> Reply:
        """Try the candidates in turn, until one answers or an error is no reason to move on."""
        attempts: list[Attempt] = []
        committed = False
        while True:
            try:
                async with aclosing(self._next_turn()) as items:
                    async for item in items:
                        if isinstance(item, Delta):
                            committed = True
                        elif isinstance(item, AttemptEnded):
                            attempts.append(item.attempt)
                        elif isinstance(item, Response):
                            item = replace(item, attempts=tuple(attempts))
                        yield item
                return
            except ModelError as error:
                error.attempts = tuple(attempts)
                if not self._moves_on(error, committed):
                    raise
                if committed:
                    committed = False
                    yield Restarted(self._latest.label, error.message)

    def _moves_on(self, error: ModelError, committed: bool) -> bool:
        if not self._waiting or (committed and not self._latest.restart_midstream):
            return False
        return self._latest.falls_back(error)

    def _next_turn(self) -> Reply:
        self._latest, attempt = self._next_attempt(hedged=False)
        if self._latest.hedge_after is None or not self._waiting:
            return attempt
        return self._race(self._latest, attempt)

    def _next_attempt(self, hedged: bool) -> tuple[Candidate, Reply]:
        skipped = []
        # The last candidate is always tried: skipping it would turn a cool-down into a failure.
        while self._health and len(self._waiting) > 1 and self._health.skips(self._waiting[0].label):
            cooling = self._waiting.popleft()
            skipped.append(
                Attempt(cooling.label, "skipped", time.time(), cost=0.0, simulated=is_simulated(cooling.model))
            )
        candidate = self._waiting.popleft()
        return candidate, _attempt(candidate, self._request, hedged, skipped)

    async def _race(self, first: Candidate, attempt: Reply) -> Reply:
        """Like one attempt, but a silent candidate is joined by the next. The first to give output wins."""
        race = _Race()
        try:
            patience = self._enter(race, first, attempt)
            while True:
                arrival = await race.next_arrival(patience)
                if arrival is None:
                    patience = self._hedge(race)
                    continue
                racer, item = arrival
                if isinstance(item, BaseException):
                    self._drop_out(race, racer, item)
                    patience = self._hedge(race)
                    continue
                if racer is race.winner and _is_output(item) and race.losers:
                    # They are first in line again, should the winner break off and `restart_midstream` be set.
                    self._waiting.extendleft(loser.candidate for loser in reversed(race.losers))
                    for cancelled in await race.end_losers():
                        yield AttemptEnded(cancelled)
                yield item
                if isinstance(item, Response):
                    return
        except ModelError:
            for event in await race.close():
                yield event
            raise
        finally:
            await race.close()

    def _enter(self, race: "_Race", candidate: Candidate, attempt: Reply) -> float | None:
        """Returns how long to wait for output before the next candidate joins."""
        race.start(candidate, attempt)
        return candidate.hedge_after if self._waiting else None

    def _hedge(self, race: "_Race") -> float | None:
        if race.winner or not self._waiting:
            return None
        return self._enter(race, *self._next_attempt(hedged=True))

    def _drop_out(self, race: "_Race", racer: "_Racer", error: BaseException) -> None:
        """Raise the error, unless the race can go on without this candidate."""
        race.racers.remove(racer)
        others_go_on = bool(race.racers) and racer is not race.winner
        if not (others_go_on and isinstance(error, ModelError) and racer.candidate.falls_back(error)):
            self._latest = racer.candidate
            raise error


async def _attempt(candidate: Candidate, request: Request, hedged: bool, skipped: list[Attempt]) -> Reply:
    """One candidate's stream, between the events that report it. A wrapped chain reports its own attempts instead."""
    for attempt in skipped:
        yield AttemptEnded(attempt)
    model, label = candidate.model, candidate.label
    started = AttemptStarted(label, hedged, is_simulated(model), getattr(model, "injected", False))
    timer, inner_attempts = AttemptTimer(started), None
    wraps_a_chain = "," in model.spec  # Only a chain's spec has commas.
    if not wraps_a_chain:
        yield started
    try:
        async with model.stream(request) as stream:
            async for event in stream:
                if type(event) is AttemptStarted:
                    inner_attempts = inner_attempts or OpenAttempts()
                    event = replace(event, hedged=hedged or event.hedged)
                if type(event) is not TextDelta or event.text:
                    (inner_attempts or timer).see(event)
                    yield event
            response = _checked(await stream.result(), Response, label)
    except Exception as error:
        failure = _as_model_error(error)
        if inner_attempts is None and isinstance(failure, ModelError):
            failure.model = label
        # An inner attempt is still open if it was the wrapper that failed.
        for each in inner_attempts.take() if inner_attempts else [timer]:
            yield AttemptEnded(each.failed(failure))
        raise failure from failure.__cause__
    if inner_attempts:
        yield replace(response, via=(label, *response.via))
    else:
        yield AttemptEnded(timer.answered(response))
        yield replace(response, model=label, via=())


def _as_model_error(error: Exception) -> Exception:
    """A user's own model may let Python's connection errors through. Any other error is a bug, and stays as it is."""
    if not isinstance(error, ConnectionError | TimeoutError):
        return error
    kind: ErrorKind = "timeout" if isinstance(error, TimeoutError) else "network"
    failure = ModelError(str(error) or type(error).__name__, kind=kind)
    failure.__cause__ = error
    return failure


class AttemptTimer:
    """Follows one attempt from its start, so that it can be described however it ends."""

    def __init__(self, started: AttemptStarted) -> None:
        self._started = started
        self._started_at, self._began = time.time(), time.perf_counter()
        self._first_output: float | None = None
        self._texts: list[str] = []

    def see(self, delta: object) -> None:
        if self._first_output is None:
            self._first_output = self._seconds()
        if type(delta) is TextDelta:
            self._texts.append(delta.text)

    def _seconds(self) -> float:
        return round(time.perf_counter() - self._began, 4)

    def answered(self, response: Response) -> Attempt:
        return self._end("ok", served_model=response.served_model, usage=response.usage, cost=response.cost)

    def cancelled(self) -> Attempt:
        return self._end("cancelled", partial_text="".join(self._texts), injected=self._started.injected)

    def failed(self, error: Exception) -> Attempt:
        if not isinstance(error, ModelError):
            return self._end("error", error=type(error).__name__, partial_text="".join(self._texts))
        error.partial_text = error.partial_text or "".join(self._texts)
        was_refused = self._first_output is None and error.usage is None and error.kind != "timeout"
        return self._end(
            error.kind,
            http_status=error.http_status,
            error=error.message,
            retry_after=error.retry_after,
            partial_text=error.partial_text,
            usage=error.usage,
            cost=0.0 if error.cost is None and was_refused else error.cost,
            injected=error.injected,
        )

    def _end(self, outcome: str, **facts: Any) -> Attempt:
        attempt = Attempt(
            model=self._started.model,
            outcome=outcome,
            started_at=round(self._started_at, 4),
            seconds=self._seconds(),
            first_output=self._first_output,
            hedged=self._started.hedged,
            simulated=self._started.simulated,
            **facts,
        )
        return _checked(attempt, Attempt, attempt.model)


class OpenAttempts:
    """The attempts in a stream that have not ended. A stream that is cancelled can't end them itself."""

    def __init__(self) -> None:
        self._timers: dict[str, AttemptTimer] = {}

    def see(self, event: object) -> None:
        if type(event) is AttemptStarted:
            if not event.hedged:
                self._timers.clear()
            self._timers[event.model] = AttemptTimer(event)
        elif type(event) is AttemptEnded:
            self._timers.pop(event.attempt.model, None)
        elif type(event) is not Restarted:
            for timer in self._timers.values():  # Once there is output, only the winner is open.
                timer.see(event)

    def take(self) -> list[AttemptTimer]:
        timers, self._timers = self._timers, {}
        return list(timers.values())

    def cancel(self) -> list[Attempt]:
        return [timer.cancelled() for timer in self.take()]


def _checked(value: object, kind: type[T], label: str) -> T:
    """A user's own model may return anything, and what is recorded must be readable afterwards."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value, enc_hook=float), type=kind)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{label} gave a malformed {kind.__name__.lower()}: {error}. Correct that model's code."
        ) from None


def _is_output(item: object) -> bool:
    """A reply that finishes properly counts, even if it is empty."""
    return item.attempt.outcome == "ok" if isinstance(item, AttemptEnded) else isinstance(item, Delta | Response)


@dataclass(eq=False)
class _Racer:
    candidate: Candidate
    open_attempts: OpenAttempts = field(default_factory=OpenAttempts)
    task: asyncio.Task[None] = field(init=False)


_Arrival = tuple[_Racer, ModelEvent | Response | BaseException]


class _Race:
    """Attempts that run at the same time, each in a task of its own. The first output cancels the others."""

    def __init__(self) -> None:
        self.racers: list[_Racer] = []
        self.winner: _Racer | None = None
        self.losers: list[_Racer] = []
        self._arrivals: asyncio.Queue[_Arrival] = asyncio.Queue()

    def start(self, candidate: Candidate, attempt: Reply) -> None:
        racer = _Racer(candidate)
        racer.task = asyncio.create_task(self._run(racer, attempt))
        self.racers.append(racer)

    async def _run(self, racer: _Racer, attempt: Reply) -> None:
        try:
            async with aclosing(attempt):
                async for item in attempt:
                    racer.open_attempts.see(item)
                    if self.winner is None and _is_output(item):
                        # Decided here, with no await in between, so that no other can give output first.
                        self.winner = racer
                        self.losers = [other for other in self.racers if other is not racer and other.task.cancel()]
                    self._arrivals.put_nowait((racer, item))
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # Left to escape from a task, `SystemExit` would end the event loop.
            self._arrivals.put_nowait((racer, error))

    async def next_arrival(self, patience: float | None) -> _Arrival | None:
        """None if nothing came in time."""
        try:
            async with asyncio.timeout(None if self.winner else patience):
                return await self._arrivals.get()
        except TimeoutError:
            return None

    async def end_losers(self) -> list[Attempt]:
        losers, self.losers = self.losers, []
        await _wait_for(losers)
        return [attempt for loser in losers for attempt in loser.open_attempts.cancel()]

    async def close(self) -> list[AttemptStarted | AttemptEnded]:
        """Cancel whatever still runs. Returns the events that are needed to account for every attempt."""
        for racer in self.racers:
            racer.task.cancel()
        await _wait_for(self.racers)
        unread = [self._arrivals.get_nowait()[1] for _ in range(self._arrivals.qsize())]
        cancelled = [AttemptEnded(attempt) for racer in self.racers for attempt in racer.open_attempts.cancel()]
        return [item for item in unread if isinstance(item, AttemptStarted | AttemptEnded)] + cancelled


async def _wait_for(racers: list[_Racer]) -> None:
    """Give cancelled attempts a moment to close their sockets."""
    if unfinished := [racer.task for racer in racers if not racer.task.done()]:
        with anyio.CancelScope(shield=True):
            await asyncio.wait(unfinished, timeout=1)
