"""From the words on a magic's line to the objects that they name, and to an `Agent`. Nothing is evaluated.

A flag comes first, then what an `Agent` from a variable or an earlier run brings, then `%config`.
"""

import argparse
import ast
import datetime
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal, Optional, Union

from nbfallback import flags
from nbfallback.agent import Agent
from nbfallback.errors import UsageError
from nbfallback.fallback.chain import Chain
from nbfallback.flags import Flag, Options, Parser, split_commas
from nbfallback.flags.models import chain_from_flags
from nbfallback.journal import Journal
from nbfallback.notebook import data_flags
from nbfallback.notebook.outcome import NoRun
from nbfallback.notebook.settings import Settings
from nbfallback.output import is_output_type
from nbfallback.providers.model import Model
from nbfallback.providers.registry import default_model
from nbfallback.run import Run
from nbfallback.text import as_typed, clip, did_you_mean, odd_characters
from nbfallback.tools import Tool, require_effect
from nbfallback.tools.functions import tool
from nbfallback.values.tables import is_table

Namespace = Mapping[str, Any]

# --schema knows these without an import.
_TYPES = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict, datetime.date)}
_GENERICS = {"Literal": Literal, "Optional": Optional}


def _parser(usage: str, sections: Mapping[str, Sequence[Flag]]) -> Parser:
    sections = {**sections, "Help": [flags.HELP._replace(help=argparse.SUPPRESS)]}
    return Parser("%agent", sections, usage=usage.replace("%", "%%"), advice=" See `%agent help`.", add_help=False)


_AGENT_SECTIONS = {"Your data": flags.DATA, "Tools and output": flags.TOOLS_AND_OUTPUT, **flags.MODEL_SECTIONS}
CELL_PARSER = _parser(
    "%%agent [MODEL[,MODEL...] | ALIAS | VARIABLE] [flags]\n       The prompt, with {variables}.",
    {
        "The request": (*flags.REQUEST, *flags.CELL_REQUEST),
        **_AGENT_SECTIONS,
        "Every row of a DataFrame": (flags.EACH, *flags.BATCH),
    },
)
RESUME_PARSER = _parser(
    "%agent resume RUN [flags]",
    {
        "Answer the calls that are waiting": (*flags.DECISIONS, flags.CALL),
        "Move to another model": (Flag("--repin", "MODEL", "continue on this model"),),
        **_AGENT_SECTIONS,
    },
)
RESUME_PARSER.set_defaults(system=None, system_var=None)

_FIX_TAKES = ("--system", "--system-var", "--sample", "--dry-run", "--out", "--journal")
FIX_PARSER = _parser(
    "%agent fix [MODEL[,MODEL...] | ALIAS | VARIABLE] [flags]",
    {
        "The request": (
            Flag("--cells", "N", "also send the N cells that ran before the failed one", int, default=0),
            *(flag for flag in CELL_PARSER.flags if flag.name in _FIX_TAKES),
        ),
        **flags.MODEL_SECTIONS,
    },
)
FIX_PARSER.set_defaults(**{flag.attribute: None for flag in CELL_PARSER.flags if flag.name not in FIX_PARSER.spellings})


def parse(parser: Parser, words: list[str]) -> Options:
    """Words that belong to no flag are models, and are added to `model`."""
    options, models = parser.parse_known_args(words)
    for word in models:
        if word.startswith("-"):
            parser.refuse_flag(word)
    for before, word in pairwise(models):
        continues_the_list = before.endswith(",") or word.startswith(",") or "/" in word
        if not continues_the_list:  # the message leaves the words out, because one may be a key
            raise UsageError(
                "The first line has words that belong to no flag. Join models with commas, put quotes round "
                "a text such as --system's, and write the prompt on the lines below." + odd_characters(" ".join(words))
            )
    if options.tools is not None:
        # --tools takes all the words after it, but one with a slash can only be a model.
        models += [word for word in options.tools if "/" in word]
        options.tools = split_commas(word for word in options.tools if "/" not in word)
    models += data_flags.read_names(options)
    options.model = split_commas(models) + split_commas(options.model)
    if options.out is not None:
        flags.require_variable_name(options.out)
    return options


def names_of(namespace: Namespace, fits: Callable[[Any], bool]) -> list[str]:
    return [name for name, value in list(namespace.items()) if not name.startswith("_") and fits(value)]


def look_up(namespace: Namespace, name: str, what: str, fits: Callable[[Any], bool]) -> Any:
    """The value of a name, which may be dotted, as in `shop.refund`."""
    if re.search(r"[(\[]", name):
        raise UsageError(f"{name} is code, and the first line runs none. Assign it to a variable, and name that.")
    root, *attributes = name.split(".")
    if root not in namespace:
        hint = did_you_mean(root, names_of(namespace, fits)) or " Run the cell that defines it first."
        raise UsageError(f"There is no {what} named {root!r}.{odd_characters(root)}{hint}")
    value = namespace[root]
    for attribute in attributes:
        if not hasattr(value, attribute):
            raise UsageError(f"{name} does not exist.{did_you_mean(attribute, dir(value))}")
        value = getattr(value, attribute)
    if not fits(value):
        raise UsageError(f"{name} is of type {type(value).__name__}, not a {what}.")
    return value


