"""Which protocol a model speaks at an endpoint, under which URL and name.

Most models have one route. Where a name or a URL does not settle it, there is a second, which is tried if the server
says that the first is wrong.
"""

import re
from collections.abc import Callable
from urllib.parse import parse_qsl, unquote, urlencode

from msgspec.structs import replace

from nbfallback.errors import ModelError
from nbfallback.messages import Json, Value
from nbfallback.providers import environment
from nbfallback.providers.clouds import Aws, Azure, Cloud, GoogleCloud
from nbfallback.providers.endpoint import Endpoint
from nbfallback.providers.families import Maker, family_of
from nbfallback.providers.presets import AWS_REGION, GOOGLE_LOCATION, Dialect

AZURE_API_VERSION = "2025-04-01-preview"
"""For a deployment's own URL, which Azure refuses without a version."""


def _never(error: ModelError) -> bool:
    return False


class Route(Value, frozen=True):
    codec: str
    """The name of a module in `wire`."""
    url: str
    query: str
    model: str
    """The name that decides the model's rules and its price."""
    dialect: Dialect
    key_header: str
    price_list: str | None
    maker: Maker | None
    extra_body: Json | None = None
    is_wrong: Callable[[ModelError], bool] = _never
    """Whether a failure before any reply means that the next route should be tried."""

    def __repr__(self) -> str:
        return f"<Route {self.codec} at {self.url}>"  # the query may hold a secret

    def address(self, path: str) -> str:
        separator = "&" if "?" in path else "?"
        return f"{self.url}{path}{separator}{self.query}" if self.query else f"{self.url}{path}"


def find_routes(endpoint: Endpoint, name: str) -> tuple[list[Route], Cloud | None]:
    """The routes in the order to try them, and the cloud whose sign-in they may use."""
    preset = endpoint.preset
    usual = Route(
        codec=preset.protocol.replace("-", "_"),
        url=endpoint.url or "",
        query=endpoint.query,
        model=name,
        dialect=preset.dialect,
        key_header=preset.key_header,
        price_list=preset.price_list if endpoint.is_vendor or preset.own_hosts else None,
        maker=preset.maker if endpoint.is_vendor else None,
    )
    if not preset.is_built_in:
        return [usual], None
    match endpoint.provider:
        case "azure":
            return _azure(usual), Azure()
        case "bedrock":
            return _bedrock(usual, endpoint)
        case "vertex":
            return _vertex(usual)
        case "openai" | "openai-chat" | "openai-responses" if not endpoint.is_vendor:
            return _openai_elsewhere(usual, endpoint), None
        case "huggingface" if endpoint.is_vendor:
            return [_hugging_face(usual)], None
        case "fireworks" if "/" not in name:
            collection = "routers" if name.endswith("-fast") else "models"
            return [replace(usual, model=f"accounts/fireworks/{collection}/{name}")], None
        case _ if preset.former_url and endpoint.is_usual:
            former = replace(usual, url=preset.former_url, is_wrong=_is_another_program)
            return [replace(usual, is_wrong=_is_unreachable), former], None
    return [usual], None


def _is_unreachable(error: ModelError) -> bool:
    return error.kind == "network"


def _is_another_program(error: ModelError) -> bool:
    """Many programs listen on llama.cpp's former port, and their errors must not be taken for the model's."""
    return error.http_status not in (400, 500, 503) and "Invalid API Key" not in error.message


def _openai_elsewhere(route: Route, endpoint: Endpoint) -> list[Route]:
    route = _with_api_version(route)
    if family_of(route.model).maker != "openai":
        route = replace(route, dialect=Dialect())  # neither the URL nor the model is OpenAI's
    elif endpoint.variable:
        route = replace(route, price_list="openai")  # a gateway that stands in for OpenAI
    if endpoint.provider != "openai":
        return [route]
    responses = replace(route, codec="openai_responses", dialect=endpoint.preset.dialect)
    return _chat_and_responses(replace(route, codec="openai_chat"), responses)


def _chat_and_responses(chat: Route, responses: Route) -> list[Route]:
    """Not every server has Responses, and a deployment's name may hide a model that needs it."""
    responses = replace(responses, maker="openai", is_wrong=_lacks_responses)
    if family_of(chat.model).needs_responses:
        return [responses, chat]
    return [replace(chat, is_wrong=_asks_for_responses), responses]


def _lacks_responses(error: ModelError) -> bool:
    return error.http_status in (404, 405, 501)


