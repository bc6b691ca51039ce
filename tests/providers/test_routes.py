"""Which URL, protocol and name a model is asked by."""

import pickle

import pytest
from msgspec.structs import replace

from nbfallback import UsageError, resolve_model
from nbfallback.messages import Document, Message, Request, Text, Usage
from nbfallback.providers import registry
from nbfallback.providers.presets import PRESETS
from tests.support.asking import ask, error_of
from tests.support.upstream import Upstream, answer, refusal, refusing_url, stream, whole
from tests.support.vendors import Responses

pytestmark = pytest.mark.anyio
RESPONSE = stream(*Responses().says("ok"))
USE_RESPONSES = refusal(400, "Function tools with reasoning_effort are not supported. Use /v1/responses instead.")
AZURE = "https://mine.openai.azure.com"
FOUNDRY = "https://mine.services.ai.azure.com"


def paths(server):
    return [request.target for request in server.requests]


@pytest.mark.parametrize(
    ("spec", "variable", "root", "model", "is_priced"),
    [
        ("xai/grok-4.3", "XAI_API_KEY", "https://api.x.ai/v1", "grok-4.3", True),
        (
            "together_ai/openai/gpt-oss-120b",
            "TOGETHERAI_API_KEY",
            "https://api.together.xyz/v1",
            "openai/gpt-oss-120b",
            True,
        ),
        (
            "fireworks_ai/kimi-k2p5",
            "FIREWORKS_API_KEY",
            "https://api.fireworks.ai/inference/v1",
            "accounts/fireworks/models/kimi-k2p5",
            True,
        ),
        ("cerebras/gpt-oss-120b", "CEREBRAS_API_KEY", "https://api.cerebras.ai/v1", "gpt-oss-120b", True),
        (
            "huggingface/openai/gpt-oss-120b",
            "HF_TOKEN",
            "https://router.huggingface.co/v1",
            "openai/gpt-oss-120b",
            False,
        ),
        (
            "huggingface/together/openai/gpt-oss-120b",
            "HF_TOKEN",
            "https://router.huggingface.co/v1",
            "openai/gpt-oss-120b:together",
            True,
        ),
        ("lm_studio/qwen/qwen3-8b", "LM_STUDIO_API_KEY", "http://localhost:1234/v1", "qwen/qwen3-8b", True),
    ],
)
async def test_presets(spec, variable, root, model, is_priced, monkeypatch, sent_to):
    monkeypatch.setenv(variable, "k")
    request = await sent_to(resolve_model(spec))
    assert (request.target, request.json["model"]) == (f"{root}/chat/completions", model)
    assert request.headers["authorization"] == "Bearer k"
    assert (resolve_model(spec).price(Usage(1, 1)) is not None) == is_priced


@pytest.mark.parametrize(
    ("name", "pasted", "url", "model"),
    [
        ("gpt-6-luna", f"{AZURE}/", f"{AZURE}/openai/v1/responses", "gpt-6-luna"),
        (
            "gpt-6-luna",
            f"{AZURE}/openai/responses?api-version=2025-04-01-preview",
            f"{AZURE}/openai/v1/responses",
            "gpt-6-luna",
        ),
        (
            "gpt-6-luna",
            f"{AZURE}/openai/deployments/prod/chat/completions?api-version=2025-01-01",
            f"{AZURE}/openai/v1/responses",
            "prod",
        ),
        (
            "prod",
            f"{AZURE}/openai/deployments/prod/chat/completions?api-version=2025-01-01",
            f"{AZURE}/openai/deployments/prod/chat/completions?api-version=2025-01-01",
            "prod",
        ),
        (
            "prod",
            f"{AZURE}/openai/deployments/prod",
            f"{AZURE}/openai/deployments/prod/chat/completions?api-version=2025-04-01-preview",
            "prod",
        ),
        ("prod", f"{AZURE}/?api-version=2024-10-21&team=a", f"{AZURE}/openai/v1/chat/completions?team=a", "prod"),
        (
            "Phi-4",
            f"{FOUNDRY}/models/chat/completions?api-version=2024-05-01-preview",
            f"{FOUNDRY}/openai/v1/chat/completions",
            "Phi-4",
        ),
        (
            "Phi-4",
            "https://phi.eastus.models.ai.azure.com",
            "https://phi.eastus.models.ai.azure.com/v1/chat/completions",
            "Phi-4",
        ),
        ("prod", f"{FOUNDRY}/anthropic/v1/messages", f"{FOUNDRY}/anthropic/v1/messages", "prod"),
        ("claude-opus-5-5", f"{FOUNDRY}/anthropic/", f"{FOUNDRY}/anthropic/v1/messages", "claude-opus-5-5"),
    ],
)
async def test_an_azure_endpoint_works_as_it_is_pasted(name, pasted, url, model, monkeypatch, sent_to):
    monkeypatch.setenv("AZURE_API_BASE", pasted)
    monkeypatch.setenv("AZURE_API_KEY", "k")
    request = await sent_to(resolve_model(f"azure/{name}"))
    assert (request.target, request.json["model"]) == (url, model)


