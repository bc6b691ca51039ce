"""From rows to runs: which rows share a run, and what the journal already has of each.

The journal is asked about many runs at once, and an answer that needs no recheck is taken from its run's summary.
"""

import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from nbfallback.batch.executor import BatchConfig, RowOutcome
from nbfallback.batch.rows import Rows
from nbfallback.errors import UsageError
from nbfallback.messages import CostTotal
from nbfallback.runner.identity import unnamed_id
from nbfallback.runner.reuse import Wanted, reusable_lines
from nbfallback.runner.view import PARTIAL_PROMPT
from nbfallback.store.answers import RunSummary, summaries_of_lines
from nbfallback.store.records import key_of_prompt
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
    prompt_key: str = ""
    summary: RunSummary | None = None
    """When the batch began: of its line's first run, or of a later one that has a whole answer."""


class Plan:
    def __init__(self, store: Store, rows: Rows, config: BatchConfig, spent: CostTotal) -> None:
        """`spent` gets what the rows have cost before, so that `max_cost` survives a resume."""
        self._store, self._rows, self._config, self._spent = store, rows, config, spent
        self._copies: Counter[str] = Counter()
        self.jobs: dict[str, Job] = {}
        """By the id of each one's first run."""
        self.job_of_row: list[Job] = []
        self.lines: set[str] = set()
        """The first runs of the jobs, and those that they reuse from another chain."""
        self.shared_opening: str | None = None
        """The text with which all the prompts so far start, which a provider can cache."""

    def chunks(self) -> Iterator[list[Job]]:
        """Each chunk's new jobs, with what is known of them. Later rows may yet join a job."""
        size = CHUNK_OF_FILES if self._rows.reads_files else CHUNK
        for start in range(0, len(self._rows), size):
            jobs = [self._job(position) for position in range(start, min(start + size, len(self._rows)))]
            self.job_of_row += jobs
            new = [job for position, job in enumerate(jobs, start) if job.position == position]
            by_line = {job.outcome.run_id: job for job in new if job.outcome.run_id}
            self._look_up(by_line)
            self._look_up(self._reusable([job for job in by_line.values() if not (job.summary and job.summary.steps)]))
            yield new
        if self.job_of_row and not self.jobs:
            raise UsageError(f"No row has a prompt. In the first: {self.job_of_row[0].outcome.error}")

    def _job(self, position: int) -> Job:
        agent, sample = self._config.agent, self._config.sample
        try:
            message = self._rows.message(position)
        except UsageError as error:
            return Job(position, outcome=RowOutcome("failed", error=str(error)))
        if self.shared_opening is None:
            self.shared_opening = message.text
        elif not message.text.startswith(self.shared_opening):
            self.shared_opening = commonprefix([self.shared_opening, message.text])  # noqa: RUF071 (no paths)
        duplicate: int | str = 0 if agent.options.replay else uuid.uuid4().hex
        run_id = unnamed_id(agent.digest, message, sample, duplicate)
        if run_id in self.jobs and agent.has_effects:  # Each of two equal rows is owed its own effect.
            self._copies[run_id] += 1
            duplicate = self._copies[run_id]
            run_id = unnamed_id(agent.digest, message, sample, duplicate)
        if run_id in self.jobs:
            self.jobs[run_id].rows += 1
        else:
            self.jobs[run_id] = Job(
                position,
                duplicate,
                outcome=RowOutcome("pending", run_id),
                is_partial=is_partial(message.text),
                prompt_key=key_of_prompt(message, agent.system, history=agent.history),
            )
        return self.jobs[run_id]

    def _reusable(self, jobs: list[Job]) -> dict[str, Job]:
        wanted = [Wanted(job.prompt_key, self._config.sample, job.duplicate) for job in jobs]
        lines = reusable_lines(self._store, self._config.agent, wanted)
        return {line: job for line, job in zip(lines, jobs, strict=True) if line}

    def _look_up(self, by_line: dict[str, Job]) -> None:
        if not by_line:
            return
        self.lines.update(by_line)
        with self._store.driver.reading() as db:
            summaries = summaries_of_lines(db, by_line)
        for run in summaries:
            job = by_line[run.line]
            self._spent.add(run.cost, run.model)
            if run.run_id == run.line:
                self._take_in(run, job)
                continue
            # Another run of the line may have taken the first one's place, which only its records can show.
            job.outcome = RowOutcome("pending", job.outcome.run_id, job.outcome.cost)
            if run.finish_reason == "stop" and (run.text or "").strip():
                job.summary = run

    def _take_in(self, run: RunSummary, job: Job) -> None:
        job.summary, job.was_done, job.tried_at = run, run.status == "done", run.updated_at
        may_have_called_tools = bool(self._config.agent.tools) and run.steps > 1
        may_be_redone = self._config.redo and run.model != self._config.agent.chain.labels[0]
        text = run.text or ""
        # PostgreSQL keeps U+FFFD in a summary where the answer has NUL, so such an answer is read from its record.
        is_plain_answer = run.finish_reason == "stop" and bool(text.strip()) and "\ufffd" not in text
        if job.was_done and is_plain_answer and not (may_have_called_tools or may_be_redone):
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
