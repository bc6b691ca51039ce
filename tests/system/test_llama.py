"""llama.cpp's server, with a real model, on each of the three protocols that it serves."""

import json
from typing import Literal

import pytest

from nbfallback import Agent, TextDelta, ToolCallDelta, resolve_model
from nbfallback.messages import Message, OutputSpec, Request, Text, ToolCall, ToolResult, ToolSpec
from tests.support.asking import ask, error_of, listen, user
from tests.support.kernel import Kernel
from tests.support.llama import KEY, llama_server
from tests.support.upstream import Upstream, refusal

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(600)]
PROVIDERS = ["llamacpp", "anthropic", "openai-responses"]
QUESTION = "What is the capital of France?"
CITY = {"type": "object", "properties": {"city": {"type": "string", "enum": ["Rome", "Paris"]}}, "required": ["city"]}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama")) as url:
        yield url


def smol(provider, url, key=KEY, max_tokens=40):
    settings = {"temperature": 0, "max_tokens": max_tokens}
    return resolve_model(f"{provider}/smol", base_url=f"{url}/v1", api_key=key, settings=settings)


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_it_streams_an_answer_with_usage(provider, url):
    events, reply = await listen(smol(provider, url), QUESTION)
    assert "Paris" in reply.text
    assert len(events) > 1
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == reply.text
    assert reply.served_model == "smol"
    assert reply.usage.input_tokens > 5
    assert reply.usage.output_tokens > 1


def weather_examples():
    """So small a model calls a tool only after it has seen that done."""
    for degrees, city in enumerate(["Rome", "Paris", "Rome"], start=10):
        yield user(f"What is the weather in {city}?")
        yield Message("assistant", (ToolCall("0", "get_weather", json.dumps({"city": city})),))
        yield Message("tool", (ToolResult("0", "get_weather", f"{degrees} C"),))
        yield Message("assistant", (Text(f"It is {degrees} C in {city}."),))


@pytest.mark.parametrize(("caller", "reader"), list(zip(PROVIDERS, [*PROVIDERS[1:], PROVIDERS[0]], strict=True)))
async def test_a_streamed_tool_call_goes_round_and_is_handed_to_another_protocol(caller, reader, url):
    tools = (ToolSpec("get_weather", "The weather in a city.", CITY),)
    history = (*weather_examples(), user("What is the weather in Paris?"))
    events, reply = await listen(smol(caller, url), Request(history, tools=tools))
    [call] = reply.tool_calls
    assert call.name == "get_weather"
    assert json.loads(call.arguments) == {"city": "Paris"}
    assert reply.finish_reason == "tool_calls"
    assert sum(isinstance(event, ToolCallDelta) for event in events) > 1

    history += (reply.message, Message("tool", (ToolResult(call.id, call.name, "23 C"),)))
    for provider in (caller, reader):
        assert "23" in (await ask(smol(provider, url), Request(history, tools=tools))).text


async def test_a_schema_is_enforced(url):
    reply = await ask(smol("llamacpp", url), Request((user(QUESTION),), output=OutputSpec("City", CITY)))
    assert json.loads(reply.text)["city"] in ("Rome", "Paris")


def test_it_answers_a_literal_through_map(url):
    agent = Agent(smol("llamacpp", url), output=Literal["Paris", "Rome", "Berlin"])
    rows = [{"country": country} for country in ("France", "Italy", "Germany")]
    table = agent.map(rows, "What is the capital of {country}?", jobs=1)
    assert list(table.output) == ["Paris", "Rome", "Berlin"]
    assert list(agent.journal.runs().steps) == [1, 1, 1]


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_its_errors_are_classified(provider, url):
    assert (await error_of(smol(provider, url, key="wrong-key"))).kind == "auth"
    assert (await error_of(smol(provider, url), "word " * 5000)).kind == "context_overflow"


async def test_calls_back_to_back_survive_its_closing_of_idle_connections(url):
    model = smol("llamacpp", url, max_tokens=1)
    assert {(await ask(model, QUESTION)).finish_reason for _ in range(40)} == {"length"}


def test_it_answers_a_cell_as_the_fallback_behind_a_failing_primary(url, tmp_path):
    environment = {"LLAMACPP_BASE_URL": url, "LLAMACPP_API_KEY": KEY}
    with Upstream(refusal(429)) as primary, Kernel(tmp_path, environment) as kernel:
        flags = f"--api-base {primary.url} --fallback-model llamacpp/smol --temperature 0 --max-tokens 40 -o answer"
        cell = kernel.run(f"%%agent openai/gpt-4o {flags}\n{QUESTION}")
        assert "Paris" in cell.html
        attempts = kernel.value("[(attempt.model, attempt.outcome, attempt.cost) for attempt in answer.attempts]")
    assert attempts == [("openai/gpt-4o", "rate_limit", 0), ("llamacpp/smol", "ok", 0)]


@pytest.mark.filterwarnings("ignore:.*outgrown")
@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_conversation_past_its_context_loses_its_oldest_turns(provider, url):
    history = [{"role": "user", "content": "Count: " + "1 2 3 " * 2000}, {"role": "assistant", "content": "Done."}]
    history += [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}]
    run = Agent(smol(provider, url)).run(QUESTION, history=history)
    assert ([attempt.outcome for attempt in run.attempts], run.dropped_turns) == (["context_overflow", "ok"], 1)
    assert "Paris" in run.text
