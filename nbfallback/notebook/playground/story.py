"""What happens on the board, in sentences, and what the learner has seen so far. No I/O and no clock.

A lesson is ticked only by what a worker reported. No sentence holds a time or a process id, so the same
script tells the same story.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nbfallback.errors import describe
from nbfallback.events import (
    AttemptEnded,
    AttemptStarted,
    Pinned,
    RetryScheduled,
    RunStarted,
    StepStarted,
    TextDelta,
    ToolEnded,
)
from nbfallback.fallback.policy import OUTAGES
from nbfallback.messages import Attempt
from nbfallback.notebook.playground.protocol import Ended, Held, Report
from nbfallback.notebook.playground.scenario import CANDIDATES, HEALTH, spec_of

Tone = Literal["plain", "good", "bad", "key"]
WorkerState = Literal["starting", "working", "held", "done", "refused", "failed", "killed"]
PRIMARY = spec_of(CANDIDATES[0])
LESSONS = {
    "fallback": "An outage falls back",
    "refused": "A second worker is refused",
    "replaced": "A dead worker is replaced",
    "pin": "The pin holds after healing",
    "auth": "A bad key does not fall back",
    "cut": "A cut answer does not switch",
}


class Beat(NamedTuple):
    who: str
    text: str
    tone: Tone = "plain"


@dataclass
class Worker:
    name: str
    pid: int
    state: WorkerState = "starting"
    step: int = 0
    asking: str | None = None
    """The model whose attempt is under way."""
    text: str = ""
    """What that model has said so far."""
    is_recorded: bool = False
    """The text is of a whole answer."""
    losers: set[str] = field(default_factory=set)

    @property
    def has_claim(self) -> bool:
        return self.state in ("working", "held")

    @property
    def is_alive(self) -> bool:
        return self.has_claim or self.state == "starting"


class Story:
    def __init__(self) -> None:
        self.health = dict.fromkeys(CANDIDATES, "fine")
        self.beats: list[Beat] = []
        self.seen: set[str] = set()
        self.runs = 0
        self.workers: list[Worker] = []
        """Those of the current run."""
        self.last_owner: Worker | None = None
        self.pin: str | None = None
        self._pin_was_shown = False

    @property
    def run_id(self) -> str | None:
        return f"teapot-{self.runs}" if self.runs else None

    @property
    def owner(self) -> Worker | None:
        return self.last_owner if self.last_owner and self.last_owner.has_claim else None

    @property
    def is_busy(self) -> bool:
        return any(worker.is_alive for worker in self.workers)

    @property
    def broken(self) -> list[str]:
        return [name for name, health in self.health.items() if health != "fine"]

    def begin_run(self) -> None:
        self.runs += 1
        self.workers, self.last_owner, self.pin, self._pin_was_shown = [], None, None, False

    def hire(self, pid: int) -> Worker:
        self.workers.append(Worker(f"Worker {len(self.workers) + 1}", pid))
        return self.workers[-1]

    def set_health(self, name: str, health: str) -> None:
        if health != self.health[name]:
            self.health[name] = health
            change = f"healed {spec_of(name)}" if health == "fine" else f"broke {spec_of(name)}: {HEALTH[health]}"
            self.beats.append(Beat("You", f"{change}."))

    def hear(self, worker: Worker, report: Report) -> None:
        match report:
            case RunStarted(replayed=True):
                self._tell(worker, f"found {self.run_id} finished, and replayed its answer with no request.", "key")
            case RunStarted():
                self._claimed(worker, report)
            case Held(step):
                worker.state = "held"
                self._tell(worker, f"waits before step {step}, and keeps its claim.")
            case StepStarted(step):
                worker.state, worker.step, worker.losers = "working", step, set()
            case AttemptStarted(model):
                self._asked(worker, model)
            case TextDelta(text):
                worker.text += text
            case AttemptEnded(attempt):
                self._answered(worker, attempt)
            case RetryScheduled():
                self._tell(worker, "waits a moment, then tries once more.")
            case Pinned(model):
                self.pin = model
                self._tell(worker, f"pinned the run to {model}. Later steps ask no other model.", "key")
            case ToolEnded(name=name):
                self._tell(worker, f"ran {name} and recorded its result.")
            case Ended():
                self._ended(worker, report)

    def _tell(self, worker: Worker, text: str, tone: Tone = "plain", lesson: str | None = None) -> None:
        self.beats.append(Beat(worker.name, text, tone))
        if lesson:
            self.seen.add(lesson)

    def _claimed(self, worker: Worker, started: RunStarted) -> None:
        before, self.last_owner, self.pin, worker.state = self.last_owner, worker, started.pin, "working"
        count = started.recorded_steps
        kept = {0: "No step was recorded yet.", 1: "Step 1 comes from the journal."}.get(
            count, f"{count} steps come from the journal."
        )
        if before is None:
            self._tell(worker, f"claimed the run {self.run_id}.")
        elif before.state == "killed":
            self._tell(worker, f"found {before.name} dead, and took the run over at once. {kept}", "key", "replaced")
        else:
            self._tell(worker, f"picked the run up where it failed. {kept}")

    def _asked(self, worker: Worker, model: str) -> None:
        worker.asking, worker.text, worker.is_recorded = model, "", False
        if self.pin == model != PRIMARY and CANDIDATES[0] not in self.broken and not self._pin_was_shown:
            self._pin_was_shown = True
            self._tell(worker, f"asked {model}, although {PRIMARY} is fine: the pin holds.", "key", "pin")

    def _answered(self, worker: Worker, attempt: Attempt) -> None:
        worker.asking, worker.is_recorded = None, attempt.outcome == "ok"
        if attempt.outcome != "ok":
            worker.losers.add(attempt.model)
            why = describe(attempt.outcome, attempt.http_status)
            self._tell(worker, f"got no {'whole ' * bool(worker.text)}answer from {attempt.model}: {why}.", "bad")
        elif worker.losers - {attempt.model}:
            self._tell(worker, f"fell back to {attempt.model}, which answered step {worker.step}.", "key", "fallback")
        else:
            self._tell(worker, f"got step {worker.step} from {attempt.model}.", "good")

    def _ended(self, worker: Worker, ended: Ended) -> None:
        had_claim, worker.state, worker.asking = worker.has_claim, ended.how, None
        if ended.how == "refused":
            self._tell(worker, "was refused with RunBusyError, before it sent any request.", "key", "refused")
        elif ended.how == "killed":
            self._tell(worker, "was killed. Only what it had recorded survives.", "bad")
        elif ended.how == "failed":
            self._tell(worker, *self._failure(worker, ended.why))
        elif had_claim:
            self._tell(worker, "finished the run and released its claim.", "good")

    def _failure(self, worker: Worker, why: str) -> tuple[str, Tone, str | None]:
        if why == "auth":
            return "stopped. Falling back would have hidden the bad key.", "key", "auth"
        if why not in OUTAGES:
            return f"failed: {why}", "bad", None
        if worker.text:
            return "stopped. Output had begun, and two models' text is never joined.", "key", "cut"
        if self.pin:
            return f"stopped. The run is pinned to {self.pin}, so no other model may step in.", "bad", None
        return "stopped. Every candidate is down.", "bad", None
