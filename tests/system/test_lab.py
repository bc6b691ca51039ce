"""`%%agent` in JupyterLab, in a real browser."""

import nbformat
import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from tests.support import mail, outbox
from tests.support.lab import Lab, lab, lab_server  # noqa: F401
from tests.support.upstream import HANG, Upstream, answer, refusal, stream, text, whole

SETUP = (
    outbox.SETUP
    + """
from nbfallback.simulator import think

@tool(effect="read")
def echo(value: str):
    return value

def pay():
    raise TimeoutError

"""
)
button = Lab.button


@pytest.fixture
def notebook(lab):  # noqa: F811
    def open_with(*cells, setup=""):
        lab.open(SETUP + setup, *cells).run(0)
        expect(lab.output(0)).to_have_text("")
        return lab

    return open_with


def test_text_streams_and_an_interrupted_cell_resumes(notebook):
    with Upstream(refusal(429), stream(text("**Early** words"), end=HANG), answer("The whole answer")) as server:
        page = notebook(f"%%agent openai/p,openai/f --api-base {server.url}\nHi")
        output = page.start(1)
        expect(output.locator(".nbf-live strong")).to_have_text("Early")
        expect(output).to_contain_text("429 rate limit")
        output.get_by_text("Events").click()
        expect(output.get_by_text("TextDelta(text='**Early** words')")).to_be_visible()
        expect(button(output, "Stop")).to_have_count(0)
        page.command("kernelmenu:interrupt")
        expect(output.locator(".nbf-card")).to_contain_text("Interrupted")
        expect(output).to_contain_text("Early words")
        assert server.hung_up.wait(20)
        expect(page.run(1).locator(".nbf-answer")).to_have_text("The whole answer")
        expect(output.locator(".nbf-live")).to_have_count(0)


def test_a_fold_stays_open_while_its_text_grows(notebook):
    page = notebook(
        "%%agent model\nHi", setup="model = simulate(think(' '.join(f'w{n}' for n in range(2000))), pace=0.05)"
    )
    output = page.start(1)
    output.get_by_text("Reasoning", exact=True).click()
    thought = output.locator(".nbf-work .nbf-folded")
    expect(thought).to_be_visible()
    expect(thought).not_to_have_text(thought.inner_text())
    expect(thought).to_be_visible()


def test_a_pause_stops_run_all_and_a_click_carries_on_in_place(notebook):
    page = notebook("%%agent mailer --tools send -o a\nGo", "print('reached', a.status)")
    page.command("notebook:run-all-cells")
    output = page.output(1)
    expect(output).to_contain_text("RunPausedError")
    expect(page.output(2)).to_have_text("")
    assert not (page.folder / "sent").exists()
    button(output, "Approve").dblclick()
    expect(output.locator(".nbf-answer")).to_have_text("The mail was delivered")
    expect(button(output, "Approve")).to_have_count(0)
    expect(page.run(2)).to_contain_text("reached done")
    assert (page.folder / "sent").read_text() == "ada\n"
    assert "widget-view" not in nbformat.writes(page.save())


def test_deny_and_supply_result(notebook):
    page = notebook(
        "%%agent mailer --tools send\nGo",
        "%%agent payer --tools pay:write\nGo",
        setup="payer = simulate(call('pay'), 'Got {result}')",
    )
    button(page.run(1), "Deny").click()
    expect(page.output(1).locator(".nbf-answer")).to_contain_text("denied")
    page.run(2).get_by_placeholder("What it returned").fill("receipt 7")
    button(page.output(2), "Supply result").click()
    expect(page.output(2).locator(".nbf-answer")).to_have_text("Got receipt 7")


@pytest.mark.parametrize("ending", ["restartKernel", "shutdown"])
def test_buttons_go_with_their_kernel(notebook, ending):
    page = notebook("%%agent mailer --tools send\nGo")
    expect(button(page.run(1), "Approve")).to_be_visible()
    page.page.evaluate(f"panel.sessionContext.{ending}().then(() => null)")
    expect(button(page.output(1), "Approve")).to_have_count(0)
    page.save()
    page.open()
    expect(page.output(1)).to_contain_text("needs your approval")
    expect(page.output(1)).to_contain_text("model not found")
    expect(page.output(1).get_by_text("model not found")).to_be_hidden()


def test_the_background_keeps_to_its_cell_and_stops(notebook):
    page = notebook(
        "%%agent model --background -o a\nHi",
        "print('other')",
        "print(a.status)",
        setup="model = simulate('word ' * 5000, pace=0.05)",
    )
    expect(page.run(1)).to_contain_text("word word")
    expect(page.run(2)).to_have_text("other")
    button(page.output(1), "Stop").click()
    expect(page.output(1).locator(".nbf-card")).to_contain_text("Interrupted")
    expect(page.run(3)).to_have_text("interrupted")
    expect(page.output(2)).to_have_text("other")


