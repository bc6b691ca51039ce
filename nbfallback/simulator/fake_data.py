"""A value that fits a JSON Schema, made from what a prompt mentions."""

import math
import re
import string
from collections import deque
from contextlib import suppress
from datetime import date, timedelta
from functools import cached_property
from typing import Any
from uuid import UUID
from zlib import crc32

from nbfallback.messages import Json

_READ_CHARACTERS = 4000
_OPTIONAL_DEPTH = 3
"""Deeper than this, only what the schema demands is filled in, which ends a recursive one."""
_MAX_DEPTH = 32
_MAX_VALUES = 10_000
_MAX_ITEMS = 1000

FieldPath = tuple[str, ...]

_WORD = re.compile(r"[^\W_]+")
_NUMBER = re.compile(r"(?<![\w.-])-?\d{1,15}(?:\.\d{1,15})?")
_EMAIL = re.compile(r"\b[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+")
_DATE = re.compile(r"\b\d{4}-\d\d-\d\d\b")
_QUOTED_OR_WORD = re.compile(r"""["“`]([^"”`\n]{1,80})["”`]|(?<!\w)'([^'\n]{1,80})'|([^\W\d_][\w-]+)|[.!?\n]""")
_PROSE_FIELDS = {"body", "comment", "content", "description", "explanation", "message", "note", "prompt", "query"}
_PROSE_FIELDS |= {"question", "reason", "reasoning", "subject", "summary", "text", "title"}
_INNERMOST_GROUP = re.compile(
    r"(?<!\\)\((?:\?:|\?P<\w+>)?((?:\\.|\[(?:\\.|[^\]\\])*+\]|[^()\\\[])*+)\)([?*+]|\{\d+,?\d*\})?"
)
_ATOM = re.compile(r"(\[(?:\\.|[^\]\\])*+\]|\\[^bAZz]|[^\\^$])(?:([?*+]|\{\d+,?\d*\})\??)?|\\.")


def words_in(text: str) -> list[str]:
    return _WORD.findall(text[:_READ_CHARACTERS].lower())


class PromptHints:
    """The names and numbers in a prompt. Each is used once, in order."""

    def __init__(self, prompt: str) -> None:
        half = _READ_CHARACTERS // 2
        self.text = prompt if len(prompt) <= _READ_CHARACTERS else f"{prompt[:half]} {prompt[1 - half :]}"
        self.used_a_name = False
        self._seed = crc32(prompt.encode())

    @cached_property
    def numbers(self) -> deque[float]:
        return deque(map(float, _NUMBER.findall(_DATE.sub("", self.text))))

    @cached_property
    def names(self) -> deque[str]:
        """Quoted phrases, and runs of capitalised words that don't open a sentence."""
        text = _EMAIL.sub("it", self.text)
        names: list[str] = []
        starts_sentence, name_ended_at = True, -2
        for found in _QUOTED_OR_WORD.finditer(text):
            double, single, word = found.groups("")
            if double or single:
                names.append(double or single)
            elif word[:1].isupper() and not starts_sentence:
                continues = found.start() == name_ended_at + 1 and text[name_ended_at] == " "
                names.append(f"{names.pop()} {word}" if continues else word)
                name_ended_at = found.end()
            starts_sentence = not (double or single or word)
        return deque(dict.fromkeys(names))

    @cached_property
    def day(self) -> date | None:
        for written in _DATE.findall(self.text):
            with suppress(ValueError):
                return date.fromisoformat(written)
        return None

    def pick(self, path: FieldPath, choices: int) -> int:
        """A number below `choices` that looks random, but depends only on the prompt and the field."""
        # CRC is linear, so its low bits alone would make the fields of one answer move together.
        return (crc32("/".join(path).encode(), self._seed) * 2654435761 >> 16) % choices


def fake_value(schema: Json, hints: PromptHints, *, optional: bool) -> Any:
    """`optional` fills in the properties that are not required, too."""
    return _ValueMaker(schema, hints, optional).value(schema or {"type": "object"}, (), 0)


