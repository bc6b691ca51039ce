"""The inspector in JupyterLab and Notebook 7."""

import re
import threading

import nbformat
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from nbfallback import Agent, Journal, tool
from nbfallback.simulator import call, simulate
from tests.support import journals
from tests.support.lab import any_lab, lab, lab_server  # noqa: F401
from tests.support.postgres import PASSWORD

# ruff: noqa: F811


def open_inspector(lab, where):
    lab.open("%load_ext nbfallback", f"%journal --journal {where}").run(0)
    return lab.run(1).locator(".nbf-panel")


def press(desk, name):
    desk.get_by_role("button", name=name, exact=True).click()


def expect_listed(desk, *run_ids):
    expect(desk.locator(".nbf-entry:visible button")).to_have_text([f"Open run {each}" for each in run_ids])


def test_each_control_works_on_postgres_and_no_password_shows(lab, postgres_url):
    journal = journals.fill(postgres_url)
    lab.open(f"%load_ext nbfallback\n%config AgentMagics.journal = {postgres_url!r}", "%journal").run(0)
    desk = lab.run(1).locator(".nbf-panel")
    main, status, model = desk.locator(".nbf-main"), desk.locator("select").nth(0), desk.locator("select").nth(1)
    expect(desk).to_contain_text("1–10 of 13")
    expect(lab.output(1).locator(".nbf-snapshot")).to_be_hidden()

    press(desk, "Older")
    expect_listed(desk, "compare", "city-2", "city-1", "city-0")  # The run that is open stays in the list.
    press(desk, "Newer")
    expect(desk).to_contain_text("1–10 of 13")
    status.select_option(label="Failed")
    expect_listed(desk, "broken")
    status.select_option(index=0)
    model.select_option(label="Answered by sim/primary")
    expect_listed(desk, "report", "city-7", "city-5", "city-2", "city-0")
    model.select_option(label="Tried sim/401")
    expect_listed(desk, "broken")
    expect(main).to_contain_text("Summarise 100%")
    model.select_option(index=0)
    search = desk.get_by_placeholder("Search")
    search.fill("ålesund")
    search.press("Enter")
    expect_listed(desk, "city-2")
    press(desk, "Clear filters")
    expect(search).to_have_value("")
    expect(desk).to_contain_text("1–10 of 13")

    expect(main).to_contain_text("Bergen is dearer")
    desk.locator(".nbf-step .noUi-handle").press("ArrowLeft")
    expect(main).not_to_contain_text("Bergen is dearer")
    press(desk, "Records")
    expect(main.locator("tr", has_text="cfg:model")).to_contain_text("pin: sim/backup")
    expect(main).to_contain_text("Claim, epoch 1")

    press(desk, "Open run city-5")
    press(desk, "Fork and compare")
    desk.get_by_placeholder("Another model").fill("sim/echo")
    press(desk, "Fork: ask step 1 again")
    expect(main).to_contain_text("Answered by sim/echo")
    expect(main).to_contain_text("Kyoto is lovely.")
    main.locator("select").select_option(label="city-9: Describe Perth in a sentence.")
    expect(main).to_contain_text("Perth is rainy.")

    press(desk, "Open run report")
    press(desk, "Approve")
    expect(main).to_contain_text("Approved, and not run yet")
    assert [each.decision for each in journal["report"].tool_calls[0].decisions] == ["approve"]

    press(desk, "Summary")
    expect(desk).to_contain_text("5 × rate limit")
    press(desk, "Close")
    expect(lab.output(1).locator(".nbf-snapshot")).to_be_visible()
    expect(desk).to_have_count(0)
    assert PASSWORD not in str(lab.save().cells[1]) + lab.output(1).inner_html()


def test_it_follows_a_run_that_another_process_is_writing(lab):
    where, go = lab.folder / "j.db", threading.Event()
    journals.fill(where)
    desk = open_inspector(lab, where)

    def wait() -> bool:
        return go.wait(120)

    agent = Agent(simulate(call("wait"), "Worth the wait."), tools=[tool(wait, effect="read")], journal=where)
    worker = threading.Thread(target=agent.run, args=["Take your time."])
    worker.start()
    try:
        expect(desk).to_contain_text("Running on sim/scripted")
        press(desk, "Records")
        expect(desk).to_contain_text("held by process")
    finally:
        go.set()
        worker.join()
    expect(desk).to_contain_text("Worth the wait.")
    lab.run(1)
    expect(lab.page.locator(".nbf-panel")).to_have_count(1)


SETUP = """%load_ext nbfallback
import pathlib, threading, time
from nbfallback import Agent, Journal, RunPausedError, tool
from nbfallback.simulator import call, simulate
sent, stock = [], [1]

@tool(effect="read")
def look():
    return stock[0]

@tool(effect="write", approval=True)
def send(to: str):
    assert threading.current_thread() is threading.main_thread()
    sent.append(to)

for name in ("xia", "zoe", "yan"):
    model = simulate(call("look"), lambda _, name=name: call("send", to=name * stock[0]), f"Sent to {name}.")
    try:
        Agent(model, tools=[look, send]).run(f"{'Be polite. ' * 40}Write to {name}.")
    except RunPausedError:
        pass
"""
BUSY = """print("busy")
while not pathlib.Path("go").exists():
    time.sleep(0.05)
"""
SEARCH_AND_DOUBLE_CLICK = """desk => {
    const search = desk.querySelector("input[type=text]"), approve = desk.querySelector("button[title^=Approve]");
    search.value = "write to yan";
    search.dispatchEvent(new Event("change", {bubbles: true}));
    approve.click();
    approve.click();
}"""