def holds_rows(value: Any) -> bool:
    is_list_of_dicts = isinstance(value, list | tuple) and all(isinstance(row, Mapping) for row in value[:1])
    return is_list_of_dicts or is_table(value)


def find_type(namespace: Namespace, text: str) -> Any:
    """A type such as `Label`, `bool`, `list[Label]` or `Literal["yes", "no"]`. It is read, and never run."""
    straight_quotes = str.maketrans("“”„‘’", '"""\'\'')
    try:
        is_pasted = not re.search("[\"']", text)
        tree = ast.parse(as_typed(text).translate(straight_quotes) if is_pasted else text, mode="eval")
        return _type_of(tree.body, {**_TYPES, **_GENERICS, **namespace})
    except UsageError:
        raise
    except (SyntaxError, TypeError, ValueError, RecursionError):
        raise UsageError(
            f'--schema takes a type, such as Label, bool, list[Label] or Literal["yes", "no"], not {clip(text, 80)}. '
            f"For any other, assign it to a variable, and name that.{odd_characters(text)}"
        ) from None


def _type_of(node: ast.expr, namespace: Namespace) -> Any:
    match node:
        case ast.Name() | ast.Attribute():
            return look_up(namespace, ast.unparse(node), "class", is_output_type)
        case ast.BinOp(left, ast.BitOr(), right):
            return Union[_type_of(left, namespace), _type_of(right, namespace)]  # noqa: UP007
        case ast.Subscript(name, inside):
            generic = look_up(namespace, ast.unparse(name), "class", _takes_arguments)
            if generic is Literal:
                return generic[ast.literal_eval(inside)]
            items = inside.elts if isinstance(inside, ast.Tuple) else [inside]
            arguments = tuple(_type_of(item, namespace) for item in items)
            return generic[arguments if len(arguments) > 1 else arguments[0]]
        case ast.Constant(value) if value is None or value is ...:
            return value
    raise ValueError


def _takes_arguments(value: Any) -> bool:
    return is_output_type(value) or type(value).__module__ == "typing"


def _find_tools(namespace: Namespace, words: list[str]) -> list[Any]:
    """Each word names a function or a list of them, and may declare an effect, as in `mean_price:read`."""
    tools: list[Any] = []
    for word in words:
        name, colon, effect = word.partition(":")
        found = look_up(
            namespace, name, "function", lambda value: callable(value) or isinstance(value, Tool | list | tuple)
        )
        functions = found if isinstance(found, list | tuple) else [found]
        tools += [_with_effect(function, effect) for function in functions] if colon else functions
    return tools


def _with_effect(function: Any, effect: Any) -> Tool:
    if not isinstance(function, Tool):
        made: Tool = tool(function, effect=effect)
        return made
    require_effect(effect)
    if function.effect != effect:
        raise UsageError(f"{function.name} is declared as {function.effect!r}. Leave out ':{effect}'.")
    return function


def find_journal(namespace: Namespace, where: str) -> Any:
    value = namespace.get(where)
    if isinstance(value, Journal | str | os.PathLike):
        return value
    # A mistyped variable must not become a new, empty journal, which would repeat the real one's writes.
    if where.isidentifier() and not os.path.isfile(where):
        hint = did_you_mean(where, [":memory:", *names_of(namespace, lambda value: isinstance(value, Journal))])
        advice = hint or f" Run the cell that defines it, or give a file's name, such as {where}.db."
        raise UsageError(f"There is no journal or variable for one named {where!r}.{advice}")
    return where


def find_attachments(namespace: Namespace, words: list[str]) -> list[Any]:
    names = []
    for word in words:
        names += [word] if os.path.exists(word) else split_commas([word])  # a file's name may have a comma
    attachments: list[Any] = []
    for name in names:
        is_variable = name.isidentifier() and not os.path.exists(name)
        attachments.append(look_up(namespace, name, "file or variable", lambda value: True) if is_variable else name)
    return attachments


def find_run(settings: Settings, options: Options, name: str) -> Run:
    """A run by its variable or its id."""
    where = _chosen_journal(settings, options)
    value = settings.namespace.get(name)
    if isinstance(value, Run):
        return value
    if isinstance(value, NoRun):
        raise UsageError(f"The cell that sets {name} has no answer. Run it again first.")
    journal = Journal(where)
    if name not in journal:
        if isinstance(value, str):
            return journal[value]
        if hint := did_you_mean(name, names_of(settings.namespace, lambda value: isinstance(value, Run))):
            raise UsageError(f"There is no run or variable named {name!r}.{hint}")
    return journal[name]


def _chosen_journal(settings: Settings, options: Options) -> Any:
    if options.journal is not None:
        return settings.journal_at(find_journal(settings.namespace, options.journal))
    agent = _named_agent(settings.namespace, options)
    return agent.journal if agent else settings.journal_at(settings.journal)


