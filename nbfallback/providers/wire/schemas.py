"""Puts an output schema in the forms that providers can enforce, or in words where they can't."""

import json
import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from nbfallback.messages import Json, OutputSpec, Request
from nbfallback.providers.families import Family

_KEPT = ("type", "title", "description", "enum", "const")
_UNSUPPORTED = ("prefixItems", "allOf", "patternProperties")
_REBUILT = (
    "properties",
    "required",
    "additionalProperties",
    "items",
    "anyOf",
    "oneOf",
    "$defs",
    "discriminator",
    "$ref",
)
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


class _OpenSchemaError(Exception):
    """Closing the schema would forbid answers that it allows."""


def system_with_schema(request: Request) -> str | None:
    """The system prompt, with the output schema as an instruction."""
    if request.output is None:
        return request.system
    instruction = (
        "Give your final answer as JSON alone, with no other text and no code fence. "
        f"It must fit this JSON Schema:\n{json.dumps(request.output.schema, ensure_ascii=False)}"
    )
    return f"{request.system}\n\n{instruction}" if request.system else instruction


def is_object(output: OutputSpec) -> bool:
    """OpenAI's protocols enforce no other kind of output."""
    return output.schema.get("type") == "object"


def safe_name(name: str) -> str:
    """A tool's or a schema's name, in the characters and length that every provider takes."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]


def openai_format(output: OutputSpec) -> Json:
    strict = strict_schema(output.schema)
    schema = with_lone_refs(strict) if strict else output.schema
    return {"name": safe_name(output.name) or "output", "schema": schema, "strict": strict is not None}


def strict_schema(schema: Json) -> Json | None:
    """The subset that OpenAI and Anthropic enforce, or None if the schema has no such form.

    Objects are closed and every field is required. Other limits move into descriptions, where the model
    still reads them. The runner validates against the original.
    """
    try:
        return _strict(schema)
    except _OpenSchemaError:
        return None


def _has_strict_form(node: Any) -> bool:
    """Whether a node is exactly one of a reference, a choice, and a value of one type."""
    if not isinstance(node, dict) or any(key in node for key in _UNSUPPORTED):
        return False
    forms = [key for key in ("$ref", "anyOf", "oneOf", "properties", "items") if key in node]
    if len(forms) > 1:
        return False
    if "$ref" in node:
        return bool(re.fullmatch(r"#(/\$defs/[^/]+)?", str(node["$ref"])))
    if node.get("anyOf") or node.get("oneOf"):
        return True
    if node.get("type") == "object":
        return "properties" in node and node.get("additionalProperties", False) is False
    return isinstance(node.get("type"), str)


def _strict(node: Any) -> Json:
    if not _has_strict_form(node):
        raise _OpenSchemaError
    strict: Json = {key: node[key] for key in _KEPT if key in node}
    if "$ref" in node:
        strict["$ref"] = node["$ref"]
    elif choices := node.get("anyOf") or node.get("oneOf"):
        strict["anyOf"] = [_strict(choice) for choice in choices]
    elif node["type"] == "array":
        strict["items"] = _strict(node.get("items"))
    elif node["type"] == "object":
        fields = {name: _strict(field) for name, field in node["properties"].items()}
        strict |= {"properties": fields, "required": list(fields), "additionalProperties": False}
    if "$defs" in node:
        strict["$defs"] = {name: _strict(definition) for name, definition in node["$defs"].items()}
    limits = {key: value for key, value in node.items() if key not in _KEPT and key not in _REBUILT}
    if limits:
        strict["description"] = f"{node.get('description', '')} {json.dumps(limits, ensure_ascii=False)}".strip()
    return strict


def with_lone_refs(schema: Json) -> Json:
    """OpenAI and Gemini allow nothing beside a `$ref`, so one that has a description moves into an `anyOf`."""
    copy: Json = json.loads(json.dumps(schema))
    for node, _ in list(_nodes(copy)):
        if "$ref" in node and "anyOf" not in node and not all(key.startswith("$") for key in node):
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
    return copy


def gemini_schema(schema: Json) -> Json:
    """Gemini does not know `const`."""
    copy = with_lone_refs(schema)
    for node, _ in _nodes(copy):
        if "const" in node:
            node["enum"] = [node.pop("const")]
    return copy


def is_within_limits(schema: Json, family: Family) -> bool:
    """Whether this family can be held to the schema, as far as its size and shape decide that."""
    objects = [
        (node["properties"], depth) for node, depth in _nodes(schema) if isinstance(node.get("properties"), dict)
    ]
    fields = [field for properties, _ in objects for field in properties.values()]
    sizes_and_limits = [
        (sum(map(_is_union, fields)), family.max_schema_unions),
        (max((depth + 1 for _, depth in objects), default=0), family.max_schema_depth),
        (len(fields), family.max_schema_fields),
    ]
    if any(limit is not None and size > limit for size, limit in sizes_and_limits):
        return False
    return family.recursive_schemas or not _is_recursive(schema)


def _is_union(field: Any) -> bool:
    return isinstance(field, dict) and ("anyOf" in field or "oneOf" in field or isinstance(field.get("type"), list))


def _nodes(node: Any, depth: int = 0) -> Iterator[tuple[Json, int]]:
    """A schema and every schema in it, each with the number of objects that it is a field of."""
    if isinstance(node, list):
        for choice in node:
            yield from _nodes(choice, depth)
    elif isinstance(node, dict):
        yield node, depth
        for key in _HOLD_SCHEMAS:
            yield from _nodes(node.get(key), depth)
        for key in _HOLD_NAMED_SCHEMAS:
            if isinstance(node.get(key), dict):
                yield from _nodes(list(node[key].values()), depth + (key == "properties"))


def _is_recursive(schema: Json) -> bool:
    uses = {
        name: re.findall(r'"#/\$defs/([^"]+)"', json.dumps(definition, ensure_ascii=False))
        for name, definition in schema.get("$defs", {}).items()
    }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return '"$ref": "#"' in json.dumps(schema)
