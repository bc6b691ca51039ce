"""What differs between databases. All other SQL is written once, with `?` for parameters.

A driver raises `JournalError`, naming the cause, in place of its database's errors.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from nbfallback.errors import JournalError

Row = tuple[Any, ...]
LOCK_WAIT = 30.0


class DeadlockError(JournalError):
    """The database undid the transaction to let another through. It can be tried again."""


class Owner(NamedTuple):
    """A process that works on runs. It holds a lock named by its token for as long as it lives."""

    host: str
    pid: int
    token: str

    def __str__(self) -> str:
        return f"{self.host}:{self.pid}:{self.token}"

    @classmethod
    def parse(cls, text: str) -> "Owner":
        host, pid, token = text.rsplit(":", 2)
        return cls(host, int(pid), token)


class Connection(Protocol):
    """A connection that is inside a transaction."""

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]: ...

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        """Returns how many rows changed."""

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...

    def untrusted_query(self, sql: str, parameters: Sequence[Any]) -> tuple[list[str], list[Row]]:
        """A user's own SQL, which can't change anything. Returns column names and rows."""

    def lock(self, name: str) -> None:
        """Keep out other transactions that lock `name`, until this one ends."""

    def now(self) -> float:
        """The time by which claims expire, in seconds since 1970."""

    def tables(self) -> list[str]: ...


class Driver(Protocol):
    name: str
    """Where the journal is, with no password."""

    def exists(self) -> bool: ...

    def is_current(self) -> bool:
        """False once the database that was opened has been deleted or replaced."""

    def reading(self) -> AbstractContextManager[Connection]:
        """A transaction whose reads all agree. A journal that does not exist yet reads as empty."""

    def writing(self) -> AbstractContextManager[Connection]:
        """A transaction that is durable once it ends. It creates the journal if need be."""

    def announce(self, token: str) -> None:
        """Hold the lock that shows this process to be alive. Call it while writing; it is harmless to repeat."""

    def is_alive(self, token: str, same_host: bool, last_heard: float) -> bool | None:
        """Whether the process behind `token` lives. None means that only its heartbeat can tell."""

    def size(self) -> int: ...

    def compact(self) -> None:
        """Give the space of deleted runs back."""

    def close(self) -> None:
        """Let go of connections and locks. They are made again when needed."""
