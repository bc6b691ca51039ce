"""Pinning, replay and resume."""

import dataclasses

import pytest

from nbfallback import (
    Agent,
    LimitError,
    ModelError,
    RunMismatchError,
    RunUnfinishedError,
    UsageError,
    resolve_model,
    tool,
    with_model_fallback,
)
from nbfallback.simulator import call, fail, simulate


@tool(effect="read")
def add(a: int, b: int) -> int:
    return a + b


def adder(name, steps=2, **options):
    return simulate(*(call("add", a=n, b=1) for n in range(steps)), f"{name} says {{result}}", name=name, **options)


def test_the_same_request_replays_with_no_request_and_no_write(journal):
    model = adder("one")
    first = Agent(model, tools=[add], journal=journal).run("sum")
    before = journal.records()
    again = Agent(model, tools=[add], journal=journal).run("sum")
    assert first.replayed is False
    assert again.replayed is True
    assert again.id == first.id
    assert again.text == "one says 2"
    assert again.usage == first.usage
    assert model.request_count == 3
    assert journal.records().equals(before)


def test_an_edit_is_a_new_run_and_undoing_it_finds_the_old(journal):
    agent = Agent("sim/echo", journal=journal)
    runs = [agent.run("a"), agent.run("b"), agent.run("a"), agent.run("a", sample=2), agent.run("a", sample=2)]
    assert [(run.text, run.replayed) for run in runs] == [("a", 0), ("b", 0), ("a", 1), ("a", 0), ("a", 1)]
    assert len(journal.runs()) == 3


@pytest.mark.parametrize("ready_made", [False, True])
def test_the_winner_is_pinned_even_when_the_primary_heals(journal, ready_made):
    primary, backup = adder("primary", fault="503"), adder("backup")
    models = (
        with_model_fallback([with_model_fallback([primary, backup]), "sim/ok"]) if ready_made else [primary, backup]
    )
    with pytest.raises(LimitError):
        Agent(models, tools=[add], journal=journal, max_steps=1).run("sum", run_id="r")
    primary.set("ok")
    run = Agent(models, tools=[add], journal=journal).run("sum", run_id="r")
    assert run.text == "backup says 2"
    assert run.model == "sim/backup"
    assert primary.request_count == 1
    assert backup.request_count == 3
    pin = journal.records().set_index("key").loc["r:cfg:model"]
    assert pin["name"] == "sim/backup"


def test_repeated_specs_get_distinct_labels(journal):
    run = Agent([adder("same", fault="429"), adder("same")], tools=[add], journal=journal).run("sum")
    assert [attempt.model for attempt in run.attempts] == ["sim/same", *["sim/same#2"] * 3]


def stuck_on_backup(journal):
    primary = adder("primary", fault="503")
    backup = simulate(call("add", a=1, b=1), fail(503), "never", name="backup")
    agent = Agent([primary, backup], tools=[add], journal=journal, retries=0)
    with pytest.raises(ModelError, match=r"pinned to sim/backup.*repin") as raised:
        agent.run("sum", run_id="r")
    primary.set("ok")
    return agent, primary, raised.value.run


def test_a_winner_that_stays_down_is_left_only_by_repin(journal):
    agent, primary, run = stuck_on_backup(journal)
    with pytest.raises(ModelError):
        agent.run("sum", run_id="r")
    assert primary.request_count == 1
    with pytest.raises(RunUnfinishedError):
        _ = run.text
    assert run.repin("sim/primary").text == "primary says 2"
    assert list(journal.records().query("kind == 'pin'").key) == ["r:cfg:model", "r:cfg:model:2"]
    assert agent.run("sum", run_id="r").replayed


def test_repin_takes_a_model_that_was_no_candidate(journal):
    agent, _, run = stuck_on_backup(journal)
    run.repin(adder("third"), resume=False)
    assert agent.run("sum", run_id="r").text == "third says 2"
    assert agent.run("more", after="r").model == "sim/third"


