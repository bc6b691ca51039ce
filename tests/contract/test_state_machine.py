"""Seeded sequences of all that a user does keep the promises: no lost record, and no write twice without a decision.

Two or three processes, each with an IPython shell, share one journal. They run, edit, sample and fork cells, change
their data and their folder, and are interrupted and killed. All the while each reads the journal's own folder.
"""

import os
import random
import shutil
import sqlite3
import tempfile
import threading
import uuid
from collections import Counter
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from nbfallback import Agent, Journal, ModelError, RunBusyError, RunPausedError, ToolError, tool
from nbfallback.simulator import call, simulate
from tests.support.workers import Worker, context, die, mark, marks

PAYEES = {"ann": {"effect": "write"}, "bob": {"effect": "write", "approval": True}, "cy": {"effect": "idempotent"}}
"""Each has a cell of its own."""
MISHAPS = [
    *((how, where) for how in ("kill", "interrupt") for where in ("look", "before paying", "after paying")),
    ("refuse", "before paying"),
    ("kill", "at a random moment"),
]


@dataclass
class Cell:
    """Look at the balance, pay it, look again. `mishap` is a way to go wrong, and the place where that happens."""

    payee: str
    log: str
    wording: int = 0
    sample: int = 1
    balance: int = 1
    primary_is_up: bool = False
    mishap: tuple | None = None
    fork: bool = False

    def reach(self, place):
        how, where = self.mishap or (None, None)
        if where == place and how == "kill":
            die()
        if where == place:
            raise KeyboardInterrupt if how == "interrupt" else ToolError("the bank is closed")

    def look(self):
        self.reach("look")
        return self.balance

    def pay(self, amount: int, memo: str, idempotency_key: str):
        self.reach("before paying")
        # A service drops a request whose key it knows. A `write` is not meant to rely on that.
        key = idempotency_key if PAYEES[self.payee]["effect"] == "idempotent" else uuid.uuid4().hex
        mark(self.log, f"paid|{self.payee}|{key}")
        self.reach("after paying")

    def reply(self, request):
        mark(self.log, "asked")
        step, seen = len(request.messages) // 2, getattr(request.messages[-1].parts[0], "content", "")
        memo = f"Worded anew: {uuid.uuid4().hex}"
        return [call("look"), call("pay", amount=seen, memo=memo), call("look"), f"left with {seen}"][step]

    def run(self):
        models = [simulate(self.reply, name=name) for name in ("primary", "backup")]
        models[0].set("ok" if self.primary_is_up else "503")
        tools = [tool(self.look, effect="read"), tool(self.pay, **PAYEES[self.payee])]
        try:
            run = Agent(models, tools=tools, retries=0).run(f"pay {self.payee} ({self.wording})", sample=self.sample)
            assert run.stale or run.text == f"left with {self.balance}"
            return (run.fork(2) if self.fork else run).id
        except RunPausedError as paused:
            return paused.run.id
        except ModelError as error:
            assert error.run.model == "sim/primary"  # The pin holds although the backup is up.
            assert not self.primary_is_up
        except (KeyboardInterrupt, RunBusyError):
            pass


def disturb(folder, way):
    """Each of these opens and closes the journal's file, which drops the process's POSIX locks on it."""
    with suppress(FileNotFoundError, shutil.Error), tempfile.TemporaryDirectory() as scratch:
        if way == "copy":
            shutil.copytree(folder, f"{scratch}/copy")
        elif way == "archive":
            shutil.make_archive(f"{scratch}/archive", "tar", folder)
        else:
            [path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()]


@contextmanager
def disturbing(folder, way):
    ended = threading.Event()

    def keep_on():
        while not ended.wait(0.001):
            disturb(folder, way)

    thread = threading.Thread(target=keep_on)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def kernel(where, folder, pipe):
    """Runs the cells that it is sent. A file's journal is named from the working folder, as the default one is."""
    os.chdir(folder)
    os.environ["NBFALLBACK_JOURNAL"] = "journal.db" if where.startswith(folder) else where
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}), ipython_dir=folder)
    shell.run_cell("import warnings, nbfallback; warnings.simplefilter('ignore'); nbfallback.Journal();")
    while True:
        code, cell_id, cell, way, seconds_to_live = pipe.recv()
        if seconds_to_live is not None:
            threading.Timer(seconds_to_live, die).start()
        shell.user_ns.update(cell=cell, outcome=None)
        with disturbing(folder, way):
            result = shell.run_cell(code, cell_id=cell_id)
        if seconds_to_live is None:
            pipe.send(result.error_in_exec or shell.user_ns["outcome"])


