"""A small journal with a run of each kind, for the tables and the inspector."""

import re
from contextlib import suppress
from pathlib import Path

from nbfallback import Agent, Journal, ModelError, RunPausedError, tool
from nbfallback.simulator import call, simulate

CITIES = ["Oslo", "Bergen", "Ålesund", "Lisbon", "Porto", "Kyoto", "Lima", "Quito", "Accra", "Perth"]
sent = []


@tool(effect="read")
def mean_price(city: str) -> float:
    """Mean listing price in a city."""
    return 40.0 * len(city)


@tool(effect="write", approval=True)
def send_report(to: str) -> str:
    """Email the report."""
    sent.append(to)
    return "sent"


def fill(where, pace=0.0):
    """Thirteen runs: ten named for cities, then `broken`, `report` (paused) and `compare` (three steps)."""
    journal = Journal(where)
    for at, city in enumerate(CITIES):
        fault = [None, "429", None, "503", "429"][at % 5]
        primary = simulate(f"{city} is lovely.", name="primary", fault=fault, price=3, latency=pace * at)
        backup = simulate(f"{city} is rainy.", name="backup", price=1, latency=pace * 3)
        Agent([primary, backup], journal=journal).run(f"Describe {city} in a sentence.", run_id=f"city-{at}")
    with suppress(ModelError):
        Agent("sim/401", journal=journal).run("Summarise 100% of the reviews.", run_id="broken")
    with suppress(RunPausedError):
        model = simulate(call(send_report, to="team@example.org"), "The report is {result}.", name="primary", price=3)
        Agent(model, tools=[send_report], journal=journal).run("Send the weekly report.", run_id="report")
    replies = call(mean_price, city="Oslo"), call(mean_price, city="Bergen"), "No: **Bergen** is dearer, at {result}."
    backup = simulate(*replies, name="backup", price=1, latency=pace * 4, pace=pace)
    agent = Agent(
        [simulate(name="primary", fault="429", latency=pace * 3), backup], tools=[mean_price], journal=journal
    )
    agent.run("Is Oslo dearer than Bergen?", run_id="compare")
    return journal


def fill_paused(where, *people):
    """A run for each, under their name, that waits for approval to send them the report."""
    for person in people:
        model = simulate(call(send_report, to=person), f"Sent to {person}.")
        with suppress(RunPausedError):
            Agent(model, tools=[send_report], journal=where).run(f"Write to {person}.", run_id=person)
    return Journal(where)


def fill_in_doubt(where):
    """One run, which was interrupted in the middle of a write."""

    def charge(card: str) -> str:
        raise KeyboardInterrupt

    model = simulate(call("charge", card="4242"), "The charge is {result}.")
    with suppress(KeyboardInterrupt):
        Agent(model, tools=[tool(charge, effect="write")], journal=where).run("Charge the card.", run_id="doubt")
    return Journal(where)["doubt"]


def fill_hostile(where, server=""):
    """Two runs with markup in their names, prompts, models, calls, results and answers. The newer is paused."""
    hostile = (
        f'<script>window.owned=1</script><img src="{server}/lure.png" onerror="window.owned=1">'
        f" ![b]({server}/lure.png) $5 and $10"
    )

    def echo(text: str) -> str:
        raise ValueError(text)

    tools = [tool(echo, effect="read"), send_report]
    done = simulate(call("echo", text=hostile), hostile, name=hostile[:100])
    Agent(done, tools=tools, system=hostile, journal=where).run(hostile, run_id=hostile[:100])
    with suppress(RunPausedError):
        waiting = simulate([hostile, call(send_report, to=hostile)], name=hostile[:100])
        Agent(waiting, tools=tools, journal=where).run(hostile, run_id=f"2{hostile[:100]}")


def as_nbval_sees(output):
    rules = (Path(__file__).parents[2] / "notebooks" / "nbval.cfg").read_text("utf-8")
    for pattern, replacement in re.findall(r"regex: (.*)\nreplace: (.*)", rules):
        output = re.sub(pattern, replacement, output)
    return output
