"""Small pieces of HTML for panels and their snapshots. As on the card, styles are inline and text is escaped."""

from collections.abc import Iterable, Sequence

from markupsafe import Markup, escape

from nbfallback.render import style
from nbfallback.render.style import FILL, LINE, MONO, MUTED, NOTHING, SMALL, div, span

Bundle = dict[str, str]
CUT = "white-space:nowrap;overflow:hidden;text-overflow:ellipsis"
_CELL = f"padding:3px 14px 3px 0;text-align:left;vertical-align:top;border:0;border-bottom:{LINE};max-width:none"


def line(css: str, *pieces: object) -> Markup:
    """Spans with spaces between them, which still read as one line where styles are stripped, as on GitHub."""
    return div(css, Markup(" ").join(map(escape, pieces)))


def heading(text: str, aside: object = "") -> Markup:
    """A section's title, and on its right a remark such as the call that gives its table."""
    css = f"display:flex;flex-wrap:wrap;justify-content:space-between;gap:0 12px;padding:10px 14px 2px;{SMALL}"
    return line(css, span("font-weight:600", text), span(f"{MUTED};min-width:0;{CUT}", aside))


def code(text: str) -> Markup:
    return span(f"{MONO};font-size:11.5px", text)


def remark(*content: object) -> Markup:
    return div(f"{SMALL};{MUTED};padding:8px 14px", *content)


def title(name: str, detail: object) -> Markup:
    return line(f"font-size:13px;{CUT}", span("font-weight:600;margin-right:6px", name), span(MUTED, detail))


def table(columns: Sequence[tuple[str, str]], rows: Iterable[tuple[str | None, Sequence[object]]]) -> Markup:
    """`columns` are titles and widths. Each row has a colour to stand out in, or None, and its cells."""
    head = (_tag("th", f"{_CELL};{MUTED};font-weight:600;width:{width}", name) for name, width in columns)
    body = (
        _tag(
            "tr",
            f"background:{style.tint(colour, 0.13) if colour else 'transparent'}",
            *(_tag("td", _CELL, cell) for cell in cells),
        )
        for colour, cells in rows
    )
    shape = f"width:100%;min-width:380px;table-layout:fixed;border-collapse:collapse;margin:0;{SMALL}"
    grid = _tag("table", shape, _tag("tr", "background:transparent", *head), *body)
    return div("padding:2px 14px 10px;overflow-x:auto", grid)


def _tag(name: str, css: str, *content: object) -> Markup:
    return Markup(f'<{name} style="{css}">{NOTHING.join(content)}</{name}>')  # type: ignore[arg-type]


def side_by_side(left: Markup, right: Markup, grow: tuple[int, int], basis: tuple[int, int]) -> Markup:
    """Two columns that become one where there is no room, with no style sheet."""
    edges = f"border-right:{LINE};border-bottom:{LINE};min-width:0"
    sides = (div(f"flex:{g} 1 {b}px;{edges}", side) for side, g, b in zip((left, right), grow, basis, strict=True))
    return div("display:flex;flex-wrap:wrap;margin:0 -1px -1px 0", *sides)


def snapshot(name: Markup, *content: Markup) -> Markup:
    top = f"display:flex;align-items:center;gap:12px;padding:8px 14px;background:{FILL};border-bottom:{LINE}"
    head = div(top, div("flex:1 1 0%;min-width:0", name), style.badge("■", "Snapshot", style.GREY))
    shape = f"{style.FRAME};{style.TEXT};max-width:1180px"
    return Markup(f'<div class="{style.NOT_MATHS}" style="{shape}">{head}{NOTHING.join(content)}</div>')
