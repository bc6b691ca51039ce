"""Real provider traffic, from the `shared/recordings` folder beside the project."""

import json
import random
import re
from pathlib import Path

import pytest

from nbfallback import ModelError, TextDelta
from nbfallback.messages import Message, Request, Text
from nbfallback.providers.wire import anthropic, gemini, openai_chat, openai_responses
from tests.support.upstream import CLOSE, END, HEAD, Upstream, chunk, whole

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "recordings"
NAMES = sorted(f"{path.parent.name}/{path.stem}" for path in FOLDER.glob("*/*.json"))
PROTOCOLS = {
    "anthropic": ("anthropic", anthropic, rb'"type": ?"message_stop"'),
    "gemini": ("google", gemini, rb'"finishReason"'),
    "mistral": ("mistral", openai_chat, rb'"finish_reason": ?"|\[DONE\]'),
    "openai-chat": ("openai-chat", openai_chat, rb'"finish_reason": ?"|\[DONE\]'),
    "openai-responses": ("openai-responses", openai_responses, rb'"type": ?"response.(in)?completed?"'),
}
KINDS = {
    "context_overflow": "context_overflow",
    "invalid_key": "auth",
    "model_not_found": "not_found",
    "insufficient_quota": "quota",
    "429": "rate_limit",
    "orphan_reasoning_item": "bad_request",
    "instream_error": "bad_request",
}


class Recording:
    def __init__(self, name):
        fields = json.loads((FOLDER / f"{name}.json").read_text("utf-8"))
        self.name, self.status, self.expect = name, fields["status"], fields["expect"]
        self.content_type, self.body = fields["content_type"], fields["body"].encode()
        self.provider, self.codec, self.finish_signal = PROTOCOLS[name.split("/")[0]]

    async def play(self, script):
        """The response or the error, and the text that was streamed."""
        streamed = []
        with Upstream(script) as server:
            try:
                async with server.model(f"{self.provider}/m").stream("hi") as stream:
                    async for event in stream:
                        assert getattr(event, "text", "") or event.name or event.arguments
                        streamed += [event.text] if isinstance(event, TextDelta) else []
                    return await stream.result(), "".join(streamed)
            except ModelError as error:
                return error, "".join(streamed)

    def read(self, *pieces):
        reader = self.codec.ReplyReader()
        events = [event for piece in pieces for event in reader.feed(piece)] + reader.end()
        return events, reader.finish, reader.failure and reader.failure.kind, reader.usage


STREAMS = [name for name in NAMES if Recording(name).status == 200]


def test_the_recordings_are_there():
    assert len(NAMES) >= 58, f"expected the recordings in {FOLDER}"


@pytest.mark.anyio
@pytest.mark.parametrize("size", [10**9, 1, 61], ids=["whole", "bytewise", "uneven"])
@pytest.mark.parametrize("name", NAMES)
async def test_a_recording_gives_what_the_official_sdk_read(name, size):
    recording = Recording(name)
    body, expect = recording.body, recording.expect
    head = HEAD.replace(b"200", b"%d" % recording.status).replace(b"text/event-stream", recording.content_type.encode())
    pieces = b"".join(chunk(body[start : start + size]) for start in range(0, len(body), size))

    outcome, streamed = await recording.play([head, pieces, END])

    assert streamed == expect["text"]
    if expect["error"]:
        assert outcome.kind == next(kind for word, kind in KINDS.items() if word in name)
        assert outcome.partial_text == expect["text"]
        assert recording.status in (200, outcome.http_status)
        return
    assert outcome.text == expect["text"]
    assert outcome.served_model
    if "max_tokens_inside_tool_call" in name:  # the SDK repairs this call; we must not
        assert [(call.name, call.cut_off) for call in outcome.tool_calls] == [("make_file", True)]
        assert outcome.finish_reason == "length"
    else:
        calls = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in outcome.tool_calls]
        assert calls == expect["tool_calls"]
        assert not any(call.cut_off for call in outcome.tool_calls)
        assert outcome.finish_reason == ("tool_calls" if calls else "stop")
    # `expect` has each provider's primary counts. Ours include what Anthropic and Gemini report apart.
    used = outcome.usage
    cached = used.cache_read_tokens + used.cache_write_tokens if recording.provider == "anthropic" else 0
    thought = used.reasoning_tokens if recording.provider == "google" else 0
    assert used.input_tokens - cached == expect["input_tokens"]
    assert used.output_tokens - thought == expect["output_tokens"]


