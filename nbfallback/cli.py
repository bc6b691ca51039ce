"""The `nbfallback` command. Results go to standard output, and all else to standard error.

Exit status: 0 done, 1 failed, 2 a mistake in the command, 130 interrupted.
Each command imports what it needs when it runs, so that help and mistakes are instant.
"""

import argparse
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO

import msgspec

from nbfallback import events, flags
from nbfallback.errors import NbfallbackError, UsageError, describe
from nbfallback.flags import Flag, Options, Parser
from nbfallback.flags.models import chain_from_flags
from nbfallback.messages import LONGEST_PROMPT
from nbfallback.text import clip, one_line, plural

if TYPE_CHECKING:
    from nbfallback.journal import Journal
    from nbfallback.run import Run

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
    except NbfallbackError as error:
        _note(f"nbfallback: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        _note("nbfallback: interrupted. The same command continues from the last record.")
        return 130
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # which only means that a reader such as `head` has seen enough
            _note(f"nbfallback: {error}")
        # Python flushes standard output as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _dispatch(words: list[str]) -> None:
    if words[:1] == ["--version"]:
        from importlib.metadata import version

        _write(f"{version('nbfallback')}\n")
        return
    overview = Parser(
        "nbfallback",
        {"Commands": [Flag("command", "COMMAND", "one of these:", choices=list(_COMMANDS))]},
        description="LLM agents that fall back to the next model, with a journal.",
        epilog="\n".join(f"  {name:10}{command.summary}" for name, command in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    name = overview.parse_args(words[:1] or ["--help"]).command
    command = _COMMANDS[name]
    sections = {"Arguments": command.flags, **command.more_sections}
    parser = Parser(f"nbfallback {name}", sections, description=command.summary)
    command.handler(parser.parse_args(words[1:]))


def _write(text: str, stream: TextIO | None = None) -> None:
    """Text may come from a model or a tool, so on a terminal its control characters are shown escaped."""
    stream = stream or sys.stdout
    if stream.isatty():
        text = _CONTROLS.sub(lambda control: control[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def _note(text: str) -> None:
    _write(f"{text}\n", sys.stderr)


def _run(options: Options) -> None:
    from nbfallback.agent import Agent
    from nbfallback.providers.registry import default_model

    models = flags.split_commas(options.model)
    if not models and not options.after:
        models = flags.split_commas([default_model()])
        if not models:
            raise UsageError(
                "No model is named. Add --model openai/gpt-6.2-sol, or --model sim/ok to try it with no key."
            )
    chain = chain_from_flags(options, models)
    agent = Agent(chain, system=options.system, journal=options.journal, **flags.values_given(options, flags.LIMITS))
    prompt = _standard_input() if options.prompt == "-" else options.prompt
    attach = options.attach or []
    stream = agent.stream(prompt, run_id=options.run, sample=options.sample, after=options.after, attach=attach)
    printer = _EventPrinter()
    try:
        with stream:
            for event in stream:
                printer.show(event)
    finally:
        printer.end_line()
    _note(_summary(stream.result()))


def _standard_input() -> str:
    try:
        with open(0, encoding="utf-8-sig", closefd=False) as file:
            return file.read(LONGEST_PROMPT + 1).strip("\n")
    except UnicodeDecodeError:
        raise UsageError("Standard input is not UTF-8 text. Save the prompt as UTF-8.") from None


class _EventPrinter:
    def __init__(self) -> None:
        self._mid_line = False

    def show(self, event: events.Event) -> None:
        match event:
            case events.TextDelta(text):
                _write(text)
                self._mid_line = not text.endswith("\n")
            case events.AttemptEnded(attempt):
                if attempt.first_output is not None:
                    self.end_line()
                why = f": {clip(attempt.error, 200)}" if attempt.error else ""
                why += f". {attempt.note}" if attempt.note else ""
                outcome = describe(attempt.outcome, attempt.http_status)
                _note(f"{attempt.model}: {outcome} after {attempt.seconds:.2f} s{why}")
            case events.Restarted():
                self.end_line()
            case events.Waiting(model, reason, seconds):
                _note(f"waiting {seconds:.1f} s for {model}: {reason}")
            case events.RetryScheduled(seconds):
                _note(f"trying again in {seconds:.1f} s")

    def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            _write("\n")


def _summary(run: "Run") -> str:
    from nbfallback.runner.view import EARLY_ENDINGS

    facts = [f"run {run.id}", f"{run.model} (simulated)" if run.simulated else f"{run.model}"]
    if run.replayed:
        facts.append("replayed from the journal, no request")
    else:
        cost = "cost unknown" if run.cost is None else f"${run.cost:.4f}"
        facts.append(f"{run.usage.input_tokens} tokens in, {run.usage.output_tokens} out, {cost}")
    if run.finish_reason in EARLY_ENDINGS:
        facts.append(EARLY_ENDINGS[run.finish_reason])
    return " | ".join(facts)


def _existing_journal(options: Options) -> "Journal":
    from nbfallback.journal import Journal

    return Journal(options.journal).require()


def _runs(options: Options) -> None:
    table = _existing_journal(options).runs()
    if options.json:
        if len(table):
            _write(table.to_json(orient="records", lines=True, date_format="iso"))
        return
    columns = [
        ["RUN", *table["run_id"]],
        ["STATUS", *table["status"]],
        ["MODEL", *table["model"].fillna("-")],
        ["COST", *table["cost"].map("${:.4f}".format, na_action="ignore").fillna("unknown")],
        ["STARTED (UTC)", *table["created_at"].dt.strftime("%Y-%m-%d %H:%M")],
        ["PROMPT", *(one_line(prompt, 50) for prompt in table["prompt"])],
    ]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        _write("  ".join(cells).rstrip() + "\n")


def _show(options: Options) -> None:
    from nbfallback.render import mimebundle

    run = _existing_journal(options)[options.run]
    if not options.records:
        _write(f"> {clip(run.prompt, 2000)}\n\n{mimebundle(run)['text/plain']}\n")
        return
    for record in run.state.records:
        line = {"key": f"{run.id}:{record.key}", "at": record.at, "entry": record.entry}
        _write(f"{json.dumps(msgspec.to_builtins(line))}\n")


def _export(options: Options) -> None:
    count = _existing_journal(options).export(options.file, options.runs or None)
    _note(f"{options.file}: {plural(count, 'run')} exported")


def _import(options: Options) -> None:
    from nbfallback.journal import Journal

    journal = Journal(options.journal)
    for file in options.files:
        _note(f"{file}: {journal.import_(file)}")


def _prune(options: Options) -> None:
    run_ids = _existing_journal(options).prune(
        options.older_than, include_writes=bool(options.include_writes), dry_run=bool(options.dry_run)
    )
    _report(run_ids, "would be deleted" if options.dry_run else "deleted")


def _delete(options: Options) -> None:
    _report(_existing_journal(options).delete(options.runs, force=bool(options.force)), "deleted")


def _report(run_ids: list[str], outcome: str) -> None:
    _write("".join(f"{run_id}\n" for run_id in run_ids))
    _note(f"{plural(len(run_ids), 'run')} {outcome}")


def _size(options: Options) -> None:
    _write(f"{_existing_journal(options).size()}\n")


def _serve(options: Options) -> None:
    from nbfallback.simulator.server import serve_forever

    serve_forever(options.port)


def _workshop(options: Options) -> None:
    folder = Path(os.path.expanduser(options.folder))
    for name, outcome in copy_course(folder).items():
        _write(f"{name}: {outcome}\n")
    _write(f"Open it with: jupyter lab {shlex.quote(str(folder))}\n")


def course_folder() -> Path:
    """The course is inside an installed package, and beside the package in a checkout."""
    package = Path(__file__).parent
    installed = package / "notebooks"
    return installed if installed.is_dir() else package.parent / "notebooks"


def copy_course(target: Path) -> dict[str, str]:
    """Copy the files that are missing, and say what became of each. No file is ever overwritten."""
    try:
        target.mkdir(parents=True, exist_ok=True)
        return {
            source.name: _copy_if_missing(source, target / source.name)
            for source in sorted(course_folder().iterdir())
            if source.is_file() and not source.name.startswith(".") and source.name != "nbval.cfg"
        }
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"The course can't be copied to {target}: {cause}. Choose another folder.") from None


def _copy_if_missing(source: Path, copy: Path) -> str:
    content = source.read_bytes()
    try:
        with copy.open("xb") as file:
            file.write(content)
    except FileExistsError:
        is_unchanged = copy.is_file() and copy.read_bytes() == content
        return "already there" if is_unchanged else "kept, with your changes"
    return "copied"


class _Command(NamedTuple):
    handler: Callable[[Options], None]
    summary: str
    flags: Sequence[Flag]
    more_sections: Mapping[str, Sequence[Flag]] = {}


_JOURNAL = Flag("--journal", "WHERE", "a path or a PostgreSQL URL (default: .nbfallback/journal.db)")
_COMMANDS = {
    "run": _Command(
        _run,
        "Stream an answer, by default from NBFALLBACK_MODEL. The same command again replays or resumes it.",
        [
            Flag("prompt", "PROMPT", "sent as it is; - reads standard input"),
            *flags.REQUEST,
            # Unlike the magic's, it takes one file at a time, so that the prompt can follow it.
            Flag("--attach", "FILE", "a PDF, an image or a text file; may be repeated", repeats=True),
            _JOURNAL,
        ],
        flags.MODEL_SECTIONS,
    ),
    "runs": _Command(
        _runs,
        "List the runs, oldest first.",
        [Flag("--json", None, "one JSON object a line, with every column"), _JOURNAL],
    ),
    "show": _Command(
        _show,
        "Show one run: its attempts, tool calls and answer.",
        [Flag("run", "RUN", "its id"), Flag("--records", None, "its records, as JSON Lines"), _JOURNAL],
    ),
    "export": _Command(
        _export,
        "Write runs to a JSON Lines file.",
        [Flag("file", "FILE", "where to write"), Flag("runs", "RUN", "default: all", nargs="*", default=[]), _JOURNAL],
    ),
    "import": _Command(
        _import,
        "Add the runs of exports to the journal.",
        [Flag("files", "FILE", "written by export", nargs="+"), _JOURNAL],
    ),
    "prune": _Command(
        _prune,
        "Delete old runs. It keeps live and paused runs, and those that wrote.",
        [
            Flag("--older-than", "AGE", "such as 30d or 12h", required=True),
            Flag("--include-writes", None, "also runs that wrote; their cells would write again"),
            Flag("--dry-run", None, "list them, and delete nothing"),
            _JOURNAL,
        ],
    ),
    "delete": _Command(
        _delete,
        "Delete runs, with their branches and follow-ups.",
        [Flag("runs", "RUN", "their ids", nargs="+"), Flag("--force", None, "even if one is live or paused"), _JOURNAL],
    ),
    "size": _Command(_size, "Print the journal's size in bytes.", [_JOURNAL]),
    "serve": _Command(
        _serve,
        "Serve simulated models on loopback, in four protocols.",
        [Flag("--port", "PORT", "default: any free one", int, default=0)],
    ),
    "workshop": _Command(
        _workshop,
        "Copy the course's notebooks into a folder.",
        [Flag("folder", "DIR", "made if it is missing")],
    ),
}
