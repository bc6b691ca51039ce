"""`estimate` against a real tokenizer: SmolLM2's, on llama.cpp."""

import inspect
import json
import random
import textwrap

import pytest

from nbfallback import Agent, resolve_model
from tests.support.llama import KEY, llama_server

pytestmark = pytest.mark.timeout(600)
_random = random.Random(0)
_SENTENCES = [line.strip() for line in inspect.getdoc(random).splitlines() if len(line.split()) > 6]
TEXTS = {
    "a few words": ["Great soup", "Cold, and late", "Never again!"],
    "prose": [" ".join(_SENTENCES), inspect.getdoc(textwrap.shorten), inspect.getdoc(json.dumps)[:900]],
    "code": [inspect.getsource(textwrap.indent), inspect.getsource(random.Random.shuffle)],
    "a table": ["\n".join(f"{n},Oslo,2026-03-{n + 1:02},{_random.uniform(0, 999):.2f}" for n in range(20))],
    "JSON": [json.dumps([{"id": n, "city": "Rome", "tags": ["old", "warm"], "open": True} for n in range(10)])],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama")) as url:
        yield resolve_model("llamacpp/smol", base_url=f"{url}/v1", api_key=KEY, settings={"max_tokens": 1})


@pytest.mark.parametrize("kind", TEXTS)
def test_input_tokens_are_within_a_quarter_before_any_row_has_run(model, kind):
    agent, rows, template = Agent(model), [{"text": text} for text in TEXTS[kind]], "Say what this is about: {text}"
    [estimated] = agent.estimate(rows, template)["input_tokens"]
    agent.map(rows, template, jobs=1)
    assert estimated == pytest.approx(agent.journal.runs()["input_tokens"].sum(), rel=0.25)
