import os
import re
import time
from contextlib import suppress
from html.parser import HTMLParser

import pandas as pd
import pytest

from nbfallback import Agent, Journal, RunPausedError, tool, with_model_fallback
from nbfallback.notebook.inspector import TABLES
from nbfallback.notebook.inspector.run_pane import CONVERSATION, FORK, RECORDS
from nbfallback.notebook.inspector.state import InspectorState
from nbfallback.notebook.inspector.widget import SUMMARY, Inspector
from nbfallback.notebook.playground import Playground
from nbfallback.simulator import call, simulate
from nbfallback.store.filters import RunFilter
from tests.notebook.test_card import Inert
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
        return "".join(each.value for each in self.visible(self.inspector.root) if "HTML" in type(each).__name__)

    @property
    def listed(self):
        """The text of each entry in the list."""
        entries = [
            each for each in self.visible(self.inspector.root) if "nbf-entry" in each.get_state()["_dom_classes"]
        ]
        return [" ".join(Inert(each.children[0].value).text.split()) for each in entries]

    @property
    def body(self):
        """The HTML under the open run's tabs."""
        return self.find(_model_name="HTMLMathModel").value

    def choose(self, menu, label):
        dropdown = self.find(tooltip=menu)
        dropdown.index = next(at for at, (text, _) in enumerate(dropdown.options) if text.startswith(label))

    def search(self, text):
        self.find(placeholder="Search, then press Enter").value = text

    def refresh(self):
        for refresh in self.inspector.refreshes():
            refresh.work()


def wait_until_enabled(button):
    while button.disabled:
        time.sleep(0.01)
    return button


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
        scope = [] if table in ("batches", "summary", "outcomes") else ["compare"]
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
        "--tried sim/bakup --journal kept.db": "Did you mean 'sim/backup'",
        "--batch reviews --journal kept.db": "No batch has",
        "--since yesterday": "is not a time",
        "--related-to compaer --journal kept.db": "Did you mean 'compare'",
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
    wait_until_enabled(shown.find(description="Fork: ask step 1 again")).click()
    fork = journal.runs().iloc[-1]
    assert fork["origin"] == "city-0"
    assert fork["status"] == "done"
    assert fork["model"] == "sim/echo"
    assert "2 of 3 parts differ" in shown.html


def test_a_double_click_makes_one_fork(page):
    journal = journals.fill("j.db")
    shown = page(journal, "city-0")
    shown.tab(FORK)
    fork = shown.find(description="Fork: ask step 1 again")
    fork.click()
    fork.click()
    assert journal.count() == 14
    assert shown.find(description="Fork: ask step 1 again").disabled


