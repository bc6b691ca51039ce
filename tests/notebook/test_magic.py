"""The magics' flags, defaults and mistakes, in an IPython with no front end."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from nbfallback import Journal, LimitError, ModelError, RunMismatchError, RunPausedError, RunUnfinishedError, UsageError
from nbfallback.flags import FORMATS
from nbfallback.notebook.arguments import CELL_PARSER, RESUME_PARSER
from nbfallback.providers.registry import hold_key
from tests.support.upstream import Upstream, answer, refusal

MANUAL = (Path(__file__).parents[2] / "docs" / "magics.md").read_text("utf-8")
SETUP = """
from dataclasses import dataclass
import pandas as pd
from nbfallback import Agent, Journal, tool
from nbfallback.simulator import call, simulate

sent = []
def mean_price(city: str) -> float:
    return 100.0

@tool(effect="write", approval=True)
def send(to: str):
    sent.append(to)
    return "sent"

@dataclass
class Label:
    mood: str

city, df = "Oslo", pd.DataFrame({"text": ["good", "bad"]})
backup = simulate("From the backup", name="backup")
mailer = simulate(call("send", to="ada"), "Result: {result}")
"""


@pytest.fixture(autouse=True)
def variables(shell):
    shell.run(SETUP)


def outcomes(run):
    return [(attempt.model, attempt.outcome) for attempt in run.attempts]


def test_loading_imports_nothing_heavy():
    code = """
