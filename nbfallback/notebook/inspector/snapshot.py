"""What a notebook saves of the inspector. It is put together from the same panes as the panel."""

from nbfallback.notebook.inspector import charts, views
from nbfallback.notebook.inspector.listing import BatchHeading, ListedRun
from nbfallback.notebook.inspector.state import InspectorState
from nbfallback.notebook.widgets import in_kernel
from nbfallback.render import Bundle, as_text
from nbfallback.render.style import model_name, money
from nbfallback.text import one_line, plural


def snapshot(state: InspectorState) -> Bundle:
    if in_kernel() and not state.may_save_others:
        state = state.narrowed_to_own_runs()
    lines = _lines(state)
    if state.run:
        run, card = state.run, views.run_card(state, state.run)
        lines += ["", as_text(card)]
        chosen = views.templates().run_snapshot(
            run=card,
            step=state.step,
            steps=state.steps,
            conversation=views.conversation_pane(state, run, card),
            records=views.records_pane(state, run, with_bodies=False),
            foot=views.run_foot(state, run, card, "messages"),
        )
    else:
        chosen = views.templates().nothing_chosen(state.total > 0)
    page = views.templates().journal_snapshot(
        title=views.title(state),
        filters=_filters(state),
        rows=[views.list_entry(state, entry) for entry in state.entries],
        position=views.position(state),
        chosen=chosen,
        summary=charts.summary_pane(state) if state.total else "",
    )
    return {"text/plain": "\n".join(lines), "text/html": str(page)}


def _filters(state: InspectorState) -> str:
    return one_line(" ".join(views.filter_flags(state)), 1400)


def _lines(state: InspectorState) -> list[str]:
    lines = [f"Journal, {plural(state.total, 'run')}"]
    if filters := _filters(state):
        lines.append(f"Filtered by {filters}")
    lines += [_entry_line(state, entry) for entry in state.entries]
    lines.append(f"  {views.position(state)}")
    for candidate in state.summary.candidates[: charts.MOST_CANDIDATES]:
        outcomes = map(charts.outcome_in_words, charts.outcomes_of(candidate, state.summary))
        lines.append(f"{model_name(candidate.model)}: {', '.join(outcomes)}; {money(candidate.cost)}")
    return lines


def _entry_line(state: InspectorState, entry: BatchHeading | ListedRun) -> str:
    if isinstance(entry, BatchHeading):
        return f"  Batch {one_line(entry.name, 100)}"
    row, pointer = entry.row, ">" if views.is_open(state, entry) else " "
    about = f"{entry.status.label.lower():11} {one_line(row.run_id, 40):16}  {model_name(row.model or '-')}"
    tags = [tag for tag in (entry.relation, "stale" if row.stale else "") if tag]
    title = ": ".join(filter(None, [", ".join(tags), one_line(entry.title, 50)]))
    return f"{pointer} {entry.status.symbol} {about}  {'  ' * entry.depth}{title}"
