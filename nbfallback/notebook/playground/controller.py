"""The playground without its widgets: a simulator server, a journal of its own, and worker processes."""

import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import Self

from nbfallback.errors import UsageError, require_number
from nbfallback.journal import Journal
from nbfallback.notebook.playground.log import HEALTH, LESSONS, EventLog, Worker
from nbfallback.notebook.playground.worker import (
    ANSWER,
    CANDIDATES,
    LAST_STEP,
    NEXT_STEP,
    TOOL_STEPS,
    Job,
    Report,
    WorkerProcess,
)
from nbfallback.runner.view import RunView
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
        self._pace = pace
        self._folder = tempfile.TemporaryDirectory(prefix="nbfallback-playground-", ignore_cleanup_errors=True)
        self._server = serve(*models)
        self.journal = Journal(Path(self._folder.name, "journal.db"))
        """It is deleted when the playground is closed."""
        self.log = EventLog()
        self.changed = threading.Condition()
        """Held to read or change the log, and notified after each change."""
        self.changes = 0
        self.recorded: RunView | None = None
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

    @property
    def is_streaming(self) -> bool:
        """Whether words are arriving. They are not during a stall in the middle of an answer."""
        return bool(self.log.live.text) and time.monotonic() < self.log.last_output_at + self._pace + 1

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
            if latency is not None:
                self.log.set_latency(name, latency)
            if health is not None:
                self.log.set_health(name, health)

    def heal(self) -> None:
        """Make every candidate fine, and quick enough for the deadline."""
        for name in CANDIDATES:
            self.set(name, "fine", latency=_LATENCY if name in self.log.too_slow else None)

    def run(self, *, hold_at: int | None = None, wait: bool = True) -> None:
        """Start a new run. With `hold_at`, its worker waits before that step until `step`, `resume` or `crash`."""
        self._start("run", hold_at, wait)

    def resume(self, *, hold_at: int | None = None, wait: bool = True) -> None:
        """Give the run to a new worker, or let one that is held go on."""
        self._start("resume", hold_at, wait)

    def hold(self, *, wait: bool = True) -> None:
        """Have the worker finish its step, and then wait with its claim."""
        with self.changed:
            self._require("hold")
            worker = self.log.owner or self.log.workers[-1]
            self._hold_at(worker, NEXT_STEP)
            self.log.you(f"asked {worker.name} to wait after this step.")
        if wait:
            self._wait_for(worker)

    def step(self, *, wait: bool = True) -> None:
        """Take one step and hold: of the run that is held or has stopped, or else of a new run."""
        with self.changed:
            self._require("step")
            self.read_journal()
            if self.recorded and self.recorded.status != "done":
                held_at = self.log.owner.hold_at if self.log.owner else None
                worker = self._begin("resume", (held_at or self.recorded.state.answered + 1) + 1)
            else:
                worker = self._begin("run", hold_at=2)
        if wait:
            self._wait_for(worker)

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
        if self.log.run_id and self.journal.exists():
            claims = find_claims(self.journal.store, self.log.run_id)
            if claims:  # there is none until the worker has recorded the run
                self.recorded, self.claim = self.journal[self.log.run_id].snapshot(), claims[0]

    def objection(self, action: str) -> str | None:
        """Why an action can't be taken now, if it can't."""
        log = self.log
        if self.is_closed:
            return "This playground is closed. Open a new one."
        if action == "heal":
            return None if log.broken else "Nothing is broken."
        if action == "hold":
            return self._objection_to_holding()
        if action in ("crash", "second_worker"):
            return None if log.owner else "No worker holds a run. Start one first, as with run(hold_at=2)."
        if action == "resume" and not log.run_id:
            return "There is no run to resume. Start one with run()."
        if action in ("resume", "step") and log.owner and log.owner.state == "held":
            return None
        return "A worker is still on the run. Let it finish, or crash() it." if log.is_busy else None

    def _objection_to_holding(self) -> str | None:
        worker = self.log.owner or next((each for each in self.log.workers if each.is_alive), None)
        if worker is None:
            return "No worker is on a run. Start one first."
        if worker.state == "held" or worker.hold_at in (NEXT_STEP, self.log.live.step + 1):
            return f"{worker.name} is waiting already, or is about to."
        return "The run is on its last step." if self.log.live.step == LAST_STEP else None

    def close(self) -> None:
        """End the workers and the server, and delete the journal."""
        with self.changed:
            spare, self._spare = self._spare, None
            processes = list(self._processes.values())
        if spare:
            for process in (spare, *processes):
                process.kill()
            with self.changed:
                self.read_journal()  # The last word on the claim, for the board that is left behind.
                self.changes += 1
            self._server.close()
            with self.changed:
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
            worker = self._begin(action, hold_at)
        if wait:
            self._wait_for(worker)

    def _begin(self, action: str, hold_at: int | None) -> Worker:
        self.changes += 1
        if action == "run":
            self.log.begin_run()
            self.recorded = self.claim = None
        if action == "resume" and (worker := self.log.owner):
            worker.state = "working"
            self._hold_at(worker, hold_at)
            return worker
        return self._start_worker(hold_at)

    def _hold_at(self, worker: Worker, step: int | None) -> None:
        self.changes += 1
        worker.hold_at = step
        self._processes[worker.pid].hold_at(step)

    def _start_worker(self, hold_at: int | None) -> Worker:
        process = self._spare
        assert process
        if not process.is_alive:
            process.kill()  # to close its pipes
            process = WorkerProcess(self._folder.name)
        worker = Worker(f"Worker {len(self.log.workers) + 1}", process.pid, hold_at=hold_at)
        self.log.workers.append(worker)
        self._processes[process.pid] = process
        job = Job(
            journal=self.journal.name, server=self._server.url, run_id=self.log.run_id, pace=self._pace, hold_at=hold_at
        )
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
