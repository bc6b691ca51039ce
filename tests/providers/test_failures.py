"""Every failure has a kind, and bad input is refused in bounded time and memory."""

import time
from email.utils import formatdate
from itertools import chain, repeat

import anyio
import pytest

from nbfallback import is_retryable, resolve_model
from nbfallback.messages import Usage
from tests.support.asking import error_from, error_of, reply_to
from tests.support.upstream import (
    CLOSE,
    DONE,
    HANG,
    HEAD,
    Upstream,
    answer,
    chunk,
    delta,
    finish,
    frame,
    refusal,
    refusing_url,
    stream,
    text,
    usage,
    whole,
)
from tests.support.vendors import PROTOCOLS, Anthropic, Gemini, provider_of

pytestmark = pytest.mark.anyio
PAGE = b"<html><head><title>Proxy says no</title></head><body><h1>No</h1></body></html>"


def quota_failure(quota_id):
    return {"status": "RESOURCE_EXHAUSTED", "details": [{"violations": [{"quotaId": quota_id}]}]}


@pytest.mark.parametrize(
    ("status", "fields", "kind"),
    [
        (429, {"code": "rate_limit_exceeded"}, "rate_limit"),
        (429, {"message": "You exceeded your current quota", **quota_failure("RequestsPerMinute")}, "rate_limit"),
        (429, quota_failure("GenerateRequestsPerDayPerProject-FreeTier"), "quota"),
        (429, {"type": "insufficient_quota"}, "quota"),
        (429, {"code": "project_spend_limit_exceeded"}, "quota"),
        (429, {"code": "organization_usage_limit_exceeded"}, "quota"),
        (429, {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}, "quota"),
        (429, {"message": "Too many tokens; please reduce the length"}, "rate_limit"),
        (400, {"type": "invalid_request_error", "message": "Your credit balance is too low"}, "quota"),
        (402, {}, "quota"),
        (413, {"type": "request_too_large"}, "bad_request"),
        (529, {"type": "overloaded_error"}, "overloaded"),
        (500, {"code": "server_is_overloaded"}, "overloaded"),
        (500, {"type": "invalid_request_error"}, "server"),
        (401, {"code": "invalid_request_error"}, "auth"),
        (401, {"type": "api_error", "message": "rate limit 429 overloaded"}, "auth"),
        (400, {"status": "INVALID_ARGUMENT", "details": [{"reason": "API_KEY_INVALID"}]}, "auth"),
        (400, {"code": "model_not_found", "type": "invalid_request_error"}, "not_found"),
        (400, {"type": "exceed_context_size_error"}, "context_overflow"),
        (400, {"type": "invalid_request_prompt_too_long"}, "context_overflow"),
        (400, {"code": "3051", "message": "too large for model with 32768 maximum context length"}, "context_overflow"),
        (400, {"code": "content_filter"}, "filtered"),
        (403, {"code": 403, "metadata": {"reasons": ["x"], "flagged_input": "y"}}, "filtered"),
        (400, {"message": "max_tokens 5000 is over 14290: Error 503, overloaded"}, "bad_request"),
        (400, {"type": "api_error", "code": 500}, "bad_request"),
        (422, {"message": {"detail": [{"msg": "Extra inputs"}]}}, "bad_request"),
    ],
)
async def test_the_status_and_the_code_decide_the_kind(status, fields, kind):
    error = await error_from(refusal(status, **fields))
    assert error.kind == kind
    assert error.http_status == status
    assert error.model == "openai-chat/m"


@pytest.mark.parametrize(
    ("status", "message", "kind", "seconds"),
    [
        (429, "Limit reached on tokens per min (TPM): Limit 30000. Please try again in 1.2s.", "rate_limit", 1.2),
        (429, "Limit reached on tokens per min (TPM). Please try again in 250ms. Visit us.", "rate_limit", 0.25),
        (429, "Limit reached on requests per day (RPD): Limit 200. Please try again in 7m12s.", "quota", 432),
        (429, "Limit reached on tokens per day (TPD). Please try again in 1h2m 3.5s. Need more?", "quota", 3723.5),
        (429, "Rate limit exceeded: free-models-per-day. Add 10 credits", "quota", None),
        (429, "Rate limit exceeded: free-models-per-min. Add credits for 1000 requests per day", "rate_limit", None),
        (429, "Too many tokens per day, please wait before trying again.", "quota", None),
        (429, "Number of request tokens has exceeded your daily rate limit", "quota", None),
        (429, "Quota exceeded for metric: generate_requests_per_model_per_day", "quota", None),
        (429, "Rate limit of 50 per 86400s exceeded. Please wait 3600 seconds before retrying.", "quota", 3600),
        (429, "You have exceeded the call rate limit. Please retry after 20 seconds.", "rate_limit", 20),
        (429, "Please try again in 2 tries, or in a while", "rate_limit", None),
        (413, "Request too large on tokens per minute (TPM): Limit 6000, Requested 14368", "rate_limit", None),
        (503, "The daily backup is running. Try again in 2 minutes.", "overloaded", 120),
    ],
)
async def test_the_message_says_which_limit_ran_out_and_for_how_long(status, message, kind, seconds):
    error = await error_from(refusal(status, message, code="rate_limit_exceeded"))
    assert error.kind == kind
    assert error.retry_after == seconds


