"""A batch in its cell: a widget while it runs, and then a static card. Both are drawn from a `BatchView`."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import isnan
from typing import TYPE_CHECKING, NamedTuple, Self

from nbfallback.batch.progress import BatchProgress
from nbfallback.errors import RunPausedError
from nbfallback.notebook.cell_output import CellOutput, LiveOutput
from nbfallback.notebook.widgets import html
from nbfallback.render import Bundle, notice
from nbfallback.render.style import AMBER, BLUE, GREEN, GREY, RED, VIOLET, Mark, date, excerpt, model_name, money
from nbfallback.render.templates import CELL, macros
from nbfallback.render.view import REPLAYED, SIMULATED, STARTED, STATUSES, Note, as_of
from nbfallback.text import clip, one_line, plural

if TYPE_CHECKING:
    from pandas import DataFrame

FRAME_SECONDS = 0.09
FIRST_FRAME_SECONDS = 0.15
"""A batch that ends sooner, as most replays do, gets no widget."""
WAIT_LINGERS_SECONDS = 1.0
SHOWN_ROWS = 5
SHOWN_COLUMNS = 8
SHOWN_ERRORS = 3
_RUN_IT_AGAIN = "For its present state, run the cell again: finished rows are saved, and are not asked again."
_QUOTED = re.compile(r"""(?<!\w)('[^'\n]*'|"[^"\n]*")""")


class ProgressWidget:
    """A batch's progress, shown until the block ends: `with ProgressWidget() as w: agent.map(..., on_progress=w)`."""

    shows_notes = True
    """So `map` need not give them as warnings."""

    def __init__(self) -> None:
        self.latest: BatchProgress | None = None
        self.output = CellOutput()
        self._live = LiveOutput(self.output, partial(_LiveBatch, self), FRAME_SECONDS, FIRST_FRAME_SECONDS)

    def __enter__(self) -> Self:
        if self.output.has_widgets:
            self._live.start()
        return self

    def __call__(self, progress: BatchProgress) -> None:
        self.latest = progress

    def __exit__(self, *exc_info: object) -> None:
        self._live.stop()
        self.output.finish(None)
        self._live.close()


class _LiveBatch:
    def __init__(self, source: ProgressWidget) -> None:
        self._source = source
        self._waits: tuple[str, ...] = ()
        self._waits_seen_at = 0.0
        self.root = html()

    def draw(self) -> None:
        progress = self._source.latest
        if progress is None:
            return
        # Short waits follow one another closely, and the card would jump with each.
        if progress.waiting:
            self._waits, self._waits_seen_at = progress.waiting, time.monotonic()
        elif time.monotonic() > self._waits_seen_at + WAIT_LINGERS_SECONDS:
            self._waits = ()
        self.root.value = macros(CELL).batch_card(_running_view(progress, self._waits))

    def summary(self) -> Bundle:
        progress = self._source.latest
        count = f"with {_answered(progress)}" if progress else "and had only begun"
        return notice(STARTED, f"On {date(time.time())} this batch had not finished, {count}. {_RUN_IT_AGAIN}")


def show_batch(run: Callable[..., "DataFrame"], assign: Callable[["DataFrame"], None]) -> None:
    """Run a batch in this cell, which fails if a row waits for a decision.

    Args:
        run: `Agent.map`, with every argument but `on_progress`.
        assign: Gets the rows so far, however the batch ends.
    """
    widget = ProgressWidget()

    def conclude(result: "DataFrame", error: BaseException | None) -> None:
        assign(result)
        if widget.latest:
            widget.output.finish(batch_card(widget.latest, result, error))

    try:
        with widget:
            result = run(on_progress=widget)
    except BaseException as error:
        rows_so_far = getattr(error, "partial", None)
        if rows_so_far is not None:
            conclude(rows_so_far, error)
        raise
    conclude(result, None)
    if widget.latest and widget.latest.paused:
        raise RunPausedError(
            f"The batch has {plural(widget.latest.paused, 'paused row')}. Each row's `error` says what it waits for, "
            "and `%journal RUN_ID` shows its run. Decide, then run the cell again."
        )


