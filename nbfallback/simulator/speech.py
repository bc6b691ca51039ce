"""A reply as a stream would carry it: cut into pieces of about a token, within a limit, and counted."""

import math
import re
from collections.abc import Iterator, Sequence

from nbfallback.events import ReasoningDelta, TextDelta, ToolCallDelta
from nbfallback.messages import FinishReason, Image, Part, Reasoning, Request, Text, ToolCall, ToolResult, Usage
from nbfallback.simulator.script import Said

Delta = TextDelta | ReasoningDelta | ToolCallDelta

_PIECE = re.compile(r"\s*\S{1,24}|\s+")


def compose(
    parts: Sequence[Said], max_tokens: int | None, ending: FinishReason | None
) -> tuple[tuple[Said, ...], list[Delta], FinishReason]:
    """What gets said within the limit, as parts and as deltas of about a token each, and why it ends."""
    if ending == "filtered":
        return (), [], ending
    pieces = list(_pieces(parts))
    total = sum(map(len, pieces))
    room = min(max_tokens or total, max(1, total // 2) if ending == "length" else total)
    said: list[Said] = []
    deltas: list[Delta] = []
    for part, whole in zip(parts, pieces, strict=True):
        kept = whole[: room - len(deltas)]
        deltas += kept
        if kept:
            said.append(part if len(kept) == len(whole) else _cut(part, kept))
    calls = [part for part in said if isinstance(part, ToolCall)]
    if room < total or any(call.cut_off for call in calls):
        ending = "length"
    return tuple(said), deltas, ending or ("tool_calls" if calls else "stop")


def _pieces(parts: Sequence[Said]) -> Iterator[list[Delta]]:
    position = 0
    for part in parts:
        if isinstance(part, ToolCall):
            rest = [ToolCallDelta(position, arguments=piece) for piece in _PIECE.findall(part.arguments)]
            yield [ToolCallDelta(position, part.name), *rest]
            position += 1
        else:
            yield list(map(TextDelta if isinstance(part, Text) else ReasoningDelta, _PIECE.findall(part.text)))


def _cut(part: Said, kept: list[Delta]) -> Said:
    text = "".join(delta.arguments if isinstance(delta, ToolCallDelta) else delta.text for delta in kept)
    return ToolCall(part.id, part.name, text, True) if isinstance(part, ToolCall) else type(part)(text)


def usage_of(request: Request, deltas: list[Delta]) -> Usage:
    characters = len(request.system or "") + sum(
        _characters(part) for message in request.messages for part in message.parts
    )
    return Usage(
        input_tokens=math.ceil(characters / 4) + 4 + 40 * len(request.tools),
        output_tokens=len(deltas),
        reasoning_tokens=sum(isinstance(delta, ReasoningDelta) for delta in deltas),
    )


def _characters(part: Part) -> int:
    match part:
        case Text():
            return len(part.text)
        case ToolCall():
            return len(part.name) + len(part.arguments)
        case ToolResult():
            return len(part.content)
        case Image():
            return 1000
        case Reasoning():
            return 0
