"""What prompt caching saves and costs, against servers that keep the vendors' caching rules."""

import json
from hashlib import sha256

import pandas as pd
import pytest

from nbfallback import Agent, tool
from nbfallback.messages import REPAIR_OPENING, Message, Request, Text, ToolSpec
from tests.support.asking import ask, body_for, user
from tests.support.upstream import Upstream, refusal, stream
from tests.support.vendors import Anthropic, Chat, Responses, require

pytestmark = pytest.mark.anyio

RUBRIC = "Judge the tone of each review by these rules. " * 870
"""About 10,000 tokens."""
PRICES = {"input": 1, "output": 5, "cache_read": 0.1, "cache_write": 1.25}
NO_CACHING = {"extra_body": {"cache_control": None}}
LOOK = ToolSpec("look", "Look.", {"type": "object"})


class CachingClaude:
    """Anthropic's rules for its prompt cache.

    A request has at most four marks. Each writes the tools, system prompt and messages up to it, if they reach the
    model's least length. A request reads the longest entry that ends at a mark or within twenty blocks before one.
    """

    def __init__(self, steps=1, calls_in_a_step=1, least_tokens=4096):
        self.steps, self.calls_in_a_step, self.least_tokens = steps, calls_in_a_step, least_tokens
        self.entries = set()
        self.usages = []

    def __call__(self, request):
        body = request.json
        Anthropic().check(body)
        usage = self.charge(body)
        self.usages.append(usage)
        step = sum(message["role"] == "assistant" for message in body["messages"]) + 1
        events = Anthropic().says("good") if step >= self.steps else self.calls(step)
        events[0]["message"]["usage"] = usage
        return stream(*events)

    def calls(self, step):
        blocks = [
            [{"type": "tool_use", "id": f"t{step}_{n}", "name": "look", "input": {"page": 100 * step + n}}]
            for n in range(self.calls_in_a_step)
        ]
        return list(Anthropic().blocks("tool_use", *blocks))

    def charge(self, body):
        system = body.get("system", [])
        blocks = [*body.get("tools", []), *([{"type": "text", "text": system}] if isinstance(system, str) else system)]
        blocks += [block for message in body["messages"] for block in message["content"]]
        marks = [n for n, block in enumerate(blocks) if block.pop("cache_control", None)]
        require(len(marks) <= 4, "over four marks")
        prefixes, digest, tokens = [], sha256(), 0
        for block in blocks:
            digest.update(json.dumps(block).encode())
            tokens += len(json.dumps(block)) // 4
            prefixes.append((tokens, digest.hexdigest()))
        in_reach = [prefix for mark in marks for prefix in prefixes[max(mark - 20, 0) : mark + 1]]
        read = max((prefix[0] for prefix in in_reach if prefix in self.entries), default=0)
        stored = [prefixes[mark] for mark in marks if prefixes[mark][0] >= self.least_tokens]
        self.entries.update(stored)
        written = max([read, *(size for size, _ in stored)]) - read
        fresh = tokens - read - written
        return {"input_tokens": fresh, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}


@tool(effect="read")
def look(page: int) -> str:
    """Look at a page."""
    return f"Page {page} is long. " * 20


def costs_with_and_without(work, **server_options):
    """What `work(model)` returns by default, and with caching turned off."""
    costs = []
    for settings in (None, NO_CACHING):
        with Upstream(CachingClaude(**server_options)) as server:
            costs.append(work(server.model(Anthropic().spec, settings=settings, prices=PRICES)))
    return costs


def agent(model, **options):
    return Agent(model, journal=":memory:", **options)


@pytest.mark.parametrize(("system", "prompt"), [(RUBRIC, "Go."), (None, RUBRIC)], ids=["system", "prompt"])
def test_a_ten_step_loop_costs_under_a_third(system, prompt):
    cached, plain = costs_with_and_without(lambda m: agent(m, system=system, tools=[look]).run(prompt).cost, steps=10)
    assert cached < plain / 3


def test_a_step_with_many_calls_still_reads_the_step_before():
    claude = CachingClaude(steps=3, calls_in_a_step=15)
    with Upstream(claude) as server:
        agent(server.model(Anthropic().spec), tools=[look]).run(RUBRIC)
    first, second, third = claude.usages
    assert second["cache_read_input_tokens"] == first["cache_creation_input_tokens"] > 0
    assert third["cache_read_input_tokens"] == second["cache_read_input_tokens"] + second["cache_creation_input_tokens"]


def test_a_batch_with_a_long_system_prompt_costs_under_a_third():
    rows = pd.DataFrame({"review": [f"Review {n}: it was fine." for n in range(200)]})
    cached, plain = costs_with_and_without(lambda m: agent(m, system=RUBRIC).map(rows, "{review}")["cost"].sum())
    assert cached < plain / 3


def test_a_batch_with_a_long_template_costs_under_a_third():
    rows = pd.DataFrame({"review": [f"Review {n}: it was fine." for n in range(20)]})
    cached, plain = costs_with_and_without(lambda m: agent(m).map(rows, RUBRIC + "\n{review}", jobs=2)["cost"].sum())
    assert cached < plain / 3


def test_one_new_row_in_a_finished_batch_costs_no_more():
    def add_a_row(model):
        labeller = agent(model, system=RUBRIC)
        labeller.map(pd.DataFrame({"a": [1]}), "{a}")
        return labeller.map(pd.DataFrame({"a": [1, 2]}), "{a}")["cost"].sum()

    cached, plain = costs_with_and_without(add_a_row)
    assert cached == plain


