"""The journal in PostgreSQL, for workers on many machines.

- It lives in the schema `nbfallback`, unless the URL sets a `search_path`.
- A process's liveness is an advisory lock on the connection that it writes with.
- A lost connection is made again between transactions, never inside one: a write whose fate is unknown is
  an error, and running again reads what was committed.
- A server that stops answering is given up on after `REPLY_WAIT`, since TCP alone would wait for ever.
"""

import os
import re
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import count
from typing import Any
from weakref import WeakSet

from nbfallback import clock
from nbfallback.errors import JournalError, UsageError
from nbfallback.store.driver import LOCK_WAIT, Connection, DeadlockError, Row
from nbfallback.store.records import digest
from nbfallback.store.schema import FORMAT, migrate, stored_format
from nbfallback.store.sqlite import MemoryDriver

try:
    import psycopg
    from psycopg.adapt import Loader
    from psycopg.conninfo import conninfo_to_dict
except ImportError as error:
    raise JournalError("A PostgreSQL journal needs psycopg. Install nbfallback with its `postgres` extra.") from error

RECONNECT_SECONDS = 10.0
MOST_READERS = 4
REPLY_WAIT = LOCK_WAIT + 5
"""A server that is well answers sooner, if only to say that a lock could not be had."""
_CAUSES = {
    "53100": "can't grow: the server's disk is full. Free some space, then run again",
    "25006": "is read-only. Point it at the primary server",
    "42501": "may not be written by this user. Grant it CREATE on the database, or name a schema of its own",
    "55P03": f"stayed locked for {LOCK_WAIT:.0f} s. End the session that holds it, then run again",
    "3F000": "names a schema that does not exist. Create it",
}


class _Number(Loader):
    """Sums are `numeric` here; SQLite gives plain numbers."""

    def load(self, data: Any) -> float:
        text = bytes(data)
        return int(text) if text.isdigit() else float(text)


@lru_cache(maxsize=256)
def _numbered(sql: str) -> bytes:
    numbers = count(1)
    return re.sub(r"""'[^']*'|"[^"]*"|\?""", lambda m: f"${next(numbers)}" if m[0] == "?" else m[0], sql).encode()


def _storable(parameters: Sequence[Any]) -> list[Any]:
    # TEXT can't hold NUL. This touches summaries only: in a record's JSON it is escaped.
    return [value.replace("\0", "\ufffd") if isinstance(value, str) else value for value in parameters]


def _names_a_schema(options: dict[str, Any]) -> bool:
    return "search_path" in options.get("options", "")


def _lock_key(name: str) -> int:
    return int(digest("nbfallback", name), 16) >> 1


