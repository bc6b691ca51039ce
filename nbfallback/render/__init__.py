"""A run as static output. It needs no kernel, widget or trust, and all text from outside stays text."""

from nbfallback.render import style
from nbfallback.render.facts import STATUSES, Extras
from nbfallback.render.html import card, header
from nbfallback.render.plain import as_markdown, plain
from nbfallback.runner.view import RunView

__all__ = ["Extras", "mimebundle", "notice"]


def mimebundle(run: RunView, extras: Extras | None = None) -> dict[str, str]:
    extras = extras or Extras()
    return {
        "text/plain": plain(run, extras),
        "text/markdown": as_markdown(run, extras),
        "text/html": str(card(run, extras)),
    }


def notice(status: str, text: str) -> dict[str, str]:
    """In place of a card, where there is no run to show."""
    mark, text = STATUSES[status], style.clip(text, 2000)
    html = style.frame(header(mark, ""), style.callout(mark.colour, text))
    return {"text/plain": f"{mark.symbol} {mark.label}. {text}", "text/html": str(html)}
