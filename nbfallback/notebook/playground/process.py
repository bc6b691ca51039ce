"""The board's end of a worker process."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import msgspec

from nbfallback.notebook.playground.protocol import Ended, Job, Report, decode_report


class WorkerProcess:
    """Started ahead of its job, so that its imports are done by the time a button is pressed."""

    def __init__(self, folder: Path) -> None:
        # Our own settings are left out: replay-only mode, for one, would stop every run.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NBFALLBACK_")}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        self._errors = TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "nbfallback.notebook.playground.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            cwd=folder,
            env=environment,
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
        self._say(msgspec.json.encode(job))

    def proceed(self, hold_at: int | None) -> None:
        self._say(msgspec.json.encode(hold_at))

    def kill(self) -> None:
        """SIGKILL: it gets no chance to tidy up. Returns once its last report has been handled."""
        self._killed = True
        self._process.kill()
        if self._reader:
            self._reader.join()
        else:
            self._reap()

    def _say(self, line: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # it has died, which the reader reports
            os.write(self._process.stdin.fileno(), line + b"\n")

    def _read(self, on_report: Callable[[Report], None]) -> None:
        assert self._process.stdout
        ending = None
        for line in self._process.stdout:
            if not line.endswith(b"\n"):
                break
            if isinstance(report := decode_report(line), Ended):
                ending = report
            else:
                on_report(report)
        last_words = self._reap()
        signalled = self._killed or self._process.returncode < 0
        on_report(ending or (Ended("killed") if signalled else Ended("failed", last_words)))

    def _reap(self) -> str:
        self._process.wait()
        with self._process, self._errors:
            self._errors.seek(0)
            return self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
