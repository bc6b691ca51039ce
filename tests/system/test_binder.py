"""binder/ as far as it can be tested with no Docker. It needs `repo2docker` on PATH, and a package index."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import nbformat
import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = [path.name for path in sorted((ROOT / "notebooks").glob("*.ipynb"))]
pytestmark = pytest.mark.timeout(900)


def output_of(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    copy = tmp_path_factory.mktemp("binder") / "checkout"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    return copy


@pytest.fixture(scope="module")
def dockerfile(checkout):
    assert shutil.which("repo2docker"), "These tests need `pip install jupyter-repo2docker`."
    return output_of(["repo2docker", "--no-build", str(checkout)])


@pytest.fixture(scope="module")
def image(checkout, dockerfile):
    """The variables of an empty environment, once the Dockerfile's steps for binder/ have run in it."""
    prefix = checkout.parent / "environment"
    output_of([sys.executable, "-m", "venv", prefix])
    variables = {
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.defpath}",
        "KERNEL_PYTHON_PREFIX": str(prefix),
        "JUPYTER_CONFIG_DIR": str(checkout.parent / "config"),
        "JUPYTER_RUNTIME_DIR": str(checkout.parent / "runtime"),
        "IPYTHONDIR": str(checkout.parent / "ipython"),
    }
    for step in re.findall(r"^RUN (.*binder/.*)", dockerfile, re.MULTILINE):
        output_of(["bash", "-c", step], cwd=checkout, env=os.environ | variables)
    return variables


def test_repo2docker_installs_the_checkout_after_copying_it(dockerfile):
    steps = ["py-2d3-2e12", "src/ ${REPO_DIR}/", '-r "binder/requirements.txt"', "RUN ./binder/postBuild"]
    positions = [dockerfile.index(step) for step in steps]
    assert positions == sorted(positions)


def test_jupyter_opens_the_first_lesson(checkout, image):
    command = shlex.split("jupyter lab --no-browser --allow-root --ip=127.0.0.1 --port=0 --LabApp.news_url=")
    environment = os.environ | image | {"JUPYTER_TOKEN": "test"}
    with subprocess.Popen(command, cwd=checkout, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:[1-9]\d*", line)))
            page = httpx.get(f"{url}/?token=test", follow_redirects=True, trust_env=False, timeout=60)
        finally:
            server.terminate()
            server.communicate()
    assert page.status_code == 200
    assert page.url.path == f"/lab/tree/notebooks/{NOTEBOOKS[0]}"


def fill_in_solutions(notebook):
    """Each line of a solution replaces the nearest line above it that starts with the same word."""
    for index, cell in enumerate(notebook.cells):
        solution = re.search(r"<summary>Solution</summary>\s+```python\n(.*?)\n```", cell.source, re.DOTALL)
        for line in solution[1].splitlines() if solution else ():
            old = re.compile(rf"^{re.escape(re.match(r' *[^ ]+ ', line)[0])}.*", re.MULTILINE)
            above = (each for each in notebook.cells[index::-1] if each.cell_type == "code")
            target = next(each for each in above if old.search(each.source))
            target.source = old.sub(line, target.source, count=1)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_lesson_runs_there_and_its_solutions_are_right(checkout, image, name):
    path = checkout / "notebooks" / name
    notebook = nbformat.read(path, as_version=4)
    fill_in_solutions(notebook)
    notebook.cells.append(nbformat.v4.new_code_cell("import nbfallback; print(nbfallback.__file__)"))
    nbformat.write(notebook, path)
    output_of(["jupyter", "execute", "--inplace", path], env=os.environ | image)

    notebook = nbformat.read(path, as_version=4)
    assert notebook.cells[-1].outputs[0].text.startswith(image["KERNEL_PYTHON_PREFIX"])
    checks = sum(len(re.findall(r"^(?:check|task)\(", cell.source, re.MULTILINE)) for cell in notebook.cells)
    shown = [
        output.get("data", {}).get("text/plain", "") for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    assert sum(text.startswith("✓ Right.") for text in shown) == checks > 0
