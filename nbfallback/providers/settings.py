"""The settings and prices that a user gives a model. They mean the same for every provider."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta

from nbfallback.errors import UsageError
from nbfallback.messages import Json, Usage, Value
from nbfallback.text import did_you_mean

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)
"""From the least reasoning to the most."""
Rate = Annotated[float, Meta(ge=0, le=1e9)]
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


def read_settings(settings: Mapping[str, Any] | None) -> Settings:
    if isinstance(settings, Mapping):
        if isinstance(settings.get("stop"), str):
            settings = {**settings, "stop": [settings["stop"]]}
        effort = settings.get("reasoning_effort")
        if effort is not None and effort not in EFFORTS:
            hint = did_you_mean(str(effort), EFFORTS)
            raise UsageError(f"reasoning_effort can't be {effort!r}.{hint} Use one of: {', '.join(EFFORTS)}.")
    checked = _read_fields(settings or {}, Settings, "setting", " A provider's own options go in extra_body.")
    if reserved := {"messages", "input", "contents", "stream"}.intersection(checked.extra_body or ()):
        raise UsageError(f"extra_body can't set {min(reserved)!r}, which nbfallback fills in.")
    return checked


def _read_fields(values: Mapping[str, Any], struct: type[V], noun: str, advice: str = "") -> V:
    """Check a user's dict against a struct. The result shares nothing with it."""
    fields = struct.__struct_fields__
    if not isinstance(values, Mapping):
        raise UsageError(f"Give {noun}s as a dict with any of these keys: {', '.join(fields)}.")
    for name in values:
        if name not in fields:
            hint = did_you_mean(str(name), fields)
            raise UsageError(f"There is no {noun} {name!r}.{hint} Known: {', '.join(fields)}.{advice}")
    try:
        return msgspec.convert(msgspec.to_builtins(dict(values), enc_hook=_from_numpy, str_keys=True), struct)
    except (msgspec.ValidationError, TypeError) as error:
        raise UsageError(f"A {noun} is wrong: {str(error).replace('$.', '')}.") from None


def _from_numpy(value: Any) -> Any:
    if hasattr(value, "tolist"):  # a sweep over `np.linspace` yields numpy's own floats
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not JSON")


class Prices(Value, frozen=True):
    """US dollars a million tokens. Cached tokens cost as much as other input unless they have a rate."""

    input: Rate
    output: Rate
    cache_read: Rate | None = None
    cache_write: Rate | None = None

    def cost(self, usage: Usage) -> float:
        fresh = max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0)
        return (
            fresh * self.input
            + usage.cache_read_tokens * (self.input if self.cache_read is None else self.cache_read)
            + usage.cache_write_tokens * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / 1e6


FREE = Prices(0, 0)


def read_prices(prices: Mapping[str, float]) -> Prices:
    return _read_fields(prices, Prices, "price")


def listed_cost(price_list: str, model: str, usage: Usage) -> float | None:
    """US dollars by the list that ships with genai-prices. An unknown price is None, never zero."""
    import genai_prices  # late: it takes a tenth of a second

    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        web_searches=usage.web_searches or None,
    )
    try:
        return float(genai_prices.calc_price(counts, model, provider_id=price_list).total_price)
    except (LookupError, ValueError):  # an unlisted model, or counts that don't add up
        return None
