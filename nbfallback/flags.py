"""The flags of the magics and of `nbfallback run`, their parser, and the chain that the model flags describe.

Each flag is one row below. Parsing, help, spelling hints and tab completion all read these rows. A flag that was not
given is None. Models are imported late, so that help and mistakes are instant.
"""

import argparse
import json
import keyword
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from nbfallback.errors import UsageError
from nbfallback.text import INVISIBLE, as_typed, did_you_mean, odd_characters

if TYPE_CHECKING:
    from nbfallback.fallback.chain import Chain
    from nbfallback.providers.model import Model

Options = argparse.Namespace
Expand = Callable[["str | Model"], Sequence["str | Model"]]
"""Gives the specs and models that a name stands for. A model stands for itself."""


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


def split_line(line: str) -> list[str]:
    """The words of a magic's line as a shell would read them, with nothing expanded, and with pasting undone."""
    words = shlex.shlex("".join(_retyped_pieces(line)), posix=True)
    words.whitespace_split = True
    words.commenters = ""
    if os.name == "nt":
        words.escape = ""  # a backslash is part of a path
    try:
        return list(words)
    except ValueError:
        raise UsageError(
            f"The line of flags has an open quote, or ends in a backslash.{odd_characters(line)}"
        ) from None


_PIECE = re.compile(
    r"""
      (?P<space>\s++)
    | (?P<quoted>"(?:[^"\\]|\\.)*+" | '[^']*+' | \\.)
    | (?<![^\s=＝])(?:[“”„«»＂"](?P<double>.{0,9999}?)[“”«»＂"] | [‘’‚＇'](?P<single>.{0,9999}?)[‘’＇'])(?=\s|$)
    | (?P<bare>[^\s"'\\=＝]++[=＝]? | .)
    """,
    re.VERBOSE | re.DOTALL,
)
# From the start of a type with brackets or a bar, up to the next flag or model.
_TYPE = re.compile(r"""[\w.]++\s*+[\[|](?:"[^"]*+"|'[^']*+'|.)*?(?=\s++(?:[-–—]++[A-Za-z]|[\w-]++/)|\s*+$)""")
_INVISIBLE_EDGES = re.compile(rf"(?<![^\s=]){INVISIBLE}++|(?<!{INVISIBLE}){INVISIBLE}++(?!\S)")
_DASHES = re.compile(r"-++(?=[A-Za-z])")
_TAKE_ANY_TEXT = ("--system", "--stop", "--result", "--search", "--attach", "--journal", "--run", "--after", "--chat")


def retyped(word: str) -> str:
    """A word as it was before a web page or a word processor changed it. They make one long dash of `--`."""
    typed = as_typed(word)
    dashes = _DASHES.match(typed)
    if typed == word or not dashes:
        return typed
    name = typed[dashes.end() :]
    return f"-{name}" if len(name.removesuffix("=")) == 1 else f"--{name}"


def _retyped_pieces(line: str) -> Iterator[str]:
    """The line in a shell's own spelling. What is quoted, and any text or path, keeps its characters."""
    line = _INVISIBLE_EDGES.sub("", line)
    at, flag, words_since_flag = 0, "", 0
    while piece := _PIECE.match(line, at):
        starts_word = at == 0 or line[at - 1].isspace()
        at = piece.end()
        is_text = flag in _TAKE_ANY_TEXT and (words_since_flag <= 1 or flag == "--attach")
        if piece["space"]:
            words_since_flag += 1
            yield " "
        elif piece["quoted"]:
            yield piece[0]
        elif not piece["bare"]:
            yield shlex.quote(piece["double"] or piece["single"] or "")
        elif starts_word and _DASHES.match(retyped(piece[0])):
            flag = retyped(piece[0]).removesuffix("=")
            words_since_flag = int(piece[0].endswith(("=", "＝")))
            yield retyped(piece[0])
        elif flag == "--schema" and (kind := _TYPE.match(line, piece.start())):
            at, flag = kind.end(), ""
            yield shlex.quote(kind[0])  # A type such as Literal["a", "b"] needs no quotes round it.
        elif is_text:
            yield piece[0]
        else:
            yield retyped(piece[0])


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


