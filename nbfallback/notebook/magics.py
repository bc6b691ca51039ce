"""`%%agent`, `%agent` and `%journal`. So that `%load_ext` is instant, each imports its code when it is first used."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.completer import context_matcher
from IPython.core.magic import magics_class, no_var_expand

from nbfallback.notebook.cell_log import cell_log
from nbfallback.notebook.settings import Settings

_MAGIC_LINE = re.compile(r"\s*(?P<magic>%%agent|%agent|%journal) (?P<line>[^\n]*)")


@magics_class
class AgentMagics(Settings):
    """Defaults for the magics, set as in `%config AgentMagics.model = "sim/ok"`. A flag overrides each."""

    _raw_cell = ""

    @no_var_expand
    def agent_cell(self, line: str, cell: str) -> None:
        """Ask an agent. The body is the prompt; running the cell again replays the answer from the journal.

        Try it with no key. The first model is rate limited, so the second answers:

            %%agent sim/429,sim/ok
            Why is the sky blue?

        Fall back to another provider, insert variables, offer a function, and keep the run:

            %%agent openai/gpt-6.2-sol --fallback-model anthropic/claude-haiku-5-5 --tools mean_price:read -o answer
            Is Oslo dearer than {other_city}? There are {df.shape[0]} listings.

        `answer.text` is then the reply. Follow it up, or ask for another:

            %%agent --after answer
            And Bergen?

            %%agent openai/gpt-6.2-sol --sample 2
            Name this project.

        Hold a conversation over several cells, or let the model see the last two cells and their output:

            %%agent openai/gpt-6.2-sol --chat eda --cells 2
            What should I look at next?

        Get a typed answer in `label.output`, or one for every row of a DataFrame:

            %%agent openai/gpt-6.2-sol --schema Label --attach figure -o label
            What does this plot show?

            %%agent openai/gpt-6.2-sol --each reviews --schema Label --jobs 16 -o labels
            Label this review: {text}

        Break a model on purpose, or see what would be sent:

            %%agent openai/gpt-6.2-sol,anthropic/claude-haiku-5-5 --inject 503
            %%agent openai/gpt-6.2-sol --dry-run

        `%agent help` lists every flag, and `%config AgentMagics` the defaults.
        """
        with _short_errors():
            from nbfallback.notebook.commands import run_cell

            run_cell(self, line, self._as_typed(line, cell))

    @no_var_expand
    def agent_line(self, line: str) -> Any:
        """Commands for agents. To ask one something, use `%%agent`.

        %agent fix [MODEL] [--cells N]      explain the last error, and offer a corrected cell
        %agent chat [NAME] [--clear]        the turns of each --chat, or of one; --clear starts it afresh
        %agent models                       providers, and which have a key
        %agent alias NAME MODEL[,MODEL]     a short name for a model or a list; with no arguments, all aliases
        %agent login PROVIDER               type a key, which is kept in this kernel's memory only
        %agent resume RUN [--approve]       continue a run, by its variable or its id
        %agent stop [RUN]                   stop what runs in the background
        %agent playground                   the outage board
        %agent help                         every flag of %%agent
        """
        with _short_errors():
            from nbfallback.notebook.commands import run_command

            return run_command(self, line)

    @no_var_expand
    def journal_line(self, line: str) -> Any:
        """Look into the journal.

        %journal                the inspector
        %journal attempts       a DataFrame; also runs, tool_calls and records
        %journal --help         filters, and other journals
        """
        with _short_errors():
            from nbfallback.notebook.inspector import journal_magic

            return journal_magic(self, line)

    def note_cell(self, info: Any) -> None:
        self._raw_cell = info.raw_cell or ""

    def _as_typed(self, line: str, cell: str) -> str:
        """The body before IPython stripped what looked like its own prompts, such as `>>> `."""
        raw, self._raw_cell = self._raw_cell, ""
        first, _, body = raw.lstrip("\r\n").partition("\n")
        [first] = _mend_first_line([first])
        typed = body if first.rstrip() == f"%%agent {line}".rstrip() else cell
        return typed.replace("\r\n", "\n").lstrip("\n").rstrip()


def _mend_first_line(lines: list[str]) -> list[str]:
    if not lines or lines[0].isascii():
        return lines
    from nbfallback.notebook.cell_text import mend_magic_name

    return mend_magic_name(lines)


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        from nbfallback.notebook.outcome import shorten_if_expected

        shorten_if_expected(error)
        raise


def register(shell: Any) -> None:
    """Loading the extension again keeps the same magics, and so their settings."""
    if "AgentMagics" in shell.magics_manager.registry:
        return
    magics = AgentMagics(shell)
    shell.register_magics(magics)
    shell.register_magic_function(magics.agent_cell, "cell", "agent")
    shell.register_magic_function(magics.agent_line, "line", "agent")
    shell.register_magic_function(magics.journal_line, "line", "journal")
    shell.events.register("pre_run_cell", magics.note_cell)
    cell_log(shell)
    shell.input_transformers_cleanup.insert(1, _mend_first_line)

    def match(context: Any) -> Any:
        found = _MAGIC_LINE.fullmatch(context.text_until_cursor)
        if not found:
            return {"completions": []}
        from nbfallback.notebook.completion import complete

        return complete(magics, found["magic"], found["line"])

    shell.Completer.custom_matchers.append(context_matcher(identifier="nbfallback")(match))
