"""One SQLite connection, whose errors name their cause."""

import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from nbfallback.errors import JournalError, UsageError
from nbfallback.store.driver import LOCK_WAIT, Row

NOW = "((julianday('now') - 2440587.5) * 86400.0)"
_CAUSES = {
    sqlite3.SQLITE_FULL: "can't grow: the disk is full. Free some space, then run again",
    sqlite3.SQLITE_IOERR: "can't be written or read: the disk is full, over quota or failing. Check the disk",
    sqlite3.SQLITE_READONLY: "or its folder is read-only. Make it writable, or choose another journal",
    sqlite3.SQLITE_CANTOPEN: "can't be opened. Check that you may read and write it and its folder",
    sqlite3.SQLITE_NOTADB: "is not a journal, and was left as it is. Choose another path",
    sqlite3.SQLITE_CORRUPT: "is damaged, and was left as it is. Restore a copy or an export, or move it away",
    sqlite3.SQLITE_BUSY: f"stayed locked for {LOCK_WAIT:.0f} s. Close the program that holds it, then run again",
}
_READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class SqliteConnection:
    def __init__(self, target: str, name: str) -> None:
        self._name = name
        try:
            self._db = sqlite3.connect(
                target, timeout=LOCK_WAIT, isolation_level=None, check_same_thread=False, uri=True
            )
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def _explain(self, error: sqlite3.Error) -> JournalError:
        cause = _CAUSES.get(_code(error), "could not be used. Restore a copy, or move it away")
        return JournalError(f"The journal {self._name} {cause}. (SQLite: {error})")

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        try:
            return self._db.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        try:
            return self._db.execute(sql, parameters).rowcount
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        try:
            self._db.executemany(sql, rows)
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def untrusted_query(self, sql: str, parameters: Sequence[Any]) -> tuple[list[str], list[Row]]:
        self._db.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in _READS else sqlite3.SQLITE_DENY)
        try:
            cursor = self._db.execute(sql, parameters)
            return [column[0] for column in cursor.description or ()], cursor.fetchall()
        except sqlite3.Error as error:
            if _code(error) in _CAUSES:
                raise self._explain(error) from error
            raise UsageError(f"The query failed: {error}.") from None
        finally:
            self._db.set_authorizer(None)

    @contextmanager
    def transaction(self, begin: str = "BEGIN IMMEDIATE") -> Iterator[None]:
        try:
            self.execute(begin)
            yield
            self.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                with suppress(sqlite3.Error):
                    self._db.rollback()

    def snapshot(self) -> Any:
        return self.transaction("BEGIN")

    def lock(self, name: str) -> None:
        """A write transaction already keeps every other out."""

    def tables(self) -> list[str]:
        return [name for (name,) in self.query("SELECT name FROM sqlite_master WHERE type = 'table'")]

    def set_journal_mode(self, mode: str) -> None:
        # This statement alone does not wait for a lock, and eight processes may be creating the file at once.
        deadline = time.monotonic() + LOCK_WAIT
        while True:
            try:
                self._db.execute(f"PRAGMA journal_mode = {mode}").fetchall()
                return
            except sqlite3.Error as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise self._explain(error) from error
                time.sleep(0.01)

    def close(self) -> None:
        self._db.close()

    def __del__(self) -> None:
        if hasattr(self, "_db"):
            self.close()
