"""What the inspector is looking at, with no widgets. Each `read_` method says whether anything changed.

The run that is open is always in the list, so that the two never tell of different runs.
"""

from dataclasses import replace
from typing import Any

from nbfallback.journal import Journal
from nbfallback.notebook.inspector.listing import BatchHeading, ListedRun, entries_of, families_of
from nbfallback.run import Run
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.session import current_session
from nbfallback.runner.view import RunView
from nbfallback.store.filters import RunFilter
from nbfallback.store.groups import family_size
from nbfallback.store.queries import ClaimRow, RunRow, count_runs, find_claims, find_runs
from nbfallback.store.records import SUPERSEDED
from nbfallback.store.summary import Summary, summarise

RUNS_ON_A_PAGE = 10
MOST_OWN_RUNS = 1000
"""A snapshot of one kernel's runs covers the latest so many."""


class InspectorState:
    def __init__(self, journal: Journal, wanted: RunFilter, run_id: str | None = None, journal_flag: str = "") -> None:
        self.journal, self.wanted = journal, wanted
        self.journal_flag = journal_flag
        """What a `%journal` line needs in order to reach this journal."""
        self.may_save_others = run_id is not None or bool(journal_flag)
        """Whether the user named a run or a journal, and so means the saved notebook to show what is in it."""
        self.summary = Summary([], [])

        self.page = 0
        self.rows: list[RunRow] = []
        self.matches = 0
        self.total = 0
        self.entries: list[BatchHeading | ListedRun] = []
        self._arranged: object = None

        self.run: RunView | None = None
        """The run that is open, as it was when it was last read."""
        self.row: RunRow | None = None
        self.claim: ClaimRow | None = None
        self.relatives = 0
        self.moved_from: str | None = None
        """The run that was open until it gave way to this one."""
        self.is_chosen = False
        """Until the user picks a run, the newest is open."""
        self._follower: Run | None = None
        self._step: int | None = None

        if run_id is not None:
            self.choose(journal[run_id].id)
        self.read_page()
        self.read_summary()

    def narrowed_to_own_runs(self) -> "InspectorState":
        """A copy that sees only what this kernel has made or replayed. A journal may hold other notebooks' prompts."""
        own = current_session().used_runs(self.journal.store)[-MOST_OWN_RUNS:]
        narrowed = InspectorState(self.journal, replace(self.wanted, run_ids=own), journal_flag=self.journal_flag)
        if self.run and self.is_chosen and self.run.id in own:
            narrowed.choose(self.run.id)
            narrowed.step = self.step
        return narrowed

    @property
    def steps(self) -> int:
        return len(self.run.state.steps) if self.run else 0

    @property
    def step(self) -> int:
        """The run is shown as far as this step. At the last one, it moves on as the run does."""
        return self.steps if self._step is None else min(self._step, self.steps)

    @step.setter
    def step(self, number: int) -> None:
        self._step = number if number < self.steps else None
        self.keep_run()

    def keep_run(self) -> None:
        """The user is working with the run that is open, so a newer one must not take its place."""
        self.is_chosen = self.run is not None

    def choose(self, run_id: str, moved_from: str | None = None) -> None:
        self._open(run_id)
        self.is_chosen, self.moved_from = self.run is not None, moved_from

    def filter(self, **changes: Any) -> None:
        """The run that is open stays so only if the user chose it and it is among the first that match."""
        self.wanted, self.page = replace(self.wanted, **changes), 0
        self._read_rows()
        if not (self.is_chosen and self.run and self.run.id in [row.run_id for row in self.rows]):
            self.is_chosen = False
            self._open(self.rows[0].run_id if self.rows else None)
        self._arrange()

    def filter_only(self, **filters: Any) -> None:
        self.wanted = RunFilter(run_ids=self.wanted.run_ids)
        self.filter(**filters)

    def turn_page(self, pages: int) -> None:
        self.keep_run()
        self.page += pages
        self.read_page()

    def read_page(self) -> bool:
        before = (self.entries, self.matches, self.total, self.relatives, self.row)
        self._read_rows()
        # A run that asks a question stays, because the user may be about to answer it.
        is_kept = self.is_chosen or (self.run is not None and bool(self.run.pending))
        if self.rows and not is_kept and (self.run is None or self.run.id != self.rows[0].run_id):
            self._open(self.rows[0].run_id)
        self.relatives = family_size(self.journal.store, self.run.id) - 1 if self.run else 0
        self._arrange()
        return before != (self.entries, self.matches, self.total, self.relatives, self.row)

    def read_run(self) -> bool:
        if self.run is None:
            return False
        if self._follower and self._follower.id != self.run.id:
            self.choose(self._follower.id, moved_from=self.run.id)
        elif self._look_up(self.run.id) != (self.row, self.claim):
            self._load(self.run.id)
            self._arrange()
        else:
            return False
        return True

    def read_summary(self) -> bool:
        before, self.summary = self.summary, summarise(self.journal.store, self.wanted.run_ids)
        return before != self.summary

    def _read_rows(self) -> None:
        store, unfiltered = self.journal.store, RunFilter(run_ids=self.wanted.run_ids)
        self.total = count_runs(store, unfiltered)
        self.matches = self.total if self.wanted == unfiltered else count_runs(store, self.wanted)
        self.page = max(min(self.page, (self.matches - 1) // RUNS_ON_A_PAGE), 0)
        self.rows = []
        if self.matches:
            offset = self.page * RUNS_ON_A_PAGE
            self.rows = find_runs(store, self.wanted, newest_first=True, limit=RUNS_ON_A_PAGE, offset=offset)

    def _arrange(self) -> None:
        rows = {row.run_id: row for row in self.rows}
        if self.row:  # It goes first if it is not on the page. If it is, the list says of it what its pane does.
            open_run = {self.row.run_id: self.row}
            rows = rows | open_run if self.row.run_id in rows else open_run | rows
        families = families_of(self.journal.store, list(rows.values()), self.wanted.run_ids)
        if self._arranged != (families, self.rows):
            self._arranged = (families, self.rows)
            self.entries = entries_of(self.journal.store, families, self.rows)

    def _open(self, run_id: str | None) -> None:
        self._step = self.moved_from = self._follower = None
        self._load(run_id)
        # Whoever opens a run that has already given way to a branch means to see that run.
        if self.run and self.row and self.row.stale != SUPERSEDED:
            self._follower = Run(self.run.recorder, self.run.config)
        self.relatives = family_size(self.journal.store, self.run.id) - 1 if self.run else 0
        self._arrange()

    def _look_up(self, run_id: str) -> tuple[RunRow | None, ClaimRow | None]:
        rows = find_runs(self.journal.store, RunFilter(run_ids=[run_id]))
        claims = find_claims(self.journal.store, run_id)
        # A heartbeat changes nothing that is shown.
        return (rows[0], claims[0]._replace(expires_at=None)) if rows and claims else (None, None)

    def _load(self, run_id: str | None) -> None:
        """The row is read before the records, so that a change in between is noticed next time."""
        store = self.journal.store
        self.row, self.claim = self._look_up(run_id) if run_id else (None, None)
        recorder = RunRecorder.find(store, self.row.run_id) if self.row else None
        if recorder:
            self.run = RunView(recorder, current_session().recall(store, recorder.state.header))
        else:  # It has been deleted.
            self.run = self.row = self.claim = None
            self.is_chosen = False
