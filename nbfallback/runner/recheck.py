"""Finding, among a request's runs, the one that fits today's data, by running its `read` tools again.

- Reads are compared in order. At the first difference the run gives way to a branch, whose id comes from
  the fresh result, so the same data always leads to the same run.
- A line that has written never branches for a read. Its run replays as it is, and is stale if a read now differs.
- A named run and a fork are not rechecked.
"""

from functools import partial
from typing import NamedTuple

from nbfallback.errors import ToolError
from nbfallback.events import ToolEnded
from nbfallback.runner import branches
from nbfallback.runner.config import AgentConfig
from nbfallback.runner.context import RunContext, in_worker_thread
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import Call
from nbfallback.runner.tool_step import invoke
from nbfallback.runner.view import ReboundWrite
from nbfallback.store import writes
from nbfallback.store.records import ResultEntry


class Found(NamedTuple):
    recorder: RunRecorder
    left_behind: tuple[RunRecorder, ...] = ()
    """The runs that gave way to a branch."""
    stale_reads: tuple[Call, ...] = ()
    unchecked_reads: tuple[Call, ...] = ()
    rebound_writes: tuple[ReboundWrite, ...] = ()
    superseded_tools: frozenset[str] = frozenset()


class Rechecker:
    def __init__(self, config: AgentConfig, context: RunContext) -> None:
        self._tools, self._context = config.tools, context
        self._fresh: dict[tuple[int, int, str, str], ResultEntry] = {}
        """A branch shares calls with its source, and each is run only once."""

    async def follow(self, recorder: RunRecorder) -> Found:
        """It stops at a run that is being worked on."""
        recorder, has_written = await self._receipt(recorder)
        left_behind: list[RunRecorder] = []
        while recorder.status != "running":
            if retried := await branches.find_retry(recorder):
                recorder = retried
            elif has_written or recorder.state.wrote:
                stale = [call for call in self._reads(recorder) if await self._changed(recorder, call)]
                return await self._describe(Found(recorder, tuple(left_behind), tuple(stale)))
            elif fresh := await self._first_change(recorder):
                left_behind.append(recorder)
                recorder = await in_worker_thread(partial(branches.branch, recorder, fresh))
            else:
                return await self._describe(Found(recorder, tuple(left_behind)))
        return Found(recorder)

    async def _receipt(self, recorder: RunRecorder) -> tuple[RunRecorder, bool]:
        """The run of this line that wrote and True, or else this one and False."""
        if not self._tools or recorder.state.header.named or recorder.state.wrote:
            return recorder, False
        run_id = await recorder.read(lambda db: writes.run_that_wrote(db, recorder.line))
        if run_id and run_id != recorder.id:
            recorder = await in_worker_thread(partial(RunRecorder.load, recorder.store, run_id))
        return recorder, run_id is not None

    async def _describe(self, found: Found) -> Found:
        recorder = found.recorder
        superseded: set[str] = set()
        if recorder.state.failed_calls:
            superseded = await recorder.read(lambda db: writes.tools_that_succeeded_later(db, recorder.line))
        return found._replace(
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
            is_its_own = (
                result is not None and result.effect is not None and result.outcome not in ("supplied", "reused")
            )
            if is_its_own and tool and tool.effect == "read":
                reads.append(call)
        return reads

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
        is_same = fresh.outcome == recorded.outcome and fresh.content == recorded.content
        return None if is_same and fresh.images == recorded.images else fresh

    async def _read(self, recorder: RunRecorder, call: Call) -> ResultEntry:
        tool = self._tools[call.name]
        try:
            arguments = tool.check(call.arguments)
        except ToolError as error:
            return ResultEntry(*call.address, str(error), "invalid", "read")
        result = await invoke(tool, call, arguments, recorder, self._context)
        assert isinstance(result, ResultEntry)  # Whatever a read raises is its result.
        return result
