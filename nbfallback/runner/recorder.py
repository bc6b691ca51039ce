"""A run's state, kept in step with the journal. Records are added at once and saved by the next commit."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import anyio
from msgspec.structs import replace

from nbfallback.errors import JournalError, NbfallbackError, RunBusyError, RunPausedError, UsageError
from nbfallback.messages import Message
from nbfallback.providers import keys
from nbfallback.runner.context import ClaimHolder, in_worker_thread
from nbfallback.runner.history import Turn, turns_in
from nbfallback.runner.state import State
from nbfallback.store.claims import Change, Claim
from nbfallback.store.driver import Connection, Owner
from nbfallback.store.queries import recent_run_ids
from nbfallback.store.records import Entry, Header, IntentEntry, Status
from nbfallback.store.store import Store, StoredRun
from nbfallback.text import did_you_mean, well_formed

T = TypeVar("T")
CLAIM_TRIES = 8


class OvertakenError(RunBusyError):
    """The run changed between being read and being claimed. Reading it again shows how."""


class RunRecorder:
    def __init__(self, store: Store, state: State, stored: StoredRun | None = None) -> None:
        self.store, self.state = store, state
        self.status: Status = stored.progress.status if stored else "interrupted"
        self.error = stored.progress.error if stored else None
        self.stale = stored.stale if stored else None
        self.is_stored = stored is not None
        self._seen_claim = stored.claim if stored else None
        self._saved = len(stored.records) if stored else 0
        """How many of the records have been handed to the journal."""
        self._claim: Claim
        self._turn: asyncio.Lock
        self._failure: BaseException | None = None

    @classmethod
    def new(cls, store: Store, header: Header, first: Entry) -> "RunRecorder":
        """A run that is written only when it is claimed."""
        recorder = cls(store, State(header))
        recorder.add(first)
        return recorder

    @classmethod
    def find(cls, store: Store, run_id: str) -> "RunRecorder | None":
        stored = store.load(run_id)
        if stored is None:
            return None
        recorder = cls(store, State(stored.header, stored.records), stored)
        if recorder.status == "running" and not store.is_live(stored.claim):
            recorder.status = "interrupted"
        return recorder

    @classmethod
    def load(cls, store: Store, run_id: str) -> "RunRecorder":
        if recorder := cls.find(store, run_id):
            return recorder
        hint = did_you_mean(run_id, recent_run_ids(store, 2000)) or " `%journal runs` and `Journal().runs()` list them."
        raise UsageError(f"There is no run {run_id!r} in {store.driver.name}.{hint}")

    @property
    def id(self) -> str:
        return self.state.header.run_id

    @property
    def line(self) -> str:
        return self.state.header.line

    def as_new(self) -> "RunRecorder":
        """A copy of a proposed run, to claim. A run that was stored and is gone is not brought back."""
        if self.is_stored:
            raise UsageError(f"Run {self.id!r} has been deleted from {self.store.driver.name}. Run its cell again.")
        return RunRecorder(self.store, State(self.state.header, self.state.records))

    def first_of_line(self) -> "RunRecorder":
        """A branch is resumed through its line's first run, as its cell would reach it."""
        first = RunRecorder.find(self.store, self.line) if self.line != self.id else None
        return first or self

    async def read(self, query: Callable[[Connection], T]) -> T:
        def work() -> T:
            with self.store.driver.reading() as db:
                return query(db)

        return await in_worker_thread(work)

    @cached_property
    def earlier_turns(self) -> list[State]:
        """The runs that this one follows up, oldest first, each as it stood when the next began."""
        turns: dict[str, State] = {}
        state = self.state
        while state.header.parent and state.header.parent not in turns:
            parent = RunRecorder.load(self.store, state.header.parent).state
            state = turns[parent.header.run_id] = State(parent.header, parent.records[: state.request.parent_seq])
        return list(reversed(turns.values()))

    async def load_earlier_turns(self) -> None:
        """Read them now, so that the event loop need not."""
        if self.state.header.parent:
            await in_worker_thread(lambda: self.earlier_turns)

    def turns_before(self) -> list[Turn]:
        """The messages of each turn before the prompt: those of the first run's `history`, then the earlier runs'."""
        first = self.earlier_turns[0] if self.earlier_turns else self.state
        return [*turns_in(first.request.history), *(turn.messages() for turn in self.earlier_turns)]

    def opening_messages(self, dropped_turns: int) -> list[Message]:
        """What the first step sends: the earlier turns but for the oldest few, then the prompt."""
        kept = self.turns_before()[dropped_turns:]
        return [*(message for turn in kept for message in turn), self.state.request.prompt]

    @property
    def is_claimed_by_this_process(self) -> bool:
        return self._seen_claim is not None and self._seen_claim.owner == str(self.store.owner)

    def busy_error(self) -> RunBusyError:
        assert self._seen_claim
        assert self._seen_claim.owner
        owner = Owner.parse(self._seen_claim.owner)
        who = f"process {owner.pid} on {owner.host}"
        if self.is_claimed_by_this_process:
            who = "this very process, as by a background cell (`%agent stop`)"
        return RunBusyError(f"Run {self.id!r} is being worked on by {who}. Wait for it or stop it, then run again.")

    async def amend(self, entries: Callable[[State], list[Entry]], ttl: float) -> "RunRecorder":
        """Add to the run, or save a new one, without taking a step. `entries` sees the run as it is now."""
        tries = 1
        while True:
            current = await in_worker_thread(partial(RunRecorder.find, self.store, self.id)) or self.as_new()
            added = entries(current.state)
            try:
                if added or not current.is_stored:
                    async with current.claimed(ttl, holder=None):
                        await current.save(*added)
                return current
            except OvertakenError:
                if tries == CLAIM_TRIES:
                    raise
                tries += 1

    @asynccontextmanager
    async def claimed(self, ttl: float, holder: ClaimHolder | None) -> AsyncIterator[None]:
        """Be the run's one worker. However the block ends, what was added is saved and the claim released."""
        if self.status == "running":
            raise self.busy_error()
        self._claim = Claim(self.store, self.state.header, self._seen_claim)
        self._turn = asyncio.Lock()
        try:
            if not await self._claim.take(self._unsaved(), ttl, holder):
                raise OvertakenError(f"Another worker got to run {self.id!r} first. Run it again.")
            self.is_stored, self.status = True, "running"
            yield
        except BaseException as error:
            with suppress(NbfallbackError):  # The first error is the one that explains what happened.
                await self._release(error)
            raise
        await self._release(None)

    async def _release(self, error: BaseException | None) -> None:
        status = self._status_after(error)
        self.error = well_formed(keys.redact_known(str(error))) if status == "failed" else None
        self.status = "failed"  # It stays so if this last commit fails.
        released = self._claim.release(self._unsaved(status), error)
        async with _uncancelled(released):
            await self._committed(released)
            self.status = status

    def _status_after(self, error: BaseException | None) -> Status:
        action = self.state.next_action()
        records_are_lost = isinstance(error, JournalError | RunBusyError)
        if action in ("finish", "pause") and not records_are_lost:
            return "done" if action == "finish" else "paused"
        # Some calls have their answer, and others still wait for one.
        if isinstance(error, RunPausedError | None) and self.state.waiting:
            return "paused"
        return "failed" if isinstance(error, Exception) else "interrupted"

    def _unsaved(self, status: Status = "running") -> Change:
        """The records that the journal has not been handed yet. The caller must hand them over."""
        records, self._saved = self.state.records[self._saved :], len(self.state.records)
        return Change(records, self.state.progress(status, time.time(), self.error if status == "failed" else None))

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

        self._claim.append(self._unsaved()).add_done_callback(note)

    async def save(self, *entries: Entry) -> None:
        async with self._turn:
            if self._failure:
                raise self._failure
            for entry in entries:
                self.add(entry)
            commit = self._claim.append(self._unsaved()) if self._saved < len(self.state.records) else None
        if commit:
            await self._committed(commit)

    async def save_unless(self, intent: IntentEntry, find: Callable[[Connection], T | None]) -> T | None:
        """Save an intent, unless `find` finds something in the same transaction."""
        async with self._turn:
            if self._failure:
                raise self._failure
            unsaved = self._unsaved()
            record = self.state.draft(intent, time.time())
            with_intent = Change([record], replace(unsaved.progress, seq=record.seq, wrote=1))
            commit = self._claim.append_unless(unsaved, find, with_intent)
            async with _uncancelled(commit):  # The state has to learn whether the intent was saved.
                found = await self._committed(commit)
                if found is None:
                    self.state.apply(record)
                    self._saved += 1
                return found


@asynccontextmanager
async def _uncancelled(commit: "asyncio.Future[Any]") -> AsyncIterator[None]:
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
