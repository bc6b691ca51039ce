import datetime
import json
import uuid
from enum import Enum
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, HttpUrl

from nbfallback.messages import OutputSpec, Request, ToolSpec
from nbfallback.providers.registry import resolve_model
from tests.simulator.talk import MEAN_PRICE, answered, ask, user

pytestmark = pytest.mark.anyio


class Label(BaseModel):
    sentiment: Literal["positive", "negative", "neutral"]
    urgent: bool
    stars: int = Field(ge=1, le=5)


class Size(Enum):
    SMALL = 1
    LARGE = 2


class Tree(BaseModel):
    name: str
    children: list["Tree"]
    parent: "Tree | None"


class Awkward(BaseModel):
    label: Label
    size: Size
    tree: Tree
    share: float = Field(gt=0, lt=1)
    tiny: float = Field(gt=0.001, lt=0.002)
    debt: int = Field(lt=-100)
    dozens: int = Field(multiple_of=12, gt=0)
    code: str = Field(min_length=8, max_length=9)
    tags: list[str] = Field(min_length=3)
    unique: set[int] = Field(min_length=3)
    pair: tuple[int, Annotated[str, Field(max_length=1)]]
    counts: dict[str, int]
    day: datetime.date
    moment: datetime.datetime
    key: uuid.UUID
    link: HttpUrl
    kind: Literal["only"]
    note: str | None = None


async def structured(model, prompt):
    request = Request((user(prompt),), output=OutputSpec(model.__name__, model.model_json_schema()))
    return model.model_validate_json((await ask(resolve_model("sim/ok"), request)).text)


def spec(name, **types):
    properties = {field: {"type": kind} for field, kind in types.items()}
    return ToolSpec(name, "", {"type": "object", "properties": properties, "required": list(types)})


async def calls(prompt, *tools):
    response = await ask(resolve_model("sim/ok"), Request((user(prompt),), tools=tools))
    return [(call.name, json.loads(call.arguments)) for call in response.tool_calls]


async def test_a_plain_answer_says_that_it_is_simulated_and_stays_short():
    response = await ask(resolve_model("sim/ok"), "Why is the sky blue?\n" + "data " * 100_000)
    assert "simulated" in response.text
    assert "Why is the sky blue?" in response.text
    assert len(response.text) < 300 < response.usage.input_tokens


async def test_tools_are_called_and_their_results_quoted():
    model = resolve_model("sim/ok")
    request = Request((user("Is Oslo dearer than Bergen?"),), tools=(MEAN_PRICE,))
    last = await ask(model, answered(request, await ask(model, request), "120.5", "98.0"))
    assert "`mean_price(city='Oslo')` returned `120.5`" in last.text
    assert "`mean_price(city='Bergen')` returned `98.0`" in last.text


async def test_arguments_come_from_the_prompt():
    add, email = spec("add", a="integer", b="number"), spec("send_email", to="string", subject="string")
    assert await calls("Add 2 and -3.5", add, email) == [("add", {"a": 2, "b": -3.5})]
    [(name, arguments)] = await calls("Email ada@example.org the report", add, email)
    assert name == "send_email"
    assert arguments["to"] == "ada@example.org"
    assert await calls("Go", spec("bump"), ToolSpec("ping", "", {})) == [("bump", {}), ("ping", {})]
    assert await calls("What about New York?", MEAN_PRICE) == [("mean_price", {"city": "New York"})]


async def test_an_enum_follows_the_prompt_even_when_the_instruction_lists_every_value():
    for value in ("positive", "negative", "neutral"):
        label = await structured(Label, f"Is it positive, negative or neutral? Very {value.upper()}, 4 stars.")
        assert label.sentiment == value
        assert label.stars == 4


async def test_output_varies_with_the_prompt_and_with_nothing_else():
    prompts = [f"Review number x{row}" for row in range(300)]
    labels = [await structured(Label, prompt) for prompt in prompts]
    assert len({(label.sentiment, label.urgent, label.stars) for label in labels}) == 3 * 2 * 5
    assert labels == [await structured(Label, prompt) for prompt in prompts]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.text() | st.sampled_from(["2025-02-31", "-7", "0.5", "1e9", "36", "Oslo", "9" * 400])))
async def test_output_fits_its_schema_whatever_the_prompt(words):
    assert (await structured(Awkward, " ".join(words))).note is not None
