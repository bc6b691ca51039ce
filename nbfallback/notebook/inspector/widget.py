"""The inspector. Each control changes the `InspectorState`, and `draw` then makes every widget agree with it."""

from collections.abc import Callable
from functools import partial

from nbfallback.notebook.inspector import views
from nbfallback.notebook.inspector.charts import summary_pane
from nbfallback.notebook.inspector.list_pane import ListPane
from nbfallback.notebook.inspector.run_pane import RunPane
from nbfallback.notebook.inspector.snapshot import snapshot
from nbfallback.notebook.inspector.state import InspectorState
from nbfallback.notebook.panel import Panel
from nbfallback.notebook.widgets import Refresh, html, make, row, set_visible
from nbfallback.render import Bundle

RUNS = "Runs"
SUMMARY = "Summary"


class Inspector(Panel):
    def __init__(self, state: InspectorState) -> None:
        super().__init__()
        self.state = state
        self._title = html(classes="grow")
        self._tabs = make("ToggleButtons", "tabs", options=[RUNS, SUMMARY])
        self._tabs.observe(self.handler(self._switch_tab), "value")
        self._list, self._run = ListPane(self, state), RunPane(self, state)
        self._runs = row(self._list.root, self._run.root, classes="split")
        self._summary = html()
        self.assemble([self._title, self._tabs], self._runs, self._summary, classes="inspector")

    def snapshot(self) -> Bundle:
        return snapshot(self.state)

    def refreshes(self) -> list[Refresh]:
        def redraw_if_changed(read: Callable[[], bool]) -> None:
            if read():
                self.redraw()

        state = self.state
        seconds = {state.read_run: 0.3, state.read_page: 0.5, state.read_summary: 2.0, self._list.read_batches: 2.0}
        return [Refresh(partial(redraw_if_changed, read), every, slowdown=30) for read, every in seconds.items()]

    def _switch_tab(self) -> None:
        if self._tabs.value == SUMMARY:
            self.state.read_summary()

    def draw(self) -> None:
        self._title.value = views.title(self.state)
        set_visible(self._runs, self._tabs.value == RUNS)
        set_visible(self._summary, self._tabs.value == SUMMARY)
        if self._tabs.value == SUMMARY:
            self._summary.value = summary_pane(self.state)
        self._list.draw()
        self._run.draw()

    def close(self) -> None:
        super().close()
        self._list.close()
        self._run.close()
