"""Every example in the manual runs, in order, in an empty folder, and every link leads somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CELLS = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
for pauses, cell in json.load(sys.stdin):
    result = shell.run_cell(cell)
    if not ("Paused" in type(result.error_in_exec).__name__ if pauses else result.success):
        sys.exit(f"This example failed:\\n{cell}")
"""


def blocks(page, languages):
    """Pairs: whether the fence says `pauses` after its language, and the code."""
    return re.findall(rf"^```(?:{languages})( pauses)?\n(.*?)^```$", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def run(*command, **options):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "IPYTHONDIR": os.path.abspath("ipython"), "MPLBACKEND": "agg"}
    done = subprocess.run(*command, env=environment, capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, f"{done.stdout[-3000:]}\n{done.stderr[-3000:]}"


def having(languages):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, languages)], ids=lambda page: page.name)


@having("python|ipython")
def test_cells(page):
    run([sys.executable, "-c", CELLS], input=json.dumps(blocks(page, "python|ipython")))


@having("console")
def test_commands(page):
    for command in re.findall(r"^\$ (.*)", "".join(code for _, code in blocks(page, "console")), re.MULTILINE):
        run(command, shell=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
