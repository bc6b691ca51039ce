"""Finding what a flag names among the notebook's variables. Nothing is evaluated."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from nbfallback.errors import UsageError
from nbfallback.journal import Journal
from nbfallback.notebook.outlet import NoRun
from nbfallback.run import Run
from nbfallback.text import did_you_mean
from nbfallback.tools.functions import Tool

Namespace = Mapping[str, Any]


def names_of(namespace: Namespace, fits: Callable[[Any], bool]) -> list[str]:
    return [name for name, value in list(namespace.items()) if not name.startswith("_") and fits(value)]


def look_up(namespace: Namespace, name: str, what: str, fits: Callable[[Any], bool]) -> Any:
    """The value of a name, which may be dotted, as in `shop.refund`."""
    root, *attributes = name.split(".")
    if not all(part.isidentifier() for part in (root, *attributes)) and re.search(r"[(\[]", name):
        raise UsageError(f"{name} is code, and the first line runs none. Assign it to a variable, and name that.")
    if root not in namespace:
        hint = did_you_mean(root, names_of(namespace, fits)) or " Run the cell that defines it first."
        raise UsageError(f"There is no {what} named {root!r}.{hint}")
    value = namespace[root]
    for attribute in attributes:
        if not hasattr(value, attribute):
            raise UsageError(f"{name} does not exist.{did_you_mean(attribute, dir(value))}")
        value = getattr(value, attribute)
    if not fits(value):
        raise UsageError(f"{name} is of type {type(value).__name__}, not a {what}.")
    return value


def find_tools(namespace: Namespace, names: list[str]) -> list[Callable[..., Any]]:
    """Each name is a function or a list of them, and may declare an effect, as in `mean_price:read`."""
    tools: list[Callable[..., Any]] = []
    for name, colon, effect in (name.partition(":") for name in names):
        found = look_up(namespace, name, "function", lambda value: callable(value) or isinstance(value, list | tuple))
        for function in [found] if callable(found) else found:
            made = Tool(function, effect) if colon else function  # type: ignore[arg-type]
            if colon and isinstance(function, Tool) and function.effect != effect:
                raise UsageError(f"{function.name} is declared as {function.effect!r}. Leave out ':{effect}'.")
            tools.append(made)
    return tools


def find_journal(namespace: Namespace, where: str) -> Any:
    value = namespace.get(where)
    if isinstance(value, Journal | str | os.PathLike):
        return value
    if where.isidentifier() and not os.path.isfile(where):  # an empty journal would repeat the real one's writes
        hint = did_you_mean(where, [":memory:", *names_of(namespace, lambda value: isinstance(value, Journal))])
        advice = hint or f" Run the cell that defines it, or give a file's name, such as {where}.db."
        raise UsageError(f"There is no journal or variable for one named {where!r}.{advice}")
    return where


def find_attachments(namespace: Namespace, names: list[str]) -> list[Any]:
    sources: list[Any] = []
    for word in names:
        for name in [word] if os.path.exists(word) else filter(None, word.split(",")):
            is_file = os.path.exists(os.path.expanduser(name))
            if name.isidentifier() and not is_file:
                found = look_up(namespace, name, "file or variable", lambda value: True)
                sources += found if isinstance(found, list | tuple) else [found]
            else:
                sources.append(name)
    return sources


def find_run(namespace: Namespace, name: str, journal: Any) -> Run:
    """A run by its variable or its id."""
    value = namespace.get(name)
    if isinstance(value, Run):
        return value
    if isinstance(value, NoRun):
        raise UsageError(f"The cell that sets {name} has no answer. Run it again first.")
    opened = Journal(journal)
    if name not in opened:
        if isinstance(value, str):
            return opened[value]
        if hint := did_you_mean(name, names_of(namespace, lambda value: isinstance(value, Run))):
            raise UsageError(f"There is no run or variable named {name!r}.{hint}")
    return opened[name]
