"""A model behind HTTP: where its requests go, with which key, and how long it waits for output.

A vendor's key from the environment goes only to that vendor's URL or to its own base-URL variable. The key is
looked up for each request, so a model can be built, pickled and replayed without one.

A request is never retried here. Every failure leaves as a new `ModelError` with no chained exception, since
those may quote a key.
"""

import os
import re
from base64 import b64encode
from collections.abc import Mapping
from importlib import import_module
from time import monotonic
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import anyio
import msgspec

from nbfallback.errors import ModelError, UsageError
from nbfallback.messages import Json, Request, Response, Usage, as_request
from nbfallback.providers import keys
from nbfallback.providers.model import ModelStream, Reply
from nbfallback.providers.presets import Dialect, Preset
from nbfallback.providers.settings import FREE, listed_cost, read_prices, read_settings
from nbfallback.providers.wire.reader import Reader
from nbfallback.providers.wire.writer import Writer
from nbfallback.text import clip, well_formed

MAX_MESSAGE = 1000
TRAILER_SECONDS = 5.0
"""How long to wait for usage after a finish reason, and for an error's body after its status."""
CLOSE_SECONDS = 0.25
"""How long to wait for the body to end after its last event, which only serves to reuse the connection."""
_FRAMING_HEADERS = {"content-length", "transfer-encoding", "accept-encoding"}


class Endpoint:
    """A provider's base URL, and the credentials that may be sent to it."""

    def __init__(
        self,
        provider: str,
        preset: Preset,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        api_key_name: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if api_key is not None and (api_key_name or not isinstance(api_key, str)):
            raise UsageError("Give either api_key, as a string, or api_key_name.")
        self.provider, self.preset = provider, preset
        url_in_environment = os.environ.get(preset.base_url_name or "", "").strip()
        url = base_url or url_in_environment or preset.base_url
        parts = _split_url(url, "base_url" if base_url else preset.base_url_name)
        self.url = _api_root(parts, preset) if url else None
        """Free of credentials. None for a provider that has no usual URL and was given none."""
        self._query = _query(parts)
        self._headers = {**_basic_auth(parts), **_checked_headers(headers or {})}
        self._password = unquote(parts.password or parts.username or "")

        self.is_hosted = self._is_at(preset.hosted_url)
        at_usual_url = self.is_hosted or self._is_at(preset.base_url)
        at_azure = provider == "azure" and bool(re.match(r"https://[^/]+\.azure\.com/", self.url or ""))
        self.is_vendor = at_usual_url or at_azure
        self._gets_usual_key = not base_url or at_usual_url or self._is_at(url_in_environment)

        self._api_key = None if api_key is None else keys.trim(api_key)
        usual_names = preset.key_names if self._gets_usual_key else ()
        self._key_names = (keys.variable_name(api_key_name),) if api_key_name else usual_names
        has_auth_header = "authorization" in self._headers or preset.key_header in self._headers
        key_is_optional = has_auth_header or (preset.local and not self.is_hosted)
        self._needs_key = bool(api_key_name) or (bool(usual_names) and not key_is_optional)
        keys.watch(self._key_names, self._api_key)

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__ = state
        keys.watch(self._key_names, self._api_key)  # the process that unpickles it must redact its key too

    def _is_at(self, url: str | None) -> bool:
        return url is not None and "://" in url and self.url == _api_root(urlsplit(url), self.preset)

    def address(self, path: str) -> str:
        separator = "&" if "?" in path else "?"
        return f"{self.url}{path}{separator}{self._query}" if self._query else f"{self.url}{path}"

    def headers(self) -> dict[str, str]:
        """The key's header and the user's own. Raises if no request can be made."""
        if self.url is None:
            error = ModelError(f"{self.provider} has no endpoint.", kind="not_found")
            error.advice = f"Set {self.preset.base_url_name}, or give a base URL."
            raise error
        if problem := self._key_problem():
            raise problem
        found = self._find_key()
        if found is None:
            return self._headers
        name, key = found
        if self.preset.key_header == "authorization" or name.endswith("_AUTH_TOKEN"):
            return {"authorization": f"Bearer {key}", **self._headers}
        return {self.preset.key_header: key, **self._headers}

    def _find_key(self) -> tuple[str, str] | None:
        return ("api_key", self._api_key) if self._api_key else keys.find(self._key_names)

    def _key_problem(self) -> ModelError | None:
        """The error is returned, not raised, so that no frame of its traceback holds the key."""
        name, key = self._find_key() or ("", "")
        if key and not keys.is_sendable(key):
            message = f"The key in {name} holds a line break, a space or a character outside ASCII."
            advice = "Copy the key again."
        elif not key and self._needs_key:
            message = f"There is no key: {' or '.join(self._key_names)} is not set."
            advice = "Set it in the environment."
            if self._key_names == self.preset.key_names:
                advice = f"Set it in the environment, or run `%agent login {self.provider}` in a notebook."
        else:
            return None
        error = ModelError(message, kind="auth")
        error.advice = advice
        return error

    def advice_on_refusal(self) -> str | None:
        """Why no key was sent, if the user may have expected one."""
        if self._gets_usual_key or not self.preset.key_names or self._find_key():
            return None
        name = self.preset.key_names[0]
        return f"{name} is not sent to another URL. Name this server's key with api_key_name (--api-key-name)."

    def secrets(self) -> list[str]:
        """Everything that must be hidden if a server repeats it in an error."""
        _, key = self._find_key() or ("", "")
        values = [value for _, value in parse_qsl(self._query) if not re.match(r"\d{4}-\d\d-\d\d", value)]
        for header in self._headers.values():
            values += [header, *header.split()[1:]]  # also the token alone, without its "Bearer"
        # Most short values are switches, such as `1`, and hiding those would garble the message.
        return [key, self._password, *(value for value in values if len(value) >= 6)]


def _split_url(url: str | None, source: str | None) -> SplitResult:
    if not url:
        return urlsplit("")
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in parts.netloc:
            return parts
    except (ValueError, AttributeError):
        pass
    # The value is not repeated: it may hold a password, or be a key in the wrong place.
    raise UsageError(f"{source or 'base_url'} is not a URL such as https://host/v1 or http://localhost:8000/v1.")


def _api_root(parts: SplitResult, preset: Preset) -> str:
    """The URL that a protocol's path is added to. Users give it with or without that path and the API version."""
    path = re.sub(r"/(chat/completions|responses|messages)$", "", parts.path.rstrip("/"))
    if preset.api_path and not re.search(r"/v\d\w*$|/deployments/", path):
        path = path.removesuffix(preset.api_path.rpartition("/")[0]) + preset.api_path
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}{path}"