class _ValueMaker:
    def __init__(self, root: Json, hints: PromptHints, optional: bool) -> None:
        self._optional = optional
        self._definitions = root.get("$defs") or root.get("definitions") or {}
        self._root = root
        self._hints = hints
        self._values_left = _MAX_VALUES

    def value(self, schema: Json | bool, path: FieldPath, depth: int) -> Any:
        self._values_left -= 1
        if isinstance(schema, bool) or depth > _MAX_DEPTH or self._values_left < 0:
            return None
        if "$ref" in schema:
            return self.value(self._definitions.get(schema["$ref"].split("/")[-1], self._root), path, depth + 1)
        if "const" in schema:
            return schema["const"]
        if schema.get("enum"):
            return self._choice(schema["enum"], path)
        if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            wants_null = len(path) > _OPTIONAL_DEPTH
            preferred = [option for option in options if (option == {"type": "null"}) == wants_null]
            return self.value(preferred[0] if preferred else options[0], path, depth + 1)
        return self._typed_value(schema, path, depth)

    def _typed_value(self, schema: Json, path: FieldPath, depth: int) -> Any:
        declared = schema.get("type", "object" if "properties" in schema else "string")
        kind = declared if isinstance(declared, str) else declared[0]
        match kind.lower():
            case "object":
                if "properties" not in schema:
                    return self._mapping(schema, path, depth)
                with_optional = self._optional and len(path) < _OPTIONAL_DEPTH
                return {
                    name: self.value(field, (*path, name), depth + 1)
                    for name, field in schema["properties"].items()
                    if with_optional or name in schema.get("required", ())
                }
            case "array":
                return self._array(schema, path, depth)
            case "integer":
                return int(self._number(schema, path, whole=True))
            case "number":
                return self._number(schema, path, whole=False)
            case "boolean":
                return bool(self._hints.pick(path, 2))
            case "string":
                text = self._string(schema.get("format"), path)
                text = text.ljust(min(schema.get("minLength", 0), _MAX_VALUES), ".")[: schema.get("maxLength")]
                return _matching(schema["pattern"], schema.get("minLength", 1)) if "pattern" in schema else text
        return None

    def _mapping(self, schema: Json, path: FieldPath, depth: int) -> Json:
        """Keys that the schema leaves open are numbers, because it does not show whether they must be."""
        values = schema.get("additionalProperties")
        if not isinstance(values, dict) or len(path) > _OPTIONAL_DEPTH:
            return {}
        count = max(min(schema.get("minProperties", 0), _MAX_ITEMS), min(2, schema.get("maxProperties", 2)))
        names = schema.get("propertyNames")
        keys = [str(self.value(names, (*path, str(at)), depth + 1) if names else at + 1) for at in range(count)]
        return {key: self.value(values, (*path, key), depth + 1) for key in keys}

    def _choice(self, values: list[Any], path: FieldPath) -> Any:
        """The value that the prompt mentions most. An instruction that lists them all favours none."""
        # Two spaces between words, so that a word that comes twice in a row counts twice.
        prompt = f" {'  '.join(words_in(self._hints.text))} "
        phrases = ["  ".join(words_in(str(value))) for value in values]
        mentions = [prompt.count(f" {phrase} ") if phrase else 0 for phrase in phrases]
        most = max(mentions)
        favoured = [value for value, count in zip(values, mentions, strict=True) if count == most]
        return favoured[self._hints.pick(path, len(favoured))]

    def _array(self, schema: Json, path: FieldPath, depth: int) -> list[Any]:
        if "prefixItems" in schema:
            return [self.value(item, (*path, str(at)), depth + 1) for at, item in enumerate(schema["prefixItems"])]
        least = min(schema.get("minItems", 0), _MAX_ITEMS)
        usual = 2 if len(path) <= _OPTIONAL_DEPTH else 0
        wanted = max(least, min(usual, schema.get("maxItems", 2)))
        values: list[Any] = []
        for index in range(wanted + 10 * least):  # duplicates are dropped, so reaching `minItems` may take more tries
            if index >= wanted and len(values) >= least:
                break
            value = self.value(schema.get("items", {}), (*path, str(index)), depth + 1)
            if value not in values:
                values.append(value)
        while values and len(values) < least:
            values.append(values[0])
        return values

    def _number(self, schema: Json, path: FieldPath, *, whole: bool) -> float:
        """The first number in the prompt that the schema allows, or else one from its range."""
        step = schema.get("multipleOf") or (1 if whole else 0.01)
        has_steps = whole or "multipleOf" in schema
        low, high = schema.get("minimum", -math.inf), schema.get("maximum", math.inf)
        above, below = schema.get("exclusiveMinimum", -math.inf), schema.get("exclusiveMaximum", math.inf)
        for number in self._hints.numbers:
            if low <= number <= high and above < number < below and (number % step == 0 or not has_steps):
                self._hints.numbers.remove(number)
                return number
        bottom, top = max(low, above), min(high, below)
        span = 10 * step if has_steps else 1  # the width of a range that the schema leaves open
        if bottom == -math.inf:
            bottom = above = 0 if top > step else top - span
        if top == math.inf:
            top = bottom + span
        first = math.ceil(bottom / step) + (1 if bottom == above else 0)
        last = math.floor(top / step) - (1 if top == below else 0)
        multiples = range(first, last + 1)[:1000]
        if not multiples:
            return float((bottom + top) / 2)
        return float(round(multiples[self._hints.pick(path, 1000) % len(multiples)] * step, 10))

    def _string(self, format_name: str | None, path: FieldPath) -> str:
        hints, field = self._hints, set(words_in(path[-1] if path else "text"))
        if format_name in ("date", "date-time") or "date" in field:
            day = hints.day or date(2025, 1, 1) + timedelta(self._hints.pick(path, 365))
            return f"{day}T12:00:00Z" if format_name == "date-time" else str(day)
        if format_name == "email" or field & {"email", "to", "recipient", "address"}:
            if found := _EMAIL.search(hints.text):
                return found[0]
            if format_name == "email" or "email" in field:
                return "someone@example.com"
        fixed = {"time": "12:00:00", "duration": "PT1H", "uri": "https://example.com/", "ipv4": "192.0.2.1"}
        fixed["ipv6"] = "2001:db8::1"
        if format_name in fixed:
            return fixed[format_name]
        if format_name and format_name.startswith("uuid"):
            return str(UUID(int=self._hints.pick(path, 2**32), version=4))
        if field & _PROSE_FIELDS:
            return " ".join(hints.text.split()[-12:])
        if hints.names:
            hints.used_a_name = True
            return hints.names.popleft()
        words = words_in(hints.text)
        if path and path[-1].isdigit() and words:
            return words[self._hints.pick(path, len(words))]
        return words[-1] if words else "example"


def _matching(pattern: str, length: int) -> str:
    """Text for a simple pattern: the first of any alternatives, and one fitting character for each class."""
    for _ in range(_MAX_DEPTH):
        pattern = _INNERMOST_GROUP.sub(lambda group: group[1].partition("|")[0] * _repeats(group[2], 1), pattern)
        pattern = pattern[:_MAX_VALUES]
    atoms = _ATOM.findall(pattern.partition("|")[0])
    return "".join(_character(atom) * _repeats(quantifier, length) for atom, quantifier in atoms if atom)


def _repeats(quantifier: str | None, open_ended: int) -> int:
    if quantifier in ("*", "+"):
        return min(open_ended, _MAX_ITEMS)
    least = re.search(r"\d{1,3}", quantifier or "")
    return int(least[0]) if least else 1


def _character(atom: str) -> str:
    with suppress(re.error):
        return next((char for char in string.printable if re.fullmatch(atom, char)), atom[-1])
    return "a"
