"""A value in a prompt: much as Python prints it, but with nothing left out unsaid."""

from collections.abc import Callable, Set
from numbers import Number
from typing import TYPE_CHECKING, Any

from nbfallback.errors import UsageError
from nbfallback.messages import LONGEST_PROMPT, Media
from nbfallback.text import clip
from nbfallback.values.media import is_instance
from nbfallback.values.tables import Table, as_table, is_table
from nbfallback.values.writer import SAMPLE, Answer, Writer, has_no_text, unshown_in, why_unreadable

if TYPE_CHECKING:
    from pandas import DataFrame

WHOLE_TABLE = 40_000
"""Characters of CSV up to which a table goes into a prompt whole."""
SAMPLE_ROWS, SAMPLE_COLUMNS, SAMPLE_CELL = 20, 60, 200
MOST_ITEMS = 1_000_000
DEEPEST_INSERTION = 50

_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}"}


def as_text(value: Any, source: str, note: Callable[[str], None], media: list[Media]) -> str:
    """`source` is the value's placeholder, `note` hears what the user should know, and `media` gets its images."""
    if isinstance(value, str):
        return value
    text = _PromptWriter(source, note, media).write(value)
    for what in unshown_in(text):
        note(f"{source} holds {what}.")
    return text


def whole_table(value: Any, source: str) -> Table:
    table = as_table(value, MOST_ITEMS)
    if not table.is_whole:
        raise UsageError(f"{source} is a lazy frame of over {MOST_ITEMS:,} rows. Filter it, or collect it first.")
    return table


class _PromptWriter(Writer):
    def __init__(self, source: str, note: Callable[[str], None], media: list[Media]) -> None:
        super().__init__(media)
        self._source, self._note = source, note
        self._items = self._size = self._depth = 0

    def write(self, value: Any) -> str:
        self._items += 1
        if self._depth > DEEPEST_INSERTION or self._items > MOST_ITEMS or self._size > LONGEST_PROMPT:
            raise self._too_much()
        self._depth += 1
        try:
            return self._write(value)
        finally:
            self._depth -= 1

    def _write(self, value: Any) -> str:
        if _is_array(value):
            if value.size > MOST_ITEMS:
                raise self._too_much()
            # An array's own text leaves out the middle, and `tolist` would turn its dates into numbers.
            value = (value.astype(str) if value.dtype.kind in "mM" else value).tolist()
        if isinstance(value, dict):
            pairs = (f"{self.write(key)}: {self.write(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if brackets := _BRACKETS.get(type(value)):
            items = [self.write(item) for item in value]
            if isinstance(value, Set):
                items.sort()  # A set's order changes with the process.
            comma = "," if isinstance(value, tuple) and len(items) == 1 else ""
            return f"{brackets[0]}{', '.join(items)}{comma}{brackets[1]}"
        text = str(value) if isinstance(value, int | float | Number) else self._single(value)
        self._size += len(text)
        return text

    def _too_much(self) -> UsageError:
        limits = f"{MOST_ITEMS:,} items, {DEEPEST_INSERTION} levels or {LONGEST_PROMPT:,} characters"
        return UsageError(f"{self._source} holds itself, or is over the limit of {limits}. Insert a part of it.")

    def _single(self, value: Any) -> str:
        if isinstance(value, Answer):
            if value.stale:
                self._note(f"{self._source} is a stale answer: its data has changed since.")
            value = value.text
        if isinstance(value, str):
            return repr(str(value)) if self._depth > 1 else value
        if is_table(value):
            return self._table(whole_table(value, self._source))
        if label := self.label(value):
            return label
        kind = type(value).__name__
        if reason := why_unreadable(value):
            raise UsageError(f"{self._source} is a {kind} that a model can't read: {reason}.")
        if has_no_text(value):
            raise UsageError(
                f"{self._source} is a {kind}, which has no text to insert. "
                "Put the text or data that you mean in a variable."
            )
        text = self.printed(value)
        is_abridged_array = hasattr(type(value), "__array__") and "..." in text  # such as a long tensor
        return self.write(value.__array__()) if is_abridged_array else text

    def label(self, value: Any) -> str | None:
        try:
            return super().label(value)
        except UsageError as error:
            raise UsageError(f"{self._source} can't be sent: {error}.") from None

    def _table(self, table: Table) -> str:
        rows, columns = table.rows, table.columns
        # Each cell takes at least its comma, so a huge frame is never written out to be measured.
        if rows * columns <= WHOLE_TABLE:
            trial = _PromptWriter(self._source, self._note, list(self.media))
            whole = _csv(trial.with_cells_written(table.take(range(rows))))
            if len(whole) <= WHOLE_TABLE:
                self.media[:] = trial.media
                return whole
        picked = sorted({at * (rows - 1) // (SAMPLE_ROWS - 1) for at in range(SAMPLE_ROWS)}) if rows else []
        sample = self.with_cells_written(table.take(picked, SAMPLE_COLUMNS))
        types = ", ".join(f"{_short(name)}: {kind}" for name, kind in sample.dtypes.items())
        shape = f"{rows:,} rows and {columns:,} columns"
        part = f"{len(picked)} evenly spaced rows"
        if columns > SAMPLE_COLUMNS:
            part += f" of the first {SAMPLE_COLUMNS} columns"
        self._note(f"{self._source} has {shape}, too much to send whole. The model got its shape, types and {part}.")
        return (
            f"[A table of {shape}, {SAMPLE} {part}, with long cells cut at …]\n"
            f"Column types: {types}\n{_csv(sample.astype(object).apply(lambda column: column.map(_short)))}"
        )


def _is_array(value: Any) -> bool:
    if is_instance(value, "numpy", "ndarray"):
        return not is_table(value)
    return is_instance(value, "pandas", "Index") or is_instance(value, "pandas.api.extensions", "ExtensionArray")


def _short(cell: Any) -> str:
    return clip(str(cell), SAMPLE_CELL)


def _csv(frame: "DataFrame") -> str:
    index = frame.index
    is_row_number = index.names == [None] and index.dtype.kind == "i" and list(index) == list(range(len(index)))
    return frame.to_csv(index=not is_row_number, lineterminator="\n").removesuffix("\n")
