"""Changing the chain does not pay again, and `redo` asks the first model for the rows that others answered."""

import pytest

from nbfallback import Agent, ModelError, NbfallbackWarning, resolve_model, tool, with_model_fallback
from nbfallback.simulator import call, fail, simulate

ROWS = [{"n": n} for n in range(6)]


class Models:
    """`a` refuses the odd rows while `a_is_picky`."""

    def __init__(self):
        self.a_is_picky = True
        self.a, self.b, self.c = simulate(self._a, name="a"), simulate("B", name="b"), simulate("C", name="c")

    def _a(self, request):
        return fail(503) if self.a_is_picky and request.messages[0].text in ("1", "3", "5") else "A"

    def chain(self, names):
        return [getattr(self, name) for name in names]

    @property
    def requests(self):
        return self.a.request_count + self.b.request_count + self.c.request_count


@pytest.fixture
def models():
    return Models()


@pytest.mark.parametrize(
    ("prompt", "then", "now", "is_reused"),
    [
        ("0", "a", "ab", True),
        ("0", "abc", "ac", True),
        ("0", "ab", "a", True),
        ("1", "ab", "abc", True),
        ("1", "ab", "b", True),
        ("1", "ab", "bca", True),
        ("0", "ab", "ba", False),
        ("1", "ab", "acb", False),
        ("1", "abc", "ab", False),
        ("0", "a", "c", False),
    ],
)
def test_which_changes_of_chain_reuse_an_answer(journal, models, prompt, then, now, is_reused):
    earlier = Agent(models.chain(then), journal=journal).run(prompt)
    before = models.requests
    run = Agent(models.chain(now), journal=journal).run(prompt)
    assert run.replayed == (run.id == earlier.id) == (models.requests == before) == is_reused
    assert any("reused" in note for note in run.notes) == is_reused


@pytest.mark.parametrize(
    "change", [{"system": "Be brief."}, {"output": bool}, {"settings": {"temperature": 1}}, {"replay": False}]
)
def test_nothing_else_may_differ(journal, change):
    Agent("sim/ok", journal=journal).run("go")
    assert not Agent(["sim/ok", "sim/echo"], journal=journal, **change).run("go").replayed


def test_a_sample_a_name_or_other_settings_of_the_winner_are_new_runs(journal):
    Agent("sim/ok", journal=journal).run("go")
    longer = Agent(["sim/ok", "sim/echo"], journal=journal)
    assert not longer.run("go", sample=2).replayed
    assert not longer.run("go", run_id="named").replayed
    hotter = resolve_model("sim/ok", settings={"temperature": 1})
    assert not Agent([hotter, "sim/echo"], journal=journal).run("go").replayed


def test_a_chains_options_do_not_stand_in_the_way_unless_they_would_refuse_the_answer(journal):
    Agent(with_model_fallback(["sim/ok", "sim/echo"], hedge_after=5), journal=journal).run("go")
    assert Agent("sim/ok", journal=journal).run("go").replayed
    Agent("sim/filtered", journal=journal).run("go")
    cascade = with_model_fallback(["sim/filtered", "sim/echo"], fall_back_on=["filtered"])
    assert Agent(cascade, journal=journal).run("go").model == "sim/echo"


def test_a_conversation_is_reused_whole_and_its_reads_are_still_rechecked(journal):
    data = ["old"]

    @tool(effect="read")
    def look():
        return data[0]

    model = simulate(call(look), "{result}")
    short, long = (Agent(chain, tools=[look], journal=journal) for chain in ([model], [model, "sim/ok"]))
    short.run("two", after=short.run("one"))
    assert long.run("two", after=long.run("one")).replayed
    assert long.resume(long.run("one")).replayed
    data[0] = "new"
    assert long.run("one").text == "new"


def test_a_reused_run_does_not_write_again(journal):
    sent = []

    @tool(effect="write")
    def send():
        sent.append(1)

    model = simulate(call(send), "Sent.")
    twins = [{"n": 1}, {"n": 1}]
    Agent(model, tools=[send], journal=journal).map(twins, "{n}")
    result = Agent([model, "sim/ok"], tools=[send], journal=journal).map([*twins, {"n": 1}], "{n}")
    assert result["replayed"].tolist() == [True, True, False]
    assert len(sent) == (result["status"] == "done").sum()


