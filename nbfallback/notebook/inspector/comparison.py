"""Two runs side by side, with the words that differ marked."""

import re
from difflib import SequenceMatcher

from markupsafe import Markup

from nbfallback.notebook.inspector import parts
from nbfallback.render import style
from nbfallback.render.style import MUTED, NOTHING, div, span
from nbfallback.run import Run

MOST_ROWS = 80
LONGEST_CELL = 2000
_WORD = re.compile(r"\w+ ?|\s+|.")


def comparison(this: Run, other: Run) -> Markup:
    lines = list(this.diff(other).itertuples(index=False, name=None))
    differing = [line for line in lines if not line[-1]]
    shown = lines if len(lines) <= MOST_ROWS else differing[:MOST_ROWS]
    rows = [(None, _cells(*line)) for line in shown]
    verdict = f"{len(differing):,} of {style.count(len(lines), 'part')} differ{'s' * (len(differing) == 1)}."
    left_out = f" {len(lines) - len(shown):,} are not shown." * (len(shown) < len(lines))
    columns = [("Step", "110px"), (style.one_line(this.id, 40), "auto"), (style.one_line(other.id, 40), "auto")]
    return parts.heading(verdict + left_out, parts.code("run.diff(other)")) + parts.table(columns, rows)


def _cells(step: int, role: str, kind: str, ours: object, theirs: object, same: bool) -> list[Markup]:
    what = kind.replace("_", " ") if step else "system" if role == "system" else "prompt"
    mark = style.glyph("=", style.GREY) if same else style.glyph("≠", style.AMBER)
    texts = [style.clip(text, LONGEST_CELL) if isinstance(text, str) else "" for text in (ours, theirs)]
    sides = [span(MUTED, style.one_line(text, 200)) for text in texts] if same else _marked(*texts)
    label = span("white-space:nowrap", mark, span(MUTED, f"{step} · {what}" if step else what))
    return [label, *(div("white-space:pre-wrap", side or span(MUTED, "—")) for side in sides)]


def _marked(ours: str, theirs: str) -> list[Markup]:
    words = _WORD.findall(ours), _WORD.findall(theirs)
    sides = [NOTHING, NOTHING]
    for change, *bounds in SequenceMatcher(None, *words).get_opcodes():
        for side, colour in enumerate((style.BLUE, style.AMBER)):
            if text := "".join(words[side][slice(*bounds[2 * side : 2 * side + 2])]):
                marked = f"background:{style.tint(colour, 0.25)};border-radius:2px"
                sides[side] += text if change == "equal" else span(marked, text)
    return sides
