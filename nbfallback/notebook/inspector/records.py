"""A run's records as a table, under its pin and its claim."""

from collections.abc import Sequence

from markupsafe import Markup

from nbfallback.errors import describe
from nbfallback.notebook.inspector import parts
from nbfallback.render import style
from nbfallback.render.conversation import pretty, signature
from nbfallback.render.style import FILL, MONO, MUTED, NOTHING, SMALL, div, one_line, span
from nbfallback.runner.state import State
from nbfallback.store import records as stored
from nbfallback.store.queries import ClaimRow
from nbfallback.store.records import Entry, PinEntry, Record

MOST_RECORDS = 100
_PIN_REASONS = {"won": "it won", "repinned": "repinned", "inherited": "inherited"}


def says(entry: Entry) -> str:
    """A record in a few words."""
    match entry:
        case stored.RequestEntry():
            return entry.prompt.text
        case stored.OriginEntry():
            return f"{entry.reason} at step {entry.step}"
        case PinEntry():
            return f"pin: {entry.model}"
        case stored.AttemptEntry(_, attempt):
            return f"{attempt.model}: {describe(attempt.outcome, attempt.http_status)}"
        case stored.ResponseEntry():
            calls = [signature(call.name, call.arguments) for call in entry.message.tool_calls[:3]]
            return f"calls {', '.join(calls)}" if calls else entry.message.text
        case stored.RepairEntry():
            return entry.text
        case stored.IntentEntry():
            return f"{entry.name} begins ({entry.effect})"
        case stored.FaultEntry():
            return f"{entry.name} raised {entry.error}"
        case stored.QuestionEntry():
            return f"{entry.name} waits ({entry.reason})"
        case stored.DecisionEntry():
            return f"{entry.name}: {entry.decision}"
        case stored.ResultEntry():
            return f"{entry.name} → {entry.content}"


def up_to(state: State, step: int) -> list[Record]:
    """The records that were written before any later step began."""
    later = (at for at, record in enumerate(state.records) if getattr(record.entry, "step", 0) > step)
    return state.records[: next(later, None) if step < len(state.steps) else None]


def claim_in_words(holder: ClaimRow | None) -> tuple[str, str, Markup]:
    """A symbol, a colour and a phrase."""
    if holder is None or holder.pid is None:
        return "○", style.GREY, Markup("free")
    process = style.varying(f"process {holder.pid} on {one_line(holder.host or '', 60)}")
    if holder.alive:
        return "●", style.BLUE, "held by " + process
    return "✕", style.RED, "dead " + process


def pin_and_claim(state: State | None, holder: ClaimRow | None) -> Markup:
    pin = state.pin if state else None
    model = (
        span(MONO, one_line(pin.model, 80)) + span(MUTED, f" · {_PIN_REASONS[pin.reason]}")
        if pin
        else span(MUTED, "none yet")
    )
    symbol, colour, claim = claim_in_words(holder)
    epoch = f", epoch {holder.epoch}" if holder else ""
    box = f"flex:1 1 200px;min-width:0;padding:5px 10px;border-radius:6px;background:{FILL}"
    return div(
        f"display:flex;flex-wrap:wrap;gap:6px;padding:8px 14px 4px;{SMALL}",
        div(box, div(MUTED, "Pin, ", parts.code("cfg:model")), style.glyph("◆" if pin else "◇", style.AMBER), model),
        div(box, div(MUTED, "Claim", epoch), style.glyph(symbol, colour), claim),
    )


def record_table(records: Sequence[Record], bodies: bool = True) -> Markup:
    """The latest records, and every pin. With `bodies`, each opens to its JSON."""
    start = len(records) - MOST_RECORDS
    shown = [record for at, record in enumerate(records) if at >= start or isinstance(record.entry, PinEntry)]
    rows = [(style.AMBER if isinstance(each.entry, PinEntry) else None, _cells(each, bodies)) for each in shown]
    hidden = len(records) - len(shown)
    note = (
        parts.remark(f"{hidden:,} earlier records are left out. The step slider reaches them.") if hidden else NOTHING
    )
    return note + parts.table([("#", "30px"), ("Key", "170px"), ("Record", "auto")], rows)


def _cells(record: Record, bodies: bool) -> list[object]:
    words = "kept · " * record.inherited + one_line(says(record.entry), 160)
    what = div(parts.CUT, words)
    if bodies:
        body = style.code_block(pretty(stored.encode_entry(record.entry).decode()), 1500)
        what = div("margin:-2px 0", style.fold(words, span(MUTED, style.date(record.at)), body))
    return [span(f"{MUTED};padding-left:4px;white-space:nowrap", record.seq), parts.code(record.key), what]
