"""Every released format opens whole, and its cells replay with no request.

A format's files were written by its release, by running `cells` with a live model. They are never made again.
"""

import dataclasses
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from nbfallback import Agent, Journal, ModelError, ModelStream, RunPausedError, TextDelta, tool
from nbfallback.messages import Message, Reasoning, Response, Text, ToolCall, Usage
from tests.support.workers import Worker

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


def from_killed_process(folder):
    """Its writer was killed, so all that it wrote is still in the write-ahead log."""
    for name in ("killed.db", "killed.db-wal"):
        shutil.copy(folder / name, name)
    return Journal("killed.db")


@pytest.mark.parametrize("opened", [from_journal, from_export, from_killed_process])
@pytest.mark.parametrize("version", RUNS)
def test_it_opens_and_replays(version, opened):
    journal = opened(HERE / str(version))
    before = journal.records()
    told = [f"Told: {what} ☃" for what in (410, 450, "Thanks.", 99, "Hello.")]
    assert cells(journal) == ([*told, '{"stars": 4}', "Told: sent ☃", "Told: sent ☃", "approval"], [])
    assert journal.records().equals(before)
    assert len(journal.runs()) == RUNS[version]
    assert journal.runs().cost.sum() == journal.attempts().cost.sum() == 3.25
    if opened is not from_killed_process:  # That one was made apart, so its records have other times.
        assert len(journal.import_(HERE / str(version) / "export.jsonl").unchanged) == RUNS[version]


@pytest.mark.parametrize("opened", [from_journal, from_export])
def test_its_runs_are_found_by_the_models_that_they_tried(opened):
    journal = opened(HERE / "1")
    for model, attempts in journal.attempts().groupby("model"):
        assert set(attempts["run_id"]) <= set(journal.runs(tried=model)["run_id"])


def test_its_long_prompts_batches_and_branches_are_found_after_the_upgrade():
    shutil.copy(HERE / "1" / "journal.db", "journal.db")
    with closing(sqlite3.connect("journal.db")) as db, db:
        long_prompt = f"{'Background. ' * 30}Write to Zoe."
        db.execute("UPDATE records SET body = replace(body, 'Mail it.', ?) WHERE key = 'request'", [long_prompt])
        db.execute("UPDATE runs SET batch = 'old', prompt = 'Rate this: ' || run_id WHERE prompt = 'Mail it.'")
        db.execute("UPDATE runs SET batch = 'old', prompt = 'Rate this: ' || run_id WHERE line <> run_id")
    journal = Journal("journal.db")
    assert journal.count(search="to zoe") > 0
    assert journal.batches()["name"].tolist() == ["Rate this:…"]
    branches = journal.sql("SELECT origin FROM runs WHERE line <> run_id")["origin"]
    assert set(journal.runs().dropna(subset="stale")["run_id"]) == set(branches) != set()


class Rewording(Desk):
    async def reply(self, request):
        yield Response(Message("assistant", (ToolCall("c", "email", '{"city":"Oslo, Norway"}'),), self.spec))


@pytest.mark.parametrize("opened", [from_journal, from_export, from_killed_process])
def test_its_writes_are_still_guarded(opened):
    @tool(effect="write")
    def email(city: str):
        """A new description makes a new run of the same prompt."""

    with pytest.raises(RunPausedError, match="may repeat a write"):
        Agent(Rewording("desk/up", live=True), tools=[email], journal=opened(HERE / "1")).run("Mail it.")


def replay_as_nobody(path):
    cells(Journal(":memory:"), live=True)  # This does the imports, while their files can still be read.
    if os.geteuid() == 0:
        os.setuid(65534)
    return cells(Journal(path))[0][0]


@pytest.mark.parametrize("names", [["journal.db"], ["killed.db", "killed.db-wal"]])
def test_it_replays_from_a_read_only_folder(names):
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            os.chmod(shutil.copy(HERE / "1" / name, folder), 0o444)
        os.chmod(folder, 0o555)
        assert Worker(replay_as_nobody, f"{folder}/{names[0]}").outcome() == "Told: 410 ☃"
        assert sorted(os.listdir(folder)) == names
