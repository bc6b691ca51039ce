"""Naming models, registering providers, and prices."""

import pytest

from nbfallback import ModelError, UsageError, register_provider, resolve_model
from nbfallback.flags import split_commas
from nbfallback.messages import Usage
from nbfallback.providers.model import WrapperModel, with_settings
from nbfallback.providers.registry import resolve_candidates, split_spec
from tests.support.asking import ask, error_of, reply_to
from tests.support.upstream import DONE, Upstream, answer, refusal, stream, text, usage
from tests.support.vendors import Anthropic

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("spec", "parts"),
    [
        (" OpenAI:gpt-4o ", ("openai", "gpt-4o")),
        ("openrouter/meta/llama:free", ("openrouter", "meta/llama:free")),
        ("gemini/gemini-3-flash", ("google", "gemini-3-flash")),
        ("ollama_chat/qwen3:8b", ("ollama", "qwen3:8b")),
        ("together_ai/openai/gpt-oss-120b", ("together", "openai/gpt-oss-120b")),
        ("vertex_ai/claude-haiku-4-5@20251001", ("vertex", "claude-haiku-4-5@20251001")),
        ("anthropic-chat:claude-opus-5-5", ("anthropic", "claude-opus-5-5")),
        ("ollama:hf.co/a/b:Q4", ("ollama", "hf.co/a/b:Q4")),
    ],
)
def test_a_spec_splits_at_its_first_separator(spec, parts):
    assert split_spec(spec) == parts


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("opnai/gpt-4o", "Did you mean 'openai'"),
        ("claude/claude-opus-5-5", "Did you mean 'anthropic'"),
        ("gpt-4o", "Did you mean 'openai/gpt-4o'"),
        ("llama3:8b", "Did you mean 'ollama/llama3:8b'"),
        ("openai/", "no model"),
        ("", "provider/model"),
        (None, "provider/model"),
    ],
)
def test_a_mistyped_spec_gets_the_nearest_spelling(spec, words):
    with pytest.raises(UsageError, match=words):
        resolve_model(spec)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), None, "5"])
def test_a_timeout_is_a_positive_number(seconds):
    with pytest.raises(UsageError, match="idle_timeout"):
        resolve_model("sim/ok", idle_timeout=seconds)


@pytest.mark.parametrize(
    ("provider", "path", "target"),
    [
        ("ollama", "", "/v1/chat/completions"),
        ("ollama", "/v1/", "/v1/chat/completions"),
        ("openai", "/v1/chat/completions", "/v1/chat/completions"),
        ("groq", "", "/openai/v1/chat/completions"),
        ("groq", "/openai", "/openai/v1/chat/completions"),
        ("anthropic", "/gateway", "/gateway/v1/messages"),
        ("google", "?a=1", "/v1beta/models/m:streamGenerateContent?alt=sse&a=1"),
        ("azure", "/", "/openai/v1/chat/completions"),
        ("azure", "/openai/deployments/d", "/openai/deployments/d/chat/completions?api-version=2024-10-21"),
    ],
)
async def test_a_base_url_works_in_each_form_that_users_give(provider, path, target, monkeypatch):
    monkeypatch.setenv("OPENAI_API_VERSION", "2024-10-21")
    with Upstream(refusal(400)) as server:
        await error_of(server.model(f"{provider}/m", base_url=server.url + path))
    assert server.requests[0].target == target


def test_azure_asks_for_its_endpoint_only_when_it_is_used():
    model = resolve_model("azure/mine")
    with pytest.raises(ModelError, match="AZURE_OPENAI_ENDPOINT"):
        model.check_ready()


def test_identity_has_the_endpoint_and_settings_but_no_key_or_timeout():
    with Upstream() as server:
        plain = server.model(settings={"temperature": 0.0, "seed": None})
        keyed = server.model(settings={"temperature": 0}, api_key="k", headers={"a": "b"}, idle_timeout=1)
    assert repr(plain.identity) == repr(keyed.identity)
    assert plain.identity == {"endpoint": f"{server.url}/v1", "settings": {"temperature": 0}}


async def test_an_endpoint_of_ones_own(monkeypatch):
    with Upstream(Anthropic()) as server:
        register_provider("Lab", base_url=server.url, protocol="anthropic", api_key_name="LAB_API_KEY")
        assert "LAB_API_KEY" in str(await error_of(resolve_model("lab/m")))
        monkeypatch.setenv("LAB_API_KEY", "k")
        assert (await ask(resolve_model("lab:m"))).model == "lab/m"
    assert server.requests[0].target == "/v1/messages"
    assert server.requests[0].headers["x-api-key"] == "k"


@pytest.mark.parametrize("name", ["gemini", "fireworks", "bedrock"])
async def test_a_name_that_programs_may_have_registered_for_themselves_stays_theirs(name):
    with Upstream(answer("ok")) as server:
        register_provider(name, base_url=server.url)
        assert (await ask(resolve_model(f"{name}/m"))).model == f"{name}/m"
    assert (server.requests[0].target, server.requests[0].json["model"]) == ("/chat/completions", "m")