def test_a_winner_that_left_the_list_is_reported(journal):
    stuck_on_backup(journal)
    other = adder("other")
    with pytest.raises(RunMismatchError, match="pinned to sim/backup, which is not among") as raised:
        Agent(other, tools=[add], journal=journal).run("sum", run_id="r")
    assert other.request_count == 0
    assert raised.value.run.repin("sim/other").text == "other says 2"


@dataclasses.dataclass
class Sum:
    total: int


@pytest.mark.parametrize(
    ("field", "of_agent", "of_run"),
    [
        ("prompt", {}, {"prompt": "add 5 and 6"}),
        ("system prompt", {"system": "be brief"}, {}),
        ("tools", {"tools": [add]}, {}),
        ("output schema", {"output": Sum}, {}),
        ("sample", {}, {"sample": 2}),
        ("attachments", {}, {"attach": [b"GIF89a"]}),
        ("settings", {"model": resolve_model("sim/ok", settings={"temperature": 1})}, {}),
    ],
)
def test_another_request_under_a_name_is_refused(journal, field, of_agent, of_run):
    Agent("sim/ok", journal=journal).run("add 1 and 2", run_id="r1")
    before = journal.records()
    with pytest.raises(RunMismatchError, match=f"differs: {field}\\."):
        Agent(**{"model": "sim/ok", **of_agent}, journal=journal).run(
            **{"prompt": "add 1 and 2", **of_run}, run_id="r1"
        )
    assert journal.records().equals(before)


def test_a_named_run_replays_under_other_candidates_with_no_key(journal, unused_url):
    Agent("sim/echo", journal=journal).run("hi", run_id="r")
    keyless = resolve_model("openai/gpt-4o", base_url=unused_url, api_key_name="UNSET_KEY")
    assert Agent(keyless, journal=journal).run("hi", run_id="r").model == "sim/echo"


def test_a_fallbacks_missing_key_is_reported_before_any_request(journal, unused_url):
    primary = simulate("hi")
    keyless = resolve_model("openai/gpt-4o", base_url=unused_url, api_key_name="UNSET_KEY")
    with pytest.raises(ModelError, match="UNSET_KEY"):
        Agent([primary, keyless], journal=journal).run("hi")
    assert primary.request_count == 0
    assert not journal.exists()


def test_a_failure_is_never_a_cached_answer(journal):
    model = simulate("one two three four", fault="midstream")
    agent = Agent([model, "sim/ok"], journal=journal)
    with pytest.raises(ModelError) as raised:
        agent.run("count")
    assert raised.value.partial_text == "one two"
    assert model.request_count == 1
    assert list(journal.runs().status) == ["failed"]
    model.set("ok")
    assert agent.run("count").text == "one two three four"
    assert list(journal.attempts().outcome) == ["incomplete", "ok"]


def test_each_retry_is_a_visible_attempt(journal):
    with pytest.raises(ModelError) as raised:
        Agent(["sim/429", "sim/503"], journal=journal, retries=1).run("hi")
    assert raised.value.http_status == 503
    assert [attempt.http_status for attempt in raised.value.attempts] == [429, 503, 429, 503]
    assert list(journal.attempts().http_status) == [429, 503, 429, 503]


def test_a_refused_key_is_not_retried(journal):
    with pytest.raises(ModelError) as raised:
        Agent(["sim/401", "sim/ok"], journal=journal).run("hi")
    assert [attempt.outcome for attempt in raised.value.attempts] == ["auth"]


def test_limits_survive_a_resume_and_raising_one_continues(journal):
    model = adder("paid", steps=4, price=1e4)
    for _ in range(2):
        with pytest.raises(LimitError, match="max_cost"):
            Agent(model, tools=[add], journal=journal, max_cost=0.6).run("sum")
        assert model.request_count == 2
    with pytest.raises(LimitError, match="max_steps=3"):
        Agent(model, tools=[add], journal=journal, max_steps=3).run("sum")
    run = Agent(model, tools=[add], journal=journal).run("sum")
    assert model.request_count == 5
    assert run.cost == pytest.approx(journal.attempts().cost.sum())


