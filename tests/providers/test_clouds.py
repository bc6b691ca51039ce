"""Bedrock, Vertex and Azure. Each request is compared with the one that the vendor's SDK sends to the same server."""

import asyncio
import json
import pickle
import sys
from datetime import datetime
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from nbfallback import Agent, resolve_model, with_model_fallback
from nbfallback.messages import Usage
from nbfallback.providers import auth
from tests.support.asking import ask, error_of
from tests.support.clouds import (
    claude_events,
    converse_events,
    event_stream,
    token,
    use_azure_identity,
    use_google_account,
)
from tests.support.upstream import HANG, Upstream, answer, refusal, refusing_url, self_signed, stream, whole
from tests.support.vendors import Anthropic, Gemini, Responses

pytestmark = pytest.mark.anyio
CLAUDE = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
NOVA = "us.amazon.nova-pro-v1:0"
PROFILE = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/a1b2"
AWS_KEYS = {
    "AWS_ACCESS_KEY_ID": "TESTKEYID",
    "AWS_SECRET_ACCESS_KEY": "test/secret+0123456789",
    "AWS_SESSION_TOKEN": "test-session-0123456789",
}
HI = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
LIMIT = {"max_tokens": 50}


@pytest.fixture
def setenv(monkeypatch):
    return lambda **variables: [monkeypatch.setenv(name, value) for name, value in variables.items()]


@pytest.fixture
def aws(setenv, monkeypatch):
    """Credentials, and a clock that stands still, so that equal requests have equal signatures."""
    setenv(**AWS_KEYS, AWS_REGION="eu-west-1")
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: datetime(2027, 1, 1))


def claude_says(words):
    return event_stream(claude_events(Anthropic().says(words)))


@pytest.mark.parametrize("model", [NOVA, PROFILE])
@pytest.mark.parametrize("bearer", [False, True], ids=["signed", "bearer"])
async def test_converse_is_sent_as_boto3_sends_it(model, bearer, aws, setenv):
    import boto3

    setenv(SSL_CERT_FILE=str(Path("own.pem").resolve()), AWS_CA_BUNDLE="own.pem")
    with Upstream(event_stream(converse_events("Hel", "lo")), tls=self_signed(Path("own.pem"))) as server:
        setenv(AWS_ENDPOINT_URL_BEDROCK_RUNTIME=server.url, **({"AWS_BEARER_TOKEN_BEDROCK": "key"} if bearer else {}))
        reply = await ask(resolve_model(f"bedrock/{model}", settings=LIMIT))
        client = boto3.Session(region_name="eu-west-1").client("bedrock-runtime")
        # Only the spacing differs, but a signature covers every byte.
        client.meta.events.register("before-sign", lambda request, **_: setattr(request, "data", ours.body))
        client.meta.events.register("before-call", lambda params, **_: bodies.append(params["body"]))
        ours, bodies = server.requests[0], []
        messages = [{"role": "user", "content": [{"text": "hi"}]}]
        events = list(
            client.converse_stream(modelId=model, messages=messages, inferenceConfig={"maxTokens": 50})["stream"]
        )
        client.close()
    theirs = server.requests[1]
    assert ours.target == theirs.target
    assert ours.json == json.loads(bodies[0])
    for name in ("authorization", "x-amz-date", "x-amz-security-token", "content-type", "host"):
        assert ours.headers.get(name) == theirs.headers.get(name)
    assert ours.headers["authorization"].startswith("Bearer key" if bearer else "AWS4-HMAC-SHA256")
    assert reply.text == "".join(e["contentBlockDelta"]["delta"]["text"] for e in events if "contentBlockDelta" in e)
    assert reply.usage == Usage(9, 3, cache_read_tokens=2)


async def test_claude_on_bedrock_is_sent_as_anthropics_sdk_sends_it(aws):
    from anthropic import AnthropicBedrock
    from anthropic._cloud_clients.aws._auth import get_auth_headers

    headers = {"anthropic-beta": "one,two"}
    with Upstream(claude_says("Hello")) as server:
        reply = await ask(resolve_model(f"bedrock/{CLAUDE}", base_url=server.url, settings=LIMIT, headers=headers))
        with AnthropicBedrock(base_url=server.url, default_headers=headers) as client:
            events = list(client.messages.create(model=CLAUDE, messages=HI, stream=True, **LIMIT))
    ours, theirs = server.requests
    assert ours.target == theirs.target
    assert ours.json == theirs.json | {"anthropic_version": "bedrock-2023-05-31"}
    for name in ("accept", "content-type", "anthropic-version", "anthropic-beta", "x-amz-security-token"):
        assert ours.headers.get(name) == theirs.headers.get(name)
    assert reply.text == "".join(event.delta.text for event in events if event.type == "content_block_delta") == "Hello"
    unset = dict.fromkeys(["aws_access_key", "aws_secret_key", "aws_session_token", "profile"])
    signed = get_auth_headers(
        method="POST",
        url=server.url + ours.target,
        headers={name: ours.headers[name] for name in ("accept", "content-type")},
        data=ours.body,
        region="eu-west-1",
        service_name="bedrock",
        **unset,
    )
    assert ours.headers["authorization"] == signed["Authorization"]
    assert reply.cost > 0


