"""The card while its run is under way. Each `paint` sends only what changed, in bounded size."""

import time
from collections.abc import Callable
from typing import Any

from markupsafe import Markup

from nbfallback.notebook.feed import Activity, Feed
from nbfallback.notebook.widgets import box, button, close, html, panel
from nbfallback.render import style
from nbfallback.render.conversation import tool_call
from nbfallback.render.facts import SIMULATED, Mark
from nbfallback.render.html import footer, header
from nbfallback.render.markdown import markdown, settled_length
from nbfallback.render.timeline import timeline

SLOW_SECONDS = 0.25
"""Between paints of what only ticks: the bars, the clock and the folds."""
MOST_CALLS = 8
LONGEST_REASONING = 1500


class LiveView:
    def __init__(self, feed: Feed, on_stop: Callable[[], object] | None = None, as_markdown: bool = True) -> None:
        self._feed = feed
        self._head, self._foot, self._log = html("", "nbf-head"), html(), html("", "nbf-folded")
        self._thinking, self._reasoning = html("", "nbf-fold"), html("", "nbf-folded")
        self._calls, self._text = box(), _Text(as_markdown)
        self._shown_calls: dict[tuple[int, int], tuple[Activity, Any]] = {}
        self._changes, self._ticked = -1, 0.0
        self.widget = panel(
            self._head,
            box(self._calls, self._thinking, self._reasoning, classes=("nbf-work",)),
            self._text.widget,
            self._foot,
            box(html(_fold("Events"), "nbf-fold"), self._log, classes=("nbf-events",)),
            *([button("Stop", on_stop)] if on_stop else []),
            classes=("nbf-live",),
        )

    def paint(self) -> None:
        feed = self._feed
        self._text.paint(feed.text)
        if feed.changes == self._changes and time.monotonic() < self._ticked + SLOW_SECONDS:
            return
        self._changes, self._ticked = feed.changes, time.monotonic()
        bars, (verb, rest) = feed.bars(), feed.doing()
        marks = [SIMULATED] * any(bar.attempt.simulated for bar in bars[-1:])
        self._head.value = header(Mark("●", verb, style.BLUE), style.one_line(rest, 120), marks) + timeline(bars)
        self._paint_calls()
        thought = "".join(feed.reasoning[-LONGEST_REASONING:])
        thought = thought if len(thought) < LONGEST_REASONING else f"…{thought[-LONGEST_REASONING:]}"
        self._thinking.value = _fold("Reasoning") if thought else ""
        self._reasoning.value = style.div(f"{style.SMALL};{style.MUTED};white-space:pre-wrap", style.printable(thought))
        self._foot.value = footer([f"{time.time() - feed.began:.0f} s", "live"], feed.run_id)
        recent = "\n".join(str(feed.log).split("\n")[-20:])
        self._log.value = Markup(f'<pre style="{style.PRE}">{{}}</pre>').format(recent)

    def _paint_calls(self) -> None:
        """A widget each, so that a call which the reader has opened stays open."""
        before, self._shown_calls = self._shown_calls, {}
        for key, call in sorted(self._feed.calls.copy().items())[-MOST_CALLS:]:
            shown, widget = before.pop(key, None) or (None, html())
            if call is not shown:
                widget.value = tool_call(*call)
            self._shown_calls[key] = call, widget
        self._calls.children = [widget for _, widget in self._shown_calls.values()]
        for _, widget in before.values():
            close(widget)

    def close(self) -> None:
        close(self.widget)


def _fold(title: str) -> Markup:
    summary = style.span(style.MUTED, title)
    return Markup(f'<details style="{style.SMALL}"><summary style="{style.SUMMARY}">{summary}</summary></details>')


class _Text:
    """Streaming text. Blocks that are complete are sent once, and only the tail is sent again."""

    LONGEST_TAIL = 2000
    MOST_BLOCKS = 100

    def __init__(self, as_markdown: bool) -> None:
        self._as_markdown = as_markdown
        self._pieces: list[str] | None = None
        self._taken, self._tail = 0, ""
        self.widget = box(html(), classes=("nbf-text",))

    def paint(self, pieces: list[str]) -> None:
        blocks, dropped = list(self.widget.children), []
        if pieces is not self._pieces:
            self._pieces, self._taken, self._tail = pieces, 0, ""
            blocks, dropped = blocks[-1:], blocks[:-1]
        elif len(pieces) == self._taken:
            return
        fresh = pieces[self._taken :]
        self._taken += len(fresh)
        self._tail += "".join(fresh)
        if len(self._tail) > self.LONGEST_TAIL:
            length, reopening = settled_length(self._tail)
            # The tail's widget becomes the block, so that no text is ever on the page twice or not at all.
            settled, self._tail = self._tail[:length], reopening + self._tail[length:]
            blocks.append(html(self._render(self._tail)))
            blocks[-2].value = self._render(settled)
        else:
            blocks[-1].value = self._render(self._tail)
        self.widget.children = blocks[-self.MOST_BLOCKS :]
        for block in dropped + blocks[: -self.MOST_BLOCKS]:
            close(block)

    def _render(self, text: str) -> str:
        if self._as_markdown or not text:
            return markdown(text) if text else ""
        return style.div("margin:8px 0;white-space:pre-wrap", style.clip(text, 200_000))
