"""One request, handed along the candidates until one answers.

- The first delta or proper finish commits to its candidate. Nothing of a loser reaches the consumer.
- After the commit nothing switches, unless `restart_midstream` asks for a visible fresh start.
- Every try ends as an `Attempt`, however it ends.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import aclosing
from typing import Any, TypeVar

import anyio
import msgspec
from msgspec.structs import replace

from nbfallback.errors import ModelError, UsageError
from nbfallback.events import AttemptEnded, AttemptStarted, ModelEvent, Restarted, TextDelta
from nbfallback.fallback.policy import is_retryable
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
            options["fall_back_on"] = [_verdicts(test) for test in self.fall_back_on]
        if self.hedge_after is not None:
            options["hedge_after"] = self.hedge_after
        if self.restart_midstream:
            options["restart_midstream"] = True
        return options


def _verdicts(test: Callable[[ModelError], bool]) -> list[str]:
    """Describe a function by what it says of typical errors. Its source and bytecode are not stable."""
    verdicts = []
    for kind, status in _TYPICAL_ERRORS:
        try:
            if test(ModelError("", kind=kind, http_status=status, model="")):
                verdicts.append(f"{kind}:{status}")
        except Exception:  # it wanted a field that only a real error has
            verdicts.append("?")
    return verdicts


_TYPICAL_ERRORS: list[tuple[Any, int | None]] = [
    *[("bad_request", 400), ("context_overflow", 400), ("filtered", 400), ("bad_request", 422)],
    *[("auth", 401), ("auth", 403), ("not_found", 404), ("quota", 402), ("quota", 429), ("rate_limit", 429)],
    *[("server", 500), ("server", 502), ("overloaded", 503), ("timeout", 504), ("overloaded", 529)],
    *[("timeout", None), ("network", None), ("incomplete", None), ("malformed", None)],
]


def _checked(value: object, kind: type[T], label: str) -> T:
    """A user's own model may return anything, and what is recorded must be read back."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value, enc_hook=float), type=kind)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{label} gave a malformed {kind.__name__.lower()}: {error}. Correct that model's code."
        ) from None


