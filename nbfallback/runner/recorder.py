"""A run's state, kept in step with the journal. Records are added at once and saved by the next commit."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import anyio
from msgspec.structs import replace

from nbfallback.errors import JournalError, NbfallbackError, RunBusyError, UsageError
from nbfallback.messages import Message
from nbfallback.runner.state import State
from nbfallback.store.claims import Claim, busy
from nbfallback.store.driver import Connection
from nbfallback.store.records import Entry, Header, IntentEntry, Record, Status
from nbfallback.store.rows import Stored
from nbfallback.store.store import Store
from nbfallback.text import did_you_mean, well_formed

T = TypeVar("T")


class OvertakenError(RunBusyError):
    """The run changed between being read and being claimed. Reading it again shows how."""


class RunRecorder:
    def __init__(self, store: Store, state: State, seen: Stored | None = None) -> None:
        self.store, self.state = store, state
        self.status: Status = seen.progress.status if seen else "interrupted"
        self.error = seen.progress.error if seen else None
        self.seen = seen
        self.is_stored = seen is not None
        self._saved = len(seen.records) if seen else 0
        self._claim: Claim
        self._turn: asyncio.Lock
        self._failure: BaseException | None = None

    @classmethod
    def new(cls, store: Store, header: Header, *entries: Entry) -> "RunRecorder":
        """A run that is written only when it is claimed."""
        recorder = cls(store, State(header))
        for entry in entries:
            recorder.add(entry)
        return recorder

    @classmethod
    def find(cls, store: Store, run_id: str) -> "RunRecorder | None":
        stored = store.load(run_id)
        if stored is None:
            return None
        recorder = cls(store, State(stored.header, stored.records), stored)
        if recorder.status == "running" and not store.is_busy(stored):
            recorder.status = "interrupted"
        return recorder

    @classmethod
    def load(cls, store: Store, run_id: str) -> "RunRecorder":
        if recorder := cls.find(store, run_id):
            return recorder
        with store.driver.reading() as db:
            recent = db.query("SELECT run_id FROM runs ORDER BY created_at DESC LIMIT 2000")
        hint = (
            did_you_mean(run_id, (other for (other,) in recent)) or " `%journal runs` and `Journal().runs()` list them."
        )
        raise UsageError(f"There is no run {run_id!r} in {store.driver.name}.{hint}")

    @property
    def id(self) -> str:
        return self.state.header.run_id

    @property
    def line(self) -> str:
        return self.state.header.line

    def anew(self) -> "RunRecorder":
        """A copy of a proposed run, to claim. A run that was stored and is gone is not brought back."""
        if self.is_stored:
            raise UsageError(f"Run {self.id!r} has been deleted from {self.store.driver.name}. Run its cell again.")
        return RunRecorder(self.store, State(self.state.header, self.state.records))

    def earlier_turns(self) -> list[State]:
        """The runs that this one follows up, oldest first, each as it stood when the next began."""
        turns: dict[str, State] = {}
        state = self.state
        while (parent_id := state.header.parent) and parent_id not in turns:
            parent = RunRecorder.load(self.store, parent_id).state
            turns[parent_id] = state = State(parent.header, parent.records[: state.request.parent_seq])
        return list(reversed(turns.values()))

    def opening_messages(self) -> list[Message]:
        """What the first step sends: the earlier turns, then the prompt."""
        return [*(message for turn in self.earlier_turns() for message in turn.messages()), self.state.request.prompt]

    def require_idle(self) -> None:
        if self.seen and self.status == "running":
            raise busy(self.seen)

    @asynccontextmanager
    async def claimed(self, ttl: float) -> AsyncIterator[None]:
        """Be the run's one worker. However the block ends, what was added is saved and the claim released."""
        self.require_idle()
        self._claim = Claim(self.store, self.state.header, self.seen, ttl)
        self._turn = asyncio.Lock()
        try:
            if not await self._claim.take(self._unsaved(), self.state.progress("running", time.time())):
                raise OvertakenError(f"Another worker got to run {self.id!r} first. Run it again.")
            self.is_stored, self.status = True, "running"
            yield
        except BaseException as error:
            with suppress(NbfallbackError):  # the first error is the one that explains
                await self._release(error)
            raise
        await self._release(None)

    async def _release(self, error: BaseException | None) -> None:
        action = self.state.next_action()
        unsaved = isinstance(error, JournalError | RunBusyError)
        if action in ("finish", "pause") and not unsaved:
            status: Status = "done" if action == "finish" else "paused"
        else:
            status = "failed" if isinstance(error, Exception) else "interrupted"
        self.status, self.error = "failed", well_formed(str(error)) if status == "failed" else None
        released = self._claim.release(self._unsaved(), self.state.progress(status, time.time(), self.error))
        async with _seen_through(released):
            await self._committed(released)
            self.status = status

    def _unsaved(self) -> list[Record]:
        records, self._saved = self.state.records[self._saved :], len(self.state.records)
        return records

    def _submit(self) -> "asyncio.Future[None]":
        return self._claim.append(self._unsaved(), self.state.progress("running", time.time()))

    async def _committed(self, commit: "asyncio.Future[T]") -> T:
        try:
            return await commit
        except NbfallbackError as error:
            # After one failed write the journal rejects the rest, for a reason that would mislead.
            self._failure = self._failure or error
            raise self._failure from self._failure.__cause__

    def add(self, entry: Entry) -> None:
        self.state.add(entry, time.time())

    def save_soon(self) -> None:
        """Commit without waiting. If that fails, the next wait for a commit says so."""

        def note(commit: "asyncio.Future[Any]") -> None:
            self._failure = self._failure or commit.exception()

        self._submit().add_done_callback(note)

    async def save(self, *entries: Entry) -> None:
        async with self._turn:
            if self._failure:
                raise self._failure
            for entry in entries:
                self.add(entry)
            commit = self._submit() if self._saved < len(self.state.records) else None
        if commit:
            await self._committed(commit)

    async def save_unless(self, intent: IntentEntry, find: Callable[[Connection], T | None]) -> T | None:
        """Save an intent, unless `find` finds something in the same transaction."""
        await self.save()
        async with self._turn:
            record = self.state.draft(intent, time.time())
            progress = replace(self.state.progress("running", record.at), seq=record.seq, wrote=1)
            commit = self._claim.append([record], progress, find)
            async with _seen_through(commit):  # the state must learn which way it went
                found = await self._committed(commit)
                if found is None:
                    self.state.apply(record)
                    self._saved += 1
                return found


@asynccontextmanager
async def _seen_through(commit: "asyncio.Future[Any]") -> AsyncIterator[None]:
    """Wait for a commit, holding back any cancellation, anyio's or asyncio's, until the block has run."""
    cancellation = None
    with anyio.CancelScope(shield=True):
        while not commit.done():
            try:
                await asyncio.wait([commit])
            except asyncio.CancelledError as cancelled:
                cancellation = cancelled
    try:
        yield
    finally:
        if cancellation:
            raise cancellation
