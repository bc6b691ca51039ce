"""The chain's rules, with no journal and no socket."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbfallback import (
    Agent,
    ModelError,
    ModelStream,
    Restarted,
    TextDelta,
    UsageError,
    WrapperModel,
    is_retryable,
    resolve_model,
    tool,
    with_model_fallback,
)
from nbfallback.events import AttemptEnded, AttemptStarted
from nbfallback.fallback.policy import LONGEST_HINT, retry_wait
from nbfallback.messages import Attempt, Message, Response, Text
from nbfallback.simulator import call, inject, simulate

pytestmark = pytest.mark.anyio


def is_output(event):
    return not isinstance(event, AttemptStarted | AttemptEnded)


async def hear(model):
    async with model.stream("hi") as stream:
        events = [event async for event in stream if is_output(event)]
        return events, await stream.result()


def story(attempts):
    return [(attempt.model.removeprefix("sim/"), attempt.outcome) for attempt in attempts]


def test_one_candidate_is_returned_as_it_is_and_none_is_an_error():
    model = resolve_model("sim/ok")
    assert with_model_fallback([model]) is model
    for wrong in ([], [3], None):
        with pytest.raises(UsageError):
            with_model_fallback(wrong)


@pytest.mark.parametrize("fault", [408, 409, 425, 429, 500, 503, 529, "quota", "network", "overloaded", "stall"])
async def test_an_outage_moves_on_and_the_consumer_sees_only_the_winner(fault):
    backup = simulate("from the backup", name="backup")
    events, response = await hear(with_model_fallback([simulate(fault=fault, first_output_timeout=0.05), backup]))
    assert events == (await hear(backup))[0]
    assert response.model == "sim/backup"
    assert [attempt.outcome == "ok" for attempt in response.attempts] == [False, True]


@pytest.mark.parametrize("fault", [400, 401, 403, 404, 422, "overflow", "midstream"])
@pytest.mark.parametrize("hedge_after", [None, 30])
async def test_anything_else_surfaces(fault, hedge_after):
    backup = simulate("unused")
    with pytest.raises(ModelError):
        await hear(
            with_model_fallback([simulate("one two", name="primary", fault=fault), backup], hedge_after=hedge_after)
        )
    assert backup.request_count == 0


async def test_fall_back_on_can_pass_an_overflow_to_a_larger_model():
    def wanted(error):
        return is_retryable(error) or error.kind == "context_overflow"

    _, response = await hear(with_model_fallback(["sim/overflow", "sim/ok"], fall_back_on=wanted))
    assert story(response.attempts) == [("overflow", "context_overflow"), ("ok", "ok")]


@pytest.mark.parametrize("name", ["length", "filtered"])
async def test_a_reply_that_ends_early_but_properly_is_an_answer(name):
    _, response = await hear(with_model_fallback([f"sim/{name}", "sim/ok"]))
    assert response.model == f"sim/{name}"
    assert response.finish_reason == name


async def test_a_restart_is_visible_and_joins_nothing():
    primary, backup = simulate("one two x y", name="primary", fault="midstream"), simulate("one two three")
    events, response = await hear(with_model_fallback([primary, backup], restart_midstream=True))
    assert "".join("|" if isinstance(event, Restarted) else event.text for event in events) == "one two|one two three"
    assert response.text == "one two three"
    assert response.attempts[0].partial_text == "one two"
    assert backup.requests == primary.requests


async def test_a_hedge_takes_the_first_output_and_cancels_the_loser():
    chain = with_model_fallback([simulate("late", name="slow", latency=60), "sim/429", "sim/echo"], hedge_after=0.02)
    events, response = await hear(chain)
    assert events == [TextDelta("hi")]
    assert sorted(story(response.attempts)) == [("429", "rate_limit"), ("echo", "ok"), ("slow", "cancelled")]
    assert {attempt.model: attempt.hedged for attempt in response.attempts}["sim/echo"]


async def test_a_primary_that_speaks_first_wins_its_hedge():
    models = [simulate("mine", name="primary", latency=0.1), simulate("late", name="slow", latency=60)]
    _, response = await hear(with_model_fallback(models, hedge_after=0))
    assert sorted(story(response.attempts)) == [("primary", "ok"), ("slow", "cancelled")]


@pytest.mark.parametrize("hedge_after", [None, 0])
async def test_cancellation_stops_everything(hedge_after):
    models = [simulate(name=name, latency=60) for name in "ab"]
    before = asyncio.all_tasks()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(hear(with_model_fallback(models, hedge_after=hedge_after)), 0.2)
    assert asyncio.all_tasks() == before
    assert models[1].request_count == (hedge_after is not None)


class Own:
    """A user's model."""

    spec = "mine/own"

    def __init__(self, error=None, finishes=True):
        self.error, self.finishes = error, finishes

    def stream(self, request):
        if self.error:
            raise self.error
        return ModelStream(self.reply())

    async def reply(self):
        yield TextDelta("own")
        if self.finishes:
            yield Response(Message("assistant", (Text("own"),)))


