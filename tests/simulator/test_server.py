import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from signal import SIGINT

import httpx
import pytest

from nbfallback.errors import UsageError
from nbfallback.simulator import serve, simulate

CHAT = "/v1/chat/completions"
GEMINI = "/v1beta/models/ok:streamGenerateContent"


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client:
        yield client


def body(model, prompt="Hello", **more):
    return {"model": model, "messages": [{"role": "user", "content": prompt}], "stream": True, **more}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def raw(server, data):
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


def test_one_connection_outlasts_answers_and_errors_which_are_all_logged(server, http):
    names = ["primary", "429", "overloaded", "midstream", "sim/primary"]
    assert [http.post(CHAT, json=body(name)).status_code for name in names] == [200, 429, 200, 200, 200]
    assert server.connection_count == 1
    assert server.request_count() == 5
    assert server.request_count("primary") == 2
    assert server.request_count("backup") == 0
    assert [entry.outcome for entry in server.log] == ["ok", "429", "overloaded", "midstream", "ok"]
    first = server.log[0]
    assert first.model == "primary"
    assert first.protocol == "openai-chat"
    assert first.prompt == "Hello"
    assert first.step == 0


def test_health_changes_between_requests(server, http):
    for health, status in [(429, 429), ("401", 401), ("ok", 200)]:
        server.set("primary", health)
        assert http.post(CHAT, json=body("primary")).status_code == status


@pytest.mark.parametrize(("health", "ending"), [("503", "server_is_overloaded"), ("ok", "[DONE]")])
def test_health_and_pace_change_in_the_middle_of_an_answer(server, http, health, ending):
    server.set("backup", pace=600)
    with http.stream("POST", CHAT, json=body("backup", "one two")) as reply:
        lines = reply.iter_lines()
        assert any('"one"' in line for line in lines)
        server.set("backup", health, pace=0)
        assert ending in "".join(lines)


def test_a_stalled_request_is_answered_once_the_model_heals(server, http):
    server.set("primary", "stall")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(http.post, CHAT, json=body("primary"))
        until(lambda: server.request_count("primary"))
        assert server.log[0].outcome == "open"
        server.set("primary", "ok")
        assert "[DONE]" in reply.result().text


def test_a_client_that_hangs_up_is_noticed(server, http):
    with http.stream("POST", CHAT, json=body("freeze")) as reply:
        next(reply.iter_raw())
    until(lambda: server.log[0].outcome == "disconnected")
    assert http.post(CHAT, json=body("ok")).is_success


def test_closing_ends_open_requests_and_frees_the_port(server, http):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(http.post, CHAT, json=body("stall"))
        until(server.request_count)
        server.close()
        assert isinstance(reply.exception(), httpx.TransportError)
    with serve(port=httpx.URL(server.url).port) as again:
        assert again.url == server.url


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (CHAT, "type", "invalid_request_error"),
        ("/v1/responses", "type", "invalid_request_error"),
        ("/v1/messages", "type", "invalid_request_error"),
        (GEMINI, "status", "INVALID_ARGUMENT"),
    ],
)
@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"{",
        b"[]",
        b'{"model": "\xff"}',
        b'{"model": "ok", "messages": 3, "input": 3, "contents": 3}',
        b'{"model": "ok", "max_tokens": 9, "messages": [], "input": [], "contents": []}',
        pytest.param(b'{"extra":' + b"[" * 100_000, id="nested"),
    ],
)
def test_a_malformed_request_gets_the_protocol_s_400(server, http, path, field, value, content):
    reply = http.post(path, content=content)
    assert reply.status_code == 400
    assert reply.json()["error"][field] == value
    assert server.request_count() == 0


def test_calls_and_results_must_pair(http):
    ask = {"role": "user", "content": "Go"}
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]}
    result = {"role": "tool", "tool_call_id": "a", "content": "1"}
    histories = [[ask, call, result], [ask, call], [ask, call, ask, result], [ask, call, result, result]]
    statuses = [http.post(CHAT, json=body("ok", messages=messages)).status_code for messages in histories]
    assert statuses == [200, 400, 400, 400]


def test_a_mistyped_model_or_path_gets_a_404_with_advice(http):
    assert "Did you mean 'primary'" in http.post(CHAT, json=body("primry")).json()["error"]["message"]
    assert "/chat/completions" in http.post("/v1/chat").json()["error"]["message"]
    assert http.head(CHAT).status_code == 404
    assert http.post(CHAT, json=body("x" * 100_000)).status_code == 404


def test_an_oversized_request_is_refused(http):
    assert http.post(CHAT, content=(b" " * 2**20 for _ in range(34))).status_code == 413
    assert http.post(CHAT, json=body("ok")).is_success


def test_what_is_not_http_is_refused(server):
    assert raw(server, b"hello\r\n\r\n").startswith(b"HTTP/1.1 400")
    assert raw(server, b"GET / HTTP/1.1\r\nx: " + b"y" * 1_000_000).startswith(b"HTTP/1.1 431")


def test_requests_sent_together_are_answered_in_order(server):
    def request(model, headers=""):
        data = json.dumps(body(model))
        return f"POST {CHAT} HTTP/1.1\r\nhost: x\r\n{headers}content-length: {len(data)}\r\n\r\n{data}"

    replies = raw(server, (request("429") + request("401", "connection: close\r\n")).encode())
    assert 0 <= replies.index(b"HTTP/1.1 429") < replies.index(b"HTTP/1.1 401")


def test_a_script_that_raises_says_so():
    with serve(simulate(lambda request: 1 / 0, name="broken")) as server:
        reply = httpx.post(server.url + CHAT, json=body("broken"), trust_env=False, timeout=60)
    assert reply.status_code == 400
    assert "ZeroDivisionError" in reply.text


def test_mistakes_are_named(server):
    with pytest.raises(UsageError, match="Can't listen on port"):
        serve(port=httpx.URL(server.url).port)
    with pytest.raises(UsageError, match="Two models"):
        serve(simulate("a"), simulate("b"))
    with pytest.raises(UsageError, match="Did you mean 'primary'"):
        server.set("primry", 429)
    with pytest.raises(UsageError, match="Did you mean 'gemini'"):
        server.model("ok", "gemeni")


def test_serving_in_the_foreground_until_interrupted():
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from nbfallback.simulator.server import serve_forever; serve_forever()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            assert httpx.post(url + CHAT, json=body("ok"), trust_env=False, timeout=60).is_success
            process.send_signal(SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()
