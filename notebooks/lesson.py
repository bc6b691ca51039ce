"""What the course's notebooks share: a fresh journal, checks for the exercises, and `%%keep_going`.

None of it is part of nbfallback, and your own notebooks need none of it.
"""

import os
from html import escape
from pathlib import Path

from IPython import get_ipython
from IPython.core.magic import register_cell_magic
from IPython.display import display

from nbfallback import Journal, ModelError, RunPausedError

JOURNALS = Path(__file__).resolve().parent / ".nbfallback"
GREEN, AMBER, GREY = "#2c9a5b", "#c4820e", "#8a8a8a"
_SYNONYMS = {"true": "yes", "y": "yes", "false": "no", "n": "no", "none": "0", "zero": "0", "one": "1", "two": "2"}
_started_here: set[int] = set()


def start(number: int) -> Journal:
    """Make an empty journal the default of this kernel and its workers. Earlier ones are left as they are."""
    folder = JOURNALS / f"lesson-{number}" / str(_latest_sitting(number) + 1)
    folder.mkdir(parents=True)
    _started_here.add(number)
    return _use(folder)


def reopen(number: int) -> Journal:
    """Go back to the journal that `start` made last, as a notebook of your own would after a restart."""
    if not (sitting := _latest_sitting(number)):
        return start(number)
    if number in _started_here:
        print("This is still the same kernel. The cells below work, but prove more after a restart.")
    else:
        print("This is a new kernel, with the journal of the old one.")
    return _use(JOURNALS / f"lesson-{number}" / str(sitting))


def _latest_sitting(number: int) -> int:
    return max((int(path.name) for path in JOURNALS.glob(f"lesson-{number}/*") if path.name.isdigit()), default=0)


def _use(folder: Path) -> Journal:
    os.environ["NBFALLBACK_JOURNAL"] = str(folder / "journal.db")
    return Journal()


def check(prediction: object, happened: object) -> None:
    """Compare a prediction with what happened. It never raises, and gives nothing away until there is one."""
    if isinstance(happened, bool):
        happened = "yes" if happened else "no"
    if _plain(prediction) in ("?", ""):
        _say(GREY, "○ No prediction yet.", "Put yours in place of the ? above, and run from that cell again.")
    elif _plain(prediction) == _plain(happened):
        _say(GREEN, "✓ Right.", f"It was “{happened}”.")
    else:
        _say(AMBER, "✕ Not this time.", f"You said “{prediction}”, and it was “{happened}”. The solution says why.")


def task(is_done: bool, hint: str) -> None:
    """Say whether a change that the learner was asked to make has had its effect."""
    if is_done:
        _say(GREEN, "✓ Right.", "That does it.")
    else:
        _say(GREY, "○ Not yet.", hint)


def _plain(answer: object) -> str:
    """An answer without the differences that don't matter, such as "Yes" and True, or "ok" and "sim/ok"."""
    text = str(answer).strip(" .'\"").lower().removeprefix("sim/").removesuffix(".0")
    return _SYNONYMS.get(text, text)


def _say(colour: str, verdict: str, detail: str) -> None:
    style = f"border-left:3px solid {colour};background:rgba(127,127,127,0.09);padding:7px 10px;max-width:877px"
    html = f'<div style="{style}"><b>{verdict}</b> {escape(detail)}</div>'
    display({"text/plain": f"{verdict} {detail}", "text/html": html}, raw=True)


def keep_going(line: str, cell: str) -> None:
    """Run the rest of the cell. If a run fails or pauses there, say so, but don't stop Run All."""
    shell = get_ipython()
    try:
        shell.ex(shell.transform_cell(cell))
    except (ModelError, RunPausedError) as error:  # the card has said why; a typo still raises
        print(f"Without %%keep_going, this cell would have stopped with {type(error).__name__}.")


if get_ipython():
    register_cell_magic(keep_going)
