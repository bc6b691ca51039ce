"""The inspector's panes, and the snapshot that is made of them. Nothing here reads the journal.

Each function gathers the values for one macro of `render/panel.html`.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

from nbfallback.errors import describe
from nbfallback.messages import CostTotal
from nbfallback.notebook.inspector.state import RUNS_ON_A_PAGE, InspectorState
from nbfallback.notebook.widgets import in_kernel
from nbfallback.render import Bundle, as_text
from nbfallback.render.conversation import conversation
from nbfallback.render.style import AMBER, BLUE, GREEN, GREY, RED, VIOLET, duration, excerpt, money, tint
from nbfallback.render.templates import PANEL, macros
from nbfallback.render.view import STATUSES, CardView, card_view
from nbfallback.run import Run
from nbfallback.store import records as stored
from nbfallback.store.queries import RunRow
from nbfallback.store.summary import NOT_FAILURES, ModelSummary, OutcomeCount, Summary
from nbfallback.text import one_line, plural, signature

Html = Any
"""The `Markup` that a macro returns."""

MOST_RECORDS = 100
MOST_CANDIDATES = 12
MOST_COMPARED_PARTS = 80
LONGEST_COMPARED_TEXT = 2000
_WORD = re.compile(r"\w+ ?|\s+|.")
_OUTCOME_COLOURS = {
    "ok": GREEN,
    "rate_limit": AMBER,
    "quota": "#a3663a",
    "timeout": VIOLET,
    "network": BLUE,
    "overloaded": "#d9709f",
    "incomplete": "#2a9d9f",
    "cancelled": GREY,
    "skipped": GREY,
}


# The list of runs


def title(state: InspectorState) -> Html:
    """It says where the journal is: with no password, and from the working folder if it is inside."""
    place = state.journal.name
    if Path(place).is_relative_to(Path.cwd()):
        place = Path(place).relative_to(Path.cwd()).as_posix()
    return macros(PANEL).journal_title(state.total, one_line(place, 200))


def run_row(state: InspectorState, row: RunRow) -> Html:
    return macros(PANEL).run_row(row, STATUSES[row.status], _is_shown(state, row))


def position(state: InspectorState) -> str:
    scope = "" if state.wanted.run_ids is None else " from this kernel"
    if not state.matches:
        return f"No run{scope} matches." if state.total else f"No runs{scope} yet."
    first = state.page * RUNS_ON_A_PAGE + 1
    return f"{first:,}–{first + len(state.rows) - 1:,} of {state.matches:,}{scope}"


def list_foot(state: InspectorState) -> Html:
    filters = [f"--{name}={value}" for name, value in asdict(state.wanted).items() if value]
    return macros(PANEL).list_foot(_command(state, "runs", *filters))


def _is_shown(state: InspectorState, row: RunRow) -> bool:
    return state.run is not None and state.run.id == row.run_id


def _command(state: InspectorState, table: str, *words: str) -> str:
    """The line that gives a table as a DataFrame."""
    return one_line(" ".join(["%journal", table, *map(shlex.quote, words), state.journal_flag]), 400)


# The chosen run


def conversation_pane(state: InspectorState, run: Run, card: CardView) -> Html:
    messages = [run.state.request.prompt]
    for step in run.steps[: state.step]:
        # The model is told the results only once every call of the step has one.
        has_all_results = all(call.result for call in step.calls)
        messages += step.messages() if has_all_results else step.messages()[:1]
    partial_text = card.text if card.is_partial and state.step == state.steps else ""
    return macros(PANEL).conversation_pane(conversation(messages, run.state.request.system), partial_text)


def records_pane(state: InspectorState, run: Run, with_bodies: bool = True) -> Html:
    records = run.state.records
    if state.step < state.steps:
        later = (index for index, record in enumerate(records) if getattr(record.entry, "step", 0) > state.step)
        records = records[: next(later, len(records))]
    return macros(PANEL).pin_and_claim(run.state.pin, state.claim) + record_table(records, with_bodies)


def run_foot(state: InspectorState, run: Run, card: CardView, table: str) -> Html:
    return macros(PANEL).run_foot(card, run.state.header.created_at, _command(state, table, run.id))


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
            return f"{entry.name} → {entry.content}"
    return entry.name


# Two runs side by side


class Passage(NamedTuple):
    text: str
    differs: bool


class ComparedPart(NamedTuple):
    label: str
    is_same: bool
    ours: Sequence[Passage]
    theirs: Sequence[Passage]


def comparison(run: Run, other: Run) -> Html:
    parts = list(run.diff(other).itertuples(index=False, name=None))
    differing = [part for part in parts if not part[-1]]
    shown = parts if len(parts) <= MOST_COMPARED_PARTS else differing[:MOST_COMPARED_PARTS]
    verdict = f"{len(differing):,} of {plural(len(parts), 'part')} {'differs' if len(differing) == 1 else 'differ'}."
    if len(shown) < len(parts):
        verdict += f" {len(parts) - len(shown):,} are not shown."
    rows = []
    for step, role, kind, ours, theirs, is_same in shown:
        rows.append(ComparedPart(_part_label(step, role, kind), is_same, *_passages(ours, theirs, is_same)))
    return macros(PANEL).comparison(verdict, (run.id, other.id), rows)


def _part_label(step: int, role: str, kind: str) -> str:
    if step:
        return f"{step} · {kind.replace('_', ' ')}"
    return "system" if role == "system" else "prompt"


def _passages(ours: object, theirs: object, is_same: bool) -> tuple[list[Passage], list[Passage]]:
    """Each side's text, divided where the words begin or cease to differ. A side that lacks the part has no text."""
    our_text = excerpt(ours, LONGEST_COMPARED_TEXT) if isinstance(ours, str) else ""
    their_text = excerpt(theirs, LONGEST_COMPARED_TEXT) if isinstance(theirs, str) else ""
    if is_same:
        shared = [Passage(one_line(our_text, 200), differs=False)]
        return shared, shared
    our_words, their_words = _WORD.findall(our_text), _WORD.findall(their_text)
    left, right = [], []
    for change, start, end, their_start, their_end in SequenceMatcher(None, our_words, their_words).get_opcodes():
        if end > start:
            left.append(Passage("".join(our_words[start:end]), differs=change != "equal"))
        if their_end > their_start:
            right.append(Passage("".join(their_words[their_start:their_end]), differs=change != "equal"))
    return left, right


