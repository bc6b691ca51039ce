"""One open journal: its runs, the thread that writes to it, and whose claims are alive. A process has one for each."""

import asyncio
import atexit
import os
import re
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from operator import attrgetter, itemgetter
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import astuple

from nbfallback import clock
from nbfallback.errors import JournalError, UsageError
from nbfallback.store.driver import Connection, DeadlockError, Driver, Owner
from nbfallback.store.records import (
    PROMPT_PREVIEW,
    SUPERSEDED,
    Columns,
    Header,
    Progress,
    Record,
    RequestEntry,
    columns_of,
    decode_entry,
    encode_entry,
)
from nbfallback.store.sqlite import FileDriver, MemoryDriver

T = TypeVar("T")
Write = Callable[[Connection], Any]
IDLE_SECONDS = 2.0
LARGEST_GROUP = 256


class _Job(NamedTuple):
    run_id: str
    write: Write
    then: Callable[[], None] | None
    future: "asyncio.Future[Any]"


class Writer:
    """The one thread that writes, so that the event loop never waits for a disk or a lock.

    A run's writes commit in the order of submission, whether or not anyone still waits for them. Those that queue up
    during a commit share the next one.
    """

    def __init__(self, driver: Driver, heartbeat: Write, interval: Callable[[], float | None]) -> None:
        """`interval` gives the seconds between heartbeats, or None while none is needed."""
        self._driver = driver
        self._heartbeat = heartbeat
        self._interval = interval
        self._last_heartbeat = 0.0
        self._queue: SimpleQueue[_Job] = SimpleQueue()
        self._lock = threading.Lock()
        self._running = False

    def submit(
        self, run_id: str, write: Callable[[Connection], T | Exception], then: Callable[[], None] | None = None
    ) -> "asyncio.Future[T]":
        """`write` shares a transaction, so it refuses by returning an error, which the future raises.

        `then` is called once the transaction has ended, well or badly.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        with self._lock:
            self._queue.put(_Job(run_id, write, then, future))
            if not self._running:
                threading.Thread(target=self._work, name="nbfallback-journal", daemon=True).start()
                self._running = True
        return future

    def _work(self) -> None:
        self._last_heartbeat = idle_since = clock.monotonic()
        while True:
            self._beat_if_due()
            if group := self._next_group():
                self._carry_out(group)
                idle_since = clock.monotonic()
            elif self._interval() is None and clock.monotonic() > idle_since + IDLE_SECONDS:
                with self._lock:
                    if self._queue.empty():
                        self._running = False
                        return

    def _beat_if_due(self) -> None:
        interval, now = self._interval(), clock.monotonic()
        if interval is None:
            self._last_heartbeat = now
        elif now >= self._last_heartbeat + interval:
            self._last_heartbeat = now
            self._commit([self._heartbeat])  # If this fails, so will the run's next write, which reports it.

    def _next_group(self) -> list[_Job]:
        try:
            group = [self._queue.get(timeout=min(self._interval() or clock.LONGEST_NAP, clock.LONGEST_NAP))]
        except Empty:
            return []
        while len(group) < LARGEST_GROUP and not self._queue.empty():
            group.append(self._queue.get())
        return sorted(group, key=attrgetter("run_id"))  # Every process then locks rows in the same order.

    def _carry_out(self, group: list[_Job]) -> None:
        outcomes = self._commit([job.write for job in group])
        for job, outcome in zip(group, outcomes, strict=True):
            if job.then:
                job.then()
            with suppress(RuntimeError):  # Its event loop has closed.
                job.future.get_loop().call_soon_threadsafe(_settle, job.future, outcome)

    def _commit(self, writes: list[Write], tries: int = 5) -> list[Any]:
        try:
            with self._driver.writing() as db:
                return [write(db) for write in writes]
        except Exception as error:
            if isinstance(error, DeadlockError) and tries > 1:
                return self._commit(writes, tries - 1)
            known = isinstance(error, JournalError)
            message = str(error) if known else f"The journal {self._driver.name} can't be written: {error!r}."
            failures = [JournalError(message) for _ in writes]
            for failure in failures:
                failure.__cause__ = error.__cause__ if known else error
            return failures


def _settle(future: "asyncio.Future[Any]", outcome: Any) -> None:
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


MEMORY = ":memory:"
POSTGRES_SCHEMES = ("postgresql://", "postgres://")
KEPT_OPEN = 4


class ClaimState(NamedTuple):
    """What a run's row says of who is working on it."""

    run_id: str
    epoch: int
    """How many times the run has been claimed."""
    seq: int
    """How many records it has."""
    owner: str | None
    claim_until: float | None
    last_heard: float


