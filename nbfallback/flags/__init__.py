"""The flags of the magics and of `nbfallback run`, and their parser.

Each flag is one row below. Parsing, help, spelling hints and tab completion all read these rows. A flag that was not
given is None.
"""

import argparse
import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from nbfallback.errors import UsageError
from nbfallback.flags.line import retyped
from nbfallback.text import did_you_mean, odd_characters

Options = argparse.Namespace


class Flag(NamedTuple):
    name: str
    """Such as `--max-cost`. A name with no dashes is a positional argument."""
    metavar: str | None
    """What the help calls its value. None makes it a switch, which takes no value."""
    help: str
    type: Callable[[str], Any] = str
    short: str | None = None
    repeats: bool = False
    """Whether it may be given again. Its value is then a list."""
    nargs: str | None = None
    choices: Sequence[str] = ()
    default: Any = None
    required: bool = False

    @property
    def spellings(self) -> list[str]:
        return [self.short, self.name] if self.short else [self.name]

    @property
    def attribute(self) -> str:
        """Its name in the parsed `Options`."""
        return self.name.removeprefix("--").replace("-", "_")


FORMATS = ("markdown", "text", "json", "code")

HELP = Flag("--help", None, "show this", short="-h")
REQUEST = (
    Flag("--system", "TEXT", "the system prompt"),
    Flag("--after", "RUN", "follow up this run"),
    Flag("--sample", "N", "another number asks for another answer", int, default=1),
    Flag("--run", "NAME", "name the run; it then replays with no rechecks"),
)
CELL_REQUEST = (
    Flag("--chat", "NAME", "the next turn of this conversation"),
    Flag("--cells", "N", "send the last N cells that ran, with their output", int),
    Flag("--system-var", "VARIABLE", "the system prompt, from a variable"),
    Flag("--attach", "FILE", "files, or variables such as figures; with --each, columns", nargs="+", repeats=True),
    Flag("--raw", None, "insert no variables"),
    Flag("--dry-run", None, "show what would be sent, and send nothing"),
)
TOOLS_AND_OUTPUT = (
    Flag("--tools", "NAME", "functions; NAME:read declares a plain one's effect", nargs="+", repeats=True),
    Flag(
        "--on-repeat", "ANSWER", "approve or reuse each write that may repeat one", choices=("ask", "approve", "reuse")
    ),
    Flag("--schema", "TYPE", "what the answer must fit: a class, bool, list[Label]..."),
    Flag("--out", "VARIABLE", "keep the Run in this variable", short="-o"),
    Flag("--format", "FORMAT", "markdown, text, json, or code for a new cell", short="-f", choices=FORMATS),
    Flag("--background", None, "free the kernel; the cell gets a Stop button"),
    Flag("--journal", "WHERE", "a path, :memory:, a PostgreSQL URL or a variable"),
)
DATA = (
    Flag("--data", "FRAME", "let the model query and plot these DataFrames", nargs="+", repeats=True),
    Flag("--python", None, "let it run Python that you approve, on copies of them"),
    Flag("--keep", "VARIABLE", "bring these variables back from its code", nargs="+", repeats=True),
    Flag("--code-timeout", "SECONDS", "stop a query (30) or a piece of code (60) after this long", float),
)
EACH = Flag("--each", "FRAME", "one run a row, with {column} in the prompt")
# Each is passed to `Agent.map` under its own name.
BATCH = (
    Flag("--jobs", "N", "rows at a time (8)", int),
    Flag("--on-rate-limit", "ACTION", "wait (the default), or fall_back at once", choices=("wait", "fall_back")),
    Flag("--redo", "WHICH", "fallback: ask the first model for the rows that others answered", choices=("fallback",)),
)
# Each switch is named for the method of `Run` that it calls.
DECISIONS = (
    Flag("--approve", None, "let them run"),
    Flag("--approve-all", None, "let all of the run's code run, now and later"),
    Flag("--deny", None, "refuse them"),
    Flag("--retry", None, "run a call that is in doubt again"),
    Flag("--reuse", None, "take the result of the earlier write"),
    Flag("--result", "TEXT", "supply the result of a call that is in doubt"),
)
CALL = Flag("--call", "POSITION", "answer this call alone", int)

