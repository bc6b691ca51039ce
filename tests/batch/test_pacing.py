"""Batches under rate limits and outages. Long waits pass on a moved clock, and no test compares real times."""

import threading
import time
from contextlib import contextmanager

import pytest

from nbfallback import (
    Agent,
    LimitError,
    ModelError,
    NbfallbackWarning,
    WrapperModel,
    clock,
    resolve_model,
    with_model_fallback,
)
from nbfallback.simulator import RateLimit, fail, serve, simulate
from tests.support.upstream import Upstream, answer, refusal
from tests.support.workers import Worker, wait_until


def rows(count, start=0):
    return [{"n": n} for n in range(start, start + count)]


def refusals(agent):
    return int((agent.journal.attempts()["outcome"] == "rate_limit").sum())


def skipping_waits(progress):
    """The clock moves only while rows wait, so a slow machine does not look like a slow model."""
    if any("next request goes in" in sentence for sentence in progress.waiting):
        clock.advance(3)


@pytest.mark.parametrize("has_backup", [True, False])
@pytest.mark.parametrize(
    "limit", ["requests=20", "requests=20:window=fixed", "tokens=500", "requests=20:headers=openai"]
)
def test_a_rate_limited_model_answers_every_row(limit, has_backup):
    spec = f"sim/echo:{limit}:per=0.2"
    agent = Agent([spec, "sim/ok"] if has_backup else spec, journal=":memory:")
    result = agent.map(rows(150), "{n} and some more words, so that tokens run out too", jobs=32)
    assert set(result["model"]) == {spec}
    assert set(result["status"]) == {"done"}
    assert refusals(agent) < 100


@pytest.mark.parametrize(
    ("protocol", "headers", "most_refusals"),
    [
        ("openai-responses", "openai", 3),
        ("anthropic", "anthropic", 3),
        ("openai-chat", "openrouter", 3),
        ("gemini", "retry-after", 30),
        ("openai-chat", "none", 90),
    ],
)
def test_a_window_of_a_minute_is_waited_for_and_the_wait_is_shown(protocol, headers, most_refusals):
    limit = RateLimit(requests=40, per=60, window="fixed", headers=headers)
    seen = []

    def watch(progress):
        seen.extend(progress.waiting)
        skipping_waits(progress)

    with serve(primary=simulate("ok", limit=limit)) as server:
        agent = Agent([server.model("primary", protocol), "sim/ok"], journal=":memory:")
        result = agent.map(rows(70), "{n}", on_progress=watch)
    assert "sim/ok" not in set(result["model"])
    assert refusals(agent) <= most_refusals
    assert any("primary: it is rate limited. The next request goes in" in sentence for sentence in seen)


def test_a_restarted_batch_waits_for_the_limit_that_it_used_up():
    model = simulate("ok", limit=RateLimit(requests=5, per=40, window="fixed", headers="retry-after"))
    Agent([model, "sim/ok"]).map(rows(5), "{n}")
    result = Agent([model, "sim/ok"]).map(rows(10), "{n}", on_progress=skipping_waits)
    assert set(result["model"]) == {"sim/scripted"}


def test_a_limit_may_change():
    model = simulate("ok", limit=RateLimit(requests=20, per=0.1))

    def lower(progress):
        if progress.done >= 60 and not lowered:
            lowered.append(model.set(limit=RateLimit(requests=5, per=0.1)))

    lowered = []
    result = Agent([model, "sim/ok"], journal=":memory:").map(rows(200), "{n}", jobs=16, on_progress=lower)
    assert lowered
    assert set(result["model"]) == {"sim/scripted"}


def label(url, start):
    models = [resolve_model(f"openai-chat/{name}", base_url=f"{url}/v1") for name in ("primary", "backup")]
    Agent(models, journal=f"{start}.db").map(rows(100, start), "{n}", jobs=16)


