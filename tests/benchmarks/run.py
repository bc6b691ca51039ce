"""nbfallback against its peers and the floors, as a Markdown table. Needs the `bench` extra.

Each figure is the median of fresh processes, which take turns so that a busy moment hits all alike.
Stores go in the system's temporary folder: point TMPDIR at a real disk if that is in memory.
"""

import argparse
import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, gettempdir
from typing import NamedTuple

HERE = Path(__file__).parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if name in ("PATH", "HOME", "LANG", "TMPDIR")} | {
    "PYTHONPYCACHEPREFIX": str(Path(gettempdir(), "nbfallback-bench-bytecode")),
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
}
STREAMING = ["floor", "litellm", "pydantic-ai", "pydantic-ai-direct", "langchain"]
DURABLE = ["floor", "dbos", "dbos-wal", "langgraph", "langgraph-delta"]
SCALES = {"s": 1, "ms": 1e3, "µs": 1e6, "kB": 1e-3}


class Row(NamedTuple):
    title: str
    others: list[str]
    workloads: str
    """Run in order on one store; the last is the one that counts."""
    unit: str
    figure: str = "cpu"


ROWS = {
    "first": Row("Import and first streamed answer", STREAMING, "first_answer", "ms"),
    "burst": Row("A burst of 20,000 deltas, each", STREAMING, "deltas:text:20000", "µs"),
    "paced": Row("1,000 deltas 1 ms apart, each", STREAMING, "deltas:drip:1000", "µs"),
    "failover": Row("Fail over from a 429, a call", STREAMING, "fail_over", "ms"),
    "step50": Row("Durable step in a run of 50", DURABLE, "steps:50", "ms"),
    "step200": Row("Durable step in a run of 200", DURABLE, "steps:200", "ms"),
    "resume": Row("Resume a killed 200-step run", DURABLE, "crash resume", "ms"),
    "many": Row("1,000 durable runs, 128 at once (wall)", DURABLE, "many_runs", "s", "wall"),
    "table": Row("Table of 1,000 runs", DURABLE, "many_runs table", "ms"),
    "size": Row("Journal of 200 steps", DURABLE, "steps:200", "kB", "bytes"),
    "load": Row("`%load_ext` (wall)", ["%%ai"], "load_ext", "ms", "wall"),
}


def measure(contestant, row, url):
    with TemporaryDirectory() as folder:
        for workload in row.workloads.split():
            command = [sys.executable, HERE / "workload.py", contestant, workload, url, folder]
            done = subprocess.run(command, env=ENVIRONMENT, cwd=folder, capture_output=True, text=True, timeout=300)
            if done.returncode:
                sys.exit(f"{contestant} failed {workload}:\n{done.stderr}")
        if row.figure != "bytes":
            return json.loads(done.stdout.splitlines()[-1])[row.figure]
        store = Path(folder, "runs.sqlite")
        with closing(sqlite3.connect(store)) as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return store.stat().st_size


def compare(row, contestants, url, repeats):
    rounds = [{name: measure(name, row, url) for name in contestants} for _ in range(repeats)]
    figures = {name: median(each[name] for each in rounds) * SCALES[row.unit] for name in contestants}
    print(row.title, {name: round(figure, 3) for name, figure in figures.items()}, file=sys.stderr)
    ours, floor = figures.pop("nbfallback"), figures.pop("floor", None)
    best = min(figures, key=figures.get, default=None)

    def show(figure):
        return f"{figure:,.0f} {row.unit}" if figure >= 100 else f"{figure:.3g} {row.unit}"

    against_peer = [f"{show(figures[best])} ({best})", f"**{figures[best] / ours:.1f}x**"] if best else ["", ""]
    against_floor = [show(floor), f"{ours / floor:.1f}x"] if floor else ["", ""]
    return [row.title, show(ours), *against_peer, *against_floor]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true", help="only nbfallback and the floors")
    arguments = parser.parse_args()
    print("| Work | nbfallback | Best peer | Better by | Floor | Over the floor |\n|---|---|---|---|---|---|")
    with subprocess.Popen([sys.executable, HERE / "upstream.py"], stdout=subprocess.PIPE, text=True) as upstream:
        try:
            url = f"http://127.0.0.1:{upstream.stdout.readline().strip()}"
            for row in map(ROWS.__getitem__, arguments.rows or ROWS):
                others = [name for name in row.others if name == "floor" or not arguments.no_peers]
                print(f"| {' | '.join(compare(row, ['nbfallback', *others], url, arguments.repeats))} |", flush=True)
        finally:
            upstream.kill()


if __name__ == "__main__":
    main()
