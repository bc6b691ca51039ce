"""The view model of a call of `sql`, `plot` or `python`: its code, its tables and figures, and a cell that runs it."""

import base64
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbfallback.errors import NbfallbackError
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.scratch import earlier_code
from nbfallback.runner.state import Call, State
from nbfallback.text import first_few, plural
from nbfallback.tools.data.excerpts import Rows, as_csv, pieces_of
from nbfallback.tools.data.listing import Variable, code_in, data_tools_of

MOST_ROWS = 12
MOST_COLUMNS = 20
_IMAGE = re.compile(r"^\[image (\d), of data \w+\]$", re.MULTILINE)
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?|NULL|nan")


class TableView(NamedTuple):
    titles: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[bool]
    left_out: str
    whole: str
    """All that the model got of it, as CSV."""


class Output(NamedTuple):
    """One of its fields is set."""

    text: str = ""
    table: TableView | None = None
    png: str = ""
    """In base64."""


class CodeView(NamedTuple):
    language: str
    code: str
    caption: str
    outputs: Sequence[Output]
    cell: str
    """Python that does the same in the notebook. Empty unless the call succeeded."""


def code_view(recorder: RunRecorder, call: Call) -> CodeView | None:
    """None for a call of any other tool, and for one with no code in it."""
    state = recorder.state
    arguments = code_in(state.request.tools, call.name, call.arguments)
    if arguments is None:
        return None
    has_succeeded = call.result is not None and call.result.outcome == "ok"
    outputs = tuple(_outputs(call))
    if call.name == "python":
        return CodeView("python", arguments["code"], "", outputs, _python_cell(recorder, call) if has_succeeded else "")
    query = arguments.pop("query")
    options = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    tables = data_tools_of(state.request.tools)[call.name]
    return CodeView(
        "sql", query, options, outputs, _sql_cell(call.name, tables, query, options) if has_succeeded else ""
    )


def _outputs(call: Call) -> Iterator[Output]:
    if call.result is None:
        return
    images = [each.data for each in call.result.media if each.media_type == "image/png"]
    for piece in pieces_of(call.result.content.removeprefix("ToolError: ")):
        if isinstance(piece, Rows):
            if call.name != "plot":  # The figure says the same.
                yield Output(table=_table(piece))
            continue
        for at, part in enumerate(_IMAGE.split(piece)):
            if at % 2 and images:
                yield Output(png=base64.b64encode(images.pop(0)).decode())
            elif not at % 2 and part.strip():
                yield Output(text=part.strip("\n"))


def _table(table: Rows) -> TableView:
    titles = list(table.titles[:MOST_COLUMNS])
    rows = [[*row, *[""] * len(titles)][: len(titles)] for row in table.rows[:MOST_ROWS]]
    numeric = [all(_NUMBER.fullmatch(row[at]) for row in rows) for at in range(len(titles))]
    hidden = {"more row": len(table.rows) - len(rows), "more column": len(table.titles) - len(titles)}
    left_out = " and ".join(plural(count, what) for what, count in hidden.items() if count)
    return TableView(titles, rows, numeric, left_out if rows else "no rows", as_csv(table))


def _sql_cell(tool: str, tables: Sequence[Variable], query: str, options: str) -> str:
    frames = ", ".join(f"{table.name}={table.name}" for table in tables)
    is_plain = '"""' not in query and "\\" not in query and all(map(str.isprintable, query.split("\n")))
    literal = f'"""\n{query.strip()}\n"""' if is_plain else repr(query)
    call = f".plot({literal}, {options});" if tool == "plot" else f".sql({literal})"
    return f"from nbfallback import sql_tools\n\nsql_tools({frames}){call}"


def _python_cell(recorder: RunRecorder, call: Call) -> str:
    """The notebook has none of the scratch kernel's variables, so the earlier code comes first."""
    specs = recorder.state.request.tools
    try:
        earlier = [each for _, each in earlier_code(recorder, before=call)]
    except NbfallbackError:  # An earlier turn has been deleted.
        return ""
    pieces = (code_in(specs, each.name, each.arguments) for each in [*earlier, call])
    return "\n\n".join(piece["code"].strip("\n") for piece in pieces if piece)


class Sent(NamedTuple):
    summary: str
    variables: Sequence[Variable]


def what_was_sent(state: State) -> Sent | None:
    """What the data tools have told the model of the notebook."""
    variables = {each.name: each for listed in data_tools_of(state.request.tools).values() for each in listed}
    if not variables:
        return None
    what = "columns and types" if any(each.columns for each in variables.values()) else "types"
    summary = f"Sent to the model: the {what} of {first_few(list(variables), 8)}, and the results of its calls"
    return Sent(summary, tuple(variables.values()))
