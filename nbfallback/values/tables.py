"""Any library's table, seen as a pandas one. Only the rows that are asked for are converted."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from nbfallback.values.media import is_instance

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_LIBRARIES = {"polars", "pyarrow", "narwhals", "duckdb", "ibis", "modin", "cudf", "pyspark"}


class Table:
    """A pandas DataFrame or Series."""

    is_whole = True

    def __init__(self, native: Any) -> None:
        self._native = native
        self.rows: int = len(native)
        self.columns: int = native.shape[1] if len(native.shape) > 1 else 1

    def take(self, rows: Sequence[int], columns: int | None = None) -> "DataFrame":
        """These rows, of so many of the first columns."""
        from pandas import DataFrame

        picked = self._native.iloc[list(rows)]
        return DataFrame(picked).iloc[:, :columns]


class _OtherTable(Table):
    """A narwhals DataFrame. `is_whole` is false if it holds only the first rows of a lazy frame."""

    def __init__(self, frame: Any, is_whole: bool = True) -> None:
        super().__init__(frame)
        self.is_whole = is_whole

    def take(self, rows: Sequence[int], columns: int | None = None) -> "DataFrame":
        from pandas import DataFrame

        picked = self._native[list(rows)]
        frame = DataFrame({name: _to_pandas(picked[name]) for name in picked.columns[:columns]}, range(len(rows)))
        return frame.set_axis(list(rows) if rows else range(0))


def _to_pandas(column: Any) -> "Series[Any]":
    """Through Python's values, since polars' own conversion needs pyarrow."""
    import narwhals
    from pandas import Series

    if column.dtype.is_integer() and column.null_count():
        return Series(column.to_list(), dtype=object)  # pandas would make floats of them, and round the long ones
    series: Series[Any] = Series(column.to_list(), dtype="float32" if column.dtype == narwhals.Float32 else None)
    return series


def is_table(value: Any) -> bool:
    """It computes nothing, even for a lazy frame."""
    return _is_pandas(value) or _has_named_columns(value) or as_narwhals(value) is not None


def as_table(value: Any, most_lazy_rows: int) -> Table:
    """A value for which `is_table` holds. A lazy frame is computed, up to `most_lazy_rows`."""
    import pandas

    if _is_pandas(value):
        return Table(value)
    if _has_named_columns(value):
        return Table(pandas.DataFrame(value))
    frame = as_narwhals(value)
    if hasattr(frame, "collect"):
        frame = frame.head(most_lazy_rows + 1).collect()
        if len(frame) > most_lazy_rows:
            return _OtherTable(frame.head(most_lazy_rows), is_whole=False)
    native = frame.to_native()
    return Table(native) if _is_pandas(native) else _OtherTable(frame)


def _is_pandas(value: Any) -> bool:
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series")


def _has_named_columns(value: Any) -> bool:
    return is_instance(value, "numpy", "ndarray") and value.ndim == 1 and bool(value.dtype.names)


def as_narwhals(value: Any) -> Any:
    """A DataFrame or a LazyFrame of narwhals, or None."""
    if not _comes_from_a_table_library(type(value)):  # type: ignore[arg-type]
        return None
    import narwhals

    frame = narwhals.from_native(_as_a_frame(value), pass_through=True, allow_series=True)
    if isinstance(frame, narwhals.Series):
        return frame.alias(frame.name or "0").to_frame()  # as pandas names it
    return frame if isinstance(frame, narwhals.DataFrame | narwhals.LazyFrame) else None


def _as_a_frame(value: Any) -> Any:
    """The near relatives of a table that narwhals does not take."""
    if is_instance(value, "pyarrow", "RecordBatch") or is_instance(value, "pyarrow", "Array"):
        import pyarrow  # type: ignore[import-untyped]

        return pyarrow.table({"0": value} if isinstance(value, pyarrow.Array) else value)
    return value


@lru_cache(maxsize=256)
def _comes_from_a_table_library(kind: type) -> bool:
    """So that narwhals is neither imported nor asked for each ordinary value."""
    return any(str(base.__module__).partition(".")[0].lstrip("_") in _LIBRARIES for base in kind.__mro__)
