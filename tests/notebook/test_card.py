import os
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from nbfallback import Agent, ModelError, NbfallbackError, resolve_model, tool, with_model_fallback
from nbfallback.messages import Citation
from nbfallback.notebook.code_cells import code_of
from nbfallback.render import Extras, as_text, mimebundle
from nbfallback.render.templates import CARD, macros
from nbfallback.render.view import card_view
from nbfallback.simulator import call, fail, inject, simulate, think
from tests.support import upstream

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


def test_a_status_says_what_comes_next():
    send = tool(send_email, effect="write", approval=True)
    agent = Agent(simulate([call(send.name, to="ada"), call(send.name, to="bob")], "Done"), tools=[send])
    run = attempt(agent).approve(call=0)
    assert says(run, "Paused", 'not run yet: send_email(to="ada"). It will run once the other calls')
    assert says(run.deny(resume=False), "Approved on", "It will run when its cell is run again", "how it stood on")
    assert says(run.resume(), "Answered", 'You denied send_email(to="bob")', "run it with --sample 2")
    assert not any("how it stood" in text for text in texts(run))
    assert says(attempt(agent, "Another").deny(resume=False), "Ready to continue", "The model will be asked when")


def test_a_run_that_failed_on_its_winner_says_how_to_continue_on_the_next():
    agent = Agent([simulate(call("nothing"), fail("503"), name="a"), "sim/ok"], retries=0)
    assert says(attempt(agent), "To continue on sim/ok instead: run.repin('sim/ok')")


def test_a_reply_that_broke_off_before_its_usage_has_an_unknown_cost():
    with upstream.Upstream(upstream.stream(upstream.text("Half"))) as server:
        run = attempt(Agent(resolve_model("openai/any", base_url=server.url)))
    assert says(run, "Half", "cost unknown")
    assert not any("$0.00" in shown for shown in texts(run))


def test_the_timeline_says_why_a_model_was_skipped():
    with upstream.Upstream(upstream.refusal(429, headers={"retry-after": "30"})) as server:
        agent = Agent([resolve_model("openai/any", base_url=server.url), "sim/ok"])
        skipped = [agent.run(prompt) for prompt in ("One", "Two")][1]
    assert says(skipped, "skipped", skipped.attempts[0].note)


def test_an_injected_refusal_of_a_key_advises_no_fallback():
    assert not any("add a fallback" in text for text in texts(attempt(Agent([inject("sim/ok", "401")]))))


def test_long_model_names_stay_apart():
    start = "x" * 300
    run = Agent([simulate(fail("503"), name=f"{start}-one"), simulate("Hi", name=f"{start}-two")]).run("Go")
    assert says(run, "x-one", "x-two")


def test_sources_are_listed_and_only_web_addresses_are_linked():
    card = card_view(Agent("sim/ok").run("Go"))
    card = card._replace(sources=[Citation("https://example.com/a?b&c", MARKUP), Citation("javascript:go()", "")])
    html = str(macros(CARD).run_card(card))
    assert html.count("<a ") == 1
    assert all(
        words in shown for words in ("Sources", "javascript:go()") for shown in (Inert(html).text, as_text(card))
    )


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (
            "```bash\npip install x\n```\nThen:\n```Python title\nx = 1\n```\n```\n1\n```\n~~~py\ny = 2\n~~~",
            "x = 1\n\ny = 2",
        ),
        ("1. Do this:\n\n   ```python\n   if x:\n       y()\n   ```\n2. Enjoy", "if x:\n    y()"),
        ("Here:\n\n      ```python\n      x = 1\n      ```\nEnjoy", "x = 1"),
        ("```\n%time print([1])\n```\nIt prints:\n```\n[1]\n```\n```\nAll done!\n```", "%time print([1])"),
        ("```sql\nSELECT 1\n```\n```text\n1\n```", "SELECT 1"),
        ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''"),
        ("```python\nx = (1,", "x = (1,"),
        ("def f():\n\n    return 1\n", "def f():\n\n    return 1"),
    ],
)
def test_a_code_cell_gets_the_code_alone(answer, code):
    assert code_of(answer) == code
