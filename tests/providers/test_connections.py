"""Connections are shared, closed, and made by the proxy and certificate settings."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import anyio
import psutil
import pytest

from nbfallback import resolve_model, with_model_fallback
from nbfallback.providers import http
from tests.support.asking import ask, error_of
from tests.support.upstream import CLOSE, HANG, RESET, Upstream, answer, refusal, self_signed, stream, text

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def no_proxy_settings(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def sockets_to(server):
    port = int(server.url.rpartition(":")[2])
    return [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port]


async def test_new_models_share_one_connection_also_after_a_refusal():
    with Upstream(refusal(429), answer("ok")) as server:
        await error_of(server.model())
        for number in range(50):
            await ask(server.model(f"groq/{number}"))
    assert server.connections == 1


async def test_calls_run_side_by_side_and_their_connections_are_reused():
    all_here = threading.Barrier(64, timeout=60)

    def when_all_are_here(request):
        all_here.wait()
        return answer(request.json["messages"][0]["content"])

    with Upstream(when_all_are_here) as server:
        model = server.model()
        for _ in range(2):
            replies = await asyncio.gather(*(ask(model, str(number)) for number in range(64)))
            assert [reply.text for reply in replies] == [str(number) for number in range(64)]
    assert server.connections == 64


@pytest.mark.parametrize("ending", [CLOSE, RESET])
async def test_a_stale_connection_is_retried_once_on_a_new_one(ending):
    with Upstream(answer("one"), [ending], answer("two"), [ending]) as server:
        model = server.model()
        assert [(await ask(model)).text for _ in range(2)] == ["one", "two"]
        assert (await error_of(model)).kind == "network"
    assert len(server.requests) == 5
    assert server.connections == 3


async def test_a_new_connection_is_not_retried():
    with Upstream([CLOSE]) as server:
        await error_of(server.model())
    assert len(server.requests) == 1


async def test_leaving_a_stream_closes_its_socket():
    with Upstream(stream(text("one"), end=HANG)) as server:
        async with server.model().stream("hi") as replies:
            await anext(replies)
        assert server.hung_up.wait(10)


@pytest.mark.parametrize("script", [[HANG], stream(text("one"), end=HANG)], ids=["before headers", "midstream"])
async def test_cancelling_closes_the_socket(script):
    with Upstream(script) as server:
        async with anyio.create_task_group() as group:
            group.start_soon(ask, server.model())
            while not server.requests:
                await anyio.sleep(0.05)
            group.cancel_scope.cancel()
        assert server.hung_up.wait(10)


def test_one_model_serves_many_event_loops_and_each_closes_its_sockets():
    with Upstream(answer("ok")) as server, ThreadPoolExecutor(4) as threads:
        model = pickle.loads(pickle.dumps(server.model()))
        assert list(threads.map(lambda _: asyncio.run(ask(model)).text, range(20))) == ["ok"] * 20
        assert sockets_to(server) == []


def run_python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0
    assert done.stderr == ""
    return done.stdout.split()


SCRIPT = """
import asyncio, os, sys, nbfallback
model = nbfallback.resolve_model("openai/gpt-4o", base_url=sys.argv[1])
async def ask():
    async with model.stream("hi") as stream:
        print((await stream.result()).text, flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_leaves_its_parents_connection_alone():
    forking = """
with asyncio.Runner() as runner:
    runner.run(ask())
    if os.fork() == 0:
        asyncio.run(ask())
        os._exit(0)
    os.wait()
    runner.run(ask())
"""
    with Upstream(answer("ok")) as server:
        assert run_python(SCRIPT + forking, server.url) == ["ok"] * 3
    assert server.connections == 2


def test_nothing_heavy_loads_before_it_is_needed():
    report = "print([name for name in ('httpx', 'genai_prices', 'pydantic', 'pandas') if name in sys.modules])"
    with Upstream(answer("ok")) as server:
        assert run_python(f"{SCRIPT}\n{report}\nasyncio.run(ask())\n{report}", server.url) == ["[]", "ok", "['httpx']"]


async def test_loopback_never_goes_through_a_proxy(monkeypatch):
    with Upstream(refusal(502)) as proxy, Upstream(answer("ok")) as server:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        await ask(server.model())
    assert proxy.connections == 0


async def test_other_hosts_do_and_the_proxys_password_is_not_shown(monkeypatch):
    monkeypatch.setattr(http, "is_loopback", lambda host: False)
    with Upstream(answer("ok"), [CLOSE]) as proxy, Upstream(refusal(500)) as server:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//me:hunter2@"))
        await ask(server.model())
        error = await error_of(server.model())
    assert proxy.requests[0].target == f"{server.url}/v1/chat/completions"
    assert server.connections == 0
    assert f"through the proxy {proxy.url} broke" in error.message


@pytest.mark.parametrize(
    ("host", "proxied"),
    [
        *(
            (host, False)
            for host in ("localhost", "a.localhost", "127.8.0.1", "::1", "0.0.0.0", "gpu.lab.test", "10.1.2.3")
        ),
        *((host, True) for host in ("api.test", "notlocalhost", "localhost.test", "192.0.2.1")),
    ],
)
def test_which_hosts_are_proxied(host, proxied, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", ".lab.test, 10.0.0.0/8")
    assert http.proxy_for("https", host, None) == ("http://127.0.0.1:1" if proxied else None)


async def test_certificates_are_checked_against_the_configured_authorities(monkeypatch):
    with Upstream(answer("ok"), tls=self_signed(Path("own.pem"))) as server:
        assert "certificate verify failed" in (await error_of(server.model())).message
        monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
        assert "SSL_CERT_FILE" in (await error_of(server.model())).message
        monkeypatch.setenv("SSL_CERT_FILE", str(Path("own.pem").resolve()))
        assert (await ask(server.model())).text == "ok"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep their authorities in no file")
async def test_an_authority_in_the_system_store_is_trusted(monkeypatch):
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(http, "_SYSTEM_BUNDLES", ["missing.pem", "company.pem"])
    monkeypatch.setattr(http, "_ssl_context", http._ssl_context.__wrapped__)  # noqa: SLF001
    with Upstream(answer("ok"), tls=self_signed(Path("company.pem"))) as server:
        assert (await ask(server.model())).text == "ok"
    with Upstream(answer("ok"), tls=self_signed(Path("stranger.pem"))) as server:
        assert "certificate verify failed" in (await error_of(server.model())).message


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may refuse a connection past the backlog")
async def test_a_host_that_drops_packets_is_given_up_long_before_the_first_output_is_due(monkeypatch):
    monkeypatch.setattr(http, "CONNECT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener, ExitStack() as waiting:
        host, port = listener.getsockname()
        for _ in range(4):  # once its backlog is full, the kernel drops further attempts
            client = waiting.enter_context(socket.socket())
            client.setblocking(False)
            client.connect_ex((host, port))
        silent = resolve_model("vllm/m", base_url=f"http://{host}:{port}", first_output_timeout=1000)
        first, _ = (await ask(with_model_fallback([silent, "sim/ok"]))).attempts
    assert first.outcome == "network"
    assert first.error == f"The connection to {host}:{port} failed: no answer came within 0.3 s."


async def test_a_refused_connection_reads_the_same_with_windows_error_numbers(monkeypatch):
    async def refuse(*arguments, **options):
        raise OSError("All connection attempts failed") from ConnectionRefusedError(10061, "Connect call failed")

    monkeypatch.setattr(anyio, "connect_tcp", refuse)
    with Upstream() as server:
        assert (await error_of(server.model())).message.endswith("failed: Connection refused.")
