"""The ways in which a model can be made to fail, and which try of a request each one strikes.

Nothing here is random: whether a fault strikes depends on the request and on how many times in a row this
model has failed it. So a story is the same in every fresh kernel, in whatever order a batch's rows arrive.
"""

from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from http import HTTPStatus
from typing import Any

import msgspec

from nbfallback.errors import ErrorKind, ModelError, UsageError
from nbfallback.messages import Request, Value
from nbfallback.providers.failures import kind_of_status
from nbfallback.simulator.options import number, split_options
from nbfallback.text import did_you_mean

FAULT_OPTIONS = ("times", "rate", "after", "retry_after")
PATIENCE = 2.0
"""Seconds that a simulated silence lasts, unless the user chose a timeout."""
_DEFAULT_TIMEOUTS = {"first_output_timeout": 120, "idle_timeout": 300}
_REMEMBERED_REQUESTS = 50_000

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

    def position(self, halfway: int) -> int:
        """How many pieces of the answer get out before this fault strikes."""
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
        times: Fail only this many tries of each request, so that a retry gets through.
        rate: Fail only this share of tries, from 0 to 1.
        after: Strike after this many pieces of the answer.
        retry_after: Seconds that the error asks the caller to wait.
    """
    given = {"times": times, "rate": rate, "after": after, "retry_after": retry_after}
    options = {option: number(option, value) for option, value in given.items() if value is not None}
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
        return Fault("503", **(options if "rate" in options else {"times": 1} | options))
    return Fault(name, **options)


def is_fault(name: str) -> bool:
    return name in FAULT_NAMES or (len(name) == 3 and name.isascii() and name.isdigit() and name[0] in "45")


def patience(timeout: str, seconds: float | None) -> float:
    """How long a simulated silence lasts, given the value of the timeout of that name."""
    return PATIENCE if seconds is None or seconds == _DEFAULT_TIMEOUTS[timeout] else seconds


class Tries:
    """Counts a model's failures in a row for each request. A success forgets the request."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._failures: OrderedDict[bytes, int] = OrderedDict()

    def draw(self, request: Request, faults: Sequence[Fault]) -> Fault | None:
        """The fault that strikes this try, if any. Those with `times` take their turns in order."""
        if not faults:
            return None
        if faults[0].times is None and faults[0].rate == 1:
            return faults[0]
        key = blake2b(msgspec.json.encode((self._model, request)), digest_size=16).digest()
        failures = unspent = self._failures.pop(key, 0)
        for fault in faults:
            if fault.times is not None and unspent >= fault.times:
                unspent -= fault.times
            elif _chance(key, failures, fault.name) < fault.rate:
                self._failures[key] = failures + 1
                if len(self._failures) > _REMEMBERED_REQUESTS:
                    self._failures.popitem(last=False)
                return fault
        return None


def _chance(key: bytes, failures: int, fault: str) -> float:
    return int.from_bytes(blake2b(f"{failures} {fault}".encode(), key=key, digest_size=4).digest()) / 2**32
