"""Secrets in errors, data that was cut, and ways out of a run that once left the next one stuck."""

import asyncio
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

import pandas as pd
import pytest

from nbfallback import Agent, Journal, NbfallbackWarning, ToolError, UsageError, tool
from nbfallback.render import mimebundle
from nbfallback.simulator import call, simulate
from tests.support.workers import Worker

SECRET = "fake/secret+1234"


def run_tool(function, effect="read"):
    return Agent(simulate(call(function), "{result}"), tools=[tool(function, effect=effect)]).run("go")


@pytest.mark.parametrize("name", ["WEATHER_API_KEY", "GITHUB_TOKEN", "DB_PASSWORD", "client_secret", "MAPS_KEY"])
@pytest.mark.parametrize("place", ["environment", "notebook"])
@pytest.mark.parametrize("how", ["raises", "returns"])
def test_the_value_of_a_secret_named_variable_is_redacted(monkeypatch, name, place, how):
    monkeypatch.setitem(os.environ if place == "environment" else vars(sys.modules["__main__"]), name, SECRET)

    def weather():
        url = f"https://weather.example/{SECRET}/now?q=fake%2Fsecret%2B1234"
        if how == "raises":
            raise OSError(f"401 for url {url}")
        return {"url": url}

    run = run_tool(weather)
    Journal().export("runs.jsonl")
    assert run.text.count("[redacted]") == 2
    assert "secret+1234" not in Path("runs.jsonl").read_text()
    assert "secret%2B1234" not in Path("runs.jsonl").read_text()
    with pytest.raises(UsageError, match=name):
        Agent("sim/ok").run(f"My key is {SECRET}")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("POSTGRES_PASSWORD", "postgres"),
        ("SORT_KEY", "customer_name"),
        ("TOKEN_FILE", "tokens-2024.txt"),
        ("next_token", "internationalisation"),
        ("secretary", "alice@example.com"),
        ("MAX_TOKENS", "100000000"),
    ],
)
def test_a_value_that_is_no_secret_stays_in_the_data(monkeypatch, name, value):
    monkeypatch.setenv(name, value)

    def look():
        return f"it is {value}"

    assert run_tool(look).text == f"it is {value}"


def test_a_secret_of_no_variable_is_still_hidden_in_a_url_in_an_error():
    def fetch():
        raise OSError("postgresql://me:hunter2@db/x and https://api.example/v1?city=Oslo&apikey=abc123")

    assert run_tool(fetch).text == (
        "OSError: postgresql://me:[redacted]@db/x and https://api.example/v1?city=Oslo&apikey=[redacted]"
    )


def test_a_traceback_shows_what_a_tool_raised_unless_that_holds_a_secret(monkeypatch):
    monkeypatch.setenv("WEATHER_API_KEY", SECRET)
    messages = [f"401 for {SECRET}", "no route"]

    def fetch():
        raise OSError(messages.pop(0))

    with pytest.raises(ToolError) as raised:
        run_tool(fetch, "idempotent")
    assert SECRET not in "".join(traceback.format_exception(raised.value))
    with pytest.raises(ToolError) as raised:
        run_tool(fetch, "idempotent")
    assert isinstance(raised.value.__cause__, OSError)


def test_a_row_that_holds_a_secret_fails_alone(monkeypatch):
    monkeypatch.setenv("WEATHER_API_KEY", SECRET)
    result = Agent("sim/echo").map(pd.DataFrame({"note": [SECRET, "fine"]}), "{note}", jobs=1)
    assert list(result["status"]) == ["failed", "done"]


def test_an_answer_from_a_cut_result_is_marked_live_and_replayed():
    def look():
        return "x" * 200_000

    for _ in range(2):
        with pytest.warns(NbfallbackWarning, match="Partial data"):
            run = run_tool(look)
        assert "partial data" in mimebundle(run)["text/plain"]


def test_rows_whose_prompt_holds_a_sample_are_marked_live_and_replayed():
    variables = {"big": pd.DataFrame({"n": range(50_000)})}
    for _ in range(2):
        result = Agent("sim/ok").map(pd.DataFrame({"n": [1]}), "{n} {big}", variables=variables)
        assert "Partial data" in result["error"][0]


class Odd(BaseException):
    pass


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, Odd])
@pytest.mark.parametrize("event", ["RunStarted", "AttemptEnded", "TextDelta", "ToolStarted", "ToolEnded"])
def test_whatever_on_event_raises_reaches_the_caller_and_the_next_run_works(error, event):
    @tool(effect="read")
    async def look(): ...

    def on_event(each):
        if type(each).__name__ == event:
            raise error

    agent = Agent(["sim/429", simulate([call(look), call(look)], "done")], tools=[look])
    with pytest.raises(error):
        agent.run("go", on_event=on_event)
    assert agent.run("go").text == "done"


@pytest.mark.parametrize("error", [KeyboardInterrupt, GeneratorExit, Odd])
@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("interface", ["run", "map"])
def test_whatever_a_tool_raises_reaches_the_caller_and_the_next_run_works(error, is_async, interface):
    errors = [error]

    def look():
        if errors:
            raise errors.pop()

    async def look_async():
        look()

    function = look_async if is_async else look
    agent = Agent(simulate([call(function), call(function)], "done"), tools=[tool(function, effect="read")])
    with pytest.raises(error):
        agent.run("go") if interface == "run" else agent.map(pd.DataFrame({"word": ["go"]}), "{word}")
    assert agent.run("go").text == "done"


@pytest.mark.anyio
@pytest.mark.parametrize("name", [None, "named"])
async def test_a_run_can_be_asked_for_again_right_after_a_break(name):
    agent = Agent(simulate("one two three", pace=0.02))
    async for _ in agent.astream("go", run_id=name):
        break
    assert (await agent.arun("go", run_id=name)).text == "one two three"


def fork_during_a_batch(forks):
    agent, ended = Agent("sim/echo", journal="j.db"), threading.Event()

    def batches():
        while not ended.is_set():
            agent.replace(replay=False).map(pd.DataFrame({"n": range(100)}), "{n}", jobs=16)

    agent.map(pd.DataFrame({"n": [0]}), "{n}")
    thread = threading.Thread(target=batches)
    thread.start()
    statuses = []
    for number in range(forks):
        child = os.fork()
        if child == 0:
            signal.alarm(30)
            os._exit(0 if agent.run(f"child {number}").text == f"child {number}" else 1)
        statuses.append(os.waitpid(child, 0)[1])
    ended.set()
    thread.join()
    return statuses


def test_a_process_may_fork_during_a_batch(thorough):
    forks = 300 if thorough else 20
    assert Worker(fork_during_a_batch, forks).outcome() == [0] * forks


@pytest.mark.anyio
async def test_a_journal_that_is_locked_does_not_hold_up_other_runs():
    slow, locked, release = Agent("sim/ok", journal="slow.db"), threading.Event(), threading.Event()
    await slow.arun("hi")

    def hold():
        with slow.journal.store.driver.writing():
            locked.set()
            release.wait(60)

    threading.Thread(target=hold).start()
    locked.wait(60)
    waiting = asyncio.create_task(slow.arun("hi"))
    await asyncio.sleep(0.05)
    assert (await Agent("sim/ok", journal="quick.db").arun("hi")).status == "done"
    assert not waiting.done()
    release.set()
    assert (await waiting).replayed
