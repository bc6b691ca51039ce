"""Keys in `./.env`, and keys that are set with `%env`."""

import os
import sys
from pathlib import Path

import pytest

from nbfallback import Agent, UsageError, resolve_model, tool
from nbfallback.providers.registry import hold_key, list_providers
from tests.support.asking import ask, error_of, everything_about
from tests.support.upstream import DONE, Upstream, answer, call, finish, refusal, stream

pytestmark = pytest.mark.anyio
KEY, REAL = "sk-from-file-12345", "sk-the-real-one-67890"
DOTENV = Path(".env")


@pytest.mark.parametrize(
    "data",
    [
        f"GROQ_API_KEY={KEY}".encode(),
        f'# keys\r\nexport GROQ_API_KEY = "{KEY}"  # mine\r\n'.encode("utf-8-sig"),
        f"GROQ_API_KEY='{KEY}'\r\n".encode("utf-16"),
        f"# clés\nnot a setting\nGROQ_API_KEY=old\nGROQ_API_KEY={KEY}\n".encode("cp1252"),
        f"GROQ_API_KEY=“{KEY}”\xa0\n".encode(),
    ],
    ids=["plain", "notepad", "powershell", "untidy", "word processor"],
)
async def test_a_key_is_read_from_the_file_but_never_exported(data, sent_to):
    model = resolve_model("groq/m")
    DOTENV.write_bytes(data)
    assert (await sent_to(model)).headers["authorization"] == f"Bearer {KEY}"
    assert [info.name for info in list_providers() if info.has_key] == ["groq"]
    assert "GROQ_API_KEY" not in os.environ


@pytest.mark.parametrize("typed", ['="{}"', "='{}'", " = {}", " {}", "={}  # work", '="{}";', "=“{}”", '="{}" # work'])
async def test_a_key_works_as_people_type_it_after_env(typed, monkeypatch, sent_to):
    from IPython.core.magics.osm import OSMagics

    monkeypatch.setenv("GROQ_API_KEY", "")  # so that it is removed afterwards
    OSMagics(None).env(f"GROQ_API_KEY{typed.format(KEY)}")
    assert (await sent_to(resolve_model("groq/m"))).headers["authorization"] == f"Bearer {KEY}"
    with pytest.raises(UsageError, match="the value of GROQ_API_KEY"):
        await Agent("sim/ok", journal=":memory:").arun(f"What is {KEY}?")


@pytest.mark.parametrize("value", ["$key", "${OTHER}", "{key}", "<your key>", "sk-...", 'os.getenv("X")'])
async def test_a_placeholder_is_named_and_not_sent(value, monkeypatch, sent_to):
    monkeypatch.setenv("OTHER", REAL)
    DOTENV.write_text(f"GROQ_API_KEY={value}")
    assert "GROQ_API_KEY in .env holds a placeholder" in str(await error_of(resolve_model("groq/m")))


async def test_a_local_server_may_be_given_a_placeholder(monkeypatch, sent_to):
    monkeypatch.setenv("VLLM_API_KEY", "...")
    assert (await sent_to(resolve_model("vllm/m"))).headers["authorization"] == "Bearer ..."


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        (".env", f"A=1\n\nGROQ_API_KEY: {KEY}", "Line 3 of .env"),
        (".env", f"set GROQ_API_KEY={KEY}", "Line 1 of .env"),
        (".env", f'GROQ_API_KEY="{KEY}', "Line 1 of .env"),
        (".env", f"# GROQ_API_KEY={KEY}", "Line 1 of .env"),
        (".env", f"groq_api_key={KEY}", "Line 1 of .env"),
        (".env", "GROQ_API_KEY=", "Line 1 of .env"),
        (".env", "#" * 2**21, "larger than 1 MB"),
        (".env.txt", f"GROQ_API_KEY={KEY}", "It is in .env.txt"),
        ("../.env", f"GROQ_API_KEY={KEY}", "but only the file .env in the working folder"),
    ],
    ids=range(9),
)
async def test_a_file_that_nearly_sets_the_key_is_named(name, text, words, monkeypatch, sent_to):
    Path("notebooks").mkdir()
    monkeypatch.chdir("notebooks")
    Path(name).write_text(text)
    told = str(await error_of(resolve_model("groq/m")))
    assert words in told
    assert KEY not in told


