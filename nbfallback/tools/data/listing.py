"""The list of variables that ends each data tool's description.

A journal holds no code, so the card and the simulator learn from this text what a run was given.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nbfallback.messages import ToolSpec
from nbfallback.text import one_line, well_formed

MOST_COLUMNS = 100
_CODE_PARAMETERS = {"sql": ["query"], "plot": ["query", "kind", "x", "y", "color", "title"], "python": ["code"]}
"""The first holds the code."""
_HEADING = "\n\nFrom the user's notebook:\n"
_VARIABLE = re.compile(r"^(?P<name>\S+) \((?P<kind>.*)\)(?P<columns>(?:\n  .*)*)", re.MULTILINE)
_COLUMN = re.compile(r'^  "(?P<name>(?:[^"\n]|"")*)" (?P<type>.*)', re.MULTILINE)


class Column(NamedTuple):
    name: str
    type: str


class Variable(NamedTuple):
    name: str
    kind: str
    columns: Sequence[Column] = ()


def quoted(name: str) -> str:
    """As SQL writes a name, and CSV a cell."""
    return '"' + name.replace('"', '""') + '"'


def with_listing(description: str, variables: Iterable[Variable]) -> str:
    """It holds no value and no count of rows, so that new data branches a run and does not start another."""
    lines = []
    for variable in variables:
        lines.append(f"{variable.name} ({one_line(variable.kind, 80)})")
        lines += [f"  {quoted(name)} {one_line(kind, 200)}" for name, kind in variable.columns[:MOST_COLUMNS]]
        if len(variable.columns) > MOST_COLUMNS:
            lines.append(f"  and {len(variable.columns) - MOST_COLUMNS:,} more columns")
    return description + _HEADING + ("\n".join(lines) or "nothing")


def data_tools_of(specs: Iterable[ToolSpec]) -> dict[str, list[Variable]]:
    """Those of a request's tools that are data tools, each with its variables."""
    return {
        spec.name: _parsed(spec.description.partition(_HEADING)[2])
        for spec in specs
        if spec.name in _CODE_PARAMETERS and _HEADING in spec.description
    }


def _parsed(listing: str) -> list[Variable]:
    return [
        Variable(name, kind, [Column(column.replace('""', '"'), of) for column, of in _COLUMN.findall(columns)])
        for name, kind, columns in _VARIABLE.findall(listing)
        if name.isidentifier()  # The description may have come by import, and the card writes the name into code.
    ]


def code_in(specs: Iterable[ToolSpec], tool: str, arguments: str) -> dict[str, str] | None:
    """A call's arguments, if it is a call of a data tool and holds code. Lines end as Python would see them end."""
    if tool not in _CODE_PARAMETERS or tool not in data_tools_of(specs):
        return None
    try:
        values = json.loads(arguments)
        given = {name: values[name] for name in _CODE_PARAMETERS[tool] if isinstance(values.get(name), str)}
    except (ValueError, AttributeError, RecursionError):
        return None
    if _CODE_PARAMETERS[tool][0] not in given:
        return None
    return {name: re.sub(r"\r\n?", "\n", well_formed(text)) for name, text in given.items()}
