"""JSON Schemas from Python types, in one spelling, so that a run's id does not depend on the version of pydantic."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nbfallback.messages import Json

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_NAMED_SCHEMAS = {"properties", "$defs", "patternProperties"}
_SCHEMAS = {"items", "prefixItems", "anyOf", "oneOf", "allOf", "not", "additionalProperties", "propertyNames"}


def schema_of(adapter: "TypeAdapter[Any]") -> Json:
    schema: Json = normalise(adapter.json_schema())
    return schema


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
