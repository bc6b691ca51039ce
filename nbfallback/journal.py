"""The journal as users hold it: tables, runs, and keeping it in order."""

import os
from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbfallback.errors import JournalError, require_number
from nbfallback.run import Run
from nbfallback.runner.branches import latest_retry
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.session import current_session
from nbfallback.runner.transcript import conversation_table
from nbfallback.store import groups, queries, retention, summary, tables
from nbfallback.store.export import Imported, export_runs, import_runs
from nbfallback.store.filters import RunFilter, When
from nbfallback.store.sqlite import DEFAULT_FOLDER
from nbfallback.store.store import MEMORY, POSTGRES_SCHEMES, Store, locate, open_store
from nbfallback.text import nearest_file

if TYPE_CHECKING:
    from pandas import DataFrame


PathLike = str | os.PathLike[str]


class Journal:
    """A journal: a path, `":memory:"`, a PostgreSQL URL, or a run for the one that holds it.

    The default is NBFALLBACK_JOURNAL, or else `.nbfallback/journal.db` in the working folder. A notebook keeps
    the default that it first used. Opening a journal resumes nothing, and its file is made by the first write.
    """

    def __init__(self, where: "PathLike | Journal | Run | None" = None) -> None:
        if isinstance(where, Journal):
            self._store: Store = where.store
        elif isinstance(where, Run):
            self._store = where.recorder.store
        else:
            self._store = open_store(current_session().default_journal() if where is None else locate(where))
        self._address = self._store.address

    @property
    def store(self) -> Store:
        if self._address != MEMORY:  # The file may have been deleted since, or this process may have forked.
            self._store = open_store(self._address)
        return self._store

    @property
    def name(self) -> str:
        """Where it is, with no password."""
        return self._store.driver.name

    def __repr__(self) -> str:
        return f"Journal({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._address == MEMORY:
            raise JournalError("A journal in memory can't be shared with another process. Give it a path or a URL.")
        return Journal, (self._address,)

    def __getitem__(self, run_id: str) -> Run:
        recorder = RunRecorder.load(self._existing(), _id_of(run_id))
        if recorder.state.is_named and recorder.id == recorder.line:  # A name stands for the latest try.
            recorder = latest_retry(recorder)
        return Run(recorder, current_session().recall(recorder.store, recorder.state.header))

    def __contains__(self, run_id: object) -> bool:
        return queries.has_run(self.store, _id_of(run_id))

    __iter__ = None

    def exists(self) -> bool:
        return self.store.driver.exists()

    def close(self) -> None:
        """Let go of its connections and lock files, as before removing its folder. Using it again reopens them."""
        self._store.driver.close()

    def require(self) -> "Journal":
        """Raise if there is no such journal yet, as when its path was mistyped."""
        if not self.exists():
            near = "" if self._address.startswith(POSTGRES_SCHEMES) else nearest_file(Path(self._address))
            advice = near or " Check where it is, or run an agent with it first."
            raise JournalError(f"There is no journal at {self.name}.{advice}")
        return self

    def _existing(self) -> Store:
        """A journal that is not there yet reads as empty, unless its path looks like a mistake."""
        path = Path(self._address)
        is_given_path = not self._address.startswith(POSTGRES_SCHEMES) and path.parent.name != DEFAULT_FOLDER
        if is_given_path and not self.exists() and (nearest_file(path) or not path.parent.is_dir()):
            self.require()
        return self.store

    def _scope(self, run_id: str | Run | None) -> tuple[Store, str | None]:
        if run_id is not None and run_id not in self:
            RunRecorder.load(self._existing(), _id_of(run_id))  # This raises, and offers the nearest id.
        return self._existing(), None if run_id is None else _id_of(run_id)

    def runs(
        self,
        run_id: str | Run | None = None,
        *,
        status: str | None = None,
        model: str | None = None,
        search: str | None = None,
        tried: str | None = None,
        batch: str | None = None,
        since: When | None = None,
        until: When | None = None,
        related_to: str | Run | None = None,
        newest_first: bool = False,
        limit: int | None = None,
        offset: int = 0,
    ) -> "DataFrame":
        """A row a run, oldest first.

        Args:
            run_id: Only this run.
            status: `done`, `paused`, `failed`, `interrupted` or `running`. `paused` also finds the runs that stopped
                with a write in doubt, since they too wait for a decision.
            model: The spec of the model that answered, or that the run is pinned to.
            search: Plain text, in any letter case, to find in the id, prompt, answer or error.
            tried: The spec of a model that the run asked, whether or not it answered.
            batch: A batch's id or a part of its name, as `batches` lists them. `"none"` picks the runs of no batch.
            since: Only runs that began at this date or time or later, or that are no older than an age such as `"2h"`.
            until: Only runs that began before it. A time with no zone is local.
            related_to: This run, the one that it came from, and all of their branches, forks and follow-ups.
            newest_first: Turn the order round, before `limit` and `offset` apply.
            limit: At most this many rows.
            offset: Skip this many rows first.
        """
        require_number("limit", 0 if limit is None else limit, 0, whole=True)
        require_number("offset", offset, 0, whole=True)
        store, run_id = self._scope(run_id)
        run_ids = None if run_id is None else [run_id]
        wanted = RunFilter(status, model, search, tried, batch, since, until, self._scope(related_to)[1], run_ids)
        rows = queries.find_runs(store, wanted, newest_first, limit, offset)
        return tables.frame(queries.RunRow._fields, rows)

    def count(
        self,
        *,
        status: str | None = None,
        model: str | None = None,
        search: str | None = None,
        tried: str | None = None,
        batch: str | None = None,
        since: When | None = None,
        until: When | None = None,
        related_to: str | Run | None = None,
    ) -> int:
        """How many rows `runs` has with these filters."""
        store, related_to = self._scope(related_to)
        return queries.count_runs(store, RunFilter(status, model, search, tried, batch, since, until, related_to))

    def batches(self) -> "DataFrame":
        """A row a batch, oldest first: its id, its name, how many runs it has, and when it began."""
        return tables.frame(groups.BatchRow._fields, groups.find_batches(self._existing())[::-1])

    def summary(self) -> "DataFrame":
        """A row a candidate: how its attempts went, how long its answers took, and what it cost."""
        return tables.frame(summary.ModelSummary._fields, summary.summarise(self._existing()).candidates)

    def outcomes(self) -> "DataFrame":
        """How many attempts of each candidate ended in each way."""
        return tables.frame(summary.OutcomeCount._fields, summary.summarise(self._existing()).outcomes)

    def claims(self, run_id: str | Run | None = None) -> "DataFrame":
        """Who holds each claimed run, and whether that process lives. A run that is named has a row even if free."""
        return tables.frame(queries.ClaimRow._fields, queries.find_claims(*self._scope(run_id)))

    def attempts(self, run_id: str | Run | None = None) -> "DataFrame":
        """A row for each try of each candidate. What a branch inherited is not listed again."""
        return tables.attempts(*self._scope(run_id))

    def tool_calls(self, run_id: str | Run | None = None) -> "DataFrame":
        return tables.tool_calls(*self._scope(run_id))

    def records(self, run_id: str | Run | None = None) -> "DataFrame":
        """Everything, as it was written. `key` is `<run>:<key>`, and `body` is JSON."""
        return tables.records(*self._scope(run_id))

    def messages(self, run_id: str | Run) -> "DataFrame":
        """A run's conversation, with the earlier turns of a follow-up."""
        return conversation_table(RunRecorder.load(self._existing(), _id_of(run_id)))

    def sql(self, query: str, parameters: Sequence[Any] = ()) -> "DataFrame":
        """A read-only query over `runs`, `records`, `attempts` and `tool_calls`, with `?` for parameters."""
        return tables.sql(self._existing(), query, parameters)

    def size(self) -> int:
        """Bytes that it takes up."""
        return self._existing().driver.size()

    def export(self, path: PathLike, runs: str | Run | Iterable[str | Run] | None = None) -> int:
        """Write JSON Lines: all runs, or these and whatever they need to replay. Returns how many."""
        run_ids = None if runs is None else self._ids(runs)
        return export_runs(self._existing(), Path(os.path.expanduser(path)), run_ids)

    def import_(self, path: PathLike) -> Imported:
        """Add an export's runs: all of them or none. It changes no local run, and is harmless to repeat."""
        return import_runs(self.store, Path(os.path.expanduser(path)))

    def delete(self, runs: str | Run | Iterable[str | Run], *, force: bool = False) -> list[str]:
        """Delete runs with their branches and follow-ups, and return the ids.

        `force` is needed for a run that is live or waits for a decision, and for a follow-up that wrote. A deleted
        run's writes are forgotten, so running its cell again repeats them.
        """
        return retention.delete_runs(self._existing(), self._ids(runs), force)

    def prune(self, older_than: timedelta | str, *, include_writes: bool = False, dry_run: bool = False) -> list[str]:
        """Delete the runs that have not changed for a time such as `"30d"`, and return their ids.

        It keeps runs that are live or wait for a decision, those that a kept run needs, and, unless
        `include_writes`, those that wrote: their records are what keeps a write from being repeated.
        """
        return retention.prune_runs(self._existing(), older_than, include_writes, dry_run)

    def _ids(self, runs: str | Run | Iterable[str | Run]) -> list[str]:
        ids = [_id_of(run) for run in ([runs] if isinstance(runs, str | Run) else runs)]
        for run_id in ids:
            self._scope(run_id)
        return ids


def _id_of(run: object) -> str:
    if isinstance(run, Run):
        return run.id
    return str(run) if str(run).isprintable() else ascii(run)
