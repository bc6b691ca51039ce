"""`max_cost` for a whole batch. It starts from what the rows' runs have cost before, so it survives a resume."""

from dataclasses import dataclass

from nbfallback.errors import LimitError
from nbfallback.messages import Attempt
from nbfallback.runner.model_step import unknown_price


@dataclass
class Budget:
    limit: float | None
    spent: float = 0.0
    unpriced: str | None = None
    """A model that answered at an unknown price."""

    def add(self, cost: float | None, model: str | None) -> None:
        self.spent += cost or 0.0
        if cost is None:
            self.unpriced = model or "an earlier answer"

    def observe(self, attempt: Attempt) -> None:
        if attempt.cost or attempt.outcome == "ok":
            self.add(attempt.cost, attempt.model)

    def refusal(self) -> LimitError | None:
        """Why no further request may be made, if none may."""
        if self.limit is None:
            return None
        if self.unpriced:
            return unknown_price(self.unpriced)
        if self.spent < self.limit:
            return None
        return LimitError(
            f"This batch has spent ${self.spent:.4g}, and max_cost is ${self.limit:g}. "
            "Raise the limit and run it again: it continues from here."
        )
