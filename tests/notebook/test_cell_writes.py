"""A cell that has written asks before it writes again: in a kernel with cell ids, without them, and under papermill."""

import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from nbfallback import Journal
from tests.support.mail import SETUP, Office

MAGIC = "%%agent model --tools send -o run"


class Lab:
    """A kernel whose cells have ids, as JupyterLab's do."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.run("setup", SETUP)

    def run(self, cell_id, code):
        return self.kernel.run(code, cell_id=cell_id)

    def asks(self, cell_id, code):
        before = Office().sent
        cell = self.kernel.run(code, cell_id=cell_id, fails=True)
        assert cell.error["ename"] == "RunPausedError", cell.traceback
        assert Office().sent == before
        return cell

    def restart(self):
        self.kernel.restart()
        self.run("setup", SETUP)


@pytest.fixture
def lab(kernel):
    return Lab(kernel)


def magic(prompt):
    return f"{MAGIC}\n{prompt}"


def python(prompt):
    return f"run = mailer.run({prompt!r})"


def in_a_thread(prompt):
    return f"import asyncio\nrun = await asyncio.to_thread(mailer.run, {prompt!r})"


@pytest.mark.parametrize("cell", [magic, python, in_a_thread])
def test_an_edit_asks_also_after_a_restart_and_another_cell_does_not(lab, cell):
    lab.run("a", cell("Emial ann"))
    lab.run("a", cell("Emial ann"))
    lab.run("b", cell("Email bob"))
    lab.asks("a", cell("Email ann"))
    lab.restart()
    lab.asks("a", cell("Please email ann"))
    lab.run("c", cell("Email cy"))
    lab.run("a", cell("Emial ann"))
    assert Office().sent == ["ann", "bob", "cy"]


@pytest.mark.parametrize(("button", "sent"), [("Do it again", ["ann", "ann"]), ("Reuse result", ["ann"])])
def test_the_card_shows_both_calls_and_one_click_settles_it(lab, button, sent):
    lab.run("a", magic("Emial ann"))
    earlier = lab.kernel.value("run.tool_calls[0].arguments").split()[-1].strip('"}')
    cell = lab.asks("a", magic("Email ann"))
    new = lab.kernel.value("run.pending[0].arguments").split()[-1].strip('"}')
    for shown in (cell.html, cell.text):
        assert earlier in shown
        assert new in shown
    lab.kernel.click(button)
    assert lab.kernel.value("run.text") == "sent to ann"
    lab.run("a", magic("Email ann"))
    assert Office().sent == sent


def test_changed_data_another_tool_and_a_new_folder_ask(lab):
    lab.run("data", "name = 'ann'")
    lab.run("a", magic("Email {name}"))
    lab.run("data", "name = 'bob'")
    lab.asks("a", magic("Email {name}"))
    lab.run("cd", "%mkdir inner\n%cd inner")
    lab.asks("a", magic("Now email {name}"))
    lab.run("tool", "def fax(to: str): ...")
    assert "Reuse" not in lab.asks("a", "%%agent sim/ok --tools fax:write\nFax ann").text
    assert not Path("inner/.nbfallback").exists()


@pytest.mark.parametrize(("setup", "flag"), [("%config AgentMagics.journal = 'j.db'", ""), ("", "--journal j.db")])
def test_a_journals_relative_path_stays_the_same_in_a_new_folder(lab, setup, flag):
    lab.run("config", setup)
    lab.run("a", f"{MAGIC} {flag}\nEmail ann")
    lab.run("cd", "%mkdir inner\n%cd inner")
    assert "replayed" in lab.run("a", f"{MAGIC} {flag}\nEmail ann").text


def test_a_cell_that_has_replayed_a_write_asks_when_it_is_edited(lab):
    lab.run("cut", magic("Emial ann"))
    lab.run("pasted", magic("Emial ann"))
    lab.asks("pasted", magic("Email ann"))


def test_a_fork_is_asked_about_what_its_cell_has_written(lab):
    lab.run("a", magic("Emial ann"))
    lab.asks("a", magic("Email ann"))
    lab.asks("b", "run.deny().fork(1)")


def test_on_repeat_answers_for_a_cell(lab):
    lab.run("a", magic("Emial ann"))
    lab.run("a", f"{MAGIC} --on-repeat reuse\nEmail ann")
    lab.run("a", f"{MAGIC} --on-repeat approve\nDo email ann")
    assert Office().sent == ["ann", "ann"]


def loop(names, verb="Email"):
    return f"for name in {names.split()}:\n    mailer.run(f'{verb} {{name}}')"


def test_a_loop_and_a_longer_loop_do_not_ask_but_an_edited_one_asks_each_time(lab):
    lab.run("a", loop("ann bob"))
    lab.restart()
    lab.run("a", loop("ann bob cy"))
    assert Office().sent == ["ann", "bob", "cy"]
    for name in ("ann", "bob"):
        cell = lab.asks("a", loop("ann bob", "Do email"))
        assert f'The earlier call was send({{"to":"{name}"' in cell.error["evalue"]
        lab.run("decide", "mailer.journal[mailer.journal.runs(status='paused').run_id.item()].approve()")


def test_a_loop_tries_its_failed_write_again_without_asking(lab):
    lab.run("down", "office.down_for = {'ann'}")
    lab.run("a", loop("ann bob"))
    lab.run("down", "office.down_for = set()")
    lab.run("a", loop("ann bob"))
    assert Office().sent == ["bob", "ann"]


def test_the_next_turn_of_a_conversation_does_not_ask(lab):
    lab.run("data", "run, name = None, 'ann'")
    for name in ("bob", "cy", "dee"):
        lab.run("a", "run = mailer.run(f'Email {name}', after=run)")
        lab.run("data", f"name = {name!r}")
    lab.run("b", "%%agent --after run\nAnd eve")
    assert Office().sent == ["ann", "bob", "cy", "eve"]


def test_a_cell_that_follows_up_its_own_run_with_the_same_prompt_asks(lab):
    lab.run("data", "run = None")
    lab.run("a", "run = mailer.run('Email ann', after=run)")
    lab.asks("a", "run = mailer.run('Email ann', after=run)")


def test_a_cell_that_wrote_without_an_id_asks_when_it_has_one_and_other_data(lab):
    lab.run("data", "name = 'ann'")
    lab.kernel.run(magic("Email {name}"), interactive=False)
    lab.restart()
    lab.run("data", "name = 'bob'")
    lab.asks("a", magic("Email {name}"))


def test_without_ids_undoing_an_edit_does_not_send_a_failed_write_unasked(lab):
    lab.run("down", "office.down_for = {'ann'}")
    lab.run(None, magic("Emial ann"))
    lab.restart()
    lab.run(None, magic("Email ann"))
    lab.restart()
    lab.asks(None, magic("Emial ann"))


def test_a_named_run_does_not_ask(lab):
    lab.run("a", f"{MAGIC} --run monday\nEmail ann")
    lab.run("a", f"{MAGIC} --run tuesday\nEmail ann")
    assert Office().sent == ["ann", "ann"]


def test_rows_of_a_batch_do_not_ask_until_it_is_edited_and_each_is_shown_its_own_earlier_call(lab):
    each = "%%agent model --tools send --each people -o result"
    lab.run("data", "import pandas as pd\npeople = pd.DataFrame({'name': [f'p{n}' for n in range(150)]})")
    lab.run("a", f"{each}\nEmial {{name}}")
    lab.run("data", "people.loc[150] = 'late'")
    lab.run("a", f"{each}\nEmial {{name}}")
    assert len(Office().sent) == 151
    lab.asks("a", f"{each}\nEmail {{name}}")
    lab.run("a", f"{each} --on-repeat reuse\nEmail {{name}}")
    assert lab.kernel.value("list(result.text) == list('sent to ' + people.name)")
    assert len(Office().sent) == 151


def test_replay_only_holds_for_python_calls_too(lab):
    lab.run("config", "%config AgentMagics.replay_only = True\nimport pandas as pd")
    for code in (python("Email ann"), "mailer.map(pd.DataFrame({'name': ['ann']}), 'Email {name}')"):
        assert lab.kernel.run(code, fails=True).error["ename"] == "LimitError"
    assert lab.kernel.value("model.request_count") == 0


def test_a_write_of_release_0_1_is_still_guarded(lab):
    Path(".nbfallback").mkdir()
    shutil.copy(Path(__file__).parents[1] / "formats/1/journal.db", ".nbfallback")
    lab.run("tool", "def email(city: str): ...")
    lab.asks("a", "%%agent sim/ok --tools email:write\nMail it to Rome.")


def papermill(*cells, **parameters):
    """Whether the notebook ran to its end. If not, it must have stopped to ask."""
    sources = [f"%load_ext nbfallback\n{SETUP}", "names = ['ann']", *cells]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    notebook.cells[1].metadata.tags = ["parameters"]
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python", "language": "python"}
    nbformat.write(notebook, "job.ipynb")
    command = [sys.executable, "-m", "papermill", "job.ipynb", "out.ipynb", "--parameters_yaml", repr(parameters)]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0 or "RunPausedError" in ended.stderr, ended.stderr
    return ended.returncode == 0


@pytest.fixture
def own_ipython_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))


def test_under_papermill_new_parameters_do_not_ask_and_an_edit_does(own_ipython_folder):
    first, second = magic("Emial {names[0]}"), "for name in names: mailer.run(f'Remind {name}')"
    assert papermill(first, second)
    assert papermill(first, second, names=["bob"])
    assert papermill(first, second, names=["bob", "cy"])
    assert Office().sent == ["ann", "ann", "bob", "bob", "cy"]
    assert not papermill(magic("Email {names[0]}"), second)
    assert len(Office().sent) == 5


def test_under_papermill_a_new_cell_at_the_end_does_not_ask(own_ipython_folder):
    assert papermill(magic("Email ann"))
    assert papermill(magic("Email ann"), magic("Email bob"))
    assert Office().sent == ["ann", "bob"]


def test_under_papermill_two_cells_with_the_same_text_are_two_cells(own_ipython_folder):
    assert papermill(magic("Email {names[0]}"), "names = ['bob']", magic("Email {names[0]}"))
    assert Office().sent == ["ann", "bob"]


def test_under_papermill_each_turn_of_an_edited_loop_asks(own_ipython_folder):
    assert papermill(loop("ann bob"))
    for _ in range(2):
        assert not papermill(loop("ann bob", "Do email"))
        Journal()[Journal().runs(status="paused").run_id.item()].approve()
    assert papermill(loop("ann bob", "Do email"))
    assert Office().sent == ["ann", "bob", "ann", "bob"]
