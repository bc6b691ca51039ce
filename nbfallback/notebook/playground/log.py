"""What happens on the board, in sentences, which lessons the learner has seen, and what to try next.

A lesson is ticked only by what a worker reported. No sentence holds a time or a process id, so the same
script always gives the same log.
"""

import time
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec.structs import replace

from nbfallback import events
from nbfallback.errors import describe
from nbfallback.fallback.policy import OUTAGES
from nbfallback.messages import Attempt
from nbfallback.notebook.live import LiveState
from nbfallback.notebook.playground.worker import CANDIDATES, DEADLINE, Ended, Held, Report
from nbfallback.render.style import AMBER, GREEN, GREY, RED, Mark

PRIMARY = f"sim/{CANDIDATES[0]}"
HEALTH = {
    "fine": "fine",
    "429": "429 rate limit",
    "503": "503 unavailable",
    "401": "401 bad key",
    "stall": "stall",
    "overloaded": "error inside a 200",
    "midstream": "cut mid-answer",
}
"""The simulator's name for each, and the board's."""
LESSONS = {
    "fallback": "An outage falls back",
    "refused": "A second worker is refused",
    "replaced": "A dead worker is replaced",
    "pin": "The pin holds after healing",
    "auth": "A bad key does not fall back",
    "cut": "A cut answer does not switch",
}
_HEALTH_FOR_LESSON = {"auth": ("401",), "cut": ("midstream",)}
_FALLS_BACK = ("429", "503", "stall", "overloaded")
_PLAIN = Mark("·", "plain", GREY)
_GOOD = Mark("✓", "good", GREEN)
_BAD = Mark("✕", "bad", RED)
_KEY = Mark("◆", "key", AMBER)


class LogLine(NamedTuple):
    who: str
    text: str
    mark: Mark = _PLAIN


@dataclass
class Worker:
    name: str
    pid: int
    state: Literal["starting", "working", "held", "done", "refused", "failed", "killed"] = "starting"
    hold_at: int | None = None
    """The step before which it waits, or is going to."""

    @property
    def has_claim(self) -> bool:
        return self.state in ("working", "held")

    @property
    def is_alive(self) -> bool:
        return self.has_claim or self.state == "starting"


