"""The command, as a real process."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest

from nbfallback import Journal, resolve_model
from nbfallback.cli import main
from nbfallback.simulator import serve, simulate

COMMAND = [sys.executable, "-m", "nbfallback"]


def test_run_streams_the_answer_with_the_attempts_apart_and_replays():
    with serve(primary="429", backup=simulate("Oslo ☃")) as server:
        flags = ["--model", "openai/primary", "--fallback-provider", "anthropic", "--fallback-model", "backup"]
        options = {"capture_output": True, "encoding": "utf-8", "env": os.environ | server.environment, "check": True}
        live = subprocess.run([*COMMAND, "run", "hi", *flags], **options)
        again = subprocess.run([*COMMAND, "run", "-", *flags], input="\ufeffhi\r\n", **options)
        assert server.request_count() == 2
    assert live.stdout == again.stdout == "Oslo ☃\n"
    assert "openai/primary: 429 rate limit" in live.stderr
    assert "replayed" in again.stderr


def test_text_arrives_before_the_end_and_an_interrupt_releases_the_run():
    with subprocess.Popen([*COMMAND, "run", "one two", "-m", "sim/echo:pace=60"], stdout=subprocess.PIPE) as process:
        assert process.stdout.read(3) == b"one"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert list(Journal().attempts().outcome) == ["cancelled"]


def test_a_model_cannot_steer_a_terminal():
    shown = pexpect.run(f"{sys.executable} -m nbfallback run '\x1b[2Jhi' -m sim/echo")
    assert b"\\x1b[2Jhi" in shown
    assert b"\x1b" not in shown


@pytest.mark.parametrize(
    ("words", "status", "advice"),
    [
        ("run hi", 2, "--model"),
        ("run hi --modle sim/ok", 2, "Did you mean '--model'"),
        ("run hi -m opnai/gpt-4o", 2, "openai"),
        ("run hi -m ollama/llama3 --fallback-model mistral:7b", 2, "ollama/mistral:7b"),
        ("run hi --after earlier --temperature 1", 2, "--model"),
        ("rnu hi", 2, "Did you mean 'run'"),
        ("run hi -m sim/ok --journal nowhere/j.db", 1, "no folder"),
        ("runs", 1, "no journal"),
        ("import nothing.jsonl", 1, "can't be read"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(capsys, words, status, advice):
    assert main(words.split()) == status
    out, err = capsys.readouterr()
    assert out == ""
    assert err.count("\n") == 1
    assert os.listdir() == []
    assert advice in err


def test_run_takes_the_model_flags_of_the_magic():
    assert main(["run", "hi", "-m", "sim/ok,sim/midstream,sim/echo", "--inject", "429", "--restart-midstream"]) == 0
    assert list(Journal().attempts().outcome) == ["rate_limit", "incomplete", "ok"]


def test_flags_apply_to_the_default_model(monkeypatch):
    monkeypatch.setenv("NBFALLBACK_MODEL", "sim/429")
    assert main(["run", "hi", "--fallback-model", "echo"]) == 0
    assert list(Journal().attempts().model) == ["sim/429", "sim/echo"]


def test_help_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "run", "--help"], capture_output=True)
    imported = {line.split()[-1] for line in done.stderr.decode().splitlines()}
    assert "nbfallback.flags" in imported
    assert imported.isdisjoint({"asyncio", "httpx", "pandas", "nbfallback.agent", "nbfallback.providers"})


def test_journals_may_have_similar_names():
    for name in ("class1.db", "clas1.db"):
        assert main(["run", "hi", "-m", "sim/ok", "--journal", name]) == 0
        assert Path(name).exists()


def test_the_journal_commands(capsys):
    def say(words, status=0):
        assert main(words.split()) == status
        return capsys.readouterr().out

    say("run first -m sim/429,sim/echo --run one")
    assert say("run second --after one --run two") == "second\n"
    assert say("run third -m sim/401", 1) == ""
    assert [line.split()[1] for line in say("runs").splitlines()] == ["STATUS", "done", "done", "failed"]
    assert "429" in say("show one")
    assert "one:cfg:model" in [json.loads(line)["key"] for line in say("show one --records").splitlines()]
    say("export all.jsonl")
    assert say("delete one") == "one\ntwo\n"
    assert len(say("prune --older-than 0s").split()) == 1
    assert say("runs --json") == ""
    assert len(say("runs").splitlines()) == 1
    say("import all.jsonl all.jsonl")
    assert [json.loads(line)["text"] for line in say("runs --json").splitlines()] == ["first", "second", None]
    assert int(say("size")) > 0


@pytest.mark.anyio
async def test_serve_answers_until_interrupted():
    with subprocess.Popen([*COMMAND, "serve"], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            async with resolve_model("anthropic/echo", base_url=url, api_key="fake").stream("hi") as stream:
                assert (await stream.result()).text == "hi"
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_workshop_never_overwrites(capsys):
    assert main(["workshop", "my course"]) == 0
    first, second, *_ = sorted(Path("my course").glob("*.ipynb"))
    first.write_text("my edits")
    second.unlink()
    assert main(["workshop", "my course"]) == 0
    assert first.read_text() == "my edits"
    assert second.exists() is True
    assert f"{first.name}: kept" in capsys.readouterr().out