class Share(NamedTuple):
    """Some of the batch's rows."""

    words: str
    colour: str
    filled: float
    """The part of a bar that they fill."""


class Preview(NamedTuple):
    rows: Sequence[Sequence[str]]
    """The column titles, and then the first rows of the result."""
    hidden_rows: int


class BatchView(NamedTuple):
    status: Mark
    byline: str
    badges: Sequence[Mark]
    counts: Sequence[Share]
    wins: Mapping[str, Share]
    notes: Sequence[Note]
    totals: tuple[str, ...]
    cooling: Sequence[str] = ()
    preview: Preview | None = None
    seconds: float | None = None
    """How long it took, once it has ended."""


def batch_card(progress: BatchProgress, result: "DataFrame", error: BaseException | None) -> Bundle:
    """The card of a batch that has ended, with `error` if one ended it."""
    view = _ended_view(progress, result, error)
    title = f"{view.status.symbol} {view.status.label} {view.byline}"
    lines = [
        f"{title} · simulated" if SIMULATED in view.badges else title,
        "  " + " · ".join(count.words for count in view.counts),
        *(f"  {model_name(model)} {wins.words}" for model, wins in view.wins.items()),
        *(note.text for note in view.notes),
        " · ".join(view.totals),
    ]
    return {"text/plain": "\n".join(lines), "text/html": str(macros(CELL).batch_card(view))}


def estimate_rows(estimate: "DataFrame") -> list[list[str]]:
    """The table of `Agent.estimate` in words, with the titles first."""
    rows = [["If all is answered by", "Rows to ask", "Tokens in", "Tokens out", "Cost"]]
    for row in estimate.to_dict("records"):
        counts = [f"{int(row[column]):,}" for column in ("rows", "input_tokens", "output_tokens")]
        cost = "unknown" if row["cost"] is None or isnan(row["cost"]) else money(row["cost"])
        rows.append([model_name(row["model"]), *counts, cost])
    return rows


def _running_view(progress: BatchProgress, waits: Sequence[str]) -> BatchView:
    status, notes = STATUSES["running"], []
    if progress.stopping:
        status = Mark("■", "Stopping", AMBER)
        notes.append(Note("Saving the calls in flight. Interrupt again to cancel them.", AMBER))
    if progress.busy:
        notes.append(Note(f"Waiting for another worker, which has {plural(progress.busy, 'row')}."))
    notes += [Note(excerpt(sentence, 500), AMBER) for sentence in (*progress.notes, *waits)]
    pace = ["starting"]
    if progress.rate and progress.seconds_left is not None:
        rate = f"{progress.rate:,.1f} rows/s" if progress.rate >= 1 else f"{progress.rate * 60:.1f} rows/min"
        pace = [rate, f"{_roughly(progress.seconds_left)} left"]
    totals = [*pace, f"{_roughly(progress.seconds)} so far", money(progress.cost)]
    return _view(progress, status, notes, totals)._replace(cooling=progress.cooling)


def _ended_view(progress: BatchProgress, result: "DataFrame", error: BaseException | None) -> BatchView:
    cost = money(progress.cost)
    totals = [f"{cost} in all" if progress.cost and progress.replayed else cost]
    if _is_all_replayed(progress):
        totals.append("from the journal, no request sent")
    view = _view(progress, _ended_status(progress, error), list(_ended_notes(progress, result, error)), totals)
    return view._replace(preview=None if result.empty else _preview(result), seconds=progress.seconds)


def _view(progress: BatchProgress, status: Mark, notes: list[Note], totals: list[str]) -> BatchView:
    def share(rows: int, label: str, colour: str) -> Share:
        return Share(f"{rows:,} {label}", colour, filled=rows / progress.total if rows else 0.0)

    counts = [
        share(progress.done, "done", GREEN),
        share(progress.replayed, "replayed", BLUE),
        share(progress.failed, "failed", RED),
    ]
    if progress.paused:
        counts.append(share(progress.paused, "paused", AMBER))
    if progress.left:
        counts.append(Share(f"{progress.left:,} to go", GREY, filled=0.0))
    wins, all_wins = {}, sum(progress.wins.values())
    for model, rows in progress.wins.items():
        part = rows / all_wins if rows else 0.0
        wins[model] = Share(f"{part:.0%} · {plural(rows, 'row')}", VIOLET, filled=part)
    badges = {REPLAYED: _is_all_replayed(progress), SIMULATED: progress.simulated}
    return BatchView(
        status=status,
        byline=f"· {_answered(progress)}",
        badges=[badge for badge, shown in badges.items() if shown],
        counts=counts,
        wins=wins,
        notes=notes,
        totals=tuple(totals),
    )


