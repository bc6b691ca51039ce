"""The magic in a real kernel, against real sockets."""

import json
from pathlib import Path

import pytest

from nbfallback import Journal
from nbfallback.simulator import call, serve, simulate
from tests.support.kernel import CLICK, WIDGET, Kernel
from tests.support.upstream import HANG, Upstream, answer, refusal, stream, text

TOOLS = """
import asyncio, sqlite3, time
from pathlib import Path
from nbfallback import Agent, tool
from nbfallback.simulator import call, simulate

def note(line):
    with open("effects", "a") as file:
        print(line, file=file)

@tool(effect="write", approval=True)
def send(to: str):
    note(to)
    print("sending", to)
    return "sent"

@tool(effect="read")
def wait():
    note("waiting")
    while not Path("go").exists():
        time.sleep(0.01)
"""
CENSUS = """
import gc, threading, psutil, ipywidgets
def census():
    gc.collect()
    return threading.active_count(), psutil.Process().num_fds(), len(ipywidgets.widgets.widget._instances)
"""


def effects():
    return Path("effects").read_text().split() if Path("effects").exists() else []


def test_restart_and_run_all_sends_no_request(kernel):
    with serve(p="429", f=simulate(call("lookup"), "It is {result}")) as server:
        cells = [
            "def lookup():\n    return 7",
            f"%%agent openai/p,openai/f --api-base {server.url}/v1 --tools lookup:read -o a\nHi",
            "%%agent --after a -o b\nAnd?",
        ]
        assert "It is 7" in [kernel.run(cell) for cell in cells][1].text
        requests = server.request_count()
        kernel.restart()
        replays = [kernel.run(cell) for cell in cells][1:]
        assert server.request_count() == requests
    assert all("replayed" in cell.text for cell in replays)
    assert all("Replayed" in cell.html for cell in replays)
    kernel.run("%%agent sim/ok\nHi")
    quiet = kernel.run("%%agent sim/ok\nHi")
    assert not any(message["msg_type"].startswith("comm") for message in quiet.messages)


def test_a_typo_is_a_line_with_no_traceback(kernel):
    for line, near in [("opnai/gpt-4o", "openai"), ("sim/ok --tols f", "--tools"), ("sim/ok --tools f", "'f'")]:
        cell = kernel.run(f"%%agent {line}\nHi", fails=True)
        assert cell.error["ename"] == "UsageError"
        assert len(cell.traceback.splitlines()) == 1
        assert near in cell.traceback
    assert not Path(".nbfallback").exists()


@pytest.mark.parametrize(
    ("script", "seen"),
    [
        (stream(text("One token"), end=HANG), "One token"),
        (stream(end=HANG), "Waiting"),
        (refusal(429, headers={"retry-after": "30"}), "Retrying"),
    ],
    ids=["streaming", "silent", "retry wait"],
)
def test_an_interrupt_closes_the_socket_and_the_cell_resumes(kernel, script, seen):
    with Upstream(script, answer("Whole")) as server:
        fallback = "" if seen == "Retrying" else ",sim/ok"
        code = f"%%agent openai/p{fallback} --api-base {server.url} -o a\nHi"
        cell = kernel.start(code)
        kernel.until(lambda: seen in kernel.live and server.requests)
        kernel.interrupt()
        kernel.finish(cell, timeout=20)
        assert cell.traceback == "KeyboardInterrupt: Stopped."
        assert "Interrupted" in cell.text
        if seen != "Retrying":  # no request is open during the wait
            assert server.hung_up.wait(20)
        assert ("One token" in cell.text) == (seen == "One token")
        assert kernel.value("a.status") == "interrupted"
        assert kernel.value("[each.model for each in a.attempts]") == ["openai/p"]
        assert kernel.widgets == {}
        assert WIDGET not in cell.outputs[0]
        assert "Whole" in kernel.run(code).text


def test_an_interrupt_in_a_tool_starts_no_later_one(kernel):
    kernel.run(TOOLS + "def later():\n    note('later')\nmodel = simulate([call('wait'), call('later')], 'Done')")
    code = "%%agent model --tools wait later:write\nGo"
    cell = kernel.start(code)
    kernel.until(lambda: effects() and "Running" in kernel.live)
    kernel.interrupt()
    assert kernel.finish(cell, timeout=20).error["ename"] == "KeyboardInterrupt"
    assert effects() == ["waiting"]
    Path("go").touch()
    assert "Done" in kernel.run(code).text
    assert effects() == ["waiting", "waiting", "later"]
    assert kernel.value("model.request_count") == 2


