"""Fallback between real HTTP models."""

from itertools import chain, cycle

import pytest

from nbfallback import Agent, Journal, ModelError, Restarted, TextDelta, resolve_model, tool, with_model_fallback
from nbfallback.messages import Usage
from tests.support.asking import ask, error_of, listen
from tests.support.upstream import (
    CLOSE,
    DONE,
    HANG,
    HEAD,
    RESET,
    Upstream,
    answer,
    call,
    chunk,
    delta,
    finish,
    refusal,
    refusing_url,
    stream,
    text,
    usage,
)
from tests.support.vendors import Anthropic

pytestmark = pytest.mark.anyio
ROLE = delta(role="assistant", content="")
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


@pytest.fixture
def fallback():
    with Upstream(answer("o", "k")) as server:
        yield server


def deltas(events):
    return [event for event in events if isinstance(event, TextDelta | Restarted)]


async def test_a_healthy_primary_leaves_the_fallback_alone(fallback):
    with Upstream(answer("mine")) as primary:
        reply = await ask(with_model_fallback([primary.model("groq/p"), fallback.model()]))
    assert reply.text == "mine"
    assert reply.model == "groq/p"
    assert fallback.connections == 0


@pytest.mark.parametrize(
    ("provider", "script", "outcome"),
    [
        ("groq", refusal(429), "rate_limit"),
        ("groq", refusal(429, code="insufficient_quota"), "quota"),
        ("groq", refusal(503), "overloaded"),
        ("groq", [CLOSE], "network"),
        ("groq", stream(ROLE), "incomplete"),
        ("groq", stream({"error": {"code": 503, "message": "no room"}}, DONE), "overloaded"),
        ("groq", stream(ROLE, OVERLOADED), "overloaded"),
        ("anthropic", stream(*Anthropic().says("")[:2], {"type": "ping"}, OVERLOADED), "overloaded"),
        ("openai-responses", stream({"type": "response.created", "response": {}}, OVERLOADED), "overloaded"),
        ("groq", [HANG], "timeout"),
        ("groq", [HEAD, HANG], "timeout"),
        ("groq", chain([HEAD], cycle([chunk(b": hi\n\n"), 0.02])), "timeout"),
    ],
)
async def test_the_fallback_answers_and_only_its_events_are_seen(fallback, provider, script, outcome):
    with Upstream(script) as primary:
        first = primary.model(f"{provider}/p", first_output_timeout=0.3 if outcome == "timeout" else 60)
        events, reply = await listen(with_model_fallback([first, fallback.model()]))
    assert deltas(events) == [TextDelta("o"), TextDelta("k")]
    assert [attempt.outcome for attempt in reply.attempts] == [outcome, "ok"]


async def test_a_refused_connection_falls_back(fallback):
    with refusing_url() as url:
        reply = await ask(with_model_fallback([resolve_model("vllm/p", base_url=url), fallback.model()]))
    assert [attempt.outcome for attempt in reply.attempts] == ["network", "ok"]


@pytest.mark.parametrize(
    ("script", "status"), [(refusal(401), 401), (refusal(400), 400), (stream({"error": {"code": 400}}, DONE), 400)]
)
async def test_a_refused_key_or_request_does_not_fall_back(fallback, script, status):
    with Upstream(script) as primary:
        error = await error_of(with_model_fallback([primary.model("groq/p"), fallback.model()]))
    assert error.http_status == status
    assert fallback.connections == 0


async def test_context_overflow_can_be_sent_on_to_a_larger_model(fallback):
    with Upstream(refusal(400, code="context_length_exceeded")) as primary:
        models = [primary.model("groq/p"), fallback.model()]
        reply = await ask(with_model_fallback(models, fall_back_on=lambda error: error.kind == "context_overflow"))
    assert reply.text == "ok"


@pytest.mark.parametrize(("ending", "kind"), [(RESET, "network"), (HANG, "timeout"), (b"0\r\n\r\n", "incomplete")])
async def test_nothing_switches_after_output(fallback, ending, kind):
    with Upstream(stream(text("one two"), 0.2, end=ending)) as primary:
        first = primary.model("groq/p", idle_timeout=0.3 if ending == HANG else 60)
        error = await error_of(with_model_fallback([first, fallback.model()]))
    assert error.kind == kind
    assert error.partial_text == "one two"
    assert fallback.connections == 0


