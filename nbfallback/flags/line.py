"""Splitting a line of flags into words, as it was typed before a web page or a word processor changed it."""

import os
import re
import shlex
from collections.abc import Iterator

from nbfallback.errors import UsageError
from nbfallback.text import INVISIBLE, as_typed, odd_characters


def split_line(line: str) -> list[str]:
    """The words of a magic's line as a shell would read them, with nothing expanded, and with pasting undone."""
    words = shlex.shlex("".join(_retyped_pieces(line)), posix=True)
    words.whitespace_split = True
    words.commenters = ""
    if os.name == "nt":
        words.escape = ""  # a backslash is part of a path
    try:
        return list(words)
    except ValueError:
        raise UsageError(
            f"The line of flags has an open quote, or ends in a backslash.{odd_characters(line)}"
        ) from None


_PIECE = re.compile(
    r"""
      (?P<space>\s++)
    | (?P<quoted>"(?:[^"\\]|\\.)*+" | '[^']*+' | \\.)
    | (?<![^\s=＝])(?:[“”„«»＂"](?P<double>.{0,9999}?)[“”«»＂"] | [‘’‚＇'](?P<single>.{0,9999}?)[‘’＇'])(?=\s|$)
    | (?P<bare>[^\s"'\\=＝]++[=＝]? | .)
    """,
    re.VERBOSE | re.DOTALL,
)
# From the start of a type with brackets or a bar, up to the next flag or model.
_TYPE = re.compile(r"""[\w.]++\s*+[\[|](?:"[^"]*+"|'[^']*+'|.)*?(?=\s++(?:[-–—]++[A-Za-z]|[\w-]++/)|\s*+$)""")
_INVISIBLE_EDGES = re.compile(rf"(?<![^\s=]){INVISIBLE}++|(?<!{INVISIBLE}){INVISIBLE}++(?!\S)")
_DASHES = re.compile(r"-++(?=[A-Za-z])")
_TAKE_ANY_TEXT = ("--system", "--stop", "--result", "--search", "--attach", "--journal", "--run", "--after", "--chat")


def retyped(word: str) -> str:
    """A word as it was before a web page or a word processor changed it. They make one long dash of `--`."""
    typed = as_typed(word)
    dashes = _DASHES.match(typed)
    if typed == word or not dashes:
        return typed
    name = typed[dashes.end() :]
    return f"-{name}" if len(name.removesuffix("=")) == 1 else f"--{name}"


def _retyped_pieces(line: str) -> Iterator[str]:
    """The line in a shell's own spelling. What is quoted, and any text or path, keeps its characters."""
    line = _INVISIBLE_EDGES.sub("", line)
    at, flag, words_since_flag = 0, "", 0
    while piece := _PIECE.match(line, at):
        starts_word = at == 0 or line[at - 1].isspace()
        at = piece.end()
        is_text = flag in _TAKE_ANY_TEXT and (words_since_flag <= 1 or flag == "--attach")
        if piece["space"]:
            words_since_flag += 1
            yield " "
        elif piece["quoted"]:
            yield piece[0]
        elif not piece["bare"]:
            yield shlex.quote(piece["double"] or piece["single"] or "")
        elif starts_word and _DASHES.match(retyped(piece[0])):
            flag = retyped(piece[0]).removesuffix("=")
            words_since_flag = int(piece[0].endswith(("=", "＝")))
            yield retyped(piece[0])
        elif flag == "--schema" and (kind := _TYPE.match(line, piece.start())):
            at, flag = kind.end(), ""
            yield shlex.quote(kind[0])  # A type such as Literal["a", "b"] needs no quotes round it.
        elif is_text:
            yield piece[0]
        else:
            yield retyped(piece[0])
