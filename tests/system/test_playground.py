"""The outage board's whole story, played with a pointer in JupyterLab and Notebook 7."""

import re
from contextlib import closing

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.lab import Lab, lab, lab_server  # noqa: F401

# ruff: noqa: F811


def test_outage_fallback_refusal_crash_heal_and_resume_on_the_pin(lab):
    lab.open("%load_ext nbfallback", "%agent playground --pace 0.01").run(0)
    board = lab.run(1).locator(".nbf-panel")
    primary, backup = board.locator(".nbf-candidate").nth(0), board.locator(".nbf-candidate").nth(1)

    def press(name):
        board.get_by_role("button", name=name, exact=True).click()

    expect(board).to_contain_text("Set sim/primary to “429 rate limit”")
    primary.locator("select").select_option(index=1)
    backup.locator(".noUi-handle").press("ArrowRight")
    expect(backup).to_contain_text("0.5")
    press("Step")
    expect(board).to_contain_text("fell back to sim/backup")
    expect(board.locator("tr", has_text="cfg:model")).to_contain_text("pin: sim/backup")
    expect(board).to_contain_text("keeps its claim")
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
    expect(board).to_contain_text("4 of 6 seen")
    assert board.inner_text().count("ran look_up_order") == 1

    press("Close")
    expect(lab.output(1).locator(".nbf-snapshot")).to_be_visible()
    assert "the pin holds" in lab.save().cells[1].outputs[-1].data["text/plain"]


@pytest.mark.parametrize(("front_end", "subshells"), [("lab", False), ("notebook", True)])
def test_a_class_sees_each_step_without_scrolling(lab_server, front_end, subshells):
    with closing(Lab(lab_server, front_end, subshells)) as lab:
        lab.open("%load_ext nbfallback\n%agent playground --pace 0.01").look(width=1280, height=720)
        if front_end == "lab":
            lab.page.evaluate("jupyterapp.shell.expandLeft()")
        board = lab.run(0).locator(".nbf-panel")
        primary, backup = board.locator(".nbf-candidate").nth(0), board.locator(".nbf-candidate").nth(1)

        def expect_in_view(event):
            expect(board.get_by_text(event)).to_be_in_viewport(ratio=0.95)
            expect(primary.locator("select")).to_be_in_viewport(ratio=1)
            expect(lab.button(board, "Start a second worker")).to_be_in_viewport(ratio=1)
            expect(board.locator(".nbf-timeline .nbf-g").last).to_be_in_viewport()

        primary.locator(".noUi-handle").press("End")
        expect(primary).to_contain_text("too slow")
        for step in (2, 3, 4):
            lab.button(board, "Step").dblclick()
            expect_in_view(f"waits before step {step}")
            expect(backup).to_contain_text(f"{step - 1} request")
        assert board.bounding_box()["height"] < 599  # what JupyterLab shows of a notebook
        lab.button(board, "Close").click()
        expect(lab.output(0).locator(".nbf-snapshot")).to_contain_text("dead process")


def test_a_stall_in_the_middle_of_an_answer_shows_and_times_out(lab):
    board = lab.open("%load_ext nbfallback\n%agent playground --pace 1").run(0).locator(".nbf-panel")
    primary = board.locator(".nbf-candidate").first
    lab.button(board, "Run").click()
    expect(primary).to_contain_text("streaming")
    lab.button(board, "Hold").click()
    expect(board).to_contain_text("You asked Worker 1 to wait")
    primary.locator("select").select_option(label="stall")
    expect(primary).to_contain_text("silent")
    expect(board).to_contain_text("Worker 1 stopped. Output had begun")
