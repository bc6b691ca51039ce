"""Reads the model flags that the magic and the command line share."""

import re
from collections.abc import Sequence

from nbfallback.errors import UsageError
from nbfallback.messages import Json
from nbfallback.providers.model import Model
from nbfallback.providers.registry import is_provider, known_provider, resolve_model, split_spec


def resolve_candidates(
    model: str | None,
    *,
    provider: str | None = None,
    fallback_models: Sequence[str] = (),
    fallback_provider: str | None = None,
    api_base: str | None = None,
    api_key_name: str | None = None,
    settings: Json | None = None,
    first_output_timeout: float = 120,
    idle_timeout: float = 300,
) -> list[Model]:
    """The models to try, in order. `model` and each fallback may be a comma-separated list.

    `api_base` and `api_key_name` reach candidates of the primary's provider only, and
    `settings["extra_body"]` reaches the primary alone.
    """
    first, *others = _names(model or "") or [""]
    primary, name = (known_provider(provider), first) if provider and first else split_spec(first)
    specs = [(primary, name)]
    specs += [(primary, other) if provider else _listed(other, primary) for other in others]
    fallbacks = [name for value in fallback_models for name in _names(value)]
    if fallback_provider and not fallbacks:
        raise UsageError("--fallback-provider needs a --fallback-model.")
    specs += [
        (known_provider(fallback_provider), name) if fallback_provider else _fallback(name, primary)
        for name in fallbacks
    ]
    portable = {key: value for key, value in (settings or {}).items() if key != "extra_body"}
    return [
        resolve_model(
            f"{owner}/{name}",
            base_url=api_base if owner == primary else None,
            api_key_name=api_key_name if owner == primary else None,
            settings=(portable if position else settings) or None,
            first_output_timeout=first_output_timeout,
            idle_timeout=idle_timeout,
        )
        for position, (owner, name) in enumerate(specs)
    ]


def _names(value: str) -> list[str]:
    return [name.strip() for name in value.split(",") if name.strip()]


def _starts_with_provider(name: str) -> bool:
    return bool((match := re.match("([^:/]+):", name)) and is_provider(match[1]))


def _listed(name: str, primary: str) -> tuple[str, str]:
    # A list holds specs, so `anthropic:claude` is one. But Ollama's own names look just the same.
    return split_spec(name) if _starts_with_provider(name) and primary != "ollama" else _fallback(name, primary)


def _fallback(name: str, primary: str) -> tuple[str, str]:
    if "/" in name:
        return split_spec(name)
    if _starts_with_provider(name):
        raise UsageError(
            f"The fallback {name!r} could be a model of {primary} or a provider and its model. "
            f"Write {primary}/{name} or {name.replace(':', '/', 1)}."
        )
    return primary, name
