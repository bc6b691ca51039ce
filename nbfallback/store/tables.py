"""The journal as DataFrames. Every column keeps its type, also when the table is empty."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nbfallback.errors import UsageError
from nbfallback.store.driver import Row
from nbfallback.store.records import (
    AttemptEntry,
    CallEntry,
    RaisedEntry,
    ResponseEntry,
    ResultEntry,
    columns_of,
    decode_entry,
)
from nbfallback.store.store import Store

if TYPE_CHECKING:
    from pandas import DataFrame

_TYPES = {
    **dict.fromkeys(["seq", "steps", "sample", "attempts", "wins", "failures", "stalls", "runs", "epoch"], "int64"),
    **dict.fromkeys(["step", "position", "http_status", "input_tokens", "output_tokens", "pid"], "Int64"),
    **dict.fromkeys(["cost", "seconds", "first_output", "seconds_p50", "seconds_p95"], "float64"),
    **dict.fromkeys(["first_output_p50", "first_output_p95"], "float64"),
    **dict.fromkeys(["named", "wrote", "simulated", "inherited", "hedged", "injected", "same", "alive"], "bool"),
    **dict.fromkeys(["at", "created_at", "updated_at", "started_at", "expires_at"], "time"),
}


def frame(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> "DataFrame":
    import numpy as np
    import pandas as pd

    text: Any = pd.Index([""]).dtype  # `object` before pandas 3

    def column(kind: str | None, values: Sequence[Any]) -> Any:
        if kind == "time":
            microseconds = (np.array(values, "float64") * 1e6).astype("datetime64[us]")
            return pd.DatetimeIndex(microseconds, tz="UTC")
        if kind == "Int64":
            numbers = np.array(values, "float64")
            return pd.arrays.IntegerArray(np.nan_to_num(numbers).astype("int64"), np.isnan(numbers))
        return np.array(values, kind) if kind else pd.array(np.array(values, object), text)

    columns = zip(*rows, strict=True) if rows else [()] * len(names)
    typed = {name: column(_TYPES.get(name), values) for name, values in zip(names, columns, strict=True)}
    return pd.DataFrame(typed, copy=False)


def _records(store: Store, columns: str, run_id: str | None, condition: str = "1 = 1") -> list[Row]:
    """These columns of one run's records, or of every run's, oldest run first."""
    of_run, parameters = ("1 = 1", []) if run_id is None else ("records.run_id = ?", [run_id])
    with store.driver.reading() as db:
        return db.query(
            f"""SELECT {columns} FROM records JOIN runs ON runs.run_id = records.run_id
            WHERE {of_run} AND ({condition}) ORDER BY runs.created_at, runs.run_id, records.seq""",
            parameters,
        )


class _AttemptRow(NamedTuple):
    run_id: str
    step: int
    model: str
    outcome: str
    http_status: int | None
    seconds: float
    first_output: float | None
    input_tokens: int | None
    output_tokens: int | None
    cost: float | None
    error: str | None
    served_model: str | None
    hedged: bool
    injected: bool
    simulated: bool
    started_at: float
    note: str | None


def attempts(store: Store, run_id: str | None = None) -> "DataFrame":
    rows = []
    for run, body in _records(store, "records.run_id, body", run_id, "kind = 'attempt' AND inherited = 0"):
        entry = decode_entry(body)
        assert isinstance(entry, AttemptEntry)
        attempt = entry.attempt
        row = _AttemptRow(
            run,
            entry.step,
            attempt.model,
            attempt.outcome,
            attempt.http_status,
            attempt.seconds,
            attempt.first_output,
            attempt.usage.input_tokens if attempt.usage else None,
            attempt.usage.output_tokens if attempt.usage else None,
            attempt.cost,
            attempt.error,
            attempt.served_model,
            attempt.hedged,
            attempt.injected,
            attempt.simulated,
            attempt.started_at,
            attempt.note,
        )
        rows.append(row)
    return frame(_AttemptRow._fields, rows)


class _CallRow(NamedTuple):
    run_id: str
    step: int
    position: int
    tool: str
    arguments: str
    effect: str | None = None
    outcome: str | None = "asked"
    result: str | None = None
    seconds: float | None = None
    inherited: int = 0
    at: float = 0.0


def tool_calls(store: Store, run_id: str | None = None) -> "DataFrame":
    """A row for each call that a model asked for, as its latest record leaves it."""
    calls: dict[tuple[str, int, int], _CallRow] = {}
    found = _records(store, "records.run_id, inherited, at, body", run_id, "kind = 'response' OR position IS NOT NULL")
    for run, inherited, at, body in found:
        entry = decode_entry(body)
        if isinstance(entry, ResponseEntry):
            for position, call in enumerate(entry.message.tool_calls):
                row = _CallRow(run, entry.step, position, call.name, call.arguments, inherited=inherited, at=at)
                calls[run, entry.step, position] = row
        elif isinstance(entry, CallEntry):
            row, latest = calls[run, entry.step, entry.position], columns_of(entry)
            calls[run, entry.step, entry.position] = row._replace(
                effect=latest.effect or row.effect,
                outcome=latest.outcome,
                result=_what_came_back(entry),
                seconds=latest.seconds,
                inherited=inherited,
                at=at,
            )
    return frame(_CallRow._fields, list(calls.values()))


def _what_came_back(entry: CallEntry) -> str | None:
    if isinstance(entry, ResultEntry):
        return entry.content
    return entry.error if isinstance(entry, RaisedEntry) else None


def records(store: Store, run_id: str | None = None) -> "DataFrame":
    names = ["key", "run_id", "seq", "kind", "step", "name", "outcome", "inherited", "at", "body"]
    columns = ["records.run_id || ':' || key", *(f"records.{name}" for name in names[1:])]
    return frame(names, _records(store, ", ".join(columns), run_id))


def sql(store: Store, query: str, parameters: Sequence[Any] = ()) -> "DataFrame":
    import pandas as pd

    with store.driver.reading() as db:
        try:
            names, rows = db.untrusted_query(query, parameters)
        except UsageError as error:
            advice = "It may only read, from runs, records, attempts and tool_calls."
            raise UsageError(f"{error} {advice}") from None
    return pd.DataFrame(rows, columns=names)
