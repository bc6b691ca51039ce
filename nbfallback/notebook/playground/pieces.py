"""The HTML that the board still builds in Python. It goes once the board has a template of its own."""

from markupsafe import Markup


def div(style: str, *content: object) -> Markup:
    return Markup('<div style="{}">{}</div>').format(style, Markup().join(content))  # type: ignore[arg-type]


def span(style: str, *content: object) -> Markup:
    return Markup('<span style="{}">{}</span>').format(style, Markup().join(content))  # type: ignore[arg-type]


def line(style: str, *pieces: object) -> Markup:
    return div(style, Markup(" ").join(pieces))  # type: ignore[arg-type]
