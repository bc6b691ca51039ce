"""Loads the Jinja templates, which hold all of the HTML. A template is a set of macros that escape their arguments.

Each line break in a template is dropped with the indentation after it, because whitespace shows in a `<pre>` or
a note. So a space at the end of a line is written `{{ " " }}`, and a Jinja tag or comment must fit on one line.
The constants of `style` are global variables, and the functions in `_FILTERS` are filters.
"""

import re
from contextlib import suppress
from functools import cache, lru_cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from nbfallback.output import unfenced
from nbfallback.render import style
from nbfallback.render.highlight import highlight
from nbfallback.render.markdown import markdown
from nbfallback.text import one_line, plural, printable, signature

if TYPE_CHECKING:
    from jinja2 import BytecodeCache, Environment

CARD = "render/card.html"
CELL = "render/cell.html"
PANEL = "render/panel.html"

_FILTERS = {
    "date": style.date,
    "duration": style.duration,
    "excerpt": style.excerpt,
    "model_name": style.model_name,
    "money": style.money,
    "pretty": style.pretty,
    "signature": signature,
    "tint": style.tint,
    "one_line": one_line,
    "plural": plural,
    "printable": printable,
    "unfenced": unfenced,
    "thousands": "{:,}".format,
    "highlighted": lambda code, language: Markup(highlight(code, language)),
    "markdown": markdown,
    # Rendering a long answer is nearly all that its replay costs.
    "cached_markdown": lru_cache(maxsize=32)(markdown),
}


@cache
def macros(template: str) -> Any:
    """A template's macros, as functions that return `Markup`. `template` is a path inside the package."""
    return _environment().get_template(template).module


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, FunctionLoader, StrictUndefined

    environment = Environment(
        loader=FunctionLoader(_source), autoescape=True, undefined=StrictUndefined, bytecode_cache=_bytecode_cache()
    )
    environment.filters.update(_FILTERS)
    environment.globals.update({name: value for name, value in vars(style).items() if name.isupper()})
    return environment


def _source(template: str) -> str:
    """Line breaks become comments, so that an error still names the right line."""
    text = files("nbfallback").joinpath(template).read_text("utf-8")
    return re.sub(r"\n\s*", r"{#\g<0>#}", text)


def _bytecode_cache() -> "BytecodeCache | None":
    """Compiling takes far longer than a replay, so kernels share the result, in the user's own temporary folder."""
    from jinja2 import FileSystemBytecodeCache
    from jinja2.bccache import Bucket

    class OptionalCache(FileSystemBytecodeCache):
        def dump_bytecode(self, bucket: Bucket) -> None:
            with suppress(OSError):  # a full disk must not cost the user a card
                super().dump_bytecode(bucket)

    try:
        return OptionalCache(pattern="nbfallback-%s.cache")
    except (OSError, RuntimeError):  # there is no temporary folder that is safe to use
        return None
