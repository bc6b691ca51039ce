"""The tool calls of one step.

- The response is committed before any of its tools starts, an intent before its effect, and each result as
  it ends. When a commit fails, no further tool starts.
- A tool that may have had its effect and left no result is never reported to the model as failed: the model
  would call it again.
"""

import asyncio
import uuid
from contextlib import nullcontext
from typing import Any

import anyio

from nbfallback.errors import ToolError
from nbfallback.events import ToolEnded
from nbfallback.messages import Json
from nbfallback.runner.config import AgentConfig, Host
from nbfallback.runner.invoke import invoke
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import Call
from nbfallback.store.driver import Connection
from nbfallback.store.lineage import EarlierWrite, earlier_write
from nbfallback.store.records import (
    FaultEntry,
    IntentEntry,
    QuestionEntry,
    ResultEntry,
    digest,
)
from nbfallback.text import did_you_mean
from nbfallback.tools.functions import Tool
from nbfallback.values import describe_exception

PARALLEL_CALLS = 16
CUT_OFF = "Your reply was cut off inside this call, so it was not run. Call again with shorter arguments."


class ToolStep:
    def __init__(self, recorder: RunRecorder, config: AgentConfig, host: Host) -> None:
        self._recorder, self._tools, self._host = recorder, config.tools, host
        self._slots = asyncio.Semaphore(PARALLEL_CALLS)
        # Sync tools queue for the calling thread before their intent, or a crash would put them all in doubt.
        self._thread = asyncio.Lock() if host.on_calling_thread else nullcontext()
        self._failure: Exception | None = None

    async def call_all(self) -> None:
        calls = [call for call in self._recorder.state.steps[-1].calls if call.is_runnable]
        if len(calls) == 1:
            await self._settle(calls[0])  # its intent shares the response's commit
        else:
            await self._recorder.save()
            async with anyio.create_task_group() as group:
                for call in calls:
                    group.start_soon(self._settle, call)
        if self._failure:
            raise self._failure

    async def _settle(self, call: Call) -> None:
        """A failure lets the calls in flight finish, since cancelling them would put them in doubt."""
        try:
            try:
                tool, arguments = self._check(call)
            except ToolError as error:
                if call.intent:  # the tool has changed since it began, and its effect may have happened
                    return await self._recorder.save(QuestionEntry(*call.address, "doubt"))
                return await self._finish(ResultEntry(*call.address, str(error), "invalid"))
            async with self._slots, nullcontext() if tool.is_async else self._thread:
                if self._failure is None and await self._begin(call, tool, arguments):
                    await self._run(call, tool, arguments)
        except Exception as error:
            self._failure = self._failure or error

    def _check(self, call: Call) -> tuple[Tool[..., Any], Json]:
        if call.request.cut_off:
            raise ToolError(CUT_OFF)
        if call.name not in self._tools:
            raise ToolError(f"There is no tool {call.name!r:.80}.{did_you_mean(call.name[:80], self._tools)}")
        return self._tools[call.name], self._tools[call.name].check(call.arguments)

    async def _begin(self, call: Call, tool: Tool[..., Any], arguments: Json) -> bool:
        """Commit what must come before the tool. False if the call has to wait, or needs no running."""
        recorder, header, crew = self._recorder, self._recorder.state.header, self._host.crew
        fingerprint = tool.fingerprint(call.arguments, arguments) if tool.effect == "write" else None
        exempt = header.named or call.intent or "repeat" in call.cleared or fingerprint in crew.first_writes
        guarded = fingerprint and not exempt
        scope = recorder.id, header.sample, crew.batch or header.batch, crew.run_ids

        def find_earlier(db: Connection) -> EarlierWrite | None:
            return earlier_write(db, fingerprint or "", *scope)

        def find_earlier_in_turn(db: Connection) -> EarlierWrite | None:
            db.lock(f"write {fingerprint}")
            return find_earlier(db)

        if fingerprint and call.intent and "doubt" not in call.cleared:  # it began as `idempotent`
            await recorder.save(QuestionEntry(*call.address, "doubt"))
            return False
        if tool.approval and not (call.cleared or call.intent):
            with recorder.store.driver.reading() as db:
                earlier = find_earlier(db) if guarded else None
            await recorder.save(_repeat(call, earlier) if earlier else QuestionEntry(*call.address, "approval"))
            return False
        if tool.effect == "read":
            await recorder.save()
            return True
        key = call.intent.idempotency_key if call.intent else uuid.uuid4().hex
        intent = IntentEntry(*call.address, tool.effect, key, fingerprint)
        if not guarded or crew.on_repeat == "approve":
            await recorder.save(intent)
        elif earlier := await recorder.save_unless(intent, find_earlier_in_turn):
            await recorder.save(_repeat(call, earlier))
            return False
        elif fingerprint:
            crew.first_writes.add(fingerprint)
        return True

    async def _run(self, call: Call, tool: Tool[..., Any], arguments: Json) -> None:
        key = call.intent and call.intent.idempotency_key
        outcome = await invoke(tool, call, arguments, key or digest(self._recorder.id, call.address), self._host)
        if isinstance(outcome, ResultEntry):
            return await self._finish(outcome)
        fault = describe_exception(outcome)
        await self._recorder.save(FaultEntry(*call.address, fault))
        self._host.emit(ToolEnded(*call.address, "raised", fault))
        if tool.effect == "idempotent":
            message = f"{call.name} raised {fault:.300}\nRun it again to retry the call with the same idempotency key."
            raise ToolError(message) from outcome

    async def _finish(self, result: ResultEntry) -> None:
        await self._recorder.save(result)
        self._host.emit(ToolEnded(result.step, result.position, result.name, result.outcome, result.content))


def _repeat(call: Call, earlier: EarlierWrite) -> QuestionEntry:
    return QuestionEntry(*call.address, "repeat", *earlier)
