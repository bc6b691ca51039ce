"""`--cells` and `%agent fix`: what is sent, what is kept out of it, and that it replays."""

import random
import re

import nbformat
import pytest
from nbclient import NotebookClient

from nbfallback import UsageError, recent_cells
from nbfallback.messages import Message, Text
from nbfallback.notebook.cell_log import KEPT_CHARACTERS, Output
from nbfallback.values.cells import SentCell, cells_in
from tests.support.kernel import Kernel

KEY = "hunter2-0123456789"
NOISY = """import sys, tempfile, warnings
import matplotlib.pyplot as plt
from IPython.display import clear_output, display
print("wiped")
clear_output()
print("printed", object(), tempfile.mkdtemp(), "\\x1b[31mred\\x1b[0m", os.environ["DB_PASSWORD"])
print(f"\\r 50% {os.getpid()}\\r100%", file=sys.stderr)
warnings.warn("careful")
display({"shown": 1})
plt.plot([1, 2])
6 * 7"""
HELPER = "import pandas as pd\n\ndef price(frame):\n    return frame['prise']"
FAILING = "df = pd.DataFrame({'price': [1]})\nprice(df)"


def proposed(kernel, cell):
    return [each["text"] for each in kernel.reply(cell.id)["payload"] if each["source"] == "set_next_input"]