class Relay:
    def __init__(
        self,
        candidates: Iterable[Candidate],
        request: Request,
        observe: Callable[[AttemptStarted | AttemptEnded], None] = lambda event: None,
        is_cooling: Callable[[str], bool] | None = None,
    ) -> None:
        self._waiting = deque(candidates)
        self._request = request
        self._observe = observe
        self._is_cooling = is_cooling
        self._failed: Candidate | None = None
        self.attempts: list[Attempt] = []
        self.committed = False

    async def reply(self) -> Reply:
        while True:
            candidate = self._next_candidate()
            hedging = candidate.hedge_after is not None and self._waiting
            try:
                async with aclosing(self._race(candidate) if hedging else self._attempt(candidate)) as leg:
                    async for item in leg:
                        self.committed = True
                        if type(item) is Response:
                            item = replace(item, attempts=tuple(self.attempts))
                        yield item
                return
            except ModelError as error:
                error.attempts = tuple(self.attempts)
                failed = self._failed
                if not (failed and self._waiting and failed.falls_back(error)):
                    raise
                if self.committed:
                    if not failed.restart_midstream:
                        raise
                    self.committed = False
                    yield Restarted(failed.label, error.message)

    def _next_candidate(self) -> Candidate:
        # The last one is always tried: skipping it would turn a cool-down into a failure.
        while self._is_cooling and len(self._waiting) > 1 and self._is_cooling(self._waiting[0].label):
            skipped = self._waiting.popleft()
            simulated = is_simulated(skipped.model)
            self._end(Attempt(skipped.label, "skipped", time.time(), cost=0.0, simulated=simulated))
        return self._waiting.popleft()

    def _end(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        self._observe(AttemptEnded(attempt))

    async def _attempt(self, candidate: Candidate, hedged: bool = False) -> Reply:
        label, simulated = candidate.label, is_simulated(candidate.model)
        started_at, began = time.time(), time.perf_counter()
        first_output: float | None = None
        texts: list[str] = []

        def end(outcome: str, **facts: Any) -> None:
            times = round(started_at, 4), round(time.perf_counter() - began, 4), first_output
            self._end(
                _checked(Attempt(label, outcome, *times, hedged=hedged, simulated=simulated, **facts), Attempt, label)
            )

        self._observe(AttemptStarted(label, hedged, simulated))
        try:
            try:
                async with candidate.model.stream(self._request) as stream:
                    async for event in stream:
                        if type(event) is TextDelta:
                            if not event.text:
                                continue
                            texts.append(event.text)
                        if first_output is None:
                            first_output = round(time.perf_counter() - began, 4)
                        yield event
                    response = _checked(await stream.result(), Response, label)
            except (ConnectionError, TimeoutError) as error:  # from a user's own model
                kind: Any = "timeout" if isinstance(error, TimeoutError) else "network"
                raise ModelError(str(error) or type(error).__name__, kind=kind) from error
        except ModelError as error:
            self._failed, error.model = candidate, label
            error.partial_text = error.partial_text or "".join(texts)
            refused = first_output is None and error.usage is None and error.kind != "timeout"
            end(
                error.kind,
                http_status=error.http_status,
                error=error.message,
                retry_after=error.retry_after,
                partial_text=error.partial_text,
                usage=error.usage,
                cost=0.0 if error.cost is None and refused else error.cost,
                injected=error.injected,
            )
            raise
        except Exception as error:
            end("error", error=type(error).__name__, partial_text="".join(texts))
            raise
        except BaseException:
            end("cancelled", partial_text="".join(texts), injected=getattr(candidate.model, "injected", False))
            raise
        end("ok", served_model=response.served_model, usage=response.usage, cost=response.cost)
        yield replace(response, model=label)

    async def _race(self, first: Candidate) -> Reply:
        """Like `_attempt`, but a silent candidate is joined by the next. Each runs in a task of its own."""
        arrivals: asyncio.Queue[tuple[Candidate, ModelEvent | Response | Exception]] = asyncio.Queue()
        racing: dict[str, tuple[Candidate, asyncio.Task[None]]] = {}
        tasks: list[asyncio.Task[None]] = []
        decided = False

        async def run(candidate: Candidate, hedged: bool) -> None:
            nonlocal decided
            try:
                async with aclosing(self._attempt(candidate, hedged)) as leg:
                    async for item in leg:
                        if not decided:  # settled here and now, before another leg can get a word in
                            decided = True
                            for loser, task in reversed(racing.values()):
                                if loser is not candidate and task.cancel():
                                    self._waiting.appendleft(loser)
                        arrivals.put_nowait((candidate, item))
            except Exception as error:
                arrivals.put_nowait((candidate, error))

        def start(candidate: Candidate) -> float | None:
            tasks.append(asyncio.create_task(run(candidate, hedged=bool(racing))))
            racing[candidate.label] = candidate, tasks[-1]
            return candidate.hedge_after if self._waiting else None

        patience = start(first)
        winner: Candidate | None = None
        try:
            while True:
                try:
                    async with asyncio.timeout(None if winner else patience):
                        candidate, item = await arrivals.get()
                except TimeoutError:
                    patience = None if decided else start(self._next_candidate())
                    continue
                if not isinstance(item, Exception):
                    if winner is None:
                        winner = candidate
                        await _unwound(task for loser, task in racing.values() if loser is not winner)
                    yield item
                    if isinstance(item, Response):
                        return
                    continue
                del racing[candidate.label]
                others_go_on = racing and candidate is not winner
                if not (others_go_on and isinstance(item, ModelError) and candidate.falls_back(item)):
                    self._failed = candidate
                    raise item
                if self._waiting and not decided:
                    patience = start(self._next_candidate())
        finally:
            for task in tasks:
                task.cancel()
            await _unwound(tasks)


async def _unwound(tasks: Iterable[asyncio.Task[None]]) -> None:
    """Wait for cancelled legs, so that their sockets are closed and their attempts recorded."""
    if pending := [task for task in tasks if not task.done()]:
        with anyio.CancelScope(shield=True):
            await asyncio.wait(pending, timeout=1)
