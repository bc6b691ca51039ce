"""What a model gets for a Python value, as a tool's result or in a prompt.

Equal values give equal text in any process, because run ids and rechecks depend on it. Whatever is left out is
marked in the text itself, where the model sees it and where `is_partial` finds it.
"""

import dataclasses
import datetime
import enum
import inspect
import json
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from itertools import islice
from typing import Any

from nbfallback.errors import UsageError
from nbfallback.messages import LONGEST_PROMPT, Image, Text
from nbfallback.providers import keys
from nbfallback.text import clip, well_formed

LONGEST_RESULT = 100_000
DEEPEST_RESULT = 40
WHOLE_TABLE = 40_000
"""Characters of CSV up to which a table goes into a prompt whole."""
SAMPLE_ROWS, SAMPLE_COLUMNS, SAMPLE_CELL = 20, 60, 200
MOST_ITEMS = 1_000_000
DEEPEST_INSERTION = 50

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}"}
_CUT = f"\n[cut at {LONGEST_RESULT:,} characters; the whole result has "
_TOO_DEEP = "<nested too deeply>"
_SAMPLE = "too large to include. This is only a sample:"


def is_partial(text: str) -> bool:
    """Whether this prompt or result stands for more data than it holds."""
    return any(mark in text for mark in (_CUT, _TOO_DEEP, _SAMPLE))


class Answer(ABC):
    """A value that goes into a prompt as its text. A run is one."""

    @property
    @abstractmethod
    def text(self) -> str: ...

    @property
    @abstractmethod
    def stale(self) -> bool: ...


def result_parts(value: object) -> list[Text | Image]:
    """A tool's result as parts. An `Image`, alone or in a list, stays one, and all else becomes text."""
    items = value if isinstance(value, list) else [value]
    if not any(isinstance(item, Image) for item in items):
        return [Text(encode_result(value))]
    return [item if isinstance(item, Image) else Text(encode_result(item)) for item in items]


def encode_result(value: object) -> str:
    """A tool's result as text. It never fails, and both its length and its work are bounded."""
    try:
        text, whole = _text_of(value)
    except Exception as error:
        text, whole = _unshowable(value, error), ""
    text = keys.redact_known(text)  # A tool may quote a key, as in the URL that it fetched.
    if len(text) > LONGEST_RESULT or whole:
        size = whole or (f"{len(text):,} characters" if isinstance(value, str) else "more")
        text = f"{text[:LONGEST_RESULT]}{_CUT}{size}]"
    return well_formed(text)


def _unshowable(value: object, error: Exception) -> str:
    return f"<a {type(value).__name__} that can't be shown: {type(error).__name__}>"


def describe_exception(error: BaseException) -> str:
    try:
        message = keys.redact_error(_ADDRESS.sub("", str(error)))
    except Exception:
        message = ""
    return encode_result(f"{type(error).__name__}: {message}" if message else type(error).__name__)


def _text_of(value: object) -> tuple[str, str]:
    """The text and, if it leaves rows out, how many the value has."""
    if isinstance(value, str):
        return value, ""
    if _is_pandas(value):
        return _table(value)
    return _JsonMaker(LONGEST_RESULT).as_text(value), ""


def _is_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _table(table: Any) -> tuple[str, str]:
    rows = 256
    while True:  # Take more rows until the limit is passed, so that a huge table is never written out.
        text: str = table.head(rows).to_csv(lineterminator="\n")
        if rows >= len(table) or len(text) > LONGEST_RESULT:
            return text, f"{len(table):,} rows" if len(text) > LONGEST_RESULT else ""
        rows *= 4


