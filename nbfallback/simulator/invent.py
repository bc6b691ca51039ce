"""A value that fits a JSON Schema, made from what a prompt mentions. `pattern` is ignored."""

import math
import re
from collections import deque
from contextlib import suppress
from datetime import date, timedelta
from functools import cached_property
from typing import Any
from uuid import UUID
from zlib import crc32

from nbfallback.messages import Json

_READ_CHARACTERS = 4000
_SHALLOW = 3
"""Below this depth only what the schema demands is filled in, which ends a recursive one."""
_DEEPEST = 32
_MOST_VALUES = 10_000
_MOST_ITEMS = 1000

_WORD = re.compile(r"[^\W_]+")
_NUMBER = re.compile(r"(?<![\w.-])-?\d{1,15}(?:\.\d{1,15})?")
_EMAIL = re.compile(r"\b[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+")
_DATE = re.compile(r"\b\d{4}-\d\d-\d\d\b")
_QUOTED_OR_WORD = re.compile(r"""["“`]([^"”`\n]{1,80})["”`]|(?<!\w)'([^'\n]{1,80})'|([^\W\d_][\w-]+)|[.!?\n]""")
_PROSE = {"body", "comment", "content", "description", "explanation", "message", "note", "prompt", "query"}
_PROSE |= {"question", "reason", "reasoning", "subject", "summary", "text", "title"}


def words_in(text: str) -> list[str]:
    return _WORD.findall(text[:_READ_CHARACTERS].lower())


class Clues:
    """The names and numbers in a prompt. Each is used once, in order."""

    def __init__(self, prompt: str) -> None:
        half = _READ_CHARACTERS // 2
        self.text = prompt if len(prompt) <= _READ_CHARACTERS else f"{prompt[:half]} {prompt[1 - half :]}"
        self.took_a_name = False
        self._seed = crc32(prompt.encode())

    @cached_property
    def numbers(self) -> deque[float]:
        return deque(map(float, _NUMBER.findall(_DATE.sub("", self.text))))

    @cached_property
    def names(self) -> deque[str]:
        """Quoted phrases, and runs of capitalised words that don't open a sentence."""
        text = _EMAIL.sub("it", self.text)
        names: list[str] = []
        opening, name_ended_at = True, -2
        for found in _QUOTED_OR_WORD.finditer(text):
            double, single, word = found.groups("")
            if double or single:
                names.append(double or single)
            elif word[:1].isupper() and not opening:
                continues = found.start() == name_ended_at + 1 and text[name_ended_at] == " "
                names.append(f"{names.pop()} {word}" if continues else word)
                name_ended_at = found.end()
            opening = not (double or single or word)
        return deque(dict.fromkeys(names))

    @cached_property
    def day(self) -> date | None:
        for written in _DATE.findall(self.text):
            with suppress(ValueError):
                return date.fromisoformat(written)
        return None

    def pick(self, path: str, choices: int) -> int:
        # CRC is linear, so its low bits alone would make the fields of one answer move together.
        return (crc32(path.encode(), self._seed) * 2654435761 >> 16) % choices


def invent(schema: Json, clues: Clues, *, optional: bool) -> Any:
    """`optional` fills in the properties that are not required, too."""
    return _Inventor(schema, clues, optional).value(schema or {"type": "object"}, (), 0)


