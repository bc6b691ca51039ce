"""When a write asks first, when it must not, and what becomes of one that failed. The model never repeats its words."""

import asyncio
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pandas as pd
import pytest

from nbfallback import (
    Agent,
    Journal,
    ModelError,
    NbfallbackWarning,
    RunBusyError,
    RunPausedError,
    ToolError,
    UsageError,
    tool,
)
from nbfallback.simulator import call, simulate
from tests.support.mail import Office


def pause(action, *arguments, **options):
    with pytest.raises(RunPausedError) as raised:
        action(*arguments, **options)
    return raised.value.run


@pytest.mark.parametrize("effect", ["write", "idempotent"])
@pytest.mark.parametrize(
    "again",
    [
        lambda agent, first: agent.run("Mail ann", sample=2),
        lambda agent, first: first.fork(1),
        lambda agent, first: agent.replace(model=["sim/429", agent.model]).run("Mail ann"),
        lambda agent, first: agent.replace(replay=False).run("Mail ann"),
    ],
    ids=["sample", "fork", "other models", "replay=False"],
)
def test_another_run_of_the_same_prompt_asks(journal, effect, again):
    office = Office(effect)
    agent = office.agent(journal=journal)
    first = agent.run("Mail ann")
    run = pause(again, agent, first)
    [question] = run.pending
    assert question.earlier_run == first.id
    assert question.earlier_arguments == first.tool_calls[0].arguments
    assert question.arguments != question.earlier_arguments
    assert office.sent == ["ann"]
    assert run.approve().status == "done"
    assert office.sent == ["ann", "ann"]


def test_a_follow_up_of_a_new_sample_asks(journal):
    office, talker = Office(), Agent("sim/ok", journal=journal)
    office.agent().run("Mail ann", after=talker.run("Draft it."))
    pause(office.agent().run, "Mail ann", after=talker.run("Draft it.", sample=2))


def test_a_script_with_another_prompt_a_next_turn_and_a_named_run_do_not_ask(journal):
    office = Office()
    agent = office.agent(journal=journal)
    first = agent.run("Mail ann")
    agent.run("Mail bob")
    agent.run("Mail ann", after=first)
    agent.run("Mail ann", run_id="monday")
    agent.replace(system="You work for another shop.").run("Mail ann")
    assert office.sent == ["ann", "bob", "ann", "ann", "ann"]


def test_a_fork_is_not_asked_about_a_write_that_it_inherited(journal):
    done = []

    def save():
        done.append("save")

    def send():
        done.append("send")

    tools = [tool(save, effect="write"), tool(send, effect="write")]
    run = Agent(simulate(call(save), "saved"), tools=tools, journal=journal).run("go")
    run.fork(2, model=simulate(call(save), call(send), "sent", name="bolder"))
    assert done == ["save", "send"]


@pytest.mark.parametrize(("on_repeat", "sent"), [("approve", ["ann", "ann"]), ("reuse", ["ann"])])
def test_on_repeat_answers_in_advance(journal, on_repeat, sent):
    office = Office()
    agent = office.agent(journal=journal, on_repeat=on_repeat)
    agent.run("Mail ann")
    assert agent.run("Mail ann", sample=2).text == "sent to ann"
    assert office.sent == sent


def test_on_repeat_is_no_approval(journal):
    agent = Office(approval=True).agent(journal=journal, on_repeat="approve")
    pause(agent.run, "Mail ann").approve()
    pause(agent.run, "Mail ann", sample=2)


def test_retry_does_not_answer_a_repeat(journal):
    office = Office()
    office.agent(journal=journal).run("Mail ann")
    run = pause(office.agent(journal=journal).run, "Mail ann", sample=2)
    with pytest.raises(UsageError, match=r"approve\(\).*reuse\(\)"):
        run.retry()
    assert office.sent == ["ann"]


def test_replay_false_makes_every_call_a_new_run(journal):
    model = simulate("hi")
    agent = Agent(model, journal=journal, replay=False)
    assert agent.run("go").id != agent.run("go").id
    assert agent.map(pd.DataFrame({"n": [1, 1]}), "{n}")["run_id"].is_unique
    assert model.request_count == 4


