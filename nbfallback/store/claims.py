"""The right to write one run.

- A claim is taken by compare-and-set on the row as it was read, so what its taker has read is current.
- Every write first updates the run's row, where the epoch, the owner and the sequence must all match, and
  only then inserts. A worker that was replaced, or whose earlier write failed, can add nothing.
"""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import astuple, replace

from nbfallback.errors import RunBusyError
from nbfallback.store.driver import Connection
from nbfallback.store.records import Header, Progress, Record
from nbfallback.store.rows import Stored, insert_records, insert_run
from nbfallback.store.store import Store, split_owner

T = TypeVar("T")
_MINE = "run_id = ? AND epoch = ? AND owner = ?"
_ADVANCE = f"""UPDATE runs SET {", ".join(f"{name} = ?" for name in Progress.__struct_fields__)}, owner = ?
    WHERE {_MINE} AND seq = ?"""


def busy(stored: Stored) -> RunBusyError:
    host, pid, _ = split_owner(stored.owner or "::")
    here = (host, pid) == (socket.gethostname(), str(os.getpid()))
    who = "this very process, as by a background cell (`%agent stop`)" if here else f"process {pid} on {host}"
    return RunBusyError(
        f"Run {stored.header.run_id!r} is being worked on by {who}. Wait for it or stop it, then run again."
    )


class Claim:
    def __init__(self, store: Store, header: Header, seen: Stored | None, ttl: float) -> None:
        self._store, self._header, self._seen, self._ttl = store, header, seen, ttl
        self._mine = header.run_id, (seen.epoch if seen else 0) + 1, store.owner
        self._taken = False

    def take(self, records: Sequence[Record], progress: Progress) -> "asyncio.Future[bool]":
        """Claim the run, creating it if it is new, and append. False if it has changed since it was seen."""
        store, seen = self._store, self._seen
        run_id, epoch, owner = self._mine

        def write(db: Connection) -> bool:
            self._forget()  # in case its transaction is being tried again
            if run_id in store.held:
                return False
            if seen is None and not insert_run(db, self._header, replace(progress, seq=0)):
                return False
            # An unchanged `claim_until` shows that an owner who was judged by the clock has not beaten since.
            if not db.execute(
                f"""UPDATE runs SET epoch = ?, owner = ?, claim_until = {store.driver.now} + ?
                WHERE run_id = ? AND epoch = ? AND seq = ? AND (owner IS NULL OR claim_until = ?)""",
                (
                    epoch,
                    owner,
                    self._ttl,
                    run_id,
                    epoch - 1,
                    progress.seq - len(records),
                    seen and seen.claim_until,
                ),
            ):
                return False
            self._taken, store.held[run_id] = True, self._ttl
            return self._append(db, records, progress, owner) is None

        return store.writer.submit(run_id, write)

    def append(
        self,
        records: Sequence[Record],
        progress: Progress,
        unless: Callable[[Connection], T | None] | None = None,
    ) -> "asyncio.Future[T | None]":
        """Append atomically. If `unless` finds something, that is the result, and nothing is appended."""

        def write(db: Connection) -> T | RunBusyError | None:
            found = unless(db) if unless else None
            return self._append(db, records, progress, self._store.owner) if found is None else found

        return self._store.writer.submit(self._header.run_id, write)

    def release(self, records: Sequence[Record], progress: Progress) -> "asyncio.Future[None]":
        """Append the last records and let go, in one commit. Harmless if the claim was never taken."""

        def write(db: Connection) -> RunBusyError | None:
            refusal = self._append(db, records, progress, None) if self._taken else None
            if refusal:  # an earlier write failed, or the run is another's and this changes nothing
                sql = f"UPDATE runs SET owner = NULL, status = 'failed', error = ? WHERE {_MINE}"
                db.execute(sql, (progress.error, *self._mine))
            return refusal

        return self._store.writer.submit(self._header.run_id, write, then=self._forget)

    def _forget(self) -> None:
        if self._taken:
            self._taken = False
            del self._store.held[self._header.run_id]

    def _append(
        self, db: Connection, records: Sequence[Record], progress: Progress, owner: str | None
    ) -> RunBusyError | None:
        run_id = self._header.run_id
        self._store.driver.announce(self._store.token)  # the connection may be a new one
        if not db.execute(_ADVANCE, (*astuple(progress), owner, *self._mine, progress.seq - len(records))):
            return RunBusyError(
                f"Run {run_id!r} was taken over or deleted by another worker, so this one's late write was "
                "rejected. Run it again to see where it stands."
            )
        insert_records(db, run_id, records)
        return None
