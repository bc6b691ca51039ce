"""What was said and called, in folds of bounded size."""

import json
from collections.abc import Sequence

from markupsafe import Markup

from nbfallback.messages import Image, Message, Text, ToolCall, ToolResult
from nbfallback.render import style
from nbfallback.render.markdown import markdown
from nbfallback.render.style import MONO, MUTED, NOTHING, SMALL, code_block, div, fold, span
from nbfallback.runner.state import Call, Step

MOST_STEPS = 12
MOST_CALLS = 12
"""In one step."""
MOST_MESSAGES = 60
_OUTCOMES = {
    "ok": ("✓", style.GREEN, ""),
    "running": ("●", style.BLUE, "running"),
    "waiting": ("‖", style.AMBER, "waiting"),
    "in doubt": ("?", style.AMBER, "in doubt"),
    "unfinished": ("–", style.GREY, "no result"),
    "denied": ("–", style.GREY, "denied"),
    "supplied": ("✓", style.BLUE, "supplied by you"),
    "reused": ("↺", style.BLUE, "reused"),
    "invalid": ("✕", style.RED, "not run"),
}


def mark(outcome: str) -> tuple[str, str, str]:
    """A call's symbol, its colour, and a word where the symbol does not say it all."""
    return _OUTCOMES.get(outcome, ("✕", style.RED, outcome))


def outcome_of(call: Call) -> tuple[str, str]:
    """How a call stands, and its result or error."""
    if call.result:
        return call.result.outcome, call.result.content
    if call.question:
        return "in doubt" if call.question.reason == "doubt" else "waiting", call.fault or ""
    return "raised" if call.fault else "unfinished", call.fault or ""


def signature(name: str, arguments: str, limit: int = 100) -> str:
    """A call on one line, as Python would write it."""
    try:
        values = json.loads(arguments or "{}") if len(arguments) < 20_000 else None
        arguments = ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items())  # type: ignore[union-attr]
    except (ValueError, AttributeError, RecursionError):
        pass
    return f"{style.one_line(name, 64)}({style.one_line(arguments, limit)})"


def pretty(text: str) -> str:
    """JSON indented, and anything else as it is."""
    try:
        return json.dumps(json.loads(text), indent=2, ensure_ascii=False) if len(text) < 20_000 else text
    except (ValueError, RecursionError):
        return text


def tool_call(name: str, arguments: str, outcome: str, content: str = "", limit: int = 2000) -> Markup:
    symbol, colour, word = mark(outcome)
    summary = [style.glyph(symbol, colour), span(MONO, signature(name, arguments))]
    summary += [span("font-weight:600", f" {word}")] if word else []
    summary += [span(MUTED, f" → {style.one_line(content, 100)}")] if content else []
    result = [span(MUTED, "Result"), code_block(content, limit)] if content else []
    return fold(NOTHING.join(summary), span(MUTED, "Arguments"), code_block(pretty(arguments), limit), *result)


def reasoning(text: str, limit: int = 8000) -> Markup:
    body = div(f"{MUTED};white-space:pre-wrap;max-height:280px;overflow:auto", style.clip(text, limit))
    return fold(span(MUTED, "Reasoning"), body) if text else NOTHING


def abridge_work(steps: Sequence[Step]) -> list[Step | Call | str]:
    """Each step followed by its calls, with a sentence in place of the middle of a long run."""
    if len(steps) > MOST_STEPS:
        ends = MOST_STEPS // 2 - 1
        between = steps[ends:-ends]
        calls = style.count(sum(len(step.calls) for step in between), "tool call")
        return [*abridge_work(steps[:ends]), f"… {len(between):,} more steps, {calls}", *abridge_work(steps[-ends:])]
    items: list[Step | Call | str] = []
    for step in steps:
        more = len(step.calls) - MOST_CALLS
        items += [step, *step.calls[:MOST_CALLS], *[f"… {style.count(more, 'more tool call')}"] * (more > 0)]
    return items


def work(steps: Sequence[Step]) -> Markup:
    """What led to the answer: reasoning, remarks on the way, tool calls and repair turns."""
    pieces = []
    for item in abridge_work(steps):
        if isinstance(item, str):
            pieces.append(div(f"{SMALL};{MUTED};padding:2px 14px", item))
        elif isinstance(item, Call):
            pieces.append(tool_call(item.name, item.arguments, *outcome_of(item)))
        elif item.response:
            message = item.response.message
            pieces.append(reasoning(message.reasoning))
            if item.repair:
                pieces.append(fold(span(MUTED, "Did not fit the schema"), code_block(message.text), item.repair[:2000]))
            elif item.calls and message.text.strip():
                pieces.append(div(f"font-size:13px;{MUTED}", markdown(style.clip(message.text, 2000))))
    return div("margin:8px 14px 0", *pieces) if any(pieces) else NOTHING


def conversation(messages: Sequence[Message], system: str | None = None, limit: int = 6000) -> Markup:
    """Whole turns with their roles. `limit` bounds each part."""
    turns = [_turn("system", _verbatim(system, limit))] if system else []
    ends = MOST_MESSAGES // 2
    for at, message in enumerate(messages):
        if at < ends or at >= len(messages) - ends:
            parts = (_part(part, message.role, limit) for part in message.parts[: MOST_CALLS * 2])
            turns.append(_turn(message.role, *parts))
        elif at == ends:
            turns.append(_turn("", span(MUTED, f"… {style.count(len(messages) - 2 * ends, 'more message')}")))
    return div("padding:4px 14px", *turns)


def _turn(role: str, *content: Markup) -> Markup:
    label = div(f"flex:0 0 68px;margin:9px 0 0;{SMALL};{MUTED};font-weight:600", role)
    return div("display:flex;flex-wrap:wrap;gap:0 8px", label, div("flex:1 1 260px;min-width:0", *content))


def _verbatim(text: str, limit: int) -> Markup:
    return div("margin:8px 0;white-space:pre-wrap;max-height:420px;overflow:auto", style.clip(text, limit))


def _part(part: object, role: str, limit: int) -> Markup:
    match part:
        case Text(text):
            return markdown(style.clip(text, limit)) if role == "assistant" else _verbatim(text, limit)
        case Image():
            return div(f"margin:8px 0;{MUTED}", describe_image(part))
        case ToolCall(_, name, arguments):
            detail = fold(span(MONO, signature(name, arguments)), code_block(pretty(arguments), limit))
        case ToolResult(_, name, content, is_error):
            head = style.glyph(*mark("error" if is_error else "ok")[:2]) + span(MONO, style.one_line(name, 64))
            detail = fold(head + span(MUTED, f" → {style.one_line(content, 100)}"), code_block(content, limit))
        case _:
            detail = reasoning(getattr(part, "text", ""), limit)
    return div("margin:7px 0", detail)


def describe_image(image: Image) -> str:
    return f"[{image.media_type}, {len(image.data) / 1000:,.0f} kB]"
