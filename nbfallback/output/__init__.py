"""Structured output: from a type to a schema, and from an answer back to the type.

Providers enforce only a schema that describes an object. So a type that is no record, such as a `Literal` or a list,
is asked for as the one field of an object: `{"output": ...}`.
"""

import json
import re
from functools import lru_cache
from typing import Annotated, Any, NewType, get_args, get_origin

from nbfallback.errors import UsageError
from nbfallback.messages import Json, OutputSpec
from nbfallback.output.replies import FIELD, is_plain, json_in, unfenced
from nbfallback.text import clip
from nbfallback.tools import complaints
from nbfallback.tools.schemas import joined, schema_of, texts_in

__all__ = ["FIELD", "Output", "as_output", "is_output_type", "plain_json", "unfenced"]


class Output:
    def __init__(self, kind: Any) -> None:
        from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, create_model

        self.kind = kind
        named = get_args(kind)[0] if get_origin(kind) is Annotated else kind
        name = getattr(named, "__name__", None) or repr(named)
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
            schema = _with_object_on_top(schema_of(self._adapter))
            self.is_record = "properties" in schema
            if self.is_record and texts_in(kind):
                schema["description"] = joined([*texts_in(kind), schema.get("description")])
            if not self.is_record:
                fields: Json = {FIELD: (kind, ...)}
                name, self._adapter = FIELD, TypeAdapter(create_model(FIELD, **fields))
                schema = schema_of(self._adapter)
        except (PydanticUserError, PydanticUndefinedAnnotation) as error:
            raise UsageError(f"{name} has no JSON schema: {error.message.splitlines()[0]}") from None
        self.spec = OutputSpec(re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:64], schema)

    def __reduce__(self) -> tuple[Any, ...]:
        return Output, (self.kind,)

    def parse(self, text: str) -> Any:
        """Raises a `ValueError` for a reply that does not fit, or that can be read in two ways."""
        value = self._adapter.validate_json(json_in(text, self.spec))
        return value if self.is_record else getattr(value, FIELD)

    def complaint(self, text: str) -> str | None:
        """Why the text does not fit, or None if it does."""
        from pydantic import ValidationError

        try:
            self.parse(text)
        except ValidationError as error:
            return complaints(error)
        except ValueError as error:
            return str(error)
        return None


def _with_object_on_top(schema: Json) -> Json:
    """A recursive type is a reference to its own definition."""
    if "$ref" in schema:
        definition = schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
        description = joined([schema.get("description"), definition.get("description")])
        schema |= definition | ({"description": description} if description else {})
    return schema


def plain_json(text: str, spec: OutputSpec) -> Any:
    """A recorded answer as JSON's own values, for when no agent holds the type."""
    value = json.loads(json_in(text, spec))
    return value[FIELD] if is_plain(spec) else value


def is_output_type(value: object) -> bool:
    is_alias = type(value).__name__ == "TypeAliasType"
    return isinstance(value, type | NewType) or get_origin(value) is not None or is_alias


def as_output(kind: object) -> Output:
    if not is_output_type(kind):
        raise UsageError(
            "The output type is a type, such as a pydantic model (the class itself), list[str], float or "
            f'Literal["yes", "no"], not {clip(repr(kind), 60)}.'
        )
    # Only classes are cached: Literal["a", "b"] equals Literal["b", "a"], although a model is told something else.
    return _cached(kind) if isinstance(kind, type) else Output(kind)


_cached = lru_cache(maxsize=32)(Output)
