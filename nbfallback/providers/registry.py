"""Turns `provider/model` into a `Model`. A provider's code loads when it is first named."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from inspect import signature
from typing import TYPE_CHECKING, Any, cast, get_args

from nbfallback.errors import UsageError
from nbfallback.messages import Json, Value
from nbfallback.providers import environment, keys
from nbfallback.providers.endpoint import Endpoint
from nbfallback.providers.limits import state_limits
from nbfallback.providers.model import Model
from nbfallback.providers.presets import ALIASES, MODEL_FAMILIES, PRESETS, Preset, Protocol
from nbfallback.text import did_you_mean

if TYPE_CHECKING:
    from nbfallback.providers.auth import ApiKey

Factory = Callable[..., Model]
FIRST_OUTPUT_SECONDS = 120
LOCAL_FIRST_OUTPUT_SECONDS = 600
"""A local server may first load the model from disk, and Ollama gives up a load when its client does."""


def _simulated_model(name: str, *, base_url: Any, api_key: Any, api_key_name: Any, headers: Any, **options: Any) -> Any:
    """The factory for `sim/`, which has no use for an endpoint or a key.

    The simulator depends on this package and not the other way round, so it is loaded by name, as a plugin is.
    """
    return import_module("nbfallback.simulator.model").from_spec(name, **options)


PROVIDERS: dict[str, Preset | Factory] = {**PRESETS, "sim": _simulated_model}
_BUILT_IN = frozenset(PROVIDERS)
_MAY_BE_REDEFINED = {"bedrock", "vertex", "xai", "together", "fireworks", "cerebras", "huggingface", "lmstudio"}
"""Programs registered these for themselves before they were built in."""


class ProviderInfo(Value, frozen=True):
    name: str
    key_names: tuple[str, ...]
    needs_key: bool
    has_key: bool
    may_sign_in: bool = False
    """Without a key, its cloud's own credentials are used."""


def resolve_model(
    spec: str,
    *,
    base_url: str | None = None,
    api_key: "ApiKey | None" = None,
    api_key_name: str | None = None,
    headers: Mapping[str, str] | None = None,
    settings: Json | None = None,
    prices: Mapping[str, float] | None = None,
    first_output_timeout: float | None = None,
    idle_timeout: float = 300,
    rpm: float | None = None,
    tpm: float | None = None,
) -> Model:
    """The model that `provider/model` or `provider:model` names. No key is needed until it is called.

    Args:
        base_url: Another endpoint. The provider's usual key is not sent there.
        api_key: The key itself, or a function that returns it. A function is called for each request.
        api_key_name: The environment variable that holds the key.
        headers: More HTTP headers, for this model alone.
        settings: `max_tokens`, `temperature`, `top_p`, `stop`, `seed` and `reasoning_effort`, which are
            translated for each provider, and `extra_body`, which is merged into the request as it is.
        prices: US dollars a million tokens: `input`, `output`, and optionally `cache_read`, `cache_write`.
        first_output_timeout: Seconds to wait for the first text, reasoning or tool call. The default is 120, or
            600 for a local server.
        idle_timeout: Seconds to wait for more output after that.
        rpm: Requests a minute that your account allows. Runs in this process are spaced out to keep to it.
        tpm: The same for tokens a minute, input and output together.
    """
    provider_name, name = split_spec(spec)
    provider = PROVIDERS[provider_name]
    if first_output_timeout is None:
        is_local = isinstance(provider, Preset) and provider.local
        first_output_timeout = LOCAL_FIRST_OUTPUT_SECONDS if is_local else FIRST_OUTPUT_SECONDS
    timeouts: Json = {"first_output_timeout": first_output_timeout, "idle_timeout": idle_timeout}
    for option, seconds in timeouts.items():
        if not isinstance(seconds, int | float) or not seconds > 0:
            raise UsageError(f"{option} must be a number of seconds above zero, not {seconds!r}.")
    options: Json = {"api_key": api_key, "api_key_name": api_key_name, "settings": settings, "prices": prices}
    model: Any
    if isinstance(provider, Preset):
        from nbfallback.providers.remote import RemoteModel  # late: a simulated model starts faster so

        model = RemoteModel(name, Endpoint(provider_name, provider, base_url, headers), **options, **timeouts)
    else:
        model = provider(name, base_url=base_url, headers=headers, **options, **timeouts)
    state_limits(model, rpm, tpm)
    return cast(Model, model)


def split_spec(spec: str) -> tuple[str, str]:
    """The provider and the model's name, which may hold more `/` and `:`."""
    if not isinstance(spec, str) or not spec.strip():
        raise UsageError("Name a model as provider/model, such as openai/gpt-6.2-sol, or sim/ok, which needs no key.")
    spec = spec.strip()
    if keys.redact_known(spec) != spec:
        raise UsageError("That is an API key, not a model. Keys are read from the environment.")
    if "://" in spec:
        raise UsageError("A URL is not a model. Name one as provider/model, and give the URL as its base URL.")
    provider = re.split("[/:]", spec)[0]
    name = spec[len(provider) + 1 :]
    likely = _likely_provider(spec)
    is_bare_model_name = "/" not in spec and (not name or likely is not None)  # such as `gpt-6.2-sol` or `llama3:8b`
    if is_bare_model_name and not is_provider(provider):
        hint = f" Did you mean '{likely}/{spec}'?" if likely else did_you_mean(spec, PROVIDERS)
        raise UsageError(f"{spec!r} names no provider.{hint} Write a model as provider/model.")
    provider = known_provider(provider)
    if not name.strip():
        raise UsageError(f"{spec!r} names a provider but no model. Write {provider}/MODEL.")
    return provider, name.strip()


