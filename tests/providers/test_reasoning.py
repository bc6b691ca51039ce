"""Asking a model to reason, waiting while it does, and telling its reasoning from its answer."""

import json
from itertools import pairwise

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from nbfallback import Agent, ModelStream, ReasoningDelta, TextDelta
from nbfallback.messages import Message, Request, Response, Text, ToolResult
from nbfallback.providers.wire import openai_chat
from tests.support.asking import ask, body_for, error_from, error_of, listen, reply_to, user
from tests.support.upstream import DONE, HANG, Upstream, answer, call, delta, finish, frame, refusal, stream, text
from tests.support.vendors import PROTOCOLS, Anthropic, Chat, Responses, provider_of

pytestmark = pytest.mark.anyio


def effort_in(body):
    thinking = body.get("generationConfig", {}).get("thinkingConfig", {})
    places = [
        body.get("reasoning_effort"),
        body.get("reasoning", {}).get("effort"),
        body.get("output_config", {}).get("effort"),
        body.get("thinking", {}).get("type"),
        thinking.get("thinkingLevel"),
        thinking.get("thinkingBudget"),
    ]
    return next((value for value in places if value is not None), None)


@pytest.mark.parametrize(
    ("spec", "wanted", "sent"),
    [
        ("anthropic/claude-opus-5-6", "none", "low"),
        ("anthropic/claude-opus-9", "none", "low"),
        ("anthropic/claude-haiku-5-5", "none", "disabled"),
        ("anthropic/claude-sonnet-5-5", "none", "between_tools"),
        ("anthropic/claude-opus-4-6", "xhigh", "max"),
        ("anthropic/claude-opus-4-8", "minimal", "low"),
        ("openrouter/anthropic/claude-sonnet-5.5", "none", "low"),
        ("google/gemini-3.8-flash", "none", "LOW"),
        ("google/gemini-3.5-flash", "none", "MINIMAL"),
        ("google/gemini-4-neon", "max", "XHIGH"),
        ("google/gemini-2.5-pro", "none", 128),
        ("google/gemini-2.0-flash", "high", None),
        ("google/m", "max", "HIGH"),
        ("openai-responses/gpt-5.1", "minimal", "low"),
        ("openai-responses/gpt-6.2-sol", "none", "low"),
        ("openai-responses/gpt-6-luna", "max", "max"),
        ("openai-chat/gpt-6-luna", "max", "xhigh"),
        ("mistral/mistral-small-latest", "low", "high"),
        ("mistral/mistral-large-latest", "none", "low"),
        ("mistral/ministral-8b-latest", "high", None),
        ("groq/openai/gpt-oss-120b", "none", "low"),
        ("ollama/qwen3:8b", "xhigh", "high"),
        ("xai/grok-4.7", "none", "low"),
    ],
)
async def test_an_effort_becomes_the_nearest_that_the_model_takes(spec, wanted, sent):
    assert effort_in(await body_for(spec, reasoning_effort=wanted)) == sent


@pytest.mark.parametrize(
    ("spec", "asks"),
    [
        ("anthropic/claude-opus-5-6", True),
        ("anthropic/claude-opus-4-8", False),
        ("openai-responses/gpt-6.2-sol", True),
        ("openai-responses/gpt-5.4", False),
        ("google/gemini-3.8-flash", True),
        ("google/gemini-3.5-flash-lite", False),
    ],
)
async def test_a_model_that_reasons_unasked_is_asked_for_summaries(spec, asks):
    body = await body_for(spec)
    assert any(word in json.dumps(body) for word in ('"summarized"', '"summary"', "includeThoughts")) == asks
    assert effort_in(body) in (None, "adaptive")


@pytest.mark.parametrize(
    ("spec", "given", "field", "words"),
    [
        (
            "openai-responses/gpt-6.2-sol",
            {},
            b"summary",
            "Your organization must be verified to generate reasoning summaries.",
        ),
        ("azure/mine", {"temperature": 0}, b"temperature", "Unsupported value: 'temperature' does not support 0."),
        ("ollama/phi4", {"reasoning_effort": "low"}, b"reasoning_effort", '"phi4" does not support thinking'),
    ],
)
async def test_what_a_server_refuses_and_a_request_can_do_without_is_left_out(spec, given, field, words):
    vendor = Responses() if "responses" in spec else Chat()

    def script(request):
        return refusal(400, words) if field in request.body else stream(*vendor.says("done"))

    with Upstream(script) as server:
        model = server.model(spec, settings=given)
        assert [(await ask(model)).text for _ in range(2)] == ["done", "done"]
    assert len(server.requests) == 3


async def test_a_refusal_of_something_that_was_not_sent_is_an_error():
    with Upstream(refusal(400, "Unsupported parameter: 'temperature'")) as server:
        assert (await error_of(server.model())).kind == "bad_request"
    assert len(server.requests) == 1


def silent_thought(vendor):
    """The events up to an open block of reasoning, and those that then close it and answer."""
    if isinstance(vendor, Anthropic):
        thought = [{"type": "thinking", "thinking": ""}, {"type": "signature_delta", "signature": "s"}]
        events = list(vendor.blocks("end_turn", thought, [{"type": "text", "text": "done"}]))
        return events[:2], events[2:]
    opened = {"type": "response.output_item.added", "output_index": 9, "item": {"type": "reasoning", "id": "rs"}}
    return [opened], [{**opened, "type": "response.output_item.done"}, *vendor.says("done")[1:]]