def test_two_kernels_share_one_quota():
    with serve(primary="ok:requests=20:per=0.3", backup="ok") as server:
        with Worker(label, server.url, 1000):
            wait_until(server.request_count)
            label(server.url, 0)
            wait_until(lambda: sum(entry.outcome == "ok" for entry in server.log) == 200)
        assert server.request_count("backup") <= 4


def test_a_chain_inside_a_wrapper_is_paced_too():
    chain = with_model_fallback(["sim/echo:requests=10:per=0.1", "sim/ok"])
    assert "sim/ok" not in set(Agent(WrapperModel(chain)).map(rows(60), "{n}", jobs=16)["model"])


def test_fall_back_does_not_wait():
    agent = Agent(["sim/echo:requests=10:per=60:headers=retry-after", "sim/ok"])
    result = agent.map(rows(30), "{n}", on_rate_limit="fall_back")
    assert result["model"].value_counts().tolist() == [20, 10]


@pytest.mark.parametrize("stated", [{"rpm": 3000}, {"tpm": 30_000}])
def test_a_stated_limit_is_kept_with_no_refusal(stated):
    agent = Agent(resolve_model("sim/echo:requests=12:per=0.2", **stated))
    assert set(agent.map(rows(50), "Row number {n} of many", jobs=32)["status"]) == {"done"}
    assert refusals(agent) == 0


@pytest.mark.parametrize("headers", ["retry-after", "openai", "openrouter"])
def test_a_quota_that_is_spent_for_the_day_is_an_outage(headers):
    primary = f"sim/echo:requests=10:per=86400:window=fixed:headers={headers}"
    assert Agent([primary, "sim/ok"]).map(rows(30), "{n}")["model"].value_counts().tolist() == [20, 10]
    alone = Agent(primary, journal=":memory:")
    with pytest.raises((ModelError, LimitError)):
        alone.map(rows(3000), "{n}", on_progress=lambda progress: clock.advance(30))
    assert (alone.partial["status"] == "done").sum() == 10


def test_a_row_that_is_larger_than_the_limit_moves_on_alone():
    frame = rows(40)
    frame[3] = {"n": "word " * 2000}
    result = Agent(["sim/ok:tokens=1000:per=0.05", "sim/echo"]).map(frame, "{n}", on_progress=skipping_waits)
    assert result.index[result["model"] == "sim/echo"].tolist() == [3]


@pytest.mark.parametrize("status", [413, 429])
def test_a_request_that_is_said_to_be_too_large_holds_nobody_back(status):
    def reply(request):
        if request.json["messages"][-1]["content"] != "3":
            return answer("primary")
        return refusal(status, "Request too large", {"retry-after": "60"}, code="rate_limit_exceeded")

    with Upstream(reply) as server:
        result = Agent([server.model(), "sim/echo"]).map(rows(30), "{n}")
    assert result.index[result["text"] != "primary"].tolist() == [3]
    assert len(server.requests) == 30


def test_bad_rows_that_fill_all_the_jobs_are_no_outage():
    primary = simulate(lambda request: fail(500) if 20 <= int(request.messages[0].text) < 24 else "ok", name="primary")

    def pass_time(progress):
        if progress.waiting and not progress.wins["sim/echo"]:
            clock.advance(0.5)

    result = Agent([primary, "sim/echo"]).map(rows(60), "{n}", jobs=4, on_progress=pass_time)
    assert result.index[result["model"] == "sim/echo"].tolist() == [20, 21, 22, 23]


def test_with_no_backup_a_limit_that_is_spent_from_the_start_is_waited_for():
    with serve(primary="ok:requests=30:per=45:window=fixed") as server:
        Agent(server.model("primary")).map(rows(30, start=100), "{n}")
        model = resolve_model("openai-responses/primary", base_url=f"{server.url}/v1")
        result = Agent(model).map(rows(30), "{n}", on_progress=skipping_waits)
    assert set(result["status"]) == {"done"}


