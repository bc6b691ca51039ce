"""Finds the reasoning that a model wrote into its text, between tags such as `<think>` and `</think>`.

Servers with no parser for a model's reasoning pass these on. Only a reply that starts with reasoning has any: a tag
later in an answer is part of the answer.
"""

import re

from msgspec.structs import replace

from nbfallback.events import ReasoningDelta, TextDelta
from nbfallback.messages import Part, Reasoning, Response, Text, ToolCall

TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
_END_OF_THOUGHT = re.compile(r"(^|\n|[.!?]) *\Z|[^\s`'\"“‘(\[<*]\Z")
"""What stands before a closing tag that is used, and not spoken of: a line's start, a sentence's end, or a word."""


def with_reasoning_apart(response: Response) -> Response:
    """For a reply that no codec has read, as from a model that the user wrote."""
    message = response.message
    if any(isinstance(part, Reasoning) for part in message.parts):
        return response
    parts = separate_reasoning(message.parts, cut_short=response.finish_reason in ("length", "filtered"))
    return response if parts is message.parts else replace(response, message=replace(message, parts=parts))


def separate_reasoning(parts: tuple[Part, ...], *, cut_short: bool) -> tuple[Part, ...]:
    """A reply's parts, with the reasoning at the start of its text as a part of its own."""
    position = next((n for n, part in enumerate(parts) if isinstance(part, Text) and part.text), None)
    if position is None:
        return parts
    first = parts[position]
    assert isinstance(first, Text)
    has_calls = any(isinstance(part, ToolCall) for part in parts)
    split = _split_at_tags(first.text, may_be_unclosed=cut_short or has_calls)
    if split is None and not any(isinstance(part, Reasoning) for part in parts):
        split = _split_at_closing_tag(first.text, needs_answer=not (cut_short or has_calls))
    if split is None:
        return parts
    thought, answer = split[0].strip(), split[1].lstrip()
    reasoning = [Reasoning(thought)] if thought else []
    text = [replace(first, text=answer)] if answer or first.opaque else []
    return (*parts[:position], *reasoning, *text, *parts[position + 1 :])


def _split_at_tags(text: str, *, may_be_unclosed: bool) -> tuple[str, str] | None:
    text = text.lstrip()
    opening = _opening_tag(text)
    if opening is None:
        return None
    thought, closing, answer = text.removeprefix(opening).partition(TAGS[opening])
    is_spoken_of = not closing and not may_be_unclosed and re.match(r"[ ,.:]", thought)  # "<think> is a tag that..."
    return None if is_spoken_of else (thought, answer)


def _split_at_closing_tag(text: str, *, needs_answer: bool) -> tuple[str, str] | None:
    """Some chat templates put the opening tag into the prompt, so the reply has only the closing one."""
    thought, closing, answer = text.partition("</think>")
    if not closing or "<think>" in thought or (needs_answer and not answer.strip()):
        return None
    in_code = thought.count("```") % 2 or thought.rpartition("\n")[2].count("`") % 2
    in_json = re.match(r'\s*(\{\s*"|\[\s*["{]|")', thought) and not thought.endswith("\n")
    if in_code or in_json or not _END_OF_THOUGHT.search(thought[-80:]):
        return None
    return thought, answer


def _opening_tag(text: str) -> str | None:
    return next((tag for tag in TAGS if text.startswith(tag)), None)


class ThinkTagFilter:
    """Does the same for deltas. It holds back only what may be the start of a tag.

    A thought with no opening tag streams as text, since nothing marks it until it ends.
    """

    def __init__(self) -> None:
        self.is_done = False
        """The answer has begun, so all further text is text."""
        self._closing_tag: str | None = None
        self._has_closed = False
        self._blanks: list[str] = []
        self._held = ""

    def feed(self, piece: str) -> list[TextDelta | ReasoningDelta]:
        if self._has_closed:
            return self._answer(piece.lstrip())
        if self._closing_tag:
            return self._thought(self._held + piece, self._closing_tag)
        if not self._held:
            self._blanks.append(piece[: len(piece) - len(piece.lstrip())])
            piece = piece.lstrip()
        self._held += piece
        if opening := _opening_tag(self._held):
            self._closing_tag = TAGS[opening]
            return self._thought(self._held.removeprefix(opening), self._closing_tag)
        return [] if any(tag.startswith(self._held) for tag in TAGS) else self.flush()

    def flush(self) -> list[TextDelta | ReasoningDelta]:
        """What is held back, once it is clear that it is no tag."""
        held, self._held = self._held, ""
        if self._closing_tag:
            return [ReasoningDelta(held)] if held else []
        blanks, self._blanks = "".join(self._blanks), []
        return self._answer(blanks + held)

    def _thought(self, text: str, closing_tag: str) -> list[TextDelta | ReasoningDelta]:
        thought, closed, answer = text.partition(closing_tag)
        self._has_closed, self._held = bool(closed), ""
        start = thought.rfind(closing_tag[0])
        if not closed and start >= 0 and closing_tag.startswith(thought[start:]):
            thought, self._held = thought[:start], thought[start:]
        deltas = [ReasoningDelta(thought)] if thought else []
        return [*deltas, *self._answer(answer.lstrip())]

    def _answer(self, text: str) -> list[TextDelta | ReasoningDelta]:
        if not text:
            return []
        self.is_done = True
        return [TextDelta(text)]
