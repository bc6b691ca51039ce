"""The inspector's controls. Each changes the `Browsing`, and `paint` then makes every widget agree with it."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import ipywidgets as widgets

from nbfallback.errors import RunPausedError
from nbfallback.notebook.buttons import decision_buttons
from nbfallback.notebook.inspector import parts, views
from nbfallback.notebook.inspector.browsing import PAGE, Browsing
from nbfallback.notebook.inspector.comparison import comparison
from nbfallback.notebook.inspector.panel import Chore, Panel, button, column, html, make, reveal, row
from nbfallback.notebook.widgets import close
from nbfallback.render import style
from nbfallback.render.html import waiting_calls
from nbfallback.run import Run
from nbfallback.store.queries import STATUSES, RunFilter

RUNS, SUMMARY = "Runs", "Summary"
TALK, RECORDS, FORK = "Conversation", "Records", "Fork and compare"
_TABLE_BEHIND = {TALK: "messages", RECORDS: "records", FORK: "attempts"}


class Inspector(Panel):
    def __init__(self, view: Browsing) -> None:
        super().__init__()
        self.view = view
        self._painting = False
        self._asked: object = None
        self._slid: object = None
        self._compared_from: str | None = None
        self._title, self._summary = html(classes="grow"), html()
        self._tab = self._control(widgets.ToggleButtons, "tabs", self._switch, options=[RUNS, SUMMARY])
        self._runs = row(self._list_pane(), self._run_pane(), classes="split")
        self.assemble([self._title, self._tab], self._runs, self._summary)
        self.paint()

    def _control(self, kind: Any, classes: str, on_change: Callable[[], object], **traits: Any) -> Any:
        made = make(kind, classes, **traits)
        made.observe(self._handler(on_change), "value")
        return made

    def _handler(self, change: Callable[[], object]) -> Callable[..., None]:
        def apply() -> None:
            change()
            self.paint()

        def handle(*_: object) -> None:
            with self.lock:
                if not self._painting:
                    self.guarded(apply)()

        return handle

    def _list_pane(self) -> widgets.VBox:
        wanted = self.view.wanted
        self._search = self._control(
            widgets.Text, "whole", self._filter, value=wanted.search or "", placeholder="Search, then press Enter"
        )
        self._search.continuous_update = False
        statuses = [("Any status", ""), *((status.capitalize(), status) for status in STATUSES)]
        self._status = self._control(
            widgets.Dropdown, "grow", self._filter, options=statuses, value=wanted.status or "", tooltip="Status"
        )
        self._model = self._control(widgets.Dropdown, "grow", self._filter, tooltip="Model")
        self._rows = [
            column(html(), button("", self._handler(partial(self._pick, at))), classes="entry") for at in range(PAGE)
        ]
        self._position = html(classes="grow")
        self._newer = button("Newer", self._handler(partial(self._turn, -1)))
        self._older = button("Older", self._handler(partial(self._turn, 1)))
        self._runs_call = html()
        filters = row(self._search, self._status, self._model, classes="bar ruled")
        pager = row(self._position, self._newer, self._older)
        return column(filters, column(*self._rows, classes="entries"), pager, self._runs_call, classes="side")

    def _run_pane(self) -> widgets.VBox:
        self._head, self._pane, self._foot = html(), html(classes="scroll"), html(classes="last")
        self._questions = column()
        self._pane_tab = self._control(widgets.ToggleButtons, "tabs", self._stay, options=[TALK, RECORDS, FORK])
        self._slider = self._control(widgets.IntSlider, "step", self._slide, description="Step")
        self._fork_model = make(widgets.Text, "grow", placeholder="Another model, such as sim/ok (optional)")
        self._fork = button("Fork", self.guarded(self._fork_here))
        self._other = self._control(widgets.Dropdown, "whole", self._stay, description="Compare with")
        self._fork_warning = html()
        self._fork_bar = column(self._fork_warning, row(self._fork_model, self._fork, self._other))
        self._below = column(
            self._questions,
            row(self._pane_tab, self._slider, classes="bar spread ruled"),
            self._fork_bar,
            self._pane,
        )
        return column(self._head, self.notice, self._below, self._foot, classes="main")

    def snapshot(self) -> parts.Bundle:
        return views.snapshot(self.view)

    def chores(self) -> list[Chore]:
        def follow(read: Callable[[], bool]) -> None:
            if read():
                self.paint()

        view = self.view
        reads = (view.read_run, 0.3), (view.read_page, 0.5), (view.read_summary, 2.0)
        return [Chore(partial(follow, read), seconds) for read, seconds in reads]

    def _switch(self) -> None:
        if self._tab.value == SUMMARY:
            self.view.read_summary()

    def _filter(self) -> None:
        view = self.view
        values = (control.value.strip() or None for control in (self._status, self._model, self._search))
        view.wanted, view.page = RunFilter(*values), 0
        view.read_page()
        view.read_run()

    def _turn(self, pages: int) -> None:
        self._stay()
        self.view.page += pages
        self.view.read_page()

    def _pick(self, at: int) -> None:
        if at < len(self.view.rows):
            self.view.choose(self.view.rows[at].run_id)

    def _stay(self) -> None:
        self.view.is_chosen = self.view.run is not None

    def _slide(self) -> None:
        self.view.step = self._slider.value

    def _fork_here(self) -> None:
        with self.lock:
            source, step = self.view.run, max(self.view.step, 1)
            if source is None:
                return
            fork = source.fork(step, model=self._fork_model.value.replace(",", " ").split() or None, resume=False)
            self.view.choose(fork.id)
            self.view.read_page()
            self.paint()
        self._go_on(fork)

    def _go_on(self, run: Run) -> None:
        """Done without the lock, so that the panel goes on following while the run takes its steps."""
        self._stay()
        try:
            if not (run.notice or run.pending):
                run.retry()
        except RunPausedError:
            pass  # its next question is about to be shown
        finally:
            with self.lock:
                self.view.read_page()
                self.view.read_run()
                self.paint()
        if run.notice:
            self.tell(run.notice, style.BLUE)

    def paint(self) -> None:
        view = self.view
        self._painting = True
        try:
            self._title.value = views.title(view)
            reveal(self._runs, self._tab.value == RUNS)
            reveal(self._summary, self._tab.value == SUMMARY)
            if self._tab.value == SUMMARY:
                self._summary.value = views.summary(view)
            self._paint_list()
            reveal(self._below, view.run)
            if view.run:
                self._paint_run(view.run)
            else:
                self._head.value, self._pane.value, self._foot.value = views.nothing_chosen(view), "", ""
        finally:
            self._painting = False

    def _paint_list(self) -> None:
        view = self.view
        models = [each.model for each in view.summary.candidates if each.wins] + [view.wanted.model]
        _offer(self._model, "Any model", {model: model for model in models if model}, view.wanted.model)
        for at, box in enumerate(self._rows):
            reveal(box, at < len(view.rows))
            text, opener = box.children
            if at >= len(view.rows):
                text.value = opener.description = opener.tooltip = ""
            else:
                listed = view.rows[at]
                text.value = views.run_row(listed, bool(view.run and view.run.id == listed.run_id))
                opener.description = opener.tooltip = f"Open run {style.one_line(listed.run_id, 200)}"
        self._position.value = style.div(f"{style.SMALL};{style.MUTED}", views.position(view))
        self._newer.disabled, self._older.disabled = view.page == 0, (view.page + 1) * PAGE >= view.matches
        for pager in (self._newer, self._older):
            reveal(pager, view.matches > PAGE)
        self._runs_call.value = style.div(f"{style.MUTED};padding:0 14px 6px", views.runs_call(view))

    def _paint_run(self, run: Run) -> None:
        view, tab = self.view, self._pane_tab.value
        self._head.value = views.run_head(run)
        if self._slid != (slid := (view.step, view.steps)):  # or it would undo a drag that is waiting for the lock
            self._slid, self._slider.max = slid, max(view.steps, 1)
            self._slider.value, self._slider.disabled = view.step, not view.steps
        self._fork.description = f"Fork: ask step {max(view.step, 1)} again"
        writes = ", ".join(
            dict.fromkeys(call.name for call in run.tool_calls if call.intent and call.step >= view.step)
        )
        warning = f"A fork from here may call {style.one_line(writes, 200)} again, and will not ask first."
        self._fork_warning.value = style.callout(style.AMBER, warning) if writes else ""
        self._paint_questions(run)
        reveal(self._fork_bar, tab == FORK)
        panes = {TALK: views.talk, RECORDS: views.record_pane, FORK: self._compared}
        self._pane.value = panes[tab](view, run)
        self._foot.value = views.run_foot(view, run, _TABLE_BEHIND[tab])

    def _compared(self, view: Browsing, run: Run) -> str:
        """A fork opens beside its origin. A choice is kept while the list is paged or filtered."""
        origin, other = run.state.header.origin, self._other.value
        if self._compared_from != run.id:
            self._compared_from, other = run.id, origin or other
        labels = {each: each for each in (origin, other) if each and each in view.journal}
        labels |= {each.run_id: f"{each.run_id}: {each.prompt}" for each in view.rows}
        labels.pop(run.id, None)
        _offer(self._other, "Choose a run", labels, other)
        if not self._other.value:
            return parts.remark("A fork keeps the steps before the chosen one and asks from there, as a new run.")
        return comparison(run, view.journal[self._other.value])

    def _paint_questions(self, run: Run) -> None:
        """New buttons for each new question: a click that arrives late must not answer another."""
        if self._asked != (asked := (run.id, run.pending)):
            self._asked, old = asked, self._questions.children
            self._questions.children = [self._answers(run)] if run.pending else []
            for box in old:
                close(box)

    def _answers(self, run: Run) -> widgets.VBox:
        # A copy, because a decision changes the object that it is made through.
        buttons = decision_buttons(copy(run), lambda decided: self.guarded(partial(self._go_on, decided))())
        return column(html(waiting_calls(run, advised=False)), column(buttons, classes="answers"), classes="ruled")


def _offer(menu: widgets.Dropdown, nothing: str, labels: dict[str, str], chosen: str | None) -> None:
    options = ((nothing, ""), *((style.one_line(label, 80), value) for value, label in labels.items()))
    if menu.options != options:
        menu.options = options
        menu.index = list(labels).index(chosen) + 1 if chosen in labels else 0