@pytest.mark.parametrize("name", [None, "monday"])
@pytest.mark.parametrize("effect", ["write", "idempotent"])
def test_a_call_that_raised_tool_error_is_flagged_and_tried_again(journal, effect, name):
    office = Office(effect)
    agent, office.down_for = office.agent(journal=journal), {"ann"}
    with pytest.warns(NbfallbackWarning, match="send failed.*mail server is down"):
        failed = agent.run("Mail ann", run_id=name)
    assert "a write failed" in repr(failed)
    assert not journal.runs().wrote.any()
    still_down = agent.run("Mail ann", run_id=name)
    assert still_down.text == failed.text
    assert still_down.failed_calls
    assert office.model.request_count == 2
    assert agent.replace(replay_only=True).run("Mail ann", run_id=name).failed_calls
    office.down_for = set()
    sent = agent.run("Mail ann", run_id=name)
    assert sent.text == "sent to ann"
    assert sent.warnings == []
    assert office.model.request_count == 3
    assert sent.tool_calls[0].intent.idempotency_key == failed.tool_calls[0].intent.idempotency_key
    assert agent.run("Mail ann", run_id=name).replayed
    assert journal[name or sent.id].text == "sent to ann"
    assert office.sent == ["ann"]


def test_an_approved_call_that_failed_is_not_asked_about_again(journal):
    office = Office(approval=True)
    office.down_for = {"ann"}
    run = pause(office.agent(journal=journal).run, "Mail ann").approve()
    office.down_for = set()
    assert run.retry().text == "sent to ann"


def test_a_failed_call_is_over_once_a_later_one_succeeds(journal):
    office = Office()
    office.down_for = {"an"}
    model = simulate(call("send", to="an", text="Hi"), call("send", to="ann", text="Hi"), "done")
    agent = Agent(model, tools=[office.send], journal=journal)
    assert agent.run("go").warnings == []
    office.down_for = set()
    assert agent.run("go").replayed
    assert office.sent == ["ann"]


@pytest.mark.parametrize("in_doubt", [False, True])
def test_a_failed_call_stays_flagged_but_is_not_tried_again_once_a_follow_up_has_called_its_tool(journal, in_doubt):
    office = Office()
    agent, office.down_for = office.agent(journal=journal), {"ann"}
    first = agent.run("Mail ann")
    office.down_for, office.times_out = set(), in_doubt
    with suppress(RunPausedError):
        agent.run("Try again for ann", after=first)
    again = agent.run("Mail ann")
    assert again.replayed
    assert "not tried again" in again.warnings[0]
    assert office.sent == ["ann"]


def test_a_follow_up_still_replays_while_its_parents_write_keeps_failing(journal):
    office, talker = Office(), Agent(simulate("noted", name="talker"), tools=[])
    agent, office.down_for = office.agent(journal=journal), {"ann"}
    replayed = [talker.run("So?", after=agent.run("Mail ann")).replayed for _ in range(3)]
    assert replayed == [False, True, True]
    office.down_for = set()
    assert not talker.run("So?", after=agent.run("Mail ann")).replayed


def test_a_failed_call_asks_before_it_is_tried_again_on_data_that_has_changed(journal):
    office, owed = Office(), [100]

    @tool(effect="read")
    def due():
        return owed[0]

    @tool(effect="write")
    def log(): ...

    model = simulate(call(due), call(log), call("send", to="ann", text="You owe {due}"), "done")
    agent, office.down_for = Agent(model, tools=[due, log, office.send], journal=journal), {"ann"}
    agent.run("go")
    office.down_for, owed[0] = set(), 0
    assert "has changed since" in pause(agent.run, "go").pending[0].situation
    assert office.sent == []


def test_an_approved_repeat_that_failed_warns_and_is_not_asked_about_again(journal):
    office = Office()
    agent = office.agent(journal=journal)
    agent.run("Mail ann")
    office.down_for = {"ann"}
    with pytest.warns(NbfallbackWarning, match="send failed") as caught:
        pause(agent.run, "Mail ann", sample=2).approve()
    assert caught[0].filename == __file__
    office.down_for = set()
    assert agent.run("Mail ann", sample=2).text == "sent to ann"


def test_a_result_that_was_reused_unseen_is_pointed_out(journal):
    agent = Office().agent(journal=journal, on_repeat="reuse")
    agent.run("Mail ann")
    assert "was not made" in agent.run("Mail ann", sample=2).warnings[0]


def test_deleting_a_run_whose_follow_up_wrote_needs_force(journal):
    draft = Agent("sim/ok", journal=journal).run("Draft it.")
    sent = Office().agent().run("Mail ann", after=draft)
    with pytest.raises(UsageError, match="follow-up"):
        journal.delete(draft)
    assert journal.delete([draft, sent]) == [draft.id, sent.id]


