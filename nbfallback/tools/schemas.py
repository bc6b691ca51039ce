"""JSON Schema in one spelling, so that a run's id does not depend on the version of pydantic."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nbfallback.messages import Json

if TYPE_CHECKING:
    from pydantic import ValidationError

_NAMED_SCHEMAS = {"properties", "$defs", "patternProperties"}
_SCHEMAS = {"items", "prefixItems", "anyOf", "oneOf", "allOf", "not", "additionalProperties", "propertyNames"}


def normalise(schema: Any) -> Any:
    """Sort keywords, and drop titles and what says nothing. Properties keep their order: models follow it."""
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


def complaints(error: "ValidationError") -> str:
    """What was wrong, for a model to read. Unlike `str(error)`, it holds no link and no version."""
    faults = error.errors(include_url=False, include_input=False)[:10]
    return "; ".join(f"{'.'.join(map(str, fault['loc'])) or 'the JSON'}: {fault['msg']}" for fault in faults)
