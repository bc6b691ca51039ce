"""Tab completion on the first line of the magics. It sends nothing, and makes no journal."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from enum import EnumType
from itertools import pairwise
from typing import Any, get_args, is_typeddict

from IPython.core.completer import SimpleCompletion

from nbfallback.chat import chat_names
from nbfallback.errors import NbfallbackError
from nbfallback.flags import Flag, Parser
from nbfallback.journal import Journal
from nbfallback.notebook import inspector
from nbfallback.notebook.arguments import (
    CELL_PARSER,
    FIX_PARSER,
    RESUME_PARSER,
    find_journal,
    holds_rows,
    is_agent_or_model,
    names_of,
)
from nbfallback.notebook.commands import COMMANDS
from nbfallback.notebook.settings import Settings
from nbfallback.providers.registry import PROVIDERS
from nbfallback.run import Run
from nbfallback.simulator.faults import FAULT_NAMES
from nbfallback.simulator.model import NAMES
from nbfallback.store.queries import recent_models, recent_run_ids
from nbfallback.tools import EFFECTS, Tool
from nbfallback.values.tables import is_table

Suggestions = dict[str, str]
"""Each text, and what kind of thing it names."""

_STATUSES = ("401", "429", "503")
_RECENT_RUNS = 500


def complete(settings: Settings, magic: str, line: str) -> dict[str, Any]:
    """The result of an IPython matcher, for a cursor at the end of `line`."""
    *before, word = re.split(r"\s+", line)
    fragment = word.rpartition(",")[2]
    suggestions = _Completer(settings, before, fragment).for_magic(magic)
    if suggestions is None:
        return {"completions": []}
    completions = [SimpleCompletion(text, type=kind) for text, kind in suggestions.items() if text.startswith(fragment)]
    return {"completions": completions, "suppress": True, "matched_fragment": fragment}


def _suggest(kind: str, texts: Iterable[str]) -> Suggestions:
    return dict.fromkeys(texts, kind)


class _Completer:
    """Suggests what `fragment` may become, after the words `before`. None leaves it to IPython, which knows paths."""

    def __init__(self, settings: Settings, before: list[str], fragment: str) -> None:
        self._settings, self._before, self._fragment = settings, before, fragment

    def for_magic(self, magic: str) -> Suggestions | None:
        if magic == "%%agent":
            return self._for_flags(CELL_PARSER)
        if magic == "%agent":
            return self._for_command()
        if self._before[-1:] == ["--journal"]:
            return None
        if self._fragment.startswith("-"):
            return _suggest("flag", inspector.PARSER.spellings)
        return _suggest("table", inspector.TABLES) | self._run_ids()

    def _for_command(self) -> Suggestions | None:
        match self._before:
            case []:
                return _suggest("command", COMMANDS)
            case ["login" | "models"]:
                return self._providers()
            case ["alias"]:
                return _suggest("alias", self._settings.aliases)
            case ["alias", *_]:
                return self._models()
            case ["resume" | "stop"]:
                return self._runs()
            case ["resume" | "fix" as command, *_]:
                return self._for_flags(FIX_PARSER if command == "fix" else RESUME_PARSER)
            case ["chat", *_]:
                return _suggest("chat", chat_names()) | _suggest("flag", ["--clear"])
        return {}

    def _for_flags(self, parser: Parser) -> Suggestions | None:
        if self._fragment.startswith("-"):
            return _suggest("flag", parser.spellings)
        flag = self._flag_awaiting_value(parser)
        if flag is None or flag.metavar == "MODEL":
            return self._models()
        if flag.metavar == "PROVIDER":
            return self._providers()
        if flag.choices:
            return _suggest("choice", flag.choices)
        suggesters: dict[str, Callable[[], Suggestions]] = {
            "--tools": self._tools,
            "--after": self._runs,
            "--chat": lambda: _suggest("chat", chat_names()),
            "--cells": dict,
            "--run": self._run_ids,
            "--schema": lambda: self._variables("class", _is_schema),
            "--each": lambda: self._variables("DataFrame", holds_rows),
            "--data": lambda: self._variables("DataFrame", is_table),
            "--inject": lambda: _suggest("fault", (*_STATUSES, *FAULT_NAMES)),
        }
        return suggesters[flag.name]() if flag.name in suggesters else None

    def _flag_awaiting_value(self, parser: Parser) -> Flag | None:
        for words_since, word in enumerate(reversed(self._before)):
            for flag in parser.flags:
                if word in flag.spellings:
                    awaits_first_value = flag.metavar is not None and words_since == 0
                    return flag if awaits_first_value or flag.nargs == "+" else None
        return None

    def _variables(self, kind: str, fits: Callable[[Any], bool]) -> Suggestions:
        namespace, hidden = self._settings.namespace, self._settings.shell.user_ns_hidden
        names = names_of(namespace, lambda value: fits(value) and not _is_from_this_package(value))
        return _suggest(kind, (name for name in names if name not in hidden))

    def _tools(self) -> Suggestions:
        name, colon, _ = self._fragment.partition(":")
        if colon:
            return _suggest("effect", (f"{name}:{effect}" for effect in EFFECTS))
        return self._variables("tool", lambda value: isinstance(value, Tool) or inspect.isfunction(value))

    def _providers(self) -> Suggestions:
        return _suggest("provider", PROVIDERS)

    def _models(self) -> Suggestions:
        if "/" in self._fragment:
            used = [label.partition("#")[0] for label in self._from_journal(recent_models)]
            simulated = [f"sim/{name}" for name in (*NAMES, *_STATUSES)]
            return _suggest("model", used + simulated)
        aliases = _suggest("alias", self._settings.aliases)
        providers = _suggest("provider", (f"{name}/" for name in PROVIDERS))
        return aliases | self._variables("variable", is_agent_or_model) | providers

    def _runs(self) -> Suggestions:
        return self._variables("run", lambda value: isinstance(value, Run)) | self._run_ids()

    def _run_ids(self) -> Suggestions:
        return _suggest("run", (run_id for run_id in self._from_journal(recent_run_ids) if " " not in run_id))

    def _from_journal(self, query: Callable[[Any, int], list[str]]) -> list[str]:
        word_after = dict(pairwise(self._before))
        try:
            where = self._settings.journal
            if "--journal" in word_after:
                where = find_journal(self._settings.namespace, word_after["--journal"])
            return query(Journal(self._settings.journal_at(where)).store, _RECENT_RUNS)
        except NbfallbackError:
            return []


def _is_schema(value: Any) -> bool:
    if not isinstance(value, type):
        return bool(get_args(value))  # as for Literal["a", "b"] or list[Label]
    is_enum = isinstance(value, EnumType) and len(value) > 0
    return bool(is_enum or is_dataclass(value) or is_typeddict(value) or getattr(value, "model_fields", None))


def _is_from_this_package(value: Any) -> bool:
    return inspect.isfunction(value) and value.__module__.startswith("nbfallback.")
