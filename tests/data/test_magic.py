"""`--data`, `--python` and `--keep`, in a shell and in a real kernel."""

import html
import json
import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from nbfallback.tools.data.isolation import CAN_FORK
from tests.support.analysis import ANALYSE, CONVERT, SETUP, requests_made
from tests.support.kernel import kernel  # noqa: F401
from tests.support.shell import shell  # noqa: F401


@pytest.fixture
def notebook(shell):  # noqa: F811
    shell.run(SETUP)
    return shell


@pytest.fixture
def live(kernel):  # noqa: F811
    kernel.run(SETUP)
    return kernel


def offered_cells(card):
    found = re.findall(r'data-commandlinker-args="([^"]*)"', card)
    return [json.loads(html.unescape(arguments))["args"]["text"] for arguments in found]


def test_an_analysis_replays_twenty_times_and_notices_one_changed_value(live):
    first = live.run(ANALYSE)
    assert live.value("[call.result.outcome for call in answer.tool_calls]") == ["ok", "error", "ok", "ok"]
    assert first.html.count("<img") == 1
    text = live.value("answer.text")
    assert "Gentoo,5076.0" in text
    for replay in range(20):
        if replay in (7, 14):
            live.restart()
            live.run(SETUP)
        card = live.run(ANALYSE).html
        assert offered_cells(card) == offered_cells(first.html)
        assert re.findall("<img[^>]*>", card) == re.findall("<img[^>]*>", first.html)
    assert live.value("answer.text") == text
    assert requests_made() == 5
    live.run("penguins.loc[170, 'body_mass_g'] += 500")
    live.run(ANALYSE)
    assert "Gentoo,5080.0" in live.value("answer.text")


def test_converting_keeps_the_same_frame_each_time(live):
    assert "body_mass_g" in live.run(CONVERT, fails=True).text + live.live
    assert "No answer" in live.value("repr(clean)")
    live.click("Approve")
    kept = [live.value("clean.to_csv()")]
    for restarts in (False, True):
        if restarts:
            live.restart()
            live.run(SETUP)
        live.run(CONVERT)
        kept.append(live.value("clean.to_csv()"))
        assert live.value("penguins.equals(load_penguins())")
    assert len(set(kept)) == 1
    assert live.value("clean.body_mass_kg.max().item()") == 6.3
    assert requests_made() == 2


LOOP = (
    """model = simulate(call("python", code="x = 1"), call("python", code="open('began', 'w').close()\\n9**9**9**9"))"""
)
QUERY = """model = simulate(call("sql", query="SELECT count(*) FROM range(1000000000000000) t(i) WHERE hash(i) = 1"))"""


def start_runaway(live, script):
    """The cell, the kernel's process, and the processes that it has started."""
    live.run(script)
    process = psutil.Process(live.value("__import__('os').getpid()"))
    if script == LOOP:
        live.run("%%agent model --python -o a\nGo", fails=True)
        cell = live.start("%agent resume a --approve-all")
        live.until(Path("began").exists)
    else:
        cell = live.start("%%agent model --data penguins\nGo")
        live.until(lambda: any(sum(child.cpu_times()[:2]) > 0.3 for child in process.children()))
    return cell, process, process.children(recursive=True)


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


RUNAWAYS = pytest.mark.parametrize(
    "script",
    [LOOP, pytest.param(QUERY, marks=pytest.mark.skipif(not CAN_FORK, reason="The query has no process."))],
    ids=["loop", "query"],
)


@RUNAWAYS
def test_an_interrupt_stops_a_runaway_and_the_kernel_survives(live, script):
    cell, _, children = start_runaway(live, script)
    live.interrupt()
    assert "Stopped" in live.finish(cell).traceback
    live.until(lambda: have_ended(children), timeout=20)
    assert live.value("len(penguins)") == 344


@RUNAWAYS
def test_nothing_outlives_a_kernel_that_is_killed(live, script):
    _, process, children = start_runaway(live, script)
    os.kill(process.pid, signal.SIGKILL)
    live.until(lambda: have_ended(children), timeout=20)


def test_a_run_that_was_killed_in_its_second_piece_of_code_resumes_with_its_state(live):
    second = "import os, time\nif not os.path.exists('began'): open('began', 'w'); time.sleep(50)\nx += 1"
    script = f"model = simulate(call('python', code='x = 20'), call('python', code={second!r}), 'Done')"
    cell = "%%agent model --python --keep x -o a\nGo"
    live.run(script)
    live.run(cell, fails=True)
    live.start("a.approve_all()")
    live.until(Path("began").exists)
    live.restart()
    live.run(SETUP + script)
    live.run(cell)
    assert live.value("x") == 21


def test_each_offered_cell_runs_as_it_is(notebook):
    notebook.run("import matplotlib; matplotlib.use('agg')")
    notebook.run(ANALYSE)
    _, means, chart = offered_cells(notebook.html)
    notebook.run(means)
    assert list(notebook.result.species) == ["Gentoo", "Chinstrap", "Adelie"]
    notebook.run(chart)
    notebook.run("import matplotlib.pyplot as plt; bars = len(plt.gca().patches); plt.close()")
    assert notebook["bars"] == 3
    notebook.run("""model = simulate(*(call("python", code=code) for code in ("n = 2", "oops", "n * 3")), "Done")""")
    notebook.fail("%%agent model --python -o a\nGo")
    notebook.run("%agent resume a --approve-all")
    notebook.run(offered_cells(notebook.html)[-1])
    assert notebook.result == 6
    notebook.run("""del n; model = simulate(call("python", code="n * 4"), "Done")""")
    notebook.fail("%%agent model --after a -o b\nMore")
    notebook.run("%agent resume b --approve")
    notebook.run(offered_cells(notebook.html)[0])
    assert notebook.result == 8


