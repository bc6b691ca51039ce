"""Running an unnamed run's `read` tools again, to find the run that fits today's data.

- Reads are compared in order. At the first difference the run gives way to a branch, whose id comes from
  the fresh result, so the same data always leads to the same run.
- A line that has written never branches. Its run replays as it is, and is stale if a read now differs.
"""

from nbfallback.errors import ToolError
from nbfallback.events import ToolEnded
from nbfallback.journal.lineage import run_that_wrote
from nbfallback.journal.records import ResultEntry, digest
from nbfallback.runner.branches import branch
from nbfallback.runner.invoke import invoke
from nbfallback.runner.ledger import Ledger
from nbfallback.runner.setup import Host, Setup
from nbfallback.runner.state import Call


class Rechecker:
    def __init__(self, setup: Setup, host: Host) -> None:
        self._tools, self._host = setup.tools, host
        self._fresh: dict[tuple[int, int, str, str], ResultEntry] = {}
        """A branch shares calls with its source, and each is run only once."""
        self.left: list[Ledger] = []
        """The runs that gave way to a branch."""

    async def follow(self, ledger: Ledger) -> tuple[Ledger, list[Call]]:
        """The run to go on with, and those of its reads that are stale."""
        if not any(map(self._is_read, ledger.state.calls)):
            return ledger, []
        with ledger.store.driver.reading() as db:
            wrote = run_that_wrote(db, ledger.line)
        if wrote and wrote != ledger.id and not ledger.state.wrote:
            ledger = Ledger.load(ledger.store, wrote)
        while True:
            ledger.require_idle()
            if wrote or ledger.state.wrote:
                return ledger, [call for call in ledger.state.calls if await self._changed(ledger, call)]
            for call in ledger.state.calls:
                if fresh := await self._changed(ledger, call):
                    self.left.append(ledger)
                    ledger = branch(ledger, fresh)
                    break
            else:
                return ledger, []

    def _is_read(self, call: Call) -> bool:
        """By what the tool declares now, and only where the result was the tool's own."""
        tool, result = self._tools.get(call.name), call.result
        is_its_own = result and result.effect and result.outcome not in ("supplied", "reused")
        return bool(is_its_own and tool and tool.effect == "read")

    async def _changed(self, ledger: Ledger, call: Call) -> ResultEntry | None:
        if not (call.result and self._is_read(call)):
            return None
        key = (*call.address, call.arguments)
        if key not in self._fresh:
            self._fresh[key] = fresh = await self._read(ledger, call)
            self._host.emit(ToolEnded(*call.address, fresh.outcome, fresh.content))
        fresh = self._fresh[key]
        return None if (fresh.outcome, fresh.content) == (call.result.outcome, call.result.content) else fresh

    async def _read(self, ledger: Ledger, call: Call) -> ResultEntry:
        tool = self._tools[call.name]
        try:
            arguments = tool.check(call.arguments)
        except ToolError as error:
            return ResultEntry(*call.address, str(error), "invalid", "read")
        result = await invoke(tool, call, arguments, digest(ledger.id, call.address), self._host)
        assert isinstance(result, ResultEntry)  # a read's exception is its result
        return result
