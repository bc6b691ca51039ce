"""Questions about many runs at once: which there are, and who works on them. It only reads.

A worker that was killed had no chance to say so. Its run is stored as `running`, and listed as `interrupted`.
"""

from typing import NamedTuple

from nbfallback.store.driver import Owner
from nbfallback.store.filters import RunFilter, condition_for
from nbfallback.store.records import Status
from nbfallback.store.store import Store, read_claims

_NO_LIMIT = 2**62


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
    line: str
    tried: str
    stale: str | None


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


def find_runs(
    store: Store, wanted: RunFilter, newest_first: bool = False, limit: int | None = None, offset: int = 0
) -> list[RunRow]:
    where, parameters = condition_for(store, wanted)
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
    where, parameters = condition_for(store, wanted)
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
