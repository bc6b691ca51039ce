"""A worker process: the job that it does with an ordinary `Agent`, and the kernel's handle on it.

The two exchange lines of JSON. The worker reads a `Job`, and writes a `Report` for each event. The kernel holds the
other end of its input, which therefore ends however the kernel dies. The worker then deletes the board's folder and
exits.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from queue import SimpleQueue
from tempfile import TemporaryFile
from typing import Any, Literal, get_args

import msgspec

from nbfallback.agent import Agent
from nbfallback.errors import ModelError, NbfallbackError, RunBusyError
from nbfallback.events import Event, StepStarted
from nbfallback.messages import Value
from nbfallback.providers.registry import resolve_model
from nbfallback.tools.functions import tool

CANDIDATES = ("primary", "backup", "reserve")
DEADLINE = 4.0
"""Seconds that a worker waits for a candidate's first output, or for a word that is overdue."""
NEXT_STEP = 0
"""As a `hold_at`, whichever step comes next."""
PROMPT = "The teapot in order 1042 arrived broken. Please put it right."
TOOL_STEPS: list[tuple[str, str, dict[str, Any]]] = [
    (
        "I am sorry to hear that. Let me look up the order first, to see exactly what was in the parcel, "
        "when it was delivered, and where a replacement would have to go.",
        "look_up_order",
        {"order": 1042},
    ),
    (
        "It was the blue teapot, delivered on Monday, so it is well within the guarantee. Before I promise "
        "anything, I will check whether the warehouse still has that same one on the shelf.",
        "check_stock",
        {"item": "blue teapot"},
    ),
    (
        "Good news: there are three left. I will send one to the same address today, free of charge, and "
        "ask the warehouse to pack it with rather more care than the last.",
        "send_replacement",
        {"order": 1042},
    ),
]
LAST_STEP = len(TOOL_STEPS) + 1
ANSWER = (
    "A new blue teapot is on its way as parcel 7731, and should reach you by Thursday. There is no need to "
    "return the broken one. I am sorry for the trouble, and I hope the next pot of tea makes up for it."
)


@tool(effect="read")
def look_up_order(order: int) -> str:
    """What an order held, and when it arrived."""
    return f"Order {order}: one blue teapot, delivered on Monday"


@tool(effect="read")
def check_stock(item: str) -> str:
    """How many of an item are left."""
    return f"{item}: 3 in stock"


@tool(effect="idempotent")
def send_replacement(order: int) -> str:
    """Send an order again, free of charge."""
    return f"Parcel 7731 replaces order {order}"


class Job(Value, frozen=True):
    """The first line that a worker reads. Each later line is a new `hold_at`, which may let a held worker go on."""

    journal: str
    server: str
    run_id: str
    pace: float
    hold_at: int | None = None


class Held(Value, frozen=True):
    """The worker waits before this step, and keeps its claim."""

    step: int


class Ended(Value, frozen=True):
    how: Literal["done", "refused", "failed", "killed"]
    why: str = ""
    """The kind of a model's error, or else the error's message."""


Report = Event | Held | Ended
_REPORT_TYPES = {kind.__name__: kind for kind in get_args(Report)}


