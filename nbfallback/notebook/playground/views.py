"""The board's panes as HTML, and its snapshot. Callers hold the stage's lock, except for `snapshot`."""

import time

from markupsafe import Markup
from msgspec.structs import replace

from nbfallback.messages import Attempt
from nbfallback.notebook.inspector.views import Html, record_table
from nbfallback.notebook.playground.pieces import div, line, span
from nbfallback.notebook.playground.scenario import CANDIDATES, HEALTH, PROMPT, spec_of
from nbfallback.notebook.playground.stage import Stage
from nbfallback.notebook.playground.story import LESSONS, Beat, Story, Worker
from nbfallback.render import Bundle, style
from nbfallback.render.style import LINE, MONO, MUTED, SMALL
from nbfallback.render.templates import CARD, PANEL, macros
from nbfallback.render.view import RUNNING, timeline
from nbfallback.runner.state import Step
from nbfallback.text import plural

MOST_BEATS = 100
_TONES = {"plain": ("·", style.GREY), "good": ("✓", style.GREEN), "bad": ("✕", style.RED), "key": ("◆", style.AMBER)}
_WORKERS = {
    "starting": ("○", style.GREY),
    "working": ("●", style.BLUE),
    "held": ("‖", style.BLUE),
    "done": ("✓", style.GREEN),
    "refused": ("⊘", style.AMBER),
    "failed": ("✕", style.RED),
    "killed": ("✕", style.RED),
}


def title() -> Html:
    return macros(PANEL).title("Outage board", "simulated models, real workers, a real journal")


def hint(stage: Stage) -> Html:
    box = f"padding:9px 14px;background:{style.tint(style.BLUE, 0.1)};border-bottom:{LINE};font-size:13px"
    return div(box, span("font-weight:600;margin-right:10px", "Try next"), stage.hint)


def lessons(story: Story) -> Html:
    def item(lesson: str, words: str) -> Html:
        seen = lesson in story.seen
        mark = macros(CARD).glyph("✓", style.GREEN) if seen else macros(CARD).glyph("○", style.GREY)
        return div("flex:1 1 30%;min-width:210px", mark, span("" if seen else MUTED, words))

    items = div(
        f"display:flex;flex-wrap:wrap;gap:2px 12px;{SMALL};padding:2px 14px 10px", *map(item, LESSONS, LESSONS.values())
    )
    return macros(PANEL).heading("Seen so far", f"{len(story.seen)} of {len(LESSONS)}") + items


def name(story: Story, candidate: str) -> Html:
    symbol, colour = ("✕", style.RED) if candidate in story.broken else ("✓", style.GREEN)
    return div("font-size:13px;white-space:nowrap", macros(CARD).glyph(symbol, colour), span(MONO, spec_of(candidate)))


def traffic(stage: Stage, candidate: str) -> Html:
    story, spec = stage.story, spec_of(candidate)
    marks = [macros(CARD).badge("◆", "pinned", style.AMBER)] * (story.pin == spec)
    if story.owner and story.owner.asking == spec:
        marks.insert(0, macros(CARD).badge("●", "streaming" if story.owner.text else "silent", style.BLUE))
    count = span(f"{MUTED};min-width:72px;text-align:right", plural(stage.requests[candidate], "request"))
    return line(
        f"display:flex;justify-content:flex-end;align-items:center;gap:6px;height:22px;{SMALL};white-space:nowrap",
        *marks,
        count,
    )


def workers(story: Story) -> Html:
    def chip(worker: Worker) -> Html:
        symbol, colour = _WORKERS[worker.state]
        return macros(CARD).badge(symbol, f"{worker.name} {worker.state}", colour)

    return div("display:flex;flex-wrap:wrap;justify-content:flex-end;gap:4px 6px", *map(chip, story.workers[-4:]))


def speech(story: Story) -> Html:
    worker = story.last_owner
    said = worker.text if worker else ""
    lost = bool(worker and said and worker.state in ("failed", "killed") and not worker.is_recorded)
    label = "Lost" if lost else "Agent"
    text = span(f"{MUTED};text-decoration:line-through" if lost else "", said) if said else span(MUTED, "…")

    def turn(who: str, words: object, height: int) -> Html:
        role = div(f"flex:0 0 80px;{SMALL};{MUTED};font-weight:600;padding-top:1px", who)
        return div(
            "display:flex;padding:2px 14px;font-size:13px", role, div(f"flex:1 1 0%;min-height:{height}px", words)
        )

    return div(f"padding:8px 0 4px;border-bottom:{LINE}", turn("Customer", PROMPT, 0), turn(label, text, 41))


