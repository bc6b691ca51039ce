"""The journal as one SQLite file, or in memory.

- `synchronous=FULL`, always. WAL on local disks; the rollback journal on network ones, where WAL is unsafe.
- Checkpoints run only while we hold the write lock. SQLite before 3.51.3 can corrupt a WAL when one
  connection writes at the instant that another checkpoints.
- The file is never opened by other means once it exists: closing it would drop this process's SQLite locks.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from nbfallback.errors import JournalError, UsageError
from nbfallback.journal.driver import Row
from nbfallback.journal.files import create_file, is_on_network_disk
from nbfallback.journal.liveness import LivenessFolder
from nbfallback.journal.schema import FORMAT, migrate, stored_format

LOCK_WAIT = 30.0
WAL_LIMIT = 2 * 2**20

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
            self._db = sqlite3.connect(target, LOCK_WAIT, isolation_level=None, check_same_thread=False, uri=True)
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

    def set_journal_mode(self, mode: str) -> str:
        # This statement alone does not wait for a lock, and eight processes may be creating the file at once.
        deadline = time.monotonic() + LOCK_WAIT
        while True:
            try:
                return str(self._db.execute(f"PRAGMA journal_mode = {mode}").fetchone()[0])
            except sqlite3.Error as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise self._explain(error) from error
                time.sleep(0.01)

    def close(self) -> None:
        self._db.close()


class MemoryDriver:
    name = ":memory:"
    now = "((julianday('now') - 2440587.5) * 86400.0)"

    def __init__(self) -> None:
        self._db = SqliteConnection(":memory:", self.name)
        self._lock = threading.RLock()
        migrate(self._db, self.name)

    @contextmanager
    def writing(self) -> Iterator[SqliteConnection]:
        with self._lock:
            yield self._db

    reading = writing

    def exists(self) -> bool:
        return True

    is_current = exists

    def announce(self, token: str) -> None:
        """No other process can see this journal."""

    def is_alive(self, token: str, same_host: bool) -> bool:
        return False

    def size(self) -> int:
        with self.reading() as db:
            return int(db.query("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")[0][0])

    def compact(self) -> None:
        with self.writing() as db:
            db.execute("VACUUM")

    def close(self) -> None:
        """Closing would lose it."""


class FileDriver:
    now = MemoryDriver.now

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)
        self._wal = f"{path}-wal"
        self._liveness = LivenessFolder(Path(f"{path}-live"))
        self._write_lock = threading.RLock()
        self._writer: SqliteConnection | None = None
        self._in_wal_mode = False
        self._readers: list[SqliteConnection] = []
        self._opened: tuple[int, int] | None = None
        """The device and inode of the file, once it is known to be a journal."""
        _drivers.add(self)

    def exists(self) -> bool:
        return os.path.exists(self.name)

    def is_current(self) -> bool:
        return self._opened is None or self._opened == self._file_id()

    def _file_id(self) -> tuple[int, int] | None:
        try:
            stat = os.stat(self.name)
        except OSError:
            return None
        return stat.st_dev, stat.st_ino

    def _connect(self, options: str = "mode=rw") -> SqliteConnection:
        return SqliteConnection(f"{self.path.as_uri()}?{options}", self.name)

    def _open_reader(self) -> SqliteConnection | None:
        if not self.exists():
            return None
        if self.path.is_dir():
            raise JournalError(f"{self.name} is a folder. Name a file, such as {self.path / 'journal.db'}.")
        # WAL needs side files. Where they can't be made and none is there, nobody is writing either.
        frozen = not os.access(self.path.parent, os.W_OK) and not os.path.exists(self._wal)
        db = self._connect("immutable=1" if frozen else "mode=rw")
        try:
            version = stored_format(db, self.name)
            if 0 < version < FORMAT:
                with self.writing():
                    pass
        except BaseException:
            db.close()
            raise
        if not version:
            db.close()
            return None
        self._opened = self._opened or self._file_id()
        return db

    @contextmanager
    def reading(self) -> Iterator[SqliteConnection]:
        try:
            db: SqliteConnection | None = self._readers.pop()
        except IndexError:
            db = self._open_reader()
        if db is None:
            with MemoryDriver().reading() as empty:
                yield empty
            return
        try:
            yield db
        finally:
            self._readers.append(db)

    def _open_writer(self) -> SqliteConnection:
        create_file(self.path)
        db = self._connect()
        try:
            stored_format(db, self.name)
            mode = db.set_journal_mode("DELETE" if is_on_network_disk(self.path) else "WAL")
            self._in_wal_mode = mode == "wal"
            for pragma in ("synchronous = FULL", "fullfsync = 1", "wal_autocheckpoint = 0"):
                db.query(f"PRAGMA {pragma}")
            db.query(f"PRAGMA journal_size_limit = {WAL_LIMIT}")
            migrate(db, self.name)
        except BaseException:
            db.close()
            raise
        self._opened = self._opened or self._file_id()
        return db

    @contextmanager
    def writing(self) -> Iterator[SqliteConnection]:
        with self._write_lock:
            self._writer = self._writer or self._open_writer()
            # Before the write, not after, so that a failure here never belies a commit.
            if not self.is_current():
                raise JournalError(f"The journal {self.name} was deleted or replaced while in use. Run again.")
            if self._in_wal_mode and _size_of(self._wal) > WAL_LIMIT:
                self._checkpoint(self._writer)
            yield self._writer

    def _checkpoint(self, writer: SqliteConnection) -> None:
        with self.reading() as other, writer.transaction():
            other.query("PRAGMA checkpoint_fullfsync = 1")
            other.query("PRAGMA wal_checkpoint(PASSIVE)")

    def announce(self, token: str) -> None:
        self._liveness.hold(token)

    def is_alive(self, token: str, same_host: bool) -> bool | None:
        return self._liveness.is_held(token) if same_host else None

    def size(self) -> int:
        return _size_of(self.name) + _size_of(self._wal)

    def compact(self) -> None:
        with self.writing() as db:
            db.execute("VACUUM")
            if self._in_wal_mode:
                self._checkpoint(db)
                with db.transaction():  # the first write after a checkpoint is what shortens the WAL
                    db.execute(f"PRAGMA user_version = {FORMAT}")

    def disconnect(self) -> None:
        with self._write_lock:
            with suppress(IndexError):
                while True:
                    self._readers.pop().close()
            if self._writer:
                self._writer.close()
            self._writer = None

    def close(self) -> None:
        self.disconnect()
        self._liveness.release()


_drivers: "WeakSet[FileDriver]" = WeakSet()
_forking = ExitStack()


def _disconnect_for_fork() -> None:
    """A child would inherit SQLite's belief that it holds the file's locks, but not the locks."""
    for driver in list(_drivers):
        _forking.enter_context(driver._write_lock)
        driver.disconnect()


def _forget_in_child() -> None:
    _forking.pop_all()
    _drivers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_disconnect_for_fork, after_in_parent=_forking.close, after_in_child=_forget_in_child)


def _size_of(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0
