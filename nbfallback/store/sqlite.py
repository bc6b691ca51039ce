"""The journal in SQLite: one file, or memory.

SQLite's own locks are POSIX locks, and a process loses those whenever it closes the file by any other means, as a
tool does that searches or copies the working folder. So the journal does not depend on them:

- Every transaction, reads too, holds a lock of our own on a separate file. That kind of lock can't be lost so.
- There is no write-ahead log. Between transactions the file is the whole journal, and can be copied as it is.
"""

import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote
from weakref import WeakSet

from filelock import BaseFileLock, FileLock, lock_descriptor, unlock_descriptor

from nbfallback import clock
from nbfallback.errors import JournalError, UsageError
from nbfallback.store.driver import LOCK_WAIT, Row
from nbfallback.store.schema import FORMAT, migrate, stored_format
from nbfallback.text import nearest_file

DEFAULT_FOLDER = ".nbfallback"
DEFAULT_PATH = Path(DEFAULT_FOLDER, "journal.db")
POLL_SECONDS = 0.002
PROBE_WAIT = 0.03
"""Whoever probes a dead process's lock holds it for an instant. Waiting this long tells a prober from an owner."""

_STAYED_LOCKED = f"stayed locked for {LOCK_WAIT:.0f} s. Close the program that holds it, then run again"
_READ_ONLY = "or its folder is read-only. Make it writable, or choose another journal"
_CAUSES = {
    sqlite3.SQLITE_FULL: "can't grow: the disk is full. Free some space, then run again",
    sqlite3.SQLITE_IOERR: "can't be written or read: the disk is full, over quota or failing. Check the disk",
    sqlite3.SQLITE_READONLY: _READ_ONLY,
    sqlite3.SQLITE_CANTOPEN: "can't be opened. Check that you may read and write it and its folder",
    sqlite3.SQLITE_NOTADB: "is not a journal, and was left as it is. Choose another path",
    sqlite3.SQLITE_CORRUPT: "is damaged, and was left as it is. Restore a copy or an export, or move it away",
    sqlite3.SQLITE_BUSY: "is locked by another program, such as a kernel with nbfallback 0.1.0. Close that first",
}
_READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}


class SqliteConnection:
    """One connection, whose errors name their cause. With no path, it is to a new database in memory."""

    def __init__(self, name: str, path: Path | None = None, options: str = "mode=rw") -> None:
        self._name = name
        target = f"file:{quote(os.fsencode(path))}?{options}" if path else ":memory:"
        try:
            self.raw = sqlite3.connect(
                target, timeout=LOCK_WAIT, isolation_level=None, check_same_thread=False, uri=True
            )
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def _explain(self, error: sqlite3.Error) -> JournalError:
        cause = _CAUSES.get(_code(error), "could not be used. Restore a copy, or move it away")
        return JournalError(f"The journal {self._name} {cause}. (SQLite: {error})")

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        try:
            return self.raw.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        try:
            return self.raw.execute(sql, parameters).rowcount
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        try:
            self.raw.executemany(sql, rows)
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def untrusted_query(self, sql: str, parameters: Sequence[Any]) -> tuple[list[str], list[Row]]:
        self.raw.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in _READS else sqlite3.SQLITE_DENY)
        try:
            cursor = self.raw.execute(sql, parameters)
            return [column[0] for column in cursor.description or ()], cursor.fetchall()
        except sqlite3.Error as error:
            if _code(error) in _CAUSES:
                raise self._explain(error) from error
            raise UsageError(f"The query failed: {error}.") from None
        finally:
            self.raw.set_authorizer(None)

    @contextmanager
    def transaction(self, begin: str) -> Iterator["SqliteConnection"]:
        if self.raw.in_transaction:  # A read that is made in the middle of a write is part of it.
            yield self
            return
        try:
            self.execute(begin)
            yield self
            self.execute("COMMIT")
        finally:
            with suppress(sqlite3.Error):
                self.raw.rollback()

    def lock(self, name: str) -> None:
        """A transaction already keeps every other out."""

    def now(self) -> float:
        return clock.wall()

    def tables(self) -> list[str]:
        return [name for (name,) in self.query("SELECT name FROM sqlite_master WHERE type = 'table'")]

    def upgrade(self) -> None:
        with self.transaction("BEGIN IMMEDIATE"):
            migrate(self, self._name)

    def close(self) -> None:
        self.raw.close()

    def __del__(self) -> None:
        if hasattr(self, "raw"):
            self.close()


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class MemoryDriver:
    """A journal that lasts as long as its object. No other process can see it."""

    name = ":memory:"

    def __init__(self) -> None:
        self._db = SqliteConnection(self.name)
        self._db.upgrade()
        self._mutex = threading.RLock()

    @contextmanager
    def writing(self) -> Iterator[SqliteConnection]:
        with self._mutex, self._db.transaction("BEGIN"):
            yield self._db

    reading = writing

    def exists(self) -> bool:
        return True

    def is_current(self) -> bool:
        return True

    def announce(self, token: str) -> None:
        pass

    def is_alive(self, token: str, same_host: bool, last_heard: float) -> bool:
        return False

    def size(self) -> int:
        with self.reading() as db:
            return int(db.query("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")[0][0])

    def compact(self) -> None:
        with self._mutex:
            self._db.execute("VACUUM")

    def close(self) -> None:
        """Closing the connection would lose the journal."""


