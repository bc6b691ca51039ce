"""The outage board's whole story, played with a pointer in JupyterLab."""

import re

import psutil
from playwright.sync_api import expect

from tests.support.lab import lab, lab_server  # noqa: F401


def test_outage_fallback_refusal_crash_heal_and_resume_on_the_pin(lab):  # noqa: F811
    lab.open("%load_ext nbfallback", "%agent playground").run(0)
    board = lab.run(1).locator(".nbf-panel")
    primary, backup = board.locator(".nbf-candidate").nth(0), board.locator(".nbf-candidate").nth(1)

    def press(name):
        board.get_by_role("button", name=name, exact=True).click()

    expect(board).to_contain_text("Set sim/primary to “429 rate limit”")
    primary.locator("select").select_option(index=1)
    backup.locator(".noUi-handle").press("ArrowRight")
    expect(backup).to_contain_text("0.5")
    press("Run")
    expect(backup).to_contain_text("streaming")
    expect(board).to_contain_text("fell back to sim/backup")
    expect(board.locator("tr", has_text="cfg:model")).to_contain_text("pin: sim/backup")
    pid = int(re.search(r"held by process (\d+)", board.inner_text())[1])

    press("Start a second worker")
    expect(board).to_contain_text("Worker 2 was refused with RunBusyError")
    assert psutil.pid_exists(pid)
    press("Crash")
    expect(board).to_contain_text(f"dead process {pid}")
    assert not psutil.pid_exists(pid)

    press("Heal")
    expect(primary.locator("select")).to_have_value("fine")
    press("Resume")
    expect(board).to_contain_text("Worker 3 found Worker 1 dead")
    expect(board).to_contain_text("although sim/primary is fine: the pin holds")
    expect(board).to_contain_text("Worker 3 finished the run")
    expect(primary.locator(".nbf-traffic")).to_have_text("1 request")
    expect(board).to_contain_text("4 of 6")
    assert board.inner_text().count("ran look_up_order") == 1

    press("Close")
    expect(lab.output(1).locator(".nbf-snapshot")).to_be_visible()
    assert "the pin holds" in lab.save().cells[1].outputs[-1].data["text/plain"]
