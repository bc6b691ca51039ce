"""A list of candidates that is itself a model."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from nbfallback.errors import ModelError, UsageError
from nbfallback.fallback.admission import Traffic, current_traffic
from nbfallback.fallback.health import HealthScope
from nbfallback.fallback.policy import Candidate, fall_back_test, is_retryable
from nbfallback.fallback.request import ChainRequest
from nbfallback.messages import Json, Request, Usage, as_request
from nbfallback.providers.model import (
    Model,
    ModelStream,
    check_ready,
    check_request,
    identity_of,
    is_simulated,
    price_of,
    with_settings,
)
from nbfallback.providers.registry import resolve_model

Models = str | Model | Iterable[str | Model]


class Chain:
    """Candidates in order. It is flat, so each label names a leaf, and no two labels are alike."""

    def __init__(self, candidates: Iterable[Candidate]) -> None:
        self.candidates = tuple(candidates)
        self.labels = tuple(candidate.label for candidate in self.candidates)
        self.spec = ",".join(self.labels)

    def __repr__(self) -> str:
        return f"<Chain {self.spec}>"

    @property
    def identity(self) -> Json:
        return {"candidates": [identity_of(each.model) | each.options for each in self.candidates]}

    @property
    def simulated(self) -> bool:
        return all(is_simulated(candidate.model) for candidate in self.candidates)

    def check_ready(self) -> None:
        """A fallback's missing key is reported now, not during the outage."""
        for candidate in self.candidates:
            check_ready(candidate.model)

    def check_request(self, request: Request) -> None:
        for candidate in self.candidates:
            check_request(candidate.model, request)

    def price(self, usage: Usage) -> float | None:
        """The dearest candidate's price. None if any candidate's is unknown."""
        prices = [price_of(candidate.model, usage) for candidate in self.candidates]
        return None if None in prices else max(price or 0.0 for price in prices)

    def only(self, label: str) -> "Chain":
        return Chain(candidate for candidate in self.candidates if candidate.label == label)

    def with_settings(self, settings: Mapping[str, Any]) -> "Chain":
        return Chain(replace(each, model=with_settings(each.model, settings)) for each in self.candidates)

    def stream(self, request: str | Request, /) -> ModelStream:
        request, chain = as_request(request), self
        if request.pin:
            label, *inner_labels = request.pin
            if label not in self.labels:
                raise UsageError(f"The run is pinned to {label}, which is not in the chain {self.spec}. Repin it.")
            request, chain = replace(request, pin=tuple(inner_labels)), self.only(label)
        chain.check_ready()
        traffic = current_traffic.get() or Traffic(HealthScope(shares=False))
        in_order = sorted(chain.candidates, key=lambda candidate: candidate.label not in traffic.preferred)
        return ModelStream(ChainRequest(in_order, request, traffic).reply())


def with_model_fallback(
    candidates: Models,
    *,
    fall_back_on: Callable[[ModelError], bool] | Iterable[str] = is_retryable,
    hedge_after: float | None = None,
    restart_midstream: bool = False,
) -> Model:
    """One model that tries each candidate in turn, and commits to the first that gives real output.

    Args:
        candidates: Specs such as `openai/gpt-6.2-sol`, or models.
        fall_back_on: A function that says whether an error moves on to the next candidate, or the kinds of error
            that do so besides the usual ones, such as `["invalid_output", "context_overflow"]`.
        hedge_after: Seconds of silence after which the next candidate starts as well.
        restart_midstream: After a break in mid-answer, send `Restarted` and start the next candidate afresh.
    """
    test = fall_back_test(fall_back_on)
    if hedge_after is not None and not (isinstance(hedge_after, int | float) and hedge_after >= 0):
        raise UsageError(f"hedge_after is a number of seconds, 0 or more, not {hedge_after!r}.")
    models = _resolve(candidates)
    if len(models) == 1:
        return models[0]
    hedge_after = None if hedge_after is None else float(hedge_after)
    return _flatten(Candidate("", model, (test,), hedge_after, restart_midstream) for model in models)


def as_chain(models: Models) -> Chain:
    return _flatten(Candidate("", model) for model in _resolve(models))


def _resolve(models: Models) -> list[Model]:
    if isinstance(models, str):
        models = models.replace(",", " ").split() if "," in models else [models]
    listed = list(models) if isinstance(models, Iterable) else [models]
    if not listed:
        raise UsageError("Name at least one model, such as 'openai/gpt-6.2-sol', or 'sim/ok' to try it with no key.")
    resolved = [resolve_model(model) if isinstance(model, str) else model for model in listed]
    for model in resolved:
        if not (hasattr(model, "spec") and hasattr(model, "stream")):
            raise UsageError(
                f"A {type(model).__name__} is not a model. "
                "Give a spec such as 'openai/gpt-6.2-sol', or an object with `spec` and `stream`."
            )
    return resolved


def _flatten(candidates: Iterable[Candidate]) -> Chain:
    seen: Counter[str] = Counter()
    labelled = []
    leaves = [leaf for candidate in candidates for leaf in _leaves(candidate)]
    for leaf in leaves:
        spec = leaf.model.spec
        seen[spec] += 1
        labelled.append(replace(leaf, label=spec if seen[spec] == 1 else f"{spec}#{seen[spec]}"))
    return Chain(labelled)


def _leaves(outer: Candidate) -> Iterator[Candidate]:
    """A nested chain's leaves move on for its reasons and for those of the chain around it."""
    if not isinstance(outer.model, Chain):
        yield outer
        return
    for inner in outer.model.candidates:
        yield replace(
            inner,
            fall_back_on=tuple(dict.fromkeys(inner.fall_back_on + outer.fall_back_on)),
            hedge_after=outer.hedge_after if inner.hedge_after is None else inner.hedge_after,
            restart_midstream=inner.restart_midstream or outer.restart_midstream,
        )