def test_leaving_a_stream_before_a_write_is_announced_does_not_put_it_in_doubt(journal):
    office = Office()
    with office.agent(journal=journal).stream("Mail ann") as stream:
        next(iter(stream))
        time.sleep(0.3)
    assert office.agent(journal=journal).run("Mail ann").text == "sent to ann"


def test_of_two_parallel_calls_only_the_one_that_failed_is_made_again(journal):
    office = Office()
    office.down_for = {"ann"}
    model = simulate([call("send", to=name, text="Hi") for name in ("ann", "bob")], "done")
    agent = Agent(model, tools=[office.send], journal=journal)
    assert agent.run("go").failed_calls
    office.down_for = set()
    assert agent.run("go").warnings == []
    assert office.sent == ["bob", "ann"]


def test_a_retry_asks_before_it_repeats_a_later_write(journal):
    office, notes = Office(), []

    @tool(effect="write")
    def note(text: str):
        notes.append(text)

    model = simulate(call("send", to="ann", text="Hi"), call(note, text="{result}"), "done")
    agent, office.down_for = Agent(model, tools=[office.send, note], journal=journal), {"ann"}
    agent.run("go")
    agent.run("go")
    office.down_for = set()
    assert pause(agent.run, "go").pending[0].tool == "note"
    assert office.sent == ["ann"]
    assert len(notes) == 1


def test_a_failure_that_lasts_does_not_keep_a_later_one_from_being_tried(journal):
    office = Office()

    @tool(effect="write")
    def fax():
        raise ToolError("nobody has a fax")

    model = simulate(call(fax), call("send", to="ann", text="Hi"), "done")
    agent, office.down_for = Agent(model, tools=[office.send, fax], journal=journal), {"ann"}
    agent.run("go")
    office.down_for = set()
    assert [each.name for each in agent.run("go").failed_calls] == ["fax"]
    assert [each.name for each in agent.run("go").failed_calls] == ["fax"]
    assert office.sent == ["ann"]


def test_a_batch_flags_the_rows_whose_write_failed_and_sends_just_those_next_time(journal):
    office, people = Office(), pd.DataFrame({"name": [f"p{n}" for n in range(50)]})
    agent, office.down_for = office.agent(journal=journal), set(people.name[:40])
    with pytest.warns(NbfallbackWarning, match="40 rows"):
        result = agent.map(people, "Mail {name}")
    assert list(result["status"]) == ["failed"] * 40 + ["done"] * 10
    assert result["error"][:40].str.contains("mail server is down").all()
    office.down_for, progress = set(), []
    result = agent.map(people, "Mail {name}", on_progress=progress.append)
    assert set(result["status"]) == {"done"}
    assert list(result["replayed"]) == [False] * 40 + [True] * 10
    assert "10 rows had written in an earlier call" in progress[-1].notes[0]
    with pytest.warns(NbfallbackWarning, match="50 rows"):
        assert set(agent.map(people, "Mail {name}", sample=2)["status"]) == {"paused"}
    assert sorted(office.sent) == sorted(people.name)


@pytest.mark.parametrize("question", ["approval", "repeat"])
def test_an_approval_that_was_imported_is_asked_for_again(journal, new_place, question):
    office = Office(approval=question == "approval")
    here, there = office.agent(journal=journal), office.agent(journal=new_place())
    if question == "repeat":
        here.run("Mail ann", sample=2)
    pause(here.run, "Mail ann").approve(resume=False)
    before = office.sent
    journal.export("runs.jsonl")
    there.journal.import_("runs.jsonl")
    imported = pause(there.run, "Mail ann")
    assert imported.pending[0].reason == question
    assert office.sent == before
    assert imported.approve().text == "sent to ann"
    assert there.run("Mail ann").replayed


def test_an_imported_run_asks_before_a_write_that_it_had_not_made(journal, new_place):
    office = Office()
    office.down_for = {"ann"}
    office.agent(journal=journal).run("Mail ann")
    journal.export("runs.jsonl")
    there, office.down_for = office.agent(journal=new_place()), set()
    there.journal.import_("runs.jsonl")
    with pytest.raises(RunPausedError, match="was imported"):
        there.run("Mail ann")
    assert office.sent == []


