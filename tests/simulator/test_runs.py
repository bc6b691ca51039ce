"""The simulator as a workshop meets it: through an agent and a journal."""

from dataclasses import dataclass

from nbfallback import Agent
from nbfallback.simulator import inject, simulate


@dataclass
class Count:
    total: int


def test_a_repair_turn_gets_the_next_reply():
    model = simulate({"total": "many"}, {"total": 3})
    assert Agent(model, output=Count, journal=":memory:").run("How many?").output == Count(3)
    assert model.request_count == 2


def test_a_retry_gets_past_a_flaky_model():
    run = Agent("sim/flaky:retry_after=0.01", journal=":memory:").run("Hello")
    assert [attempt.outcome for attempt in run.attempts] == ["overloaded", "ok"]


def test_the_same_demonstration_replays_and_a_changed_one_runs():
    def run(primary):
        return Agent([primary, "sim/ok"], journal="journal.db").run("Hello")

    assert run(simulate("One.")).text == "One."
    assert run(simulate("One.")).replayed
    assert run(simulate("Two.")).text == "Two."
    broken = run(inject(simulate("Two."), 429))
    assert broken.replayed is False
    assert broken.model == "sim/ok"
    assert broken.attempts[0].injected is True
