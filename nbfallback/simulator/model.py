"""The simulated model, which is both the `sim/` provider and the voice of the loopback server."""

import math
from collections import deque
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, get_args

import anyio
import msgspec
from anyio.lowlevel import checkpoint

from nbfallback.errors import UsageError
from nbfallback.events import TextDelta
from nbfallback.messages import (
    FinishReason,
    Json,
    Message,
    Request,
    Response,
    Usage,
    as_request,
)
from nbfallback.providers.model import ModelStream, Reply
from nbfallback.providers.prices import FREE, Prices, read_prices
from nbfallback.providers.settings import read_settings
from nbfallback.simulator.faults import FAULT_NAMES, FAULT_OPTIONS, Fault, Tries, fail, is_fault, patience
from nbfallback.simulator.options import number, split_options
from nbfallback.simulator.script import Script, Scripted, think
from nbfallback.simulator.speech import Delta, compose, usage_of
from nbfallback.text import did_you_mean

KEPT_REQUESTS = 100
_GLANCE = 0.02
"""Seconds between looks at the model's health while it waits."""
_HEALTHY = ("ok", "fine")
_PRESETS: dict[str, Json] = {
    "ok": {},
    "slow": {"latency": 1.5, "pace": 0.05},
    "echo": {"replies": ["{prompt}"]},
    "thinking": {"reasoning": "Let me read the request, then work out the shortest useful reply."},
    "length": {"finish_reason": "length"},
    "filtered": {"finish_reason": "filtered"},
}
NAMES = (*_PRESETS, *FAULT_NAMES)


