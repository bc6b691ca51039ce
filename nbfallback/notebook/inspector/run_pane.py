"""The inspector's right side: the run that is open, and what can be done with it.

A button that spends money or answers a question is made for one run, and counts once.
"""

import threading
from collections.abc import Callable
from functools import partial

from nbfallback.errors import NbfallbackError, RunPausedError
from nbfallback.notebook.buttons import DOUBLE_CLICK_SECONDS, DecisionButtons, has_buttons
from nbfallback.notebook.inspector import views
from nbfallback.notebook.inspector.comparison import compare
from nbfallback.notebook.inspector.listing import ListedRun, is_replaced
from nbfallback.notebook.inspector.menu import Menu
from nbfallback.notebook.inspector.state import InspectorState
from nbfallback.notebook.panel import Panel
from nbfallback.notebook.widgets import Widget, button, close, column, html, make, row, set_visible
from nbfallback.render.style import AMBER, BLUE
from nbfallback.render.templates import CARD, macros
from nbfallback.render.view import CardView
from nbfallback.run import Run
from nbfallback.runner.changes import revision
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.view import RunView
from nbfallback.text import one_line, plural

CONVERSATION = "Conversation"
RECORDS = "Records"
FORK = "Fork and compare"
_TABLE_BEHIND = {CONVERSATION: "messages", RECORDS: "records", FORK: "attempts"}