async def test_a_restart_is_visible_and_sends_the_original_messages(fallback):
    with Upstream(stream(text("one two"), end=CLOSE)) as primary:
        chained = with_model_fallback([primary.model("groq/p"), fallback.model()], restart_midstream=True)
        events, reply = await listen(chained)
    assert [type(event) for event in deltas(events)] == [TextDelta, Restarted, TextDelta, TextDelta]
    assert reply.text == "ok"
    assert reply.attempts[0].partial_text == "one two"
    assert fallback.requests[0].json["messages"] == primary.requests[0].json["messages"]


async def test_a_hedges_loser_is_hung_up_on(fallback):
    with Upstream([HEAD, HANG]) as primary:
        reply = await ask(with_model_fallback([primary.model("groq/p"), fallback.model()], hedge_after=0.3))
        assert primary.hung_up.wait(10)
    assert reply.text == "ok"


async def test_when_all_are_down_the_last_error_has_every_attempt():
    with Upstream(refusal(429), refusal(503)) as server:
        error = await error_of(with_model_fallback([server.model("groq/p"), server.model("groq/f")]))
    assert error.model == "groq/f"
    assert [attempt.http_status for attempt in error.attempts] == [429, 503]


@pytest.mark.parametrize("key", ["fake-f", None])
async def test_nothing_of_the_primarys_reaches_the_fallback(fallback, key, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "fake-env")
    with Upstream(refusal(503)) as primary:
        own = {"api_key": "fake-p", "headers": {"X-P": "1"}, "settings": {"extra_body": {"p_only": 1}}}
        await ask(with_model_fallback([primary.model("openai/p1", **own), fallback.model("openai/f1", api_key=key)]))
    [first], [second] = primary.requests, fallback.requests
    assert first.headers["authorization"] == "Bearer fake-p"
    assert first.headers["x-p"] == "1"
    assert first.json["p_only"] == 1
    assert second.headers.get("authorization") == (key and f"Bearer {key}")
    assert second.json["model"] == "f1"
    assert "x-p" not in second.headers
    assert "p_only" not in second.json


async def test_the_winner_is_reported_live_and_on_replay():
    with Upstream(refusal(503, "no room"), stream(text("ok"), finish(), usage(7, 3, model="f1-0601"), DONE)) as server:
        agent = Agent([server.model("groq/p1"), server.model("groq/f1")], journal="runs.db")
        runs = [await agent.arun("hi"), await agent.arun("hi")]
    assert [run.replayed for run in runs] == [False, True]
    assert len(server.requests) == 2
    for run in runs:
        assert run.model == "groq/f1"
        assert run.usage == Usage(7, 3)
        assert [(a.error, a.served_model) for a in run.attempts] == [("no room", None), (None, "f1-0601")]
    assert list(Journal("runs.db").attempts().model) == ["groq/p1", "groq/f1"]


async def test_a_truncated_reply_is_not_journaled_as_an_answer():
    with Upstream(stream(text("The total is 4")), answer("The total is 42")) as server:
        agent = Agent(server.model(), journal="runs.db")
        with pytest.raises(ModelError):
            await agent.arun("hi")
        assert (await agent.arun("hi")).text == "The total is 42"


@pytest.mark.parametrize(
    ("arguments", "reason", "times"),
    [
        ('{"keep":["a","b"', "length", 0),
        ('{"keep":["a","b"', "stop", 0),
        ("", "length", 0),
        ("", "stop", 1),
        (None, "stop", 1),
    ],
)
async def test_only_a_whole_call_is_run_and_the_history_stays_valid(arguments, reason, times):
    ran = []

    @tool(effect="write")
    def drop(keep: tuple[str, ...] = ()) -> str:
        """Drop every table but these."""
        ran.append(keep)
        return "dropped"

    with Upstream(stream(call("drop", arguments, id="a"), finish(reason), DONE), answer("done")) as server:
        run = await Agent(server.model(), tools=[drop], journal=":memory:").arun("hi")
    _, turn, result = server.requests[1].json["messages"]
    assert run.text == "done"
    assert len(ran) == times
    assert turn["tool_calls"][0]["function"]["arguments"] == "{}"
    assert result["tool_call_id"] == "a"
    assert (result["content"] == "dropped") == bool(times)
