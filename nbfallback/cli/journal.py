"""The commands that read a journal or keep it in order."""

import json
from argparse import Namespace

import msgspec

from nbfallback.cli.terminal import note, write
from nbfallback.journal import Journal


def _open(arguments: Namespace) -> Journal:
    return Journal(arguments.journal).require()


def runs(arguments: Namespace) -> None:
    table = _open(arguments).runs()
    if arguments.json:
        write(table.to_json(orient="records", lines=True, date_format="iso") if len(table) else "")
        return
    rows = [("RUN", "STATUS", "MODEL", "COST", "STARTED (UTC)", "PROMPT")]
    started = table["created_at"].dt.strftime("%Y-%m-%d %H:%M")
    costs = table["cost"].map("${:.4f}".format, na_action="ignore").fillna("unknown")
    prompts = (" ".join(prompt.split())[:50] for prompt in table["prompt"])
    rows += zip(table["run_id"], table["status"], table["model"].fillna("-"), costs, started, prompts, strict=True)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    write("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows))


def show(arguments: Namespace) -> None:
    run = _open(arguments)[arguments.run]
    if arguments.records:
        for record in run.state.records:
            line = {"key": f"{run.id}:{record.key}", "at": record.at, "entry": record.entry}
            write(f"{json.dumps(msgspec.to_builtins(line))}\n")
    else:
        from nbfallback.render import mimebundle

        write(f"> {run.prompt:.2000}\n\n{mimebundle(run)['text/plain']}\n")


def export(arguments: Namespace) -> None:
    count = _open(arguments).export(arguments.file, arguments.runs or None)
    note(f"{arguments.file}: {_runs(count)} exported")


def import_(arguments: Namespace) -> None:
    journal = Journal(arguments.journal)
    for file in arguments.files:
        note(f"{file}: {journal.import_(file)}")


def prune(arguments: Namespace) -> None:
    options = {"include_writes": arguments.include_writes, "dry_run": arguments.dry_run}
    _report(
        _open(arguments).prune(arguments.older_than, **options), "would be deleted" if arguments.dry_run else "deleted"
    )


def delete(arguments: Namespace) -> None:
    _report(_open(arguments).delete(arguments.runs, force=arguments.force), "deleted")


def size(arguments: Namespace) -> None:
    write(f"{_open(arguments).size()}\n")


def _report(run_ids: list[str], fate: str) -> None:
    write("".join(f"{run_id}\n" for run_id in run_ids))
    note(f"{_runs(len(run_ids))} {fate}")


def _runs(count: int) -> str:
    return f"{count} run{'s' * (count != 1)}"
