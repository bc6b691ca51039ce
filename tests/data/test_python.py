"""`python_tool`: approvals, the scratch kernel's state, and its limits."""

import sys
import threading

import pandas as pd
import polars as pl
import psutil
import pytest

from nbfallback import Agent, Journal, RunPausedError, RunUnfinishedError, UsageError, python_tool
from nbfallback.simulator import call, simulate

TO_KG = "df['mass'] = df['mass'] / 1000\nclean = df"


@pytest.fixture(autouse=True)
def no_kernel_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def frame():
    return pd.DataFrame({"mass": [3000.0, 4000.0, 5000.0]})


def agent_for(*steps, tool=None, **options):
    """A string is a piece of code, and a list is several in one step."""
    script = [[call("python", code=code) for code in ([step] if isinstance(step, str) else step)] for step in steps]
    return Agent(simulate(*script, "Done: {results}"), tools=[tool or python_tool(df=frame())], **options)


def pause(agent, prompt="Go", **options):
    with pytest.raises(RunPausedError) as raised:
        agent.run(prompt, **options)
    return raised.value.run


def results(*steps, **options):
    return [each.result.content for each in pause(agent_for(*steps, **options)).approve_all().tool_calls]


def test_the_question_shows_the_code_and_nothing_runs_before_it_is_answered(tmp_path):
    with pytest.raises(
        RunPausedError, match=r"(?s)not in a sandbox.*runs again.*\n    x = 1\n    open\('ran'"
    ) as raised:
        agent_for("x = 1\ropen('ran', 'w')").run("Go")
    with pytest.raises(RunUnfinishedError, match="no variables until"):
        raised.value.run.variables  # noqa: B018
    assert "denied" in raised.value.run.deny().text
    assert not (tmp_path / "ran").exists()


def test_converting_gives_the_same_frame_each_time_and_leaves_the_users_alone():
    df = frame()
    agent = agent_for(TO_KG, tool=python_tool(df=df))
    first = pause(agent).approve()
    again = agent.run("Go")
    assert again.replayed
    for run in (first, again, agent.journal[first.id]):
        assert list(run.variables["clean"].mass) == [3, 4, 5]
    pd.testing.assert_frame_equal(df, frame())
    with pytest.raises(KeyError, match="Did you mean 'clean'"):
        first.variables["claen"]


def test_state_is_rebuilt_after_a_pause_and_a_failed_call_is_undone():
    agent = agent_for(TO_KG, "clean['mass'] *= 2\nprint('half')\nclean.mas", "clean.mass.sum().item()")
    run = pause(agent)
    for _ in range(2):
        with pytest.raises(RunPausedError):
            run.approve()
    _, failed, total = (each.result for each in run.approve().tool_calls)
    assert failed.outcome == "error"
    assert failed.content.endswith("no attribute 'mas'\nAt line 3: clean.mas\nBefore that, it printed:\nhalf")
    assert total.content == "12.0"


def test_calls_of_one_step_run_in_order_whichever_is_approved_first():
    agent = agent_for(["x = 2", "x * 3"], tool=python_tool())
    run = pause(agent).approve(call=1)
    assert pause(agent).status == "paused"
    assert run.approve().tool_calls[1].result.content == "6"


def test_approving_all_holds_for_one_run_only():
    df = frame()
    agent = agent_for("df.mass.sum()", "df.mass.max()", tool=python_tool(df=df))
    assert pause(agent).approve_all().status == "done"
    df.loc[1, "mass"] = 1
    assert [question.code for question in pause(agent).pending] == ["df.mass.max()"]


def test_a_follow_up_has_the_variables_of_earlier_turns():
    first = pause(agent_for("x = 21", tool=python_tool())).approve()
    second = pause(agent_for("x * 2", tool=python_tool()), "More", after=first).approve()
    assert second.tool_calls[0].result.content == "42"


def test_a_named_run_rebuilds_its_variables_when_they_are_wanted():
    agent = agent_for("x = 1", tool=python_tool())
    pause(agent, run_id="named").approve()
    assert agent.run("Go", run_id="named").variables["x"] == 1


