"""Runs that belong together: the rows of a batch, and a run with its branches, forks and follow-ups."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from nbfallback.store.driver import Connection
from nbfallback.store.store import Store
from nbfallback.text import one_line

FAMILY = """WITH RECURSIVE family (run_id) AS (
    SELECT run_id FROM runs WHERE run_id = ?
    UNION SELECT runs.run_id FROM family JOIN runs ON runs.origin = family.run_id OR runs.parent = family.run_id
) SELECT run_id FROM family"""
"""A query for a run and all that came from it."""


class BatchRow(NamedTuple):
    batch: str
    name: str
    runs: int
    created_at: float
    """When its first run began."""


def find_batches(store: Store, limit: int | None = None) -> list[BatchRow]:
    """The newest first."""
    sql = """SELECT batch, count(*), min(created_at) AS began FROM runs WHERE batch IS NOT NULL
        GROUP BY batch ORDER BY began DESC, batch"""
    with store.driver.reading() as db:
        return [BatchRow(batch, batch_name(db, batch), runs, began) for batch, runs, began in db.query(sql)[:limit]]


def batch_name(db: Connection, batch: str) -> str:
    """Its template. Format 1 did not keep that, so there it is the opening that the batch's prompts share."""
    sql = "SELECT batch_name, prompt FROM runs WHERE batch = ? ORDER BY created_at DESC, run_id DESC LIMIT 5"
    rows = db.query(sql, [batch])
    if rows and rows[0][0]:
        return str(rows[0][0])
    places = zip(*(prompt.split() for _, prompt in rows), strict=False)
    shared = [words[0] for words in takewhile(lambda words: len(set(words)) == 1, places)]
    return f"{one_line(' '.join(shared), 100).removesuffix('…')}…"


def first_rows(db: Connection, batch: str, limit: int) -> list[str]:
    sql = "SELECT run_id FROM runs WHERE batch = ? ORDER BY created_at, run_id LIMIT ?"
    return [run_id for (run_id,) in db.query(sql, [batch, limit])]


def whole_prompt(db: Connection, run_id: str) -> str:
    sql = """SELECT coalesce(long_prompts.prompt, runs.prompt) FROM runs
        LEFT JOIN long_prompts ON long_prompts.run_id = runs.run_id WHERE runs.run_id = ?"""
    return "".join(prompt for (prompt,) in db.query(sql, [run_id]))


def first_ancestors(db: Connection, run_ids: Sequence[str]) -> dict[str, str]:
    """For each run, the one from which it came by any number of branches, forks and follow-ups, or else itself."""
    if not run_ids:
        return {}
    sources: dict[str, str] = dict(
        db.query(
            f"""WITH RECURSIVE ancestors (run_id, source) AS (
                SELECT run_id, coalesce(origin, parent) FROM runs WHERE run_id IN ({", ".join("?" * len(run_ids))})
                UNION SELECT runs.run_id, coalesce(origin, parent) FROM ancestors JOIN runs ON runs.run_id = source
            ) SELECT run_id, source FROM ancestors""",
            run_ids,
        )
    )

    def first(run_id: str) -> str:
        seen = {run_id}  # An imported file could hold a cycle.
        while (source := sources.get(run_id, "")) in sources and source not in seen:
            run_id = source
            seen.add(source)
        return run_id

    return {run_id: first(run_id) for run_id in run_ids}


def family_size(store: Store, run_id: str) -> int:
    """How many runs are related to this one, itself included."""
    with store.driver.reading() as db:
        return len(db.query(FAMILY, [first_ancestors(db, [run_id])[run_id]]))