def chain_from_flags(
    options: Options,
    models: Sequence["str | Model"],
    *,
    expand: Expand = lambda name: [name],
    default_timeout: float | None = None,
) -> "Chain | None":
    """The chain of `models` and then each --fallback-model, with all the model flags applied.

    With no models it is None, which leaves a follow-up or a resumed run the chain that it had.
    """
    from nbfallback.fallback.chain import as_chain, with_model_fallback

    if not models:
        if changes := names_given(options, CHANGE_A_MODEL):
            raise UsageError(f"{changes[0]} changes a model, so name the model with --model too.")
        return None
    # With its provider named, a word is a bare model name, even if an alias or a variable has that name too.
    if not options.provider:
        models = [model for name in models for model in expand(name)]
    fallbacks: Sequence[str | Model] = split_commas(options.fallback_model)
    if not options.fallback_provider:
        fallbacks = [model for name in fallbacks for model in expand(name)]
    chain = as_chain(_resolve(options, models, fallbacks, default_timeout))
    for injection in options.inject or ():
        chain = _inject(chain, injection, expand)
    fallback_flags = names_given(options, FALLBACK)
    if not fallback_flags:
        return chain
    if len(chain.labels) == 1:
        raise UsageError(f"{fallback_flags[0]} needs a second model to turn to.")
    # Each candidate is passed as a chain of one, so that it keeps the options of the chain that it came from.
    candidates = [chain.only(label) for label in chain.labels]
    with_options = with_model_fallback(
        candidates,
        fall_back_on=split_commas(options.fall_back_on),
        hedge_after=options.hedge,
        restart_midstream=bool(options.restart_midstream),
    )
    return as_chain(with_options)


def _resolve(
    options: Options, models: Sequence["str | Model"], fallbacks: Sequence["str | Model"], default_timeout: float | None
) -> list["Model"]:
    """The candidates in order, with a model in place of each spec."""
    from nbfallback.providers.limits import state_limits
    from nbfallback.providers.registry import resolve_candidates

    candidates = [*models, *fallbacks]
    _require_changeable(options, candidates)
    specs = [model for model in models if isinstance(model, str)]
    fallback_specs = [model for model in fallbacks if isinstance(model, str)]
    timeouts = {
        "first_output_timeout": default_timeout if options.timeout is None else options.timeout,
        "idle_timeout": options.idle_timeout,
    }
    keywords: dict[str, Any] = {name: seconds for name, seconds in timeouts.items() if seconds is not None}
    keywords |= values_given(options, ENDPOINT)
    keywords["settings"] = _model_settings(options)
    resolved = []
    if specs:
        keywords |= {"fallback_models": fallback_specs, "fallback_provider": options.fallback_provider}
        resolved = resolve_candidates(specs, provider=options.provider, **keywords)
    elif fallback_specs:
        resolved = resolve_candidates(fallback_specs, provider=options.fallback_provider, **keywords)
    if limits := values_given(options, RATE_LIMITS):
        state_limits(resolved[0], **limits)
    return [resolved.pop(0) if isinstance(model, str) else model for model in candidates]


def _require_changeable(options: Options, candidates: Sequence["str | Model"]) -> None:
    """Refuse a flag that would have to change a model object. Endpoints and rate limits concern the first only."""
    refused = []
    if not isinstance(candidates[0], str):
        refused += names_given(options, (*ENDPOINT, *RATE_LIMITS))
    if not all(isinstance(model, str) for model in candidates):
        refused += names_given(options, (*TIMEOUTS, *MODEL_SETTINGS))
    if refused:
        raise UsageError(f"{refused[0]} can't change a model that is already made. Give it to resolve_model instead.")


def _model_settings(options: Options) -> dict[str, Any]:
    settings = values_given(options, MODEL_SETTINGS)
    if "extra_body" in settings:
        try:
            settings["extra_body"] = json.loads(settings["extra_body"])
        except (ValueError, RecursionError):
            odd = odd_characters(settings["extra_body"])
            raise UsageError("""--extra-body takes JSON in single quotes, as in '{"top_k": 5}'.""" + odd) from None
    return settings


def _inject(chain: "Chain", injection: str, expand: Expand) -> "Chain":
    from msgspec.structs import replace

    from nbfallback.fallback.chain import Chain
    from nbfallback.simulator import inject

    label, fault = _split_injection(injection, chain.labels, expand)
    return Chain(
        replace(candidate, model=inject(candidate.model, fault)) if candidate.label == label else candidate
        for candidate in chain.candidates
    )


def _split_injection(injection: str, labels: Sequence[str], expand: Expand) -> tuple[str, str]:
    """The label and the fault in `[MODEL=]FAULT`. Both halves may hold `=`, as in `sim/ok:latency=1=503:times=2`."""
    matching = [label for label in labels if injection.startswith(f"{label}=")]
    if matching:
        label = max(matching, key=len)
        return label, injection.removeprefix(f"{label}=")
    name, equals, fault = injection.partition("=")
    is_fault_option = ":" in name and "/" not in name  # as in 503:times=2
    if not equals or is_fault_option:
        return labels[0], injection
    model = expand(name)[0]
    label = model if isinstance(model, str) else model.spec
    if label not in labels:
        hint = did_you_mean(label, labels) or f" The models: {', '.join(labels)}."
        raise UsageError(f"--inject names {name!r}, which is not one of the models.{hint}")
    return label, fault
