"""Formulas, tables and code in a browser, while they stream and once they are finished."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support.lab import Lab, lab_server  # noqa: F401

FORMULAS = r"""Tea is $5 and cake is $6. The $\text{hourly}$ rate is \(r\), or $50%$ of \[x = \frac{a}{b}\]
$$
y
- 1
= z
$$
\begin{align}
a &= 1 \label{one} \\
- b &= 2
\end{align}
$$c &= 3 \\ &= 4$$
"""
TABLE = "| n | name |\n|--:|---|\n" + "".join(f"| {n} | {'wide ' * 9 if n == 5 else 'row'} |\n" for n in range(400))
CODE = "```python\n" + "".join(f"def f{n}(): return '${n}$'\n" for n in range(200)) + "```\n"
LURE = r"![a](URL) <img src=URL> $\style{background:url(URL)}{x}$ $\color{red;background:url(URL)}{x}$"
SETUP = """%load_ext nbfallback
import anyio, pathlib
from nbfallback.events import TextDelta
from nbfallback.messages import Message, Response, Text
from nbfallback.providers.model import ModelStream

class Writer:
    spec = "test/writer"

    def stream(self, request):
        return ModelStream(self.reply())

    async def reply(self):
        text = pathlib.Path("answer.md").read_text()
        for start in range(0, len(text), 400):
            yield TextDelta(text[start : start + 400])
            await anyio.sleep(0.05)
        while not pathlib.Path("finish").exists():
            await anyio.sleep(0.05)
        yield Response(Message("assistant", (Text(text),)))

writer = Writer()
"""


def expect_rendered(answer):
    expect(answer).to_contain_text("The end")
    expect(answer.locator("mjx-container")).to_have_count(7)
    expect(answer.locator("mjx-merror, li, h1, h2, img")).to_have_count(0)
    expect(answer).to_contain_text("Tea is $5 and cake is $6.")
    typeset = "".join(answer.locator("mjx-assistive-mml").all_text_contents())
    for symbols in ("hourly", "50%", "y−1=z", "−b=2", "=4"):
        assert symbols in typeset
    expect(answer.locator("tbody tr")).to_have_count(400)
    expect(answer.locator("th:visible")).to_have_count(2)
    assert len(set(answer.locator("td:last-child").evaluate_all("cells => cells.map(each => each.offsetWidth)"))) == 1
    keywords = answer.locator("pre span", has_text="def")
    expect(keywords).to_have_count(200)
    expect(keywords.last).to_have_css("color", "rgb(143, 111, 220)")


@pytest.mark.parametrize(("front_end", "dark"), [("lab", True), ("notebook", False)])
def test_an_answer_looks_the_same_streaming_finished_and_in_the_inspector(lab_server, front_end, dark):  # noqa: F811
    with closing(Lab(lab_server, front_end)) as lab:
        requested = []
        lab.page.on("request", lambda request: requested.append(request.url))
        lure = LURE.replace("URL", f"{lab_server.url}/lure.png")
        (lab.folder / "answer.md").write_text(f"{FORMULAS}\n{TABLE}\n{CODE}\n{lure}\n\nThe end")
        lab.open(SETUP, "%%agent writer\nGo", "%journal").look(dark=dark)
        lab.run(0)
        output = lab.start(1)
        expect_rendered(output.locator(".nbf-text"))
        assert output.locator(".nbf-continues").count() > 1
        (lab.folder / "finish").touch()
        expect_rendered(output.locator(".nbf-answer:visible"))
        expect_rendered(lab.run(2).locator(".nbf-panel .nbf-scroll"))
        assert not [url for url in requested if "lure" in url]
        assert not lab.outside_requests
