"""Any library's table in a form that DuckDB scans in place. Only a column of a type that it lacks is converted."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from nbfallback.errors import UsageError
from nbfallback.text import printable
from nbfallback.values.media import is_instance
from nbfallback.values.tables import as_narwhals, is_table

if TYPE_CHECKING:
    from pandas import DataFrame, Series


def is_queryable(value: Any) -> bool:
    return is_table(value) and not hasattr(as_narwhals(value), "collect")


def require_frame(name: str, value: Any) -> None:
    if not is_table(value):
        raise UsageError(f"{name} is of type {type(value).__name__}, and SQL needs a pandas, polars or pyarrow table.")
    if not is_queryable(value):
        raise UsageError(f"{name} is a lazy frame, which may read files and has no known size. Collect it first.")


def scannable(value: Any) -> Any:
    """A pandas DataFrame or a pyarrow Table that shares the value's memory."""
    import pandas

    frame = as_narwhals(value)
    if frame is None:
        return _from_pandas(pandas.DataFrame(value, copy=False))
    native = frame.to_native()
    table = _from_polars(native) if is_instance(native, "polars", "DataFrame") else frame.to_arrow()
    return table.rename_columns(column_names(table.column_names))


def has_mixed_objects(table: Any) -> bool:
    """Whether a column's type can be told only from all of its values, and not from DuckDB's usual sample."""
    from pandas import DataFrame
    from pandas.api.types import infer_dtype

    columns = table.items() if isinstance(table, DataFrame) else ()
    return any(column.dtype == object and infer_dtype(column) != "string" for _, column in columns)


def column_names(labels: Iterable[Any]) -> list[str]:
    """Each is one line of text, and differs from the others in more than case."""
    names: dict[str, str] = {}
    for at, label in enumerate(labels):
        parts = label if isinstance(label, tuple) else (label,)
        name = printable("_".join(filter(None, map(str, parts))))
        name = stem = " ".join(name.splitlines()) or f"column_{at}"
        number = 1
        while name.lower() in names:
            number += 1
            name = f"{stem}_{number}"
        names[name.lower()] = name
    return list(names.values())


def _from_polars(frame: Any) -> Any:
    import polars

    converted = []
    for column in frame:
        if column.dtype == polars.Object:
            converted.append(polars.Series(column.name, [None if each is None else str(each) for each in column]))
        elif str(column.dtype) in ("Int128", "UInt128"):
            converted.append(column.cast(polars.Decimal(38, 0)))
    # At the usual level, every string would be copied.
    return frame.with_columns(converted).to_arrow(compat_level=polars.CompatLevel.newest())


def _from_pandas(frame: "DataFrame") -> "DataFrame":
    """An index that says more than the row's number becomes the first columns."""
    from pandas import DataFrame, RangeIndex, Series

    index, rows = frame.index, RangeIndex(len(frame))
    is_row_number = index.names == [None] and (index.dtype.kind == "i" or index.empty)
    levels = [] if is_row_number else [index.get_level_values(level) for level in range(index.nlevels)]
    # The columns are named first, so that one keeps its name if the index has that too.
    names = column_names([*frame.columns, *("index" if level.name is None else level.name for level in levels)])
    arrays: list[Any] = [*(column for _, column in frame.items()), *levels]
    named = [
        (name, _supported(Series(each.array, rows, each.dtype, copy=False)))
        for name, each in zip(names, arrays, strict=True)
    ]
    width = frame.shape[1]
    return DataFrame(dict(named[width:] + named[:width]), copy=False)


def _supported(column: "Series[Any]") -> "Series[Any]":
    import numpy
    import pandas

    dtype = column.dtype
    if isinstance(dtype, pandas.SparseDtype):
        return _supported(pandas.Series(column.to_numpy()))
    if isinstance(dtype, pandas.CategoricalDtype):
        is_plain = dtype.categories.inferred_type in ("string", "integer", "floating", "boolean")
        return column if is_plain and len(dtype.categories) else _as_labels(column)
    if isinstance(dtype, numpy.dtype):
        if dtype.kind == "c":
            return _as_labels(column)
        return column if dtype.isnative else column.astype(dtype.newbyteorder("="))
    is_known = type(dtype).__module__.partition(".")[0] == "pandas"
    return (
        _as_labels(column) if isinstance(dtype, pandas.PeriodDtype | pandas.IntervalDtype) or not is_known else column
    )


def _as_labels(column: "Series[Any]") -> "Series[Any]":
    """Each different value is printed once, and the labels sort as the values do."""
    import pandas

    codes, values = column.factorize(sort=True)
    labels = pandas.Index([str(value) for value in values], dtype=object)
    if len(labels) and labels.is_unique:
        return pandas.Series(pandas.Categorical.from_codes(codes, labels, ordered=True))
    return column.astype("string")
