"""The settings that mean the same for every provider. Each codec translates them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta

from nbfallback.errors import UsageError
from nbfallback.messages import Json, Value
from nbfallback.text import did_you_mean

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
V = TypeVar("V", bound=Value)

THINKING_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576, "max": 24576}
"""Tokens for each effort, for older models that take a budget instead."""


class Settings(Value, frozen=True):
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    stop: tuple[str, ...] | None = None
    seed: int | None = None
    reasoning_effort: Effort | None = None
    extra_body: Json | None = None
    """Merged into the request body last, as it is. A None removes that field."""

    @property
    def reasons(self) -> bool:
        return self.reasoning_effort not in (None, "none")


def read_settings(settings: Mapping[str, Any] | None) -> Settings:
    if isinstance(settings, Mapping):
        if isinstance(stop := settings.get("stop"), str):
            settings = {**settings, "stop": [stop]}
        if (effort := settings.get("reasoning_effort")) not in (None, *(efforts := get_args(Effort))):
            hint = did_you_mean(str(effort), efforts)
            raise UsageError(f"reasoning_effort can't be {effort!r}.{hint} Use one of: {', '.join(efforts)}.")
    checked = read_fields(settings or {}, Settings, "setting", " A provider's own options go in extra_body.")
    if reserved := {"messages", "input", "contents", "stream"}.intersection(checked.extra_body or ()):
        raise UsageError(f"extra_body can't set {min(reserved)!r}, which nbfallback fills in.")
    return checked


def read_fields(values: Mapping[str, Any], shape: type[V], noun: str, advice: str = "") -> V:
    """Check a user's dict against a struct. The result shares nothing with it."""
    fields = shape.__struct_fields__
    if not isinstance(values, Mapping):
        raise UsageError(f"Give {noun}s as a dict with any of these keys: {', '.join(fields)}.")
    for name in values:
        if name not in fields:
            hint = did_you_mean(str(name), fields)
            raise UsageError(f"There is no {noun} {name!r}.{hint} Known: {', '.join(fields)}.{advice}")
    try:
        return msgspec.convert(msgspec.to_builtins(dict(values), enc_hook=_plain, str_keys=True), shape)
    except (msgspec.ValidationError, TypeError) as error:
        raise UsageError(f"A {noun} is wrong: {str(error).replace('$.', '')}.") from None


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # a sweep over `np.linspace` yields numpy's own floats
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not JSON")
