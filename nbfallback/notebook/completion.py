"""Tab completion on the first line of the magics."""

import re
from typing import TYPE_CHECKING, Any

from IPython.core.completer import SimpleCompletion, context_matcher

if TYPE_CHECKING:
    from nbfallback.notebook.magics import AgentMagics

_LINE = re.compile(r"\s*(%%agent|%agent|%journal) ([^\n]*)")


def matcher(magics: "AgentMagics") -> Any:
    def complete(context: Any) -> Any:
        found = _LINE.fullmatch(context.text_until_cursor)
        if not found:
            return {"completions": []}
        from nbfallback.notebook.suggestions import suggest

        *before, word = re.split(r"\s+", found[2])
        fragment = word.rpartition(",")[2]
        offered = suggest(magics, found[1], before, fragment)
        if offered is None:
            return {"completions": []}  # such as a path, which IPython knows best
        completions = [SimpleCompletion(text, type=kind) for text, kind in offered.items() if text.startswith(fragment)]
        return {"completions": completions, "suppress": True, "matched_fragment": fragment}

    return context_matcher(identifier="nbfallback")(complete)
