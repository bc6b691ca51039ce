"""Every released format opens whole, and its cells replay with no request.

A format's files were written by its release, by running `cells` with a live model. They are never made again.
"""

import dataclasses
import shutil
from pathlib import Path

import pytest

from nbfallback import Agent, Journal, ModelError, ModelStream, RunPausedError, TextDelta, tool
from nbfallback.messages import Message, Reasoning, Response, Text, ToolCall, Usage
from nbfallback.store.schema import FORMAT

HERE = Path(__file__).parent
RUNS = {1: 9}


class Desk:
    """A model of the test's own, whose identity no change to the simulator can move."""

    def __init__(self, spec, live):
        self.spec, self.live = spec, live

    def stream(self, request):
        assert self.live, "a replay made a request"
        if self.spec == "desk/down":
            raise ModelError("No room.", kind="rate_limit", http_status=429, retry_after=1)
        return ModelStream(self.reply(request))

    async def reply(self, request):
        last = request.messages[-1]
        if request.output:
            parts = (Text('{"stars": 4}' if len(request.messages) > 1 else "four"),)
        elif request.tools and last.role == "user":
            parts = (
                Reasoning("Look it up.", {"signature": "s"}),
                ToolCall("c", request.tools[0].name, '{"city":"Oslo"}'),
            )
        else:
            parts = (Text(f"Told: {last.text or last.parts[0].content} ☃"),)
            yield TextDelta(parts[0].text)
        yield Response(Message("assistant", parts, self.spec), served_model="desk-1", usage=Usage(7, 3), cost=0.25)


@dataclasses.dataclass
class Rating:
    stars: int


def cells(journal, live=False):
    """What each cell answers, and the emails that were sent."""
    prices, sent = {}, []

    @tool(effect="read")
    def price(city: str):
        """Price of a night."""
        return prices[city]

    @tool(effect="write", approval=True)
    def email(city: str):
        sent.append(city)
        return "sent"

    def agent(**options):
        return Agent([Desk("desk/down", live), Desk("desk/up", live)], journal=journal, **options)

    def asking(prompt, **options):
        try:
            return agent(tools=[email]).run(prompt, **options)
        except RunPausedError as paused:
            return paused.run

    runs = []
    for prices["Oslo"] in (410, 450):
        runs.append(agent(tools=[price], system="Be brief.").run("How dear?", attach=b"GIF89a\0"))
    runs.append(Agent(tools=[]).run("Thanks.", after=runs[-1]))
    runs.append(runs[0].fork(1, results={"price": 99}))
    runs.append(agent().run("Hello.", run_id="greeting"))
    runs.append(agent(output=Rating).run("Rate it."))
    runs.append(asking("Mail it.").approve())
    runs.append(asking("Mail it, please.").reuse())
    runs.append(asking("Mail it.", sample=2))
    return [run.text if run.status == "done" else run.pending[0].reason for run in runs], sent


def from_journal(folder):
    return Journal(shutil.copy(folder / "journal.db", "journal.db"))


def from_export(folder):
    journal = Journal("imported.db")
    journal.import_(folder / "export.jsonl")
    return journal


@pytest.mark.parametrize("opened", [from_journal, from_export])
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_it_opens_and_replays(version, opened):
    journal = opened(HERE / str(version))
    before = journal.records()
    told = [f"Told: {what} ☃" for what in (410, 450, "Thanks.", 99, "Hello.")]
    assert cells(journal) == ([*told, '{"stars": 4}', "Told: sent ☃", "Told: sent ☃", "approval"], [])
    assert journal.records().equals(before)
    assert len(journal.runs()) == RUNS[version]
    assert journal.runs().cost.sum() == journal.attempts().cost.sum() == 3.25
    assert len(journal.import_(HERE / str(version) / "export.jsonl").unchanged) == RUNS[version]
