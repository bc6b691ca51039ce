"""`%agent playground`: an outage board over the real runner, a journal of its own, and real worker processes.

This module is what the notebook sees. `controller` takes the actions, `worker` does the runs, `log` puts what happens
into words, and board.html draws it. A kernel has one playground at a time, so no worker or server is left behind.
"""

import atexit
from collections.abc import Callable
from typing import Any, ClassVar

from IPython.display import display

from nbfallback.flags import HELP, Flag, Parser, require_variable_name
from nbfallback.notebook.inspector.views import record_table
from nbfallback.notebook.panel import Panel, dated
from nbfallback.notebook.playground.controller import PACE, Controller
from nbfallback.notebook.playground.log import HEALTH, LESSONS
from nbfallback.notebook.playground.worker import CANDIDATES, DEADLINE, PROMPT
from nbfallback.notebook.widgets import Refresh, Widget, button, column, html, make, row, shows_widgets
from nbfallback.render import Bundle
from nbfallback.render.templates import macros
from nbfallback.text import plural

_TEMPLATE = "notebook/playground/board.html"
_MOST_LINES = 100
_FLAGS = (
    Flag("--pace", "SECONDS", f"between words (default {PACE})", float, default=PACE),
    Flag("--output", "NAME", "keep the playground in a variable, to script it", short="-o"),
    HELP,
)


def show(shell: Any, words: list[str]) -> None:
    description = "Break simulated models, crash a worker, and watch the run survive."
    parser = Parser("%agent playground", {"Flags": _FLAGS}, description=description, add_help=False)
    options = parser.parse_args(words)
    if options.help:
        print(parser.format_help())
        return
    if options.output is not None:
        require_variable_name(options.output)
    playground = Playground(options.pace)
    if options.output is not None:
        shell.push({options.output: playground})
    display(playground)  # type: ignore[no-untyped-call]


class Playground(Controller):
    """The outage board. Its methods are its buttons, and it displays as the board. A new one closes the last.

    Args:
        pace: Seconds between words. 0 suits a script.
    """

    _current: ClassVar["Playground | None"] = None

    def __init__(self, pace: float = PACE) -> None:
        super().__init__(pace)
        self._board: _Board | None = None
        if Playground._current:
            Playground._current.close()
        Playground._current = self
        atexit.register(super().close)

    def __repr__(self) -> str:
        with self.changed:
            return _as_text(self)

    def close(self) -> None:
        super().close()
        if self._board:
            self._board.close()
        atexit.unregister(super().close)

    def _ipython_display_(self) -> None:
        if self.is_closed or not shows_widgets():
            display(dated(_snapshot(self)), raw=True)  # type: ignore[no-untyped-call]
        else:
            self._board = _Board(self)
            self._board.show("playground")


