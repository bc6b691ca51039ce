"""What only a server can suffer. The shared contract runs with `pytest tests/contract --postgres`."""

import traceback

import pytest

from nbfallback import Agent, Journal, JournalError, NbfallbackError, RunPausedError
from nbfallback.simulator import call, simulate
from tests.support.postgres import PASSWORD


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
