"""A made-up tea shop for lessons 3 to 5: an agent that replaces a broken teapot, and a process that runs it.

The job has four steps. The model calls look_up_order, then check_stock, then send_replacement, and then answers.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from nbfallback import Agent, Journal, Run, RunBusyError, RunPausedError, tool
from nbfallback.events import AttemptEnded, Event
from nbfallback.simulator import call, simulate


def new_order() -> int:
    """A number that has no run yet, so that a cell can be tried again from the beginning."""
    return 1001 + Journal().count()


def parcels(order: int) -> int:
    """How many teapots have really been sent. The warehouse keeps its own list, which outlives any process."""
    return _warehouse_list().read_text().split().count(str(order)) if _warehouse_list().exists() else 0


def _warehouse_list() -> Path:
    return Path(Journal().name).with_name("parcels.txt")


class Shop:
    """The agent for one order.

    Args:
        primary: The health of the first model: "ok", or a fault such as "429".
        hang_in: A tool that does its work and then hangs, which gives you time to kill a worker.
    """

    def __init__(self, order: int, primary: str = "ok", hang_in: str = "") -> None:
        self.order, self.hang_in = order, hang_in
        script = [
            call("look_up_order", order=order),
            call("check_stock", item="blue teapot"),
            call("send_replacement", order=order),
            "A new blue teapot is on its way: {send_replacement}.",
        ]
        self.primary, self.backup = simulate(*script, name="primary"), simulate(*script, name="backup")
        self.primary.set(primary)
        tools = [
            tool(self.look_up_order, effect="read"),
            tool(self.check_stock, effect="read"),
            tool(self.send_replacement, effect="write"),
        ]
        self.agent = Agent([self.primary, self.backup], tools=tools, retries=0)

    def run(self, **options: Any) -> Run:
        """Start the order's run, go on with it or replay it: the journal decides which."""
        prompt = f"The teapot in order {self.order} arrived broken."
        return self.agent.run(prompt, run_id=f"order-{self.order}", **options)

    def look_up_order(self, order: int) -> str:
        """What an order held."""
        return self._finish("look_up_order", "one blue teapot")

    def check_stock(self, item: str) -> str:
        """How many of an item are left."""
        return self._finish("check_stock", "3 in stock")

    def send_replacement(self, order: int) -> str:
        """Send an order again, free of charge."""
        with _warehouse_list().open("a") as file:
            print(order, file=file)
        return self._finish("send_replacement", f"parcel P{order}")

    def _finish(self, name: str, result: str) -> str:
        print(f"ran {name}")
        if name == self.hang_in:
            print(f"hanging in {name}")
            if not sys.stdin.readline():  # the notebook is gone, so nobody will ever release this worker
                os._exit(1)
        return result


class Worker:
    """`Shop(...).run()` in a Python process of its own. It shares nothing with the notebook but files.

    Its `state` is working, hanging, finished, refused, paused or killed.
    """

    STATES = ("hanging", "finished", "refused", "paused")

    def __init__(self, order: int, primary: str = "ok", hang_in: str = "") -> None:
        self.state = "working"
        self.killed_at: float | None = None
        self._process = subprocess.Popen(
            [sys.executable, "-u", __file__, str(order), primary, hang_in],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def watch(self, quietly: bool = False) -> None:
        """Print what it does, until it hangs or ends."""
        while self.state == "working":
            line = self._process.stdout.readline()
            if not line:
                raise RuntimeError("The worker ended without saying why. Run the notebook again from the top.")
            if not quietly:
                print(f"worker: {line}", end="")
            self.state = next((state for state in self.STATES if line.startswith(state)), "working")
        if self.state != "hanging":
            self._process.wait()

    def release(self, quietly: bool = False) -> None:
        """Let it go on, if it is hanging."""
        if self.state == "hanging":
            print(file=self._process.stdin, flush=True)
            self.state = "working"
            self.watch(quietly)

    def kill(self) -> None:
        """End it with no chance to tidy up: SIGKILL, or TerminateProcess on Windows."""
        if self.state in ("working", "hanging"):
            self._process.kill()
            self._process.communicate()
            self.state, self.killed_at = "killed", time.time()


def _report(event: Event) -> None:
    if isinstance(event, AttemptEnded):
        print(f"asked {event.attempt.model}: {event.attempt.outcome}")


if __name__ == "__main__":
    order, primary, hang_in = sys.argv[1:]
    try:
        print(f"finished: {Shop(int(order), primary, hang_in).run(on_event=_report).text}")
    except RunBusyError:
        print("refused with RunBusyError")
    except RunPausedError:
        print("paused with RunPausedError")
