"""Short ways to call a model in a test."""

import traceback
from pathlib import Path

import pytest

from nbfallback import ModelError
from nbfallback.messages import Message, Text
from tests.support.upstream import Upstream


def user(words):
    return Message("user", (Text(words),))


async def listen(model, request="hi"):
    """The deltas, and the response."""
    async with model.stream(request) as stream:
        return [event async for event in stream], await stream.result()


async def ask(model, request="hi"):
    return (await listen(model, request))[1]


async def error_of(model, request="hi"):
    with pytest.raises(ModelError) as caught:
        await ask(model, request)
    return caught.value


def everything_about(error):
    """With the locals of every frame of ours, as `%xmode Verbose` would show them."""
    told = traceback.TracebackException.from_exception(error, capture_locals=True)
    ours = [frame.locals for frame in told.stack if "tests" not in Path(frame.filename).parts]
    return f"{''.join(traceback.format_exception(error))} {error!r} {vars(error)} {error.__context__!r} {ours}"


async def reply_to(script, spec="openai-chat/m", **options):
    with Upstream(script) as server:
        return await ask(server.model(spec, **options))


async def error_from(script, spec="openai-chat/m", **options):
    with Upstream(script) as server:
        return await error_of(server.model(spec, **options))


async def body_for(spec, request="hi", **settings):
    """What that model sends."""
    with Upstream([b"HTTP/1.1 400 No\r\ncontent-length: 0\r\n\r\n"]) as server:
        await error_of(server.model(spec, settings=settings), request)
    return server.requests[0].json
