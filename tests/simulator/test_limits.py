"""The simulator's rate limits, as a plain HTTP client meets them, and our reading of vendors' headers."""

import random

import httpx
import pytest

from nbfallback import UsageError, clock, resolve_model
from nbfallback.providers.limits import Allowance, read_allowances
from nbfallback.simulator import serve


def post(server, model, words=1):
    body = {"model": model, "messages": [{"role": "user", "content": "abc " * words}]}
    return httpx.post(f"{server.url}/v1/chat/completions", json=body, trust_env=False)


@pytest.mark.parametrize(("window", "after_half"), [("bucket", [200, 200, 429]), ("fixed", [429, 429, 429])])
def test_a_bucket_refills_all_the_time_and_a_window_at_its_end(window, after_half):
    model = f"ok:requests=4:per=1000:window={window}"
    with serve() as server:
        assert [post(server, model).status_code for _ in range(5)] == [200] * 4 + [429]
        clock.advance(500)
        assert [post(server, model).status_code for _ in range(3)] == after_half
        clock.advance(1000)
        assert [post(server, model).status_code for _ in range(5)] == [200] * 4 + [429]


def test_a_token_limit_refuses_a_large_request_and_admits_a_small_one():
    with serve() as server:
        assert [post(server, "echo:tokens=100:per=1000", words).status_code for words in (30, 30, 1)] == [200, 429, 200]


@pytest.mark.parametrize(
    ("headers", "remaining", "has_hint"),
    [
        ("openai", "x-ratelimit-remaining-requests", True),
        ("anthropic", "anthropic-ratelimit-requests-remaining", True),
        ("openrouter", "x-ratelimit-remaining", False),
        ("retry-after", None, True),
        ("none", None, False),
    ],
)
def test_each_vendors_headers(headers, remaining, has_hint):
    with serve() as server:
        replies = [post(server, f"ok:requests=2:per=1000:window=fixed:headers={headers}") for _ in range(3)]
    assert ("retry-after" in replies[2].headers) == has_hint
    allowances = read_allowances(replies[0].headers, clock.wall())
    if remaining is None:
        assert not allowances
    else:
        assert [reply.headers[remaining] for reply in replies] == ["1", "0", "0"]
        assert allowances == [Allowance("requests", "requests", 2, 1, pytest.approx(1000, abs=30))]


@pytest.mark.parametrize(
    ("options", "message"),
    [("per=5", "needs `requests` or `tokens`"), ("requests=0", "1 or more"), ("tokens=9:window=fixd", "mean 'fixed'")],
)
def test_a_wrong_limit_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        resolve_model(f"sim/ok:{options}")


@pytest.mark.parametrize(
    ("reset", "seconds"),
    [
        ("6m0s", 360),
        ("2m59.56s", 179.56),
        ("20ms", 0.02),
        ("7", 7),
        ("1800000060000", 60),
        ("2027-01-15T08:01:00Z", 60),
    ],
)
def test_each_way_to_write_a_reset(reset, seconds):
    headers = {
        "x-ratelimit-limit-tokens": "900",
        "x-ratelimit-remaining-tokens": "5",
        "x-ratelimit-reset-tokens": reset,
    }
    assert read_allowances(headers, 1.8e9) == [Allowance("tokens", "tokens", 900, 5, pytest.approx(seconds))]


def test_no_header_value_can_break_the_reading():
    choose = random.Random(1).choice
    pieces = [
        "",
        "-1",
        "0",
        "7",
        "1e9",
        "9" * 400,
        "s",
        "ms",
        ".",
        "nan",
        "inf",
        "0001-01-01T",
        "00:00:00Z",
        "²",
        "٣",
        " ",
    ]
    for _ in range(3000):
        headers = {f"x-ratelimit-{field}": choose(pieces) + choose(pieces) for field in ("limit", "remaining", "reset")}
        for allowance in read_allowances(headers, 1.8e9):
            assert 0 <= allowance.remaining <= allowance.limit
            assert allowance.reset_seconds >= 0
