"""From a model's reply to the JSON that it meant.

A reply that has one reading is read at once, whatever stands round it. One that has none, or two, raises a
`ValueError`, whose message goes back to the model. Types and limits are left to pydantic.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from nbfallback.messages import Json, OutputSpec
from nbfallback.output.loose_json import Found, find_json, load

FIELD = "output"
"""The name of the field, and of the schema, that hold a value which is no record."""

_FENCED = re.compile(r"\s*```\w*\n(.*)```\s*", re.DOTALL)
_ONE_LINE_BLOCK = re.compile(r"^```\w*+[ \t\r]*+\n([^\n]*+)\n```", re.MULTILINE)
_ENDS_APART = re.compile(r"[ \t\r]*+(?:[\n.`<]|\Z)")
_NOT_FINITE = re.compile(r"\s*[+-]?(?:nan|inf|infinity)\s*", re.IGNORECASE)
_THOUGHT_OPENS = re.compile(r"\s*<(?:think|thinking|thought|reasoning)>")
_THOUGHT_CLOSES = re.compile(r"</(?:think|thinking|thought|reasoning)>")
_ENVELOPES = ("answer", "result", "response", "output", "value", "data", "items", "properties")


def unfenced(text: str) -> str:
    """Models with no schema mode often wrap their JSON in a code fence."""
    fenced = _FENCED.fullmatch(text)
    return fenced[1] if fenced else text


def is_plain(spec: OutputSpec) -> bool:
    return spec.name == FIELD and list(spec.schema["properties"]) == [FIELD]


def json_in(reply: str, spec: OutputSpec) -> str:
    text = _only_json(reply, spec)
    value = load(text)
    if _is_a_schema(value, spec):
        raise ValueError("it is the schema itself, and not an answer that fits it")
    try:
        meant = _respelt(_as_object(value, spec), spec.schema, spec.schema)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return text if meant == value else json.dumps(meant)


def _only_json(reply: str, spec: OutputSpec) -> str:
    with suppress(ValueError):
        load(reply)
        return reply
    text = _without_thought(reply)
    found = [each.text for each in find_json(text) if _may_be_the_answer(text, each, spec)]
    # A broken one raises here even if another is sound, since the broken one may be the real answer.
    values = {each: load(each) for each in found}
    answers = {
        json.dumps(value, sort_keys=True): each for each, value in values.items() if not _is_a_schema(value, spec)
    }
    if len(answers) > 1:
        raise ValueError(f"it holds {len(answers)} different JSON values, and one is wanted")
    if found:
        return next(iter(answers.values()), found[0])
    if is_plain(spec) and (bare := _bare_value(text, spec)):
        return bare
    raise ValueError("Invalid JSON: the reply holds no JSON object")


def _without_thought(reply: str) -> str:
    """A draft in the reasoning is not the answer. Some servers leave out the opening tag."""
    closing = _THOUGHT_CLOSES.search(reply)
    if _THOUGHT_OPENS.match(reply):
        return reply[closing.end() :] if closing else ""
    if closing is None or reply.lstrip().startswith(("{", "[", "```")):
        return reply
    rest = reply[closing.end() :]
    return rest if rest.startswith(("\n", "\r\n")) else reply


def _may_be_the_answer(text: str, found: Found, spec: OutputSpec) -> bool:
    """Inside a sentence, `[1]` is a citation and `{}` is a remark."""
    is_empty_object = found.text == "{ }"
    if "{" in found.text and not is_empty_object:
        return True
    before = text[max(found.start - 100, 0) : found.start].rstrip(" \t\ufeff")
    starts_apart = not before or before.endswith(("\n", ":", "`", "```json", ">"))
    return starts_apart and _ENDS_APART.match(text, found.end) is not None and (is_empty_object or is_plain(spec))


def _bare_value(text: str, spec: OutputSpec) -> str | None:
    """A reply such as `True`, `**negative**` or `0.7.`, as JSON. Where any text would fit, it must be quoted."""
    blocks = _ONE_LINE_BLOCK.findall(text)
    word = (blocks[0] if len(blocks) == 1 else text).strip().removesuffix(".").strip("*`").removesuffix(".")
    with suppress(ValueError):
        load(word)
        return str(word)
    choices = _branches(spec.schema["properties"][FIELD], spec.schema)
    if any(each.get("type", "string") == "string" and not each.keys() & {"enum", "format"} for each in choices):
        return None
    word = word.strip("'“”")
    is_choice = any(word in each.get("enum", ()) for each in choices)
    return "null" if word == "None" and not is_choice else json.dumps(word)


def _is_a_schema(value: Any, spec: OutputSpec) -> bool:
    """A small model may repeat the schema, before its answer or in place of one."""
    if not isinstance(value, dict) or "properties" in spec.schema["properties"]:
        return False
    fields = value.get("properties")
    if not (isinstance(fields, dict) and fields and fields.keys() <= spec.schema["properties"].keys()):
        return False
    return all(isinstance(each, dict) and each.keys() & {"type", "$ref", "anyOf", "enum"} for each in fields.values())


def _as_object(value: Any, spec: OutputSpec) -> Any:
    """Take the answer out of `[...]` or `{"answer": ...}`, and put a plain value into its field."""
    fields = spec.schema["properties"]
    if isinstance(value, str) and not is_plain(spec) and value.startswith("{"):
        value = load(value)
    if isinstance(value, list) and len(value) == 1 and not is_plain(spec):
        value = value[0]
    if isinstance(value, dict) and len(value) == 1 and not _is_a_mapping(spec):
        [(key, inner)] = value.items()
        is_envelope = _folded(key) in {*_ENVELOPES, _folded(spec.name)} - {_folded(name) for name in fields}
        if is_envelope and (is_plain(spec) or isinstance(inner, dict)):
            value = inner
    is_in_its_field = isinstance(value, dict) and FIELD in map(_folded, value)
    return {FIELD: value} if is_plain(spec) and not is_in_its_field else value


def _is_a_mapping(spec: OutputSpec) -> bool:
    """Whether a bare object, with any key, could be the plain value itself."""
    choices = _branches(spec.schema["properties"][FIELD], spec.schema) if is_plain(spec) else []
    return any(each.get("type", "object") == "object" and "enum" not in each for each in choices)


def _respelt(value: Any, schema: Any, root: Json) -> Any:
    """The value with keys and choices spelt as the schema spells them, such as `positive` for `Positive`."""
    branches = [each for each in _branches(schema, root) if each.get("type") != "null"]
    if isinstance(value, str) and branches and all("enum" in each for each in branches):
        return _same_but_for_case(value, [choice for each in branches for choice in each["enum"]])
    # pydantic would read true as 1, and "NaN" as a float.
    is_no_number = isinstance(value, bool) or (isinstance(value, str) and _NOT_FINITE.fullmatch(value))
    if is_no_number and branches and all(each.get("type") in ("number", "integer") for each in branches):
        raise ValueError(f"a number is wanted where it has {json.dumps(value)}")
    if len(branches) != 1:
        return value
    if isinstance(value, list):
        return [_respelt(item, branches[0].get("items"), root) for item in value]
    if isinstance(value, dict) and (fields := branches[0].get("properties")):
        renamed = {_same_but_for_case(key, fields): item for key, item in value.items()}
        if len(renamed) < len(value):
            raise ValueError("a field is given twice, in two spellings")
        _refuse_lost_fields(renamed, branches[0])
        return {key: _respelt(item, fields.get(key), root) for key, item in renamed.items()}
    return value


def _refuse_lost_fields(value: Json, schema: Json) -> None:
    """pydantic ignores a key that it does not know, and would fill in the default for the field that was meant."""
    unknown = [key for key in value if key not in schema["properties"]]
    missing = [name for name in schema["properties"] if name not in value]
    if not (unknown and missing) or set(missing) & set(schema.get("required", ())):
        return
    if len(unknown) == len(value):
        raise ValueError(f"{unknown[0][:80]}: there is no such field. The fields are {', '.join(missing)}")
    for key in unknown[:100]:
        if near := get_close_matches(key[:80], missing, n=1, cutoff=0.8):
            raise ValueError(f"{key[:80]}: there is no such field. Write {near[0]}")


def _branches(schema: Any, root: Json) -> list[Json]:
    """The alternatives that a schema allows, with references followed."""
    if not isinstance(schema, dict):
        return []
    if "$ref" in schema:
        return _branches(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]), root)
    choices = schema.get("anyOf") or schema.get("oneOf")
    return [branch for choice in choices for branch in _branches(choice, root)] if choices else [schema]


def _same_but_for_case(word: str, choices: Collection[Any]) -> str:
    if word in choices:
        return word
    alike = {choice for choice in choices if isinstance(choice, str) and _folded(choice) == _folded(word)}
    return alike.pop() if len(alike) == 1 else word


def _folded(word: str) -> str:
    return re.sub(r"(?<=[^\W\d])[ _-](?=[^\W\d])", "", word.strip().casefold())
