"""What a model with no script says. The same request always gets the same reply."""

import re

import msgspec

from nbfallback.messages import Text, ToolCall, ToolResult, ToolSpec
from nbfallback.simulator.conversation import Conversation
from nbfallback.simulator.invent import Clues, invent, words_in

_MOST_PARALLEL_CALLS = 4


def improvise(conversation: Conversation) -> list[Text] | list[ToolCall]:
    request, prompt = conversation.request, conversation.prompt
    if request.tools and not conversation.replies:
        return [call for tool in _relevant(request.tools, prompt) for call in _calls(tool, prompt)]
    if request.output:
        results = [result.content for _, result in conversation.exchanges]
        clues = Clues("\n".join([*results, prompt]))
        return [Text(_json(invent(request.output.schema, clues, optional=True)))]
    answer = f"This is a **simulated** answer to “{_shorten(prompt, 120)}”"
    if not conversation.exchanges:
        return [Text(f"{answer}\n\nA real model would reply here, streaming word by word in the same way.")]
    findings = "\n".join(_finding(*exchange) for exchange in conversation.exchanges)
    return [Text(f"{answer}\n\n{findings}")]


def _relevant(tools: tuple[ToolSpec, ...], prompt: str) -> list[ToolSpec]:
    """The tools whose names the prompt touches on, or else all of them."""
    said = {word[:5] for word in words_in(prompt) if len(word) > 2}
    return [tool for tool in tools if said & {word[:5] for word in words_in(tool.name)}] or list(tools)


def _calls(tool: ToolSpec, prompt: str) -> list[ToolCall]:
    """One call; or, where a tool takes just a name and the prompt holds several, a call for each."""
    clues = Clues(prompt)
    calls = [invent(tool.parameters, clues, optional=False)]
    takes_a_name = clues.took_a_name and len(tool.parameters.get("required", ())) == 1
    while takes_a_name and clues.names and len(calls) < _MOST_PARALLEL_CALLS:
        calls.append(invent(tool.parameters, clues, optional=False))
    return [ToolCall("", tool.name, _json(arguments)) for arguments in calls]


def _finding(call: ToolCall, result: ToolResult) -> str:
    try:
        arguments = ", ".join(f"{k}={v!r}" for k, v in msgspec.json.decode(call.arguments, type=dict).items())
    except msgspec.DecodeError:
        arguments = call.arguments
    verb = "failed with" if result.is_error else "returned"
    return f"- {_code(f'{call.name}({arguments})')} {verb} {_code(result.content)}"


def _code(text: str) -> str:
    return "`" + (_shorten(text, 200).replace("`", "'") or " ") + "`"


def _shorten(text: str, width: int) -> str:
    line = re.sub(r"\s+", " ", text[: width * 4]).strip()
    return line if len(line) <= width else line[: width - 1].rstrip() + "…"


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
