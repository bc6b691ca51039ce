"""A value as text in a prompt. The same value gives the same text in every kernel, and nothing is cut unsaid."""

import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

from nbfallback.errors import UsageError
from nbfallback.messages import LONGEST_PROMPT as LONGEST
from nbfallback.runner.view import RunView

__all__ = ["LONGEST", "as_text"]

WHOLE_TABLE = 40_000
"""Characters of CSV up to which a table goes in whole."""
SAMPLE_ROWS, SAMPLE_COLUMNS, SAMPLE_CELL = 20, 60, 200
MOST_ITEMS = 1_000_000
DEEPEST = 50
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}"}


def as_text(value: Any, source: str, note: Callable[[str], None]) -> str:
    """`source` is the placeholder, for messages."""
    return value if isinstance(value, str) else _Writer(source, note).write(value, 0)


class _Writer:
    def __init__(self, source: str, note: Callable[[str], None]) -> None:
        self._source, self._note = source, note
        self._items = self._size = 0

    def write(self, value: Any, depth: int) -> str:
        self._items += 1
        if depth > DEEPEST or self._items > MOST_ITEMS or self._size > LONGEST:
            raise self._too_much()
        pandas = sys.modules.get("pandas")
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
            ordered = sorted(items) if brackets == "{}" else items  # a set's order changes with the process
            return brackets[0] + ", ".join(ordered) + "," * (brackets == "()" and len(items) == 1) + brackets[1]
        if isinstance(value, RunView) and value.stale:
            self._note(f"{self._source} is a stale answer: its data has changed since.")
        if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
            text = self._table(pandas.DataFrame(value))
        else:
            text = self._single(value.text if isinstance(value, RunView) else value, quoted=depth > 0)
        self._size += len(text)
        return text

    def _too_much(self) -> UsageError:
        limits = f"{MOST_ITEMS:,} items, {DEEPEST} levels or {LONGEST:,} characters"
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
        if frame.size <= WHOLE_TABLE and len(whole := _csv(frame)) <= WHOLE_TABLE:
            return whole
        picked = sorted({at * (rows - 1) // (SAMPLE_ROWS - 1) for at in range(SAMPLE_ROWS)}) if rows else []
        sample = frame.iloc[picked, :SAMPLE_COLUMNS]
        types = ", ".join(f"{_short(name)}: {kind}" for name, kind in sample.dtypes.items())
        shape = f"{rows:,} rows and {columns:,} columns"
        part = f"{len(picked)} evenly spaced rows" + f" of the first {SAMPLE_COLUMNS} columns" * (
            columns > SAMPLE_COLUMNS
        )
        self._note(f"{self._source} has {shape}, too much to send whole. The model got its shape, types and {part}.")
        return (
            f"[A table of {shape}, too large to include. This is only a sample: {part}, with long cells cut at …]\n"
            f"Column types: {types}\n{_csv(sample.astype(object).apply(lambda column: column.map(_short)))}"
        )


def _is_array(value: Any) -> bool:
    pandas, numpy = sys.modules.get("pandas"), sys.modules.get("numpy")
    if pandas and isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        return True
    return bool(numpy and isinstance(value, numpy.ndarray))


def _short(cell: Any) -> str:
    text = str(cell)
    return text if len(text) <= SAMPLE_CELL else f"{text[:SAMPLE_CELL]}…"


def _csv(frame: Any) -> str:
    index = frame.index
    is_row_number = index.names == [None] and index.dtype.kind == "i" and list(index) == list(range(len(index)))
    text: str = frame.to_csv(index=not is_row_number, lineterminator="\n")
    return text.removesuffix("\n")
