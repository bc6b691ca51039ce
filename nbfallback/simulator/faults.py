"""The ways in which a model can be made to fail, which attempts they hit, and how one is injected into any model.

Nothing here is random: whether a fault hits depends on the request and on how many times in a row this model
has failed it. So the failures are the same in every fresh kernel, in whatever order a batch's rows arrive.
"""

import math
import re
from collections import OrderedDict
from collections.abc import Collection, Sequence
from hashlib import blake2b
from http import HTTPStatus
from typing import Any

import anyio
import msgspec

from nbfallback.errors import ErrorKind, ModelError, UsageError
from nbfallback.events import Delta, ModelEvent, TextDelta
from nbfallback.fallback.policy import is_retryable
from nbfallback.messages import Json, Request, Value, as_request
from nbfallback.providers.failures import kind_of_status
from nbfallback.providers.model import Model, ModelStream, Reply, WrapperModel
from nbfallback.providers.registry import resolve_model
from nbfallback.simulator.limits import WORD_OPTIONS
from nbfallback.text import did_you_mean

FAULT_OPTIONS = ("times", "rate", "after", "retry_after")
DEFAULT_SILENCE = 2.0
"""Seconds that a simulated silence lasts, unless the user chose a timeout."""
_DEFAULT_TIMEOUTS = {"first_output_timeout": 120, "idle_timeout": 300}
_REMEMBERED_REQUESTS = 50_000
_INJECTED_AFTER = 5
"""Deltas before an injected fault that would hit halfway, since a real answer's length isn't known ahead."""

_NAMED: dict[str, tuple[ErrorKind, int | None, str]] = {
    "network": ("network", None, "The connection was dropped."),
    "stall": ("timeout", None, "No output came in time."),
    "overloaded": ("overloaded", None, "The stream opened with HTTP 200, then reported an overload."),
    "midstream": ("incomplete", None, "The stream ended with no finish signal."),
    "freeze": ("timeout", None, "The answer stopped coming."),
    "quota": ("quota", 429, "The account has no credit left."),
    "overflow": ("context_overflow", 400, "The prompt is too long for the maximum context length."),
}
FAULT_NAMES = (*_NAMED, "flaky")
_PHRASES = {status.value: status.phrase for status in HTTPStatus} | {529: "Overloaded"}


class Fault(Value, frozen=True):
    name: str
    times: int | None = None
    rate: float = 1.0
    after: int | None = None
    retry_after: float | None = None

    @property
    def silent(self) -> bool:
        return self.name in ("stall", "freeze")

    @property
    def hits_always(self) -> bool:
        return self.times is None and self.rate == 1

    def deltas_before(self, halfway: int) -> int:
        """How many deltas of the answer get out before this fault hits."""
        if self.after is not None:
            return self.after
        return max(1, halfway) if self.name in ("midstream", "freeze") else 0

    def error(self, label: str = "Simulated", **fields: Any) -> ModelError:
        if self.name in _NAMED:
            kind, status, message = _NAMED[self.name]
        else:
            status = int(self.name)
            kind, message = kind_of_status(status), f"{_PHRASES.get(status, 'Error')}."
        return ModelError(f"{label}: {message}", kind=kind, http_status=status, retry_after=self.retry_after, **fields)


def fail(
    fault: str | int | Fault,
    /,
    *,
    times: int | None = None,
    rate: float | None = None,
    after: int | None = None,
    retry_after: float | None = None,
) -> Fault:
    """A fault, from an HTTP status or a name, such as `429`, `"stall"` or `"503:times=2"`.

    Args:
        times: Fail only this many attempts at each request, so that a retry gets through.
        rate: Fail only this share of attempts, from 0 to 1.
        after: Fail after this many pieces of the answer.
        retry_after: Seconds that the error asks the caller to wait.
    """
    given = {"times": times, "rate": rate, "after": after, "retry_after": retry_after}
    options = {option: parse_number(option, value) for option, value in given.items() if value is not None}
    if isinstance(fault, Fault):
        return msgspec.structs.replace(fault, **options)
    name, written = split_options(str(fault), FAULT_OPTIONS)
    options = written | options
    if not is_fault(name):
        raise UsageError(
            f"There is no fault {name!r}.{did_you_mean(name, FAULT_NAMES)} "
            f"Use an HTTP status from 400 to 599, or one of: {', '.join(FAULT_NAMES)}."
        )
    if name == "flaky":
        name = "503"
        if "rate" not in options:
            options.setdefault("times", 1)
    return Fault(name, **options)


def is_fault(name: str) -> bool:
    return name in FAULT_NAMES or re.fullmatch("[45][0-9][0-9]", name) is not None


def silence_seconds(model: Model, *, after_output: bool) -> float:
    """How long a simulated silence lasts: as long as the model's timeout, unless that is the long default."""
    timeout = "idle_timeout" if after_output else "first_output_timeout"
    seconds: float | None = getattr(model, timeout, None)
    return DEFAULT_SILENCE if seconds is None or seconds == _DEFAULT_TIMEOUTS[timeout] else seconds


