"""The default reply to `%agent fix`. A few rules mend the commonest slips, so that a lesson needs no key."""

import builtins
import re
import sys
from difflib import get_close_matches
from textwrap import indent

from nbfallback.messages import Message
from nbfallback.values.cells import ASK_FOR_FIX, SentCell, cells_in

_IMPORTS = {"pd": "pandas as pd", "np": "numpy as np", "plt": "matplotlib.pyplot as plt", "pl": "polars as pl"}
_COMMON_NAMES = [
    *(name for kind in (builtins, str, list, dict) for name in dir(kind) if not name.startswith("_")),
    *("columns", "describe", "groupby", "head", "mean", "shape", "sort_values", "value_counts"),
]
_CLOSING = {"(": ")", "[": "]", "{": "}"}
Mended = tuple[str, str]
"""An explanation, and the corrected source."""


def reply_to_fix(prompt: Message) -> str | None:
    """None for any other prompt."""
    cells = cells_in(prompt) if prompt.text.startswith(ASK_FOR_FIX) else []
    if not cells:
        return None
    failed = cells[-1]
    error = next((line for line in reversed(failed.error.split("\n")) if re.match(r"[\w.]+(:|$)", line)), "an error")
    opening = f"This is a **simulated** fix. The cell stopped with `{error[:200].replace('`', '')}`"
    mended = _missing_import(failed, error) or _bad_syntax(failed, error) or _misspelling(cells, error)
    explanation, source = mended or _caught(failed, error)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", source))])
    return f"{opening}\n\n{explanation}" + (f"\n\n{fence}python\n{source}\n{fence}" if source else "")


def _missing_import(cell: SentCell, error: str) -> Mended | None:
    found = re.match(r"NameError: name '(\w+)'", error)
    if found is None or not (found[1] in _IMPORTS or found[1] in sys.stdlib_module_names):
        return None
    return f"`{found[1]}` has not been imported.", f"import {_IMPORTS.get(found[1], found[1])}\n\n{cell.source}"


def _bad_syntax(cell: SentCell, error: str) -> Mended | None:
    place, lines = re.search(r'"<this cell>", line (\d+)', cell.error), cell.source.split("\n")
    if not (error.startswith("SyntaxError") and place and 0 < int(place[1]) <= len(lines)):
        return None
    line = lines[int(place[1]) - 1]
    unclosed = [mark for mark in reversed(line) if mark in _CLOSING and line.count(mark) > line.count(_CLOSING[mark])]
    missing = ":" if "expected ':'" in error else "".join(map(_CLOSING.__getitem__, dict.fromkeys(unclosed)))
    if not missing:
        return None
    lines[int(place[1]) - 1] += missing
    return f"Line {place[1]} lacks `{missing}` at its end.", "\n".join(lines)


def _misspelling(cells: list[SentCell], error: str) -> Mended | None:
    found = re.search(r"(?:name|KeyError:|attribute|no flag|named) '?([\w-]+)", error)
    if found is None:
        return None
    wrong, source = found[1], cells[-1].source
    suggested = re.findall(r"Did you mean:? '([\w-]+)'", error)
    words = {word for cell in cells for word in re.findall(r"\w+", f"{cell.source} {cell.output}")}
    near = suggested or get_close_matches(wrong, sorted((words | set(_COMMON_NAMES)) - {wrong}), n=1, cutoff=0.7)
    if not near or wrong not in source:
        return None
    corrected = re.sub(rf"(?<!\w){re.escape(wrong)}(?!\w)", near[0], source)
    return f"`{wrong}` looks like a slip for `{near[0]}`.", corrected


def _caught(cell: SentCell, error: str) -> Mended:
    kind = error.partition(":")[0]
    exception = getattr(builtins, kind, Exception)
    if cell.source.startswith("%") or not isinstance(exception, type) or issubclass(exception, SyntaxError):
        return "A real model would explain the cause here, and correct the cell.", ""
    handler = f"except {exception.__name__} as error:\n    print(error)"
    explanation = "A real model would find the cause. This version only reports the error, and goes on."
    return explanation, f"try:\n{indent(cell.source, '    ')}\n{handler}"
