"""Code as HTML, coloured with inline styles that read on light and dark alike."""

from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING

from markupsafe import escape

from nbfallback.render.style import AMBER, BLUE, GREEN, GREY, RED, VIOLET

if TYPE_CHECKING:
    from pygments.lexer import Lexer

LONGEST_PIECE = 4000
"""A lexer can take quadratic time, as over comments that never close, so it gets long code a piece at a time."""

# Only these are coloured, so that a model can't pick a lexer whose speed has not been tested.
LANGUAGES = """bash c c# c++ console cpp cs csharp css diff docker dockerfile go golang html ini java javascript jl js
    json julia kotlin latex lua make makefile matlab php postgres postgresql powershell ps1 py pycon python python3 r rb
    rs ruby rust scala sh shell sql swift tex toml ts typescript xml yaml zsh"""
_OTHER_NAMES = {"ipython": "py", "jsonc": "json", "jsonl": "json", "jsx": "js", "tsx": "ts", "yml": "yaml"}
_COLOURS = {
    "Comment": GREY,
    "Keyword": VIOLET,
    "Operator.Word": VIOLET,
    "Literal.String": GREEN,
    "Literal.Number": AMBER,
    "Name.Attribute": AMBER,
    "Name.Decorator": AMBER,
    "Name.Builtin": BLUE,
    "Name.Class": BLUE,
    "Name.Function": BLUE,
    "Name.Tag": BLUE,
    "Generic.Deleted": RED,
    "Generic.Inserted": GREEN,
    "Generic.Prompt": GREY,
    "Generic.Subheading": BLUE,
}


def highlight(code: str, language: str) -> str:
    name = _OTHER_NAMES.get(language.lower(), language.lower())
    if name not in LANGUAGES.split():
        return str(escape(code))
    pieces, start = [], 0
    while start < len(code):
        end = _end_of_piece(code, start)
        pieces.append(_coloured(code[start:end], _lexer(name)))
        start = end
    return "".join(pieces)


def _end_of_piece(code: str, start: int) -> int:
    """An empty line is the least likely place to be inside a string or a comment."""
    limit = start + LONGEST_PIECE
    if limit < len(code):
        for gap in ("\n\n\n", "\n\n", "\n"):
            if (at := code.rfind(gap, start + LONGEST_PIECE // 2, limit)) > 0:
                return at + len(gap)
    return limit


def _coloured(code: str, lexer: "Lexer") -> str:
    tokens = [(_colour(str(kind)), text) for _, kind, text in lexer.get_tokens_unprocessed(code)]
    if "".join(text for _, text in tokens) != code:  # Some lexers drop a line that has no end.
        return str(escape(code))
    html = []
    for colour, group in groupby(tokens, lambda token: token[0]):
        text = escape("".join(text for _, text in group))
        html.append(f'<span style="color:{colour}">{text}</span>' if colour else str(text))
    return "".join(html)


@cache
def _colour(kind: str) -> str | None:
    return next((colour for name, colour in _COLOURS.items() if kind.startswith(f"Token.{name}")), None)


@cache
def _lexer(name: str) -> "Lexer":
    from pygments.lexers import get_lexer_by_name

    return get_lexer_by_name(name, startinline=True)  # The option is for PHP that has no `<?php`.