def _asks_for_responses(error: ModelError) -> bool:
    words = r"/responses|responses api|chatCompletion operation does not work|requested operation is unsupported"
    return error.http_status in (400, 404) and re.search(words, error.message, re.IGNORECASE) is not None


def _azure(route: Route) -> list[Route]:
    """Azure's portal shows several kinds of URL for one resource."""
    resource, _, deployment = route.url.partition("/openai/deployments/")
    resource = re.sub(r"(/models)?/openai/v1$|(/anthropic)(/openai)?/v1$", "", resource)
    # The version that comes with a pasted URL is a date, which only a deployment's own URL takes.
    query = urlencode([item for item in parse_qsl(route.query) if not re.match(r"api-version=\d", "=".join(item))])
    current = replace(route, url=resource if resource.endswith("/v1") else f"{resource}/openai/v1", query=query)
    if re.match(r"https?://[^/]+\.models\.ai\.azure\.com", resource):  # one model, on a server of its own
        url = f"{resource.removesuffix('/v1')}/v1"
        return [replace(current, url=url, dialect=Dialect(), key_header="authorization")]
    if family_of(route.model).maker == "anthropic" or "/anthropic/" in route.url:
        url = f"{resource.removesuffix('/v1')}/anthropic/v1"
        return [replace(current, codec="anthropic", url=url, key_header="x-api-key", maker="anthropic")]
    responses = replace(current, codec="openai_responses")
    if deployment:
        responses = replace(responses, extra_body={"model": unquote(deployment)})
        return _chat_and_responses(_with_api_version(route), responses)
    return _chat_and_responses(current, responses)


def _with_api_version(route: Route) -> Route:
    if route.query or "/openai/deployments/" not in route.url:
        return route
    version = environment.value_of("OPENAI_API_VERSION", "AZURE_API_VERSION") or AZURE_API_VERSION
    return replace(route, query=urlencode({"api-version": version}))


def _bedrock(route: Route, endpoint: Endpoint) -> tuple[list[Route], Cloud]:
    """The name may start with a region, and with one of LiteLLM's words for an API, which is chosen here anyway."""
    region, model = _split_region(re.sub(r"^(converse|invoke)/", "", route.model), AWS_REGION)
    if in_url := re.search(rf"\.({AWS_REGION})\.", route.url):
        region = in_url[1]
    elif in_arn := re.match(rf"arn:[\w-]+:bedrock:({AWS_REGION}):", model):
        region = region or in_arn[1]
    route = replace(route, codec="bedrock_converse", model=model)
    if family_of(model).maker == "anthropic":
        betas = endpoint.headers.get("anthropic-beta", "").replace(",", " ").split()
        extra_body = {"anthropic_beta": betas} if betas else None
        route = replace(route, codec="bedrock_claude", extra_body=extra_body)
    return [route], Aws(region)


def _vertex(route: Route) -> tuple[list[Route], Cloud]:
    location, model = _split_region(route.model, GOOGLE_LOCATION)
    model = re.sub(r"^(publishers/)?(google|anthropic)/(models/)?(?=gemini|claude)", "", model)
    if family_of(model).maker == "anthropic":
        codec, version, collection = "vertex_claude", "v1", "publishers/anthropic"
    elif "/" in model:  # an open model, such as meta/llama-4-scout-17b-16e-instruct-maas
        codec, version, collection = "openai_chat", "v1", "endpoints/openapi"
    else:
        codec, version, collection = "gemini", "v1beta1", "publishers/google"
    url = route.url
    if "/projects/" not in url:
        url = url if re.search(r"/v\d\w*$", url) else f"{url}/{version}"
        url += "/projects/{project}/locations/{location}"
    if regional := re.match(rf"https://(?:({GOOGLE_LOCATION})-aiplatform|aiplatform\.(us|eu)\.rep)\.", url):
        location = regional[1] or regional[2]
    route = replace(route, codec=codec, url=f"{url}/{collection}", model=model)
    return [route], GoogleCloud(location)


def _split_region(name: str, pattern: str) -> tuple[str | None, str]:
    start, slash, rest = name.partition("/")
    return (start, rest) if slash and re.fullmatch(pattern, start) else (None, name)


def _hugging_face(route: Route) -> Route:
    """The router takes `OWNER/MODEL:HOST`, which LiteLLM writes as `HOST/OWNER/MODEL`. The host sets the price."""
    model = re.sub(r"^([^/]+)/([^/]+/[^/:]+)$", r"\2:\1", route.model)
    name, _, host = model.partition(":")
    price_list = f"huggingface_{host}" if host else None
    return replace(route, model=name, extra_body={"model": model}, price_list=price_list)
