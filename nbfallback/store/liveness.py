"""Lock files that the operating system frees when their process dies, however it dies."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nbfallback.errors import JournalError

if TYPE_CHECKING:
    from filelock import BaseFileLock

# Whoever probes a dead process's lock holds it for an instant. Waiting that out tells a prober from an owner.
PROBE_WAIT = 0.03


class LivenessFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: BaseFileLock | None = None
        self._seen_alive: set[str] = set()

    def _lock(self, token: str) -> "BaseFileLock":
        from filelock import FileLock

        return FileLock(self._folder / f"{token}.lock", thread_local=False, poll_interval=0.005)

    def hold(self, token: str) -> None:
        """Called inside a write transaction, so that no sweep can fall between creating and locking a file."""
        if self._held:
            return
        try:
            self._folder.mkdir(exist_ok=True)
            for path in self._folder.glob("*.lock"):
                if not self.is_held(path.stem, wait=0):
                    path.unlink(missing_ok=True)
            lock = self._lock(token)
            lock.acquire(timeout=5)
        except OSError as error:
            raise JournalError(
                f"No lock file can be made in {self._folder}: {error.strerror}. "
                "Make the folder writable, or choose another journal."
            ) from error
        self._held = lock

    def is_held(self, token: str, wait: float = PROBE_WAIT) -> bool | None:
        """None when the lock can't be tried, as with another user's."""
        if not (token.isalnum() and (self._folder / f"{token}.lock").exists()):
            return False
        try:
            # A batch may ask about one owner for row after row, and can't wait each time.
            with self._lock(token).acquire(timeout=0 if token in self._seen_alive else wait):
                self._seen_alive.discard(token)
                return False
        except TimeoutError:
            if wait:
                self._seen_alive.add(token)
            return True
        except OSError:
            return None

    def release(self) -> None:
        if self._held:
            self._held.release()
            with suppress(OSError):
                Path(self._held.lock_file).unlink(missing_ok=True)
            self._held = None
