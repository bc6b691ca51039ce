"""The inspector's summary: figures, and a chart for each question that one has about the candidates."""

from collections.abc import Sequence
from typing import NamedTuple

from nbfallback.errors import describe
from nbfallback.messages import CostTotal
from nbfallback.notebook.inspector.state import InspectorState
from nbfallback.notebook.inspector.views import Html, command, templates
from nbfallback.render.style import AMBER, BLUE, GREEN, GREY, RED, VIOLET, duration, money, tint
from nbfallback.render.templates import PANEL, macros
from nbfallback.store.summary import NOT_FAILURES, ModelSummary, OutcomeCount, Summary
from nbfallback.text import one_line

MOST_CANDIDATES = 12
_OUTCOME_COLOURS = {
    "ok": GREEN,
    "rate_limit": AMBER,
    "quota": "#a3663a",
    "timeout": VIOLET,
    "stalled": VIOLET,
    "network": BLUE,
    "overloaded": "#d9709f",
    "incomplete": "#2a9d9f",
    "cancelled": GREY,
    "skipped": GREY,
}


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
    return templates().summary(
        figures=_figures(candidates, state.total),
        outcomes=[_outcomes_row(each, state.summary) for each in shown],
        first_outputs=[
            _times_row(each, each.first_output_p50, each.first_output_p95)
            for each in shown
            if each.first_output_p50 is not None
        ],
        latencies=[_times_row(each, each.seconds_p50, each.seconds_p95) for each in shown if each.wins],
        costs=[_cost_row(each) for each in shown if each.wins or each.cost != 0],
        hidden=len(candidates) - len(shown),
        outcomes_command=command(state, "outcomes"),
        summary_command=command(state, "summary"),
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


def outcomes_of(candidate: ModelSummary, summary: Summary) -> list[OutcomeCount]:
    """Wins come first, then failures, and then attempts that were neither. A stall is not lumped with those."""
    counts = {count.outcome: count.attempts for count in summary.outcomes if count.model == candidate.model}
    if overtaken := candidate.stalls - counts.get("timeout", 0):
        counts |= {"stalled": overtaken, "cancelled": counts["cancelled"] - overtaken}
    order = sorted(counts, key=lambda outcome: (outcome != "ok", outcome in NOT_FAILURES, -counts[outcome]))
    return [OutcomeCount(candidate.model, outcome, counts[outcome]) for outcome in order if counts[outcome]]


def _outcomes_row(candidate: ModelSummary, summary: Summary) -> ChartRow:
    segments = [
        Segment(count.attempts, _OUTCOME_COLOURS.get(count.outcome, RED), outcome_in_words(count))
        for count in outcomes_of(candidate, summary)
    ]
    return ChartRow(candidate, segments)


def outcome_in_words(count: OutcomeCount) -> str:
    outcome = "won" if count.outcome == "ok" else one_line(describe(count.outcome), 40)
    return f"{count.attempts:,} × {outcome}"


def _times_row(candidate: ModelSummary, p50: float | None, p95: float | None) -> ChartRow:
    median, slow = p50 or 0.0, p95 or 0.0
    segments = [Segment(median, BLUE, duration(median)), Segment(slow - median, tint(BLUE, 0.35), duration(slow))]
    return ChartRow(candidate, segments)


def _cost_row(candidate: ModelSummary) -> ChartRow:
    return ChartRow(candidate, [Segment(candidate.cost or 0.0, VIOLET, money(candidate.cost))])