class _TimedConnection(psycopg.Connection[Row]):
    is_patient = False
    """For work that may rightly take minutes: a user's own query, or a vacuum."""

    def wait(self, gen: Any, *options: Any, **named: Any) -> Any:
        return super().wait(gen if self.is_patient else self._with_deadline(gen), *options, **named)

    def _with_deadline(self, exchange: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg drives each exchange with the server as a generator, and wakes it even if nothing has come."""
        deadline = clock.monotonic() + REPLY_WAIT
        try:
            wanted = next(exchange)
            while clock.monotonic() < deadline:
                ready = yield wanted
                if ready:
                    deadline = clock.monotonic() + REPLY_WAIT
                wanted = exchange.send(ready)
        except StopIteration as finished:
            return finished.value
        self.pgconn.finish()
        raise psycopg.OperationalError(f"the server did not answer for {REPLY_WAIT:.0f} s")


class PostgresConnection:
    def __init__(self, options: dict[str, Any], name: str) -> None:
        self._options, self._name = options, name
        self._in_transaction = False
        self.announced = False
        self.raw = self._connect(patience=0)
        _connections.add(self)

    def _connect(self, patience: float) -> _TimedConnection:
        deadline = time.monotonic() + patience
        while True:
            try:
                db = _TimedConnection.connect(**self._options, autocommit=True, cursor_factory=psycopg.RawCursor)
                db.adapters.register_loader("numeric", _Number)
                # The second limit frees the rows of a worker that freezes inside a transaction.
                db.execute(
                    f"""SET lock_timeout = '{LOCK_WAIT}s'; SET idle_in_transaction_session_timeout = '{LOCK_WAIT}s';
                    SELECT set_config('synchronous_commit', 'on', false)
                    WHERE current_setting('synchronous_commit') = 'off'""".encode()
                )
                if not _names_a_schema(self._options):
                    db.execute("SET search_path = nbfallback")
                self.announced = False
                return db
            except psycopg.Error as error:
                if time.monotonic() >= deadline:
                    raise self._explain(error) from None
                time.sleep(0.2)

    def _explain(self, error: psycopg.Error) -> JournalError:
        unreachable = "can't be reached. Check the URL and that the server is up, then run again"
        usual = unreachable if isinstance(error, psycopg.OperationalError) else "could not be used"
        detail = str(error).partition("\n")[0]
        kind = DeadlockError if error.sqlstate == "40P01" else JournalError
        return kind(f"The journal {self._name} {_CAUSES.get(error.sqlstate or '', usual)}. (PostgreSQL: {detail})")

    def _run(self, sql: str, parameters: Sequence[Any] = ()) -> "psycopg.Cursor[Row]":
        try:
            try:
                return self.raw.execute(_numbered(sql), _storable(parameters) or None)
            except psycopg.Error:
                if self._in_transaction or not self.raw.closed:
                    raise
                # The connection was lost between transactions, so nothing is in doubt and it can be made again.
            self.raw = self._connect(RECONNECT_SECONDS)
            return self.raw.execute(_numbered(sql), _storable(parameters) or None)
        except psycopg.Error as error:
            raise self._explain(error) from None

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        return self._run(sql, parameters).fetchall()

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        return self._run(sql, parameters).rowcount

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        try:
            self.raw.cursor().executemany(_numbered(sql), map(_storable, rows))
        except psycopg.Error as error:
            raise self._explain(error) from None

    def untrusted_query(self, sql: str, parameters: Sequence[Any]) -> tuple[list[str], list[Row]]:
        try:
            with self.patiently():
                # Prepared, it is one statement: a second could follow a COMMIT, and write.
                cursor = self.raw.execute(_numbered(sql), _storable(parameters) or None, prepare=True)
            return [column.name for column in cursor.description or ()], cursor.fetchall()
        except psycopg.Error as error:
            if self.raw.closed:
                raise self._explain(error) from None
            raise UsageError(f"The query failed: {str(error).splitlines()[0]}.") from None

    @contextmanager
    def patiently(self) -> Iterator[None]:
        self.raw.is_patient = True
        try:
            yield
        finally:
            self.raw.is_patient = False

    @contextmanager
    def transaction(self, read_only: bool = False) -> Iterator["PostgresConnection"]:
        try:
            self._run(f"BEGIN ISOLATION LEVEL {'REPEATABLE READ READ ONLY' if read_only else 'READ COMMITTED'}")
            self._in_transaction = True
            yield self
            if not read_only:
                self._run("COMMIT")
        finally:
            self._in_transaction = False
            with suppress(psycopg.Error):
                self.raw.rollback()

    def now(self) -> float:
        return float(self.query("SELECT extract(epoch FROM clock_timestamp())::float8")[0][0])

    def lock(self, name: str) -> None:
        self._run("SELECT pg_advisory_xact_lock(?)", (_lock_key(name),))

    def tables(self) -> list[str]:
        return [name for (name,) in self.query("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")]

    def close(self) -> None:
        self.raw.close()

    def __del__(self) -> None:
        if hasattr(self, "raw"):
            self.close()


_connections: WeakSet[PostgresConnection] = WeakSet()


def _drop_inherited_sockets() -> None:
    """A forked child that kept them open would keep a dead parent's liveness lock held."""
    with open(os.devnull) as nothing:
        for connection in _connections:
            if not connection.raw.closed:
                os.dup2(nothing.fileno(), connection.raw.fileno())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_sockets)


