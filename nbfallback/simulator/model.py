"""The simulated model, which answers both for the `sim/` provider and behind the loopback server."""

import math
import re
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, get_args

import anyio
import msgspec
from anyio.lowlevel import checkpoint

from nbfallback import clock
from nbfallback.errors import UsageError
from nbfallback.events import Delta, ReasoningDelta, TextDelta, ToolCallDelta
from nbfallback.messages import (
    FinishReason,
    Image,
    Json,
    Message,
    Request,
    Response,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    as_request,
)
from nbfallback.providers.limits import report_headers
from nbfallback.providers.model import ModelStream, Reply, WrapperModel
from nbfallback.providers.settings import FREE, Prices, read_prices, read_settings
from nbfallback.simulator.faults import (
    FAULT_NAMES,
    FAULT_OPTIONS,
    Fault,
    FaultSelector,
    fail,
    is_fault,
    parse_number,
    silence_seconds,
    split_options,
    text_of,
)
from nbfallback.simulator.limits import LIMIT_OPTIONS, RateLimit, RateLimiter
from nbfallback.simulator.script import ReplyPart, Script, Scripted, think
from nbfallback.text import did_you_mean

KEPT_REQUESTS = 100
_TOKEN = re.compile(r"\s*\S{1,24}|\s+")
_POLL_SECONDS = 0.02
"""How often a waiting reply checks whether the model's health has changed."""
_PRESETS: dict[str, Json] = {
    "ok": {},
    "slow": {"latency": 1.5, "pace": 0.05},
    "echo": {"replies": ["{prompt}"]},
    "thinking": {"reasoning": "Let me read the request, then work out the shortest useful reply."},
    "length": {"finish_reason": "length"},
    "filtered": {"finish_reason": "filtered"},
}
NAMES = (*_PRESETS, *FAULT_NAMES)


