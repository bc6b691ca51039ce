"""The cards that outlive their cells, and the one thread that keeps them all true to the journal.

Only unfinished runs are followed, with one query for each journal, so a kernel with no such card does nothing at all.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from IPython.core.getipython import get_ipython

from nbfallback.errors import JournalError
from nbfallback.notebook import widgets
from nbfallback.notebook.cell_output import CellOutput
from nbfallback.notebook.code_cells import CodeCells
from nbfallback.runner.recorder import RunRecorder
from nbfallback.store.revisions import RunChange, changes_by_line
from nbfallback.store.store import Store

POLL_SECONDS = 0.25
SLOWDOWN = 200
"""After a round it waits at least this many times the processor time that the query took."""
LONGEST_WAIT = 2.0
MOST_FOLLOWED = 400
"""Older cards stay as they are, with their date."""
MOST_WITH_WIDGETS = 20


class Display(Protocol):
    output: CellOutput

    @property
    def is_wiped(self) -> bool: ...

    @property
    def run_id(self) -> str: ...

    def wipe(self) -> None: ...

    def refresh(self, changes: Sequence[RunChange]) -> None: ...

    def give_up_widgets(self) -> None: ...

    def stop(self) -> None: ...


class OpenDisplays:
    def __init__(self, shell: Any) -> None:
        self.in_background: set[Any] = set()
        self.code_cells = CodeCells(shell)
        self._followed: dict[Display, RunRecorder] = {}
        """Oldest first."""
        self._lock = threading.Lock()
        self._is_polling = False
        self._rounds_wanted: SimpleQueue[threading.Event] = SimpleQueue()

    def follow(self, display: Display, run: RunRecorder) -> None:
        """Of the cards of one run, only the newest has buttons."""
        with self._lock:
            self._followed.pop(display, None)
            older = list(self._followed.items())[::-1]
            self._followed[display] = run
            if not self._is_polling:
                self._is_polling = True
                widgets.start_in_thread("nbfallback-follow", self._poll)
        for age, (other, others_run) in enumerate(older, start=1):
            if age >= MOST_WITH_WIDGETS or (others_run.store is run.store and others_run.line == run.line):
                other.give_up_widgets()
            if age >= MOST_FOLLOWED:
                self.unfollow(other)

    def unfollow(self, display: Display) -> None:
        with self._lock:
            self._followed.pop(display, None)

    def stop_in_background(self, run_ids: Sequence[str]) -> int:
        """Stop these runs, or all of them if none is named. Returns how many were stopped."""
        chosen = [each for each in self.in_background.copy() if not run_ids or each.run_id in run_ids]
        for display in chosen:
            display.stop()
        return len(chosen)

    def stop_orphans(self) -> None:
        for display in self.in_background.copy():
            if display.is_wiped:
                display.stop()
                print(f"Stopped run {display.run_id}, which was going on in the background with no cell to show it.")

    def before_cell(self, *_: object) -> None:
        """Running a cell wipes its outputs, and so does deleting it."""
        self.code_cells.before_cell()
        request = widgets.current_request()
        metadata = request.get("metadata", {})
        wiped = {metadata.get("cellId"), *(metadata.get("deletedCells") or ())} - {None}
        for display in {*self._followed.copy(), *self.in_background.copy()}:
            output = display.output
            if output.cell_id in wiped and output.request["header"] != request["header"]:
                display.wipe()
        if any(each.is_wiped and not _has_same_code(each.output, request) for each in self.in_background.copy()):
            self.stop_orphans()

    def after_cell(self, *_: object) -> None:
        """The cell may have made a decision in code. A journal that does not answer holds it up for only a moment."""
        self.stop_orphans()
        self.code_cells.after_cell()
        with self._lock:
            if not self._followed:
                return
            self._rounds_wanted.put(round_ended := threading.Event())
        round_ended.wait(LONGEST_WAIT)

    def _poll(self) -> None:
        wait = POLL_SECONDS
        while True:
            round_ended = threading.Event()
            with suppress(Empty):
                round_ended = self._rounds_wanted.get(timeout=wait)
            try:
                wait = min(max(SLOWDOWN * self._refresh_all(), POLL_SECONDS), LONGEST_WAIT)
            except BaseException:
                self._is_polling = False  # The next card starts another thread.
                raise
            finally:
                round_ended.set()
            with self._lock:
                if not self._followed and self._rounds_wanted.empty():
                    self._is_polling = False
                    return

    def _refresh_all(self) -> float:
        """Returns the processor time that the queries took."""
        by_store: defaultdict[Store, list[tuple[Display, str]]] = defaultdict(list)
        for display, run in self._followed.copy().items():
            by_store[run.store].append((display, run.line))
        seconds = 0.0
        for store, displays in by_store.items():
            with suppress(JournalError):  # The cards are dated, and catch up once the journal answers again.
                began = time.thread_time()
                changes = changes_by_line(store, {line for _, line in displays})
                seconds += time.thread_time() - began
                for display, line in displays:
                    display.refresh(changes.get(line, ()))
        return seconds


def _has_same_code(output: CellOutput, request: dict[str, Any]) -> bool:
    return bool(output.request["content"]["code"] == request["content"]["code"])


def open_displays() -> OpenDisplays:
    shell: Any = get_ipython()
    if "nbfallback_displays" not in shell.meta:
        shell.meta.nbfallback_displays = OpenDisplays(shell)
        shell.events.register("pre_run_cell", shell.meta.nbfallback_displays.before_cell)
        shell.events.register("post_run_cell", shell.meta.nbfallback_displays.after_cell)
    displays: OpenDisplays = shell.meta.nbfallback_displays
    return displays