@pytest.mark.parametrize(
    ("name", "variables", "region"),
    [
        (NOVA, {"AWS_REGION": "eu-west-1"}, "eu-west-1"),
        (NOVA, {"AWS_REGION_NAME": '"us-gov-west-1"'}, "us-gov-west-1"),
        (NOVA, {"AWS_PROFILE": "work"}, "ap-south-1"),
        (f"converse/us-west-2/{NOVA}", {"AWS_REGION": "eu-west-1"}, "us-west-2"),
        (PROFILE, {"AWS_REGION": "us-east-1"}, "eu-west-1"),
    ],
)
async def test_the_region_decides_the_host_and_the_signature(name, variables, region, setenv, sent_to):
    Path("AWS_CONFIG_FILE").write_text("[profile work]\nregion = ap-south-1\n")
    setenv(**AWS_KEYS, **variables)
    request = await sent_to(resolve_model(f"bedrock/{name}"))
    assert request.target.startswith(f"https://bedrock-runtime.{region}.amazonaws.com/model/")
    assert f"/{region}/bedrock/aws4_request" in request.headers["authorization"]


async def test_aws_keys_may_be_in_a_profile_or_in_dotenv_and_a_change_is_seen(setenv, sent_to):
    model = resolve_model(f"bedrock/us-east-1/{NOVA}")
    error = await error_of(model)
    assert (error.kind, "aws sso login" in error.advice) == ("auth", True)
    Path("AWS_SHARED_CREDENTIALS_FILE").write_text("[default]\naws_access_key_id=FILED\naws_secret_access_key=s\n")
    assert "Credential=FILED/" in (await sent_to(model)).headers["authorization"]
    Path(".env").write_text("AWS_ACCESS_KEY_ID=DOTENV\nAWS_SECRET_ACCESS_KEY=s\n")
    assert "Credential=DOTENV/" in (await sent_to(model)).headers["authorization"]
    setenv(**AWS_KEYS)
    assert "Credential=TESTKEYID/" in (await sent_to(model)).headers["authorization"]


@pytest.mark.parametrize(
    ("spec", "line"),
    [
        (f"bedrock/{NOVA}", "AWS_REGION=elsewhere.test/"),
        (f"bedrock/{NOVA}", "AWS_REGION=s3"),
        ("vertex/gemini-3-flash", "GOOGLE_CLOUD_LOCATION=elsewhere.test/"),
        ("vertex/gemini-3-flash", "GOOGLE_CLOUD_PROJECT=../other"),
    ],
)
async def test_a_region_that_would_change_the_url_is_refused(spec, line, sent_to):
    Path(".env").write_text(line)
    error = await error_of(resolve_model(spec, api_key="k"))
    assert f"{line.partition('=')[0]} in .env is not a name" in error.message


async def test_a_missing_region_or_project_is_named(sent_to):
    assert "Set AWS_REGION" in str(await error_of(resolve_model(f"bedrock/{NOVA}", api_key="k")))
    assert "Set GOOGLE_CLOUD_PROJECT" in str(await error_of(resolve_model("vertex/gemini-3-flash", api_key="k")))


async def test_what_aws_repeats_of_a_signed_request_is_redacted(aws):
    with Upstream(lambda request: whole(403, {"Message": f"No match for {request.headers}"})) as server:
        error = await error_of(resolve_model(f"bedrock/{NOVA}", base_url=server.url))
    assert error.kind == "auth"
    assert "'x-amz-security-token': '[redacted]'" in error.message


async def test_gemini_on_vertex_is_sent_as_googles_sdk_sends_it(monkeypatch, setenv):
    from google import genai

    with Upstream(token("ya29.one")) as tokens, Upstream(stream(*Gemini().says("Hello"))) as server:
        use_google_account(monkeypatch, tokens, quota_project_id="billed")
        setenv(GOOGLE_CLOUD_QUOTA_PROJECT="billed", GOOGLE_VERTEX_BASE_URL=server.url)
        reply = await ask(resolve_model("vertex_ai/europe-west4/gemini-2.0-flash", settings=LIMIT))
        with genai.Client(vertexai=True, project="own-project", location="europe-west4") as client:
            config = {"max_output_tokens": 50}
            list(client.models.generate_content_stream(model="gemini-2.0-flash", contents="hi", config=config))
    ours, theirs = server.requests
    assert (ours.target, ours.json) == (theirs.target, theirs.json)
    for name, value in {"authorization": "Bearer ya29.one", "x-goog-user-project": "billed"}.items():
        assert ours.headers[name] == theirs.headers[name] == value
    assert reply.text == "Hello"
    assert reply.cost > 0


