"""The board's controls. They call the stage, and `paint` makes every widget agree with it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as widgets

from nbfallback.notebook.inspector import parts
from nbfallback.notebook.inspector.panel import Chore, Panel, button, column, html, make, row
from nbfallback.notebook.playground import views
from nbfallback.notebook.playground.scenario import CANDIDATES, DEADLINE, HEALTH, spec_of
from nbfallback.notebook.playground.stage import Stage


class Board(Panel):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self._stage = stage
        self._painting = False
        self._painted: object = None
        self._drawn: list[tuple[widgets.HTML, Callable[[], str]]] = []
        self._controls: list[tuple[widgets.Widget, Callable[[], object]]] = []
        self._set: dict[widgets.Widget, object] = {}
        story = stage.story
        actions: dict[str, tuple[str, str, Callable[[], None]]] = {
            "run": ("Run", "Start a new run", partial(stage.run, wait=False)),
            "crash": ("Crash", "Kill the worker's process", stage.crash),
            "heal": ("Heal", "Make every model fine", stage.heal),
            "resume": ("Resume", "Give the same run to a new worker", partial(stage.resume, wait=False)),
            "second_worker": ("Start a second worker", "On the same run", partial(stage.second_worker, wait=False)),
        }
        self._buttons = {
            action: button(label, self._handler(act), tooltip=tip) for action, (label, tip, act) in actions.items()
        }
        deadline = f"Each has {DEADLINE:g} s to start its answer"
        self.assemble(
            [html(views.title(), "grow")],
            self._pane(partial(views.hint, stage)),
            html(parts.heading("Candidates, in the order that they are tried", deadline)),
            *map(self._candidate, CANDIDATES),
            row(*self._buttons.values(), self._pane(partial(views.workers, story), "grow"), classes="bar ruled"),
            self.notice,
            self._pane(partial(views.speech, story)),
            row(
                column(self._pane(partial(views.events, story)), classes="half"),
                column(self._pane(partial(views.journal, stage)), classes="main"),
                classes="split ruled",
            ),
            self._pane(partial(views.bars, stage)),
            self._pane(partial(views.lessons, story)),
        )
        self.paint()

    def _pane(self, draw: Callable[[], str], classes: str = "") -> widgets.HTML:
        self._drawn.append((html(classes=classes), draw))
        return self._drawn[-1][0]

    def _candidate(self, name: str) -> widgets.HBox:
        options = [(label, health) for health, label in HEALTH.items()]
        health = make(widgets.Dropdown, options=options, tooltip=f"Health of {spec_of(name)}")
        latency = make(widgets.FloatSlider, max=DEADLINE + 2, step=0.1, description="Latency, s", readout_format=".1f")
        health.observe(self._handler(lambda: self._stage.set(name, health.value)), "value")
        latency.observe(self._handler(lambda: self._stage.set(name, latency=latency.value)), "value")
        self._controls.append((health, lambda: self._stage.story.health[name]))
        self._controls.append((latency, lambda: self._stage.latencies[name]))
        label = self._pane(partial(views.name, self._stage.story, name), "name")
        traffic = self._pane(partial(views.traffic, self._stage, name), "traffic")
        return row(label, health, latency, traffic, classes="bar candidate")

    def _handler(self, action: Callable[[], None]) -> Callable[..., Any]:
        def handle(*_: object) -> None:
            with self.lock:
                if not self._painting:
                    self.guarded(action)()
                    self.paint()

        return handle

    def dismiss(self) -> None:
        self._stage.close()

    def snapshot(self) -> parts.Bundle:
        return views.snapshot(self._stage)

    def chores(self) -> list[Chore]:
        return [Chore(self.paint, 0.08, rest=3)]

    def paint(self) -> None:
        stage = self._stage
        with stage.changed:
            if self._painted == stage.changes and not stage.story.is_busy:
                return
            self._painted, self._painting = stage.changes, True
            try:
                stage.read_journal()
                for pane, draw in self._drawn:
                    pane.value = draw()
                last = stage.story.last_owner
                main = "resume" if last and last.state != "done" else "run"
                for action, pressed in self._buttons.items():
                    pressed.button_style = "primary" if action == main else ""
                    pressed.disabled = bool(stage.objection(action))
                for control, read in self._controls:
                    # Only on a change, or it would undo a choice that is waiting for the lock.
                    if self._set.get(control) != read():
                        self._set[control] = control.value = read()
            finally:
                self._painting = False