async def test_a_users_model_takes_part():
    chain = with_model_fallback([Own(ConnectionRefusedError()), Own(ModelError("busy", kind="overloaded")), Own()])
    assert (await hear(chain))[1].model == "mine/own#3"
    with pytest.raises(KeyError):
        await hear(with_model_fallback([Own(KeyError("a bug")), Own()]))
    with pytest.raises(ModelError, match="no finish signal") as raised:
        await hear(with_model_fallback([Own(finishes=False), Own()]))
    assert raised.value.partial_text == "own"


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from([None, 429, 401, "midstream"]), st.sampled_from([0, 0.002])), min_size=2, max_size=4
    ),
    st.sampled_from([None, 0, 0.002]),
    st.booleans(),
)
def test_whatever_happens_one_models_text_is_heard_and_every_try_is_recorded(plan, hedge_after, restart):
    models = [
        simulate(f"{n} {n} {n} {n}", name=f"m{n}", fault=fault, latency=wait) for n, (fault, wait) in enumerate(plan)
    ]
    heard, reported = [], []

    async def listen():
        async with with_model_fallback(models, hedge_after=hedge_after, restart_midstream=restart).stream(
            "hi"
        ) as stream:
            async for event in stream:
                if isinstance(event, Restarted):
                    heard.clear()
                elif isinstance(event, AttemptEnded):
                    reported.append(event.attempt)
                elif is_output(event):
                    heard.append(event.text)
            return await stream.result()

    try:
        ending = asyncio.run(listen())
        assert "".join(heard) == ending.text == " ".join([ending.model[-1]] * 4)
        assert [attempt.model for attempt in ending.attempts if attempt.outcome == "ok"] == [ending.model]
    except ModelError as error:
        ending = error
        assert "".join(heard) == error.partial_text
    assert len(ending.attempts) == sum(model.request_count for model in models)
    assert tuple(reported) == ending.attempts


async def test_each_attempt_is_reported_in_the_stream():
    async with with_model_fallback(["sim/429", "sim/echo"]).stream("hi") as stream:
        events = [event async for event in stream]
    assert [type(event) for event in events] == [AttemptStarted, AttemptEnded, AttemptStarted, TextDelta, AttemptEnded]
    assert story([events[1].attempt, events[4].attempt]) == [("429", "rate_limit"), ("echo", "ok")]


class PassThrough:
    """A wrapper that forwards nothing but the stream."""

    def __init__(self, model, spec=None):
        self.spec, self.stream = spec or model.spec, model.stream


@pytest.mark.parametrize("wrap", [WrapperModel, PassThrough, lambda chain: PassThrough(chain, "my/logger")])
def test_a_wrapped_chain_pins_its_winner_and_keeps_its_failed_attempts(wrap):
    @tool(effect="read")
    def heal():
        primary.set("ok")

    primary = simulate("wrong", "wrong", name="primary", fault=429)
    backup = simulate(call(heal), "right", name="backup")
    agent = Agent(wrap(with_model_fallback([primary, backup])), tools=[heal])
    run = agent.run("go")
    assert run.text == "right"
    assert run.model == "sim/backup"
    assert story(run.attempts) == [("primary", "rate_limit"), ("backup", "ok"), ("backup", "ok")]
    assert agent.run("and then?", after=run).model == "sim/backup"
    assert primary.request_count == 1


async def test_a_wrapper_that_fails_in_mid_answer_ends_its_chains_attempt():
    cut = inject(with_model_fallback(["sim/429", simulate("one two three", name="inner")]), "midstream", after=2)
    _, response = await hear(with_model_fallback([cut, "sim/ok"], restart_midstream=True))
    assert story(response.attempts) == [("429", "rate_limit"), ("inner", "incomplete"), ("ok", "ok")]
    assert response.attempts[1].partial_text == "one two"


def test_a_wrapper_forwards_identity_price_and_readiness():
    model = resolve_model("sim/ok:price=3")
    assert Agent(model).run("hi").id == Agent(WrapperModel(model), journal=":memory:", max_cost=1).run("hi").id
    with pytest.raises(ModelError, match="OPENAI_API_KEY"):
        WrapperModel(resolve_model("openai/any")).check_ready()


def test_a_retry_waits_for_the_first_candidate_that_is_due_up_to_a_cap():
    def wait(retry, *hints):
        return retry_wait(retry, [Attempt("m", "rate_limit", 0, retry_after=hint) for hint in hints])

    assert 0.25 <= wait(1, 20, None) <= 0.5
    assert 7 <= wait(1, 20, 7) <= 7.25
    assert wait(1, 3600) == pytest.approx(LONGEST_HINT, abs=0.25)
    assert 4 <= wait(10_000, None) <= 8