def search_for(desk, text):
    desk.get_by_placeholder("Search").fill(text)
    desk.get_by_placeholder("Search").press("Enter")


def test_a_click_acts_once_on_what_was_shown(any_lab):
    lab = any_lab.open(SETUP, "%journal", BUSY, "stock[0] = 2", "sent")
    lab.run(0)
    desk, journal = lab.run(1).locator(".nbf-panel"), Journal(lab.folder / ".nbfallback" / "journal.db")
    main = desk.locator(".nbf-main")
    expect(main).to_contain_text('"to": "yan"')
    search_for(desk, "write to xia")  # With subshells, the next search is handled in one, and so are its buttons.
    expect(main).to_contain_text('"to": "xia"')
    search_for(desk, "write to zoe")
    expect(main).to_contain_text('"to": "zoe"')

    # The click comes before the page has heard the result of the new search, so zoe's run is what the user saw.
    expect(lab.button(desk, "Approve")).to_be_enabled()
    expect(lab.start(2)).to_contain_text("busy")
    desk.evaluate(SEARCH_AND_DOUBLE_CLICK)
    (lab.folder / "go").touch()
    expect(main).to_contain_text('"to": "yan"')
    while not journal.count(search="Sent to zoe"):  # A click from a subshell is not queued in turn with the cells.
        lab.page.wait_for_timeout(50)
    expect(lab.run(4)).to_contain_text("['zoe']")

    lab.run(3)
    press(desk, "Approve")
    expect(main).to_contain_text('"to": "yanyan"')
    expect(main).to_contain_text("look gave a new result")
    expect(desk.locator(".nbf-entry")).to_contain_text(["Stale", "↳ branch"])
    lab.button(desk, "Deny").dblclick()
    expect(main).to_contain_text("Answered")
    expect(lab.run(4)).to_contain_text("['zoe']")

    press(desk, "Fork and compare")
    lab.button(desk, "Fork: ask step 3 again").dblclick(delay=100)
    expect(main).to_contain_text("0 of")
    expect(lab.button(desk, "Fork: ask step 3 again")).to_be_enabled()
    lab.run(4)
    assert journal.count() == 5


def test_it_follows_the_journal_after_a_reload_and_what_is_saved_stays_true(any_lab):
    journal = journals.fill_paused(any_lab.folder / "j.db", "zoe")
    lab = any_lab.open("%load_ext nbfallback", "%journal --journal j.db --search zoe")
    lab.run(0)
    expect(lab.run(1).locator(".nbf-panel .nbf-main")).to_contain_text("needs your approval")
    lab.save()
    desk = lab.reload().output(1).locator(".nbf-panel")
    expect(lab.button(desk, "Approve")).to_be_visible()
    journal["zoe"].approve()
    expect(desk).to_contain_text("Sent to zoe.")
    expect(lab.button(desk, "Approve")).to_have_count(0)
    press(desk, "Close")
    expect(lab.output(1)).to_contain_text("Snapshot", use_inner_text=True)
    expect(lab.output(1)).to_contain_text("Sent to zoe.", use_inner_text=True)
    expect(lab.output(1)).not_to_contain_text("needs your approval", use_inner_text=True)

    lab.save()
    lab.restart()
    saved = lab.reload().output(1)
    expect(saved).to_contain_text(re.compile(r"how it stood on \d{4}-.*Run the cell again"), use_inner_text=True)
    expect(saved).to_contain_text("Filtered by --search=zoe", use_inner_text=True)
    expect(saved).not_to_contain_text("widget", use_inner_text=True)


def test_outside_text_is_inert_live_and_in_the_saved_snapshot(lab):
    journals.fill_hostile(lab.folder / "j.db", lab.server.url)
    requested = []
    lab.page.on("request", lambda request: requested.append(request.url))
    desk = open_inspector(lab, "j.db")
    for at, status in enumerate(["Paused", "Answered"]):
        desk.locator(".nbf-entry button").nth(at).click()
        expect(desk.locator(".nbf-main")).to_contain_text(status)
        for tab, sign in [("Records", "Claim"), ("Fork and compare", "attempts"), ("Conversation", "$5 and $10")]:
            press(desk, tab)
            expect(desk.locator(".nbf-main")).to_contain_text(sign, use_inner_text=True)
            expect(desk.locator("img, script, mjx-container")).to_have_count(0)
    press(desk, "Summary")
    expect(desk).to_contain_text("Wins and failures")
    expect(lab.output(1).locator(".nbf-snapshot")).to_contain_text("Answered")
    assert lab.page.evaluate("window.owned") is None

    saved = lab.save()
    exported, _ = HTMLExporter().from_notebook_node(saved)
    assert "Wins and failures" in exported
    assert not re.search(r"<script>window.owned|<img[^>]*lure\.png", exported)
    saved.metadata["title"] = "changed, so that it is no longer trusted"
    nbformat.write(saved, lab.folder / "untrusted.ipynb")
    for name in ("test.ipynb", "untrusted.ipynb"):
        for session in lab.server.api("GET", "sessions").json():
            lab.server.api("DELETE", f"sessions/{session['id']}")
        output = lab.open(name=name, kernel=False).output(1)
        expect(output.locator(".nbf-snapshot")).to_be_visible()
        expect(output).to_contain_text("<script>window.owned=1</script>")
        expect(output).not_to_contain_text("widget", use_inner_text=True)
        expect(output.locator("img, script, mjx-container")).to_have_count(0)
        assert lab.page.evaluate("window.owned") is None
    assert requested
    assert not [url for url in requested if "lure" in url]
    assert not lab.outside_requests
