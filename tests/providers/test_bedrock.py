"""Bedrock's event stream and its Converse protocol."""

import random
from base64 import b64decode

import pytest
from msgspec.structs import replace

from nbfallback import Agent, tool
from nbfallback.messages import Document, Image, Message, Request, Text
from nbfallback.providers.wire.bedrock_converse import ReplyReader
from tests.support.asking import error_from, reply_to
from tests.support.clouds import claude_events, converse_events, event, event_stream, exception, message
from tests.support.upstream import Upstream, whole
from tests.support.vendors import Anthropic

pytestmark = pytest.mark.anyio
NOVA, CLAUDE = "bedrock/amazon.nova-pro-v1:0", "bedrock/anthropic.claude-haiku-4-5-20251001-v1:0"
CALLS = converse_events(
    {"reasoningContent": {"text": "hm", "signature": "SIGNED"}},
    "Adding.",
    ({"toolUse": {"toolUseId": "t1", "name": "add"}}, {"toolUse": {"input": '{"a": 1, "b": 2}'}}),
    stop="tool_use",
)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def check_with_botocore(body):
    from botocore.session import Session
    from botocore.validate import validate_parameters

    shape = Session().get_service_model("bedrock-runtime").operation_model("ConverseStream").input_shape
    validate_parameters({"modelId": "m", **body}, shape)


def test_a_tool_loop_makes_valid_converse_requests():
    with Upstream(event_stream(CALLS), event_stream(converse_events("3"))) as server:
        model = server.model(NOVA, api_key="k", settings={"temperature": 1.5, "stop": "END"})
        run = Agent(model, tools=[tool(add, effect="read")], system="Be brief.", journal=":memory:").run("1 + 2?")
    assert run.text == "3"
    for request in server.requests:
        check_with_botocore(request.json)
    _, turn, results = server.requests[1].json["messages"]
    assert turn["content"] == [
        {"reasoningContent": {"reasoningText": {"text": "hm", "signature": "SIGNED"}}},
        {"text": "Adding."},
        {"toolUse": {"toolUseId": "t1", "name": "add", "input": {"a": 1, "b": 2}}},
    ]
    assert results["content"] == [{"toolResult": {"toolUseId": "t1", "content": [{"text": "3"}]}}]


async def test_a_history_with_calls_always_comes_with_tools():
    turn = (await reply_to(event_stream(CALLS), NOVA, api_key="k")).message
    history = Message("user", (Text("hi"),)), turn, Message("user", (Text("and?"),))
    body = await converse_body(Request(history))
    assert [tool["toolSpec"]["name"] for tool in body["toolConfig"]["tools"]] == ["add"]
    assert [turn["role"] for turn in body["messages"]] == ["user", "assistant", "user", "assistant", "user"]


async def converse_body(request):
    with Upstream(event_stream(converse_events("ok"))) as server:
        async with server.model(NOVA, api_key="k").stream(request) as stream:
            await stream.result()
    check_with_botocore(server.requests[0].json)
    return server.requests[0].json


async def test_nova_caches_a_prompt_that_rows_share_and_no_other():
    request = Request((Message("user", (Text("hi"),)),), system="Label it. " * 2000)
    assert "cachePoint" not in str(await converse_body(request))
    assert "cachePoint" in (await converse_body(replace(request, shares_prefix=True)))["system"][-1]


async def test_images_and_documents_reach_converse():
    parts = Image("image/png", b"\x89PNG"), Document("application/pdf", b"%PDF", "my  file_1.pdf")
    image, document, words = (await converse_body(Request((Message("user", parts),))))["messages"][0]["content"]
    assert (image["image"]["format"], b64decode(image["image"]["source"]["bytes"])) == ("png", b"\x89PNG")
    assert b64decode(document["document"]["source"]["bytes"]) == b"%PDF"
    assert document["document"]["name"].replace("-", "").isalnum()
    assert words["text"]


@pytest.mark.parametrize(
    ("spec", "start"), [(NOVA, converse_events("so")[:2]), (CLAUDE, claude_events(Anthropic().says("so"))[:3])]
)
@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        (exception("throttlingException"), "rate_limit"),
        (exception("throttlingException", "Too many tokens per day, please wait"), "quota"),
        (exception("serviceUnavailableException"), "overloaded"),
        (exception("modelStreamErrorException"), "server"),
        (exception("validationException", "Input is too long for requested model."), "context_overflow"),
        (message({":message-type": "error", ":error-code": "InternalFailure"}, b""), "server"),
        (b"", "incomplete"),
        (event("metadata")[:-3], "incomplete"),
        (event("metadata")[:-1] + b"!", "malformed"),
        (b"<html><title>Proxy</title></html>", "malformed"),
    ],
    ids=range(10),
)
async def test_a_stream_that_breaks_keeps_its_text(spec, start, ending, kind):
    error = await error_from(event_stream([b"".join(start) + ending]), spec, api_key="k")
    assert (error.kind, error.partial_text) == (kind, "so")


@pytest.mark.parametrize(
    ("status", "name", "kind"),
    [
        (424, "ModelErrorException", "server"),
        (400, "ServiceQuotaExceededException", "rate_limit"),
        (400, "ValidationException", "bad_request"),
        (403, "AccessDeniedException", "auth"),
    ],
)
async def test_the_error_type_is_in_a_header(status, name, kind):
    refusal = whole(status, {"message": "no"}, {"x-amzn-ErrorType": f"{name}:more"})
    assert (await error_from(refusal, NOVA, api_key="k")).kind == kind


@pytest.mark.parametrize(("stop", "reason"), [("max_tokens", "length"), ("guardrail_intervened", "filtered")])
async def test_a_reply_that_is_cut_short_says_why(stop, reason):
    reply = await reply_to(event_stream(converse_events("so", stop=stop)), NOVA, api_key="k")
    assert reply.finish_reason == reason


def read(data, randomness):
    reader, position = ReplyReader(), 0
    while position < len(data) and reader.failure is None:
        size = randomness.randint(1, 60)
        reader.feed(data[position : position + size])
        position += size
    reader.end()
    return reader.response("m", None) if reader.finish and not reader.failure else None


def test_a_stream_reads_the_same_however_it_is_split_and_damage_is_never_an_answer():
    randomness, data = random.Random(0), b"".join(CALLS)
    expected = read(data, randomness)
    assert expected.tool_calls[0].arguments == '{"a": 1, "b": 2}'
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] ^= randomness.randint(1, 255)
        assert read(bytes(damaged), randomness) is None
        assert position % 20 or read(data, randomness) == expected
