"""A conversation as a table, alone or beside another."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from nbfallback.messages import Image, Part, Reasoning, Text, ToolCall
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import State
from nbfallback.store.tables import frame

if TYPE_CHECKING:
    from pandas import DataFrame


class Line(NamedTuple):
    run_id: str
    step: int
    role: str
    kind: str
    name: str | None
    """The model that spoke, or the tool."""
    content: str


def _lines(state: State) -> Iterator[Line]:
    run_id = state.header.run_id
    for part in state.request.prompt.parts:
        yield Line(run_id, 0, "user", *_describe(part, None))
    for step in state.steps:
        if step.response is None:
            continue
        for part in step.response.message.parts:
            if not isinstance(part, Text | Reasoning) or part.text:
                yield Line(run_id, step.number, "assistant", *_describe(part, step.response.model))
        for call in step.calls:
            if call.result:
                yield Line(run_id, step.number, "tool", "tool_result", call.name, call.result.content)
        if step.repair:
            yield Line(run_id, step.number, "user", "repair", None, step.repair)


def _describe(part: Part, model: str | None) -> tuple[str, str | None, str]:
    if isinstance(part, Image):
        return "image", model, f"{part.media_type}, {len(part.data):,} bytes"
    if isinstance(part, ToolCall):
        return "tool_call", part.name, part.arguments
    assert isinstance(part, Text | Reasoning)
    return "text" if isinstance(part, Text) else "reasoning", model, part.text


def _system(state: State) -> list[Line]:
    system = state.request.system
    return [Line(state.header.run_id, 0, "system", "text", None, system)] if system else []


def messages(recorder: RunRecorder) -> "DataFrame":
    """The whole conversation, a follow-up's earlier turns included."""
    turns = [*recorder.earlier_turns(), recorder.state]
    return frame(Line._fields, [*_system(recorder.state), *(line for turn in turns for line in _lines(turn))])


def diff(this: State, other: State) -> "DataFrame":
    """Two runs, lined up by step and by kind of part."""
    slots: dict[tuple[int, str, str], tuple[list[str], list[str]]] = {}
    for side, state in enumerate((this, other)):
        models = [(step.number, step.response.model) for step in state.steps if step.response]
        for number, model in models:
            slots.setdefault((number, "assistant", "model"), ([], []))[side].append(model)
        for line in [*_system(state), *_lines(state)]:
            text = f"{line.name}: {line.content}" if line.kind.startswith("tool") else line.content
            slots.setdefault((line.step, line.role, line.kind), ([], []))[side].append(text)
    order = ["system", "assistant", "tool", "user"]
    rows = [
        (*slot, ours, theirs, ours == theirs)
        for slot in sorted(slots, key=lambda slot: (slot[0], order.index(slot[1])))
        for ours, theirs in zip_longest(*slots[slot])
    ]
    return frame(["step", "role", "kind", "this", "other", "same"], rows)
