"""nbclient, nbconvert, nbval and terminal IPython."""

import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pexpect
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbconvert import HTMLExporter, MarkdownExporter

SANITIZE = Path(__file__).parents[2] / "notebooks" / "nbval.cfg"
SETUP = """%load_ext nbfallback
%config AgentMagics.journal = ":memory:"
from nbfallback import tool
from nbfallback.simulator import call, simulate

@tool(effect="write", approval=True)
def send(to: str):
    return "sent"

model = simulate(call("send", to="ada"), "The mail is out", name="f", latency=0.05)"""
PLAIN_TERMINAL = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": "1"}
ASK = "%%agent sim/429,model --tools send -o a\nGo"


def notebook(*sources):
    return nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))


@pytest.fixture(autouse=True)
def own_profile(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def test_a_pause_stops_run_all():
    book = notebook(SETUP, ASK, "print('reached')")
    with pytest.raises(CellExecutionError, match="RunPausedError"):
        NotebookClient(book).execute()
    assert book.cells[2].outputs == []


@pytest.mark.filterwarnings("error::UserWarning")
def test_cards_are_ordinary_output_that_nbval_can_compare():
    book = notebook(SETUP, ASK, "%agent resume a --approve", ASK, "a", "%%agent sim/flaky\nHi")
    book.cells[1].metadata.tags = ["raises-exception"]
    NotebookClient(book).execute()
    assert "widgets" not in book.metadata
    for exporter in (HTMLExporter(), MarkdownExporter()):
        page, _ = exporter.from_notebook_node(book)
        assert all(part in page for part in ("The mail is out</", "429 rate limit", "Replayed", "→ sent"))
    saved = nbformat.writes(book)
    Path("right.ipynb").write_text(saved, "utf-8")
    Path("wrong.ipynb").write_text(saved.replace("by sim/f", "by sim/429"), "utf-8")
    options = ["--nbval", "--nbval-current-env", f"--nbval-sanitize-with={SANITIZE}", "-rA", "--tb=no"]
    report = subprocess.run([sys.executable, "-m", "pytest", *options], capture_output=True, text=True).stdout
    assert report.count("PASSED right.ipynb") == len(book.cells), report
    assert "FAILED wrong.ipynb" in report


def test_terminal_ipython():
    arguments = ["-m", "IPython", "--no-banner", "--colors=nocolor", "--ext", "nbfallback"]
    terminal = pexpect.spawn(sys.executable, arguments, encoding="utf-8", timeout=60, env=os.environ | PLAIN_TERMINAL)
    try:
        terminal.expect_exact("In [")
        terminal.send("%%agent sim/429,sim/ok:pace=0.03 -o a\rHi\r\r\r")
        for expected in ("Streaming from sim/ok", "✓ Answered by sim/ok", "429 rate limit", "tokens in", "In ["):
            terminal.expect_exact(expected)
        terminal.send("%%agent sim/stall --timeout 100\rHi\r\r\r")
        terminal.expect_exact("Waiting for sim/stall")
        terminal.sendintr()
        terminal.expect_exact("■ Interrupted")
        terminal.expect_exact("In [")
        assert "Traceback" not in terminal.before
    finally:
        terminal.close(force=True)
