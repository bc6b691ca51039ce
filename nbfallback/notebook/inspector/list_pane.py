"""The inspector's left side: the filters, and a page of runs."""

from collections.abc import Callable, Hashable
from functools import partial

from nbfallback.notebook.inspector import views
from nbfallback.notebook.inspector.listing import BatchHeading, ListedRun
from nbfallback.notebook.inspector.menu import Menu
from nbfallback.notebook.inspector.state import RUNS_ON_A_PAGE, InspectorState
from nbfallback.notebook.panel import Panel
from nbfallback.notebook.widgets import Widget, button, close, column, html, make, row, set_visible
from nbfallback.render.style import date, model_name
from nbfallback.store.filters import NO_BATCH, STATUSES, RunFilter, When
from nbfallback.store.groups import BatchRow, find_batches
from nbfallback.text import one_line

MOST_BATCHES = 50
MOST_KEPT_ENTRIES = 60
"""An entry that has left the page stays open for a while, so that a click on it which arrives late is not lost."""
_TIMES: dict[tuple[When | None, When | None], str] = {
    (None, None): "Any time",
    ("1h", None): "Last hour",
    ("24h", None): "Last 24 hours",
    ("7d", None): "Last 7 days",
    ("30d", None): "Last 30 days",
    (None, "30d"): "Over 30 days ago",
}


class ListPane:
    def __init__(self, panel: Panel, state: InspectorState) -> None:
        self._panel, self._state = panel, state
        self._batches: list[BatchRow] = []
        self._entries: dict[Hashable, Widget] = {}
        """Each is made for one run or batch, so a click opens what it was on. The least recently shown is first."""
        self._search = make("Text", "whole", placeholder="Search, then press Enter", continuous_update=False)
        self._search.observe(panel.handler(self._search_for_text), "value")
        self._drawn_search: str | None = None
        self._status = self._menu("Status", lambda status: state.filter(status=status or None))
        self._model = self._menu("Model", lambda pair: state.filter(tried=pair[0], model=pair[1]))
        self._batch = self._menu("Batch", lambda batch: state.filter(batch=batch or None))
        self._time = self._menu("Time", lambda pair: state.filter(since=pair[0], until=pair[1]))
        self._list = column(classes="entries")
        self._position = html(classes="grow")
        self._newer = button("Newer", panel.handler(partial(state.turn_page, -1)))
        self._older = button("Older", panel.handler(partial(state.turn_page, 1)))
        self._foot = html(classes="grow")
        self._clear = button("Clear filters", panel.handler(state.filter_only), "quiet")
        menus = [menu.widget for menu in (self._status, self._model, self._batch, self._time)]
        self.root = column(
            row(self._search, *menus, classes="bar ruled"),
            self._list,
            row(self._position, self._newer, self._older),
            row(self._foot, self._clear, classes="bar foot"),
            classes="side",
        )
        self.read_batches()

    def _menu(self, name: str, on_choice: Callable[..., object]) -> Menu:
        return Menu("grow", lambda value: self._panel.handler(partial(on_choice, value))(), tooltip=name)

    def read_batches(self) -> bool:
        before, self._batches = self._batches, find_batches(self._state.journal.store, MOST_BATCHES)
        return [each.batch for each in before] != [each.batch for each in self._batches]

    def _search_for_text(self) -> None:
        self._state.filter(search=self._search.value.strip() or None)
        self._drawn_search = self._state.wanted.search

    def draw(self) -> None:
        state = self._state
        self._draw_filters(state.wanted)
        before = self._list.children
        self._list.children = [self._entry(entry, at) for at, entry in enumerate(state.entries)]
        for gone in set(before) - set(self._list.children):
            gone.children[0].value = ""  # Its run may have been deleted.
        for key in list(self._entries)[:-MOST_KEPT_ENTRIES]:
            close(self._entries.pop(key))
        self._position.value = views.templates().page_position(views.position(state))
        self._newer.disabled = state.page == 0
        self._older.disabled = (state.page + 1) * RUNS_ON_A_PAGE >= state.matches
        for pager in (self._newer, self._older):
            set_visible(pager, state.matches > RUNS_ON_A_PAGE)
        self._foot.value = views.list_foot(state)
        set_visible(self._clear, state.wanted != RunFilter())

    def _draw_filters(self, wanted: RunFilter) -> None:
        """A filter that a flag has set gets an option of its own, if the menu has none for it."""
        if self._drawn_search != wanted.search:
            self._drawn_search, self._search.value = wanted.search, wanted.search or ""
        self._status.show({"": "Any status"} | {each: each.capitalize() for each in STATUSES}, wanted.status or "")

        candidates, chosen = self._state.summary.candidates, (wanted.tried, wanted.model)
        pairs = [(each.model, None) for each in candidates]
        winners = [(None, each.model) for each in candidates if each.wins]
        self._model.show({pair: _model_label(*pair) for pair in [(None, None), *pairs, *winners, chosen]}, chosen)

        batches = {"": "Any batch", NO_BATCH: "Not in a batch"}
        batches |= {each.batch: f"{one_line(each.name, 100)} · {date(each.created_at)}" for each in self._batches}
        batches.setdefault(wanted.batch or "", one_line(wanted.batch or "", 100))
        self._batch.show(batches, wanted.batch or "")

        span = (wanted.since, wanted.until)
        words = [f"{word} {when}" for word, when in zip(("since", "until"), span, strict=True) if when]
        self._time.show({**_TIMES, span: _TIMES.get(span, " ".join(words))}, span)

    def _entry(self, entry: BatchHeading | ListedRun, place: int) -> Widget:
        state = self._state
        if isinstance(entry, ListedRun):
            name, action = f"Open run {entry.row.run_id}", partial(state.choose, entry.row.run_id)
        else:
            name, action = f"Show only batch {entry.batch}", partial(state.filter, batch=entry.batch)
        # A batch has a heading above each of its stretches of rows.
        key = name, state.entries[:place].count(entry)
        widget = self._entries.pop(key, None)
        if widget is None:
            label = one_line(name, 220)
            widget = column(html(), button(label, self._panel.handler(action), tooltip=label), classes="entry")
        self._entries[key] = widget
        widget.children[0].value = views.list_entry(state, entry)
        return widget

    def close(self) -> None:
        for widget in self._entries.values():
            close(widget)


def _model_label(tried: str | None, answered: str | None) -> str:
    words = [f"Tried {model_name(tried)}" if tried else "", f"Answered by {model_name(answered)}" if answered else ""]
    return ", ".join(filter(None, words)) or "Any model"