def test_max_cost_refuses_an_unknown_price(journal, unused_url):
    custom = resolve_model("openai/mine", base_url=unused_url, api_key="fake")
    with pytest.raises(LimitError, match="price of openai/mine is unknown"):
        Agent(custom, journal=journal, max_cost=1).run("hi")


def test_replay_only_never_calls_a_model(journal, monkeypatch):
    model = simulate("hi")
    Agent(model, journal=journal).run("known")
    assert Agent(model, journal=journal, replay_only=True).run("known").replayed
    monkeypatch.setenv("NBFALLBACK_REPLAY_ONLY", "1")
    with pytest.raises(LimitError, match="not in the journal"):
        Agent(model, journal=journal).run("new")
    assert model.request_count == 1
    assert len(journal.runs()) == 1


def test_a_follow_up_inherits_and_never_adds_a_turn_twice(journal):
    primary, backup = adder("primary", 1, fault="429"), adder("backup", 1)
    parent = Agent([primary, backup], tools=[add], system="be brief", journal=journal).run("first")
    primary.set("ok")
    follow_ups = [Agent(journal=journal).run("second", after=after) for after in (parent, parent.id)]
    assert [(run.model, run.replayed) for run in follow_ups] == [("sim/backup", False), ("sim/backup", True)]
    sent = backup.requests[-2]
    assert sent.system == "be brief"
    assert sent.tools[0].name == "add"
    assert [message.text for message in sent.messages] == ["first", "", "", "backup says 1", "second"]
    assert Agent(primary, journal=journal).run("second", after=parent).model == "sim/primary"


def test_a_run_cannot_follow_itself(journal):
    agent = Agent("sim/ok", journal=journal)
    with pytest.raises(UsageError, match="itself"):
        agent.run("again", run_id="x", after=agent.run("hi", run_id="x"))


def test_a_fork_leaves_the_original_and_diffs_against_it(journal):
    model, other = adder("one"), adder("two")
    run = Agent(model, tools=[add], journal=journal).run("sum")
    before = journal.records(run)
    by_model, by_result = run.fork(3, model=other), run.fork(2, results={"add": 40})
    assert by_model.text == "two says 2"
    assert by_result.text == "one says 40"
    assert model.request_count == 4
    assert other.request_count == 1
    assert run.fork(2, results={0: 40}).replayed
    assert journal.records(run).equals(before)
    assert len(journal.attempts()) == 5
    changed = run.diff(by_result).query("not same")
    assert changed[["step", "this", "other"]].values.tolist() == [
        [2, "add: 2", "add: 40"],
        [3, run.text, "one says 40"],
    ]
    with pytest.raises(UsageError, match="no step 4"):
        run.fork(4)
    with pytest.raises(UsageError, match="Did you mean 'add'"):
        run.fork(1, results={"ad": 1})


@pytest.mark.parametrize("text", ["nul \0 byte", "'); DROP TABLE runs; -- ? %s $1", "猫🙂\u2028", "half \ud83d pair"])
def test_any_text_is_stored_as_text(journal, text):
    agent = Agent("sim/echo", journal=journal)
    name = "it's ? a %s: 名"
    live, again = agent.run(text, run_id=name), agent.run(text, run_id=name)
    assert live.text == again.text == journal[name].text == text.replace("\ud83d", "\ufffd")


@pytest.mark.parametrize(
    "query", ["DELETE FROM runs", "SELECT 1; DELETE FROM runs", "COMMIT; DELETE FROM runs", "DROP VIEW attempts"]
)
def test_sql_only_reads(journal, query):
    Agent(["sim/429", "sim/ok"], journal=journal).run("hi")
    with pytest.raises(UsageError, match="only read"):
        journal.sql(query)
    assert len(journal.runs()) == 1
    found = journal.sql("SELECT model, sum(step) AS n FROM attempts WHERE outcome <> '?' AND step = ? GROUP BY 1", [1])
    assert sorted(found.values.tolist()) == [["sim/429", 1], ["sim/ok", 1]]
