"""Batches on a Dask cluster of worker processes, on loopback, with a PostgreSQL journal."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pandas as pd
import pytest
from distributed import Client, LocalCluster

from nbfallback import Agent, JournalError, LimitError, ModelError, UsageError, tool
from nbfallback.simulator import call, simulate
from nbfallback.simulator.server import serve
from tests.support.kernel import Kernel
from tests.support.postgres import PASSWORD
from tests.support.workers import mark, marks, wait_until

LOCAL = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
WORKERS = 3


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dask")
    with LocalCluster(n_workers=WORKERS, threads_per_worker=1, local_directory=str(folder), **LOCAL) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(WORKERS)
        yield client
        plugins = client.run(lambda dask_worker: list(dask_worker.plugins)).values()
        assert not [name for names in plugins for name in names if name.startswith("nbfallback")]


def numbers(count):
    return pd.DataFrame({"n": range(count)})


def statuses(result):
    return result["status"].value_counts().to_dict()


def test_a_worker_is_killed_between_steps_and_every_row_is_finished_with_one_write(client, postgres_url, tmp_path):
    sent = tmp_path / "sent"

    @tool(effect="write")
    def send(to: str):
        mark(sent, f"{to} {os.getpid()}")

    with serve(m=simulate(call(send, to="{prompt}"), "sent {prompt}")) as server:
        agent = Agent(server.model("m"), tools=[send], journal=postgres_url)

        def all_rows_in_flight_are_stalled():
            return sum(entry.outcome == "open" for entry in server.log) == 12

        with ThreadPoolExecutor() as pool:
            batch = pool.submit(agent.map, numbers(300), "{n}", jobs=12, client=client)
            wait_until(lambda: len(marks(sent)) > 100 or batch.done())
            server.set("m", "stall")
            wait_until(lambda: all_rows_in_flight_are_stalled() or batch.done())
            owners = agent.journal.sql("SELECT owner FROM runs WHERE owner IS NOT NULL ORDER BY wrote DESC")["owner"]
            os.kill(int(owners[0].split(":")[-2]), signal.SIGKILL)
            wait_until(lambda: any(entry.outcome == "disconnected" for entry in server.log))
            server.set("m", "ok")
            result = batch.result()
    assert result["text"].tolist() == [f"sent {n}" for n in range(300)]
    rows, processes = zip(*(line.split() for line in marks(sent)), strict=True)
    assert sorted(map(int, rows)) == list(range(300))
    assert len(set(processes)) >= WORKERS
    assert str(os.getpid()) not in processes


def test_a_worker_that_dies_inside_a_write_leaves_it_in_doubt_and_never_repeats_it(client, postgres_url, tmp_path):
    sent = tmp_path / "sent"

    @tool(effect="write")
    def send(to: str):
        mark(sent, to)
        if to == "20":
            os.kill(os.getpid(), signal.SIGKILL)

    agent = Agent(simulate(call(send, to="{prompt}"), "sent"), tools=[send], journal=postgres_url)
    result = agent.map(numbers(40), "{n}", jobs=6, client=client)
    assert set(result["status"]) == {"done", "paused"}
    assert "in doubt" in result["error"][20]
    for n, run_id in result.loc[result["status"] == "paused", "run_id"].items():
        run = agent.journal[run_id]
        run.resolve("ok", resume=False) if str(n) in marks(sent) else run.retry(resume=False)
    assert statuses(agent.map(numbers(40), "{n}", client=client)) == {"done": 40}
    assert sorted(map(int, marks(sent))) == list(range(40))


def test_a_row_that_kills_every_worker_that_tries_it_fails_alone(client, postgres_url):
    @tool(effect="read")
    def look(at: str):
        if at == "1":
            os.kill(os.getpid(), signal.SIGKILL)

    agent = Agent(simulate(call(look, at="{prompt}"), "seen"), tools=[look], journal=postgres_url)
    result = agent.map(numbers(3), "{n}", jobs=1, client=client)
    assert result["status"].tolist() == ["done", "failed", "done"]
    assert "worker died" in result["error"][1]


@pytest.mark.parametrize("database", ["postgres", "a file on this machine"])
def test_the_result_is_what_one_process_gives(client, postgres_url, database):
    @dataclass
    class Echo:
        said: int

    journal = postgres_url if database == "postgres" else "j.db"
    agent = Agent(simulate('{"said": {prompt}}', price=5), output=Echo, journal=journal)
    result = agent.map(numbers(30), "{n}", client=client)
    assert result["said"].tolist() == list(range(30))
    pd.testing.assert_frame_equal(agent.replace(replay_only=True).map(numbers(30), "{n}"), result)


def test_cool_downs_budget_and_stops_cover_the_whole_cluster(client, postgres_url):
    with serve(primary="503", backup=simulate("ok")) as server:
        models = [server.model(name, prices={"input": 1e6, "output": 0}) for name in ("primary", "backup")]
        agent = Agent(models, journal=postgres_url)
        result = agent.map(numbers(200), "{n}", jobs=6, client=client)
        assert statuses(result) == {"done": 200}
        assert server.request_count("primary") < 24 * WORKERS  # Each worker finds the outage for itself.
        limit = result["cost"].sum() + 20 * result["cost"].max()
        with pytest.raises(LimitError, match="This batch has spent"):
            agent.replace(max_cost=limit).map(numbers(400), "{n}", jobs=6, client=client)
        assert 220 <= server.request_count("backup") <= 221
        server.set("primary", "401")
        before = server.request_count()
        with pytest.raises(ModelError, match="key refused"):
            agent.map(numbers(400), "{n}", jobs=6, client=client)
        assert server.request_count() - before <= 6


def test_the_workers_pace_their_rows_and_the_caller_hears_why(client, postgres_url):
    said = []
    with serve(primary="ok:requests=30:per=3:window=fixed:headers=openai", backup="ok") as server:
        agent = Agent([server.model("primary"), server.model("backup")], journal=postgres_url)
        result = agent.map(numbers(90), "{n}", jobs=24, client=client, on_progress=lambda now: said.extend(now.waiting))
    assert set(result["model"]) == {"openai-chat/primary"}
    assert any("it is rate limited" in sentence for sentence in said)


def test_the_workers_share_a_stated_limit(client, postgres_url):
    with serve(primary="ok:requests=12:per=1") as server:
        Agent(server.model("primary", rpm=600), journal=postgres_url).map(numbers(40), "{n}", jobs=12, client=client)
        assert server.request_count() == 40


@pytest.mark.parametrize("interrupts", [1, 2])
def test_interrupts_reach_the_workers(client, postgres_url, interrupts):
    with serve(m=simulate("ok", fault="stall")) as server:
        agent, sent = Agent(server.model("m"), journal=postgres_url), []

        def on_progress(progress):
            if server.request_count() == 9 and len(sent) < interrupts:
                sent.append(1)
                signal.raise_signal(signal.SIGINT)
            if progress.stopping and interrupts == 1:
                server.set("m", "ok")

        with pytest.raises(KeyboardInterrupt):
            agent.map(numbers(30), "{n}", jobs=9, client=client, on_progress=on_progress)
        ending = "done" if interrupts == 1 else "interrupted"
        wait_until(lambda: agent.journal.runs()["status"].tolist() == [ending] * 9)
        assert statuses(agent.partial) == {ending: 9, "pending": 21}


def test_a_journal_that_the_workers_cannot_share_is_refused_up_front(client, postgres, postgres_url, monkeypatch):
    with serve() as server:
        with pytest.raises(JournalError, match="in memory can't be shared"):
            Agent(server.model("ok"), journal=":memory:").map(numbers(3), "{n}", client=client)

        with monkeypatch.context() as patch, pytest.raises(JournalError, match="does not share the journal"):
            patch.setattr("socket.gethostname", lambda: "the-users-laptop")
            Agent(server.model("ok"), journal="j.db").map(numbers(3), "{n}", client=client)

        # A URL that names no database leads here to one journal, and on the workers to another.
        monkeypatch.setenv("PGDATABASE", postgres_url.rpartition("/")[2])
        theirs = postgres.new_url().rpartition("/")[2]
        client.run(lambda: os.environ.update(PGDATABASE=theirs))
        with pytest.raises(JournalError, match="does not share the journal") as raised:
            Agent(server.model("ok"), journal=postgres.url("")).map(numbers(3), "{n}", client=client)
        assert server.request_count() == 0
        assert PASSWORD not in str(raised.value)


def test_what_cannot_reach_the_workers_is_refused(cluster, client):
    lock = threading.Lock()

    @tool(effect="read")
    def locked():
        return lock.locked()

    with pytest.raises(UsageError, match="can't be sent to the workers"):
        Agent("sim/ok", tools=[locked]).map(numbers(1), "{n}", client=client)
    with pytest.raises(UsageError, match="not a LocalCluster"):
        Agent("sim/ok").map(numbers(1), "{n}", client=cluster)
    with Client(cluster, set_as_default=False) as closed:
        pass
    with pytest.raises(UsageError, match="client is open"):
        Agent("sim/ok").map(numbers(1), "{n}", client=closed)


def test_a_client_that_closes_stops_the_batch():
    with LocalCluster(n_workers=1, processes=False, protocol="tcp", **LOCAL) as cluster, Client(cluster) as client:
        agent = Agent("sim/ok:latency=0.05")
        with pytest.raises(UsageError, match="Run it again"):
            agent.map(numbers(5000), "{n}", client=client, on_progress=lambda p: p.done and client.close())
    assert "done" in statuses(agent.partial)


def test_a_notebooks_own_tools_and_schema_reach_the_workers(cluster, client, postgres_url):
    with Kernel() as kernel:
        kernel.run(f"""
import pandas as pd, pydantic, distributed
from nbfallback import Agent, tool
from nbfallback.simulator import call, simulate

prices = {{"tea": 3, "cake": 4}}

class Price(pydantic.BaseModel):
    dollars: int

@tool(effect="read")
def price(item: str):
    return prices[item]

model = simulate(call(price, item="{{prompt}}"), '{{"dollars": {{result}}}}')
agent = Agent(model, tools=[price], output=Price, journal={postgres_url!r})
with distributed.Client({cluster.scheduler_address!r}) as client:
    result = agent.map(pd.DataFrame({{"item": list(prices)}}), "{{item}}", client=client)
""")
        assert kernel.value("result['dollars'].tolist()") == [3, 4]


def test_amap_takes_an_asynchronous_client(cluster):
    async def main():
        async with Client(cluster.scheduler_address, asynchronous=True) as client:
            return await Agent("sim/echo").amap(numbers(9), "{n}", client=client)

    assert asyncio.run(main())["text"].tolist() == list("012345678")
