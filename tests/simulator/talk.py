"""Ways to ask a model, shared by the simulator's tests."""

import pytest

from nbfallback.errors import ModelError
from nbfallback.messages import Message, Request, Text, ToolResult, ToolSpec

PROTOCOLS = ["openai-chat", "openai-responses", "anthropic", "gemini"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
MEAN_PRICE = ToolSpec("mean_price", "Mean listing price in a city.", CITY)


def user(text):
    return Message("user", (Text(text),))


async def ask(model, request="Hello"):
    async with model.stream(request) as stream:
        return await stream.result()


async def failure(model, request="Hello"):
    with pytest.raises(ModelError) as caught:
        await ask(model, request)
    return caught.value


async def outcome(model, request="Hello"):
    try:
        await ask(model, request)
    except ModelError as error:
        return error.http_status or error.kind
    return "ok"


def answered(request, response, *contents):
    """The next request of a tool loop."""
    calls = zip(response.tool_calls, contents, strict=True)
    results = Message("tool", tuple(ToolResult(call.id, call.name, content) for call, content in calls))
    return Request((*request.messages, response.message, results), request.system, request.tools, request.output)
