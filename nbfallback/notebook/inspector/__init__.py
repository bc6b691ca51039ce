"""`%journal`: a journal's tables as DataFrames, and the inspector. It only ever opens a journal that exists."""

import shlex
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from IPython.core.getipython import get_ipython

from nbfallback.errors import UsageError
from nbfallback.flags import Parser, split_line
from nbfallback.text import did_you_mean

if TYPE_CHECKING:
    from pandas import DataFrame

    from nbfallback.journal import Journal

TABLES = ("runs", "attempts", "tool_calls", "records", "messages", "claims", "summary", "outcomes")
_OF_ALL_RUNS = ("summary", "outcomes")
_HINTS = {"cost": " `%journal summary` has the costs.", "db": " Name a journal with --journal."}
_FILTERS = ("status", "model", "search")


def parser() -> Parser:
    about = "Open the inspector, or get one of the journal's tables as a DataFrame."
    made = Parser(prog="%journal", description=about, add_help=False)
    made.add_argument("words", nargs="*", metavar="[TABLE] [RUN]", help=f"{', '.join(TABLES)}; a run's id or variable")
    made.add_argument("--journal", metavar="PATH", help="another journal: a path, a PostgreSQL URL or a variable")
    made.add_argument("--status", help="only runs that are done, paused, failed, interrupted or running")
    made.add_argument("--model", metavar="SPEC", help="only runs that this model answered or is pinned to")
    made.add_argument("--search", metavar="TEXT", help="only runs with this in their id, prompt, answer or error")
    made.add_argument("--limit", type=int, metavar="N", help="with `runs`: only the newest N")
    made.add_argument("-h", "--help", action="store_true", help="show this")
    return made


def journal_magic(line: str, journal: "str | Journal | None" = None) -> "DataFrame | None":
    from nbfallback.journal import Journal
    from nbfallback.run import Run

    asked = parser().parse_intermixed_args(split_line(line))
    if asked.help:
        print(parser().format_help())
        return None
    table, run_id = _table_and_run(asked)
    opened = Journal(journal) if asked.journal is None else _named(asked.journal).require()
    if run_id is not None and run_id not in opened:
        if isinstance(held := _variables().get(run_id), Run):
            run_id, opened = held.id, Journal(held) if asked.journal is None else opened
        elif not table and (hint := _HINTS.get(run_id.rpartition(".")[2]) or did_you_mean(run_id, TABLES)):
            raise UsageError(f"There is no table or run {run_id!r}.{hint}")
    filters = {name: getattr(asked, name) for name in _FILTERS}
    if asked.model is not None and not opened.count(model=asked.model):
        _require_model(opened, asked.model)
    if table:
        return _table(opened, table, run_id, filters, asked.limit)
    from nbfallback.notebook.inspector.opening import inspect

    # A URL is never repeated: it may hold a password.
    given = "" if asked.journal is None else "URL" if "://" in asked.journal else shlex.quote(asked.journal)
    inspect(opened, filters, run_id, given and f"--journal {given}")
    return None


def _named(word: str) -> "Journal":
    from nbfallback.journal import Journal
    from nbfallback.notebook.arguments import find_journal

    shell: Any = get_ipython()
    where = find_journal(_variables(), word)
    return Journal(shell.magics_manager.registry["AgentMagics"].journal_at(where) if where == ":memory:" else where)


def _variables() -> dict[str, Any]:
    return getattr(get_ipython(), "user_ns", {})


def _table_and_run(asked: Namespace) -> tuple[str | None, str | None]:
    words = list(asked.words)
    if any("://" in word for word in words):
        raise UsageError("Give a journal's URL with --journal.")
    table = words.pop(0) if words and words[0] in TABLES else None
    if len(words) > 1:
        if table:
            raise UsageError(f"`%journal {table}` takes one run. Put quotes round a name that has spaces.")
        hint = did_you_mean(words[0], TABLES) or f" Tables: {', '.join(TABLES)}."
        raise UsageError(f"There is no table {words[0]!r}.{hint}")
    if words and table in _OF_ALL_RUNS:
        raise UsageError(f"`%journal {table}` is over all runs. For one, use `%journal attempts RUN`.")
    if table == "messages" and not words:
        raise UsageError("Name the run, as in `%journal messages RUN`. `%journal runs` lists them.")
    for name in (*_FILTERS, "limit"):
        if getattr(asked, name) is not None and table != "runs" and (table or name == "limit"):
            raise UsageError(f"--{name} picks runs, so it goes with `%journal runs`.")
    return table, words[0] if words else None


def _require_model(journal: "Journal", model: str) -> None:
    from nbfallback.store.queries import summarise

    known = [each.model for each in summarise(journal.store).candidates]
    if model not in known:
        hint = did_you_mean(model, known) or " `%journal summary` lists the models."
        raise UsageError(f"No run has asked {model!r}.{hint}")


def _table(
    journal: "Journal", name: str, run_id: str | None, filters: dict[str, Any], limit: int | None
) -> "DataFrame":
    if name != "runs":
        table: DataFrame = getattr(journal, name)(*[run_id] * (run_id is not None))
    elif limit is None:
        table = journal.runs(run_id, **filters)
    else:
        table = journal.runs(run_id, **filters, newest_first=True, limit=limit)[::-1].reset_index(drop=True)
    return table
