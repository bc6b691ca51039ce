"""What a model is.

`spec` and `stream` are all that one needs. It may also have:

- `identity`: JSON for whatever else decides its answers (`endpoint`, `settings`, a script). It goes into an
  unnamed run's id, so it holds no key and no timeout.
- `check_ready()`: raises if a request can't be made, as with a missing key.
- `check_request(request)`: raises a `UsageError` if it can't take this request, as with a PDF for a text model.
- `with_settings(settings)`: a copy of it with these settings on top of its own.
- `stated_limits`: the `StatedLimits` to which its requests are paced.
- `price(usage)`: US dollars, or None where the price is unknown.
- `simulated`: true if its answers are made up.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from copy import copy
from typing import Any, Protocol, Self, runtime_checkable

from nbfallback.errors import ModelError, UsageError
from nbfallback.events import ModelEvent
from nbfallback.messages import Json, Request, Response, Usage
from nbfallback.providers.limits import StatedLimits
from nbfallback.providers.think_tags import with_reasoning_apart

Reply = AsyncGenerator[ModelEvent | Response, None]
"""Events, then one `Response`."""


class Stream(Protocol):
    def __aiter__(self) -> AsyncIterator[ModelEvent]: ...

    async def result(self) -> Response: ...


@runtime_checkable
class Model(Protocol):
    @property
    def spec(self) -> str: ...

    def stream(self, request: str | Request, /) -> AbstractAsyncContextManager[Stream]: ...


class ModelStream:
    """Makes what `Model.stream` returns out of an async generator that yields deltas, then a `Response`."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._outcome: Response | Exception | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._reply.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ModelEvent:
        try:
            item = await self._reply.__anext__()
        except StopAsyncIteration:
            if self._outcome is not None:
                raise
            self._outcome = ModelError("The stream ended with no finish signal.", kind="incomplete")
            raise self._outcome from None
        except Exception as error:
            self._outcome = error
            raise
        if isinstance(item, Response):
            self._outcome = with_reasoning_apart(item)
            raise StopAsyncIteration
        return item

    async def result(self) -> Response:
        """Read whatever is left of the stream, and return the whole reply."""
        while self._outcome is None:
            await anext(self, None)
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


class WrapperModel:
    """A model that passes everything on to another. Subclass it and override `stream` to log or change requests."""

    def __init__(self, wrapped: Model) -> None:
        self.wrapped = wrapped

    @property
    def spec(self) -> str:
        return self.wrapped.spec

    @property
    def identity(self) -> Json:
        return dict(getattr(self.wrapped, "identity", {}))

    @property
    def simulated(self) -> bool:
        return is_simulated(self.wrapped)

    def check_ready(self) -> None:
        check_ready(self.wrapped)

    def check_request(self, request: Request) -> None:
        check_request(self.wrapped, request)

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        changed = copy(self)
        changed.wrapped = with_settings(self.wrapped, settings)
        return changed

    @property
    def stated_limits(self) -> StatedLimits:
        return stated_limits_of(self.wrapped)

    def price(self, usage: Usage) -> float | None:
        return price_of(self.wrapped, usage)

    def stream(self, request: str | Request, /) -> AbstractAsyncContextManager[Stream]:
        return self.wrapped.stream(request)


def identity_of(model: Model) -> Json:
    return {"spec": model.spec, **getattr(model, "identity", {})}


def check_ready(model: Model) -> None:
    if check := getattr(model, "check_ready", None):
        check()


def check_request(model: Model, request: Request) -> None:
    if check := getattr(model, "check_request", None):
        check(request)


def with_settings(model: Model, settings: Mapping[str, Any]) -> Model:
    change = getattr(model, "with_settings", None)
    if change is None:
        raise UsageError(f"{model.spec} takes no settings. Give them to the model when you make it.")
    changed: Model = change(settings)
    return changed


def stated_limits_of(model: Model) -> StatedLimits:
    return getattr(model, "stated_limits", StatedLimits())


def is_simulated(model: Model) -> bool:
    return bool(getattr(model, "simulated", False))


def price_of(model: Model, usage: Usage) -> float | None:
    price = getattr(model, "price", None)
    return price(usage) if price else None
