"""The view model of whole messages: a conversation in the inspector, and a request in a dry run."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from nbfallback.messages import Citation, Document, Image, Message, Part, Request, Text, ToolCall, ToolResult
from nbfallback.render.style import BLUE, GREEN, LONGEST_TEXT, RED, Mark, model_name
from nbfallback.render.view import MOST_SOURCES, call_view
from nbfallback.runner.history import turns_in
from nbfallback.runner.state import State
from nbfallback.runner.view import RunView
from nbfallback.text import plural, printable

MOST_MESSAGES = 200
MOST_PARTS_IN_A_MESSAGE = 24
SHORTEST_EXCERPT = 2000


class PartView(NamedTuple):
    kind: Literal["text", "markdown", "remark", "reasoning", "call", "result"]
    text: str
    tool: str = ""
    mark: Mark | None = None


class Turn(NamedTuple):
    role: str
    parts: Sequence[PartView]
    sources: Sequence[Citation] = ()


class RequestView(NamedTuple):
    status: Mark
    byline: str
    turns: Sequence[Turn | str]
    transcript: Sequence[tuple[str, str]]
    """The role and the text of every turn."""
    schemas: Sequence[tuple[str, str]]
    notes: Sequence[str]
    summary: str


def run_conversation(run: RunView, last_step: int) -> tuple[Turn | str, ...]:
    """All that was said up to a step, from the first turn of the runs that it follows up."""
    runs = run.recorder.earlier_turns
    history = (runs[0] if runs else run.state).request.history
    exchanges: list[Iterable[Turn | str]] = [map(_turn, messages) for messages in turns_in(history)]
    exchanges += [_turns_of(earlier, len(earlier.steps)) for earlier in runs]
    responses = [step.response for step in run.state.steps[: max(last_step, 1)] if step.response]
    if responses and (dropped := responses[-1].dropped_turns):
        exchanges.insert(dropped, ["What is above did not fit the model's context, and was not sent."])
    turns = [turn for exchange in exchanges for turn in exchange]
    if turns:
        turns.append("This run begins here.")
    return _bounded([*turns, *_turns_of(run.state, last_step)], run.state.request.system)


def _turns_of(state: State, last_step: int) -> Iterator[Turn | str]:
    """Unlike the messages that the model gets, these say where each result came from."""
    yield _turn(state.request.prompt)
    for step in state.steps[:last_step]:
        if step.response:
            yield _turn(step.response.message)
        results = []
        for call in step.calls:
            if call.result:
                results.append(PartView("result", call.result.content, call.name, call_view(call).mark))
                results += [_part(media, "tool") for media in call.result.media]
        if results:
            yield Turn("tool", _first_parts(results))
        if step.is_rejected and step.response:
            yield f"{model_name(step.response.model)} was passed over, and no other model was shown that reply."
        elif step.repair:
            yield Turn("user", (PartView("text", step.repair),))


def _bounded(turns: list[Turn | str], system: str | None) -> tuple[Turn | str, ...]:
    """A sentence takes the place of the middle of a long conversation."""
    if len(turns) > MOST_MESSAGES:
        ends = MOST_MESSAGES // 2
        turns[ends:-ends] = [f"… {plural(len(turns) - 2 * ends, 'more message')}"]
    if system:
        turns.insert(0, Turn("system", (PartView("text", system),)))
    return tuple(turns)


def longest_part(turns: Sequence[Turn | str]) -> int:
    """How much of each part to show. Parts are cut only when together they are too long, and the longest first."""
    lengths = sorted(len(part.text) for turn in turns if isinstance(turn, Turn) for part in turn.parts)
    room = LONGEST_TEXT
    for shown, length in enumerate(lengths):
        share = room // (len(lengths) - shown)
        if length > share:
            return max(share, SHORTEST_EXCERPT)
        room -= length
    return LONGEST_TEXT


def _turn(message: Message) -> Turn:
    parts = [_part(part, message.role) for part in message.parts]
    return Turn(
        message.role, _first_parts([part for part in parts if part.text or part.tool]), message.citations[:MOST_SOURCES]
    )


def _first_parts(parts: list[PartView]) -> tuple[PartView, ...]:
    left_out = len(parts) - MOST_PARTS_IN_A_MESSAGE
    remark = [PartView("remark", f"… {plural(left_out, 'more part')}")] if left_out > 0 else []
    return (*parts[:MOST_PARTS_IN_A_MESSAGE], *remark)


def _part(part: Part, role: str) -> PartView:
    match part:
        case Text():
            return PartView("markdown" if role == "assistant" else "text", part.text)
        case Image() | Document():
            return PartView("remark", f"[{part.media_type}, {len(part.data) / 1000:,.0f} kB]")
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
        turns=_bounded([_turn(message) for message in request.messages], request.system),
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
        elif part.kind == "remark":
            pieces.append(f"\n{part.text}")
        elif part.kind != "reasoning":
            pieces.append(part.text)
    return "".join(pieces)