class Notebook:
    def __init__(self, where, log, seed):
        self.where, self.log, self.chance = where, log, random.Random(seed)
        self.folder = tempfile.mkdtemp(dir=os.getcwd()) if "://" in where else os.path.dirname(where)
        self.journal = Journal(where)
        self.kernels = [None] * self.chance.choice([2, 3])
        self.cells = [Cell(payee, log) for payee in self.chance.sample(sorted(PAYEES), 2)]
        self.allowed = Counter({payee: 1 for payee, declared in PAYEES.items() if "approval" not in declared})
        """How many payments to each payee the user has asked for or agreed to."""
        self.records = set()
        self.random_kills = 0

    def close(self):
        for worker, _ in filter(None, self.kernels):
            worker.kill()
        self.journal.close()

    def send(self, number, code, cell=None):
        if self.kernels[number] is None:
            ours, theirs = context.Pipe()
            self.kernels[number] = Worker(kernel, self.where, self.folder, theirs), ours
            theirs.close()
        dies = cell is not None and cell.mishap == ("kill", "at a random moment")
        self.random_kills += dies
        way, moment = self.chance.choice(["read", "copy", "archive"]), self.chance.uniform(0, 0.06)
        self.kernels[number][1].send((code, cell and cell.payee, cell, way, moment if dies else None))

    def wait(self, number):
        worker, pipe = self.kernels[number]
        assert pipe.poll(90), "the kernel hangs"
        try:
            outcome = pipe.recv()
        except EOFError:
            assert worker.outcome() == "killed"
            self.kernels[number] = None
            return
        if isinstance(outcome, BaseException):
            raise outcome
        assert outcome is None or outcome in self.journal

    def run(self, *cells):
        """Each in a kernel of its own, at the same time."""
        numbers = self.chance.sample(range(len(self.kernels)), len(cells))
        for number, cell in zip(numbers, cells, strict=True):
            cell.mishap = self.chance.choice(MISHAPS) if self.chance.random() < 0.3 else None
            self.send(number, f"outcome = cell.run()  # {cell.payee} {cell.wording} {cell.sample}", cell)
        for number in numbers:
            self.wait(number)

    def rerun(self, cell):
        self.run(cell)

    def edit(self, cell):
        cell.wording = self.chance.randrange(3)
        self.run(cell)

    def sample(self, cell):
        cell.sample = self.chance.randint(1, 2)
        self.run(cell)

    def fork(self, cell):
        cell.fork = not cell.fork
        self.run(cell)

    def change_data(self, cell):
        cell.balance, cell.primary_is_up = self.chance.randint(1, 3), self.chance.random() < 0.5
        self.run(cell)

    def change_folder(self, cell):
        number = self.chance.randrange(len(self.kernels))
        self.send(number, "import os; os.makedirs('inner', exist_ok=True); os.chdir('inner')")
        self.wait(number)
        self.run(cell)

    def run_everywhere(self, cell):
        self.run(*(self.chance.choice(self.cells) for _ in self.kernels))

    def decide(self, cell):
        runs = [self.journal[run_id] for run_id in self.journal.runs(search=f"pay {cell.payee}").run_id]
        waiting = [run for run in runs if run.pending]
        if waiting:
            run = self.chance.choice(waiting)
            [question] = run.pending
            decision = self.chance.choice(question.choices)
            self.allowed[cell.payee] += decision in ("approve", "retry")
            arguments = ["skipped"] if decision == "resolve" else []
            getattr(run, decision)(*arguments, resume=False)
        self.run(cell)

    def play(self, steps):
        moves = [self.rerun, self.edit, self.sample, self.fork, self.change_data, self.change_folder]
        moves += [self.run_everywhere] * 2 + [self.decide] * 3
        for _ in range(steps):
            self.chance.choice(moves)(self.chance.choice(self.cells))
            self.check_that_no_payment_lacks_consent()
            self.check_that_no_record_is_lost()
        self.check_that_no_recorded_step_is_asked_again()
        self.check_that_only_a_cell_that_wrote_is_asked()
        if os.path.exists(self.where):
            self.check_the_file()

    def payments(self):
        return Counter(line.split("|")[1] for line in set(marks(self.log)) if line.startswith("paid"))

    def check_that_no_payment_lacks_consent(self):
        assert self.payments() <= self.allowed

    def check_that_no_record_is_lost(self):
        rows = self.journal.sql("SELECT run_id, key, body FROM records")
        records = set(rows.itertuples(index=False))
        assert records >= self.records
        self.records = records
        assert sum(row.key.count(":intent") for row in records) >= self.payments().total()

    def check_that_no_recorded_step_is_asked_again(self):
        runs = self.journal.runs().set_index("run_id")
        responses = self.journal.records().query("kind == 'response'")
        assert (responses.groupby("run_id").name.nunique() == 1).all()
        assert responses.groupby("run_id").size().to_dict() == runs.steps[runs.steps > 0].to_dict()
        assert len(self.journal.attempts().query("outcome == 'ok'")) == (~responses.inherited).sum()
        # The simulator composes a reply before it fails, so failed attempts are in the log too. Only a kill during
        # a request loses attempts: at most one for each of the two models.
        unrecorded = marks(self.log).count("asked") - len(self.journal.attempts())
        assert 0 <= unrecorded <= 2 * self.random_kills

    def check_that_only_a_cell_that_wrote_is_asked(self):
        for run_id in self.journal.runs().run_id:
            run = self.journal[run_id]
            for question in run.pending:
                if question.reason == "repeat":
                    assert self.journal[question.earlier_run].prompt.split()[1] == run.prompt.split()[1]

    def check_the_file(self):
        """The kernels are idle, so a copy of the file alone must be the whole journal."""
        records = self.journal.records()
        copy = shutil.copy(self.where, f"{self.log}.db")
        assert Journal(copy).records().equals(records)
        for path in (self.where, copy):
            with closing(sqlite3.connect(path)) as db:
                assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("half", [0, 1])
def test_any_order_of_mishaps(new_place, thorough, tmp_path, half):
    payments = 0
    for seed in range(half, 500 if thorough else 12, 2):
        print(f"seed {seed}")
        with closing(Notebook(new_place(), str(tmp_path / f"log{seed}"), seed)) as notebook:
            notebook.play(steps=14)
            payments += notebook.payments().total()
    assert payments > 0
