"""What only a server can suffer. The shared contract runs with `pytest tests/contract --postgres`."""

import shutil
import sqlite3
import threading
import traceback
from contextlib import closing

import psycopg
import pytest

from nbfallback import Agent, Journal, JournalError, NbfallbackError, RunBusyError, RunPausedError, clock
from nbfallback.simulator import call, simulate
from nbfallback.store.schema import MIGRATIONS
from tests.contract.test_claims import holder
from tests.formats.test_released import HERE, cells
from tests.support.postgres import PASSWORD
from tests.support.workers import Worker, mark, marks, wait_until


def sender(url, during):
    sent = []

    def send(n: int):
        sent.append(n)
        if n == 1:
            during()

    model = simulate(call("send", n=1), call("send", n=2), "done")
    return Agent(model, tools=[send], journal=url), model, sent


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_restart_mid_run_is_ridden_out(postgres, postgres_url, mode):
    agent, model, sent = sender(postgres_url, lambda: (postgres.stop(mode), postgres.start()))
    assert agent.run("go", run_id="r").text == "done"
    assert sent == [1, 2]
    assert model.request_count == 3
    assert agent.run("go", run_id="r").replayed


def test_a_server_that_stays_down_stops_the_run_with_no_duplicate(postgres, postgres_url):
    agent, model, sent = sender(postgres_url, postgres.stop)
    try:
        with pytest.raises(JournalError, match="can't be reached"):
            agent.run("go", run_id="r")
    finally:
        postgres.start()
    with pytest.raises(RunPausedError, match="in doubt") as raised:
        agent.run("go", run_id="r")
    assert raised.value.run.resolve("sent").text == "done"
    assert sent == [1, 2]
    assert model.request_count == 3


def test_a_frozen_server_is_given_up_on_and_the_next_run_works(postgres, postgres_url):
    frozen = []

    def freeze():
        frozen.extend(postgres.processes())
        for process in frozen:
            process.suspend()
        threading.Timer(0.5, clock.advance, [60]).start()

    agent, _, sent = sender(postgres_url, freeze)
    try:
        with pytest.raises(JournalError, match="can't be reached"):
            agent.run("go", run_id="r")
    finally:
        for process in frozen:
            process.resume()
    with pytest.raises(RunPausedError, match="in doubt") as raised:
        agent.run("go", run_id="r")
    assert raised.value.run.resolve("sent").text == "done"
    assert sent == [1, 2]


def test_a_worker_is_not_taken_for_dead_after_a_restart(postgres, postgres_url):
    with Worker(holder, postgres_url, "idempotent", claim_ttl=1000) as owner:
        wait_until(lambda: marks("began"))
        postgres.stop()
        postgres.start()
        with pytest.raises(RunBusyError):
            holder(postgres_url, "idempotent")
        mark("go")
        assert owner.outcome() == "ended 1"


def test_a_journal_of_format_1_is_upgraded_and_replays(postgres, postgres_url):
    """The tables are made as release 0.1.0 made them, and filled with the rows of its SQLite journal."""
    old = shutil.copy(HERE / "1/journal.db", "old.db")
    with closing(sqlite3.connect(old)) as source, psycopg.connect(postgres_url) as db:
        db.execute("CREATE SCHEMA nbfallback; SET search_path = nbfallback")
        for statement in [*MIGRATIONS[0], "UPDATE nbfallback SET format = 1"]:
            db.execute(statement)
        for table in ("runs", "records"):
            for row in source.execute(f"SELECT * FROM {table}"):
                db.execute(f"INSERT INTO {table} VALUES ({', '.join(['%s'] * len(row))})", row)
    assert cells(Journal(postgres_url)) == cells(Journal(old))
    assert Journal(postgres_url).records().equals(Journal(old).records())


def test_it_shares_a_database_and_can_name_its_schema(postgres, postgres_url):
    postgres.execute("CREATE TABLE runs (x int); CREATE SCHEMA lesson", postgres_url)
    own = f"{postgres_url}?options=-csearch_path%3Dlesson"
    assert [Agent("sim/ok", journal=url).run("hi").replayed for url in (postgres_url, own, own)] == [False, False, True]
    with pytest.raises(JournalError, match="another program's"):
        Journal(f"{postgres_url}?options=-csearch_path%3Dpublic")


@pytest.mark.parametrize("password", ["wrong-secret", "wrong@secret", "wrong/secret", "wrong%secret", "wrong?secret"])
def test_a_password_is_never_shown(postgres_url, password):
    assert PASSWORD not in repr(Journal(postgres_url))
    with pytest.raises(NbfallbackError) as raised:
        Journal(postgres_url.replace(PASSWORD, password))
    assert "secret" not in "".join(traceback.format_exception(raised.value))
