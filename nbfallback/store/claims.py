"""The right to write one run.

- A claim is taken by compare-and-set on the row as it was read, so what its taker has read is current.
- Every write first updates the run's row, where the epoch, the owner and the sequence must all match, and
  only then inserts. A worker that was replaced, or whose earlier write failed, can add nothing.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import astuple, replace

from nbfallback.errors import RunBusyError
from nbfallback.store.driver import Connection
from nbfallback.store.records import Header, Progress, Record
from nbfallback.store.store import ClaimState, HeldClaim, Store, insert_records, insert_run

T = TypeVar("T")
# An unchanged `claim_until` shows that an owner who was judged by the clock has sent no heartbeat since.
_TAKE = """UPDATE runs SET epoch = epoch + 1, owner = ?, claim_until = ?, last_heard = ?
    WHERE run_id = ? AND epoch = ? AND seq = ? AND (owner IS NULL OR claim_until = ?)"""
_MINE = "run_id = ? AND epoch = ? AND owner = ?"
_ADVANCE = f"""UPDATE runs SET {", ".join(f"{name} = ?" for name in Progress.__struct_fields__)}, owner = ?
    WHERE {_MINE} AND seq = ?"""


class Change(NamedTuple):
    """New records, and the run's summary once they are added."""

    records: Sequence[Record]
    progress: Progress


class Claim:
    def __init__(self, store: Store, header: Header, seen: ClaimState | None) -> None:
        """`seen` is the claim as it was when the run was read, or None for a run that is not stored yet."""
        self._store, self._header, self._run_id = store, header, header.run_id
        self._is_new = seen is None
        self._seen = seen or ClaimState(header.run_id, epoch=0, seq=0, owner=None, claim_until=None, last_heard=0)
        self._owner = str(store.owner)
        self._mine = header.run_id, self._seen.epoch + 1, self._owner
        self._is_taken = False

    def take(self, change: Change, ttl: float, holder: Any) -> "asyncio.Future[bool]":
        """Claim the run, creating it if it is new, and append. False if it has changed since it was seen."""
        store, seen = self._store, self._seen

        def write(db: Connection) -> bool:
            self._forget(None)  # The transaction may be on its second try.
            if self._run_id in store.held:
                return False
            if self._is_new and not insert_run(db, self._header, replace(change.progress, seq=0)):
                return False
            now = db.now()
            if not db.execute(
                _TAKE, (self._owner, now + ttl, now, seen.run_id, seen.epoch, seen.seq, seen.claim_until)
            ):
                return False
            released: Future[BaseException | None] = Future()
            released.set_running_or_notify_cancel()  # Now a waiter that gives up can't cancel it for the others.
            store.held[self._run_id] = HeldClaim(ttl, holder, released)
            self._is_taken = True
            return self._append(db, change, self._owner) is None

        return store.writer.submit(self._run_id, write)

    def append(self, change: Change) -> "asyncio.Future[None]":
        return self._store.writer.submit(self._run_id, lambda db: self._append(db, change, self._owner))

    def append_unless(
        self, always: Change, find: Callable[[Connection], T | None], otherwise: Change
    ) -> "asyncio.Future[T | None]":
        """In one transaction: append `always`, and then `otherwise` unless `find` finds something, the result."""

        def write(db: Connection) -> T | RunBusyError | None:
            if refusal := self._append(db, always, self._owner):
                return refusal
            found = find(db)
            return self._append(db, otherwise, self._owner) if found is None else found

        return self._store.writer.submit(self._run_id, write)

    def release(self, change: Change, error: BaseException | None) -> "asyncio.Future[None]":
        """Append the last records and let go, in one commit. Harmless if the claim was never taken."""

        def write(db: Connection) -> RunBusyError | None:
            refusal = self._append(db, change, owner=None) if self._is_taken else None
            if refusal:  # An earlier write failed. If instead the run is another's, this changes nothing.
                sql = f"UPDATE runs SET owner = NULL, status = 'failed', error = ? WHERE {_MINE}"
                db.execute(sql, (change.progress.error, *self._mine))
            return refusal

        return self._store.writer.submit(self._run_id, write, then=lambda: self._forget(error))

    def _forget(self, error: BaseException | None) -> None:
        if self._is_taken:
            self._is_taken = False
            self._store.held.pop(self._run_id).released.set_result(error)

    def _append(self, db: Connection, change: Change, owner: str | None) -> RunBusyError | None:
        self._store.driver.announce(self._store.owner.token)  # The connection may be a new one.
        seq_before = change.progress.seq - len(change.records)
        if not db.execute(_ADVANCE, (*astuple(change.progress), owner, *self._mine, seq_before)):
            return RunBusyError(
                f"Run {self._run_id!r} was taken over or deleted by another worker, so this one's late write was "
                "rejected. Run it again to see where it stands."
            )
        insert_records(db, self._run_id, change.records)
        return None