def test_sync_and_async_tools_need_no_patched_loop(kernel):
    kernel.run(
        TOOLS
        + """
db = sqlite3.connect(":memory:")
@tool(effect="read")
def query():
    print("printed by the tool")
    return db.execute("select 1").fetchone()[0]
@tool(effect="read")
async def fetch():
    await asyncio.sleep(0)
    return 2
model = simulate([call("query"), call("fetch")], "{query}+{fetch}")
"""
    )
    for sample in (1, 2):
        kernel.run(f"assert Agent(model, tools=[query, fetch]).run('Py', sample={sample}).text == '1+2'")
        cell = kernel.run(f"%%agent model --tools query,fetch --sample {sample}\nMagic")
        assert "1+2" in cell.text
        assert cell.printed == "printed by the tool\n"


def test_buttons_carry_a_run_on_in_place(kernel):
    kernel.run(
        TOOLS + "model = simulate([call('send', to='ada'), call('send', to='bob')], call('send', to='cy'), 'End')"
    )
    cell = kernel.run("%%agent model --tools send -o a\nGo", fails=True)
    assert cell.error["ename"] == "RunPausedError"
    assert len(kernel.find(description="Approve")) == 2
    first = kernel.find(description="Approve")[0]
    kernel.click("Approve")
    kernel.finish(kernel.send(first, CLICK))  # a double click
    assert effects() == []
    assert len(kernel.find(description="Approve")) == 1
    kernel.click("Deny")
    assert effects() == ["ada"]
    assert 'send(to="cy") waiting' in cell.text
    kernel.click("Approve")
    assert effects() == ["ada", "cy"]
    assert kernel.value("a.text") == "End"
    assert kernel.widgets == {}
    assert cell.printed == "sending ada\nsending cy\n"
    assert cell.text.count("Answered") == 1
    assert "Paused" not in cell.text


def test_a_call_in_doubt_can_be_retried_or_resolved(kernel):
    kernel.run(
        TOOLS + "def pay():\n    note('pay')\n    raise TimeoutError\nmodel = simulate(call('pay'), 'Got {result}')"
    )
    cell = kernel.run("%%agent model --tools pay:write\nGo", fails=True)
    kernel.click("Retry")
    kernel.click("Supply result")
    assert "Type what the call returned" in kernel.live
    kernel.set(kernel.find(placeholder="What it returned")[0], value="receipt 7")
    kernel.click("Supply result")
    assert effects() == ["pay", "pay"]
    assert "Got receipt 7" in cell.text


def test_only_buttons_that_can_work_are_shown(kernel):
    kernel.run(TOOLS + "model = simulate(call('send', to='ada'), 'End')")
    code = "%%agent model --tools send -o a\nGo"
    kernel.run(code, fails=True, interactive=False)
    assert kernel.widgets == {}
    for _ in range(2):
        kernel.run(code, fails=True)
    assert len(kernel.find(description="Approve")) == 1
    kernel.run("a.approve()")
    assert kernel.widgets == {}
    assert effects() == ["ada"]


def test_a_decision_survives_a_restart(kernel):
    setup, code = TOOLS + "model = simulate(call('send', to='ada'), 'End')", "%%agent model --tools send --run mail\nGo"
    kernel.run(setup)
    kernel.run(code, fails=True)
    kernel.restart()
    assert "recorded" in kernel.run("%agent resume mail --approve", fails=True).traceback
    kernel.run(setup)
    assert "End" in kernel.run(code).text
    assert effects() == ["ada"]


def test_a_background_run_streams_into_its_own_cell(kernel):
    kernel.run(TOOLS + "words = ' '.join(map(str, range(20_000)))\nmodel = simulate(call('wait'), words)")
    cell = kernel.run("%%agent model --tools wait --background -o a\nGo")
    kernel.until(lambda: "Running" in kernel.live)
    assert kernel.value("a.status") == "running"
    other = kernel.run("print('other'); Path('go').touch(); time.sleep(0.5)")
    kernel.until(lambda: "Answered" in cell.text)
    assert other.outputs == [{"stream": "other\n"}]
    assert " ".join(map(str, range(20_000))) in cell.text
    assert len(cell.messages) < 1000
    assert kernel.value("a.text == words") is True
    assert kernel.widgets == {}


def test_stop_ends_a_background_run(kernel):
    kernel.run(TOOLS)
    with Upstream(stream(text("One token"), end=HANG)) as server:
        cell = kernel.run(f"%%agent openai/p --api-base {server.url} --background -o a\nHi")
        kernel.until(lambda: "One token" in kernel.live)
        again = kernel.run(f"%%agent openai/p --api-base {server.url}\nHi", fails=True)
        assert again.error["ename"] == "RunBusyError"
        kernel.click("Stop")
        assert server.hung_up.wait(20)
    assert "Interrupted" in cell.text
    assert kernel.value("a.status") == "interrupted"
    assert kernel.widgets == {}
    cell = kernel.run("%%agent sim/ok --tools wait --background\nwait")
    kernel.until(effects)
    kernel.run("%agent stop")
    assert "Interrupted" in cell.text


