"""What differs between databases. All other SQL is written once, with `?` for parameters.

A driver raises `JournalError`, naming the cause, in place of its database's errors.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from nbfallback.errors import JournalError

Row = tuple[Any, ...]
LOCK_WAIT = 30.0


class DeadlockError(JournalError):
    """The database undid the transaction to let another through. It can be tried again."""


class Connection(Protocol):
    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]: ...

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        """Returns how many rows changed."""

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...

    def untrusted_query(self, sql: str, parameters: Sequence[Any]) -> tuple[list[str], list[Row]]:
        """A user's own SQL, which can't change anything. Returns column names and rows."""

    def transaction(self) -> AbstractContextManager[None]:
        """For writing. It is durable once it ends."""

    def snapshot(self) -> AbstractContextManager[None]:
        """For several reads that must agree."""

    def lock(self, name: str) -> None:
        """Keep out other transactions that lock `name`, until this one ends."""

    def tables(self) -> list[str]: ...

    def close(self) -> None: ...


class Driver(Protocol):
    name: str
    """Where the journal is, with no password."""
    now: str
    """SQL for the clock that claims are timed by, in seconds since 1970."""

    def exists(self) -> bool: ...

    def is_current(self) -> bool:
        """False once the database that was opened has been deleted or replaced."""

    def reading(self) -> AbstractContextManager[Connection]:
        """Lend a connection to the calling thread. A journal that does not exist yet reads as empty."""

    def writing(self) -> AbstractContextManager[Connection]:
        """The one connection that writes, to one thread at a time. It creates the journal if need be."""

    def announce(self, token: str) -> None:
        """Hold `token`'s liveness lock until this process ends. Called while writing; harmless to repeat."""

    def is_alive(self, token: str, same_host: bool) -> bool | None:
        """Whether the process behind `token` lives. None leaves it to the claim's time to live."""

    def size(self) -> int: ...

    def compact(self) -> None:
        """Give the space of deleted runs back."""

    def close(self) -> None: ...
