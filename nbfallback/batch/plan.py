"""From rows to runs: which rows share a run, and what the journal already has of each.

The journal is asked about many runs at once, and an answer that needs no recheck is taken from its run's summary.
"""

import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbfallback.batch.executor import BatchConfig, RowOutcome
from nbfallback.batch.rows import Rows as Rows
from nbfallback.errors import UsageError
from nbfallback.messages import CostTotal
from nbfallback.runner.identity import unnamed_id
from nbfallback.runner.view import PARTIAL_PROMPT
from nbfallback.store.queries import RunSummary, summaries_of_lines
from nbfallback.store.store import Store
from nbfallback.values import is_partial

CHUNK, CHUNK_OF_FILES = 500, 25
PENDING = RowOutcome("pending")


@dataclass(slots=True, eq=False)
class Job:
    """One run, and the rows that it answers. Its prompt is not kept, since a long template would multiply."""

    position: int
    """Of its first row."""
    duplicate: int | str = 0
    rows: int = 1
    outcome: RowOutcome = PENDING
    value: Any = None
    """The answer as the output type."""
    is_partial: bool = False
    was_done: bool = False
    tried_at: float = 0.0


class Plan:
    def __init__(self, store: Store, rows: Rows, config: BatchConfig, spent: CostTotal) -> None:
        """`spent` gets what the rows have cost before, so that `max_cost` survives a resume."""
        self._store, self._rows, self._config, self._spent = store, rows, config, spent
        self._copies: Counter[str] = Counter()
        self.jobs: dict[str, Job] = {}
        """By the id of each one's first run."""
        self.job_of_row: list[Job] = []

    def chunks(self) -> Iterator[list[Job]]:
        """Each chunk's new jobs, with what is known of them. Later rows may yet join a job."""
        size = CHUNK_OF_FILES if self._rows.reads_files else CHUNK
        for start in range(0, len(self._rows), size):
            jobs = [self._job(position) for position in range(start, min(start + size, len(self._rows)))]
            self.job_of_row += jobs
            new = [job for position, job in enumerate(jobs, start) if job.position == position]
            if lines := [job.outcome.run_id for job in new if job.outcome.run_id]:
                for summary in summaries_of_lines(self._store, lines):
                    self._take_in(summary)
            yield new
        if self.job_of_row and not self.jobs:
            raise UsageError(f"No row has a prompt. In the first: {self.job_of_row[0].outcome.error}")

    def _job(self, position: int) -> Job:
        agent, sample = self._config.agent, self._config.sample
        try:
            message = self._rows.message(position)
        except UsageError as error:
            return Job(position, outcome=RowOutcome("failed", error=str(error)))
        duplicate: int | str = 0 if agent.options.replay else uuid.uuid4().hex
        run_id = unnamed_id(agent, message, sample, duplicate)
        if run_id in self.jobs and agent.has_effects:  # Each of two equal rows is owed its own effect.
            self._copies[run_id] += 1
            duplicate = self._copies[run_id]
            run_id = unnamed_id(agent, message, sample, duplicate)
        if run_id in self.jobs:
            self.jobs[run_id].rows += 1
        else:
            outcome = RowOutcome("pending", run_id)
            self.jobs[run_id] = Job(position, duplicate, outcome=outcome, is_partial=is_partial(message.text))
        return self.jobs[run_id]

    def _take_in(self, run: RunSummary) -> None:
        self._spent.add(run.cost, run.model)
        if run.run_id != run.line:
            return
        job = self.jobs[run.run_id]
        job.was_done, job.tried_at = run.status == "done", run.updated_at
        may_have_called_tools = bool(self._config.agent.tools) and run.steps > 1
        # PostgreSQL keeps U+FFFD in a summary where the answer has NUL, so such an answer is read from its record.
        is_plain_answer = run.finish_reason == "stop" and run.text is not None and "\ufffd" not in run.text
        if job.was_done and is_plain_answer and not may_have_called_tools:
            job.outcome = RowOutcome(
                "done",
                run_id=run.run_id,
                cost=run.cost,
                model=run.model,
                text=run.text,
                error=PARTIAL_PROMPT if job.is_partial else None,
                replayed=True,
                simulated=bool(run.simulated),
            )
        else:
            job.outcome = RowOutcome("pending", run.run_id, run.cost)
