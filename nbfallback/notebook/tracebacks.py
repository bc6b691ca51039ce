"""A cell's error as plain text, with the frames that tell something and no execution counts."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import PurePath
from traceback import FrameSummary, StackSummary, TracebackException
from typing import Any

from nbfallback.errors import NbfallbackError

THIS_CELL, OTHER_CELL = "<this cell>", "<another cell>"
_SHELL_PACKAGES = {"IPython", "ipykernel"}


def plain_traceback(shell: Any, error: BaseException, source: str) -> str:
    summary = TracebackException.from_exception(error, lookup_lines=False)
    if isinstance(error, NbfallbackError):  # Its message says it all, and its frames differ on a replay.
        return "".join(summary.format_exception_only()).removeprefix("nbfallback.errors.").rstrip()
    _Cleaner(shell, summary, source).clean(summary)
    return "".join(summary.format()).rstrip()


class _Cleaner:
    def __init__(self, shell: Any, outermost: TracebackException, source: str) -> None:
        self._shell, self._lines = shell, source.split("\n")
        files = [*(frame.filename for frame in outermost.stack), getattr(outermost, "filename", None)]
        self._this_cell = next(filter(self._is_cell, files), None)

    def _is_cell(self, filename: str | None) -> bool:
        return self._shell.compile.format_code_name(filename) is not None

    def _name(self, filename: str) -> str:
        if not self._is_cell(filename):
            return filename
        return THIS_CELL if filename == self._this_cell else OTHER_CELL

    def clean(self, outermost: TracebackException) -> None:
        waiting = [outermost]
        while waiting:
            summary = waiting.pop()
            summary.stack = StackSummary.from_list(list(self._frames(summary.stack)))
            if getattr(summary, "filename", None):  # a SyntaxError
                summary.filename = self._name(summary.filename)
            waiting += filter(None, [summary.__cause__, summary.__context__, *(summary.exceptions or ())])

    def _frames(self, stack: StackSummary) -> Iterator[FrameSummary]:
        """All that are in cells. Of a stretch in other files, the call that began it and the place where it ended."""
        shown = (frame for frame in stack if _SHELL_PACKAGES.isdisjoint(PurePath(frame.filename).parts))
        for is_cell, group in groupby(shown, key=lambda frame: self._is_cell(frame.filename)):
            frames = list(group)
            for frame in frames if is_cell or len(frames) <= 2 else [frames[0], frames[-1]]:
                yield FrameSummary(self._name(frame.filename), frame.lineno, frame.name, line=self._line(frame))

    def _line(self, frame: FrameSummary) -> str:
        """A magic is shown as it was typed, and not as the call that IPython made of it."""
        line, number = frame.line or "", frame.lineno or 0
        is_magic = frame.filename == self._this_cell and "get_ipython()." in line
        return self._lines[number - 1] if is_magic and 0 < number <= len(self._lines) else line
