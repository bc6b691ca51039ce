"""New runs that start from another's records. The original is never touched."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from nbfallback.errors import UsageError, require_number
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import Step
from nbfallback.store.records import (
    CallEntry,
    CandidateInfo,
    DecisionEntry,
    Entry,
    OriginEntry,
    PinEntry,
    QuestionEntry,
    RepairEntry,
    RequestEntry,
    ResultEntry,
    digest,
)
from nbfallback.text import did_you_mean
from nbfallback.values import encode_result


def branch(source: RunRecorder, fresh: ResultEntry) -> RunRecorder:
    """The run that `source` would have been, had this `read` given the fresh result. It may exist already."""
    step, position = fresh.step, fresh.position
    response = source.state.steps[step - 1].response
    run_id = digest(source.id, response, position, fresh.outcome, fresh.content)
    if found := RunRecorder.find(source.store, run_id):
        return found

    def keep(entry: Any) -> bool:
        if isinstance(entry, CallEntry) and entry.step == step:
            return entry.position < position or (entry.position == position and not isinstance(entry, ResultEntry))
        return isinstance(entry, PinEntry) or entry.step <= step

    recorder = _copy(source, source.state.request, keep, run_id=run_id)
    recorder.add(OriginEntry("branch", step, fresh.name))
    recorder.add(fresh)
    return recorder


def fork(
    source: RunRecorder, step: int, candidates: tuple[CandidateInfo, ...] | None, results: Mapping[int | str, Any]
) -> RunRecorder:
    """Ask `step` again or, given results, keep its response and replace those. It may exist already."""
    state = source.state
    require_number("step", step, 1, whole=True)
    last = state.answered + (0 if results or state.answer else 1)
    if step > last:
        raise UsageError(f"Run {source.id!r} has no step {step} to fork from; its last is {last}.")
    step = int(step)
    replaced = {_position(state.steps[step - 1], call): encode_result(value) for call, value in results.items()}

    def keep(entry: Any) -> bool:
        if isinstance(entry, PinEntry):
            return candidates is None
        if entry.step != step or not replaced:
            return bool(entry.step < step)
        return not isinstance(entry, RepairEntry) and getattr(entry, "position", None) not in replaced

    if step > 1 and any(call.result is None for call in state.steps[step - 2].calls):
        raise UsageError(f"Step {step - 1} of run {source.id!r} has unfinished calls. Fork from that step.")
    run_id = digest(source.id, "fork", step, candidates, sorted(replaced.items()))
    if found := RunRecorder.find(source.store, run_id):
        return found
    request = replace(state.request, candidates=candidates or state.request.candidates)
    # Like a named run, a fork is asked for: it is never rechecked, and may repeat a write.
    recorder = _copy(source, request, keep, run_id=run_id, line=run_id, named=1, batch=None)
    recorder.add(OriginEntry("fork", step))
    for position, content in sorted(replaced.items()):
        recorder.add(ResultEntry(*state.steps[step - 1].calls[position].address, content, "supplied"))
    return recorder


def _position(step: Step, call: int | str) -> int:
    matches = [each.position for each in step.calls if call in (each.position, each.name)]
    if len(matches) == 1:
        return matches[0]
    listing = ", ".join(f"{each.position}: {each.name}" for each in step.calls) or "none"
    hint = " Give its position." if matches else did_you_mean(str(call), (each.name for each in step.calls))
    raise UsageError(f"{call!r} does not pick one call of step {step.number} (its calls: {listing}).{hint}")


def _copy(source: RunRecorder, request: RequestEntry, keep: Callable[[Entry], bool], **changes: Any) -> RunRecorder:
    header = replace(source.state.header, origin=source.id, created_at=time.time(), **changes)
    recorder, steps = RunRecorder.new(source.store, header, request), source.state.steps
    for record in source.state.records[1:]:
        entry = record.entry
        # A go-ahead that has not been used is for one run alone.
        unused = (
            isinstance(entry, QuestionEntry | DecisionEntry) and not steps[entry.step - 1].calls[entry.position].result
        )
        if not (unused or isinstance(entry, OriginEntry)) and keep(entry):
            recorder.state.add(entry, record.at, inherited=True)
    return recorder
