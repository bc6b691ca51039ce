"""The tool calls of one step.

- The response is committed before any of its tools starts, an intent before its effect, and each result as
  it ends. When a commit fails, no further tool starts.
- A tool that may have had its effect and left no result is never reported to the model as failed: the model
  would call it again.
"""

import asyncio
import inspect
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import anyio

from nbfallback.errors import ToolError
from nbfallback.events import ToolEnded, ToolStarted
from nbfallback.messages import Json
from nbfallback.providers import keys
from nbfallback.runner.config import AgentConfig
from nbfallback.runner.context import CallingRun, RunContext, current_run
from nbfallback.runner.decisions import has_approved_all, paused
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import Call
from nbfallback.runner.write_guard import WriteGuard
from nbfallback.store.records import DecisionEntry, IntentEntry, QuestionEntry, RaisedEntry, ResultEntry, digest
from nbfallback.text import clip, did_you_mean
from nbfallback.tools import Tool
from nbfallback.tools.data.python import PythonTool
from nbfallback.values import Content, describe_exception, result_content

PARALLEL_CALLS = 16
CUT_OFF = "Your reply was cut off inside this call, so it was not run. Call again with shorter arguments."


class ToolStep:
    def __init__(self, recorder: RunRecorder, config: AgentConfig, context: RunContext) -> None:
        self._recorder, self._config, self._context = recorder, config, context
        self._slots = asyncio.Semaphore(PARALLEL_CALLS)
        # Sync tools queue for the calling thread before their intent, or a crash would put them all in doubt.
        self._thread = asyncio.Lock() if context.calling_thread else nullcontext()
        self._failure: BaseException | None = None

    async def call_all(self) -> None:
        """Give each of the last step's calls a result, or a question."""
        await self._context.gate.before_tools()
        calls = [call for call in self._recorder.state.steps[-1].calls if call.is_runnable]
        if len(calls) == 1:
            await self._settle(calls[0])  # Its intent then shares a commit with the response.
        else:
            await self._recorder.save()
            code = [call for call in calls if self._is_code(call)]
            async with anyio.create_task_group() as group:
                group.start_soon(self._settle_in_order, code)
                for call in calls:
                    if not self._is_code(call):
                        group.start_soon(self._settle, call)
        if self._failure:
            raise self._failure
        if all(call.is_runnable and self._waits_for_earlier_code(call) for call in calls):
            raise paused(self._recorder.state)

    async def _settle_in_order(self, calls: list[Call]) -> None:
        for call in calls:
            await self._settle(call)

    def _is_code(self, call: Call) -> bool:
        return isinstance(self._config.tools.get(call.name), PythonTool)

    def _waits_for_earlier_code(self, call: Call) -> bool:
        """Each piece of code builds on those before it, in whatever order they are approved."""
        earlier = self._recorder.state.steps[-1].calls[: call.position]
        return self._is_code(call) and any(each.name == call.name and each.result is None for each in earlier)

    async def _settle(self, call: Call) -> None:
        """A failure is kept for later. Raised here it would cancel the other calls, and so put them in doubt."""
        try:
            await self._check_and_run(call)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            self._failure = self._failure or error

    async def _check_and_run(self, call: Call) -> None:
        try:
            tool = self._tool_for(call)
            arguments = tool.check(call.arguments)
        except ToolError as error:
            if call.intent:  # The tool has changed since the call began, and its effect may have happened.
                return await self._recorder.save(QuestionEntry(*call.address, "doubt"))
            return await self._finish(ResultEntry(*call.address, str(error), "invalid"))
        async with self._slots, nullcontext() if tool.is_async else self._thread:
            if self._context.calling_thread and not tool.is_async and tool.effect == "write":
                # A stream's reader may be far behind, and about to leave. The intent waits until it has caught up.
                await self._context.run_sync(lambda: None)
            if tool.effect != "read":
                await self._context.before_write()
            if self._failure is None:
                question = await self._begin(call, tool, arguments)
                if question:
                    await self._ask(call, question)
                elif not self._waits_for_earlier_code(call):
                    await self._run(call, tool, arguments)

    async def _ask(self, call: Call, question: QuestionEntry) -> None:
        """If the user has approved all of this run's code, that answers it, and the call runs in the next round."""
        await self._recorder.save(question)
        if self._is_code(call) and has_approved_all(self._recorder.state):
            await self._recorder.save(DecisionEntry(*call.address, call.question_key, "approve"))

    def _tool_for(self, call: Call) -> Tool:
        tools, name = self._config.tools, clip(call.name, 80)
        if call.request.cut_off:
            raise ToolError(CUT_OFF)
        if call.request.rejected:
            raise ToolError(f"The call was rejected: {call.request.rejected}")
        if call.name not in tools:
            raise ToolError(f"There is no tool {name!r}.{did_you_mean(name, tools)}")
        return tools[call.name]

    async def _begin(self, call: Call, tool: Tool, arguments: Json) -> QuestionEntry | None:
        """Commit what must come before the tool runs, or return the question that must be answered first."""
        recorder = self._recorder
        if tool.effect == "write" and call.intent and "doubt" not in call.cleared:
            return QuestionEntry(*call.address, "doubt")  # It began as `idempotent`, and was declared anew.
        fingerprint = tool.fingerprint(arguments, call.arguments) if tool.is_guarded else None
        guard = None
        if fingerprint and not call.intent:
            guard = WriteGuard(recorder, call, fingerprint, self._context.batch)
        if approval := self._approval_needed(call, tool):
            # That it repeats a write is the more important thing to be told, and approving that covers both.
            repeat = await recorder.read(guard.question) if guard else None
            return repeat or approval
        if tool.effect == "read":
            await recorder.save()
            return None
        intent = IntentEntry(*call.address, tool.effect, self._idempotency_key(call), fingerprint, tool.bindings())
        if guard is None:
            await recorder.save(intent)
            return None
        approved = "repeat" in call.cleared or self._config.options.on_repeat == "approve"
        return await recorder.save_unless(intent, partial(guard.admit, repeats_are_approved=approved))

    def _approval_needed(self, call: Call, tool: Tool) -> QuestionEntry | None:
        if call.cleared or call.intent:
            return None
        if tool.approval:
            return QuestionEntry(*call.address, "approval")
        if tool.is_guarded and self._recorder.state.belongs_elsewhere:
            return QuestionEntry(*call.address, "approval", cause="import")
        return None

    def _idempotency_key(self, call: Call) -> str:
        if call.intent and call.intent.idempotency_key:
            return call.intent.idempotency_key
        origin = self._recorder.state.origin
        earlier_keys = origin.idempotency_keys if origin and origin.step == call.step else {}
        return earlier_keys.get(call.position) or uuid.uuid4().hex

    async def _run(self, call: Call, tool: Tool, arguments: Json) -> None:
        outcome = await invoke(tool, call, arguments, self._recorder, self._context)
        if isinstance(outcome, ResultEntry):
            return await self._finish(outcome)
        error = describe_exception(outcome)
        await self._recorder.save(RaisedEntry(*call.address, error))
        self._context.emit(ToolEnded(*call.address, "raised", error))
        if tool.effect == "idempotent":
            advice = "Run it again to retry the call with the same idempotency key."
            raise ToolError(f"{call.name} raised {clip(error, 300)}\n{advice}") from _unless_secret(outcome)

    async def _finish(self, result: ResultEntry) -> None:
        await self._recorder.save(result)
        self._context.emit(ToolEnded(result.step, result.position, result.name, result.outcome, result.content))


