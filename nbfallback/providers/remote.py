"""A model behind HTTP: its routes, its price, and how long it waits for output.

A request that failed is not tried again here, except by another route if the server says that the first is wrong.
Every failure leaves as a new `ModelError` with no chained exception, since those may quote a key.
"""

import re
from collections.abc import Mapping
from contextlib import aclosing
from copy import copy
from functools import partial
from importlib import import_module
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import anyio
import msgspec
from msgspec.structs import replace

from nbfallback.errors import ModelError, UsageError
from nbfallback.messages import Json, Request, Response, Usage, as_request
from nbfallback.providers import keys, ollama
from nbfallback.providers.auth import ApiKey, Auth
from nbfallback.providers.clouds import HttpRequest
from nbfallback.providers.endpoint import Endpoint
from nbfallback.providers.failures import advised
from nbfallback.providers.model import ModelStream, Reply
from nbfallback.providers.routes import Route, find_routes
from nbfallback.providers.settings import FREE, Settings, listed_cost, read_prices, read_settings
from nbfallback.providers.wire.reader import Reader
from nbfallback.providers.wire.turn import whole_turn
from nbfallback.providers.wire.writer import Writer
from nbfallback.text import clip, well_formed

if TYPE_CHECKING:
    from nbfallback.providers.http import HttpStream

MAX_MESSAGE = 1000
TRAILER_SECONDS = 5.0
"""How long to wait for usage after a finish reason, and for an error's body after its status."""
CLOSE_SECONDS = 0.25
"""How long to wait for the body to end after its last event, which only serves to reuse the connection."""


class _Codec(NamedTuple):
    route: Route
    writer: Writer
    reader_type: type[Reader]