def test_code_and_data_stay_text_on_the_card(notebook):
    notebook.run("odd = penguins.assign(**{'<b>': '<script>alert(1)</script>'})")
    notebook.run(
        r'''model = simulate(call("sql", query="""SELECT "<b>", '\\n\"\"\"</pre>' AS q FROM odd LIMIT 1"""), "Done")'''
    )
    notebook.run("%%agent model --data odd\nGo")
    card = notebook.html
    assert "<script>" not in card
    assert "<b>" not in card
    notebook.run(offered_cells(card)[0])
    assert list(notebook.result.iloc[0]) == ["<script>alert(1)</script>", '\\n"""</pre>']


def test_the_card_says_what_was_sent_and_what_was_not(notebook):
    assert "add --data penguins" in notebook.run("%%agent sim/ok\nWhat is in penguins?")
    assert "--data" not in notebook.run("%%agent sim/ok\nAre {penguins.shape[0]} penguins many?")
    shown = notebook.run("%%agent --data penguins sim/ok -o a\nWhat is in penguins?")
    assert "Sent to the model: the columns and types of penguins" in shown
    assert "--data" not in shown + notebook.run("%%agent --after a\nAnd the other penguins?")


def test_the_simulator_leaves_something_to_keep(notebook):
    cell = "%%agent sim/ok --data penguins --python --keep clean -o a\nMake a clean copy."
    notebook.fail(cell)
    notebook.run("a.approve()")
    assert len(notebook["clean"]) == 333
    assert "--data clean" not in notebook.run(cell)


def test_a_later_turn_sees_the_variable_as_it_is_now(notebook):
    notebook.run("""model = simulate(call("sql", query="SELECT count(*) FROM penguins"), "{result}")""")
    notebook.run("%%agent model --chat eda --data penguins\nHow many?")
    notebook.run("penguins = penguins.dropna()")
    notebook.run("%%agent --chat eda -o a\nAnd now?")
    assert "333" in notebook["a"].text
    notebook.fail("%%agent sim/ok --chat eda --python --keep clean -o b\nTidy it.")
    notebook.run("b.approve()")
    assert len(notebook["clean"]) == 333


def test_a_frame_that_the_notebook_lets_go_is_freed(notebook):
    notebook.run("%%agent sim/ok --data penguins -o a\nGo")
    notebook.run("import gc, weakref; held = weakref.ref(penguins); del penguins; gc.collect()")
    assert notebook["held"]() is None


def test_imported_code_is_kept_only_after_it_is_approved(notebook):
    notebook.fail(CONVERT.replace("-o", "--journal elsewhere.db -o"))
    notebook.run("from nbfallback import Journal; converted.approve(); Journal('elsewhere.db').export('runs.jsonl')")
    notebook.run("Journal().import_('runs.jsonl')")
    [command] = re.findall("%agent resume .*", str(notebook.fail(CONVERT)))
    assert "Not rechecked" in notebook.text
    assert "No answer" in repr(notebook["clean"])
    notebook.run(command)
    assert notebook["clean"].body_mass_kg.max() == 6.3
    assert requests_made() == 2


def test_a_run_in_the_background_keeps_its_variable_and_can_be_stopped(live):
    live.run(CONVERT.replace("-o", "--background -o"))
    live.click("Approve")
    live.until(lambda: live.value("type(clean).__name__") == "DataFrame")
    live.run(LOOP)
    live.run("%%agent model --python --background -o a\nGo")
    live.click("Approve all code in this run")
    live.until(Path("began").exists)
    children = psutil.Process(live.value("__import__('os').getpid()")).children(recursive=True)
    live.run("%agent stop")
    live.until(lambda: have_ended(children), timeout=20)


def test_a_cell_without_data_loads_none_of_its_libraries(kernel):  # noqa: F811
    kernel.run("%%agent sim/ok\nHi")
    assert not {"duckdb", "matplotlib", "pyarrow", "pandas"} & set(kernel.value("list(__import__('sys').modules)"))


def test_data_is_added_to_an_agents_own_tools(notebook):
    notebook.run("from nbfallback import Agent, tool\n@tool(effect='read')\ndef rate(): return 2")
    notebook.run("helper = Agent('sim/ok', tools=[rate])")
    notebook.run("%%agent helper --data penguins -o a\nGo")
    assert [call.name for call in notebook["a"].tool_calls] == ["sql", "rate", "plot"]


def test_a_variable_that_the_code_did_not_leave_fails_the_cell(notebook):
    notebook.run("clean = 'from an earlier run'\nmodel = simulate('I would rather not.')")
    assert "no variable named 'clean'" in str(notebook.fail("%%agent model --python --keep clean\nGo"))
    assert notebook["clean"] != "from an earlier run"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data penguin", "Did you mean 'penguins'"),
        ("--data call", "not a DataFrame"),
        ("--data data/penguins.csv", "takes a variable's name"),
        ("--data penguins --keep clean", "Add --python"),
        ("--data penguins --python --keep penguins", "another name"),
        ("--data penguins -o penguins", "another name"),
        ("--python --keep a -o a", "both set"),
        ("--code-timeout 5", "Add one of them"),
        ("--python --code-timeout 0", "seconds"),
    ],
)
def test_mistakes_are_named_and_cost_no_data(notebook, flags, words):
    assert words in str(notebook.fail(f"%%agent sim/ok {flags}\nGo"))
    assert len(notebook["penguins"]) == 344
