"""The course as a learner gets it: copied into a clean folder, and run in real kernels."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from nbfallback.cli import copy_course, course_folder

NOTEBOOKS = [path.name for path in sorted(course_folder().glob("*.ipynb"))]


@pytest.fixture
def course(tmp_path):
    copy_course(tmp_path / "my course")
    return tmp_path / "my course"


def nbval(course, *names):
    """Strict: every output is compared, with only times and dates masked."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "nbval.plugin", "--nbval", "--nbval-current-env"]
    command += [f"--nbval-sanitize-with={course_folder() / 'nbval.cfg'}", "--keep-duplicates", *names]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "IPYTHONDIR": str(course.parent / "ipython")}
    return subprocess.run(command, cwd=course, env=environment, capture_output=True, encoding="utf-8")


def read(path):
    return nbformat.read(path, as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_lesson_gives_its_saved_outputs_twice_in_a_row(course, name):
    cells = code_cells(read(course / name))
    if any("matplotlib" in cell.source for cell in cells):
        import matplotlib.font_manager  # noqa: F401  (a kernel that has to build the font cache says so)

    result = nbval(course, name, name)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{2 * len(cells)} passed" in result.stdout
    assert len(list(course.glob(".nbfallback/*/*/journal.db"))) == 2


def test_a_wrong_winner_fails_the_comparison(course):
    notebook = read(course / NOTEBOOKS[0])
    notebook.cells = code_cells(notebook)[:2]
    card = notebook.cells[1].outputs[0].data
    assert "by sim/slow" in card["text/html"]
    card["text/html"] = card["text/html"].replace("by sim/slow", "by sim/429")
    nbformat.write(notebook, course / NOTEBOOKS[0])

    result = nbval(course, NOTEBOOKS[0])
    assert "1 failed, 1 passed" in result.stdout
    assert "mismatch 'text/html'" in result.stdout
    assert "sim/429" in result.stdout


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_saved_lesson_is_whole_and_tells_nothing_of_the_machine(name):
    path = course_folder() / name
    notebook = read(path)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert set(notebook.metadata) == {"kernelspec", "language_info"}
    for cell in cells:
        assert set(cell.metadata) <= {"collapsed", "jupyter"}  # no timings, and no tag that excuses it from nbval
        assert "NBVAL" not in cell.source
        for output in cell.outputs:
            assert output.output_type != "error"
            assert output.get("name") != "stderr"
            assert not any("widget" in mime for mime in output.get("data", ()))
            assert not re.search(r"127\.0\.0\.1|process \d+ on |[\s>'\"(](/[\w.-]+){2}|[A-Z]:\\\\", str(output))


def test_the_lessons_are_numbered_linked_and_timed():
    assert [name[:3] for name in NOTEBOOKS] == [f"0{number}-" for number in range(1, 8)]
    guide = (Path(__file__).parents[1] / "docs" / "teaching.md").read_text("utf-8")
    for name, following in zip(NOTEBOOKS, [*NOTEBOOKS[1:], None], strict=True):
        prose = "\n".join(cell.source for cell in read(course_folder() / name).cells if cell.cell_type == "markdown")
        links = re.findall(r"\]\(([^)]+)\)", prose)
        assert all((course_folder() / link).is_file() for link in links)
        assert following is None or following in links
        assert prose.count("### Exercise") == prose.count("<summary>Solution</summary>") > 0
        minutes = re.search(r"About (\d+) minutes", prose)[1]
        assert re.search(rf"{name}\) \| {minutes} \|", guide)


@pytest.mark.parametrize(
    ("prediction", "happened", "verdict"),
    [
        ("?", "sim/ok", "○ No prediction yet."),
        ("sim/ok", "sim/ok", "✓ Right."),
        (" Backup", "sim/backup", "✓ Right."),
        ("2", 2, "✓ Right."),
        (2.0, 2, "✓ Right."),
        ("Yes", True, "✓ Right."),
        (False, False, "✓ Right."),
        ("no", True, "✕ Not this time."),
        (3, 2, "✕ Not this time."),
        ("sim/429", "sim/ok", "✕ Not this time."),
    ],
)
def test_a_check_compares_the_prediction_with_what_happened(prediction, happened, verdict, capsys):
    runpy.run_path(str(course_folder() / "lesson.py"))["check"](prediction, happened)
    shown = capsys.readouterr().out
    assert verdict in shown
    assert prediction != "?" or happened not in shown