def test_prices_stay_prices_and_maths_is_typeset(notebook):
    reply = "Tea is $3 and cake is $4; area is $r^2$. See `$HOME`."
    page = notebook(f"%%agent sim/echo --raw -o a\n{reply}", f"print(a.text == {reply!r})")
    output = page.run(1)
    expect(output.locator("mjx-container")).to_have_count(1)
    expect(output.locator(".nbf-answer")).to_contain_text("Tea is $3 and cake is $4; area is")
    expect(output.locator("code")).to_have_text("$HOME")
    expect(page.run(2)).to_have_text("True")


def test_a_saved_notebook_shows_its_cards_untrusted_with_no_kernel(notebook):
    page = notebook(
        "%%agent sim/429,model --tools echo\nHi",
        "%%agent mailer --tools send\nGo",
        "%%agent sim/401\nHi",
        "%%agent mailer --tools send\nGo on",
        setup="model = simulate(call('echo', value='seven'), 'It costs $5, not $10', latency=0.3)",
    )
    for index in (1, 2, 3, 4):
        expect(page.run(index).locator(".nbf-card")).to_be_visible()
    button(page.output(4), "Approve").click()
    expect(page.output(4)).to_contain_text("The mail was delivered")
    saved = page.save()
    saved.metadata.title = "Changed, so that its signature no longer holds"
    for cell in saved.cells:
        cell.metadata.pop("trusted", None)
    nbformat.write(saved, page.folder / "copy.ipynb")
    page.open(name="copy.ipynb", kernel=False)
    assert not page.page.evaluate("panel.content.widgets[1].model.trusted || !!panel.sessionContext.session")
    expected = ["Answered by sim/scripted", "429 rate limit", 'echo(value="seven")', "It costs $5, not $10"]
    for index, phrases in enumerate([expected, ["Paused", "needs your approval"], ["401 key refused"]], 1):
        for phrase in phrases:
            expect(page.output(index).locator(".nbf-card")).to_contain_text(phrase)
    assert page.output(1).locator(".nbf-g").nth(2).bounding_box()["width"] > 20
    expect(page.output(4)).to_contain_text("The mail was delivered")
    expect(page.output(4)).not_to_contain_text("RunPausedError")
    expect(page.page.locator(".jp-Notebook")).not_to_contain_text("Error displaying widget")
    page.page.set_content(HTMLExporter().from_notebook_node(saved)[0])
    expect(page.page.locator(".nbf-card:visible")).to_have_count(4)


def test_markup_from_outside_is_inert_and_loads_nothing(notebook):
    with Upstream(whole(200, b"")) as images:
        markup = (
            f"<script>window.ran=1</script><img src={images.url}/a onerror=window.ran=1>"
            f" ![b]({images.url}/b) [c](javascript:window.ran=1) $\\bbox[background:url({images.url}/d)]{{x}}$"
        )
        with Upstream(refusal(503, markup)) as server:
            page = notebook(
                f"%%agent openai/p,model --api-base {server.url} --tools echo wait send --run '{markup[:90]}'\nHi",
                setup=f"m = {markup!r}\n"
                "model = simulate([think(m), call('echo', value=m)], [m, call('wait')], call('send', to=m), m)",
            )
            output = page.start(1)
            expect(output.locator(".nbf-live .nbf-text")).to_contain_text("<script>")
            expect(output.locator("img, script")).to_have_count(0)
            (page.folder / "go").touch()
            button(output, "Approve").click()
            expect(output.locator(".nbf-answer")).to_contain_text("<script>")
            for summary in output.locator("summary").all():
                summary.click()
            expect(output.locator("img, script, [onerror], [href^=javascript]")).to_have_count(0)
        assert page.page.evaluate("window.ran") is None
        assert page.outside_requests == []
        assert images.requests == []


def test_an_edited_cell_shows_the_earlier_call_beside_the_new_one_and_one_click_settles_it(notebook):
    page = notebook("%%agent model --tools send\nEmial ann", setup=mail.SETUP)
    expect(page.run(1)).to_contain_text("sent to ann")
    page.cell(1).locator(".cm-content").fill("%%agent model --tools send\nEmail ann")
    output = page.run(1)
    earlier, now = output.get_by_text("Earlier:"), output.get_by_text("Now:")
    expect(earlier).to_be_visible()
    assert earlier.bounding_box()["y"] == now.bounding_box()["y"]
    assert earlier.bounding_box()["x"] < now.bounding_box()["x"]
    button(output, "Reuse result").click()
    expect(output).to_contain_text("Answered")
    expect(output).to_contain_text("reused")
    expect(output.get_by_role("button")).to_have_count(0)
