"""`%agent playground`: an outage board over the real runner, a journal of its own, and real worker processes.

This module is what the notebook sees. `controller` takes the actions, `worker` does the runs, `log` puts what happens
into words, and board.html draws it. A kernel has one playground at a time, so no worker or server is left behind.
"""

import atexit
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from IPython.display import display

from nbfallback.flags import HELP, Flag, Parser, require_variable_name
from nbfallback.notebook.inspector.views import record_table
from nbfallback.notebook.panel import Panel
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
        if self._board:
            self._board.close()
        super().close()
        atexit.unregister(super().close)

    def _ipython_display_(self) -> None:
        if self.is_closed or not shows_widgets():
            display(_snapshot(self), raw=True)  # type: ignore[no-untyped-call]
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
            "run": self._button("Run", "Start a new run", partial(controller.run, wait=False)),
            "crash": self._button("Crash", "Kill the worker's process", controller.crash),
            "heal": self._button("Heal", "Make every model fine", controller.heal),
            "resume": self._button(
                "Resume", "Give the same run to a new worker", partial(controller.resume, wait=False)
            ),
            "second_worker": self._button(
                "Start a second worker", "On the same run", partial(controller.second_worker, wait=False)
            ),
        }
        board, log = macros(_TEMPLATE), controller.log
        events = self._pane(lambda: board.events(log.lines[-_MOST_LINES:], height=296))
        journal = self._pane(lambda: _journal(controller, height=236))
        self.assemble(
            [html(board.title(), "grow")],
            self._pane(lambda: board.hint(log.hint(), DEADLINE)),
            *(self._candidate_row(name) for name in CANDIDATES),
            row(*self._buttons.values(), self._pane(lambda: board.workers(log), "grow"), classes="bar ruled"),
            self.notice,
            self._pane(lambda: board.conversation(log, PROMPT)),
            row(column(events, classes="half"), column(journal, classes="main"), classes="split ruled"),
            self._pane(lambda: board.timeline(log)),
            self._pane(lambda: board.lessons(log, LESSONS)),
        )

    def _button(self, label: str, tooltip: str, action: Callable[[], None]) -> Widget:
        return button(label, self.handler(action), tooltip=tooltip)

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
            suggested = "resume" if is_unfinished else "run"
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
        page = board.snapshot(controller, events, _journal(controller), HEALTH, LESSONS)
        return {"text/plain": _as_text(controller), "text/html": str(page)}


def _as_text(controller: Controller) -> str:
    lines = ["Outage board"]
    for name, requests in controller.requests.items():
        facts = [HEALTH[controller.log.health[name]], plural(requests, "request")]
        if controller.pin == f"sim/{name}":
            facts.append("pinned")
        lines.append(f"  sim/{name:8} {', '.join(facts)}")
    lines += [f"{line.mark.symbol} {line.who} {line.text}" for line in controller.log.lines[-_MOST_LINES:]]
    lines.append(f"Seen: {'; '.join(controller.lessons) or 'nothing yet'}.")
    return "\n".join(lines)
