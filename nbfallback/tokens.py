"""How many tokens a request has, judged without a tokenizer."""

import json
import re
from collections.abc import Iterator
from itertools import chain

from nbfallback.messages import Document, Image, Message, Reasoning, Request, Text, ToolCall, ToolResult

Piece = str | int
"""A text that is sent, or a number of tokens for whatever is not text."""

CHARACTERS_PER_TOKEN = 4
IMAGE_TOKENS, PAGE_TOKENS = 1000, 1500
MESSAGE_TOKENS = 4
"""What a chat template puts round each message."""

# About what tokenizers make one token of: a word or a piece of a long one, a digit, a mark, or a rarer character.
_TOKEN = re.compile(r"[A-Z]?[a-z]{1,8}|[A-Z]{1,3}| (?=\d)|[!-/:-@\[-`{-~]{1,2}|\s{2,}|\n|[\u0100-\u052f]{1,2}|\S")
_PAGE = re.compile(rb"/Type\s{0,3}/Page\b")


def rough_tokens(request: Request) -> int:
    """By length alone. It is quick enough for every request, and is corrected by the counts that come back."""
    characters = _characters(_pieces_around_messages(request))
    for message in request.messages:
        known = message.encodings  # Every step sends the whole history, so each turn is measured once.
        if "characters" not in known:
            known["characters"] = _characters(_pieces_of(message))
        characters += known["characters"]
    return characters // CHARACTERS_PER_TOKEN


def estimated_tokens(request: Request) -> int:
    """By the kinds of characters, which is closer for tables, code and most languages other than English."""
    pieces = chain(_pieces_around_messages(request), *map(_pieces_of, request.messages))
    return sum(_TOKEN.subn("", piece)[1] if isinstance(piece, str) else piece for piece in pieces)


def _characters(pieces: Iterator[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, str) else piece * CHARACTERS_PER_TOKEN for piece in pieces)


def _pieces_around_messages(request: Request) -> Iterator[Piece]:
    yield MESSAGE_TOKENS * (len(request.messages) + 1)
    yield request.system or ""
    for tool in request.tools:
        yield f"{tool.name} {tool.description} {json.dumps(tool.parameters)}"
    if request.output:
        yield json.dumps(request.output.schema)


def _pieces_of(message: Message) -> Iterator[Piece]:
    for part in message.parts:
        if isinstance(part, Text | Reasoning):
            yield part.text
        elif isinstance(part, ToolCall):
            yield part.arguments
        elif isinstance(part, ToolResult):
            yield part.content
            yield from map(_media_tokens, part.media)
        else:
            yield _media_tokens(part)


def _media_tokens(media: Image | Document) -> int:
    if isinstance(media, Image):
        return IMAGE_TOKENS
    return PAGE_TOKENS * max(len(_PAGE.findall(media.data)), 1)
