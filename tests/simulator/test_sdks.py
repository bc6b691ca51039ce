"""The vendors' own SDKs are the judges of what the server sends. Where they can, they validate every event."""

import json

import anthropic
import openai
import pytest
from google import genai
from google.genai import errors as genai_errors
from google.genai import types

from tests.simulator.talk import CITY

PROMPT = [{"role": "user", "content": "Which is dearer?"}]
TEXT, REASONING, ANSWER = "Checking ñ猫🙂.", "Two cities.", "They cost 90, 70."
CALLS = [("price", {"city": "Oslo"}), ("price", {"city": "San José"})]
RESULTS = ["90", "70"]
INPUT_TOKENS, OUTPUT_TOKENS, REASONING_TOKENS = 8, 9, 2
STRICT = {"api_key": "fake", "max_retries": 0, "_strict_response_validation": True}
both_ways = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@pytest.fixture
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", **STRICT) as client:
        yield client


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, **STRICT) as client:
        yield client


@pytest.fixture
def gemini(server):
    options = types.HttpOptions(base_url=server.url, retry_options=types.HttpRetryOptions(attempts=1))
    with genai.Client(api_key="fake", http_options=options) as client:
        yield client


def chat(client, stream, model, messages=PROMPT, **options):
    if not stream:
        return client.chat.completions.create(model=model, messages=messages, **options)
    with client.chat.completions.stream(model=model, messages=messages, **options) as events:
        return events.get_final_completion()


def respond(client, stream, model, items=PROMPT, **options):
    if not stream:
        return client.responses.create(model=model, input=items, **options)
    with client.responses.stream(model=model, input=items, **options) as events:
        return events.get_final_response()


def message(client, stream, model, messages=PROMPT, **options):
    if not stream:
        return client.messages.create(model=model, messages=messages, max_tokens=100, **options)
    with client.messages.stream(model=model, messages=messages, max_tokens=100, **options) as events:
        return events.get_final_message()


def generate(client, stream, model, contents="Which is dearer?", **options):
    if not stream:
        return [client.models.generate_content(model=model, contents=contents, config=options)]
    return list(client.models.generate_content_stream(model=model, contents=contents, config=options))


def parts(chunks):
    return [part for chunk in chunks for part in chunk.candidates[0].content.parts]


@both_ways
def test_chat_completions(gpt, stream):
    reply = chat(gpt, stream, "booking")
    said, usage = reply.choices[0].message, reply.usage
    assert said.content == TEXT
    assert said.reasoning_content == REASONING
    assert reply.choices[0].finish_reason == "tool_calls"
    assert [(c.function.name, json.loads(c.function.arguments)) for c in said.tool_calls] == CALLS
    assert usage.prompt_tokens == INPUT_TOKENS
    assert usage.completion_tokens == OUTPUT_TOKENS
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": result}
        for call, result in zip(said.tool_calls, RESULTS, strict=True)
    ]
    assert chat(gpt, stream, "booking", [*PROMPT, said, *results]).choices[0].message.content == ANSWER


@both_ways
def test_responses(gpt, stream):
    reply = respond(gpt, stream, "booking")
    thought, _, *calls = reply.output
    assert reply.output_text == TEXT
    assert thought.summary[0].text == REASONING
    assert reply.status == "completed"
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert reply.usage.input_tokens == INPUT_TOKENS
    assert reply.usage.output_tokens == OUTPUT_TOKENS
    assert reply.usage.output_tokens_details.reasoning_tokens == REASONING_TOKENS
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": result}
        for call, result in zip(calls, RESULTS, strict=True)
    ]
    assert respond(gpt, stream, "booking", [*PROMPT, *reply.output, *results]).output_text == ANSWER


