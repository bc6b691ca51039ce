"""Time one workload for one contestant in this process, check its answers, and print a line of JSON.

Usage: workload.py CONTESTANT WORKLOAD URL FOLDER
"""

import asyncio
import gc
import json
import os
import socket
import sys
import time
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from durable import DURABLE
from streaming import STREAMING

RUNS = 1000
WARM = {  # a durable contestant's streaming client, then its own modules
    "floor": ["floor"],
    "dbos": ["pydantic-ai", "pydantic_ai.durable_exec.dbos"],
    "langgraph": ["langchain", "langchain.agents", "langgraph.checkpoint.sqlite"],
    "nbfallback": ["nbfallback"],
}
EXTENSIONS = {"%%ai": "jupyter_ai_magic_commands", "nbfallback": "nbfallback"}
result = {}


@contextmanager
def timed(count=1):
    gc.collect()  # or one contestant, by chance, would pay for collecting what the imports left
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    result.update(wall=(time.perf_counter() - wall) / count, cpu=(time.process_time() - cpu) / count)


def words(count):
    return "".join(f"w{n} " for n in range(count))


async def collect(ask):
    return "".join([part async for part in ask()])


async def first_answer():
    with timed():
        assert await collect(STREAMING[contestant](url, ["text-20", "text-5"])) == words(20)


async def deltas(kind, count):
    await collect(STREAMING[contestant](url, ["text-20", "text-5"]))
    ask = STREAMING[contestant](url, [f"{kind}-{count}", "text-5"])
    with timed(int(count)):
        text = await collect(ask)
    assert text == words(int(count))


async def fail_over():
    ask = STREAMING[contestant](url, ["fail-429", "text-20"])
    await collect(ask)
    with timed(200):
        for _ in range(200):
            assert await collect(ask) == words(20)


async def warm_up():
    """Keep imports, the lazy ones of a first call included, out of the durable timings."""
    client, *modules = WARM[contestant.split("-")[0]]
    for module in modules:
        import_module(module)
    await collect(STREAMING[client](url, ["text-1"]))
    if contestant == "nbfallback":  # it imports its runner on first use
        with TemporaryDirectory() as scratch:
            await DURABLE[contestant](url, ["text-1"], Path(scratch), max).run("warm")


def durable(model, tool=lambda a, b: a + b):
    return DURABLE[contestant](url, [model], folder, tool)


async def steps(count):
    await warm_up()
    agent = durable(f"tools-{count}")
    with timed(int(count)):
        assert await agent.run("run") == f"done {count}"


async def crash():
    def dies_in_the_last_step(a, b):
        if a == 199:
            print("{}", flush=True)
            os._exit(0)
        return a + b

    await durable("tools-200", dies_in_the_last_step).run("run")


async def resume():
    await warm_up()
    with timed():
        assert await durable("tools-200").run("run") == "done 200"


async def many_runs():
    await warm_up()
    agent, jobs = durable("slow-50"), iter(range(RUNS))

    async def work():
        for job in jobs:
            assert await agent.run(f"run-{job}") == words(5)

    with timed():
        await asyncio.gather(*(work() for _ in range(128)))


async def table():
    import pandas

    await warm_up()
    agent = durable("slow-50")
    with timed():
        frame = pandas.DataFrame(await asyncio.to_thread(agent.rows), columns=["run", "answer"])
    assert list(frame.answer) == [words(5)] * RUNS


async def load_ext():
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    with timed():
        shell.run_line_magic("load_ext", EXTENSIONS[contestant])
    assert shell.find_cell_magic("ai" if contestant == "%%ai" else "agent")


def stay_on_loopback():
    """Some peers phone home as they are imported."""
    resolve, connect = socket.getaddrinfo, socket.socket.connect

    def allowed(host):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise OSError(f"the benchmark refuses {host}")
        return host

    socket.getaddrinfo = lambda host, *args, **options: resolve(allowed(host), *args, **options)
    socket.socket.connect = lambda self, address: connect(self, (allowed(address[0]), address[1]))


async def main():
    name, *arguments = workload.split(":")
    await globals()[name](*arguments)
    print(json.dumps(result), flush=True)
    os._exit(0)  # without waiting for the peers' background threads


if __name__ == "__main__":
    contestant, workload, url, folder = *sys.argv[1:4], Path(sys.argv[4])
    stay_on_loopback()
    asyncio.run(main())
