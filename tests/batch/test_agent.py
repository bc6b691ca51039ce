"""The agent's own conveniences."""

import pytest

from nbfallback import Agent, ModelError, UsageError
from nbfallback.simulator import simulate


def test_replace_changes_only_what_it_is_given():
    def plain(): ...

    agent = Agent(["sim/429", "sim/ok"], system="Be brief.", journal=":memory:")
    run = agent.run("Hi", on_event=None)
    copy = agent.replace(max_cost=1)
    assert copy.model.labels == ("sim/429", "sim/ok")
    assert copy.run("Hi").replayed
    assert copy.replace(system=None).run("Hi").id != run.id
    with pytest.raises(UsageError, match="Say what plain does"):
        agent.replace(tools=[plain]).replace(retries=0).run("Hi")
    with pytest.raises(UsageError, match="Did you mean 'retries'"):
        agent.replace(retrys=1)


def test_stream_resume_gives_the_rest_of_a_run_as_events():
    model = simulate("Back.", fault=503)
    agent = Agent(model, retries=0)
    with pytest.raises(ModelError) as raised:
        agent.run("Hi")
    model.set("ok")
    stream = agent.stream_resume(raised.value.run.id)
    assert "".join(getattr(event, "text", "") for event in stream) == stream.result().text == "Back."
