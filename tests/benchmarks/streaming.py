"""Streaming peers and floors. Each takes (url, models) and returns `ask`, which yields text deltas.

Imports are inside the functions, so that a process pays only for the peer it measures.
"""

import ssl
from collections.abc import AsyncIterator, Callable
from functools import cache
from typing import Any

Ask = Callable[[], AsyncIterator[str]]
PROMPT: Any = [{"role": "user", "content": "hi"}]
KEY = "mock"


@cache
def tls() -> ssl.SSLContext:
    """One context for all floor clients: loading the CA bundle is most of a client's cost."""
    import certifi

    return ssl.create_default_context(cafile=certifi.where())


@cache
def decoder() -> Callable[[bytes | str], str]:
    import msgspec

    class Delta(msgspec.Struct):
        content: str | None = None

    class Choice(msgspec.Struct):
        delta: Delta

    class Chunk(msgspec.Struct):
        choices: list[Choice]

    decode = msgspec.json.Decoder(Chunk).decode

    def text(data: bytes | str) -> str:
        choices = [] if data in (b"[DONE]", "[DONE]") else decode(data).choices
        return (choices[0].delta.content or "") if choices else ""

    return text


async def split(chunks: AsyncIterator[bytes]) -> AsyncIterator[str]:
    text, rest = decoder(), b""
    async for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data: "):
                yield text(line[6:])


def bare_httpx(url: str, models: list[str]) -> Ask:
    """The floor: split lines and decode them, with no error handling."""
    import httpx

    client = httpx.AsyncClient(base_url=url, verify=tls(), timeout=60)

    async def ask() -> AsyncIterator[str]:
        for model in models:
            body = {"model": model, "messages": PROMPT, "stream": True}
            async with client.stream("POST", "/v1/chat/completions", json=body) as response:
                if response.status_code != 200:
                    await response.aread()  # an unread body would cost the connection
                    continue
                async for part in split(response.aiter_bytes()):
                    yield part
                return

    return ask


def litellm_router(url: str, models: list[str]) -> Ask:
    import litellm

    litellm.telemetry, litellm.suppress_debug_info = False, True
    shared = {"api_base": f"{url}/v1", "api_key": KEY, "max_retries": 0}
    router = litellm.Router(
        model_list=[{"model_name": m, "litellm_params": {"model": f"openai/{m}", **shared}} for m in models],
        fallbacks=[{models[0]: models[1:]}] if models[1:] else [],
        num_retries=0,
    )

    async def ask() -> AsyncIterator[str]:
        async for chunk in await router.acompletion(model=models[0], messages=PROMPT, stream=True):
            if chunk.choices:
                yield chunk.choices[0].delta.content or ""

    return ask


def pydantic_model(url: str, models: list[str]) -> Any:
    from openai import AsyncOpenAI
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0))
    chain = [OpenAIChatModel(model, provider=provider) for model in models]
    return FallbackModel(*chain) if chain[1:] else chain[0]


def pydantic_agent(url: str, models: list[str]) -> Ask:
    from pydantic_ai import Agent

    agent = Agent(pydantic_model(url, models))

    async def ask() -> AsyncIterator[str]:
        async with agent.run_stream("hi") as result:
            async for part in result.stream_text(delta=True, debounce_by=None):
                yield part

    return ask


def pydantic_direct(url: str, models: list[str]) -> Ask:
    """FallbackModel without an Agent around it."""
    from pydantic_ai import ModelRequest, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
    from pydantic_ai.direct import model_request_stream

    model = pydantic_model(url, models)

    async def ask() -> AsyncIterator[str]:
        async with model_request_stream(model, [ModelRequest.user_text_prompt("hi")]) as stream:
            async for event in stream:
                if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                    yield event.delta.content_delta
                elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    yield event.part.content

    return ask


def langchain_models(url: str, models: list[str]) -> list[Any]:
    from langchain_openai import ChatOpenAI

    shared: Any = {"base_url": f"{url}/v1", "api_key": KEY, "max_retries": 0, "use_responses_api": False}
    return [ChatOpenAI(model=model, **shared) for model in models]


def langchain_fallbacks(url: str, models: list[str]) -> Ask:
    first, *rest = langchain_models(url, models)
    chain = first.with_fallbacks(rest) if rest else first

    async def ask() -> AsyncIterator[str]:
        async for chunk in chain.astream("hi"):
            yield chunk.content

    return ask


def nbfallback_models(url: str, models: list[str]) -> list[Any]:
    from nbfallback import resolve_model

    return [resolve_model(f"openai-chat/{model}", base_url=f"{url}/v1", api_key=KEY) for model in models]


def nbfallback_chain(url: str, models: list[str]) -> Ask:
    from nbfallback import TextDelta, with_model_fallback

    chain = with_model_fallback(nbfallback_models(url, models))

    async def ask() -> AsyncIterator[str]:
        async with chain.stream("hi") as stream:
            async for event in stream:
                if isinstance(event, TextDelta):
                    yield event.text

    return ask


STREAMING: dict[str, Callable[[str, list[str]], Ask]] = {
    "floor": bare_httpx,
    "litellm": litellm_router,
    "pydantic-ai": pydantic_agent,
    "pydantic-ai-direct": pydantic_direct,
    "langchain": langchain_fallbacks,
    "nbfallback": nbfallback_chain,
}
