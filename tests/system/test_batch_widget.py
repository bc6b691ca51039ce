"""A batch's widget and card in JupyterLab."""

import re

from playwright.sync_api import expect

from tests.support.kernel import WIDGET
from tests.support.lab import lab, lab_server  # noqa: F401

SETUP = """%load_ext nbfallback
import pandas as pd
df = pd.DataFrame({"review": [f"<img src=x> costs $5 or $6, {n}" for n in range(2000)]})"""
BATCH = "%%agent sim/503,sim/echo:latency=0.2:price=3 --each df -o out\n{review}"


def test_the_widget_moves_and_gives_way_to_a_card_that_is_saved(lab):  # noqa: F811
    lab.open(SETUP, BATCH, "print(out.status.value_counts().to_dict())")
    lab.run(0)
    output = lab.start(1)
    widget = output.locator(".jupyter-widgets .nbf-card")
    for words in (r"[1-9]\d* done", r"rows/s · \d+ (s|min) left", r"\$0\.\d+", "100%", "cooling down"):
        expect(widget).to_contain_text(re.compile(words))
    expect(widget).not_to_have_text(widget.text_content())

    lab.command("kernelmenu:interrupt")
    expect(output).to_contain_text("Interrupted")
    expect(output.locator(".jupyter-widgets")).to_have_count(0)
    card = output.locator(".nbf-card")
    expect(card).to_contain_text("<img src=x> costs $5 or $6, 0")
    expect(card.locator("img, mjx-container")).to_have_count(0)
    done = re.search(r"([\d,]+) done", card.text_content())[1].replace(",", "")
    expect(lab.run(2)).to_contain_text(f"'done': {done}")

    lab.look(dark=True, width=520)
    assert card.evaluate("card => card.scrollWidth <= card.clientWidth")
    saved = [each.get("data", {}) for each in lab.save().cells[1].outputs]
    assert any("Interrupted" in data.get("text/html", "") for data in saved)
    assert not any(WIDGET in data for data in saved)
    assert not lab.outside_requests