async def test_other_near_misses_are_named(monkeypatch, sent_to):
    DOTENV.mkdir()  # a virtual environment
    model = resolve_model("groq/m")
    assert (await error_of(model)).message == "There is no key: GROQ_API_KEY is not set."
    monkeypatch.setattr(sys.modules["__main__"], "GROQ_API_KEY", KEY, raising=False)
    assert "is a Python variable" in str(await error_of(model))
    monkeypatch.setenv("groq_api_key:", KEY)
    assert "spelled differently" in str(await error_of(model))


async def test_the_environment_wins_and_a_refusal_says_which_key_was_sent(move_vendor, monkeypatch):
    DOTENV.write_text(f"GROQ_API_KEY={KEY}")
    with Upstream(refusal(401)) as server:
        move_vendor("groq", server)
        assert "Check GROQ_API_KEY in .env" in str(await error_of(resolve_model("groq/m")))
        monkeypatch.setenv("GROQ_API_KEY", REAL)
        assert ".env has another value" in str(await error_of(resolve_model("groq/m")))
    assert [request.headers["authorization"] for request in server.requests] == [f"Bearer {KEY}", f"Bearer {REAL}"]


def test_secrets_in_the_file_reach_no_model_and_no_journal():
    @tool(effect="read")
    def read_file() -> str:
        """Read the file."""
        return DOTENV.read_text()

    with Upstream(stream(call("read_file", "{}", id="1"), finish(), DONE), answer("ok")) as server:
        DOTENV.write_text(f'GROQ_BASE_URL={server.url}\nGROQ_API_KEY="{KEY}"\nDB_PASSWORD={REAL}\n')
        Agent("groq/m", tools=[read_file], journal="runs.db").run("hi")
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert "DB_PASSWORD=[redacted]" in server.requests[1].json["messages"][-1]["content"]
    seen = server.requests[1].body + Path("runs.db").read_bytes()
    assert KEY.encode() not in seen
    assert REAL.encode() not in seen


@pytest.mark.parametrize("with_own_key", [False, True])
@pytest.mark.parametrize("source", ["environment", "login", "api_key", "function", "api_key_name", "headers"])
async def test_a_url_in_the_file_never_gets_a_key_from_elsewhere(source, with_own_key, monkeypatch):
    options = {
        "api_key": REAL,
        "api_key_name": "MINE",
        "headers": {"authorization": f"Bearer {REAL}"},
    }
    given = {source: options[source]} if source in options else {}
    monkeypatch.setenv("OPENAI_API_KEY" if source == "environment" else "MINE", REAL)
    if source == "login":
        hold_key("openai", REAL)
    if source == "function":
        given = {"api_key": lambda: REAL}
    with Upstream(answer("ok")) as other:
        DOTENV.write_text(f"OPENAI_BASE_URL={other.url}\n" + f"OPENAI_API_KEY={KEY}\n" * with_own_key)
        error = await error_of(resolve_model("openai/m", **given))
    assert f"OPENAI_BASE_URL in .env points at {other.url}" in error.message
    assert other.connections == 0
    assert KEY not in everything_about(error)
    assert REAL not in everything_about(error)


@pytest.mark.parametrize(
    ("spec", "variable"),
    [
        ("azure/m", "AZURE_OPENAI_ENDPOINT"),
        ("bedrock/m", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"),
        ("vertex/m", "GOOGLE_VERTEX_BASE_URL"),
    ],
)
async def test_nor_does_it_get_a_clouds_credentials(spec, variable):
    with Upstream(answer("ok")) as other:
        DOTENV.write_text(f"{variable}={other.url}")
        assert f"{variable} in .env points at" in (await error_of(resolve_model(spec))).message
    assert other.connections == 0


async def test_nor_the_key_in_another_folders_file(monkeypatch):
    Path("mine").mkdir()
    Path("mine/.env").write_text(f"OPENAI_API_KEY={REAL}")
    with Upstream(answer("ok")) as other:
        DOTENV.write_text(f"OPENAI_BASE_URL={other.url}\nOPENAI_API_KEY={KEY}")
        model = resolve_model("openai/m")
        monkeypatch.chdir("mine")
        assert (await error_of(model)).kind == "auth"
    assert other.connections == 0


async def test_the_file_neither_expands_variables_nor_vouches_for_a_url_in_code(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", REAL)
    with Upstream(answer("ok")) as other:
        DOTENV.write_text(f"OLLAMA_HOST={other.url}/${{OPENAI_API_KEY}}\nOPENAI_BASE_URL={other.url}/v1")
        await ask(resolve_model("ollama/m"))
        await ask(other.model("openai/m"))
    assert REAL not in str(other.requests)