# The summary


class Segment(NamedTuple):
    size: float
    colour: str
    label: str


class ChartRow(NamedTuple):
    candidate: ModelSummary
    segments: Sequence[Segment]

    @property
    def size(self) -> float:
        return sum(segment.size for segment in self.segments)


def summary_pane(state: InspectorState) -> Html:
    candidates = state.summary.candidates
    if not candidates:
        return macros(PANEL).remark("No model has been asked yet.")
    shown = sorted(candidates, key=lambda each: each.attempts, reverse=True)[:MOST_CANDIDATES]
    return macros(PANEL).summary(
        figures=_figures(candidates, state.total),
        outcomes=[_outcomes_row(each, state.summary) for each in shown],
        latencies=[_latency_row(each) for each in shown if each.wins],
        costs=[_cost_row(each) for each in shown if each.wins or each.cost],
        hidden=len(candidates) - len(shown),
        outcomes_command=_command(state, "outcomes"),
        summary_command=_command(state, "summary"),
    )


def _figures(candidates: Sequence[ModelSummary], runs: int) -> dict[str, str]:
    attempts = sum(each.attempts for each in candidates)
    failures = sum(each.failures for each in candidates)
    under_one_percent = failures * 100 < attempts
    return {
        "Runs": f"{runs:,}",
        "Attempts": f"{attempts:,}",
        "Failed attempts": f"{failures:,}" if under_one_percent else f"{failures / attempts:.0%}",
        "Tokens": f"{sum(each.input_tokens + each.output_tokens for each in candidates):,}",
        "Cost": _cost_of_all(candidates),
    }


def _cost_of_all(candidates: Sequence[ModelSummary]) -> str:
    total = CostTotal()
    for candidate in candidates:
        total.add(candidate.cost, candidate.model)
    if not total.unpriced:
        return money(total.known)
    return f"over {money(total.known)}" if total.known >= 0.0001 else "unknown"


def _outcomes_row(candidate: ModelSummary, summary: Summary) -> ChartRow:
    """Wins come first, then failures, and then attempts that were neither."""
    counts = [count for count in summary.outcomes if count.model == candidate.model]
    counts.sort(key=lambda count: (count.outcome != "ok", count.outcome in NOT_FAILURES, -count.attempts))
    segments = [
        Segment(count.attempts, _OUTCOME_COLOURS.get(count.outcome, RED), _outcome_in_words(count)) for count in counts
    ]
    return ChartRow(candidate, segments)


def _outcome_in_words(count: OutcomeCount) -> str:
    outcome = "won" if count.outcome == "ok" else one_line(describe(count.outcome), 40)
    return f"{count.attempts:,} × {outcome}"


def _latency_row(candidate: ModelSummary) -> ChartRow:
    median, slow = candidate.seconds_p50 or 0.0, candidate.seconds_p95 or 0.0
    segments = [Segment(median, BLUE, duration(median)), Segment(slow - median, tint(BLUE, 0.35), duration(slow))]
    return ChartRow(candidate, segments)


def _cost_row(candidate: ModelSummary) -> ChartRow:
    return ChartRow(candidate, [Segment(candidate.cost or 0.0, VIOLET, money(candidate.cost))])


# The snapshot


def snapshot(state: InspectorState) -> Bundle:
    """What the notebook saves."""
    if in_kernel() and not state.may_save_others:
        state = state.narrowed_to_own_runs()
    lines = _snapshot_lines(state)
    if state.run:
        run, card = state.run, card_view(state.run)
        lines += ["", as_text(card)]
        chosen = macros(PANEL).run_snapshot(
            run=card,
            step=state.step,
            steps=state.steps,
            conversation=conversation_pane(state, run, card),
            records=records_pane(state, run, with_bodies=False),
            foot=run_foot(state, run, card, "messages"),
        )
    else:
        chosen = macros(PANEL).nothing_chosen(state.total > 0)
    page = macros(PANEL).journal_snapshot(
        title=title(state),
        rows=[run_row(state, row) for row in state.rows],
        position=position(state),
        chosen=chosen,
        summary=summary_pane(state) if state.total else "",
    )
    return {"text/plain": "\n".join(lines), "text/html": str(page)}


def _snapshot_lines(state: InspectorState) -> list[str]:
    lines = [f"Journal, {plural(state.total, 'run')}"]
    for row in state.rows:
        pointer = ">" if _is_shown(state, row) else " "
        about = f"{row.status:11} {one_line(row.run_id, 40):16}  {one_line(row.model or '-', 40)}"
        lines.append(f"{pointer} {STATUSES[row.status].symbol} {about}  {one_line(row.prompt, 50)}")
    lines.append(f"  {position(state)}")
    for candidate in state.summary.candidates[:MOST_CANDIDATES]:
        outcomes = [_outcome_in_words(count) for count in state.summary.outcomes if count.model == candidate.model]
        lines.append(f"{one_line(candidate.model, 80)}: {', '.join(outcomes)}; {money(candidate.cost)}")
    return lines
