"""What a simulated model replies: the steps of its script, or a default reply where it has none.

The reply is chosen by the request's history, never by a counter, so a run that resumes in another process
gets the reply that it would have got in the first.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import count
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import msgspec
from msgspec.structs import replace

from nbfallback.errors import UsageError
from nbfallback.messages import (
    REPAIR_OPENING,
    Json,
    Message,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
    Value,
)
from nbfallback.simulator import analysis
from nbfallback.simulator.fake_data import PromptHints, fake_value, words_in
from nbfallback.simulator.faults import Fault
from nbfallback.simulator.fixes import reply_to_fix
from nbfallback.text import well_formed
from nbfallback.tools.data.listing import data_tools_of

ReplyPart = Text | Reasoning | ToolCall
Scripted = str | Json | ReplyPart | Fault | Sequence["Scripted"] | Callable[[Request], "Scripted"] | None

_PLACEHOLDER = re.compile(r"\{([\w-]+)\}")
_MEDIA_OF_A_RESULT = re.compile(r"The tool [\w-]+ returned:")
_MAX_PARALLEL_CALLS = 4


def call(tool: str | Callable[..., Any], /, **arguments: Any) -> ToolCall:
    """A scripted call of a tool, given as its name or as the function."""
    name = tool if isinstance(tool, str) else getattr(tool, "name", None) or tool.__name__
    return ToolCall("", name, _as_json(arguments))


def think(text: str, /) -> Reasoning:
    """Scripted reasoning."""
    return Reasoning(well_formed(text))


def call_id(request: Request, position: int) -> str:
    return f"call_{len(request.messages)}_{position}"


class Turn(Value, frozen=True):
    """One reply, and the faults that come before it. With no parts it is the default reply."""

    parts: tuple[ReplyPart, ...] = ()
    faults: tuple[Fault, ...] = ()
    function: Callable[[Request], Scripted] | None = None


class Conversation:
    """A request as a simulated model reads it: the latest prompt, and what has happened since."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.prompt = ""
        self._since_prompt = messages = _without_media_turns(request.messages)
        for position in reversed(range(len(messages))):
            message = messages[position]
            if message.role == "user" and not message.text.startswith(REPAIR_OPENING):
                self.prompt, self._since_prompt = message.text, messages[position + 1 :]
                break
        self.step = sum(message.role == "assistant" for message in self._since_prompt)
        """How many replies the model has already given to the prompt."""

    @cached_property
    def answered_calls(self) -> list[tuple[ToolCall, ToolResult]]:
        """Each tool call since the prompt, with its result."""
        calls = [call for message in self._since_prompt for call in message.tool_calls]
        return list(zip(calls, _results_in(self._since_prompt), strict=False))

    @cached_property
    def placeholders(self) -> dict[str, str]:
        """What scripted text can quote, by name."""
        results = _results_in(self.request.messages)
        return {
            **{result.name: result.content for result in results},
            "prompt": self.prompt,
            "result": results[-1].content if results else "",
            "results": ", ".join(result.content for _, result in self.answered_calls),
        }


def _without_media_turns(messages: Sequence[Message]) -> list[Message]:
    """Where a result can't hold an image, that follows as a user's turn, perhaps after a filler. Neither is a step."""
    kept: list[Message] = []
    for message in messages:
        if not (kept and message.role == "user" and len(message.parts) > 1 and _MEDIA_OF_A_RESULT.match(message.text)):
            kept.append(message)
        elif kept[-1].role == "assistant":
            kept.pop()
    return kept


def _results_in(messages: Sequence[Message]) -> list[ToolResult]:
    return [part for message in messages for part in message.parts if isinstance(part, ToolResult)]