async def test_claude_on_vertex_is_sent_as_anthropics_sdk_sends_it(monkeypatch, setenv):
    from anthropic import AnthropicVertex

    name = "claude-haiku-4-5@20251001"
    with Upstream(token("ya29.one")) as tokens, Upstream(stream(*Anthropic().says("Hello"))) as server:
        use_google_account(monkeypatch, tokens)
        setenv(ANTHROPIC_VERTEX_BASE_URL=f"{server.url}/v1", CLOUD_ML_REGION="us-east5")
        reply = await ask(resolve_model(f"vertex/{name}", settings=LIMIT))
        with AnthropicVertex(project_id="own-project") as client:
            list(client.messages.create(model=name, messages=HI, stream=True, **LIMIT))
    ours, theirs = server.requests
    assert ours.target == theirs.target
    assert ours.json == theirs.json | {"anthropic_version": "vertex-2023-10-16"}
    assert ours.headers.get("anthropic-version") == theirs.headers.get("anthropic-version")
    assert ours.headers["authorization"] == theirs.headers["authorization"] == "Bearer ya29.one"
    assert reply.text == "Hello"


@pytest.mark.parametrize("location", ["global", "us", "eu", "europe-west4"])
async def test_vertex_has_the_host_that_the_sdk_gives_each_location(location, setenv, sent_to):
    from anthropic import AnthropicVertex

    setenv(GOOGLE_CLOUD_PROJECT="p", GOOGLE_CLOUD_LOCATION=location)
    request = await sent_to(resolve_model("vertex/claude-opus-5-5", api_key="token"))
    with AnthropicVertex(region=location, project_id="p", access_token="token") as client:
        assert request.target.startswith(f"{client.base_url}projects/p/locations/{location}/publishers/anthropic/")


async def test_one_token_serves_many_models_until_it_expires_or_is_refused(monkeypatch, setenv):
    says = stream(*Gemini().says("ok"))
    scripts = token("ya29.expiring", seconds=1), token("ya29.second"), token("ya29.third")
    with Upstream(*scripts) as tokens, Upstream(*[says] * 9, refusal(401), says) as server:
        use_google_account(monkeypatch, tokens)
        setenv(GOOGLE_VERTEX_BASE_URL=server.url)
        model = resolve_model("vertex/gemini-3-flash")
        await ask(model)
        await asyncio.gather(*(ask(resolve_model(f"vertex/gemini-{number}")) for number in range(8)))
        assert "gcloud auth" in (await error_of(model)).advice
        await ask(model)
    sent = [request.headers["authorization"].removeprefix("Bearer ya29.") for request in server.requests]
    assert sent == ["expiring", *["second"] * 9, "third"]
    assert b"ya29" not in pickle.dumps(model)


async def test_a_token_server_that_is_down_or_silent_falls_back_and_a_refusal_does_not(monkeypatch, setenv):
    monkeypatch.setattr(auth, "CREDENTIAL_SECONDS", 2)
    with (
        refusing_url() as url,
        Upstream(whole(400, {"error": "invalid_grant"}), [HANG]) as tokens,
        Upstream() as server,
    ):
        setenv(GOOGLE_VERTEX_BASE_URL=server.url)
        chain = with_model_fallback(["vertex/gemini-3-flash", "sim/ok"])
        use_google_account(monkeypatch, tokens, token_uri=url)
        assert (await ask(chain)).attempts[0].outcome == "network"
        use_google_account(monkeypatch, tokens)
        error = await error_of(resolve_model("vertex/gemini-3-flash"))
        assert (error.kind, "invalid_grant" in error.message) == ("auth", True)
        assert (await error_of(resolve_model("vertex/gemini-3-flash"))).message == "No credentials came within 2 s."
    assert server.connections == 0


@pytest.mark.parametrize("spec", ["vertex/gemini-3-flash", "azure/mine"])
async def test_a_clouds_token_is_not_sent_to_another_url(spec, monkeypatch, setenv):
    with Upstream(token("real")) as tokens, Upstream(refusal(401)) as other:
        use_google_account(monkeypatch, tokens)
        use_azure_identity(monkeypatch, tokens)
        setenv(GOOGLE_CLOUD_PROJECT="p")
        assert "is not sent to another URL" in str(await error_of(other.model(spec)))
    assert "authorization" not in other.requests[0].headers
    assert tokens.connections == 0


