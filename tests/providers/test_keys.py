"""Where a key goes, and where it must not."""

import asyncio
import os
import pickle
import threading
from pathlib import Path

import pytest

from nbfallback import Agent, ModelError, UsageError, resolve_model, with_model_fallback
from nbfallback.providers.registry import hold_key, list_providers
from tests.support.asking import ask, error_of, everything_about
from tests.support.kernel import Kernel
from tests.support.upstream import HEAD, Upstream, answer, refusal, stream, whole

pytestmark = pytest.mark.anyio
KEY = "fake-key/12345"


def echo(request):
    return f"{request.target} {request.headers}"


@pytest.mark.parametrize(
    ("provider", "variable", "header", "value", "target"),
    [
        ("openai", "OPENAI_API_KEY", "authorization", f"Bearer {KEY}", "/v1/responses"),
        ("anthropic", "ANTHROPIC_API_KEY", "x-api-key", KEY, "/v1/messages"),
        ("anthropic", "ANTHROPIC_AUTH_TOKEN", "authorization", f"Bearer {KEY}", "/v1/messages"),
        ("google", "GEMINI_API_KEY", "x-goog-api-key", KEY, "/v1/models/m:streamGenerateContent?alt=sse"),
        ("azure", "AZURE_OPENAI_API_KEY", "api-key", KEY, "/v1/chat/completions"),
        ("mistral", "MISTRAL_API_KEY", "authorization", f"Bearer {KEY}", "/v1/chat/completions"),
    ],
)
async def test_a_vendors_key_goes_to_that_vendor_alone(
    provider, variable, header, value, target, move_vendor, monkeypatch
):
    with Upstream(refusal(401)) as vendor, Upstream(refusal(401)) as other:
        move_vendor(provider, vendor)
        model = resolve_model(f"{provider}/m")
        monkeypatch.setenv(variable, f"\ufeff {KEY}\r\n")
        await error_of(model)
        error = await error_of(other.model(f"{provider}/m"))
    assert vendor.requests[0].headers[header] == value
    assert vendor.requests[0].target == target
    assert KEY not in echo(other.requests[0])
    assert "is not sent to another URL" in str(error)


async def test_the_base_url_variable_and_a_named_variable_are_trusted(monkeypatch):
    with Upstream(answer("ok")) as configured, Upstream(answer("ok")) as other:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{configured.url}/v1/")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        await ask(resolve_model("openai/m"))
        await ask(other.model("openai/m", api_key_name="OPENAI_API_KEY"))
    for server in (configured, other):
        [request] = server.requests
        assert request.target == "/v1/chat/completions"
        assert request.headers["authorization"] == f"Bearer {KEY}"


async def test_a_fallbacks_missing_key_is_reported_before_any_request(move_vendor):
    with Upstream(answer("ok")) as server:
        move_vendor("anthropic", server)
        error = await error_of(with_model_fallback([server.model(), "anthropic/m"]))
    assert error.kind == "auth"
    assert error.model == "anthropic/m"
    assert server.connections == 0
    assert "ANTHROPIC_API_KEY" in str(error)


async def test_a_held_key_is_used_but_never_pickled_or_exported(move_vendor):
    with Upstream(answer("ok")) as server:
        move_vendor("groq", server)
        model = resolve_model("groq/m")
        hold_key("groq", f"{KEY}\n")
        await ask(model)
        assert [info.name for info in list_providers() if info.has_key] == ["groq"]
        assert KEY not in f"{pickle.dumps(model)} {list(os.environ.values())} {list_providers()}"
        hold_key("groq", None)
        assert (await error_of(model)).kind == "auth"
    assert [request.headers["authorization"] for request in server.requests] == [f"Bearer {KEY}"]


@pytest.mark.parametrize("key", [f"{KEY}\nx-evil: 1", f"{KEY} x", f"{KEY}…"])
async def test_a_damaged_key_is_refused_unsent_and_unquoted(key):
    with Upstream(answer("ok")) as server:
        error = await error_of(server.model(api_key=key))
    assert error.kind == "auth"
    assert server.connections == 0
    assert "12345" not in everything_about(error)


@pytest.mark.parametrize(
    "script",
    [
        lambda request: refusal(401, echo(request)),
        lambda request: refusal(401, "x" * 985 + echo(request)[echo(request).index("fake") :]),
        lambda request: whole(502, f"<p>{echo(request)}</p>".replace("/", r"\/").encode()),
        lambda request: stream({"error": {"message": echo(request)}}),
        lambda request: stream(f"data: {echo(request)}\n\n".encode()),
        lambda request: [f"{echo(request)}\r\n\r\n".encode()],
        lambda request: [HEAD, f"{echo(request)}\r\n".encode()],
    ],
    ids=["401", "at the cut", "page", "in stream", "bad event", "bad status line", "bad chunk"],
)
@pytest.mark.parametrize("place", ["key", "function", "header", "query"])
async def test_an_echoed_secret_appears_nowhere(script, place):
    with Upstream(script) as server:
        options = {
            "key": {"api_key": f"{KEY}\n"},
            "function": {"api_key": lambda: KEY},
            "header": {"headers": {"X-Token": f"Token {KEY}"}},
            "query": {"base_url": f"{server.url}/v1?token={KEY}"},
        }
        model = server.model(**options[place])
        direct = await error_of(model)
        with pytest.raises(ModelError) as caught:
            await Agent(model, journal="runs.db", retries=0).arun("hi")
    assert KEY in echo(server.requests[0])
    stored = b"".join(path.read_bytes() for path in Path().glob("runs.db*") if path.is_file())
    assert b"openai-chat/m" in stored
    shown = f"{everything_about(direct)} {everything_about(caught.value)} {model!r} {vars(model)} {model.identity}"
    assert "fake-key" not in f"{shown} {stored}"


