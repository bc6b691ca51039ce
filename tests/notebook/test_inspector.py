import os
from html.parser import HTMLParser

import pandas as pd
import pytest

from nbfallback import Agent, Journal
from nbfallback.notebook.inspector import TABLES
from nbfallback.notebook.inspector.state import InspectorState
from nbfallback.notebook.inspector.widget import CONVERSATION, FORK, RECORDS, SUMMARY, Inspector
from nbfallback.simulator import simulate
from nbfallback.store.filters import RunFilter
from tests.support import journals


class Page:
    """An inspector's widgets, with no front end."""

    def __init__(self, journal, run_id=None):
        self.inspector = Inspector(InspectorState(journal, RunFilter(), run_id))

    def visible(self, widget):
        if "nbf-off" not in widget.get_state()["_dom_classes"]:
            yield widget
            for child in getattr(widget, "children", ()):
                yield from self.visible(child)

    def find(self, **state):
        shown = self.visible(self.inspector.root)
        return next(each for each in shown if all(getattr(each, key, None) == state[key] for key in state))

    def tab(self, name):
        shown = self.visible(self.inspector.root)
        next(each for each in shown if name in getattr(each, "options", ())).value = name

    @property
    def html(self):
        return "".join(each.value for each in self.visible(self.inspector.root) if type(each).__name__ == "HTML")


@pytest.fixture
def page():
    pages = []

    def open_page(*arguments):
        pages.append(Page(*arguments))
        return pages[-1]

    yield open_page
    for each in pages:
        each.inspector.close()


def test_each_table_is_the_journals_own(shell):
    journal = journals.fill(None)
    for table in TABLES:
        scope = [] if table in ("summary", "outcomes") else ["compare"]
        shell.run(f"table = %journal {table} {' '.join(scope)}")
        pd.testing.assert_frame_equal(shell["table"], getattr(journal, table)(*scope))
    shell.variables["answer"] = journal["broken"]
    shell.run("table = %journal attempts answer")
    assert list(shell["table"]["http_status"]) == [401]
    shell.run("table = %journal runs --status done --model sim/backup --search 'in a sentence' --limit 2")
    assert list(shell["table"]["run_id"]) == ["city-8", "city-9"]


def test_another_journal_is_named_by_path_or_variable(shell):
    shell.variables["kept"] = journals.fill("kept.db")
    for name in ("kept.db", "kept"):
        assert "13 runs" in shell.run(f"%journal compare --journal {name}")
        assert "Bergen" in shell.text
        assert f"%journal messages compare --journal {name}" in shell.html
    assert "No runs yet" in shell.run("%journal")
    assert not os.path.exists(".nbfallback")


def test_the_snapshot_is_the_same_for_nbval_each_time(shell):
    shown = []
    for where in ("first.db", "second.db"):
        shell.variables["kept"] = journals.fill(where)
        shown.append(journals.as_nbval_sees(shell.run("%journal --journal kept") + shell.html))
    assert shown[0] == shown[1]
    assert "cfg:model" in shown[0]


def test_a_mistake_gets_the_nearest_spelling_and_writes_nothing(shell):
    journals.fill("kept.db")
    before = sorted(os.listdir())
    for line, message in {
        "atempts": "Did you mean 'attempts'",
        "recrods compare": "Did you mean 'records'",
        "runs --journal kpet.db": "Did you mean 'kept.db'",
        "--jounral kept.db": "Did you mean '--journal'",
        "compaer --journal kept.db": "Did you mean 'compare'",
        "records compaer --journal kept.db": "Did you mean 'compare'",
        "--status faild": "Did you mean 'failed'",
        "runs --model sim/bakup --journal kept.db": "Did you mean 'sim/backup'",
        "messages": "Name the run",
        "attempts --status done": "goes with `%journal runs`",
        "runs 'open": "open quote",
    }.items():
        assert message in str(shell.fail(f"%journal {line}")), line
    assert sorted(os.listdir()) == before


def test_the_slider_goes_back_through_the_conversation_and_the_records(page):
    shown = page(journals.fill("j.db"), "compare")
    assert "is dearer, at" in shown.html
    shown.find(description="Step").value = 1
    assert "is dearer, at" not in shown.html
    shown.tab(RECORDS)
    assert "step:1:call:0:result" in shown.html
    assert "step:2" not in shown.html


