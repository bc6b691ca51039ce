"""What only a file can suffer: a full disk, wrong permissions, damage, a lock, growth."""

import os
import resource
import shutil
import signal
import sqlite3
import stat
import subprocess
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from nbfallback import Agent, Journal, JournalError, RunPausedError, UsageError, tool
from nbfallback.simulator import call, simulate
from tests.contract.test_claims import stepper
from tests.support.workers import Worker, die, mark, marks


def bumps(where, steps=2, before=lambda: None, result=None):
    def bump():
        mark("bumps")
        before()
        return result

    model = simulate(*[call("bump")] * steps, "done")
    return Agent(model, tools=[bump], journal=where, max_steps=steps + 1).run("go", run_id="r").text


def closed_journal(path):
    Agent("sim/ok", journal=path).run("hi " * 5000)
    Journal(path).close()
    return Path(shutil.copy(path, f"copy-{path}"))


def test_the_default_journal_is_private_ignored_and_made_by_the_first_write():
    subprocess.run(["git", "init", "-q"], check=True)
    assert Journal().runs().empty
    assert not Path(".nbfallback").exists()
    Agent("sim/ok").run("hi")
    assert [stat.S_IMODE(os.stat(path).st_mode) for path in (".nbfallback", ".nbfallback/journal.db")] == [0o700, 0o600]
    assert subprocess.run(["git", "status", "--porcelain"], capture_output=True, check=True).stdout == b""


def test_the_variable_moves_it(monkeypatch):
    monkeypatch.setenv("NBFALLBACK_JOURNAL", "odd ?#% name.db")
    Agent("sim/ok").run("hi")
    assert len(Journal("odd ?#% name.db").runs()) == 1


def test_a_mistyped_path_names_the_nearest_and_writes_nothing():
    os.mkdir("journals")
    Agent("sim/ok", journal="journals/class.db").run("hi")
    with pytest.raises(JournalError, match="Did you mean 'journals'"):
        Agent("sim/ok", journal="jornals/class.db").run("hi")
    with pytest.raises(JournalError, match=r"Did you mean 'class\.db'"):
        Journal("journals/clas.db").runs()
    with pytest.raises(JournalError, match="not a file"):
        Journal("journals")
    with pytest.raises(UsageError, match="sqlite:// URL"):
        Journal("sqlite:///class.db")
    assert os.listdir() == ["journals"]


def test_deleting_the_folder_starts_afresh():
    agent = Agent("sim/ok")
    agent.run("hi")
    shutil.rmtree(".nbfallback")
    assert not agent.run("hi").replayed
    assert agent.run("hi").replayed


def test_deleting_it_mid_run_stops_the_run():
    with pytest.raises(JournalError, match="deleted or replaced"):
        bumps(None, before=lambda: shutil.rmtree(".nbfallback"))
    assert len(marks("bumps")) == 1


def change(path, sql):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(sql)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("city,price\n" * 100), "is not a journal"),
        (lambda path: (path.unlink(), change(path, "CREATE TABLE runs (x)")), "another program's database"),
        (lambda path: change(path, "UPDATE nbfallback SET format = 99"), "format 99, newer"),
        (lambda path: os.truncate(path, 9000), "is damaged"),
        (
            lambda path: path.write_bytes(path.read_bytes()[:4096] + b"\xff" * (path.stat().st_size - 4096)),
            "is damaged",
        ),
    ],
)
def test_a_wrong_file_is_refused_by_name_and_left_untouched(spoil, cause):
    path = closed_journal("j.db")
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(JournalError, match=f"{path}.*{cause}"):
        bumps(path)
    assert path.read_bytes() == before
    assert marks("bumps") == []


def test_a_lost_record_is_noticed():
    path = closed_journal("j.db")
    change(path, "DELETE FROM records WHERE kind = 'response'")
    with pytest.raises(JournalError, match="is damaged"):
        Agent("sim/ok", journal=path).run("hi " * 5000)


def fill_the_disk_in_the_first_tool():
    def no_more_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, -1))

    return bumps("j.db", before=no_more_room)


def test_a_full_disk_stops_the_run_before_the_next_tool():
    error = Worker(fill_the_disk_in_the_first_tool).outcome()
    assert isinstance(error, JournalError)
    assert "disk is full" in str(error)
    with pytest.raises(RunPausedError, match="in doubt") as raised:
        bumps("j.db")
    assert len(marks("bumps")) == 1
    assert raised.value.run.resolve(None).text == "done"
    assert len(marks("bumps")) == 2


def test_a_journal_that_filled_up_goes_on_in_the_same_process():
    def room(pages):
        with Journal("j.db").store.driver.writing() as db:
            db.query(f"PRAGMA max_page_count = {pages}")

    ran = []

    @tool(effect="read")
    def look():
        return "x" * 90_000

    @tool(effect="write")
    def pay():
        ran.append("paid")

    agent = Agent(simulate(call(look), call(pay), "done"), tools=[look, pay], journal="j.db")
    room(30)
    with pytest.raises(JournalError, match="disk is full") as raised:
        agent.run("go")
    assert ran == []
    assert raised.value.run.status == "failed"
    assert list(agent.journal.runs().status) == ["failed"]
    room(10**6)
    assert agent.run("go").text == "done"
    assert ran == ["paid"]