class FileDriver:
    """One connection, which the threads of this process and all other processes use in turn."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.mutex = threading.RLock()
        self._path = path
        self._lock_folder = Path(f"{path}-live")
        self._has_turn = False
        self._alive_lock: BaseFileLock | None = None
        self._seen_alive: set[str] = set()
        self._db: SqliteConnection | None = None
        self._is_writable = True
        self._file_id: tuple[int, int] | None = None
        """The device and inode of the file, once it is known to be a journal."""
        _file_drivers.add(self)

    def exists(self) -> bool:
        return os.path.exists(self.name)

    def is_current(self) -> bool:
        return self._file_id is None or self._file_id == _file_id(self.name)

    @contextmanager
    def reading(self) -> Iterator[SqliteConnection]:
        with self.mutex, ExitStack() as stack:
            db = None
            if self.exists():
                stack.enter_context(self._turn())
                db = self._db or self._open(create=False)
            yield stack.enter_context(db.transaction("BEGIN") if db else self._empty.reading())

    @cached_property
    def _empty(self) -> MemoryDriver:
        return MemoryDriver()

    @contextmanager
    def writing(self) -> Iterator[SqliteConnection]:
        with self.mutex:
            if not self.is_current():
                raise JournalError(f"The journal {self.name} was deleted or replaced while in use. Run again.")
            if not self._is_writable:
                self._db = None  # Look again: the user may have made it writable since.
            if self._db is None:
                _create_file(self._path)
            with self._turn():
                db = self._db or self._open(create=True)
                if db is None or not self._is_writable:
                    raise JournalError(f"The journal {self.name} {_READ_ONLY}.")
                with db.transaction("BEGIN IMMEDIATE"):
                    yield db

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Keep other processes out. One that may not write can't take the lock, and can do no harm without it."""
        if self._db is None:
            if not self._path.is_file():
                raise JournalError(f"{self.name} is not a file. Name one, such as {self._path / 'journal.db'}.")
            self._is_writable = os.access(self._path, os.W_OK) and os.access(self._path.parent, os.W_OK)
        if self._has_turn or not self._is_writable:
            yield
            return
        lock_file = self._open_lock_file()
        try:
            self._wait_for(lock_file)
            self._has_turn = True
            yield
        finally:
            self._has_turn = False
            with suppress(OSError):  # Closing is not enough while a subprocess that is starting shares the file.
                unlock_descriptor(lock_file)
            os.close(lock_file)

    def _open_lock_file(self) -> int:
        path = f"{self._lock_folder}/transaction"
        try:
            if not os.path.exists(path):
                self._lock_folder.mkdir(exist_ok=True)
            return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise self._no_lock_file(error) from error

    def _wait_for(self, lock_file: int) -> None:
        deadline = time.monotonic() + LOCK_WAIT
        try:
            while not lock_descriptor(lock_file, blocking=False):
                if time.monotonic() > deadline:
                    raise JournalError(f"The journal {self.name} {_STAYED_LOCKED}.")
                time.sleep(POLL_SECONDS)
        except OSError as error:
            raise self._no_lock_file(error) from error

    def _no_lock_file(self, error: OSError) -> JournalError:
        return JournalError(
            f"No lock file can be made in {self._lock_folder}: {error.strerror}. "
            "Make the folder writable, or choose another journal."
        )

    def _open(self, create: bool) -> SqliteConnection | None:
        """Connect, and bring the journal to today's format. None if the file holds no journal yet."""
        if not self._is_writable:
            db = self._open_read_only()
        else:
            db = SqliteConnection(self.name, self._path)
            # Asked first, so that another program's database is refused before anything changes it.
            version = stored_format(db, self.name)
            if not (version or create):
                return None
            # Leaving WAL mode also merges a log that release 0.1.0 left behind.
            for pragma in ("synchronous = FULL", "fullfsync = 1", "journal_mode = TRUNCATE"):
                db.query(f"PRAGMA {pragma}")
            if version < FORMAT:
                db.upgrade()
        self._db, self._file_id = db, _file_id(self.name)
        return db

    def _open_read_only(self) -> SqliteConnection:
        """A journal in an older format can't be upgraded where it is, so a copy in memory is."""
        with closing(SqliteConnection(self.name, self._path, "immutable=1")) as probe:
            if stored_format(probe, self.name) == FORMAT:
                return SqliteConnection(self.name, self._path, "mode=ro")
        db = SqliteConnection(self.name)
        with TemporaryDirectory() as folder:
            for suffix in ("", "-wal", "-journal"):
                with suppress(FileNotFoundError):
                    shutil.copyfile(f"{self._path}{suffix}", f"{folder}/copy{suffix}")
            with closing(SqliteConnection(self.name, Path(folder, "copy"))) as copy:
                copy.raw.backup(db.raw)
        db.upgrade()
        return db

    def announce(self, token: str) -> None:
        """The transaction's lock is held, so no other process can sweep a file between its making and locking."""
        if self._alive_lock:
            return
        try:
            for path in self._lock_folder.glob("*.lock"):
                if self._is_held(path, wait=0) is False:
                    path.unlink(missing_ok=True)
            lock = _file_lock(self._lock_folder / f"{token}.lock")
            lock.acquire(timeout=5)
        except OSError as error:
            raise self._no_lock_file(error) from error
        self._alive_lock = lock

    def is_alive(self, token: str, same_host: bool, last_heard: float) -> bool | None:
        if not same_host:
            return None
        path = self._lock_folder / f"{token}.lock"
        if not (token.isalnum() and path.exists()):
            return False
        # A batch may ask about one owner for row after row, so only the first question waits.
        alive = self._is_held(path, wait=0 if token in self._seen_alive else PROBE_WAIT)
        if alive:
            self._seen_alive.add(token)
        else:
            self._seen_alive.discard(token)
        return alive

    @staticmethod
    def _is_held(path: Path, wait: float) -> bool | None:
        """None when the lock can't be tried, as with another user's."""
        try:
            with _file_lock(path).acquire(timeout=wait):
                return False
        except TimeoutError:
            return True
        except OSError:
            return None

    def size(self) -> int:
        return os.path.getsize(self.name) if self.exists() else 0

    def compact(self) -> None:
        with self.mutex, self._turn():
            if self._db:
                self._db.execute("VACUUM")

    def close(self) -> None:
        with self.mutex:
            if self._db:
                self._db.close()
            if self._alive_lock:
                self._alive_lock.release()
                with suppress(OSError):
                    os.unlink(self._alive_lock.lock_file)
            self._db = self._alive_lock = None


