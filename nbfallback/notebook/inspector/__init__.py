"""`%journal`: a journal's tables as DataFrames, and the inspector. It only ever opens a journal that exists."""

import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from IPython.display import display

from nbfallback import flags
from nbfallback.errors import UsageError
from nbfallback.flags import Flag, Options, Parser
from nbfallback.flags.line import split_line
from nbfallback.journal import Journal
from nbfallback.notebook.arguments import find_journal
from nbfallback.notebook.inspector.snapshot import snapshot
from nbfallback.notebook.inspector.state import InspectorState
from nbfallback.notebook.inspector.widget import Inspector
from nbfallback.notebook.panel import dated
from nbfallback.notebook.settings import Settings
from nbfallback.notebook.widgets import current_request, shows_widgets
from nbfallback.run import Run
from nbfallback.store.filters import NO_BATCH, RunFilter
from nbfallback.store.summary import summarise
from nbfallback.text import did_you_mean

if TYPE_CHECKING:
    from pandas import DataFrame

TABLES = ("runs", "attempts", "tool_calls", "records", "messages", "claims", "batches", "summary", "outcomes")
_OF_ALL_RUNS = ("batches", "summary", "outcomes")
_HINTS = {"cost": " `%journal summary` has the costs.", "db": " Name a journal with --journal."}
_WORDS = Flag("words", "[TABLE] [RUN]", f"{', '.join(TABLES)}; a run's id or variable", nargs="*")
PARSER = Parser(
    "%journal",
    {"Arguments": (_WORDS, flags.OTHER_JOURNAL, *flags.RUN_FILTERS, flags.RUN_LIMIT, flags.HELP)},
    description="Open the inspector, or get one of the journal's tables as a DataFrame.",
    add_help=False,
)


def journal_magic(settings: Settings, line: str) -> "DataFrame | None":
    options = PARSER.parse_intermixed_args(split_line(line))
    if options.help:
        print(PARSER.format_help())
        return None
    table, run_id = _table_and_run(options.words)
    _require_filters_to_fit(options, table)
    if options.journal is None:
        journal = Journal(settings.journal_at(settings.journal))
    else:
        journal = Journal(settings.journal_at(find_journal(settings.namespace, options.journal))).require()
    if run_id is not None and run_id not in journal:
        variable = settings.namespace.get(run_id)
        if isinstance(variable, Run):
            run_id = variable.id
            if options.journal is None:
                journal = Journal(variable)
        elif table is None:
            _refuse_mistyped_table(run_id)
    filters = _filters(options, journal, settings.namespace, is_for_table=table is not None)
    if table:
        return _table(journal, table, run_id, filters, options.limit)
    _inspect(InspectorState(journal, RunFilter(**filters), run_id, _journal_flag(options.journal)), run_id)
    return None


def _inspect(state: InspectorState, run_id: str | None) -> None:
    """Open the inspector where someone can use it, and elsewhere show its snapshot."""
    if not shows_widgets():
        display(dated(snapshot(state)), raw=True)  # type: ignore[no-untyped-call]
        return
    cell_id = current_request().get("metadata", {}).get("cellId")
    Inspector(state).show(place=cell_id or (state.journal.name, run_id))


def _journal_flag(given: str | None) -> str:
    if given is None:
        return ""
    # A URL is never repeated, because it may hold a password.
    return "--journal URL" if "://" in given else f"--journal {shlex.quote(given)}"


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


def _require_filters_to_fit(options: Options, table: str | None) -> None:
    # The inspector, which opens when no table is named, takes the filters but has pages in place of a limit.
    only_for_runs = (*flags.RUN_FILTERS, flags.RUN_LIMIT) if table else (flags.RUN_LIMIT,)
    given = flags.names_given(options, only_for_runs)
    if given and table != "runs":
        raise UsageError(f"{given[0]} picks runs, so it goes with `%journal runs`.")


def _refuse_mistyped_table(word: str) -> None:
    hint = _HINTS.get(word.rpartition(".")[2]) or did_you_mean(word, TABLES)
    if hint:
        raise UsageError(f"There is no table or run {word!r}.{hint}")


def _filters(options: Options, journal: Journal, variables: Mapping[str, Any], is_for_table: bool) -> dict[str, Any]:
    """A name that the journal does not have is taken for a typing mistake."""
    filters = flags.values_given(options, flags.RUN_FILTERS)
    if options.tried is not None and not journal.count(tried=options.tried):
        _require_model(journal, options.tried)
    if options.model is not None and not journal.count(model=options.model):
        _require_model(journal, options.model)
        if is_for_table:
            print(f"{options.model} has answered no run. --tried finds the runs that asked it.")
        else:  # The inspector's menu shows that this is what it lists.
            filters.setdefault("tried", filters.pop("model"))
    if options.batch not in (None, NO_BATCH) and not journal.count(batch=options.batch):
        raise UsageError(f"No batch has {options.batch!r} as its id or in its name. `%journal batches` lists them.")
    if options.related_to is not None:
        variable = variables.get(options.related_to)
        filters["related_to"] = journal[variable.id if isinstance(variable, Run) else options.related_to].id
    return filters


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
