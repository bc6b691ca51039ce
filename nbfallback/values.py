"""From whatever a tool returns to the text that the model reads and the journal keeps.

It never fails, its length and its work are bounded, and equal values give equal text in any process, since
a `read` is compared with its record.
"""

import dataclasses
import datetime
import enum
import json
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from itertools import islice
from typing import Any

from nbfallback.providers import keys
from nbfallback.text import well_formed

LONGEST_RESULT = 100_000
DEEPEST_NESTING = 40
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def encode_result(value: object) -> str:
    try:
        text, whole = _text_of(value)
    except Exception as error:
        text, whole = f"<a {type(value).__name__} that can't be shown: {type(error).__name__}>", ""
    text = keys.redact_known(text)  # a tool that calls a provider itself may quote its key, as in a failed URL
    if len(text) > LONGEST_RESULT or whole:
        size = whole or (f"{len(text):,} characters" if isinstance(value, str) else "more")
        text = f"{text[:LONGEST_RESULT]}\n[cut at {LONGEST_RESULT:,} characters; the whole result has {size}]"
    return well_formed(text)


def describe_exception(error: BaseException) -> str:
    try:
        message = _ADDRESS.sub("", str(error))
    except Exception:
        message = ""
    return encode_result(f"{type(error).__name__}: {message}" if message else type(error).__name__)


def _text_of(value: object) -> tuple[str, str]:
    """The text and, if it leaves rows out, how many the value has."""
    if isinstance(value, str):
        return value, ""
    if _is_pandas(value):
        return _table(value)
    simple = _Simplifier(LONGEST_RESULT).simplify(value)
    return simple if isinstance(simple, str) else json.dumps(simple, ensure_ascii=False), ""


def _is_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _table(table: Any) -> tuple[str, str]:
    rows = 256
    while True:  # more rows until the limit is passed, so that a huge table is never written out
        text: str = table.head(rows).to_csv(lineterminator="\n")
        if rows >= len(table) or len(text) > LONGEST_RESULT:
            return text, f"{len(table):,} rows" if len(text) > LONGEST_RESULT else ""
        rows *= 4


class _Simplifier:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        """Characters left. It errs low, so whatever is dropped lies beyond the visible cut."""
        self._path: list[int] = []

    def simplify(self, value: Any) -> Any:
        self._budget -= 1
        if isinstance(value, enum.Enum):
            return self.simplify(value.value)
        if isinstance(value, str):
            self._budget -= len(value)
            return well_formed(value[: len(value) + max(self._budget, 0) + 1])
        if isinstance(value, int) and value.bit_length() > 10_000:
            return self.simplify(hex(value))  # Python refuses to write such a number in decimal
        if value is None or isinstance(value, int | float):
            return value
        if id(value) in self._path:
            return "<cycle>"
        if len(self._path) >= DEEPEST_NESTING:
            return "<nested too deeply>"
        self._path.append(id(value))
        try:
            return self._open(value)
        except Exception as error:
            return f"<a {type(value).__name__} that can't be shown: {type(error).__name__}>"
        finally:
            self._path.pop()

    def _open(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            pairs = [(self._key(key), self.simplify(item)) for key, item in self._affordable(value.items())]
            return mapping if len(mapping := dict(pairs)) == len(pairs) else pairs  # 1 and "1" are one key in JSON
        if isinstance(value, Set):
            items = (_Simplifier(LONGEST_RESULT).simplify(item) for item in value)
            return self._open(sorted(items, key=lambda item: json.dumps(item)))
        if isinstance(value, bytes | bytearray):
            return self.simplify(value[: max(self._budget, 0) * 4 + 4].decode(errors="backslashreplace"))
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if _is_pandas(value):
            return self.simplify(_table(value)[0])
        if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
            item = value.item()
            return str(value) if value.dtype.kind in "mM" or type(item) is type(value) else self.simplify(item)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._open({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
        if hasattr(type(value), "model_fields"):
            return self._open(value.model_dump())
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return self._open(value._asdict())
        if isinstance(value, Collection | Iterator):
            return [self.simplify(item) for item in self._affordable(value)]
        if str(value) == object.__repr__(value):
            # Its default text shows nothing of its data, so a change would go unseen.
            fields = {name: item for name, item in getattr(value, "__dict__", {}).items() if name[:1] != "_"}
            return self._open(fields) if fields else f"<{type(value).__name__}>"
        return self.simplify(_ADDRESS.sub("", str(value)))

    def _key(self, key: Any) -> str:
        simple = self.simplify(key)
        return simple if isinstance(simple, str) else json.dumps(simple, ensure_ascii=False)

    def _affordable(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in islice(items, max(self._budget, 0) + 1):
            if self._budget < 0:
                return
            yield item