class Script:
    def __init__(self, replies: Sequence[Scripted]) -> None:
        self._turns: list[Turn] = []
        pending_faults: tuple[Fault, ...] = ()
        for reply in replies:
            if isinstance(reply, Fault):
                pending_faults += (reply,)
                continue
            turn = Turn(function=reply) if callable(reply) else _turn(reply)
            self._turns.append(replace(turn, faults=pending_faults + turn.faults))
            pending_faults = ()
        if pending_faults:
            self._turns.append(Turn(faults=pending_faults))
        self.identity = msgspec.json.decode(msgspec.json.encode(self._turns, enc_hook=_fingerprint))

    def reply_to(self, request: Request) -> Turn:
        conversation = Conversation(request)
        turn = self._turn_at(conversation.step)
        if turn.function:
            made = _turn(turn.function(request))
            parts, faults = made.parts, turn.faults + made.faults
        else:
            parts, faults = tuple(_filled(part, conversation) for part in turn.parts), turn.faults
        call_positions = count()
        numbered = (
            replace(part, id=call_id(request, next(call_positions))) if isinstance(part, ToolCall) else part
            for part in parts or _default_reply(conversation)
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


def _as_json(values: object) -> str:
    try:
        return msgspec.json.encode(values).decode()
    except (TypeError, ValueError) as error:
        raise UsageError(f"A model can only write JSON, so use plain values in a script. {error}") from None


def _filled(part: ReplyPart, conversation: Conversation) -> ReplyPart:
    """Fill in `{prompt}`, `{result}`, `{results}` and `{a_tool}`. Any other brace stays as it was typed."""
    is_json = isinstance(part, ToolCall) or part.text.startswith('{"')

    def value(placeholder: re.Match[str]) -> str:
        text = conversation.placeholders.get(placeholder[1])
        if text is None:
            return placeholder[0]
        return msgspec.json.encode(text).decode()[1:-1] if is_json else text  # it stands inside a JSON string

    if isinstance(part, ToolCall):
        return replace(part, arguments=_PLACEHOLDER.sub(value, part.arguments))
    return replace(part, text=_PLACEHOLDER.sub(value, part.text))


def _fingerprint(value: object) -> Any:
    """What a function will reply, as far as can be told without calling it: its code and its constants.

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
            with suppress(ValueError):  # the variable has no value yet
                if not callable(value.cell_contents):
                    return _fingerprint(value.cell_contents)
        case MethodType():
            return _fingerprint(value.__func__)
        case partial():
            return _fingerprint((value.func, value.args, tuple(value.keywords.items())))
    # Run ids depend on this, so a function tool counts under the name that its class had in release 0.1.0.
    return type(value).__qualname__.replace("FunctionTool", "Tool")


def _default_reply(conversation: Conversation) -> list[Text] | list[ToolCall]:
    """Calls of the tools if there are any, then JSON if there is a schema, and otherwise a stock answer."""
    request, prompt = conversation.request, conversation.prompt
    planned = analysis.planned_calls(request.tools, prompt)
    calls = planned[conversation.step : conversation.step + 1]
    if not conversation.step:
        data_tools = data_tools_of(request.tools)
        others = tuple(tool for tool in request.tools if tool.name not in data_tools)
        calls += [call for tool in _relevant_tools(others, prompt) for call in _default_calls(tool, prompt)]
    if calls:
        return calls
    if (schema := _output_schema(request)) is not None:
        results = [result.content for _, result in conversation.answered_calls]
        hints = PromptHints("\n".join([*results, prompt]))
        return [Text(_as_json(fake_value(schema, hints, optional=True)))]
    if fix := reply_to_fix(request.messages[-1]):
        return [Text(fix)]
    answer = f"This is a **simulated** answer to “{_shorten(prompt, 120)}”"
    if not conversation.answered_calls:
        return [Text(f"{answer}\n\nA real model would reply here, streaming word by word in the same way.")]
    planned_names = {call.name for call in planned}
    findings = "\n".join(
        (call.name in planned_names and analysis.finding(call, result)) or _describe_call(call, result)
        for call, result in conversation.answered_calls
    )
    return [Text(f"{answer}\n\n{findings}")]


def _output_schema(request: Request) -> Json | None:
    """A server that can't enforce a schema gets it at the end of the system prompt."""
    if request.output:
        return request.output.schema
    _, is_stated, stated = (request.system or "").rpartition("fit this JSON Schema:\n")
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(stated, type=Json) if is_stated else None
    return None


def _relevant_tools(tools: tuple[ToolSpec, ...], prompt: str) -> list[ToolSpec]:
    """The tools whose names share the start of a word with the prompt, or else all of them."""
    stems = {word[:5] for word in words_in(prompt) if len(word) > 2}
    return [tool for tool in tools if stems & {word[:5] for word in words_in(tool.name)}] or list(tools)


def _default_calls(tool: ToolSpec, prompt: str) -> list[ToolCall]:
    """One call; or, where a tool takes just a name and the prompt holds several, a call for each."""
    hints = PromptHints(prompt)
    calls = [fake_value(tool.parameters, hints, optional=False)]
    takes_a_name = hints.used_a_name and len(tool.parameters.get("required", ())) == 1
    while takes_a_name and hints.names and len(calls) < _MAX_PARALLEL_CALLS:
        calls.append(fake_value(tool.parameters, hints, optional=False))
    return [ToolCall("", tool.name, _as_json(arguments)) for arguments in calls]


def _describe_call(call: ToolCall, result: ToolResult) -> str:
    try:
        arguments = ", ".join(f"{k}={v!r}" for k, v in msgspec.json.decode(call.arguments, type=dict).items())
    except msgspec.DecodeError:
        arguments = call.arguments
    verb = "failed with" if result.is_error else "returned"
    return f"- {_code(f'{call.name}({arguments})')} {verb} {_code(result.content)}"


def _code(text: str) -> str:
    return "`" + (_shorten(text, 200).replace("`", "'") or " ") + "`"


def _shorten(text: str, width: int) -> str:
    """Not `one_line`, which differs in details: an answer may be part of a later prompt, and so of a run's id."""
    line = re.sub(r"\s+", " ", text[: width * 4]).strip()
    return line if len(line) <= width else line[: width - 1].rstrip() + "…"
