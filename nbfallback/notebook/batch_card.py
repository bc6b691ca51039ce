"""A batch as HTML and as text: live while it runs, and static at its end."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from markupsafe import Markup

from nbfallback.batch.progress import BatchProgress
from nbfallback.render import style
from nbfallback.render.facts import REPLAYED, SIMULATED, STATUSES, Mark, Note
from nbfallback.render.html import footer, header
from nbfallback.render.style import AMBER, BLUE, GREEN, GREY, LINE, MONO, MUTED, NOTHING, RED, SMALL, VIOLET, div, span

if TYPE_CHECKING:
    from pandas import DataFrame

SHOWN_ROWS, SHOWN_COLUMNS, SHOWN_ERRORS = 5, 8, 3
_STOPPING = "Saving the calls in flight. Interrupt again to cancel them."
_TRACK = "rgba(127,127,127,0.18)"


def live(progress: BatchProgress) -> Markup:
    status = Mark("■", "Stopping", AMBER) if progress.stopping else STATUSES["running"]
    pace = ["starting"]
    if progress.rate and progress.seconds_left is not None:
        rate = f"{progress.rate:,.1f} rows/s" if progress.rate >= 1 else f"{progress.rate * 60:.1f} rows/min"
        pace = [rate, f"{_roughly(progress.seconds_left)} left"]
    notes = [Note(_STOPPING, AMBER)] * progress.stopping
    notes += [Note(f"Waiting for another worker, which has {style.count(progress.busy, 'row')}.")] * bool(progress.busy)
    return style.frame(
        *_overview(status, progress, progress.cooling),
        *(style.callout(note.colour, note.text) for note in notes),
        footer([*pace, f"{_roughly(progress.seconds)} so far", style.money(progress.cost)], ""),
    )


def mimebundle(progress: BatchProgress, result: "DataFrame", ending: BaseException | None) -> dict[str, str]:
    status, notes = _status(progress, ending), list(_notes(progress, result, ending))
    totals = [style.money(progress.cost) + " in all" * bool(progress.cost and progress.replayed)]
    totals += ["from the journal, no request sent"] * (0 < progress.replayed == progress.total)
    html = style.frame(
        *_overview(status, progress, ()),
        _preview(result),
        *(style.callout(note.colour, note.text) for note in notes),
        footer([*totals, style.varying(style.duration(progress.seconds))], ""),
    )
    lines = [
        f"{status.symbol} {status.label} {_byline(progress)}" + " · simulated" * progress.simulated,
        "  " + " · ".join(f"{rows:,} {label}" for label, rows, _ in _counts(progress)),
        *(f"  {style.one_line(model, 80)} {words}" for model, _, words in _shares(progress)),
        *(note.text for note in notes),
        " · ".join(totals),
    ]
    return {"text/plain": "\n".join(lines), "text/html": str(html)}


def _status(progress: BatchProgress, ending: BaseException | None) -> Mark:
    if ending:
        return Mark("✕", "Stopped", RED) if isinstance(ending, Exception) else STATUSES["interrupted"]
    if progress.paused:
        return STATUSES["paused"]
    return Mark("!", "Finished", AMBER) if progress.failed else Mark("✓", "Finished", GREEN)


def _byline(progress: BatchProgress) -> str:
    return f"· {progress.done + progress.replayed:,} of {style.count(progress.total, 'row')} answered"


def _counts(progress: BatchProgress) -> list[tuple[str, int, str]]:
    always = [("done", progress.done, GREEN), ("replayed", progress.replayed, BLUE), ("failed", progress.failed, RED)]
    return always + [each for each in [("paused", progress.paused, AMBER), ("to go", progress.left, _TRACK)] if each[1]]


def _shares(progress: BatchProgress) -> Iterator[tuple[str, float, str]]:
    answered = sum(progress.wins.values())
    for model, rows in progress.wins.items():
        share = rows / answered if answered else 0.0
        yield model, share, f"{share:.0%} · {style.count(rows, 'row')}"


def _overview(status: Mark, progress: BatchProgress, cooling: tuple[str, ...]) -> Iterator[Markup]:
    yield header(
        status,
        _byline(progress),
        [REPLAYED] * (0 < progress.replayed == progress.total) + [SIMULATED] * progress.simulated,
    )
    counts = _counts(progress)
    legend = (
        span("white-space:nowrap", span(f"color:{GREY if colour == _TRACK else colour}", "● "), f"{rows:,} {label}")
        for label, rows, colour in counts
    )
    yield div(
        "margin:12px 14px 8px",
        _bar(10, *((rows / progress.total, colour) for _, rows, colour in counts if rows and colour != _TRACK)),
        div(f"display:flex;flex-wrap:wrap;gap:0 16px;margin-top:5px;{SMALL}", *legend),
    )
    cells = (
        cell
        for model, share, words in _shares(progress)
        for cell in (
            div(f"{MONO};overflow:hidden;text-overflow:ellipsis;white-space:nowrap", style.one_line(model, 80)),
            _bar(6, *[(share, VIOLET)] * bool(share)),
            div("white-space:nowrap", words, span(f"color:{AMBER}", " · cooling down") if model in cooling else ""),
        )
    )
    grid = "display:grid;grid-template-columns:minmax(60px,max-content) minmax(40px,180px) max-content"
    yield div(f"{grid};align-items:center;gap:2px 12px;margin:0 14px 10px;{SMALL}", *cells)


def _bar(height: int, *parts: tuple[float, str]) -> Markup:
    # A least width, so that one failure in thousands still shows.
    fills = (div(f"width:{share:.2%};min-width:2px;background:{colour}") for share, colour in parts)
    return div(f"display:flex;height:{height}px;border-radius:{height}px;overflow:hidden;background:{_TRACK}", *fills)


def _preview(result: "DataFrame") -> Markup:
    if result.empty:
        return NOTHING
    answers = result.columns[: result.columns.get_loc("model")][:SHOWN_COLUMNS]
    head = result.head(SHOWN_ROWS)[[*answers, "status"]]
    shape = f"padding:2px 14px 2px 0;max-width:420px;text-align:left;{style.CUT}"

    def row(look: str, *values: object) -> Markup:
        cells = (Markup('<td style="{}">{}</td>').format(shape, style.one_line(str(value), 160)) for value in values)
        return Markup('<tr style="background:transparent;{}">{}</tr>').format(look, NOTHING.join(cells))

    rows = [row("font-weight:600", "", *head.columns)]
    for label, values in zip(head.index, head.astype(object).where(head.notna(), "").to_numpy(), strict=True):
        rows.append(row(f"border-top:{LINE}", label, *values))
    table = Markup('<table style="margin:0;border-collapse:collapse;table-layout:auto;{}">{}</table>')
    more = len(result) - len(head)
    return div(
        f"margin:0 14px 10px;overflow:auto;{SMALL}",
        table.format(SMALL, NOTHING.join(rows)),
        div(MUTED, f"and {more:,} more") if more else NOTHING,
    )


def _notes(progress: BatchProgress, result: "DataFrame", ending: BaseException | None) -> Iterator[Note]:
    if ending is None:  # otherwise the cell's error says what is wrong
        yield from _errors(result, "failed", "failed", RED)
        yield from _errors(result, "paused", "paused", AMBER)
        yield from _errors(result, "done", "answered", AMBER)
    if (progress.failed or progress.left) and not isinstance(ending, Exception):
        yield Note("Finished rows are saved. Run it again to go on with the others.", GREY)
    yield from (Note(style.clip(note, 1000)) for note in progress.notes)


def _errors(result: "DataFrame", status: str, verb: str, colour: str) -> Iterator[Note]:
    """The commonest, each told by its first row."""
    errors = result.loc[(result["status"] == status).to_numpy(), ["error", "run_id"]].dropna(subset="error")
    kinds: Counter[str] = Counter()
    first: dict[str, tuple[object, str]] = {}
    for label, error, run_id in errors.itertuples():
        kind = "" if status == "paused" else error.replace(str(run_id), "")[:60]
        kinds[kind] += 1
        first.setdefault(kind, (label, error))
    for kind, rows in kinds.most_common(SHOWN_ERRORS):
        label, error = first[kind]
        name = style.one_line(str(label), 40)
        where = f"{rows:,} rows {verb}, such as row {name}:" if rows > 1 else f"Row {name} {verb}:"
        yield Note(f"{where}\n{style.clip(error, 700)}", colour)
    if rest := kinds.total() - sum(rows for _, rows in kinds.most_common(SHOWN_ERRORS)):
        yield Note(f"{style.count(rest, 'other row')} {verb}: see the `error` column.", colour)


def _roughly(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