async def test_a_hint_in_a_header_comes_before_one_in_the_message():
    assert (await error_from(refusal(429, "Try again in 1.2s", {"retry-after": "2"}))).retry_after == 2


async def test_exactly_the_statuses_of_an_outage_are_retryable():
    statuses = range(400, 600)
    with Upstream(*map(refusal, statuses)) as server:
        retryable = [status for status in statuses if is_retryable(await error_of(server.model()))]
    assert retryable == [402, 408, 409, 425, 429, *range(500, 600)]


@pytest.mark.parametrize(
    ("provider", "event", "kind", "status"),
    [
        ("groq", {"error": {"code": 503, "message": "no room"}}, "overloaded", 503),
        ("groq", {"error": {"code": "400", "message": "no room"}}, "bad_request", 400),
        ("groq", {"error": {"type": "invalid_request_error"}}, "bad_request", None),
        ("groq", {"error": {"code": "invalid_api_key"}}, "auth", None),
        ("groq", {"error": "Error code: 401 - bad key"}, "auth", 401),
        ("groq", {"error": "error 4000 after code 14290, with 400 tokens"}, "server", None),
        ("groq", {"error": {"message": "Rate limit reached"}, "choices": 3}, "rate_limit", None),
        ("groq", {"object": "error", "message": "no", "code": 400}, "bad_request", 400),
        ("groq", {"choices": [{"finish_reason": "error", "error": {"code": 429}}]}, "rate_limit", 429),
        ("groq", {**finish("error"), "error": {"code": 429}}, "rate_limit", 429),
        ("groq", b"event: error\ndata: it broke\n\n", "server", None),
        ("llamacpp", b'error: {"code": 400, "type": "exceed_context_size_error"}\n\n', "context_overflow", 400),
        ("groq", {"x_groq": {"error": "over_capacity"}}, "server", None),
        ("mistral", finish("error"), "server", None),
        ("vllm", finish("abort"), "incomplete", None),
        ("deepseek", finish("insufficient_system_resource"), "overloaded", None),
        ("anthropic", {"type": "error", "error": {"type": "overloaded_error"}}, "overloaded", None),
        ("anthropic", {"type": "error", "error": {"type": "api_error"}}, "server", None),
        ("openai-responses", {"type": "error", "code": "context_length_exceeded"}, "context_overflow", None),
        ("openai-responses", {"type": "error", "code": None, "message": "Oops"}, "server", None),
        (
            "openai-responses",
            {"type": "response.failed", "response": {"error": {"code": "slow_down"}}},
            "rate_limit",
            None,
        ),
        ("google", {"error": {"code": 503, "status": "UNAVAILABLE"}}, "overloaded", 503),
        ("google", b'{\n  "error": {\n    "code": 429\n  }\n}\n', "rate_limit", 429),
        ("google", {"promptFeedback": {"blockReason": "SAFETY"}}, "filtered", None),
        ("google", Gemini().says("", "MALFORMED_FUNCTION_CALL")[-1], "malformed", None),
        ("google", Gemini().says("", "SOMETHING_NEW")[-1], "malformed", None),
    ],
)
async def test_an_error_inside_a_200_is_classified_like_a_status(provider, event, kind, status):
    error = await error_from(stream(event, DONE), f"{provider}/m")
    assert error.kind == kind
    assert error.http_status == status
    assert error.partial_text == ""


@pytest.mark.parametrize(
    ("frames", "kind"),
    [
        (Anthropic().says("", "model_context_window_exceeded"), "context_overflow"),
        (Anthropic().calls("schema_enforcement_failed"), "malformed"),
        (Anthropic().says("so", None), "incomplete"),
    ],
)
async def test_some_of_anthropics_stop_reasons_are_failures(frames, kind):
    assert (await error_from(stream(*frames), "anthropic/m")).kind == kind


async def test_an_error_after_the_finish_reason_keeps_the_text_usage_and_cost():
    script = stream(frame(text("so")) + frame(finish()) + frame(usage(10, 5, error={"code": 502})) + DONE)
    error = await error_from(script, prices={"input": 1e6, "output": 2e6})
    assert error.kind == "server"
    assert error.partial_text == "so"
    assert error.usage == Usage(10, 5)
    assert error.cost == 20


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "3"}, 3),
        ({"retry-after": "3", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "1", "retry-after-ms": "0"}, 1),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *(({"retry-after": nonsense}, None) for nonsense in ("soon", "-1", "nan", "inf", "1 Jan 99999999999 0:0")),
    ],
)
async def test_retry_hints(headers, seconds):
    assert (await error_from(refusal(429, headers=headers))).retry_after == seconds


async def test_a_retry_date_becomes_seconds():
    error = await error_from(refusal(402, headers={"retry-after": formatdate(time.time() + 1000, usegmt=True)}))
    assert error.kind == "rate_limit"
    assert error.retry_after == pytest.approx(1000, abs=100)


