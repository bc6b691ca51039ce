import socket

import pytest
from msgspec.structs import replace

from nbfallback import ModelError
from nbfallback.providers import http, registry
from tests.support.asking import error_of
from tests.support.upstream import Received


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "PROVIDERS", dict(registry.PROVIDERS))
    yield
    for provider in registry.list_providers():
        if provider.key_names:
            registry.hold_key(provider.name, None)


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Fail before any lookup or connection, if our code or a vendor's package wants another host."""
    lookup, others = socket.getaddrinfo, []

    def checked_lookup(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost", b"127.0.0.1", b"localhost"):
            others.append(host)
            raise socket.gaierror("tests stay on loopback")
        return lookup(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", checked_lookup)
    yield
    assert others == []


@pytest.fixture
def sent_to(monkeypatch):
    """Gives the request that a model would send to its real URL. Nothing is sent."""
    requests = []

    def record(url, headers, body, read_timeout):
        requests.append(Received(url, dict(headers), body))
        raise ModelError("not sent", kind="bad_request")

    monkeypatch.setattr(http, "HttpStream", record)

    async def request_of(model):
        assert (await error_of(model)).message == "not sent"
        return requests.pop()

    return request_of


@pytest.fixture
def move_vendor():
    """Make a test's server the vendor's own URL, so that nothing can leave this machine."""

    def move(provider, server):
        registry.PROVIDERS[provider] = replace(registry.PROVIDERS[provider], base_url=f"{server.url}/v1")

    return move
