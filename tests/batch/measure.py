"""Time and memory of batches, live and replayed, each in a fresh process: `python -m tests.batch.measure`."""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

JOBS = 64


def measure(url, journal, rows):
    import pandas as pd

    from nbfallback import Agent, resolve_model

    model = resolve_model("openai-chat/echo", base_url=f"{url}/v1")
    frame = pd.DataFrame({"review": [f"Review {n}: the soup was cold." for n in range(rows)]})
    Agent(model, journal=":memory:").map(frame[:1], "{review}")  # imports are not the batch's cost
    memory, cpu, wall = peak_megabytes(), time.process_time(), time.perf_counter()
    result = Agent(model, journal=journal).map(frame, "{review}", jobs=JOBS)
    wall, cpu, memory = time.perf_counter() - wall, time.process_time() - cpu, peak_megabytes() - memory
    assert result["text"].tolist() == frame["review"].tolist()
    return f"{wall:.3g} s | {cpu:.3g} s | {memory:.0f} MB"


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main():
    from nbfallback.simulator.server import serve

    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    print("| Rows | Live: wall | CPU | Memory | Replay: wall | CPU | Memory |\n|---|---|---|---|---|---|---|")
    for rows in map(int, sys.argv[1:] or (1_000, 10_000, 100_000)):
        with serve() as server, tempfile.TemporaryDirectory() as folder:
            live, replay = (fresh.submit(measure, server.url, f"{folder}/j.db", rows).result() for _ in range(2))
            assert server.request_count() == rows + 2
        print(f"| {rows:,} | {live} | {replay} |", flush=True)


if __name__ == "__main__":
    main()
