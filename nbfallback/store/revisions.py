"""Whether runs have changed, told from their rows alone. It is asked often, so it reads no record."""

from collections.abc import Collection
from typing import NamedTuple

from nbfallback.store.records import Status
from nbfallback.store.store import ClaimState, Store


class Revision(NamedTuple):
    """Equal for two readings of a run if there is nothing new to show."""

    run_id: str
    records: int
    status: Status
    error: str | None


class RunChange(NamedTuple):
    """The latest change to a run."""

    at: float
    revision: Revision


def changes_by_line(store: Store, lines: Collection[str]) -> dict[str, list[RunChange]]:
    """For each of these lines that the journal has, its first run and its branches, last changed last."""
    marks = ", ".join("?" * len(lines))
    select = f"SELECT line, updated_at, status, error, {', '.join(ClaimState._fields)} FROM runs"
    with store.driver.reading() as db:
        rows = db.query(
            f"{select} WHERE run_id IN ({marks}) UNION ALL {select} WHERE line <> run_id AND line IN ({marks})",
            [*lines, *lines],
        )
    claims = [ClaimState(*row[4:]) for row in rows]
    live = store.live_runs(claim for claim in claims if claim.owner)
    changes: dict[str, list[RunChange]] = {}
    for (line, at, status, error, *_), claim in zip(rows, claims, strict=True):
        if status == "running" and claim.run_id not in live:  # Its worker had no chance to say so.
            status = "interrupted"
        changes.setdefault(line, []).append(RunChange(at, Revision(claim.run_id, claim.seq, status, error)))
    return {line: sorted(runs, key=lambda change: change.at) for line, runs in changes.items()}
