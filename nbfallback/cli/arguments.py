"""The commands and their flags. Nothing heavy is imported, so that help and mistakes are instant."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from nbfallback.flags import Parser


def parse(argv: Sequence[str]) -> Namespace:
    parser = Parser(prog="nbfallback", description="LLM agents that fall back to the next model, with a journal.")
    if "--version" in argv[:1]:
        from importlib.metadata import version

        parser.add_argument("--version", action="version", version=version("nbfallback"))
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, handler: str, summary: str, journal: bool = True) -> Any:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(handler=handler)
        if journal:
            added.add_argument("--journal", help="a path or a PostgreSQL URL (default: .nbfallback/journal.db)")
        return added.add_argument

    add = command("run", "answer:run", "Stream an answer. The same command again replays it, or resumes it.")
    add("prompt", metavar="PROMPT", help="sent as it is; - reads standard input")
    add("--model", "-m", help="provider/model, or several with commas (default: NBFALLBACK_MODEL)")
    add("--provider", help="makes --model a bare model name")
    add("--fallback-model", action="append", default=[], metavar="MODEL", help="may be repeated")
    add("--fallback-provider", metavar="PROVIDER", help="makes each --fallback-model a bare model name")
    add("--run", metavar="NAME", help="name the run")
    add("--system", metavar="TEXT", help="the system prompt")
    add("--after", metavar="RUN", help="follow up this run")
    add("--sample", type=int, default=1, metavar="N", help="another number asks for another answer")
    add("--attach", action="append", default=[], metavar="FILE", help="an image or a text file; may be repeated")
    add("--api-base", metavar="URL", help="for the candidates of the primary's provider")
    add("--api-key-name", metavar="VARIABLE", help="the environment variable that holds their key")
    add("--max-tokens", type=int, metavar="N")
    add("--temperature", type=float)
    add("--reasoning-effort", metavar="EFFORT")
    add("--timeout", type=float, metavar="SECONDS", help="for each candidate's first output (default: 120)")
    add("--hedge", type=float, metavar="SECONDS", help="start the next candidate after this much silence")
    add("--retries", type=int, default=2, metavar="N", help="more rounds after all candidates have failed")
    add("--max-cost", type=float, metavar="USD")
    add("--replay-only", action="store_true", help="never call a model")

    add = command("runs", "journal:runs", "List the runs, oldest first.")
    add("--json", action="store_true", help="one JSON object a line, with every column")

    add = command("show", "journal:show", "Show one run: its attempts, tool calls and answer.")
    add("run", metavar="RUN")
    add("--records", action="store_true", help="its records, as JSON Lines")

    add = command("export", "journal:export", "Write runs to a JSON Lines file.")
    add("file", metavar="FILE")
    add("runs", nargs="*", metavar="RUN", help="default: all")

    add = command("import", "journal:import_", "Add the runs of exports to the journal.")
    add("files", nargs="+", metavar="FILE")

    add = command("prune", "journal:prune", "Delete old runs. It keeps live and paused runs, and those that wrote.")
    add("--older-than", required=True, metavar="AGE", help="such as 30d or 12h")
    add("--include-writes", action="store_true", help="also runs that wrote; their cells would write again")
    add("--dry-run", action="store_true", help="list them, and delete nothing")

    add = command("delete", "journal:delete", "Delete runs, with their branches and follow-ups.")
    add("runs", nargs="+", metavar="RUN")
    add("--force", action="store_true", help="even if one is live or paused")

    command("size", "journal:size", "Print the journal's size in bytes.")

    add = command("serve", "teaching:serve", "Serve simulated models on loopback, in four protocols.", journal=False)
    add("--port", type=int, default=0, help="default: any free one")

    add = command("workshop", "teaching:workshop", "Copy the course's notebooks into a folder.", journal=False)
    add("folder", metavar="DIR")

    return parser.parse_args(argv or ["--help"])