def is_provider(name: str) -> bool:
    return _registered_name(name) in PROVIDERS


def _registered_name(name: str) -> str:
    """A provider that the user registered keeps its name, even if that is also an alias."""
    name = name.strip().lower()
    return name if name in PROVIDERS else ALIASES.get(name, name)


def known_provider(name: str) -> str:
    """A provider's name as it is registered, or an error with the nearest one."""
    if is_provider(name):
        return _registered_name(name)
    hint = did_you_mean(name, [*PROVIDERS, *ALIASES]) or did_you_mean(_likely_provider(name) or "", PROVIDERS)
    raise UsageError(f"There is no provider {name!r}.{hint} Providers: {', '.join(PROVIDERS)}.")


def _likely_provider(name: str) -> str | None:
    return next((provider for provider, starts in MODEL_FAMILIES.items() if name.lower().startswith(starts)), None)


def register_provider(
    name: str,
    factory: Factory | None = None,
    *,
    base_url: str | None = None,
    protocol: Protocol = "openai-chat",
    api_key_name: str | None = None,
) -> None:
    """Make `name/MODEL` a spec in this process, for your own endpoint or your own `Model`.

    Args:
        factory: Called with the model's name, and with those of `resolve_model`'s options that it takes.
        base_url: In place of a factory, where the server is.
        protocol: `openai-chat`, `openai-responses`, `anthropic` or `gemini`.
        api_key_name: The environment variable that holds its key, if it needs one.
    """
    name = name.lower()
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", name):
        raise UsageError(f"{name!r} can't name a provider. Use letters, digits, '_', '.' and '-'.")
    if name in _BUILT_IN - _MAY_BE_REDEFINED:
        raise UsageError(f"{name!r} is built in. Choose another name, or give resolve_model a base_url.")
    if (factory is None) == (base_url is None):
        raise UsageError("Give register_provider either a base_url or a function that makes a Model.")
    if factory is not None:
        PROVIDERS[name] = _with_accepted_options(factory)
        return
    check_protocol(protocol)
    usual = next(preset for preset in PRESETS.values() if preset.protocol == protocol)
    key_names = (keys.variable_name(api_key_name),) if api_key_name else ()
    preset = Preset(
        protocol, base_url, key_names, api_path=usual.api_path, key_header=usual.key_header, is_built_in=False
    )
    Endpoint(name, preset, base_url=base_url)  # refuses a bad URL now, not at first use
    PROVIDERS[name] = preset


def check_protocol(protocol: str) -> None:
    protocols = get_args(Protocol)
    if protocol not in protocols:
        hint = did_you_mean(protocol, protocols)
        raise UsageError(f"There is no protocol {protocol!r}.{hint} Protocols: {', '.join(protocols)}.")


def _with_accepted_options(factory: Factory) -> Factory:
    """Wrap a factory so that it is given only the options that it has parameters for."""
    if not callable(factory):
        raise UsageError("register_provider's second argument is a function. Give a URL as base_url=...")
    parameters = signature(factory).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return factory
    return lambda name, **options: factory(name, **{key: options[key] for key in options if key in parameters})


def list_providers() -> list[ProviderInfo]:
    """Every provider, with the variables that may hold its key and whether one does."""
    return [provider_info(name) for name in PROVIDERS]


def provider_info(name: str) -> ProviderInfo:
    name = known_provider(name)
    provider = PROVIDERS[name]
    if not isinstance(provider, Preset):
        return ProviderInfo(name, key_names=(), needs_key=False, has_key=False)
    is_cloud = provider.own_hosts is not None
    needs_key = bool(provider.key_names) and not (provider.local or is_cloud)
    has_key = keys.find(provider.key_names) is not None
    return ProviderInfo(name, provider.key_names, needs_key, has_key, may_sign_in=is_cloud)


def hold_key(provider: str, key: str | None) -> None:
    """Use this key for a provider until the process ends. It is kept in memory only. None forgets it."""
    info = provider_info(provider)
    if not info.key_names:
        raise UsageError(f"{info.name} takes no key.")
    key = None if key is None else environment.unquoted(key)
    if key is not None and not keys.is_sendable(key):
        raise UsageError("That is not a key: it is empty, or holds a space or a character outside ASCII.")
    keys.hold(info.key_names[0], key)


def default_model() -> str:
    """The spec, or the specs with commas between them, for a request that names no model. It may be empty."""
    return os.environ.get("NBFALLBACK_MODEL", "").strip()


def resolve_candidates(
    names: Sequence[str],
    *,
    provider: str | None = None,
    fallback_models: Sequence[str] = (),
    fallback_provider: str | None = None,
    api_base: str | None = None,
    api_key_name: str | None = None,
    settings: Json | None = None,
    **timeouts: float,
) -> list[Model]:
    """The models to try, in order: those of --model, and then those of --fallback-model.

    `api_base` and `api_key_name` reach candidates of the primary's provider only, and
    `settings["extra_body"]` reaches the primary alone. `timeouts` are those of `resolve_model`.
    """
    specs = _model_specs(names, provider)
    primary_provider = specs[0][0]
    if not fallback_provider:
        specs += [_fallback_spec(name, primary_provider) for name in fallback_models]
    elif fallback_models:
        specs += [(known_provider(fallback_provider), name) for name in fallback_models]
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


def _model_specs(names: Sequence[str], provider: str | None) -> list[tuple[str, str]]:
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
