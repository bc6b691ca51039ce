"""The view model of a run's attempts, as bars on an axis of working time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nbfallback.errors import describe
from nbfallback.messages import Attempt
from nbfallback.render.style import BLUE, GREEN, GREY, RED, Mark
from nbfallback.runner.state import Step

MOST_BARS = 12
RUNNING = "running"
"""The outcome of an attempt or a call that has not ended."""
_LONGEST_RETRY_WAIT = 65.0
"""A longer gap between attempts means that the run was resumed later, and is left out of the timeline."""
_ATTEMPT_MARKS = {
    "ok": Mark("✓", "", GREEN),
    RUNNING: Mark("●", "", BLUE),
    "cancelled": Mark("–", "", GREY),
    "skipped": Mark("–", "", GREY),
}
"""Every other outcome is a failure."""


class Bar(NamedTuple):
    """One attempt on the timeline."""

    step: int
    attempt: Attempt
    start: float
    """Seconds of work before it."""
    mark: Mark
    """Its label says how the attempt ended."""
    remarks: Sequence[str] = ()
    """Its error, and why it was skipped or hurried. Left out where an earlier bar says the same of the same model."""


class Place(NamedTuple):
    """Where a bar is drawn, in percent of the timeline."""

    left: float
    width: float
    silent: float
    """How much of the bar comes before the first output, in percent of the bar."""


class Timeline(NamedTuple):
    bars: Sequence[Bar | str]
    seconds: float

    def place(self, bar: Bar) -> Place:
        attempt, total = bar.attempt, self.seconds or 1.0
        width = min(max(100 * attempt.seconds / total, 2.0), 100.0)
        left = max(min(100 * bar.start / total, 100 - width), 0.0)
        silent = 1.0 if attempt.first_output is None else min(attempt.first_output / (attempt.seconds or 1.0), 1.0)
        return Place(left=left, width=width, silent=100 * silent)


def timeline(steps: Iterable[Step], pin: str | None = None, earlier: Iterable[Attempt] = ()) -> Timeline:
    """Who was tried, for how long, why each lost, and who won. `earlier` attempts were made before a resume."""
    bars = list(_lay_out(steps, pin, earlier))
    seconds = max((bar.start + bar.attempt.seconds for bar in bars), default=0.0)
    shown: list[Bar | str] = list(bars)
    if len(bars) > MOST_BARS:
        ends = (MOST_BARS - 1) // 2
        between = bars[ends:-ends]
        failed = sum(bar.attempt.outcome not in _ATTEMPT_MARKS for bar in between)
        shown[ends:-ends] = [f"… {len(between):,} more attempts, {failed or 'none'} of them failed"]
    said: set[tuple[str, str]] = set()
    for index, bar in enumerate(shown):
        if isinstance(bar, Bar):
            model, remarks = bar.attempt.model, dict.fromkeys([bar.attempt.error, bar.attempt.note])
            new = tuple(remark for remark in remarks if remark and (model, remark) not in said)
            said.update((model, remark) for remark in new)
            shown[index] = bar._replace(remarks=new)
    return Timeline(tuple(shown), seconds)


def _lay_out(steps: Iterable[Step], pin: str | None, earlier: Iterable[Attempt]) -> Iterator[Bar]:
    """Put the attempts on an axis of working time, which leaves out pauses and the time until a resume."""
    earlier_starts = {attempt.started_at for attempt in earlier}
    end, was_earlier = 0.0, False
    for step in steps:
        clock_at_end = None
        for attempt in sorted(step.attempts, key=lambda each: each.started_at):
            is_earlier = attempt.started_at in earlier_starts
            start = end
            if clock_at_end is not None and is_earlier == was_earlier:
                gap = attempt.started_at - clock_at_end  # negative for a hedge, which overlaps
                if gap < _LONGEST_RETRY_WAIT:
                    start += gap
            won_the_pin = attempt.outcome == "ok" and attempt.model == pin
            if won_the_pin:
                pin = None
            mark = _attempt_mark(attempt, pinned=won_the_pin, kept=step.inherited, earlier=is_earlier)
            yield Bar(step.number, attempt, start, mark)
            was_earlier = is_earlier
            if start + attempt.seconds >= end:
                end, clock_at_end = start + attempt.seconds, attempt.started_at + attempt.seconds
        end += sum(call.result.seconds or 0.0 for call in step.calls if call.result)


def _attempt_mark(attempt: Attempt, *, pinned: bool, kept: bool, earlier: bool) -> Mark:
    if attempt.outcome == RUNNING:
        verdict = "waiting" if attempt.first_output is None else "streaming"
    else:
        verdict = "replied" if attempt.outcome == "ok" else describe(attempt.outcome, attempt.http_status)
    # Without "earlier", a key that was refused before a resume would seem to have been retried.
    tags = {"injected": attempt.injected, "hedge": attempt.hedged, "pinned": pinned, "kept": kept, "earlier": earlier}
    label = " · ".join([verdict, *(tag for tag, applies in tags.items() if applies)])
    return _ATTEMPT_MARKS.get(attempt.outcome, Mark("✕", "", RED))._replace(label=label)
