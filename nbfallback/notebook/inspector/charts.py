"""The summary, as bars made of `div`s. Every figure is also written out, so colour is never the only sign."""

from collections.abc import Callable, Sequence

from markupsafe import Markup

from nbfallback.errors import describe
from nbfallback.notebook.inspector import parts
from nbfallback.render import style
from nbfallback.render.style import FILL, MONO, MUTED, NOTHING, SMALL, div, span
from nbfallback.store.queries import NOT_FAILURES, ModelSummary, OutcomeCount, Summary

MOST_CANDIDATES = 12
_COLOURS = {
    "ok": style.GREEN,
    "rate_limit": style.AMBER,
    "quota": "#a3663a",
    "timeout": style.VIOLET,
    "network": style.BLUE,
    "overloaded": "#d9709f",
    "incomplete": "#2a9d9f",
    "cancelled": style.GREY,
    "skipped": style.GREY,
}
Segment = tuple[float, str]
Chart = Callable[[ModelSummary], tuple[list[Segment], Markup]]


def overview(summary: Summary, runs: int, call: Callable[[str], Markup]) -> Markup:
    """`call` shows how to get one of the tables as a DataFrame."""
    if not summary.candidates:
        return parts.remark("No model has been asked yet.")
    shown = sorted(summary.candidates, key=lambda each: -each.attempts)[:MOST_CANDIDATES]
    answered = [each for each in shown if each.wins]
    rest = len(summary.candidates) - len(shown)
    return div(
        "padding-bottom:12px",
        _tiles(summary.candidates, runs),
        parts.heading("Wins and failures", call("outcomes")),
        _chart(shown, lambda each: _outcomes([tally for tally in summary.outcomes if tally.model == each.model])),
        parts.heading("Time to a whole reply", call("summary")) if answered else NOTHING,
        _chart(answered, _latency),
        parts.heading("Cost", call("summary")) if answered else NOTHING,
        _chart([each for each in shown if each.wins or each.cost], _cost),
        parts.remark(f"{style.count(rest, 'candidate')} with fewer attempts not shown.") if rest else NOTHING,
    )


def total_cost(candidates: Sequence[ModelSummary]) -> str:
    known = sum(each.cost or 0.0 for each in candidates)
    if all(each.cost is not None for each in candidates):
        return style.money(known)
    return f"over {style.money(known)}" if known >= 0.0001 else "unknown"


def _tiles(candidates: Sequence[ModelSummary], runs: int) -> Markup:
    attempts, failures = sum(each.attempts for each in candidates), sum(each.failures for each in candidates)
    figures = {
        "Runs": f"{runs:,}",
        "Attempts": f"{attempts:,}",
        "Failed attempts": f"{failures / attempts:.0%}" if failures * 100 >= attempts else f"{failures:,}",
        "Tokens": f"{sum(each.input_tokens + each.output_tokens for each in candidates):,}",
        "Cost": total_cost(candidates),
    }
    box = f"flex:1 1 120px;padding:8px 12px;border-radius:6px;background:{FILL};white-space:nowrap"
    large = "display:block;font-size:19px;line-height:1.3;font-weight:600"
    tiles = (
        parts.line(box, span(f"display:block;{SMALL};{MUTED}", label), span(large, figure))
        for label, figure in figures.items()
    )
    return div("display:flex;flex-wrap:wrap;gap:8px;padding:14px 14px 6px", *tiles)


def _chart(candidates: Sequence[ModelSummary], plot: Chart) -> Markup:
    plots = [plot(each) for each in candidates]
    scale = max((sum(size for size, _ in segments) for segments, _ in plots), default=0.0) or 1.0
    return NOTHING.join(
        div(
            f"display:flex;flex-wrap:wrap;gap:0 12px;padding:4px 14px;{SMALL}",
            div(f"flex:0 0 230px;{MONO};{parts.CUT}", style.one_line(each.model, 80)),
            div("flex:1 1 300px;min-width:0", _bar(segments, scale), caption),
        )
        for each, (segments, caption) in zip(candidates, plots, strict=True)
    )


def _bar(segments: Sequence[Segment], scale: float) -> Markup:
    piece = (
        '<div class="nbf-g" style="margin-left:0.0%;width:{:.1f}%"><div style="height:10px;background:{}"></div></div>'
    )
    pieces = (Markup(piece).format(size and max(100 * size / scale, 0.4), colour) for size, colour in segments)
    return div(
        f"display:flex;height:10px;margin:4px 0 2px;border-radius:3px;overflow:hidden;background:{FILL}", *pieces
    )


def _key(colour: str, label: object) -> Markup:
    swatch = span(f"display:inline-block;width:8px;height:8px;border-radius:2px;margin-right:5px;background:{colour}")
    return span("white-space:nowrap;display:inline-block;margin-right:10px", swatch, span("opacity:0.8", label)) + " "


def outcome_in_words(tally: OutcomeCount) -> str:
    return f"{tally.attempts:,} × {'won' if tally.outcome == 'ok' else style.one_line(describe(tally.outcome), 40)}"


def _outcomes(tallies: list[OutcomeCount]) -> tuple[list[Segment], Markup]:
    tallies.sort(key=lambda each: (each.outcome != "ok", each.outcome in NOT_FAILURES, -each.attempts))
    coloured = [(each, _COLOURS.get(each.outcome, style.RED)) for each in tallies]
    caption = NOTHING.join(_key(colour, outcome_in_words(each)) for each, colour in coloured)
    return [(each.attempts, colour) for each, colour in coloured], caption


def _latency(each: ModelSummary) -> tuple[list[Segment], Markup]:
    median, slow, pale = each.seconds_p50 or 0.0, each.seconds_p95 or 0.0, style.tint(style.BLUE, 0.35)
    caption = _key(style.BLUE, "median " + style.varying(style.duration(median)))
    caption += _key(pale, "95th percentile " + style.varying(style.duration(slow)))
    if each.first_output is not None:
        caption += span(
            f"{MUTED};white-space:nowrap", "mean first output ", style.varying(style.duration(each.first_output))
        )
    return [(median, style.BLUE), (slow - median, pale)], caption


def _cost(each: ModelSummary) -> tuple[list[Segment], Markup]:
    tokens = span(MUTED, f"tokens: {each.input_tokens:,} in, {each.output_tokens:,} out")
    return [(each.cost or 0.0, style.VIOLET)], _key(style.VIOLET, style.money(each.cost)) + tokens