def _unless_secret(error: BaseException) -> BaseException | None:
    """The error, for a traceback to show as the cause. A notebook saves that, so it must hold no secret."""
    shown = "".join(traceback.format_exception(error))
    return error if keys.redact_error(shown) == shown else None


async def invoke(
    tool: Tool, call: Call, arguments: Json, recorder: RunRecorder, context: RunContext
) -> ResultEntry | BaseException:
    """Run a tool's code, and record nothing. Returns its result, or what it raised if it may have had its effect."""
    key = call.intent.idempotency_key if call.intent else None
    key = key or digest(recorder.id, call.address)
    start = partial(tool.call, arguments, key)
    if isinstance(tool, PythonTool) and context.run_code:
        start = partial(context.run_code, tool, recorder, call, arguments["code"])
    invocation = _Invocation(tool, start, key, recorder, context)
    context.emit(ToolStarted(*call.address, call.arguments))
    began = time.perf_counter()
    outcome = await invocation.outcome()
    result = partial(ResultEntry, *call.address, effect=tool.effect, seconds=round(time.perf_counter() - began, 4))
    if isinstance(outcome, Content):
        return result(outcome.text, media=outcome.media)
    # A ToolError that has a run comes from an agent inside the tool, and says nothing of what the tool has done.
    did_nothing = tool.effect == "read" or (isinstance(outcome, ToolError) and outcome.run is None)
    return result(describe_exception(outcome), outcome="error") if did_nothing else outcome


class _Invocation:
    def __init__(
        self, tool: Tool, call: Callable[[], Any], key: str, recorder: RunRecorder, context: RunContext
    ) -> None:
        self._tool, self._call, self._key = tool, call, key
        self._recorder, self._context = recorder, context

    async def outcome(self) -> Content | BaseException:
        outcome = self._start() if self._tool.is_async else await self._context.run_sync(self._start)
        if not inspect.isawaitable(outcome):
            return outcome  # type: ignore[no-any-return]
        try:
            with self._running():
                return self._content(await outcome)
        except (Exception, SystemExit) as error:
            return error
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            return error  # It was something that the tool awaited that was cancelled, not the run.

    def _start(self) -> Any:
        try:
            with self._running():
                value = self._call()
                # The value is read in the tool's own thread, where a cursor that it returns still works.
                return value if inspect.isawaitable(value) else self._content(value)
        except (Exception, SystemExit) as error:
            return error

    def _content(self, value: Any) -> Content:
        # A lazy result, such as `map(send, people)`, has its effects and its failures as it is read.
        is_lazy_write = isinstance(value, Iterator) and self._tool.effect != "read"
        return result_content(list(value) if is_lazy_write else value)

    @contextmanager
    def _running(self) -> Iterator[None]:
        running_calls = self._recorder.store.running_calls
        token = current_run.set(CallingRun(self._recorder.id, self._context))
        try:
            running_calls.add(self._key)
            yield
        finally:
            running_calls.discard(self._key)
            current_run.reset(token)
