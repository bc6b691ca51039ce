"""nbfallback alone: each feature at a usual size and at ten times that, as a Markdown table of CPU time.

Run it from the project's root: `python -m tests.benchmarks.wide [--postgres] [WORD]`. A word picks the rows whose
title holds it. Growth near 10x is linear. The simulator's server is another process, whose time is not counted.
"""

import asyncio
import contextlib
import io
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from functools import partial
from itertools import count
from statistics import median
from tempfile import TemporaryDirectory

import pandas as pd
from IPython.core.interactiveshell import InteractiveShell

from nbfallback import Agent, Journal, resolve_model, tool
from nbfallback.simulator import call, serve, simulate
from tests.support.postgres import Postgres

PROTOCOLS = {"openai-chat": "/v1", "openai-responses": "/v1", "anthropic": "", "google": ""}
SECTION = "## Findings\n\nPrices in **Oslo** rose by $3, and `rome` fell.\n\n- one\n- two\n\n"
SECTION += "| a | b |\n|---|---|\n| 1 | 2 |\n\n"
names = (f"case{number}" for number in count())


def run_server(pipe):
    scripts = {f"words{n}": simulate("{prompt}\n\n" + SECTION * (n // len(SECTION.split()))) for n in (2000, 20000)}
    scripts |= {f"steps{n}": simulate(*(call("fetch", n=at) for at in range(n)), "done") for n in (10, 50, 500)}
    with serve(**scripts) as server:
        pipe.send((server.url, server.environment))
        pipe.recv()


def model(name, protocol="openai-chat"):
    return resolve_model(f"{protocol}/{name}", base_url=url + PROTOCOLS[protocol], api_key="fake")


def fetcher(size=200, name="fetch"):
    def fetch(n: int, note: str = ""):
        """Fetch a page."""
        return f"{n:<{size}}"

    fetch.__name__ = name
    return tool(fetch, effect="read")


def new_journal():
    return Journal(postgres.new_url() if postgres else f"{next(names)}.db")


def done(run):
    assert run.status == "done"
    return run


# Each case prepares, then returns what is to be timed.


def long_answer(interface, words, replay=False):
    spec, prompt = f"openai/words{words}", next(names)
    place = postgres.new_url() if postgres else "interfaces.db"

    def magic():
        with contextlib.redirect_stdout(io.StringIO()):
            shell.run_cell_magic("agent", f"{spec} --journal {place} -o answer", prompt)
        done(shell.user_ns["answer"])

    def command():
        words = [sys.executable, "-m", "nbfallback", "run", prompt, "-m", spec, "--journal", place]
        subprocess.run(words, check=True, capture_output=True)

    work = {
        "magic": magic,
        "blocking": lambda: done(Agent(spec, journal=place).run(prompt)),
        "async": lambda: done(asyncio.run(Agent(spec, journal=place).arun(prompt))),
        "command line": command,
    }[interface]
    if replay:
        work()
    return work


def history(protocol, steps, replay=False):
    agent = Agent(model(f"steps{steps}", protocol), tools=[fetcher()], journal=new_journal(), max_steps=1000)
    if replay:
        agent.run("go")
    return lambda: done(agent.run("go"))


def large_results(size):
    agent = Agent(model("steps10"), tools=[fetcher(size)], journal=new_journal())
    return lambda: done(agent.run("go"))


def many_tools(number):
    journal = new_journal()

    def work():
        tools = [fetcher(), *(fetcher(name=f"other{n}") for n in range(number - 1))]
        done(Agent(model("steps10"), tools=tools, journal=journal).run("go"))

    return work


def follow_ups(depth):
    agent, run = Agent(model("ok"), journal=new_journal()), None
    for turn in range(depth):
        run = agent.run(f"turn {turn}", after=run)
    return lambda: done(agent.run("one more", after=run))


def batch(rows, replay=False):
    agent, frame = Agent("sim/echo", journal=new_journal()), pd.DataFrame({"n": range(rows)})

    def work():
        assert agent.map(frame, "row {n}", jobs=64).text.iloc[-1] == f"row {rows - 1}"

    if replay:
        work()
    work.journal = agent.journal
    return work


def on_a_journal(action, runs):
    journal = batch(runs, replay=True).journal
    journal.export("runs.jsonl")
    empty = new_journal()
    return {
        "export": lambda: journal.export("again.jsonl"),
        "import": lambda: empty.import_("runs.jsonl"),
        "attempts()": journal.attempts,
        "prune": lambda: journal.prune("0s"),
    }[action]


INTERFACES = ["magic", "blocking", "async", "command line"]
CASES = [
    *((f"A Markdown answer, {way}", "words", 2000, partial(long_answer, way)) for way in INTERFACES),
    *((f"Its replay, {way}", "words", 2000, partial(long_answer, way, replay=True)) for way in INTERFACES),
    *((f"A long history, {protocol}", "steps", 50, partial(history, protocol)) for protocol in PROTOCOLS),
    ("Its replay, every read rechecked", "steps", 50, partial(history, "openai-chat", replay=True)),
    ("Ten large tool results", "characters", 10_000, large_results),
    ("Many tools, defined and used for 10 steps", "tools", 5, many_tools),
    ("One more follow-up", "turns", 20, follow_ups),
    ("A batch", "rows", 1000, batch),
    ("A batch's replay", "rows", 10_000, partial(batch, replay=True)),
    *((f"Journal: {a}", "runs", 1000, partial(on_a_journal, a)) for a in ("export", "import", "attempts()", "prune")),
]


def cpu_time():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def milliseconds(prepare, size, repeats):
    times = []
    for _ in range(repeats):
        work = prepare(size)
        began = cpu_time()
        work()
        times.append((cpu_time() - began) * 1000)
    return median(times)


if __name__ == "__main__":
    word = next((argument for argument in sys.argv[1:] if argument != "--postgres"), "")
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=run_server, args=[theirs], daemon=True).start()
    url, environment = ours.recv()
    with contextlib.ExitStack() as stack:
        postgres = Postgres() if "--postgres" in sys.argv else None
        if postgres:
            stack.callback(postgres.close)
        folder = stack.enter_context(TemporaryDirectory())
        stack.enter_context(contextlib.chdir(folder))
        os.environ.update(environment, PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=f"{folder}/bytecode")
        shell = InteractiveShell.instance()
        shell.run_line_magic("load_ext", "nbfallback")
        print("| Work | Usual size | CPU | At ten times | Growth |\n|---|---|---|---|---|")
        for title, unit, size, prepare in CASES:
            if word in title:
                small, large = (
                    milliseconds(prepare, size, 5),
                    milliseconds(prepare, size * 10, 1 if size == 10_000 else 3),
                )
                print(
                    f"| {title} | {size:,} {unit} | {small:,.1f} ms | {large:,.0f} ms | {large / small:.1f}x |",
                    flush=True,
                )
