"""What one run learns of a model's health, the next one knows."""

import pytest

from nbfallback import Agent, clock, events, resolve_model, with_model_fallback
from nbfallback.simulator import inject, serve
from tests.support.workers import wait_until

DEADLINE = 1.0


@pytest.fixture
def server():
    with serve(primary="ok", backup="ok") as server:
        yield server


def real(server, name, **options):
    """The server's own `model` would be marked as simulated."""
    return resolve_model(f"openai-chat/{name}", base_url=f"{server.url}/v1", api_key="key", **options)


def cell(server, prompt, **options):
    """As in a notebook, each cell makes its models anew."""
    primary = real(server, "primary", first_output_timeout=DEADLINE)
    return Agent([primary, real(server, "backup")], **options).run(prompt)


def outcomes(run):
    return [(attempt.model.partition("/")[2], attempt.outcome) for attempt in run.attempts]


def test_only_the_first_of_ten_cells_waits_out_the_deadline(server):
    server.set("primary", "stall")
    first, second, *rest = (cell(server, f"cell {number}") for number in range(10))
    assert outcomes(first) == [("primary", "timeout"), ("backup", "ok")]
    assert outcomes(second) == [("primary", "cancelled"), ("backup", "ok")]
    assert "openai-chat/primary timed out" in second.attempts[1].note
    assert {run.attempts[0].outcome for run in rest} <= {"skipped", "cancelled"}
    skipped = next(run for run in rest if run.attempts[0].outcome == "skipped")
    assert "It timed out" in skipped._repr_mimebundle_()["text/html"]


def test_a_healed_model_is_back_within_a_minute(server):
    server.set("primary", 503)
    runs = [cell(server, f"cell {number}") for number in range(30)]
    assert runs[0].attempts[0].outcome == "overloaded"
    assert "skipped" in {run.attempts[0].outcome for run in runs}
    for minute in range(10):
        clock.advance(60)
        assert outcomes(cell(server, f"minute {minute}"))[0] == ("primary", "overloaded")
    server.set("primary", "ok")
    clock.advance(60)
    assert [outcomes(cell(server, prompt)) for prompt in "ab"] == [[("primary", "ok")]] * 2


def test_a_healed_model_is_noticed_although_it_is_slower_than_the_hurried_probe(server):
    server.set("primary", "stall")
    cell(server, "one")
    server.set("primary", "ok", latency=DEADLINE / 2)
    assert outcomes(cell(server, "two")) == [("primary", "cancelled"), ("backup", "ok")]
    wait_until(lambda: any(entry.model == "primary" and entry.outcome == "ok" for entry in server.log))
    wait_until(lambda: outcomes(cell(server, f"cell {server.request_count()}")) == [("primary", "ok")])
    assert server.request_count("primary") == 3


def test_a_longer_deadline_is_not_cut_short_by_an_earlier_timeout(server):
    server.set("primary", "ok", latency=DEADLINE * 1.5)
    cell(server, "one")
    assert outcomes(Agent([real(server, "primary"), real(server, "backup")]).run("two")) == [("primary", "ok")]


def test_a_hint_is_kept_by_later_cells_and_a_spent_quota_is_an_outage(server):
    server.set("primary", "429:retry_after=30")
    cell(server, "one")
    assert outcomes(cell(server, "two")) == [("primary", "skipped"), ("backup", "ok")]
    clock.advance(31)
    server.set("primary", "quota")
    assert [cell(server, prompt).attempts[0].outcome for prompt in "ab"] == ["quota", "skipped"]


def test_a_model_that_is_down_is_still_asked_when_nothing_else_works(server):
    server.set("primary", "quota")
    for prompt in "abc":
        cell(server, prompt)
    server.set("primary", "ok")
    assert Agent(real(server, "primary")).run("alone").model == "openai-chat/primary"


def test_a_retry_asks_the_model_that_was_skipped(server):
    server.set("primary", "429:retry_after=30")
    cell(server, "one")
    server.set("primary", "ok")
    server.set("backup", 500)
    assert outcomes(cell(server, "two")) == [("primary", "skipped"), ("backup", "server"), ("primary", "ok")]


def test_a_failure_that_would_not_fall_back_is_never_skipped(server):
    server.set("primary", "429:retry_after=30")
    cell(server, "one")
    server.set("primary", "ok")
    chain = with_model_fallback([real(server, "primary"), real(server, "backup")], fall_back_on=lambda error: False)
    assert outcomes(Agent(chain).run("two")) == [("primary", "ok")]


def test_another_endpoint_has_its_own_health(server):
    server.set("primary", "429:retry_after=30")
    cell(server, "one")
    with serve(primary="ok", backup="ok") as other:
        assert outcomes(cell(other, "two")) == [("primary", "ok")]


def test_made_up_faults_leave_no_mark(server):
    for broken in ("sim/429:retry_after=30", inject(real(server, "primary"), "429:retry_after=30")):
        agent = Agent([broken, "sim/ok"])
        agent.map([{"n": n} for n in range(3)], "{n}")
        assert {agent.run(f"cell {number}").attempts[0].outcome for number in range(10)} == {"rate_limit"}
    assert outcomes(cell(server, "for real")) == [("primary", "ok")]


def test_a_stated_limit_spaces_out_single_runs_and_says_so(server):
    seen = []

    def skip_the_wait(event):
        if isinstance(event, events.Waiting):
            seen.append(event)
            clock.advance(event.seconds)

    for prompt in "abc":
        Agent(real(server, "primary", rpm=2)).run(prompt, on_event=skip_the_wait)
    assert [(event.model, "stated limit" in event.reason) for event in seen] == [("openai-chat/primary", True)] * 2
    assert all(20 < event.seconds <= 30 for event in seen)
