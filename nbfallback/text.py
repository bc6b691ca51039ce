"""Small things that are done to text everywhere: cleaning, clipping, plurals and nearest spellings."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path

LONGEST_JSON = 20_000
"""Longer JSON is shown as it is, because parsing it for every redraw would be slow."""
INVISIBLE = "[\xad\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]"
"""A pattern for soft hyphens, zero-width spaces and marks of direction."""
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def well_formed(text: str) -> str:
    """Replace stray surrogates, which neither UTF-8 nor a database can hold."""
    text = str.__str__(text)  # A subclass, such as NumPy's, can't be stored either.
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def printable(text: str) -> str:
    """Replace the characters that could steer a terminal, or reorder what a user is asked to approve."""
    return _CONTROLS.sub("\ufffd", text.replace("\r\n", "\n"))


def as_typed(text: str) -> str:
    """Undo what web pages and word processors do to code: wide letters, odd spaces and dashes, invisible marks."""
    if text.isascii():
        return text
    visible = re.sub(INVISIBLE, "", unicodedata.normalize("NFKC", text))
    return "".join("-" if unicodedata.category(char) == "Pd" or char == "\N{MINUS SIGN}" else char for char in visible)


def odd_characters(text: str) -> str:
    """A sentence, with a leading space, that names the first characters outside ASCII. Empty when there are none."""
    odd = list(dict.fromkeys(char for char in text if not char.isascii()))
    names = [f"U+{ord(char):04X} {unicodedata.name(char, '')}".strip() for char in odd]
    return f" It holds {first_few(names, 3)}, which may have come with pasting." if odd else ""


def clip(text: str, limit: int, *, say_rest: bool = False) -> str:
    """The first `limit` characters, and an ellipsis if there are more. `say_rest` also says how many more."""
    rest = len(text) - limit
    if rest <= 0:
        return text
    return f"{text[:limit]}… ({rest:,} more characters)" if say_rest else f"{text[:limit]}…"


def one_line(text: str, limit: int) -> str:
    """Printable text on a single line of at most `limit` characters."""
    start = clip(text, limit * 4)  # so that a huge text is never split into words
    line = printable(" ".join(start.split()))
    return line if len(line) <= limit else clip(line, limit - 1)


def signature(name: str, arguments: str, limit: int = 100) -> str:
    """A call on one line, as Python would write it. Arguments that are not a JSON object are left as they are."""
    if len(arguments) < LONGEST_JSON:
        try:
            values = json.loads(arguments or "{}")
            arguments = ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items())
        except (ValueError, AttributeError, RecursionError):
            pass
    return f"{one_line(name, 64)}({one_line(arguments, limit)})"


def plural(number: int, noun: str) -> str:
    """Such as `1 row` or `1,200 rows`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def first_few(names: Sequence[str], most: int = 5) -> str:
    """The names with commas between them, and a count in place of all but the first `most`."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest spelling. Empty when nothing is near."""
    spellings = {choice.lower(): choice for choice in choices}
    near = get_close_matches(word.lower(), spellings, n=1)
    return f" Did you mean {spellings[near[0]]!r}?" if near else ""


def nearest_file(path: Path) -> str:
    """Like `did_you_mean`, for the first part of `path` that does not exist."""
    while not path.parent.is_dir() and path != path.parent:
        path = path.parent
    try:
        names = os.listdir(path.parent)
    except OSError:
        return ""
    journal_side_files = ("-journal", "-live", "-wal", "-shm")
    return did_you_mean(path.name, (name for name in names if not name.endswith(journal_side_files)))
