"""A batch's result. Columns and dtypes follow from the schema, so they are the same whichever rows are done."""

import dataclasses
import datetime
import enum
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

import pandas as pd

from nbfallback.batch.plan import Job
from nbfallback.output import FIELD
from nbfallback.runner.config import AgentConfig
from nbfallback.store.tables import frame

BOOKKEEPING = ("model", "status", "error", "cost", "run_id")
_DTYPES = {bool: "boolean", int: "Int64", float: "float64", str: pd.Index([""]).dtype}


def table(index: "pd.Index[Any]", job_of_row: Sequence[Job], agent: AgentConfig) -> pd.DataFrame:
    """Rows past the end of `job_of_row` are pending: an interrupt came before they were looked at."""
    jobs = [*job_of_row, *[Job(-1)] * (len(index) - len(job_of_row))]
    rows = []
    for position, job in enumerate(jobs):
        outcome = job.outcome
        # Equal rows are one run, and the first carries its cost, so that the column sums to what was spent.
        cost = outcome.cost if job.position == position else 0.0
        rows.append((outcome.text, outcome.model, outcome.status, outcome.error, cost, outcome.run_id))
    result = frame(("text", *BOOKKEEPING), rows)
    if agent.has_effects:  # Otherwise a row that wrote long ago would look like one that has just written.
        result["replayed"] = pd.Series([job.outcome.replayed for job in jobs], dtype=bool)
    if agent.output:
        del result["text"]
        is_record, reserved = agent.output.is_record, set(result.columns)
        fields = _fields(_bare(agent.output.kind)) if is_record else {FIELD: agent.output.kind}
        for at, (name, kind) in enumerate(fields.items()):
            values = [_cell(_get(job.value, name) if is_record else job.value) for job in jobs]
            result.insert(at, _column_name(name, fields, reserved), _column(values, kind))
    result.index = index
    return result


def _fields(kind: Any) -> dict[str, Any]:
    if hasattr(kind, "model_fields"):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    kind = get_origin(kind) or kind  # as for Page[int]
    hints = typing.get_type_hints(kind, localns={kind.__name__: kind})
    if dataclasses.is_dataclass(kind):
        return {field.name: hints[field.name] for field in dataclasses.fields(kind)}
    return hints


def _column_name(field: str, fields: Mapping[str, Any], reserved: set[str]) -> str:
    name = field
    while name in reserved or (name != field and name in fields):
        name = f"output_{name}"
    return name


def _get(answer: Any, field: str) -> Any:
    return answer.get(field) if isinstance(answer, dict) else getattr(answer, field, None)


def _cell(value: Any) -> Any:
    return value.value if isinstance(value, enum.Enum) else value


def _column(values: list[Any], kind: Any) -> "pd.Series[Any]":
    column = pd.Series(values, dtype=object)
    kind = _bare(kind)
    try:
        if kind in (datetime.date, datetime.datetime):
            zoned = any(getattr(value, "tzinfo", None) for value in values)
            return pd.to_datetime(column, utc=zoned).dt.as_unit("us")
        dtype = _dtype(kind)
        return column if dtype is object else pd.Series(values, dtype=dtype)
    except (TypeError, ValueError, OverflowError):  # An integer may be past 64 bits.
        return column


def _bare(kind: Any) -> Any:
    """The type without constraints, and without the None that every column can hold."""
    if get_origin(kind) is Annotated:
        return _bare(get_args(kind)[0])
    for attribute in ("__value__", "__supertype__"):  # of a `type` alias, and of a NewType
        if not isinstance(kind, type) and hasattr(kind, attribute):
            return _bare(getattr(kind, attribute))
    if get_origin(kind) in (typing.Union, types.UnionType):
        members = [_bare(member) for member in get_args(kind) if member is not types.NoneType]
        if all(member == members[0] for member in members):
            return members[0]
        return float if all(member in (int, float) for member in members) else object
    return kind


def _dtype(kind: Any) -> Any:
    is_enum = isinstance(kind, enum.EnumType)
    if not (is_enum or get_origin(kind) is Literal):
        return _DTYPES.get(kind, object) if isinstance(kind, type) else object
    listed = kind if is_enum else get_args(kind)
    choices = [getattr(choice, "value", choice) for choice in listed if choice is not None]
    kinds = {type(choice) for choice in choices}
    if kinds == {str}:
        return pd.CategoricalDtype(choices)
    return _DTYPES.get(kinds.pop(), object) if len(kinds) == 1 else object
