"""Ollama's address, and the prompts that it cuts short."""

import pytest

from nbfallback import resolve_model
from nbfallback.messages import Message, Request, Text
from tests.support.asking import ask, error_of, user
from tests.support.upstream import DONE, Upstream, finish, refusal, stream, text, usage, whole

pytestmark = pytest.mark.anyio
TOO_LONG = whole(400, {"error": "the input length exceeds the context length"})
CONVERSATION = Request((user("word " * 900), Message("assistant", (Text("ok"),)), user("and?")))


@pytest.mark.parametrize(
    ("host", "url"),
    [
        *(
            (host, "http://localhost:11434")
            for host in ("0.0.0.0", "0.0.0.0:11434", "127.0.0.1:11434", "127.0.0.1", "::")
        ),
        (":11500", "http://localhost:11500"),
        ("http://0.0.0.0:11500", "http://localhost:11500"),
        ('"gpu.test"', "http://gpu.test:11434"),
        ("https://gpu.test/ollama/", "https://gpu.test/ollama"),
        ("fe80::1", "http://[fe80::1]:11434"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(host, url, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert resolve_model("ollama/m").identity["endpoint"] == f"{url}/v1"


def counts(input_tokens):
    return stream(text("ok"), finish(), usage(input_tokens, 1), DONE)


@pytest.mark.parametrize(
    ("prompt", "input_tokens", "requests"),
    [("word " * 5000, 4096, 1), ("wordy " * 3000, 4096, 2), ("字" * 5000, 4095, 2), (CONVERSATION, 12, 2)],
    ids=["more words than tokens", "fewer", "no spaces", "turns dropped"],
)
async def test_an_answer_to_a_shortened_prompt_is_an_error(prompt, input_tokens, requests):
    with Upstream(counts(input_tokens), TOO_LONG) as server:
        error = await error_of(server.model("ollama/m"), prompt)
    assert (error.kind, error.model, error.partial_text) == ("context_overflow", "ollama/m", "ok")
    assert "OLLAMA_CONTEXT_LENGTH" in error.advice
    assert [request.target for request in server.requests] == ["/v1/chat/completions", "/api/chat"][:requests]
    assert all(request.json["truncate"] is False for request in server.requests[1:])


@pytest.mark.parametrize("check", [whole(200, {"done": True}), refusal(404)], ids=["fits", "no such API"])
@pytest.mark.parametrize(
    ("prompt", "input_tokens", "requests"),
    [("word " * 3000, 3111, 1), ("word " * 3000, 4096, 2), (CONVERSATION, 950, 2)],
    ids=range(3),
)
async def test_an_answer_to_a_whole_prompt_stands(prompt, input_tokens, requests, check):
    with Upstream(counts(input_tokens), check) as server:
        assert (await ask(server.model("ollama/m"), prompt)).text == "ok"
    assert len(server.requests) == requests


def test_a_local_model_has_time_to_load():
    assert [resolve_model(spec).first_output_timeout for spec in ("ollama/m", "groq/m")] == [600, 120]