async def test_settings_can_be_added_to_a_model_that_is_already_made():
    with Upstream(answer("ok")) as server:
        model = server.model(settings={"seed": 1, "temperature": 1}, rpm=6000)
        changed = with_settings(WrapperModel(model), {"temperature": 0})
        await ask(changed)
        await ask(model)
    assert [(request.json["seed"], request.json["temperature"]) for request in server.requests] == [(1, 0), (1, 1)]
    assert changed.identity == server.model(settings={"temperature": 0, "seed": 1}).identity
    assert changed.stated_limits.rpm == 6000


def test_a_factory_gets_the_options_that_it_takes():
    register_provider("plain", lambda name: name)
    register_provider("tuned", lambda name, settings: (name, settings))
    assert resolve_model("plain/a/b") == "a/b"
    assert resolve_model("tuned/m", settings={"x": 1}) == ("m", {"x": 1})


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("openai", {"factory": str}, "built in"),
        ("a/b", {"factory": str}, "can't name"),
        ("lab", {}, "either"),
        ("lab", {"base_url": "no scheme"}, "not a URL"),
        ("lab", {"base_url": "unused", "protocol": "antropic"}, "Did you mean 'anthropic'"),
    ],
)
def test_a_mistaken_registration_is_refused(name, options, words):
    with pytest.raises(UsageError, match=words):
        register_provider(name, **options)


@pytest.mark.parametrize(
    ("model", "options", "specs"),
    [
        ("sim/429, sim:ok,", {}, ["sim/429", "sim/ok"]),
        (
            "groq/a,b",
            {"fallback_models": ["c", "vllm/d", "e"]},
            ["groq/a", "groq/b", "groq/c", "vllm/d", "groq/e"],
        ),
        ("a/b", {"provider": "openrouter", "fallback_models": ["qwen:7b"]}, ["openrouter/a/b", "openrouter/qwen:7b"]),
        ("groq/a", {"fallback_models": ["mistral:7b"], "fallback_provider": "ollama"}, ["groq/a", "ollama/mistral:7b"]),
    ],
)
def test_flags_name_candidates(model, options, specs):
    assert [candidate.spec for candidate in resolve_candidates(split_commas([model]), **options)] == specs


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("groq/a", {"fallback_models": ["mistral:7b"]}, "groq/mistral:7b or mistral/7b"),
        ("ollama/a,mistral:7b", {}, "ollama/mistral:7b or mistral/7b"),
        ("groq/a", {"fallback_provider": "ollama"}, "needs a --fallback-model"),
        ("", {"provider": "groq"}, "Name a model"),
    ],
)
def test_unclear_flags_are_refused(model, options, words):
    with pytest.raises(UsageError, match=words):
        resolve_candidates(split_commas([model]), **options)


async def test_the_endpoint_and_key_reach_the_primarys_provider_and_extras_the_primary(move_vendor, monkeypatch):
    monkeypatch.setenv("MINE", "k")
    with Upstream(answer("ok")) as custom, Upstream(answer("ok")) as local:
        move_vendor("vllm", local)
        move_vendor("groq", local)
        settings = {"seed": 1, "extra_body": {"x": 1}}
        names = ["groq/a", "b", "vllm/c"]
        for model in resolve_candidates(names, api_base=custom.url, api_key_name="MINE", settings=settings):
            await ask(model)
    sent = [(r.json["seed"], "x" in r.json, "authorization" in r.headers) for r in custom.requests + local.requests]
    assert sent == [(1, True, True), (1, False, True), (1, False, False)]
    assert len(local.requests) == 1


async def test_a_vendors_model_is_priced_from_the_list(move_vendor):
    with Upstream(stream(text("ok"), usage(1_000_000, 100_000, model="gpt-4o-2024-08-06"), DONE)) as server:
        move_vendor("openai-chat", server)
        listed, alias = (resolve_model(f"openai-chat/{name}", api_key="k") for name in ("gpt-4o", "unlisted"))
        assert [(await ask(model)).cost for model in (listed, alias)] == [3.5, 3.5]
    assert listed.price(Usage(1_000_000, cache_read_tokens=1_000_000)) == 1.25
    assert alias.price(Usage(1, 1)) is None


@pytest.mark.parametrize(
    ("spec", "cost"),
    [("openai/gpt-4o", None), ("ollama/m", 0), ("llamacpp/m", 0), ("vllm/m", 0), ("ollama/m:120b-cloud", None)],
)
async def test_another_endpoint_has_no_known_price_and_a_local_model_is_free(spec, cost):
    assert (await reply_to(answer("ok"), spec)).cost == cost


def test_prices_can_be_overridden():
    with Upstream() as server:
        model = server.model("vllm/m", prices={"input": 2, "output": 10, "cache_read": 1})
        assert model.price(Usage(3_000_000, 1_000_000, 1_000_000, 1_000_000)) == 2 + 10 + 1 + 2
        for prices, words in [
            ({"input": 1}, "output"),
            ({"inptu": 1}, "'input'"),
            ({"input": -1, "output": 1}, ">= 0"),
        ]:
            with pytest.raises(UsageError, match=words):
                server.model(prices=prices)
