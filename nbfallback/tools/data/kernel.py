"""A scratch kernel, as its run sees it. Every method but `close` blocks, and is for a worker thread.

It is two processes. `supervisor` runs none of the model's code, and so is always free to end `interpreter`, which does.
Each message in either direction is a pickle.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nbfallback.errors import ToolError
from nbfallback.providers import keys
from nbfallback.tools.data import Limits, supervisor
from nbfallback.tools.data.variables import Variables, pickle_into
from nbfallback.values import Content

COPY_SECONDS = 600.0
"""For starting, and for copying the variables in or out. That does not count against the code's own limit."""
_INHERITED = """APPDATA COMSPEC CONDA_PREFIX CUDA_VISIBLE_DEVICES DYLD_LIBRARY_PATH HOME LANG LC_ALL LC_CTYPE
    LD_LIBRARY_PATH LOCALAPPDATA MPLCONFIGDIR PATH PATHEXT PYTHONHOME SSL_CERT_DIR SSL_CERT_FILE SYSTEMROOT TEMP TMP
    TMPDIR TZ USERPROFILE VIRTUAL_ENV WINDIR XDG_CACHE_HOME XDG_CONFIG_HOME"""
"""A key can have any name, so all other environment variables stay behind."""
_ONE_THREAD = ("MKL_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS")
"""With more, the last digits of a sum depend on how the work was divided."""


class ScratchKernel:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._lock = threading.Lock()
        self._process: Any = None
        self._is_closed = False
        self._is_in_use = False

    def start(self, values: Mapping[str, Any]) -> None:
        command = [sys.executable, "-P", supervisor.__file__, str(os.getpid()), str(self._limits.megabytes)]
        with self._lock:
            if self._is_closed:
                raise ToolError("The scratch kernel was closed.")
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=_environment(),
                start_new_session=True,  # An interrupt of the user's kernel may be meant for another cell.
            )
        with self._conversation(COPY_SECONDS):
            problem = self._ask({name: values[name] for name in sorted(values)})
        if problem:
            raise ToolError(f"The variables could not be copied into the scratch kernel: {problem}")

    def run(self, code: str) -> Content:
        """What the code shows. If it raises or passes a limit, the error is a `ToolError`."""
        with self._conversation(self._limits.seconds):
            shown, has_raised = self._ask(code)
        if has_raised:
            raise ToolError(shown.text)
        return Content(*shown)

    def variables(self) -> Variables:
        variables = Variables()
        with self._conversation(COPY_SECONDS):
            message = self._ask(None)
            while message is not None:
                if isinstance(message, bytes):
                    variables.write(message)
                else:
                    variables.end(*message)
                message = pickle.load(self._process.stdout)
        return variables

    def close(self) -> None:
        """End it at once, with whatever processes its code has started."""
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
            if self._process and not was_closed:
                supervisor.kill_tree(self._process.pid)
                self._process.wait()
                if not self._is_in_use:
                    self._close_pipes()

    def _close_pipes(self) -> None:
        self._process.stdout.close()
        with suppress(OSError):  # It tries to send what is left in its buffer.
            self._process.stdin.close()

    def _ask(self, message: Any) -> Any:
        pickle_into(self._process.stdin.write, message)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    @contextmanager
    def _conversation(self, seconds: float) -> Iterator[None]:
        is_late = threading.Event()

        def stop() -> None:
            is_late.set()
            self.close()

        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), stop)
        timer.daemon = self._is_in_use = True
        timer.start()
        try:
            yield
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            if is_late.is_set():
                raise self._limits.out_of_time() from None
            raise self._cause_of_death() from None
        finally:
            timer.cancel()
            with self._lock:
                self._is_in_use = False
                if self._is_closed:
                    self._close_pipes()

    def _cause_of_death(self) -> ToolError:
        with suppress(subprocess.TimeoutExpired):
            if self._process.wait(2) == supervisor.OUT_OF_MEMORY:
                return self._limits.out_of_memory()
        return ToolError("The code ended the process that it ran in.")


def _environment() -> dict[str, str]:
    inherited = {name: os.environ[name] for name in _INHERITED.split() if name in os.environ}
    path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[3])]
    return {
        **{name: value for name, value in inherited.items() if keys.redact_known(value) == value},
        **dict.fromkeys(_ONE_THREAD, "1"),
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONHASHSEED": "0",
        "MPLBACKEND": "agg",
    }
