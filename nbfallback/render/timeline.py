"""One bar an attempt: who was tried, for how long, why it lost, and who won."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from markupsafe import Markup

from nbfallback.errors import describe
from nbfallback.messages import Attempt
from nbfallback.render import style
from nbfallback.render.style import MONO, MUTED, NOTHING, SMALL, div, spaced, span
from nbfallback.runner.state import Step

RUNNING = "running"
"""The outcome to give an attempt that has not ended."""
MOST_ROWS = 12
_LONGEST_WAIT = 65.0
"""A longer gap is no wait for a retry, but a run that was picked up later."""
_MARKS = {"ok": ("✓", style.GREEN), RUNNING: ("●", style.BLUE), "cancelled": ("–", style.GREY)}
_MARKS["skipped"] = _MARKS["cancelled"]


class Bar(NamedTuple):
    step: int
    attempt: Attempt
    start: float
    """Seconds of work before it."""
    kept: bool = False
    pinned: bool = False
    earlier: bool = False

    @property
    def mark(self) -> tuple[str, str]:
        """Its symbol and colour."""
        return _MARKS.get(self.attempt.outcome, ("✕", style.RED))

    @property
    def verdict(self) -> str:
        attempt = self.attempt
        if attempt.outcome == RUNNING:
            words = "waiting" if attempt.first_output is None else "streaming"
        else:
            words = "replied" if attempt.outcome == "ok" else describe(attempt.outcome, attempt.http_status)
        marks = {"injected": attempt.injected, "hedge": attempt.hedged, "pinned": self.pinned, "kept": self.kept}
        marks["earlier"] = self.earlier  # or a refused key would seem to be retried
        return " · ".join([words, *(mark for mark, applies in marks.items() if applies)])


def lay_out(steps: Iterable[Step], pin: str | None = None, earlier: Iterable[Attempt] = ()) -> list[Bar]:
    """The attempts on an axis of working time, which leaves out pauses and the time until a run is taken up again."""
    bars: list[Bar] = []
    end, old = 0.0, {attempt.started_at for attempt in earlier}
    for step in steps:
        clock = None
        for attempt in sorted(step.attempts, key=lambda each: each.started_at):
            is_earlier = attempt.started_at in old
            gap = 0.0 if clock is None or is_earlier != bars[-1].earlier else attempt.started_at - clock
            start = end + (gap if gap < _LONGEST_WAIT else 0.0)
            pinned = attempt.outcome == "ok" and attempt.model == pin
            pin = None if pinned else pin
            bars.append(Bar(step.number, attempt, start, step.inherited, pinned, is_earlier))
            if start + attempt.seconds >= end:
                end, clock = start + attempt.seconds, attempt.started_at + attempt.seconds
        end += sum(call.result.seconds or 0.0 for call in step.calls if call.result)
    return bars


def length(bars: Sequence[Bar]) -> float:
    return max((bar.start + bar.attempt.seconds for bar in bars), default=0.0)


def abridge(bars: Sequence[Bar], most: int = MOST_ROWS) -> list[Bar | str]:
    """The first and last bars, and a sentence for those between."""
    if len(bars) <= most:
        return list(bars)
    ends = (most - 1) // 2
    between = bars[ends:-ends]
    failed = sum(bar.attempt.outcome not in _MARKS for bar in between)
    return [*bars[:ends], f"… {len(between):,} more attempts, {failed or 'none'} of them failed", *bars[-ends:]]


def timeline(bars: Sequence[Bar], most: int = MOST_ROWS) -> Markup:
    total = length(bars) or 1.0
    numbered = bool(bars) and bars[-1].step > 1
    rows: list[Markup] = []
    step, told = 0, set()
    for bar in abridge(bars, most):
        if isinstance(bar, str):
            rows.append(div(f"{MUTED};padding:2px 0 2px 1.3em", bar))
            continue
        rows.append(_row(bar, total, f"step {bar.step}" if numbered and bar.step != step else ""))
        step, error = bar.step, bar.attempt.error
        if error and (bar.attempt.model, error) not in told:
            told.add((bar.attempt.model, error))
            rows.append(div(f"{MUTED};margin:-2px 0 2px 1.3em", style.one_line(error, 240)))
    return div(f"{SMALL};padding:8px 14px;border-bottom:{style.LINE}", *rows) if rows else NOTHING


def _row(bar: Bar, total: float, step: str) -> Markup:
    attempt, (symbol, colour) = bar.attempt, bar.mark
    first = "" if attempt.first_output is None else f"first token {style.duration(attempt.first_output)}"
    figures = "text-align:right;white-space:nowrap"
    name = span(MONO, style.one_line(attempt.model, 80))
    return div(
        "display:flex;flex-wrap:wrap;align-items:center;gap:0 12px;padding:2px 0",
        span(
            "flex:1 1 350px;display:flex;gap:12px;min-width:0",
            spaced(
                span(f"flex:1 1 0%;{style.CUT}", style.glyph(symbol, colour), name, step and span(MUTED, f" · {step}")),
                span("flex:0 0 130px", bar.verdict),
            ),
        ),
        div(
            "flex:3 1 290px;display:flex;align-items:center;gap:8px",
            div(f"flex:1 1 0%;height:8px;border-radius:4px;background:{style.FILL}", _bar(bar, total, colour)),
            spaced(
                span(f"flex:0 0 118px;{figures};{MUTED}", style.varying(first)),
                span(f"flex:0 0 50px;{figures}", style.varying(style.duration(attempt.seconds))),
            ),
        ),
    )


def _bar(bar: Bar, total: float, colour: str) -> Markup:
    """Pale while the model is silent, solid from its first output."""
    attempt = bar.attempt
    width = min(max(100 * attempt.seconds / total, 2.0), 100.0)
    left = max(min(100 * bar.start / total, 100 - width), 0.0)
    silent = 1.0 if attempt.first_output is None else min(attempt.first_output / (attempt.seconds or 1.0), 1.0)
    shape = "height:8px;border-radius:4px"
    return Markup(
        f'<div class="nbf-g" style="margin-left:{left:.1f}%;width:{width:.1f}%">'
        f'<div style="{shape};overflow:hidden;background:{style.tint(colour, 0.5)}">'
        f'<div class="nbf-g" style="margin-left:{100 * silent:.1f}%;width:{100 - 100 * silent:.1f}%">'
        f'<div style="height:8px;background:{colour}"></div></div></div></div>'
    )
