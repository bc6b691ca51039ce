"""The values that a scratch kernel held when its run ended."""

import pickle
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from tempfile import SpooledTemporaryFile
from types import SimpleNamespace
from typing import Any

from nbfallback.errors import UsageError
from nbfallback.text import did_you_mean, first_few

_MOST_BYTES_IN_MEMORY = 2**20


def pickle_into(write: Callable[[Any], object], value: Any) -> None:
    """A large array is handed to `write` as it lies in memory, with no copy."""
    import cloudpickle  # type: ignore[import-untyped]

    cloudpickle.dump(value, SimpleNamespace(write=write), protocol=5)


class MissingVariableError(UsageError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # A KeyError would put quotes round it.


class Variables(Mapping[str, Any]):
    """Each is kept pickled, in a file with no name, until it is first asked for."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._next_start = 0
        self._starts: dict[str, int] = {}
        self._problems: dict[str, str] = {}
        self._loaded: dict[str, Any] = {}

    def write(self, data: bytes) -> None:
        self._file.write(data)

    def end(self, name: str, problem: str | None) -> None:
        """What was written since the last `end` is this variable's pickle, unless there was a problem."""
        if problem:
            self._problems[name] = problem
        else:
            self._starts[name] = self._next_start
        self._next_start = self._file.tell()

    def __getitem__(self, name: str) -> Any:
        if name in self._problems:
            raise MissingVariableError(f"{name} can't be copied out of the scratch kernel: {self._problems[name]}")
        if name not in self._starts:
            hint = did_you_mean(str(name), self) or f" It left {first_few(list(self), 10) or 'none'}."
            raise MissingVariableError(f"The model's code left no variable named {name!r}.{hint}")
        with self._lock:
            if name not in self._loaded:
                self._file.seek(self._starts[name])
                try:
                    self._loaded[name] = pickle.load(self._file)
                except Exception as error:
                    raise MissingVariableError(f"{name} can't be copied out of the scratch kernel: {error}") from None
            return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._starts

    def __iter__(self) -> Iterator[str]:
        return iter(self._starts)

    def __len__(self) -> int:
        return len(self._starts)

    def __repr__(self) -> str:
        return f"<Variables {first_few(list(self), 20)}>"
