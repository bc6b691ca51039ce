"""From a table to each row's message: its prompt, and its attachments.

A row is known by its message, so that depends on the row's own values alone: never on its position, on the other
rows, on the dtype that they force on its column, or on the library that holds the table.
"""

from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from nbfallback.errors import UsageError
from nbfallback.messages import Media, Message
from nbfallback.prompts import Template, prompt_message
from nbfallback.text import clip, did_you_mean, first_few
from nbfallback.values.insertions import whole_table
from nbfallback.values.tables import is_table
from nbfallback.values.writer import why_unreadable


class _Missing:
    """Stands for None, NaN, NaT and NA alike, and for any part or format of them."""

    def __getattr__(self, name: str) -> Self:
        return self

    def __getitem__(self, key: object) -> Self:
        return self

    def __str__(self) -> str:
        return "(missing)"

    def __format__(self, spec: str) -> str:
        return str(self)


MISSING = _Missing()


class Rows:
    """A frame's values as they were when the batch began. A name is a column, an index level or a variable."""

    def __init__(
        self, frame: Any, template: str, variables: Mapping[str, Any] | None = None, attach: str | Sequence[str] = ()
    ) -> None:
        frame = _as_frame(frame)
        if not isinstance(variables, Mapping | None):
            raise UsageError(f"variables is a dict of names and values, not a {type(variables).__name__}.")
        self.index = frame.index
        self.notes: list[str] = []
        """What the user should know, such as that a table in the prompt was abridged."""
        positions = _positions(frame)
        parsed = Template(template, positions)
        self._columns = {name: _cells(frame, name, positions[name]) for name in parsed.names if name in positions}
        self._attached: dict[str, list[Any]] = {}
        self._shared_media: list[Media] = []
        self.outline: tuple[str, ...] = ()
        """The template and what its variables hold: all that the rows have in common."""
        if frame.shape == (0, 0):  # This is what `DataFrame([])` gives, and it has no names to check.
            return
        self._attached = {name: _cells(frame, name, positions[name]) for name in _columns_named(attach, positions)}
        blanks = dict.fromkeys(positions, MISSING)
        scope = ChainMap[str, Any](blanks, variables or {})  # type: ignore[arg-type]
        listing = first_few([f"{{{clip(name, 40)}}}" for name in positions], most=12)
        try:
            self._template = parsed.partial(scope, self._columns, self.notes.append, self._shared_media)
        except UsageError as error:
            raise UsageError(f"{error}\nThe columns are {listing}.") from None
        self.outline = template, self._template.render(blanks), *self._attached
        if not (self._columns or self._attached):
            raise UsageError(
                f"The prompt names no column, so every row would ask the same. Put one in: {listing}. "
                "In Python, write it as a plain string, not an f-string."
            )

    def __len__(self) -> int:
        return len(self.index)

    @property
    def reads_files(self) -> bool:
        """Whether `message` may be slow."""
        return bool(self._attached)

    def message(self, position: int) -> Message:
        """It is made anew each time, so that only the files of the rows in flight are in memory."""
        return prompt_message(*self.prompt_and_attachments(position))

    def prompt_and_attachments(self, position: int) -> tuple[str, list[Any]]:
        media = list(self._shared_media)
        values = {name: cells[position] for name, cells in self._columns.items()}
        prompt = self._template.render(values, media=media)
        return prompt, [*media, *(_attachment(name, cells[position]) for name, cells in self._attached.items())]


def _as_frame(rows: Any) -> pd.DataFrame:
    if isinstance(rows, pd.DataFrame):
        return rows
    if isinstance(rows, list | tuple):
        for position, row in enumerate(rows):
            if not isinstance(row, Mapping):
                kind = type(row).__name__
                raise UsageError(
                    f'Each row of a list is a dict such as {{"text": ...}}, but row {position} is a {kind}.'
                )
        return pd.DataFrame([dict(row) for row in rows], dtype=object)
    if reason := why_unreadable(rows):
        raise UsageError(f"A batch can't run over this {type(rows).__name__}: {reason}.")
    if not is_table(rows):
        raise UsageError(
            f"A batch runs over a pandas, polars or pyarrow DataFrame or a list of dicts, not a {type(rows).__name__}."
        )
    table = whole_table(rows, "The table")
    return table.take(range(table.rows))


def _columns_named(attach: Any, positions: Mapping[str, list[int]]) -> list[str]:
    if attach is None:
        return []
    names = [str(name) for name in attach] if isinstance(attach, list | tuple) else [str(attach)]
    for name in names:
        if name not in positions:
            hint = did_you_mean(name, positions) or f" The columns are {first_few(list(positions), most=12)}."
            raise UsageError(f"In a batch, attach names a column, and there is none called {clip(name, 80)!r}.{hint}")
    return names


def _attachment(column: str, cell: Any) -> Any:
    if isinstance(cell, np.ndarray) and cell.dtype.kind in "OU":  # This is how pandas reads a list from Parquet.
        cell = cell.tolist()
    if cell is MISSING or (isinstance(cell, str | list | tuple) and not cell):
        raise UsageError(f"This row has nothing to attach: its {column!r} is empty.")
    return cell


def _positions(frame: pd.DataFrame) -> dict[str, list[int]]:
    """Where each name is found: a column's position, or an index level's, counted from the end."""
    columns: dict[str, list[int]] = defaultdict(list)
    for position, label in enumerate(frame.columns):
        columns[str(label)].append(position)
    for level, name in enumerate(frame.index.names, -frame.index.nlevels):
        if name is not None:
            columns.setdefault(str(name), [level])
    return dict(columns)


def _cells(frame: pd.DataFrame, name: str, positions: list[int]) -> list[Any]:
    if len(positions) > 1:
        raise UsageError(f"{len(positions)} columns are called {name!r}, so {{{name}}} is ambiguous. Rename one.")
    [at] = positions
    column = frame.iloc[:, at] if at >= 0 else frame.index.get_level_values(at)
    cells = zip(column.tolist(), column.isna().tolist(), strict=True)
    return [MISSING if missing else _as_entered(cell) for cell, missing in cells]


def _as_entered(cell: Any) -> Any:
    """Undo upcasting: 3 becomes 3.0 beside a missing value, and a float32 0.1 becomes 0.10000000149011612."""
    if not isinstance(cell, float | np.floating):
        return cell
    number = float(cell)
    if number.is_integer() and abs(number) < 2**64:
        return int(number)
    widened = len(repr(number)) > 15 and abs(number) < 2**127 and float(np.float32(number)) == number
    return float(str(np.float32(number))) if widened else number
