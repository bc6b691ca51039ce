"""Makes a turn that any model wrote valid for the model that reads it next.

Afterwards opaque state is the reader's own, no assistant turn is empty, and every call has a well-formed
id, name and arguments, and exactly one result. The same history always gives the same request.
"""

import re
from collections.abc import Sequence
from hashlib import blake2b

import msgspec

from nbfallback.messages import Json, Message, Part, Reasoning, Text, ToolCall, ToolResult

NO_REPLY = Message("assistant", (Text("(no reply)"),))
UNKNOWN_OUTCOME = "This call was interrupted. Its outcome is unknown."
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_decode_object = msgspec.json.Decoder(Json).decode


def portable_turn(turn: Message, index: int, reader: str, id_rule: str, taken: set[str]) -> Message:
    """The assistant turn at `index`, for the model `reader`. Its call ids avoid those in `taken`."""
    own = turn.origin == reader
    parts: list[Part] = []
    ids: set[str] = set()
    for position, part in enumerate(turn.parts):
        if isinstance(part, ToolCall):
            call_id, salt = part.id, f"{index}:{position}"
            while call_id in taken or call_id in ids or not re.fullmatch(id_rule, call_id):
                salt += f":{call_id!a}"
                call_id = blake2b(salt.encode()).hexdigest()[:9]  # nine alphanumerics fit every rule
            ids.add(call_id)
            name = _NOT_IN_A_NAME.sub("_", part.name)[:64] or "unnamed"
            arguments = "{}" if part.cut_off or parse_arguments(part.arguments) is None else part.arguments
            parts.append(ToolCall(call_id, name, arguments, opaque=part.opaque if own else None))
        elif own and isinstance(part, Text | Reasoning):
            parts.append(part)
        elif isinstance(part, Text) and part.text:
            parts.append(Text(part.text))
    portable = Message("assistant", tuple(parts), turn.origin)
    return portable if ids or portable.text.strip() else NO_REPLY


def paired_results(calls: Sequence[ToolCall], answer: Message | None) -> list[ToolResult]:
    """One result for each call, matched by position, since a provider's ids may repeat."""
    given = [part for part in answer.parts if isinstance(part, ToolResult)] if answer else []
    given += [ToolResult("", "", UNKNOWN_OUTCOME, is_error=True)] * (len(calls) - len(given))
    pairs = zip(calls, given, strict=False)
    return [ToolResult(call.id, call.name, result.content, result.is_error) for call, result in pairs]


def parse_arguments(arguments: str) -> Json | None:
    """A call's arguments, or None unless they are one whole JSON object."""
    try:
        return _decode_object(arguments)
    except (ValueError, RecursionError):
        return None
