"""A script gives the same result in process as through each of our codecs and a socket."""

import json

import pytest

from nbfallback.messages import Image, Message, OutputSpec, Request, Text
from nbfallback.providers.registry import resolve_model
from tests.simulator.talk import CITY, MEAN_PRICE, PROTOCOLS, answered, ask, failure, user

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("protocol", PROTOCOLS)]


def gist(response):
    calls = [(call.name, json.loads(call.arguments)) for call in response.tool_calls]
    tokens = response.usage.input_tokens, response.usage.output_tokens
    return response.text, response.message.reasoning, calls, response.finish_reason, tokens


@pytest.mark.parametrize("name", ["booking", "ok", "thinking"])
async def test_a_tool_loop(server, protocol, name):
    async def loop(model):
        request = Request((user("Is Oslo dearer than Bergen?"),), "Be brief.", (MEAN_PRICE,))
        first = await ask(model, request)
        return gist(first), gist(await ask(model, answered(request, first, "90", '{"a": 1}')))

    assert await loop(server.model(name, protocol)) == await loop(server[name])


@pytest.mark.parametrize(
    ("name", "request_"),
    [
        ("length", "Hello"),
        ("filtered", "Hello"),
        ("ok:latency=0.01:pace=0.001", "Hello"),
        ("ok", Request((Message("user", (Text("What is this?"), Image("image/png", b"png"))),))),
    ],
)
async def test_an_answer(server, protocol, name, request_):
    over_the_wire = await ask(server.model(name, protocol), request_)
    assert gist(over_the_wire) == gist(await ask(resolve_model(f"sim/{name}"), request_))


async def test_structured_output(server, protocol):
    # Input tokens may differ here, since some codecs also describe the schema in the system prompt.
    request = Request((user("We went to Oslo."),), output=OutputSpec("Trip", CITY))
    over_the_wire = await ask(server.model("ok", protocol), request)
    assert over_the_wire.text == (await ask(resolve_model("sim/ok"), request)).text == '{"city":"Oslo"}'


async def test_a_token_limit(server, protocol):
    settings = {"max_tokens": 16}
    over_the_wire = await ask(server.model("ok", protocol, settings=settings))
    assert gist(over_the_wire) == gist(await ask(resolve_model("sim/ok", settings=settings)))
    assert over_the_wire.finish_reason == "length"


NAMED_FAILURES = ["429:retry_after=1.5", "quota", "overflow", "network", "midstream"]


@pytest.mark.parametrize("name", [400, 401, 402, 403, 404, 408, 409, 429, 500, 503, 529, *NAMED_FAILURES])
async def test_a_failure(server, protocol, name):
    theirs, ours = await failure(server.model(name, protocol)), await failure(resolve_model(f"sim/{name}"))
    for field in ("kind", "http_status", "retry_after", "partial_text"):
        assert getattr(theirs, field) == getattr(ours, field)
    assert server.request_count() == 1


@pytest.mark.parametrize(
    ("name", "timeouts"),
    [
        ("overloaded", {}),
        ("overloaded:after=2", {}),
        ("429:after=2", {}),
        ("network:after=2", {}),
        ("stall", {"first_output_timeout": 0.05}),
        ("freeze:after=1", {"idle_timeout": 0.05}),
    ],
)
async def test_a_failure_with_no_status_line_of_its_own(server, protocol, name, timeouts):
    theirs = await failure(server.model(name, protocol, **timeouts))
    ours = await failure(resolve_model(f"sim/{name}", **timeouts))
    assert theirs.kind == ours.kind
    assert theirs.partial_text == ours.partial_text
