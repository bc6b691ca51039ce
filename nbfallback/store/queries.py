"""Questions about many runs at once: which there are, who works on them, and what they add up to. It only reads.

A worker that was killed had no chance to say so. Its run is stored as `running`, and listed as `interrupted`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from math import ceil
from operator import attrgetter
from typing import Any, NamedTuple, get_args

from nbfallback.errors import UsageError
from nbfallback.store.driver import Connection, Owner
from nbfallback.store.records import Status
from nbfallback.store.store import Store, read_claims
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
    run_ids: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, value in {"status": self.status, "model": self.model, "search": self.search}.items():
            if not isinstance(value, str | None):
                raise UsageError(f"{name} is a string, not a {type(value).__name__}.")
        if self.status is not None and self.status not in STATUSES:
            hint = did_you_mean(self.status, STATUSES)
            raise UsageError(f"There is no status {self.status!r}.{hint} Use one of: {', '.join(STATUSES)}.")
        if len(self.search or "") > LONGEST_SEARCH:
            raise UsageError(f"A search has {LONGEST_SEARCH:,} characters at most. Give a part of the text.")


def find_runs(
    store: Store, wanted: RunFilter, newest_first: bool = False, limit: int | None = None, offset: int = 0
) -> list[RunRow]:
    where, parameters = _where(store, wanted)
    order = "DESC" if newest_first else "ASC"
    with store.driver.reading() as db:
        rows = db.query(
            f"""SELECT {", ".join(RunRow._fields)} FROM runs WHERE {where}
            ORDER BY created_at {order}, run_id {order} LIMIT ? OFFSET ?""",
            [*parameters, _NO_LIMIT if limit is None else int(limit), int(offset)],
        )
    runs = [RunRow(*row) for row in rows]
    abandoned = _abandoned(store, [run.run_id for run in runs if run.status == "running"])
    return [run._replace(status="interrupted") if run.run_id in abandoned else run for run in runs]


def count_runs(store: Store, wanted: RunFilter) -> int:
    where, parameters = _where(store, wanted)
    with store.driver.reading() as db:
        return int(db.query(f"SELECT count(*) FROM runs WHERE {where}", parameters)[0][0])


def find_claims(store: Store, run_id: str | None = None) -> list[ClaimRow]:
    """One run's claim, or every claim that has not been released."""
    with store.driver.reading() as db:
        claims = read_claims(db, run_id)
    live = store.live_runs(claims)
    rows = []
    for claim in sorted(claims):
        owner = Owner.parse(claim.owner) if claim.owner else None
        row = ClaimRow(
            run_id=claim.run_id,
            epoch=claim.epoch,
            seq=claim.seq,
            host=owner.host if owner else None,
            pid=owner.pid if owner else None,
            alive=claim.run_id in live,
            expires_at=claim.claim_until if owner else None,
        )
        rows.append(row)
    return rows


def _abandoned(store: Store, running: list[str]) -> set[str]:
    """Those whose worker is gone. Each is read twice, because a worker that has just finished looks gone too."""
    if not running:
        return set()
    with store.driver.reading() as db:
        claims = [claim for run_id in running for claim in read_claims(db, run_id) if claim.owner]
    live = store.live_runs(claims)
    with store.driver.reading() as db:
        return {claim.run_id for claim in claims if claim.run_id not in live and claim in read_claims(db, claim.run_id)}


def has_run(store: Store, run_id: str) -> bool:
    with store.driver.reading() as db:
        return bool(read_claims(db, run_id))


def recent_run_ids(store: Store, limit: int) -> list[str]:
    with store.driver.reading() as db:
        return [run_id for (run_id,) in db.query("SELECT run_id FROM runs ORDER BY created_at DESC LIMIT ?", [limit])]


def recent_models(store: Store, limit: int) -> list[str]:
    """The winners of the latest runs."""
    sql = "SELECT model FROM runs WHERE model IS NOT NULL ORDER BY created_at DESC LIMIT ?"
    with store.driver.reading() as db:
        return [model for (model,) in db.query(sql, [limit])]


class RunSummary(NamedTuple):
    """What a batch needs to know of a row's run, short of reading its records."""

    run_id: str
    line: str
    status: Status
    updated_at: float
    cost: float | None
    model: str | None
    text: str | None
    simulated: int
    steps: int
    finish_reason: str | None


def summaries_of_lines(store: Store, lines: list[str]) -> list[RunSummary]:
    """Of these runs, and of their branches."""
    marks = ", ".join("?" * len(lines))
    select = """SELECT runs.run_id, line, status, updated_at, runs.cost, model, text, simulated, steps, last.outcome
        FROM runs LEFT JOIN records AS last ON last.run_id = runs.run_id AND last.key = 'step:' || steps || ':response'
        """
    with store.driver.reading() as db:
        rows = db.query(f"{select} WHERE runs.run_id IN ({marks})", lines)
        rows += db.query(f"{select} WHERE line <> runs.run_id AND line IN ({marks})", lines)
    return [RunSummary(*row) for row in rows]


