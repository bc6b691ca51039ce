"""An answer while it arrives."""

from nbfallback.notebook.widgets import close, column, html
from nbfallback.render.markdown import markdown, settled_length
from nbfallback.render.templates import CARD, macros


class StreamingText:
    """Text that grows. A block that is complete is sent once, and only the tail is sent again."""

    LONGEST_TAIL = 2000
    MOST_BLOCKS = 100

    def __init__(self, as_markdown: bool) -> None:
        self._as_markdown = as_markdown
        self._pieces: list[str] | None = None
        self._taken = 0
        self._tail = ""
        self.root = column(html(), classes="text")

    def draw(self, pieces: list[str]) -> None:
        blocks, dropped = list(self.root.children), []
        if pieces is not self._pieces:
            self._pieces, self._taken, self._tail = pieces, 0, ""
            blocks, dropped = blocks[-1:], blocks[:-1]
        elif len(pieces) == self._taken:
            return
        fresh = pieces[self._taken :]
        self._taken += len(fresh)
        self._tail += "".join(fresh)
        if len(self._tail) > self.LONGEST_TAIL:
            length, open_fence = settled_length(self._tail)
            # The tail's widget becomes the block, so that no text is ever on the page twice or not at all.
            settled, self._tail = self._tail[:length], open_fence + self._tail[length:]
            blocks.append(html(self._render(self._tail)))
            blocks[-2].value = self._render(settled)
        else:
            blocks[-1].value = self._render(self._tail)
        self.root.children = blocks[-self.MOST_BLOCKS :]
        for block in dropped + blocks[: -self.MOST_BLOCKS]:
            close(block)

    def _render(self, text: str) -> str:
        if not text:
            return ""
        return str(markdown(text) if self._as_markdown else macros(CARD).verbatim(text))
