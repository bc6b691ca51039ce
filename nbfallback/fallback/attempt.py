"""One try of one candidate, and the `Attempt` that describes it however it ends."""

import time
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from nbfallback.errors import ErrorKind, ModelError, UsageError
from nbfallback.events import AttemptEnded, AttemptStarted, Delta, Restarted, TextDelta
from nbfallback.fallback.admission import Admission
from nbfallback.messages import Attempt, Request, Response
from nbfallback.providers.model import Reply, is_simulated

T = TypeVar("T")


async def stream_attempt(
    admission: Admission, request: Request, hedged: bool = False, note: str | None = None
) -> Reply:
    """One candidate's stream, between the events that report it. A wrapped chain reports its own attempts instead."""
    candidate = admission.candidate
    model, label = candidate.model, candidate.label
    started = AttemptStarted(label, hedged, is_simulated(model), getattr(model, "injected", False), note)
    timer, inner_attempts = AttemptTimer(started), None
    if not candidate.wraps_a_chain:
        yield started
    try:
        with admission.watching():
            async with model.stream(request) as stream:
                async for event in stream:
                    if type(event) is AttemptStarted:
                        inner_attempts = inner_attempts or OpenAttempts()
                        event = replace(event, hedged=hedged or event.hedged)
                    if type(event) is not TextDelta or event.text:
                        if timer.is_silent and isinstance(event, Delta):
                            admission.saw_output()
                        (inner_attempts or timer).see(event)
                        yield event
                response = _checked(await stream.result(), Response, label)
            admission.answered(response.usage)
    except Exception as error:
        failure = _as_model_error(error)
        if isinstance(failure, ModelError):
            failure.model = label if inner_attempts is None else failure.model
            admission.failed(failure)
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

    @property
    def is_silent(self) -> bool:
        return self._first_output is None

    def see(self, delta: object) -> None:
        if self._first_output is None and isinstance(delta, Delta):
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
            note=self._started.note,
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
