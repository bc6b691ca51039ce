"""The journal in PostgreSQL, for workers on many machines.

- It lives in the schema `nbfallback`, unless the URL sets a `search_path`.
- A process's liveness is an advisory lock on the connection that it writes with.
- A lost connection is made again between transactions, never inside one: a write whose fate is unknown is
  an error, and running again reads what was committed.
"""

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import count
from typing import Any
from weakref import WeakSet

from nbfallback.errors import JournalError, UsageError
from nbfallback.store.driver import LOCK_WAIT, DeadlockError, Row
from nbfallback.store.pooled import PooledDriver
from nbfallback.store.records import digest
from nbfallback.store.schema import migrate, stored_format

try:
    import psycopg
    from psycopg.adapt import Loader
    from psycopg.conninfo import conninfo_to_dict
except ImportError as error:
    raise JournalError("A PostgreSQL journal needs psycopg. Install nbfallback with its `postgres` extra.") from error

RECONNECT_SECONDS = 10.0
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
        return int(text) if (text := bytes(data)).isdigit() else float(text)


@lru_cache(maxsize=256)
def _numbered(sql: str) -> bytes:
    numbers = count(1)
    return re.sub(r"""'[^']*'|"[^"]*"|\?""", lambda m: f"${next(numbers)}" if m[0] == "?" else m[0], sql).encode()


def _storable(parameters: Sequence[Any]) -> list[Any]:
    # TEXT can't hold NUL. This touches summaries only: in a record's JSON it is escaped.
    return [value.replace("\0", "\ufffd") if isinstance(value, str) else value for value in parameters]


def _lock_key(name: str) -> int:
    return int(digest("nbfallback", name), 16) >> 1


class PostgresConnection:
    def __init__(self, options: dict[str, Any], name: str) -> None:
        self._options, self._name = options, name
        self._in_transaction = False
        self.announced = False
        self._db = self._connect(patience=0)
        _connections.add(self)

    def _connect(self, patience: float) -> "psycopg.Connection[Row]":
        deadline = time.monotonic() + patience
        while True:
            try:
                db = psycopg.connect(**self._options, autocommit=True, cursor_factory=psycopg.RawCursor)
                db.adapters.register_loader("numeric", _Number)
                # The second limit frees the rows of a worker that freezes inside a transaction.
                db.execute(
                    f"""SET lock_timeout = '{LOCK_WAIT}s'; SET idle_in_transaction_session_timeout = '{LOCK_WAIT}s';
                    SELECT set_config('synchronous_commit', 'on', false)
                    WHERE current_setting('synchronous_commit') = 'off'""".encode()
                )
                if "search_path" not in self._options.get("options", ""):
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
                return self._db.execute(_numbered(sql), _storable(parameters) or None)
            except psycopg.Error:
                if self._in_transaction or not self._db.closed:
                    raise
            self._db = self._connect(RECONNECT_SECONDS)
            return self._db.execute(_numbered(sql), _storable(parameters) or None)
        except psycopg.Error as error:
            raise self._explain(error) from None

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        return self._run(sql, parameters).fetchall()

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        return self._run(sql, parameters).rowcount

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        try:
            self._db.cursor().executemany(_numbered(sql), map(_storable, rows))
        except psycopg.Error as error:
            raise self._explain(error) from None

    def untrusted_query(self, sql: str, parameters: Sequence[Any]) -> tuple[list[str], list[Row]]:
        with self.transaction("BEGIN READ ONLY", "ROLLBACK"):
            try:
                # Prepared, it is one statement: a second could follow a COMMIT, and write.
                cursor = self._db.execute(_numbered(sql), _storable(parameters) or None, prepare=True)
                return [column.name for column in cursor.description or ()], cursor.fetchall()
            except psycopg.Error as error:
                if self._db.closed:
                    raise self._explain(error) from None
                raise UsageError(f"The query failed: {str(error).splitlines()[0]}.") from None

    @contextmanager
    def transaction(self, begin: str = "BEGIN ISOLATION LEVEL READ COMMITTED", end: str = "COMMIT") -> Iterator[None]:
        try:
            self._run(begin)
            self._in_transaction = True
            yield
            self._run(end)
        finally:
            self._in_transaction = False
            with suppress(psycopg.Error):
                self._db.rollback()

    def snapshot(self) -> Any:
        return self.transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def lock(self, name: str) -> None:
        self._run("SELECT pg_advisory_xact_lock(?)", (_lock_key(name),))

    def tables(self) -> list[str]:
        return [name for (name,) in self.query("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")]

    def close(self) -> None:
        self._db.close()

    def __del__(self) -> None:
        if hasattr(self, "_db"):
            self.close()


_connections: WeakSet[PostgresConnection] = WeakSet()


def _drop_inherited_sockets() -> None:
    """A forked child that kept them open would keep a dead parent's liveness lock held."""
    with open(os.devnull) as nothing:
        for connection in _connections:
            if not connection._db.closed:
                os.dup2(nothing.fileno(), connection._db.fileno())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_sockets)


class PostgresDriver(PooledDriver[PostgresConnection]):
    now = "extract(epoch FROM clock_timestamp())::float8"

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
        super().__init__(re.sub(r"(://[^:/@]*):[^@]*@", r"\1@", url).partition("?")[0])
        self._exists = False

    def exists(self) -> bool:
        with self.reading():
            return self._exists

    def is_current(self) -> bool:
        return True

    def _connect_reader(self) -> PostgresConnection | None:
        return PostgresConnection(self._options, self.name)

    def _found(self) -> None:
        self._exists = True

    def _open_writer(self) -> PostgresConnection:
        db = PostgresConnection(self._options, self.name)
        if not stored_format(db, self.name) and "search_path" not in self._options.get("options", ""):
            with db.transaction():
                db.lock("schema")
                if not db.query("SELECT 1 FROM pg_namespace WHERE nspname = 'nbfallback'"):
                    db.execute("CREATE SCHEMA nbfallback")
        migrate(db, self.name)
        return db

    def announce(self, token: str) -> None:
        if self._writer and not self._writer.announced:
            self._writer.query("SELECT pg_advisory_lock(?)", (_lock_key(token),))
            self._writer.announced = True

    def is_alive(self, token: str, same_host: bool) -> bool | None:
        with self.reading() as db:
            free = db.query("SELECT pg_try_advisory_xact_lock_shared(?)", (_lock_key(token),))[0][0]
        # The server keeps the lock of a host that has gone silent until TCP gives up, which can take hours.
        return False if free else same_host or None

    def size(self) -> int:
        if not self.exists():
            return 0
        with self.reading() as db:
            return int(db.query("SELECT pg_total_relation_size('runs') + pg_total_relation_size('records')")[0][0])

    def compact(self) -> None:
        with self.writing() as db:
            db.execute("VACUUM runs, records")
