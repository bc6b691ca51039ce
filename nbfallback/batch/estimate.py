"""What the rest of a batch would cost on each candidate. Nothing is sent or written."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from nbfallback.batch.executor import BatchConfig
from nbfallback.batch.plan import Job, Plan
from nbfallback.batch.rows import Rows
from nbfallback.fallback.policy import Candidate
from nbfallback.messages import CostTotal, Request, Usage
from nbfallback.providers.model import identity_of, price_of
from nbfallback.store.store import Store
from nbfallback.store.tables import frame
from nbfallback.text import plural
from nbfallback.tokens import estimated_tokens, rough_tokens

if TYPE_CHECKING:
    from pandas import DataFrame

ASSUMED_TEXT_TOKENS, ASSUMED_FIELD_TOKENS = 300, 25
SAMPLED_ROWS = 300
"""Only so many rows are counted closely. The others are scaled by their length."""


class EstimateRow(NamedTuple):
    model: str
    rows: int
    input_tokens: int
    output_tokens: int
    cost: float | None


def estimate(store: Store, rows: Rows, config: BatchConfig) -> "DataFrame":
    estimator = _Estimator(store, rows, config)
    candidates = config.agent.chain.candidates
    table = frame(EstimateRow._fields, [estimator.row(candidate) for candidate in candidates]).astype({"rows": "int64"})
    table.attrs["assumption"] = estimator.assumption()
    return table


class _Estimator:
    def __init__(self, store: Store, rows: Rows, config: BatchConfig) -> None:
        self._rows, self._agent = rows, config.agent
        plan = Plan(store, rows, config, CostTotal())
        jobs = [job for chunk in plan.chunks() for job in chunk if job.outcome.run_id]
        self._to_ask = [job for job in jobs if _will_be_asked(job, config)]
        self._finished = [job for job in jobs if job.was_done and job.summary and job.summary.input_tokens]
        rough = sum(rough_tokens(self._request(job)) for job in self._to_ask)
        sample = [self._request(job) for job in _spread(self._to_ask)]
        self._input_tokens = rough * sum(map(estimated_tokens, sample)) / max(sum(map(rough_tokens, sample)), 1)

    def _request(self, job: Job) -> Request:
        fields = self._agent.request_fields
        messages = (*self._agent.history, self._rows.message(job.position))
        return Request(messages, fields["system"], fields["tools"], fields["output"])

    def row(self, candidate: Candidate) -> EstimateRow:
        """As if this candidate answered every row that is left."""
        rows = len(self._to_ask)
        own = [job for job in self._finished if job.summary and job.summary.model == candidate.label]
        input_tokens = self._input_tokens
        if finished := own or self._finished:
            # The real counts take in the model's own tokenizer and template, and the further steps of a tool loop.
            sample = _spread(finished)
            input_tokens *= _usage(sample).input_tokens / sum(estimated_tokens(self._request(job)) for job in sample)
            output_a_row = _usage(finished).output_tokens / len(finished)
        else:
            max_tokens = (identity_of(candidate.model).get("settings") or {}).get("max_tokens")
            output_a_row = min(self._assumed_output(), max_tokens or self._assumed_output())
        # One row is priced, and not their sum, because a very long prompt has a higher price for each token.
        price = price_of(candidate.model, Usage(round(input_tokens / rows), round(output_a_row))) if rows else 0.0
        cost = None if price is None else price * rows
        return EstimateRow(candidate.label, rows, round(input_tokens), round(output_a_row * rows), cost)

    def _assumed_output(self) -> int:
        output = self._agent.output
        if output is None:
            return ASSUMED_TEXT_TOKENS
        return ASSUMED_FIELD_TOKENS * max(len(output.spec.schema.get("properties", ())), 1)

    def assumption(self) -> str:
        if self._finished:
            return f"Tokens are scaled from the {plural(len(self._finished), 'run')} that this batch has finished."
        calls = "no reasoning and no tool calls" if self._agent.tools else "no reasoning"
        return (
            f"No row has finished yet, so each answer is assumed to have {self._assumed_output()} tokens "
            f"(or max_tokens, if that is less), with {calls}. Run a few rows first for a closer estimate."
        )


def _will_be_asked(job: Job, config: BatchConfig) -> bool:
    run = job.summary
    if run is None or run.status != "done":
        return True
    is_empty = run.finish_reason != "filtered" and not (run.text or "").strip()
    return is_empty or (config.redo and run.model != config.agent.chain.labels[0])


def _spread(jobs: Sequence[Job]) -> Sequence[Job]:
    return jobs[:: max(len(jobs) // SAMPLED_ROWS, 1)]


def _usage(jobs: Sequence[Job]) -> Usage:
    return Usage.total(Usage(job.summary.input_tokens, job.summary.output_tokens) for job in jobs if job.summary)
