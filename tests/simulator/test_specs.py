import anyio
import pytest

from nbfallback.errors import ModelError, UsageError
from nbfallback.providers.registry import resolve_model
from nbfallback.simulator import simulate
from tests.simulator.talk import ask, failure, outcome

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("name", "kind", "status"),
    [
        ("429", "rate_limit", 429),
        ("401", "auth", 401),
        ("400", "bad_request", 400),
        ("503", "overloaded", 503),
        ("599", "server", 599),
        ("quota", "quota", 429),
        ("overflow", "context_overflow", 400),
        ("network", "network", None),
        ("overloaded", "overloaded", None),
        ("Stall", "timeout", None),
    ],
)
async def test_a_fault_strikes_before_any_output(name, kind, status):
    model = resolve_model(f"sim/{name}", first_output_timeout=0.01)
    with pytest.raises(ModelError, match="Simulated") as caught:
        async with model.stream("Hello") as stream:
            await anext(stream)
    error = caught.value
    assert error.model == f"sim/{name}"
    assert error.kind == kind
    assert error.http_status == status
    assert error.cost == 0.0


@pytest.mark.parametrize(("name", "kind"), [("midstream", "incomplete"), ("freeze", "timeout")])
async def test_a_fault_strikes_after_some_output(name, kind):
    error = await failure(resolve_model(f"sim/{name}", idle_timeout=0.01))
    whole = (await ask(resolve_model("sim/ok"))).text
    assert error.kind == kind
    assert whole.startswith(error.partial_text)
    assert 0 < len(error.partial_text) < len(whole)


async def test_a_stall_gives_up_long_before_the_default_timeout():
    with anyio.fail_after(60):
        assert await outcome(resolve_model("sim/stall")) == "timeout"


async def test_latency_past_the_deadline_is_a_timeout():
    assert await outcome(resolve_model("sim/ok:latency=600", first_output_timeout=0.01)) == "timeout"
    assert await outcome(resolve_model("sim/ok:latency=0.01:pace=0.001")) == "ok"


@pytest.mark.parametrize("name", ["length", "filtered"])
async def test_a_short_ending_is_an_answer_with_a_reason(name):
    assert (await ask(resolve_model(f"sim/{name}"))).finish_reason == name


async def test_flaky_fails_once_for_each_request():
    model = resolve_model("sim/flaky")
    assert [await outcome(model, prompt) for prompt in "abab"] == [503, 503, "ok", "ok"]


async def test_a_rate_strikes_the_same_rows_in_any_order_and_lets_retries_through():
    async def failed(model, rows):
        return {row for row in rows if await outcome(model, f"row {row}") == 429}

    model = resolve_model("sim/429:rate=0.3")
    first = await failed(model, range(1000))
    assert 250 < len(first) < 350
    assert await failed(resolve_model("sim/429:rate=0.3"), reversed(range(1000))) == first
    assert 50 < len(await failed(model, first)) < 130
    assert len(await failed(resolve_model("sim/429:other:rate=0.3"), first)) < 130


async def test_options_give_a_label_a_price_and_a_retry_hint():
    response = await ask(resolve_model("sim:ok:backup:price=2"))
    assert response.model == "sim/ok:backup:price=2"
    assert response.cost == pytest.approx(2e-6 * (response.usage.input_tokens + response.usage.output_tokens))
    assert (await failure(resolve_model("sim/429:retry_after=1.5"))).retry_after == 1.5


async def test_prices_are_taken_as_for_any_model():
    response = await ask(resolve_model("sim/ok", prices={"input": 1, "output": 10}))
    assert response.cost == pytest.approx((response.usage.input_tokens + 10 * response.usage.output_tokens) / 1e6)


async def test_health_changes_an_answer_under_way():
    model = simulate("one two three")
    with pytest.raises(ModelError) as caught:
        async with model.stream("Go") as stream:
            async for _ in stream:
                model.set("503")
    assert caught.value.http_status == 503
    assert caught.value.partial_text == "one"
    model.set("ok")
    assert await outcome(model) == "ok"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("sim/okk", "Did you mean 'sim/ok'"),
        ("sim/midsteam", "Did you mean 'sim/midstream'"),
        ("sim/4290", "Did you mean 'sim/429'"),
        ("sim/200", "400 to 599"),
        ("sim/ok:latncy=1", "Did you mean 'latency'"),
        ("sim/ok:latency", "`latency` must be a number"),
        ("sim/ok:latency=nan", "`latency` must be a number"),
        ("sim/429:rate=30", "from 0 to 1"),
        ("sim/429:times=1.5", "whole number"),
        ("sim/ok:rate=0.3", "sim/429:rate=0.3"),
    ],
)
def test_a_mistyped_spec_says_what_was_meant(spec, message):
    with pytest.raises(UsageError, match=message):
        resolve_model(spec)


def test_a_mistyped_setting_is_refused_as_for_any_model():
    with pytest.raises(UsageError, match="max_tokens"):
        resolve_model("sim/ok", settings={"max_token": 5})
