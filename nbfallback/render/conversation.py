"""The view model of whole messages: a conversation in the inspector, and a request in a dry run."""

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple

from nbfallback.messages import Image, Message, Part, Request, Text, ToolCall, ToolResult
from nbfallback.render.style import BLUE, GREEN, RED
from nbfallback.render.view import Mark
from nbfallback.text import plural, printable

MOST_MESSAGES = 60
MOST_PARTS_IN_A_MESSAGE = 24


class PartView(NamedTuple):
    kind: Literal["text", "markdown", "image", "reasoning", "call", "result"]
    text: str
    tool: str = ""
    mark: Mark | None = None


class Turn(NamedTuple):
    role: str
    parts: Sequence[PartView]


class RequestView(NamedTuple):
    status: Mark
    byline: str
    turns: Sequence[Turn | str]
    transcript: Sequence[tuple[str, str]]
    """The role and the text of every turn."""
    schemas: Sequence[tuple[str, str]]
    notes: Sequence[str]
    summary: str


def conversation(messages: Sequence[Message], system: str | None) -> tuple[Turn | str, ...]:
    """The turns, with a sentence in place of the middle of a long conversation."""
    turns: list[Turn | str] = [_turn(message) for message in messages]
    if len(turns) > MOST_MESSAGES:
        ends = MOST_MESSAGES // 2
        turns[ends:-ends] = [f"… {plural(len(turns) - 2 * ends, 'more message')}"]
    if system:
        turns.insert(0, Turn("system", (PartView("text", system),)))
    return tuple(turns)


def _turn(message: Message) -> Turn:
    return Turn(message.role, tuple(_part(part, message.role) for part in message.parts[:MOST_PARTS_IN_A_MESSAGE]))


def _part(part: Part, role: str) -> PartView:
    match part:
        case Text():
            return PartView("markdown" if role == "assistant" else "text", part.text)
        case Image():
            return PartView("image", f"[{part.media_type}, {len(part.data) / 1000:,.0f} kB]")
        case ToolCall():
            return PartView("call", part.arguments, part.name)
        case ToolResult():
            mark = Mark("✕", "", RED) if part.is_error else Mark("✓", "", GREEN)
            return PartView("result", part.content, part.name, mark)
    return PartView("reasoning", getattr(part, "text", ""))


def request_view(request: Request, models: Sequence[str], notes: Sequence[str]) -> RequestView:
    transcript = [("system", request.system)] if request.system else []
    transcript += [(message.role, _whole_text(message)) for message in request.messages]
    schemas = [
        (f"Tool {tool.name}", f"{tool.description}\n{json.dumps(tool.parameters, indent=2)}".strip())
        for tool in request.tools
    ]
    if request.output:
        schemas.append((f"Schema {request.output.name}", json.dumps(request.output.schema, indent=2)))
    size = sum(len(text) for _, text in transcript)
    return RequestView(
        status=Mark("○", "Dry run", BLUE),
        byline=f"for {printable(', then '.join(models))}" if models else "",
        turns=conversation(request.messages, request.system),
        transcript=tuple(transcript),
        schemas=tuple(schemas),
        notes=tuple(notes),
        summary=f"Nothing was sent or written · {plural(size, 'character')}",
    )


def _whole_text(message: Message) -> str:
    pieces = []
    for part in (_part(each, message.role) for each in message.parts):
        if part.kind == "call":
            pieces.append(f"\n{part.tool}({part.text})")
        elif part.kind == "image":
            pieces.append(f"\n{part.text}")
        elif part.kind != "reasoning":
            pieces.append(part.text)
    return "".join(pieces)