class PostgresDriver:
    """One connection that writes, and a few that the reading threads share. A server allows only so many."""

    def __init__(self, url: str) -> None:
        refusal = UsageError(
            "The journal's URL can't be read. It has the form postgresql://user:password@host/database, "
            "with any of @ / ? % or a space in the password percent-encoded."
        )
        # Such a password would be taken for a host or a database, and named in errors.
        if not re.fullmatch(r"\w+://([^/?@]*@)?[^@?]*(\?[^@]*)?", url):
            raise refusal
        try:
            self._options: dict[str, Any] = {"connect_timeout": 10, "keepalives_idle": 30, **conninfo_to_dict(url)}
        except psycopg.Error:
            raise refusal from None
        self.name = re.sub(r"(://[^:/@]*):[^@]*@", r"\1@", url).partition("?")[0]
        self._mutex = threading.RLock()
        self._writer: PostgresConnection | None = None
        self._idle_readers: deque[PostgresConnection] = deque()
        self._readers = threading.Semaphore(MOST_READERS)
        self._exists = False

    def exists(self) -> bool:
        with self.reading():
            return self._exists

    def is_current(self) -> bool:
        return True

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._reader() as db:
            if not self._exists and stored_format(db, self.name):
                self._upgrade(db)
            with db.transaction(read_only=True) if self._exists else MemoryDriver().reading() as transaction:
                yield transaction

    @contextmanager
    def _reader(self) -> Iterator[PostgresConnection]:
        with self._readers:
            try:
                db = self._idle_readers.pop()
            except IndexError:
                db = PostgresConnection(self._options, self.name)
            try:
                yield db
            finally:
                self._idle_readers.append(db)

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self._mutex, self._open_writer().transaction() as db:
            yield db

    def _open_writer(self) -> PostgresConnection:
        if self._writer is None:
            db = PostgresConnection(self._options, self.name)
            self._upgrade(db)
            self._writer = db
        return self._writer

    def _upgrade(self, db: PostgresConnection) -> None:
        if stored_format(db, self.name) < FORMAT:
            with db.transaction(), db.patiently():
                db.lock("schema")
                has_schema = db.query("SELECT 1 FROM pg_namespace WHERE nspname = 'nbfallback'")
                if not (has_schema or _names_a_schema(self._options)):
                    db.execute("CREATE SCHEMA nbfallback")
                migrate(db, self.name)
        self._exists = True

    def announce(self, token: str) -> None:
        if self._writer and not self._writer.announced:
            self._writer.query("SELECT pg_advisory_lock(?)", (_lock_key(token),))
            self._writer.announced = True

    def is_alive(self, token: str, same_host: bool, last_heard: float) -> bool | None:
        with self.reading() as db:
            [(is_free, started_at)] = db.query(
                "SELECT pg_try_advisory_xact_lock_shared(?), extract(epoch FROM pg_postmaster_start_time())::float8",
                (_lock_key(token),),
            )
        if is_free:
            # A restart of the server frees every lock. A worker that lives takes its own again with its heartbeat.
            return None if last_heard < started_at else False
        # The server keeps the lock of a host that has gone silent until TCP gives up, which can take hours.
        return True if same_host else None

    def size(self) -> int:
        if not self.exists():
            return 0
        with self.reading() as db:
            return int(db.query("SELECT pg_total_relation_size('runs') + pg_total_relation_size('records')")[0][0])

    def compact(self) -> None:
        with self._mutex:
            db = self._open_writer()
            with db.patiently():
                db.execute("VACUUM runs, records")

    def close(self) -> None:
        with self._mutex:
            self._idle_readers.clear()  # Each closes itself once nothing refers to it.
            if self._writer:
                self._writer.close()
            self._writer = None