class StoredRun(NamedTuple):
    """A run as it was at one instant."""

    header: Header
    progress: Progress
    claim: ClaimState
    records: list[Record]
    stale: str | None
    """Why it was out of date when its `read` tools were last run again, if it was."""


class HeldClaim(NamedTuple):
    """A claim that this process has."""

    ttl: float
    holder: Any
    """Describes the task that is at work, for others that want the same run."""
    released: Future[BaseException | None]
    """Gives the error, if any, with which the work ended."""


class Store:
    def __init__(self, address: str, driver: Driver) -> None:
        self.address, self.driver = address, driver
        self.owner = Owner(socket.gethostname(), os.getpid(), os.urandom(8).hex())
        self.held: dict[str, HeldClaim] = {}
        self.running_calls: set[str] = set()
        """The idempotency keys of the calls that are running in this process. One may outlive its cancelled run."""
        self.writer = Writer(driver, self._heartbeat, self._heartbeat_interval)

    def load(self, run_id: str) -> StoredRun | None:
        with self.driver.reading() as db:
            return read_run(db, run_id)

    def is_live(self, claim: ClaimState) -> bool:
        """Whether a claim, as it was read from a run's row, still stands."""
        if claim.owner is None:
            return False
        owner = Owner.parse(claim.owner)
        if owner == self.owner:
            return claim.run_id in self.held
        alive = self.driver.is_alive(owner.token, owner.host == self.owner.host, claim.last_heard)
        if alive is not None:
            return alive
        with self.driver.reading() as db:
            return (claim.claim_until or 0.0) > db.now()

    def live_runs(self, claims: Iterable[ClaimState]) -> set[str]:
        """The ids of those that have a worker. Another process is asked about once, however many runs it has."""
        verdicts: dict[str | None, bool] = {}
        live = set()
        for claim in claims:
            if claim.owner not in verdicts or claim.owner == str(self.owner):
                verdicts[claim.owner] = self.is_live(claim)
            if verdicts[claim.owner]:
                live.add(claim.run_id)
        return live

    def announce(self) -> None:
        """Show other processes that this one is alive, before it has claimed anything."""
        with self.driver.writing():
            self.driver.announce(self.owner.token)

    def _heartbeat_interval(self) -> float | None:
        claims = list(self.held.values())
        return min(claim.ttl for claim in claims) / 3 if claims else None

    def _heartbeat(self, db: Connection) -> None:
        self.driver.announce(self.owner.token)
        now = db.now()
        db.execute_many(
            "UPDATE runs SET claim_until = ?, last_heard = ? WHERE run_id = ? AND owner = ?",
            [(now + self.held[run_id].ttl, now, run_id, str(self.owner)) for run_id in sorted(self.held)],
        )


def _insert_sql(table: str, columns: tuple[str, ...]) -> str:
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"


_RUN_COLUMNS = Header.__struct_fields__ + Progress.__struct_fields__
_INSERT_RUN = f"{_insert_sql('runs', ('epoch', *_RUN_COLUMNS))} ON CONFLICT DO NOTHING"
_INSERT_RECORD = _insert_sql("records", ("run_id", "seq", "key", "at", "inherited", "body", *Columns._fields))


def _select(db: Connection, columns: tuple[str, ...], run_id: str) -> list[Any]:
    return db.query(f"SELECT {', '.join(columns)} FROM runs WHERE run_id = ?", (run_id,))