def test_stop_picks_a_background_run_by_its_variable(kernel):
    kernel.run("%%agent sim/stall --background -o a\nOne")
    kernel.run("%%agent sim/stall --background -o b\nTwo")
    assert "Stopped 1" in kernel.run("%agent stop a").printed
    assert kernel.value("a.status") == "interrupted"
    assert kernel.value("b.status") == "running"


def test_a_late_result_leaves_a_reused_variable_alone(kernel):
    kernel.run(TOOLS)
    cell = kernel.run("%%agent sim/ok --tools wait --background -o a\nwait")
    kernel.run("a = 1; Path('go').touch()")
    kernel.until(lambda: "Answered" in cell.text)
    assert kernel.value("a") == 1


def test_a_restart_midstream_drops_the_first_models_text(kernel):
    kernel.run(TOOLS + "first = simulate('lost ' * 1500, fault='freeze', name='a', idle_timeout=0.5)")
    kernel.run("second = simulate('kept ' * 9, fault='freeze', name='b', idle_timeout=100)")
    cell = kernel.start("%%agent first,second --restart-midstream\nGo")

    def shown():
        """The text, without the event log, which has classes of its own."""
        return "".join(kernel.widgets[key]["value"] for key in kernel.find(_dom_classes=["nbf-html"]))

    kernel.until(lambda: "kept" in shown() and "lost" not in shown())
    kernel.interrupt()
    kernel.finish(cell)


@pytest.mark.parametrize("key", ["fake-key-12345\n", "fake-key\n-12345"])
def test_no_key_reaches_the_notebook_or_the_journal(key):
    with Upstream(refusal(401, "Bad key fake-key-12345")) as server, Kernel(env={"MY_KEY": key}) as kernel:
        access = f"--api-base {server.url} --api-key-name MY_KEY"
        cells = [kernel.run(f"%%agent openai/p {access} -o a\nHi", fails=True), kernel.run("a")]
        kernel.answers = ["fake-key-12345"]
        cells += [kernel.run("%agent login groq"), kernel.run("%agent models")]
        assert kernel.prompts[0]["password"]
    assert "fake-key" not in json.dumps([[message["content"] for message in cell.messages] for cell in cells])
    assert "fake-key" not in Journal().records().to_csv() + Journal().runs().to_csv()


def test_completion_and_help(kernel):
    kernel.run(TOOLS + "%agent alias speedy sim/ok")
    kernel.run("%%agent sim/ok --run nightly -o answer\nHi")
    for typed, expected in {
        "%%agent sim/ok --fallback-": ["--fallback-model", "--fallback-provider"],
        "%%agent anth": ["anthropic/"],
        "%%agent spe": ["speedy"],
        "%%agent sim/429,sim/ec": ["sim/echo"],
        "%%agent sim/ok --tools wait,se": ["send"],
        "%%agent sim/ok --tools note:r": ["note:read"],
        "%%agent --after ": ["answer", "nightly"],
        "%%agent sim/ok -f j": ["json"],
        "%agent res": ["resume"],
        "%agent resume nig": ["nightly"],
        "%agent login gr": ["groq"],
        "%journal att": ["attempts"],
    }.items():
        assert sorted(kernel.complete(typed)) == expected, typed
    assert "sqlite3" in kernel.complete("%%agent sim/ok\n{sqli")
    (page,) = kernel.reply(kernel.client.execute("%%agent?"))["payload"]
    assert "%%agent sim/429,sim/ok" in page["data"]["text/plain"]


def test_many_cells_leave_nothing_behind(kernel, thorough):
    kernel.run(TOOLS + CENSUS)
    with serve(p="429", f=simulate(call("look"), "Done", latency=0.03)) as server:
        kernel.run("def look():\n    return 1")

        def run_cells(numbers):
            for number in numbers:
                flags = "--background" if number % 5 == 0 else ""
                cell = kernel.run(
                    f"%%agent openai/p,openai/f --api-base {server.url}/v1 --tools look:read {flags}\n{number}"
                )
                kernel.until(lambda cell=cell: "Answered" in cell.text)
                yield any(message["msg_type"] == "comm_open" for message in cell.messages)

        list(run_cells(range(5)))
        threads, files, _ = kernel.value("census()")
        assert any(list(run_cells(range(5, 1005 if thorough else 25))))
        threads_after, files_after, widgets_after = kernel.value("census()")
    assert widgets_after == 0
    assert kernel.widgets == {}
    assert threads_after <= threads + 2
    assert files_after <= files + 6