@pytest.mark.parametrize("vendor", PROTOCOLS, ids=provider_of)
@pytest.mark.parametrize(("status", "kind"), [(502, "server"), (403, "auth"), (200, "malformed")])
async def test_an_html_page_is_classified_and_summarised(vendor, status, kind):
    error = await error_from(whole(status, PAGE, {"content-type": "text/html"}), vendor.spec)
    assert error.kind == kind
    assert error.message.endswith("Proxy says no")


@pytest.mark.parametrize("vendor", PROTOCOLS, ids=provider_of)
@pytest.mark.parametrize("data", [b'{"choices": [', b"[1]", b"null", b'{"error":' * 100_000], ids=range(4))
async def test_an_event_that_is_not_the_protocols_json_is_malformed(vendor, data):
    assert (await error_from(stream(b"data: %b\n\n" % data, *vendor.says("ok")), vendor.spec)).kind == "malformed"


async def test_a_message_is_one_short_printable_line():
    error = await error_from(refusal(500, "\x1b[2Ja\nb\x00\ud800" + "c" * 50_000))
    assert error.message.startswith("[2Ja b \ufffdccc")
    assert len(error.message) < 1100


BLOCK = b"x" * 60_000


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        (b"data: ", BLOCK),
        (b"", b"data: %b\n" % BLOCK),
        (b"", b"<p>%b</p>\n" % BLOCK),
        (b"", frame(text(BLOCK.decode()))),
        (b"", frame(delta(reasoning_details=[{"type": "reasoning.encrypted", "data": BLOCK.decode()}]))),
        (b"", frame(delta(tool_calls=[{"function": {"name": "f", "arguments": "{}"}}] * 500))),
        (b"", b": %b\n" % BLOCK),
    ],
    ids=["line", "event", "page", "text", "signatures", "calls", "comments"],
)
async def test_an_endless_reply_is_refused(start, piece):
    assert (await error_from(chain([HEAD, chunk(start)], repeat(chunk(piece))))).kind == "malformed"


async def test_an_endless_error_body_keeps_its_status():
    assert (await error_from(chain([HEAD.replace(b"200", b"401")], repeat(chunk(BLOCK))))).kind == "auth"


@pytest.mark.parametrize("ending", [HANG, CLOSE])
async def test_an_error_body_that_never_comes_keeps_its_status(ending):
    assert (await error_from([HEAD.replace(b"200", b"401"), ending], first_output_timeout=1)).kind == "auth"


@pytest.mark.parametrize("script", [[CLOSE], [b"SSH-2.0\r\n\r\n"], chain([b"HTTP/1.1 200 OK\r\nx: "], repeat(BLOCK))])
async def test_a_server_that_does_not_speak_http_is_a_network_error(script):
    assert (await error_from(script)).kind == "network"


async def test_a_refused_connection_names_the_host():
    with refusing_url() as url:
        error = await error_of(resolve_model("ollama/m", base_url=url))
    assert error.kind == "network"
    assert f"{url.removeprefix('http://')} failed: Connection refused" in error.message


def forever(*steps):
    return chain.from_iterable(repeat(steps))


@pytest.mark.parametrize(("first", "idle"), [(60, 0.2), (1, 1)])
@pytest.mark.parametrize("rest", [lambda: [HANG], lambda: forever(chunk(b": hi\n\n"), 0.02)], ids=["silent", "pings"])
async def test_silence_after_output_is_a_partial_failure(rest, first, idle):
    script = chain([HEAD, chunk(frame(text("one")))], rest())
    error = await error_from(script, first_output_timeout=first, idle_timeout=idle)
    assert error.kind == "timeout"
    assert error.partial_text == "one"
    assert error.message == f"No more output came within {idle} s."


async def test_the_idle_deadline_does_not_apply_before_the_first_output():
    assert (await reply_to([0.3, HEAD, 0.3, chunk(frame(text("ok")) + DONE)], idle_timeout=0.1)).text == "ok"


async def test_reasoning_is_progress():
    thoughts = [step for _ in range(15) for step in (delta(reasoning="."), 0.1)]
    reply = await reply_to(stream(*thoughts, text("ok"), DONE), first_output_timeout=1.2, idle_timeout=1.2)
    assert reply.text == "ok"


async def test_a_slow_consumer_is_not_the_models_silence():
    with Upstream(answer("a", "b")) as server:
        async with server.model(idle_timeout=0.5).stream("hi") as replies:
            await anext(replies)
            await anyio.sleep(0.7)
            assert (await replies.result()).text == "ab"


async def test_an_open_reasoning_block_is_progress_but_not_for_ever():
    start, *rest = Anthropic().says("ok")
    thinking = {"type": "content_block_start", "index": 5, "content_block": {"type": "thinking", "thinking": ""}}
    silent_thought = stream(frame(start) + frame(thinking), 1.5, *rest)
    assert (await reply_to(silent_thought, "anthropic/m", first_output_timeout=1)).text == "ok"
    pings = chain([HEAD, chunk(frame(start) + frame(thinking))], forever(chunk(frame({"type": "ping"})), 0.02))
    assert (await error_from(pings, "anthropic/m", idle_timeout=0.2)).kind == "timeout"
