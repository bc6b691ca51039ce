"""The first rows of a table as a model reads them, and finding them again in a result."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbfallback.text import clip, plural
from nbfallback.tools.data.listing import quoted
from nbfallback.values.writer import MORE_LEFT_OUT

LONGEST_CELL = 1000
LONGEST_TABLE = 20_000
# A line of CSV may have line breaks, and so even a tag, inside its quotes.
_TABLE = re.compile(r'^<table>\n((?:(?!</?table>$)(?:[^"\n]++|"[^"]*+")*+\n)*+)</table>$', re.MULTILINE)
_NEEDS_QUOTES = re.compile(r'[,"\r\n]|^(</?table>)?$')


class Rows(NamedTuple):
    titles: Sequence[str]
    rows: Sequence[Sequence[str]]


def excerpt(table: Rows, most_rows: int) -> str:
    """CSV between tags. Give it a row more than `most_rows`, if there is one, so that it can say what is missing."""
    shown, size = [], 0
    for row in table.rows[:most_rows]:
        if size > LONGEST_TABLE:
            break
        shown.append([clip(cell, LONGEST_CELL) for cell in row])
        size += sum(len(cell) + 1 for cell in shown[-1])
    lines = [f"<table>\n{as_csv(Rows(table.titles, shown))}</table>"]
    if len(shown) < len(table.rows):
        lines.append(f"[Only the first {plural(len(shown), 'row')}{MORE_LEFT_OUT}")
    if any(len(cell) > LONGEST_CELL for row in shown for cell in row):
        lines.append(f"[Only {LONGEST_CELL:,} characters of each cell{MORE_LEFT_OUT}")
    return "\n".join(lines)


def as_csv(table: Rows) -> str:
    """The csv module would leave a cell that reads `</table>` bare, where it could end the table."""
    lines = (
        (quoted(cell) if _NEEDS_QUOTES.search(cell) else cell for cell in row) for row in [table.titles, *table.rows]
    )
    return "".join(",".join(line) + "\n" for line in lines)


def pieces_of(result: str) -> Iterator[Rows | str]:
    """The tables in a result, and the text between them."""
    for at, piece in enumerate(_TABLE.split(result)):
        if at % 2 and (table := _parsed(piece)):
            yield table
        elif piece.strip():
            yield piece.strip("\n")


def _parsed(text: str) -> Rows | None:
    try:
        titles, *rows = csv.reader(io.StringIO(text, newline=""))
    except (csv.Error, ValueError):  # Code has printed the tags itself.
        return None
    return Rows(titles, rows)
