"""A value as a tool's result: JSON, or CSV for a table. It never fails, and its length and work are bounded."""

import datetime
import enum
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from itertools import islice
from typing import Any

from nbfallback.errors import UsageError
from nbfallback.messages import Media
from nbfallback.providers import keys
from nbfallback.text import well_formed
from nbfallback.values.media import is_instance
from nbfallback.values.tables import as_table, is_table
from nbfallback.values.writer import (
    ADDRESS,
    CUT,
    LONGEST_RESULT,
    TOO_DEEP,
    Content,
    Writer,
    fields_of,
    unshown,
    why_unreadable,
)

DEEPEST_RESULT = 40


def result_content(value: object) -> Content:
    writer, whole = _JsonWriter([]), "more"
    if isinstance(value, Content):  # Its text already names its media.
        writer.media, value = list(value.media), value.text
    try:
        if isinstance(value, str):
            text = value
        elif _is_written_as_csv(value):
            text, whole = writer.table(value)
        else:
            text = writer.write(value)
    except Exception as error:
        text = _unshowable(value, error)
    is_cut = len(text) > LONGEST_RESULT and not isinstance(value, str)
    text = keys.redact_known(text)  # A tool may quote a key, as in the URL that it fetched.
    if is_cut or len(text) > LONGEST_RESULT:
        size = f"{len(text):,} characters" if isinstance(value, str) else whole
        text = f"{text[:LONGEST_RESULT]}{CUT}{size}]"
    return Content(well_formed(text), tuple(writer.media))


def encode_result(value: object) -> str:
    """For where only text can be kept, such as a result that the user supplies."""
    text, media = result_content(value)
    return f"{text}\n{unshown(value, 'only its text can be given here')}" if media else text


def describe_exception(error: BaseException) -> str:
    try:
        message = keys.redact_error(ADDRESS.sub("", str(error)))
    except Exception:
        message = ""
    return encode_result(f"{type(error).__name__}: {message}" if message else type(error).__name__)


def _unshowable(value: object, error: Exception) -> str:
    return unshown(value, str(error) if isinstance(error, UsageError) else type(error).__name__)


def _is_written_as_csv(value: object) -> bool:
    """A polars Series has no index, so it is a list."""
    return is_table(value) and not is_instance(value, "polars", "Series")


class _JsonWriter(Writer):
    """Turns any value into what JSON can hold, and stops early on a huge one."""

    def __init__(self, media: list[Media]) -> None:
        super().__init__(media)
        self._budget = LONGEST_RESULT
        """Characters left. It errs low, so whatever is dropped lies beyond the visible cut."""
        self._path: list[int] = []

    def write(self, value: Any) -> str:
        simple = self.simplify(value)
        return simple if isinstance(simple, str) else json.dumps(simple, ensure_ascii=False)

    def table(self, value: Any) -> tuple[str, str]:
        """The CSV, and the size of the whole table."""
        table, rows = as_table(value, LONGEST_RESULT), 256
        while True:  # Take more rows until the limit is passed, so that a huge table is never written out.
            head = _JsonWriter(self.media).with_cells_written(table.take(range(min(rows, table.rows))))
            text = head.to_csv(lineterminator="\n")
            if rows >= table.rows or len(text) > LONGEST_RESULT:
                return text, f"{'' if table.is_whole else 'over '}{table.rows:,} rows"
            rows *= 4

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
        if len(self._path) >= DEEPEST_RESULT:
            return TOO_DEEP
        self._path.append(id(value))
        try:
            return self._special(value) or self._open(value)
        except Exception as error:
            return _unshowable(value, error)
        finally:
            self._path.pop()

    def _special(self, value: Any) -> str | None:
        if type(value) in (dict, list, tuple):
            return None
        if _is_written_as_csv(value):
            return str(self.simplify(self.table(value)[0]))
        if label := self.label(value):
            return label
        reason = why_unreadable(value)
        return unshown(value, reason) if reason else None

    def _open(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            pairs = [(self.write(key), self.simplify(item)) for key, item in self._affordable(value.items())]
            mapping = dict(pairs)
            return mapping if len(mapping) == len(pairs) else pairs  # In JSON, 1 and "1" would be one key.
        if isinstance(value, Set):
            items = (_JsonWriter(self.media).simplify(item) for item in value)
            return self._open(sorted(items, key=lambda item: json.dumps(item)))
        if isinstance(value, bytes | bytearray):
            return self.simplify(value[: max(self._budget, 0) * 4 + 4].decode(errors="backslashreplace"))
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
            item = value.item()
            return str(value) if value.dtype.kind in "mM" or type(item) is type(value) else self.simplify(item)
        return self._open_object(value)

    def _open_object(self, value: Any) -> Any:
        if hasattr(type(value), "model_fields"):
            return self._open(value.model_dump())  # which applies the model's own serializers and exclusions
        if (fields := fields_of(value)) is not None:
            return self._open(fields)
        if isinstance(value, Collection | Iterator):
            return [self.simplify(item) for item in self._affordable(value)]
        if ADDRESS.sub("", str(value)) == ADDRESS.sub("", object.__repr__(value)):
            # Its default text shows nothing of its data, so a change would go unseen.
            public = {name: item for name, item in getattr(value, "__dict__", {}).items() if name[:1] != "_"}
            return self._open(public) if public else unshown(value, "it has no text")
        return self.simplify(ADDRESS.sub("", _JsonWriter(self.media).printed(value)))

    def _affordable(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in islice(items, max(self._budget, 0) + 1):
            if self._budget < 0:
                return
            yield item
