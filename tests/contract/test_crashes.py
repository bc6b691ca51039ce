"""SIGKILL a real process anywhere in a run with a fallback, parallel tools and an approval, then resume it."""

import asyncio
import os
import random
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from itertools import count

import pytest

from nbfallback import Agent, Journal, RunPausedError, resolve_model, tool
from nbfallback.simulator import call, serve, simulate
from tests.support.workers import Worker, die, mark, marks

SCRIPT = [
    [call("look"), call("charge"), call("notify"), call("log")],
    call("send"),
    call("look"),
    "{look} {charge} {notify} {log} {send}",
]
ANSWER = "seen charge notify log send"
WRITES = ["notify", "log", "send"]


def shop_tools(effects, crash):
    def act(what, note=""):
        if crash == ("before effect", what):
            die()
        mark(effects, f"{what} {note}")
        if crash == ("after effect", what):
            die()
        return what

    @tool(effect="read")
    def look():
        act("look")
        return "seen"

    @tool(effect="idempotent")
    def charge(idempotency_key: str):
        return act("charge", idempotency_key)

    @tool(effect="write")
    async def notify():
        await asyncio.sleep(0.002)
        return act("notify")

    @tool(effect="write")
    def log():
        return act("log")

    @tool(effect="write", approval=True)
    def send():
        return act("send")

    return [look, charge, notify, log, send]


def story(where, url, effects, name, crash=None):
    """Take the run to its end as a user would, approving but never retrying. `crash` says where to die."""
    kind, at = crash or (None, None)

    models = [resolve_model(f"openai-chat/{m}", base_url=f"{url}/v1", api_key="fake") for m in ("primary", "backup")]
    agent = Agent(models, tools=shop_tools(effects, crash), journal=where)
    if kind in ("before commit", "after commit"):
        die_at_commit(agent.journal.store.driver, kind, at)
    if kind == "after seconds":
        threading.Timer(at, die).start()
    began = time.perf_counter()
    try:
        run = agent.run("go", run_id=name)
    except RunPausedError as paused:
        run = paused.run
        if run.pending[0].reason == "approval":
            run.approve()
    if kind == "after seconds":
        time.sleep(60)
    return run.text if run.status == "done" else {q.tool: q.reason for q in run.pending}, time.perf_counter() - began


def die_at_commit(driver, when, number):
    """Die with that transaction's rows written but not committed, or just after its commit."""
    writing, numbers = driver.writing, count(1)

    @contextmanager
    def doomed():
        with writing() as db:
            yield db
            fatal = next(numbers) == number
            if fatal and when == "before commit":
                die()
        if fatal:
            die()

    driver.writing = doomed


@pytest.fixture
def trial(new_place, tmp_path):
    numbers = count()
    with serve(primary=simulate("the primary must not answer"), backup=simulate(*SCRIPT)) as server:

        def crash_and_resume(crash, name=None):
            """Returns how it ended: "done", "in doubt", or "no crash"."""
            where, effects = new_place(), tmp_path / f"effects{next(numbers)}"
            server.set("primary", "503")
            first = Worker(story, where, server.url, effects, name, crash).outcome()
            if first != "killed":
                assert first[0] == ANSWER
                return "no crash"
            journal = Journal(where)
            recorded = journal.records()
            answered = int((recorded.kind == "response").sum())
            assert (recorded.kind == "pin").sum() == min(answered, 1)
            if answered:
                server.set("primary", "ok")
            done_before = Counter(line.split()[0] for line in marks(effects))
            finished = set(recorded.query("kind == 'result'").name) - {"look"}
            resumed_at = time.time()
            ending, _ = Worker(story, where, server.url, effects, name).outcome()
            if ending != ANSWER:
                assert set(ending.values()) == {"doubt"}
                assert set(ending) <= set(WRITES) - finished
                run = journal[journal.runs().run_id.item()]
                for doubtful in ending:
                    run.resolve(doubtful, doubtful) if done_before[doubtful] else run.retry(doubtful)
                assert Worker(story, where, server.url, effects, name).outcome()[0] == ANSWER
            done = Counter(line.split()[0] for line in marks(effects))
            assert [done[write] for write in WRITES] == [1, 1, 1]
            assert all(done[each] == done_before[each] for each in finished)
            assert len({line for line in marks(effects) if line.startswith("charge")}) == 1
            # The dead worker's last request may reach the server late, but it was for an unrecorded step too.
            asked = [entry for entry in server.log if entry.at >= resumed_at]
            assert all(entry.step >= answered for entry in asked)
            assert not answered or all(entry.model == "backup" for entry in asked)
            assert journal.runs()[["status", "model"]].values.tolist() == [["done", "openai-chat/backup"]]
            journal.close()
            if os.path.exists(where):
                with closing(sqlite3.connect(where)) as db:
                    assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            return "done" if ending == ANSWER else "in doubt"

        server.set("primary", "503")
        crash_and_resume.seconds = Worker(story, new_place(), server.url, tmp_path / "timing", None).outcome()[1]
        yield crash_and_resume


@pytest.mark.parametrize(("when", "name"), [("before commit", "named"), ("after commit", None)])
def test_a_kill_at_every_commit(trial, when, name):
    endings = []
    while "no crash" not in endings:
        endings.append(trial((when, len(endings) + 1), name))
    assert len(endings) > 12
    assert {"done", "in doubt"} <= set(endings)


@pytest.mark.parametrize("when", ["before effect", "after effect"])
def test_a_kill_inside_every_tool(trial, when):
    for name in ("look", "charge"):
        assert trial((when, name)) != "no crash"
    for name in WRITES:
        assert trial((when, name)) == "in doubt"


@pytest.mark.timeout(1800)
def test_kills_at_random_moments(trial, thorough):
    moments = random.Random(7)
    endings = Counter(
        trial(("after seconds", moments.uniform(0, trial.seconds)), moments.choice(["named", None]))
        for _ in range(500 if thorough else 12)
    )
    print(endings)
    assert "no crash" not in endings