def test_a_conversation_is_cached_from_its_second_turn():
    def talk(model):
        talker, run, cost = agent(model), None, 0
        for prompt in [RUBRIC, *"abcde"]:
            run = talker.run(prompt, after=run)
            cost += run.cost
        return cost

    cached, plain = costs_with_and_without(talk)
    assert cached < plain / 2


@pytest.mark.parametrize(
    "work",
    [
        lambda model: agent(model).run("Hello.").cost,
        lambda model: agent(model, tools=[look]).run("Hello.").cost,
        lambda model: agent(model, system=RUBRIC).run(RUBRIC).cost,
        lambda model: agent(model, system=RUBRIC).map(pd.DataFrame({"a": [1]}), "{a}")["cost"].sum(),
        lambda model: agent(model).map(pd.DataFrame({"a": [1, 2, 3]}), "{a}" + RUBRIC)["cost"].sum(),
        lambda model: agent(model, system=RUBRIC[:8000]).map(pd.DataFrame({"a": [1, 2, 3]}), "{a}")["cost"].sum(),
    ],
    ids=["short", "short with tools", "long", "one row", "long rows", "under the least length"],
)
def test_what_is_not_used_again_costs_no_more(work):
    cached, plain = costs_with_and_without(work)
    assert cached == plain > 0


def marks_in(body):
    """The text of each block that ends a prefix."""
    if isinstance(body, list):
        return [mark for each in body for mark in marks_in(each)]
    if not isinstance(body, dict):
        return []
    is_marked = "cache_control" in body or "prompt_cache_breakpoint" in body
    return [str(body.get("text") or body.get("name"))[:5]] if is_marked else marks_in(list(body.values()))


REPLY = Message("assistant", (Text("Yes."),))
REQUESTS = {
    "single": (Request((user("one"),), RUBRIC), [], True),
    "repair": (Request((user("one"), REPLY, user(REPAIR_OPENING)), RUBRIC), [], True),
    "row": (Request((user("one"),), RUBRIC, shares_prefix=True), ["Judge"], True),
    "row with examples": (Request((user(RUBRIC), REPLY, user("two")), shares_prefix=True), ["Judge"], True),
    "row with a long template": (
        Request((user(f"{RUBRIC}\nReview: one"),), shares_prefix=True, shared_opening=f"{RUBRIC}\nReview: o"),
        ["Judge"],
        True,
    ),
    "tools": (Request((user("one"),), RUBRIC, (LOOK,)), ["Judge", "one"], False),
    "follow-up": (Request((user("one"), REPLY, user("two")), RUBRIC), ["Judge", "one", "two"], False),
}


@pytest.mark.parametrize(("request_", "marked", "ends_here"), REQUESTS.values(), ids=REQUESTS)
@pytest.mark.parametrize(
    "spec",
    [
        "anthropic/claude-opus-5-6",
        "openrouter/anthropic/claude-opus-5.6",
        "openai-responses/gpt-6.2-sol",
        "openai-chat/gpt-6-luna",
    ],
)
async def test_the_same_prefixes_are_marked_on_each_protocol(spec, request_, marked, ends_here):
    body = await body_for(spec, request_)
    assert sorted(marks_in(body)) == marked
    assert json.dumps(body).count("Judge") == RUBRIC.count("Judge")
    # OpenAI writes the whole request, at a higher price, unless it is told not to.
    assert (body.get("prompt_cache_options") == {"mode": "explicit"}) == (ends_here and "gpt" in spec)


@pytest.mark.parametrize("spec", ["anthropic/claude-opus-5-6", "openai-chat/gpt-6-luna"])
async def test_a_prompt_is_split_after_the_last_line_that_rows_share(spec):
    body = await body_for(spec, REQUESTS["row with a long template"][0])
    assert [block["text"] for block in body["messages"][0]["content"]] == [f"{RUBRIC}\n", "Review: one"]


@pytest.mark.parametrize("spec", ["openai-responses/gpt-5.5", "groq/m", "openai/claude-opus-5-6", "openrouter/a/b"])
async def test_a_server_that_takes_no_marks_gets_none(spec):
    assert "cache" not in json.dumps(await body_for(spec, REQUESTS["follow-up"][0]))


async def test_long_tools_are_marked_when_there_is_no_system_prompt():
    request = Request((user("one"),), tools=(ToolSpec("look", RUBRIC, {}),), shares_prefix=True)
    assert sorted(marks_in(await body_for(Anthropic().spec, request))) == ["look", "one"]


@pytest.mark.parametrize(
    ("spec", "vendor", "words"),
    [
        ("anthropic/m", Anthropic(), "system.0.cache_control: Extra inputs are not permitted"),
        ("openai-chat/gpt-6-luna", Chat(), "Unknown parameter: 'prompt_cache_options'."),
        (
            "openai-responses/gpt-6-luna",
            Responses(),
            "Unknown parameter: 'input[0].content[0].prompt_cache_breakpoint'.",
        ),
    ],
)
async def test_a_gateway_that_refuses_marks_is_asked_without_them(spec, vendor, words):
    def gateway(request):
        return refusal(400, words) if b"cache" in request.body else stream(*vendor.says("done"))

    with Upstream(gateway) as server:
        model = server.model(spec)
        assert [(await ask(model, REQUESTS["row"][0])).text for _ in range(2)] == ["done", "done"]
    assert len(server.requests) == 3
