"""What may come next on a magic's line. It sends nothing, and makes no journal."""

import inspect
from collections.abc import Iterable
from dataclasses import is_dataclass
from typing import Any

from nbfallback.agent import Agent
from nbfallback.errors import NbfallbackError
from nbfallback.journal import Journal
from nbfallback.notebook.assembly import is_model
from nbfallback.notebook.commands import COMMANDS
from nbfallback.notebook.magics import AgentMagics
from nbfallback.notebook.names import Namespace, find_journal, names_of
from nbfallback.notebook.options import cell_parser, resume_parser
from nbfallback.providers.registry import list_providers
from nbfallback.run import Run
from nbfallback.simulator.faults import FAULT_NAMES
from nbfallback.simulator.model import NAMES
from nbfallback.tools.functions import EFFECTS, Tool

Offers = dict[str, str]
"""Each text, and what kind of thing it names."""
_STATUSES = ("401", "429", "503")
_JOURNAL_FLAGS = ("--journal", "--status", "--model", "--search", "--limit")


def suggest(magics: AgentMagics, magic: str, before: list[str], fragment: str) -> Offers | None:
    """None leaves it to IPython."""
    offers = _Suggester(magics, before)
    if magic == "%journal":
        from nbfallback.notebook.inspector import TABLES

        if before[-1:] == ["--journal"]:
            return None
        return _as("flag", _JOURNAL_FLAGS) if fragment.startswith("-") else _as("table", TABLES) | offers.run_ids()
    if magic == "%%agent":
        return offers.for_flags(cell_parser(), fragment)
    match before:
        case []:
            return _as("command", COMMANDS)
        case ["login" | "models"]:
            return offers.providers()
        case ["alias"]:
            return _as("alias", magics.aliases)
        case ["alias", *_]:
            return offers.models(fragment)
        case ["resume" | "stop"]:
            return offers.runs()
        case ["resume", *_]:
            return offers.for_flags(resume_parser(), fragment)
    return {}


def _as(kind: str, texts: Iterable[str]) -> Offers:
    return dict.fromkeys(texts, kind)


class _Suggester:
    def __init__(self, magics: AgentMagics, before: list[str]) -> None:
        self._magics, self._before = magics, before
        self._namespace: Namespace = magics.namespace

    def for_flags(self, parser: Any, fragment: str) -> Offers | None:
        actions = parser._option_string_actions
        if fragment.startswith("-"):
            return _as("flag", actions)
        flags = [word for word in self._before if word in actions]
        action = actions[flags[-1]] if flags else None
        if not (action and (action.nargs == "+" or (action.nargs is None and self._before[-1] == flags[-1]))):
            return self.models(fragment)
        if action.choices:
            return _as("choice", action.choices)
        match action.dest:
            case "model" | "fallback_model":
                return self.models(fragment)
            case "provider" | "fallback_provider":
                return self.providers()
            case "tools" if ":" in fragment:
                return _as("effect", (f"{fragment.partition(':')[0]}:{effect}" for effect in EFFECTS))
            case "tools":
                return self._variables("tool", lambda value: isinstance(value, Tool) or inspect.isfunction(value))
            case "after":
                return self.runs()
            case "run":
                return self.run_ids()
            case "schema":
                return self._variables("class", _is_schema)
            case "each":
                return self._variables("DataFrame", lambda value: type(value).__name__ == "DataFrame")
            case "inject":
                return _as("fault", (*_STATUSES, *FAULT_NAMES))
        return None

    def _variables(self, kind: str, fits: Any) -> Offers:
        hidden = self._magics.shell.user_ns_hidden
        ours = (name for name in names_of(self._namespace, fits) if name not in hidden)
        return _as(kind, (name for name in ours if not _is_from_this_package(self._namespace[name])))

    def providers(self) -> Offers:
        return _as("provider", (info.name for info in list_providers()))

    def models(self, fragment: str) -> Offers:
        if "/" in fragment:
            used = self._query("SELECT model FROM runs WHERE model IS NOT NULL ORDER BY created_at DESC LIMIT 500")
            return _as(
                "model", (*(spec.partition("#")[0] for spec in used), *(f"sim/{n}" for n in (*NAMES, *_STATUSES)))
            )
        variables = self._variables("variable", lambda value: isinstance(value, Agent) or is_model(value))
        return _as("alias", self._magics.aliases) | variables | _as("provider", (f"{n}/" for n in self.providers()))

    def runs(self) -> Offers:
        return self._variables("run", lambda value: isinstance(value, Run)) | self.run_ids()

    def run_ids(self) -> Offers:
        ids = self._query("SELECT run_id FROM runs ORDER BY created_at DESC LIMIT 500")
        return _as("run", (each for each in ids if " " not in each))

    def _query(self, query: str) -> list[str]:
        named = dict(zip(self._before, self._before[1:], strict=False)).get("--journal")
        try:
            journal = Journal(
                self._magics.journal_at(find_journal(self._namespace, named) if named else self._magics.journal)
            )
            with journal.store.driver.reading() as db:
                return [value for (value,) in db.query(query)]
        except NbfallbackError:
            return []


def _is_schema(value: Any) -> bool:
    return isinstance(value, type) and bool(is_dataclass(value) or getattr(value, "model_fields", None))


def _is_from_this_package(value: Any) -> bool:
    return inspect.isfunction(value) and value.__module__.startswith("nbfallback.")
