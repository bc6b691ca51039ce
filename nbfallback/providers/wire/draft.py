"""An assistant turn as it streams in. Each piece that holds something becomes one delta."""

import json
import os
from collections.abc import Hashable
from typing import Any

from nbfallback.errors import ModelError
from nbfallback.events import ModelEvent, ReasoningDelta, TextDelta, ToolCallDelta
from nbfallback.messages import Json, Part, Reasoning, Text, ToolCall
from nbfallback.providers.handoff import parse_arguments
from nbfallback.text import well_formed

MAX_REPLY_SIZE = 16_000_000
"""In characters. The longest replies that models can write are a tenth of this."""
_DELTA_SIZE, _BLOCK_SIZE = 16, 1000  # what keeping one costs, so that a flood of tiny ones is bounded too


class Block:
    """One text, reasoning or tool call."""

    __slots__ = ("cut_off", "held", "id", "kind", "name", "opaque", "pieces", "position")

    def __init__(self, kind: type[Text | Reasoning | ToolCall], position: int) -> None:
        self.kind, self.position = kind, position
        self.pieces: list[str] = []
        self.opaque: Json = {}
        self.id = self.name = self.held = ""
        self.cut_off = False

    @property
    def content(self) -> str:
        return "".join(self.pieces)


class Draft:
    def __init__(self) -> None:
        self.events: list[ModelEvent] = []
        """Deltas that have not been handed on yet."""
        self.blocks: dict[tuple[type, Hashable], Block] = {}
        self.has_surrogates = False
        self._calls = 0
        self._room = MAX_REPLY_SIZE

    def block(self, kind: type[Text | Reasoning | ToolCall], key: Hashable) -> Block:
        if (block := self.blocks.get((kind, key))) is None:
            self.spend(_BLOCK_SIZE)
            block = self.blocks[kind, key] = Block(kind, self._calls)
            self._calls += kind is ToolCall
        return block

    def text(self, key: Hashable, text: str | None) -> None:
        if text and (text := self._add(self.block(Text, key), text)):
            self.events.append(TextDelta(text))

    def reasoning(self, key: Hashable, text: str | None) -> None:
        if text and (text := self._add(self.block(Reasoning, key), text)):
            self.events.append(ReasoningDelta(text))

    def call(self, key: Hashable, call_id: str | None, name: str | None, arguments: Any) -> Block:
        """Add to a call. The first id and name stand, and `arguments` is a piece of JSON text or a whole value."""
        block = self.block(ToolCall, key)
        name = "" if block.name else well_formed(name or "")
        block.id, block.name = block.id or call_id or "", block.name or name
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False) if arguments else ""
        arguments = arguments and self._add(block, arguments)
        if name or arguments:
            self.spend(len(name) + len(call_id or ""))
            self.events.append(ToolCallDelta(block.position, name, arguments))
        return block

    def _add(self, block: Block, text: str) -> str:
        self.spend(len(text) + _DELTA_SIZE)
        if self.has_surrogates:  # a server may split the two halves of an emoji between deltas
            text, block.held = block.held + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, block.held = text[:-1], text[-1]
            text = well_formed(text)
        block.pieces.append(text)
        return text

    def spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ModelError(f"The reply passed the limit of {MAX_REPLY_SIZE:,} characters.", kind="malformed")

    def release_held(self) -> None:
        """No second half is coming for what was held back."""
        for (kind, key), block in self.blocks.items():
            if block.held:
                block.held = ""
                if kind is ToolCall:
                    self.call(key, None, None, "\ufffd")
                else:
                    (self.text if kind is Text else self.reasoning)(key, "\ufffd")

    @property
    def has_output(self) -> bool:
        return any(block.pieces or block.name for block in self.blocks.values())

    def text_so_far(self) -> str:
        return "".join(block.content for block in self.blocks.values() if block.kind is Text)

    def parts(self, *, cut_short: bool) -> tuple[Part, ...]:
        blocks = [block for block in self.blocks.values() if block.pieces or block.name or block.opaque]
        last_call = next((block for block in reversed(blocks) if block.kind is ToolCall), None)
        parts: list[Part] = []
        ids = {""}
        for block in blocks:
            content, opaque = block.content, block.opaque or None
            if block.kind is not ToolCall:
                parts.append((Text if block.kind is Text else Reasoning)(content, opaque))
                continue
            call_id = os.urandom(5).hex()[:9] if block.id in ids else block.id
            ids.add(call_id)
            # The last call may look whole and not be: some servers close its brackets themselves.
            cut_off = block.cut_off or (cut_short and (block is last_call or parse_arguments(content) is None))
            arguments = "{}" if not cut_off and content.strip() in ("", "null") else content
            parts.append(ToolCall(call_id, block.name, arguments, cut_off, opaque))
        return tuple(parts)
