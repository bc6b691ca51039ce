"""Finding the formulas in a model's Markdown, and making them fit for MathJax.

They are found before the Markdown is parsed, which would take a line that starts with `-` for a list and a `|` for the
end of a cell. Each pattern stops at the next delimiter of its kind, so a text is read in linear time.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

LONGEST_FORMULA = 5000
_ENVIRONMENT = (
    r"(?:equation|align|alignat|flalign|gather|multline|eqnarray)\*?"
    r"|aligned|alignedat|gathered|split|[dr]?cases|array|[pbBvV]?matrix|CD"
)
_START = re.compile(
    rf"""(?P<fence>^[ \t>]*+(?:(?:[-*+]|\d+[.)])[ ])?+(?P<marks>`{{3,}}+(?![^\n`]*`)|~{{3,}}))
    | (?P<code>(?P<ticks>`++)(?:[^`\n]++|(?!(?P=ticks)(?!`))`++){{0,20}}+(?P=ticks))
    | https?://[^\s<>()|]+ | `+ | \$+ | \\begin\{{(?:{_ENVIRONMENT})\}} | \\.""",
    re.VERBOSE | re.MULTILINE,
)
_FORMULA = re.compile(
    rf"""\$\$(?P<two_dollars>(?:[^\\$`]|\\.|\$(?!\$))++)\$\$(?!\$)
    | \$`(?P<quoted>[^`\n]++)`\$
    | \$(?P<dollar>(?:[^\\$`\n]|\\.|\n(?!\s*\n))++)\$
    | \\\[(?P<brackets>(?:[^\\`]|\\[^\[\]])++)\\\]
    | \\\((?P<parentheses>(?:[^\\`]|\\[^()])++)\\\)
    | (?P<environment>\\begin\{{(?P<name>{_ENVIRONMENT})\}}
        (?:[^\\`]|\\(?!(?:begin|end)\{{(?P=name)\}}).)*+\\end\{{(?P=name)\}})""",
    re.VERBOSE | re.DOTALL,
)
_UNFINISHED = re.compile(r"(?:(?:\$\$|\\\[)(?=[ \t]*(?:\n|\Z)|.*[\\^_={])|\\begin)[^`]*+\Z")
_TEX_SIGN = re.compile(r"[\\^_={}<>+]")
_TEX_WORDS = re.compile(
    r"\\(?:text|mathrm|operatorname)\w*\{[^{}]*\}|\\[A-Za-z]+|\b(?:sin|cos|tan|log|exp|max|min|mod)\b"
)
_WORD = re.compile(r"(?<!\S)[^\W\d_]{3,}+(?![\w(\[])|[^\W\d_]{2} [^\W\d_]{2}")
_QUOTE_MARKS = re.compile(r"[ \t]*>[ \t>]*")

# These can load an address, style the page, or define a command that does.
_UNSAFE = re.compile(
    r"\burl\s*\(|\\(?:href|url|style|class|cssId|data|bbox|mmlToken|unicode|enclose|require|setOptions|[gex]?def"
    r"|(?:future)?let|(?:re)?new(?!line)|Declare|fcolorbox|\w*cancel\w*\s*\[|\w*color\w*+(?!\s*\{#?\w+\}))",
    re.IGNORECASE,
)


class Formula(NamedTuple):
    start: int
    end: int
    tex: str | None
    """None if it has begun and the text ends before it does."""
    is_displayed: bool


def find_formulas(text: str) -> Iterator[Formula]:
    """In order. Code and addresses are passed over, and so are dollar signs that stand for money."""
    at = 0
    while start := _START.search(text, at):
        at = start.end()
        if start["fence"]:
            at = _end_of_fence(text, start["marks"], at)
        elif start[0].startswith(("$", r"\(", r"\[", r"\begin")) and (formula := _formula_at(text, start.start())):
            yield formula
            at = formula.end


def _end_of_fence(text: str, marks: str, at: int) -> int:
    for line in re.compile(r"^[ \t>]*+(`{3,}+|~{3,}+)[ \t]*$", re.MULTILINE).finditer(text, at):
        if line[1].startswith(marks):
            return line.end()
    return len(text)


def _formula_at(text: str, start: int) -> Formula | None:
    before = text[max(start - 200, 0) : start].rpartition("\n")[2]
    found = _FORMULA.match(text, start, start + LONGEST_FORMULA)
    if found is None:
        is_unfinished = len(text) - start < LONGEST_FORMULA and _UNFINISHED.match(text, start)
        return Formula(start, len(text), None, True) if is_unfinished and not before.strip() else None
    kind = found.lastgroup or ""
    tex, after = found[kind], text[found.end() : found.end() + 2]
    if kind == "dollar" and not _is_inline_maths(before, tex, after):
        return None
    if kind == "two_dollars" and not _is_displayed_maths(before, tex):
        return None
    if kind == "brackets" and _is_escaped_text(tex):
        return None
    if quote := _QUOTE_MARKS.match(before):
        tex = re.sub(rf"\n(?:[ \t]*>){{0,{quote[0].count('>')}}}", "\n", tex)
    return Formula(start, found.end(), tex.strip(), kind in ("two_dollars", "brackets", "environment"))


def _has_words(tex: str) -> bool:
    return bool(_WORD.search(_TEX_WORDS.sub("#", tex)))


def _is_inline_maths(before: str, tex: str, after: str) -> bool:
    """Whether two dollar signs enclose a formula, and are not two prices or two variables of a shell."""
    has_sign = bool(_TEX_SIGN.search(tex))
    if re.match(r" ?\\[A-Za-z]", tex):
        return True
    if tex != tex.strip():  # Some models pad both ends, as in "$ x^2 $".
        is_padded = tex[0].isspace() and tex[-1].isspace()
        is_short_name = len(tex.strip()) < 8 and tex.strip()[:1].isalpha()
        is_beside_amount = before.rstrip()[-1:].isdigit() or after.strip()[:1].isdigit()
        is_plain_formula = (has_sign or is_short_name) and not is_beside_amount and not _has_words(tex)
        return is_padded and ("\\" in tex or is_plain_formula)
    is_sentence = _has_words(tex) and (tex[0].isdigit() or tex.count(" ") > 4)
    signs_of_text = (
        after[:1].isdigit(),  # $5-$6
        after[:1].isalpha() and tex[-1] in "/:;,.-=&*\N{EN DASH}\N{EM DASH}",  # $HOME/$USER
        before[-1:].isalnum() and before[-1:].isascii() and tex[0].isalnum(),  # US$5, df$price
        tex[0] in "),;:/\"'*" or tex[-1] in '("/',  # Price ($), cost ($)
        not has_sign and ("\n" in tex or is_sentence),  # $5 here and 6$ there
    )
    return not any(signs_of_text)


def _is_displayed_maths(before: str, tex: str) -> bool:
    """`$$` is also how a restaurant's prices are rated."""
    if not before.strip(" \t>") or not tex.rpartition("\n")[2].strip(" \t>") or "\\" in tex:
        return True
    is_one_phrase = tex == tex.strip() or ("\n" not in tex and " | " not in tex)
    return (is_one_phrase or bool(_TEX_SIGN.search(tex))) and tex[0] not in "),;:" and not _has_words(tex)


def _is_escaped_text(tex: str) -> bool:
    r"""In plain Markdown, `\[1\]` and `\[citation needed\]` are brackets."""
    return tex == tex.strip() and not _TEX_SIGN.search(tex) and (tex.isdigit() or _has_words(tex))


def for_mathjax(tex: str, is_displayed: bool) -> str | None:
    """The formula between MathJax's delimiters, or None if it is not safe to typeset."""
    tex = re.sub(r"\\label\{[^{}]*\}", " ", tex)  # A label that is typeset twice on a page is an error.
    if _UNSAFE.search(tex):
        return None
    # TeX would take the rest of the line for a comment, where a model means a percentage.
    tex = re.sub(r"\\.|%", lambda found: r"\%" if found[0] == "%" else found[0], tex)
    if not is_displayed:
        return rf"\({tex}\)"
    if r"\\" in tex and r"\begin" not in tex:  # MathJax breaks and aligns lines only in an environment.
        name = "align*" if "&" in tex else "gather*"
        tex = rf"\begin{{{name}}}{tex}\end{{{name}}}"
    return rf"\[{tex}\]"
