"""The colours and inline styles of every view, and how numbers, dates and calls are written.

An untrusted notebook loses `<style>`, SVG and `var()`, so every style is inline. Text keeps the theme's
colour, fills are translucent grey, and accents are mid-tones, which read on light and dark alike.
"""

import json
import time
from typing import NamedTuple

from nbfallback.text import LONGEST_JSON, clip, one_line, printable

GREEN = "#2c9a5b"
RED = "#dc524c"
AMBER = "#c4820e"
BLUE = "#3d84e0"
VIOLET = "#8f6fdc"
GREY = "#8a8a8a"

LINE = "1px solid rgba(127,127,127,0.28)"
FILL = "rgba(127,127,127,0.09)"
TRACK = "rgba(127,127,127,0.18)"
MONO = "font-family:ui-monospace,Menlo,Consolas,monospace"
MUTED = "opacity:0.7"
SMALL = "font-size:12px;line-height:1.5"
PRE = f"{MONO};{SMALL};margin:0;padding:0;background:transparent;white-space:pre-wrap;word-break:normal"
FRAME = f"border:{LINE};border-radius:8px;max-width:900px;margin:2px 0;overflow:hidden"
TEXT = "font-size:14px;line-height:1.55;text-align:left;overflow-wrap:break-word"
CUT = "white-space:nowrap;overflow:hidden;text-overflow:ellipsis"
SUMMARY = f"cursor:pointer;display:list-item;padding:2px 0;{CUT}"
NOT_MATHS = "tex2jax_ignore mathjax_ignore"
"""The classes that keep MathJax from reading two prices as a formula."""

LONGEST_TEXT = 200_000
"""How many characters of an answer or a prompt are shown."""
_NAME_END = 100


class Mark(NamedTuple):
    """A status or a badge. Its symbol and label say as much as its colour does."""

    symbol: str
    label: str
    colour: str


def tint(colour: str, alpha: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{alpha})"


def excerpt(text: str, limit: int) -> str:
    """Printable text of bounded length, which says how much is missing."""
    return printable(clip(text, limit, say_rest=True))


def model_name(spec: str) -> str:
    """A very long one loses its middle, because names that start alike differ at the end."""
    if len(spec) > 2 * _NAME_END:
        spec = f"{spec[:_NAME_END]}…{spec[-_NAME_END:]}"
    return one_line(spec, 2 * _NAME_END + 1)


def duration(seconds: float) -> str:
    if seconds < 0.001:
        return "<1 ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} min"


def money(dollars: float | None) -> str:
    if dollars is None:
        return "cost unknown"
    if 0 < dollars < 0.0001:
        return "under $0.0001"
    return f"${dollars:.4f}" if 0 < dollars < 1 else f"${dollars:,.2f}"


def date(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))


def pretty(text: str) -> str:
    """JSON indented, and anything else as it is."""
    if len(text) >= LONGEST_JSON:
        return text
    try:
        return json.dumps(json.loads(text), indent=2, ensure_ascii=False)
    except (ValueError, RecursionError):
        return text
