"""All that a kernel's `%%agent` cells have left going, and what becomes of it as other cells run.

Running a cell wipes its outputs, and so does deleting it. A run in the background never goes on unseen: its cell takes
it up again, or it is stopped.
"""

from typing import Any

from IPython.core.getipython import get_ipython

from nbfallback.agent import Agent
from nbfallback.errors import RunBusyError
from nbfallback.notebook import clicks, widgets
from nbfallback.notebook.cell_output import CellOutput
from nbfallback.notebook.code_cells import CodeCells
from nbfallback.notebook.display import RunDisplay
from nbfallback.notebook.follower import CardFollower
from nbfallback.notebook.outcome import OutputVariable
from nbfallback.render import Extras
from nbfallback.streams import RunStream

Request = dict[str, Any]
"""The front end's message that asks for a cell to be run."""


class OpenDisplays:
    def __init__(self, shell: Any) -> None:
        self._in_background: set[RunDisplay] = set()
        self._follower = CardFollower()
        self._code_cells = CodeCells(shell)
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)

    def show(self, agent: Agent, stream: RunStream, variable: OutputVariable, extras: Extras, background: bool) -> None:
        """Run it in the cell that is running now, or attach that cell to it if it is going on in the background."""
        for display in self._in_background.copy():
            if not display.works_on(stream):
                continue
            # Python callers would share the run. A cell must not, or it would take the run up again after a Stop.
            if not background:
                raise RunBusyError("This run is going on in the background. Wait for it, or use `%agent stop`.")
            if display.move_here(variable, extras):
                return
        self._stop_unseen()
        if background:
            clicks.listen_for_cells(self._hold_if_edited)
        in_background = self._in_background if background else None
        RunDisplay(agent, variable, extras, self._follower, self._code_cells, in_background).show(stream)

    def stop_in_background(self, run_ids: list[str]) -> int:
        """Stop these runs, or all of them if none is named. Returns how many were stopped."""
        chosen = [display for display in self._in_background.copy() if not run_ids or display.run_id in run_ids]
        for display in chosen:
            display.stop()
        return len(chosen)

    def _hold_if_edited(self, request: Request) -> None:
        """The cell may be far back in the kernel's queue, but its outputs are gone already."""
        for display in self._in_background.copy():
            if _is_wiped(display.card.output, request) and not _is_unchanged(display.card.output, request):
                display.mark_unseen()

    def _before_cell(self, *_: object) -> None:
        self._code_cells.before_cell()
        request = widgets.current_request()
        for card in self._follower.cards:
            if _is_wiped(card.output, request):
                card.wipe()
        self._hold_if_edited(request)
        self._stop_unseen()
        for display in self._in_background.copy():  # An unchanged cell will attach to its run, if its data is too.
            if _is_wiped(display.card.output, request):
                display.mark_unseen()

    def _after_cell(self, *_: object) -> None:
        self._stop_unseen()
        self._code_cells.after_cell()
        self._follower.catch_up()  # The cell may have made a decision in code.

    def _stop_unseen(self) -> None:
        for display in self._in_background.copy():
            if display.is_unseen:
                print(f"Stopped run {display.run_id}, which was going on in the background with no cell to show it.")
                display.stop()


def _is_wiped(output: CellOutput, request: Request) -> bool:
    metadata = request.get("metadata", {})
    wiped = [metadata.get("cellId"), *(metadata.get("deletedCells") or ())]
    if output.cell_id is None or output.cell_id not in wiped:
        return False
    return bool(output.request["header"]["msg_id"] != request["header"]["msg_id"])


def _is_unchanged(output: CellOutput, request: Request) -> bool:
    return bool(output.request["content"]["code"] == request["content"]["code"])


def open_displays() -> OpenDisplays:
    shell: Any = get_ipython()
    if "nbfallback_displays" not in shell.meta:
        shell.meta.nbfallback_displays = OpenDisplays(shell)
    displays: OpenDisplays = shell.meta.nbfallback_displays
    return displays