@pytest.mark.parametrize("vendor", [Anthropic(), Responses()], ids=provider_of)
async def test_an_open_block_of_reasoning_is_progress(vendor):
    opening, rest = silent_thought(vendor)
    assert (await reply_to(stream(*opening, 0.9, *rest), vendor.spec, first_output_timeout=0.6)).text == "done"


@pytest.mark.parametrize("vendor", [Anthropic(), Responses()], ids=provider_of)
@pytest.mark.parametrize("stall", [[HANG], [0.02, {"type": "ping"}] * 1500], ids=["silence", "keep-alives"])
async def test_a_model_that_stalls_while_it_reasons_still_times_out(vendor, stall):
    opening, rest = silent_thought(vendor)
    assert (await error_from(stream(*opening, *stall, *rest), vendor.spec, idle_timeout=0.1)).kind == "timeout"


@pytest.mark.parametrize(("spec", "is_returned"), [("ollama/m", True), ("vllm/m", True), ("groq/m", False)])
async def test_reasoning_goes_back_with_its_calls_to_a_server_that_takes_it(spec, is_returned):
    with Upstream(stream(delta(reasoning="hm"), call("add", "{}", id="a"), finish(), DONE), answer("3")) as server:
        model = server.model(spec)
        turn = (await ask(model)).message
        await ask(model, Request((user("hi"), turn, Message("tool", (ToolResult("a", "add", "3"),)))))
    assert server.requests[1].json["messages"][1].get("reasoning") == ("hm" if is_returned else None)


TAGGED = [
    ("<think>\nhm\n</think>\n\nYes.", "hm", "Yes."),
    ("\n <think>a < b, </th so</think>Yes.", "a < b, </th so", "Yes."),
    ("<think>\n\n</think>\n\nYes.", "", "Yes."),
    ("<think>hm</think>Write <think>x</think> first.", "hm", "Write <think>x</think> first."),
    ("<thinking>hm</thinking>Yes.", "hm", "Yes."),
    ("[THINK]hm[/THINK]Yes.", "hm", "Yes."),
    ("<think>\nhm, and then", "hm, and then", ""),
]
LITERAL = [
    "Qwen writes <think>its thoughts</think> first.",
    "The closing tag is </think> in Qwen.",
    "End it with `</think>`. Then answer.",
    "For example:\n```\nhm\n</think>\nYes\n```",
    '{"log": "done.</think>Yes"}',
    '{"tags": ["</think>"]}',
    "The tag is:\n</think>",
    "<thin",
    "<table></table>",
    "[1, 2]",
    "  indented",
    " ",
]


def read_in_pieces(pieces):
    reader = openai_chat.ReplyReader()
    events = [event for step in [*map(text, pieces), finish(), DONE] for event in reader.feed(frame(step))]
    events += reader.end()
    streamed = ["".join(event.text for event in events if type(event) is kind) for kind in (ReasoningDelta, TextDelta)]
    assert all(event.text for event in events)
    return reader.response("m", None).message, *streamed


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from([*TAGGED, *((words, "", words) for words in LITERAL)]), st.sets(st.integers(1, 60)))
def test_think_tags_are_read_alike_however_the_text_is_split(case, cuts):
    written, reasoning, said = case
    ends = [0, *sorted(cuts), len(written) + 60]
    message, thought, streamed = read_in_pieces([written[a:b] for a, b in pairwise(ends)])
    assert (message.reasoning, message.text) == (thought.strip(), streamed) == (reasoning, said)


@pytest.mark.parametrize(
    ("written", "reasoning", "said"),
    [
        ("Let me see.\n</think>\n\nYes.", "Let me see.", "Yes."),
        ('Let me see.</think>{"a": 1}', "Let me see.", '{"a": 1}'),
        ('{"a": 2} is wrong.\n</think>\n{"a": 1}', '{"a": 2} is wrong.', '{"a": 1}'),
        ("</think>Yes.", "", "Yes."),
        ("<think> is the tag that Qwen uses.", "", "<think> is the tag that Qwen uses."),
    ],
)
def test_a_lone_tag_is_judged_once_the_reply_is_whole(written, reasoning, said):
    message, _, _ = read_in_pieces(written)
    assert (message.reasoning, message.text) == (reasoning, said)


@pytest.mark.parametrize("vendor", PROTOCOLS, ids=provider_of)
async def test_think_tags_are_reasoning_on_every_protocol(vendor):
    with Upstream(stream(*vendor.says("<think>hm</think>Yes."))) as server:
        events, reply = await listen(server.model(vendor.spec))
    assert events == [ReasoningDelta("hm"), TextDelta("Yes.")]
    assert (reply.message.reasoning, reply.text) == ("hm", "Yes.")


def test_think_tags_reach_neither_a_batchs_column_nor_the_next_turn():
    class Label(BaseModel):
        mood: str

    with Upstream(answer("<thi", 'nk>{"mood": "bad"}?</th', 'ink>{"mood": "good"}')) as server:
        assert Agent(server.model(), output=Label, journal=":memory:").run("hi").output == Label(mood="good")
        assert len(server.requests) == 1
        agent = Agent(server.model(), journal=":memory:")
        assert list(agent.map(pd.DataFrame({"a": [1]}), "{a}")["text"]) == ['{"mood": "good"}']
        agent.run("And?", after=agent.run("hi"))
    assert b"bad" not in server.requests[-1].body


def test_think_tags_are_reasoning_from_a_model_that_the_user_wrote():
    class Thinker:
        spec = "own/thinker"

        def stream(self, request):
            return ModelStream(self.reply())

        async def reply(self):
            yield Response(Message("assistant", (Text("<think>hm</think>Yes."),)), model=self.spec)

    assert Agent(Thinker(), journal=":memory:").run("hi").text == "Yes."
