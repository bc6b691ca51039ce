"""The playground as a notebook holds it. A kernel has one at a time, so no worker or server is left behind."""

import atexit
import keyword
from typing import TYPE_CHECKING, Any, ClassVar

from IPython.core.getipython import get_ipython
from IPython.display import display

from nbfallback.errors import UsageError
from nbfallback.flags import Parser
from nbfallback.notebook.playground import views
from nbfallback.notebook.playground.stage import PACE, Stage
from nbfallback.notebook.widgets import shows_widgets

if TYPE_CHECKING:
    from nbfallback.notebook.playground.board import Board


class Playground(Stage):
    """The outage board. Its methods are its buttons, and it displays as the board. A new one closes the last.

    Args:
        pace: Seconds between words. 0 suits a script.
    """

    _current: ClassVar["Playground | None"] = None

    def __init__(self, pace: float = PACE) -> None:
        super().__init__(pace)
        self._board: Board | None = None
        if Playground._current:
            Playground._current.close()
        Playground._current = self
        atexit.register(super().close)

    def __repr__(self) -> str:
        with self.changed:
            return views.plain(self)

    def close(self) -> None:
        if self._board:
            self._board.close()
        super().close()
        atexit.unregister(super().close)

    def _ipython_display_(self) -> None:
        if self.is_closed or not shows_widgets():
            display(views.snapshot(self), raw=True)  # type: ignore[no-untyped-call]
            return
        from nbfallback.notebook.playground.board import Board

        self._board = Board(self)
        self._board.show("playground")


def parser() -> Parser:
    about = "Break simulated models, crash a worker, and watch the run survive."
    made = Parser(prog="%agent playground", description=about, add_help=False)
    made.add_argument("--pace", type=float, default=PACE, metavar="SECONDS", help=f"between words (default {PACE})")
    made.add_argument("-o", "--output", metavar="NAME", help="keep the playground in a variable, to script it")
    made.add_argument("-h", "--help", action="store_true", help="show this")
    return made


def show(argv: list[str]) -> None:
    asked = parser().parse_args(argv)
    if asked.help:
        print(parser().format_help())
        return
    if asked.output is not None and (not asked.output.isidentifier() or keyword.iskeyword(asked.output)):
        raise UsageError(f"{asked.output!r} can't name a variable. Use a name such as `board`.")
    playground = Playground(asked.pace)
    shell: Any = get_ipython()
    if asked.output and shell:
        shell.push({asked.output: playground})
    display(playground)  # type: ignore[no-untyped-call]
