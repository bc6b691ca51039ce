"""The journal as DataFrames. Every column keeps its type, also when the table is empty."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbfallback.errors import UsageError
from nbfallback.store.driver import Row
from nbfallback.store.records import AttemptEntry, FaultEntry, ResponseEntry, ResultEntry, decode_entry
from nbfallback.store.store import Store

if TYPE_CHECKING:
    from pandas import DataFrame

_TYPES = {
    **dict.fromkeys(["seq", "steps", "sample", "attempts", "wins", "failures", "epoch"], "int64"),
    **dict.fromkeys(["step", "position", "http_status", "input_tokens", "output_tokens", "pid"], "Int64"),
    **dict.fromkeys(["cost", "seconds", "first_output", "seconds_p50", "seconds_p95"], "float64"),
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


def _where(run_id: str | None, *conditions: str) -> tuple[str, list[str]]:
    conditions += ("records.run_id = ?",) * (run_id is not None)
    return " AND ".join(conditions) or "1 = 1", [] if run_id is None else [run_id]


def _records(store: Store, columns: str, run_id: str | None, *conditions: str) -> list[Row]:
    where, parameters = _where(run_id, *conditions)
    with store.driver.reading() as db:
        return db.query(
            f"""SELECT {columns} FROM records JOIN runs ON runs.run_id = records.run_id
            WHERE {where} ORDER BY runs.created_at, runs.run_id, records.seq""",
            parameters,
        )


def attempts(store: Store, run_id: str | None = None) -> "DataFrame":
    rows = []
    found = _records(store, "records.run_id, body", run_id, "kind = 'attempt'", "inherited = 0")
    for owner, body in found:
        entry = decode_entry(body)
        assert isinstance(entry, AttemptEntry)
        a = entry.attempt
        tokens = (a.usage.input_tokens, a.usage.output_tokens) if a.usage else (None, None)
        outcome = owner, entry.step, a.model, a.outcome, a.http_status, a.seconds, a.first_output
        marks = a.hedged, a.injected, a.simulated
        rows.append((*outcome, *tokens, a.cost, a.error, a.served_model, *marks, a.started_at))
    names = """run_id step model outcome http_status seconds first_output input_tokens output_tokens cost error
        served_model hedged injected simulated started_at"""
    return frame(names.split(), rows)


def tool_calls(store: Store, run_id: str | None = None) -> "DataFrame":
    """A row for each call that a model asked for, as its latest record leaves it."""
    calls: dict[tuple[str, int, int], list[Any]] = {}
    columns = "records.run_id, position, effect, outcome, seconds, inherited, at, body"
    for owner, position, effect, outcome, seconds, inherited, at, body in _records(
        store, columns, run_id, "(kind = 'response' OR position IS NOT NULL)"
    ):
        entry: Any = decode_entry(body)
        if isinstance(entry, ResponseEntry):
            for position, call in enumerate(entry.message.tool_calls):
                asked = [call.name, call.arguments, None, "asked", None, None, inherited, at]
                calls[owner, entry.step, position] = asked
            continue
        row = calls[owner, entry.step, position]
        said = (
            entry.content if isinstance(entry, ResultEntry) else entry.error if isinstance(entry, FaultEntry) else None
        )
        row[2:] = effect or row[2], outcome, said, seconds, inherited, at
    names = "run_id step position tool arguments effect outcome result seconds inherited at"
    return frame(names.split(), [(*address, *row) for address, row in calls.items()])


def records(store: Store, run_id: str | None = None) -> "DataFrame":
    columns = (
        "records.run_id || ':' || key, records.run_id, records.seq, kind, step, name, outcome, inherited, at, body"
    )
    names = "key run_id seq kind step name outcome inherited at body"
    return frame(names.split(), _records(store, columns, run_id))


def sql(store: Store, query: str, parameters: Sequence[Any] = ()) -> "DataFrame":
    import pandas as pd

    with store.driver.reading() as db:
        try:
            names, rows = db.untrusted_query(query, parameters)
        except UsageError as error:
            advice = "It may only read, from runs, records, attempts and tool_calls."
            raise UsageError(f"{error} {advice}") from None
    return pd.DataFrame(rows, columns=names)
