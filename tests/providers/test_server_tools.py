"""What providers do on their own side: web search, paused turns, checks of tool calls, and the bill for it all."""

import json

import pytest

from nbfallback import Agent, resolve_model, tool
from nbfallback.messages import Citation, Request, Usage
from nbfallback.providers.settings import listed_cost
from nbfallback.providers.wire.turn import MAX_CONTINUATIONS
from nbfallback.simulator import serve
from tests.support.asking import ask, error_from, error_of, reply_to, user
from tests.support.sdk_types import fits_anthropic, fits_gemini, fits_openai_responses
from tests.support.upstream import DONE, Upstream, answer, delta, finish, refusal, stream, text, usage
from tests.support.vendors import VENDORS, Anthropic, Gemini, Responses

pytestmark = pytest.mark.anyio

URL = "https://example.org/oslo"
PAGE = Citation(URL, "Oslo")
PRICES = {"input": 1e6, "output": 0}
CLAUDE = Anthropic()
SEARCH = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "oslo"}}
SEARCHING = [
    {**SEARCH, "input": {}},
    *({"type": "input_json_delta", "partial_json": piece} for piece in ('{"query"', ': "oslo"}')),
]
FOUND = {
    "type": "web_search_tool_result",
    "tool_use_id": "srv_1",
    "content": [{"type": "web_search_result", "url": URL, "title": "Oslo", "encrypted_content": "SECRET"}],
}
CITED = {"type": "web_search_result_location", "url": URL, "title": "Oslo", "cited_text": "c", "encrypted_index": "i"}
ANSWERING = [
    {"type": "text", "text": "", "citations": []},
    {"type": "citations_delta", "citation": CITED},
    {"type": "text_delta", "text": "It rains."},
]
PAUSED = stream(*CLAUDE.blocks("pause_turn", SEARCHING))


async def ask_and_follow_up(spec, *scripts):
    """The first reply, and the bodies of all requests."""
    with Upstream(*scripts) as server:
        model = server.model(spec, prices=PRICES)
        reply = await ask(model)
        await ask(model, Request((user("hi"), reply.message, user("And?")), "Be brief."))
    return reply, [request.json for request in server.requests]


async def test_claudes_paused_search_is_continued_cited_and_sent_back():
    ending = list(CLAUDE.blocks("end_turn", [FOUND], ANSWERING))
    ending[-2]["usage"] |= {"server_tool_use": {"web_search_requests": 1}}
    reply, (_, continued, followed) = await ask_and_follow_up(CLAUDE.spec, PAUSED, stream(*ending))
    assert (reply.text, reply.finish_reason, reply.message.citations) == ("It rains.", "stop", (PAGE,))
    assert reply.message.reasoning.strip() == "Searched the web: oslo"
    assert (reply.usage, reply.cost) == (Usage(14, 6, web_searches=1), 14)
    assert continued["messages"][1:] == [{"role": "assistant", "content": [SEARCH]}]
    cited_text = {"type": "text", "text": "It rains.", "citations": [CITED]}
    assert followed["messages"][1]["content"] == [SEARCH, FOUND, cited_text]
    assert fits_anthropic(followed)


@pytest.mark.parametrize("vendor", [each for each in VENDORS if each.provider != "anthropic"], ids=lambda v: v.provider)
async def test_another_model_gets_the_answer_without_the_search(vendor):
    searched = await reply_to(stream(*CLAUDE.blocks("end_turn", SEARCHING, [FOUND], ANSWERING)), CLAUDE.spec)
    with Upstream(vendor) as server:
        await ask(server.model(vendor.spec), Request((user("hi"), searched.message, user("And?"))))
    assert b"It rains." in server.requests[0].body
    assert b"SECRET" not in server.requests[0].body


async def test_a_turn_that_never_stops_pausing_is_cut_short():
    reply, bodies = await ask_and_follow_up(CLAUDE.spec, *[PAUSED] * (MAX_CONTINUATIONS + 1), stream(*CLAUDE.says("a")))
    assert reply.finish_reason == "length"
    assert len(bodies) == MAX_CONTINUATIONS + 2
    assert "server_tool_use" not in json.dumps(bodies[-1])  # with no result, it would be refused


async def test_a_failure_after_a_pause_counts_what_was_paid_for():
    with Upstream(PAUSED, refusal(529)) as server:
        error = await error_of(server.model(CLAUDE.spec, prices=PRICES))
    assert (error.kind, error.usage, error.cost) == ("overloaded", Usage(7, 3), 7)


async def test_openais_search_is_cited_and_sent_back_after_its_reasoning():
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "e"}
    search = {
        "type": "web_search_call",
        "id": "ws",
        "status": "completed",
        "action": {"type": "search", "query": "oslo"},
    }
    annotation = {"type": "url_citation", "url": URL, "title": "Oslo", "start_index": 0, "end_index": 2}
    content = [{"type": "output_text", "text": "It rains.", "annotations": [annotation]}]
    events = Responses().items(thought, search, {"type": "message", "id": "msg", "content": content})
    reply, (_, followed) = await ask_and_follow_up("openai-responses/gpt-6-luna", stream(*events))
    assert (reply.text, reply.message.citations, reply.usage.web_searches) == ("It rains.", (PAGE,), 1)
    assert "Searched the web: oslo" in reply.message.reasoning
    assert followed["input"][1:3] == [thought, search]
    assert fits_openai_responses(followed)


