"""The widgets' style sheets."""

from functools import cache
from importlib.resources import files

from nbfallback.render.templates import CARD, macros


@cache
def style_sheet(name: str) -> str:
    """A CSS file of this package, as a `<style>` element."""
    return str(macros(CARD).style_sheet(files(__package__).joinpath(name).read_text("utf-8")))
