"""The cells that this kernel has run lately, with their output and errors. It stays in memory, and sends nothing.

It takes part in every cell from `%load_ext` on, so it imports little, keeps little, and holds on to no value or frame.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

MOST_CELLS = 200
KEPT_CHARACTERS = 20_000
"""From each end of a cell's output. It is far more than is sent, so that secrets are found before it is clipped."""


class Output:
    """The start and the end of a text that grows."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._start = ""
        self._end: deque[str] = deque()
        self._end_size = 0
        self._has_gap = False

    def add(self, text: str) -> None:
        room = KEPT_CHARACTERS - len(self._start)
        self._start += text[:room]
        if len(text) <= room:
            return
        self._has_gap |= len(text) - room > KEPT_CHARACTERS
        self._end.append(text[max(room, len(text) - KEPT_CHARACTERS) :])
        self._end_size += len(self._end[-1])
        while self._end_size - len(self._end[0]) >= KEPT_CHARACTERS:
            self._end_size -= len(self._end.popleft())
            self._has_gap = True

    def pieces(self) -> list[str]:
        """The whole text, or its two ends."""
        end = "".join(self._end)
        return [self._start, end] if self._has_gap else [self._start + end]


@dataclass(eq=False)
class LoggedCell:
    number: int
    id: str | None
    source: str
    output: Output = field(default_factory=Output)
    error: Output = field(default_factory=Output)
    """Its traceback."""
    error_type: type[BaseException] | None = None
    asks_for_fix: bool = False
    first_number: int = 0
    """The number that it had when it first ran."""
    pass_began: int = 0
    """When all the cells that it first followed were last run again, as by Run All: the number of the first."""

    def is_replaced_by(self, other: "LoggedCell") -> bool:
        """Without ids, a cell is known by its text."""
        return self.id == other.id if self.id and other.id else self.source == other.source


class CellLog:
    def __init__(self, shell: Any) -> None:
        self.cells: list[LoggedCell] = []
        """Each cell once, in the order in which they last ran."""
        self.running: LoggedCell | None = None
        self.failed: LoggedCell | None = None
        """The latest cell that failed, until it is run again or deleted."""
        self._shell = shell
        self._count = self._depth = 0
        self._reported: set[str] = set()
        self._recorder: _Recorder | None = None
        self._take_in_earlier_cells()
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)

    def _take_in_earlier_cells(self) -> None:
        """IPython has kept their source, and the error of the last one. One of them is running, and has made this."""
        shell = self._shell
        running, last = shell.displayhook.exec_result, shell.last_execution_result
        for source in shell.history_manager.input_hist_raw[-MOST_CELLS:]:
            if source.strip():
                self._add(self._new_cell(None, source))
        if last and (error := last.error_before_exec or last.error_in_exec):
            self.failed = self._new_cell(last.info.cell_id, last.info.raw_cell)
            self._note_error(self.failed, error)
            self._add(self.failed)
        if running:
            self._before_cell(running.info)

    def _new_cell(self, cell_id: str | None, source: str) -> LoggedCell:
        self._count += 1
        return LoggedCell(self._count, cell_id, source.replace("\r\n", "\n").lstrip("\n").rstrip())

    def _add(self, cell: LoggedCell) -> None:
        earlier = next((each for each in self.cells if each.is_replaced_by(cell)), None)
        cell.first_number = earlier.first_number if earlier else cell.number
        above = [each.number for each in self.cells if each.first_number < cell.first_number]
        if earlier and above:
            cell.pass_began = above[0] if above[0] > earlier.number else earlier.pass_began
        self.cells = [*(each for each in self.cells if each is not earlier), cell][-MOST_CELLS:]

    def before(self, cell: LoggedCell | None) -> list[LoggedCell]:
        """What a second Run All has not reached yet lies below the cell, and is left out."""
        return [each for each in self.cells if cell is None or cell.pass_began <= each.number < cell.number]

    def _before_cell(self, info: Any) -> None:
        self._depth += 1
        if self._depth > 1:  # as inside %%capture
            return
        cell_id = info.cell_id
        if hasattr(self._shell, "kernel"):
            request = self._shell.get_parent() or {}
            self._forget(set(request.get("metadata", {}).get("deletedCells") or ()), cell_id)
            if not request.get("content", {}).get("allow_stdin", True):
                # nbclient runs each cell once, so the same text again is another cell.
                cell_id = cell_id or f"execution {self._count}"
            if not info.store_history:  # A front end's own code, as for a list of variables, is no cell.
                return
        cell = self.running = self._new_cell(cell_id, info.raw_cell)
        self._add(cell)
        self._recorder = _Recorder(self._shell, cell.output, lambda error: self._note_error(cell, error))

    def _forget(self, reported: set[str], running_id: str | None) -> None:
        # Each cell of a Run All repeats the same list, although a cell on it may be back, and have run since.
        deleted_ids, self._reported = reported - self._reported - {running_id}, reported
        self.cells = [cell for cell in self.cells if cell.id not in deleted_ids]
        if self.failed and self.failed.id in deleted_ids:
            self.failed = None

    def _after_cell(self, result: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        cell = self.running
        if self._depth or cell is None or self._recorder is None:
            return
        self._recorder.stop()
        self.running = self._recorder = None
        # IPython gives no result for a cell that was interrupted while it awaited.
        error = (result.error_before_exec or result.error_in_exec) if result else KeyboardInterrupt()
        if error is not None:
            self._note_error(cell, error)
        if cell.asks_for_fix:
            return
        if cell.error_type:
            self.failed = cell
        elif self.failed and self.failed.is_replaced_by(cell):
            self.failed = None

    def _note_error(self, cell: LoggedCell, error: BaseException) -> None:
        from nbfallback.notebook.tracebacks import plain_traceback

        cell.error, cell.error_type = Output(), type(error)
        try:
            cell.error.add(plain_traceback(self._shell, error, cell.source))
        except Exception:  # An exception can run any code as it is printed, and that must not add a second error.
            cell.error.add(type(error).__name__)


class _Recorder:
    """Copies what a cell prints and shows, while it runs. What other threads do meanwhile is no part of it."""

    def __init__(self, shell: Any, output: Output, on_error: Callable[[BaseException], None]) -> None:
        self._output, self._on_error = output, on_error
        self._thread: int | None = threading.get_ident()
        self._is_inside_a_call = False
        self._undo: list[Callable[[], None]] = []
        for stream in (sys.stdout, sys.stderr):
            self._watch(stream, "write", self._note_text)
        self._watch(shell.display_pub, "publish", self._note_display)
        self._watch(shell.display_pub, "clear_output", lambda *_, **__: output.clear())
        self._watch(shell.displayhook, "write_output_prompt", lambda: None)  # A terminal prints "Out[3]:".
        self._watch(shell.displayhook, "write_format_data", self._note_display)
        self._watch(shell, "_showtraceback", self._note_traceback)  # Some magics, such as %run, only show an error.

    def stop(self) -> None:
        self._thread = None
        for undo in reversed(self._undo):
            undo()

    def _watch(self, owner: Any, name: str, note: Callable[..., None]) -> None:
        if not hasattr(owner, "__dict__") or not hasattr(owner, name):
            return
        original, was_own = getattr(owner, name), name in vars(owner)

        def watched(*args: Any, **kwargs: Any) -> Any:
            # In a terminal, to show something is to print it, and that must not be noted a second time.
            if self._is_inside_a_call or threading.get_ident() != self._thread:
                return original(*args, **kwargs)
            self._is_inside_a_call = True
            try:
                result = original(*args, **kwargs)
                note(*args, **kwargs)
                return result
            finally:
                self._is_inside_a_call = False

        def undo() -> None:
            if vars(owner).get(name) is not watched:  # IPython 9 wraps `write` too, and has put the original back.
                return
            if was_own:
                setattr(owner, name, original)
            else:
                delattr(owner, name)

        setattr(owner, name, watched)
        self._undo.append(undo)

    def _note_text(self, text: Any = "", *_: Any, **__: Any) -> None:
        if isinstance(text, str):
            self._output.add(text)

    def _note_display(self, data: Any = None, *_: Any, update: bool = False, **__: Any) -> None:
        """An agent's card is left out, because a replay changes it."""
        if update or not isinstance(data, dict) or "nbf-" in str(data.get("text/html", ""))[:5000]:
            return
        if text := data.get("text/markdown") or data.get("text/plain"):
            self._output.add(f"{text}\n")

    def _note_traceback(self, etype: Any = None, evalue: Any = None, *_: Any, **__: Any) -> None:
        if isinstance(evalue, BaseException):
            self._on_error(evalue)


def cell_log(shell: Any) -> CellLog:
    if "nbfallback_cells" not in shell.meta:
        shell.meta.nbfallback_cells = CellLog(shell)
    log: CellLog = shell.meta.nbfallback_cells
    return log
