"""New runs that start from another's records. The original is never touched.

- A branch is made when a `read` that is run again gives a new result. Its id comes from that result, so the same
  data always leads to the same run. A line that has written never branches so: its run replays, marked stale.
- A retry is made when a call that raised `ToolError` is tried again. Like a branch, it stays in its source's line.
- So does a run that asks again after an empty answer, or that redoes a fallback's answer on the first candidate.
- A fork is asked for by the user, and starts a line of its own. Like a named run, it is never rechecked.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from nbfallback.errors import JournalError, ToolError, UsageError, require_number
from nbfallback.events import ToolEnded
from nbfallback.runner.config import AgentConfig
from nbfallback.runner.context import RunContext, in_worker_thread
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import Call, State, Step
from nbfallback.runner.tool_step import invoke
from nbfallback.runner.view import ReboundWrite, ReplayInfo
from nbfallback.store import writes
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
from nbfallback.tools import Tool
from nbfallback.values import encode_result


def branch(source: RunRecorder, fresh: ResultEntry, tool: Tool) -> RunRecorder:
    """The run that `source` would have been, had this `read` given the fresh result. It may exist already."""
    step, position = fresh.step, fresh.position
    response = source.state.steps[step - 1].response
    run_id = digest(source.id, response, position, *_compared(fresh, tool))
    if found := RunRecorder.find(source.store, run_id):
        return found

    def keep(entry: Any) -> bool:
        if not (isinstance(entry, CallEntry) and entry.step == step):
            return _is_up_to(entry, step)
        if entry.position == position:
            return not isinstance(entry, ResultEntry)
        return entry.position < position

    recorder = _copy(source, source.state.request, keep, run_id=run_id)
    recorder.add(OriginEntry("branch", step, fresh.name))
    recorder.add(fresh)
    return recorder


def _compared(result: ResultEntry, tool: Tool) -> tuple[Any, ...]:
    """What two results must share to count as the same."""
    return result.outcome, result.content, *(result.media if tool.compares_media else ())


def retry(source: RunRecorder, calls: list[Call], is_stale: bool) -> RunRecorder:
    """The run that `source` was just before these calls, which are all of one step, began.

    If the data that their arguments came from has changed, they wait for approval.
    """
    step, positions = calls[0].step, {call.position for call in calls}

    def keep(entry: Any) -> bool:
        is_retried = isinstance(entry, CallEntry) and entry.step == step and entry.position in positions
        return _is_up_to(entry, step) and not is_retried

    keys = {call.position: call.intent.idempotency_key or "" for call in calls if call.intent}
    recorder = _copy(source, source.state.request, keep, run_id=_retry_id(source))
    if source.state.is_fork:
        recorder.add(OriginEntry("fork", step))
    recorder.add(OriginEntry("retry", step, calls[0].name, idempotency_keys=keys, answer_id=source.state.answer_id))
    if is_stale:
        for call in calls:
            recorder.add(QuestionEntry(*call.address, "approval", cause="stale"))
    return recorder


def ask_again(source: RunRecorder) -> RunRecorder:
    """The run that `source` was just before its last step, in which the model said nothing."""
    step = source.state.answered
    recorder = _copy(source, source.state.request, partial(_is_up_to, step=step - 1), run_id=_retry_id(source))
    recorder.add(OriginEntry("empty", step))
    return recorder


def redo(source: RunRecorder, first_candidate: str) -> RunRecorder:
    """The same request from the start, for that candidate alone. It may exist already."""
    if found := RunRecorder.find(source.store, _redo_id(source, first_candidate)):
        return found
    recorder = _copy(source, source.state.request, lambda entry: False, run_id=_redo_id(source, first_candidate))
    recorder.add(OriginEntry("redo", 1))
    recorder.add(PinEntry(first_candidate, "repinned"))
    return recorder


def _redo_id(source: RunRecorder, first_candidate: str) -> str:
    return digest(source.line, "redo", first_candidate)


def _retry_id(source: RunRecorder) -> str:
    return digest(source.id, "retry")


def latest_retry(recorder: RunRecorder) -> RunRecorder:
    """The last of the runs that have tried this one's failed calls or empty answer again, or else this one."""
    while _may_be_retried(recorder.state) and (retried := RunRecorder.find(recorder.store, _retry_id(recorder))):
        recorder = retried
    return recorder


def _may_be_retried(state: State) -> bool:
    return bool(state.failed_calls) or state.has_empty_answer