@both_ways
def test_anthropic(claude, stream):
    reply = message(claude, stream, "booking")
    thought, text, *calls = reply.content
    assert text.text == TEXT
    assert thought.thinking == REASONING
    assert reply.stop_reason == "tool_use"
    assert thought.signature
    assert [(call.name, call.input) for call in calls] == CALLS
    assert reply.usage.input_tokens == INPUT_TOKENS
    assert reply.usage.output_tokens == OUTPUT_TOKENS
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": result}
        for call, result in zip(calls, RESULTS, strict=True)
    ]
    history = [*PROMPT, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    assert message(claude, stream, "booking", history).content[0].text == ANSWER


@both_ways
def test_gemini(gemini, stream):
    chunks = generate(gemini, stream, "booking")
    said, usage = parts(chunks), chunks[-1].usage_metadata
    assert "".join(part.text for part in said if part.text and not part.thought) == TEXT
    assert "".join(part.text for part in said if part.thought) == REASONING
    assert [(p.function_call.name, p.function_call.args) for p in said if p.function_call] == CALLS
    assert chunks[-1].candidates[0].finish_reason == "STOP"
    counts = usage.prompt_token_count, usage.candidates_token_count, usage.thoughts_token_count
    assert counts == (INPUT_TOKENS, OUTPUT_TOKENS - REASONING_TOKENS, REASONING_TOKENS)
    results = [types.Part.from_function_response(name="price", response={"output": r}) for r in RESULTS]
    history = ["Which is dearer?", types.ModelContent(said), types.UserContent(results)]
    assert "".join(part.text for part in parts(generate(gemini, stream, "booking", history))) == ANSWER


def test_each_sdk_s_tools_are_understood(gpt, claude, gemini):
    prompt, oslo = [{"role": "user", "content": "How is Oslo?"}], {"city": "Oslo"}
    function = {"name": "price", "parameters": CITY}
    reply = chat(gpt, False, "ok", prompt, tools=[{"type": "function", "function": function}])
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == oslo
    reply = respond(gpt, False, "ok", prompt, tools=[{"type": "function", **function}])
    assert json.loads(reply.output[0].arguments) == oslo
    assert (
        message(claude, False, "ok", prompt, tools=[{"name": "price", "input_schema": CITY}]).content[0].input == oslo
    )
    for field in ("parameters", "parameters_json_schema"):
        tools = [{"function_declarations": [{"name": "price", field: CITY}]}]
        assert generate(gemini, False, "ok", "How is Oslo?", tools=tools)[0].function_calls[0].args == oslo


@both_ways
@pytest.mark.parametrize("ask", [chat, respond])
@pytest.mark.parametrize(
    ("model", "error", "code"),
    [
        ("429", openai.RateLimitError, "rate_limit_exceeded"),
        ("quota", openai.RateLimitError, "insufficient_quota"),
        ("401", openai.AuthenticationError, "invalid_api_key"),
        ("503", openai.InternalServerError, "server_is_overloaded"),
        ("overflow", openai.BadRequestError, "context_length_exceeded"),
        ("gpt-4o", openai.NotFoundError, "model_not_found"),
        ("overloaded", openai.APIError, "server_is_overloaded"),
    ],
)
def test_openai_errors(gpt, ask, stream, model, error, code):
    with pytest.raises(error) as caught:
        ask(gpt, stream, model)
    assert caught.value.code == code


@pytest.mark.parametrize(
    ("model", "status", "kind"),
    [
        ("429", 429, "rate_limit_error"),
        ("401", 401, "authentication_error"),
        ("529", 529, "overloaded_error"),
        ("claude", 404, "not_found_error"),
        ("overloaded", 200, "overloaded_error"),
    ],
)
def test_anthropic_errors(claude, model, status, kind):
    with pytest.raises(anthropic.APIStatusError) as caught:
        message(claude, True, model)
    assert caught.value.status_code == status
    assert caught.value.body["error"]["type"] == kind


@pytest.mark.parametrize(
    ("model", "code", "status"),
    [
        ("429", 429, "RESOURCE_EXHAUSTED"),
        ("401", 401, "UNAUTHENTICATED"),
        ("gemini", 404, "NOT_FOUND"),
        ("overloaded", 503, "UNAVAILABLE"),
    ],
)
def test_gemini_errors(gemini, model, code, status):
    with pytest.raises(genai_errors.APIError) as caught:
        generate(gemini, True, model)
    assert caught.value.code == code
    assert caught.value.status == status


def test_an_sdk_s_own_retry_gets_past_a_flaky_model(gpt, server):
    model = "flaky:retry_after=0.01"
    assert "simulated" in chat(gpt.with_options(max_retries=1), False, model).choices[0].message.content
    assert [entry.outcome for entry in server.log] == ["503", "ok"]


def test_models_are_listed(gpt):
    assert {"booking", "ok", "stall"} <= {model.id for model in gpt.models.list()}
