"""A model's Markdown as HTML that runs nothing and loads nothing, in bounded time and size.

Raw HTML stays text and an image becomes a link. The card is closed to MathJax, and only what is parsed as a
formula here is opened to it again, so prices stay prices.
"""

import re
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from markupsafe import Markup, escape

from nbfallback.render.highlight import highlight
from nbfallback.render.maths import Formula, find_formulas, for_mathjax
from nbfallback.render.style import FILL, LINE, LONGEST_TEXT, MONO, MUTED, NOT_MATHS, SMALL
from nbfallback.text import printable

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

_MOST_MARKS = 30_000
"""Past this much syntax, parsing would take seconds, and the text is shown as it is."""
_MOST_CELLS = 50_000
_MOST_FORMULAS = 3000
"""Later ones are shown as they were written, because typesetting them would freeze the page."""
_LONGEST_UNSETTLED = 8000
"""A growing block that has no good place to be cut is cut anyway at this length."""

_MARKS = re.compile(r"[\n\\`*_\[<&~#>]")
_SYNTAX = re.compile(rf"{_MARKS.pattern}|[$|]|^\s*(?:[-+]|\d+[.)])")
# While Markdown is parsed, these stand in for what it would misread. `printable` keeps them out of the model's text.
_STAND_IN = re.compile("\x02(\\d+)\x03")
_PIPE_IN_CODE = "\x01"
_CODE_SPAN = re.compile(r"(?<!`)`[^`\n]++`")
_LINE_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)

_BLOCK = "margin:8px 0"
_CELL = "padding:4px 10px;max-width:none"
_CODE = f"{MONO};font-size:12.5px;background:{FILL};border-radius:4px"
_STYLES = {
    "p": _BLOCK,
    "ul": f"{_BLOCK};padding-left:24px",
    "ol": f"{_BLOCK};padding-left:24px",
    "blockquote": f"{_BLOCK};padding:0 12px;border-left:3px solid rgba(127,127,127,0.4)",
    "table": f"{_BLOCK};border-collapse:collapse;font-size:13px;table-layout:auto",
    "tr": f"background:transparent;border-bottom:{LINE}",
    "th": f"text-align:left;{_CELL}",
    "td": f"text-align:left;{_CELL}",
    "hr": f"{_BLOCK};border:0;border-top:{LINE}",
    **{
        f"h{level}": f"margin:14px 0 6px;font-weight:600;font-size:{max(20 - 2 * level, 14)}px" for level in range(1, 7)
    },
}


class _Source:
    """A text in which each formula is replaced by its number, so that Markdown leaves it alone."""

    def __init__(self, original: str) -> None:
        self._original = original
        self.formulas: list[Formula] = list(find_formulas(original))
        pieces, at = [], 0
        for number, formula in enumerate(self.formulas):
            pieces += [original[at : formula.start], f"\x02{number}\x03"]
            at = formula.end
        text = "".join([*pieces, original[at:]])
        self.text = _CODE_SPAN.sub(lambda span: re.sub(r"(?<!\\)\|", _PIPE_IN_CODE, span[0]), text)

    def as_written(self, text: str) -> str:
        """A part of `self.text`, with its formulas put back."""

        def written(stand_in: re.Match[str]) -> str:
            formula = self.formulas[int(stand_in[1])]
            return self._original[formula.start : formula.end]

        return _STAND_IN.sub(written, text.replace(_PIPE_IN_CODE, "|"))


def markdown(text: str) -> Markup:
    shown, rest = printable(text[:LONGEST_TEXT]), len(text) - LONGEST_TEXT
    source = _Source(shown)
    if _SYNTAX.search(shown) and _is_affordable(source.text):
        html = _parser().render(source.text, {"source": source})
        html = html.replace(r"\]</span><br>", r"\]</span>")  # A displayed formula has ended its line already.
    else:
        html = f'<div style="{_BLOCK};white-space:pre-wrap">{escape(shown)}</div>'
    if rest > 0:
        html += f'<div style="{SMALL};{MUTED}">… {rest:,} more characters are in the run&#39;s text.</div>'
    return Markup(f'<div class="nbf-markdown {NOT_MATHS}">{html}</div>')


class Split(NamedTuple):
    settled: str
    """No text that is still to come can change how this is shown. It is empty if there is none."""
    rest: str
    continues_block: bool = False
    """The cut is in a table or in code, so `rest` starts with a copy of the table's head or of the fence."""


def split_settled(text: str, within_block: bool = True) -> Split:
    """Cut a growing text, so that only its end has to be drawn again and again. A cut between blocks is preferred."""
    source = _Source(printable(text))
    tokens = _parser().parse(source.text) if _is_affordable(source.text) else []
    settled, rest, continues_block = _split(source.text, tokens, within_block)
    return Split(source.as_written(settled), source.as_written(rest), continues_block)


