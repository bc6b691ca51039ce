"""The `name:option=value:label` form that specs and fault names share. It needs no comma, space or quote."""

import math
from collections.abc import Collection
from typing import Any

from nbfallback.errors import UsageError
from nbfallback.text import did_you_mean

_MOST = {"rate": 1.0}
_WHOLE = ("times", "after")


def split_options(text: str, known: Collection[str]) -> tuple[str, dict[str, Any]]:
    """The name and its options. A bare word only tells two models apart, so it is dropped."""
    name, *fields = text.strip().split(":")
    options = {}
    for option, equals, value in (field.partition("=") for field in fields):
        if not equals and option not in known:
            continue
        if option not in known:
            hint = did_you_mean(option, known)
            raise UsageError(f"{text!r} has no option {option!r}.{hint} Options: {', '.join(known)}.")
        options[option] = number(option, value)
    return name.lower(), options


def number(option: str, value: object) -> Any:
    """An option's value as a number in its range."""
    most, whole = _MOST.get(option), option in _WHOLE
    try:
        parsed = float(str(value))
    except ValueError:
        parsed = math.nan
    if not 0 <= parsed <= (most or 1e9) or (whole and not parsed.is_integer()):
        wanted = f"a {'whole ' * whole}number, {f'from 0 to {most:g}' if most else '0 or more'}"
        raise UsageError(f"`{option}` must be {wanted}, as in {option}=1, not {value!r}.")
    return int(parsed) if whole else parsed
