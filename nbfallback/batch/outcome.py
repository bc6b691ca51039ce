"""How a row ended, and whether what went wrong is the row's own affair."""

from typing import Literal

from msgspec import Struct

from nbfallback.errors import JournalError, ModelError, NbfallbackError, RunPausedError, UsageError
from nbfallback.run import Run
from nbfallback.runner.view import EARLY_ENDINGS
from nbfallback.values import describe_exception

RowStatus = Literal["done", "failed", "paused", "interrupted", "pending"]
_STALE = "Stale: a read now gives another result. This run has written, so it was not asked again."
_REPEAT = (
    'For every row at once, use on_repeat (--on-repeat): "approve" does it again, "reuse" takes the earlier result.'
)


class Outcome(Struct, frozen=True, gc=False):
    status: RowStatus
    run_id: str | None = None
    cost: float | None = 0.0
    model: str | None = None
    text: str | None = None
    error: str | None = None
    """For a row that is done, what is amiss with its answer."""
    replayed: bool = False
    simulated: bool = False


def answered(run: Run) -> Outcome:
    caveat = _STALE if run.stale else EARLY_ENDINGS.get(run.finish_reason or "") or _broken_read(run)
    return Outcome("done", run.id, run.cost, run.model, run.text, caveat, run.replayed, run.simulated)


def _broken_read(run: Run) -> str | None:
    """A row has no card of its own, on which this would show."""
    reads = {call.name: call.result for call in run.tool_calls if call.result and call.result.effect == "read"}
    broken = next((last for last in reads.values() if last.outcome == "error"), None)
    return f"The model answered after {broken.name} raised {broken.content:.300}" if broken else None


def stopped(run: Run | None, error: Exception) -> Outcome:
    message = explain(error)
    if run is None:
        return Outcome("failed", error=message)
    if not isinstance(error, RunPausedError):
        return Outcome("failed", run.id, run.cost, run.model, error=message, simulated=run.simulated)
    if any(question.reason == "repeat" for question in run.pending):
        message = f"{message}\n{_REPEAT}"
    return Outcome("paused", run.id, run.cost, run.model, error=message, simulated=run.simulated)


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, NbfallbackError) else describe_exception(error)


def hits_every_row(error: Exception) -> bool:
    if not isinstance(error, ModelError):
        return isinstance(error, JournalError | UsageError)
    # While one candidate has credit, other rows may get through to it.
    out_of_credit = error.kind == "quota" and all(each.outcome in ("quota", "skipped") for each in error.attempts)
    return out_of_credit or error.kind in ("auth", "not_found")