async def keep_later_steps(recorder: RunRecorder) -> bool:
    """If a retry's calls have failed just as before, the model need not be paid to say the same again."""
    state = recorder.state
    origin, source_id = state.origin, state.header.origin
    if not (origin and source_id and origin.reason == "retry" and len(state.steps) == origin.step):
        return False
    source = await in_worker_thread(partial(RunRecorder.find, recorder.store, source_id))
    if source is None or source.state.steps[origin.step - 1].messages() != state.steps[-1].messages():
        return False
    for record in source.state.records[1:]:
        # Approvals stay behind, so that one which came by import can't pass for one that was given here.
        is_decision = (
            isinstance(record.entry, QuestionEntry | DecisionEntry) and record.seq <= source.state.header.imported
        )
        if not (_is_up_to(record.entry, origin.step) or isinstance(record.entry, OriginEntry) or is_decision):
            state.add(record.entry, record.at, inherited=True)
    return True


def _is_up_to(entry: Any, step: int) -> bool:
    return isinstance(entry, PinEntry) or entry.step <= step


def fork(
    source: RunRecorder, step: int, candidates: tuple[CandidateInfo, ...] | None, results: Mapping[int | str, Any]
) -> RunRecorder:
    """Ask `step` again or, given results, keep its response and replace those. It may exist already."""
    state = source.state
    require_number("step", step, 1, whole=True)
    last = state.answered if results or state.answer else state.answered + 1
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
        with suppress(JournalError):  # A read-only journal still replays.
            _share_cell(source, run_id)
        return found
    _share_cell(source, run_id)
    request = replace(state.request, candidates=candidates or state.request.candidates)
    # It is stored as named because, like a named run, it is asked for and so is never rechecked.
    recorder = _copy(source, request, keep, run_id=run_id, line=run_id, named=1, batch=None)
    recorder.add(OriginEntry("fork", step))
    for position, content in sorted(replaced.items()):
        recorder.add(ResultEntry(*state.steps[step - 1].calls[position].address, content, "supplied"))
    return recorder


def _share_cell(source: RunRecorder, fork_id: str) -> None:
    """A fork belongs to its source's cell, so that it is asked about whatever that cell has written."""
    with source.store.driver.reading() as db:
        cell = writes.latest_cell(db, source.line)
    if cell:
        with source.store.driver.writing() as db:
            writes.note_cell(db, [fork_id], cell)


def _position(step: Step, call: int | str) -> int:
    matches = [each.position for each in step.calls if call in (each.position, each.name)]
    if len(matches) == 1:
        return matches[0]
    listing = ", ".join(f"{each.position}: {each.name}" for each in step.calls) or "none"
    hint = " Give its position." if matches else did_you_mean(str(call), (each.name for each in step.calls))
    raise UsageError(f"{call!r} does not pick one call of step {step.number} (its calls: {listing}).{hint}")


def _copy(source: RunRecorder, request: RequestEntry, keep: Callable[[Entry], bool], **changes: Any) -> RunRecorder:
    state = source.state
    kept = [record for record in state.records[1:] if _can_be_copied(record.entry, state) and keep(record.entry)]
    imported = state.header.imported
    if imported:
        imported = 1 + sum(record.seq <= imported for record in kept)
    header = replace(state.header, origin=source.id, created_at=time.time(), imported=imported, **changes)
    recorder = RunRecorder.new(source.store, header, request)
    for record in kept:
        recorder.state.add(record.entry, record.at, inherited=True)
    return recorder


def _can_be_copied(entry: Entry, source: State) -> bool:
    if isinstance(entry, QuestionEntry | DecisionEntry):
        # An approval that has not been used is for one run alone.
        return source.steps[entry.step - 1].calls[entry.position].result is not None
    return not isinstance(entry, OriginEntry)


class Found(NamedTuple):
    recorder: RunRecorder
    left_behind: tuple[RunRecorder, ...] = ()
    """The runs that gave way to a branch."""
    info: ReplayInfo = ReplayInfo()