def _named_agent(namespace: Namespace, options: Options) -> Agent | None:
    if len(options.model) != 1 or options.provider:
        return None
    value = namespace.get(options.model[0])
    return value if isinstance(value, Agent) else None


def build_agent(settings: Settings, options: Options, *, inherits: bool, after: Run | None = None) -> Agent:
    """With `inherits`, the models, system prompt and journal that no flag names are left to an earlier run."""
    arguments = _agent_arguments(settings, options)
    _add_data_tools(settings.namespace, options, arguments, after)
    if agent := _named_agent(settings.namespace, options):
        if flags.names_given(options, flags.CHANGE_A_MODEL):
            arguments["model"] = _chain(settings, options, [agent.model] if agent.model else [])
        return agent.replace(**arguments) if arguments else agent
    defaults = {flag.attribute: getattr(settings, flag.attribute, None) for flag in flags.LIMITS}
    models = options.model
    if not inherits:
        defaults |= {"system": settings.system, "journal": settings.journal_at(settings.journal)}
        models = models or _default_models(settings)
    arguments["model"] = _chain(settings, options, models)
    return Agent(**{name: value for name, value in defaults.items() if value is not None} | arguments)


def _agent_arguments(settings: Settings, options: Options) -> dict[str, Any]:
    """Those arguments of `Agent` that flags give, apart from the model."""
    namespace = settings.namespace
    arguments = flags.values_given(options, flags.LIMITS)
    if options.system is not None:
        arguments["system"] = options.system
    if options.on_repeat:
        arguments["on_repeat"] = options.on_repeat
    if options.system_var:
        arguments["system"] = look_up(namespace, options.system_var, "string", lambda value: isinstance(value, str))
    if options.tools is not None:
        arguments["tools"] = _find_tools(namespace, options.tools)
    if options.schema:
        arguments["output"] = find_type(namespace, options.schema)
    if options.journal is not None:
        arguments["journal"] = _chosen_journal(settings, options)
    return arguments


def _add_data_tools(namespace: Namespace, options: Options, arguments: dict[str, Any], after: Run | None) -> None:
    """They join those of --tools, or else those of an `Agent` that is named, or else those of the run before."""
    agent = _named_agent(namespace, options)
    tools = arguments.get("tools", agent.tools if agent and agent.tools else None)
    if tools is None:
        tools = data_flags.inherit(options, after) if after else []
    if options.data or options.python:
        what, fits = ("variable", lambda value: True) if options.python else ("DataFrame", is_table)
        for name in options.data or ():
            look_up(namespace, name, what, fits)
        arguments["tools"] = [*tools, *data_flags.data_tools(namespace, options)]


def _default_models(settings: Settings) -> list[str]:
    configured = settings.model or default_model()
    models = split_commas(configured.split() if isinstance(configured, str) else configured)
    if not models:
        raise UsageError(
            "No model is named. Write `%%agent openai/gpt-6-luna`, or set one with `%config AgentMagics.model = ...`.\n"
            "`%%agent sim/ok` needs no key, and `%agent models` lists the providers."
        )
    return models


def _chain(settings: Settings, options: Options, models: Sequence[str | Model]) -> Chain | None:
    if models and isinstance(models[0], str) and not options.provider:
        _refuse_near_miss(settings, models[0])
    return chain_from_flags(options, models, expand=partial(_expand, settings), default_timeout=settings.timeout)


def _refuse_near_miss(settings: Settings, name: str) -> None:
    """A mistyped alias or variable would otherwise be reported as an unknown provider."""
    if name.isidentifier() and name not in settings.aliases and name not in settings.namespace:
        variables = names_of(settings.namespace, is_agent_or_model)
        if hint := did_you_mean(name, [*settings.aliases, *variables]):
            raise UsageError(f"There is no model, alias or variable named {name!r}.{hint}")


def is_agent_or_model(value: Any) -> bool:
    # The class is asked first, because probing an arbitrary variable for attributes may run its code.
    return hasattr(type(value), "stream") and isinstance(value, Agent | Model)


def _expand(settings: Settings, name: str | Model) -> list[str | Model]:
    """The specs and models that an alias or a variable holds. Any other name is itself a spec."""
    if not isinstance(name, str):
        return [name]
    value = settings.aliases.get(name) or settings.namespace.get(name, name)
    is_list = isinstance(value, list | tuple) and len(value) > 0
    models: list[str | Model] = []
    for item in value if is_list else [value]:
        if isinstance(item, Agent):
            raise UsageError(f"{name} is an Agent, which can't be one of a list. Name it alone.")
        if isinstance(item, str):
            models += split_commas([item])
        elif is_agent_or_model(item):
            models.append(item)
        else:
            raise UsageError(f"{name} holds a {type(item).__name__}, not a model, a spec or an Agent.")
    if not models:
        raise UsageError(f"{name!r} is empty. Name a model as provider/model, such as openai/gpt-6.2-sol.")
    return models