@pytest.mark.parametrize(("provider", "variable"), [("azure", "AZURE_OPENAI_ENDPOINT"), ("openai", "OPENAI_BASE_URL")])
async def test_a_model_that_needs_responses_gets_them_and_keeps_its_price(provider, variable, monkeypatch):
    with Upstream(RESPONSE) as server:
        monkeypatch.setenv(variable, f"{server.url}/openai/v1")
        reply = await ask(resolve_model(f"{provider}/gpt-6-luna", api_key="k"))
    assert paths(server) == ["/openai/v1/responses"]
    assert reply.cost == resolve_model("openai/gpt-6-luna", base_url="https://api.openai.com/v1").price(reply.usage) > 0


@pytest.mark.parametrize("provider", ["azure", "openai"])
@pytest.mark.parametrize(
    ("name", "scripts", "first", "second"),
    [
        ("my-deployment", (USE_RESPONSES, RESPONSE), "/v1/chat/completions", "/v1/responses"),
        ("gpt-6-luna", (whole(404, b"Not Found"), answer("ok")), "/v1/responses", "/v1/chat/completions"),
    ],
)
async def test_the_other_protocol_is_used_once_the_server_asks_for_it(provider, name, scripts, first, second):
    with Upstream(*scripts) as server:
        model = server.model(f"{provider}/{name}")
        assert [(await ask(model)).text for _ in range(2)] == ["ok", "ok"]
    assert paths(server) == [first, second, second]


async def test_a_pdf_goes_by_the_route_that_takes_one():
    request = Request((Message("user", (Text("Read it."), Document("application/pdf", b"%PDF", "a.pdf"))),))
    with Upstream(RESPONSE) as server:
        model = server.model("azure/my-deployment")
        model.check_request(request)
        await ask(model, request)
        with pytest.raises(UsageError, match="can't take"):
            server.model("cerebras/m").check_request(request)
    assert paths(server) == ["/v1/responses"]


@pytest.mark.parametrize("provider", PRESETS)
def test_every_providers_model_can_be_pickled_with_no_key(provider):
    model = resolve_model(f"{provider}/m")
    assert pickle.loads(pickle.dumps(model)).identity == model.identity


async def test_no_other_failure_is_tried_twice_and_the_telling_one_is_raised():
    with Upstream(refusal(503), refusal(400), USE_RESPONSES, refusal(404)) as server:
        errors = [await error_of(server.model("openai/mine")) for _ in range(3)]
    assert [error.http_status for error in errors] == [503, 400, 400]
    assert len(server.requests) == 4


async def test_llama_cpp_is_also_found_at_its_former_port_but_another_program_there_is_not_heard():
    with refusing_url() as url, Upstream(refusal(401, "Sign in"), answer("ok")) as former:
        preset = registry.PROVIDERS["llamacpp"]
        registry.PROVIDERS["llamacpp"] = replace(preset, base_url=url, former_url=f"{former.url}/v1")
        model = resolve_model("llamacpp/m")
        assert (await error_of(model)).kind == "network"
        assert (await ask(model)).text == "ok"
