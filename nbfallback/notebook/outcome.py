"""What a cell leaves behind: the variable that `-o` names, and a short error if it failed.

After a cell that failed, the variable never holds the previous answer. An expected error is shown in a few lines, with
no traceback. It is still raised, so that Run All stops.
"""

import argparse
import re
from functools import partial
from itertools import pairwise
from typing import Any

from nbfallback.errors import NbfallbackError, RunUnfinishedError, UsageError
from nbfallback.flags.line import split_line
from nbfallback.providers.keys import redact_known
from nbfallback.run import Run
from nbfallback.text import clip, printable

_NOT_SET = object()
_URL_PASSWORD = re.compile(r"(?P<user>:/+[^\s:/@]*):\S*@")


class NoRun:
    """Stands in for the run of a cell that stopped before it had one."""

    def __init__(self, status: str, error: str) -> None:
        self.status, self.error = status, error

    @classmethod
    def because_of(cls, error: BaseException | None) -> "NoRun":
        if isinstance(error, KeyboardInterrupt):
            return cls("interrupted", "It was interrupted.")
        return cls("failed", _without_secrets(str(error)))

    def __repr__(self) -> str:
        return f"<No answer: {self.error}>"

    def __str__(self) -> str:
        return str(self.text)  # raises, so that a prompt can't insert this as if it were an answer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        # Names that a run doesn't have get the usual error, since completers and variable inspectors probe for them.
        kind = RunUnfinishedError if hasattr(Run, name) else AttributeError
        raise kind(f"The cell that sets this variable has no answer. {self.error}")


class OutputVariable:
    """The variable that `-o` names. If its `with` block fails before it is set, it gets a `NoRun`."""

    def __init__(self, namespace: dict[str, Any], line: str, body: str = "") -> None:
        self._namespace, self._line, self._body = namespace, line, body
        self._name: str | None = None
        self._is_bound = False
        self._value: Any = _NOT_SET

    def bind(self, name: str | None) -> None:
        """Take the name from the parsed line. None means that the cell sets no variable."""
        self._name = name
        self._is_bound = True

    def set(self, value: Any) -> None:
        """A late result, from a button or the background, leaves alone a variable that has been reused since."""
        if self._name is None:
            return
        is_reused = self._value is not _NOT_SET and self._namespace.get(self._name) is not self._value
        if not is_reused:
            self._namespace[self._name] = value
            self._value = value

    def holds(self, name: str, value: Any) -> bool:
        """Whether any variable of the notebook, this one or another, still has this value."""
        return self._namespace.get(name) is value

    def __enter__(self) -> "OutputVariable":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or self._value is not _NOT_SET:
            return
        likely_name, other_words = _read_leniently(self._line)
        if not self._is_bound:
            self.bind(likely_name)
        if self._name is not None and not self._is_input(self._name, other_words):
            self.set(NoRun.because_of(error))

    def _is_input(self, name: str, words: list[str]) -> bool:
        """Whether the cell reads the variable too, so that clearing it would lose what a second try needs."""
        if isinstance(self._namespace.get(name), Run):
            return ("--after", name) in pairwise(words) or words[:2] == ["resume", name]
        if name in words:
            return True
        is_placeholder = re.search(rf"\{{{name}\b", self._body) is not None
        return is_placeholder and "--each" not in words  # with --each, a placeholder is more likely a column


def _read_leniently(line: str) -> tuple[str | None, list[str]]:
    """The name after `-o`, and the other names on the line. It accepts any line, even one that can't be parsed."""
    try:
        words = split_line(line)
    except UsageError:
        words = [word.strip("'\"") for word in line.split()]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-o", "--o", "--out", "--output", dest="out", nargs="?")
    options, others = parser.parse_known_args([word for word in words if " " not in word and word != "--"])
    is_name = isinstance(options.out, str) and options.out.isidentifier()
    return options.out if is_name else None, re.split("[ ,=:]+", " ".join(others))


def shorten(error: BaseException, message: str) -> None:
    """Have IPython show this message in place of a traceback, unless the error already has one."""
    line = f"\x1b[31m{type(error).__name__}\x1b[0m: {printable(clip(message, 2000, say_rest=True))}"
    # A partial, unlike a lambda, lets the error be pickled.
    vars(error).setdefault("_render_traceback_", partial(list, [line]))


def shorten_if_expected(error: BaseException) -> None:
    if isinstance(error, KeyboardInterrupt):
        shorten(error, str(error) or "Stopped. Run the cell again to continue.")
    elif isinstance(error, NbfallbackError):
        error.args = tuple(_without_secrets(str(argument)) for argument in error.args)
        shorten(error, str(error))


def _without_secrets(message: str) -> str:
    """A flag that names the wrong variable may bring a key or a database's URL into a message."""
    return _URL_PASSWORD.sub(r"\g<user>@", redact_known(message))
