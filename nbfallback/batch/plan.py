"""From rows to runs: which rows share one, and what the journal already has of each.

The journal is asked about many runs at once, and an answer that needs no recheck is taken from its run's summary.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbfallback.batch.budget import Budget
from nbfallback.batch.outcome import Outcome
from nbfallback.batch.rows import Rows
from nbfallback.batch.shift import Terms
from nbfallback.errors import UsageError
from nbfallback.runner.identity import prompt_message, unnamed_id
from nbfallback.store.store import Store

CHUNK = 500
_SUMMARIES = """SELECT runs.run_id, status, updated_at, runs.cost, model, text, simulated, steps, last.outcome
    FROM runs LEFT JOIN records AS last ON last.run_id = runs.run_id AND last.key = 'step:' || steps || ':response'
    WHERE runs.run_id IN ({})"""
_BRANCHES = "SELECT cost, model FROM runs WHERE line <> run_id AND line IN ({})"
PENDING = Outcome("pending")


@dataclass(slots=True, eq=False)
class Job:
    """One run, and the rows that it answers. Its prompt is not kept, since a long template would multiply."""

    position: int
    """Of its first row."""
    duplicate: int = 0
    rows: int = 1
    outcome: Outcome = PENDING
    value: Any = None
    """The answer as the output type."""
    was_done: bool = False
    tried_at: float = 0.0


class Plan:
    def __init__(self, store: Store, rows: Rows, terms: Terms, budget: Budget) -> None:
        self._store, self._rows, self._terms, self._budget = store, rows, terms, budget
        effects = {tool.effect for tool in terms.config.tools.values()}
        self._reads, self._writes = "read" in effects, bool(effects - {"read"})
        self._by_id: dict[str, Job] = {}
        self._copies: Counter[str] = Counter()
        self.job_of_row: list[Job] = []

    def chunks(self) -> Iterator[list[Job]]:
        """Each chunk's new jobs, with what is known of them. Later rows may yet join a job."""
        for start in range(0, len(self._rows), CHUNK):
            jobs = [self._job(position) for position in range(start, min(start + CHUNK, len(self._rows)))]
            new = [job for position, job in enumerate(jobs, start) if job.position == position]
            self._look_up([job.outcome.run_id for job in new if job.outcome.run_id])
            yield new
        if self.job_of_row and not self._by_id:
            raise UsageError(f"No row has a prompt. In the first: {self.job_of_row[0].outcome.error}")

    def _job(self, position: int) -> Job:
        config, sample = self._terms.config, self._terms.sample
        try:
            message = prompt_message(self._rows.prompt(position))
        except UsageError as error:
            self.job_of_row.append(Job(position, outcome=Outcome("failed", error=str(error))))
            return self.job_of_row[-1]
        run_id, duplicate = unnamed_id(config, message, sample, 0), 0
        if self._writes and run_id in self._by_id:
            self._copies[run_id] = duplicate = self._copies[run_id] + 1
            run_id = unnamed_id(config, message, sample, duplicate)
        if job := self._by_id.get(run_id):
            job.rows += 1
        else:
            job = self._by_id[run_id] = Job(position, duplicate, outcome=Outcome("pending", run_id))
            if self._writes:
                self._terms.run_ids.add(run_id)
        self.job_of_row.append(job)
        return job

    def _look_up(self, ids: list[str]) -> None:
        if not ids:
            return
        marks = ", ".join("?" * len(ids))
        with self._store.driver.reading() as db:
            summaries = db.query(_SUMMARIES.format(marks), ids)
            branches = db.query(_BRANCHES.format(marks), ids) if self._reads else []
        for cost, model in branches:
            self._budget.add(cost, model)
        for run_id, status, updated_at, cost, model, text, simulated, steps, ending in summaries:
            self._budget.add(cost, model)
            job = self._by_id[run_id]
            job.was_done, job.tried_at = status == "done", updated_at
            # PostgreSQL keeps U+FFFD in a summary where the answer has NUL.
            if job.was_done and ending == "stop" and "\ufffd" not in text and not (self._reads and steps > 1):
                job.outcome = Outcome("done", run_id, cost, model, text, None, True, bool(simulated))
            else:
                job.outcome = Outcome("pending", run_id, cost)
