"""Kernel > Interrupt at random moments. Whenever it lands, nothing is left running, and no write is repeated."""

import random
import statistics
import time
from collections import Counter
from pathlib import Path

import pytest

from nbfallback import Journal
from nbfallback.simulator import call, serve, simulate

SETUP = """
import threading, time, ipywidgets
from nbfallback import tool

@tool(effect="read")
def look():
    time.sleep(0.01)

@tool(effect="write")
def pay(invoice: str):
    with open("paid", "a") as file:
        print(invoice, file=file)
    time.sleep(0.01)

def refresh_threads():
    return [thread.name for thread in threading.enumerate()].count("nbfallback-refresh")

def open_widgets():
    widgets = list(ipywidgets.widgets.widget._instances.values())  # ipywidgets has no public list of them
    return [(type(widget).__name__, *getattr(widget, "_dom_classes", ())) for widget in widgets]
"""


@pytest.mark.timeout(1200)
def test_interrupts_at_random_moments(kernel, thorough):
    chance, waits, landed = random.Random(5), [], Counter()
    script = simulate(call("look"), call("pay", invoice="{prompt}"), "Paid {prompt} " + "word " * 20, pace=0.002)
    kernel.run(SETUP)
    with serve(p="429", f=script) as server:
        line = f"%%agent openai/p,openai/f --api-base {server.url}/v1 --tools look pay -o a"
        kernel.run(f"{line}\nwarm")
        began = time.monotonic()
        kernel.run(f"{line}\ntimed")
        usual = time.monotonic() - began
        for number in range(400 if thorough else 12):
            code = f"{line}\nn{number}"
            kernel.run("a = None")
            cell = kernel.start(code)
            kernel.until(lambda cell=cell: cell.outputs)  # the magic has begun
            time.sleep(chance.uniform(0, usual))
            kernel.interrupt()
            began = time.monotonic()
            kernel.finish(cell, timeout=30)
            waits.append(time.monotonic() - began)
            if cell.error:
                assert cell.error["ename"] in ("KeyboardInterrupt", "RunPausedError"), cell.traceback
            assert "running" not in set(Journal().runs().status)
            status = kernel.value("a.status")
            landed[status] += 1
            if status == "paused":
                kernel.run("a.resolve('paid', resume=False)")
            assert f"Paid n{number} " in kernel.run(code).text
            assert kernel.value("refresh_threads()") == 0
            assert kernel.value("open_widgets()") == [], status
    assert max(Counter(Path("paid").read_text().split()).values()) == 1
    print(f"{dict(landed)}; to idle: median {statistics.median(waits):.3f} s, most {max(waits):.3f} s")