class _Board(Panel):
    """The widgets. They call the controller, and `draw` makes them agree with it."""

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self._controller = controller
        self._changes_drawn = -1
        self._panes: dict[Widget, Callable[[], str]] = {}
        self._controls: dict[Widget, Callable[[], object]] = {}
        self._values_drawn: dict[Widget, object] = {}
        self._buttons = {
            "run": self._button("Run", "Start a new run", "run"),
            "hold": self._button("Hold", "Have the worker wait after this step", "hold"),
            "step": self._button("Step", "Take one step, and then hold", "step"),
            "resume": self._button("Resume", "Let a held worker go on, or give the run to a new one", "resume"),
            "crash": self._button("Crash", "Kill the worker's process", "crash"),
            "heal": self._button("Heal", "Make every model fine", "heal"),
            "second_worker": self._button("Start a second worker", "On the same run", "second_worker"),
        }
        board, log = macros(_TEMPLATE), controller.log
        # The heights add up to what JupyterLab shows of a notebook on a projector of 720 lines.
        events = self._pane(lambda: board.events(log.lines[-_MOST_LINES:], height=120))
        timeline = self._pane(lambda: board.timeline(log, height=84))
        journal = self._pane(lambda: _journal(controller, height=160))
        self.assemble(
            [html(board.title(DEADLINE), "grow")],
            self._pane(lambda: board.hint(log, LESSONS)),
            column(*(self._candidate_row(name) for name in CANDIDATES), classes="candidates"),
            row(*self._buttons.values(), self._pane(lambda: board.workers(log), "grow"), classes="bar actions ruled"),
            self.notice,
            self._pane(lambda: board.conversation(log, PROMPT)),
            row(column(events, timeline, classes="account"), column(journal, classes="main"), classes="split ruled"),
            self._pane(lambda: board.lessons(log, LESSONS)),
            classes="board",
        )

    def _button(self, label: str, tooltip: str, action: str) -> Widget:
        def press() -> None:
            # The second half of a double click comes when the button is already grey, and does nothing.
            if self._controller.objection(action) is None:
                options = {} if action in ("crash", "heal") else {"wait": False}
                getattr(self._controller, action)(**options)

        return button(label, self.handler(press), tooltip=tooltip)

    def _pane(self, render: Callable[[], str], classes: str = "") -> Widget:
        pane = html(classes=classes)
        self._panes[pane] = render
        return pane

    def _candidate_row(self, name: str) -> Widget:
        board, controller = macros(_TEMPLATE), self._controller
        options = [(label, health) for health, label in HEALTH.items()]
        health = make("Dropdown", options=options, tooltip=f"Health of sim/{name}")
        health.observe(self.handler(lambda: controller.set(name, health.value)), "value")
        self._controls[health] = lambda: controller.log.health[name]
        latency = make("FloatSlider", max=DEADLINE + 2, step=0.1, description="Latency, s", readout_format=".1f")
        latency.observe(self.handler(lambda: controller.set(name, latency=latency.value)), "value")
        self._controls[latency] = lambda: controller.latencies[name]
        label = self._pane(lambda: board.candidate(controller.log, name), "name")
        traffic = self._pane(lambda: board.traffic(controller, name), "traffic")
        return row(label, health, latency, traffic, classes="bar candidate")

    def dismiss(self) -> None:
        self._controller.close()

    def snapshot(self) -> Bundle:
        return _snapshot(self._controller)

    def refreshes(self) -> list[Refresh]:
        return [Refresh(self.redraw, every=0.08, slowdown=3)]

    def draw(self) -> None:
        controller, log = self._controller, self._controller.log
        with controller.changed:
            if self._changes_drawn == controller.changes and not log.is_busy:
                return
            self._changes_drawn = controller.changes
            controller.read_journal()
            for pane, render in self._panes.items():
                pane.value = render()
            is_unfinished = log.last_owner is not None and log.last_owner.state != "done"
            is_held = log.owner is not None and log.owner.state == "held"
            suggested = "step" if is_held else "resume" if is_unfinished else "run"
            for action, widget in self._buttons.items():
                widget.button_style = "primary" if action == suggested else ""
                widget.disabled = controller.objection(action) is not None
            for control, read in self._controls.items():
                # A control is set only after a change, or that would undo a choice that is waiting for the lock.
                if self._values_drawn.get(control) != read():
                    self._values_drawn[control] = control.value = read()


def _journal(controller: Controller, height: int | None = None) -> Any:
    state = controller.recorded.state if controller.recorded else None
    table = record_table(state.records, with_bodies=False) if state else None
    return macros(_TEMPLATE).journal(state, table, controller.claim, height)


def _snapshot(controller: Controller) -> Bundle:
    board = macros(_TEMPLATE)
    with controller.changed:
        controller.read_journal()
        events = board.events(controller.log.lines[-_MOST_LINES:])
        page = board.snapshot(controller, events, _journal(controller), DEADLINE, LESSONS)
        return {"text/plain": _as_text(controller), "text/html": str(page)}


def _as_text(controller: Controller) -> str:
    lines = ["Outage board"]
    for name, requests in controller.requests.items():
        facts = [controller.log.condition(name), plural(requests, "request")]
        if controller.pin == f"sim/{name}":
            facts.append("pinned")
        lines.append(f"  sim/{name:8} {', '.join(facts)}")
    lines += [f"{line.mark.symbol} {line.who} {line.text}" for line in controller.log.lines[-_MOST_LINES:]]
    lines.append(f"Seen: {'; '.join(controller.lessons) or 'nothing yet'}.")
    return "\n".join(lines)
