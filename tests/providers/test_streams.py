"""Reading replies: framing, finish signals and tool calls, over real sockets."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbfallback import ReasoningDelta, TextDelta, ToolCallDelta
from nbfallback.messages import Message, Request, ToolResult, Usage
from nbfallback.providers.wire import anthropic, gemini, openai_chat, openai_responses
from nbfallback.providers.wire.sse import EventParser
from tests.support.asking import ask, error_from, listen, reply_to, user
from tests.support.upstream import DONE, HANG, RESET, Upstream, call, delta, finish, frame, stream, text, usage, whole
from tests.support.vendors import ARGUMENTS, PROTOCOLS, VENDORS, Anthropic, Gemini, Responses, provider_of

pytestmark = pytest.mark.anyio
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=100)


async def calls_in(*frames, reason="tool_calls"):
    reply = await reply_to(stream(*frames, finish(reason), DONE))
    return [(made.name, made.arguments) for made in reply.tool_calls]


@pytest.mark.parametrize("vendor", VENDORS, ids=provider_of)
async def test_reasoning_text_and_parallel_calls_stream_and_add_up(vendor):
    with Upstream(vendor) as server:
        events, reply = await listen(server.model(vendor.spec))
    assert events[:2] == [ReasoningDelta("hm"), TextDelta("Adding.")]
    assert all(isinstance(event, ToolCallDelta) for event in events[2:])
    assert ["".join(e.name + e.arguments for e in events[2:] if e.position == n) for n in (0, 1)] == [
        f"add{arguments}" for arguments in ARGUMENTS
    ]
    assert reply.message.reasoning == "hm"
    assert reply.text == "Adding."
    assert reply.finish_reason == "tool_calls"
    assert [made.arguments for made in reply.tool_calls] == ARGUMENTS
    assert len({made.id for made in reply.tool_calls} - {""}) == 2
    assert reply.model == vendor.spec
    assert reply.message.origin == vendor.spec
    assert reply.usage == Usage(7, 3)


@pytest.mark.parametrize("vendor", PROTOCOLS, ids=provider_of)
async def test_a_stream_with_no_finish_signal_is_an_error(vendor):
    frames = vendor.says("The total is 4")
    cut = frames[:2] if vendor.provider == "groq" else frames[:-1]
    error = await error_from(stream(*cut), vendor.spec)
    assert error.kind == "incomplete"
    assert error.partial_text == "The total is 4"
    assert error.model == vendor.spec


@pytest.mark.parametrize("reason", [None, "", "null"])
async def test_a_blank_finish_reason_is_no_finish_signal(reason):
    assert (await error_from(stream(text("half"), finish(reason)))).kind == "incomplete"


@pytest.mark.parametrize("vendor", PROTOCOLS[1:], ids=provider_of)
async def test_done_proves_nothing_outside_chat_completions(vendor):
    assert (await error_from(stream(*vendor.says("half")[:-1], DONE), vendor.spec)).kind == "incomplete"


@pytest.mark.parametrize(
    "script",
    [
        stream(text("ok"), finish()),
        stream(text("ok"), DONE),
        stream(text("ok"), b"data: [DONE]"),
        stream(text("ok"), finish("eos")),
        stream(text("ok"), finish(), 0.05, end=RESET),
        stream(text("ok"), finish(), DONE, end=HANG),
        stream(text("ok"), finish(), DONE, text("late")),
        stream(b"\xef\xbb\xbf" + frame(text("ok")).replace(b"data: ", b"data:"), finish()),
        stream(b"id: 1\nretry: 5\nx-new: 1\n: hi\n\nevent: ping\ndata: alive\n\ndata:\n\n", text("ok"), finish()),
        stream(b'data: {"choices":\ndata: [{"delta": {"content": "ok"}}]}\n\n', finish()),
        stream({"choices": [{"index": 1, "delta": {"content": "no"}}], "error": None}, text("ok"), finish()),
        whole(200, {"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]}),
    ],
)
async def test_what_compatible_servers_send_is_an_answer(script):
    reply = await reply_to(script)
    assert reply.text == "ok"
    assert reply.finish_reason == "stop"


@pytest.mark.parametrize("vendor", PROTOCOLS[1:3], ids=provider_of)
async def test_unknown_events_are_ignored_whatever_they_hold(vendor):
    unknown = {"type": "brand.new", "delta": [1], "index": "x", "item": 3}
    assert (await reply_to(stream(unknown, *vendor.says("ok")), vendor.spec)).text == "ok"


def incomplete(reason):
    ending = {"type": "response.incomplete", "response": {"incomplete_details": {"reason": reason}}}
    return [*Responses().says("so")[:-1], ending]


@pytest.mark.parametrize(
    ("provider", "frames", "words", "reason"),
    [
        ("groq", [finish()], "", "stop"),
        ("groq", [text("so"), finish("length"), DONE], "so", "length"),
        ("groq", [finish("content_filter"), DONE], "", "filtered"),
        ("groq", [delta(refusal="No."), finish(), DONE], "No.", "filtered"),
        ("anthropic", Anthropic().says("so", "max_tokens"), "so", "length"),
        ("anthropic", Anthropic().says("", "refusal"), "", "filtered"),
        ("google", Gemini().says("so", "MAX_TOKENS"), "so", "length"),
        ("google", Gemini().says("", "SAFETY"), "", "filtered"),
        ("openai-responses", incomplete("max_output_tokens"), "so", "length"),
        ("openai-responses", incomplete("content_filter"), "so", "filtered"),
    ],
)
async def test_a_finished_reply_that_is_empty_or_short_shows_its_reason(provider, frames, words, reason):
    reply = await reply_to(stream(*frames), f"{provider}/m")
    assert reply.text == words
    assert reply.finish_reason == reason


async def test_utf8_split_at_every_byte():
    words = "ñ猫🙂\u2028\x85"
    data = f"data: {json.dumps(text(words), ensure_ascii=False)}\n\n".encode()
    assert (await reply_to(stream(*(bytes([byte]) for byte in data), finish()))).text == words


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["a\ud83d", "\ude42b"], "a🙂b"),
        (["\ud83d", "\ude42"], "🙂"),
        (["a\ud83d", "b"], "a\ufffdb"),
        (["\ude42a"], "\ufffda"),
        (["a\ud83d"], "a\ufffd"),
    ],
)
async def test_surrogate_escapes_are_joined_or_replaced(pieces, expected):
    with Upstream(stream(*map(text, pieces), {**finish(), "model": "m\ud800"}, DONE)) as server:
        events, reply = await listen(server.model())
    assert all(event.text for event in events)
    assert "".join(event.text for event in events) == reply.text == expected
    assert reply.served_model == "m\ufffd"


async def test_bytes_that_are_not_utf8_are_replaced():
    assert (await reply_to(stream(frame(text("a?")).replace(b"?", b"\xff"), finish()))).text == "a\ufffd"


async def test_a_missing_index_continues_the_latest_call():
    assert await calls_in(call("sq", '{"n":', id="a"), call(None, "2}")) == [("sq", '{"n":2}')]


async def test_pieces_with_no_index_are_matched_by_id():
    pieces = call("f", '{"n":', id="a"), call("g", '{"m":', id="b"), call(None, "1}", id="a"), call(None, "2}", id="b")
    assert await calls_in(*pieces) == [("f", '{"n":1}'), ("g", '{"m":2}')]


async def test_empty_strings_never_overwrite_a_field_or_start_a_call():
    pieces = call("sq", '{"n":', id="a", index=0), call("", "2}", id="", index=0), call("", "", id="", index=1)
    [made] = (await reply_to(stream(*pieces, finish("tool_calls")))).tool_calls
    assert made.id == "a"
    assert made.name == "sq"
    assert made.arguments == '{"n":2}'


@pytest.mark.parametrize(
    "labels",
    [
        ({"index": 0}, {"index": 1}),
        ({}, {}),
        ({"index": 0}, {"index": 0}),
        ({"index": 0, "id": "a"}, {"index": 0, "id": "b"}),
        ({"index": 0, "id": "a"}, {"index": 1, "id": "a"}),
        ({"id": "null"}, {"id": "null"}),
    ],
)
async def test_two_calls_stay_apart_and_get_distinct_ids(labels):
    reply = await reply_to(stream(*(call("sq", f'{{"n":{n}}}', **labels[n]) for n in (0, 1)), DONE))
    assert [made.arguments for made in reply.tool_calls] == ['{"n":0}', '{"n":1}']
    assert len({made.id for made in reply.tool_calls} - {""}) == 2


async def test_a_repeated_id_and_name_are_one_call():
    pieces = [call("sq", arguments, id="0", index=0) for arguments in ("", '{"n":', '{"a":1}', "}", None)]
    assert await calls_in(*pieces) == [("sq", '{"n":{"a":1}}')]


@pytest.mark.parametrize(
    "function", [{"arguments": ""}, {"arguments": None}, {}, {"arguments": "null"}, {"arguments": {}}]
)
async def test_empty_arguments_mean_an_empty_object(function):
    piece = delta(tool_calls=[{"id": "a", "function": {"name": "bump", **function}}])
    assert await calls_in(piece) == [("bump", "{}")]


async def test_arguments_may_be_an_object():
    assert await calls_in(call("sq", {"n": "é"})) == [("sq", '{"n": "é"}')]


@pytest.mark.parametrize("arguments", ['{"keep":["a","b"', "", "{}"])
async def test_the_call_in_which_a_reply_is_cut_is_marked_and_not_repaired(arguments):
    reply = await reply_to(stream(call("f", "{}", index=0), call("drop", arguments, index=1), finish("length"), DONE))
    assert [(made.arguments, made.cut_off) for made in reply.tool_calls] == [("{}", False), (arguments, True)]


@pytest.mark.parametrize("ending", [[finish("stop"), DONE], [DONE]])
async def test_a_whole_call_counts_whatever_the_finish_reason(ending):
    reply = await reply_to(stream(call("sq", '{"n":2}', id="a"), *ending))
    assert reply.finish_reason == "tool_calls"
    assert reply.tool_calls[0].cut_off is False


async def test_extras_on_a_call_go_back_to_that_model_alone():
    extra = {"google": {"thought_signature": "abc"}}
    with Upstream(stream(call("sq", "{", id="a", extra_content=extra), call(None, "}"), DONE)) as server:
        turn = (await ask(server.model())).message
        request = Request((user("hi"), turn, Message("tool", (ToolResult("a", "sq", "4"),))))
        await ask(server.model(), request)
        await ask(server.model("openai-chat/other"), request)
    sent = [request.json["messages"][1]["tool_calls"][0].get("extra_content") for request in server.requests[1:]]
    assert sent == [extra, None]


async def test_cache_and_reasoning_tokens_are_counted_alike_everywhere():
    chat = usage(100, 30)
    chat["usage"]["prompt_tokens_details"] = {"cached_tokens": 60, "cache_write_tokens": 10}
    chat["usage"]["completion_tokens_details"] = {"reasoning_tokens": 20}
    assert (await reply_to(stream(finish(), chat))).usage == Usage(100, 30, 60, 10, 20)

    claude = Anthropic().says("ok")
    claude[0]["message"]["usage"] = {
        "input_tokens": 30,
        "cache_read_input_tokens": 60,
        "cache_creation_input_tokens": 10,
    }
    assert (await reply_to(stream(*claude), "anthropic/m")).usage == Usage(100, 3, 60, 10)

    google = Gemini().says("ok")
    google[0]["usageMetadata"] = {"promptTokenCount": 5, "cachedContentTokenCount": 4, "thoughtsTokenCount": 20}
    assert (await reply_to(stream(*google), "google/m")).usage == Usage(7, 23, 4, 0, 20)


@SEEDED
@given(
    st.lists(st.sampled_from([b"data", b"event", b"error", b":", b" ", b"x", b"\xc3", b"\r", b"\n", b"\n\n"])),
    st.data(),
)
def test_events_do_not_depend_on_where_bytes_are_split(words, data):
    def parse(pieces):
        parser = EventParser()
        return [event for piece in pieces for event in parser.feed(piece)] + parser.end(), parser.stray

    body = b"".join(words)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(body)))))
    assert parse(body[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)) == parse([body])


def places(value):
    """Every container and key in a JSON value."""
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("vendor", VENDORS, ids=provider_of)
def test_a_wrong_value_in_any_field_gives_an_answer_or_a_classified_error(vendor):
    codec = {"anthropic": anthropic, "google": gemini, "openai-responses": openai_responses}
    frames = vendor.calls()
    for container, key in list(places(frames)):
        original = container[key]
        for wrong in (None, True, -1, 10**30, 1.5, "", "\ud800", [], [[]], [None], {}, {"type": {}}):
            container[key] = wrong
            reader = codec.get(vendor.provider, openai_chat).ReplyReader()
            reader.feed(b"".join(map(frame, frames)))
            reader.end()
            if reader.failure:
                assert reader.failure.kind in ("malformed", "incomplete")
            elif reader.finish:
                assert repr(reader.response("m", None)).encode()
        container[key] = original


async def test_reasoning_details_go_back_joined():
    pieces = [{"text": "a"}, {"text": "b"}, {"signature": "s"}, {"text": "c", "index": 1}]
    frames = [delta(reasoning_details=[{"type": "reasoning.text", "index": 0, **piece}]) for piece in pieces]
    with Upstream(stream(*frames, text("ok"), DONE)) as server:
        turn = (await ask(server.model())).message
        await ask(server.model(), Request((user("hi"), turn, user("and?"))))
    assert turn.reasoning == "abc"
    assert server.requests[1].json["messages"][1]["reasoning_details"] == [
        {"type": "reasoning.text", "index": 0, "text": "ab", "signature": "s"},
        {"type": "reasoning.text", "index": 1, "text": "c"},
    ]
