"""A run's scratch kernel: which code it must have run before a call, and its life.

- The kernel's state is a function of the journal: the given values, then each approved call that succeeded, in order,
  from the conversation's first turn on. A pause, a crash, a branch and a replay therefore need no rule of their own.
- A call that fails ends the kernel, and is left out when the next is built. So it has changed nothing.
- Code that was not approved in this journal is never run.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from nbfallback.errors import NbfallbackError, ToolError, UsageError
from nbfallback.runner.context import in_worker_thread
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import Call
from nbfallback.tools.data.kernel import ScratchKernel
from nbfallback.tools.data.python import PythonTool
from nbfallback.tools.data.variables import Variables
from nbfallback.values import Content

_SKIPPED = "[Some earlier calls were not run in this kernel, so what they defined is missing.]"


class History(NamedTuple):
    code: Sequence[str]
    unapproved: Sequence[str]
    """The ids of the runs whose code is left out."""


def earlier_code(recorder: RunRecorder, before: Call | None = None) -> Iterator[tuple[str, Call]]:
    """The calls of the python tool that succeeded, each after its run's id.

    An earlier turn counts if its tool was described in the same way, and so began with the same variables.
    """
    spec = next(spec for spec in recorder.state.request.tools if spec.name == "python")
    for state in [*recorder.earlier_turns, recorder.state]:
        for call in state.calls if spec in state.request.tools else ():
            if call is before:
                return
            if call.name == spec.name and call.result and call.result.outcome == "ok":
                yield state.header.run_id, call


def history_of(recorder: RunRecorder, tool: PythonTool, before: Call | None = None) -> History:
    calls = list(earlier_code(recorder, before))
    code = [tool.check(call.arguments)["code"] for _, call in calls if call.cleared]
    return History(code, unapproved=[run_id for run_id, call in calls if not call.cleared])


async def rebuild_variables(tool: PythonTool, recorder: RunRecorder) -> Variables:
    """Run a finished run's code again, in a kernel that lasts no longer."""
    with closing(Scratch()) as scratch:
        return await scratch.variables(tool, recorder)


class Scratch:
    """Holds the kernel of one stretch of work on a run. It starts when it is first needed."""

    def __init__(self) -> None:
        self._kernel: ScratchKernel | None = None
        self._has_run: list[str] = []
        self._was_used = False

    async def call(self, tool: PythonTool, recorder: RunRecorder, call: Call, code: str) -> Content:
        await recorder.load_earlier_turns()
        history = history_of(recorder, tool, before=call)
        self._was_used = True
        try:
            kernel = await self._kernel_after(tool, history.code)
            shown = await in_worker_thread(partial(kernel.run, code))
        except BaseException:
            self.close()
            raise
        self._has_run.append(code)
        return shown._replace(text=f"{shown.text}\n{_SKIPPED}") if history.unapproved else shown

    async def finish(self, tool: PythonTool, recorder: RunRecorder) -> Variables | None:
        """Take the variables of a run that has its answer, if code has just run or somebody waits for them."""
        deliver = tool.on_answer.pop(recorder.line, None)
        if not (self._was_used or deliver):
            return None
        outcome: Variables | NbfallbackError
        try:
            outcome = await self.variables(tool, recorder)
        except NbfallbackError as error:  # The answer stands without them.
            outcome = error
            if deliver:
                tool.on_answer[recorder.line] = deliver  # Imported code may yet be approved.
        if deliver:
            await in_worker_thread(partial(deliver, outcome))
        return outcome if isinstance(outcome, Variables) else None

    async def variables(self, tool: PythonTool, recorder: RunRecorder) -> Variables:
        await recorder.load_earlier_turns()
        history = history_of(recorder, tool)
        if history.unapproved:
            run_id = history.unapproved[0]
            raise UsageError(
                f"The code of run {run_id!r} came by import, so it was not run here, and there are no variables. "
                f"Read it, and then allow it with journal[{run_id!r}].approve_all(), "
                f"or with %agent resume {run_id} --approve-all"
            )
        kernel = await self._kernel_after(tool, history.code)
        return await in_worker_thread(kernel.variables)

    async def _kernel_after(self, tool: PythonTool, code: Sequence[str]) -> ScratchKernel:
        if self._has_run != code[: len(self._has_run)]:
            self.close()
        kernel = self._kernel
        if kernel is None:
            kernel = self._kernel = ScratchKernel(tool.limits)
            await in_worker_thread(partial(kernel.start, tool.values))
        for piece in code[len(self._has_run) :]:
            try:
                await in_worker_thread(partial(kernel.run, piece))
            except ToolError as error:
                raise ToolError(
                    f"Earlier code was run again to rebuild its variables, and now fails: {error}"
                ) from None
            self._has_run.append(piece)
        return kernel

    def close(self) -> None:
        kernel, self._kernel, self._has_run = self._kernel, None, []
        if kernel:
            kernel.close()
