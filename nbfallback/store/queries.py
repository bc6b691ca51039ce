"""Finding runs, and who works on them. It only reads, and never touches the records.

A worker that was killed had no chance to say so: its run is stored as `running` and listed as `interrupted`.
"""

from dataclasses import dataclass
from itertools import groupby
from math import ceil
from operator import itemgetter
from typing import Any, NamedTuple, get_args

from nbfallback.errors import UsageError
from nbfallback.store.driver import Connection, Row
from nbfallback.store.records import Status
from nbfallback.store.store import Store, split_owner
from nbfallback.text import did_you_mean, well_formed

STATUSES: tuple[Status, ...] = get_args(Status)
LONGEST_SEARCH = 1000
_NO_LIMIT = 2**62
_SEARCHED = "lower(run_id || ' ' || prompt || ' ' || coalesce(text, '') || ' ' || coalesce(error, ''))"
_LITERAL = str.maketrans({"!": "!!", "%": "!%", "_": "!_", "\0": "\ufffd"})


class RunRow(NamedTuple):
    run_id: str
    status: Status
    model: str | None
    text: str | None
    prompt: str
    steps: int
    input_tokens: int
    output_tokens: int
    cost: float | None
    error: str | None
    created_at: float
    updated_at: float
    parent: str | None
    origin: str | None
    batch: str | None
    sample: int
    named: int
    wrote: int
    simulated: int


class ClaimRow(NamedTuple):
    run_id: str
    epoch: int
    """How many times the run has been claimed."""
    seq: int
    """How many records it has."""
    host: str | None
    pid: int | None
    alive: bool
    expires_at: float | None


@dataclass(frozen=True)
class RunFilter:
    status: str | None = None
    model: str | None = None
    search: str | None = None
    run_id: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, str | None):
                raise UsageError(f"{name} is a string, not a {type(value).__name__}.")
        if self.status is not None and self.status not in STATUSES:
            hint = did_you_mean(self.status, STATUSES)
            raise UsageError(f"There is no status {self.status!r}.{hint} Use one of: {', '.join(STATUSES)}.")
        if len(self.search or "") > LONGEST_SEARCH:
            raise UsageError(f"A search has {LONGEST_SEARCH:,} characters at most. Give a part of the text.")


def find_runs(
    store: Store, wanted: RunFilter, newest_first: bool = False, limit: int | None = None, offset: int = 0
) -> list[Row]:
    """Rows with the fields of `RunRow`."""
    where, parameters = _where(store, wanted)
    order = "DESC" if newest_first else "ASC"
    with store.driver.reading() as db:
        rows = db.query(
            f"""SELECT {", ".join(RunRow._fields)} FROM runs WHERE {where}
            ORDER BY created_at {order}, run_id {order} LIMIT ? OFFSET ?""",
            [*parameters, _NO_LIMIT if limit is None else int(limit), int(offset)],
        )
    dead = _abandoned(store, [row[0] for row in rows if row[1] == "running"])
    return [(row[0], "interrupted", *row[2:]) if row[0] in dead else row for row in rows] if dead else rows


def count_runs(store: Store, wanted: RunFilter) -> int:
    where, parameters = _where(store, wanted)
    with store.driver.reading() as db:
        return int(db.query(f"SELECT count(*) FROM runs WHERE {where}", parameters)[0][0])


def find_claims(store: Store, run_id: str | None = None) -> list[ClaimRow]:
    """One run's claim, or every claim that has not been released."""
    where, parameters = ("owner IS NOT NULL", []) if run_id is None else ("run_id = ?", [run_id])
    with store.driver.reading() as db:
        rows = db.query(f"SELECT run_id, owner, claim_until, epoch, seq FROM runs WHERE {where}", parameters)
    live = store.live_runs(row[:3] for row in rows)
    found = []
    for run, owner, until, epoch, seq in sorted(rows):
        host, pid, _ = split_owner(owner) if owner else (None, None, None)
        found.append(ClaimRow(run, epoch, seq, host, int(pid) if pid else None, run in live, until if owner else None))
    return found