def read_run(db: Connection, run_id: str) -> StoredRun | None:
    claims = read_claims(db, run_id)
    if not claims:
        return None
    header = Header(*_select(db, Header.__struct_fields__, run_id)[0])
    stale, *summary = _select(db, ("stale", *Progress.__struct_fields__), run_id)[0]
    progress = Progress(*summary)
    rows = db.query("SELECT seq, key, at, inherited, body FROM records WHERE run_id = ?", (run_id,))
    rows.sort(key=itemgetter(0))
    try:
        records = [Record(seq, key, at, bool(inherited), decode_entry(body)) for seq, key, at, inherited, body in rows]
    except (msgspec.DecodeError, TypeError) as error:
        raise _damaged(run_id, f"a record can't be read ({error})") from error
    if len(records) != progress.seq:
        raise _damaged(run_id, f"it has {len(records)} of its {progress.seq} records")
    return StoredRun(header, progress, claims[0], records, stale)


def _damaged(run_id: str, how: str) -> JournalError:
    return JournalError(f"Run {run_id!r} is damaged: {how}. Restore a copy of the journal, or delete the run.")


def read_claims(db: Connection, run_id: str | None = None) -> list[ClaimState]:
    """One run's claim, or every claim that has not been released."""
    if run_id is None:
        rows = db.query(f"SELECT {', '.join(ClaimState._fields)} FROM runs WHERE owner IS NOT NULL")
    else:
        rows = _select(db, ClaimState._fields, run_id)
    return [ClaimState(*row) for row in rows]


def insert_run(db: Connection, header: Header, progress: Progress) -> bool:
    """False if the id is taken."""
    return db.execute(_INSERT_RUN, (0, *astuple(header), *astuple(progress))) == 1


def insert_records(db: Connection, run_id: str, records: Iterable[Record]) -> None:
    rows = []
    for record in records:
        body = encode_entry(record.entry).decode()
        rows.append((run_id, record.seq, record.key, record.at, int(record.inherited), body, *columns_of(record.entry)))
        if isinstance(record.entry, RequestEntry) and len(prompt := record.entry.prompt.text) > PROMPT_PREVIEW:
            db.execute("INSERT INTO long_prompts VALUES (?, ?)", (run_id, prompt))
    db.execute_many(_INSERT_RECORD, rows)


def mark_stale(db: Connection, line: str, found: str, why: str | None) -> None:
    """Keep what a recheck showed: whether the run that it found is out of date, and that the line's others are."""
    db.execute(
        "UPDATE runs SET stale = ? WHERE (run_id = ? OR (line = ? AND line <> run_id)) AND run_id <> ?",
        (SUPERSEDED, line, line, found),
    )
    db.execute("UPDATE runs SET stale = ? WHERE run_id = ?", (why, found))


def locate(where: str | os.PathLike[str]) -> str:
    """A journal's lasting address: it does not move when the working folder does."""
    if not isinstance(where, str | os.PathLike):
        raise UsageError(f"A journal is a path, ':memory:' or a PostgreSQL URL, not a {type(where).__name__}.")
    text = os.fspath(where)
    if text == MEMORY or text.startswith(POSTGRES_SCHEMES):
        return text
    if re.search(r"^postgres(ql)?:|(^| )(host|dbname|password) ?=", text, re.IGNORECASE):
        # The text is not repeated, because it may hold a password.
        raise UsageError("Write a PostgreSQL journal as a URL: postgresql://user:password@host/database.")
    if "://" in text:
        scheme = text.partition("://")[0]
        raise UsageError(f"A journal can't be at a {scheme}:// URL. Give a path, or a postgresql:// URL.")
    if not text.strip() or "\0" in text:
        raise UsageError(f"{text!r} is not a path. Name the journal's file, such as 'journal.db'.")
    return os.path.realpath(os.path.expanduser(text))


_stores: WeakValueDictionary[str, Store] = WeakValueDictionary()
_recent: dict[str, Store] = {}
"""Kept open although nothing else may refer to them, since each cell opens its journal anew."""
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