def as_nobody(folder, name, prompt):
    model = simulate("hi")
    Agent(model, journal=":memory:").run("imports, while the interpreter's files can still be read")
    if os.geteuid() == 0:
        os.setuid(65534)
    try:
        return Agent(model, journal=f"{folder}/{name}").run(prompt).replayed
    except JournalError as error:
        return str(error), model.request_count - 1


def test_a_read_only_folder_replays_and_refuses_new_work():
    with tempfile.TemporaryDirectory() as folder:
        Agent(simulate("hi"), journal=f"{folder}/j.db").run("known")
        Journal(f"{folder}/j.db").close()
        os.chmod(f"{folder}/j.db", 0o444)
        os.chmod(folder, 0o555)
        assert Worker(as_nobody, folder, "j.db", "known").outcome() is True
        for name in ("j.db", "new.db"):
            message, requests = Worker(as_nobody, folder, name, "new").outcome()
            assert "read-only" in message, message
            assert requests == 0, message


def test_a_long_write_lock_is_waited_out(thorough):
    Agent("sim/ok", journal="j.db").run("hi")
    with closing(sqlite3.connect("j.db", check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        threading.Timer(6 if thorough else 1, other.rollback).start()
        workers = [Worker(stepper, "j.db", f"run{n}", 100 if thorough else 5) for n in range(8)]
        assert [worker.outcome() for worker in workers] == ["done"] * 8


def killed_inside_delete():
    journal = Journal("j.db")
    with journal.store.driver.writing() as db:
        db.execute_many = lambda sql, rows: die()  # between the run's row and its records
    journal.delete("r1")


def test_a_killed_delete_deletes_nothing():
    agent = Agent("sim/echo", journal="j.db")
    agent.run("add 1 and 2", run_id="r1")
    assert Worker(killed_inside_delete).outcome() == "killed"
    assert agent.run("add 1 and 2", run_id="r1").replayed
    agent.journal.delete("r1")
    assert agent.run("add 5 and 6", run_id="r1").text == "add 5 and 6"


def test_every_commit_is_flushed_into_the_file_itself():
    assert bumps("j.db") == "done"
    with Journal("j.db").store.driver.writing() as db:
        assert db.query("PRAGMA journal_mode") == [("truncate",)]
        assert db.query("PRAGMA synchronous") == [(2,)]


def test_a_copy_of_the_idle_file_is_a_whole_journal():
    agent = Agent("sim/echo", journal="j.db")
    for number in range(10):
        agent.run(f"run {number}")
    subprocess.run(["cp", "j.db", "copy.db"], check=True)
    assert Journal("copy.db").records().equals(agent.journal.records())
    assert len(Journal("copy.db").runs()) == 10


def send_to(name):
    @tool(effect="write")
    def send(to: str):
        mark("sent", to)

    return Agent(simulate(call(send, to="{prompt}"), "done"), tools=[send], journal="work/j.db").run(name).replayed


@pytest.mark.parametrize(
    "touch",
    [
        lambda: [path.read_bytes() for path in Path("work").rglob("*") if path.is_file()],
        lambda: shutil.copytree("work", "backup"),
        lambda: shutil.make_archive("backup", "zip", "work"),
    ],
)
def test_a_process_may_read_the_folder_of_its_own_journal(touch):
    os.mkdir("work")
    send_to("ann")
    touch()
    Worker(send_to, "bob").outcome()
    send_to("cy")
    Worker(send_to, "dee").outcome()
    send_to("eve")
    names = ["ann", "bob", "cy", "dee", "eve"]
    assert [Worker(send_to, name).outcome() for name in names] == [True] * 5
    assert marks("sent") == names


def test_closing_the_file_in_the_middle_of_a_transaction_lets_no_other_process_in():
    os.mkdir("work")
    send_to("ann")
    with Journal("work/j.db").store.driver.writing() as db:
        db.execute("UPDATE runs SET prompt = 'changed'")
        Path("work/j.db").read_bytes()
        other = Worker(send_to, "bob")
        time.sleep(1)
        assert marks("sent") == ["ann"]
    assert other.outcome() is False
    assert list(Journal("work/j.db").runs().prompt) == ["changed", "bob"]


def test_size_is_linear_in_steps_and_prune_gives_it_back(thorough):
    sizes = {}
    for steps in (10, 100, 2000 if thorough else 400):
        journal = Journal(f"steps{steps}.sqlite")
        bumps(journal, steps, result="x" * 2000)
        assert os.stat(f"{journal.name}-journal").st_size == 0
        journal.close()
        sizes[steps] = journal.size()
    small, large = ((sizes[steps] - sizes[10]) / (steps - 10) for steps in list(sizes)[1:])
    assert large == pytest.approx(small, rel=0.1)
    assert large < 6000
    journal.prune("0s", include_writes=True)
    assert journal.size() < sizes[10]
