"""Reads, writes and decisions across the rows of a batch."""

import threading

import pandas as pd
import pytest

from nbfallback import Agent, tool
from nbfallback.simulator import call, simulate

PEOPLE = pd.DataFrame({"name": ["ann", "bob", "cy"]})


def mailer(sent, approval=False):
    @tool(effect="write", approval=approval)
    def send(to: str):
        sent.append(to)
        return f"mail {len(sent)}"

    model = simulate(lambda request: call(send, to=request.messages[0].text.split()[-1]), "{result}")
    return Agent(model, tools=[send])


def test_only_rows_whose_reads_changed_are_asked_again():
    ages = {"ann": 1, "bob": 2, "cy": 3}

    @tool(effect="read")
    def age(name: str):
        return ages[name]

    model = simulate(call(age, name="{prompt}"), "{result}")
    first = Agent(model, tools=[age]).map(PEOPLE, "{name}")
    ages["bob"] = 20
    for _ in range(2):
        second = Agent(model, tools=[age]).map(PEOPLE, "{name}")
        assert second["text"].tolist() == ["1", "20", "3"]
        assert model.request_count == 7
    assert (first["run_id"] == second["run_id"]).tolist() == [True, False, True]


def test_a_row_that_wrote_and_whose_read_changed_says_that_it_is_stale():
    balance, paid = [1], []

    @tool(effect="read")
    def look():
        return balance[0]

    @tool(effect="write")
    def pay():
        paid.append(1)

    agent = Agent(simulate(call(look), call(pay), "paid"), tools=[look, pay])
    assert agent.map(PEOPLE, "{name}")["error"].isna().all()
    balance[0] = 0
    assert agent.map(PEOPLE, "{name}")["error"].str.startswith("Stale").all()
    assert len(paid) == 3


def test_an_answer_given_after_a_read_raised_says_so_until_the_tool_works():
    ages = {"ann": 1, "bob": 2}

    @tool(effect="read")
    def age(name: str):
        return ages[name]

    agent = Agent(simulate(call(age, name="{prompt}"), "{result}"), tools=[age])
    for _ in range(2):
        errors = agent.map(PEOPLE, "{name}")["error"].dropna().to_dict()
        assert errors == {2: "The model answered after age raised KeyError: 'cy'"}
    ages["cy"] = 3
    assert agent.map(PEOPLE, "{name}")["error"].isna().all()


def test_sync_tools_of_different_rows_run_at_once():
    meeting = threading.Barrier(3, timeout=60)

    @tool(effect="read")
    def meet():
        return meeting.wait()

    result = Agent(simulate(call(meet), "{result}"), tools=[meet]).map(PEOPLE, "{name}", jobs=3)
    assert sorted(result["text"]) == list("012")


def test_rows_of_one_batch_may_repeat_each_others_writes_also_when_added_later():
    sent = []
    frame = pd.DataFrame({"n": range(4), "name": "ann"})
    mailer(sent).map(frame[:2], "{n} {name}")
    assert set(mailer(sent).map(frame, "{n} {name}")["status"]) == {"done"}
    assert len(sent) == 4


def test_a_corrected_row_does_not_repeat_its_write():
    sent = []
    frame = pd.DataFrame({"n": range(2), "name": ["ann", "bob"]})
    mailer(sent).map(frame, "{n} {name}")
    frame.loc[0, "n"] = 7
    assert list(mailer(sent).map(frame, "{n} {name}")["status"]) == ["paused", "done"]
    assert len(sent) == 2


@pytest.mark.parametrize(("template", "verb"), [("Please {verb} {name}", "Mail"), ("{verb} {name}", "Write to")])
@pytest.mark.parametrize(("on_repeat", "mails"), [("approve", 6), ("reuse", 3)])
def test_an_edit_pauses_every_repeated_write_and_one_decision_covers_them(template, verb, on_repeat, mails):
    sent = []
    first = mailer(sent).map(PEOPLE, "{verb} {name}", variables={"verb": "Mail"})
    paused = mailer(sent).map(PEOPLE, template, variables={"verb": verb})
    assert set(paused["status"]) == {"paused"}
    assert paused["text"].isna().all()
    assert len(sent) == 3
    assert paused["error"].str.contains("on_repeat").all()
    decided = mailer(sent).map(PEOPLE, template, variables={"verb": verb}, on_repeat=on_repeat)
    assert set(decided["status"]) == {"done"}
    assert len(sent) == mails
    assert decided["text"].equals(first["text"]) == (on_repeat == "reuse")


def test_an_approval_is_given_row_by_row_and_on_repeat_never_stands_in_for_it():
    sent = []
    agent = mailer(sent, approval=True)
    result = agent.map(PEOPLE, "{name}", on_repeat="approve")
    assert set(result["status"]) == {"paused"}
    assert not sent
    agent.journal[result["run_id"][1]].approve()
    assert agent.map(PEOPLE, "{name}")["status"].tolist() == ["paused", "done", "paused"]
    assert sent == ["bob"]
