"""Two runs side by side, with the words that differ marked. A long passage loses its middle, and never its ends."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby, takewhile
from typing import NamedTuple

from nbfallback.runner.transcript import diff_table
from nbfallback.runner.view import RunView
from nbfallback.text import plural, printable

MOST_PARTS = 80
MOST_PASSAGES = 120
LONGEST_SHARED = 240
LONGEST_DIFFERENT = 2000
_MOST_MATCHED = 1000
"""Matching takes quadratic time, so a longer stretch of sentences or words is marked as one difference."""
_SENTENCE = re.compile(r"[^.!?\n]*[.!?\n]+|[^.!?\n]+")
_WORD = re.compile(r"\w+ ?|\s+|.")


class Passage(NamedTuple):
    text: str
    differs: bool


class ComparedPart(NamedTuple):
    label: str
    is_same: bool
    ours: Sequence[Passage]
    theirs: Sequence[Passage]


class Comparison(NamedTuple):
    verdict: str
    run_ids: tuple[str, str]
    parts: Sequence[ComparedPart]


class _Stretch(NamedTuple):
    ours: str
    theirs: str

    @property
    def differs(self) -> bool:
        return self.ours != self.theirs


def compare(run: RunView, other: RunView) -> Comparison:
    parts = list(diff_table(run.recorder, other.recorder).itertuples(index=False, name=None))
    differing = [part for part in parts if not part[-1]]
    shown = parts if len(parts) <= MOST_PARTS else differing[-MOST_PARTS:]
    verdict = f"{len(differing):,} of {plural(len(parts), 'part')} {'differs' if len(differing) == 1 else 'differ'}."
    if len(shown) < len(parts):
        verdict += f" {len(parts) - len(shown):,} are not shown."
    rows = [
        ComparedPart(_label(step, role, kind), is_same, *_passages(ours, theirs))
        for step, role, kind, ours, theirs, is_same in shown
    ]
    return Comparison(verdict, (run.id, other.id), rows)


def _label(step: int, role: str, kind: str) -> str:
    what = kind.replace("_", " ") if kind != "text" else {"user": "prompt", "assistant": "text"}.get(role, role)
    if step < 0:
        return f"{plural(-step, 'turn')} back · {what}"
    return f"{step} · {what}" if step else what


def _passages(ours: object, theirs: object) -> tuple[list[Passage], list[Passage]]:
    """A side that lacks the part has no text."""
    whole = _Stretch(ours if isinstance(ours, str) else "", theirs if isinstance(theirs, str) else "")
    words = [each for sentences in _align(whole, _SENTENCE) for each in _align(sentences, _WORD)]
    stretches = [_joined(list(group)) for _, group in groupby(words, lambda each: each.differs)]
    if len(stretches) > MOST_PASSAGES:
        ends = MOST_PASSAGES // 2
        stretches[ends:-ends] = [_joined(stretches[ends:-ends])]
    left = [_passage(each.ours, each.differs) for each in stretches if each.ours]
    right = [_passage(each.theirs, each.differs) for each in stretches if each.theirs]
    return left, right


def _align(stretch: _Stretch, unit: re.Pattern[str]) -> Iterator[_Stretch]:
    """Divide a stretch where its two sides begin or cease to differ."""
    if not stretch.differs:
        yield stretch
        return
    ours, theirs = unit.findall(stretch.ours), unit.findall(stretch.theirs)
    start = _shared_length(ours, theirs)
    end = _shared_length(ours[start:][::-1], theirs[start:][::-1])
    opening, ending = "".join(ours[:start]), "".join(ours[len(ours) - end :])
    ours, theirs = ours[start : len(ours) - end], theirs[start : len(theirs) - end]
    yield _Stretch(opening, opening)
    if max(len(ours), len(theirs)) > _MOST_MATCHED:
        yield _Stretch("".join(ours), "".join(theirs))
    else:
        for _, our_start, our_end, their_start, their_end in SequenceMatcher(None, ours, theirs).get_opcodes():
            yield _Stretch("".join(ours[our_start:our_end]), "".join(theirs[their_start:their_end]))
    yield _Stretch(ending, ending)


def _shared_length(ours: list[str], theirs: list[str]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False)))


def _joined(stretches: list[_Stretch]) -> _Stretch:
    return _Stretch("".join(each.ours for each in stretches), "".join(each.theirs for each in stretches))


def _passage(text: str, differs: bool) -> Passage:
    limit = LONGEST_DIFFERENT if differs else LONGEST_SHARED
    if len(text) > limit + 40:
        text = f"{text[: limit // 2]} [… {len(text) - limit:,} characters …] {text[-limit // 2 :]}"
    return Passage(printable(text), differs)