class RemoteModel:
    def __init__(
        self,
        name: str,
        endpoint: Endpoint,
        *,
        api_key: ApiKey | None,
        api_key_name: str | None,
        settings: Json | None,
        prices: Mapping[str, float] | None,
        first_output_timeout: float,
        idle_timeout: float,
    ) -> None:
        self.spec = f"{endpoint.provider}/{name}"
        self.first_output_timeout, self.idle_timeout = first_output_timeout, idle_timeout
        self._endpoint = endpoint
        self._routes, cloud = find_routes(endpoint, name)
        self._auth = Auth(endpoint, cloud, api_key, api_key_name)
        self._use_settings(read_settings(settings))

        is_cloud_model = endpoint.preset.hosted_url is not None and name.endswith(("-cloud", ":cloud"))
        is_local = endpoint.preset.local and not endpoint.is_hosted and not is_cloud_model
        self._cuts_prompts = is_local and endpoint.provider == "ollama"
        default_prices = FREE if is_local else None
        self._prices = default_prices if prices is None else read_prices(prices)

    def _use_settings(self, settings: Settings) -> None:
        self._settings = settings
        self._codecs = [self._codec_for(route) for route in self._routes]

    def _codec_for(self, route: Route) -> _Codec:
        module = import_module(f"nbfallback.providers.wire.{route.codec}")  # only those in use
        settings = replace(self._settings, extra_body=(route.extra_body or {}) | (self._settings.extra_body or {}))
        writer = module.RequestWriter(self.spec, route.model, settings, route.dialect, route.maker)
        return _Codec(route, writer, module.ReplyReader)

    def __repr__(self) -> str:
        return f"<Model {self.spec} at {self._endpoint.url}>"

    @property
    def identity(self) -> Json:
        """A cloud's URL still has its fields, so that a run replays for someone with no region or project set."""
        return {"endpoint": self._endpoint.url, "settings": msgspec.to_builtins(self._settings)}

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        read_settings(settings)  # refuses what is not a dict, before it is merged
        changed = copy(self)
        changed._use_settings(read_settings({**msgspec.to_builtins(self._settings), **settings}))  # noqa: SLF001
        return changed

    def check_ready(self) -> None:
        try:
            if self._endpoint.url is None:
                raise self._endpoint.missing_url()
            self._auth.check_ready()
        except ModelError as error:
            error.model = self.spec
            raise

    def check_request(self, request: Request) -> None:
        self._codecs_that_take(request)

    def _codecs_that_take(self, request: Request) -> list[_Codec]:
        """Azure, for one, takes a PDF only on Responses."""
        codecs, refusals = [], []
        for codec in self._codecs:
            try:
                codec.writer.check_request(request)
                codecs.append(codec)
            except UsageError as refusal:
                refusals.append(refusal)
        if not codecs:
            raise refusals[0]
        return codecs

    def price(self, usage: Usage | None, served_model: str | None = None) -> float | None:
        if self._prices == FREE:
            return 0.0
        if usage is None:
            return None
        if self._prices:
            return self._prices.cost(usage)
        route, writer, _ = self._codecs[0]
        if route.price_list is None:
            return None
        names = [writer.model, served_model]  # OpenRouter's `:free` is only in the name that was asked for
        if route.price_list == "azure":
            names.reverse()  # a deployment's name says nothing of its model
        costs = (listed_cost(route.price_list, name, usage) for name in names if name)
        return next((cost for cost in costs if cost is not None), None)

    def stream(self, request: str | Request, /) -> ModelStream:
        return ModelStream(self._reply(as_request(request)))

    async def _reply(self, request: Request) -> Reply:
        self.check_ready()
        wrong_routes: list[ModelError] = []
        for codec in self._codecs_that_take(request):
            turn = whole_turn(codec.writer, codec.reader_type, request, partial(self._exchange, codec))
            has_begun = False
            try:
                async with aclosing(turn) as items:
                    async for item in items:
                        has_begun = True
                        if isinstance(item, Response):
                            await self._check_prompt_was_whole(codec.route, request, item)
                            if wrong_routes:  # later requests start with the route that worked
                                self._codecs = [codec, *(other for other in self._codecs if other is not codec)]
                        yield item
                return
            except ModelError as error:
                if has_begun or not codec.route.is_wrong(error):
                    raise
                wrong_routes.append(error)
        raise wrong_routes[0]

    async def _open(self, route: Route, path: str, headers: dict[str, str], body: bytes) -> "HttpStream":
        from nbfallback.providers.http import HttpStream  # late: a replay needs no httpx

        unsigned = HttpRequest(route.address(path), {"content-type": "application/json", **headers}, body)
        signed = await self._auth.authorize(unsigned, route.key_header, self.first_output_timeout)
        return HttpStream(signed.url, signed.headers, body, max(self.first_output_timeout, self.idle_timeout))

    async def _exchange(self, codec: _Codec, request: Request, body: bytes, reader: Reader) -> Reply:
        """One request and its reply."""
        route, writer, _ = codec
        timeout, interruption = self.first_output_timeout, None
        try:
            http = await self._open(route, writer.path, writer.headers(request, self._endpoint.headers), body)
            async with http:
                waiting_since = monotonic()
                await http.send(timeout, min(timeout, TRAILER_SECONDS), on_refusal=reader.read_refusal)
                socket_timeout_suffices = False
                while reader.failure is None:
                    if socket_timeout_suffices:  # a cancel scope for each chunk would double the cost of a delta
                        chunk = await anext(http.chunks, None)
                    else:
                        with anyio.fail_after(_time_left(reader, timeout, waiting_since)):
                            chunk = await anext(http.chunks, None)
                    if chunk is None:
                        http.mark_reusable()
                        break
                    events = reader.feed(chunk)
                    for event in events:
                        yield event
                    if events or reader.is_working(self.idle_timeout):
                        # The clock restarts after the yields, so that a slow consumer is not a silent model.
                        timeout, waiting_since = self.idle_timeout, monotonic()
                    mid_reply = bool(events) and not reader.finish
                    socket_timeout_suffices = mid_reply and self.idle_timeout >= self.first_output_timeout
        except TimeoutError:
            nothing = "No more output" if reader.reply.has_output else "No output"
            interruption = ModelError(f"{nothing} came within {timeout:g} s.", kind="timeout")
        except ModelError as error:
            interruption = error
        for event in reader.end():
            yield event
        outcome = self._outcome(reader, interruption)
        if isinstance(outcome, ModelError):
            interruption = chunk = None  # they are not redacted, and a verbose traceback shows locals
            raise outcome
        yield outcome

    def _outcome(self, reader: Reader, interruption: ModelError | None) -> Response | ModelError:
        is_billed = reader.billed is not None and self._prices is None
        cost = reader.billed if is_billed else self.price(reader.usage, reader.served_model)
        if reader.finish and reader.failure is None:  # an interruption after the finish signal does not matter
            return reader.response(self.spec, cost)
        failure = reader.failure or interruption
        if failure is None:
            failure = ModelError("The stream ended with no finish signal.", kind="incomplete")
        message = keys.redact(well_formed(failure.message), self._auth.secrets())
        message = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", message).strip()
        error = ModelError(
            clip(message, MAX_MESSAGE),  # clipped after redaction, so that no half of a key is left
            kind=failure.kind,
            http_status=failure.http_status,
            retry_after=failure.retry_after,
            model=self.spec,
            partial_text=reader.reply.text_so_far(),
            usage=reader.usage,
            cost=cost,
        )
        return advised(error, self._advice_on(error) or failure.advice)

    def _advice_on(self, error: ModelError) -> str | None:
        preset = self._endpoint.preset
        if error.kind == "network" and preset.local and not self._endpoint.is_hosted:
            return f"Check that the server is running. If it is at another address, set {preset.base_url_names[0]}."
        return self._auth.refused() if error.kind == "auth" else None

    async def _check_prompt_was_whole(self, route: Route, request: Request, response: Response) -> None:
        if not self._cuts_prompts or response.usage is None:
            return
        tokens = response.usage.input_tokens
        was_cut = ollama.was_surely_cut(request, tokens)
        if not was_cut and ollama.may_have_been_cut(request, tokens):
            was_cut = await self._ollama_refuses(route, request)
        if was_cut:
            raise ollama.cut_prompt_error(response, tokens)

    async def _ollama_refuses(self, route: Route, request: Request) -> bool:
        """Any other failure proves nothing, as with a proxy that serves only Chat Completions."""
        own_api = replace(route, url=route.url.removesuffix("/v1"))
        try:
            http = await self._open(
                own_api, "/api/chat", self._endpoint.headers, ollama.fit_check(route.model, request)
            )
            async with http:
                await http.send(self.first_output_timeout, error_body_timeout=TRAILER_SECONDS)
        except (ModelError, TimeoutError) as error:
            return isinstance(error, ModelError) and error.kind == "context_overflow"
        return False


def _time_left(reader: Reader, timeout: float, waiting_since: float) -> float:
    """Seconds to wait for the next chunk. Once the reply has finished, the rest is worth only a short wait."""
    deadline = waiting_since + timeout
    if reader.finish:
        grace = CLOSE_SECONDS if reader.closed else TRAILER_SECONDS
        deadline = min(deadline, max(reader.finished_at, waiting_since) + grace)
    left = deadline - monotonic()
    if left <= 0:
        raise TimeoutError
    return left