def _answered(progress: BatchProgress) -> str:
    return f"{progress.done + progress.replayed:,} of {plural(progress.total, 'row')} answered"


def _is_all_replayed(progress: BatchProgress) -> bool:
    return progress.total > 0 and progress.replayed == progress.total


def _ended_status(progress: BatchProgress, error: BaseException | None) -> Mark:
    if error:
        return Mark("✕", "Stopped", RED) if isinstance(error, Exception) else STATUSES["interrupted"]
    if progress.paused:
        return STATUSES["paused"]
    return Mark("!", "Finished", AMBER) if progress.failed else Mark("✓", "Finished", GREEN)


def _preview(result: "DataFrame") -> Preview:
    answer_columns = result.columns[: result.columns.get_loc("model")][:SHOWN_COLUMNS]
    head = result.head(SHOWN_ROWS)[[*answer_columns, "status"]]
    values = head.astype(object).where(head.notna(), "").to_numpy()
    rows = [["", *head.columns]]
    rows += [[label, *cells] for label, cells in zip(head.index, values, strict=True)]
    return Preview([[str(cell) for cell in row] for row in rows], hidden_rows=len(result) - len(head))


def _ended_notes(progress: BatchProgress, result: "DataFrame", error: BaseException | None) -> Iterator[Note]:
    if error is None:  # otherwise the cell's error says what is wrong
        yield from _commonest_errors(result, "failed", verb="failed", colour=RED)
        yield from _commonest_errors(result, "paused", verb="paused", colour=AMBER)
        yield from _commonest_errors(result, "done", verb="answered", colour=AMBER)
    if progress.failed or progress.paused or progress.left:
        advice = "" if isinstance(error, Exception) else " Run it again to go on with the others."
        yield Note(f"{as_of(time.time())} Finished rows are saved.{advice}", GREY)
    yield from (Note(excerpt(note, 1000), AMBER) for note in progress.notes)


def _commonest_errors(result: "DataFrame", status: str, *, verb: str, colour: str) -> Iterator[Note]:
    """A note for each kind of error among the rows of this status, which quotes the first row that has it."""
    errors = result.loc[(result["status"] == status).to_numpy(), ["error", "run_id"]].dropna(subset="error")
    # Each paused row waits for a call of its own, so they are all of one kind.
    texts = ["" if status == "paused" else error.replace(str(run_id), "") for _, error, run_id in errors.itertuples()]
    if len(set(texts)) > SHOWN_ERRORS:
        texts = [_without_particulars(text) for text in texts]
    kinds = Counter(texts)
    first: dict[str, tuple[object, str]] = {}
    for kind, (label, error, _) in zip(texts, errors.itertuples(), strict=True):
        first.setdefault(kind, (label, error))
    commonest = kinds.most_common(SHOWN_ERRORS)
    for kind, rows in commonest:
        label, error = first[kind]
        name = one_line(str(label), 40)
        where = f"{rows:,} rows {verb}, such as row {name}:" if rows > 1 else f"Row {name} {verb}:"
        yield Note(f"{where}\n{excerpt(error, 700)}", colour)
    others = kinds.total() - sum(rows for _, rows in commonest)
    if others:
        yield Note(f"{plural(others, 'other row')} {verb}: see the `error` column.", colour)


def _without_particulars(error: str) -> str:
    """An error without what is likely to be one row's own: quotations, ids and numbers. Models and statuses stay."""
    words = _QUOTED.sub("…", clip(error, 2000)).split()
    kept = []
    for before, word in zip(["", *words], words, strict=False):
        is_model_or_status = "/" in word.strip("/") or before == "failed:"
        kept.append(word if is_model_or_status or not re.search(r"\d", word) else "…")
    return " ".join(kept)


def _roughly(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
