"""`%%agent`, `%agent` and `%journal`. Loading them imports nothing heavy; each does that on first use."""

import os
from functools import cached_property
from typing import Any

from IPython.core.magic import Magics, magics_class, no_var_expand
from traitlets import Any as Anything
from traitlets import Bool, Dict, Enum, Float, Int, List, Unicode, Union, validate

from nbfallback.notebook.completion import matcher
from nbfallback.notebook.failures import briefly
from nbfallback.notebook.outlet import Outlet

FORMATS = ("markdown", "text", "json", "code")


class _Url(str):
    """`%config` prints each setting's repr, and a URL may hold a password."""

    def __repr__(self) -> str:
        return f"'{self.partition('://')[0]}://…'"


def _setting(trait: Any, help: str) -> Any:
    trait.help, trait.allow_none = help, trait.default_value is None
    return trait.tag(config=True)


@magics_class
class AgentMagics(Magics):
    """Defaults for the magics, set as in `%config AgentMagics.model = "sim/ok"`. A flag overrides each."""

    model = _setting(Union([Unicode(), List(Unicode())], default_value=None), "The models of a cell that names none.")
    journal = _setting(Anything(None), "A path, ':memory:' or a PostgreSQL URL, for %%agent and %journal alike.")
    system = _setting(Unicode(None), "The system prompt.")
    format = _setting(Enum(FORMATS, "markdown"), "How answers are shown.")
    aliases = _setting(Dict(Unicode()), "Short names for a model or a list of them; see `%agent alias`.")
    retries = _setting(Int(None), "More rounds over the models after all have failed.")
    timeout = _setting(Float(None), "Seconds to wait for a model's first output.")
    max_steps = _setting(Int(None), "Model responses that one run may have.")
    max_cost = _setting(Float(None), "US dollars after which a run or a batch stops.")
    replay_only = _setting(Bool(None), "Answer from the journal or fail; never call a model.")
    widgets = _setting(Bool(None), "Show live views and buttons. By default, only where someone is watching.")

    shell: Any
    _raw_cell = ""
    _default: str | None = None

    @property
    def namespace(self) -> dict[str, Any]:
        return self.shell.user_ns  # type: ignore[no-any-return]

    @no_var_expand
    def agent_cell(self, line: str, cell: str) -> None:
        """Ask an agent. The body is the prompt; running the cell again replays the answer from the journal.

        Try it with no key. The first model is rate limited, so the second answers:

            %%agent sim/429,sim/ok
            Why is the sky blue?

        Fall back to another provider, insert variables, offer a function, and keep the run:

            %%agent openai/gpt-4o --fallback-model anthropic/claude-haiku-4-5 --tools mean_price:read -o answer
            Is Oslo dearer than {other_city}? There are {df.shape[0]} listings.

        `answer.text` is then the reply. Follow it up, or ask for another:

            %%agent --after answer
            And Bergen?

            %%agent openai/gpt-4o --sample 2
            Name this project.

        Get a typed answer in `label.output`, or one for every row of a DataFrame:

            %%agent openai/gpt-4o --schema Label --attach figure -o label
            What does this plot show?

            %%agent openai/gpt-4o --each reviews --schema Label --jobs 16 -o labels
            Label this review: {text}

        Break a model on purpose, or see what would be sent:

            %%agent openai/gpt-4o,anthropic/claude-haiku-4-5 --inject 503
            %%agent openai/gpt-4o --dry-run

        `%agent help` lists every flag, and `%config AgentMagics` the defaults.
        """
        outlet = Outlet(self.namespace, line, cell)
        with briefly(), outlet:
            from nbfallback.notebook.cell import run_cell

            run_cell(self, line, self._as_typed(line, cell), outlet)

    @no_var_expand
    def agent_line(self, line: str) -> Any:
        """Commands for agents. To ask one something, use `%%agent`.

        %agent models                       providers, and which have a key
        %agent alias NAME MODEL[,MODEL]     a short name for a model or a list; with no arguments, all aliases
        %agent login PROVIDER               type a key, which is kept in this kernel's memory only
        %agent resume RUN [--approve]       continue a run, by its variable or its id
        %agent stop [RUN]                   stop what runs in the background
        %agent playground                   the outage board
        %agent help                         every flag of %%agent
        """
        outlet = Outlet(self.namespace, line)
        with briefly(), outlet:
            from nbfallback.notebook.commands import run_command

            return run_command(self, line, outlet)

    @no_var_expand
    def journal_line(self, line: str) -> Any:
        """Look into the journal.

        %journal                the inspector
        %journal attempts       a DataFrame; also runs, tool_calls and records
        %journal --help         filters, and other journals
        """
        with briefly():
            from nbfallback.notebook.inspector import journal_magic

            return journal_magic(line, self.journal_at(self.journal))

    def journal_at(self, where: Any) -> Any:
        """All cells share one journal in memory, or none of them would replay."""
        return self._memory if where == ":memory:" else os.fspath(where) if isinstance(where, os.PathLike) else where

    def notes_on(self, journal: Any) -> list[str]:
        """The default journal is in the working folder, so `%cd` leaves it behind."""
        from nbfallback.store.files import DEFAULT_FOLDER

        last, self._default = self._default, journal.name if DEFAULT_FOLDER in journal.name else self._default
        if last in (None, self._default) or self.journal or journal.exists():
            return []
        return [
            "The working folder has changed, so this is a new journal, which knows none of the earlier runs or writes. "
            f"To keep to the old one: %config AgentMagics.journal = {last!r}"
        ]

    @cached_property
    def _memory(self) -> Any:
        from nbfallback.journal import Journal

        return Journal(":memory:")

    @validate("journal")
    def _hide_password(self, proposal: Any) -> Any:
        return _Url(proposal.value) if isinstance(proposal.value, str) and "://" in proposal.value else proposal.value

    def _note_cell(self, info: Any) -> None:
        self._raw_cell = info.raw_cell or ""

    def _as_typed(self, line: str, cell: str) -> str:
        """The body before IPython stripped what looked like its own prompts, such as `>>> `."""
        raw, self._raw_cell = self._raw_cell, ""
        first, _, body = raw.lstrip("\r\n").partition("\n")
        typed = body if first.rstrip() == f"%%agent {line}".rstrip() else cell
        return typed.replace("\r\n", "\n").lstrip("\n").rstrip()


def register(shell: Any) -> None:
    """Loading the extension again keeps the same magics, and so their settings."""
    if "AgentMagics" in shell.magics_manager.registry:
        return
    magics = AgentMagics(shell)
    shell.register_magics(magics)
    shell.register_magic_function(magics.agent_cell, "cell", "agent")
    shell.register_magic_function(magics.agent_line, "line", "agent")
    shell.register_magic_function(magics.journal_line, "line", "journal")
    shell.events.register("pre_run_cell", magics._note_cell)
    shell.Completer.custom_matchers.append(matcher(magics))
