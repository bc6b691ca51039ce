"""The variable that `-o` names. After a cell that failed, it never holds the previous answer."""

import re
from typing import Any

from nbfallback.notebook.failures import without_secrets

_FLAG = re.compile(r"""(?<!\S)(?:-o[=\s]*|--o(?:ut|utput)?[=\s]+)["']?([^\W\d]\w*)["']?(?!\S)""")
_QUOTED = re.compile(r""""[^"]*\s[^"]*"|'[^']*\s[^']*'""")


class NoRun:
    """Stands in for the run of a cell that stopped before it had one."""

    def __init__(self, status: str, error: str) -> None:
        self.status, self.error = status, error

    def __repr__(self) -> str:
        return f"<No answer: {self.error}>"

    def __str__(self) -> str:
        return str(self.text)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        from nbfallback import Run, RunUnfinishedError

        # Other names get the usual error, since completers and variable inspectors probe for them.
        kind = RunUnfinishedError if hasattr(Run, name) else AttributeError
        raise kind(f"The cell that sets this variable has no answer. {self.error}")


class Outlet:
    """The name is first read loosely, since a line that can't be parsed must clear its variable too."""

    def __init__(self, namespace: dict[str, Any], line: str, body: str = "") -> None:
        self._namespace, self._body = namespace, body
        self._line = _QUOTED.sub("", line)
        self.name = found[1] if (found := _FLAG.search(self._line)) else None
        self._given: tuple[Any] | None = None

    def set(self, value: Any) -> None:
        """A late result, from a button or the background, leaves alone a variable that has been reused since."""
        if self.name and (self._given is None or self._namespace.get(self.name) is self._given[0]):
            self._namespace[self.name], self._given = value, (value,)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and self._given is None and not self._is_input():
            interrupted = isinstance(error, KeyboardInterrupt)
            self.set(
                NoRun("interrupted", "It was interrupted.")
                if interrupted
                else NoRun("failed", without_secrets(str(error)))
            )

    def _is_input(self) -> bool:
        """Whether the cell reads the variable too, so that clearing it would lose what a second try needs."""
        if hasattr(type(self._namespace.get(self.name or "")), "attempts"):  # a Run, told without importing it
            return bool(re.search(rf"(?:--after|^\s*resume)[=\s]+{self.name}(?!\S)", self._line))
        words = re.split(r"[\s,=:]+", _FLAG.sub("", self._line))
        # With --each, a name in the body is more likely a column.
        return self.name in words or ("--each" not in words and bool(re.search(rf"\{{{self.name}\b", self._body)))
