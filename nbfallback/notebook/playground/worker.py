"""A worker process: it loads everything, waits for one job, runs it with an ordinary `Agent`, and exits.

It ends when its input does, and the kernel holds the other end, so it never outlives the kernel.
"""

import os
import signal
import sys
import threading
from importlib import import_module
from queue import SimpleQueue

import msgspec

from nbfallback.agent import Agent
from nbfallback.errors import ModelError, NbfallbackError, RunBusyError
from nbfallback.events import Event, StepStarted
from nbfallback.notebook.playground import scenario
from nbfallback.notebook.playground.protocol import Ended, Held, Job, Report, encode_report
from nbfallback.providers.registry import resolve_model
from nbfallback.tools.functions import Tool, tool


def _send(report: Report) -> None:
    sys.stdout.buffer.write(encode_report(report))
    sys.stdout.buffer.flush()


def _listen(inbox: SimpleQueue[bytes]) -> None:
    # A file of its own: `sys.stdin` can't be closed at exit while a thread reads it.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as lines:
        for line in lines:
            inbox.put(line)
    os._exit(0)


class _Served:
    """A real HTTP client for one of the board's models, which owns up to being simulated."""

    simulated = True

    def __init__(self, name: str, server: str) -> None:
        self.spec = scenario.spec_of(name)
        self.stream = resolve_model(
            f"openai-chat/{name}",
            base_url=f"{server}/v1",
            api_key="simulated-key",
            prices={"input": 0, "output": 0},
            first_output_timeout=scenario.DEADLINE,
        ).stream


def _agent(job: Job) -> Agent:
    tools: list[Tool[..., str]] = [
        tool(scenario.look_up_order, effect="read"),
        tool(scenario.check_stock, effect="read"),
        tool(scenario.send_replacement, effect="idempotent"),
    ]
    models = [_Served(name, job.server) for name in scenario.CANDIDATES]
    return Agent(models, tools=tools, journal=job.journal, retries=1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # interrupting a cell signals the kernel's whole process group
    inbox: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=[inbox], daemon=True).start()
    for module in ("filelock", "pydantic", "nbfallback.providers.http", "nbfallback.providers.wire.openai_chat"):
        import_module(module)  # a run would load these late; here there is time to spare before it
    job = msgspec.json.decode(inbox.get(), type=Job)
    hold_at = job.hold_at

    def on_event(event: Event) -> None:
        nonlocal hold_at
        if isinstance(event, StepStarted) and event.step == hold_at:
            _send(Held(event.step))
            hold_at = msgspec.json.decode(inbox.get())
        _send(event)

    try:
        _agent(job).run(scenario.PROMPT, run_id=job.run_id, on_event=on_event)
    except RunBusyError:
        _send(Ended("refused"))
    except NbfallbackError as error:
        _send(Ended("failed", error.kind if isinstance(error, ModelError) else str(error)))
    else:
        _send(Ended("done"))


if __name__ == "__main__":
    main()
