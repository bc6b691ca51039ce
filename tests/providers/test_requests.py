"""What is sent: settings, images and schemas, checked against the official SDKs' request types."""

import json
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field, create_model

from nbfallback import UsageError
from nbfallback.messages import Image, Message, OutputSpec, Request, Text, ToolResult, ToolSpec
from tests.support.asking import ask, body_for, user
from tests.support.sdk_types import fits_anthropic, fits_gemini, fits_openai_chat, fits_openai_responses
from tests.support.upstream import Upstream, refusal, stream
from tests.support.vendors import Anthropic, Chat, Gemini, Responses

pytestmark = pytest.mark.anyio


class Part(BaseModel):
    title: str = Field(min_length=1)


class Label(BaseModel):
    mood: Literal["good", "bad"]
    score: int = Field(3, ge=1, description="From one up.")
    parts: list[Part]
    main: Part | None = None


class Tree(BaseModel):
    children: list["Tree"]


class Counts(BaseModel):
    counts: dict[str, int]


ADD = ToolSpec("add", "Add.", {"type": "object", "properties": {"a": {"type": "integer"}}})
SETTINGS = {"max_tokens": 4000, "stop": "END", "seed": 1, "reasoning_effort": "low"}


def with_optional_fields(count):
    return create_model("Form", **{f"field_{n}": (str | None, None) for n in range(count)})


def nested(depth):
    return {"type": "object", "properties": {"inner": nested(depth - 1)}} if depth else {"type": "string"}


def asking_for(shape, tools=()):
    schema = shape if isinstance(shape, dict) else shape.model_json_schema()
    return Request((user("hi"),), "Be brief.", tools, OutputSpec("Label[int]", schema))


@pytest.mark.parametrize("own", [True, False], ids=["own history", "foreign history"])
@pytest.mark.parametrize(
    ("spec", "vendor", "check"),
    [
        ("openai-chat/gpt-5.4", Chat(), fits_openai_chat),
        ("openai-responses/gpt-5.4", Responses(), fits_openai_responses),
        ("anthropic/claude-haiku-4-5", Anthropic(), fits_anthropic),
        ("anthropic/claude-opus-5-5", Anthropic(), fits_anthropic),
        ("google/gemini-2.5-flash", Gemini(), fits_gemini),
        ("google/gemini-3.5-flash", Gemini(), fits_gemini),
    ],
)
async def test_a_full_request_agrees_with_the_sdks_type(spec, vendor, check, own):
    question = Message("user", (Text("What is this?"), Image("image/png", b"\x89PNG\xff\xfe")))
    outcomes = Message("tool", (ToolResult("", "add", "3"), ToolResult("", "add", "no", is_error=True)))
    with Upstream(vendor) as server:
        model = server.model(spec, settings=SETTINGS)
        turn = (await ask(model if own else server.model(f"{spec}-other"))).message
        last = Message("assistant", (Text("Three."),))
        await ask(
            model, Request((question, turn, outcomes, last, user("So?")), "Be brief.", (ADD,), asking_for(Label).output)
        )
    body = server.requests[-1].json
    assert check(body)
    assert all(words in json.dumps(body) for words in ("iVBOR//+", "image/png", "Be brief.", "mood", "Add."))
    history = next(body[field] for field in ("messages", "input", "contents") if field in body)
    history[-1]["unheard_of"] = 1
    assert not check(body)


SAMPLING = {"max_tokens": 50, "temperature": 0, "seed": 1}
EFFORT = {"temperature": 0.5, "reasoning_effort": "high"}


