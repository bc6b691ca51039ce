"""Images and PDFs, in prompts and in tools' results, on every protocol."""

import json
from base64 import b64encode

import pytest

from nbfallback import Agent, UsageError
from nbfallback.messages import Document, Image, Message, Request, Text, ToolCall, ToolResult, ToolSpec
from tests.support import sdk_types
from tests.support.asking import ask, body_for, error_of, user
from tests.support.upstream import Upstream, answer, refusal
from tests.support.vendors import Anthropic, Chat, Gemini, Mistral, OpenRouter, Responses

pytestmark = pytest.mark.anyio

PNG = Image("image/png", b"\x89PNG\xff\xfe a picture")
PDF = Document("application/pdf", b"%PDF-1.7 \xff a report", "report.pdf")
READERS = [
    ("openai-chat/gpt-5.2", Chat(), sdk_types.fits_openai_chat),
    ("openai-responses/gpt-6-luna", Responses(), sdk_types.fits_openai_responses),
    ("openai-responses/another-makers", Responses(), sdk_types.fits_openai_responses),
    ("anthropic/claude-opus-5-6", Anthropic(), sdk_types.fits_anthropic),
    ("google/gemini-2.5-flash", Gemini(), sdk_types.fits_gemini),
    ("google/gemini-3.8-flash", Gemini(), sdk_types.fits_gemini),
    ("mistral/mistral-small-latest", Mistral(), sdk_types.fits_mistral),
    ("openrouter/google/gemini-3.8-flash", OpenRouter(), sdk_types.fits_openai_chat),
]


def in_prompt(*media):
    return Request((Message("user", (Text("What is this?"), *media)),))


def in_result(*media):
    """Another model made the calls, so this is a hand-off too."""
    calls = Message("assistant", (ToolCall("a", "draw"), ToolCall("b", "draw")), origin="other/m")
    results = Message("tool", (ToolResult("a", "draw", "Drawn.", media=media), ToolResult("b", "draw", "Nothing.")))
    return Request((user("Draw it."), calls, results), tools=(ToolSpec("draw", "Draw.", {"type": "object"}),))


def times_sent(media, body):
    return json.dumps(body).count(b64encode(media.data).decode())


@pytest.mark.parametrize("place", [in_prompt, in_result])
@pytest.mark.parametrize(("spec", "vendor", "fits"), READERS, ids=[spec for spec, _, _ in READERS])
async def test_media_are_sent_once_in_a_form_that_the_sdk_allows(spec, vendor, fits, place):
    with Upstream(vendor) as server:
        await ask(server.model(spec), place(PNG, PDF))
    body = server.requests[0].json
    assert fits(body)
    assert times_sent(PNG, body) == times_sent(PDF, body) == 1


@pytest.mark.parametrize(
    "spec", ["anthropic/claude-opus-5-6", "openai-responses/gpt-6-luna", "google/gemini-3.8-flash"]
)
async def test_media_stay_inside_a_result_where_they_can(spec):
    assert "The tool draw returned" not in json.dumps(await body_for(spec, in_result(PNG, PDF)))


@pytest.mark.parametrize(
    ("spec", "media", "words"),
    [
        ("ollama/qwen3:8b", PDF, r"ollama/qwen3:8b can't take a PDF \(report.pdf\)"),
        ("groq/m", PDF, "can't take a PDF"),
        ("anthropic/qwen3", PDF, "can't take a PDF"),  # llama.cpp's server would drop it and answer
        ("deepseek/deepseek-v4-pro", PNG, "reads only text"),
        ("groq/openai/gpt-oss-120b", PNG, "reads only text"),
        ("mistral/codestral-latest", PNG, "reads only text"),
        ("xai/grok-4.7", Image("image/gif", b"GIF"), "Convert it to one of: image/png"),
        ("anthropic/claude-opus-5-6", Document("application/zip", b"PK"), "application/zip"),
    ],
)
async def test_a_model_refuses_media_in_a_prompt_and_is_told_of_those_in_a_result(spec, media, words):
    with Upstream() as server, pytest.raises(UsageError, match=words):
        await ask(server.model(spec), in_prompt(media))
    assert not server.requests
    body = await body_for(spec, in_result(media))
    assert "which this model can't take" in json.dumps(body)
    assert times_sent(media, body) == 0


def test_a_backup_that_cannot_take_a_pdf_says_so_before_the_first_request(tmp_path):
    (tmp_path / "report.pdf").write_bytes(PDF.data)
    with Upstream(answer("A report.")) as server:
        agent = Agent([server.model("openai-chat/gpt-5.2"), server.model("groq/m")], journal=":memory:")
        with pytest.raises(UsageError, match="groq/m can't take a PDF"):
            agent.run("What is this?", attach=tmp_path / "report.pdf")
    assert not server.requests


async def test_one_history_gives_each_model_its_own_form():
    request = in_result(PNG, PDF)
    specs = ["deepseek/deepseek-v4-pro", "ollama/m", "anthropic/claude-opus-5-6", "deepseek/deepseek-v4-pro"]
    bodies = [await body_for(spec, request) for spec in specs]
    assert [(times_sent(PNG, body), times_sent(PDF, body)) for body in bodies] == [(0, 0), (1, 0), (1, 1), (0, 0)]


@pytest.mark.parametrize(
    ("media", "status", "words"),
    [(PNG, 500, "image input is not supported"), (PDF, 400, "unsupported content[].type")],
)
async def test_a_model_that_turns_out_to_read_only_text_is_told_of_a_tools_media(media, status, words):
    def text_only(request):
        return refusal(status, words) if b";base64," in request.body else answer("I can't see.")

    with Upstream(text_only) as server:
        model = server.model()
        assert (await ask(model, in_result(media))).text == "I can't see."
        assert b"which this model can't take" in server.requests[1].body
        assert words in (await error_of(model, in_prompt(media))).message
    assert len(server.requests) == 3