@dataclass(slots=True)
class _Course:
    """What is in store for one answer, as of the health that it last saw."""

    request: Request
    pieces: int
    health: Fault | None
    fault: Fault | None = None

    def due(self, sent: int) -> Fault | None:
        return self.fault if self.fault and sent >= min(self.fault.position(self.pieces // 2), self.pieces) else None


class SimulatedModel:
    """A `Model` that follows a script. `simulate` and `resolve_model("sim/...")` make one."""

    simulated = True

    def __init__(
        self,
        replies: Sequence[Scripted] = (),
        *,
        name: str,
        fault: str | int | Fault | None = None,
        latency: float = 0.0,
        pace: float = 0.0,
        price: float = 0.0,
        reasoning: str = "",
        finish_reason: FinishReason | None = None,
        settings: Json | None = None,
        prices: Mapping[str, float] | None = None,
        first_output_timeout: float | None = 120,
        idle_timeout: float | None = 300,
    ) -> None:
        if finish_reason and finish_reason not in (reasons := get_args(FinishReason)):
            hint = did_you_mean(finish_reason, reasons)
            raise UsageError(f"There is no finish reason {finish_reason!r}.{hint} Use: {', '.join(reasons)}.")
        self.name = name.removeprefix("sim/")
        self.spec = f"sim/{self.name}"
        self.request_count = 0
        self.requests: deque[Request] = deque(maxlen=KEPT_REQUESTS)
        """The latest requests, oldest first."""
        self.first_output_timeout, self.idle_timeout = first_output_timeout, idle_timeout
        self.fault: Fault | None = None
        self.latency = self.pace = 0.0
        self.set(health=fault, latency=latency, pace=pace)
        self._script = Script(replies)
        self._tries = Tries(self.spec)
        flat = number("price", price)
        self._prices = Prices(flat, flat) if prices is None else read_prices(prices)
        self._opening = (think(reasoning),) if reasoning else ()
        self._finish_reason = finish_reason
        checked = read_settings(settings)
        self._max_tokens = checked.max_tokens
        story = {
            "script": self._script.identity,
            "fault": msgspec.to_builtins(self.fault),
            "latency": self.latency,  # It decides who wins a hedge, and whether a deadline is missed.
            "prices": self._prices != FREE and msgspec.to_builtins(self._prices),
            "finish_reason": finish_reason,
            "settings": msgspec.to_builtins(checked),
        }
        self.identity = {key: value for key, value in story.items() if value}

    def __repr__(self) -> str:
        return f"<simulated model {self.spec}>"

    def set(
        self,
        health: str | int | Fault | None = None,
        *,
        latency: float | None = None,
        pace: float | None = None,
    ) -> None:
        """Change the weather, also for answers under way. `health` is a fault or `"ok"`.

        The model's identity stays as it was, so a run that it failed can resume once it has healed.
        """
        latency = self.latency if latency is None else number("latency", latency)
        pace = self.pace if pace is None else number("pace", pace)
        if health is not None:
            self.fault = None if str(health).lower() in _HEALTHY else fail(health)
        self.latency, self.pace = latency, pace

    def price(self, usage: Usage) -> float:
        return self._prices.cost(usage)

    def stream(self, request: str | Request, /) -> ModelStream:
        return ModelStream(self._reply(as_request(request)))

    async def _reply(self, request: Request) -> Reply:
        said: list[Delta] = []
        async with aclosing(self.perform(request, self._max_tokens, timed=True)) as performance:
            async for item in performance:
                if isinstance(item, Fault):
                    usage = usage_of(request, said) if said else None
                    raise item.error(
                        model=self.spec,
                        partial_text="".join(delta.text for delta in said if isinstance(delta, TextDelta)),
                        usage=usage,
                        cost=self.price(usage or Usage()),
                    )
                if not isinstance(item, Response):
                    said.append(item)
                yield item

    async def perform(
        self, request: Request, max_tokens: int | None, *, timed: bool
    ) -> AsyncGenerator[Delta | Response | Fault, None]:
        """Deltas at the model's pace, then a `Response` or the fault that ended them.

        Unless `timed`, a silence lasts until the model heals: the caller's deadlines are its own affair.
        """
        self.request_count += 1
        self.requests.append(request)
        turn = self._script.reply_to(request)
        parts, deltas, finish_reason = compose(self._opening + turn.parts, max_tokens, self._finish_reason)
        course = _Course(request, len(deltas), self.fault)
        course.fault = self._tries.draw(request, (self.fault, *turn.faults) if self.fault else turn.faults)
        await checkpoint()
        for sent in range(len(deltas) + 1):
            smooth = not (course.fault or self.fault is not course.health or self._delay(sent))
            if not smooth and (fault := await self._wait(course, sent, timed)):
                yield fault
                return
            if sent < len(deltas):
                yield deltas[sent]
        usage = usage_of(request, deltas)
        message = Message("assistant", parts, self.spec)
        yield Response(message, finish_reason, self.spec, self.name, usage, self.price(usage))

    async def _wait(self, course: _Course, sent: int, timed: bool) -> Fault | None:
        """Pause before the next piece, heeding any change of health. Returns the fault that strikes here."""
        began = anyio.current_time()
        while True:
            if self.fault is not course.health:
                course.health = self.fault
                course.fault = self._tries.draw(course.request, (self.fault,) if self.fault else ())
            fault = course.due(sent)
            silent = fault is not None and fault.silent
            delay = math.inf if silent else self._delay(sent)
            deadline = self._deadline(sent, silent) if timed else math.inf
            left = began + min(delay, deadline) - anyio.current_time()
            if left <= 0:
                return Fault("freeze" if sent else "stall") if deadline < delay else fault
            await anyio.sleep(min(left, _GLANCE))

    def _delay(self, sent: int) -> float:
        return self.pace if sent else self.latency

    def _deadline(self, sent: int, silent: bool) -> float:
        timeout = "idle_timeout" if sent else "first_output_timeout"
        seconds: float | None = getattr(self, timeout)
        return patience(timeout, seconds) if silent else seconds or math.inf


def simulate(
    *replies: Scripted,
    name: str = "scripted",
    fault: str | int | Fault | None = None,
    latency: float = 0.0,
    pace: float = 0.0,
    price: float = 0.0,
    finish_reason: FinishReason | None = None,
    first_output_timeout: float = 120,
    idle_timeout: float = 300,
) -> SimulatedModel:
    """A model, with the spec `sim/<name>`, that gives these replies to the steps of a run, in order.

    Args:
        replies: Each is text, a dict (said as JSON), `call(...)`, `think(...)`, a list of those, or a
            function of the `Request` that returns one. `fail(...)` breaks the reply that holds or follows it.
            Text and arguments can quote `{prompt}`, `{result}`, `{results}` and `{name_of_a_tool}`.
        fault: Breaks every reply, until `model.set("ok")`.
        latency: Seconds before the first output.
        pace: Seconds between words.
        price: US dollars for a million tokens.
        finish_reason: `"length"` stops each reply halfway, and `"filtered"` withholds it.
    """
    return SimulatedModel(
        replies,
        name=name,
        fault=fault,
        latency=latency,
        pace=pace,
        price=price,
        finish_reason=finish_reason,
        first_output_timeout=first_output_timeout,
        idle_timeout=idle_timeout,
    )


def from_spec(name: str, *, called: str | None = None, **config: Any) -> SimulatedModel:
    """The model for `sim/<name>`, such as `ok`, `429:rate=0.3` or `ok:backup:latency=1`."""
    behaviour, options = split_options(name, ("latency", "pace", "price", *FAULT_OPTIONS))
    of_fault = {option: options.pop(option) for option in FAULT_OPTIONS if option in options}
    if is_fault(behaviour):
        return SimulatedModel(name=called or name, fault=fail(behaviour, **of_fault), **options, **config)
    if behaviour not in _PRESETS:
        near = did_you_mean(behaviour, [*NAMES, "401", "429", "503"]).replace(" '", " 'sim/")
        raise UsageError(
            f"There is no simulated model {name!r}.{near} "
            f"Use an HTTP status from 400 to 599, or one of: {', '.join(NAMES)}."
        )
    if of_fault:
        option = next(iter(of_fault))
        raise UsageError(f"`{option}` belongs to a fault, as in sim/429:{option}={of_fault[option]:g}.")
    return SimulatedModel(name=called or name, **(_PRESETS[behaviour] | options), **config)
