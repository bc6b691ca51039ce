"""What waits, skips, cascades and estimates look like in JupyterLab."""

import re

from playwright.sync_api import expect

from tests.support.lab import lab, lab_server  # noqa: F401

SETUP = """%load_ext nbfallback
import pandas as pd
from nbfallback import resolve_model, tool
from nbfallback.simulator import call, fail, serve, simulate
df = pd.DataFrame({"n": range(60)})
server = serve(primary="stall")
stalled = resolve_model("openai-chat/primary", base_url=server.url + "/v1", first_output_timeout=1)
@tool(effect="read")
def look(): return "seen"
a, b = simulate(call("look"), fail(503), "A", name="a"), simulate("B", "B goes on", name="b")
cheap, strong = simulate("It depends.", name="cheap", price=1), simulate("true", name="strong", price=20)"""


def test_waits_are_shown_with_their_time_left_and_end_at_an_interrupt(lab):  # noqa: F811
    limited = "%%agent sim/ok:requests=20:window=fixed:headers=openai,sim/echo --each df\n{n}"
    lab.open(SETUP, limited, "%%agent sim/echo --rpm 1\none", "%%agent sim/echo --rpm 1\ntwo")
    lab.run(0)
    batch = lab.start(1)
    expect(batch).to_contain_text(re.compile(r"it is rate limited\. The next request goes in \d+ s"))
    expect(batch).not_to_contain_text("s left")
    lab.command("kernelmenu:interrupt")
    expect(batch).to_contain_text("Interrupted")
    lab.run(2)
    single = lab.start(3)
    expect(single).to_contain_text(re.compile(r"stated limit.*\d+ s"))
    lab.command("kernelmenu:interrupt")
    expect(single).to_contain_text("Interrupted")


def test_cards_say_why_a_run_is_on_its_model(lab):  # noqa: F811
    lab.open(
        SETUP,
        *(f"%%agent stalled,sim/ok\nCell {number}" for number in (1, 2)),
        "%%agent a,b --tools look --retries 0\nStrict",
        "%%agent a,b --tools look --retries 0 --pin prefer\nPreferred",
        "%%agent cheap,strong --schema bool --fall-back-on invalid_output\nIs 7 prime?",
        "%%agent cheap,strong --each df --dry-run\nIs {n} prime?",
        "%%agent sim/503:rate=0.3,sim/ok --each df --on-rate-limit fall_back\n{n}",
        "%%agent sim/503:rate=0.3,sim/ok --each df --redo fallback\n{n}",
    )
    lab.run(0)
    expect(lab.run(1)).to_contain_text("timeout")
    expect(lab.run(2)).to_contain_text("openai-chat/primary timed out")
    strict = lab.run(3)
    expect(lab.button(strict, "Continue on sim/b")).to_be_visible()
    expect(lab.run(4)).to_contain_text("Moved to sim/b")
    expect(lab.run(5)).to_contain_text("sim/cheap gave no answer that fits the schema")
    expect(lab.run(6)).to_contain_text("assumed to have 300 tokens")
    expect(lab.run(7)).to_contain_text("answered by more than one model")
    expect(lab.run(8)).to_contain_text(re.compile(r"[1-9]\d* done"))
    lab.button(strict, "Continue on sim/b").click()
    expect(strict).to_contain_text("B goes on")
