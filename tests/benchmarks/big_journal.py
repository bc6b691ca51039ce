"""How long the inspector takes over a journal of a million records, and `runs()` over a thousand runs.

    python tests/benchmarks/big_journal.py [--records N] [--journal WHERE] [--heavy]

One real run of five records (a 429, then a fallback) is copied with varied ids, models and times. A journal
that is given and already has runs is measured as it is. With `--heavy`, every prompt has 1,000 characters, the runs
are rows of batches, and a quarter of them begin with a stall that a hedge overtook.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time

from msgspec.structs import replace

from nbfallback import Agent, Journal, with_model_fallback
from nbfallback.notebook.inspector.snapshot import snapshot
from nbfallback.notebook.inspector.state import InspectorState
from nbfallback.store.filters import RunFilter
from nbfallback.store.records import AttemptEntry
from nbfallback.store.store import insert_records, insert_run

BACKUPS = ["sim/ok", "sim/ok:b", "sim/ok:c"]
# In a new process, so the time includes every import that a kernel would not have made already.
OPENING = """
import sys, time
from IPython.core.interactiveshell import InteractiveShell
import ipykernel.comm
began, cpu = time.perf_counter(), time.process_time()
from nbfallback import Journal
from nbfallback.store.filters import RunFilter
from nbfallback.notebook.inspector.state import InspectorState
from nbfallback.notebook.inspector.widget import Inspector
Inspector(InspectorState(Journal(sys.argv[1]), RunFilter())).snapshot()
print(time.perf_counter() - began, time.process_time() - cpu)
"""


def build(journal, records, heavy=False):
    scratch, chance = Journal(":memory:"), random.Random(0)
    prompt = "Label this review as good or bad: the teapot poured well, but its lid fell off on the second day."
    chains = [["sim/429", spec] for spec in BACKUPS]
    if heavy:
        prompt *= 10
        chains.append(with_model_fallback(["sim/stall", "sim/ok"], hedge_after=0.05))
    models = [scratch.store.load(Agent(chain, journal=scratch).run(prompt).id) for chain in chains]
    runs = records // len(models[0].records)
    for first in range(0, runs, 5000):
        with journal.store.driver.writing() as db:
            for number in range(first, min(first + 5000, runs)):
                model, run_id = chance.choice(models), f"{chance.getrandbits(64):016x}"
                header = replace(model.header, run_id=run_id, line=run_id, created_at=1.7e9 + number)
                if heavy:
                    header = replace(header, batch=f"batch-{first}", batch_name=f"Label {first}: {{review}}")
                insert_run(db, header, model.progress)
                insert_records(db, run_id, (_retimed(record, chance) for record in model.records))


def _retimed(record, chance):
    if not isinstance(record.entry, AttemptEntry):
        return record
    attempt, seconds = record.entry.attempt, chance.lognormvariate(0, 0.5)
    attempt = replace(attempt, seconds=seconds, first_output=seconds / 10 if attempt.outcome == "ok" else None)
    return replace(record, entry=replace(record.entry, attempt=attempt))


def report(what, samples):
    wall, cpu = (1000 * statistics.median(column) for column in zip(*samples, strict=True))
    print(f"{what:42} {wall:8.1f} ms {cpu:8.1f} ms of CPU", flush=True)


def timed(work):
    began, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - began, time.process_time() - cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--journal", help="a path or a PostgreSQL URL; by default a temporary file")
    parser.add_argument("--heavy", action="store_true", help="long prompts, batches and stalls")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        small = Journal(f"{folder}/small.db")
        build(small, 5000)
        report("runs() of 1,000 runs", [timed(small.runs) for _ in range(51)])
        where = asked.journal or f"{folder}/big.db"
        journal = Journal(where)
        if not journal.count():
            build(journal, asked.records, asked.heavy)
        runs, records = journal.count(), journal.sql("SELECT count(*) FROM records").iloc[0, 0]
        print(f"{records:,} records in {runs:,} runs, {journal.size() / 1e6:,.0f} MB")
        opened = (subprocess.check_output([sys.executable, "-c", OPENING, where]) for _ in range(5))
        report("open the inspector, with its summary", [tuple(map(float, each.split())) for each in opened])
        own = RunFilter(run_ids=list(journal.runs(newest_first=True, limit=1000)["run_id"]))
        for what, work in {
            "what a kernel saves of its 1,000 runs": lambda: snapshot(InspectorState(journal, own)),
            "the first page": lambda: journal.runs(newest_first=True, limit=10),
            "the last page": lambda: journal.runs(newest_first=True, limit=10, offset=max(runs - 10, 0)),
            "count by status": lambda: journal.count(status="paused"),
            "count by text": lambda: journal.count(search="no such words"),
            "count by a model that was tried": lambda: journal.count(tried="sim/429"),
            "count by time": lambda: journal.count(since="2023-11-16"),
            "count by a batch's name": lambda: journal.count(batch="Label 5000:"),
            "summary()": journal.summary,
        }.items():
            report(what, [timed(work) for _ in range(5)])


if __name__ == "__main__":
    main()
