"""`%journal`: a journal's tables as DataFrames, and the inspector. It only ever opens a journal that exists."""

import shlex
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from IPython.core.getipython import get_ipython
from IPython.display import display

from nbfallback.errors import UsageError
from nbfallback.flags import Parser, split_line
from nbfallback.journal import Journal
from nbfallback.notebook.arguments import find_journal
from nbfallback.notebook.inspector.state import InspectorState
from nbfallback.notebook.inspector.views import snapshot
from nbfallback.notebook.inspector.widget import Inspector
from nbfallback.notebook.widgets import current_request, shows_widgets
from nbfallback.run import Run
from nbfallback.store.queries import RunFilter, summarise
from nbfallback.text import did_you_mean

if TYPE_CHECKING:
    from pandas import DataFrame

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


def journal_magic(line: str, default_journal: str | Journal | None = None) -> "DataFrame | None":
    arguments = parser().parse_intermixed_args(split_line(line))
    if arguments.help:
        print(parser().format_help())
        return None
    table, run_id = _table_and_run(arguments.words)
    _require_filters_to_fit(arguments, table)
    journal = Journal(default_journal) if arguments.journal is None else _named(arguments.journal).require()
    if run_id is not None and run_id not in journal:
        variable = _variables().get(run_id)
        if isinstance(variable, Run):
            run_id = variable.id
            if arguments.journal is None:
                journal = Journal(variable)
        elif table is None:
            _refuse_mistyped_table(run_id)
    if arguments.model is not None and not journal.count(model=arguments.model):
        _require_model(journal, arguments.model)
    filters = {name: getattr(arguments, name) for name in _FILTERS}
    if table:
        return _table(journal, table, run_id, filters, arguments.limit)
    _inspect(InspectorState(journal, RunFilter(**filters), run_id, _journal_flag(arguments.journal)), run_id)
    return None


def _inspect(state: InspectorState, run_id: str | None) -> None:
    """Open the inspector where someone can use it, and elsewhere show its snapshot."""
    if not shows_widgets():
        display(snapshot(state), raw=True)  # type: ignore[no-untyped-call]
        return
    cell_id = current_request().get("metadata", {}).get("cellId")
    Inspector(state).show(place=cell_id or (state.journal.name, run_id))


def _journal_flag(given: str | None) -> str:
    if given is None:
        return ""
    # A URL is never repeated, because it may hold a password.
    return "--journal URL" if "://" in given else f"--journal {shlex.quote(given)}"


def _named(word: str) -> Journal:
    shell: Any = get_ipython()
    where = find_journal(_variables(), word)
    return Journal(shell.magics_manager.registry["AgentMagics"].journal_at(where) if where == ":memory:" else where)


def _variables() -> dict[str, Any]:
    return getattr(get_ipython(), "user_ns", {})


def _table_and_run(given: list[str]) -> tuple[str | None, str | None]:
    words = list(given)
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
    return table, words[0] if words else None


def _require_filters_to_fit(arguments: Namespace, table: str | None) -> None:
    if table == "runs":
        return
    # The inspector, which opens when no table is named, takes the filters but has pages in place of a limit.
    for name in (*_FILTERS, "limit") if table else ("limit",):
        if getattr(arguments, name) is not None:
            raise UsageError(f"--{name} picks runs, so it goes with `%journal runs`.")


def _refuse_mistyped_table(word: str) -> None:
    hint = _HINTS.get(word.rpartition(".")[2]) or did_you_mean(word, TABLES)
    if hint:
        raise UsageError(f"There is no table or run {word!r}.{hint}")


def _require_model(journal: Journal, model: str) -> None:
    known = [each.model for each in summarise(journal.store).candidates]
    if model not in known:
        hint = did_you_mean(model, known) or " `%journal summary` lists the models."
        raise UsageError(f"No run has asked {model!r}.{hint}")


def _table(journal: Journal, name: str, run_id: str | None, filters: dict[str, Any], limit: int | None) -> "DataFrame":
    if name != "runs":
        read = getattr(journal, name)
        table: DataFrame = read() if run_id is None else read(run_id)
        return table
    if limit is None:
        return journal.runs(run_id, **filters)
    newest = journal.runs(run_id, **filters, newest_first=True, limit=limit)
    return newest[::-1].reset_index(drop=True)
