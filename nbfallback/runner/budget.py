"""`max_cost`, for one run or for all the rows of a batch.

A request's cost is known only when it ends, so money is set aside for each one in flight. One that does not fit waits
for the others to end. The limit is then passed by about the cost of one request, however many jobs there are, and by
a tenth if the requests in flight suddenly cost ten times as much as any before them.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from nbfallback.errors import LimitError
from nbfallback.fallback.chain import Chain
from nbfallback.messages import Attempt, CostTotal, Request, Usage
from nbfallback.providers.model import price_of
from nbfallback.tokens import rough_tokens

SAFETY_FACTOR, TOLERANCE = 10, 0.1


class Budget:
    def __init__(self, limit: float | None, spender: str, spent: CostTotal | None = None) -> None:
        """`spender` is for messages, as in "This batch"."""
        self.limit, self._spender, self.spent = limit, spender, spent or CostTotal()
        self._reserved: list[float] = []
        self._queue, self._released = asyncio.Lock(), asyncio.Event()
        self._answers = 0
        self._input_ratio, self._most_output, self._dearest = 1.0, 0, 0.0

    def require_prices(self, chain: Chain) -> None:
        if self.limit is not None:
            for candidate in chain.candidates:
                if price_of(candidate.model, Usage(1, 1)) is None:
                    raise _unknown_price(candidate.label)

    def refusal(self) -> LimitError | None:
        """Why no further request may be made, if none may."""
        if self.limit is None:
            return None
        if self.spent.unpriced:
            return _unknown_price(self.spent.unpriced)
        if self.spent.known < self.limit:
            return None
        return LimitError(
            f"{self._spender} has spent ${self.spent.known:.4g}, and max_cost is ${self.limit:g}. "
            "Raise the limit and run it again: it continues from here."
        )

    @asynccontextmanager
    async def reserving(
        self,
        chain: Chain,
        request: Request,
        attempts: Sequence[Attempt],
        waiting: Callable[[], AbstractAsyncContextManager[None]],
    ) -> AsyncIterator[None]:
        """Set money aside for a request. The block adds the request's attempts to `attempts` and to `spent`."""
        if self.limit is None:
            yield
            return
        tokens, made_before = rough_tokens(request), len(attempts)
        async with waiting(), self._queue:
            while True:
                left = self.limit - self.spent.known
                amount = self._worst_cost(chain, tokens, left)
                if not self._reserved or sum(self._reserved) + amount <= left + TOLERANCE * self.limit:
                    break
                self._released.clear()
                await self._released.wait()
        self._reserved.append(amount)
        try:
            yield
        finally:
            self._reserved.remove(amount)
            self._learn(attempts[made_before:], tokens)
            self._released.set()

    def _worst_cost(self, chain: Chain, tokens: int, left: float) -> float:
        """At the dearest candidate's price, since an outage would send all the requests in flight there."""
        priced = chain.price(Usage(int(tokens * self._input_ratio), self._most_output)) or 0.0
        # A few answers say little about the next, so the first goes alone, and each answer lets twice as many go.
        return max(SAFETY_FACTOR * max(priced, self._dearest), left / 2.0 ** min(self._answers, 60))

    def _learn(self, attempts: Sequence[Attempt], tokens: int) -> None:
        if any(attempt.outcome == "ok" or attempt.cost for attempt in attempts):
            usage = Usage.total(attempt.usage for attempt in attempts)
            self._answers += 1
            self._input_ratio = max(self._input_ratio, usage.input_tokens / tokens)
            self._most_output = max(self._most_output, usage.output_tokens)
            self._dearest = max(self._dearest, CostTotal(attempts).known)


def _unknown_price(label: str) -> LimitError:
    return LimitError(
        f"max_cost can't be kept: the price of {label} is unknown. "
        "Give it with `resolve_model(..., prices=...)` or a `price` method, or drop max_cost."
    )
