import pytest
from msgspec.structs import replace

from nbfallback.providers import registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "PROVIDERS", dict(registry.PROVIDERS))
    yield
    for provider in registry.list_providers():
        if provider.key_names:
            registry.hold_key(provider.name, None)


@pytest.fixture
def move_vendor():
    """Make a test's server the vendor's own URL, so that nothing can leave this machine."""

    def move(provider, server):
        registry.PROVIDERS[provider] = replace(registry.PROVIDERS[provider], base_url=f"{server.url}/v1")

    return move
