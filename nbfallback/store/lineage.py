"""What other runs have done that bears on this one."""

from collections.abc import Container
from typing import NamedTuple

from nbfallback.store.driver import Connection
from nbfallback.store.records import ResultEntry, decode_entry


class EarlierWrite(NamedTuple):
    run_id: str
    at: float
    result: str | None
    """None while its outcome is unknown."""


_SAME_WRITE = """SELECT runs.line, intent.run_id, intent.at, result.body
    FROM records AS intent
    JOIN runs ON runs.run_id = intent.run_id
    LEFT JOIN records AS result ON result.run_id = intent.run_id
        AND result.key = 'step:' || intent.step || ':call:' || intent.position || ':result'
    WHERE intent.fingerprint = ? AND intent.inherited = 0 AND intent.run_id <> ?
        AND (result.outcome IS NULL OR result.outcome <> 'error') AND ? IN (1, runs.sample)"""


def earlier_write(
    db: Connection, fingerprint: str, run_id: str, sample: int, batch: str | None, rows: Container[str] | None
) -> EarlierWrite | None:
    """The latest `write` with this tool and these arguments that another run began.

    A later sample asks for a repeat, so it meets only the writes of its own number. A batch's `rows` don't meet
    one another, but they do meet a row that it once had.
    """
    parameters = fingerprint, run_id, sample, batch or ""
    found = db.query(f"{_SAME_WRITE} AND coalesce(runs.batch, '-') <> ? ORDER BY intent.at DESC LIMIT 1", parameters)
    if not found and rows is not None:
        of_batch = db.query(f"{_SAME_WRITE} AND runs.batch = ? ORDER BY intent.at DESC", parameters)
        found = [write for write in of_batch if write[0] not in rows]
    if not found:
        return None
    _, other, at, body = found[0]
    result = body and decode_entry(body)
    return EarlierWrite(other, at, result.content if isinstance(result, ResultEntry) else None)


def run_that_wrote(db: Connection, line: str) -> str | None:
    """Of a run and its branches, the first to begin a write, itself or in a follow-up or fork."""
    rows = db.query(
        """WITH RECURSIVE family (head, run_id, wrote, created_at) AS (
            SELECT run_id, run_id, wrote, created_at FROM runs
            WHERE run_id = ? OR (line = ? AND line <> run_id)
            UNION
            SELECT head, runs.run_id, runs.wrote, runs.created_at FROM family JOIN runs
            ON runs.parent = family.run_id OR (runs.origin = family.run_id AND runs.line = runs.run_id)
        )
        SELECT head FROM family WHERE wrote = 1 ORDER BY created_at LIMIT 1""",
        (line, line),
    )
    return rows[0][0] if rows else None
