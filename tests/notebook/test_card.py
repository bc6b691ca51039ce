import os
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from nbfallback import Agent, ModelError, NbfallbackError, tool, with_model_fallback
from nbfallback.render import Extras, mimebundle
from nbfallback.simulator import call, fail, inject, simulate, think

MARKUP = '<script>go()</script><img src="http://127.0.0.1:9/a" onerror="go()">![b](http://127.0.0.1:9/b)\x1b[2J'
TAGS = {"div", "span", "details", "summary", "pre", "code", "p", "a", "br", "hr", "em", "strong", "s", "blockquote"}
TAGS |= {"ul", "ol", "li", "table", "thead", "tbody", "tr", "th", "td", *(f"h{n}" for n in range(1, 7))}


class Inert(HTMLParser):
    """Fails at anything that could run or load, and collects the text."""

    def __init__(self, html):
        super().__init__()
        self.text = ""
        self.feed(str(html))

    def handle_starttag(self, tag, attributes):
        assert tag in TAGS
        for name, value in attributes:
            assert name in ("style", "class", "href", "target", "rel", "open", "start")
            if name == "style":
                assert "url" not in value
            if name == "href":
                assert value.lower().startswith(("http://", "https://", "mailto:"))

    def handle_data(self, data):
        self.text += data


def attempt(agent, prompt="Go", **options):
    try:
        return agent.run(prompt, **options)
    except NbfallbackError as error:
        return error.run


def texts(run, extras=None):
    """What a reader sees, in each format."""
    bundle = mimebundle(run, extras)
    return [Inert(bundle["text/html"]).text.lower(), bundle["text/plain"].lower(), bundle["text/markdown"].lower()]


def says(run, *phrases):
    return all(phrase.lower() in text for text in texts(run) for phrase in phrases)


def test_the_card_tells_who_won_and_why_the_others_lost():
    agent = Agent([inject("sim/ok:a", "503"), "sim/429", simulate("Forty-two", name="b", price=1000)])
    run = agent.run("Go")
    assert says(run, "Answered by sim/b", "503 overloaded · injected", "429 rate limit", "pinned", "Forty-two")
    assert says(run, "simulated", "fallback", "tokens in", "$0.0", run.id)
    assert not any("replayed" in text for text in texts(run))
    assert says(agent.run("Go"), "replayed", "no request sent")


def test_branched_stale_and_forked_runs_say_so():
    balance = [1]

    @tool(effect="read")
    def read():
        return balance[0]

    @tool(effect="write")
    def pay(amount: int):
        return "paid"

    reader = Agent(simulate(call("read"), "{result}"), tools=[read])
    payer = Agent(simulate(call("read"), call("pay", amount=5), "Done"), tools=[read, pay])
    first = reader.run("Go")
    payer.run("Go")
    assert says(payer.run("Go"), "receipt from", "not repeated: pay(amount=5)")
    balance[0] = 2
    assert says(reader.run("Go"), "branched", first.id, "read() → 2")
    assert says(payer.run("Go"), "stale: read() now gives another result")
    assert says(first.fork(2), "forked")


def test_unfinished_runs_show_no_answer():
    assert says(attempt(Agent("sim/midstream")), "failed", "partial text, not an answer", "broke off")
    assert says(attempt(Agent("sim/length")), "cut short")
    assert says(attempt(Agent("sim/filtered")), "filter")
    send = tool(send_email, effect="write", approval=True)
    paused = attempt(Agent(simulate(call(send.name, to="ada")), tools=[send]))
    assert says(paused, "paused", "needs your approval", "ada", "run.approve()")
    assert all(f"%agent resume {paused.id} --approve" in text for text in texts(paused, Extras(variable=None)))


def send_email(to: str):
    return to


@pytest.mark.parametrize("format", ["markdown", "text", "json", "code"])
def test_text_from_outside_stays_text(format):
    @tool(effect="read")
    def echo(value: str):
        return value

    def explode(value: str):
        raise RuntimeError(value)

    name = MARKUP.removesuffix("\x1b[2J")
    steps = [think(MARKUP), MARKUP, call("echo", value=MARKUP)]
    runs = [
        attempt(Agent(simulate(steps, MARKUP, name=name), tools=[echo]), run_id=name),
        attempt(Agent(simulate(call("explode", value=MARKUP)), tools=[explode]), run_id=f"{name}2"),
        attempt(Agent(simulate([MARKUP, fail("midstream")], name=name))),
    ]
    assert [run.status for run in runs] == ["done", "paused", "failed"]
    for run in runs:
        bundle = mimebundle(run, Extras(format, [MARKUP], name))
        assert "<script>go()</script>" in Inert(bundle["text/html"]).text
        assert not any("\x1b" in shown for shown in bundle.values())
        Inert(MarkdownIt().render(bundle["text/markdown"]))


def test_a_long_run_has_a_small_card():
    @tool(effect="read")
    def look(n: int):
        return "x" * 10_000

    run = Agent(simulate(*(call("look", n=n) for n in range(199)), "End"), tools=[look], max_steps=200).run("Go")
    assert says(run, "190 more attempts", "190 more steps", "End")
    assert len(mimebundle(run)["text/html"]) < 80_000


def test_failures_from_before_a_cell_was_run_again_say_so():
    for _ in range(2):
        with pytest.raises(ModelError) as raised:
            Agent("sim/401").run("hi")
    rows = [line for line in mimebundle(raised.value.run)["text/plain"].splitlines() if "✕ sim/401" in line]
    assert ["earlier" in row for row in rows] == [True, False]


@pytest.mark.skipif(sys.platform == "win32", reason="Jinja has a folder for each user only on POSIX")
def test_a_card_is_drawn_where_compiled_templates_cannot_be_kept(tmp_path):
    (tmp_path / f"_jinja2-cache-{os.getuid()}").write_text("a file, where Jinja wants its folder")
    code = "from nbfallback import Agent, render; print(ascii(render.mimebundle(Agent('sim/ok').run('Hi'))))"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)})
    assert b"nbf-card" in printed


def test_an_injected_stall_that_a_hedge_cancels_says_so():
    run = Agent(with_model_fallback([inject("sim/ok", "stall"), "sim/echo"], hedge_after=0)).run("hi")
    assert "cancelled · injected" in mimebundle(run)["text/plain"]
