"""A cell shows what the journal says, whatever happens next. Each test runs in every front end."""

import pytest
from playwright.sync_api import expect

from nbfallback import Journal
from tests.support.lab import any_lab, lab, lab_server  # noqa: F401
from tests.support.outbox import SETUP, sent


@pytest.fixture
def notebook(any_lab):  # noqa: F811
    def open_with(*cells, setup=""):
        any_lab.open(SETUP + setup, *cells).run(0)
        return any_lab

    return open_with


def shows(output, *phrases):
    for phrase in phrases:
        expect(output).to_contain_text(phrase, use_inner_text=True)


def hides(output, *phrases):
    for phrase in phrases:
        expect(output).not_to_contain_text(phrase, use_inner_text=True)


def journal_of(page):
    return Journal(page.folder / ".nbfallback" / "journal.db")


def saved_text(page, index):
    return "".join(output.get("data", {}).get("text/plain", "") for output in page.save().cells[index].outputs)


def test_a_card_follows_decisions_made_anywhere_also_after_a_reload(notebook):
    page = notebook(
        "%%agent model --tools send --run mail -o a\nGo",
        "Journal()['mail'].approve(call=0)",
        "print(a.text)",
        setup="model = simulate([call('send', to='ada'), call('send', to='bob')], call('send', to='cy'), 'All out')",
    )
    output = page.run(1)
    shows(output, "Paused", "a.approve()", "RunPausedError")
    page.run(2)
    shows(output, "Paused", 'Approved, and not run yet: send(to="ada"). It will run once the other calls')
    expect(page.button(output, "Approve")).to_have_count(1)
    expect(output.locator(".nbf-card")).to_have_count(1)

    page.save()
    page.reload()
    expect(page.button(output, "Approve")).to_be_visible()
    journal_of(page)["mail"].approve()  # This process lacks the tools.
    shows(output, "Approved on", "It will run when its cell is run again")
    hides(output, "Paused", "Interrupted", "needs your approval")
    assert sent(page.folder) == []

    page.button(output, "Continue").click()
    shows(output, '"to": "cy"', "needs your approval")
    page.button(output, "Approve").dblclick()
    shows(output, "Answered", "All out")
    hides(output, "Paused", "model not found")
    assert sent(page.folder) == ["ada", "bob", "cy"]
    shows(page.run(3), "All out")
    assert "This is how it stood on" in saved_text(page, 1), "The outdated copy that is saved must be dated."


def test_clicks_are_heard_while_another_cell_runs(notebook):
    page = notebook(
        "%%agent poster --tools wait post --background -o a\nzoe",
        "%%agent mailer --tools send\nGo",
        "until('free')",
        "print(a.status)",
    )
    shows(page.run(1), "Running wait")
    page.run(2)
    page.start(3)
    page.until(lambda: (page.folder / "at-free").exists())
    page.button(page.output(1), "Stop").click()
    shows(page.output(1), "Interrupted")
    page.button(page.output(2), "Approve").click()
    shows(page.output(2), "Approved", "as soon as the kernel is free")
    (page.folder / "go").touch()
    (page.folder / "free").touch()
    shows(page.output(2), "The mail was delivered")
    shows(page.run(4), "interrupted")
    assert sent(page.folder) == ["ada"]
    assert [output.output_type for output in page.save().cells[2].outputs] == ["display_data"] * 2, "no red error"


def test_a_background_cell_that_is_run_again_attaches_or_stops_and_keeps_its_figures(notebook):
    line = "%%agent plotter --tools plot post --background"
    page = notebook(
        f"{line}\nold",
        "plt.plot([3, 2, 1]); Path('go').touch(); until('free')",
        setup="""
import matplotlib.pyplot as plt
@tool(effect="read")
def plot():
    until("go")
    plt.plot([1, 2, 3])
    return len(plt.gca().lines)
plotter = simulate(call("plot"), call("post", to="{prompt}"), "Drew {plot} line")
""",
    )
    shows(page.run(1), "Running plot")
    shows(page.run(1), "Running plot")
    assert journal_of(page).claims().epoch.tolist() == [1]
    page.type(1, f"{line}\nnew")
    shows(page.run(1), "Stopped run", "Running plot")
    page.start(2)
    shows(page.output(1), "Drew 1 line")
    (page.folder / "free").touch()
    for index in (1, 2):
        expect(page.output(index).locator("img")).to_have_count(1)
    assert sent(page.folder) == ["new"]


def test_what_is_saved_during_a_run_or_a_batch_stays_true(notebook):
    page = notebook(
        "%%agent poster --tools wait post\nzoe",
        "%%agent sim/stall --each rows --timeout 1000\n{n}",
        "%%agent sim/stall --background --timeout 1000\nHi",
        setup="import pandas as pd\nrows = pd.DataFrame({'n': [1, 2]})",
    )
    output = page.start(1)
    shows(output, "Running wait")
    hides(output, "had not finished")
    assert "had not finished when this was written" in saved_text(page, 1)
    page.reload()
    shows(output, "Started on", "For its present state, run its cell again")
    (page.folder / "go").touch()
    shows(output, "Answered", "Posted")
    hides(output, "Started on")

    shows(page.run(3), "Waiting for sim/stall")
    shows(page.start(2), "2 to go")
    page.restart()
    for _ in ("as it is", "saved and opened again"):
        shows(page.output(2), "this batch had not finished, with 0 of 2 rows answered")
        shows(page.output(3), "had not finished when this was written")
        hides(page.page.locator(".jp-Notebook"), "Waiting for", "2 to go", "model not found", "Loading widget")
        page.save()
        page.reload()


def test_a_click_continues_on_the_next_model_and_its_code_gets_a_cell(notebook):
    reply = "```bash\npip install x\n```\n\n```python\nprint('<b>')\n```\n\n```\n<b>\n```"
    page = notebook(
        "%%agent first,second --tools post --retries 0 -f code\nGo",
        setup=f"first = simulate(call('post', to='ada'), fail('503'), name='a')\n"
        f"second = simulate('', {reply!r}, name='b')",
    )
    output = page.run(1)
    shows(output, "Failed", "--repin sim/b")
    page.button(output, "Continue on sim/b").click()
    shows(output, "Answered by sim/b")
    hides(output, "ModelError")
    page.button(output, "Add the code as a cell").click()
    expect(page.cell(2).locator(".cm-content")).to_have_text("print('<b>')")
    assert sent(page.folder) == ["ada"]
