"""What the inspector is looking at, with no widgets. Each `read_` method says whether anything changed."""

from dataclasses import replace

from nbfallback.errors import UsageError
from nbfallback.journal import Journal
from nbfallback.run import Run
from nbfallback.runner.session import current_session
from nbfallback.store.filters import RunFilter
from nbfallback.store.queries import ClaimRow, RunRow, count_runs, find_claims, find_runs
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
        self.page = 0
        self.rows: list[RunRow] = []
        self.matches = 0
        self.total = 0
        self.summary = Summary([], [])
        self.run: Run | None = journal[run_id] if run_id is not None else None
        self.claim: ClaimRow | None = None
        self.is_chosen = run_id is not None
        """Until the user picks a run, the newest is shown."""
        self._step: int | None = None
        self.read_page()
        self.read_run()
        self.read_summary()

    def narrowed_to_own_runs(self) -> "InspectorState":
        """A copy that sees only what this kernel has made or replayed. A journal may hold other notebooks' prompts."""
        own = current_session().used_runs(self.journal.store)[-MOST_OWN_RUNS:]
        chosen = self.run.id if self.run and self.is_chosen and self.run.id in own else None
        narrowed = InspectorState(self.journal, replace(self.wanted, run_ids=own), chosen, self.journal_flag)
        if chosen:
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
        self.is_chosen = True

    def choose(self, run_id: str) -> None:
        self.run, self._step, self.is_chosen = self.journal[run_id], None, True
        self.read_run()

    def read_page(self) -> bool:
        store, before = self.journal.store, (self.rows, self.matches, self.total)
        unfiltered = RunFilter(run_ids=self.wanted.run_ids)
        self.total = count_runs(store, unfiltered)
        self.matches = self.total if self.wanted == unfiltered else count_runs(store, self.wanted)
        self.page = max(min(self.page, (self.matches - 1) // RUNS_ON_A_PAGE), 0)
        self.rows = []
        if self.matches:
            offset = self.page * RUNS_ON_A_PAGE
            self.rows = find_runs(store, self.wanted, newest_first=True, limit=RUNS_ON_A_PAGE, offset=offset)
        return before != (self.rows, self.matches, self.total)

    def read_run(self) -> bool:
        """The records are read again only if the run's row has changed."""
        run_id = self.run.id if self.run else None
        # A run that asks a question stays, or a click meant for it could answer a newer run's question.
        is_asking = self.run is not None and bool(self.run.pending)
        if self.rows and not self.is_chosen and not is_asking:
            run_id = self.rows[0].run_id
        if run_id is None:
            return False
        found = find_claims(self.journal.store, run_id)
        claim = found[0]._replace(expires_at=None) if found else None  # a heartbeat changes nothing that is shown
        if self.run and claim and claim == self.claim and claim.seq == len(self.run.state.records):
            return False
        try:
            self.run, self.claim = self.journal[run_id], claim
        except UsageError:  # it has been deleted
            self.run, self.claim, self.is_chosen = None, None, False
        return True

    def read_summary(self) -> bool:
        before, self.summary = self.summary, summarise(self.journal.store, self.wanted.run_ids)
        return before != self.summary