def _file_lock(path: Path) -> BaseFileLock:
    """A lock that the operating system frees when its process dies, however it dies."""
    return FileLock(path, thread_local=False, poll_interval=POLL_SECONDS)


def _file_id(path: str) -> tuple[int, int] | None:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_dev, stat.st_ino


def _create_file(path: Path) -> None:
    """Make an empty file that only its owner can read. A missing folder is taken for a typing mistake."""
    try:
        if path.parent.name == DEFAULT_FOLDER and path.parent.parent.is_dir():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            ignore = path.with_name(".gitignore")
            if not ignore.exists():
                ignore.write_text("*\n")
        if not path.parent.is_dir():
            advice = nearest_file(path) or " Create it."
            raise JournalError(f"There is no folder {path.parent} for the journal.{advice}")
        path.touch(mode=0o600, exist_ok=False)
    except FileExistsError:
        pass
    except OSError as error:
        cause = "its folder is read-only" if isinstance(error, PermissionError) else error.strerror
        raise JournalError(
            f"The journal {path} can't be created: {cause}. Choose another place with `journal=` or NBFALLBACK_JOURNAL."
        ) from error


# A fork waits until no transaction is open. Otherwise the child would inherit the transaction and its lock.
# filelock has hooks too. It is imported above, so ours run first, while a transaction can still use it.
_file_drivers: WeakSet[FileDriver] = WeakSet()
_one_fork_at_a_time = threading.Lock()
_held_for_fork = ExitStack()


def _before_fork() -> None:
    _one_fork_at_a_time.acquire()
    for driver in list(_file_drivers):
        _held_for_fork.enter_context(driver.mutex)


def _after_fork() -> None:
    _held_for_fork.close()
    _one_fork_at_a_time.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