class _JsonMaker:
    """Turns any value into what JSON can hold, and stops early on a huge one."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        """Characters left. It errs low, so whatever is dropped lies beyond the visible cut."""
        self._path: list[int] = []

    def as_text(self, value: Any) -> str:
        simple = self.simplify(value)
        return simple if isinstance(simple, str) else json.dumps(simple, ensure_ascii=False)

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
            return _TOO_DEEP
        self._path.append(id(value))
        try:
            return self._open(value)
        except Exception as error:
            return _unshowable(value, error)
        finally:
            self._path.pop()

    def _open(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            pairs = [(self.as_text(key), self.simplify(item)) for key, item in self._affordable(value.items())]
            mapping = dict(pairs)
            return mapping if len(mapping) == len(pairs) else pairs  # In JSON, 1 and "1" would be one key.
        if isinstance(value, Set):
            items = (_JsonMaker(LONGEST_RESULT).simplify(item) for item in value)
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
        return self._open_object(value)

    def _open_object(self, value: Any) -> Any:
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

    def _affordable(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in islice(items, max(self._budget, 0) + 1):
            if self._budget < 0:
                return
            yield item


def as_text(value: Any, source: str, note: Callable[[str], None]) -> str:
    """A value as text in a prompt. `source` is its placeholder, and `note` hears what the user should know."""
    return value if isinstance(value, str) else _PromptWriter(source, note).write(value, 0)


class _PromptWriter:
    """Writes a value much as `repr` would, but with nothing left out unsaid."""

    def __init__(self, source: str, note: Callable[[str], None]) -> None:
        self._source, self._note = source, note
        self._items = self._size = 0

    def write(self, value: Any, depth: int) -> str:
        self._items += 1
        if depth > DEEPEST_INSERTION or self._items > MOST_ITEMS or self._size > LONGEST_PROMPT:
            raise self._too_much()
        if _is_array(value):
            if value.size > MOST_ITEMS:
                raise self._too_much()
            # An array's own text leaves out the middle, and `tolist` would turn its dates into numbers.
            value = (value.astype(str) if value.dtype.kind in "mM" else value).tolist()
        if isinstance(value, dict):
            pairs = (f"{self.write(key, depth + 1)}: {self.write(item, depth + 1)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if brackets := _BRACKETS.get(type(value)):
            items = [self.write(item, depth + 1) for item in value]
            if isinstance(value, Set):
                items.sort()  # A set's order changes with the process.
            comma = "," if isinstance(value, tuple) and len(items) == 1 else ""
            return f"{brackets[0]}{', '.join(items)}{comma}{brackets[1]}"
        if isinstance(value, Answer):
            if value.stale:
                self._note(f"{self._source} is a stale answer: its data has changed since.")
            value = value.text
        if _is_pandas(value):
            text = self._table(sys.modules["pandas"].DataFrame(value))
        else:
            text = self._single(value, quoted=depth > 0)
        self._size += len(text)
        return text

    def _too_much(self) -> UsageError:
        limits = f"{MOST_ITEMS:,} items, {DEEPEST_INSERTION} levels or {LONGEST_PROMPT:,} characters"
        return UsageError(f"{self._source} holds itself, or is over the limit of {limits}. Insert a part of it.")

    def _single(self, value: Any, quoted: bool) -> str:
        if isinstance(value, str):
            return repr(str(value)) if quoted else value
        text = str(value)
        if inspect.isroutine(value) or re.fullmatch(r"<.* at 0x[0-9a-fA-F]+>+", text):
            raise UsageError(
                f"{self._source} is a {type(value).__name__}, which has no text to insert. "
                "Put the text or data that you mean in a variable."
            )
        return text

    def _table(self, frame: Any) -> str:
        rows, columns = frame.shape
        # Each cell takes at least its comma, so a huge frame is never written out to be measured.
        if frame.size <= WHOLE_TABLE:
            whole = _csv(frame)
            if len(whole) <= WHOLE_TABLE:
                return whole
        picked = sorted({at * (rows - 1) // (SAMPLE_ROWS - 1) for at in range(SAMPLE_ROWS)}) if rows else []
        sample = frame.iloc[picked, :SAMPLE_COLUMNS]
        types = ", ".join(f"{_short(name)}: {kind}" for name, kind in sample.dtypes.items())
        shape = f"{rows:,} rows and {columns:,} columns"
        part = f"{len(picked)} evenly spaced rows"
        if columns > SAMPLE_COLUMNS:
            part += f" of the first {SAMPLE_COLUMNS} columns"
        self._note(f"{self._source} has {shape}, too much to send whole. The model got its shape, types and {part}.")
        return (
            f"[A table of {shape}, {_SAMPLE} {part}, with long cells cut at …]\n"
            f"Column types: {types}\n{_csv(sample.astype(object).apply(lambda column: column.map(_short)))}"
        )


def _is_array(value: Any) -> bool:
    pandas, numpy = sys.modules.get("pandas"), sys.modules.get("numpy")
    if pandas and isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        return True
    return bool(numpy and isinstance(value, numpy.ndarray))


def _short(cell: Any) -> str:
    return clip(str(cell), SAMPLE_CELL)


def _csv(frame: Any) -> str:
    index = frame.index
    is_row_number = index.names == [None] and index.dtype.kind == "i" and list(index) == list(range(len(index)))
    text: str = frame.to_csv(index=not is_row_number, lineterminator="\n")
    return text.removesuffix("\n")