async def test_a_failed_sign_in_says_why_the_key_that_is_set_was_not_used(setenv, sent_to):
    setenv(AZURE_OPENAI_API_KEY="k")
    error = await error_of(resolve_model("azure/m", base_url="https://another.openai.azure.com"))
    assert error.message.startswith("Signing in failed")
    assert "AZURE_OPENAI_API_KEY is not sent to another URL" in error.advice


async def test_a_credentials_file_that_dotenv_names_is_not_used(setenv, sent_to):
    Path(".env").write_text("GOOGLE_APPLICATION_CREDENTIALS=account.json\n")
    error = await error_of(resolve_model("vertex/gemini-3-flash"))
    assert error.message.startswith("GOOGLE_APPLICATION_CREDENTIALS is in .env, but it is read only from the env")


async def test_entra_id_is_sent_as_openais_sdk_sends_it(monkeypatch, setenv):
    from azure.identity import DefaultAzureCredential, get_bearer_token_provider
    from openai import AzureOpenAI, OpenAI

    with (
        Upstream(token("entra-token")) as tokens,
        Upstream(answer("Hello"), answer("Hello"), stream(*Responses().says("Hello"))) as server,
    ):
        use_azure_identity(monkeypatch, tokens)
        provider = get_bearer_token_provider(DefaultAzureCredential(), "https://cognitiveservices.azure.com/.default")
        setenv(AZURE_OPENAI_ENDPOINT=f"{server.url}/openai/deployments/mine", OPENAI_API_VERSION="2024-10-21")
        await ask(resolve_model("azure/mine"))
        with AzureOpenAI(azure_endpoint=server.url, azure_ad_token_provider=provider) as client:
            messages, options = [{"role": "user", "content": "hi"}], {"include_usage": True}
            list(client.chat.completions.create(model="mine", messages=messages, stream=True, stream_options=options))
        setenv(AZURE_OPENAI_ENDPOINT=server.url)
        await ask(resolve_model("azure/gpt-6-luna"))
        with OpenAI(base_url=f"{server.url}/openai/v1/", api_key=provider) as client:
            list(client.responses.create(**server.requests[-1].json))
    for ours, theirs in (server.requests[:2], server.requests[2:]):
        assert (ours.target, ours.json) == (theirs.target, theirs.json)
        assert ours.headers["authorization"] == theirs.headers["authorization"] == "Bearer entra-token"
        assert "api-key" not in ours.headers
    asked_for = {parse_qs(urlsplit(request.target).query)["resource"][0] for request in tokens.requests}
    assert asked_for == {"https://cognitiveservices.azure.com"}


async def test_claude_on_azure_is_sent_as_anthropics_sdk_sends_it():
    from anthropic import AnthropicFoundry

    with Upstream(stream(*Anthropic().says("Hello"))) as server:
        await ask(resolve_model("azure_ai/claude-haiku-4-5", base_url=server.url, api_key="k", settings=LIMIT))
        with AnthropicFoundry(base_url=f"{server.url}/anthropic/", api_key="k") as client:
            list(client.messages.create(model="claude-haiku-4-5", messages=HI, stream=True, **LIMIT))
    ours, theirs = server.requests
    assert (ours.target, ours.json, ours.headers["x-api-key"]) == (theirs.target, theirs.json, "k")


@pytest.mark.parametrize(
    ("spec", "package", "extra"),
    [
        (f"bedrock/{NOVA}", "botocore", "bedrock"),
        ("vertex/m", "google.auth", "vertex"),
        ("azure/m", "azure.identity", "azure"),
    ],
)
async def test_a_missing_extra_is_reported_before_any_request(spec, package, extra, monkeypatch, setenv, sent_to):
    monkeypatch.setitem(sys.modules, package, None)
    setenv(AZURE_OPENAI_ENDPOINT="https://mine.openai.azure.com", AWS_REGION="us-east-1", GOOGLE_CLOUD_PROJECT="p")
    error = await error_of(with_model_fallback(["sim/ok", spec]))
    assert f'pip install "nbfallback[{extra}]"' in str(error)
    with_token = await sent_to(resolve_model(spec, api_key=lambda: "token"))
    assert with_token.headers["authorization"] == "Bearer token"


def test_a_replay_needs_no_credentials_region_or_package(aws, monkeypatch):
    with Upstream(claude_says("Hello")) as server:
        model = resolve_model(f"bedrock/{CLAUDE}", base_url=server.url)
        Agent(model, journal="runs.db").run("hi")
    identity = resolve_model(f"bedrock/{CLAUDE}").identity
    for name in [*AWS_KEYS, "AWS_REGION"]:
        monkeypatch.delenv(name)
    monkeypatch.setitem(sys.modules, "botocore", None)
    assert Agent(model, journal="runs.db").run("hi").text == "Hello"
    assert resolve_model(f"bedrock/{CLAUDE}").identity == identity