def test_cells_and_errors_are_sent_clean_and_replay_after_a_restart_and_under_nbclient(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", KEY)
    sources = [
        "import os",
        "%load_ext nbfallback\nprint('loaded')",
        NOISY,
        "%%agent sim/ok\nNot sent",
        "from nbfallback import Agent\nAgent('sim/ok').run('A card')",
        "%%agent sim/ok --cells 9 -o seen\nWhat happened?",
        HELPER,
        FAILING,
        "%agent fix --cells 1 -o fix",
    ]

    def run_all(kernel):
        return [kernel.run(code, cell_id=str(at), fails=code == FAILING) for at, code in enumerate(sources)]

    with Kernel(tmp_path, load=False) as kernel:
        cells = run_all(kernel)
        assert "Sent 4 cells of the notebook:\n• import os (1 line)\n" in cells[5].text
        assert "(2 lines, its error)" in cells[8].text
        seen, fix = kernel.value("seen.prompt, fix.prompt")
        for shown in ("loaded", "printed <object object at 0x…> <temporary path> red [redacted]", "{'shown': 1}"):
            assert f"\n{shown}\n" in seen
        for shown in ("<cell>:8: UserWarning: careful", "[a progress bar]", "\n42\n", "<Figure size"):
            assert shown in seen
        assert 'File "<this cell>", line 2' in fix
        assert "File \"<another cell>\", line 4, in price\n    return frame['prise']" in fix
        assert '"<python>/pandas/core/frame.py"' in fix
        assert not re.search(rf"{KEY}|ipykernel|IPython/|In ?\[|/tmp|\x1b|Not sent|Answered|\nwiped", seen + fix)

        kernel.restart()
        kernel.run("", cell_id="empty")
        kernel.client.execute("1 / 0", store_history=False, stop_on_error=False)
        cells = run_all(kernel)
        assert ("replayed" in cells[5].text, "replayed" in cells[8].text) == (True, True)

    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(notebook, allow_errors=True).execute()
    assert ["Replayed" in str(notebook.cells[at].outputs) for at in (5, 8)] == [True, True]


def test_run_all_in_the_same_kernel_does_not_send_the_cells_below(tmp_path):
    sources = ["%load_ext nbfallback\nimport os", "%%agent sim/ok --cells 5\nWell?", "below = 1"]
    with Kernel(tmp_path, load=False) as kernel:
        for deleted in ([], [], ["0"]):  # A cell that was deleted and brought back is still reported.
            cells = [kernel.run(code, cell_id=str(at), deleted=deleted) for at, code in enumerate(sources)]
            assert "Sent 1 cell" in cells[1].text
            if deleted:
                assert "replayed" in cells[1].text


def test_fix_offers_a_cell_once_and_never_runs_it(kernel):
    assert "There is no error to fix" in kernel.run("%agent fix").printed
    kernel.run("total = 3\nprint(totl)\nran = True", cell_id="a", fails=True)
    assert "No model is named" in kernel.run("%agent fix", cell_id="b", fails=True).traceback
    kernel.run("%agent fix sim/401", cell_id="b", fails=True)
    kernel.run("unrelated = 1", cell_id="c")
    first = kernel.run("%agent fix sim/ok", cell_id="b")
    assert proposed(kernel, first) == ["total = 3\nprint(total)\nran = True"]
    again = kernel.run("%agent fix sim/ok", cell_id="b")
    assert (proposed(kernel, again), "Add the code as a cell" in again.html) == ([], True)
    assert ("unrelated" in first.text, kernel.value("'ran' in dir()")) == (False, False)

    kernel.run("total = 3\nprint(total)", cell_id="a")
    assert "There is no error to fix" in kernel.run("%agent fix sim/ok").printed
    kernel.run("1 / 0", cell_id="d", fails=True)
    assert "There is no error to fix" in kernel.run("%agent fix sim/ok", cell_id="b", deleted=["d"]).printed
    assert kernel.complete("%agent fix --ce") == ["--cells"]

    for wait in ("time.sleep(60)", "await asyncio.sleep(60)"):
        slow = kernel.start(f"import asyncio, time\nprint('begun', flush=True)\n{wait}", cell_id="e")
        kernel.until(lambda slow=slow: slow.printed)
        kernel.interrupt()
        kernel.finish(slow)
        assert "was interrupted" in kernel.run("%agent fix sim/ok").printed


def test_fix_knows_an_error_from_before_the_extension_was_loaded(tmp_path):
    with Kernel(tmp_path, load=False) as kernel:
        kernel.run("math.sqrt(2)", fails=True)
        cell = kernel.run("%load_ext nbfallback\n%agent fix sim/ok")
        assert proposed(kernel, cell) == ["import math\n\nmath.sqrt(2)"]


@pytest.mark.parametrize(
    ("source", "sent", "corrected"),
    [
        ("for n in [1]\n    print(n)", 'File "<this cell>", line 1', "for n in [1]:\n    print(n)"),
        ("print(len([1])", "SyntaxError", "print(len([1]))"),
        ("if True:\nprint(1)", "IndentationError", None),
        ("[].apend(1)", "AttributeError", "[].append(1)"),
        ("{'price': 1}['prise']", "KeyError: 'prise'", "{'price': 1}['price']"),
        ("1 / 0", "ZeroDivisionError", "try:\n    1 / 0\nexcept ZeroDivisionError as error:\n    print(error)"),
        ("%no_such_magic", "    %no_such_magic\n", None),
        ("%%time\nprnt(1)", "NameError", "%%time\nprint(1)"),
        ("%%capture\nprnt(1)", "NameError", "%%capture\nprint(1)"),
        ("%%agent sim/ok --sampel 2\nHi", "<error>\nUsageError: There is no flag", "%%agent sim/ok --sample 2\nHi"),
        ("def f():\n    f()\nf()", "[Previous line repeated", ...),
        ("try:\n    {}[1]\nexcept KeyError as e:\n    raise ValueError('x' * 99999) from e", "KeyError: 1", ...),
        ("raise ExceptionGroup('both', [ValueError('one'), TypeError('two')])", "TypeError: two", ...),
        ("class Odd(Exception):\n    __str__ = None\nraise Odd", "Odd", ...),
    ],
)
def test_each_kind_of_error(shell, source, sent, corrected):
    shell.execute(source)
    shell.run("%agent fix sim/ok -o fix")
    prompt = shell["fix"].prompt
    assert (sent in prompt, "ipython-input" in prompt, len(prompt) < 8000) == (True, False, True), prompt
    assert corrected is ... or shell.inserted == ([corrected] if corrected else [])


def test_fix_offers_no_tools_and_only_the_last_whole_block(shell):
    shell.run(
        """from nbfallback import Agent, suggest_fix, tool
from nbfallback.simulator import simulate
def act(): pass
model = simulate("Not\\n```python\\nbad\\n```\\nbut\\n```python\\nran = 1\\n```")
agent = Agent(model, tools=[tool(act, effect="read")], output=int)"""
    )
    shell.execute("bad")
    shell.run("fix = suggest_fix(agent)")
    assert (shell["fix"].code, shell["fix"].run.state.request.tools, "ran" in shell.variables) == ("ran = 1", (), False)
    assert "replayed" in shell.run("%agent fix agent")
    shell.run("%agent fix sim/ok --max-tokens 30")
    shell.run("prose = simulate('Look in the cell above.')")
    shell.run("%%agent prose\nHi")
    assert "Look in the cell above" in shell.run("%agent fix")
    assert "Nothing was sent or written" in shell.run("%agent fix --dry-run")
    assert shell.inserted == []


@pytest.mark.parametrize(
    "source",
    [
        f"1 / 0\ndb_password = '{KEY}'",
        f"connect(user='ada', password=\"{KEY}\")",
        f"1 / 0\nos.environ['SERVICE_TOKEN'] = '{KEY}'",
        f"os.environ.setdefault('SERVICE_TOKEN', '{KEY}')",
        f"1 / 0\n%env SERVICE_TOKEN={KEY}",
        f"1 / 0\n%env SERVICE_TOKEN {KEY}",
        f"1 / 0\n!SERVICE_TOKEN={KEY} deploy",
        f"token: str = '{KEY}'\nraise ValueError(token)",
        f"get(headers={{'Authorization': 'Bearer {KEY}'}})",
        f"get(headers={{'Accept': 'text', 'x-api-key': '{KEY}'}})",
        f"connect('postgresql://ada:{KEY}@db/shop')",
        f"login({{'id': 1, 'password': '{KEY}'}})",
        f"print('''db:\\n  password: ''' + '{KEY[:5]}' + '{KEY[5:]}')\n1 / 0",
        f"Client('sk-{KEY}')",
        f"print({{'SOME_SECRET': '{KEY[:5]}' + '{KEY[5:]}'}})\n1 / 0",
    ],
)
def test_secrets_are_redacted(shell, source):
    shell.execute(source)
    shell.run("%agent fix sim/ok -o fix")
    assert (KEY in shell["fix"].prompt, "[redacted]" in shell["fix"].prompt) == (False, True)


def test_ordinary_code_is_sent_as_it_is(shell, tmp_path):
    source = f"""def later():
    client = Client(api_key=os.environ["OPENAI_API_KEY"], api_key_name="OPENAI_API_KEY")
    API_KEY=os.getenv("MY_API_KEY", "")
    f(API_KEY=my_variable, token="word", key="price", Key="data/2024/sales.csv")
    return df[["password", "email"]], "{tmp_path}/data.csv", "sk-learn-is-a-nice-library", 0xDEADBEEF, {{city}}"""
    shell.run(source)
    shell.run("%%agent sim/ok --cells 1 -o run\nWell?")
    assert cells_in(shell["run"].state.request.prompt) == [SentCell(source)]


def test_long_output_is_clipped_marked_and_leaves_no_part_of_a_secret(shell, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", KEY)
    shell.run("import os\nprint('first')\nprint(os.environ['DB_PASSWORD'] * 100_000)\nprint('last')")
    assert "partial data" in shell.run("%%agent sim/ok --cells 1 -o run\nWell?")
    [cell] = cells_in(shell["run"].state.request.prompt)
    assert (len(cell.output) < 3200, "\nfirst\n" in cell.output, cell.output.endswith("\nlast")) == (True, True, True)
    assert not re.search(r"hun|789", cell.output)


def test_nothing_is_sent_unasked_and_the_python_form_sends_the_same(shell):
    shell.run("from nbfallback import Agent, recent_cells\nprint('private')")
    shell.run("%%agent sim/ok -o run\nWell?")
    assert shell["run"].prompt == "Well?"
    shell.run("%%agent sim/ok --cells 1 -o run\nWell?")
    for _ in range(2):
        shell.run("same = Agent('sim/ok').run('Well?', attach=recent_cells(1))")
        assert shell["same"].id == shell["run"].id
    for count, complaint in {"0": "1 or more", "999": "last 200", "x": "invalid int"}.items():
        assert complaint in str(shell.fail(f"%%agent sim/ok --cells {count}\nWell?"))


def test_outside_a_notebook_there_are_no_cells():
    with pytest.raises(UsageError, match="no cells here"):
        recent_cells(1)


def test_output_keeps_both_ends_however_it_is_written():
    rng = random.Random(1)
    for _ in range(200):
        output, whole = Output(), ""
        for _ in range(rng.randrange(8)):
            text = "".join(rng.choices("abcdef", k=7)) * rng.choice([0, 1, 100, 1500, 9000])
            output.add(text)
            whole += text
        start, *end = output.pieces()
        assert whole.startswith(start)
        assert start == whole if not end else whole.endswith(end[0]) and len(end[0]) >= KEPT_CHARACTERS
        assert sum(map(len, output.pieces())) <= 3 * KEPT_CHARACTERS


def test_a_cell_is_read_back_as_it_was_sent():
    rng = random.Random(2)
    for _ in range(300):
        texts = ["".join(rng.choices(["a", "\n", "<b>", "</source>", " "], k=rng.randrange(4))) for _ in range(3)]
        cell = SentCell(*texts)
        assert cells_in(Message("user", (Text("Hi"), cell.as_part()))) == [cell]
