"""What becomes of a card after its cell has ended, in a real kernel."""

import re
import subprocess
import sys
from pathlib import Path

import ipykernel
import pytest

from nbfallback import Journal
from tests.support.kernel import CLICK
from tests.support.outbox import SETUP, sent

HERE = Path()
ASK = "%%agent twice --tools send --run mail -o a\nGo"
IN_BACKGROUND = "%%agent poster --tools wait post --background -o a\n"


@pytest.fixture(autouse=True)
def tools(kernel):
    kernel.run(SETUP)


def keep_busy(kernel):
    """Start a cell that lasts until the file `free` is made."""
    cell = kernel.start("until('free')")
    kernel.until(Path("at-free").exists)
    return cell


def click_unheard(kernel, label):
    kernel.until(lambda: kernel.find(description=label))
    return kernel.send(kernel.find(description=label)[0], CLICK)


def test_a_card_follows_another_worker_through_its_work_and_its_death(kernel):
    cell = kernel.run("%%agent sim/401 --run job -o a\nHi", fails=True)
    code = "import nbfallback; nbfallback.Agent('sim/stall').run('Hi', run_id='job')"
    with subprocess.Popen([sys.executable, "-c", code]) as worker:
        try:
            kernel.until(lambda: "Running · as of" in cell.text)
        finally:
            worker.kill()
    kernel.until(lambda: "Interrupted" in cell.text)
    assert kernel.value("a.status") == "interrupted"
    Journal().delete("job")
    kernel.until(lambda: "deleted from the journal" in cell.text)


def test_an_idle_kernel_asks_one_question_for_all_its_cards_and_none_once_they_are_finished(kernel):
    kernel.run(
        "for n in range(30): get_ipython().run_cell(f'%%agent mailer --tools send --run r{n}\\n{n}')", fails=True
    )
    assert len(kernel.find(description="Deny")) == 20
    kernel.run("queries = []; Journal().store.driver._db.raw.set_trace_callback(queries.append)")
    kernel.run("pass")
    selects = kernel.value("[query for query in queries if query.startswith('SELECT')]")
    assert selects
    assert all(query.count("'r29'") == query.count("'r0'") == 2 for query in selects)
    kernel.run("for n in range(30): Journal()[f'r{n}'].deny()")
    kernel.until(lambda: not kernel.value("'nbfallback-follow' in str(__import__('threading').enumerate())"))
    assert kernel.widgets == {}


def test_a_late_click_is_refused_on_the_card_and_answers_no_other_question(kernel):
    cell = kernel.run(ASK, fails=True)
    # The click is made in the kernel, so that the card has had no time to catch up with the denial.
    kernel.run(
        """
from ipywidgets.widgets.widget import _instances
approve = next(each for each in _instances.values() if getattr(each, "description", "") == "Approve")
try:
    Journal()["mail"].deny()
except Exception:
    approve.click()
"""
    )
    assert "was already answered with deny()" in cell.text
    assert 'send(to="bob") waiting' in cell.text
    assert sent(HERE) == []


@pytest.mark.parametrize("tool", ["post", "delegate"])
def test_no_write_begins_after_stop_although_the_kernel_is_busy(kernel, tool):
    kernel.run(
        """
@tool(effect="read")
def delegate():
    try:
        Agent(poster, tools=[wait, post]).run("inner")
    finally:
        Path("ended").touch()
boss = simulate(call("delegate"), "Done")
"""
    )
    cell = kernel.run(f"{IN_BACKGROUND}zoe" if tool == "post" else "%%agent boss --tools delegate --background\nGo")
    kernel.until(Path("at-go").exists)
    keep_busy(kernel)
    click_unheard(kernel, "Stop")
    if ipykernel.version_info >= (7,):
        kernel.until(lambda: "Interrupted" in cell.text)
        Path("go").touch()
    else:
        Path("go").touch()
        kernel.until(lambda: "Holding" in kernel.live)
    Path("free").touch()
    kernel.until(lambda: "Interrupted" in cell.text and (tool == "post" or Path("ended").exists()))
    assert sent(HERE) == []


@pytest.mark.skipif(ipykernel.version_info < (7,), reason="an older kernel reads no message while a cell runs")
def test_with_no_stop_a_background_run_writes_while_a_cell_waits_for_it(kernel):
    kernel.run(f"{IN_BACKGROUND}zoe")
    kernel.run("Path('go').touch()\nwhile a.status == 'running': pass\nassert a.text == 'Posted'")
    assert sent(HERE) == ["zoe"]


def test_of_the_clicks_that_wait_for_a_busy_kernel_the_first_counts_once(kernel):
    cell = kernel.run(ASK, fails=True)
    buttons = [kernel.find(description=label)[0] for label in ("Approve", "Approve", "Deny")]
    keep_busy(kernel)
    clicks = [kernel.send(button, CLICK) for button in buttons]
    Path("free").touch()
    kernel.finish(clicks[-1])
    assert 'send(to="bob") waiting' in cell.text
    assert sent(HERE) == ["ada"]


