"""One SELECT in a DuckDB database of its own, which holds the given frames and can reach nothing else."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from nbfallback.errors import ToolError
from nbfallback.tools.data import Limits
from nbfallback.tools.data.excerpts import LONGEST_CELL, Rows
from nbfallback.tools.data.frames import has_mixed_objects, scannable
from nbfallback.tools.data.listing import Column, quoted
from nbfallback.values.writer import ADDRESS

if TYPE_CHECKING:
    from pandas import DataFrame

_SETTINGS: dict[str, Any] = {
    "threads": 1,  # With more, the order of rows and the last digits of a sum differ from one time to the next.
    "enable_external_access": False,
    "python_enable_replacements": False,  # Otherwise any Python variable could be named as a table.
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "temp_directory": "",
}
_TABLE_FUNCTIONS = ("generate_series", "json_each", "json_tree", "range", "repeat", "unnest")
"""Most others read files, describe the machine or change a setting."""


class Database:
    """Making one prepares the frames. DuckDB itself starts only inside `opened`, which may be in another process."""

    def __init__(self, frames: Mapping[str, Any], limits: Limits) -> None:
        self._tables = {name: scannable(frame) for name, frame in frames.items()}
        self._limits = limits
        self._connection: Any = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        import duckdb

        settings = _SETTINGS | {"memory_limit": f"{self._limits.megabytes:.0f}MiB"}
        if any(map(has_mixed_objects, self._tables.values())):
            settings["pandas_analyze_sample"] = 2**40
        try:
            with duckdb.connect(config=settings) as self._connection:
                self._connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
                self._connection.execute("SELECT setseed(0.5)").fetchall()
                for name, table in self._tables.items():
                    self._connection.register(name, table)
                self._connection.execute("SET lock_configuration = true")
                yield
        except duckdb.OutOfMemoryException:
            raise self._limits.out_of_memory() from None
        except duckdb.Error as error:
            raise ToolError(str(error)) from None
        finally:
            self._connection = None

    def interrupt(self) -> None:
        if connection := self._connection:
            connection.interrupt()

    def columns_of(self, name: str) -> list[Column]:
        """An ENUM's type would spell out its values, which are data."""
        table = self._connection.sql(f"FROM {quoted(name)}")
        types = ["ENUM" if "ENUM(" in str(kind) else str(kind) for kind in table.types]
        return list(map(Column, table.columns, types))

    def rows(self, query: str, most: int) -> Rows:
        """Each value as DuckDB prints it."""
        result = self._select(query)
        texts = (f"coalesce(left(#{at + 1}::VARCHAR, {LONGEST_CELL + 1}), 'NULL')" for at in range(len(result.columns)))
        rows = result.limit(most).project(", ".join(texts)).fetchall()
        return Rows(result.columns, [[ADDRESS.sub("", cell) for cell in row] for row in rows])

    def frame(self, query: str, most: int | None = None) -> "DataFrame":
        result = self._select(query)
        frame: DataFrame = (result if most is None else result.limit(most)).df()
        return frame

    def _select(self, query: str) -> Any:
        kinds = [statement.type.name for statement in self._connection.extract_statements(query)]
        if kinds != ["SELECT"]:
            hint = " A PIVOT must list its values, as in ON year IN (2024, 2025)." if "pivot" in query.lower() else ""
            raise ToolError(f"Give exactly one SELECT. The tables can't be changed.{hint}")
        [[tree]] = self._connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
        if json.loads(tree, object_hook=_refuse_table_functions)["error"]:
            raise ToolError("Give exactly one SELECT.")
        return self._connection.sql(_without_semicolon(query))


def _without_semicolon(statement: str) -> str:
    """DuckDB makes it a subquery, and overlooks a closing semicolon that has a comment after it."""
    import duckdb

    data = statement.encode()  # The places of tokens are in bytes.
    ends = (at for at, _ in duckdb.tokenize(statement) if data[at : at + 1] == b";")
    return data[: next(ends, None)].decode()


def _refuse_table_functions(node: dict[str, Any]) -> dict[str, Any]:
    if node.get("type") == "TABLE_FUNCTION":
        name = node["function"].get("function_name", "")
        if name.lower() not in _TABLE_FUNCTIONS:
            raise ToolError(f"{name}() is not available. Query the tables that are listed.")
    return node
