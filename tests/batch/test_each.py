"""`%%agent --each` in a real kernel."""

import re

import pytest

from nbfallback.simulator import simulate
from nbfallback.simulator.server import serve
from tests.support.kernel import Kernel

SETUP = """
import pandas as pd
from nbfallback import tool
from nbfallback.simulator import call, fail, simulate
df = pd.DataFrame({"n": range(20)})
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("each")) as kernel:
        kernel.run(SETUP)
        yield kernel


def test_the_card_counts_rows_and_shares_and_a_rerun_replays(kernel):
    kernel.run("tone = 'Say'")
    source = "%%agent sim/429,sim/echo --each df --jobs 4 -o out\n{tone} {n}"
    first = kernel.run(source)
    assert kernel.value("out['text'].tolist()") == [f"Say {n}" for n in range(20)]
    assert first.text.splitlines()[:4] == [
        "✓ Finished · 20 of 20 rows answered · simulated",
        "  20 done · 0 replayed · 0 failed",
        "  sim/429 0% · 0 rows",
        "  sim/echo 100% · 20 rows",
    ]
    second = kernel.run(source)
    assert "0 done · 20 replayed" in second.text
    assert "no request sent" in second.html
    assert not kernel.widgets


def test_the_card_is_the_same_in_every_execution_but_for_its_marked_time(kernel):
    cells = [
        kernel.run(f"%%agent sim/400:rate=0.3 --each df --journal {name}.db\nRow {{n}}", interactive=False)
        for name in "ab"
    ]
    first, second = (re.sub(r'<span class="nbf-t">[^<]*</span>', "", repr(cell.outputs)) for cell in cells)
    assert first == second
    assert "rows failed, such as" in cells[0].text
    assert not any(message["msg_type"] == "comm_open" for message in cells[0].messages)


def test_text_from_rows_and_models_stays_text(kernel):
    kernel.run("odd = pd.DataFrame({'x': ['<script>1</script>', '']}, index=['<b>', '<i>'])")
    html = kernel.run("%%agent sim/echo --each odd\n{x}").html
    assert "&lt;script&gt;" in html
    assert "&lt;i&gt;" in html
    assert not re.search("<(script|b|i)>", html)


@pytest.mark.parametrize(("frame", "rows"), [("df[:0]", 0), ("df.set_index([df.n // 9, df.n % 2])", 20)])
def test_an_empty_frame_and_a_repeated_index_have_a_card(kernel, frame, rows):
    kernel.run(f"odd = {frame}.rename_axis([None] * {frame}.index.nlevels)")
    assert f" of {rows} rows answered" in kernel.run("%%agent sim/400:rate=0.5 --each odd\n{n}").text


def test_the_widget_also_follows_a_batch_in_plain_python(kernel):
    kernel.run("from nbfallback import Agent\nfrom nbfallback.notebook.progress import ProgressWidget")
    cell = kernel.run("with ProgressWidget() as w: Agent('sim/ok:latency=0.2').map(df, '{n}', on_progress=w)")
    assert "of 20 rows answered" in str(cell.messages)
    assert not kernel.widgets


def test_a_stop_fails_the_cell_briefly_and_sets_the_variable(kernel):
    cell = kernel.run("%%agent sim/401 --each df --jobs 1 -o out\n{n}", fails=True)
    assert cell.text.startswith("✕ Stopped")
    assert "key refused" in cell.traceback
    assert len(cell.traceback.splitlines()) < 5
    assert kernel.value("out['status'].tolist()") == ["failed"] + ["pending"] * 19


def test_paused_rows_fail_the_cell_until_one_flag_decides_for_all(kernel):
    kernel.run("sent = []\n@tool(effect='write')\ndef send(to: str): sent.append(to)")
    kernel.run("m = simulate(call(send, to='ann'), 'sent')")
    kernel.run("%%agent m --each df --tools send\nMail {n}")
    cell = kernel.run("%%agent m --each df --tools send -o out\nPlease mail {n}", fails=True)
    assert "20 paused rows" in cell.traceback
    assert "--on-repeat" in cell.text
    kernel.run("%%agent m --each df --tools send --on-repeat reuse -o out\nPlease mail {n}")
    assert kernel.value("(set(out['status']), len(sent))") == ({"done"}, 20)


@pytest.mark.parametrize(("interrupts", "status"), [(1, "done"), (2, "interrupted")])
def test_an_interrupt_leaves_the_rows_so_far_in_the_variable(kernel, interrupts, status):
    with serve(m=simulate("ok", fault="stall")) as server:
        cell = kernel.start(f"%%agent openai-chat/m --api-base {server.url}/v1 --each df --jobs 3 -o out\n{{n}}")
        kernel.until(lambda: server.request_count() == 3 and "0 of 20 rows" in kernel.live)
        kernel.interrupt()
        kernel.until(lambda: "Interrupt again" in kernel.live)
        server.set("m", "ok") if interrupts == 1 else kernel.interrupt()
        kernel.finish(cell)
    assert cell.error["ename"] == "KeyboardInterrupt"
    assert cell.text.startswith("■ Interrupted")
    assert kernel.value("out['status'].tolist()") == [status] * 3 + ["pending"] * 17
    assert not kernel.widgets
