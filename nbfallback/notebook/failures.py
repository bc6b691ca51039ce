"""An expected error fails its cell in a few lines, with no traceback. It is still raised, so Run All stops."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial


def shorten(error: BaseException, message: str) -> None:
    """Have IPython show this message in place of a traceback."""
    from nbfallback.render.style import clip

    lines = [f"\x1b[31m{type(error).__name__}\x1b[0m: {clip(message, 2000)}"]
    vars(error).setdefault("_render_traceback_", partial(list, lines))


def without_secrets(message: str) -> str:
    """A flag that names the wrong variable may bring a key or a database's URL into a message."""
    from nbfallback.providers.keys import redact_known

    return re.sub(r"(:/+[^\s:/@]*):\S*@", r"\1@", redact_known(message))


@contextmanager
def briefly() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        shorten(interrupt, str(interrupt) or "Stopped. Run the cell again to continue.")
        raise
    except Exception as error:
        from nbfallback.errors import NbfallbackError

        if isinstance(error, NbfallbackError):
            error.args = tuple(without_secrets(str(each)) for each in error.args)
            shorten(error, str(error))
        raise
