"""How a model and its fallbacks are named by flags: which provider a bare name has, and which options reach it."""

import os
from collections.abc import Sequence

from nbfallback.errors import UsageError
from nbfallback.messages import Json
from nbfallback.providers.model import Model
from nbfallback.providers.registry import is_provider, known_provider, resolve_model, split_spec


def default_model() -> str:
    """The spec, or the specs with commas between them, for a request that names no model. It may be empty."""
    return os.environ.get("NBFALLBACK_MODEL", "").strip()


def resolve_candidates(
    model: str | None,
    *,
    provider: str | None = None,
    fallback_models: Sequence[str] = (),
    fallback_provider: str | None = None,
    api_base: str | None = None,
    api_key_name: str | None = None,
    settings: Json | None = None,
    **timeouts: float,
) -> list[Model]:
    """The models to try, in order. `model` and each fallback may be a comma-separated list.

    `api_base` and `api_key_name` reach candidates of the primary's provider only, and
    `settings["extra_body"]` reaches the primary alone. `timeouts` are those of `resolve_model`.
    """
    specs = _model_specs(_names(model or ""), provider)
    primary_provider = specs[0][0]
    fallbacks = _names(",".join(fallback_models))
    if not fallback_provider:
        specs += [_fallback_spec(name, primary_provider) for name in fallbacks]
    elif fallbacks:
        specs += [(known_provider(fallback_provider), name) for name in fallbacks]
    else:
        raise UsageError("--fallback-provider needs a --fallback-model.")
    shared_settings = {key: value for key, value in (settings or {}).items() if key != "extra_body"}
    models: list[Model] = []
    for owner, name in specs:
        options: Json = {"settings": (shared_settings if models else settings) or None, **timeouts}
        if owner == primary_provider:
            options |= {"base_url": api_base, "api_key_name": api_key_name}
        models.append(resolve_model(f"{owner}/{name}", **options))
    return models


def _names(value: str) -> list[str]:
    return [name.strip() for name in value.split(",") if name.strip()]


def _model_specs(names: list[str], provider: str | None) -> list[tuple[str, str]]:
    """The provider and the bare name of each model in --model."""
    if provider and names:
        return [(known_provider(provider), name) for name in names]
    primary_provider, primary_name = split_spec(names[0] if names else "")
    specs = [(primary_provider, primary_name)]
    for name in names[1:]:
        # In a list, `anthropic:claude` is a spec. After an Ollama model it is unclear, as Ollama's names look the same.
        is_spec = _starts_with_provider(name) and primary_provider != "ollama"
        specs.append(split_spec(name) if is_spec else _fallback_spec(name, primary_provider))
    return specs


def _fallback_spec(name: str, primary_provider: str) -> tuple[str, str]:
    if "/" in name:
        return split_spec(name)
    if _starts_with_provider(name):
        raise UsageError(
            f"The fallback {name!r} could be a model of {primary_provider} or a provider and its model. "
            f"Write {primary_provider}/{name} or {name.replace(':', '/', 1)}."
        )
    return primary_provider, name


def _starts_with_provider(name: str) -> bool:
    start, colon, _ = name.partition(":")
    return bool(colon) and is_provider(start)