def _abandoned(store: Store, running: list[str]) -> set[str]:
    """Those that are still stored as `running` after their worker was seen to be gone: not one that just ended."""
    with store.driver.reading() as db:
        claim = "SELECT run_id, owner, claim_until FROM runs WHERE run_id = ? AND status = 'running'"
        claims = [row for run_id in running for row in db.query(claim, [run_id])]
    live = store.live_runs(claims)
    with store.driver.reading() as db:
        return {row[0] for row in claims if row[0] not in live and db.query(claim, row[:1]) == [row]}


def _where(store: Store, wanted: RunFilter) -> tuple[str, list[Any]]:
    conditions: list[str] = []
    parameters: list[Any] = []
    if wanted.status in ("running", "interrupted"):
        parameters = [holder.run_id for holder in find_claims(store) if holder.alive]
        is_live = f"run_id IN ({', '.join('?' * len(parameters))})" if parameters else "1 = 0"
        stopped = f"(status IN ('running', 'interrupted') AND NOT ({is_live}))"
        conditions.append(is_live if wanted.status == "running" else stopped)
    elif wanted.status:
        conditions.append("status = ?")
        parameters.append(wanted.status)
    for column, value in ("model", wanted.model), ("run_id", wanted.run_id):
        if value is not None:
            conditions.append(f"{column} = ?")
            parameters.append(well_formed(value))
    if patterns := _patterns(well_formed(wanted.search or "").strip()):
        like = f"{_SEARCHED} LIKE ? ESCAPE '!'"
        conditions.append(f"({' OR '.join([like] * len(patterns))})")
        parameters += patterns
    return " AND ".join(conditions) or "1 = 1", parameters


def _patterns(text: str) -> list[str]:
    """SQLite's `lower` knows ASCII alone, so other letters are tried in each usual case."""
    cases = text, text.lower(), text.upper(), text.title(), text.capitalize()
    return sorted({f"%{case.encode().lower().decode().translate(_LITERAL)}%" for case in cases if case})


NOT_FAILURES = ("ok", "cancelled", "skipped")


class OutcomeCount(NamedTuple):
    model: str
    outcome: str
    attempts: int


class ModelSummary(NamedTuple):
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
    candidates: list[ModelSummary]
    outcomes: list[OutcomeCount]


def summarise(store: Store) -> Summary:
    with store.driver.reading() as db, db.snapshot():
        rows = db.query(
            """SELECT model, outcome, count(*), sum(input_tokens), sum(output_tokens), sum(cost), count(cost),
                avg(first_output)
            FROM attempts GROUP BY model, outcome"""
        )
        rows.sort(key=itemgetter(0, 1))  # here, because databases differ in how they order text
        candidates = [_candidate(db, model, list(group)) for model, group in groupby(rows, itemgetter(0))]
    return Summary(candidates, [OutcomeCount(*row[:3]) for row in rows])


def _candidate(db: Connection, model: str, rows: list[Row]) -> ModelSummary:
    attempts, input_tokens, output_tokens, cost = (sum(row[at] or 0 for row in rows) for at in range(2, 6))
    failures = sum(row[2] for row in rows if row[1] not in NOT_FAILURES)
    wins, priced, first_output = next(((row[2], *row[6:]) for row in rows if row[1] == "ok"), (0, 0, None))

    def percentile(share: float) -> float | None:
        ranked = "SELECT seconds FROM attempts WHERE model = ? AND outcome = 'ok' ORDER BY seconds DESC"
        return db.query(f"{ranked} LIMIT 1 OFFSET ?", (model, wins - ceil(wins * share)))[0][0] if wins else None

    timing = first_output, percentile(0.5), percentile(0.95)
    spending = input_tokens, output_tokens, cost if priced == wins else None
    return ModelSummary(model, attempts, wins, failures, *timing, *spending)