def test_adding_a_fallback_pays_only_for_the_rows_that_failed(journal, models):
    first = Agent(models.a, journal=journal, retries=0).map(ROWS, "{n}")
    assert first["status"].tolist() == ["done", "failed"] * 3
    agent = Agent(models.chain("ab"), journal=journal, retries=0)
    assert agent.estimate(ROWS, "{n}")["rows"].tolist() == [3, 3]
    with pytest.warns(NbfallbackWarning, match=r"more than one model \(3 by sim/a, 3 by sim/b\)"):
        second = agent.map(ROWS, "{n}")
    assert second["text"].tolist() == ["A", "B"] * 3
    assert second["run_id"][::2].equals(first["run_id"][::2])
    assert models.a.request_count == 6 + 3


def test_redo_asks_the_first_model_for_the_others_rows_and_later_calls_keep_its_answers(journal, models):
    agent = Agent(models.chain("ab"), journal=journal, retries=0)
    agent.map(ROWS, "{n}")
    still_down = agent.map(ROWS, "{n}", redo="fallback")
    assert still_down["text"].tolist() == ["A", "B"] * 3
    assert "Not redone: sim/a failed again" in still_down["error"][1]
    assert agent.map(ROWS, "{n}")["error"].isna().all()

    models.a_is_picky = False
    before = models.requests
    for redo in ("fallback", None, "fallback"):
        assert agent.map(ROWS, "{n}", redo=redo)["text"].tolist() == ["A"] * 6
    assert agent.run("1").text == Agent(models.a, journal=journal).run("1").text == "A"
    assert Agent(models.b, journal=journal).run("1").text == "B"
    assert models.requests == before + 3


@pytest.mark.parametrize("replies", [[""], [fail(400)], ["junk"], [call("look"), fail(503)]])
def test_a_redo_that_goes_wrong_keeps_the_earlier_answer(journal, replies):
    @tool(effect="read")
    def look(): ...

    a, b = simulate(*replies, name="a", fault=503), simulate("true", name="b")
    agent = Agent([a, b], tools=[look], output=None if replies == [""] else bool, journal=journal, retries=0)
    agent.map(ROWS[:1], "{n}")
    a.set("ok")
    assert agent.estimate(ROWS[:1], "{n}", redo="fallback")["rows"].tolist() == [1, 1]
    [row] = agent.map(ROWS[:1], "{n}", redo="fallback").itertuples()
    assert (row.model, row.status) == ("sim/b", "done")
    assert "Not redone" in row.error
    asked = a.request_count
    assert agent.map(ROWS[:1], "{n}")["model"].tolist() == ["sim/b"]
    assert a.request_count == asked
    assert agent.replace(model=a).map(ROWS[:1], "{n}")["model"].tolist() != ["sim/b"]


def test_a_stopped_run_goes_on_from_its_records_when_a_fallback_is_added_with_prefer(journal):
    sent = []

    @tool(effect="write")
    def send():
        sent.append(1)

    a, b = simulate(call(send), fail(503), "A", name="a"), simulate(call(send), "B", name="b")
    agent = Agent(a, tools=[send], journal=journal, retries=0, on_repeat="approve")
    with pytest.raises(ModelError, match="add a fallback model and pin='prefer'"):
        agent.run("go")
    longer = agent.replace(model=[a, b], pin="prefer")
    assert longer.run("go").text == "B"
    assert longer.replace(pin="strict").run("go").replayed
    assert (sent, b.request_count) == ([1], 1)


def test_redo_leaves_a_row_that_has_written(journal):
    sent = []

    @tool(effect="write")
    def send():
        sent.append(1)

    a, b = simulate(call(send), "A", name="a", fault=503), simulate(call(send), "B", name="b")
    agent = Agent([a, b], tools=[send], journal=journal, retries=0)
    agent.map(ROWS[:1], "{n}")
    a.set("ok")
    [row] = agent.map(ROWS[:1], "{n}", redo="fallback").itertuples()
    assert row.text == "B"
    assert "it has written" in row.error
    assert sent == [1]