def test_a_named_run_that_was_finished_elsewhere_asks(journal, new_place):
    office = Office()
    here, there = office.agent(journal=journal, max_steps=1), office.agent(journal=new_place())
    office.model.set("503")
    with pytest.raises(ModelError):
        here.replace(retries=0).run("Mail ann", run_id="monday")
    office.model.set("ok")
    there.run("Mail ann", run_id="monday")
    there.journal.export("runs.jsonl")
    journal.import_("runs.jsonl")
    pause(here.run, "Mail ann", run_id="monday")


def test_a_read_is_rechecked_only_if_it_was_approved_here(journal, new_place):
    looks = []

    @tool(effect="read", approval=True)
    def look():
        looks.append(1)

    here = Agent(simulate(call(look), "done"), tools=[look], journal=journal)
    pause(here.run, "go").approve()
    assert here.run("go").warnings == []
    journal.export("runs.jsonl")
    there = here.replace(journal=new_place())
    there.journal.import_("runs.jsonl")
    assert "Not rechecked" in there.run("go").warnings[0]
    assert len(looks) == 2


TARGET = "staging"


def save(row: str, target: str = "", password: str = ""):
    return "saved"


def by_partial(target, password="fake-password-1"):
    return functools.partial(save, target=target, password=password)


def by_closure(target):
    def save(row: str):
        return target and "saved"

    return save


def by_global(target):
    def save(row: str):
        return TARGET and "saved"

    globals()["TARGET"] = target
    return save


class Database:
    def __init__(self, target):
        self.target, self.last = target, ""

    def save(self, row: str):
        self.last = self.last + row
        return self.target and "saved"


@pytest.mark.parametrize("bind", [by_partial, by_closure, by_global, lambda target: Database(target).save])
def test_a_replay_says_that_the_write_went_to_the_old_target(journal, bind):
    def run(function):
        tools = [tool(function, effect="write")]
        return Agent(simulate(call("save", row="a"), "{result}"), tools=tools, journal=journal).run("go")

    staging = bind("staging")
    run(staging)
    assert not run(staging).stale
    rebound = run(bind("production"))
    assert rebound.stale
    assert "old target" in rebound.warnings[0]
    if bind is by_partial:
        assert "target='staging', and now has target='production'" in rebound.warnings[0]
        assert not run(by_partial("staging", "fake-password-2")).stale
        assert "fake-password" not in "".join(journal.records().body)


@pytest.mark.anyio
async def test_equal_requests_at_the_same_moment_share_one_run(journal):
    office = Office()
    office.model.set("ok", latency=0.1)
    agent = office.agent(journal=journal)
    runs = await asyncio.gather(*(agent.arun("Mail ann") for _ in range(20)))
    with ThreadPoolExecutor(8) as threads:
        runs += threads.map(agent.run, ["Mail bob"] * 8)
    assert [run.text for run in runs] == ["sent to ann"] * 20 + ["sent to bob"] * 8
    assert office.sent == ["ann", "bob"]
    assert office.model.request_count == 4


@pytest.mark.anyio
async def test_equal_requests_share_an_outage_but_not_a_cancellation(journal):
    model = simulate("hi", fault=503, latency=0.5)
    agent = Agent(model, journal=journal, retries=0)
    errors = await asyncio.gather(*(agent.arun("go") for _ in range(5)), return_exceptions=True)
    assert [error.run.status for error in errors] == ["failed"] * 5
    assert model.request_count == 1
    model.set("ok")
    first = asyncio.create_task(agent.arun("go"))
    while model.request_count < 2:
        await asyncio.sleep(0.01)
    second = asyncio.create_task(agent.arun("go"))
    await asyncio.sleep(0.05)
    first.cancel()
    assert (await second).text == "hi"


def test_a_request_that_would_wait_for_itself_is_refused(journal):
    @tool(effect="read")
    def ask_again():
        agent.run("go")

    agent = Agent(simulate(call(ask_again), "{result}"), tools=[ask_again], journal=journal)
    assert "RunBusyError" in asyncio.run(agent.arun("go")).text
    with agent.stream("other") as stream:
        next(iter(stream))
        with pytest.raises(RunBusyError):
            agent.run("other")


def test_whether_a_decision_resumes_its_run_does_not_depend_on_how_many_runs_came_since(where):
    run_id = pause(Office(approval=True).agent(journal=where).run, "Mail ann").id
    for number in range(600):
        Agent("sim/echo", journal=":memory:").run(str(number))
    assert Journal(where)[run_id].approve().text == "sent to ann"
