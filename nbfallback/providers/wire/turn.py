"""One turn of a model. It is nearly always one exchange with the server, and takes more in two cases.

- The server refuses something optional that we asked for, so the request is sent again without it.
- The server pauses in the middle of its own tools, and must be asked to go on.

Neither is a retry: no request is ever sent twice.
"""

from collections.abc import Callable
from contextlib import aclosing

from msgspec.structs import replace

from nbfallback.errors import ModelError
from nbfallback.messages import Message, Request, Response, Usage
from nbfallback.providers.model import Reply
from nbfallback.providers.wire.reader import Reader
from nbfallback.providers.wire.writer import Writer

MAX_CONTINUATIONS = 10
"""A turn that is still paused after this many counts as cut short."""

Exchange = Callable[[Request, bytes, Reader], Reply]
"""Sends a request's body once, and feeds the reply to the reader."""


async def whole_turn(writer: Writer, reader_type: type[Reader], request: Request, exchange: Exchange) -> Reply:
    writer.check_request(request)
    history, continuations = request.messages, 0
    so_far: Response | None = None
    while True:
        body, reader = writer.body(request), reader_type()
        try:
            async with aclosing(exchange(request, body, reader)) as reply:
                async for item in reply:
                    if isinstance(item, Response):
                        so_far = _joined(so_far, item)
                    else:
                        yield item
        except ModelError as error:
            if request.tools and (rejected := reader.response_with_rejected_call(writer.spec, error)):
                so_far = _joined(so_far, rejected)
                break
            if not reader.reply.has_output and writer.note_refusal(error) and writer.body(request) != body:
                continue
            if so_far:
                _add_earlier_exchanges(error, so_far)
            raise
        if so_far is None or not reader.paused or continuations == MAX_CONTINUATIONS:
            break
        continuations += 1
        request = replace(request, messages=(*history, so_far.message))
    if so_far:
        yield so_far


def _joined(earlier: Response | None, later: Response) -> Response:
    if earlier is None:
        return later
    return replace(
        later,
        message=Message("assistant", earlier.message.parts + later.message.parts, later.message.origin),
        usage=Usage.total([earlier.usage, later.usage]),
        cost=None if earlier.cost is None or later.cost is None else earlier.cost + later.cost,
    )


def _add_earlier_exchanges(error: ModelError, earlier: Response) -> None:
    """They were paid for, although the turn has failed."""
    error.partial_text = earlier.text + error.partial_text
    error.usage = Usage.total([earlier.usage, error.usage])
    error.cost = None if earlier.cost is None else earlier.cost + (error.cost or 0.0)
