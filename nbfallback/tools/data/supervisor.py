"""The first process of a scratch kernel. It ends the rest when they use too much memory, or when its parent has died.

A thread could not do this, since a computation such as `9**9**9` never lets another thread run. It is run as a file,
and imports nothing of the package, so that it starts quickly.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress

OUT_OF_MEMORY = 3
POLL_SECONDS = 0.05


def kill_tree(pid: int) -> None:
    """A process, its descendants, and the orphans that are left in its group. It may be this very process."""
    _kill_descendants(pid)
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


def _kill_descendants(pid: int) -> None:
    import psutil

    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


def main(parent_pid: int, megabytes: float) -> None:
    interpreter = subprocess.Popen([sys.executable, "-P", "-m", "nbfallback.tools.data.interpreter"])
    import psutil  # while the interpreter starts

    with suppress(psutil.Error):
        parent, watched = psutil.Process(parent_pid), psutil.Process(interpreter.pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE and interpreter.poll() is None:
            if watched.memory_info().rss > megabytes * 2**20:
                _kill_descendants(os.getpid())
                sys.exit(OUT_OF_MEMORY)
            with suppress(subprocess.TimeoutExpired):
                interpreter.wait(POLL_SECONDS)
    kill_tree(os.getpid())


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
