"""A fault laid over any model, so that a live one can be broken on purpose. Its errors always say so."""

from typing import Any

import anyio
import msgspec

from nbfallback.errors import ModelError, UsageError
from nbfallback.events import TextDelta
from nbfallback.messages import Request, Usage, as_request
from nbfallback.providers.model import Model, ModelStream, Reply, check_ready, is_simulated
from nbfallback.simulator.faults import Fault, Tries, fail, patience

_PIECES_BEFORE_A_CUT = 5
"""The length of a live answer isn't known ahead, so it can't be cut halfway."""


class InjectedModel:
    def __init__(self, model: Model, fault: Fault) -> None:
        self.model, self.fault = model, fault
        self.spec = model.spec
        self.simulated = is_simulated(model)
        self.injected = fault.times is None and fault.rate == 1
        """It strikes every try, so even one that is cancelled had the fault."""
        inner = getattr(model, "identity", {})
        self.identity = inner | {"injected": [*inner.get("injected", ()), msgspec.to_builtins(fault)]}
        self._tries = Tries(self.spec)
        self._position = fault.position(_PIECES_BEFORE_A_CUT)

    def __repr__(self) -> str:
        return f"<{self.spec} with {self.fault.name} injected>"

    def check_ready(self) -> None:
        if self._position or not self.injected:
            check_ready(self.model)

    def price(self, usage: Usage) -> float | None:
        price = getattr(self.model, "price", None)
        return price(usage) if price else None

    def stream(self, request: str | Request, /) -> ModelStream:
        return ModelStream(self._reply(as_request(request)))

    async def _reply(self, request: Request) -> Reply:
        strikes = self._tries.draw(request, (self.fault,))
        text, sent = [], 0
        if self._position or not strikes:
            async with self.model.stream(request) as stream:
                async for event in stream:
                    yield event
                    if isinstance(event, TextDelta):
                        text.append(event.text)
                    sent += 1
                    if strikes and sent == self._position:
                        break
                if not strikes:
                    yield await stream.result()
                    return
        raise await self._error("".join(text), sent)

    async def _error(self, text: str, sent: int) -> ModelError:
        if self.fault.silent:
            timeout = "idle_timeout" if sent else "first_output_timeout"
            await anyio.sleep(patience(timeout, getattr(self.model, timeout, None)))
        cost = None if self._position and not self.simulated else 0.0
        error = self.fault.error("Injected fault", model=self.spec, partial_text=text, cost=cost, injected=True)
        error.advice = "Remove the injected fault, or add a fallback model."
        return error


def inject(model: str | Model, fault: str | int | Fault, /, **options: Any) -> InjectedModel:
    """The model, or the one for this spec, with a fault laid over it. `options` are those of `fail`."""
    fault = fail(fault, **options)
    if isinstance(model, str):
        from nbfallback.providers.registry import resolve_model

        model = resolve_model(model)
    if not isinstance(model, Model):
        raise UsageError(f"A fault goes over one model or spec, not {type(model).__name__}. Inject each alone.")
    return InjectedModel(model, fault)
