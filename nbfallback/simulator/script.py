"""What a simulated model says.

The reply is chosen by the request's history, never by a counter, so a run that resumes in another process
gets the reply that it would have got in the first.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import msgspec
from msgspec.structs import replace

from nbfallback.errors import UsageError
from nbfallback.messages import Json, Reasoning, Request, Text, ToolCall, Value
from nbfallback.simulator.conversation import Conversation
from nbfallback.simulator.faults import Fault
from nbfallback.simulator.improvise import improvise
from nbfallback.text import well_formed

Said = Text | Reasoning | ToolCall
Scripted = str | Json | Said | Fault | Sequence["Scripted"] | Callable[[Request], "Scripted"] | None

_PLACEHOLDER = re.compile(r"\{([\w-]+)\}")


def call(tool: str | Callable[..., Any], /, **arguments: Any) -> ToolCall:
    """A scripted call of a tool, given as its name or as the function."""
    return ToolCall("", tool if isinstance(tool, str) else tool.__name__, _as_json(arguments))


def think(text: str, /) -> Reasoning:
    """Scripted reasoning."""
    return Reasoning(well_formed(text))


def call_id(request: Request, position: int) -> str:
    return f"call_{len(request.messages)}_{position}"


class Turn(Value, frozen=True):
    """One reply, and the faults that guard it. With no parts it is improvised."""

    parts: tuple[Said, ...] = ()
    faults: tuple[Fault, ...] = ()
    function: Callable[[Request], Scripted] | None = None


class Script:
    def __init__(self, replies: Sequence[Scripted]) -> None:
        self._turns: list[Turn] = []
        guards: tuple[Fault, ...] = ()
        for reply in replies:
            if isinstance(reply, Fault):
                guards += (reply,)
                continue
            turn = Turn(function=reply) if callable(reply) else _turn(reply)
            self._turns.append(replace(turn, faults=guards + turn.faults))
            guards = ()
        if guards:
            self._turns.append(Turn(faults=guards))
        self.identity = msgspec.json.decode(msgspec.json.encode(self._turns, enc_hook=_fingerprint))

    def reply_to(self, request: Request) -> Turn:
        conversation = Conversation(request)
        turn = self._turn_at(conversation.replies)
        if turn.function:
            made = _turn(turn.function(request))
            parts, faults = made.parts, turn.faults + made.faults
        else:
            parts, faults = tuple(_quote(part, conversation) for part in turn.parts), turn.faults
        positions = count()
        numbered = (
            replace(part, id=call_id(request, next(positions))) if isinstance(part, ToolCall) else part
            for part in parts or improvise(conversation)
        )
        return Turn(tuple(numbered), faults)

    def _turn_at(self, position: int) -> Turn:
        if position < len(self._turns):
            return self._turns[position]
        # The last reply stands for all later ones, unless repeating it would call tools without end.
        if self._turns and not any(isinstance(part, ToolCall) for part in self._turns[-1].parts):
            return self._turns[-1]
        return Turn()


def _turn(reply: Scripted) -> Turn:
    match reply:
        case None:
            return Turn()
        case str():
            return Turn((Text(well_formed(reply)),))
        case dict():
            return Turn((Text(_as_json(reply)),))
        case Text() | Reasoning() | ToolCall():
            return Turn((reply,))
        case Fault():
            return Turn(faults=(reply,))
        case list() | tuple():
            pieces = [_turn(piece) for piece in reply]
            return Turn(
                tuple(part for piece in pieces for part in piece.parts),
                tuple(fault for piece in pieces for fault in piece.faults),
            )
    raise UsageError(
        f"A scripted reply can't be {reply!r}. Give text, a dict, call(...), think(...), fail(...), "
        "a list of those, or a function of the request that returns one."
    )


def _as_json(values: Json) -> str:
    try:
        return msgspec.json.encode(values).decode()
    except (TypeError, ValueError) as error:
        raise UsageError(f"A model can only write JSON, so use plain values in a script. {error}") from None


def _quote(part: Said, conversation: Conversation) -> Said:
    """Fill `{prompt}`, `{result}`, `{results}` and `{a_tool}`. Any other brace stays as it was typed."""

    def fill(text: str, escape: Callable[[str], str]) -> str:
        def value(found: re.Match[str]) -> str:
            return escape(conversation.quotes[found[1]]) if found[1] in conversation.quotes else found[0]

        return _PLACEHOLDER.sub(value, text)

    def inside_json(text: str) -> str:
        return msgspec.json.encode(text).decode()[1:-1]

    if isinstance(part, ToolCall):
        return replace(part, arguments=fill(part.arguments, inside_json))
    return replace(part, text=fill(part.text, inside_json if part.text.startswith('{"') else str))


def _fingerprint(value: object) -> Any:
    """What a function will say, as far as can be told without calling it: its code and its constants.

    A mutable value, such as a list that records calls, counts by its type alone.
    """
    match value:
        case str() | bytes() | int() | float() | None:
            return repr(value)
        case tuple():
            return [_fingerprint(item) for item in value]
        case frozenset():
            return sorted(map(repr, value))
        case CodeType():
            return [value.co_code.hex(), value.co_names, _fingerprint(value.co_consts)]
        case FunctionType():
            return _fingerprint((value.__code__, value.__defaults__, value.__closure__))
        case CellType():
            with suppress(ValueError):  # The variable has no value yet.
                if not callable(value.cell_contents):
                    return _fingerprint(value.cell_contents)
        case MethodType():
            return _fingerprint(value.__func__)
        case partial():
            return _fingerprint((value.func, value.args, tuple(value.keywords.items())))
    return type(value).__qualname__