OTHER_JOURNAL = Flag("--journal", "PATH", "another journal: a path, a PostgreSQL URL or a variable")
# Each is passed to `Journal.runs` under its own name.
RUN_FILTERS = (
    Flag("--status", "STATUS", "only runs that are done, paused, failed, interrupted or running"),
    Flag("--model", "SPEC", "only runs that this model answered or is pinned to"),
    Flag("--search", "TEXT", "only runs with this in their id, prompt, answer or error"),
    Flag("--tried", "SPEC", "only runs that asked this model, whether or not it answered"),
    Flag("--batch", "NAME", "only a batch's rows, by its id or a part of its name; `none` for all other runs"),
    Flag("--since", "WHEN", "only runs begun since a date, a time, or an age such as 2h"),
    Flag("--until", "WHEN", "only runs begun before it"),
    Flag("--related-to", "RUN", "only this run, its origin, and their branches, forks and follow-ups"),
)
RUN_LIMIT = Flag("--limit", "N", "with `runs`: only the newest N", int)

MODEL = Flag("--model", "MODEL", "provider/model, or several with commas", short="-m", repeats=True)
CANDIDATES = (
    Flag("--provider", "PROVIDER", "the provider of a bare model name"),
    Flag("--fallback-model", "MODEL", "try this one next; may be repeated", repeats=True),
    Flag("--fallback-provider", "PROVIDER", "the provider of bare fallback names"),
)
ENDPOINT = (
    Flag("--api-base", "URL", "another endpoint for the first model's provider"),
    Flag("--api-key-name", "NAME", "the environment variable that holds its key"),
)
FALLBACK = (
    Flag("--hedge", "SECONDS", "start the next model too, after this much silence", float),
    Flag("--restart-midstream", None, "start afresh on the next model if an answer breaks off"),
    Flag("--fall-back-on", "KIND", "also move on for these, as in invalid_output,filtered", repeats=True),
)
INJECT = Flag("--inject", "[MODEL=]FAULT", "break a model on purpose, as in 429 or stall", repeats=True)
TIMEOUTS = (
    Flag("--timeout", "SECONDS", "wait for a model's first output (120; local servers 600)", float),
    Flag("--idle-timeout", "SECONDS", "wait for more output after that (300)", float),
)
RATE_LIMITS = (
    Flag("--rpm", "N", "keep the first model to this many requests a minute", float),
    Flag("--tpm", "N", "keep it to this many tokens a minute", float),
)
# Each is passed to `Agent` under its own name.
LIMITS = (
    Flag("--retries", "N", "more rounds after all models have failed (2)", int),
    Flag("--pin", "MODE", "strict, or prefer to move on if the winner stays down", choices=("strict", "prefer")),
    Flag("--max-steps", "N", "model responses in one run (50)", int),
    Flag("--max-cost", "DOLLARS", "stop a run or a batch at this cost", float),
    Flag("--replay-only", None, "answer from the journal or fail"),
)
# Each is passed to `resolve_model` in `settings`, under its own name.
MODEL_SETTINGS = (
    Flag("--temperature", "X", "how freely the model samples", float),
    Flag("--max-tokens", "N", "the longest reply", int),
    Flag("--top-p", "X", "sample from this share of the probability", float),
    Flag("--stop", "TEXT", "end the reply here; may be repeated", repeats=True),
    Flag("--seed", "N", "for providers that take one", int),
    Flag("--reasoning-effort", "LEVEL", "such as low, medium or high"),
    Flag("--extra-body", "JSON", "merged into the first model's request as it is"),
)