class _Inventor:
    def __init__(self, root: Json, clues: Clues, optional: bool) -> None:
        self._optional = optional
        self._definitions = root.get("$defs") or root.get("definitions") or {}
        self._root = root
        self._clues = clues
        self._room = _MOST_VALUES

    def value(self, schema: Json | bool, path: tuple[str, ...], depth: int) -> Any:
        self._room -= 1
        if isinstance(schema, bool) or depth > _DEEPEST or self._room < 0:
            return None
        if "$ref" in schema:
            return self.value(self._definitions.get(schema["$ref"].split("/")[-1], self._root), path, depth + 1)
        if "const" in schema:
            return schema["const"]
        if schema.get("enum"):
            return self._choice(schema["enum"], path)
        if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            wants_null = len(path) > _SHALLOW
            best = min(options, key=lambda option: (option == {"type": "null"}) != wants_null)
            return self.value(best, path, depth + 1)
        kind = schema.get("type", "object" if "properties" in schema else "string")
        match (kind if isinstance(kind, str) else kind[0]).lower():
            case "object":
                return {
                    name: self.value(field, (*path, name), depth + 1)
                    for name, field in schema.get("properties", {}).items()
                    if name in schema.get("required", ()) or (self._optional and len(path) < _SHALLOW)
                }
            case "array":
                return self._array(schema, path, depth)
            case "integer":
                return int(self._number(schema, path, whole=True))
            case "number":
                return self._number(schema, path, whole=False)
            case "boolean":
                return bool(self._pick(path, 2))
            case "string":
                text = self._string(schema.get("format"), path)
                return text.ljust(min(schema.get("minLength", 0), _MOST_VALUES), ".")[: schema.get("maxLength")]
        return None

    def _pick(self, path: tuple[str, ...], choices: int) -> int:
        return self._clues.pick("/".join(path), choices)

    def _choice(self, values: list[Any], path: tuple[str, ...]) -> Any:
        """The value that the prompt mentions most. An instruction that lists them all favours none."""
        # Two spaces between words, so that a word said twice running counts twice.
        said = f" {'  '.join(words_in(self._clues.text))} "
        phrases = ["  ".join(words_in(str(value))) for value in values]
        mentions = [said.count(f" {phrase} ") if phrase else 0 for phrase in phrases]
        most = max(mentions)
        favoured = [value for value, count in zip(values, mentions, strict=True) if count == most]
        return favoured[self._pick(path, len(favoured))]

    def _array(self, schema: Json, path: tuple[str, ...], depth: int) -> list[Any]:
        if "prefixItems" in schema:
            return [self.value(item, (*path, str(at)), depth + 1) for at, item in enumerate(schema["prefixItems"])]
        least = min(schema.get("minItems", 0), _MOST_ITEMS)
        wanted = max(least, min(2 if len(path) <= _SHALLOW else 0, schema.get("maxItems", 2)))
        values: list[Any] = []
        for at in range(wanted + 10 * least):
            if len(values) >= (wanted if at < wanted else least):
                break
            value = self.value(schema.get("items", {}), (*path, str(at)), depth + 1)
            if value not in values:
                values.append(value)
        return values + values[:1] * (least - len(values))

    def _number(self, schema: Json, path: tuple[str, ...], *, whole: bool) -> float:
        step = schema.get("multipleOf") or (1 if whole else 0.01)
        low, high = schema.get("minimum", -math.inf), schema.get("maximum", math.inf)
        above, below = schema.get("exclusiveMinimum", -math.inf), schema.get("exclusiveMaximum", math.inf)
        numbers = self._clues.numbers
        for said in numbers:
            on_step = said % step == 0 or not (whole or "multipleOf" in schema)
            if low <= said <= high and above < said < below and on_step:
                numbers.remove(said)
                return said
        bottom, top = max(low, above), min(high, below)
        span = 10 * step if whole or "multipleOf" in schema else 1
        if bottom == -math.inf:
            bottom = above = 0 if top > step else top - span
        if top == math.inf:
            top = bottom + span
        steps = range(math.ceil(bottom / step) + (bottom == above), math.floor(top / step) + (top != below))
        if not steps:
            return float((bottom + top) / 2)
        return float(round(steps[self._pick(path, 1000) % len(steps[:1000])] * step, 10))

    def _string(self, form: str | None, path: tuple[str, ...]) -> str:
        clues, field = self._clues, set(words_in(path[-1] if path else "text"))
        if form in ("date", "date-time") or "date" in field:
            day = clues.day or date(2025, 1, 1) + timedelta(self._pick(path, 365))
            return f"{day}T12:00:00Z" if form == "date-time" else str(day)
        if form == "email" or field & {"email", "to", "recipient", "address"}:
            if found := _EMAIL.search(clues.text):
                return found[0]
            if form == "email" or "email" in field:
                return "someone@example.com"
        fixed = {"time": "12:00:00", "duration": "PT1H", "uri": "https://example.com/", "ipv4": "192.0.2.1"}
        if form in fixed:
            return fixed[form]
        if form and form.startswith("uuid"):
            return str(UUID(int=self._pick(path, 2**32), version=4))
        if field & _PROSE:
            return " ".join(clues.text.split()[-12:])
        if clues.names:
            clues.took_a_name = True
            return clues.names.popleft()
        words = words_in(clues.text)
        if path and path[-1].isdigit() and words:
            return words[self._pick(path, len(words))]
        return words[-1] if words else "example"
