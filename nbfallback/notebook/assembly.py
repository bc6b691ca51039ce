"""From flags, defaults and variables to an `Agent`.

A flag comes first, then what an `Agent` from a variable or an earlier run brings, then `%config`.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from nbfallback.agent import Agent
from nbfallback.errors import UsageError
from nbfallback.fallback.chain import Chain, as_chain, with_model_fallback
from nbfallback.notebook.magics import AgentMagics
from nbfallback.notebook.names import Namespace, find_journal, find_tools, look_up, names_of
from nbfallback.notebook.options import SETTINGS, Options, listed
from nbfallback.providers.candidates import resolve_candidates
from nbfallback.providers.model import Model
from nbfallback.text import did_you_mean

_LIMITS = ("retries", "max_steps", "max_cost", "replay_only")
_FOR_EACH_SPEC = ("timeout", "idle_timeout", *SETTINGS)
_FOR_FIRST_SPEC = ("api_base", "api_key_name", *_FOR_EACH_SPEC)
_FOR_MODELS = (
    *_FOR_FIRST_SPEC,
    "provider",
    "fallback_model",
    "fallback_provider",
    "hedge",
    "restart_midstream",
    "inject",
)


def is_model(value: Any) -> bool:
    return hasattr(type(value), "stream") and isinstance(value, Model)


def agent_in(namespace: Namespace, options: Options) -> Agent | None:
    value = namespace.get(options.model[0]) if len(options.model) == 1 and not options.provider else None
    return value if isinstance(value, Agent) else None


def journal_for(magics: AgentMagics, namespace: Namespace, options: Options) -> Any:
    if options.journal is not None:
        return magics.journal_at(find_journal(namespace, options.journal))
    agent = agent_in(namespace, options)
    return agent.journal if agent else magics.journal_at(magics.journal)


def assemble(magics: AgentMagics, namespace: Namespace, options: Options, inherits: bool = False) -> Agent:
    """With `inherits`, the models, system prompt and journal that no flag names are left to an earlier run."""
    agent = agent_in(namespace, options)
    given = {name: getattr(options, name) for name in ("system", *_LIMITS)}
    if options.system_var:
        given["system"] = look_up(namespace, options.system_var, "string", lambda value: isinstance(value, str))
    if options.tools is not None:
        given["tools"] = find_tools(namespace, options.tools)
    if options.schema:
        given["output"] = look_up(namespace, options.schema, "class", lambda value: isinstance(value, type))
    if options.journal is not None or not (agent or inherits):
        given["journal"] = journal_for(magics, namespace, options)
    named = options.model or ([] if inherits else _default_models(magics))
    if agent:
        named = [agent.model] if agent.model and _used(options, _FOR_MODELS) else []
    if named:
        given["model"] = _Models(magics, namespace, options).build(named)
    elif not (agent or inherits):
        raise UsageError(
            "No model is named. Write `%%agent openai/gpt-4o`, or set one with `%config AgentMagics.model = ...`.\n"
            "`%%agent sim/ok` needs no key, and `%agent models` lists the providers."
        )
    elif flag := _used(options, _FOR_MODELS):
        raise UsageError(f"{flag} changes a model, so name the models on this line too.")
    given = {name: value for name, value in given.items() if value is not None}
    if agent:
        return agent.replace(**given) if given else agent
    defaults = {name: getattr(magics, name) for name in (_LIMITS if inherits else (*_LIMITS, "system"))}
    return Agent(**{name: value for name, value in defaults.items() if value is not None} | given)


def _default_models(magics: AgentMagics) -> list[str]:
    configured = magics.model or os.environ.get("NBFALLBACK_MODEL", "")
    return listed(configured.split() if isinstance(configured, str) else configured)


def _used(options: Options, names: Iterable[str]) -> str | None:
    """The first of these flags that was given."""
    values = ((name, getattr(options, name)) for name in names)
    return next((f"--{name.replace('_', '-')}" for name, v in values if v not in (None, []) and v is not False), None)


class _Models:
    def __init__(self, magics: AgentMagics, namespace: Namespace, options: Options) -> None:
        self._magics, self._namespace, self._options = magics, namespace, options

    def build(self, named: list[Any]) -> Chain:
        options = self._options
        if not options.provider:
            self._require_known(named[0])
        first = named if options.provider else list(self._expand(named))
        later = options.fallback_model if options.fallback_provider else list(self._expand(options.fallback_model))
        if any(map(is_model, first + later)) and (
            flag := _used(options, _FOR_FIRST_SPEC if is_model(first[0]) else _FOR_EACH_SPEC)
        ):
            raise UsageError(f"{flag} can't change a model that is already made. Give it to resolve_model instead.")
        resolved = iter(self._resolve(*([n for n in names if isinstance(n, str)] for names in (first, later))))
        models = [next(resolved) if isinstance(name, str) else name for name in first + later]
        chain = as_chain(models)
        for injection in options.inject or ():
            chain = self._inject(chain, injection)
        if options.hedge is None and not options.restart_midstream:
            return chain
        if len(chain.labels) == 1:
            raise UsageError(f"{_used(options, ('hedge', 'restart_midstream'))} needs a second model to turn to.")
        # Each is wrapped alone, so that it keeps the options of the chain that it came from.
        alone = [chain.only(label) for label in chain.labels]
        return as_chain(
            with_model_fallback(alone, hedge_after=options.hedge, restart_midstream=options.restart_midstream)
        )

    def _require_known(self, name: Any) -> None:
        if isinstance(name, str) and name.isidentifier() and name not in (*self._magics.aliases, *self._namespace):
            variables = names_of(self._namespace, lambda value: isinstance(value, Agent) or is_model(value))
            if hint := did_you_mean(name, [*self._magics.aliases, *variables]):
                raise UsageError(f"There is no model, alias or variable named {name!r}.{hint}")

    def _expand(self, names: Iterable[Any]) -> Iterator[Any]:
        """Specs and models, in place of aliases and variables."""
        for name in names:
            value = self._magics.aliases.get(name) or self._namespace.get(name, name) if isinstance(name, str) else name
            for each in value if isinstance(value, list | tuple) and value else [value]:
                if isinstance(each, Agent):
                    raise UsageError(f"{name} is an Agent, which can't be one of a list. Name it alone.")
                if not (isinstance(each, str) or is_model(each)):
                    raise UsageError(f"{name} holds a {type(each).__name__}, not a model, a spec or an Agent.")
                yield from listed([each]) or [each] if isinstance(each, str) else [each]

    def _resolve(self, first: list[str], later: list[str]) -> list[Model]:
        options = self._options
        if not (first or later):
            return []
        timeouts = {
            "first_output_timeout": self._magics.timeout if options.timeout is None else options.timeout,
            "idle_timeout": options.idle_timeout,
        }
        return resolve_candidates(
            ",".join(first or later),
            provider=options.provider if first else options.fallback_provider,
            fallback_models=later if first else (),
            fallback_provider=options.fallback_provider if first else None,
            api_base=options.api_base,
            api_key_name=options.api_key_name,
            settings=self._settings(),
            **{name: seconds for name, seconds in timeouts.items() if seconds is not None},
        )

    def _settings(self) -> dict[str, Any]:
        settings = {name: value for name in SETTINGS if (value := getattr(self._options, name)) is not None}
        if "extra_body" in settings:
            try:
                settings["extra_body"] = json.loads(settings["extra_body"])
            except (ValueError, RecursionError):
                raise UsageError("""--extra-body takes JSON in single quotes, as in '{"top_k": 5}'.""") from None
        return settings

    def _inject(self, chain: Chain, injection: str) -> Chain:
        from nbfallback.simulator import inject

        # Both halves may hold `=`, as in sim/ok:latency=1=503:times=2. A fault's name ends at its first colon.
        labels = [label for label in chain.labels if injection.startswith(f"{label}=")]
        label, fault = chain.labels[0], injection
        if labels:
            label = max(labels, key=len)
            fault = injection.removeprefix(f"{label}=")
        elif named := re.fullmatch(r"([^=:]*|[^=]*/[^=]*)=(.*)", injection):
            target = next(self._expand([named[1]]))
            label, fault = getattr(target, "spec", target), named[2]
            if label not in chain.labels:
                hint = did_you_mean(label, chain.labels) or f" Its models: {', '.join(chain.labels)}."
                raise UsageError(f"--inject names {named[1]!r}, which is not a model of this cell.{hint}")
        return Chain(replace(c, model=inject(c.model, fault)) if c.label == label else c for c in chain.candidates)
