"""A `Run` follows the journal, whoever changes it there."""

import subprocess
import sys
import time

import pytest

from nbfallback import Agent, Journal, LimitError, ModelError, RunPausedError, RunUnfinishedError, tool
from nbfallback.simulator import call, simulate


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    @tool(effect="write", approval=True)
    def send(to: str):
        sent.append(to)
        return "sent"

    return send


def paused(agent):
    with pytest.raises(RunPausedError) as raised:
        agent.run("Go")
    return raised.value.run


def test_it_follows_a_decision_made_through_another_object_or_process(send, sent):
    run = paused(Agent(simulate(call("send", to="ada"), call("send", to="bob"), "Done"), tools=[send]))
    before = run.snapshot()
    with pytest.raises(RunPausedError):
        Journal()[run.id].approve()
    assert [question.step for question in run.pending] == [2]
    subprocess.run([sys.executable, "-c", f"import nbfallback; nbfallback.Journal()[{run.id!r}].deny()"], check=True)
    assert (run.status, run.pending) == ("interrupted", [])
    Journal()[run.id].resume()
    assert (run.status, run.text, sent) == ("done", "Done", ["ada"])
    assert (before.status, before.pending[0].step) == ("paused", 1)


def test_a_decision_answers_no_question_that_the_object_has_not_shown(send, sent):
    run = paused(Agent(simulate(call("send", to="ada"), call("send", to="bob"), "Done"), tools=[send]))
    with pytest.raises(RunPausedError):
        Journal()[run.id].approve()
    run.approve()
    assert sent == ["ada"]
    assert "bob" in run.pending[0].arguments
    assert run.approve().text == "Done"


def test_retry_repeats_no_write_that_fell_into_doubt_unseen(sent):
    @tool(effect="write")
    def pay():
        sent.append("paid")
        raise TimeoutError

    model = simulate(call("pay"), fault="401")
    with pytest.raises(ModelError) as raised:
        Agent(model, tools=[pay]).run("Go")
    model.set("ok")
    paused(Agent(model, tools=[pay]))
    with pytest.raises(RunPausedError, match="in doubt"):
        raised.value.run.retry()
    assert sent == ["paid"]


def test_an_unfinished_run_moves_to_its_branch_and_a_finished_one_stays(send):
    price = [1]

    @tool(effect="read")
    def look():
        return price[0]

    finished = Agent(simulate(call("look"), "{result}"), tools=[look])
    first = finished.run("Go")
    run = paused(Agent(simulate(call("look"), call("send", to="{look}"), "Done"), tools=[look, send]))
    left_behind = run.id
    price[0] = 2
    with pytest.raises(RunPausedError):
        Journal()[left_behind].approve()
    assert run.id != left_behind
    assert "2" in run.pending[0].arguments
    assert Journal()[left_behind].id == left_behind
    assert (finished.run("Go").text, first.text) == ("2", "1")


def test_it_sees_its_worker_die():
    code = "import nbfallback; nbfallback.Agent('sim/stall').run('Hi', run_id='job')"
    with subprocess.Popen([sys.executable, "-c", code]) as worker:
        try:
            while "job" not in Journal():
                assert worker.poll() is None
                time.sleep(0.02)
            run = Journal()["job"]
            assert run.status == "running"
        finally:
            worker.kill()
    assert run.status == "interrupted"


def test_a_finished_run_reads_no_journal_and_a_deleted_one_stays_as_it_was(send, monkeypatch):
    run, waiting = Agent("sim/ok").run("Hi"), paused(Agent(simulate(call("send", to="ada")), tools=[send]))
    Journal().delete(waiting, force=True)
    with pytest.raises(RunUnfinishedError, match="is paused"):
        _ = waiting.text
    monkeypatch.setattr(Journal().store.driver, "reading", None)
    assert run.text in str(run)


def test_a_run_stays_paused_while_any_call_waits(send):
    run = paused(Agent(simulate([call("send", to=name) for name in "abc"]), tools=[send]))
    assert (run.approve(call=0).status, len(run.pending)) == ("paused", 2)
    assert run.resume().status == "paused"


def test_a_fork_that_could_not_run_is_refused_before_anything_is_written(send, monkeypatch):
    run = paused(Agent(simulate(call("send", to="ada"), "Done"), tools=[send])).approve()
    with pytest.raises(ModelError, match="OPENAI_API_KEY"):
        run.fork(model="openai/any")
    code = f"import nbfallback; nbfallback.Journal()[{run.id!r}].fork(2)"
    assert "has the tools" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    monkeypatch.setenv("NBFALLBACK_REPLAY_ONLY", "1")
    with pytest.raises(LimitError, match="Replay-only"):
        run.fork(2)
    assert Journal().count() == 1
