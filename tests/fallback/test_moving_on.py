"""Runs that move to another model after they have begun: follow-ups, preferred pins, and bad output."""

from typing import Literal

import pytest
from pydantic import BaseModel

from nbfallback import Agent, Journal, ModelError, NbfallbackWarning, Restarted, UsageError, tool, with_model_fallback
from nbfallback.simulator import call, fail, simulate


class Label(BaseModel):
    kind: Literal["praise", "complaint"]


def story(run):
    return [(attempt.model.removeprefix("sim/"), attempt.outcome) for attempt in run.attempts]


@tool(effect="read")
def look():
    return "seen"


def test_a_follow_up_asks_its_parents_winner_and_then_the_rest():
    a, b, c = simulate("A", name="a", fault=503), simulate("B", name="b"), simulate("C", name="c")
    agent = Agent([a, b, c])
    first = agent.run("one")
    a.set("ok")
    second = agent.run("two", after=first)
    assert story(second) == [("b", "ok")]
    b.set(503)
    third = agent.run("three", after=second)
    assert story(third) == [("b", "overloaded"), ("a", "ok")]
    assert [message.text for message in a.requests[-1].messages] == ["one", "B", "two", "B", "three"]
    b.set("ok")
    assert story(agent.run("four", after=third)) == [("a", "ok")]
    assert agent.run("three", after=second).replayed
    pins = agent.journal.records(third.id).query("kind == 'pin'")
    assert pins["name"].tolist() == ["sim/a"]


def test_a_follow_up_on_another_chain_starts_from_its_first_model():
    first = Agent(["sim/503", "sim/ok"]).run("one")
    assert Agent(["sim/echo", "sim/ok"]).run("two", after=first).model == "sim/echo"
    assert story(Agent(["sim/503", "sim/ok", "sim/echo"]).run("two", after=first)) == [("ok", "ok")]


def winner_that_goes_down(fault=503):
    return [simulate(call(look), fail(fault), "never", name="a"), simulate("never", "B goes on", name="b")]


def test_a_strict_run_stays_with_its_winner_and_names_the_next_model():
    with pytest.raises(ModelError, match="pinned to sim/a") as raised:
        Agent(winner_that_goes_down(), tools=[look], retries=0).run("go")
    run = raised.value.run
    assert run.next_model == "sim/b"
    assert run.repin(run.next_model).text == "B goes on"


@pytest.mark.parametrize(("fault", "tries"), [(503, 2), ("quota", 1)])
def test_a_preferred_pin_moves_once_its_winner_stays_down(fault, tries):
    agent = Agent(winner_that_goes_down(fault), tools=[look], pin="prefer", retries=1)
    run = agent.run("go")
    assert run.text == "B goes on"
    assert [model for model, _ in story(run)] == ["a"] * (1 + tries) + ["b"]
    pins = agent.journal.records(run.id).query("kind == 'pin'")
    assert list(zip(pins["name"], pins["outcome"], strict=True)) == [("sim/a", "won"), ("sim/b", "moved")]
    assert "Moved to sim/b" in agent.journal[run.id].notes[0]
    assert agent.run("go").replayed


def test_a_preferred_pin_stays_through_one_failure_and_for_a_bad_key():
    a = simulate(call(look), fail(503, times=1), "A goes on", name="a")
    assert Agent([a, "sim/ok"], tools=[look], pin="prefer").run("go").text == "A goes on"
    with pytest.raises(ModelError, match="key refused"):
        Agent(winner_that_goes_down(401), tools=[look], pin="prefer").run("go")


def test_a_failed_strict_run_continues_when_it_is_run_again_with_prefer():
    agent = Agent(winner_that_goes_down(), tools=[look], retries=0)
    with pytest.raises(ModelError):
        agent.run("go")
    run = agent.replace(pin="prefer").run("go")
    assert run.text == "B goes on"
    assert len(agent.journal.runs()) == 1


