"""The card as HTML."""

from collections.abc import Iterable
from functools import lru_cache

from markupsafe import Markup

from nbfallback.render import facts, style
from nbfallback.render.conversation import pretty, work
from nbfallback.render.facts import Extras, Mark
from nbfallback.render.markdown import LONGEST, markdown
from nbfallback.render.style import FILL, LINE, MONO, MUTED, NOTHING, SMALL, div, spaced, span
from nbfallback.render.timeline import lay_out, length, timeline
from nbfallback.runner.view import RunView

_LONGEST_ARGUMENTS = 50_000


def card(run: RunView, extras: Extras) -> Markup:
    state = run.state
    bars = lay_out(state.steps, state.pinned, run.earlier_attempts)
    text, partial = facts.body(run)
    source = "live" if extras.log else ""
    if run.replayed:
        source = style.varying(f"recorded {style.date(state.records[-1].at)}") + ", no request sent"
    log = Markup(f'<pre class="nbf-log" style="{style.PRE};max-height:280px;overflow:auto">{{}}</pre>')
    return style.frame(
        header(facts.STATUSES[run.status], facts.byline(run), facts.marks(run)),
        timeline(bars),
        work(state.steps),
        div(f"margin:10px 14px -4px;{SMALL};{MUTED}", "Partial text, not an answer:") if partial else NOTHING,
        answer(text, "json" if state.request.output and extras.format == "markdown" else extras.format),
        *(style.callout(note.colour, note.text) for note in facts.notes(run, extras)),
        waiting_calls(run, extras.variable),
        footer(
            [*facts.totals(run), style.varying(style.duration(length(bars))), source],
            run.id,
            style.fold(span(MUTED, "Events"), log.format(extras.log)) if extras.log else NOTHING,
        ),
    )


def header(status: Mark, byline: str, marks: Iterable[Mark] = ()) -> Markup:
    title = style.glyph(status.symbol, status.colour), span("font-weight:600", status.label), " ", byline
    row = "display:flex;flex-wrap:wrap;align-items:center;gap:4px 6px;padding:7px 14px;font-size:13px;line-height:20px"
    badges = span("display:flex;flex-wrap:wrap;gap:4px 6px", spaced(*(style.badge(*mark) for mark in marks)))
    return div(
        f"{row};background:{FILL};border-bottom:{LINE}", spaced(span("flex:1 1 auto;min-width:0", *title), badges)
    )


def footer(totals: Iterable[str], run_id: str, below: Markup = NOTHING) -> Markup:
    left = Markup(" · ").join(filter(None, totals))
    right = span("min-width:0", "run ", span(MONO, run_id)) if run_id else NOTHING
    row = div(
        f"display:flex;flex-wrap:wrap;justify-content:space-between;gap:0 16px;{MUTED}", spaced(span("", left), right)
    )
    return div(f"{SMALL};padding:6px 14px;border-top:{LINE}", row, below)


@lru_cache(maxsize=32)  # a long answer's Markdown is nearly all that its replay costs
def answer(text: str, format: str = "markdown") -> Markup:
    if not text.strip():
        return NOTHING
    if format == "text":
        shown = div("margin:8px 0;white-space:pre-wrap", style.clip(text, LONGEST))
    elif format == "json":
        from nbfallback.output import unfenced

        shown = div("margin:8px 0", style.code_block(pretty(unfenced(text)), LONGEST))
    else:
        shown = markdown(text)
    return Markup('<div class="nbf-answer" style="padding:3px 14px;overflow:auto">{}</div>').format(shown)


def waiting_calls(run: RunView, variable: str | None = None, advised: bool = True) -> Markup:
    questions = run.pending
    asked = [
        style.callout(
            style.AMBER,
            span(f"{MONO};font-weight:600", style.one_line(question.tool, 64)),
            f" {style.printable(question.situation)}.",
            style.code_block(pretty(question.arguments), _LONGEST_ARGUMENTS),
            span(f"{SMALL};{MUTED}", facts.advice(run, [question], variable)) if advised else NOTHING,
        )
        for question in questions[: facts.MOST_QUESTIONS]
    ]
    more = len(questions) - facts.MOST_QUESTIONS
    return NOTHING.join([*asked, *[style.callout(style.AMBER, f"{more:,} more calls are waiting.")] * (more > 0)])
