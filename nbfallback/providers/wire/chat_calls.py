"""Joins the pieces of Chat Completions tool calls. Servers omit, repeat and reuse both indexes and ids."""

from typing import Any

import msgspec

from nbfallback.errors import ModelError
from nbfallback.messages import Json
from nbfallback.providers.handoff import parse_arguments
from nbfallback.providers.wire.draft import Block, Draft
from nbfallback.providers.wire.reader import Shape


class _Function(Shape):
    name: str | None = None
    arguments: Any = None


class _Piece(Shape):
    index: int | None = None
    id: str | int | None = None
    type: Any = None
    function: _Function | None = None


class CallJoiner:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._latest: Block | None = None
        self._by_index: dict[int, Block] = {}
        self._by_id: dict[str, Block] = {}

    def add(self, fields: Json) -> None:
        try:
            piece = msgspec.convert(fields, _Piece)
        except ValueError as error:
            raise ModelError(f"A tool call is not what the protocol promises: {error}", kind="malformed") from None
        function = piece.function or _Function()
        call_id = "" if piece.id in (None, "null") else str(piece.id)
        known = self._continued_call(piece.index, call_id, function)
        if known is None and not (call_id or function.name or function.arguments):
            return
        position = known.position if known else self._latest.position + 1 if self._latest else 0
        block = self._draft.call(position, call_id, function.name, function.arguments)
        if known is None:
            self._latest = block
        if piece.index is not None:
            self._by_index[piece.index] = block
        self._by_id[block.id] = block
        if extras := {name: value for name, value in fields.items() if value and name not in piece.__struct_fields__}:
            self._draft.spend(len(str(extras)))
            block.opaque.setdefault("extras", {}).update(extras)

    def _continued_call(self, index: int | None, call_id: str, function: _Function) -> Block | None:
        """The call that a piece adds to, or None if it starts one."""
        if index is None and call_id:
            return self._by_id.get(call_id) or (None if function.name else self._latest)
        if index is not None and index not in self._by_index:
            return self._by_id.get(call_id) if call_id and not function.name else None
        block = self._latest if index is None else self._by_index[index]
        if block is None or not (function.name and block.name):
            return block
        if call_id and block.id:
            return block if call_id == block.id else self._by_id.get(call_id)
        return None if function.name != block.name or _starts_afresh(block, function.arguments) else block


def _starts_afresh(block: Block, arguments: Any) -> bool:
    """Whether these arguments open an object when the call already has a whole one."""
    opens = isinstance(arguments, dict) or str(arguments).lstrip().startswith("{")
    closed = opens and bool(block.pieces) and block.pieces[-1].rstrip().endswith("}")
    return closed and parse_arguments(block.content) is not None