@pytest.mark.parametrize("fall_back_on", [["invalid_output"], "invalid_output", lambda error: True])
def test_a_cascade_starts_afresh_on_the_strong_model(fall_back_on, tmp_path):
    cheap, strong = simulate("junk", name="cheap", price=1), simulate({"kind": "praise"}, name="strong", price=100)
    agent = Agent(with_model_fallback([cheap, strong], fall_back_on=fall_back_on), output=Label)
    seen = []
    run = agent.run("Label it", on_event=seen.append)
    assert run.output == Label(kind="praise")
    assert story(run) == [("cheap", "ok"), ("cheap", "ok"), ("cheap", "invalid_output"), ("strong", "ok")]
    assert [message.text for message in strong.requests[0].messages] == ["Label it"]
    assert [event.model for event in seen if isinstance(event, Restarted)] == ["sim/cheap"]
    assert run.cost == pytest.approx(agent.journal.attempts()["cost"].sum())
    assert "sim/cheap gave no answer that fits" in run.notes[0]

    agent.run("And this", after=run)
    assert len(strong.requests[-1].messages) == 3
    agent.journal.export("runs.jsonl")
    elsewhere = Journal(tmp_path / "other.db")
    elsewhere.import_("runs.jsonl")
    assert agent.replace(journal=elsewhere, replay_only=True).run("Label it").model == "sim/strong"
    assert run.fork(step=3).model == "sim/strong"
    assert len(strong.requests[-1].messages) == 1


def test_a_cascade_keeps_the_cheap_model_if_a_repair_is_enough_and_gives_up_after_the_last():
    cheap = simulate("junk", {"kind": "praise"}, name="cheap")
    chain = with_model_fallback([cheap, "sim/ok"], fall_back_on=["invalid_output"])
    assert Agent(chain, output=Label).run("go").model == "sim/cheap"
    hopeless = with_model_fallback([simulate("junk", name=name) for name in "abc"], fall_back_on=["invalid_output"])
    with pytest.raises(ModelError, match="sim/c failed: invalid output"):
        Agent(hopeless, output=Label).run("go")


def test_a_filtered_answer_falls_back_only_when_asked_to():
    assert Agent(["sim/filtered", "sim/ok"]).run("go").finish_reason == "filtered"
    run = Agent(with_model_fallback(["sim/filtered", "sim/503", "sim/ok"], fall_back_on=["filtered"])).run("go")
    assert story(run) == [("filtered", "filtered"), ("503", "overloaded"), ("ok", "ok")]


def test_bad_output_does_not_fall_back_after_a_tool_call():
    cheap = simulate(call(look), "junk", name="cheap")
    chain = with_model_fallback([cheap, "sim/ok"], fall_back_on=["invalid_output"])
    with pytest.raises(ModelError, match="sim/cheap failed: invalid output"):
        Agent(chain, tools=[look], output=Label).run("go")


@pytest.mark.parametrize(("kinds", "hint"), [(["invalid-output"], "Did you mean 'invalid_output'"), (3, "a list")])
def test_a_wrong_kind_is_refused(kinds, hint):
    with pytest.raises(UsageError, match=hint):
        with_model_fallback(["sim/ok", "sim/echo"], fall_back_on=kinds)


def test_json_that_is_cut_off_names_the_limit_and_pays_for_no_repair():
    model = simulate({"kind": "praise", "why": "many more words than fit"}, finish_reason="length")
    with pytest.raises(ModelError, match=r"(?s)token limit.*max_tokens"):
        Agent(model, output=Label).run("go")
    assert model.request_count == 1


def test_a_filtered_row_under_a_schema_names_the_filter():
    [row] = Agent("sim/filtered", output=Label).map([{"n": 1}], "{n}").itertuples()
    assert row.status == "failed"
    assert "content filter" in row.error
    assert "JSON" not in row.error


@pytest.mark.parametrize("in_a_batch", [False, True])
def test_an_empty_answer_is_flagged_and_asked_again_next_time(in_a_batch):
    replies = ["At last", " ", ""]
    model = simulate(call(look), lambda request: replies.pop())
    agent = Agent(model, tools=[look])

    def ask(agent):
        return agent.map([{"n": 1}], "{n}")["text"][0] if in_a_batch else agent.run("1").text

    for _ in range(2):
        with pytest.warns(NbfallbackWarning, match="without saying anything"):
            assert not ask(agent).strip()
    assert not ask(agent.replace(replay_only=True)).strip()
    assert ask(agent) == ask(agent) == "At last"
    assert model.request_count == 4


def test_an_empty_answer_after_a_write_is_not_asked_again():
    sent = []

    @tool(effect="write")
    def send():
        sent.append(1)

    agent = Agent(simulate(call(send), ""), tools=[send])
    agent.run("go")
    with pytest.warns(NbfallbackWarning, match="not asked again"):
        assert agent.run("go").replayed
    assert sent == [1]
