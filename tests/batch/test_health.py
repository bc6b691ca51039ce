"""Cool-downs and retry hints. Times are compared only where load can't break the comparison."""

import time
from contextlib import asynccontextmanager

import anyio
import pandas as pd
import pytest

from nbfallback import Agent, LimitError, WrapperModel, clock, tool
from nbfallback.simulator import call, fail, simulate
from nbfallback.simulator.server import serve


def numbers(count):
    return pd.DataFrame({"n": range(count)})


def test_a_dead_primary_costs_a_few_requests_and_its_skips_are_recorded():
    with serve(primary="503", backup="echo") as server:
        agent = Agent([server.model("primary"), server.model("backup")])
        seen = []
        result = agent.map(numbers(300), "{n}", on_progress=seen.append)
        asked = server.request_count("primary")
        rows_asked = len({entry.prompt for entry in server.log if entry.model == "primary"})
    assert result["text"].tolist() == [str(n) for n in range(300)]
    assert asked <= 24
    outcomes = agent.journal.attempts()["outcome"].value_counts().to_dict()
    assert outcomes == {"ok": 300, "skipped": 300 - rows_asked, "overloaded": asked}
    assert seen[-1].wins == {"openai-chat/primary": 0, "openai-chat/backup": 300}
    assert seen[-1].cooling == ("openai-chat/primary",)


def test_a_probe_finds_that_the_primary_is_back():
    primary, backup = simulate("ok", name="primary", fault=503), simulate("ok", name="backup", latency=0.05)

    def heal(progress):
        if progress.cooling:
            primary.set("ok")

    result = Agent([primary, backup]).map(numbers(120), "{n}", jobs=1, on_progress=heal)
    winners = result["model"].tolist()
    assert winners[0] == "sim/backup"
    assert winners[-1] == "sim/primary"
    assert winners == sorted(winners)


def test_a_probe_waits_for_its_cool_down():
    def reply(request):
        if request.messages[0].text == "20":
            primary.set("ok")
        if request.messages[0].text == "25":
            clock.advance(61)
        return "ok"

    primary = simulate("ok", name="primary", fault="429:retry_after=60")
    result = Agent([primary, simulate(reply, name="backup")]).map(numbers(30), "{n}", jobs=1)
    assert result["model"].tolist() == ["sim/backup"] * 26 + ["sim/primary"] * 4


@pytest.mark.parametrize(("seconds_a_row", "tried"), [(0, 60), (3.6, 36), (30, 33)])
def test_a_batch_that_has_had_answers_stops_after_two_minutes_of_failures(seconds_a_row, tried):
    def reply(request):
        clock.advance(seconds_a_row)
        return "ok" if request.messages[0].text == "0" else fail(500)

    agent = Agent(simulate(reply), retries=0, journal=":memory:")
    if tried < 60:
        with pytest.raises(LimitError, match="have failed"):
            agent.map(numbers(60), "{n}", jobs=1)
        result = agent.partial
    else:
        result = agent.map(numbers(60), "{n}", jobs=1)
    assert (result["status"] != "pending").sum() == tried


@pytest.mark.parametrize("fault", ["429:rate=0.3", "503:rate=0.2", "429:times=1", "flaky"])
def test_a_primary_that_fails_now_and_then_keeps_its_rows(fault):
    result = Agent([f"sim/{fault}", "sim/ok"], journal=":memory:").map(numbers(100), "{n}", jobs=16)
    assert (result["model"] == f"sim/{fault}").sum() >= 98


def test_without_waiting_a_primary_that_fails_now_and_then_keeps_its_share():
    agent = Agent(["sim/429:rate=0.3", "sim/ok"], journal=":memory:")
    result = agent.map(numbers(300), "{n}", jobs=1, on_rate_limit="fall_back")
    assert 0.2 < (result["model"] == "sim/ok").mean() < 0.4


def test_a_cool_down_ends_when_the_fallback_is_down_too():
    primary = simulate(lambda request: "ok" if int(request.messages[0].text) >= 10 else fail(503), name="primary")
    result = Agent([primary, "sim/500"], retries=0).map(numbers(20), "{n}", jobs=1)
    assert result["status"].tolist() == ["failed"] * 10 + ["done"] * 10


def hinting(times, seconds, hinted=lambda request: request.messages[0].text == "0"):
    def reply(request):
        times.append(time.monotonic())
        return fail(429, retry_after=seconds) if hinted(request) else "ok"

    return reply


def test_one_rows_retry_hint_holds_back_the_others():
    times = []
    result = Agent(simulate(hinting(times, 0.3)), retries=0).map(numbers(3), "{n}", jobs=1)
    assert result["status"].tolist() == ["failed", "done", "done"]
    assert times[1] - times[0] >= 0.3


def test_with_a_fallback_a_hint_diverts_rows_rather_than_delay_them():
    primary = simulate(hinting([], 60), name="primary")
    result = Agent([primary, "sim/ok"]).map(numbers(5), "{n}", jobs=1)
    assert set(result["model"]) == {"sim/ok"}
    assert primary.request_count == 1


def test_a_hint_from_the_only_fallback_that_works_is_waited_for():
    times = []
    backup = simulate(hinting(times, 0.3, lambda request: request.messages[0].text == "10"))
    Agent(["sim/503", backup], retries=0).map(numbers(12), "{n}", jobs=1)
    assert times[11] - times[10] >= 0.3


def test_a_pinned_row_waits_out_a_hint_that_another_row_got():
    times = {}

    @tool(effect="read")
    async def wait_for_the_hint():
        while "hint" not in times:
            await anyio.sleep(0.01)
        await anyio.sleep(0.05)

    def first(request):
        if request.messages[0].text == "0":
            return call(wait_for_the_hint)
        times.setdefault("hint", time.monotonic())
        return fail(429, retry_after=0.2)

    def second(request):
        times["second"] = time.monotonic()
        return "ok"

    class RowZeroFirst(WrapperModel):
        @asynccontextmanager
        async def stream(self, request):
            while request.messages[0].text == "1" and not self.wrapped.request_count:
                await anyio.sleep(0.01)
            async with self.wrapped.stream(request) as stream:
                yield stream

    agent = Agent([RowZeroFirst(simulate(first, second)), simulate("ok", name="backup")], tools=[wait_for_the_hint])
    assert agent.map(numbers(2), "{n}")["model"].tolist() == ["sim/scripted", "sim/backup"]
    assert times["second"] - times["hint"] >= 0.2
