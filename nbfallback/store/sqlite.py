"""The journal as one SQLite file.

- `synchronous=FULL`, always. WAL on local disks; the rollback journal on network ones, where WAL is unsafe.
- Checkpoints run only while we hold the write lock. SQLite before 3.51.3 can corrupt a WAL when one
  connection writes at the instant that another checkpoints.
- The file is never opened by other means once it exists: closing it would drop this process's SQLite locks.
"""

import os
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote
from weakref import WeakSet

from nbfallback.errors import JournalError
from nbfallback.store.files import create_file, is_on_network_disk
from nbfallback.store.liveness import LivenessFolder
from nbfallback.store.pooled import PooledDriver
from nbfallback.store.schema import FORMAT, migrate, stored_format
from nbfallback.store.sqlite_connection import NOW, SqliteConnection

WAL_LIMIT = 2 * 2**20


class FileDriver(PooledDriver[SqliteConnection]):
    now = NOW

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path, self._wal = path, f"{path}-wal"
        self._liveness = LivenessFolder(Path(f"{path}-live"))
        self._opened: tuple[int, int] | None = None
        """The device and inode of the file, once it is known to be a journal."""
        _drivers.add(self)

    def exists(self) -> bool:
        return os.path.exists(self.name)

    def is_current(self) -> bool:
        return self._opened is None or self._opened == self._file_id()

    def _found(self) -> None:
        self._opened = self._opened or self._file_id()

    def _file_id(self) -> tuple[int, int] | None:
        try:
            stat = os.stat(self.name)
        except OSError:
            return None
        return stat.st_dev, stat.st_ino

    def _connect(self, options: str = "mode=rw") -> SqliteConnection:
        return SqliteConnection(f"file:{quote(os.fsencode(self._path))}?{options}", self.name)

    def _connect_reader(self) -> SqliteConnection | None:
        if not self.exists():
            return None
        if not self._path.is_file():
            raise JournalError(f"{self.name} is not a file. Name one, such as {self._path / 'journal.db'}.")
        # WAL needs side files. Where they can't be made and none is there, nobody is writing either.
        frozen = not os.access(self._path.parent, os.W_OK) and not os.path.exists(self._wal)
        return self._connect("immutable=1" if frozen else "mode=rw")

    def _open_writer(self) -> SqliteConnection:
        create_file(self._path)
        db = self._connect()
        stored_format(db, self.name)  # refuses another's file before the next line changes it
        db.set_journal_mode("DELETE" if is_on_network_disk(self._path) else "WAL")
        for pragma in ("synchronous = FULL", "fullfsync = 1", "wal_autocheckpoint = 0"):
            db.query(f"PRAGMA {pragma}")
        db.query(f"PRAGMA journal_size_limit = {WAL_LIMIT}")
        migrate(db, self.name)
        return db

    def _before_write(self, writer: SqliteConnection) -> None:
        # Before the write, not after, so that a failure here never belies a commit.
        if not self.is_current():
            raise JournalError(f"The journal {self.name} was deleted or replaced while in use. Run again.")
        if _size_of(self._wal) > WAL_LIMIT:
            self._checkpoint(writer)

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
            self._checkpoint(db)
            # The first write after a checkpoint is what shortens the WAL.
            db.query("PRAGMA journal_size_limit = 0")
            db.execute(f"PRAGMA user_version = {FORMAT}")
            db.query(f"PRAGMA journal_size_limit = {WAL_LIMIT}")

    def close(self) -> None:
        self.disconnect()
        self._liveness.release()


_drivers: "WeakSet[FileDriver]" = WeakSet()
_forking = ExitStack()


def _disconnect_for_fork() -> None:
    """A child would inherit SQLite's belief that it holds the file's locks, but not the locks."""
    for driver in list(_drivers):
        _forking.enter_context(driver.write_lock)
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