class RunPane:
    def __init__(self, panel: Panel, state: InspectorState) -> None:
        self._panel, self._state = panel, state
        self._drawn: dict[str, object] = {}
        """What each piece was last drawn from."""
        self._other_id = ""
        """The run that the open one is compared with."""
        self._previous_id = ""
        self._fork_button: _ForkButton | None = None
        self._retired_buttons: Widget = None

        self._head = html()
        self._questions = column()
        self._tabs = make("ToggleButtons", "tabs", options=[CONVERSATION, RECORDS, FORK])
        self._tabs.observe(panel.handler(state.keep_run), "value")
        self._slider = make("IntSlider", "step", description="Step")
        self._slider.observe(panel.handler(self._slide), "value")
        self._fork_warning = html()
        self._fork_model = make("Text", "grow", placeholder="Another model, such as sim/ok (optional)")
        self._fork_place = row(classes="")
        self._other = Menu("whole", self._compare_with, description="Compare with")
        self._fork_bar = column(self._fork_warning, row(self._fork_model, self._fork_place, self._other.widget))
        self._body = make("HTMLMath", "html scroll")
        tab_bar = row(self._tabs, self._slider, classes="bar spread ruled")
        self._details = column(self._questions, tab_bar, self._fork_bar, self._body)
        self._relatives = button("", panel.handler(self._list_relatives), "quiet relatives")
        self._foot = html()
        last = column(self._relatives, self._foot, classes="last")
        self.root = column(self._head, panel.notice, self._details, last, classes="main")

    # What the controls do

    def _slide(self) -> None:
        self._state.step = self._slider.value

    def _compare_with(self, run_id: str) -> None:
        def choose() -> None:
            self._other_id = run_id

        self._panel.handler(choose)()

    def _list_relatives(self) -> None:
        if self._state.run:
            self._state.keep_run()
            self._state.filter_only(related_to=self._state.run.id)

    def _fork(self, source: RunView, step: int) -> None:
        run = Run(source.recorder, source.config)
        models = self._fork_model.value.replace(",", " ").split() or None
        with self._panel.showing_errors():
            run.check_fork(models)
            fork = run.fork(step, model=models, resume=False)
            with self._panel.lock:
                self._state.choose(fork.id)
                self._state.read_page()
                self._panel.redraw()
            self._resume(fork)

    def _refuse(self, reason: str) -> None:
        """The reason may be that the run has moved on. That is drawn first, or it would wipe the notice."""
        with self._panel.lock:
            self._state.read_run()
            self._panel.redraw()
            self._panel.tell(reason)

    def _resume(self, run: Run) -> None:
        """The lock is not held while the run takes its steps, so that the panel goes on following it."""
        state, began_as = self._state, run.last_seen().id
        with self._panel.showing_errors():
            try:
                run.resume()
            except NbfallbackError as error:
                if not (isinstance(error, RunPausedError) or str(error) == run.error):  # The pane itself shows those.
                    raise
            finally:
                with self._panel.lock:
                    if state.run and state.run.id == began_as != run.id:
                        state.choose(run.id, moved_from=began_as)
                    state.read_run()
                    state.read_page()
                    self._panel.redraw()
            if run.notice:
                self._panel.tell(run.notice, BLUE)

    # Drawing

    def _has_changed(self, piece: str, *sources: object) -> bool:
        """A piece is set only after a change, or that would undo what the user is doing with it."""
        before, self._drawn[piece] = self._drawn.get(piece), sources
        return before != sources

    def draw(self) -> None:
        state, run = self._state, self._state.run
        if self._has_changed("notice", run and revision(run)):
            self._panel.tell()  # What was said of the run as it was may no longer hold.
        set_visible(self._details, run is not None)
        set_visible(self._relatives, state.relatives > 0 and state.wanted.related_to is None)
        self._relatives.description = f"List it with its {plural(state.relatives, 'related run')}"
        if run is None:
            self._head.value = views.templates().nothing_chosen(state.total > 0)
            self._body.value = self._foot.value = ""
            self._drawn.pop("body", None)
            return
        tab, card = self._tabs.value, views.run_card(state, run)
        self._head.value = views.templates().run_head(card)
        self._draw_questions(run, card)
        if self._has_changed("slider", state.step, state.steps):
            self._slider.max = max(state.steps, 1)
            self._slider.value = state.step
            self._slider.disabled = state.steps == 0
        self._draw_fork_bar(run)
        other = self._find_other() if tab == FORK else None
        if self._has_changed("body", run, tab, state.step, other and revision(other)):
            self._body.value = views.templates().without_maths(self._render_body(run, card, other))
        self._foot.value = views.run_foot(state, run, card, _TABLE_BEHIND[tab])

    def _render_body(self, run: RunView, card: CardView, other: RunView | None) -> views.Html:
        if self._tabs.value == CONVERSATION:
            return views.conversation_pane(self._state, run, card)
        if self._tabs.value == RECORDS:
            return views.records_pane(self._state, run)
        return views.templates().comparison(compare(run, other) if other else None)

    def _draw_questions(self, run: RunView, card: CardView) -> None:
        """Each new question gets new buttons, so that a click which arrives late answers no other."""
        is_open = has_buttons(run) and not (self._state.row and is_replaced(self._state.row))
        if not self._has_changed("questions", is_open and revision(run)):
            return
        old, new = self._questions.children, []
        if is_open:
            buttons = DecisionButtons(
                run, self._resume, self._refuse, on_recorded=self._state.keep_run, are_replacing=bool(old)
            )
            questions = html(macros(CARD).questions(card, with_advice=False))
            new = [questions, column(buttons.root, classes="answers ruled")]
        self._questions.children = new
        if old:
            # The buttons stay open for a click that was made before the page heard of the change.
            self.close()
            close(old[0])
            self._retired_buttons = old[1]

    def close(self) -> None:
        """Close the widgets that are not under `root`."""
        if self._retired_buttons:
            close(self._retired_buttons)

    def _draw_fork_bar(self, run: RunView) -> None:
        state, previous = self._state, self._fork_button
        set_visible(self._fork_bar, self._tabs.value == FORK)
        if previous is None or previous.run_id != run.id:
            self._fork_button = _ForkButton(
                run.id, partial(self._fork, run), follows_a_fork=bool(previous and previous.is_used)
            )
            self._fork_place.children = [self._fork_button.widget]
            # A fork opens beside its origin. The run that was open before is offered too, wherever it is listed.
            self._other_id = run.state.header.origin or (self._other_id if self._other_id != run.id else "")
            self._other.reset()
            if previous:
                self._previous_id = previous.run_id
                close(previous.widget)
        assert self._fork_button
        self._fork_button.show(max(state.step, 1))
        writes = ", ".join(
            dict.fromkeys(call.name for call in run.tool_calls if call.intent and call.step >= state.step)
        )
        warning = f"A fork from here may call {one_line(writes, 200)} again. It will ask first."
        self._fork_warning.value = macros(CARD).callout(AMBER, warning) if writes else ""
        if self._tabs.value == FORK:
            labels = {run_id: run_id for run_id in (self._other_id, self._previous_id) if run_id}
            listed = [entry for entry in state.entries if isinstance(entry, ListedRun) and entry.row.run_id != run.id]
            labels |= {entry.row.run_id: f"{entry.row.run_id}: {entry.title}" for entry in listed}
            options = {run_id: one_line(label, 80) for run_id, label in labels.items()}
            self._other.show({"": "Choose a run"} | options, self._other_id)

    def _find_other(self) -> RunView | None:
        recorder = RunRecorder.find(self._state.journal.store, self._other_id) if self._other_id else None
        return RunView(recorder, None) if recorder else None


class _ForkButton:
    """It forks one run, at the step that it names. Each click greys it, so that a double click counts once."""

    def __init__(self, run_id: str, fork: Callable[[int], object], follows_a_fork: bool) -> None:
        self.run_id, self._fork = run_id, fork
        self.is_used = False
        self._step = 1
        self.widget = button("", self._click, on_arrival=self._grey, tooltip=f"Fork run {one_line(run_id, 200)}")
        if follows_a_fork:  # It takes the place of the button that was just clicked.
            self._grey()
            self._enable_soon()

    def show(self, step: int) -> None:
        self._step = step
        self.widget.description = f"Fork: ask step {step} again"

    def _grey(self) -> None:
        self.widget.disabled = True

    def _click(self) -> None:
        if not self.is_used:
            self.is_used = True
            self._grey()
            try:
                self._fork(self._step)
            finally:
                self._enable_soon()

    def _enable_soon(self) -> None:
        def enable() -> None:
            if self.widget.comm:  # A button that made a fork has been closed, and stays used.
                self.is_used = self.widget.disabled = False

        timer = threading.Timer(DOUBLE_CLICK_SECONDS, enable)
        timer.daemon = True
        timer.start()
