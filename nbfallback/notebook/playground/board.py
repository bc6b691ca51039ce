"""The board's controls. They call the stage, and `draw` makes every widget agree with it."""

from collections.abc import Callable
from functools import partial

from nbfallback.notebook.playground import views
from nbfallback.notebook.playground.scenario import CANDIDATES, DEADLINE, HEALTH, spec_of
from nbfallback.notebook.playground.stage import Stage
from nbfallback.notebook.widgets import Panel, Refresh, Widget, button, column, html, make, row
from nbfallback.render import Bundle
from nbfallback.render.templates import PANEL, macros


class Board(Panel):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self._stage = stage
        self._painted: object = None
        self._drawn: list[tuple[Widget, Callable[[], str]]] = []
        self._controls: list[tuple[Widget, Callable[[], object]]] = []
        self._set: dict[Widget, object] = {}
        story = stage.story
        actions: dict[str, tuple[str, str, Callable[[], None]]] = {
            "run": ("Run", "Start a new run", partial(stage.run, wait=False)),
            "crash": ("Crash", "Kill the worker's process", stage.crash),
            "heal": ("Heal", "Make every model fine", stage.heal),
            "resume": ("Resume", "Give the same run to a new worker", partial(stage.resume, wait=False)),
            "second_worker": ("Start a second worker", "On the same run", partial(stage.second_worker, wait=False)),
        }
        self._buttons = {
            action: button(label, self.handler(act), tooltip=tip) for action, (label, tip, act) in actions.items()
        }
        deadline = f"Each has {DEADLINE:g} s to start its answer"
        self.assemble(
            [html(views.title(), "grow")],
            self._pane(partial(views.hint, stage)),
            html(macros(PANEL).heading("Candidates, in the order that they are tried", deadline)),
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

    def _pane(self, draw: Callable[[], str], classes: str = "") -> Widget:
        self._drawn.append((html(classes=classes), draw))
        return self._drawn[-1][0]

    def _candidate(self, name: str) -> Widget:
        options = [(label, health) for health, label in HEALTH.items()]
        health = make("Dropdown", options=options, tooltip=f"Health of {spec_of(name)}")
        latency = make("FloatSlider", max=DEADLINE + 2, step=0.1, description="Latency, s", readout_format=".1f")
        health.observe(self.handler(lambda: self._stage.set(name, health.value)), "value")
        latency.observe(self.handler(lambda: self._stage.set(name, latency=latency.value)), "value")
        self._controls.append((health, lambda: self._stage.story.health[name]))
        self._controls.append((latency, lambda: self._stage.latencies[name]))
        label = self._pane(partial(views.name, self._stage.story, name), "name")
        traffic = self._pane(partial(views.traffic, self._stage, name), "traffic")
        return row(label, health, latency, traffic, classes="bar candidate")

    def dismiss(self) -> None:
        self._stage.close()

    def snapshot(self) -> Bundle:
        return views.snapshot(self._stage)

    def refreshes(self) -> list[Refresh]:
        return [Refresh(self.redraw, 0.08, rest=3)]

    def draw(self) -> None:
        stage = self._stage
        with stage.changed:
            if self._painted == stage.changes and not stage.story.is_busy:
                return
            self._painted = stage.changes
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