class FaultSelector:
    """Decides which fault hits an attempt, from how many times in a row the model has failed that request."""

    def __init__(self, spec: str) -> None:
        self._spec = spec
        self._failures: OrderedDict[bytes, int] = OrderedDict()

    def select(self, request: Request, faults: Sequence[Fault]) -> Fault | None:
        """Faults with `times` take their turns in order. If none hits, the request's count starts again."""
        if not faults:
            return None
        if faults[0].hits_always:
            return faults[0]
        key = blake2b(msgspec.json.encode((self._spec, request)), digest_size=16).digest()
        failures = self._failures.pop(key, 0)
        spent = 0  # how many of those failures the earlier faults account for
        for fault in faults:
            if fault.times is not None and failures >= spent + fault.times:
                spent += fault.times
                continue
            digest = blake2b(f"{failures} {fault.name}".encode(), key=key, digest_size=4).digest()
            if int.from_bytes(digest) / 2**32 < fault.rate:
                self._failures[key] = failures + 1
                if len(self._failures) > _REMEMBERED_REQUESTS:
                    self._failures.popitem(last=False)
                return fault
        return None


def split_options(text: str, known: Collection[str]) -> tuple[str, dict[str, Any]]:
    """The name and options in `name:option=value:label`. A label only tells two models apart, so it is dropped."""
    name, *fields = text.strip().split(":")
    options = {}
    for field in fields:
        option, equals, value = field.partition("=")
        if option in known:
            options[option] = value.lower() if option in WORD_OPTIONS else parse_number(option, value)
        elif equals:
            hint = did_you_mean(option, known)
            raise UsageError(f"{text!r} has no option {option!r}.{hint} Options: {', '.join(known)}.")
    return name.lower(), options


def parse_number(option: str, value: object) -> Any:
    """An option's value as a number in its range."""
    whole = option in ("times", "after")
    most, limits = (1, "from 0 to 1") if option == "rate" else (1e9, "0 or more")
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 <= number <= most or (whole and not number.is_integer()):
        noun = "whole number" if whole else "number"
        raise UsageError(f"`{option}` must be a {noun}, {limits}, as in {option}=1, not {value!r}.")
    return int(number) if whole else number


class InjectedModel(WrapperModel):
    """Any model with a fault laid over it. The errors that the fault causes say that they were injected."""

    def __init__(self, wrapped: Model, fault: Fault) -> None:
        super().__init__(wrapped)
        self.fault = fault
        self.injected = fault.hits_always
        """Whether even an attempt that was cancelled can be said to have had the fault."""
        self._selector = FaultSelector(self.spec)
        self._deltas_before = fault.deltas_before(_INJECTED_AFTER)

    def __repr__(self) -> str:
        return f"<{self.spec} with {self.fault.name} injected>"

    @property
    def identity(self) -> Json:
        identity = super().identity
        return {**identity, "injected": [*identity.get("injected", ()), msgspec.to_builtins(self.fault)]}

    def check_ready(self) -> None:
        if self._deltas_before or not self.fault.hits_always:  # otherwise no request is ever sent
            super().check_ready()

    def stream(self, request: str | Request, /) -> ModelStream:
        return ModelStream(self._reply(as_request(request)))

    async def _reply(self, request: Request) -> Reply:
        hits = self._selector.select(request, (self.fault,)) is not None
        sent: list[ModelEvent] = []
        if self._deltas_before or not hits:
            async with self.wrapped.stream(request) as stream:
                async for event in stream:
                    yield event
                    if isinstance(event, Delta):
                        sent.append(event)
                    if hits and len(sent) == self._deltas_before:
                        break
                if not hits:
                    yield await stream.result()
                    return
        if self.fault.silent:
            await anyio.sleep(silence_seconds(self.wrapped, after_output=bool(sent)))
        may_be_billed = self._deltas_before > 0 and not self.simulated
        cost = None if may_be_billed else 0.0
        error = self.fault.error(
            "Injected fault", model=self.spec, partial_text=text_of(sent), cost=cost, injected=True
        )
        error.advice = f"Remove the injected fault{', or add a fallback model' if is_retryable(error) else ''}."
        raise error


def text_of(events: Sequence[ModelEvent]) -> str:
    return "".join(event.text for event in events if isinstance(event, TextDelta))


def inject(model: str | Model, fault: str | int | Fault, /, **options: Any) -> InjectedModel:
    """The model, or the one for this spec, with a fault laid over it. `options` are those of `fail`."""
    fault = fail(fault, **options)
    if isinstance(model, str):
        model = resolve_model(model)
    if not isinstance(model, Model):
        raise UsageError(f"A fault goes over one model or spec, not {type(model).__name__}. Inject each alone.")
    return InjectedModel(model, fault)
