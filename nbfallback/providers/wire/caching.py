"""Decides which parts of a request are worth writing to a provider's prompt cache.

A write costs a quarter more than plain input, and a read a tenth as much or less. So a prefix is marked only if another
request is likely to start with it. Each model has a least length that it caches, from some hundreds of tokens up to
4,096. Its server counts the tokens, and ignores a mark on anything shorter at no charge.
"""

from nbfallback.messages import REPAIR_OPENING, Message, Reasoning, Request, Text, ToolCall, ToolResult, Value

SHORTEST_PREFIX = 1000
"""In characters. No model caches fewer, so such a request is left plain."""


class CachePlan(Value, frozen=True):
    system: bool = False
    """Mark the end of the tools and the system prompt."""
    opening: str = ""
    """Mark the end of this text, in the prompt that starts with it."""
    before_last_reply: bool = False
    """Mark where the previous request ended. A server looks back only some twenty blocks from a mark by itself."""
    whole: bool = False
    """Mark the end of this request."""
    unused_tail: bool = False
    """The request is long enough to be cached, and its end will not be sent again."""


def plan_caching(request: Request) -> CachePlan:
    prefix_size = _prefix_size(request)
    if not _is_long(request.messages, prefix_size):
        return CachePlan()
    has_long_prefix, opening = prefix_size >= SHORTEST_PREFIX, _opening(request.shared_opening)
    if request.tools:
        return CachePlan(system=has_long_prefix, opening=opening, before_last_reply=True, whole=True)
    is_follow_up = any(map(_is_prompt, request.messages[1:]))
    goes_on = is_follow_up and not request.shares_prefix  # rows share their earlier turns, but none is followed up
    return CachePlan(
        system=(goes_on or request.shares_prefix) and has_long_prefix,
        opening=opening,
        before_last_reply=is_follow_up,
        whole=goes_on,
        unused_tail=not goes_on,
    )


def _opening(shared: str) -> str:
    """The shared text up to the end of a line, or else of a word, since a mark splits the prompt in two."""
    for separator in "\n ":
        end = shared.rfind(separator) + 1
        if end >= SHORTEST_PREFIX and end > len(shared) // 2 and not shared[:end].isspace():
            return shared[:end]
    return ""


def _is_prompt(turn: Message) -> bool:
    return turn.role == "user" and not turn.text.startswith(REPAIR_OPENING)


def _prefix_size(request: Request) -> int:
    return len(request.system or "") + len(repr(request.tools)) + len(repr(request.output))


def _is_long(messages: tuple[Message, ...], size: int) -> bool:
    for part in (part for turn in messages for part in turn.parts):
        match part:
            case Text(text) | Reasoning(text) | ToolCall(arguments=text) | ToolResult(content=text, media=()):
                size += len(text)
            case _:
                return True  # an image or a document
        if size >= SHORTEST_PREFIX:
            return True
    return False