class Rechecker:
    """Runs a request's `read` tools again, in order, to find the run of its line that fits today's data."""

    def __init__(self, config: AgentConfig, context: RunContext) -> None:
        self._tools, self._context = config.tools, context
        self._first_candidate = config.chain.labels[0]
        self._fresh: dict[tuple[int, int, str, str], ResultEntry] = {}
        """A branch shares calls with its source, and each is run only once."""

    async def follow(self, recorder: RunRecorder) -> Found:
        """It stops at a run that is being worked on."""
        recorder, has_written = await self._go_to_run_that_wrote(await self._go_to_redo(recorder))
        left_behind: list[RunRecorder] = []
        while True:
            if _may_be_retried(recorder.state):
                recorder = await in_worker_thread(partial(latest_retry, recorder))
            if recorder.status == "running":
                return Found(recorder)
            if has_written or recorder.state.wrote:
                stale = [call for call in self._reads(recorder) if await self._changed(recorder, call)]
                return Found(recorder, tuple(left_behind), await self._describe(recorder, stale))
            fresh = await self._first_change(recorder)
            if fresh is None:
                return Found(recorder, tuple(left_behind), await self._describe(recorder, stale_reads=[]))
            left_behind.append(recorder)
            recorder = await in_worker_thread(partial(branch, recorder, fresh, self._tools[fresh.name]))

    async def _go_to_redo(self, recorder: RunRecorder) -> RunRecorder:
        """A redo takes the place of a fallback's answer unless the first candidate has failed in it too."""
        if recorder.state.header.named or recorder.state.winner in (None, self._first_candidate):
            return recorder
        redone = await in_worker_thread(
            partial(RunRecorder.find, recorder.store, _redo_id(recorder, self._first_candidate))
        )
        return redone if redone and redone.state.can_replace_an_answer else recorder

    async def _go_to_run_that_wrote(self, recorder: RunRecorder) -> tuple[RunRecorder, bool]:
        """The run of this line that wrote and True, or else this one and False."""
        if not self._tools or recorder.state.header.named or recorder.state.wrote:
            return recorder, False
        run_id = await recorder.read(lambda db: writes.run_that_wrote(db, recorder.line))
        if run_id and run_id != recorder.id:
            recorder = await in_worker_thread(partial(RunRecorder.load, recorder.store, run_id))
        return recorder, run_id is not None

    async def _describe(self, recorder: RunRecorder, stale_reads: list[Call]) -> ReplayInfo:
        superseded: set[str] = set()
        if _may_be_retried(recorder.state):
            superseded = await recorder.read(lambda db: writes.tools_called_later(db, recorder.line))
        return ReplayInfo(
            stale_reads=tuple(stale_reads),
            unchecked_reads=tuple(call for call in self._reads(recorder) if self._lacks_approval(call)),
            rebound_writes=tuple(each for call in recorder.state.calls for each in self._rebound(call)),
            superseded_tools=frozenset(superseded),
        )

    def _rebound(self, call: Call) -> list[ReboundWrite]:
        """How the tool is now bound differently from when this call had its effect."""
        tool = self._tools.get(call.name)
        if not (tool and call.wrote and call.intent and call.intent.bindings):
            return []
        then, now = call.intent.bindings, tool.bindings()
        return [
            ReboundWrite(call.name, name, then[name], now[name])
            for name in then
            if now.get(name, then[name]) != then[name]
        ]

    def _reads(self, recorder: RunRecorder) -> list[Call]:
        """By what each tool declares now, and only where the result was the tool's own."""
        if recorder.state.header.named:
            return []
        reads = []
        for call in recorder.state.calls:
            tool, result = self._tools.get(call.name), call.result
            if tool is None or tool.effect != "read" or result is None:
                continue
            if result.effect is not None and result.outcome not in ("supplied", "reused"):
                reads.append(call)
        # A runaway call would take its whole limit on every replay. If the model got on without it, it is left out.
        last_success = max((call.step for call in reads if call.result and call.result.outcome == "ok"), default=0)
        return [call for call in reads if call.step >= last_success or not self._ran_into_limit(call)]

    def _ran_into_limit(self, call: Call) -> bool:
        return call.result is not None and self._tools[call.name].ran_into_limit(call.result)

    def _lacks_approval(self, call: Call) -> bool:
        return self._tools[call.name].approval and not call.cleared

    async def _first_change(self, recorder: RunRecorder) -> ResultEntry | None:
        for call in self._reads(recorder):
            if fresh := await self._changed(recorder, call):
                return fresh
        return None

    async def _changed(self, recorder: RunRecorder, call: Call) -> ResultEntry | None:
        """The read's fresh result, if it differs from the recorded one."""
        if self._lacks_approval(call):
            return None
        key = (*call.address, call.arguments)
        if key not in self._fresh:
            self._fresh[key] = await self._read(recorder, call)
            self._context.emit(ToolEnded(*call.address, self._fresh[key].outcome, self._fresh[key].content))
        fresh, recorded = self._fresh[key], call.result
        assert recorded
        tool = self._tools[call.name]
        return None if _compared(fresh, tool) == _compared(recorded, tool) else fresh

    async def _read(self, recorder: RunRecorder, call: Call) -> ResultEntry:
        tool = self._tools[call.name]
        try:
            arguments = tool.check(call.arguments)
        except ToolError as error:
            return ResultEntry(*call.address, str(error), "invalid", "read")
        result = await invoke(tool, call, arguments, recorder, self._context)
        assert isinstance(result, ResultEntry)  # Whatever a read raises is its result.
        return result
