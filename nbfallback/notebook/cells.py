"""What a model is sent of the notebook, when the user asks for that: the latest cells, or the one that failed."""

import re
from asyncio import CancelledError
from collections.abc import Sequence
from typing import NamedTuple

from IPython.core.getipython import get_ipython

from nbfallback.agent import Agent
from nbfallback.errors import RunPausedError, UsageError, require_number
from nbfallback.messages import Text
from nbfallback.notebook.cell_log import MOST_CELLS, CellLog, LoggedCell, Output, cell_log
from nbfallback.notebook.cleaning import REDACTED, Cleaner
from nbfallback.notebook.code_cells import python_blocks
from nbfallback.render import Bundle
from nbfallback.render.templates import CARD, macros
from nbfallback.run import Run
from nbfallback.text import one_line
from nbfallback.values.cells import ASK_FOR_FIX, SentCell
from nbfallback.values.writer import SAMPLE

LONGEST_SOURCE, LONGEST_OUTPUT, LONGEST_ERROR = 20_000, 3_000, 6_000
_EDGE = 200
_ONLY_ASKS = re.compile(r"\s*+%%agent\b.*|(?:\s*+%(?:agent|journal)\b[^\n]*+)++", re.DOTALL)
_HOW_TO_FIX = (
    "The cell that failed is the last one below. Explain the cause in a few sentences. Then give that whole cell, "
    "corrected, as the only fenced code block of your reply. Change no more than is needed. If the mistake lies "
    "elsewhere, say where, and give no code block."
)


def recent_cells(count: int = 3) -> list[Text]:
    """The cells that ran last, with their output and errors, to give as `attach`. Secrets are redacted.

    The running cell is not among them, nor is any that holds only `%%agent`, `%agent` or `%journal`.
    """
    log = _log()
    require_number("The number of cells", count, 1, whole=True)
    cells = _latest(log, count, before=log.running)
    if not cells:
        raise UsageError("No other cell has run in this kernel yet, so there is none to send. Run the cells first.")
    return _parts(cells)


class Fix(NamedTuple):
    run: Run
    """Its text explains the error."""
    code: str | None
    """The corrected cell, if the model gave one. It has not been run."""


def suggest_fix(agent: Agent, *, cells: int = 0, sample: int = 1) -> Fix:
    """Ask about the notebook's last error. The agent's tools are not offered, so nothing is run.

    Args:
        agent: Its models, system prompt and journal are used.
        cells: How many of the cells that ran before the failed one to send with it.
        sample: Another number asks for another answer.
    """
    prompt, attach = fix_request(cells)
    run = explainer(agent).run(prompt, attach=attach, sample=sample)
    return Fix(run, corrected_cell(run))


def explainer(agent: Agent) -> Agent:
    return agent.replace(tools=[], output=None)


class NothingToFixError(UsageError):
    pass


def fix_request(earlier_cells: int) -> tuple[str, list[Text]]:
    """The prompt and its attachments."""
    log = note_asking_for_fix()
    require_number("The number of cells", earlier_cells, 0, whole=True)
    failed = log.failed
    if failed is None or failed.error_type is None:
        raise NothingToFixError("There is no error to fix, so nothing was sent.")
    if issubclass(failed.error_type, KeyboardInterrupt | CancelledError):
        raise NothingToFixError(
            "The last cell to stop was interrupted, and had no error, so nothing was sent. "
            "To ask why it is slow, use `%%agent --cells 1`."
        )
    if issubclass(failed.error_type, RunPausedError):
        raise NothingToFixError("The last cell to stop only waits for your decision, so nothing was sent.")
    parts = _parts([*_latest(log, earlier_cells, before=failed), failed])
    return f"{ASK_FOR_FIX} {one_line(failed.error_type.__name__, 80)}.\n{_HOW_TO_FIX}", parts


def note_asking_for_fix() -> CellLog:
    """If the running cell fails too, as for want of a key, the error to fix is still the earlier one."""
    log = _log()
    if log.running:
        log.running.asks_for_fix = True
    return log


def corrected_cell(run: Run) -> str | None:
    """The answer's last block of Python. An earlier one may quote the mistake, and one that was cut off is no cell."""
    blocks = python_blocks(run.text) if run.finish_reason == "stop" else []
    return blocks[-1] if blocks else None


def offer_of_cell(code: str, is_added: bool) -> Bundle:
    text = "The corrected cell was added below, and not run." if is_added else "A replay adds no cell by itself."
    if REDACTED in code:
        text += f" Put your own value back where it says {REDACTED}."
    button = "" if is_added else macros(CARD).add_cell_button(code)
    return {"text/plain": text, "text/html": f"{macros(CARD).left_out(text)}{button}"}


def _log() -> CellLog:
    shell = get_ipython()
    if shell is None:
        raise UsageError("There are no cells here. They can be sent from a notebook or from IPython.")
    return cell_log(shell)


def _latest(log: CellLog, count: int, before: LoggedCell | None) -> list[LoggedCell]:
    if count > MOST_CELLS:
        raise UsageError(f"A kernel remembers its last {MOST_CELLS} cells, so ask for no more than that.")
    cells = [cell for cell in log.before(before) if not (cell.asks_for_fix or _ONLY_ASKS.fullmatch(cell.source))]
    return cells[max(len(cells) - count, 0) :]


def _parts(cells: Sequence[LoggedCell]) -> list[Text]:
    cleaner = Cleaner(cell.source for cell in cells)
    return [_as_sent(cell, cleaner).as_part() for cell in cells]


def _as_sent(cell: LoggedCell, cleaner: Cleaner) -> SentCell:
    """Secrets are hidden first, since clipping could leave half of one."""
    return SentCell(
        source=_clipped([cleaner.source(cell.source)], LONGEST_SOURCE),
        output=_clipped(_cleaned(cell.output, cleaner), LONGEST_OUTPUT),
        error=_clipped(_cleaned(cell.error, cleaner), LONGEST_ERROR),
    )


def _cleaned(text: Output, cleaner: Cleaner) -> list[str]:
    pieces = [cleaner.output(piece) for piece in text.pieces()]
    if len(pieces) == 1:
        return pieces
    # The gap may have cut through a secret, whose halves were then not recognised.
    start, end = pieces
    return [start[:-_EDGE], end[_EDGE:]]


def _clipped(pieces: list[str], limit: int) -> str:
    """The two ends of a long text, which is given whole or as its start and its end."""
    if len(pieces) == 1 and len(pieces[0]) <= limit:
        return pieces[0]
    start, end = pieces[0][: limit // 2], pieces[-1][-limit // 2 :]
    start, end = start.rpartition("\n")[0] or start, end.partition("\n")[2] or end
    return f"[This is {SAMPLE} its start and its end.]\n{start}\n[…]\n{end}"