@pytest.mark.parametrize("second", ["print('no agent any more')", "%%agent --no-such-flag\nHi", "deleted"])
def test_a_background_run_stops_when_its_cell_no_longer_shows_it(kernel, second):
    kernel.run(f"{IN_BACKGROUND}zoe", cell_id="one")
    kernel.until(Path("at-go").exists)
    where = {"cell_id": "two", "deleted": ["one"]} if second == "deleted" else {"cell_id": "one"}
    assert "Stopped run" in kernel.finish(kernel.start(second, **where)).printed
    Path("go").touch()
    assert kernel.value("a.status") == "interrupted"
    assert sent(HERE) == []


def test_an_edit_that_waits_in_the_queue_already_keeps_the_old_run_from_writing(kernel):
    kernel.run(f"{IN_BACKGROUND}old", cell_id="one")
    kernel.until(Path("at-go").exists)
    keep_busy(kernel)
    edited = kernel.start(f"{IN_BACKGROUND}new", cell_id="one")
    Path("go").touch()
    kernel.until(lambda: "Holding" in kernel.live or sent(HERE))
    Path("free").touch()
    kernel.until(lambda: "Posted" in edited.text)
    assert sent(HERE) == ["new"]


def test_the_card_of_a_failed_write_follows_its_retry(kernel):
    kernel.run(
        """
from nbfallback import ToolError
def post(to: str):
    if not Path("up").exists():
        raise ToolError("The server is down")
    return note(to)
once = simulate(call("post", to="ada"), "It was {result}")
"""
    )
    cell = kernel.run("%%agent once --tools post:write -o a\nGo")
    assert "write failed" in cell.text
    assert "how it stood on" in cell.text
    kernel.run("Path('up').touch(); first = a; Journal()[a.id].retry()")
    assert "It was delivered" in cell.text
    assert kernel.value("a.text, len(first.failed_calls)") == ("It was delivered", 1)


def test_an_unchanged_background_cell_attaches_unless_its_data_has_changed(kernel):
    kernel.run("who = 'yan'")
    kernel.run(IN_BACKGROUND + "{who}", cell_id="one")
    kernel.run("who = 'zoe'")
    assert "Stopped run" in kernel.run(IN_BACKGROUND + "{who}", cell_id="one").printed
    earlier = kernel.run(IN_BACKGROUND + "{who}", cell_id="one")
    other = kernel.run(IN_BACKGROUND + "{who}", cell_id="two")
    Path("go").touch()
    kernel.until(lambda: "Posted" in other.text)
    assert earlier.printed == other.printed == ""
    assert "Moved" in earlier.text
    assert sent(HERE) == ["zoe"]
    assert Journal().claims(kernel.value("a.id")).epoch.tolist() == [1]


def test_advice_names_the_variable_that_holds_the_run_or_else_its_id(kernel):
    kernel.run("run = Agent('sim/ok').run('Another')")
    cell = kernel.run("%%agent twice --tools send --run mail --journal other.db -o a\nGo", fails=True)
    assert "a.approve()" in cell.text
    kernel.run("b, a = a, run")
    assert "b.approve()" in cell.text
    assert "b.approve()" in kernel.run("Journal('other.db')['mail']").text
    assert "%agent resume mail --approve" in kernel.run("b.text", fails=True).traceback
    kernel.run("del b")
    assert "%agent resume mail --approve" in cell.text
    kernel.run("%agent resume mail --approve", fails=True)
    assert sent(HERE) == ["ada"]


def test_code_gets_one_cell_however_its_run_is_approved(kernel):
    kernel.run("coder = simulate(call('send', to='{prompt}'), 'Use:\\n```python\\nx = 1\\n```')")

    def inserted(code):
        reply = kernel.reply(kernel.finish(kernel.start(code)).id)
        return [payload["text"] for payload in reply.get("payload", [])]

    cell = "%%agent coder --tools send -f code -o a\n"
    assert inserted(cell + "One") == []
    assert inserted("a.approve()") == ["x = 1"]
    assert inserted(cell + "One") == []
    inserted(cell + "Two")
    kernel.click("Approve")
    assert [inserted(code) for code in ("pass", cell + "Two", cell + "Two")] == [[], ["x = 1"], []]


def test_a_wait_is_shown_with_its_reason_and_counts_down(kernel):
    kernel.run("slow = simulate(fail('429', retry_after=30), name='busy')")
    kernel.run("%%agent slow --background\nHi")
    kernel.until(lambda: "after 429 rate limit from sim/busy" in kernel.live)
    first = kernel.live.partition(" s left")[0][-2:]
    kernel.until(lambda: " s left" in kernel.live and f"{first} s left" not in kernel.live)
    kernel.run("%%agent sim/ok --rpm 1\nOne")
    kernel.run("%%agent sim/ok --rpm 1 --background\nTwo")
    kernel.until(lambda: re.search(r"for sim/ok: [^<]+ · \d+ s left", kernel.live))


def test_a_batch_says_what_its_rows_wait_for_and_its_saved_output_is_dated(kernel):
    kernel.run("rows = [{'n': n} for n in range(3)]")
    cell = kernel.start("%%agent sim/ok --rpm 1 --each rows\n{n}")
    kernel.until(lambda: re.search(r"Waiting for sim/ok: [^<]*\d+ s", kernel.live))
    kernel.until(lambda: re.search(r"On \d{4}-.* this batch had not finished", cell.text))
    kernel.interrupt()
    assert "This is how it stood on" in kernel.finish(cell).text
