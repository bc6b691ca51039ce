"""Tool calls on Chat Completions, where each server has its own way to stream them."""

import json
import re
from typing import Any

from nbfallback.messages import Json, ToolCall
from nbfallback.providers.wire.reader import Block, ReplyBuilder, WireStruct, new_call_id, parse_arguments, read_as
from nbfallback.text import well_formed


class _Function(WireStruct):
    name: str | None = None
    arguments: Any = None


class _CallPiece(WireStruct):
    index: int | None = None
    id: str | int | None = None
    type: Any = None
    function: _Function | None = None


class CallJoiner:
    """Joins the pieces of tool calls. Servers omit, repeat and reuse both indexes and ids."""

    def __init__(self, reply: ReplyBuilder) -> None:
        self._reply = reply
        self._latest: Block | None = None
        self._by_index: dict[int, Block] = {}
        self._by_id: dict[str, Block] = {}

    def add(self, fields: Json) -> None:
        piece = read_as(_CallPiece, fields, "A tool call")
        function = piece.function or _Function()
        call_id = "" if piece.id in (None, "null") else str(piece.id)
        known = self._continued_call(piece.index, call_id, function)
        if known is None and not (call_id or function.name or function.arguments):
            return
        position = known.position if known else self._reply.call_count
        block = self._reply.add_call(position, call_id=call_id, name=function.name, arguments=function.arguments)
        if known is None:
            self._latest = block
        if piece.index is not None:
            self._by_index[piece.index] = block
        self._by_id[block.id] = block
        extras = {name: value for name, value in fields.items() if value and name not in piece.__struct_fields__}
        if extras:  # such as a signature, which the server wants back
            self._reply.count_size(len(str(extras)))
            block.opaque.setdefault("extras", {}).update(extras)

    def _continued_call(self, index: int | None, call_id: str, function: _Function) -> Block | None:
        """The call that a piece adds to, or None if it starts one."""
        if index is None and call_id:
            return self._by_id.get(call_id, None if function.name else self._latest)
        if index is not None and index not in self._by_index:
            return self._by_id.get(call_id) if call_id and not function.name else None
        block = self._latest if index is None else self._by_index[index]
        if block is None or not (function.name and block.name):
            return block
        if call_id and block.id:
            return block if call_id == block.id else self._by_id.get(call_id)
        repeats_name = function.name == block.name and not _starts_new_arguments(block, function.arguments)
        return block if repeats_name else None


def _starts_new_arguments(block: Block, arguments: Any) -> bool:
    """Whether these arguments open an object when the call already has a whole one."""
    opens = isinstance(arguments, dict) or str(arguments).lstrip().startswith("{")
    closed = opens and bool(block.pieces) and block.pieces[-1].rstrip().endswith("}")
    return closed and parse_arguments(block.content) is not None


def rejected_call(error_body: bytes) -> ToolCall | None:
    """Groq checks a model's calls itself, and answers a wrong one with an error that holds what the model wrote."""
    match parse_arguments(error_body.decode(errors="replace")):
        case {"error": {"code": "tool_use_failed", **error}}:
            written = error.get("failed_generation") or ""
        case _:
            return None
    written = written if isinstance(written, str) else json.dumps(written)
    name = re.search(r'(?:<function=|"name"\s*:\s*")([\w.-]{1,64})', written)
    arguments = (parse_arguments(written) or {}).get("arguments", written)
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return ToolCall(new_call_id(), name[1] if name else "unnamed", well_formed(arguments) or "{}")
