"""Interrupts, kills and competitors, with real processes and signals."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from nbfallback import Agent, resolve_model, tool
from nbfallback.simulator import call, simulate
from nbfallback.simulator.server import serve
from tests.support.batches import weather_an_outage_and_three_kills
from tests.support.workers import Worker, mark, marks, wait_until


def numbers(count):
    return pd.DataFrame({"n": range(count)})


def work(url, folder, rows=20, tools=False):
    @tool(effect="write")
    def send(to: str):
        mark(folder / "sent", to)
        wait_until(lambda: not (folder / "hold").exists())

    def watch(progress):
        for state in ("stopping", "busy"):
            if getattr(progress, state):
                (folder / state).touch()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = resolve_model("openai-chat/m", base_url=f"{url}/v1")
    agent = Agent(model, tools=[send] if tools else [], journal=folder / "j.db")
    try:
        return "finished", agent.map(numbers(rows), "{n}", jobs=4, on_progress=watch)
    except KeyboardInterrupt as interrupt:
        assert interrupt.partial is agent.partial
        return "interrupted", agent.partial


def interrupt(worker, folder):
    worker.signal(signal.SIGINT)
    wait_until((folder / "stopping").exists)


def statuses(worker):
    ending, result = worker.outcome()
    return ending, result["status"].value_counts().to_dict()


@pytest.fixture
def server():
    with serve(m=simulate("{prompt}", fault="stall")) as server:
        yield server


def test_an_interrupt_saves_the_calls_in_flight(server, tmp_path):
    with Worker(work, server.url, tmp_path) as worker:
        wait_until(lambda: server.request_count() == 4)
        interrupt(worker, tmp_path)
        server.set("m", "ok")
        assert statuses(worker) == ("interrupted", {"done": 4, "pending": 16})
    assert statuses(Worker(work, server.url, tmp_path)) == ("finished", {"done": 20})
    assert server.request_count() == 20


def test_a_second_interrupt_cancels_them(server, tmp_path):
    with Worker(work, server.url, tmp_path) as worker:
        wait_until(lambda: server.request_count() == 4)
        interrupt(worker, tmp_path)
        worker.signal(signal.SIGINT)
        assert statuses(worker) == ("interrupted", {"interrupted": 4, "pending": 16})
    wait_until(lambda: {entry.outcome for entry in server.log} == {"disconnected"})


def test_an_interrupt_does_not_sit_out_a_retry_wait(server, tmp_path):
    server.set("m", "429:retry_after=60")
    with Worker(work, server.url, tmp_path) as worker:
        wait_until(server.request_count)
        worker.signal(signal.SIGINT)
        worker.process.join(45)
        assert worker.process.exitcode == 0
        assert statuses(worker)[0] == "interrupted"
    assert server.request_count() <= 4


@pytest.mark.parametrize("during", ["request", "write"])
def test_an_interrupt_starts_no_write_and_leaves_none_in_doubt(tmp_path, during):
    (tmp_path / "hold").touch()
    model = simulate(call("send", to="{prompt}"), "sent", fault="stall" if during == "request" else None)
    with serve(m=model) as server:
        with Worker(work, server.url, tmp_path, 6, True) as worker:
            wait_until(lambda: (server.request_count() if during == "request" else len(marks("sent"))) == 4)
            interrupt(worker, tmp_path)
            model.set("ok")
            (tmp_path / "hold").unlink()
            assert statuses(worker) == ("interrupted", {"interrupted": 4, "pending": 2})
        assert len(marks("sent")) == (4 if during == "write" else 0)
        assert statuses(Worker(work, server.url, tmp_path, 6, True)) == ("finished", {"done": 6})
        assert sorted(marks("sent")) == list("012345")
        assert server.request_count() == 12


def test_a_replay_can_be_interrupted():
    agent = Agent("sim/echo", journal=":memory:")
    frame = pd.DataFrame({"n": [0, 1] * 1000})
    agent.map(frame, "{n}")
    interrupts = [KeyboardInterrupt()]

    def on_progress(progress):
        if interrupts:
            raise interrupts.pop()

    with pytest.raises(KeyboardInterrupt):
        agent.map(frame, "{n}", on_progress=on_progress)
    assert agent.partial["status"].unique().tolist() == ["done", "pending"]
    assert len(agent.partial) == 2000


@pytest.mark.parametrize("fate", ["finishes", "is killed"])
def test_rows_that_another_worker_has_are_waited_for(server, tmp_path, fate):
    with Worker(work, server.url, tmp_path, 4) as first:
        wait_until(lambda: server.request_count() == 4)
        with Worker(work, server.url, tmp_path, 4) as second:
            wait_until((tmp_path / "busy").exists)
            if fate == "is killed":
                first.kill()
            server.set("m", "ok")
            assert statuses(second) == ("finished", {"done": 4})
    assert server.request_count() == (4 if fate == "finishes" else 8)


def test_two_batches_at_once_share_the_rows_between_them():
    model = simulate("{prompt}", latency=0.005, price=1)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: Agent(model).map(numbers(100), "{n}"), range(2))
    pd.testing.assert_frame_equal(first, second)
    assert model.request_count == 100
    assert set(first["status"]) == {"done"}


def test_a_batch_outlives_an_outage_and_three_kills(tmp_path):
    assert weather_an_outage_and_three_kills(str(tmp_path / "j.db"), rows=400, jobs=4) < 40


@pytest.mark.anyio
async def test_amap_gives_what_map_does_and_can_be_cancelled():
    model = simulate("{prompt}")
    agent = Agent(model)
    pd.testing.assert_frame_equal(await agent.amap(numbers(3), "{n}"), agent.map(numbers(3), "{n}"))
    model.set(latency=100)
    task = asyncio.create_task(agent.amap(numbers(9), "{n}", jobs=2))
    while model.request_count < 5:
        await asyncio.sleep(0.01)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert agent.partial["status"].tolist() == ["done"] * 3 + ["interrupted"] * 2 + ["pending"] * 4
    assert agent.journal.runs()["status"].tolist() == ["done"] * 3 + ["interrupted"] * 2
