"""A row's own error, faults that stop the batch, and the budget."""

import pandas as pd
import pytest

from nbfallback import Agent, JournalError, LimitError, ModelError, resolve_model, tool
from nbfallback.simulator import call, fail, simulate
from nbfallback.simulator.server import serve


def numbers(count):
    return pd.DataFrame({"n": range(count)})


def failing(faults, **options):
    """Echoes each prompt, but for those that `faults` has at the time."""
    return simulate(lambda request: faults.get(request.messages[0].text) or request.messages[0].text, **options)


@pytest.mark.parametrize("fault", [400, 503, "overflow", "midstream"])
def test_a_rows_failure_is_its_error_and_is_tried_again_next_time(fault):
    faults = {"2": ["half an answer", fail(fault)]}
    model = failing(faults)
    result = Agent(model, retries=0).map(numbers(4), "{n}")
    assert result["status"].tolist() == ["done", "done", "failed", "done"]
    assert pd.isna(result["text"][2])
    assert "sim/scripted failed" in result["error"][2]
    faults.clear()
    again = Agent(model, retries=0).map(numbers(4), "{n}")
    assert again["text"].tolist() == list("0123")
    assert again["run_id"].equals(result["run_id"])
    assert model.request_count == 5


def test_max_steps_is_a_rows_own_limit():
    @tool(effect="read")
    def look(): ...

    model = simulate(lambda request: call(look) if request.messages[0].text == "0" else "ok")
    result = Agent(model, tools=[look], max_steps=2).map(numbers(3), "{n}", jobs=1)
    assert result["status"].tolist() == ["failed", "done", "done"]
    assert "max_steps" in result["error"][0]


@pytest.mark.parametrize("ending", ["length", "filtered"])
def test_a_cut_or_filtered_answer_shows_its_reason_also_on_replay(ending):
    for _ in range(2):
        [row] = Agent(f"sim/{ending}").map(numbers(1), "{n}").itertuples()
        assert row.status == "done"
        assert ("cut short" if ending == "length" else "filter") in row.error


@pytest.mark.parametrize(("fault", "kind"), [(401, "auth"), (404, "not_found"), ("quota", "quota")])
def test_a_fault_that_would_hit_every_row_stops_the_batch_and_keeps_what_is_done(fault, kind):
    model = simulate("{prompt}")
    agent = Agent(model, retries=0)
    agent.map(numbers(200)[-3:], "{n}")
    model.set(fault)
    with pytest.raises(ModelError) as raised:
        agent.map(numbers(200), "{n}", jobs=4)
    assert raised.value.kind == kind
    assert model.request_count <= 3 + 4
    assert raised.value.partial is agent.partial
    assert agent.partial["text"].dropna().tolist() == ["197", "198", "199"]
    assert (agent.partial["status"][4:-3] == "pending").all()
    model.set("ok")
    assert set(agent.map(numbers(200), "{n}")["status"]) == {"done"}
    assert agent.partial is None


def test_a_missing_key_stops_the_batch_before_any_request():
    with serve() as server:
        keyless = resolve_model("openai-chat/ok", base_url=f"{server.url}/v1", api_key_name="NO_SUCH_API_KEY")
        agent = Agent([server.model("ok"), keyless])
        with pytest.raises(ModelError, match="NO_SUCH_API_KEY is not set"):
            agent.map(numbers(50), "{n}")
        assert server.request_count() == 0
        assert agent.journal.runs().empty


def test_a_journal_that_goes_away_stops_the_batch(tmp_path):
    def reply(request):
        (tmp_path / "j.db").unlink(missing_ok=True)
        return "ok"

    model = simulate(reply)
    with pytest.raises(JournalError, match="deleted or replaced"):
        Agent(model, journal="j.db").map(numbers(50), "{n}", jobs=2)
    assert model.request_count <= 2


def test_a_batch_in_which_nothing_works_gives_up_but_goes_further_next_time():
    model = failing({str(n): fail(400) for n in range(50)})
    agent = Agent(model)
    with pytest.raises(LimitError, match=r"(?s)32 rows have failed one after another.*400"):
        agent.map(numbers(60), "{n}", jobs=1)
    assert model.request_count == 32
    assert agent.map(numbers(60), "{n}", jobs=1)["status"].value_counts().to_dict() == {"failed": 50, "done": 10}


def test_replay_only_gives_what_is_recorded_and_stops_at_the_rest():
    Agent("sim/echo").map(numbers(9)[5:], "{n}")
    agent = Agent("sim/echo", replay_only=True)
    assert agent.map(numbers(9)[5:], "{n}")["text"].tolist() == list("5678")
    with pytest.raises(LimitError, match="Replay-only"):
        agent.map(numbers(9), "{n}")
    assert agent.partial["text"].dropna().tolist() == list("5678")


def test_max_cost_covers_the_batch_and_survives_a_resume():
    model = simulate("ok", price=1e6)
    each = Agent(model, journal=":memory:").run("0").cost
    before = model.request_count
    for frame in (numbers(10), numbers(10)[::-1]):
        agent = Agent(model, max_cost=3.5 * each)
        with pytest.raises(LimitError, match="This batch has spent"):
            agent.map(frame, "{n}", jobs=1)
        assert model.request_count - before == 4 == len(agent.journal.runs())
        assert agent.partial["cost"].sum() == 4 * each
    assert set(Agent(model, max_cost=10 * each).map(numbers(10), "{n}")["status"]) == {"done"}
    assert set(Agent(model, max_cost=0).map(numbers(10), "{n}")["status"]) == {"done"}
    assert model.request_count - before == 10


def test_max_cost_is_passed_by_no_more_than_the_requests_in_flight():
    model = simulate("ok", price=1e6, latency=0.01)
    agent = Agent(model, max_cost=1e-9)
    with pytest.raises(LimitError):
        agent.map(numbers(100), "{n}", jobs=5)
    assert (agent.partial["status"] == "done").sum() == model.request_count <= 5


def test_max_cost_counts_branches_and_stops_a_row_between_steps():
    data = ["old"]

    @tool(effect="read")
    def look():
        return data[0]

    model = simulate(call(look), "{result}", price=1e6)
    journal = Agent(model).journal
    Agent(model, tools=[look]).map(numbers(2), "{n}")
    data[0] = "new"
    Agent(model, tools=[look]).map(numbers(2), "{n}")
    spent, asked = journal.runs()["cost"].sum(), model.request_count
    with pytest.raises(LimitError, match="This batch has spent"):
        Agent(model, tools=[look], max_cost=spent + 0.5).map(numbers(3), "{n}", jobs=1)
    assert model.request_count == asked + 1
    assert journal.runs()["status"].tolist() == ["done"] * 4 + ["interrupted"]


def test_an_unknown_price_is_missing_and_max_cost_says_so():
    with serve() as server:
        with pytest.raises(LimitError, match="price of openai-chat/ok is unknown"):
            Agent(server.model("ok"), max_cost=1).map(numbers(3), "{n}")
        assert server.request_count() == 0
        seen = []
        result = Agent(server.model("ok")).map(numbers(3), "{n}", on_progress=seen.append)
    assert result["cost"].isna().all()
    assert seen[-1].cost is None


@pytest.mark.anyio
async def test_an_error_in_on_progress_stops_the_batch():
    def on_progress(progress):
        if progress.done:
            raise ZeroDivisionError

    agent = Agent("sim/ok:latency=0.05")
    with pytest.raises(ZeroDivisionError):
        await agent.amap(numbers(10_000), "{n}", on_progress=on_progress)
    assert "pending" in set(agent.partial["status"])