async def test_geminis_search_is_cited_and_its_own_parts_are_sent_back():
    code = {"executableCode": {"language": "PYTHON", "code": "1"}, "thoughtSignature": "AAAA"}
    events = Gemini().parts(code, {"text": "It rains."})
    grounding = {"webSearchQueries": ["oslo", "rain"], "groundingChunks": [{"web": {"uri": URL, "title": "Oslo"}}]}
    events[-1]["candidates"][0]["groundingMetadata"] = grounding
    events[-1]["usageMetadata"] |= {"toolUsePromptTokenCount": 100}
    reply, (_, followed) = await ask_and_follow_up(Gemini().spec, stream(*events))
    assert (reply.text, reply.message.citations) == ("It rains.", (PAGE,))
    assert reply.usage == Usage(107, 3, web_searches=2)
    assert followed["contents"][1]["parts"] == [code, {"text": "It rains."}]
    assert fits_gemini(followed)


@pytest.mark.parametrize(
    ("event", "page"),
    [
        (delta(annotations=[{"type": "url_citation", "url_citation": {"url": URL, "title": "Oslo"}}]), PAGE),
        ({"choices": [], "citations": [URL, None]}, Citation(URL)),
    ],
)
async def test_citations_on_chat_completions(event, page):
    assert (await reply_to(stream(text("It rains."), event, event, finish(), DONE))).message.citations == (page,)


@pytest.mark.parametrize(
    ("provider", "search"),
    [
        ("anthropic", {"type": "web_search_20250305", "name": "web_search"}),
        ("openai-responses", {"type": "web_search"}),
        ("google", {"googleSearch": {}}),
    ],
)
async def test_the_simulator_lets_a_providers_own_tool_pass(provider, search):
    with serve() as server:
        model = resolve_model(
            f"{provider}/ok", base_url=f"{server.url}/v1", settings={"extra_body": {"tools": [search]}}
        )
        assert (await ask(model)).finish_reason == "stop"


def test_searches_are_priced():
    assert listed_cost("anthropic", "claude-opus-5-6", Usage(web_searches=100)) == 1


async def test_claudes_thinking_tokens_are_counted():
    events = CLAUDE.says("Yes.")
    events[-2]["usage"] |= {"output_tokens_details": {"thinking_tokens": 2}}
    assert (await reply_to(stream(*events), CLAUDE.spec)).usage == Usage(7, 3, reasoning_tokens=2)


async def ending_with(spec, options=None, **counts):
    last = usage(7, 3)
    last["usage"] |= counts
    return await reply_to(stream(text("Yes."), finish(), last, DONE), spec, **options or {})


async def test_reasoning_that_only_the_total_includes_is_counted():
    assert (await ending_with("xai/m", total_tokens=30)).usage == Usage(7, 23, reasoning_tokens=20)


@pytest.mark.parametrize(
    ("reported", "cost"),
    [
        ({"cost": 0.25, "cost_details": {"upstream_inference_cost": 0.25}}, 0.25),
        ({"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}}, 1.25),
        ({"cost": 0}, 0),
        ({"cost": -1}, None),
        ({"cost": {"total": 1}}, None),
    ],
)
async def test_the_cost_that_a_gateway_reports_is_used_unless_prices_were_given(reported, cost):
    assert (await ending_with("openrouter/a/b", **reported)).cost == cost
    assert (await ending_with("openrouter/a/b", {"prices": PRICES}, **reported)).cost == 7


def tool_use_failed(written):
    return {"message": "It did not match schema.", "code": "tool_use_failed", "failed_generation": written}


@pytest.mark.parametrize("in_stream", [True, False], ids=["in the stream", "as a 400"])
@pytest.mark.parametrize(
    "written",
    [
        '{"name": "send", "arguments": {"too": "ann"}}',
        '{"name": "send", "arguments": {"to": "ann"}}',
        '<function=send{"to"',
        "",
    ],
)
def test_a_call_that_groq_rejects_goes_back_to_the_model_and_is_not_run(written, in_stream):
    sent = []

    @tool(effect="write")
    def send(to: str) -> str:
        """Send it."""
        sent.append(to)
        return "sent"

    error = tool_use_failed(written)
    rejection = stream(delta(reasoning="hm"), {"error": error}) if in_stream else refusal(400, **error)
    with Upstream(rejection, answer("Sorry.")) as server:
        assert Agent(server.model("groq/m"), tools=[send], journal=":memory:").run("Mail Ann.").text == "Sorry."
    assert not sent
    _, turn, result = server.requests[1].json["messages"]
    assert turn["tool_calls"][0]["function"]["name"] == ("send" if written else "unnamed")
    assert "It did not match schema." in result["content"]


async def test_a_rejected_call_is_an_error_when_there_are_no_tools():
    assert (await error_from(refusal(400, **tool_use_failed("{}")), "groq/m")).kind == "bad_request"
