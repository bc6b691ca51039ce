"""Rate limits: those that the user states, and those that a provider reports in the headers of its replies."""

import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NamedTuple

from nbfallback.errors import require_number

_FIELD = "(?P<field>limit|remaining|reset)"
_UNIT = "(?P<unit>requests|req|tokens|input-tokens|output-tokens)"
_HEADER_NAMES = (
    re.compile(rf"anthropic-ratelimit-{_UNIT}-{_FIELD}"),
    re.compile(rf"x-ratelimit-{_FIELD}(?:-{_UNIT})?(?P<period>-minute|-hour|-day)?"),
)
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|d)")
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


class StatedLimits(NamedTuple):
    """Requests and tokens a minute, as given to `resolve_model`."""

    rpm: float | None = None
    tpm: float | None = None


def state_limits(model: Any, rpm: float | None = None, tpm: float | None = None) -> None:
    """Give a model that has just been made the limits that its requests are paced to."""
    for name, limit in {"rpm": rpm, "tpm": tpm}.items():
        if limit is not None:
            require_number(name, limit, 0.01)
    if rpm or tpm:
        model.stated_limits = StatedLimits(rpm, tpm)


class Allowance(NamedTuple):
    """What a reply's headers say of one limit."""

    name: str
    """A provider may have several limits of one unit, such as for a minute and for a day."""
    unit: str
    """`requests`, `tokens`, `input-tokens` or `output-tokens`."""
    limit: float
    remaining: float
    reset_seconds: float
    """How long after the request was sent the whole limit is available again."""


header_listener: ContextVar[Callable[[Mapping[str, str]], None] | None] = ContextVar("header_listener", default=None)
"""Set during an attempt. The headers come long before the reply ends, and must get past any wrapper."""


def report_headers(headers: Mapping[str, str]) -> None:
    if listener := header_listener.get():
        listener(headers)


def read_allowances(headers: Mapping[str, str], sent_at: float) -> list[Allowance]:
    """Header names are in lower case, and `sent_at` is in seconds since 1970. An incomplete limit is left out."""
    limits: dict[tuple[str, str], dict[str, str]] = {}
    for name in headers:
        if "ratelimit" not in name:
            continue
        for pattern in _HEADER_NAMES:
            if found := pattern.fullmatch(name):
                unit = "requests" if found["unit"] in (None, "req") else found["unit"]
                period = found.groupdict().get("period") or ""
                limits.setdefault((unit, period), {})[found["field"]] = headers[name]
    allowances = []
    for (unit, period), fields in limits.items():
        limit, remaining = _number(fields.get("limit", "")), _number(fields.get("remaining", ""))
        reset = _seconds_until(fields.get("reset", ""), sent_at)
        if limit and remaining is not None and remaining <= limit and reset is not None:
            allowances.append(Allowance(unit + period, unit, limit, remaining, reset))
    return allowances


def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(r"\d{1,15}(\.\d+)?", text.strip()) else None


def _seconds_until(reset: str, sent_at: float) -> float | None:
    """Vendors write a duration such as `6m0s`, a date, plain seconds, or seconds or milliseconds since 1970."""
    number = _number(reset)
    if number is not None:
        if number < 1e9:
            return number
        moment = number / 1000 if number > 1e12 else number
    elif re.fullmatch(f"({_DURATION.pattern}){{1,5}}", reset):
        return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in _DURATION.findall(reset))
    else:
        try:
            moment = datetime.fromisoformat(reset).timestamp()
        except (ValueError, OverflowError):
            return None
    if moment.is_integer() and moment - sent_at < 3:  # It was rounded up, which matters when it is so near.
        moment -= 1
    return max(moment - sent_at, 0.0)