class _Progress(msgspec.Struct):
    """How far one reply has got, and the fault that awaits it."""

    request: Request
    total: int
    health: Fault | None
    """The model's own fault at the time when `fault` was selected."""
    fault: Fault | None
    sent: int = 0

    def due_fault(self) -> Fault | None:
        if self.fault and self.sent >= min(self.fault.deltas_before(self.total // 2), self.total):
            return self.fault
        return None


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
        limit: RateLimit | None = None,
        settings: Json | None = None,
        prices: Mapping[str, float] | None = None,
        first_output_timeout: float | None = 120,
        idle_timeout: float | None = 300,
    ) -> None:
        reasons = get_args(FinishReason)
        if finish_reason and finish_reason not in reasons:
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
        self._limiter: RateLimiter | None = None
        self.set(health=fault, latency=latency, pace=pace, limit=limit)
        self._script = Script(replies)
        self._selector = FaultSelector(self.spec)
        flat = parse_number("price", price)
        self._prices = Prices(flat, flat) if prices is None else read_prices(prices)
        self._reasoning = (think(reasoning),) if reasoning else ()
        self._finish_reason = finish_reason
        checked = read_settings(settings)
        self._max_tokens = checked.max_tokens
        identity = {
            "script": self._script.identity,
            "fault": msgspec.to_builtins(self.fault),
            "latency": self.latency,  # it decides which model wins a hedge, and whether a deadline is missed
            "prices": None if self._prices == FREE else msgspec.to_builtins(self._prices),
            "finish_reason": finish_reason,
            "limit": msgspec.to_builtins(limit),
            "settings": msgspec.to_builtins(checked),
        }
        self.identity: Json = {key: value for key, value in identity.items() if value}

    def __repr__(self) -> str:
        return f"<simulated model {self.spec}>"

    def set(
        self,
        health: str | int | Fault | None = None,
        *,
        latency: float | None = None,
        pace: float | None = None,
        limit: RateLimit | None = None,
    ) -> None:
        """Change the model's health, speed or limit, also for answers under way. `health` is a fault or `"ok"`.

        The model's identity stays as it was, so a run that it failed can resume once it has healed.
        """
        latency = self.latency if latency is None else parse_number("latency", latency)
        pace = self.pace if pace is None else parse_number("pace", pace)
        if not isinstance(limit, RateLimit | None):
            raise UsageError(f"limit is a RateLimit, such as RateLimit(requests=60), not a {type(limit).__name__}.")
        if limit is not None:
            self._limiter = RateLimiter(limit)
        if health is not None:
            self.fault = None if str(health).lower() in ("ok", "fine") else fail(health)
        self.latency, self.pace = latency, pace

    def price(self, usage: Usage) -> float:
        return self._prices.cost(usage)

    def stream(self, request: str | Request, /) -> ModelStream:
        return ModelStream(self.reply(as_request(request), self._max_tokens))

    def with_settings(self, settings: Mapping[str, Any]) -> "_WithSettings":
        return _WithSettings(self, self.identity.get("settings", {})).with_settings(settings)

    async def reply(self, request: Request, max_tokens: int | None) -> Reply:
        sent: list[Delta] = []
        async with aclosing(self.generate(request, max_tokens, with_timeouts=True)) as items:
            async for item in items:
                if isinstance(item, Fault):
                    usage = _usage(request, sent) if sent else None
                    cost = self.price(usage or Usage())
                    raise item.error(model=self.spec, partial_text=text_of(sent), usage=usage, cost=cost)
                if isinstance(item, dict):
                    report_headers(item)
                    continue
                if not isinstance(item, Response):
                    sent.append(item)
                yield item

    async def generate(
        self, request: Request, max_tokens: int | None, *, with_timeouts: bool
    ) -> AsyncGenerator[dict[str, str] | Delta | Response | Fault, None]:
        """Any rate-limit headers, deltas at the model's pace, and then a `Response` or the fault that ended them.

        The server asks for no timeouts, since its clients have their own. A silence then lasts until the model heals.
        """
        self.request_count += 1
        self.requests.append(request)
        turn = self._script.reply_to(request)
        parts, deltas, finish_reason = _tokenize(self._reasoning + turn.parts, max_tokens, self._finish_reason)
        faults = (self.fault, *turn.faults) if self.fault else turn.faults
        progress = _Progress(request, len(deltas), health=self.fault, fault=self._selector.select(request, faults))
        usage = _usage(request, deltas)
        message = Message("assistant", parts, origin=self.spec)
        response = Response(message, finish_reason, self.spec, self.name, usage=usage, cost=self.price(usage))
        await checkpoint()
        if self._limiter:
            verdict = self._limiter.admit(usage.input_tokens + usage.output_tokens, clock.monotonic())
            yield verdict.headers
            if not verdict.admitted:
                yield Fault("429", retry_after=verdict.retry_after)
                return
        items: list[Delta | Response] = [*deltas, response]
        for item in items:
            may_fail = progress.fault is not None or self.fault is not progress.health
            if may_fail or self._delay(progress):  # otherwise a long answer would pay for `_wait` at each word
                fault = await self._wait(progress, with_timeouts)
                if fault:
                    yield fault
                    return
            yield item
            progress.sent += 1

    async def _wait(self, progress: _Progress, with_timeouts: bool) -> Fault | None:
        """Pause before the next delta, watching for a change of health. Returns the fault that hits here, if any."""
        began = anyio.current_time()
        while True:
            if self.fault is not progress.health:
                progress.health = self.fault
                progress.fault = self._selector.select(progress.request, (self.fault,) if self.fault else ())
            fault = progress.due_fault()
            silent = fault is not None and fault.silent
            delay = math.inf if silent else self._delay(progress)
            timeout = self._timeout(progress, silent) if with_timeouts else math.inf
            left = began + min(delay, timeout) - anyio.current_time()
            if left > 0:
                await anyio.sleep(min(left, _POLL_SECONDS))
            elif timeout < delay:
                return Fault("freeze" if progress.sent else "stall")
            else:
                return fault

    def _timeout(self, progress: _Progress, silent: bool) -> float:
        if silent:
            return silence_seconds(self, after_output=progress.sent > 0)
        seconds = self.idle_timeout if progress.sent else self.first_output_timeout
        return seconds or math.inf

    def _delay(self, progress: _Progress) -> float:
        return self.pace if progress.sent else self.latency


class _WithSettings(WrapperModel):
    """Not a copy, so that the original still counts the requests, and can still be broken or healed."""

    def __init__(self, original: SimulatedModel, settings: Mapping[str, Any]) -> None:
        super().__init__(original)
        self._original, self._settings = original, read_settings(settings)
        self.first_output_timeout, self.idle_timeout = original.first_output_timeout, original.idle_timeout

    @property
    def identity(self) -> Json:
        identity = super().identity | {"settings": msgspec.to_builtins(self._settings)}
        return {key: value for key, value in identity.items() if value}

    def with_settings(self, settings: Mapping[str, Any]) -> "_WithSettings":
        return _WithSettings(self._original, {**msgspec.to_builtins(self._settings), **settings})

    def stream(self, request: str | Request, /) -> ModelStream:
        return ModelStream(self._original.reply(as_request(request), self._settings.max_tokens))


def simulate(
    *replies: Scripted,
    name: str = "scripted",
    fault: str | int | Fault | None = None,
    latency: float = 0.0,
    pace: float = 0.0,
    price: float = 0.0,
    finish_reason: FinishReason | None = None,
    limit: RateLimit | None = None,
    first_output_timeout: float = 120,
    idle_timeout: float = 300,
) -> SimulatedModel:
    """A model, with the spec `sim/<name>`, that gives these replies to the steps of a run, in order.

    Args:
        replies: Each is text, a dict (written as JSON), `call(...)`, `think(...)`, a list of those, or a
            function of the `Request` that returns one. `fail(...)` breaks the reply that holds or follows it.
            Text and arguments can quote `{prompt}`, `{result}`, `{results}` and `{name_of_a_tool}`.
        fault: Breaks every reply, until `model.set("ok")`.
        latency: Seconds before the first output.
        pace: Seconds between words.
        price: US dollars for a million tokens.
        finish_reason: `"length"` stops each reply halfway, and `"filtered"` withholds it.
        limit: Requests past this rate limit get a 429.
    """
    return SimulatedModel(
        replies,
        name=name,
        fault=fault,
        latency=latency,
        pace=pace,
        price=price,
        finish_reason=finish_reason,
        limit=limit,
        first_output_timeout=first_output_timeout,
        idle_timeout=idle_timeout,
    )


def from_spec(name: str, *, alias: str | None = None, **config: Any) -> SimulatedModel:
    """The model for `sim/<name>`, such as `ok`, `429:rate=0.3` or `ok:backup:latency=1`. `alias` renames it."""
    behaviour, options = split_options(name, ("latency", "pace", "price", *FAULT_OPTIONS, *LIMIT_OPTIONS))
    if limit := {option: options.pop(option) for option in LIMIT_OPTIONS if option in options}:
        options["limit"] = RateLimit(**limit)
    fault_options = {option: options.pop(option) for option in FAULT_OPTIONS if option in options}
    if is_fault(behaviour):
        return SimulatedModel(name=alias or name, fault=fail(behaviour, **fault_options), **options, **config)
    if behaviour not in _PRESETS:
        near = did_you_mean(behaviour, [*NAMES, "401", "429", "503"]).replace(" '", " 'sim/")
        raise UsageError(
            f"There is no simulated model {name!r}.{near} "
            f"Use an HTTP status from 400 to 599, or one of: {', '.join(NAMES)}."
        )
    if fault_options:
        option = next(iter(fault_options))
        raise UsageError(f"`{option}` belongs to a fault, as in sim/429:{option}={fault_options[option]:g}.")
    return SimulatedModel(name=alias or name, **(_PRESETS[behaviour] | options), **config)


def _tokenize(
    parts: Sequence[ReplyPart], max_tokens: int | None, finish_reason: FinishReason | None
) -> tuple[tuple[ReplyPart, ...], list[Delta], FinishReason]:
    """As much of a reply as fits the limit, as parts and as deltas of about a token each, and why it ends."""
    if finish_reason == "filtered":
        return (), [], finish_reason
    deltas_by_part = list(_deltas_by_part(parts))
    total = sum(map(len, deltas_by_part))
    limit = max_tokens or total
    if finish_reason == "length":
        limit = min(limit, max(1, total // 2))
    kept: list[ReplyPart] = []
    deltas: list[Delta] = []
    for part, part_deltas in zip(parts, deltas_by_part, strict=True):
        fitting = part_deltas[: limit - len(deltas)]
        deltas += fitting
        if fitting:
            kept.append(part if len(fitting) == len(part_deltas) else _truncated(part, fitting))
    calls = [part for part in kept if isinstance(part, ToolCall)]
    if limit < total or any(call.cut_off for call in calls):
        finish_reason = "length"
    elif not finish_reason:
        finish_reason = "tool_calls" if calls else "stop"
    return tuple(kept), deltas, finish_reason


def _deltas_by_part(parts: Sequence[ReplyPart]) -> Iterator[list[Delta]]:
    position = 0
    for part in parts:
        if isinstance(part, ToolCall):
            arguments = [ToolCallDelta(position, arguments=token) for token in _TOKEN.findall(part.arguments)]
            yield [ToolCallDelta(position, part.name), *arguments]
            position += 1
        else:
            delta_type = TextDelta if isinstance(part, Text) else ReasoningDelta
            yield [delta_type(token) for token in _TOKEN.findall(part.text)]


def _truncated(part: ReplyPart, deltas: list[Delta]) -> ReplyPart:
    text = "".join(delta.arguments if isinstance(delta, ToolCallDelta) else delta.text for delta in deltas)
    return ToolCall(part.id, part.name, text, cut_off=True) if isinstance(part, ToolCall) else type(part)(text)


def _usage(request: Request, deltas: list[Delta]) -> Usage:
    """Plausible counts: a token for four characters of input, and one for each delta of output."""
    characters = len(request.system or "")
    for message in request.messages:
        for part in message.parts:
            if isinstance(part, Text):
                characters += len(part.text)
            elif isinstance(part, ToolCall):
                characters += len(part.name) + len(part.arguments)
            elif isinstance(part, ToolResult):
                characters += len(part.content)
            elif isinstance(part, Image):
                characters += 1000
    return Usage(
        input_tokens=math.ceil(characters / 4) + 4 + 40 * len(request.tools),
        output_tokens=len(deltas),
        reasoning_tokens=sum(isinstance(delta, ReasoningDelta) for delta in deltas),
    )
