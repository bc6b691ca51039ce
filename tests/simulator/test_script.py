import json
import pickle
import subprocess
import sys

import pytest

from nbfallback.errors import UsageError
from nbfallback.events import ReasoningDelta, TextDelta, ToolCallDelta
from nbfallback.messages import Request, ToolCall, as_request
from nbfallback.providers.registry import resolve_model
from nbfallback.simulator import call, fail, simulate, think
from tests.simulator.talk import answered, ask, failure, outcome, user

pytestmark = pytest.mark.anyio


def pricing():
    return simulate([call("price", city="Oslo"), call("stock")], "{price} a night, {result} left ({results}).")


async def test_deltas_are_never_empty_and_add_up_to_the_reply():
    text = "  Two  words,\n\nñ猫🙂 " + "x" * 60 + " "
    async with simulate([think("Let me see."), text, call("add", a=1, b="two words")]).stream("Hi") as stream:
        events = [event async for event in stream]
        response = await stream.result()
    assert all(e.name or e.arguments if isinstance(e, ToolCallDelta) else e.text for e in events)
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == response.text == text
    assert "".join(e.text for e in events if isinstance(e, ReasoningDelta)) == "Let me see."
    arguments = "".join(e.arguments for e in events if isinstance(e, ToolCallDelta))
    assert json.loads(arguments) == json.loads(response.tool_calls[0].arguments) == {"a": 1, "b": "two words"}
    assert response.finish_reason == "tool_calls"
    assert response.model == "sim/scripted"
    assert response.cost == 0.0


async def test_a_fresh_model_picks_up_where_the_history_is_and_quotes_it():
    request = as_request("Book it")
    first = await ask(pricing(), request)
    assert [c.name for c in first.tool_calls] == ["price", "stock"]
    assert len({c.id for c in first.tool_calls}) == 2
    assert (await ask(pricing(), answered(request, first, "90", "3"))).text == "90 a night, 3 left (90, 3)."
    assert (await ask(pricing(), answered(request, first, "70", "1"))).text == "70 a night, 1 left (70, 1)."


async def test_a_follow_up_starts_the_script_again():
    model = simulate("First.", "Second.")
    first = await ask(model, "One")
    assert (await ask(model, Request((user("One"), first.message, user("Two"))))).text == "First."


async def test_a_script_that_ends_in_a_call_still_comes_to_an_answer():
    model, request = simulate(call("stock")), as_request("How many?")
    last = await ask(model, answered(request, await ask(model, request), "17"))
    assert not last.tool_calls
    assert "`stock()` returned `17`" in last.text


async def test_quoted_text_is_inserted_once_and_keeps_json_valid():
    prompt = 'say "{prompt}"\n'
    assert (await ask(simulate(r"\frac{x}{y}: {prompt}"), prompt)).text == r"\frac{x}{y}: " + prompt
    assert json.loads((await ask(simulate({"said": "{prompt}"}), prompt)).text) == {"said": prompt}
    called = (await ask(simulate(call("note", text="{prompt}")), prompt)).tool_calls[0]
    assert json.loads(called.arguments) == {"text": prompt}


async def test_a_function_replies_or_fails_by_the_request():
    model = simulate(lambda request: fail(400) if "bad" in request.messages[0].text else "{prompt} as typed")
    assert (await ask(model, "good")).text == "{prompt} as typed"
    assert (await failure(model, "bad")).kind == "bad_request"


async def test_a_function_may_refer_to_its_own_model():
    model = simulate(lambda request: f"Request {model.request_count}.")
    assert (await ask(model)).text == "Request 1."


async def test_faults_take_turns_before_the_reply_that_follows_them():
    model = simulate(fail(429, times=1), fail(503, times=2), "Here.")
    assert [await outcome(model) for _ in range(5)] == [429, 503, 503, "ok", 429]


async def test_a_fault_can_wait_for_a_later_step():
    model, request = simulate(call("stock"), ["one two three four", fail("midstream")]), as_request("Go")
    error = await failure(model, answered(request, await ask(model, request), "3"))
    assert error.kind == "incomplete"
    assert error.partial_text == "one two"


async def test_a_limit_cuts_text_and_marks_a_call_as_cut_off():
    short = await ask(resolve_model("sim/echo", settings={"max_tokens": 2}), "one two three")
    assert short.text == "one two"
    assert short.finish_reason == "length"
    assert short.usage.output_tokens == 2
    cut = await ask(simulate(call("note", text="one two three four five"), finish_reason="length"))
    assert [(c.arguments, c.cut_off) for c in cut.tool_calls] == [('{"text":"one two', True)]
    assert (await ask(simulate(ToolCall("", "note", "{", cut_off=True)))).finish_reason == "length"


async def test_requests_are_all_counted_but_only_the_latest_kept():
    model = simulate("Yes.")
    for number in range(250):
        await ask(model, str(number))
    assert model.request_count == 250
    assert len(model.requests) == 100
    assert model.requests[-1].messages[0].text == "249"


async def test_a_model_survives_pickling():
    model = pricing()
    copy = pickle.loads(pickle.dumps(model))
    assert copy.identity == model.identity
    assert await ask(copy) == await ask(model)


def test_identity_tells_demonstrations_apart():
    def saying(text):
        return lambda request: text

    models = [
        simulate("a"),
        simulate("b"),
        simulate("a", fault=429),
        simulate("a", fault="429:times=1"),
        simulate(fail(429), "a"),
        simulate("a", latency=1),
        simulate("a", finish_reason="length"),
        simulate(call("f", x=1)),
        simulate(call("f", x=2)),
        simulate(lambda request: "a"),
        simulate(lambda request: "b"),
        simulate(saying("a")),
        simulate(saying("b")),
    ]
    assert len({json.dumps(model.identity) for model in models}) == len(models)


def test_identity_ignores_timeouts_pace_and_later_health():
    model = simulate("a", first_output_timeout=1, idle_timeout=1, pace=0.1)
    model.set("503", latency=2)
    assert model.identity == simulate("a").identity


def test_identity_is_the_same_in_every_process():
    code = (
        "from nbfallback.simulator import *\n"
        "print(simulate(call('f', x=1), fail(429), lambda r: [m for m in 'ab' if m in {'a', 'x', 'y'}]).identity)"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env={"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert first == second


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: simulate(429), "can't be 429"),
        (lambda: call("f", x=object()), "only write JSON"),
        (lambda: simulate("a", latency=-1), "`latency` must be"),
        (lambda: simulate("a", fault="stal"), "Did you mean 'stall'"),
        (lambda: simulate("a", finish_reason="lenght"), "Did you mean 'length'"),
        (lambda: fail(200), "400 to 599"),
    ],
)
def test_a_mistake_in_a_script_is_reported_at_once(build, message):
    with pytest.raises(UsageError, match=message):
        build()
