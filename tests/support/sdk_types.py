"""Checks of a request's body against the official SDKs' request types."""

import json
from collections.abc import Mapping
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict


def fits(value, shape):
    """Stricter than pydantic, which lets unknown keys through and checks iterables only when they are read."""
    origin, arguments = get_origin(shape), get_args(shape)
    if shape in (Any, object):
        return True
    if origin in (Union, UnionType):
        return any(fits(value, choice) for choice in arguments)
    if origin is Literal:
        return value in arguments
    if is_typeddict(shape):
        fields = get_type_hints(shape)
        required = {
            n for n, hint in get_type_hints(shape, include_extras=True).items() if "Required[" in str(hint)[:30]
        }
        known = isinstance(value, dict) and required <= value.keys() <= fields.keys()
        return known and all(fits(item, fields[name]) for name, item in value.items())
    if origin and issubclass(origin, Mapping):
        return isinstance(value, dict) and all(fits(item, arguments[1]) for item in value.values())
    if hasattr(origin, "__iter__"):
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    return isinstance(value, origin or shape)


def fits_openai_chat(body):
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

    return fits(body, CompletionCreateParamsStreaming)


def fits_openai_responses(body):
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    return fits(body, ResponseCreateParamsStreaming)


def fits_anthropic(body):
    from anthropic.types import message_create_params
    from anthropic.types.beta import message_create_params as beta

    params = beta if "block_binding" in body.get("thinking", ()) else message_create_params
    return fits(body, params.MessageCreateParamsStreaming)


def fits_gemini(body):
    from google.genai import types

    class Body(BaseModel, extra="forbid"):
        contents: list[types.Content]
        systemInstruction: types.Content | None = None
        tools: list[types.Tool] | None = None
        toolConfig: types.ToolConfig | None = None
        generationConfig: types.GenerationConfig | None = None

    try:
        return bool(Body.model_validate_json(json.dumps(body)))
    except ValueError:
        return False


def fits_mistral(body):
    from mistralai.client.models import ChatCompletionStreamRequest

    return _holds(ChatCompletionStreamRequest.model_validate(body).model_dump(by_alias=True), body)


def _holds(parsed, sent):
    """Whether the SDK kept all that was sent. It drops fields that it does not know, and wraps unknown types."""
    if isinstance(sent, dict):
        return isinstance(parsed, dict) and all(name in parsed and _holds(parsed[name], sent[name]) for name in sent)
    if isinstance(sent, list):
        return len(parsed) == len(sent) and all(map(_holds, parsed, sent))
    return parsed == sent
