"""What `--data` costs on a large frame: `python -m tests.benchmarks.big_frames`. It needs Linux and about 4 GB.

Memory is the rise in the proportional set size of this process and its children, which counts a shared page once.
"""

import statistics
import threading
import time
from contextlib import suppress

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import psutil

from nbfallback import Agent, sql_tools
from nbfallback.simulator import call, simulate

MEGABYTE = 2**20
REPEATS = 5


def plain(rows):
    random = np.random.default_rng(0)
    cities = pd.array([f"city number {number}" for number in range(50)], dtype="str")
    return pd.DataFrame(
        {
            "id": np.arange(rows),
            "city": cities.take(random.integers(50, size=rows)),
            "price": random.random(rows),
            "day": pd.Timestamp("2024") + pd.to_timedelta(random.integers(365, size=rows), "D"),
        }
    )


def awkward(rows):
    frame = plain(rows)
    columns = {
        'the "city"': frame.city.astype("category"),
        "Preis (€)": frame.price.astype("Float32"),
        "select": frame.day.dt.tz_localize("Europe/Oslo"),
        2024: frame.day.dt.to_period("M"),
        "": frame.id.astype("Int64"),
        "Select": frame.id % 2 == 0,
    }
    return pd.DataFrame(columns)


def awkward_polars(rows):
    return pl.from_pandas(awkward(rows).drop(columns=2024)).with_columns(pl.struct("Select").alias("a.b"))


CASES = {
    "pandas": (plain, "city", "price"),
    "polars": (lambda rows: pl.from_pandas(plain(rows)), "city", "price"),
    "pandas, awkward": (awkward, '"the ""city"""', '"Preis (€)"'),
    "polars, awkward": (awkward_polars, '"the ""city"""', '"Preis (€)"'),
}


def memory_in_use():
    total = 0
    for process in [psutil.Process(), *psutil.Process().children()]:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def peak_rise(work):
    before, samples, done = memory_in_use(), [], threading.Event()

    def sample():
        while not done.wait(0.005):
            samples.append(memory_in_use())

    sampler = threading.Thread(target=sample)
    sampler.start()
    work()
    done.set()
    sampler.join()
    return max(samples) - before


def measure(frame, group, number):
    sent = []

    def answer(request):
        sent.append(len(msgspec.json.encode(request)))
        return "Done"

    model = simulate(call("sql", query=f"SELECT {group}, avg({number}) FROM t GROUP BY 1 ORDER BY 1"), answer)

    def ask():
        [made] = Agent(model, tools=sql_tools(t=frame), journal=":memory:").run("Go").tool_calls
        assert made.result.outcome == "ok", made.result.content
        return made.result.seconds

    rise = peak_rise(ask)
    began = time.perf_counter()
    query = statistics.median(ask() for _ in range(REPEATS))
    return sent[0], query, (time.perf_counter() - began) / REPEATS, rise


def main():
    measure(plain(10), "city", "price")  # so that imports are not counted
    print(
        "| Frame | Rows | Its size | Last request | Query | Whole run | Extra memory |\n|---|---|---|---|---|---|---|"
    )
    for name, (make, group, number) in CASES.items():
        for rows in (10**6, 10**7):
            frame = make(rows)
            size = frame.estimated_size() if isinstance(frame, pl.DataFrame) else frame.memory_usage(deep=True).sum()
            sent, query, whole, rise = measure(frame, group, number)
            cells = [name, f"{rows:,}", f"{size / MEGABYTE:.0f} MB", f"{sent / 1000:.1f} kB", f"{query:.2f} s"]
            print("|", " | ".join([*cells, f"{whole:.2f} s", f"{rise / MEGABYTE:.0f} MB"]), "|", flush=True)


if __name__ == "__main__":
    main()