@pytest.mark.parametrize(
    ("spec", "settings", "expected"),
    [
        ("openai-chat/gpt-4o", SAMPLING, {"max_completion_tokens": 50, "max_tokens": None, "temperature": 0}),
        ("openai/llama", SAMPLING, {"max_tokens": 50, "max_completion_tokens": None, "seed": 1}),
        ("azure/mine", SAMPLING, {"max_completion_tokens": 50}),
        ("mistral/m", SAMPLING, {"max_tokens": 50, "random_seed": 1, "seed": None, "stream_options": None}),
        ("openrouter/a/b", EFFORT, {"model": "a/b", "reasoning": {"effort": "high"}, "reasoning_effort": None}),
        ("groq/m", EFFORT, {"reasoning_effort": "high", "temperature": 0.5}),
        ("openai-responses/gpt-4o", EFFORT, {"reasoning": None, "include": None, "temperature": 0.5}),
        ("openai-responses/gpt-5.4", SAMPLING, {"max_output_tokens": 50, "temperature": 0, "store": False}),
        ("openai-responses/gpt-5.4", EFFORT, {"reasoning": {"effort": "high", "summary": "auto"}, "temperature": None}),
        ("openai-responses/gpt-6-sol", SAMPLING, {"temperature": None}),
        ("anthropic/claude-haiku-4-5-20251001", {"temperature": 1.5}, {"max_tokens": 64000, "temperature": 1}),
        ("anthropic/claude-sonnet-5-5", SAMPLING, {"max_tokens": 50, "temperature": None}),
        ("anthropic/claude-opus-4-6", EFFORT, {"output_config": {"effort": "high"}, "temperature": None}),
        (
            "anthropic/claude-haiku-4-5",
            {**EFFORT, "max_tokens": 4000},
            {"thinking": {"type": "enabled", "budget_tokens": 3000}},
        ),
        ("anthropic/claude-haiku-4-5", {**EFFORT, "max_tokens": 500}, {"thinking": None, "max_tokens": 500}),
        ("google/m", SAMPLING, {"generationConfig": {"maxOutputTokens": 50, "temperature": 0, "seed": 1}}),
        (
            "google/gemini-2.5-flash",
            {"reasoning_effort": "none"},
            {"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}},
        ),
        ("anthropic/claude-opus-5-6", {}, {"max_tokens": 128000}),
        ("anthropic/claude-haiku-4-5", {"max_tokens": 100000}, {"max_tokens": 64000}),
        ("anthropic/an-alias", {"temperature": 2, "top_p": 1}, {"max_tokens": 16384, "temperature": 1, "top_p": None}),
        ("anthropic/an-alias", EFFORT, {"output_config": {"effort": "high"}, "temperature": None}),
        ("openrouter/anthropic/claude-opus-5.6", SAMPLING, {"temperature": None}),
        ("mistral/mistral-large-latest", {"temperature": 0}, {"temperature": 0, "top_p": 1}),
        ("mistral/m", {"temperature": 0, "top_p": 0.5}, {"temperature": 0, "top_p": 1}),
        ("mistral/m", {"temperature": 0.5}, {"temperature": 0.5, "top_p": None}),
        ("xai/grok-4.7", {"stop": "END"}, {"stop": None}),
        ("groq/m", {"temperature": np.float32(0.5), "max_tokens": np.int64(5)}, {"temperature": 0.5, "max_tokens": 5}),
    ],
)
async def test_portable_settings_are_translated(spec, settings, expected):
    body = await body_for(spec, **settings)
    assert {name: body.get(name) for name in expected} == expected


async def test_extra_body_is_merged_in_last():
    extra = {"generationConfig": {"topK": 3, "seed": None}, "tools": [{"googleSearch": {}}]}
    body = await body_for("google/m", Request((user("hi"),), tools=(ADD,)), temperature=1, seed=1, extra_body=extra)
    assert body["generationConfig"] == {"temperature": 1, "topK": 3}
    assert [next(iter(tool)) for tool in body["tools"]] == ["functionDeclarations", "googleSearch"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"temprature": 0}, "Did you mean 'temperature'"),
        ({"top_k": 3}, "extra_body"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"max_tokens": 0}, ">= 1"),
        ({"temperature": float("nan")}, "temperature"),
        ({"reasoning_effort": "hihg"}, "Did you mean 'high'"),
        ({"extra_body": {"stream": False}}, "can't set 'stream'"),
        ({"extra_body": {"x": object()}}, "not JSON"),
        ("temperature=0", "as a dict"),
    ],
)
async def test_a_mistaken_setting_is_refused(settings, words):
    with Upstream() as server, pytest.raises(UsageError, match=words):
        server.model(settings=settings)


