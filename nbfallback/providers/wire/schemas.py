"""Puts an output schema in the forms that providers can enforce, or in words where they can't."""

import json
import re
from graphlib import CycleError, TopologicalSorter
from typing import Any

from nbfallback.messages import Json, OutputSpec, Request

_KEPT = ("type", "title", "description", "enum", "const")
_UNSUPPORTED = ("prefixItems", "allOf", "patternProperties")
_REBUILT = ("properties", "required", "additionalProperties", "items", "anyOf", "oneOf", "$defs", "discriminator")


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


def object_output(request: Request) -> OutputSpec | None:
    """The request's output, if it is a JSON object. OpenAI's protocols enforce no other kind."""
    return request.output if request.output and request.output.schema.get("type") == "object" else None


def safe_name(name: str) -> str:
    """A tool's or a schema's name, in the characters and length that every provider takes."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]


def openai_format(output: OutputSpec) -> Json:
    strict = strict_schema(output.schema)
    return {"name": safe_name(output.name) or "output", "schema": strict or output.schema, "strict": strict is not None}


def strict_schema(schema: Json) -> Json | None:
    """The subset that OpenAI and Anthropic enforce, or None if the schema has no such form.

    Objects are closed and every field is required. Other limits move into descriptions, where the model
    still reads them. The runner validates against the original.
    """
    try:
        return _strict(schema)
    except _OpenSchemaError:
        return None


def _strict(node: Any) -> Json:
    if not isinstance(node, dict) or any(key in node for key in _UNSUPPORTED):
        raise _OpenSchemaError
    strict: Json = {key: node[key] for key in _KEPT if key in node}
    choices = node.get("anyOf") or node.get("oneOf")
    if "$ref" in node:
        strict = {"$ref": node["$ref"]}  # it may have no siblings
    elif choices:
        strict["anyOf"] = [_strict(choice) for choice in choices]
    elif not isinstance(node.get("type"), str):
        raise _OpenSchemaError
    elif node["type"] == "array":
        strict["items"] = _strict(node.get("items"))
    elif node["type"] == "object":
        if "properties" not in node or node.get("additionalProperties"):
            raise _OpenSchemaError
        fields = {name: _strict(field) for name, field in node["properties"].items()}
        strict |= {"properties": fields, "required": list(fields), "additionalProperties": False}
    if "$defs" in node:
        strict["$defs"] = {name: _strict(definition) for name, definition in node["$defs"].items()}
    limits = {key: value for key, value in node.items() if key not in _KEPT and key not in _REBUILT}
    if limits and "$ref" not in node:
        strict["description"] = f"{node.get('description', '')} {json.dumps(limits, ensure_ascii=False)}".strip()
    return strict


def is_recursive(schema: Json) -> bool:
    uses = {
        name: re.findall(r'"#/\$defs/([^"]+)"', json.dumps(definition, ensure_ascii=False))
        for name, definition in schema.get("$defs", {}).items()
    }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return '"$ref": "#"' in json.dumps(schema)
