"""The journal's DataFrames. With `--postgres` these run on a PostgreSQL server."""

import threading

import pandas as pd
import pytest

from nbfallback import Agent, Journal, UsageError, tool
from nbfallback.simulator import call, serve, simulate
from tests.support.journals import fill


@pytest.fixture
def where(request):
    return request.getfixturevalue("postgres_url") if request.config.getoption("--postgres") else "journal.db"


@pytest.fixture
def journal(where):
    return fill(where)


def ids(table):
    return list(table["run_id"])


@pytest.mark.parametrize("name", ["runs", "attempts", "tool_calls", "records", "claims", "summary", "outcomes"])
def test_an_empty_table_has_the_types_of_a_full_one(where, name):
    empty = getattr(Journal(where), name)()
    full = getattr(fill(where), name)(*["compare"] * (name == "claims"))
    assert empty.empty
    assert not full.empty
    pd.testing.assert_series_equal(empty.dtypes, full.dtypes)


def test_runs_are_filtered(journal):
    assert ids(journal.runs(status="paused")) == ["report"]
    assert ids(journal.runs(model="sim/backup", search="describe")) == [f"city-{n}" for n in (1, 3, 4, 6, 8, 9)]
    assert ids(journal.runs("broken")) == ids(journal.runs(search="UNAUTHORIZED")) == ["broken"]
    assert journal.count() == 13
    assert journal.count(status="done", model="sim/primary") == 4


def test_a_search_is_plain_text_in_any_case(journal):
    assert ids(journal.runs(search="%")) == ["broken"]
    assert ids(journal.runs(search=" ålesund ")) == ids(journal.runs(search="ÅLESUND")) == ["city-2"]
    for text in ("city_1", "' OR 1=1 --", "!", "?%", "\\", "\0", "\ud800"):
        assert journal.count(search=text) == 0


def test_pages_hold_each_run_once(journal):
    pages = [ids(journal.runs(newest_first=True, limit=5, offset=start)) for start in (0, 5, 10, 15)]
    assert [len(page) for page in pages] == [5, 5, 3, 0]
    assert [run for page in pages for run in page] == ids(journal.runs())[::-1]
    assert ids(journal.runs(offset=12)) == ["compare"]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"status": "pasued"}, "Did you mean 'paused'"),
        ({"limit": -1}, "limit is a whole number"),
        ({"offset": 1.5}, "offset is a whole number"),
        ({"search": 3}, "search is a string"),
        ({"search": "x" * 2000}, "1,000 characters"),
    ],
)
def test_a_bad_filter_is_refused(where, asked, message):
    with pytest.raises(UsageError, match=message):
        Journal(where).runs(**asked)


def test_the_summary_agrees_with_the_attempts(journal):
    journal["compare"].fork(3)  # what it inherits must not count twice
    attempts, summary = journal.attempts(), journal.summary().set_index("model")
    assert list(summary.index) == ["sim/401", "sim/backup", "sim/primary"]
    assert summary["wins"].tolist() == [0, 10, 5]
    assert summary["failures"].tolist() == [1, 0, 7]
    for model in ("sim/backup", "sim/primary"):
        won = attempts[(attempts["model"] == model) & (attempts["outcome"] == "ok")]
        assert summary.loc[model, "cost"] == pytest.approx(won["cost"].sum())
        assert summary.loc[model, "first_output"] == pytest.approx(won["first_output"].mean())
        assert summary.loc[model, "seconds_p50"] == sorted(won["seconds"])[(len(won) - 1) // 2]
        assert summary.loc[model, "seconds_p95"] == won["seconds"].max()
    counted = journal.outcomes().set_index(["model", "outcome"])["attempts"]
    assert counted.to_dict() == attempts.groupby(["model", "outcome"]).size().to_dict()


def test_an_unknown_price_is_missing_from_the_summary(where):
    with serve(free="ok") as server:
        Agent(server.model("free"), journal=where).run("Hello")
    assert Journal(where).summary()["cost"].isna().all()


def test_a_run_is_running_only_while_its_worker_holds_it(where):
    journal, inside, go = Journal(where), threading.Event(), threading.Event()

    def wait() -> bool:
        inside.set()
        return go.wait(60)

    agent = Agent(simulate(call("wait"), "Done."), tools=[tool(wait, effect="read")], journal=journal)
    worker = threading.Thread(target=agent.run, args=["Wait."], kwargs={"run_id": "slow"})
    worker.start()
    assert inside.wait(60)
    assert ids(journal.runs(status="running")) == ids(journal.claims().query("alive")) == ["slow"]
    assert journal.count(status="interrupted") == 0
    go.set()
    worker.join()
    assert journal.count(status="running") == 0
    assert journal.claims().empty
    assert journal.claims("slow")[["epoch", "alive"]].values.tolist() == [[1, False]]