def bars(stage: Stage) -> Html:
    """The attempts that are in the journal, and then the one under way."""
    run, story = stage.recorded, stage.story
    steps = [Step(step.number, [_untold(each) for each in step.attempts]) for step in run.steps] if run else []
    if (owner := story.owner) and owner.asking:
        seconds = time.time() - stage.asked_at
        attempt = Attempt(owner.asking, RUNNING, stage.asked_at, seconds, stage.first_output)
        steps += [Step(owner.step)] * (len(steps) < owner.step)
        steps[-1].attempts.append(attempt)
    drawn = macros(CARD).timeline(timeline(steps, story.pin))
    waiting = div(f"border-bottom:{LINE}", macros(PANEL).remark("Each try of each model gets a bar here."))
    return macros(PANEL).heading("Timeline", macros(PANEL).code(story.run_id or "")) + (drawn or waiting)


def _untold(attempt: Attempt) -> Attempt:
    """Without its error's text, which the events put more plainly."""
    return replace(attempt, error=None)


def _latest_in_view(content: Html, height: int) -> Html:
    """A reversed column starts scrolled to its end, with no script."""
    scroller = f"display:flex;flex-direction:column-reverse;height:{height}px;overflow:auto"
    return div(scroller, div("flex:1 0 auto", content))


def _beat(beat: Beat) -> Html:
    fill = f"background:{style.tint(style.AMBER, 0.13)}" if beat.tone == "key" else ""
    said = span("flex:1 1 0%", span("font-weight:600", beat.who), " ", beat.text)
    return line(f"display:flex;padding:3px 14px;{SMALL};{fill}", macros(CARD).glyph(*_TONES[beat.tone]), said)


def events(story: Story, live: bool = True) -> Html:
    beats = [_beat(beat) for beat in story.beats[-MOST_BEATS:]] or [macros(PANEL).remark("Nothing has happened yet.")]
    listed = div("padding:2px 0 8px", *beats)
    return div("padding-bottom:4px", macros(PANEL).heading("Events")) + (
        _latest_in_view(listed, height=296) if live else listed
    )


def journal(stage: Stage, live: bool = True) -> Html:
    state = stage.recorded.state if stage.recorded else None
    table = macros(PANEL).remark("No records yet.")
    if state:
        table = macros(PANEL).record_table(record_table(state.records, with_bodies=False))
    count = plural(len(state.records), "record") if state else ""
    top = macros(PANEL).heading("Journal", count) + macros(PANEL).pin_and_claim(
        state.pin if state else None, stage.holder
    )
    return top + (_latest_in_view(table, height=236) if live else table)


def snapshot(stage: Stage) -> Bundle:
    with stage.changed:
        stage.read_journal()
        story = stage.story
        rows = (
            div(
                "display:flex;flex-wrap:wrap;align-items:center;gap:0 14px;padding:2px 14px",
                div("flex:0 0 130px", name(story, each)),
                div(f"flex:1 1 110px;{SMALL}", HEALTH[story.health[each]]),
                traffic(stage, each),
            )
            for each in CANDIDATES
        )
        panes = macros(PANEL).side_by_side(
            events(story, live=False), journal(stage, live=False), "1 1 380px", "1 1 380px"
        )
        weather = div(f"padding:6px 0;border-bottom:{LINE}", *rows)
        details = [div(f"border-bottom:{LINE}", panes), bars(stage)] if story.runs else []
        page = macros(PANEL).snapshot(title(), caller=lambda: Markup().join([weather, *details, lessons(story)]))
        return {"text/plain": plain(stage), "text/html": str(page)}


def plain(stage: Stage) -> str:
    story = stage.story
    lines = ["Outage board"]
    for each in CANDIDATES:
        pinned = ", pinned" * (story.pin == spec_of(each))
        asked = plural(stage.requests[each], "request")
        lines.append(f"  {spec_of(each):12} {HEALTH[story.health[each]]}, {asked}{pinned}")
    lines += [f"{_TONES[beat.tone][0]} {beat.who} {beat.text}" for beat in story.beats[-MOST_BEATS:]]
    return "\n".join([*lines, f"Seen: {'; '.join(stage.lessons) or 'nothing yet'}."])
