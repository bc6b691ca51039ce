"""The inspector's panes as HTML, and the snapshot that is made of them. Nothing here reads the journal."""

import shlex
from pathlib import Path

from markupsafe import Markup

from nbfallback.notebook.inspector import charts, parts, records
from nbfallback.notebook.inspector.browsing import PAGE, Browsing
from nbfallback.render import conversation, facts, style, timeline
from nbfallback.render.html import footer, header, waiting_calls
from nbfallback.render.plain import plain
from nbfallback.render.style import LINE, MONO, MUTED, NOTHING, SMALL, div, one_line, span
from nbfallback.run import Run
from nbfallback.store.queries import RunRow


def place(view: Browsing) -> str:
    """Where the journal is: with no password, and from the working folder if it is inside."""
    path = Path(view.journal.name)
    return one_line(
        path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else view.journal.name, 200
    )


def title(view: Browsing) -> Markup:
    return parts.title("Journal", f"{style.count(view.total, 'run')} · " + style.varying(place(view)))


def call(view: Browsing, table: str, *words: str) -> Markup:
    """The line that gives a table as a DataFrame."""
    line = one_line(" ".join(["%journal", table, *map(shlex.quote, words), view.flags]), 400)
    return parts.code(line)


def runs_call(view: Browsing) -> Markup:
    return call(view, "runs", *(f"--{name}={value}" for name, value in vars(view.wanted).items() if value))


def run_row(row: RunRow, chosen: bool) -> Markup:
    status = facts.STATUSES[row.status]
    edge = f"border-left:3px solid {style.BLUE if chosen else 'transparent'}"
    fill = f"background:{style.tint(style.BLUE, 0.1)}" if chosen else ""
    line = "display:flex;gap:8px;justify-content:space-between"
    about = " · ".join(filter(None, [row.status, one_line(row.model or "", 60)]))
    return div(
        f"padding:6px 14px 6px 11px;border-bottom:{LINE};{edge};{fill}",
        div(f"font-size:13px;{parts.CUT}", style.glyph(status.symbol, status.colour), one_line(row.prompt, 120)),
        parts.line(
            f"{line};font-size:11.5px;{MUTED};margin-left:17px",
            span(f"flex:1 1 auto;{parts.CUT}", about),
            span(f"flex:0 0 auto;max-width:45%;{MONO};{parts.CUT}", one_line(row.run_id, 60)),
        ),
    )


def position(view: Browsing) -> str:
    if not view.matches:
        return "No run matches." if view.total else "No runs yet."
    first = view.page * PAGE + 1
    return f"{first:,}–{first + len(view.rows) - 1:,} of {view.matches:,}"


def nothing_chosen(view: Browsing) -> Markup:
    advice = "Change the filters to find a run." if view.total else "Runs appear here as they are written."
    return div(f"{MUTED};padding:48px 14px;text-align:center;font-size:13px", advice)


def run_head(run: Run) -> Markup:
    """How the run stands, and all its attempts: were they cut at the step, the slider would move as it is dragged."""
    state = run.state
    bars = timeline.lay_out(state.steps, state.pinned)
    notes = (style.callout(note.colour, note.text) for note in facts.notes(run, facts.Extras()))
    top = header(facts.STATUSES[run.status], facts.byline(run), facts.marks(run))
    return top + timeline.timeline(bars) + NOTHING.join(notes)


def talk(view: Browsing, run: Run) -> Markup:
    said = [run.state.request.prompt]
    for step in run.state.steps[: view.step]:
        # A call with no result yet has told the model nothing.
        said += step.messages()[: None if all(each.result for each in step.calls) else 1]
    text, partial = facts.body(run)
    cut = style.callout(style.RED, "Partial text, not an answer:\n", style.clip(text, 2000))
    return conversation.conversation(said, run.state.request.system) + cut * (partial and view.step == view.steps)


def record_pane(view: Browsing, run: Run, bodies: bool = True) -> Markup:
    table = records.record_table(records.up_to(run.state, view.step), bodies)
    return records.pin_and_claim(run.state, view.holder) + table


def run_foot(view: Browsing, run: Run, table: str) -> Markup:
    started = style.varying(style.date(run.state.header.created_at))
    return footer([*facts.totals(run), started], one_line(run.id, 200), div(MUTED, call(view, table, run.id)))


def summary(view: Browsing) -> Markup:
    return charts.overview(view.summary, view.total, lambda table: call(view, table))


def snapshot(view: Browsing) -> parts.Bundle:
    run = view.run
    listed = NOTHING.join(run_row(row, bool(run and run.id == row.run_id)) for row in view.rows)
    chosen = _run_snapshot(view, run) if run else nothing_chosen(view)
    panes = parts.side_by_side(listed + parts.remark(position(view)), chosen, (1, 100), (299, 440))
    page = parts.snapshot(title(view), panes, div(f"border-top:{LINE}", summary(view)) if view.total else NOTHING)
    return {"text/plain": _plain(view), "text/html": str(page)}


def _run_snapshot(view: Browsing, run: Run) -> Markup:
    partly = parts.remark(f"As far as step {view.step} of {view.steps}.") if view.step < view.steps else NOTHING
    folded = div(f"padding:0 14px 6px;{SMALL}", style.fold("Records", record_pane(view, run, bodies=False)))
    pieces = (
        run_head(run),
        waiting_calls(run, advised=False),
        partly,
        talk(view, run),
        folded,
        run_foot(view, run, "messages"),
    )
    return NOTHING.join(pieces)


def _plain(view: Browsing) -> str:
    lines = [f"Journal, {style.count(view.total, 'run')}"]
    for row in view.rows:
        pointer = ">" if view.run and view.run.id == row.run_id else " "
        about = f"{row.status:11} {one_line(row.run_id, 40):16}  {one_line(row.model or '-', 40)}"
        lines.append(f"{pointer} {facts.STATUSES[row.status].symbol} {about}  {one_line(row.prompt, 50)}")
    lines.append(f"  {position(view)}")
    for each in view.summary.candidates[: charts.MOST_CANDIDATES]:
        tallies = (charts.outcome_in_words(tally) for tally in view.summary.outcomes if tally.model == each.model)
        lines.append(f"{one_line(each.model, 80)}: {', '.join(tallies)}; {style.money(each.cost)}")
    return "\n".join([*lines, *(["", plain(view.run, facts.Extras())] if view.run else [])])
