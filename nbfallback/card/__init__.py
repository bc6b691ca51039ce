"""A run as static output. It needs no kernel, widget or trust, and all text from outside stays text."""

from nbfallback.card.facts import Extras
from nbfallback.card.html import card
from nbfallback.card.plain import as_markdown, plain
from nbfallback.runner.view import RunView

__all__ = ["Extras", "mimebundle"]


def mimebundle(run: RunView, extras: Extras | None = None) -> dict[str, str]:
    extras = extras or Extras()
    return {
        "text/plain": plain(run, extras),
        "text/markdown": as_markdown(run, extras),
        "text/html": str(card(run, extras)),
    }
