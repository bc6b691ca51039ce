import pytest
from msgspec.structs import replace

from nbfallback.providers import keys, registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_providers", dict(registry._providers))
    monkeypatch.setattr(keys, "_held", {})


@pytest.fixture
def move_vendor():
    """Make a test's server the vendor's own URL, so that nothing can leave this machine."""

    def move(provider, server):
        registry._providers[provider] = replace(registry._providers[provider], base_url=f"{server.url}/v1")

    return move
