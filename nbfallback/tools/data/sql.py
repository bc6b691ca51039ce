"""The tools `sql` and `plot`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

from nbfallback.errors import ToolError, UsageError, require_choice, require_number
from nbfallback.messages import Image, Json, ToolSpec
from nbfallback.store.records import digest
from nbfallback.tools import Tool
from nbfallback.tools.data import DataTool, Limits, require_extra, require_names
from nbfallback.tools.data.charts import FIGURE, Chart, Kind
from nbfallback.tools.data.excerpts import Rows, excerpt
from nbfallback.tools.data.frames import require_frame
from nbfallback.tools.data.isolation import run_limited
from nbfallback.tools.data.listing import Variable, with_listing
from nbfallback.tools.data.queries import Database
from nbfallback.values import Content
from nbfallback.values.media import png_of

if TYPE_CHECKING:
    from pandas import DataFrame

SECONDS, MEGABYTES, ROWS = 30, 2048, 100
MOST_POINTS = 50_000
MOST_POINTS_LISTED = 30
"""The numbers of a small chart go with it, for a model that can't see."""

_SQL = (
    "Run one SELECT in DuckDB on the tables below, and get its first rows as CSV. The tables may be large, so "
    "aggregate rather than list rows. DESCRIBE and SUMMARIZE work too. Times are in UTC. The user sees each result."
)
_PLOT = (
    "Draw the result of one DuckDB SELECT on the tables below. The user sees the chart, so do not link to it. "
    f"The result may have up to {MOST_POINTS:,} rows, so aggregate a large table, or use USING SAMPLE."
)
_QUERY = {"query": {"type": "string", "description": "One SELECT statement."}}
_CHART = {
    "kind": {"type": "string", "enum": list(get_args(Kind))},
    "x": {"type": "string", "description": "A column of the result."},
    "y": {"type": "string", "description": "A numeric column of the result. Leave it out for hist."},
    "color": {"type": "string", "description": "A column whose values each get a series of their own."},
    "title": {"type": "string"},
}


def sql_tools(**frames: Any) -> "SqlTools":
    """Two `read` tools with which a model queries and plots these frames, and nothing else.

    Args:
        frames: pandas, polars or pyarrow tables, by the names that the model will know them by. They are not copied.
    """
    return sql_tools_over(frames)


def sql_tools_over(frames: Mapping[str, Any]) -> "SqlTools":
    """Each query looks its frames up in this mapping."""
    require_extra("duckdb", "matplotlib", "pyarrow")
    if not frames:
        raise UsageError("Name at least one frame, as in sql_tools(orders=orders).")
    require_names(frames)
    if len({name.lower() for name in frames}) < len(frames):
        raise UsageError(f"SQL ignores case, so it can't tell these names apart: {', '.join(frames)}.")
    for name, frame in frames.items():
        require_frame(name, frame)
    return SqlTools(frames, Limits(SECONDS, MEGABYTES), ROWS)


class SqlTools(list[Tool]):
    """The tools for a model. `sql` and `plot` do the same for you, with no limit on time or rows."""

    def __init__(self, frames: Mapping[str, Any], limits: Limits, rows: int) -> None:
        self._frames, self._limits, self._rows = frames, limits, rows
        tables = [self._describe(name) for name in sorted(frames)]
        sql = _spec("sql", _SQL, tables, _QUERY, ["query"])
        plot = _spec("plot", _PLOT, tables, _QUERY | _CHART, ["query", "kind", "x"])
        super().__init__([DataTool(sql, "read", self._call_sql), DataTool(plot, "read", self._call_plot)])

    def limited(self, *, seconds: float = SECONDS, megabytes: float = MEGABYTES, rows: int = ROWS) -> "SqlTools":
        """The same tools, with other limits on a query's time and memory, and on the rows that the model gets."""
        require_number("rows", rows, 1, whole=True)
        return SqlTools(self._frames, Limits(seconds, megabytes), int(rows))

    def sql(self, query: str) -> "DataFrame":
        """The whole result of a query."""
        database = Database(self._frames, self._limits)
        with database.opened():
            return database.frame(query)

    def plot(
        self, query: str, kind: Kind, x: str, y: str | None = None, color: str | None = None, title: str | None = None
    ) -> Any:
        """Draw a query's result on a new pyplot figure, and return its axes."""
        from matplotlib import pyplot

        require_choice("kind", kind, get_args(Kind))
        frame = self.sql(query)
        _, axes = pyplot.subplots(**FIGURE)  # type: ignore[call-overload]
        Chart(kind, x, y, color, title).draw(frame, axes)
        return axes

    def _describe(self, name: str) -> Variable:
        try:
            database = Database({name: self._frames[name]}, self._limits)
            with database.opened():
                return Variable(name, "table", database.columns_of(name))
        except ToolError as error:
            raise UsageError(f"SQL can't read {name}: {error}") from None

    async def _call_sql(self, query: str) -> Any:
        def answer(database: Database) -> str:
            return excerpt(database.rows(query, self._rows + 1), self._rows)

        return await run_limited(partial(self._job, answer), self._limits)

    async def _call_plot(self, query: str, **chart: Any) -> Any:
        def prepare() -> _Job:
            import matplotlib.backends.backend_agg  # here, or each fork would import them again
            import matplotlib.figure  # noqa: F401

            return self._job(partial(_drawn, query, Chart(**chart)))

        return await run_limited(prepare, self._limits)

    def _job(self, answer: Callable[[Database], Any]) -> "_Job":
        return _Job(Database(self._frames, self._limits), answer)


@dataclass
class _Job:
    database: Database
    answer: Callable[[Database], Any]

    def run(self) -> Any:
        with self.database.opened():
            return self.answer(self.database)

    def interrupt(self) -> None:
        self.database.interrupt()


def _spec(name: str, description: str, tables: Sequence[Variable], properties: Json, required: list[str]) -> ToolSpec:
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return ToolSpec(name, with_listing(description, tables), schema)


def _drawn(query: str, chart: Chart, database: Database) -> Content:
    from matplotlib.figure import Figure

    frame = database.frame(query, MOST_POINTS + 1)
    if len(frame) > MOST_POINTS:
        raise ToolError(f"The query gives over {MOST_POINTS:,} rows. Aggregate them, or add USING SAMPLE 10000.")
    figure = Figure(**FIGURE)  # type: ignore[arg-type]
    chart.draw(frame, figure.subplots())
    text = f"[image 1, of data {digest(frame.to_csv(index=False))}]"
    if len(frame) <= MOST_POINTS_LISTED:
        rows = frame.astype("string").fillna("NULL").to_numpy().tolist()
        text += "\n" + excerpt(Rows(list(frame.columns), rows), MOST_POINTS_LISTED)
    return Content(text, (Image("image/png", png_of(figure)),))
