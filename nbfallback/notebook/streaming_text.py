"""An answer while it arrives. A block that is complete is sent once, and only the tail is sent again."""

from nbfallback.notebook.styles import style_sheet
from nbfallback.notebook.widgets import Widget, close, column, html, make
from nbfallback.render.markdown import markdown, split_settled
from nbfallback.render.templates import CARD, macros

LONGEST_TAIL = 2000
MOST_FORMULAS_IN_TAIL = 5
MOST_BLOCKS = 200


class StreamingText:
    def __init__(self, as_markdown: bool) -> None:
        self._as_markdown = as_markdown
        self._pieces: list[str] | None = None
        self._taken = 0
        self._tail = ""
        self._blocks = column(self._new_block(""), classes="text")
        self.root = column(html(style_sheet("streaming_text.css"), "off"), self._blocks)

    def draw(self, pieces: list[str]) -> None:
        """`pieces` is the same list for as long as the text only grows."""
        blocks, dropped = list(self._blocks.children), []
        if pieces is not self._pieces:
            self._pieces, self._taken, self._tail = pieces, 0, ""
            blocks, dropped = blocks[-1:], blocks[:-1]
            blocks[0].remove_class("nbf-continues")
        elif len(pieces) == self._taken:
            return
        fresh = pieces[self._taken :]
        self._taken += len(fresh)
        self._tail += "".join(fresh)
        shown, last = self._tail, blocks[-1]
        is_long = len(self._tail) > LONGEST_TAIL
        # The page typesets all of the tail's formulas at each change, so those are settled sooner.
        is_costly = last.value.count("mathjax_process") > MOST_FORMULAS_IN_TAIL
        if (is_long or is_costly) and (split := split_settled(self._tail, within_block=is_long)).settled:
            # The tail's widget becomes the block, so that no text is ever on the page twice or not at all.
            shown, self._tail = split.settled, split.rest
            blocks.append(self._new_block(split.rest, "continues" if split.continues_block else ""))
        last.value = self._render(shown)
        self._blocks.children = blocks[-MOST_BLOCKS:]
        for block in dropped + blocks[:-MOST_BLOCKS]:
            close(block)

    def _new_block(self, text: str, classes: str = "") -> Widget:
        return make("HTMLMath" if self._as_markdown else "HTML", f"html {classes}", value=self._render(text))

    def _render(self, text: str) -> str:
        if not text:
            return ""
        return str(markdown(text) if self._as_markdown else macros(CARD).verbatim(text))
