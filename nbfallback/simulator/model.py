"""The simulated model, which is both the `sim/` provider and the voice of the loopback server."""

import math
import re
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from typing import Any

import anyio
import msgspec
from anyio.lowlevel import checkpoint

from nbfallback.errors import UsageError, did_you_mean
from nbfallback.events import ReasoningDelta, TextDelta, ToolCallDelta
from nbfallback.messages import (
    FinishReason,
    Image,
    Json,
    Message,
    Part,
    Reasoning,
    Request,
    Response,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    as_request,
)
from nbfallback.providers.model import ModelStream, Reply
from nbfallback.simulator.faults import FAULT_NAMES, FAULT_OPTIONS, Fault, Tries, fail, is_fault, patience
from nbfallback.simulator.options import number, split_options
from nbfallback.simulator.script import Said, Script, Scripted, think

Delta = TextDelta | ReasoningDelta | ToolCallDelta

KEPT_REQUESTS = 100
_GLANCE = 0.02
"""Seconds between looks at the model's health while it waits."""
_PIECE = re.compile(r"\s*\S{1,24}|\s+")
_HEALTHY = ("ok", "fine")
_PRESETS: dict[str, Json] = {
    "ok": {},
    "slow": {"latency": 1.5, "pace": 0.05},
    "echo": {"replies": ["{prompt}"]},
    "thinking": {"reasoning": "Let me read the request, then work out the shortest useful reply."},
    "length": {"finish_reason": "length"},
    "filtered": {"finish_reason": "filtered"},
}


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
        first_output_timeout: float | None = 120,
        idle_timeout: float | None = 300,
    ) -> None:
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
        self._price = number("price", price)
        self._opening = (think(reasoning),) if reasoning else ()
        self._finish_reason = finish_reason
        self._max_tokens = (settings or {}).get("max_tokens")
        story = {
            "script": self._script.identity,
            "fault": msgspec.to_builtins(self.fault),
            "latency": self.latency,  # It decides who wins a hedge, and whether a deadline is missed.
            "price": self._price,
            "finish_reason": finish_reason,
            "settings": settings,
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
            self.fault = None if health in _HEALTHY else fail(health)
        self.latency, self.pace = latency, pace

    def price(self, usage: Usage) -> float:
        return float(self._price * (usage.input_tokens + usage.output_tokens) / 1e6)

    def stream(self, request: str | Request, /) -> ModelStream:
        return ModelStream(self._reply(as_request(request)))

    async def _reply(self, request: Request) -> Reply:
        said: list[Delta] = []
        async with aclosing(self.perform(request, self._max_tokens, timed=True)) as performance:
            async for item in performance:
                if isinstance(item, Fault):
                    usage = _usage(request, said) if said else None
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
        parts, deltas, finish_reason = _compose(self._opening + turn.parts, max_tokens, self._finish_reason)
        health = self.fault
        fault = self._tries.draw(request, (health, *turn.faults) if health else turn.faults)
        await checkpoint()
        for sent in range(len(deltas) + 1):
            if fault or self.fault is not health or (self.pace if sent else self.latency):
                began = anyio.current_time()
                while True:
                    if self.fault is not health:
                        health = self.fault
                        fault = self._tries.draw(request, (health,) if health else ())
                    due = fault and sent >= min(fault.position(len(deltas) // 2), len(deltas))
                    silent = bool(due and fault and fault.silent)
                    delay = math.inf if silent else self.pace if sent else self.latency
                    deadline = self._deadline(sent, silent) if timed else math.inf
                    left = min(delay, deadline) - (anyio.current_time() - began)
                    if left <= 0:
                        break
                    await anyio.sleep(min(left, _GLANCE))
                if deadline < delay:
                    yield Fault("freeze" if sent else "stall")
                    return
                if fault and due:
                    yield fault
                    return
            if sent < len(deltas):
                yield deltas[sent]
        usage = _usage(request, deltas)
        message = Message("assistant", parts, self.spec)
        yield Response(message, finish_reason, self.spec, self.name, usage, self.price(usage))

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
        replies: Each is text, a dict (said as JSON), `call(...)`, `think(...)`, a list of those, or a function
            of the `Request` that returns one. `fail(...)` breaks the reply that it is in or comes before.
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


def from_spec(name: str, *, prices: Any = None, **config: Any) -> SimulatedModel:
    """The model for `sim/<name>`, such as `ok`, `429:rate=0.3` or `ok:backup:latency=1`."""
    behaviour, options = split_options(name, ("latency", "pace", "price", *FAULT_OPTIONS))
    of_fault = {option: options.pop(option) for option in FAULT_OPTIONS if option in options}
    if is_fault(behaviour):
        return SimulatedModel(name=name, fault=fail(behaviour, **of_fault), **options, **config)
    if behaviour not in _PRESETS:
        names = [*_PRESETS, *FAULT_NAMES]
        near = did_you_mean(behaviour, [*names, "401", "429", "503"]).replace(" '", " 'sim/")
        raise UsageError(
            f"There is no simulated model {name!r}.{near} "
            f"Use an HTTP status from 400 to 599, or one of: {', '.join(names)}."
        )
    if of_fault:
        option = next(iter(of_fault))
        raise UsageError(f"`{option}` belongs to a fault, as in sim/429:{option}={of_fault[option]:g}.")
    return SimulatedModel(name=name, **(_PRESETS[behaviour] | options), **config)


def _compose(
    parts: Sequence[Said], max_tokens: int | None, ending: FinishReason | None
) -> tuple[tuple[Said, ...], list[Delta], FinishReason]:
    """What gets said within the limit, as parts and as deltas of about a token each, and why it ends."""
    if ending == "filtered":
        return (), [], ending
    pieces = list(_pieces(parts))
    total = sum(map(len, pieces))
    room = min(max_tokens or total, max(1, total // 2) if ending == "length" else total)
    said: list[Said] = []
    deltas: list[Delta] = []
    for part, whole in zip(parts, pieces, strict=True):
        kept = whole[: room - len(deltas)]
        deltas += kept
        if kept:
            said.append(part if len(kept) == len(whole) else _cut(part, kept))
    calls = [part for part in said if isinstance(part, ToolCall)]
    if room < total or any(call.cut_off for call in calls):
        ending = "length"
    return tuple(said), deltas, ending or ("tool_calls" if calls else "stop")


def _pieces(parts: Sequence[Said]) -> Iterator[list[Delta]]:
    position = 0
    for part in parts:
        if isinstance(part, ToolCall):
            rest = [ToolCallDelta(position, arguments=piece) for piece in _PIECE.findall(part.arguments)]
            yield [ToolCallDelta(position, part.name), *rest]
            position += 1
        else:
            yield list(
                map(TextDelta if isinstance(part, Text) else ReasoningDelta, _PIECE.findall(part.text))
            )


def _cut(part: Said, kept: list[Delta]) -> Said:
    text = "".join(delta.arguments if isinstance(delta, ToolCallDelta) else delta.text for delta in kept)
    return ToolCall(part.id, part.name, text, True) if isinstance(part, ToolCall) else type(part)(text)


def _usage(request: Request, deltas: list[Delta]) -> Usage:
    characters = len(request.system or "") + sum(
        _characters(part) for message in request.messages for part in message.parts
    )
    return Usage(
        input_tokens=math.ceil(characters / 4) + 4 + 40 * len(request.tools),
        output_tokens=len(deltas),
        reasoning_tokens=sum(isinstance(delta, ReasoningDelta) for delta in deltas),
    )


def _characters(part: Part) -> int:
    match part:
        case Text():
            return len(part.text)
        case ToolCall():
            return len(part.name) + len(part.arguments)
        case ToolResult():
            return len(part.content)
        case Image():
            return 1000
        case Reasoning():
            return 0
