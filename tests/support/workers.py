"""Real worker processes, forked from a warm one so that a test can afford hundreds."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

from nbfallback import NbfallbackError

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.support.warm"])


class Worker:
    """Runs a module-level function in a process of its own."""

    def __init__(self, function, *arguments, **keywords):
        self._outcome, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_work, args=(theirs, function, arguments, keywords), daemon=False)
        self.process.start()
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()

    def outcome(self):
        """What it returned, the nbfallback error that it raised, or "killed"."""
        assert self._outcome.poll(90), "the worker hangs"
        try:
            outcome = self._outcome.recv()
        except EOFError:
            outcome = "killed"
        self.process.join()
        assert outcome != "killed" or self.process.exitcode == -signal.SIGKILL, "the worker crashed"
        return outcome

    def signal(self, number):
        os.kill(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()


def _work(pipe, function, arguments, keywords):
    try:
        pipe.send(function(*arguments, **keywords))
    except NbfallbackError as error:
        pipe.send(error)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def mark(path, line="x"):
    """An effect that outlives its process."""
    with open(path, "a") as file:
        print(line, file=file)
    return len(marks(path))


def marks(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
