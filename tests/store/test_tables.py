"""The journal's DataFrames. With `--postgres` these run on a PostgreSQL server."""

import threading
from contextlib import suppress
from datetime import date, datetime, timedelta

import pandas as pd
import pytest

from nbfallback import Agent, Journal, ModelError, UsageError, tool, with_model_fallback
from nbfallback.simulator import call, fail, serve, simulate
from tests.support.journals import fill, fill_in_doubt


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


def test_a_search_covers_the_whole_prompt_until_the_run_is_deleted(where):
    journal = Journal(where)
    run = Agent("sim/ok", journal=journal).run(f"{'Background. ' * 100}Write to Zoë.", run_id="long")
    fork = run.fork(1)
    assert ids(journal.runs(search="to ZOË")) == ["long", fork.id]
    journal.export("runs.jsonl")
    journal.delete(["long", fork])
    assert journal.sql("SELECT * FROM long_prompts").empty
    journal.import_("runs.jsonl")
    assert journal.count(search="to zoë") == 2


def test_a_model_that_only_failed_is_found(journal):
    assert ids(journal.runs(tried="sim/401")) == ["broken"]
    assert journal.count(tried="sim/primary") == 12
    assert journal.count(tried="sim/prim") == journal.count(tried="SIM/PRIMARY") == journal.count(tried="%") == 0
    assert journal.runs("compare")["tried"].item() == "sim/primary,sim/backup"


def test_runs_are_filtered_by_time(journal):
    middle = journal.runs()["created_at"][5] - timedelta(microseconds=2)
    local = middle.to_pydatetime().astimezone().replace(tzinfo=None)
    for when in (middle, local, pd.Timestamp(local), local.isoformat()):
        assert (journal.count(until=when), journal.count(since=when)) == (5, 8)
    for earlier in ("1h", timedelta(hours=1), date(2020, 1, 1), "2020-01-01", datetime(2020, 1, 1)):
        assert (journal.count(until=earlier), journal.count(since=earlier)) == (0, 13)


def test_batches_have_names_and_can_be_picked(journal):
    agent, rows = Agent("sim/ok", journal=journal), pd.DataFrame({"city": ["Oslo", "Lima", "Pune"]})
    agent.map(rows, "Rate\n{city}.")
    agent.map(rows[:2], f"{'Follow these rules. ' * 30}Where is {{city}}?")
    batches = journal.batches()
    assert batches["runs"].tolist() == [3, 2]
    assert batches["name"][0] == "Rate {city}."
    assert batches["name"][1].endswith("Where is {city}?")
    assert [journal.count(batch=each) for each in (batches["batch"][0], "where is", "none", "no such")] == [3, 2, 13, 0]


def test_a_runs_relatives_are_found_from_any_of_them(journal):
    agent = Agent("sim/ok", journal=journal)
    first = agent.run("One")
    second = agent.run("Two", after=first)
    family = [first.id, second.id, second.fork(1).id, first.fork(1).id]
    for member in family:
        assert ids(journal.runs(related_to=member)) == family
    assert journal.count(related_to="broken") == 1


def test_a_run_is_stale_for_as_long_as_its_data_differs(where):
    journal, stock = Journal(where), [3]

    def look() -> int:
        return stock[0]

    def send() -> str:
        return "sent"

    def stale_after_running(*tools):
        model = simulate(*(call(each.name) for each in tools), "Done.")
        run = Agent(model, tools=tools, journal=journal).run("Go")
        return journal.runs(related_to=run)["stale"].notna().tolist()

    read, write = tool(look, effect="read"), tool(send, effect="write")
    assert [stale_after_running(read), stale_after_running(read, write)] == [[False], [False]]
    stock[0] = 4
    assert stale_after_running(read) == [True, False]
    with pytest.warns(UserWarning, match="Stale"):
        assert stale_after_running(read, write) == [True]
    assert "look() now gives another result" in set(journal.runs()["stale"])
    stock[0] = 3
    assert [stale_after_running(read), stale_after_running(read, write)] == [[False, True], [False]]


def test_a_write_in_doubt_is_listed_as_paused_until_it_is_settled(where):
    journal = Journal(where)
    doubt = fill_in_doubt(journal)
    assert ids(journal.runs(status="paused")) == [doubt.id]
    doubt.resolve("sent", resume=False)
    assert journal.count(status="paused") == 0


def test_stalls_are_counted_with_the_time_to_first_output(where):
    journal = Journal(where)

    def ask(number, first, second):
        models = [simulate("Hi", name="p", **first), simulate("Hi", name="q", **second)]
        Agent(with_model_fallback(models, hedge_after=0.1), journal=journal).run(f"Go {number}")

    for number in range(3):
        ask(number, {"fault": "stall"}, {})
    ask(3, {"latency": 0.3}, {"fault": "stall"})  # A hedge that loses has not had its chance.
    summary, attempts = journal.summary().set_index("model"), journal.attempts().query("model == 'sim/p'")
    assert summary[["wins", "failures", "stalls"]].values.tolist() == [[1, 3, 3], [3, 0, 0]]
    waits = sorted(attempts["first_output"].fillna(attempts["seconds"]))
    assert summary.loc["sim/p", ["first_output_p50", "first_output_p95"]].tolist() == [waits[1], waits[3]]


def test_an_answer_that_broke_off_has_an_unknown_cost(where):
    with serve(cut=simulate(["Half an", fail("midstream")])) as server, suppress(ModelError):
        Agent(server.model("cut", prices={"input": 1, "output": 1}), journal=where).run("Hello")
    assert Journal(where).summary()["cost"].isna().tolist() == [True]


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
        ({"since": "last week"}, "is not a time"),
        ({"until": 2027}, "is not a time"),
        ({"related_to": "nothing"}, "There is no run"),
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

    agent = Agent(simulate(call("wait"), "Done."), tools=[tool(wait, effect="write")], journal=journal)
    worker = threading.Thread(target=agent.run, args=["Wait."], kwargs={"run_id": "slow"})
    worker.start()
    assert inside.wait(60)
    assert ids(journal.runs(status="running")) == ids(journal.claims().query("alive")) == ["slow"]
    assert journal.count(status="interrupted") == journal.count(status="paused") == 0
    go.set()
    worker.join()
    assert journal.count(status="running") == 0
    assert journal.claims().empty
    assert journal.claims("slow")[["epoch", "alive"]].values.tolist() == [[1, False]]
