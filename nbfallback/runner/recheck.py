"""Running an unnamed run's `read` tools again, to find the run that fits today's data.

- Reads are compared in order. At the first difference the run gives way to a branch, whose id comes from
  the fresh result, so the same data always leads to the same run.
- A line that has written never branches. Its run replays as it is, and is stale if a read now differs.
"""

from nbfallback.errors import ToolError
from nbfallback.events import ToolEnded
from nbfallback.runner.branches import branch
from nbfallback.runner.config import AgentConfig, Host
from nbfallback.runner.invoke import invoke
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import Call
from nbfallback.store.lineage import run_that_wrote
from nbfallback.store.records import ResultEntry, digest


class Rechecker:
    def __init__(self, config: AgentConfig, host: Host) -> None:
        self._tools, self._host = config.tools, host
        self._fresh: dict[tuple[int, int, str, str], ResultEntry] = {}
        """A branch shares calls with its source, and each is run only once."""
        self.left: list[RunRecorder] = []
        """The runs that gave way to a branch."""

    async def follow(self, recorder: RunRecorder) -> tuple[RunRecorder, list[Call]]:
        """The run to go on with, and those of its reads that are stale."""
        if not any(map(self._is_read, recorder.state.calls)):
            return recorder, []
        with recorder.store.driver.reading() as db:
            wrote = run_that_wrote(db, recorder.line)
        if wrote and wrote != recorder.id and not recorder.state.wrote:
            recorder = RunRecorder.load(recorder.store, wrote)
        while True:
            recorder.require_idle()
            if wrote or recorder.state.wrote:
                return recorder, [call for call in recorder.state.calls if await self._changed(recorder, call)]
            for call in recorder.state.calls:
                if fresh := await self._changed(recorder, call):
                    self.left.append(recorder)
                    recorder = branch(recorder, fresh)
                    break
            else:
                return recorder, []

    def _is_read(self, call: Call) -> bool:
        """By what the tool declares now, and only where the result was the tool's own."""
        tool, result = self._tools.get(call.name), call.result
        is_its_own = result and result.effect and result.outcome not in ("supplied", "reused")
        return bool(is_its_own and tool and tool.effect == "read")

    async def _changed(self, recorder: RunRecorder, call: Call) -> ResultEntry | None:
        if not (call.result and self._is_read(call)):
            return None
        key = (*call.address, call.arguments)
        if key not in self._fresh:
            self._fresh[key] = fresh = await self._read(recorder, call)
            self._host.emit(ToolEnded(*call.address, fresh.outcome, fresh.content))
        fresh = self._fresh[key]
        return None if (fresh.outcome, fresh.content) == (call.result.outcome, call.result.content) else fresh

    async def _read(self, recorder: RunRecorder, call: Call) -> ResultEntry:
        tool = self._tools[call.name]
        try:
            arguments = tool.check(call.arguments)
        except ToolError as error:
            return ResultEntry(*call.address, str(error), "invalid", "read")
        result = await invoke(tool, call, arguments, digest(recorder.id, call.address), self._host)
        assert isinstance(result, ResultEntry)  # a read's exception is its result
        return result