def _query(parts: SplitResult) -> str:
    version = os.environ.get("OPENAI_API_VERSION", "").strip()
    if version and "/openai/deployments/" in parts.path and not parts.query:
        return f"api-version={version}"
    return parts.query


def _basic_auth(parts: SplitResult) -> dict[str, str]:
    if not (parts.username or parts.password):
        return {}
    pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    return {"authorization": f"Basic {b64encode(pair.encode()).decode()}"}


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise UsageError("Give headers as a dict of names and values.")
    checked = {str(name).lower(): keys.trim(str(value)) for name, value in headers.items() if value is not None}
    for name, value in checked.items():
        if not re.fullmatch(r"[a-z0-9!#$%&'*+.^_`|~-]+", name):
            raise UsageError("A header's name may hold only letters, digits and marks such as '-'.")
        if name in _FRAMING_HEADERS:
            raise UsageError(f"The header {name} is set by nbfallback. Leave it out.")
        if not re.fullmatch(r"[ -~]*", value):
            raise UsageError(f"The header {name} holds a line break or a character outside ASCII.")
    return checked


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
        protocol, dialect = preset.protocol, preset.dialect
        if not endpoint.is_vendor:
            protocol = preset.protocol_elsewhere or protocol
            if preset.price_list == "openai" and not re.match(r"gpt-\d|o\d", name):
                dialect = Dialect()  # neither the URL nor the model is OpenAI's, so this is some other server
        codec = import_module(f"nbfallback.providers.wire.{protocol.replace('-', '_')}")  # only the one in use
        self._writer: Writer = codec.RequestWriter(self.spec, name, read_settings(settings), dialect)
        self._reader_type: type[Reader] = codec.ReplyReader

        is_cloud_model = preset.hosted_url is not None and name.endswith(("-cloud", ":cloud"))
        is_free = preset.local and not endpoint.is_hosted and not is_cloud_model
        default_prices = FREE if is_free else None
        self._prices = default_prices if prices is None else read_prices(prices)
        self._price_list = preset.price_list if endpoint.is_vendor else None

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

    def price(self, usage: Usage | None, served_model: str | None = None) -> float | None:
        if self._prices == FREE:
            return 0.0
        if usage is None:
            return None
        if self._prices:
            return self._prices.cost(usage)
        if self._price_list is None:
            return None
        names = [self._writer.model, served_model]  # OpenRouter's `:free` is only in the name that was asked for
        if self._price_list == "azure":
            names.reverse()  # a deployment's name says nothing of its model
        costs = (listed_cost(self._price_list, name, usage) for name in names if name)
        return next((cost for cost in costs if cost is not None), None)

    def stream(self, request: str | Request, /) -> ModelStream:
        return ModelStream(self._reply(as_request(request)))

    async def _reply(self, request: Request) -> Reply:
        from nbfallback.providers.http import HttpStream  # late: a replay needs no httpx

        self.check_ready()
        writer, reader = self._writer, self._reader_type()
        timeout, interruption = self.first_output_timeout, None
        try:
            async with HttpStream(
                self._endpoint.address(writer.path),
                writer.headers(request, self._endpoint.headers()),
                writer.body(request),
                read_timeout=max(timeout, self.idle_timeout),
            ) as http:
                waiting_since = monotonic()
                await http.send(timeout, error_body_timeout=min(timeout, TRAILER_SECONDS))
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
                    if events:  # the clock restarts after the yields, so that a slow consumer is not a silent model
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
        cost = self.price(reader.usage, reader.served_model)
        if reader.finish and reader.failure is None:  # an interruption after the finish signal does not matter
            return reader.response(self.spec, cost)
        failure = reader.failure or interruption
        if failure is None:
            failure = ModelError("The stream ended with no finish signal.", kind="incomplete")
        message = keys.redact(well_formed(failure.message), self._endpoint.secrets())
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
        if error.kind == "auth":
            error.advice = self._endpoint.advice_on_refusal() or error.advice
        return error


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