async def test_a_function_is_asked_for_each_request_and_its_values_are_redacted_everywhere():
    issued = iter(f"rotating-token-{number}" for number in range(10))

    async def next_token():
        return next(issued)

    with Upstream(answer("ok")) as server:
        for function in (lambda: next(issued), next_token, lambda: next_token()):
            model = server.model(api_key=function)
            model.check_ready()
            await ask(model)
        with pytest.raises(UsageError, match="holds an API key"):
            await Agent(model, journal=":memory:").arun("Is rotating-token-0 valid?")
    assert [r.headers["authorization"] for r in server.requests] == [f"Bearer rotating-token-{n}" for n in range(3)]


async def test_functions_that_block_hold_up_neither_each_other_nor_the_event_loop():
    all_here = threading.Barrier(50, timeout=60)  # more than the threads that anyio shares

    def slow_token():
        all_here.wait()
        return KEY

    with Upstream(answer("ok")) as server:
        replies = await asyncio.gather(*(ask(server.model(api_key=slow_token)) for _ in range(50)))
    assert {reply.text for reply in replies} == {"ok"}


def raises(error):
    def function():
        raise error

    return function


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (raises(KeyError(f"https://vault.test/?token={KEY}")), "auth", "raised KeyError"),
        (raises(ConnectionError("down")), "network", "raised ConnectionError: down"),
        (lambda: None, "auth", "returned a NoneType"),
        (lambda: {"token": KEY}, "auth", "returned a dict"),
        (lambda: f"{KEY}\nx: 1", "auth", "holds a line break"),
        (lambda: asyncio.Event().wait(), "timeout", "No credentials came"),
    ],
)
async def test_a_function_that_fails_is_named_and_nothing_is_sent(function, kind, words):
    with Upstream(answer("ok")) as server:
        error = await error_of(server.model(api_key=function, first_output_timeout=0.5 if kind == "timeout" else 60))
    assert (error.kind, error.model, server.connections) == (kind, "openai-chat/m", 0)
    assert words in error.message
    assert "12345" not in everything_about(error)


async def test_a_password_in_the_url_is_sent_as_basic_auth_and_never_shown():
    with Upstream(lambda request: refusal(401, f"p@ss {echo(request)}")) as server:
        model = server.model(base_url=server.url.replace("//", "//me:p%40ss@"))
        error = await error_of(model)
    assert server.requests[0].headers["authorization"] == "Basic bWU6cEBzcw=="
    shown = f"{everything_about(error)} {model!r} {model.identity}"
    assert not any(secret in shown for secret in ("p@ss", "p%40ss", "bWU6cEBzcw"))


async def test_a_redirect_is_not_followed():
    with Upstream(answer("ok")) as other, Upstream(whole(307, b"", {"location": other.url})) as server:
        error = await error_of(server.model(api_key=KEY))
    assert error.http_status == 307
    assert other.connections == 0


@pytest.mark.parametrize(
    "options",
    [{"api_key_name": KEY}, {"base_url": KEY}, {"headers": {"x": f"{KEY}\ny: 1"}}, {"headers": {f"Bearer {KEY}": ""}}],
)
def test_a_key_in_the_wrong_place_is_not_repeated(options):
    with Upstream() as server, pytest.raises(UsageError) as caught:
        server.model(**options)
    assert "12345" not in str(caught.value)


def test_an_echoed_key_reaches_no_output_widget_or_journal_of_a_notebook(tmp_path):
    scripts = lambda request: refusal(503, echo(request)), lambda request: refusal(401, echo(request))
    with Upstream(*scripts) as server:
        environment = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": f"{KEY}\n"}
        with Kernel(tmp_path, environment) as kernel:
            cells = [
                kernel.run("%%agent openai/a,openai/b -o answer\nhi", fails=True),
                kernel.run("answer"),
                kernel.run("%journal attempts"),
                kernel.run("%xmode Verbose\nimport nbfallback\nnbfallback.Agent('openai/a').run('hi')", fails=True),
            ]
    shown = repr([cell.messages for cell in cells])
    stored = b"".join(path.read_bytes() for path in Path(".nbfallback").rglob("*") if path.is_file())
    assert "Bearer [redacted]" in shown
    assert b"[redacted]" in stored
    assert "fake-key" not in f"{shown} {stored}"
