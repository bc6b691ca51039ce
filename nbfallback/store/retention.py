"""Deleting runs. Each deletion is one transaction, and never leaves a run without what it needs."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from nbfallback.errors import JournalError, RunBusyError, UsageError
from nbfallback.store.driver import Connection
from nbfallback.store.store import Store, read_claims

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


class _Run(NamedTuple):
    run_id: str
    line: str
    parent: str | None
    origin: str | None
    status: str
    updated_at: float
    wrote: int
    epoch: int

    @property
    def needs(self) -> list[str]:
        """A fork has its own copy of everything. A branch is found only through the run that it came from."""
        source = self.origin if self.line != self.run_id else None
        return [run_id for run_id in (self.parent, source) if run_id]

    @property
    def is_waiting(self) -> bool:
        """Paused, or stopped after a write began, which may be in doubt."""
        return self.status == "paused" or (self.status != "done" and bool(self.wrote))


def _read_runs(store: Store, db: Connection) -> tuple[list[_Run], set[str]]:
    runs = [_Run(*row) for row in db.query(f"SELECT {', '.join(_Run._fields)} FROM runs ORDER BY created_at")]
    return runs, store.live_runs(read_claims(db))


def _reachable(start: Iterable[str], links: Mapping[str, list[str]]) -> set[str]:
    reached: set[str] = set()
    frontier = list(start)
    while frontier:
        run_id = frontier.pop()
        if run_id not in reached:
            reached.add(run_id)
            frontier += links.get(run_id, [])
    return reached


def _delete(db: Connection, runs: list[_Run]) -> list[str]:
    for run in runs:
        if not db.execute("DELETE FROM runs WHERE run_id = ? AND epoch = ?", (run.run_id, run.epoch)):
            raise RunBusyError(f"Run {run.run_id!r} has just been taken up, so nothing was deleted. Try again.")
    db.execute_many("DELETE FROM records WHERE run_id = ?", [(run.run_id,) for run in runs])
    db.execute_many("DELETE FROM long_prompts WHERE run_id = ?", [(run.run_id,) for run in runs])
    db.execute_many("DELETE FROM cells WHERE line = ?", [(run.run_id,) for run in runs])
    return [run.run_id for run in runs]


def delete_runs(store: Store, run_ids: list[str], force: bool) -> list[str]:
    if not run_ids:
        return []
    with store.driver.writing() as db:
        runs, live = _read_runs(store, db)
        needed_by = defaultdict(list)
        for run in runs:
            for needed in run.needs:
                needed_by[needed].append(run.run_id)
        doomed_ids = _reachable(run_ids, needed_by)
        doomed = [run for run in runs if run.run_id in doomed_ids]
        if not force:
            _require_settled(doomed, live)
            _require_no_other_write(doomed, set(run_ids))
        return _delete(db, doomed)


def _require_settled(runs: list[_Run], live: set[str]) -> None:
    for run in runs:
        if run.run_id in live:
            raise RunBusyError(f"Run {run.run_id!r} is live, so nothing was deleted. Stop it, or force it.")
        if run.is_waiting:
            raise UsageError(
                f"Run {run.run_id!r} is paused or stopped after a write, so nothing was deleted. "
                "Finish it, or force it."
            )


def _require_no_other_write(runs: list[_Run], named: set[str]) -> None:
    """The user may not know that a follow-up wrote, and without its record its cell would write again."""
    named_lines = {run.line for run in runs if run.run_id in named}
    for run in runs:
        if run.wrote and run.line not in named_lines:
            raise UsageError(
                f"The follow-up {run.run_id!r} wrote, and would be deleted too, so nothing was. Name it, or force it."
            )


def prune_runs(store: Store, older_than: timedelta | str, include_writes: bool, dry_run: bool) -> list[str]:
    cutoff = time.time() - parse_age(older_than).total_seconds()
    if not store.driver.exists():
        return []
    with store.driver.writing() as db:
        runs, live = _read_runs(store, db)
        wanted = (
            run.run_id
            for run in runs
            if run.updated_at > cutoff or run.run_id in live or run.is_waiting or (run.wrote and not include_writes)
        )
        kept = _reachable(wanted, {run.run_id: run.needs for run in runs})
        doomed = [run for run in runs if run.run_id not in kept]
        if dry_run:
            return [run.run_id for run in doomed]
        deleted = _delete(db, doomed)
    with suppress(JournalError):  # the runs are gone; their space is reused even if it can't be given back
        store.driver.compact()
    return deleted


def parse_age(age: timedelta | str) -> timedelta:
    if isinstance(age, timedelta) and age >= timedelta(0):
        return age
    # `M` could be months, so letter case is not guessed at.
    if isinstance(age, str) and (found := re.fullmatch(r"\s*(\d{1,6}(?:\.\d+)?) *([smhdwSHDW])\s*", age)):
        return timedelta(**{_UNITS[found[2].lower()]: float(found[1])})
    raise UsageError(f"{age!r} is not an age. Write a number and s, m, h, d or w, such as '30d'.")