class WorkerProcess:
    """Started ahead of its job, so that its imports are done by the time a button is pressed."""

    def __init__(self, folder: str) -> None:
        # Our own settings are left out: replay-only mode, for one, would stop every run.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NBFALLBACK_")}
        environment["PYTHONPATH"] = os.pathsep.join(path for path in sys.path if path)
        self._stderr = TemporaryFile()  # noqa: SIM115
        # It runs as a script, since `-m` would import this package, and with it IPython and the widgets.
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            cwd=folder,
            env=environment,
            start_new_session=True,  # or Jupyter would kill it with the kernel, before it could delete the folder
        )
        self.pid = self._process.pid
        self._killed = False
        self._reader: threading.Thread | None = None

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def start(self, job: Job, on_report: Callable[[Report], None]) -> None:
        """`on_report` is called from a thread. The last report is an `Ended`, once the process is gone."""
        self._reader = threading.Thread(target=self._read, args=[on_report], name="nbfallback-worker", daemon=True)
        self._reader.start()
        self._send(job)

    def hold_at(self, step: int | None) -> None:
        self._send(step)

    def kill(self) -> None:
        """SIGKILL: it gets no chance to tidy up. Returns once its last report has been handled."""
        self._killed = True
        self._process.kill()
        if self._reader:
            self._reader.join()
        else:
            self._wait_and_close()

    def _send(self, message: Job | int | None) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # it has died, which the reader reports
            os.write(self._process.stdin.fileno(), msgspec.json.encode(message) + b"\n")

    def _read(self, on_report: Callable[[Report], None]) -> None:
        assert self._process.stdout
        ending = None
        for line in self._process.stdout:
            if not line.endswith(b"\n"):  # it was killed while it wrote this one
                break
            kind, fields = msgspec.json.decode(line)
            report = msgspec.convert(fields, _REPORT_TYPES[kind])
            if isinstance(report, Ended):
                ending = report
            else:
                on_report(report)
        last_error = self._wait_and_close()
        if ending is None:
            was_killed = self._killed or self._process.returncode < 0
            ending = Ended("killed") if was_killed else Ended("failed", last_error)
        on_report(ending)

    def _wait_and_close(self) -> str:
        """Returns the last line of the worker's standard error."""
        self._process.wait()
        with self._process, self._stderr:
            self._stderr.seek(0)
            return self._stderr.read().decode(errors="replace").strip().rpartition("\n")[2]


class _ServedModel:
    """A real HTTP client for one of the board's models, which is marked as simulated."""

    simulated = True

    def __init__(self, name: str, job: Job) -> None:
        self.spec = f"sim/{name}"
        self.stream = resolve_model(
            f"openai-chat/{name}",
            base_url=f"{job.server}/v1",
            api_key="simulated-key",
            prices={"input": 0, "output": 0},
            first_output_timeout=DEADLINE,
            idle_timeout=DEADLINE + job.pace,
        ).stream


def _report(report: Report) -> None:
    sys.stdout.buffer.write(msgspec.json.encode((type(report).__name__, report)) + b"\n")
    sys.stdout.buffer.flush()


def _read_input(inbox: SimpleQueue[bytes]) -> None:
    # It opens a file of its own, because `sys.stdin` can't be closed at exit while a thread reads it.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as lines:
        for line in lines:
            inbox.put(line)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    os._exit(0)


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Windows, interrupting a cell signals the kernel's children
    inbox: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read_input, args=[inbox], daemon=True).start()
    for module in ("filelock", "pydantic", "nbfallback.providers.http", "nbfallback.providers.wire.openai_chat"):
        import_module(module)  # a run would import these late, and now there is time to spare
    job = msgspec.json.decode(inbox.get(), type=Job)
    hold_at = job.hold_at

    def on_event(event: Event) -> None:
        nonlocal hold_at
        if isinstance(event, StepStarted):
            while not inbox.empty():
                hold_at = msgspec.json.decode(inbox.get())
            if hold_at in (event.step, NEXT_STEP):
                _report(Held(event.step))
                while (hold_at := msgspec.json.decode(inbox.get())) == NEXT_STEP:
                    pass  # It was asked to wait just as it began to.
        _report(event)

    try:
        models = [_ServedModel(name, job) for name in CANDIDATES]
        agent = Agent(models, tools=[look_up_order, check_stock, send_replacement], journal=job.journal, retries=1)
        agent.run(PROMPT, run_id=job.run_id, on_event=on_event)
    except RunBusyError:
        _report(Ended("refused"))
    except NbfallbackError as error:
        _report(Ended("failed", error.kind if isinstance(error, ModelError) else str(error)))
    else:
        _report(Ended("done"))


if __name__ == "__main__":
    _main()
