"""Static output, as MIME bundles. It needs no kernel, widget or trust, and all text from outside stays text.

`view` decides what is said about a run. The templates lay that out as HTML, and this module as plain text and
Markdown. In those two, times are in square brackets, where `notebooks/nbval.cfg` finds them.
"""

import re
import time
from collections.abc import Iterator, Sequence

from nbfallback.messages import Request
from nbfallback.render.conversation import request_view
from nbfallback.render.style import LONGEST_TEXT, Mark, date, duration, excerpt, model_name
from nbfallback.render.templates import CARD, CELL, macros
from nbfallback.render.timeline import Bar, Timeline
from nbfallback.render.view import CallView, CardView, Extras, as_of, card_view, is_settled, present_state
from nbfallback.runner.decisions import set_off
from nbfallback.runner.view import RunView
from nbfallback.text import one_line, signature

__all__ = ["Bundle", "Extras", "as_text", "dry_run", "mimebundle", "notice"]

Bundle = dict[str, str]

_PARTIAL = "Partial text, not an answer:"
_ACTIVE_MARKDOWN = re.compile(r"<[A-Za-z/!?]|!\[|\]\(|\]:|\$|\\[(\[]|\\begin")
"""What another renderer might run, load or typeset."""


def mimebundle(run: RunView, extras: Extras | None = None) -> Bundle:
    """A run's card. One that may not stay true is dated, since nothing may be left to update a saved copy."""
    run = RunView(run.recorder, run.config, run.info)
    card = card_view(run, extras)
    if not is_settled(run):
        now = time.time()
        card = card._replace(dateline=f"{as_of(now)} {present_state(card.run_id)}")
        if run.status == "running":
            card = card._replace(byline=f"{card.byline} · as of {date(now)}".strip())
    html = macros(CARD).run_card(card)
    return {"text/plain": as_text(card), "text/markdown": _as_markdown(card), "text/html": str(html)}


def notice(mark: Mark, text: str) -> Bundle:
    """A few words in place of a card."""
    text = excerpt(text, 2000)
    return {"text/plain": f"{mark.symbol} {mark.label}. {text}", "text/html": str(macros(CARD).notice(mark, text))}


def dry_run(
    request: Request, models: Sequence[str], notes: Sequence[str], estimate: Sequence[Sequence[str]] = ()
) -> Bundle:
    """A request that was not sent. `estimate` is a table of what its batch would cost, with the titles first."""
    view = request_view(request, models, notes)
    blocks = [f"{view.status.symbol} {view.status.label} {view.byline}"]
    blocks += [f"{title}:\n{excerpt(text, LONGEST_TEXT)}" for title, text in (*view.transcript, *view.schemas)]
    if estimate:
        widths = [max(map(len, column)) for column in zip(*estimate, strict=True)]
        blocks.append("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in estimate))
    blocks += [*view.notes, view.summary]
    return {"text/plain": "\n\n".join(blocks), "text/html": str(macros(CELL).dry_run(view, estimate))}


def as_text(card: CardView) -> str:
    text = excerpt(card.text, LONGEST_TEXT).strip("\n")
    if card.is_partial:
        text = f"{_PARTIAL}\n{text}"
    blocks = ["\n".join(_lines_above(card)), text, "\n".join(_lines_below(card))]
    return "\n\n".join(block for block in blocks if block)


def _as_markdown(card: CardView) -> str:
    blocks = [_fenced("\n".join([*_lines_above(card), *_lines_below(card)]))]
    if card.is_partial:
        blocks.append(_PARTIAL)
    if card.text:
        text = excerpt(card.text, LONGEST_TEXT)
        is_safe_markdown = card.format == "markdown" and not _ACTIVE_MARKDOWN.search(text)
        blocks.append(text if is_safe_markdown else _fenced(text))
    return "\n\n".join(blocks)


def _fenced(text: str) -> str:
    longest_run = max((len(ticks) for ticks in re.findall("`+", text)), default=0)
    fence = "`" * max(longest_run + 1, 3)
    return f"{fence}text\n{text}\n{fence}"


def _lines_above(card: CardView) -> Iterator[str]:
    title = f"{card.status.symbol} {card.status.label} {card.byline}".strip()
    yield " · ".join([title, *(badge.label.lower() for badge in card.badges)])
    yield from _timeline_lines(card.timeline)
    for step in card.steps:
        if isinstance(step, str):
            yield f"  {step}"
        else:
            yield from (f"  {call if isinstance(call, str) else _call_line(call)}" for call in step.calls)


def _timeline_lines(timeline: Timeline) -> Iterator[str]:
    longest_name = max((len(bar.attempt.model) for bar in timeline.bars if isinstance(bar, Bar)), default=0)
    for bar in timeline.bars:
        if isinstance(bar, str):
            yield f"  {bar}"
        else:
            model = model_name(bar.attempt.model).ljust(min(longest_name, 40))
            yield f"  {bar.mark.symbol} {model}  {bar.mark.label} [{duration(bar.attempt.seconds)}]"
            if bar.attempt.note in bar.remarks:
                yield f"    {one_line(bar.attempt.note or '', 240)}"


def _call_line(call: CallView) -> str:
    words = [call.mark.symbol, signature(call.name, call.arguments)]
    if call.mark.label:
        words.append(call.mark.label)
    if call.content:
        words.append(f"→ {one_line(call.content, 80)}")
    return " ".join(words)


def _lines_below(card: CardView) -> Iterator[str]:
    if card.sources:
        yield "Sources:"
        yield from (f"  {one_line(f'{each.title} {each.url}', 700)}" for each in card.sources)
    if card.sent:
        yield f"{card.sent.summary}."
    yield from (note.text for note in card.notes)
    for question in card.questions:
        if question.code is None:
            yield f"{question.tool}({excerpt(question.arguments, 4000)}) {question.situation}."
        else:
            yield f"{question.tool} {question.situation}:{set_off(question.code)}"
        if question.earlier:
            yield f"The earlier call was {question.earlier.name}({excerpt(question.earlier.arguments, 4000)})."
    if card.advice:
        yield card.advice
    totals = list(card.totals)
    if card.recorded_at is not None:
        totals.append("no request sent")
    yield " · ".join([*totals, f"run {card.run_id}"])
    if card.dateline:
        yield card.dateline
