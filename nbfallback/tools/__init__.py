"""A tool is a name, a JSON Schema, an effect and a call. `functions.py` makes one from a Python function."""

import inspect
import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, get_args

from nbfallback.errors import ToolError, UsageError
from nbfallback.messages import Json, ToolSpec
from nbfallback.store.records import Effect, ResultEntry, digest
from nbfallback.text import clip, did_you_mean

if TYPE_CHECKING:
    from pydantic import ValidationError

EFFECTS = get_args(Effect)
KEY_PARAMETER = "idempotency_key"
"""A parameter of this name is hidden from the model, and gets the same string on every try of one call."""


class Tool:
    """`function` is called with the model's arguments as keywords, once they fit the schema."""

    compares_media = True
    """False if a result's text says all that matters of its images, so that a recheck can ignore their pixels."""

    def __init__(self, spec: ToolSpec, effect: Effect, function: Callable[..., Any], approval: bool = False) -> None:
        require_effect(effect)
        require_valid_name(spec.name)
        self.spec, self.name = spec, spec.name
        self.effect: Effect = effect
        self.function, self.approval = function, approval
        self.is_async = inspect.iscoroutinefunction(function)
        self.takes_key = KEY_PARAMETER in inspect.signature(function).parameters

    def __repr__(self) -> str:
        return f"<{self.effect} tool {self.name}({', '.join(self.spec.parameters.get('properties', ()))})>"

    @property
    def is_guarded(self) -> bool:
        """Whether another run's call could repeat its effect. A key makes a call safe to repeat only within one run."""
        return self.effect == "write" or (self.effect == "idempotent" and self.takes_key)

    def check(self, arguments: str) -> Json:
        """The model's arguments, ready for `call`. Bad ones raise `ToolError`, which goes back to the model."""
        from jsonschema.validators import Draft202012Validator, validator_for
        from referencing import Registry

        try:
            values = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise ToolError(f"Bad arguments for {self.name}: they are not JSON: {error}") from None
        schema = self.spec.parameters
        # With an empty registry, a `$ref` is never fetched from the network.
        validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        problems = [f"{error.json_path}: {clip(error.message, 200)}" for error in validator.iter_errors(values)]
        if problems:
            raise ToolError(f"Bad arguments for {self.name}: {'; '.join(problems[:10])}")
        return dict(values)

    def call(self, arguments: Json, idempotency_key: str) -> Any:
        """The result, or an awaitable of it."""
        key = {KEY_PARAMETER: idempotency_key} if self.takes_key else {}
        return self.function(**arguments | key)

    def fingerprint(self, checked: Json, arguments: str) -> str:
        """Equal for two calls that ask for the same."""
        return digest(self.name, canonical(checked))

    def bindings(self) -> dict[str, str]:
        """What decides where its effect lands, besides the model's arguments: by name, a value or a digest of one."""
        return {}

    def ran_into_limit(self, result: ResultEntry) -> bool:
        """Whether the call was stopped for its time or memory, so that its result says nothing of the data."""
        return False

    def latest(self) -> "Tool":
        """The tool as it is defined now, if it can have been defined anew."""
        return self


def require_effect(effect: str) -> None:
    if effect not in EFFECTS:
        hint = did_you_mean(str(effect), EFFECTS)
        raise UsageError(f"A tool's effect is 'read', 'idempotent' or 'write', not {effect!r}.{hint}")


def require_object_schema(schema: Any) -> None:
    from jsonschema.exceptions import SchemaError
    from jsonschema.validators import Draft202012Validator, validator_for

    if not (isinstance(schema, dict) and schema.get("type") == "object"):
        raise UsageError('parameters is the JSON Schema of an object: {"type": "object", "properties": {...}}.')
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise UsageError(f"parameters is no valid JSON Schema: {error.json_path}: {error.message}.") from None


def require_valid_name(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII)):
        raise UsageError(f"Providers refuse a tool named {name!r}. Use `def`, and up to 64 ASCII letters, digits or _.")


def canonical(value: Any) -> Any:
    """JSON in one spelling: 1.0 is 1, and a field that is null is one that is left out."""
    if isinstance(value, dict):
        return {key: canonical(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def complaints(error: "ValidationError") -> str:
    """What was wrong, for a model to read. Unlike `str(error)`, it holds no link and no version."""
    problems = []
    for problem in error.errors(include_url=False, include_input=False)[:10]:
        place = ".".join(map(str, problem["loc"])) or "the JSON"
        problems.append(f"{place}: {problem['msg']}")
    return "; ".join(problems)
