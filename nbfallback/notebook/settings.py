"""What `%config AgentMagics` sets. `%load_ext` imports this module, so it imports the rest of the package late."""

import os
from functools import cached_property
from typing import Any

from IPython.core.magic import Magics
from traitlets import Any as Anything
from traitlets import Bool, Dict, Enum, Float, Int, List, Unicode, Union, validate


class _Url(str):
    """`%config` prints each setting's repr, and a URL may hold a password."""

    def __repr__(self) -> str:
        return f"'{self.partition('://')[0]}://…'"


def _setting(trait: Any, help: str) -> Any:
    trait.help = help
    trait.allow_none = trait.default_value is None
    return trait.tag(config=True)


class Settings(Magics):
    """The base of `AgentMagics`: its settings, and the notebook that it belongs to."""

    model = _setting(Union([Unicode(), List(Unicode())], default_value=None), "The models of a cell that names none.")
    journal = _setting(Anything(None), "A path, ':memory:' or a PostgreSQL URL, for %%agent and %journal alike.")
    system = _setting(Unicode(None), "The system prompt.")
    format = _setting(Enum(["markdown", "text", "json", "code"], "markdown"), "How answers are shown.")
    aliases = _setting(Dict(Unicode()), "Short names for a model or a list of them; see `%agent alias`.")
    retries = _setting(Int(None), "More rounds over the models after all have failed.")
    timeout = _setting(Float(None), "Seconds to wait for a model's first output.")
    max_steps = _setting(Int(None), "Model responses that one run may have.")
    max_cost = _setting(Float(None), "US dollars after which a run or a batch stops.")
    replay_only = _setting(Bool(None), "Answer from the journal or fail; never call a model.")
    widgets = _setting(Bool(None), "Show live views and buttons. By default, only where someone is watching.")

    shell: Any
    latest_model: Any = None
    """The models of the latest `%%agent` cell, for an `%agent fix` that has no others."""

    @property
    def namespace(self) -> dict[str, Any]:
        return self.shell.user_ns  # type: ignore[no-any-return]

    def journal_at(self, where: Any) -> Any:
        """What to give `Journal`. All cells share one journal in memory, or none of them would replay."""
        from nbfallback.runner.session import current_session

        if where == ":memory:":
            return self._memory
        if isinstance(where, str | os.PathLike):
            return current_session().lasting_address(os.fspath(where))
        return where

    @cached_property
    def _memory(self) -> Any:
        from nbfallback.journal import Journal

        return Journal(":memory:")

    @validate("journal")
    def _hide_password(self, proposal: Any) -> Any:
        is_url = isinstance(proposal.value, str) and "://" in proposal.value
        return _Url(proposal.value) if is_url else proposal.value
