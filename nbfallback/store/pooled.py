"""What the file and server drivers share: a connection for each reading thread, and one that writes."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

from nbfallback.store.driver import Connection
from nbfallback.store.memory import MemoryDriver
from nbfallback.store.schema import FORMAT, stored_format

C = TypeVar("C", bound=Connection)


class PooledDriver(ABC, Generic[C]):
    def __init__(self, name: str) -> None:
        self.name = name
        self.write_lock = threading.RLock()
        self._writer: C | None = None
        self._readers: list[C] = []

    @abstractmethod
    def _connect_reader(self) -> C | None:
        """None if there is nothing to connect to yet."""

    @abstractmethod
    def _open_writer(self) -> C:
        """Connect, and create or migrate the journal."""

    @abstractmethod
    def _found(self) -> None:
        """Called once the database is known to be a journal."""

    def _before_write(self, writer: C) -> None:
        return

    def _open_reader(self) -> C | None:
        db, version = self._connect_reader(), 0
        try:
            version = stored_format(db, self.name) if db else 0
        finally:
            if db and not version:
                db.close()
        if not version:
            return None
        if version < FORMAT:
            with self.writing():
                pass
        self._found()
        return db

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        try:
            db: C | None = self._readers.pop()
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

    @contextmanager
    def writing(self) -> Iterator[C]:
        with self.write_lock:
            if self._writer is None:
                self._writer = self._open_writer()
                self._found()
            self._before_write(self._writer)
            yield self._writer

    def disconnect(self) -> None:
        """Close the connections that are not in use. They are made again when needed."""
        with self.write_lock:
            with suppress(IndexError):
                while True:
                    self._readers.pop().close()
            if self._writer:
                self._writer.close()
            self._writer = None

    def close(self) -> None:
        self.disconnect()
