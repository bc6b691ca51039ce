"""Colours, small shapes and number formats.

An untrusted notebook loses `<style>`, SVG and `var()`, so every style is inline. Text keeps the theme's
colour, fills are translucent grey, and accents are mid-tones, which read on light and dark alike. Whatever
differs between two executions of one cell goes through `varying`, where `notebooks/nbval.cfg` finds it.
"""

import re
import time

from markupsafe import Markup

GREEN, RED, AMBER, BLUE, VIOLET, GREY = "#2c9a5b", "#dc524c", "#c4820e", "#3d84e0", "#8f6fdc", "#8a8a8a"
LINE = "1px solid rgba(127,127,127,0.28)"
FILL = "rgba(127,127,127,0.09)"
MONO = "font-family:ui-monospace,Menlo,Consolas,monospace"
MUTED = "opacity:0.7"
SMALL = "font-size:12px;line-height:1.5"
PRE = f"{MONO};{SMALL};margin:0;padding:0;background:transparent;white-space:pre-wrap;word-break:normal"
FRAME = f"border:{LINE};border-radius:8px;max-width:900px;margin:2px 0;overflow:hidden"
TEXT = "font-size:14px;line-height:1.55;text-align:left;overflow-wrap:break-word"
CUT = "white-space:nowrap;overflow:hidden;text-overflow:ellipsis"
SUMMARY = f"cursor:pointer;display:list-item;padding:2px 0;{CUT}"
NOT_MATHS = "tex2jax_ignore mathjax_ignore"
NOTHING = Markup()

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Without what could steer a terminal, or reorder the arguments that a user is asked to approve."""
    return _CONTROLS.sub("\ufffd", text.replace("\r\n", "\n"))


def clip(text: str, limit: int) -> str:
    """Printable text of bounded length, which says how much is missing."""
    rest = len(text) - limit
    return printable(text) if rest <= 0 else f"{printable(text[:limit])}… ({rest:,} more characters)"


def one_line(text: str, limit: int) -> str:
    line = printable(" ".join(text[: limit * 4].split()))
    return line if len(line) <= limit and len(text) <= limit * 4 else f"{line[: limit - 1]}…"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} min"


def money(dollars: float | None) -> str:
    if dollars is None:
        return "cost unknown"
    if 0 < dollars < 0.0001:
        return "under $0.0001"
    return f"${dollars:.4f}" if 0 < dollars < 1 else f"${dollars:,.2f}"


def date(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))


def tint(colour: str, alpha: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{alpha})"


def div(style: str, *content: object) -> Markup:
    """Like every helper here, it escapes what is not already `Markup`."""
    return Markup(f'<div style="{style}">{NOTHING.join(content)}</div>')  # type: ignore[arg-type]


def span(style: str, *content: object) -> Markup:
    return Markup(f'<span style="{style}">{NOTHING.join(content)}</span>')  # type: ignore[arg-type]


def spaced(*content: object) -> Markup:
    """For the items of a flex row, which run together where styles are stripped, as on GitHub."""
    return Markup(" ").join(content)  # type: ignore[arg-type]


def varying(text: str) -> Markup:
    return Markup('<span class="nbf-t">{}</span>').format(text)


def glyph(symbol: str, colour: str) -> Markup:
    return span(f"color:{colour};font-weight:700;display:inline-block;min-width:1.3em", symbol, " ")


def badge(symbol: str, label: str, colour: str) -> Markup:
    """A state, told by its symbol and its word as well as by colour."""
    shape = f"{SMALL};padding:0 8px;border-radius:10px;white-space:nowrap"
    colours = f"border:1px solid {tint(colour, 0.5)};background:{tint(colour, 0.12)}"
    return span(f"{shape};{colours}", span(f"color:{colour};font-weight:700", symbol), " ", label)


def callout(colour: str, *content: object) -> Markup:
    edge = f"border-left:3px solid {colour};background:{tint(colour, 0.09)}"
    return div(f"{edge};margin:10px 14px;padding:7px 10px;font-size:13px;white-space:pre-line", *content)


def code_block(text: str, limit: int = 4000) -> Markup:
    box = f"margin:4px 0;padding:6px 10px;border-radius:5px;background:{FILL};max-height:280px;overflow:auto"
    return div(box, Markup(f'<pre style="{PRE}">{{}}</pre>').format(clip(text, limit)))


def fold(summary: object, *content: object, opened: bool = False) -> Markup:
    start = Markup(f'<details{" open" * opened} style="{SMALL}"><summary style="{SUMMARY}">{{}}</summary>')
    return start.format(summary) + div("margin:0 0 4px 14px", *content) + Markup("</details>")


def frame(*content: object) -> Markup:
    start = f'<div class="nbf-card {NOT_MATHS}" style="{FRAME};{TEXT}">'
    return Markup(f"{start}{NOTHING.join(content)}</div>")  # type: ignore[arg-type]