def test_a_decision_continues_the_run_and_a_second_click_does_nothing(page):
    journal = journals.fill("j.db")
    journals.sent.clear()
    shown = page(journal, "report")
    approve = shown.find(description="Approve")
    approve.click()
    approve.click()
    assert journals.sent == ["team@example.org"]
    assert "The report is sent." in shown.html


def test_a_fork_opens_beside_its_origin_and_a_mistyped_model_writes_nothing(page):
    journal = journals.fill("j.db")
    shown = page(journal, "city-0")
    shown.tab(FORK)
    model = shown.find(placeholder="Another model, such as sim/ok (optional)")
    model.value = "sim/ecko"
    shown.find(description="Fork: ask step 1 again").click()
    assert "sim/echo" in shown.html
    assert journal.count() == 13
    model.value = "sim/echo"
    shown.find(description="Fork: ask step 1 again").click()
    fork = journal.runs().iloc[-1]
    assert fork["origin"] == "city-0"
    assert fork["status"] == "done"
    assert fork["model"] == "sim/echo"
    assert "2 of 3 parts differ" in shown.html


def test_text_from_outside_makes_no_element(page):
    journals.fill_hostile("j.db")
    shown = page(Journal("j.db"))
    seen = []
    for run_id in Journal("j.db").runs()["run_id"]:
        shown.find(description=f"Open run {run_id}").click()
        for tab in (CONVERSATION, RECORDS, FORK):
            shown.tab(tab)
            seen.append(shown.html)
        shown.find(description="Compare with").index = 1
        seen += [shown.html, shown.inspector.snapshot()["text/html"]]
    shown.tab(SUMMARY)
    parser = HTMLParser()
    names = set()
    parser.handle_starttag = lambda tag, attributes: names.update([tag, *dict(attributes)])
    for html in [*seen, shown.html]:
        assert "&lt;script&gt;" in html
        parser.feed(html)
    assert "div" in names
    assert not names & {"script", "img", "src", "onerror"}


@pytest.mark.parametrize("interactive", [True, False])
def test_what_is_saved_holds_only_this_kernels_runs_unless_the_user_names_more(kernel, interactive):
    Agent("sim/echo").run("Asked here and there")
    kernel.run("%%agent sim/echo\nAsked here and there")
    kernel.run("%%agent sim/echo\nAsked here")
    Agent(simulate("A private answer", name="private")).run("A private prompt", run_id="theirs")
    cell = kernel.run("%journal", interactive=interactive)
    if interactive:
        kernel.until(lambda: "A private prompt" in kernel.live)
        kernel.click("Open run theirs")
        kernel.click("Close")
    for saved in (cell.html, cell.text):
        assert "private" not in saved
        assert "theirs" not in saved
        assert "Asked here and there" in saved
    assert "2 from this kernel" in cell.html
    assert "A private prompt" in kernel.run("%journal theirs", interactive=False).html


def test_it_follows_another_process_and_nothing_piles_up(kernel):
    threads = "[each.name for each in __import__('threading').enumerate()].count('nbfallback-refresh')"
    Agent("sim/echo").run("So that there is a journal to name", run_id="old")
    line = "%journal --journal .nbfallback/journal.db"
    first = kernel.run(line)
    opened = len(kernel.widgets)
    Agent("sim/echo").run("Written elsewhere", run_id="news")
    kernel.until(lambda: "Written elsewhere" in kernel.live and "Written elsewhere" in first.html)
    for _ in range(3):
        last = kernel.run(line)
    assert kernel.value(threads) == 1
    assert len(kernel.widgets) == opened
    Journal().delete(["old", "news"])
    kernel.until(lambda: "Written elsewhere" not in kernel.live)
    kernel.click("Close")
    assert kernel.value(threads) == 0
    assert kernel.widgets == {}
    assert "No runs yet" in last.html
    assert "Written elsewhere" in first.html


def test_a_fifth_inspector_closes_the_oldest(kernel):
    for number in range(5):
        Agent("sim/echo").run("Hi", run_id=f"run-{number}")
    for number in range(5):
        kernel.run(f"%journal run-{number}")
    still_open = [number for number in range(5) if f"%journal messages run-{number}" in kernel.live]
    assert still_open == [1, 2, 3, 4]
