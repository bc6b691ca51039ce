"""A run's conversation as a table, alone or beside another run's."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from nbfallback.messages import Document, Image, Part, Reasoning, Text, ToolCall
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import State
from nbfallback.store.records import digest
from nbfallback.store.tables import frame

if TYPE_CHECKING:
    from pandas import DataFrame


class TranscriptRow(NamedTuple):
    run_id: str
    step: int
    role: str
    kind: str
    name: str | None
    """The model that spoke, or the tool."""
    content: str


def _rows(state: State) -> Iterator[TranscriptRow]:
    run_id = state.header.run_id
    yield from (TranscriptRow(run_id, 0, each.role, "history", None, each.text) for each in state.request.history)
    for part in state.request.prompt.parts:
        yield TranscriptRow(run_id, 0, "user", *_describe(part, None))
    for step in state.steps:
        if step.response is None:
            continue
        for part in step.response.message.parts:
            if not isinstance(part, Text | Reasoning) or part.text:
                yield TranscriptRow(run_id, step.number, "assistant", *_describe(part, step.response.model))
        for call in step.calls:
            if call.result:
                yield TranscriptRow(run_id, step.number, "tool", "tool_result", call.name, call.result.content)
                for media in call.result.media:
                    yield TranscriptRow(run_id, step.number, "tool", *_describe(media, call.name))
        if step.repair:
            yield TranscriptRow(run_id, step.number, "user", "repair", None, step.repair)


def _describe(part: Part, model: str | None) -> tuple[str, str | None, str]:
    if isinstance(part, Image | Document):
        about = f"{part.media_type}, {len(part.data):,} bytes, digest {digest(part.data)[:8]}"
        return "image" if isinstance(part, Image) else "document", model, about
    if isinstance(part, ToolCall):
        return "tool_call", part.name, part.arguments
    assert isinstance(part, Text | Reasoning)
    return "text" if isinstance(part, Text) else "reasoning", model, part.text


def _system(state: State) -> list[TranscriptRow]:
    system = state.request.system
    return [TranscriptRow(state.header.run_id, 0, "system", "text", None, system)] if system else []


def conversation_table(recorder: RunRecorder) -> "DataFrame":
    """The whole conversation, a follow-up's earlier turns included."""
    turns = [*recorder.earlier_turns, recorder.state]
    return frame(TranscriptRow._fields, [*_system(recorder.state), *(row for turn in turns for row in _rows(turn))])


def diff_table(this: RunRecorder, other: RunRecorder) -> "DataFrame":
    """Two runs, lined up by step and by kind of part. Step -1 is the turn that a run follows up, and so on back."""
    slots: dict[tuple[int, str, str], tuple[list[str], list[str]]] = {}
    for side, recorder in enumerate((this, other)):
        for step in recorder.state.steps:
            if step.response:
                slots.setdefault((step.number, "assistant", "model"), ([], []))[side].append(step.response.model)
        rows = [*_system(recorder.state), *_rows(recorder.state)]
        for turns_ago, turn in enumerate(reversed(recorder.earlier_turns), 1):
            rows += [row._replace(step=-turns_ago) for row in _rows(turn)]
        for row in rows:
            text = f"{row.name}: {row.content}" if row.kind.startswith("tool") else row.content
            slots.setdefault((row.step, row.role, row.kind), ([], []))[side].append(text)

    def place(slot: tuple[int, str, str]) -> tuple[int, int]:
        step, role, _ = slot
        # A turn opens with the user's prompt, but what the user says in a step is a repair, which ends it.
        roles = ["assistant", "tool", "user"] if step > 0 else ["system", "user", "assistant", "tool"]
        return step, roles.index(role)

    compared = [
        (*slot, ours, theirs, ours == theirs)
        for slot in sorted(slots, key=place)
        for ours, theirs in zip_longest(*slots[slot])
    ]
    return frame(["step", "role", "kind", "this", "other", "same"], compared)
