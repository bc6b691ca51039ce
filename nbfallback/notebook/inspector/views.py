"""The inspector's panes. Each function gathers the values for one macro of inspector.html."""

import shlex
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from nbfallback.errors import describe
from nbfallback.notebook.inspector.listing import REPLACED, BatchHeading, ListedRun, is_replaced
from nbfallback.notebook.inspector.state import RUNS_ON_A_PAGE, InspectorState
from nbfallback.render.conversation import longest_part, run_conversation
from nbfallback.render.style import AMBER, GREY, Mark
from nbfallback.render.templates import PANEL, macros
from nbfallback.render.view import CardView, Extras, Note, card_view
from nbfallback.runner.view import RunView
from nbfallback.store import records as stored
from nbfallback.text import one_line, signature

Html = Any
"""The `Markup` that a macro returns."""

MOST_RECORDS = 100


def templates() -> Any:
    return macros("notebook/inspector/inspector.html")


# The list of runs


def title(state: InspectorState) -> Html:
    """It says where the journal is: with no password, and from the working folder if it is inside."""
    place = state.journal.name
    if Path(place).is_relative_to(Path.cwd()):
        place = Path(place).relative_to(Path.cwd()).as_posix()
    return templates().journal_title(state.total, one_line(place, 200))


def list_entry(state: InspectorState, entry: BatchHeading | ListedRun) -> Html:
    if isinstance(entry, BatchHeading):
        return templates().batch_heading(entry.name)
    return templates().run_row(entry, is_open(state, entry))


def is_open(state: InspectorState, entry: ListedRun) -> bool:
    return state.run is not None and state.run.id == entry.row.run_id


def position(state: InspectorState) -> str:
    scope = "" if state.wanted.run_ids is None else " from this kernel"
    if not state.matches:
        return f"No run{scope} matches." if state.total else f"No runs{scope} yet."
    first = state.page * RUNS_ON_A_PAGE + 1
    return f"{first:,}–{first + len(state.rows) - 1:,} of {state.matches:,}{scope}"


def list_foot(state: InspectorState) -> Html:
    return templates().list_foot(command(state, "runs", *filter_flags(state)))


def filter_flags(state: InspectorState) -> list[str]:
    given = {field.name: getattr(state.wanted, field.name) for field in fields(state.wanted) if field.name != "run_ids"}
    return [f"--{name.replace('_', '-')}={shlex.quote(str(value))}" for name, value in given.items() if value]


def command(state: InspectorState, table: str, *words: str) -> str:
    """The line that gives a table as a DataFrame."""
    return one_line(" ".join(["%journal", table, *words, state.journal_flag]), 400)


# The run that is open


def run_card(state: InspectorState, run: RunView) -> CardView:
    """Its card, with what the journal knows beyond its records."""
    card = card_view(run, Extras(variable=None))
    if state.moved_from:
        moved = f"Run {one_line(state.moved_from, 200)} was open here. It has gone on as this run."
        card = card._replace(notes=(Note(moved, AMBER), *card.notes))
    if state.row and state.row.stale:
        stale = Note(f"Stale: {one_line(state.row.stale, 1000)}.", AMBER)
        card = card._replace(badges=(Mark("!", "Stale", AMBER), *card.badges), notes=(stale, *card.notes))
    if state.row and is_replaced(state.row):
        over = Note("It waits for nothing now. Should its data change back, its cell will take it up again.", GREY)
        card = card._replace(status=REPLACED, notes=(card.notes[0], over), questions=(), advice="")
    return card


def conversation_pane(state: InspectorState, run: RunView, card: CardView) -> Html:
    turns = run_conversation(run, state.step)
    partial_text = card.text if card.is_partial and state.step == state.steps else ""
    return templates().conversation_pane(turns, longest_part(turns), partial_text, bool(run.state.header.parent))


def records_pane(state: InspectorState, run: RunView, with_bodies: bool = True) -> Html:
    records = run.state.records
    if state.step < state.steps:
        later = (index for index, record in enumerate(records) if getattr(record.entry, "step", 0) > state.step)
        records = records[: next(later, len(records))]
    return macros(PANEL).pin_and_claim(run.state.pin, state.claim) + record_table(records, with_bodies)


def run_foot(state: InspectorState, run: RunView, card: CardView, table: str) -> Html:
    return templates().run_foot(card, run.state.header.created_at, command(state, table, shlex.quote(run.id)))


class RecordRow(NamedTuple):
    record: stored.Record
    words: str
    is_pin: bool
    body: str
    """Its JSON, if the row opens to show that."""


def record_table(records: Sequence[stored.Record], with_bodies: bool) -> Html:
    """The latest records, and every pin."""
    rows = []
    for index, record in enumerate(records):
        is_pin = isinstance(record.entry, stored.PinEntry)
        if is_pin or index >= len(records) - MOST_RECORDS:
            words = one_line(_entry_in_words(record.entry), 160)
            body = stored.encode_entry(record.entry).decode() if with_bodies else ""
            rows.append(RecordRow(record, f"kept · {words}" if record.inherited else words, is_pin, body))
    return macros(PANEL).record_table(rows, hidden=len(records) - len(rows))


def _entry_in_words(entry: stored.Entry) -> str:
    match entry:
        case stored.RequestEntry():
            return entry.prompt.text
        case stored.OriginEntry():
            return f"{entry.reason} at step {entry.step}"
        case stored.PinEntry():
            return f"pin: {entry.model}"
        case stored.AttemptEntry(attempt=attempt):
            return f"{attempt.model}: {describe(attempt.outcome, attempt.http_status)}"
        case stored.ResponseEntry():
            calls = [signature(call.name, call.arguments) for call in entry.message.tool_calls[:3]]
            return f"calls {', '.join(calls)}" if calls else entry.message.text
        case stored.RejectionEntry():
            return f"{entry.model} was passed over: {describe(entry.kind)}"
        case stored.RepairEntry():
            return entry.text
    return _call_entry_in_words(entry)


def _call_entry_in_words(entry: stored.CallEntry) -> str:
    match entry:
        case stored.IntentEntry():
            return f"{entry.name} begins ({entry.effect})"
        case stored.RaisedEntry():
            return f"{entry.name} raised {entry.error}"
        case stored.QuestionEntry():
            return f"{entry.name} waits ({entry.reason})"
        case stored.DecisionEntry():
            return f"{entry.name}: {entry.decision}"
        case stored.ResultEntry():
            how = "" if entry.outcome == "ok" else f" ({entry.outcome})"
            return f"{entry.name}{how} → {entry.content}"
    return entry.name
