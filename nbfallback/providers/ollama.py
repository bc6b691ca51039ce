"""Finds out whether Ollama cut a prompt short.

When a prompt does not fit the model's context, Ollama's Chat Completions API drops the oldest turns, then part of the
last one, and answers as usual. Its own API can be told to refuse instead, so a reply that may have been to a shortened
prompt is checked there, with a request for one token.
"""

from base64 import b64encode

import msgspec

from nbfallback.errors import ModelError
from nbfallback.messages import Image, Json, Request, Response, ToolResult
from nbfallback.providers.failures import advised
from nbfallback.providers.wire.reader import parse_arguments
from nbfallback.providers.wire.writer import encode

SMALLEST_CONTEXT = 2048
"""The smallest that any version of Ollama chooses, in tokens."""


def was_surely_cut(request: Request, input_tokens: int) -> bool:
    """Every word is at least one token."""
    words = sum(len(message["content"].split()) for message in _messages(request))
    return words > SMALLEST_CONTEXT and input_tokens < words


def may_have_been_cut(request: Request, input_tokens: int) -> bool:
    if len(request.messages) > 1:  # any number of turns may be missing, so the count says nothing
        return len(fit_check("", request)) > SMALLEST_CONTEXT  # no token is shorter than a byte
    # A single turn is cut to the size of the context, or to one token less, and such sizes are round numbers.
    return input_tokens > 1 and any(size % 256 == 0 or size % 500 == 0 for size in (input_tokens, input_tokens + 1))


def fit_check(model: str, request: Request) -> bytes:
    """The body of a request to `/api/chat` that fails if this prompt does not fit."""
    tools = [{"type": "function", "function": msgspec.structs.asdict(tool)} for tool in request.tools]
    options = {"stream": False, "truncate": False, "options": {"num_predict": 1}}
    return encode({"model": model, "messages": _messages(request), "tools": tools, **options})


def _messages(request: Request) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": request.system}] if request.system else []
    for turn in request.messages:
        if turn.role == "tool":
            messages += [
                {"role": "tool", "content": part.content} for part in turn.parts if isinstance(part, ToolResult)
            ]
            continue
        images = [b64encode(part.data).decode() for part in turn.parts if isinstance(part, Image)]
        calls = [
            {"function": {"name": call.name, "arguments": parse_arguments(call.arguments) or {}}}
            for call in turn.tool_calls
        ]
        messages.append({"role": turn.role, "content": turn.text, "images": images, "tool_calls": calls})
    return messages


def cut_prompt_error(response: Response, input_tokens: int) -> ModelError:
    error = ModelError(
        f"The prompt does not fit the model's context, and Ollama passed on only {input_tokens:,} tokens of it.",
        kind="context_overflow",
        model=response.model,
        partial_text=response.text,
        usage=response.usage,
        cost=response.cost,
    )
    return advised(error, "Shorten it, or give Ollama a longer context, as with OLLAMA_CONTEXT_LENGTH=32768.")
