"""What a call cost in US dollars. An unknown price is None, never zero. Nothing here uses the network."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta

from nbfallback.messages import Usage, Value
from nbfallback.providers.settings import read_fields

Rate = Annotated[float, Meta(ge=0, le=1e9)]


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
    return read_fields(prices, Prices, "price")


def listed_cost(price_list: str, model: str, usage: Usage) -> float | None:
    """The cost by the list that ships with genai-prices."""
    import genai_prices  # late: it takes a tenth of a second

    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    try:
        return float(genai_prices.calc_price(counts, model, provider_id=price_list).total_price)
    except (LookupError, ValueError):  # an unlisted model, or counts that don't add up
        return None
