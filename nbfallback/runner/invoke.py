"""Running one tool's code, in the right thread. Nothing here is recorded."""

import asyncio
import inspect
import time
from collections.abc import Iterator
from typing import Any

from nbfallback.errors import ToolError
from nbfallback.events import ToolStarted
from nbfallback.messages import Json
from nbfallback.runner.config import Host, in_worker_thread
from nbfallback.runner.state import Call
from nbfallback.store.records import ResultEntry
from nbfallback.tools.functions import Tool
from nbfallback.values import describe_exception, encode_result

under_way: set[str] = set()
"""The idempotency keys of the sync calls that are running in this process, which may outlive a cancelled run."""


async def invoke(
    tool: Tool[..., Any], call: Call, arguments: Json, idempotency_key: str, host: Host
) -> ResultEntry | BaseException:
    """The result, or the exception of a tool that may have had its effect before it raised."""

    def encoded(value: Any) -> str:
        # A lazy result, such as `map(send, people)`, has its effects and its failures as it is read.
        return encode_result(list(value) if isinstance(value, Iterator) and tool.effect != "read" else value)

    def work() -> Any:
        try:
            under_way.add(idempotency_key)
            value = tool.invoke(arguments, idempotency_key)
            # Encoded in the tool's own thread, where a cursor that it returns can still be read.
            return value if inspect.isawaitable(value) else encoded(value)
        except (Exception, SystemExit) as error:
            return error
        finally:
            under_way.discard(idempotency_key)

    host.emit(ToolStarted(*call.address, call.arguments))
    began = time.perf_counter()
    outcome = work() if tool.is_async else await (host.on_calling_thread or in_worker_thread)(work)
    if inspect.isawaitable(outcome):
        try:
            outcome = encoded(await outcome)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling() and isinstance(error, asyncio.CancelledError):
                raise  # otherwise it was something that the tool awaited that was cancelled, not the run
            outcome = error
    seconds = round(time.perf_counter() - began, 4)
    if isinstance(outcome, str):
        return ResultEntry(*call.address, outcome, "ok", tool.effect, seconds)
    # A ToolError that has a run comes from an agent inside the tool, and says nothing of what the tool has done.
    if tool.effect == "read" or (isinstance(outcome, ToolError) and outcome.run is None):
        return ResultEntry(*call.address, describe_exception(outcome), "error", tool.effect, seconds)
    return outcome  # type: ignore[no-any-return]
