"""A model's Markdown as HTML that runs nothing and loads nothing, in bounded time and size.

Raw HTML stays text and an image becomes a link. The card is closed to MathJax, and only what is parsed as a
formula here is opened to it again, so prices stay prices.
"""

import re
from functools import cache
from typing import TYPE_CHECKING, Any

from markupsafe import Markup, escape

from nbfallback.render.style import FILL, LINE, LONGEST_TEXT, MONO, MUTED, SMALL
from nbfallback.text import printable

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_MOST_MARKS = 30_000
"""Past this much syntax, parsing would take seconds, and the text is shown as it is."""
_MOST_CELLS = 50_000

_SYNTAX = re.compile(r"[\n\\`*_\[<&$~|#>]|^\s*(?:[-+]|\d+[.)])")
_UNSAFE_TEX = re.compile(
    r"url|//|\\(?:href|style|class|cssId|data|bbox|mmlToken|unicode|require|[gex]?def|let|(?:re)?new|Declare)"
)
_BLOCK = "margin:8px 0"
_CELL = f"padding:4px 10px;border-bottom:{LINE};max-width:none"
_CODE = f"{MONO};font-size:12.5px;background:{FILL};border-radius:4px"
_STYLES = {
    "p": _BLOCK,
    "ul": f"{_BLOCK};padding-left:24px",
    "ol": f"{_BLOCK};padding-left:24px",
    "blockquote": f"{_BLOCK};padding:0 12px;border-left:3px solid rgba(127,127,127,0.4)",
    "table": f"{_BLOCK};border-collapse:collapse;font-size:13px;table-layout:auto",
    "tr": "background:transparent",
    "th": f"text-align:left;{_CELL}",
    "td": f"text-align:left;{_CELL}",
    "hr": f"{_BLOCK};border:0;border-top:{LINE}",
    **{
        f"h{level}": f"margin:14px 0 6px;font-weight:600;font-size:{max(20 - 2 * level, 14)}px" for level in range(1, 7)
    },
}


def markdown(text: str) -> Markup:
    shown, rest = printable(text[:LONGEST_TEXT]), len(text) - LONGEST_TEXT
    if _SYNTAX.search(shown) and _is_affordable(shown):
        html = _parser().render(shown)
    else:
        html = f'<div style="{_BLOCK};white-space:pre-wrap">{escape(shown)}</div>'
    if rest > 0:
        html += f'<div style="{SMALL};{MUTED}">… {rest:,} more characters are in the run&#39;s text.</div>'
    return Markup(html)


def settled_length(text: str) -> tuple[int, str]:
    """How much of a growing text can be shown for good, and the code fence that the rest must open again."""
    tokens = _parser().parse(text) if _is_affordable(text) else []
    blocks = [token for token in tokens if token.level == 0 and token.map]
    if len(blocks) > 1 and blocks[-1].map:
        lines_before_last_block = text.split("\n")[: blocks[-1].map[0]]
        return sum(len(line) + 1 for line in lines_before_last_block), ""
    # One long block is cut at the end of a line or, failing that, of a word.
    fence = f"{blocks[0].markup}\n" if blocks and blocks[0].type == "fence" else ""
    for gap in ("\n", " "):
        at = text.rfind(gap, len(text) // 2)
        if at > 0:
            return at + 1, fence
    return len(text), fence


def _is_affordable(text: str) -> bool:
    cells = 0  # a table's short rows are padded, so a little text can ask for very many
    for paragraph in text.split("\n\n"):
        rows = paragraph.split("\n")
        cells += len(rows) * max(row.count("|") for row in rows)
    return cells <= _MOST_CELLS and len(_SYNTAX.findall(text)) <= _MOST_MARKS


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt
    from mdit_py_plugins.dollarmath import dollarmath_plugin

    # Link references are off, because one long address that is used many times would multiply the output.
    parser = MarkdownIt("js-default", {"breaks": True, "maxNesting": 20}).disable("reference")
    parser.use(dollarmath_plugin, allow_labels=False, allow_space=False, allow_digits=False, double_inline=True)
    parser.inline.ruler.before("escape", "bracket_maths", _bracket_maths)
    parser.core.ruler.push("inline_styles", _add_styles)
    rules = {
        "image": _image,
        "link_open": _link,
        "code_inline": _code,
        "fence": _code_block,
        "code_block": _code_block,
        "math_inline": _maths,
        "math_inline_double": _maths,
        "math_block": _maths,
    }
    for name, rule in rules.items():
        parser.add_render_rule(name, rule)
    return parser


_BRACKETED = re.compile(r"\\\((.{1,500}?)\\\)|\\\[(\s.{1,2000}?)\\\]", re.DOTALL)


def _bracket_maths(state: Any, silent: bool) -> bool:
    """`\\(x\\)` and `\\[ x \\]`, which is how many models write formulas."""
    found = _BRACKETED.match(state.src, state.pos, state.posMax)
    if not found:
        return False
    if not silent:
        inline, displayed = found.groups()
        token = state.push("math_inline" if inline else "math_inline_double", "math", 0)
        token.content = inline or displayed
    state.pos = found.end()
    return True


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


def _image(renderer: Any, tokens: Any, at: int, *_: Any) -> str:
    return f"{_anchor(tokens[at].attrGet('src'))}[image: {escape(tokens[at].content or 'not loaded')}]</a>"


def _code(renderer: Any, tokens: Any, at: int, *_: Any) -> str:
    return f'<code style="{_CODE};padding:1px 4px">{escape(tokens[at].content)}</code>'


def _code_block(renderer: Any, tokens: Any, at: int, *_: Any) -> str:
    style = f"{_CODE};{_BLOCK};padding:8px 12px;line-height:1.45;white-space:pre;overflow:auto"
    return f'<pre style="{style}">{escape(tokens[at].content.rstrip())}</pre>'


def _maths(renderer: Any, tokens: Any, at: int, *_: Any) -> str:
    tex = tokens[at].content
    if _UNSAFE_TEX.search(tex):
        return _code(renderer, tokens, at)
    opening, closing = (r"\(", r"\)") if tokens[at].type == "math_inline" else (r"\[", r"\]")
    return f'<span class="tex2jax_process mathjax_process">{opening}{escape(tex)}{closing}</span>'