def test_a_fork_that_could_not_run_is_refused_before_anything_is_written(page, unused_url, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", unused_url)
    journals.fill("j.db").export("runs.jsonl")
    journal = Journal("elsewhere.db")
    journal.import_("runs.jsonl")
    for run_id, model, reason in [("compare", "", "a journal holds no code"), ("city-0", "anthropic/any", "API_KEY")]:
        shown = page(journal, run_id)
        shown.tab(FORK)
        shown.find(placeholder="Another model, such as sim/ok (optional)").value = model
        shown.find(description=f"Fork: ask step {shown.inspector.state.step} again").click()
        assert reason in shown.html
    assert journal.count() == 13


def test_a_fork_can_be_given_an_alias(shell, page):
    shell.run("%agent alias cheap sim/echo")
    shown = page(journals.fill("j.db"), "city-0")
    shown.tab(FORK)
    shown.find(placeholder="Another model, such as sim/ok (optional)").value = "cheap"
    shown.find(description="Fork: ask step 1 again").click()
    assert "by sim/echo" in shown.html


def test_it_notices_that_a_worker_has_died(page):
    with Playground(pace=0) as board:
        board.run(hold_at=2)
        shown = page(board.journal)
        assert "running" in shown.listed[0]
        board.crash()
        shown.refresh()
        assert "interrupted" in shown.listed[0]
        assert "Running" not in shown.html


def test_the_pane_follows_the_list_and_a_click_answers_the_run_that_it_was_on(page):
    journals.sent.clear()
    journal = journals.fill_paused("j.db", "zoe", "yan")
    shown = page(journal, "yan")
    shown.search("zoe")
    assert "yan" not in shown.html
    wait_until_enabled(shown.find(description="Approve")).click()
    assert journals.sent == ["zoe"]
    shown.search("nobody")
    assert "Change the filters" in shown.html
    assert journal["yan"].status == "paused"


def test_a_row_opens_its_own_run_after_the_list_has_moved_and_stays_listed(page):
    journal = journals.fill("j.db")
    shown = page(journal)
    last = shown.find(description="Open run city-3")
    Agent("sim/ok", journal=journal).run("One more")
    shown.refresh()
    assert not any("city-3" in entry for entry in shown.listed)
    last.click()
    assert "%journal messages city-3" in shown.html
    assert "city-3" in shown.listed[0]


def test_an_approval_after_the_data_has_changed_moves_to_the_branch(page):
    journal, price = Journal("j.db"), [10]

    def look() -> int:
        return price[0]

    def reply(request):
        return call(journals.send_report, to=f"team-{price[0]}")

    agent = Agent(
        simulate(call("look"), reply, "Sent."), tools=[tool(look, effect="read"), journals.send_report], journal=journal
    )
    with suppress(RunPausedError):
        agent.run("Report the price.")
    shown, [first] = page(journal), journal.runs()["run_id"]
    price[0] = 11
    shown.find(description="Approve").click()
    assert f"Run {first} was open here" in shown.html
    assert "look gave a new result" in shown.html
    assert "team-11" in shown.html
    assert ["Stale" in entry and "replaced" in entry for entry in shown.listed] == [True, False]
    assert "↳ branch" in shown.listed[1]
    shown.find(description=f"Open run {first}").click()
    assert "It waits for nothing now" in shown.html
    assert not [each for each in shown.visible(shown.inspector.root) if getattr(each, "description", "") == "Approve"]


def test_relatives_are_listed_under_their_origin_and_a_conversation_is_whole(page):
    agent = Agent("sim/echo", journal="j.db")
    first = agent.run("The first question")
    journal = journals.fill("j.db")
    second = agent.run("The second question", after=first)
    first.fork(1)
    shown = page(journal, second.id)
    assert [entry.partition("answered")[0] for entry in shown.listed[:3]] == [
        "✓ The first question",
        "✓ ↳ follow-up The second question",
        "✓ ↳ fork The first question",
    ]
    assert "The first question" in shown.body
    shown.find(description="List it with its 2 related runs").click()
    assert len(shown.listed) == 3
    shown.find(description="Clear filters").click()
    assert "1–10 of 16" in shown.html


def test_a_batchs_rows_are_told_apart_and_each_menu_filters(page):
    journal = journals.fill("j.db")
    rows = pd.DataFrame({"dish": ["Cold soup", "Cold tea"], "stars": [2, 5]})
    Agent("sim/ok", journal=journal).map(rows, f"{'Follow the rules. ' * 30}Dish: {{dish}}\nIt was given {{stars}}")
    shown = page(journal)
    assert shown.listed[0].startswith("Batch Follow the rules.")
    assert sorted(entry.partition("answered")[0] for entry in shown.listed[1:3]) == ["✓ soup · 2", "✓ tea · 5"]
    for menu, label, position in [
        ("Batch", "Follow the rules", "1–2 of 2"),
        ("Batch", "Not in a batch", "1–10 of 13"),
        ("Model", "Answered by sim/primary", "1–5 of 5"),
        ("Model", "Tried sim/401", "1–1 of 1"),
        ("Time", "Over 30 days ago", "No run matches"),
        ("Time", "Last hour", "1–1 of 1"),
    ]:
        shown.choose(menu, label)
        assert position in shown.html
    assert "%journal runs --tried=sim/401 --batch=none --since=1h" in shown.html


def test_a_snapshot_is_dated_and_names_its_filters(shell):
    journals.fill("kept.db")
    shown = shell.run("%journal --journal kept.db --model sim/401 --search '100% of'")
    for saved in (shown, Inert(shell.html).text):
        assert "Filtered by --search='100% of' --tried=sim/401" in saved
        assert "Summarise 100%" in saved
        assert f"This is how it stood on {time.strftime('%Y-')}" in saved


def test_a_write_in_doubt_is_paused_and_its_supplied_result_says_so(page):
    journals.fill_in_doubt("j.db")
    shown = page(Journal("j.db"))
    shown.choose("Status", "Paused")
    assert "paused" in shown.listed[0]
    shown.find(placeholder="What it returned").value = "done by phone"
    shown.find(description="Supply result").click()
    assert "charge supplied by you → done by phone" in Inert(shown.body).text


def test_a_reply_that_a_cascade_passed_over_says_so(page):
    models = [simulate("many", "lots", "heaps", name="cheap"), simulate('{"value": 3}', name="strong")]
    Agent(with_model_fallback(models, fall_back_on=["invalid_output"]), output=int, journal="j.db").run("How many?")
    assert "sim/cheap was passed over" in page(Journal("j.db")).body


def test_a_comparison_shows_differences_however_far_in_they_are(page):
    journal, filler = Journal("j.db"), "".join(f"Sentence {number} is the same. " for number in range(900))
    for name, start, end in [("a", "Tea", "cheap"), ("b", "Cake", "dear")]:
        agent = Agent(simulate(f"{start}. {filler}It is {end}", name="m"), journal=journal)
        agent.run("And then?", after=agent.run(f"About {start}"), run_id=name)
    shown = page(journal, "a")
    shown.tab(FORK)
    shown.find(description="Compare with").value = "b"
    marked = re.findall('border-radius:2px">([^<]*)<', shown.html)
    assert marked == ["Tea", "Cake", *["Tea", "cheap", "Cake", "dear"] * 2]
    assert "3 of 5 parts differ" in shown.html
    assert len(shown.html) < 60_000


def test_the_summary_shows_stalls(page):
    Agent(with_model_fallback(["sim/stall", "sim/ok"], hedge_after=0.05), journal="j.db").run("Hi")
    shown = page(Journal("j.db"))
    shown.tab(SUMMARY)
    assert "1 × stalled" in shown.html
    assert "Time to the first token" in shown.html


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
    Agent("sim/echo").run("Written elsewhere", run_id="news")
    kernel.until(lambda: "Written elsewhere" in kernel.live and "Written elsewhere" in first.html)
    opened = len(kernel.widgets)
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