import sys, IPython
shell = IPython.InteractiveShell.instance()
before = set(sys.modules)
shell.run_line_magic("load_ext", "nbfallback")
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - {"IPython"})
"""
    done = subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["nbfallback"]
    assert done.stderr == ""


@pytest.mark.parametrize(
    "line",
    [
        "sim/429,sim/echo",
        "sim/429, sim/echo",
        "sim/429 --fallback-model sim/echo",
        "sim:429 --fallback-model echo",
        "--provider sim -m 429 --fallback-provider sim --fallback-model echo",
        "--tools mean_price:read sim/429 sim/echo",
    ],
)
def test_ways_to_name_a_chain(shell, line):
    assert "429 rate limit" in shell.run(f"%%agent {line} -o a\nHi")
    assert shell["a"].attempts[0].model == "sim/429"
    assert shell["a"].model == "sim/echo"


def test_a_cell_is_the_same_run_as_in_python_and_replays(shell):
    shell.run("%%agent backup -o a\n\nIn {city}?\n\n")
    assert "replayed" in shell.run("%%agent backup -o b\r\nIn {city}?\r\n")
    shell.run("c = Agent(backup).run('In Oslo?')")
    assert shell["a"].id == shell["b"].id == shell["c"].id
    shell.run("%%agent backup --sample 2\nIn {city}?")
    assert shell["backup"].request_count == 2


def test_the_body_arrives_as_typed_and_the_line_is_not_expanded(shell):
    body = '>>> f(1)\n... g\nexplain {"a": 1}, \\frac{x}{y} and a lone } for $5?'
    shell.run("x, held = 5, '{x}'")
    shell.run(f"%%agent sim/echo --system 'Use {{city}}, $city and $5' -o a\n{body} {{held}}")
    assert shell["a"].prompt == f"{body} {{x}}"
    assert shell["a"].state.request.system == "Use {city}, $city and $5"
    shell.run("%%agent sim/echo --raw -o a\n{city} {typo}")
    assert shell["a"].text == "{city} {typo}"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("opnai/gpt-4o", "'openai'"),
        ("sim/okk", "'sim/ok'"),
        ("backpu", "'backup'"),
        ("sim/ok --fallback-modle sim/ok", "'--fallback-model'"),
        ("sim/ok -tools mean_price", "'--tools'"),
        ("sim/ok -x", "no flag -x"),
        ("sim/ok --tools mean_prise:read", "'mean_price'"),
        ("sim/ok --tools mean_price:raed", "'read'"),
        ("sim/ok --tools mean_price", "--tools mean_price:read"),
        ("sim/ok --tools send:read", "declared as 'write'"),
        ("sim/ok --tools city", "is of type str"),
        ("sim/ok --journal dta/runs.db", "'data'"),
        ("sim/ok --schema Lable", "'Label'"),
        ("sim/ok --each dff", "'df'"),
        ("sim/ok --after earlir", "'earlier'"),
        ("sim/ok --attach dta/x.png", "'data'"),
        ("sim/ok -f jsno", "'json'"),
        ("sim/ok --inject stal", "'stall'"),
        ("sim/ok,sim/echo --inject sim/ecko=429", "'sim/echo'"),
        ("sim/ok --system 'open", "open quote"),
        ("sim/ok --retries many", "--retries"),
        ("sim/ok --retries -1", "0 or more"),
        ("sim/ok --hedge 1", "second model"),
        ("sim/ok --jobs 4", "--each"),
        ("sim/ok --each df --background", "together"),
        ("sim/ok --extra-body {", "JSON"),
        ("backup --temperature 0", "already made"),
        ("df", "DataFrame"),
        ("openai/gpt-4o --api-base URL --api-key-name UNSET_KEY", "UNSET_KEY"),
        ("", "No model is named"),
    ],
)
def test_a_mistake_is_short_writes_nothing_and_clears_the_answer(shell, line, message, unused_url):
    line = line.replace("URL", unused_url)
    Path("data").mkdir()
    shell.run("%%agent sim/ok --journal :memory: -o a\nHi")
    shell.run("earlier = a")
    error = shell.fail(f"%%agent -o a {line}\nHi")
    assert message in str(error)
    assert len(shell.text.splitlines()) <= 3
    assert {path.name for path in Path().iterdir()} <= {"data", ".ipython"}
    with pytest.raises(RunUnfinishedError):
        _ = shell["a"].text


def test_journals_may_have_similar_names(shell):
    for name in ("test.db", "text.db", "tests.db"):
        shell.run(f"%%agent sim/ok --journal {name}\nHi")
        assert Path(name).exists()
    shell.run("journal = Journal('run.db')")
    shell.run("%%agent sim/ok --journal journal\nHi")
    assert Path("run.db").exists()


def test_a_typo_in_the_prompt_sends_nothing(shell):
    assert "'city'" in str(shell.fail("%%agent backup\nIn {ctiy}?"))
    assert "empty" in str(shell.fail("%%agent backup\n  \n"))
    assert shell["backup"].request_count == 0


def test_a_variable_that_the_cell_reads_survives_its_refusal(shell):
    shell.run("%%agent sim/echo -o a\nHi")
    assert "another name" in str(shell.fail("%%agent --after a -o a\nMore"))
    shell.fail("%%agent sim/ok --each df -o df\n{text}")
    shell.fail("%%agent sim/okk -o city\nIn {city}?")
    assert shell["a"].text == "Hi"
    assert len(shell["df"]) == 2
    assert shell["city"] == "Oslo"


def test_a_cleared_variable_says_why_and_upsets_nothing(shell):
    shell.run("%%agent sim/echo --run a -o a\nHi")
    shell.fail("%%agent sim/ecko --run a -o a\n{a}")
    assert "'sim/echo'" in repr(shell["a"])
    assert "'backup'" in str(shell.fail("%%agent backpu\nHi"))
    assert "has no answer" in str(shell.fail("%%agent --after a\nHi"))
    assert "has no answer" in str(shell.fail("%%agent sim/echo\n{a}"))
    assert "NoRun" in shell.run("%whos")


def test_a_failure_leaves_the_unfinished_run(shell):
    shell.run("%%agent sim/echo -o a\nHi")
    assert isinstance(shell.fail("%%agent sim/401,sim/ok -o a\nHi"), ModelError)
    assert shell["a"].status == "failed"
    assert outcomes(shell["a"]) == [("sim/401", "auth")]
    assert "Check this provider's key" in shell.text


def test_an_interrupted_recheck_does_not_leave_the_old_answer(shell):
    shell.run("def look():\n    if sent: raise KeyboardInterrupt\n    return 1")
    cell = "%%agent sim/ok --tools look:read -o a\nlook"
    shell.run(cell)
    shell.run("sent.append(1)")
    assert isinstance(shell.fail(cell), KeyboardInterrupt)
    assert shell["a"].status == "interrupted"
    assert "Answered" not in shell.text


def test_follow_ups_inherit_and_ignore_the_defaults(shell):
    shell.run("%%agent sim/429,backup --system Terse --journal other.db --run first -o a\nHi")
    shell.run("%config AgentMagics.model = 'sim/echo'\n%config AgentMagics.system = 'Other'")
    shell.run("%%agent --after a -o b\nMore")
    assert outcomes(shell["b"]) == [("sim/backup", "ok")]
    request = shell["backup"].requests[-1]
    assert request.system == "Terse"
    assert len(request.messages) == 3
    assert "replayed" in shell.run("%%agent --after first --journal other.db\nMore")
    assert isinstance(shell.fail("%%agent backup --journal other.db --run first\nElse"), RunMismatchError)


@pytest.mark.parametrize("where", ["runs.db", ":memory:"])
def test_defaults_govern_both_magics(shell, where):
    shell.run(f"%config AgentMagics.model = ['sim/429', 'sim/echo']\n%config AgentMagics.journal = {where!r}")
    shell.run("%config AgentMagics.system = 'Terse'\n%reload_ext nbfallback")
    shell.run("%%agent -o a\nHi")
    assert shell["a"].model == "sim/echo"
    assert shell["a"].state.request.system == "Terse"
    assert "replayed" in shell.run("%%agent\nHi")
    shell.run("table = %journal runs")
    assert list(shell["table"].run_id) == [shell["a"].id]
    assert not Journal().exists()


def test_the_format_setting_has_the_choices_of_the_flag(shell):
    magics = shell.ipython.magics_manager.registry["AgentMagics"]
    assert tuple(magics.traits()["format"].values) == FORMATS


def test_the_settings_listing_hides_a_password(shell):
    shell.run("%config AgentMagics.journal = 'postgresql://me:secret@127.0.0.1:9/db'")
    assert "secret" not in shell.run("%config AgentMagics")
    assert "The system prompt" in shell.text


def test_aliases(shell):
    shell.run("%agent alias safe sim/429, echo\n%agent alias safer sim/503,safe")
    shell.run("%%agent safer -o a\nHi")
    assert [model for model, _ in outcomes(shell["a"])] == ["sim/503", "sim/429", "sim/echo"]
    assert "safe = sim/429,sim/echo" in shell.run("%agent alias")
    assert "safe =" not in shell.run("%agent alias --remove safe")
    assert "'openai'" in str(shell.fail("%agent alias big opnai/gpt-4o"))
    assert "'resume'" in str(shell.fail("%agent resme"))


def test_an_agent_from_a_variable_takes_flags(shell):
    shell.run("agent = Agent([backup, 'sim/echo'], system='Terse', journal='own.db')")
    shell.run("%%agent agent -o a\nHi")
    shell.run("%%agent agent --inject 503 -o b\nHi")
    assert shell["a"].model == "sim/backup"
    assert shell["b"].model == "sim/echo"
    assert shell["b"].state.request.system == "Terse"
    assert len(Journal("own.db").runs()) == 2


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("sim/ok,sim/echo --inject 429", ["rate_limit", "ok"]),
        ("sim/503,backup,sim/ok --inject backup=network", ["overloaded", "network", "ok"]),
        ("sim/ok:price=1,sim/echo --inject sim/ok:price=1=503:times=1", ["overloaded", "ok"]),
        ("sim/stall,sim/ok --timeout 0.05", ["timeout", "ok"]),
        ("sim/stall,sim/ok --hedge 0.01 --timeout 60", ["cancelled", "ok"]),
        ("sim/midstream,sim/ok --restart-midstream", ["incomplete", "ok"]),
    ],
)
def test_fallback_flags(shell, line, expected):
    shell.run(f"%%agent {line} -o a\nHi")
    assert sorted(outcome for _, outcome in outcomes(shell["a"])) == sorted(expected)


def test_limits(shell):
    shell.fail("%%agent sim/503 --retries 0 -o a\nHi")
    assert len(shell["a"].attempts) == 1
    for flags in ("--max-steps 1", "--max-cost 0", "--replay-only"):
        assert isinstance(shell.fail(f"%%agent sim/ok:price=1 --tools mean_price:read {flags}\nOslo"), LimitError)
        assert flags.split()[0][2:] in shell.text.lower().replace("_", "-")


def test_endpoint_key_and_settings_reach_the_server(shell, monkeypatch):
    monkeypatch.setenv("MY_KEY", "fake-key-12345")
    with Upstream(refusal(503), answer("ok")) as server:
        access = f"--api-base {server.url} --api-key-name MY_KEY"
        settings = """--temperature 0 --max-tokens 9 --stop END --extra-body '{"top_k": 5}'"""
        shell.run(f"%%agent openai/p --fallback-model f {access} {settings} -o a\nHi")
    first, second = (request.json for request in server.requests)
    assert first["temperature"] == 0
    assert first["stop"] == ["END"]
    assert first["top_k"] == 5
    assert second["model"] == "f"
    assert "top_k" not in second
    assert shell["a"].model == "openai/f"


def test_schema_attachments_and_formats(shell):
    Path("notes.txt").write_text("Remember")
    shell.run("from matplotlib.figure import Figure\nfigure = Figure((1, 1))")
    shell.run("%%agent sim/ok --schema Label --attach notes.txt figure -o a\nHi")
    assert isinstance(shell["a"].output, shell["Label"])
    assert [type(part).__name__ for part in shell["a"].state.request.prompt.parts] == ["Text", "Text", "Image"]
    shell.run("%%agent sim/echo -f text\n**Hi**")
    assert "**Hi**" in shell.html
    shell.run("coder = simulate('Here:\\n```python\\nsent.append(1)\\n```\\nEnjoy')")
    for _ in range(2):
        shell.run("%%agent coder -f code\nWrite it")
    assert shell.inserted == ["sent.append(1)"]
    assert shell["sent"] == []


def test_a_fork_and_a_repin_take_an_alias(shell):
    shell.run("%agent alias spare sim/429,sim/echo")
    shell.run("%agent alias one sim/echo")
    shell.run("%%agent sim/ok -o a\nHi")
    assert [shell["a"].fork(model=model).model for model in ("spare", ["sim/503", "one"])] == ["sim/echo"] * 2
    shell.run("from nbfallback.simulator import fail; flaky = simulate(call('nothing'), fail('503'))")
    shell.fail("%%agent flaky --retries 0 -o b\nHi")
    assert "Answered by sim/echo" in shell.run("%agent resume b --repin one")


def test_a_dry_run_of_a_batch_has_its_estimate(shell):
    shown = shell.run("%%agent sim/ok:price=1000,openai/unpriced --dry-run --each df\nSay {text}")
    assert re.search(rf"sim/ok:price=1000 +{len(shell['df'])} +\d+ +[\d,]+ +\$\d.*\nopenai/unpriced .* unknown", shown)
    assert "Rows to ask" in shell.html
    assert "Warning" not in shown


def test_a_batch_card_keeps_errors_apart_that_only_start_alike(shell):
    shell.run(
        """
