"""The playground without its widgets: a simulator server, a journal of its own, and worker processes."""

import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Self

from nbfallback.errors import UsageError, require_number
from nbfallback.events import AttemptStarted, TextDelta
from nbfallback.journal import Journal
from nbfallback.notebook.playground import scenario
from nbfallback.notebook.playground.hints import next_hint
from nbfallback.notebook.playground.process import WorkerProcess
from nbfallback.notebook.playground.protocol import Job, Report
from nbfallback.notebook.playground.story import LESSONS, Story, Worker
from nbfallback.run import Run
from nbfallback.simulator import call, serve, simulate
from nbfallback.simulator.script import Scripted
from nbfallback.store.queries import ClaimRow, find_claims
from nbfallback.text import did_you_mean

PACE = 0.16
_STATES = {label: name for name, label in scenario.HEALTH.items()} | {name: name for name in scenario.HEALTH}


class Stage:
    """Every action waits until no worker is busy, unless it is given `wait=False`.

    Args:
        pace: Seconds between words. 0 suits a script.
    """

    def __init__(self, pace: float = PACE) -> None:
        require_number("pace", pace, 0)
        replies: list[Scripted] = [[text, call(name, **arguments)] for text, name, arguments in scenario.TOOL_STEPS]
        models = [
            simulate(*replies, scenario.ANSWER, name=name, pace=pace, latency=0.4 if pace else 0)
            for name in scenario.CANDIDATES
        ]
        self._folder = tempfile.TemporaryDirectory(prefix="nbfallback-playground-", ignore_cleanup_errors=True)
        self._server = serve(*models)
        self.journal = Journal(Path(self._folder.name, "journal.db"))
        """It is deleted when the playground is closed."""
        self.story = Story()
        self.changed = threading.Condition()
        """Held to read or change the story, and notified after each change."""
        self.changes = 0
        self.recorded: Run | None = None
        self.holder: ClaimRow | None = None
        """The current run and its claim, as `read_journal` last found them."""
        self.asked_at = 0.0
        self.first_output: float | None = None
        """Of the attempt under way, as `asked_at` is."""
        self._processes: dict[int, WorkerProcess] = {}
        self._spare: WorkerProcess | None = WorkerProcess(Path(self._folder.name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def is_closed(self) -> bool:
        return self._spare is None

    @property
    def requests(self) -> dict[str, int]:
        """How many requests each candidate has had, as the server counted them."""
        return {name: self._server.request_count(name) for name in scenario.CANDIDATES}

    @property
    def latencies(self) -> dict[str, float]:
        return {name: self._server[name].latency for name in scenario.CANDIDATES}

    @property
    def pin(self) -> str | None:
        return self.story.pin

    @property
    def workers(self) -> list[Worker]:
        return list(self.story.workers)

    @property
    def lessons(self) -> list[str]:
        """Those that have been seen."""
        return [title for lesson, title in LESSONS.items() if lesson in self.story.seen]

    @property
    def hint(self) -> str:
        with self.changed:
            return next_hint(self.story)

    def set(self, candidate: str, health: str | int | None = None, *, latency: float | None = None) -> None:
        """Change a candidate's health or its seconds to first output, also in the middle of an answer."""
        name = str(candidate).removeprefix("sim/")
        _require_one_of("candidate", name, scenario.CANDIDATES)
        if health is not None and str(health) not in _STATES:
            _require_one_of("health", str(health), tuple(scenario.HEALTH))
        with self.changed:
            state = None if health is None else _STATES[str(health)]
            self._server.set(name, state, latency=latency)
            self.changes += 1
            if state:
                self.story.set_health(name, state)

    def heal(self) -> None:
        """Make every candidate fine, and quick enough for the deadline."""
        for name, latency in self.latencies.items():
            self.set(name, "fine", latency=0.4 if latency >= scenario.DEADLINE else None)

    def run(self, *, hold_at: int | None = None, wait: bool = True) -> None:
        """Start a new run. With `hold_at`, its worker waits before that step until `resume` or `crash`."""
        self._start("run", hold_at, wait)

    def resume(self, *, hold_at: int | None = None, wait: bool = True) -> None:
        """Give the run to a new worker, or let one that is held go on."""
        self._start("resume", hold_at, wait)

    def second_worker(self, *, wait: bool = True) -> None:
        """Start another worker on the run that one is working on."""
        self._start("second_worker", None, wait)

    def crash(self) -> None:
        """Kill the process that holds the run."""
        with self.changed:
            self._require("crash")
            assert self.story.owner
            process = self._processes[self.story.owner.pid]
        process.kill()

    def wait(self) -> None:
        """Wait until every worker has ended or is held."""
        self._wait_for(lambda: all(each.state == "held" or not each.is_alive for each in self.story.workers))

    def read_journal(self) -> None:
        run_id = self.story.run_id
        found = find_claims(self.journal.store, run_id) if run_id and not self.is_closed else []
        if found and (holder := found[0]._replace(expires_at=None)) != self.holder:
            self.recorded, self.holder = self.journal[holder.run_id], holder

    def objection(self, action: str) -> str | None:
        """Why an action can't be taken now, if it can't."""
        story = self.story
        if self.is_closed:
            return "This playground is closed. Open a new one."
        if action == "heal":
            return None if story.broken or max(self.latencies.values()) >= scenario.DEADLINE else "Nothing is broken."
        if action in ("crash", "second_worker"):
            return None if story.owner else "No worker holds a run. Start one first, as with run(hold_at=2)."
        if action == "resume" and story.owner and story.owner.state == "held":
            return None
        if story.is_busy:
            return "A worker is still on the run. Let it finish, or crash() it."
        return "There is no run to resume. Start one with run()." if action == "resume" and not story.runs else None

    def close(self) -> None:
        """End the workers and the server, and delete the journal."""
        with self.changed:
            spare, self._spare = self._spare, None
            processes = list(self._processes.values())
        if spare:
            for process in (spare, *processes):
                process.kill()
            self._server.close()
            self.journal.store.driver.close()
            self._folder.cleanup()

    def _require(self, action: str) -> None:
        if objection := self.objection(action):
            raise UsageError(objection)

    def _start(self, action: str, hold_at: int | None, wait: bool) -> None:
        if hold_at is not None:
            require_number("hold_at", hold_at, 1, whole=True)
            hold_at = int(hold_at)
        with self.changed:
            self._require(action)
            self.changes += 1
            if action == "run":
                self.story.begin_run()
                self.recorded = self.holder = None
            if action == "resume" and (worker := self.story.owner):
                worker.state = "working"
                self._processes[worker.pid].proceed(hold_at)
            else:
                worker = self._hire(hold_at)
        if wait:
            self._wait_for(lambda: worker.state == "held" or not worker.is_alive)

    def _hire(self, hold_at: int | None) -> Worker:
        process, folder = self._spare, Path(self._folder.name)
        assert process
        if not process.is_alive:
            process.kill()
            process = WorkerProcess(folder)
        worker = self.story.hire(process.pid)
        self._processes[process.pid] = process
        job = Job(self.journal.name, self._server.url, str(self.story.run_id), hold_at)
        process.start(job, partial(self._hear, worker))
        self._spare = WorkerProcess(folder)
        return worker

    def _hear(self, worker: Worker, report: Report) -> None:
        with self.changed:
            if isinstance(report, AttemptStarted):
                self.asked_at, self.first_output = time.time(), None
            elif isinstance(report, TextDelta) and self.first_output is None:
                self.first_output = time.time() - self.asked_at
            self.story.hear(worker, report)
            self.changes += 1
            if not worker.is_alive:
                del self._processes[worker.pid]
            self.changed.notify_all()

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        with self.changed:
            while not self.changed.wait_for(condition, timeout=0.1):  # in slices, so that an interrupt gets in
                pass


def _require_one_of(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"There is no {what} {value!r}.{did_you_mean(value, choices)} Use: {', '.join(choices)}.")
