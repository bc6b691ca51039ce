"""Streaming LLM agents for Jupyter that fall back to the next model and journal every step."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbfallback.agent import Agent as Agent
    from nbfallback.chat import Chat as Chat
    from nbfallback.errors import *  # noqa: F403
    from nbfallback.events import *  # noqa: F403
    from nbfallback.fallback.chain import with_model_fallback as with_model_fallback
    from nbfallback.fallback.policy import is_retryable as is_retryable
    from nbfallback.journal import Journal as Journal
    from nbfallback.notebook.cells import recent_cells as recent_cells
    from nbfallback.notebook.cells import suggest_fix as suggest_fix
    from nbfallback.providers.model import Model as Model
    from nbfallback.providers.model import ModelStream as ModelStream
    from nbfallback.providers.model import WrapperModel as WrapperModel
    from nbfallback.providers.registry import register_provider as register_provider
    from nbfallback.providers.registry import resolve_model as resolve_model
    from nbfallback.run import Run as Run
    from nbfallback.tools.data.python import python_tool as python_tool
    from nbfallback.tools.data.sql import sql_tools as sql_tools
    from nbfallback.tools.functions import tool as tool

_HOMES = {
    "agent": ["Agent"],
    "chat": ["Chat"],
    "errors": [
        "JournalError",
        "LimitError",
        "ModelError",
        "NbfallbackError",
        "NbfallbackWarning",
        "RunBusyError",
        "RunMismatchError",
        "RunPausedError",
        "RunUnfinishedError",
        "ToolError",
        "UsageError",
    ],
    "events": ["ReasoningDelta", "Restarted", "TextDelta", "ToolCallDelta"],
    "fallback.chain": ["with_model_fallback"],
    "fallback.policy": ["is_retryable"],
    "journal": ["Journal"],
    "notebook.cells": ["recent_cells", "suggest_fix"],
    "providers.model": ["Model", "ModelStream", "WrapperModel"],
    "providers.registry": ["register_provider", "resolve_model"],
    "run": ["Run"],
    "tools.data.python": ["python_tool"],
    "tools.data.sql": ["sql_tools"],
    "tools.functions": ["tool"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that a plain stream does not pay for the journal, nor `%load_ext` for either.
    if name not in _HOME_OF:
        raise AttributeError(f"module 'nbfallback' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"nbfallback.{_HOME_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    import_module("nbfallback.notebook.magics").register(shell)
