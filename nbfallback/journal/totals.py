"""What all attempts add up to, by candidate. Every query here is answered from the `spending` index alone."""

from itertools import groupby
from math import ceil
from operator import itemgetter
from typing import NamedTuple

from nbfallback.journal.driver import Connection, Row
from nbfallback.journal.store import Store

NOT_FAILURES = ("ok", "cancelled", "skipped")


class Tally(NamedTuple):
    model: str
    outcome: str
    attempts: int


class Candidate(NamedTuple):
    model: str
    attempts: int
    wins: int
    failures: int
    """An attempt that was cancelled or skipped is neither."""
    first_output: float | None
    """The mean over its wins, in seconds."""
    seconds_p50: float | None
    seconds_p95: float | None
    input_tokens: int
    output_tokens: int
    cost: float | None
    """None if the price of any of its answers is unknown."""


class Summary(NamedTuple):
    candidates: list[Candidate]
    outcomes: list[Tally]


def summarise(store: Store) -> Summary:
    with store.driver.reading() as db, db.snapshot():
        rows = db.query(
            """SELECT model, outcome, count(*), sum(input_tokens), sum(output_tokens), sum(cost), count(cost),
                avg(first_output)
            FROM attempts GROUP BY model, outcome"""
        )
        rows.sort(key=itemgetter(0, 1))  # here, because databases differ in how they order text
        candidates = [_candidate(db, model, list(group)) for model, group in groupby(rows, itemgetter(0))]
    return Summary(candidates, [Tally(*row[:3]) for row in rows])


def _candidate(db: Connection, model: str, rows: list[Row]) -> Candidate:
    attempts, input_tokens, output_tokens, cost = (sum(row[at] or 0 for row in rows) for at in range(2, 6))
    failures = sum(row[2] for row in rows if row[1] not in NOT_FAILURES)
    wins, priced, first_output = next(((row[2], *row[6:]) for row in rows if row[1] == "ok"), (0, 0, None))

    def percentile(share: float) -> float | None:
        ranked = "SELECT seconds FROM attempts WHERE model = ? AND outcome = 'ok' ORDER BY seconds DESC"
        return db.query(f"{ranked} LIMIT 1 OFFSET ?", (model, wins - ceil(wins * share)))[0][0] if wins else None

    timing = first_output, percentile(0.5), percentile(0.95)
    spending = input_tokens, output_tokens, cost if priced == wins else None
    return Candidate(model, attempts, wins, failures, *timing, *spending)