@pytest.mark.parametrize("name", STREAMS)
def test_line_ends_and_split_points_change_nothing(name):
    recording, chance = Recording(name), random.Random(name)
    expected = recording.read(recording.body)
    for line_end in (b"\n", b"\r\n", b"\r"):
        body = line_end.join(re.split(rb"\r?\n", recording.body))
        near_ends = [match.start() + shift for match in re.finditer(rb"[\r\n\x80-\xff]", body) for shift in (0, 1)]
        for cuts in [sorted(set(near_ends)), *(sorted(chance.sample(range(len(body)), 20)) for _ in range(10))]:
            pieces = [body[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
            assert recording.read(*pieces) == expected


def last_unfinished_byte(recording):
    """Up to here, the event that holds the finish signal is not yet whole."""
    signal = re.search(recording.finish_signal, recording.body)
    start = signal.start() if signal else len(recording.body.rstrip()) - 1
    return start + len(recording.body[start:].splitlines()[0].rstrip()) - 1


@pytest.mark.parametrize("name", STREAMS)
def test_no_cut_before_the_finish_signal_is_a_success(name):
    recording = Recording(name)
    for length in range(last_unfinished_byte(recording) + 1):
        _, finish, _, _ = recording.read(recording.body[:length])
        assert finish is None, length


@pytest.mark.anyio
@pytest.mark.parametrize(("ending", "kind"), [(END, "incomplete"), (CLOSE, "network")])
@pytest.mark.parametrize("name", [name for name in STREAMS if "error" not in name and "quota" not in name])
async def test_a_cut_over_a_socket_is_an_error_with_the_partial_text(name, ending, kind):
    recording = Recording(name)
    last = last_unfinished_byte(recording)
    for length in (0, 3, last // 2, last):
        error, streamed = await recording.play([HEAD, chunk(recording.body[:length]), ending])
        assert error.kind == kind
        assert error.partial_text == streamed
        assert recording.expect["text"].startswith(streamed)


@pytest.mark.anyio
async def test_geminis_retry_hint_is_read_from_the_body():
    recording = Recording("gemini/429_retry_info")
    error, _ = await recording.play(whole(429, recording.body))
    assert error.retry_after == 48


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("anthropic/adaptive_thinking", "signature"),
        ("anthropic/thinking_tool_call_no_args", "signature"),
        ("anthropic/redacted_thinking", "data"),
        ("gemini/parallel_tool_calls_signature", "thoughtSignature"),
        ("gemini/text_signature_on_empty_part", "thoughtSignature"),
        ("openai-chat/openrouter_signed_reasoning_tool_call", "signature"),
        ("openai-responses/openai_encrypted_reasoning_tool_call", "encrypted_content"),
    ],
)
async def test_a_signature_goes_back_to_its_origin_alone(name, field):
    recording = Recording(name)
    signatures = re.findall(rb'"%b": ?"([^"]+)"' % field.encode(), recording.body)
    signature = signatures[1 if field == "encrypted_content" else -1]  # the one in `output_item.done`
    reply, _ = await recording.play([HEAD, chunk(recording.body), END])
    question = Message("user", (Text("hi"),))
    with Upstream([HEAD, chunk(recording.body), END]) as server:
        for model in ("m", "other"):
            async with server.model(f"{recording.provider}/{model}").stream(
                Request((question, reply.message, question))
            ) as stream:
                await stream.result()
    assert [signature in request.body for request in server.requests] == [True, False]
