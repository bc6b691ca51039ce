"""The package as users get it: installed in a clean environment, and used outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USE = """
import importlib.resources
from jupyter_client.manager import start_new_kernel

assert importlib.resources.files("nbfallback").joinpath("py.typed").is_file()
manager, client = start_new_kernel()
shown = []
for cell in ["%load_ext nbfallback", "%%agent sim/429,sim/slow\\nHello", "%journal", "%agent playground"]:
    reply = client.execute_interactive(cell, allow_stdin=True, output_hook=shown.append, timeout=100)
    assert reply["content"]["status"] == "ok", reply["content"]
manager.shutdown_kernel()
bundles = [message["content"]["data"] for message in shown if "display_data" in message["msg_type"]]
assert sum("application/vnd.jupyter.widget-view+json" in bundle for bundle in bundles) >= 3
assert any("sim/slow" in bundle.get("text/html", "") for bundle in bundles)
"""


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    built = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", built, ROOT)
    return {"wheel": next(built.glob("*.whl")), "sdist": next(built.glob("*.tar.gz")), "git": f"git+{ROOT.as_uri()}"}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_it_works_once_installed(sources, source):
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--no-compile", sources[source])
    assert run("env/bin/nbfallback", "run", "Hello", "--model", "sim/429,sim/echo") == "Hello\n"
    run("env/bin/nbfallback", "workshop", "course")
    assert [path.name for path in sorted(Path("course").glob("*.ipynb"))] == [
        path.name for path in sorted(ROOT.glob("notebooks/*.ipynb"))
    ]
    run("env/bin/python", "-c", USE)