def test_imported_code_runs_only_once_it_is_approved_here(tmp_path):
    steps = ["open('ran', 'w').close()\nx = 1", "x + 1"]
    elsewhere = pause(agent_for(*steps, tool=python_tool(), journal="elsewhere.db"))
    with pytest.raises(RunPausedError):
        elsewhere.approve()
    elsewhere.approve_all(resume=False)
    Journal("elsewhere.db").export("paused.jsonl")
    elsewhere.resume()
    Journal("elsewhere.db").export("done.jsonl")
    (tmp_path / "ran").unlink()

    Journal("a.db").import_("paused.jsonl")
    run = pause(agent_for(*steps, tool=python_tool(), journal="a.db")).approve()
    assert "NameError" in run.text

    Journal("b.db").import_("done.jsonl")
    agent = agent_for(*steps, tool=python_tool(), journal="b.db")
    run = agent.run("Go")
    assert run.replayed
    with pytest.raises(UsageError, match="approve_all"):
        run.variables  # noqa: B018
    assert not (tmp_path / "ran").exists()
    assert run.approve_all().variables["x"] == 1
    assert not agent.run("Go").warnings


def test_chance_addresses_and_pixels_do_not_spoil_a_replay():
    code = """
import random, warnings, numpy as np, matplotlib.pyplot as plt
print(random.random(), np.random.rand(), np.random.default_rng().random(), set("abcdef"), object(), df.sample(2))
print(other.sample(2), other.group_by("k").len(), other.unique(), other["k"].unique(), other["k"].value_counts())
warnings.warn("old")
plt.rcParams["lines.linewidth"] = width
df.plot()
plt.show()
plt.bar(["a", "b"], [1, 2])
"""
    other, df = pl.DataFrame({"k": list("abcdefgh")}), frame()
    first = pause(agent_for(code, tool=python_tool(df=df, other=other, width=1))).approve()
    assert len(first.tool_calls[0].result.media) == 2, first.text
    assert "UserWarning: old" in first.text
    assert agent_for(code, tool=python_tool(df=df, other=other, width=5)).run("Go").replayed


def test_a_change_that_only_a_figure_shows_is_noticed():
    df = frame()
    agent = agent_for("df.plot.bar(subplots=True)", tool=python_tool(df=df))
    assert pause(agent).approve().text.startswith("Done: [image 1, of data ")
    df.loc[1, "mass"] = 4001
    assert not agent.run("Go").replayed


def test_no_key_is_in_its_environment(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789abcdef")
    monkeypatch.setenv("WAREHOUSE", "hunter2")
    [names] = results("import os\nprint(*os.environ)", tool=python_tool())
    assert "PATH" in names.split()
    assert not {"OPENAI_API_KEY", "WAREHOUSE"} & set(names.split())


def test_limits_and_crashes_go_back_to_the_model_and_earlier_state_survives():
    steps = ["x = 1", "9**9**9**9", "a = [b'x' * 2**20 + bytes(i) for i in range(2000)]", "import os; os._exit(1)", "x"]
    _, slow, large, crashed, x = results(*steps, tool=python_tool().limited(seconds=3, megabytes=300))
    assert "limit of 3 seconds" in slow
    assert "limit of 300 MB" in large
    assert "ended the process" in crashed
    assert x == "1"


def test_odd_code_and_odd_values():
    steps = ["input()", "%time 1", "print('x' * 10**6)", "import os; os.system('echo raw');", "df.describe().head(1)"]
    read, magic, flood, raw, shown = results(steps)
    assert "EOFError" in read
    assert magic.endswith("SyntaxError: invalid syntax\nAt line 1: %time 1")
    assert flood.endswith("[Only the first 30,000 characters; the rest is left out]")
    assert raw == "It ran, and printed nothing."
    assert shown == '<table>\n"",mass\ncount,3.0\n</table>'


def test_functions_travel_both_ways_and_what_cannot_is_named():
    tool = python_tool(double=lambda n: n * 2)
    run = pause(agent_for("def f(n): return double(n) + 1\nrest = (n for n in [1])", tool=tool)).approve()
    assert run.variables["f"](2) == 5
    with pytest.raises(UsageError, match="rest can't be copied out"):
        run.variables["rest"]
    with pytest.raises(UsageError, match="lock can't be copied into"):
        python_tool(lock=threading.Lock())


def test_processes_that_the_code_starts_end_with_the_run():
    code = f"import subprocess\nsubprocess.Popen([{sys.executable!r}, '-c', 'import time; time.sleep(600)']).pid"
    [pid] = results(code, tool=python_tool())
    if psutil.pid_exists(int(pid)):
        assert psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE or not psutil.Process(int(pid)).wait(20)
