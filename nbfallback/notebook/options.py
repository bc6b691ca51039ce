"""The flags of `%%agent` and `%agent resume`."""

import argparse
import keyword
import os
import shlex
from functools import cache, partial
from itertools import pairwise
from typing import Any

from nbfallback.errors import UsageError
from nbfallback.flags import Parser
from nbfallback.notebook.magics import FORMATS
from nbfallback.text import did_you_mean

Options = argparse.Namespace
SETTINGS = ("temperature", "max_tokens", "top_p", "stop", "seed", "reasoning_effort", "extra_body")


def split(line: str) -> list[str]:
    """Words as a shell would read them, with nothing expanded."""
    words = shlex.shlex(line, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", "" if os.name == "nt" else "\\"
    try:
        return list(words)
    except ValueError:
        raise UsageError(
            "The first line has an open quote, or ends in a backslash. Flags go on that one line, the prompt below."
        ) from None


def listed(values: list[str] | None) -> list[str]:
    return [name.strip() for value in values or () for name in value.split(",") if name.strip()]


def parse(parser: Parser, words: list[str]) -> Options:
    """Words that belong to no flag are models."""
    options, others = parser.parse_known_args(words)
    for word in others:
        if word.startswith("-"):
            hint = did_you_mean(word, parser._option_string_actions) if len(word) > 2 else ""
            raise UsageError(f"There is no flag {word}.{hint or ' See `%agent help`.'}")
    for before, word in pairwise(others):
        if not (before.endswith(",") or word.startswith(",") or "/" in word):  # not repeated: it may be a key
            raise UsageError(
                "The first line has words that belong to no flag. Join models with commas, put quotes round "
                "a text such as --system's, and write the prompt on the lines below."
            )
    if options.tools is not None:
        # A model that follows the tools is no tool: a function's name has no slash.
        others += [word for word in options.tools if "/" in word]
        options.tools = listed([word for word in options.tools if "/" not in word])
    options.model, options.fallback_model = listed(others + (options.model or [])), listed(options.fallback_model)
    if options.out is not None and (not options.out.isidentifier() or keyword.iskeyword(options.out)):
        raise UsageError(f"-o takes a variable's name, such as `answer`, not {options.out!r}.")
    return options  # type: ignore[no-any-return]


class _MagicParser(Parser):
    def _refuse(self, message: str, hint: str) -> Any:
        raise UsageError(message + (hint or " See `%agent help`."))


def _parser(usage: str) -> Parser:
    layout = partial(argparse.HelpFormatter, max_help_position=32, width=110)
    parser = _MagicParser(usage=usage.replace("%", "%%"), add_help=False, formatter_class=layout)
    parser.add_argument("-h", "--help", action="store_true", help=argparse.SUPPRESS)
    return parser


@cache
def cell_parser() -> Parser:
    parser = _parser("%%agent [MODEL[,MODEL...] | ALIAS | VARIABLE] [flags]\n       The prompt, with {variables}.")
    add = parser.add_argument_group("The request").add_argument
    add("--system", metavar="TEXT", help="the system prompt")
    add("--system-var", metavar="VARIABLE", help="the system prompt, from a variable")
    add("--attach", nargs="+", action="extend", metavar="FILE", help="images, text files, or variables with figures")
    add("--after", metavar="RUN", help="follow up this run: a variable or an id")
    add("--sample", type=int, default=1, metavar="N", help="another number asks for another answer")
    add("--run", metavar="NAME", help="name the run; it then replays with no rechecks")
    add("--raw", action="store_true", help="insert no variables")
    add("--dry-run", action="store_true", help="show what would be sent, and send nothing")
    _add_agent_flags(parser)
    add = parser.add_argument_group("Every row of a DataFrame").add_argument
    add("--each", metavar="FRAME", help="one run a row, with {column} in the prompt")
    add("--jobs", type=int, metavar="N", help="rows at a time (8)")
    add("--on-repeat", choices=("approve", "reuse"), help="one answer for all writes that another run has done")
    return parser


@cache
def resume_parser() -> Parser:
    parser = _parser("%agent resume RUN [flags]")
    add = parser.add_argument_group("Answer the calls that are waiting").add_mutually_exclusive_group().add_argument
    decision: dict[str, Any] = {"action": "store_const", "dest": "decision"}
    add("--approve", const="approve", help="let them run", **decision)
    add("--deny", const="deny", help="refuse them", **decision)
    add("--retry", const="retry", help="run a call that is in doubt again", **decision)
    add("--reuse", const="reuse", help="take the result of the same write in another run", **decision)
    add("--result", metavar="TEXT", help="supply the result of a call that is in doubt")
    parser.add_argument("--call", type=int, metavar="POSITION", help="answer this call alone")
    _add_agent_flags(parser)
    parser.set_defaults(system=None, system_var=None)
    return parser


def _add_agent_flags(parser: Parser) -> None:
    add = parser.add_argument_group("Tools and output").add_argument
    add(
        "--tools", nargs="+", action="extend", metavar="NAME", help="functions; NAME:read declares a plain one's effect"
    )
    add("--schema", metavar="CLASS", help="a pydantic model or dataclass that the answer must fit")
    add("-o", "--out", metavar="VARIABLE", help="keep the Run in this variable")
    add("-f", "--format", choices=FORMATS, metavar="FORMAT", help="markdown, text, json, or code for a new cell")
    add("--background", action="store_true", help="free the kernel; the cell gets a Stop button")
    add("--journal", metavar="WHERE", help="a path, :memory:, a PostgreSQL URL or a variable")

    add = parser.add_argument_group("Models and fallback").add_argument
    add("-m", "--model", action="append", help="the same as naming it first")
    add("--provider", help="the provider of a bare model name")
    add("--fallback-model", action="append", metavar="MODEL", help="try this one next; may be repeated")
    add("--fallback-provider", metavar="PROVIDER", help="the provider of bare fallback names")
    add("--api-base", metavar="URL", help="another endpoint for the first model's provider")
    add("--api-key-name", metavar="NAME", help="the environment variable that holds its key")
    add("--hedge", type=float, metavar="SECONDS", help="start the next model too, after this much silence")
    add("--restart-midstream", action="store_true", help="start afresh on the next model if an answer breaks off")
    add("--inject", action="append", metavar="[MODEL=]FAULT", help="break a model on purpose, as in 429 or stall")

    add = parser.add_argument_group("Limits").add_argument
    add("--retries", type=int, metavar="N", help="more rounds after all models have failed (2)")
    add("--timeout", type=float, metavar="SECONDS", help="wait for a model's first output (120)")
    add("--idle-timeout", type=float, metavar="SECONDS", help="wait for more output after that (300)")
    add("--max-steps", type=int, metavar="N", help="model responses in one run (50)")
    add("--max-cost", type=float, metavar="DOLLARS", help="stop a run or a batch at this cost")
    add("--replay-only", action="store_true", default=None, help="answer from the journal or fail")

    add = parser.add_argument_group("Model settings").add_argument
    add("--temperature", type=float, metavar="X", help="how freely the model samples")
    add("--top-p", type=float, metavar="X", help="sample from this share of the probability")
    add("--max-tokens", type=int, metavar="N", help="the longest reply")
    add("--stop", action="append", metavar="TEXT", help="end the reply here; may be repeated")
    add("--seed", type=int, metavar="N", help="for providers that take one")
    add("--reasoning-effort", metavar="LEVEL", help="such as low, medium or high")
    add("--extra-body", metavar="JSON", help="merged into the first model's request as it is")
