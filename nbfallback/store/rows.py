"""Runs and records to and from their tables."""

from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

import msgspec
from msgspec.structs import astuple

from nbfallback.errors import JournalError
from nbfallback.store.driver import Connection
from nbfallback.store.records import (
    Columns,
    Header,
    Progress,
    Record,
    columns_of,
    decode_entry,
    encode_entry,
)

_RUN_COLUMNS = Header.__struct_fields__ + Progress.__struct_fields__
_RECORD_COLUMNS = ("run_id", "seq", "key", "at", "inherited", *Columns._fields, "body")
_INSERT_RUN = f"""INSERT INTO runs ({", ".join(_RUN_COLUMNS)}, epoch)
    VALUES ({"?, " * len(_RUN_COLUMNS)} 0) ON CONFLICT DO NOTHING"""
_INSERT_RECORD = f"""INSERT INTO records ({", ".join(_RECORD_COLUMNS)})
    VALUES ({", ".join("?" * len(_RECORD_COLUMNS))})"""
_SELECT_RUN = f"SELECT {', '.join(_RUN_COLUMNS)}, epoch, owner, claim_until FROM runs WHERE run_id = ?"


class Stored(NamedTuple):
    """A run as it was at one instant."""

    header: Header
    progress: Progress
    epoch: int
    owner: str | None
    claim_until: float | None
    records: list[Record]


def read_run(db: Connection, run_id: str) -> Stored | None:
    """Call it inside a snapshot or a transaction."""
    rows = db.query(_SELECT_RUN, (run_id,))
    if not rows:
        return None
    *summary, epoch, owner, claim_until = rows[0]
    split = len(Header.__struct_fields__)
    header, progress = Header(*summary[:split]), Progress(*summary[split:])
    rows = db.query("SELECT seq, key, at, inherited, body FROM records WHERE run_id = ?", (run_id,))
    rows.sort(key=itemgetter(0))
    try:
        records = [Record(seq, key, at, bool(copy), decode_entry(body)) for seq, key, at, copy, body in rows]
    except (msgspec.DecodeError, TypeError) as error:
        raise _damaged(run_id, f"a record can't be read ({error})") from error
    if len(records) != progress.seq:
        raise _damaged(run_id, f"it has {len(records)} of its {progress.seq} records")
    return Stored(header, progress, epoch, owner, claim_until, records)


def _damaged(run_id: str, how: str) -> JournalError:
    return JournalError(f"Run {run_id!r} is damaged: {how}. Restore a copy of the journal, or delete the run.")


def insert_run(db: Connection, header: Header, progress: Progress) -> bool:
    """False if the id is taken."""
    return db.execute(_INSERT_RUN, astuple(header) + astuple(progress)) == 1


def insert_records(db: Connection, run_id: str, records: Iterable[Record]) -> None:
    rows = (
        (run_id, r.seq, r.key, r.at, int(r.inherited), *columns_of(r.entry), encode_entry(r.entry).decode())
        for r in records
    )
    db.execute_many(_INSERT_RECORD, rows)
