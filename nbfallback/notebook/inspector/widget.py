"""The inspector's controls. Each changes the `InspectorState`, and `draw` then makes every widget agree with it."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any

from nbfallback.errors import RunPausedError
from nbfallback.notebook.buttons import DecisionButtons
from nbfallback.notebook.inspector import views
from nbfallback.notebook.inspector.state import RUNS_ON_A_PAGE, InspectorState
from nbfallback.notebook.panel import Panel
from nbfallback.notebook.widgets import Refresh, Widget, button, close, column, html, make, row, set_visible
from nbfallback.render import Bundle
from nbfallback.render.style import AMBER, BLUE
from nbfallback.render.templates import CARD, PANEL, macros
from nbfallback.render.view import CardView, card_view
from nbfallback.run import Run
from nbfallback.store.filters import STATUSES, RunFilter
from nbfallback.text import one_line

RUNS = "Runs"
SUMMARY = "Summary"
CONVERSATION = "Conversation"
RECORDS = "Records"
FORK = "Fork and compare"
_TABLE_BEHIND = {CONVERSATION: "messages", RECORDS: "records", FORK: "attempts"}


class Inspector(Panel):
    def __init__(self, state: InspectorState) -> None:
        super().__init__()
        self.state = state
        self._drawn_questions: object = None
        self._drawn_slider: object = None
        self._compared_run_id: str | None = None
        self._title = html(classes="grow")
        self._tabs = self._control("ToggleButtons", "tabs", self._switch_tab, options=[RUNS, SUMMARY])
        self._runs = row(self._list_pane(), self._run_pane(), classes="split")
        self._summary = html()
        self.assemble([self._title, self._tabs], self._runs, self._summary, classes="inspector")

    def _control(self, kind: str, classes: str, on_change: Callable[[], object], **traits: Any) -> Widget:
        control = make(kind, classes, **traits)
        control.observe(self.handler(on_change), "value")
        return control

    def _list_pane(self) -> Widget:
        wanted = self.state.wanted
        self._search = self._control(
            "Text", "whole", self._filter, value=wanted.search or "", placeholder="Search, then press Enter"
        )
        self._search.continuous_update = False
        statuses = [("Any status", ""), *((status.capitalize(), status) for status in STATUSES)]
        self._status = self._control(
            "Dropdown", "grow", self._filter, options=statuses, value=wanted.status or "", tooltip="Status"
        )
        self._model = self._control("Dropdown", "grow", self._filter, tooltip="Model")
        self._rows = [
            column(html(), button("", self.handler(partial(self._pick, index))), classes="entry")
            for index in range(RUNS_ON_A_PAGE)
        ]
        self._position = html(classes="grow")
        self._newer = button("Newer", self.handler(partial(self._turn_page, -1)))
        self._older = button("Older", self.handler(partial(self._turn_page, 1)))
        self._list_foot = html()
        filters = row(self._search, self._status, self._model, classes="bar ruled")
        pager = row(self._position, self._newer, self._older)
        return column(filters, column(*self._rows, classes="entries"), pager, self._list_foot, classes="side")

    def _run_pane(self) -> Widget:
        self._head = html()
        self._questions = column()
        self._run_tabs = self._control("ToggleButtons", "tabs", self._keep_run, options=[CONVERSATION, RECORDS, FORK])
        self._slider = self._control("IntSlider", "step", self._slide, description="Step")
        self._fork_warning = html()
        self._fork_model = make("Text", "grow", placeholder="Another model, such as sim/ok (optional)")
        self._fork_button = button("Fork", self._fork)
        self._other_run = self._control("Dropdown", "whole", self._keep_run, description="Compare with")
        self._fork_bar = column(self._fork_warning, row(self._fork_model, self._fork_button, self._other_run))
        self._pane = html(classes="scroll")
        tab_bar = row(self._run_tabs, self._slider, classes="bar spread ruled")
        self._details = column(self._questions, tab_bar, self._fork_bar, self._pane)
        self._foot = html(classes="last")
        return column(self._head, self.notice, self._details, self._foot, classes="main")

    def snapshot(self) -> Bundle:
        return views.snapshot(self.state)

    def refreshes(self) -> list[Refresh]:
        def redraw_if_changed(read: Callable[[], bool]) -> None:
            if read():
                self.redraw()

        seconds = {self.state.read_run: 0.3, self.state.read_page: 0.5, self.state.read_summary: 2.0}
        return [Refresh(partial(redraw_if_changed, read), every, slowdown=30) for read, every in seconds.items()]

    # What the controls do

    def _switch_tab(self) -> None:
        if self._tabs.value == SUMMARY:
            self.state.read_summary()

    def _filter(self) -> None:
        self.state.wanted = RunFilter(
            status=self._status.value or None,
            model=self._model.value.strip() or None,
            search=self._search.value.strip() or None,
        )
        self.state.page = 0
        self.state.read_page()
        self.state.read_run()

    def _turn_page(self, pages: int) -> None:
        self._keep_run()
        self.state.page += pages
        self.state.read_page()

    def _pick(self, index: int) -> None:
        if index < len(self.state.rows):
            self.state.choose(self.state.rows[index].run_id)

    def _keep_run(self) -> None:
        """The user is working with the run that is shown, so a newer one must not replace it."""
        self.state.is_chosen = self.state.run is not None

    def _slide(self) -> None:
        self.state.step = self._slider.value

    def _fork(self) -> None:
        with self.showing_errors():
            with self.lock:
                source = self.state.run
                if source is None:
                    return
                models = self._fork_model.value.replace(",", " ").split()
                fork = source.fork(max(self.state.step, 1), model=models or None, resume=False)
                self.state.choose(fork.id)
                self.state.read_page()
                self.redraw()
            self._resume(fork)

    def _resume(self, run: Run) -> None:
        """The lock is not held while the run takes its steps, so that the panel goes on following it."""
        self._keep_run()
        with self.showing_errors():
            try:
                if not run.notice and not run.pending:
                    with suppress(RunPausedError):  # its next question is about to be shown
                        run.retry()
            finally:
                with self.lock:
                    self.state.read_page()
                    self.state.read_run()
                    self.redraw()
            if run.notice:
                self.tell(run.notice, BLUE)

    # Drawing

    def draw(self) -> None:
        state = self.state
        self._title.value = views.title(state)
        set_visible(self._runs, self._tabs.value == RUNS)
        set_visible(self._summary, self._tabs.value == SUMMARY)
        if self._tabs.value == SUMMARY:
            self._summary.value = views.summary_pane(state)
        self._draw_list()
        set_visible(self._details, state.run is not None)
        if state.run:
            self._draw_run(state.run)
        else:
            self._head.value = macros(PANEL).nothing_chosen(state.total > 0)
            self._pane.value = self._foot.value = ""

    def _draw_list(self) -> None:
        state = self.state
        models = [candidate.model for candidate in state.summary.candidates if candidate.wins] + [state.wanted.model]
        _set_options(self._model, "Any model", {model: model for model in models if model}, state.wanted.model)
        for index, entry in enumerate(self._rows):
            set_visible(entry, index < len(state.rows))
            text, opener = entry.children
            if index < len(state.rows):
                text.value = views.run_row(state, state.rows[index])
                opener.description = opener.tooltip = f"Open run {one_line(state.rows[index].run_id, 200)}"
            else:
                text.value = opener.description = opener.tooltip = ""
        self._position.value = macros(PANEL).page_position(views.position(state))
        self._newer.disabled = state.page == 0
        self._older.disabled = (state.page + 1) * RUNS_ON_A_PAGE >= state.matches
        for pager in (self._newer, self._older):
            set_visible(pager, state.matches > RUNS_ON_A_PAGE)
        self._list_foot.value = views.list_foot(state)

    def _draw_run(self, run: Run) -> None:
        state, tab, card = self.state, self._run_tabs.value, card_view(run)
        self._head.value = macros(PANEL).run_head(card)
        self._draw_questions(run, card)
        self._draw_slider()
        self._draw_fork_bar(run)
        if tab == CONVERSATION:
            self._pane.value = views.conversation_pane(state, run, card)
        elif tab == RECORDS:
            self._pane.value = views.records_pane(state, run)
        else:
            self._draw_comparison(run)
        self._foot.value = views.run_foot(state, run, card, _TABLE_BEHIND[tab])

    def _draw_questions(self, run: Run, card: CardView) -> None:
        """Each new question gets new buttons, so that a click which arrives late answers no other."""
        if self._drawn_questions == (run.id, run.pending):
            return
        self._drawn_questions = (run.id, run.pending)
        old, new = self._questions.children, []
        if run.pending:
            # The buttons get a copy, because a decision changes the object that it is made through.
            buttons = DecisionButtons(copy(run), self._resume)
            questions = html(macros(CARD).questions(card, with_advice=False))
            new.append(column(questions, column(buttons.root, classes="answers"), classes="ruled"))
        self._questions.children = new
        for box in old:
            close(box)

    def _draw_slider(self) -> None:
        """It is set only after a change, or that would undo a drag that is waiting for the lock."""
        step, steps = self.state.step, self.state.steps
        if self._drawn_slider != (step, steps):
            self._drawn_slider = (step, steps)
            self._slider.max = max(steps, 1)
            self._slider.value = step
            self._slider.disabled = steps == 0

    def _draw_fork_bar(self, run: Run) -> None:
        step = self.state.step
        set_visible(self._fork_bar, self._run_tabs.value == FORK)
        self._fork_button.description = f"Fork: ask step {max(step, 1)} again"
        writes = ", ".join(dict.fromkeys(call.name for call in run.tool_calls if call.intent and call.step >= step))
        warning = f"A fork from here may call {one_line(writes, 200)} again. It will ask first."
        self._fork_warning.value = macros(CARD).callout(AMBER, warning) if writes else ""

    def _draw_comparison(self, run: Run) -> None:
        """A fork opens beside its origin. The user's choice is kept while the list is paged or filtered."""
        journal, origin, other = self.state.journal, run.state.header.origin, self._other_run.value
        if self._compared_run_id != run.id:
            self._compared_run_id, other = run.id, origin or other
        labels = {run_id: run_id for run_id in (origin, other) if run_id and run_id in journal}
        labels |= {listed.run_id: f"{listed.run_id}: {listed.prompt}" for listed in self.state.rows}
        labels.pop(run.id, None)
        _set_options(self._other_run, "Choose a run", labels, other)
        if self._other_run.value:
            self._pane.value = views.comparison(run, journal[self._other_run.value])
        else:
            about_forks = "A fork keeps the steps before the chosen one and asks from there, as a new run."
            self._pane.value = macros(PANEL).remark(about_forks)


def _set_options(menu: Widget, no_choice: str, labels: dict[str, str], chosen: str | None) -> None:
    """`labels` maps each value to its label, and `no_choice` labels the empty value."""
    options = ((no_choice, ""), *((one_line(label, 80), value) for value, label in labels.items()))
    if menu.options != options:
        menu.options = options
        menu.index = list(labels).index(chosen) + 1 if chosen in labels else 0
