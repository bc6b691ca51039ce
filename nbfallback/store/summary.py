"""What the attempts of many runs add up to, for each candidate.

An attempt has stalled if it timed out, or if it was still silent when a hedge that started later began to answer.
"""

from collections.abc import Sequence
from itertools import groupby
from math import ceil
from operator import attrgetter
from typing import NamedTuple

from nbfallback.store.driver import Connection
from nbfallback.store.filters import is_one_of
from nbfallback.store.store import Store

NOT_FAILURES = ("ok", "cancelled", "skipped")
# The loser is cancelled at the winner's first output, so the one that had waited longer by then had started first.
_WAS_OVERTAKEN = """outcome = 'cancelled' AND EXISTS (
    SELECT 1 FROM records AS hedge WHERE hedge.run_id = attempts.run_id AND hedge.step = attempts.step
    AND hedge.seq > attempts.seq AND hedge.first_output < attempts.seconds AND hedge.body LIKE '%"hedged":true%'
)"""


class OutcomeCount(NamedTuple):
    model: str
    outcome: str
    attempts: int


class ModelSummary(NamedTuple):
    model: str
    attempts: int
    wins: int
    failures: int
    """An attempt that was cancelled or skipped is neither, unless it had stalled."""
    stalls: int
    first_output: float | None
    """The mean over its wins, in seconds."""
    first_output_p50: float | None
    first_output_p95: float | None
    """Over all attempts that gave output or stalled. A silent one counts as the time for which it was awaited."""
    seconds_p50: float | None
    seconds_p95: float | None
    input_tokens: int
    output_tokens: int
    cost: float | None
    """None if the price of any of its output is unknown."""


class Summary(NamedTuple):
    candidates: list[ModelSummary]
    outcomes: list[OutcomeCount]


class _Source(NamedTuple):
    """The part of a query that says which attempts it is about."""

    sql: str
    parameters: Sequence[str]


class _Totals(NamedTuple):
    """For one model and one outcome."""

    model: str
    outcome: str
    attempts: int
    input_tokens: int
    output_tokens: int
    cost: float
    priced: int
    with_output: int
    first_output: float | None


def summarise(store: Store, run_ids: Sequence[str] | None = None) -> Summary:
    """Over all runs it is answered from indexes, but for a look at each attempt that was cancelled."""
    source = _Source("attempts", ())
    if run_ids is not None:
        # The limit makes SQLite look these runs up first. It would otherwise walk an index of all attempts.
        of_runs = is_one_of("run_id", run_ids)
        source = _Source(f"(SELECT * FROM attempts WHERE {of_runs.sql} LIMIT {2**62}) AS attempts", run_ids)
    with store.driver.reading() as db:
        rows = db.query(
            f"""SELECT model, outcome, count(*), coalesce(sum(input_tokens), 0), coalesce(sum(output_tokens), 0),
                coalesce(sum(cost), 0), count(cost), count(first_output), avg(first_output)
            FROM {source.sql} GROUP BY model, outcome""",
            source.parameters,
        )
        totals = sorted(_Totals(*row) for row in rows)  # Databases differ in how they order text.
        models = [_summarise_model(db, source, list(group)) for _, group in groupby(totals, attrgetter("model"))]
    return Summary(models, [OutcomeCount(each.model, each.outcome, each.attempts) for each in totals])


def _summarise_model(db: Connection, source: _Source, totals: list[_Totals]) -> ModelSummary:
    model, by_outcome = totals[0].model, {each.outcome: each for each in totals}

    def select(column: str, condition: str, ending: str = "") -> list[float]:
        sql = f"SELECT {column} FROM {source.sql} WHERE model = ? AND {condition} {ending}"
        return [value for (value,) in db.query(sql, [*source.parameters, model])]

    def percentile(share: float, column: str, condition: str, count: int, others: Sequence[float] = ()) -> float | None:
        """Of the column's `count` values and the `others`. Only the values that are near the place are read."""
        size = count + len(others)
        if not size:
            return None
        place = size - ceil(size * share)
        skipped = max(place - len(others), 0)
        near = select(column, condition, f"ORDER BY {column} DESC LIMIT {len(others) + 1} OFFSET {skipped}")
        return sorted([*near, *others], reverse=True)[place - skipped]

    overtaken = select("seconds", _WAS_OVERTAKEN) if "cancelled" in by_outcome else []
    timeouts = by_outcome["timeout"].attempts if "timeout" in by_outcome else 0
    silences = overtaken + (select("seconds", "outcome = 'timeout' AND first_output IS NULL") if timeouts else [])
    outputs = sum(each.with_output for each in totals)
    won = by_outcome.get("ok")
    wins = won.attempts if won else 0
    is_unpriced = any(each.priced < each.attempts and (each is won or each.with_output) for each in totals)
    return ModelSummary(
        model=model,
        attempts=sum(each.attempts for each in totals),
        wins=wins,
        failures=sum(each.attempts for each in totals if each.outcome not in NOT_FAILURES) + len(overtaken),
        stalls=timeouts + len(overtaken),
        first_output=won.first_output if won else None,
        first_output_p50=percentile(0.5, "first_output", "first_output IS NOT NULL", outputs, silences),
        first_output_p95=percentile(0.95, "first_output", "first_output IS NOT NULL", outputs, silences),
        seconds_p50=percentile(0.5, "seconds", "outcome = 'ok'", wins),
        seconds_p95=percentile(0.95, "seconds", "outcome = 'ok'", wins),
        input_tokens=sum(each.input_tokens for each in totals),
        output_tokens=sum(each.output_tokens for each in totals),
        cost=None if is_unpriced else sum(each.cost for each in totals),
    )