class EventLog:
    def __init__(self) -> None:
        self.health = dict.fromkeys(CANDIDATES, "fine")
        self.too_slow: set[str] = set()
        """The candidates whose latency is past the deadline."""
        self.lines: list[LogLine] = []
        self.seen: set[str] = set()
        self._runs = 0
        self.run_id = ""
        self._forget_run()

    def _forget_run(self) -> None:
        self.live = LiveState()
        """It gets the events of all the run's workers."""
        self.workers: list[Worker] = []
        self.last_owner: Worker | None = None
        self.text_is_recorded = False
        self.last_output_at = 0.0
        self._failed_in_step: set[str] = set()
        self._pin_was_shown = False

    @property
    def owner(self) -> Worker | None:
        return self.last_owner if self.last_owner and self.last_owner.has_claim else None

    @property
    def is_busy(self) -> bool:
        return any(worker.is_alive for worker in self.workers)

    @property
    def broken(self) -> list[str]:
        return [name for name, health in self.health.items() if health != "fine" or name in self.too_slow]

    def begin_run(self) -> None:
        self._runs += 1
        self.run_id = f"teapot-{self._runs}"
        self._forget_run()

    def set_health(self, name: str, health: str) -> None:
        if health != self.health[name]:
            self.health[name] = health
            if health != "fine":
                self.you(f"broke sim/{name}: {HEALTH[health]}.")
            else:
                self.you(f"healed sim/{name}{', but it is still too slow' if name in self.too_slow else ''}.")

    def set_latency(self, name: str, seconds: float) -> None:
        if seconds >= DEADLINE and name not in self.too_slow:
            self.too_slow.add(name)
            self.you(f"slowed sim/{name} past the deadline.")
        elif seconds < DEADLINE and name in self.too_slow:
            self.too_slow.remove(name)
            self.you(f"made sim/{name} quick enough again.")

    def condition(self, name: str) -> str:
        is_only_slow = self.health[name] == "fine" and name in self.too_slow
        return "too slow" if is_only_slow else HEALTH[self.health[name]]

    def you(self, text: str) -> None:
        self.lines.append(LogLine("You", text))

    def add(self, worker: Worker, report: Report) -> None:
        match report:
            case Held(step):
                worker.state, worker.hold_at = "held", step
                self._write(worker, f"waits before step {step}, and keeps its claim.")
            case Ended():
                self._worker_ended(worker, report)
            case events.AttemptEnded(attempt):
                # The timeline leaves out the error's text, which the log puts more plainly.
                self.live.add(events.AttemptEnded(replace(attempt, error=None)))
                self._attempt_ended(worker, attempt)
            case _:
                if isinstance(report, events.RunStarted):
                    self.live.text = []  # it was the previous worker's
                elif isinstance(report, events.Delta):
                    self.last_output_at = time.monotonic()
                self.live.add(report)
                self._describe(worker, report)

    def _describe(self, worker: Worker, event: events.Event) -> None:
        match event:
            case events.RunStarted(replayed=True):
                self._write(worker, f"found {self.run_id} finished, and replayed its answer with no request.", _KEY)
            case events.RunStarted():
                self._claimed(worker, event.recorded_steps)
            case events.StepStarted():
                worker.state = "working"
                self._failed_in_step = set()
            case events.AttemptStarted(model):
                self._attempt_started(worker, model)
            case events.RetryScheduled():
                self._write(worker, "waits a moment, then tries once more.")
            case events.Pinned(model):
                self._write(worker, f"pinned the run to {model}. Later steps ask no other model.", _KEY)
            case events.ToolEnded(name=name):
                self._write(worker, f"ran {name} and recorded its result.")

    def _write(self, worker: Worker, text: str, mark: Mark = _PLAIN) -> None:
        self.lines.append(LogLine(worker.name, text, mark))

    def _teach(self, lesson: str, worker: Worker, text: str) -> None:
        self.seen.add(lesson)
        self._write(worker, text, _KEY)

    def _claimed(self, worker: Worker, recorded_steps: int) -> None:
        previous, self.last_owner = self.last_owner, worker
        worker.state = "working"
        special_cases = {0: "No step was recorded yet.", 1: "Step 1 comes from the journal."}
        kept = special_cases.get(recorded_steps, f"{recorded_steps} steps come from the journal.")
        if previous is None:
            self._write(worker, f"claimed the run {self.run_id}.")
        elif previous.state == "killed":
            self._teach("replaced", worker, f"found {previous.name} dead, and took the run over at once. {kept}")
        else:
            self._write(worker, f"picked the run up where it failed. {kept}")

    def _attempt_started(self, worker: Worker, model: str) -> None:
        self.text_is_recorded = False
        is_pinned_fallback = model == self.live.pin and model != PRIMARY
        if is_pinned_fallback and CANDIDATES[0] not in self.broken and not self._pin_was_shown:
            self._pin_was_shown = True
            self._teach("pin", worker, f"asked {model}, although {PRIMARY} is fine: the pin holds.")

    def _attempt_ended(self, worker: Worker, attempt: Attempt) -> None:
        self.text_is_recorded = attempt.outcome == "ok"
        if attempt.outcome != "ok":
            self._failed_in_step.add(attempt.model)
            missing = "whole answer" if self.live.text else "answer"
            why = describe(attempt.outcome, attempt.http_status)
            self._write(worker, f"got no {missing} from {attempt.model}: {why}.", _BAD)
        elif self._failed_in_step - {attempt.model}:
            self._teach("fallback", worker, f"fell back to {attempt.model}, which answered step {self.live.step}.")
        else:
            self._write(worker, f"got step {self.live.step} from {attempt.model}.", _GOOD)

    def _worker_ended(self, worker: Worker, ended: Ended) -> None:
        had_claim = worker.has_claim
        worker.state = ended.how
        if had_claim:
            self.live.open_attempts.clear()  # a killed worker reports no end to its attempt
        if ended.how == "refused":
            self._teach("refused", worker, "was refused with RunBusyError, before it sent any request.")
        elif ended.how == "killed":
            self._write(worker, "was killed. Only what it had recorded survives.", _BAD)
        elif ended.how == "failed":
            self._failed(worker, ended.why)
        elif had_claim:
            self._write(worker, "finished the run and released its claim.", _GOOD)

    def _failed(self, worker: Worker, why: str) -> None:
        if why == "auth":
            self._teach("auth", worker, "stopped. Falling back would have hidden the bad key.")
        elif why not in OUTAGES:
            self._write(worker, f"failed: {why}", _BAD)
        elif self.live.text:
            self._teach("cut", worker, "stopped. Output had begun, and two models' text is never joined.")
        elif self.live.pin:
            self._write(worker, f"stopped. The run is pinned to {self.live.pin}, so no other model may step in.", _BAD)
        else:
            self._write(worker, "stopped. Every candidate is down.", _BAD)

    def hint(self) -> str:
        """What to try next: always something that the board allows now, on the way to a lesson not yet seen."""
        if self.is_busy:
            return self._hint_while_busy()
        ending = self.last_owner.state if self.last_owner else None
        if ending == "killed" and self.broken and self.live.pin:
            return "Press Heal, then Resume. Which model will the new worker ask?"
        if ending == "killed":
            return "Press Resume. How much of the work will the new worker repeat?"
        if ending == "failed":
            buttons = "Heal, then Resume" if self.broken else "Resume"
            return f"Press {buttons}. A failure is never kept as the answer."
        unseen = [lesson for lesson in LESSONS if lesson not in self.seen]
        if not unseen:
            return (
                "You have seen it all. Now break the pinned model between steps, or raise a latency past the deadline."
            )
        suitable = _HEALTH_FOR_LESSON.get(unseen[0], _FALLS_BACK)
        if self.health[CANDIDATES[0]] in suitable:
            return "Press Run, or Step to go one step at a time. Which model will answer, if any?"
        return f"Set {PRIMARY} to “{HEALTH[suitable[0]]}”, then press Run or Step."

    def _hint_while_busy(self) -> str:
        if self.owner is None or (self.live.pin is None and self.owner.state != "held"):
            return "Watch the timeline. The first model to give a whole answer is pinned."
        if "refused" not in self.seen:
            return "Press Start a second worker. Can two work on one run?"
        if "replaced" not in self.seen:
            return f"Press Crash to kill {self.owner.name} in the middle of its work."
        if "pin" not in self.seen and self.live.pin != PRIMARY and self.broken:
            return f"Press Heal. Will the next step go back to {PRIMARY}?"
        if self.owner.state == "held":
            return f"Press Step to let {self.owner.name} take one step, or Resume to let it finish."
        return "Let it finish, and watch which model's request count goes up."
