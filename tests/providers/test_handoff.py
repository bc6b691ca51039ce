"""A conversation moves between any two providers, each of which enforces its own rules."""

from base64 import b64encode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbfallback import Agent, ModelError, tool
from nbfallback.messages import Image, Message, Reasoning, Request, Text, ToolCall, ToolResult
from nbfallback.providers.wire.openai_chat import RequestWriter
from tests.support.asking import ask, body_for, error_of, user
from tests.support.upstream import Upstream, refusal
from tests.support.vendors import VENDORS, provider_of

pytestmark = pytest.mark.anyio
THINKING = {"reasoning_effort": "low"}


def results(*contents):
    return Message("tool", tuple(ToolResult("", "add", content) for content in contents))


@pytest.mark.parametrize("target", VENDORS, ids=provider_of)
@pytest.mark.parametrize("source", VENDORS, ids=provider_of)
async def test_every_ordered_pair(source, target):
    with Upstream(source) as first, Upstream(target) as second:
        turn = (await ask(first.model(source.spec))).message
        model = second.model(target.spec, settings=THINKING)
        history = (user("hi"), turn, results("three", "seven"))
        for messages in (history, (*history, user("and?")), (*history, *history), (user("hi"), turn, user("stop"))):
            assert (await ask(model, Request(messages))).text == "done"
    sent = second.requests[0].body.decode()
    assert sent.index("Adding.") < sent.index("three") < sent.index("seven")
    assert (source.signature in sent) == (source is target and source.signed)
    assert "outcome is unknown" in second.requests[-1].body.decode()


@pytest.mark.parametrize("vendor", VENDORS, ids=provider_of)
async def test_a_signature_survives_the_journal(vendor):
    @tool(effect="read")
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    with Upstream(vendor, refusal(400), vendor) as server:
        with pytest.raises(ModelError, match="400"):
            await Agent(server.model(vendor.spec), tools=[add], journal="runs.db").arun("hi", run_id="r")
        run = await Agent(server.model(vendor.spec), tools=[add], journal="runs.db").arun("hi", run_id="r")
    assert run.text == "done"
    assert server.requests[2].json == server.requests[1].json
    assert (vendor.signature.encode() in server.requests[2].body) == vendor.signed


WORDS = st.sampled_from(["", " \n", "words", "\ud800"])
CALLS = st.builds(
    ToolCall,
    st.sampled_from(["", "0", "abcDEF123", "x" * 90, "fn.add:0"]),
    st.sampled_from(["add", "", "multi.use"]),
    st.sampled_from(["{}", "", '{"a":', "[1]", '{"a": NaN}', '{"a": "\\ud800"}']),
    st.booleans(),
)
THOUGHTS = st.builds(Reasoning, WORDS, st.just({"signature": "SIGNEDelsewhere"}))
ASSISTANT = st.lists(st.builds(Text, WORDS) | THOUGHTS | CALLS, max_size=3).map(
    lambda p: Message("assistant", tuple(p))
)
RESULTS = st.lists(WORDS, max_size=3).map(lambda contents: results(*contents))
EXCHANGES = st.lists(st.tuples(ASSISTANT, st.none() | RESULTS, st.none() | WORDS.map(user)), max_size=4)


@pytest.fixture(scope="module", params=VENDORS, ids=provider_of)
def strict(request):
    with Upstream(request.param) as server:
        yield server.model(request.param.spec, settings=THINKING)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(EXCHANGES)
async def test_any_history_is_made_valid(strict, exchanges):
    messages = [user("hi")]
    for turn, answer, follow_up in exchanges:
        answer = answer if turn.tool_calls else None
        messages += filter(None, [turn, answer, follow_up or (None if turn.tool_calls else user("go on"))])
    assert (await ask(strict, Request(tuple(messages)))).text


async def test_ids_are_kept_where_they_fit_and_otherwise_mapped_the_same_way_each_time():
    def request():
        calls = tuple(ToolCall(call_id, "add") for call_id in ("x" * 90, "fn.add:0", "call_1"))
        return Request((user("hi"), Message("assistant", calls), results("1", "2", "3")))

    body = await body_for("groq/m", request())
    assert body == await body_for("groq/m", request())
    assert [len(message["tool_call_id"]) for message in body["messages"][2:]] == [9, 9, len("call_1")]


async def test_each_turn_is_encoded_once(monkeypatch):
    encoded = []
    original = RequestWriter.assistant

    def recording(writer, turn, turn_results):
        encoded.append((turn.tool_calls[0].name, turn_results[0].content))
        return original(writer, turn, turn_results)

    monkeypatch.setattr(RequestWriter, "assistant", recording)
    messages = [user("hi")]
    with Upstream(refusal(400)) as server:
        for step in range(10):
            messages += [Message("assistant", (ToolCall("0", f"add{step}"),)), results(str(step))]
            await error_of(server.model(), Request(tuple(messages)))
    assert encoded == [(f"add{step}", str(step)) for step in range(10)]


async def test_a_turn_that_two_branches_share_gets_each_ones_result():
    start = user("hi"), Message("assistant", (ToolCall("a", "add"),))
    for content in ("old", "new"):
        assert (await body_for("groq/m", Request((*start, results(content)))))["messages"][-1]["content"] == content


@pytest.mark.parametrize("vendor", VENDORS, ids=provider_of)
async def test_an_image_in_a_tools_result_reaches_the_model(vendor):
    image = Image("image/gif", b"GIF89a picture")

    @tool(effect="read")
    def add(a: int, b: int):
        return [a + b, image]

    with Upstream(vendor) as server:
        agent = Agent(server.model(vendor.spec), tools=[add])
        assert (await agent.arun("Add these.")).text == "done"
        assert (await agent.arun("Add these.")).replayed
    assert server.requests[-1].body.count(b64encode(image.data)) == 2
