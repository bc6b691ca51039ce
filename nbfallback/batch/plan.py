"""From rows to runs: each row's prompt, which rows share a run, and what the journal already has of each.

A row is known by its prompt, so its text depends on its own values alone: never on its position, on the other
rows, or on the dtype that they force on its column. The journal is asked about many runs at once, and an answer that
needs no recheck is taken from its run's summary.
"""

import re
import uuid
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Self

import numpy as np
import pandas as pd

from nbfallback.batch.executor import BatchConfig, RowOutcome
from nbfallback.errors import UsageError
from nbfallback.messages import CostTotal
from nbfallback.prompts import Template, prompt_message
from nbfallback.runner.identity import unnamed_id
from nbfallback.runner.view import PARTIAL_PROMPT
from nbfallback.store.queries import RunSummary, summaries_of_lines
from nbfallback.store.store import Store
from nbfallback.text import clip, first_few
from nbfallback.values import is_partial

_BRACED = re.compile(r"(?<!\{)\{([^{}\n]{1,200})\}")


class _Missing:
    """Stands for None, NaN, NaT and NA alike, and for any part or format of them."""

    def __getattr__(self, name: str) -> Self:
        return self

    def __getitem__(self, key: object) -> Self:
        return self

    def __str__(self) -> str:
        return "(missing)"

    def __format__(self, spec: str) -> str:
        return str(self)


MISSING = _Missing()


class Rows:
    """A frame's values as they were when the batch began. A name is a column, an index level or a variable."""

    def __init__(self, frame: Any, template: str, variables: Mapping[str, Any] | None = None) -> None:
        if isinstance(frame, pd.Series):
            frame = frame.to_frame()
        if not isinstance(frame, pd.DataFrame):
            raise UsageError(f"A batch runs over a pandas DataFrame, not a {type(frame).__name__}. Make one of it.")
        if not isinstance(variables, Mapping | None):
            raise UsageError(f"variables is a dict of names and values, not a {type(variables).__name__}.")
        self.index = frame.index
        self.notes: list[str] = []
        """What the user should know, such as that a table in the prompt was abridged."""
        positions = _positions(frame)
        parsed = Template(template, positions)
        self._columns = {name: _cells(frame, name, positions[name]) for name in parsed.names if name in positions}
        self.outline: tuple[str, ...] = ()
        """The template and what its variables hold: all that the rows have in common."""
        if frame.shape == (0, 0):  # This is what `DataFrame([])` gives, and it has no names to check.
            return
        blanks = dict.fromkeys(positions, MISSING)
        scope = ChainMap[str, Any](blanks, variables or {})  # type: ignore[arg-type]
        listing = first_few([f"{{{clip(name, 40)}}}" for name in positions], most=12)
        try:
            self._template = parsed.partial(scope, self._columns, self.notes.append)
        except UsageError as error:
            raise UsageError(f"{error}\nThe columns are {listing}.") from None
        self.outline = template, self._template.render(blanks)
        _refuse_near_misses(template, [name for name in positions if not name.isidentifier()])
        if not self._columns:
            raise UsageError(
                f"The prompt names no column, so every row would ask the same. Put one in: {listing}. "
                "In Python, write it as a plain string, not an f-string."
            )

    def __len__(self) -> int:
        return len(self.index)

    def prompt(self, position: int) -> str:
        return self._template.render({name: cells[position] for name, cells in self._columns.items()})


def _positions(frame: pd.DataFrame) -> dict[str, list[int]]:
    """Where each name is found: a column's position, or an index level's, counted from the end."""
    columns: dict[str, list[int]] = defaultdict(list)
    for position, label in enumerate(frame.columns):
        columns[str(label)].append(position)
    for level, name in enumerate(frame.index.names, -frame.index.nlevels):
        if name is not None:
            columns.setdefault(str(name), [level])
    return dict(columns)


def _cells(frame: pd.DataFrame, name: str, positions: list[int]) -> list[Any]:
    if len(positions) > 1:
        raise UsageError(f"{len(positions)} columns are called {name!r}, so {{{name}}} is ambiguous. Rename one.")
    [at] = positions
    column = frame.iloc[:, at] if at >= 0 else frame.index.get_level_values(at)
    cells = zip(column.tolist(), column.isna().tolist(), strict=True)
    return [MISSING if missing else _as_entered(cell) for cell, missing in cells]


def _as_entered(cell: Any) -> Any:
    """Undo upcasting: 3 becomes 3.0 beside a missing value, and a float32 0.1 becomes 0.10000000149011612."""
    if not isinstance(cell, float | np.floating):
        return cell
    number = float(cell)
    if number.is_integer() and abs(number) < 2**64:
        return int(number)
    widened = len(repr(number)) > 15 and abs(number) < 2**127 and float(np.float32(number)) == number
    return float(str(np.float32(number))) if widened else number


def _refuse_near_misses(template: str, names: list[str]) -> None:
    """A misspelt `{unit price}` is no placeholder at all, so every row would be sent the misspelling."""
    spellings = {name.lower(): name for name in names}
    for inside in _BRACED.findall(template)[:200] if names else ():
        name = inside.partition(":")[0]
        if inside in names or name in names or name.isidentifier() or name.lstrip()[:1] in "\"'":
            continue
        if near := get_close_matches(name.lower(), spellings, n=1, cutoff=0.8):
            raise UsageError(
                f"The prompt has {{{inside}}}, but there is no such column. Did you mean {{{spellings[near[0]]}}}?"
            )


CHUNK = 500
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
        for start in range(0, len(self._rows), CHUNK):
            jobs = [self._job(position) for position in range(start, min(start + CHUNK, len(self._rows)))]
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
            prompt = self._rows.prompt(position)
            message = prompt_message(prompt)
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
            self.jobs[run_id] = Job(position, duplicate, outcome=outcome, is_partial=is_partial(prompt))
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