def _where(store: Store, wanted: RunFilter) -> tuple[str, list[Any]]:
    conditions: list[str] = []
    parameters: list[Any] = []
    if wanted.status in ("running", "interrupted"):
        parameters = [claim.run_id for claim in find_claims(store) if claim.alive]
        is_live = _is_one_of(parameters)
        stopped = f"(status IN ('running', 'interrupted') AND NOT ({is_live}))"
        conditions.append(is_live if wanted.status == "running" else stopped)
    elif wanted.status:
        conditions.append("status = ?")
        parameters.append(wanted.status)
    if wanted.model is not None:
        conditions.append("model = ?")
        parameters.append(well_formed(wanted.model))
    if wanted.run_ids is not None:
        conditions.append(_is_one_of(wanted.run_ids))
        parameters += wanted.run_ids
    if patterns := _patterns(well_formed(wanted.search or "").strip()):
        like = f"{_SEARCHED} LIKE ? ESCAPE '!'"
        conditions.append(f"({' OR '.join([like] * len(patterns))})")
        parameters += patterns
    return " AND ".join(conditions) or "1 = 1", parameters


def _is_one_of(run_ids: Sequence[str]) -> str:
    """A condition with a parameter for each id."""
    return f"run_id IN ({', '.join('?' * len(run_ids))})" if run_ids else "1 = 0"


def _patterns(text: str) -> list[str]:
    """SQLite's `lower` knows ASCII alone, so other letters are tried in each usual case."""
    cases = text, text.lower(), text.upper(), text.title(), text.capitalize()
    ascii_lowered = {case.encode().lower().decode() for case in cases if case}
    return sorted(f"%{case.translate(_LITERAL)}%" for case in ascii_lowered)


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


class _Attempts(NamedTuple):
    """The part of a query that says which attempts it is about."""

    source: str
    parameters: list[str]


class _AttemptTotals(NamedTuple):
    """For one model and one outcome."""

    model: str
    outcome: str
    attempts: int
    input_tokens: int
    output_tokens: int
    cost: float
    priced: int
    first_output: float | None


def summarise(store: Store, run_ids: Sequence[str] | None = None) -> Summary:
    """What the attempts of these runs add up to. For all runs, it is answered from the `spending` index alone."""
    attempts = _Attempts("attempts WHERE 1 = 1", [])
    if run_ids is not None:
        attempts = _Attempts(f"attempts WHERE {_is_one_of(run_ids)}", list(run_ids))
    with store.driver.reading() as db:
        rows = db.query(
            f"""SELECT model, outcome, count(*), coalesce(sum(input_tokens), 0), coalesce(sum(output_tokens), 0),
                coalesce(sum(cost), 0), count(cost), avg(first_output)
            FROM {attempts.source} GROUP BY model, outcome""",
            attempts.parameters,
        )
        totals = sorted(_AttemptTotals(*row) for row in rows)  # Databases differ in how they order text.
        models = [_summarise_model(db, attempts, list(group)) for _, group in groupby(totals, attrgetter("model"))]
    return Summary(models, [OutcomeCount(each.model, each.outcome, each.attempts) for each in totals])


def _summarise_model(db: Connection, attempts: _Attempts, totals: list[_AttemptTotals]) -> ModelSummary:
    model = totals[0].model
    won = next((each for each in totals if each.outcome == "ok"), None)
    wins = won.attempts if won else 0
    has_unpriced_win = won is not None and won.priced < wins

    def percentile(share: float) -> float | None:
        if not wins:
            return None
        ranked = f"SELECT seconds FROM {attempts.source} AND model = ? AND outcome = 'ok' ORDER BY seconds DESC"
        [(seconds,)] = db.query(f"{ranked} LIMIT 1 OFFSET ?", [*attempts.parameters, model, wins - ceil(wins * share)])
        return float(seconds)

    return ModelSummary(
        model=model,
        attempts=sum(each.attempts for each in totals),
        wins=wins,
        failures=sum(each.attempts for each in totals if each.outcome not in NOT_FAILURES),
        first_output=won.first_output if won else None,
        seconds_p50=percentile(0.5),
        seconds_p95=percentile(0.95),
        input_tokens=sum(each.input_tokens for each in totals),
        output_tokens=sum(each.output_tokens for each in totals),
        cost=None if has_unpriced_win else sum(each.cost for each in totals),
    )
