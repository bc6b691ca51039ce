"""One open journal: reading runs, and knowing whose claims are alive. A process has one store a journal."""

import atexit
import os
import re
import socket
import threading
from collections.abc import Iterable
from pathlib import Path
from weakref import WeakValueDictionary

from nbfallback.errors import UsageError
from nbfallback.store.driver import Connection, Driver
from nbfallback.store.files import DEFAULT_PATH
from nbfallback.store.memory import MemoryDriver
from nbfallback.store.rows import Stored, read_run
from nbfallback.store.sqlite import FileDriver
from nbfallback.store.writer import Writer

MEMORY = ":memory:"
POSTGRES_SCHEMES = ("postgresql://", "postgres://")
KEPT_OPEN = 4


class Store:
    def __init__(self, address: str, driver: Driver) -> None:
        self.address, self.driver = address, driver
        self.token = os.urandom(8).hex()
        self._host = socket.gethostname()
        self.owner = f"{self._host}:{os.getpid()}:{self.token}"
        self.held: dict[str, float] = {}
        """The runs that this process has claimed, and each claim's time to live."""
        self.writer = Writer(driver, self._heartbeat, self._pulse)

    def load(self, run_id: str) -> Stored | None:
        with self.driver.reading() as db, db.snapshot():
            return read_run(db, run_id)

    def is_claimed(self, run_id: str, owner: str | None, claim_until: float | None) -> bool:
        """Whether a claim, as read from a run's row, still stands."""
        if owner is None:
            return False
        if owner == self.owner:
            return run_id in self.held
        host, _, token = split_owner(owner)
        alive = self.driver.is_alive(token, same_host=host == self._host)
        if alive is not None:
            return alive
        with self.driver.reading() as db:
            return bool((claim_until or 0.0) > db.query(f"SELECT {self.driver.now}")[0][0])

    def is_busy(self, stored: Stored) -> bool:
        return self.is_claimed(stored.header.run_id, stored.owner, stored.claim_until)

    def live_runs(self, claims: Iterable[tuple[str, str | None, float | None]]) -> set[str]:
        """Which of these rows (run id, owner, claim until) have a worker. Another process is probed once."""
        verdicts: dict[str | None, bool] = {}
        live = set()
        for run_id, owner, claim_until in claims:
            if owner not in verdicts or owner == self.owner:
                verdicts[owner] = self.is_claimed(run_id, owner, claim_until)
            if verdicts[owner]:
                live.add(run_id)
        return live

    def _pulse(self) -> float | None:
        ttls = list(self.held.values())
        return min(ttls) / 3 if ttls else None

    def _heartbeat(self, db: Connection) -> None:
        self.driver.announce(self.token)
        db.execute_many(
            f"UPDATE runs SET claim_until = {self.driver.now} + ? WHERE run_id = ? AND owner = ?",
            [(ttl, run_id, self.owner) for run_id, ttl in sorted(self.held.items())],
        )


def split_owner(owner: str) -> list[str]:
    """The host, process id and liveness token that make up a `Store.owner`."""
    return owner.rsplit(":", 2)


def locate(where: str | os.PathLike[str] | None) -> str:
    """A journal's lasting address: it does not move when the working folder does."""
    if where is None:
        where = os.environ.get("NBFALLBACK_JOURNAL") or DEFAULT_PATH
    if not isinstance(where, str | os.PathLike):
        raise UsageError(f"A journal is a path, ':memory:' or a PostgreSQL URL, not a {type(where).__name__}.")
    text = os.fspath(where)
    if text == MEMORY or text.startswith(POSTGRES_SCHEMES):
        return text
    if re.search(r"^postgres(ql)?:|(^| )(host|dbname|password) ?=", text, re.IGNORECASE):  # not repeated: a password
        raise UsageError("Write a PostgreSQL journal as a URL: postgresql://user:password@host/database.")
    if "://" in text:
        scheme = text.partition("://")[0]
        raise UsageError(f"A journal can't be at a {scheme}:// URL. Give a path, or a postgresql:// URL.")
    if not text.strip() or "\0" in text:
        raise UsageError(f"{text!r} is not a path. Name the journal's file, such as 'journal.db'.")
    return os.path.realpath(os.path.expanduser(text))


_stores: WeakValueDictionary[str, Store] = WeakValueDictionary()
_recent: dict[str, Store] = {}
"""Kept open although nothing refers to them, since each cell opens its journal anew."""
_lock = threading.Lock()


def open_store(address: str) -> Store:
    """Open a journal, or refuse a file that is none. Nothing is created until the first write."""
    if address == MEMORY:
        return Store(address, MemoryDriver())
    with _lock:
        store = _stores.get(address)
        if store is None or not store.driver.is_current():
            if store:
                store.driver.close()
            store = Store(address, _driver(address))
            with store.driver.reading():
                _stores[address] = store
        _recent.pop(address, None)
        _recent[address] = store
        if len(_recent) > KEPT_OPEN:
            del _recent[next(iter(_recent))]
        return store


def _driver(address: str) -> Driver:
    if address.startswith(POSTGRES_SCHEMES):
        from nbfallback.store.postgres import PostgresDriver

        return PostgresDriver(address)
    return FileDriver(Path(address))


@atexit.register
def _close_all() -> None:
    for store in list(_stores.values()):
        if not store.held:
            store.driver.close()


_parents_stores: list[Store] = []


def _start_afresh() -> None:
    """A forked child is another worker. It keeps the parent's stores only so that it never closes them."""
    global _lock
    _lock = threading.Lock()
    _parents_stores.extend(_stores.values())
    _stores.clear()
    _recent.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