CHANGE_A_MODEL = (*ENDPOINT, *RATE_LIMITS, *TIMEOUTS, *MODEL_SETTINGS, *CANDIDATES, *FALLBACK, INJECT)
MODEL_SECTIONS = {
    "Models and fallback": (MODEL, *CANDIDATES, *ENDPOINT, *FALLBACK, INJECT),
    "Limits": (*LIMITS, *TIMEOUTS, *RATE_LIMITS),
    "Model settings": MODEL_SETTINGS,
}
"""The sections of the help that the magic and the command share."""


class Parser(argparse.ArgumentParser):
    """Reports a mistake as a `UsageError`, with the nearest spelling or else `advice` on where to find help."""

    def __init__(
        self, prog: str, sections: Mapping[str, Sequence[Flag]], *, advice: str | None = None, **options: Any
    ) -> None:
        options.setdefault("formatter_class", partial(argparse.HelpFormatter, max_help_position=32, width=110))
        super().__init__(prog, allow_abbrev=False, **options)
        self.advice = advice or f" See `{prog} --help`."
        self.flags = [flag for section in sections.values() for flag in section]
        self.spellings = [name for flag in (HELP, *self.flags) for name in flag.spellings if name.startswith("-")]
        for title, section in sections.items():
            group = self.add_argument_group(title)
            for flag in section:
                group.add_argument(*flag.spellings, **_argparse_options(flag))

    def parse_known_args(self, args: Sequence[str], namespace: Any = None) -> tuple[Options, list[str]]:  # type: ignore[override]
        args = [self._as_typed(word) for word in args]
        # Unknown flags are looked for first, because argparse would report what a mistyped flag has left missing.
        for word in args:
            name = word.partition("=")[0]
            if name == "--":
                break
            if name.startswith("--") and " " not in name and name not in self.spellings:
                self.refuse_flag(name)
        options, others = super().parse_known_args(args, namespace)
        for flag in self.flags:
            value = getattr(options, flag.attribute, None)
            if flag.choices and value is not None and value not in flag.choices:
                hint = did_you_mean(value, flag.choices) or self.advice
                raise UsageError(f"{value!r} is not one of {', '.join(flag.choices)}.{hint}")
        return options, others

    def _as_typed(self, word: str) -> str:
        """A shell hands over a pasted flag with whatever dashes it has."""
        name, equals, value = word.partition("=")
        return retyped(name) + equals + value if retyped(name) in self.spellings else word

    def refuse_flag(self, name: str) -> NoReturn:
        is_one_letter = len(name) <= 2  # and so equally near to every other short flag
        hint = "" if is_one_letter else did_you_mean(name, self.spellings)
        raise UsageError(f"There is no flag {name}.{odd_characters(name)}{hint or self.advice}")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[:1].upper()}{message[1:]}.{odd_characters(message)}{self.advice}")


def _argparse_options(flag: Flag) -> dict[str, Any]:
    options = {"help": flag.help, "default": flag.default}
    if flag.metavar is None:
        return options | {"action": "store_true"}
    if flag.repeats:
        options["action"] = "extend" if flag.nargs else "append"
    if flag.required:
        options["required"] = True
    return options | {"metavar": flag.metavar, "type": flag.type, "nargs": flag.nargs}


def split_commas(values: Iterable[str] | None) -> list[str]:
    return [name.strip() for value in values or () for name in value.split(",") if name.strip()]


def require_variable_name(name: str, flag: str = "-o") -> None:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"{flag} takes a variable's name, such as `answer`, not {name!r}.")


def values_given(options: Options, flags: Iterable[Flag]) -> dict[str, Any]:
    values = {flag.attribute: getattr(options, flag.attribute) for flag in flags}
    return {attribute: value for attribute, value in values.items() if value is not None}


def names_given(options: Options, flags: Iterable[Flag]) -> list[str]:
    return [flag.name for flag in flags if getattr(options, flag.attribute) is not None]
