"""JSON Schemas from Python types, in one spelling, so that a run's id does not depend on the version of pydantic."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin, get_type_hints

from nbfallback.messages import Json

if TYPE_CHECKING:
    from pydantic import TypeAdapter
    from pydantic.json_schema import GenerateJsonSchema

_NAMED_SCHEMAS = {"properties", "$defs", "patternProperties"}
_SCHEMAS = {"items", "prefixItems", "anyOf", "oneOf", "allOf", "not", "additionalProperties", "propertyNames"}


def schema_of(adapter: "TypeAdapter[Any]") -> Json:
    schema: Json = normalise(adapter.json_schema(schema_generator=_schema_generator()))
    return schema


@cache
def _schema_generator() -> type["GenerateJsonSchema"]:
    """The class is made on first use, because pydantic is slow to import."""
    from pydantic.json_schema import GenerateJsonSchema

    class WithEveryDescription(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False  # Any title that is left is then the user's own.

        def model_schema(self, schema: Any) -> Json:
            return _with_descriptions(super().model_schema(schema), schema["cls"])

        def dataclass_schema(self, schema: Any) -> Json:
            kind, described = schema["cls"], super().dataclass_schema(schema)
            # Older versions of pydantic leave it out. A dataclass with no docstring has its signature there.
            if kind.__doc__ and not kind.__doc__.startswith(f"{kind.__name__}("):
                described.setdefault("description", inspect.cleandoc(kind.__doc__))
            return _with_descriptions(described, kind)

        def typed_dict_schema(self, schema: Any) -> Json:
            return _with_descriptions(super().typed_dict_schema(schema), schema.get("cls"))

    return WithEveryDescription


def _with_descriptions(schema: Json, kind: Any) -> Json:
    """Add to each field's description its title, and the text in its annotation, as in `Annotated[int, "Days"]`."""
    annotations = _annotations_of(kind)
    for name, field in schema.get("properties", {}).items():
        title = field.get("title", "")
        says_more = title.lower().replace(" ", "_") != name.lower()
        texts = [title if says_more else "", field.get("description"), *texts_in(annotations.get(name))]
        if description := joined(texts):
            field["description"] = description
    return schema


def _annotations_of(kind: Any) -> Json:
    if hasattr(kind, "model_fields"):
        return {field.alias or name: field.rebuild_annotation() for name, field in kind.model_fields.items()}
    with suppress(NameError, TypeError):  # pydantic sees local names that `typing` does not.
        return get_type_hints(kind, include_extras=True)
    return {}


def texts_in(annotation: Any) -> list[str]:
    """The plain strings and the `Doc` objects in an `Annotated` type, also inside a union or a list."""
    if get_origin(annotation) is Annotated:
        inner, *notes = get_args(annotation)
        texts = [getattr(note, "documentation", note) for note in notes]
        return [*texts_in(inner), *(text for text in texts if isinstance(text, str))]
    members = () if get_origin(annotation) is Literal else get_args(annotation)
    return [text for member in members for text in texts_in(member)]


def joined(texts: Iterable[str | None]) -> str:
    """Each different text once, a paragraph each."""
    return "\n\n".join(dict.fromkeys(text for text in texts if text))


def normalise(schema: Any) -> Any:
    """A JSON Schema in one spelling, so that a run's id does not depend on the version of pydantic.

    Keywords are sorted, and those that say nothing are dropped. Properties keep their order, since models follow it.
    """
    if isinstance(schema, list):
        return [normalise(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    keywords: Json = dict(schema)
    if len(keywords.get("allOf", ())) == 1:
        keywords |= keywords.pop("allOf")[0]
    if "const" in keywords:
        keywords["enum"] = [keywords.pop("const")]
    if keywords.get("additionalProperties") is True:
        del keywords["additionalProperties"]
    keywords.pop("title", None)
    for keyword, value in keywords.items():
        if keyword in _NAMED_SCHEMAS:
            keywords[keyword] = {name: normalise(item) for name, item in value.items()}
        elif keyword in _SCHEMAS:
            keywords[keyword] = normalise(value)
    return dict(sorted(keywords.items()))
