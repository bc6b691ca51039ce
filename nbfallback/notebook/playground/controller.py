"""The playground without its widgets: a simulator server, a journal of its own, and worker processes."""

import tempfile
import threading
from functools import partial
from pathlib import Path
from typing import Self

from nbfallback.errors import UsageError, require_number
from nbfallback.journal import Journal
from nbfallback.notebook.playground.log import HEALTH, LESSONS, EventLog, Worker
from nbfallback.notebook.playground.worker import ANSWER, CANDIDATES, DEADLINE, TOOL_STEPS, Job, Report, WorkerProcess
from nbfallback.run import Run
from nbfallback.simulator import call, serve, simulate
from nbfallback.simulator.script import Scripted
from nbfallback.store.queries import ClaimRow, find_claims
from nbfallback.text import did_you_mean

PACE = 0.16
_LATENCY = 0.4
_HEALTH_BY_LABEL = {label: health for health, label in HEALTH.items()}


class Controller:
    """Every action waits until its worker has ended or is held, unless it is given `wait=False`."""

    def __init__(self, pace: float) -> None:
        require_number("pace", pace, 0)
        replies: list[Scripted] = [[text, call(name, **arguments)] for text, name, arguments in TOOL_STEPS]
        latency = _LATENCY if pace else 0
        models = [simulate(*replies, ANSWER, name=name, pace=pace, latency=latency) for name in CANDIDATES]
        self._folder = tempfile.TemporaryDirectory(prefix="nbfallback-playground-", ignore_cleanup_errors=True)
        self._server = serve(*models)
        self.journal = Journal(Path(self._folder.name, "journal.db"))
        """It is deleted when the playground is closed."""
        self.log = EventLog()
        self.changed = threading.Condition()
        """Held to read or change the log, and notified after each change."""
        self.changes = 0
        self.recorded: Run | None = None
        self.claim: ClaimRow | None = None
        """The current run and its claim, as `read_journal` last found them."""
        self._processes: dict[int, WorkerProcess] = {}
        self._spare: WorkerProcess | None = WorkerProcess(self._folder.name)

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
        return {name: self._server.request_count(name) for name in CANDIDATES}

    @property
    def latencies(self) -> dict[str, float]:
        return {name: self._server[name].latency for name in CANDIDATES}

    @property
    def pin(self) -> str | None:
        return self.log.live.pin

    @property
    def workers(self) -> list[Worker]:
        return list(self.log.workers)

    @property
    def lessons(self) -> list[str]:
        """Those that have been seen."""
        return [title for lesson, title in LESSONS.items() if lesson in self.log.seen]

    @property
    def hint(self) -> str:
        with self.changed:
            return self.log.hint()

    def set(self, candidate: str, health: str | int | None = None, *, latency: float | None = None) -> None:
        """Change a candidate's health or its seconds to first output, also in the middle of an answer."""
        name = str(candidate).removeprefix("sim/")
        _require_one_of("candidate", name, CANDIDATES)
        if health is not None:
            health = _HEALTH_BY_LABEL.get(str(health), str(health))
            _require_one_of("health", health, tuple(HEALTH))
        with self.changed:
            self._server.set(name, health, latency=latency)
            self.changes += 1
            if health is not None:
                self.log.set_health(name, health)

    def heal(self) -> None:
        """Make every candidate fine, and quick enough for the deadline."""
        for name, latency in self.latencies.items():
            self.set(name, "fine", latency=_LATENCY if latency >= DEADLINE else None)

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
            assert self.log.owner
            process = self._processes[self.log.owner.pid]
        process.kill()

    def read_journal(self) -> None:
        if self.log.run_id and not self.is_closed:
            claims = find_claims(self.journal.store, self.log.run_id)
            if claims:  # there is none until the worker has recorded the run
                self.recorded, self.claim = self.journal[self.log.run_id], claims[0]

    def objection(self, action: str) -> str | None:
        """Why an action can't be taken now, if it can't."""
        log = self.log
        if self.is_closed:
            return "This playground is closed. Open a new one."
        if action == "heal":
            is_too_slow = max(self.latencies.values()) >= DEADLINE
            return None if log.broken or is_too_slow else "Nothing is broken."
        if action in ("crash", "second_worker"):
            return None if log.owner else "No worker holds a run. Start one first, as with run(hold_at=2)."
        if action == "resume" and not log.run_id:
            return "There is no run to resume. Start one with run()."
        if action == "resume" and log.owner and log.owner.state == "held":
            return None
        return "A worker is still on the run. Let it finish, or crash() it." if log.is_busy else None

    def close(self) -> None:
        """End the workers and the server, and delete the journal."""
        with self.changed:
            spare, self._spare = self._spare, None
            processes = list(self._processes.values())
        if spare:
            for process in (spare, *processes):
                process.kill()
            self._server.close()
            self.journal.close()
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
                self.log.begin_run()
                self.recorded = self.claim = None
            if action == "resume" and self.log.owner:
                worker = self.log.owner
                worker.state = "working"
                self._processes[worker.pid].proceed(hold_at)
            else:
                worker = self._start_worker(hold_at)
        if wait:
            self._wait_for(worker)

    def _start_worker(self, hold_at: int | None) -> Worker:
        process = self._spare
        assert process
        if not process.is_alive:
            process.kill()  # to close its pipes
            process = WorkerProcess(self._folder.name)
        worker = Worker(f"Worker {len(self.log.workers) + 1}", process.pid)
        self.log.workers.append(worker)
        self._processes[process.pid] = process
        job = Job(journal=self.journal.name, server=self._server.url, run_id=self.log.run_id, hold_at=hold_at)
        process.start(job, partial(self._on_report, worker))
        self._spare = WorkerProcess(self._folder.name)
        return worker

    def _on_report(self, worker: Worker, report: Report) -> None:
        with self.changed:
            self.log.add(worker, report)
            self.changes += 1
            if not worker.is_alive:
                del self._processes[worker.pid]
            self.changed.notify_all()

    def _wait_for(self, worker: Worker) -> None:
        with self.changed:
            while worker.state in ("starting", "working"):
                self.changed.wait(timeout=0.1)  # in slices, so that an interrupt gets in


def _require_one_of(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"There is no {what} {value!r}.{did_you_mean(value, choices)} Use: {', '.join(choices)}.")
