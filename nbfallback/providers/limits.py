"""Rate limits: those that the user states, and those that a provider reports in the headers of its replies."""

import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Literal, NamedTuple

from nbfallback import clock

Unit = Literal["requests", "tokens", "input-tokens", "output-tokens"]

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


class Allowance(NamedTuple):
    """What a reply's headers say of one limit."""

    name: str
    """A provider may have several limits of one unit, such as for a minute and for a day."""
    unit: Unit
    limit: float
    remaining: float
    reset_seconds: float | None
    """How long until the whole limit is available again."""


allowance_listener: ContextVar[Callable[[list[Allowance]], None] | None] = ContextVar("allowances", default=None)
"""Set during an attempt. The headers come long before the reply ends, and must get past any wrapper."""


def report_headers(headers: Mapping[str, str]) -> None:
    if listener := allowance_listener.get():
        listener(read_allowances(headers))


def read_allowances(headers: Mapping[str, str]) -> list[Allowance]:
    """Header names are in lower case. A limit whose numbers can't be read is left out."""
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
        if limit and remaining is not None and remaining <= limit:
            reset = _seconds_until(fields.get("reset", ""))
            allowances.append(Allowance(unit + period, unit, limit, remaining, reset))  # type: ignore[arg-type]
    return allowances


def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(r"\d{1,15}(\.\d+)?", text.strip()) else None


def _seconds_until(reset: str) -> float | None:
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
    return max(moment - clock.wall(), 0.0)