from nbfallback import ToolError
rows = pd.DataFrame({"n": range(12)})
def check(n: int):
    raise ToolError("the service at the far end of a very long address said " + ["busy", "banned"][n % 2] + f" #{n}")
checker = simulate(lambda request: call("check", n=int(request.messages[0].text)), "Sorry")
"""
    )
    shown = shell.run("%%agent checker --tools check:write --each rows\n{n}")
    assert shown.count("6 rows failed") == 2
    assert "said busy" in shown
    assert "said banned" in shown


def test_a_dry_run_shows_the_request_and_changes_nothing(shell):
    shell.run("a, big = 1, pd.DataFrame({'n': range(100_000)})")
    shown = shell.run("%%agent backup --dry-run --system Terse --tools send -o a\nIn {city}? {big}")
    assert all(part in shown for part in ("In Oslo?", "Terse", "Tool send", "too much to send whole"))
    assert "Say good" in shell.run("%%agent backup --dry-run --each df\nSay {text}")
    assert shell["a"] == 1
    assert shell["backup"].request_count == 0
    assert Journal().exists() is False
    assert "too much to send whole" in shell.run("%%agent backup\n{big}")


def test_each_row(shell):
    shell.run("%%agent sim/echo --each df --jobs 2 -o table\n{text} in {city}")
    assert list(shell["table"].text) == ["good in Oslo", "bad in Oslo"]


@pytest.mark.parametrize(("flag", "sent"), [("--approve", ["ada"]), ("--deny", [])])
def test_resume_answers_a_pause(shell, flag, sent):
    assert isinstance(shell.fail("%%agent mailer --tools send -o a\nGo"), RunPausedError)
    assert "a.approve()" in shell.text
    assert isinstance(shell.fail("%agent resume a"), RunPausedError)
    for _ in range(2):
        shell.run(f"%agent resume a {flag}")
    assert shell["a"].status == "done"
    assert shell["sent"] == sent


def test_resume_takes_one_decision(shell):
    shell.fail("%%agent mailer --tools send -o a\nGo")
    assert "together" in str(shell.fail("%agent resume a --approve --deny"))
    assert shell["a"].status == "paused"
    assert shell["sent"] == []


def test_login_holds_a_key_unseen(shell, monkeypatch):
    monkeypatch.setattr("getpass.getpass", lambda prompt: "fake-key-12345\n")
    try:
        assert "fake-key" not in shell.run("%agent login groq")
        shell.run("table = %agent models")
        assert list(shell["table"].key[["groq", "mistral", "sim"]]) == ["✓ set", "✕ missing", "not needed"]
    finally:
        hold_key("groq", None)
    error = shell.fail("%agent login groq fake-key-12345")
    assert isinstance(error, UsageError)
    assert "fake-key" not in shell.text


def test_the_manual_and_the_help_name_every_flag(shell):
    shown = shell.run("%agent help") + shell.run("%agent resume --help")
    for flag in {*CELL_PARSER.spellings, *RESUME_PARSER.spellings} - {"-h", "--help"}:
        assert flag in shown
        assert flag in MANUAL


POST = "@tool(effect='write'{})\ndef post(to: str):\n    log.append({!r})\n    {}"


def test_a_tool_that_is_defined_anew_is_used_by_a_retry_and_a_follow_up(shell):
    shell.run("log = []\n" + POST.format("", "old", "raise OSError"))
    shell.fail("%%agent sim/ok --tools post -o a\npost a@example.com")
    shell.run(POST.format("", "mended", "pass"))
    shell.run("%agent resume a --retry")
    shell.run(POST.format(", approval=True", "guarded", "pass"))
    assert "paused" in str(shell.fail("%%agent --after a\npost z@example.com"))
    assert shell["log"] == ["old", "mended"]


def test_a_variable_follows_a_run_that_was_finished_by_its_id(shell):
    shell.run("log = []\n" + POST.format(", approval=True", "sent", "pass"))
    shell.fail("%%agent sim/ok --tools post -o a\npost a@example.com")
    shell.run(f"%agent resume {shell['a'].id} --call 0 --approve")
    assert "post" in shell["a"].text


@pytest.mark.parametrize(
    ("cell", "advice"),
    [
        ("%%agent sim/ok --journal bok\nHi", "Did you mean 'book'"),
        ("%%agent sim/ok --system You speak French\nHi", "quotes"),
        ("%%agent sim/ok -o a\nImprove {a}", "another name"),
        ("%%agent sim/ok --each df.head(2)\n{n}", "Assign it"),
        ("%%agent KEY\nHi", "API key"),
        ("%%agent sim/ok\nMy key is {KEY}", "API key"),
        ("%%agent sim/ok --attach URL\nHi", "can't be attached"),
        ("%%agent sim/ok --journal 'host=db password=fake-secret-12345'\nHi", "as a URL"),
    ],
)
def test_a_slip_that_would_cost_a_write_or_a_secret_is_refused(shell, monkeypatch, cell, advice):
    monkeypatch.setenv("OPENAI_API_KEY", "fake-secret-12345")
    shell.run("from nbfallback import Journal\nbook, a = Journal('book.db'), 'draft'")
    shell.run("KEY, URL = 'fake-secret-12345', 'postgresql://me:fake-secret-6@db/runs'")
    assert advice in str(shell.fail(cell))
    assert "fake-secret" not in shell.text
    assert {path.name for path in Path().iterdir()} <= {".ipython"}
    assert shell["a"] == "draft"


def test_the_default_journal_stays_the_same_in_a_new_working_folder(shell):
    assert "replayed" not in shell.run("%%agent sim/ok\nHi")
    Path("data").mkdir()
    shell.run("%cd data")
    assert "replayed" in shell.run("%%agent sim/ok\nHi")
    assert not Path(".nbfallback").exists()


def test_the_journal_magic_finds_what_a_cell_wrote_elsewhere(shell):
    shell.run("%%agent sim/ok --journal :memory: -o a\nHi")
    for line in ("%journal attempts --journal :memory:", "%journal attempts a"):
        shell.run(line)
        assert list(shell.result.run_id) == [shell["a"].id]


def test_placeholders_near_dollars_are_filled_and_one_that_is_passed_over_is_noted(shell):
    shell.run("city = 'Oslo'")
    shown = shell.run("%%agent sim/echo -o a\nPrice ($) in {city}, tax ($)\\n{city} q_{city}.csv")
    assert shell["a"].text == "Price ($) in Oslo, tax ($)\\nOslo q_{city}.csv"
    assert "{city} looks like part of a formula" in shown