async def test_a_strict_schema_is_closed_and_keeps_its_limits_as_words():
    sent = (await body_for("openai-responses/gpt-4o", asking_for(Label)))["text"]["format"]
    schema = sent["schema"]
    assert sent["name"] == "Label_int_"
    assert sent["strict"] is True
    assert schema["required"] == list(Label.model_fields)
    assert schema["additionalProperties"] is schema["$defs"]["Part"]["additionalProperties"] is False
    assert schema["$defs"]["Part"]["properties"].keys() == {"title"}
    assert schema["properties"]["score"]["description"] == 'From one up. {"default": 3, "minimum": 1}'


async def test_a_schema_that_cannot_be_closed_is_sent_as_it_is():
    sent = (await body_for("openai-chat/gpt-4o", asking_for(Counts)))["response_format"]["json_schema"]
    assert sent["strict"] is False
    assert sent["schema"] == Counts.model_json_schema()


@pytest.mark.parametrize(
    ("spec", "asked", "enforced", "in_words"),
    [
        ("openai-chat/gpt-4o", asking_for(Label, (ADD,)), True, False),
        ("openai-responses/gpt-4o", asking_for({"type": "array", "items": {"type": "string"}}), False, True),
        ("ollama/m", asking_for(Label), True, True),
        ("ollama/m", asking_for(Label, (ADD,)), False, True),
        ("deepseek/m", asking_for(Label), False, True),
        ("groq/m", asking_for(Label), False, True),
        ("anthropic/claude-haiku-4-5", asking_for(Label, (ADD,)), True, False),
        ("anthropic/claude-haiku-4-5", asking_for(Tree), False, True),
        ("anthropic/claude-haiku-4-5", asking_for(Counts), False, True),
        ("anthropic/claude-haiku-5-5", asking_for(with_optional_fields(16)), True, False),
        ("anthropic/claude-haiku-5-5", asking_for(with_optional_fields(17)), False, True),
        ("openrouter/anthropic/claude-haiku-5.5", asking_for(with_optional_fields(17)), False, True),
        ("openai-responses/gpt-6-luna", asking_for(nested(10)), True, False),
        ("openai-responses/gpt-6-luna", asking_for(nested(11)), False, True),
        ("openai-responses/another-makers", asking_for(Label), True, True),
        ("anthropic/claude-sonnet-4-20250514", asking_for(Label), False, True),
        ("google/gemini-2.5-flash", asking_for(Label), True, False),
        ("google/gemini-2.5-flash", asking_for(Label, (ADD,)), False, True),
        ("google/gemini-3.5-flash", asking_for(Label, (ADD,)), True, False),
    ],
)
async def test_a_schema_is_enforced_where_it_can_be_and_otherwise_stated(spec, asked, enforced, in_words):
    sent = json.dumps(await body_for(spec, asked))
    assert ('"json_schema"' in sent or "responseJsonSchema" in sent) == enforced
    assert ("fit this JSON Schema" in sent) == in_words
    assert "Be brief." in sent


async def test_a_schema_that_claude_cannot_compile_is_stated_instead():
    too_complex = refusal(400, "Schema is too complex for compilation.")
    with Upstream(too_complex, stream(*Anthropic().says("{}"))) as server:
        await ask(server.model(Anthropic().spec), asking_for(Label))
    first, second = (request.json for request in server.requests)
    assert "output_config" in first
    assert "output_config" not in second
    assert "fit this JSON Schema" in second["system"]
