"""How a simulated model uses the data tools: it summarises a table, plots that or runs some code, and reports."""

import json
import re
from collections.abc import Sequence

from nbfallback.messages import ToolCall, ToolResult, ToolSpec
from nbfallback.simulator.fake_data import words_in
from nbfallback.text import one_line
from nbfallback.tools.data.excerpts import Rows, pieces_of
from nbfallback.tools.data.listing import Column, Variable, data_tools_of, quoted

_NUMBER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)")
_MOST_MEANS = 4


def planned_calls(tools: Sequence[ToolSpec], prompt: str) -> list[ToolCall]:
    """One for each step. There are none without the data tools."""
    listed, calls = data_tools_of(tools), []
    if tables := listed.get("sql") or listed.get("plot"):
        query, chart = _summary(max(tables, key=lambda table: _mentions(table.name, prompt)), prompt)
        calls.append(("sql", {"query": query}))
        if chart and "python" not in listed:
            calls.append(("plot", chart))
    if "python" in listed:
        calls.append(("python", {"code": _code(listed["python"], prompt)}))
    return [ToolCall("", name, json.dumps(arguments)) for name, arguments in calls if name in listed]


def _mentions(name: str, prompt: str) -> int:
    stems = {word[:4] for word in words_in(prompt) if len(word) > 2}
    return sum(word[:4] in stems for word in words_in(name))


def _summary(table: Variable, prompt: str) -> tuple[str, dict[str, str] | None]:
    """A query about the columns that the prompt seems to mean, and the arguments of a chart."""

    def likeliest_first(column: Column) -> tuple[int, bool]:
        return -_mentions(column.name, prompt), "id" in words_in(column.name)

    columns = sorted(table.columns, key=likeliest_first)
    numbers = [column.name for column in columns if _NUMBER.fullmatch(column.type)][:_MOST_MEANS]
    group = next((column.name for column in columns if column.type in ("VARCHAR", "ENUM", "BOOLEAN")), None)
    means = [f"round(avg({quoted(name)}), 2) AS {quoted(f'mean {name}')}" for name in numbers]
    measures, source = ",\n       ".join([*means, 'count(*) AS "row count"']), f"FROM {quoted(table.name)}"
    if group is None:
        query = f"SELECT {measures}\n{source}"
        if not numbers:
            return query, None
        sample = f"SELECT {quoted(numbers[0])} {source} USING SAMPLE 10000"
        return query, {"query": sample, "kind": "hist", "x": numbers[0]}
    query = f"SELECT {quoted(group)},\n       {measures}\n{source}\nGROUP BY 1\nORDER BY 2 DESC, 1\nLIMIT 10"
    return query, {"query": query, "kind": "bar", "x": group, "y": f"mean {numbers[0]}" if numbers else "row count"}


def _code(variables: Sequence[Variable], prompt: str) -> str:
    """It leaves a value in each variable that the prompt's last line puts in backticks, as `--keep` does."""
    wanted = [name for name in re.findall(r"`(\w+)`", prompt.rpartition("\n")[2]) if name.isidentifier()] or ["result"]
    targets = " = ".join(wanted)
    if not variables:
        return f"{targets} = sum(range(10))\n{wanted[0]}"
    source = max(variables, key=lambda each: (bool(each.columns), _mentions(each.name, prompt)))
    method = {"pandas DataFrame": "dropna", "polars DataFrame": "drop_nulls"}.get(source.kind)
    if method is None:
        return f"{targets} = {source.name}\nprint(type({wanted[0]}).__name__)"
    count = f'print(len({wanted[0]}), "of", len({source.name}), "rows are complete")'
    return f"{targets} = {source.name}.{method}()\n{count}\n{wanted[0]}.head(3)"


def finding(call: ToolCall, result: ToolResult) -> str | None:
    """A line of the answer, for a planned call that succeeded."""
    first = next(pieces_of(result.content), None)
    if result.is_error or first is None:
        return None
    if call.name == "plot":
        return "- The chart above shows it."
    if not isinstance(first, Rows):
        return f"- The code printed {_code_span(first)}."
    if not first.rows:
        return "- The query gave no rows."
    cells = zip(first.titles[:2], first.rows[0], strict=False)
    values = " and ".join(f"{_code_span(title)} is {_code_span(cell)}" for title, cell in cells)
    return f"- In the first row of the result, {values}."


def _code_span(text: str) -> str:
    return "`" + (one_line(text, 100).replace("`", "'") or " ") + "`"
