"""Running one tool's code, in the right thread. Nothing here is recorded."""

import inspect
import time
from typing import Any

from nbfallback.errors import ToolError
from nbfallback.events import ToolStarted
from nbfallback.journal.records import ResultEntry
from nbfallback.messages import Json
from nbfallback.runner.results import describe_exception, encode_result
from nbfallback.runner.setup import Host, in_worker_thread
from nbfallback.runner.state import Call
from nbfallback.runner.tools import Tool


async def invoke(
    tool: Tool[..., Any], call: Call, arguments: Json, idempotency_key: str, host: Host
) -> ResultEntry | BaseException:
    """The result, or the exception of a tool that may have had its effect before it raised."""

    def work() -> Any:
        try:
            value = tool.invoke(arguments, idempotency_key)
        except (Exception, SystemExit) as error:
            return error
        # Encoded in the tool's own thread, where a cursor that it returns can still be read.
        return value if inspect.isawaitable(value) else encode_result(value)

    host.emit(ToolStarted(*call.address, call.arguments))
    began = time.perf_counter()
    outcome = work() if tool.is_async else await (host.on_calling_thread or in_worker_thread)(work)
    if inspect.isawaitable(outcome):
        try:
            outcome = encode_result(await outcome)
        except (Exception, SystemExit) as error:
            outcome = error
    seconds = round(time.perf_counter() - began, 4)
    if isinstance(outcome, str):
        return ResultEntry(*call.address, outcome, "ok", tool.effect, seconds)
    if isinstance(outcome, ToolError) or tool.effect == "read":
        return ResultEntry(*call.address, describe_exception(outcome), "error", tool.effect, seconds)
    return outcome  # type: ignore[no-any-return]
