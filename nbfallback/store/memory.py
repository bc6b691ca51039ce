"""A journal that lasts as long as its object."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nbfallback.store.schema import migrate
from nbfallback.store.sqlite_connection import NOW, SqliteConnection


class MemoryDriver:
    name = ":memory:"
    now = NOW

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