def _split(text: str, tokens: "list[Token]", within_block: bool) -> Split:
    lines = text.split("\n")

    def cut_before(line: int, repeated: int = 0) -> Split:
        settled, rest = lines[:line], [*lines[first : first + repeated], *lines[line:]]
        return Split("\n".join(settled) + "\n", "\n".join(rest), continues_block=repeated > 0)

    blocks = [token for token in tokens if token.level == 0 or (token.level == 1 and token.type == "list_item_open")]
    starts = [token.map[0] for token in blocks if token.map]
    if not starts:
        return Split(text, "")
    first = starts[0]
    if starts[-1] > first:
        return cut_before(starts[-1])
    if not within_block:
        return Split("", text)
    # The text is one block. Its last lines stay, since they may yet end it, or turn out to be the head of a table.
    kind, last_lines = blocks[0].type, len(lines) - 3
    repeated = {"fence": 1, "table_open": 2}.get(kind, 0)
    may_cut = repeated or kind == "paragraph_open" or len(text) > _LONGEST_UNSETTLED
    if may_cut and last_lines > first + repeated:
        return cut_before(last_lines, repeated)
    if kind == "paragraph_open":
        for gap in (". ", " "):
            if (at := text.rfind(gap, 0, len(text) // 2)) > 0:
                return Split(text[: at + len(gap)], text[at + len(gap) :])
    if len(text) > _LONGEST_UNSETTLED:
        return Split(text, f"{lines[first]}\n", True) if kind == "fence" else Split(text, "")
    return Split("", text)


def _is_affordable(text: str) -> bool:
    cells = 0  # a table's short rows are padded, so a little text can ask for very many
    for paragraph in text.split("\n\n"):
        rows = paragraph.split("\n")
        cells += len(rows) * max(row.count("|") for row in rows)
    return cells <= _MOST_CELLS and len(_MARKS.findall(text)) <= _MOST_MARKS


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    # Link references are off, because one long address that is used many times would multiply the output.
    parser = MarkdownIt("js-default", {"breaks": True, "maxNesting": 20}).disable("reference")
    # An address is shown as it was written. Decoding its escapes could make a stand-in.
    parser.normalizeLinkText = lambda link: link  # type: ignore[method-assign]
    parser.inline.ruler.push("line_break", _line_break)
    parser.core.ruler.push("inline_styles", _add_styles)
    rules = {
        "text": _text,
        "image": _image,
        "link_open": _link,
        "code_inline": _code,
        "fence": _code_block,
        "code_block": _code_block,
    }
    for name, rule in rules.items():
        parser.add_render_rule(name, rule)
    return parser


def _line_break(state: Any, silent: bool) -> bool:
    """`<br>` is the only way to break a line in a table's cell."""
    found = _LINE_BREAK.match(state.src, state.pos, state.posMax)
    if found:
        if not silent:
            state.push("hardbreak", "br", 0)
        state.pos = found.end()
    return bool(found)


def _add_styles(state: Any) -> None:
    for token in state.tokens:
        if token.nesting >= 0 and token.tag in _STYLES:
            token.attrSet("style", f"{_STYLES[token.tag]};{token.attrGet('style') or ''}".rstrip(";"))


def _anchor(address: str) -> str:
    if not address.lower().startswith(("http://", "https://", "mailto:")):
        return "<a>"
    return f'<a href="{escape(address)}" target="_blank" rel="noopener noreferrer">'


def _link(renderer: Any, tokens: Any, at: int, *_: Any) -> str:
    return _anchor(tokens[at].attrGet("href"))


def _image(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    label = escape(env["source"].as_written(tokens[at].content) or "not loaded")
    return f"{_anchor(tokens[at].attrGet('src'))}[image: {label}]</a>"


def _text(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    source: _Source = env["source"]

    def typeset(stand_in: re.Match[str]) -> str:
        number, written = int(stand_in[1]), source.as_written(stand_in[0])
        if number >= _MOST_FORMULAS:
            return str(escape(written))
        formula = source.formulas[number]
        html = _maths(formula.tex, formula.is_displayed) if formula.tex else None
        return html or _code_span(written)

    return _STAND_IN.sub(typeset, str(escape(tokens[at].content.replace(_PIPE_IN_CODE, "|"))))


def _maths(tex: str, is_displayed: bool) -> str | None:
    delimited = for_mathjax(tex, is_displayed)
    return delimited and f'<span class="tex2jax_process mathjax_process">{escape(delimited)}</span>'


def _code(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    return _code_span(env["source"].as_written(tokens[at].content))


def _code_span(code: str) -> str:
    return f'<code style="{_CODE};padding:1px 4px;white-space:pre-wrap">{escape(code)}</code>'


def _code_block(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    code = env["source"].as_written(tokens[at].content).rstrip()
    language = re.split(r"[\s:,}]", tokens[at].info.lstrip(" {."))[0]
    if language == "math" and (typeset := _maths(code, is_displayed=True)):
        return f'<p style="{_BLOCK}">{typeset}</p>'
    style = f"{_CODE};{_BLOCK};padding:8px 12px;line-height:1.45;white-space:pre;overflow:auto"
    return f'<pre style="{style}">{highlight(code, language)}</pre>'
