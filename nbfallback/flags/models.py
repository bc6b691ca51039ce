"""The chain that the model flags describe. Models are imported late, so that help and mistakes are instant."""

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nbfallback.errors import UsageError
from nbfallback.flags import (
    CHANGE_A_MODEL,
    ENDPOINT,
    FALLBACK,
    MODEL_SETTINGS,
    RATE_LIMITS,
    TIMEOUTS,
    Options,
    names_given,
    split_commas,
    values_given,
)
from nbfallback.text import did_you_mean, odd_characters

if TYPE_CHECKING:
    from nbfallback.fallback.chain import Chain
    from nbfallback.providers.model import Model

Expand = Callable[["str | Model"], Sequence["str | Model"]]
"""Gives the specs and models that a name stands for. A model stands for itself."""


def chain_from_flags(
    options: Options,
    models: Sequence["str | Model"],
    *,
    expand: Expand = lambda name: [name],
    default_timeout: float | None = None,
) -> "Chain | None":
    """The chain of `models` and then each --fallback-model, with all the model flags applied.

    With no models it is None, which leaves a follow-up or a resumed run the chain that it had.
    """
    from nbfallback.fallback.chain import as_chain, with_model_fallback

    if not models:
        if changes := names_given(options, CHANGE_A_MODEL):
            raise UsageError(f"{changes[0]} changes a model, so name the model with --model too.")
        return None
    # With its provider named, a word is a bare model name, even if an alias or a variable has that name too.
    if not options.provider:
        models = [model for name in models for model in expand(name)]
    fallbacks: Sequence[str | Model] = split_commas(options.fallback_model)
    if not options.fallback_provider:
        fallbacks = [model for name in fallbacks for model in expand(name)]
    chain = as_chain(_resolve(options, models, fallbacks, default_timeout))
    for injection in options.inject or ():
        chain = _inject(chain, injection, expand)
    fallback_flags = names_given(options, FALLBACK)
    if not fallback_flags:
        return chain
    if len(chain.labels) == 1:
        raise UsageError(f"{fallback_flags[0]} needs a second model to turn to.")
    # Each candidate is passed as a chain of one, so that it keeps the options of the chain that it came from.
    candidates = [chain.only(label) for label in chain.labels]
    with_options = with_model_fallback(
        candidates,
        fall_back_on=split_commas(options.fall_back_on),
        hedge_after=options.hedge,
        restart_midstream=bool(options.restart_midstream),
    )
    return as_chain(with_options)


def _resolve(
    options: Options, models: Sequence["str | Model"], fallbacks: Sequence["str | Model"], default_timeout: float | None
) -> list["Model"]:
    """The candidates in order, with a model in place of each spec."""
    from nbfallback.providers.limits import state_limits
    from nbfallback.providers.registry import resolve_candidates

    candidates = [*models, *fallbacks]
    _require_changeable(options, candidates)
    specs = [model for model in models if isinstance(model, str)]
    fallback_specs = [model for model in fallbacks if isinstance(model, str)]
    timeouts = {
        "first_output_timeout": default_timeout if options.timeout is None else options.timeout,
        "idle_timeout": options.idle_timeout,
    }
    keywords: dict[str, Any] = {name: seconds for name, seconds in timeouts.items() if seconds is not None}
    keywords |= values_given(options, ENDPOINT)
    keywords["settings"] = _model_settings(options)
    resolved = []
    if specs:
        keywords |= {"fallback_models": fallback_specs, "fallback_provider": options.fallback_provider}
        resolved = resolve_candidates(specs, provider=options.provider, **keywords)
    elif fallback_specs:
        resolved = resolve_candidates(fallback_specs, provider=options.fallback_provider, **keywords)
    if limits := values_given(options, RATE_LIMITS):
        state_limits(resolved[0], **limits)
    return [resolved.pop(0) if isinstance(model, str) else model for model in candidates]


def _require_changeable(options: Options, candidates: Sequence["str | Model"]) -> None:
    """Refuse a flag that would have to change a model object. Endpoints and rate limits concern the first only."""
    refused = []
    if not isinstance(candidates[0], str):
        refused += names_given(options, (*ENDPOINT, *RATE_LIMITS))
    if not all(isinstance(model, str) for model in candidates):
        refused += names_given(options, (*TIMEOUTS, *MODEL_SETTINGS))
    if refused:
        raise UsageError(f"{refused[0]} can't change a model that is already made. Give it to resolve_model instead.")


def _model_settings(options: Options) -> dict[str, Any]:
    settings = values_given(options, MODEL_SETTINGS)
    if "extra_body" in settings:
        try:
            settings["extra_body"] = json.loads(settings["extra_body"])
        except (ValueError, RecursionError):
            odd = odd_characters(settings["extra_body"])
            raise UsageError("""--extra-body takes JSON in single quotes, as in '{"top_k": 5}'.""" + odd) from None
    return settings


def _inject(chain: "Chain", injection: str, expand: Expand) -> "Chain":
    from msgspec.structs import replace

    from nbfallback.fallback.chain import Chain
    from nbfallback.simulator import inject

    label, fault = _split_injection(injection, chain.labels, expand)
    return Chain(
        replace(candidate, model=inject(candidate.model, fault)) if candidate.label == label else candidate
        for candidate in chain.candidates
    )


def _split_injection(injection: str, labels: Sequence[str], expand: Expand) -> tuple[str, str]:
    """The label and the fault in `[MODEL=]FAULT`. Both halves may hold `=`, as in `sim/ok:latency=1=503:times=2`."""
    matching = [label for label in labels if injection.startswith(f"{label}=")]
    if matching:
        label = max(matching, key=len)
        return label, injection.removeprefix(f"{label}=")
    name, equals, fault = injection.partition("=")
    is_fault_option = ":" in name and "/" not in name  # as in 503:times=2
    if not equals or is_fault_option:
        return labels[0], injection
    model = expand(name)[0]
    label = model if isinstance(model, str) else model.spec
    if label not in labels:
        hint = did_you_mean(label, labels) or f" The models: {', '.join(labels)}."
        raise UsageError(f"--inject names {name!r}, which is not one of the models.{hint}")
    return label, fault
