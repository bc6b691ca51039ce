"""The inspector in JupyterLab."""

import re
import threading

import nbformat
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from nbfallback import Agent, tool
from nbfallback.simulator import call, simulate
from tests.support import journals
from tests.support.lab import lab, lab_server  # noqa: F401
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
    expect_listed(desk, "city-2", "city-1", "city-0")
    press(desk, "Newer")
    expect(desk).to_contain_text("1–10 of 13")
    status.select_option(label="Failed")
    expect_listed(desk, "broken")
    status.select_option(index=0)
    model.select_option(label="sim/primary")
    expect_listed(desk, "report", "city-7", "city-5", "city-2", "city-0")
    search = desk.get_by_placeholder("Search")
    search.fill("ålesund")
    search.press("Enter")
    expect_listed(desk, "city-2")
    search.fill("")
    search.press("Enter")
    model.select_option(index=0)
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
    expect(main).to_contain_text("run its cell again")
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
