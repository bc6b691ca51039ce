"""The turns that come before a run's prompt: those given as `history`, and how many to drop when they do not fit.

A turn is a prompt with all that led to its answer. It is dropped whole, so that no tool call loses its result.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, Literal

from nbfallback.errors import UsageError
from nbfallback.messages import LONGEST_PROMPT, Message, Request, Text
from nbfallback.text import clip, did_you_mean, well_formed
from nbfallback.tokens import rough_tokens

History = Sequence[Mapping[str, Any]]
Turn = Sequence[Message]

KEPT_SHARE = 2 / 3
"""How much of the earlier turns is kept after an overflow. The room that is left over lasts for several more turns."""
_EXAMPLE = '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]'


def read_history(history: History | None) -> tuple[Message, ...]:
    """Messages that start with the user, alternate, and end with the assistant, as the strictest providers require."""
    if history is None:
        return ()
    if not isinstance(history, list | tuple):
        hint = " To continue a run, give it as after=." if hasattr(type(history), "fork") else ""
        raise UsageError(f"history is a list such as {_EXAMPLE}, not a {type(history).__name__}.{hint}")
    given = [_read_message(f"history[{position}]", item) for position, item in enumerate(history)]
    size = sum(len(text) for _, text in given)
    if size > LONGEST_PROMPT:
        raise UsageError(f"history has {size:,} characters; the limit is {LONGEST_PROMPT:,}. Send less.")
    if given and given[0][0] == "assistant":
        given.insert(0, ("user", "(the conversation begins)"))
    if given and given[-1][0] == "user":
        given.append(("assistant", "(no reply)"))
    return tuple(
        Message(role, (Text(well_formed("\n\n".join(text for _, text in group))),))
        for role, group in groupby(given, key=lambda message: message[0])
    )


def _read_message(name: str, item: Any) -> tuple[Literal["user", "assistant"], str]:
    if not isinstance(item, Mapping):
        raise UsageError(f"{name} is a {type(item).__name__}, not a dict. Write history={_EXAMPLE}.")
    role, content = item.get("role"), item.get("content")
    for key, value in item.items():
        # An SDK's messages have further keys. Leaving out one that is empty loses nothing.
        if key not in ("role", "content") and value:
            hint = did_you_mean(str(key), ["role", "content"])
            raise UsageError(f"{name} has the key {key!r}, and only 'role' and 'content' can be sent.{hint}")
    if role in ("system", "developer"):
        raise UsageError(f"{name} is a system prompt. Give that as Agent(system=...).")
    if role not in ("user", "assistant"):
        raise UsageError(f"The role of {name} is 'user' or 'assistant', not {clip(repr(role), 40)}.")
    if not isinstance(content, str):
        raise UsageError(f"The content of {name} is a string, not a {type(content).__name__}.")
    if not content.strip():
        raise UsageError(f"The content of {name} is empty. Leave that message out.")
    return "user" if role == "user" else "assistant", content


def turns_in(history: Sequence[Message]) -> list[Turn]:
    return [history[start : start + 2] for start in range(0, len(history), 2)]


def how_many_to_drop(turns: Sequence[Turn]) -> int:
    """At least one. Providers word their limits in too many ways to read, so it is a share of the turns' size."""
    sizes = [rough_tokens(Request(tuple(turn))) for turn in turns]
    left, dropped = sum(sizes), 0
    wanted = left * KEPT_SHARE
    while left > wanted:
        left -= sizes[dropped]
        dropped += 1
    return dropped