def test_it_warns_when_a_fallback_has_answered_every_row():
    with pytest.warns(NbfallbackWarning, match="No row was answered by sim/quota: all are from sim/ok"):
        Agent(["sim/quota", "sim/ok"]).map(rows(3), "{n}")


def test_a_blip_is_waited_out():
    def reply(request):
        if request.messages[0].text == "20" and not blips:
            blips.append(threading.Timer(1, primary.set, ["ok"]))
            blips[0].start()
            primary.set(503)
        return "ok"

    blips, primary = [], simulate(reply, name="primary")
    agent = Agent([primary, "sim/ok"])
    assert set(agent.map(rows(60), "{n}", jobs=16)["model"]) == {"sim/primary"}
    assert "overloaded" in set(agent.journal.attempts()["outcome"])


@pytest.mark.parametrize("fault", [503, "network", "stall"])
def test_rows_move_on_from_an_outage_and_return_after_it(fault):
    times, said = {}, []

    def primary(request):
        if request.messages[0].text == "20" and not times:
            times["down"] = clock.monotonic()
            server.set("primary", fault)
        if "healed" in times:
            times.setdefault("back", clock.monotonic())
        return "primary"

    def backup(request):
        times.setdefault("moved", clock.monotonic())
        clock.advance(1)
        if request.messages[0].text == "150":
            server.set("primary", "ok")
            times["healed"] = clock.monotonic()
        return "backup"

    def pass_time(progress):
        said.extend(progress.waiting)
        if "down" in times and "moved" not in times:
            clock.advance(0.2)

    with serve(primary=simulate(primary), backup=simulate(backup)) as server:
        agent = Agent([server.model("primary"), server.model("backup")], journal=":memory:")
        result = agent.map(rows(300), "{n}", jobs=4, on_progress=pass_time)
    assert times["moved"] - times["down"] > 8
    assert (result["text"][30:140] == "backup").sum() >= 110 - 4  # Each job may hold a stalled row until the healing.
    assert set(result["text"][220:]) == {"primary"}
    assert any("Rows are passing openai-chat/primary by" in sentence for sentence in said)


@contextmanager
def interrupted_when_waiting():
    def interrupt(progress):
        if any("next request" in sentence for sentence in progress.waiting) and not progress.stopping:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        yield interrupt


def test_an_interrupt_ends_a_wait():
    model = simulate("ok", limit=RateLimit(requests=5, per=100, window="fixed", headers="openai"))
    agent, began = Agent(model), time.monotonic()
    with interrupted_when_waiting() as interrupt:
        agent.map(rows(50), "{n}", on_progress=interrupt)
    assert time.monotonic() - began < 100
    assert (agent.partial["status"] == "done").sum() == 5


@pytest.mark.parametrize("jobs", [8, 400])
def test_max_cost_counts_the_requests_in_flight(jobs):
    def reply(request):
        return "word " * (10 if int(request.messages[0].text) < 60 else 100)

    agent = Agent(simulate(reply, price=100, latency=0.05), max_cost=0.3, journal=":memory:")
    with pytest.raises(LimitError, match="This batch has spent") as raised:
        agent.map(rows(1000), "{n}", jobs=jobs)
    spent = agent.journal.runs()["cost"].sum()
    assert 0.3 <= spent < 0.33
    assert f"${spent:.4g}," in str(raised.value)


def test_max_cost_holds_when_the_rows_fall_back_to_a_dearer_model():
    cheap = simulate(lambda request: "ok" if int(request.messages[0].text) < 50 else fail("quota"), price=1, name="a")
    agent = Agent([cheap, simulate("ok", price=1000, latency=0.05)], max_cost=0.3, journal=":memory:")
    with pytest.raises(LimitError):
        agent.map(rows(1000), "{n}", jobs=400)
    assert agent.journal.runs()["cost"].sum() < 0.33
