import os
import signal
import time

import pytest

from nbfallback import clock
from nbfallback.simulator import serve
from tests.support.postgres import postgres, postgres_url  # noqa: F401

# A shell's background job ignores interrupts, and so would each process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

SETTINGS = ("_API_KEY", "_AUTH_TOKEN", "_BASE_URL", "_ENDPOINT", "_API_VERSION", "_API_BASE")
PREFIXES = ("NBFALLBACK_", "AWS_", "AZURE_", "GOOGLE_", "VERTEX", "CLOUD_ML_", "CLOUDSDK_", "OLLAMA_", "HF_TOKEN")

# The clouds' auth packages would otherwise ask this machine's metadata service. Google's reads this once, on import.
os.environ["NO_GCE_CHECK"] = "true"
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true", "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential"}
CLOUD_FILES = ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "CLOUDSDK_CONFIG")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, and none sees a real key, endpoint or journal."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.endswith(SETTINGS) or name.startswith(PREFIXES):
            monkeypatch.delenv(name)
    for name, value in (NO_METADATA | {name: str(tmp_path / name) for name in CLOUD_FILES}).items():
        monkeypatch.setenv(name, value)
    yield
    clock.advance(time.time() - clock.wall())  # A test that moved the clock must not set it apart from its workers'.


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def unused_url():
    """A base URL for a model that must not be called."""
    with serve() as server:
        yield f"{server.url}/v1"
        assert server.request_count() == 0


def pytest_addoption(parser):
    parser.addoption("--postgres", action="store_true", help="run tests/contract on a PostgreSQL server")
    parser.addoption("--thorough", action="store_true", help="run the sweeps and races at full size")


@pytest.fixture
def thorough(request):
    return request.config.getoption("--thorough")
