"""A model behind HTTP: an endpoint, a codec and two deadlines.

It never retries. It yields only deltas that hold something, and then a `Response`. Every failure leaves as a
new `ModelError` with no chained exception, since those may quote a key.
"""

import re
from collections.abc import Mapping
from importlib import import_module
from time import monotonic

import anyio
import msgspec

from nbfallback.errors import ModelError
from nbfallback.messages import Json, Request, Response, Usage, as_request
from nbfallback.providers import keys
from nbfallback.providers.endpoint import Endpoint
from nbfallback.providers.failures import failure_of_reply
from nbfallback.providers.model import ModelStream, Reply
from nbfallback.providers.presets import Dialect
from nbfallback.providers.prices import FREE, listed_cost, read_prices
from nbfallback.providers.settings import read_settings
from nbfallback.providers.wire.reader import Reader
from nbfallback.providers.wire.writer import Writer
from nbfallback.text import well_formed

MAX_MESSAGE = 1000
TRAILER_SECONDS = 5.0
"""How long to wait for usage after a finish reason, and for an error's body after its status."""
CLOSE_SECONDS = 0.25
"""How long to wait for the body to end after its last event, which only serves to reuse the connection."""


class RemoteModel:
    def __init__(
        self,
        name: str,
        endpoint: Endpoint,
        *,
        settings: Json | None,
        prices: Mapping[str, float] | None,
        first_output_timeout: float,
        idle_timeout: float,
    ) -> None:
        self.spec = f"{endpoint.provider}/{name}"
        self.first_output_timeout, self.idle_timeout = first_output_timeout, idle_timeout
        self._endpoint = endpoint
        preset = endpoint.preset
        self.protocol = (not endpoint.is_vendor and preset.protocol_elsewhere) or preset.protocol
        # Behind an `openai` URL of the user's own there is usually some other server.
        imitation = preset.price_list == "openai" and not (endpoint.is_vendor or re.match(r"gpt-\d|o\d", name))
        codec = import_module(f"nbfallback.providers.wire.{self.protocol.replace('-', '_')}")
        dialect = Dialect() if imitation else preset.dialect
        self._writer: Writer = codec.RequestWriter(self.spec, name, read_settings(settings), dialect)
        self._reader: type[Reader] = codec.ReplyReader
        self._price_list = preset.price_list if endpoint.is_vendor else None
        hosted = endpoint.is_hosted or bool(preset.hosted_url and name.endswith(("-cloud", ":cloud")))
        self._prices = read_prices(prices) if prices is not None else FREE if preset.local and not hosted else None

    def __repr__(self) -> str:
        return f"<Model {self.spec} at {self._endpoint.url}>"

    @property
    def identity(self) -> Json:
        return {"endpoint": self._endpoint.url, "settings": msgspec.to_builtins(self._writer.settings)}

    def check_ready(self) -> None:
        try:
            self._endpoint.headers()
        except ModelError as error:
            error.model = self.spec
            raise

    def price(self, usage: Usage) -> float | None:
        return self._cost(usage, None)

    def _cost(self, usage: Usage | None, served_model: str | None) -> float | None:
        if self._prices == FREE:
            return 0.0
        if usage is None:
            return None
        if self._prices:
            return self._prices.cost(usage)
        if self._price_list is None:
            return None
        # An Azure deployment's name says nothing of its model, and OpenRouter's `:free` is not in the served one.
        names = (
            [served_model, self._writer.model] if self._price_list == "azure" else [self._writer.model, served_model]
        )
        costs = (listed_cost(self._price_list, name, usage) for name in names if name)
        return next((cost for cost in costs if cost is not None), None)

    def stream(self, request: str | Request, /) -> ModelStream:
        return ModelStream(self._reply(as_request(request)))

    async def _reply(self, request: Request) -> Reply:
        from nbfallback.providers.http import Exchange  # late: a replay needs no httpx

        self.check_ready()
        writer, reader = self._writer, self._reader()
        body = writer.body(request)
        first, idle = self.first_output_timeout, self.idle_timeout
        patience, failure = first, None
        try:
            async with Exchange(
                self._endpoint.address(writer.path),
                writer.headers(request, self._endpoint.headers()),
                body,
                read_timeout=max(first, idle),
            ) as exchange:
                since = monotonic()
                with anyio.fail_after(first):
                    await exchange.send()
                if exchange.status >= 300:
                    seconds = min(first, TRAILER_SECONDS)
                    raise failure_of_reply(exchange.status, exchange.headers, await exchange.error_body(seconds))
                chunks, flowing = exchange.chunks, False
                while reader.failure is None:
                    if flowing:
                        # The socket's own timeout is just right here, and a cancel scope would double our cost.
                        chunk = await anext(chunks, None)
                    else:
                        with anyio.fail_after(_time_left(reader, patience, since)):
                            chunk = await anext(chunks, None)
                    if chunk is None:
                        exchange.drained()
                        break
                    if events := reader.feed(chunk):
                        for event in events:
                            yield event
                        patience, since = idle, monotonic()  # a slow consumer is not the model's silence
                    flowing = bool(events) and idle >= first and not reader.finish
        except TimeoutError:
            waited = "No more output" if reader.draft.has_output else "No output"
            failure = ModelError(f"{waited} came within {patience:g} s.", kind="timeout")
        except ModelError as error:
            failure = error
        for event in reader.end():
            yield event
        outcome = self._outcome(reader, failure)
        if isinstance(outcome, ModelError):
            failure = chunk = None  # they are not redacted, and a verbose traceback shows locals
            raise outcome
        yield outcome

    def _outcome(self, reader: Reader, interruption: ModelError | None) -> Response | ModelError:
        cost = self._cost(reader.usage, reader.served_model)
        if reader.finish and reader.failure is None:  # what befell the connection afterwards does not matter
            return reader.response(self.spec, cost)
        failure = reader.failure or interruption
        failure = failure or ModelError("The stream ended with no finish signal.", kind="incomplete")
        error = ModelError(
            self._presentable(failure.message),
            kind=failure.kind,
            http_status=failure.http_status,
            retry_after=failure.retry_after,
            model=self.spec,
            partial_text=reader.draft.text_so_far(),
            usage=reader.usage,
            cost=cost,
        )
        if error.kind == "auth":
            error.advice = self._endpoint.advice_on_refusal() or error.advice
        return error

    def _presentable(self, message: str) -> str:
        """One line with no key and no control character. It is cut last, so that no half of a key is left."""
        message = keys.redact(well_formed(message), self._endpoint.secrets())
        message = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", message).strip()
        return message if len(message) <= MAX_MESSAGE else f"{message[:MAX_MESSAGE]}…"


def _time_left(reader: Reader, patience: float, since: float) -> float:
    now = monotonic()
    left = since + patience - now
    if reader.finish:
        grace = CLOSE_SECONDS if reader.closed else TRAILER_SECONDS
        left = min(left, max(reader.finished_at, since) + grace - now)
    if left <= 0:
        raise TimeoutError
    return left
