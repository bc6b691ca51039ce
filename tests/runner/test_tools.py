"""From a function to a schema, and from a model's call to a result."""

import dataclasses
import datetime
import decimal
import enum
import functools
import itertools
import sqlite3
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbfallback import Agent, RunPausedError, UsageError, resolve_model, tool
from nbfallback.messages import ToolCall, ToolSpec
from nbfallback.simulator import call, simulate
from nbfallback.values import LONGEST_RESULT


def told(function, *replies):
    """What the model is told of its last call, live. A replay must agree, and ask nothing."""
    model = simulate(*(replies or [call(function)]), "done")
    agent = Agent(model, tools=[function], journal=":memory:")
    run = agent.run("go")
    result = model.requests[-1].messages[-1].parts[-1]
    assert agent.journal[run.id].tool_calls[-1].result.content == result.content
    assert agent.run("go").replayed
    return result


def returning(make):
    @tool(effect="read")
    def give():
        return make()

    return told(give).content


@tool(effect="read")
def search(
    city: Literal["Oslo", "Rome"], since: datetime.date, json: Annotated[int, pydantic.Field(gt=0)] = 3, _tags=()
):
    """Find listings.

    Args:
        city: Where to look.
    """
    return [city, type(since).__name__, json, _tags]


def test_the_schema_comes_from_the_signature_and_docstring_and_the_function_stays_callable():
    assert search.spec.name == "search"
    assert search.spec.description == "Find listings."
    assert search.spec.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["city", "since"],
        "properties": {
            "city": {"description": "Where to look.", "enum": ["Oslo", "Rome"], "type": "string"},
            "since": {"format": "date", "type": "string"},
            "json": {"default": 3, "exclusiveMinimum": 0, "type": "integer"},
            "_tags": {},
        },
    }
    assert search("Oslo", None) == ["Oslo", "NoneType", 3, ()]
    assert search.__doc__[:4] == "Find"


def test_arguments_arrive_as_their_types():
    assert told(search, call(search, city="Oslo", since="2027-01-02", json="4")).content == '["Oslo", "date", 4, []]'


@pytest.mark.parametrize(
    ("sent", "complaint"),
    [
        (call(search, city="Paris", since="2027-01-02"), "city: Input should be 'Oslo' or 'Rome'"),
        (call(search, city="Oslo"), "since: Field required"),
        (call(search, city="Oslo", since="2027-01-02", extra=1), "extra: Extra inputs"),
        (call("serch"), "Did you mean 'search'"),
        (ToolCall("", "search", '{"city":"Oslo","since":"2027-01-02"'), "Invalid JSON"),
        (ToolCall("", "search", "[" * 100_000), "Invalid JSON"),
        (ToolCall("", "search", '{"city":"Oslo","since":"2027-01-02"}', cut_off=True), "cut off"),
    ],
)
def test_a_bad_call_is_not_run_and_the_model_is_told_why(sent, complaint):
    result = told(search, sent)
    assert result.is_error
    assert complaint in result.content


def test_a_reads_exception_goes_back_to_the_model():
    assert returning(lambda: {}["Oslo"]) == "KeyError: 'Oslo'"


def test_a_providers_key_that_a_tool_quotes_reaches_neither_model_nor_journal(monkeypatch, unused_url):
    monkeypatch.setenv("GEMINI_API_KEY", "fake-key-12345")
    assert returning(lambda: {}["?key=fake-key-12345"]) == "KeyError: '?key=[redacted]'"
    resolve_model("openai/m", base_url=unused_url, api_key="fake-key-of-its-own")
    assert returning(lambda: "fake-key-of-its-own") == "[redacted]"


def test_postponed_annotations_are_read_and_the_return_type_is_left_alone():
    def days(since: "datetime.date") -> "OnlyForTypeCheckers":  # noqa: F821
        return since.day

    assert told(tool(days, effect="read"), call("days", since="2027-01-02")).content == "2"


def test_methods_partials_and_positional_parameters():
    class Shop:
        stock = 7

        @tool(effect="read")
        def left(self, sold: int, /):
            return self.stock - sold

    def scale(frame: pd.DataFrame, by: int, column: str):
        return frame[column].sum() * by

    assert told(Shop().left, call("left", sold=2)).content == "5"
    bound = tool(functools.partial(scale, pd.DataFrame({"a": [1, 2]}), column="a"), effect="read")
    assert told(bound, call("scale", by=2)).content == "6"


def test_mistakes_are_named():
    def frame_in(frame: pd.DataFrame): ...

    def lazy():
        yield

    for make, advice in [
        (lambda: tool(frame_in), "effect="),
        (lambda: tool("read", effect="read"), "is a function"),
        (lambda: tool(lazy, effect="reed"), "Did you mean 'read'"),
        (lambda: tool(lazy, effect="read"), "generator"),
        (lambda: tool(lambda: 1, effect="read"), "def"),
        (lambda: tool(frame_in, effect="read"), "JSON"),
        (lambda: Agent("sim/ok", tools=[search, search]), "Two tools"),
        (lambda: Agent("sim/ok", tools=["search"]), "is a function"),
    ]:
        with pytest.raises(UsageError, match=advice):
            make()


def cycle():
    items = [1]
    items.append({"me": items})
    return items


@dataclasses.dataclass
class Point:
    x: float


class Plain:
    def __init__(self):
        self.x, self._secret = 1, "hidden"


class Broken:
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: "as it is", "as it is"),
        (lambda: "half \ud83d", "half \ufffd"),
        (lambda: [np.float64(1.5), np.int8(2), np.bool_(True), float("nan"), None], "[1.5, 2, true, NaN, null]"),
        (lambda: np.arange(4).reshape(2, 2), "[[0, 1], [2, 3]]"),
        (lambda: [pd.Timestamp("2027-01-02"), pd.NaT, pd.NA], '["2027-01-02T00:00:00", "NaT", "<NA>"]'),
        (lambda: [np.datetime64("2027-01-02"), decimal.Decimal("0.10")], '["2027-01-02", "0.10"]'),
        (lambda: pd.DataFrame({"a": [0.1234567891234, None]}, index=["x", "y"]), ",a\nx,0.1234567891234\ny,\n"),
        (lambda: {(1, 2): {"b", "a"}, 3: b"\xff"}, '{"[1, 2]": ["a", "b"], "3": "\\\\xff"}'),
        (lambda: [Point(1), enum.Enum("Kind", {"A": "a"}).A, Plain()], '[{"x": 1}, "a", {"x": 1}]'),
        (lambda: pydantic.create_model("M", n=(int, 1))(), '{"n": 1}'),
        (lambda: {1: "a", "1": "b"}, '[["1", "a"], ["1", "b"]]'),
        (cycle, '[1, {"me": "<cycle>"}]'),
        (
            lambda: [object(), Broken()],
            '["<a object that can\'t be shown: it has no text>", "<a Broken that can\'t be shown: RuntimeError>"]',
        ),
        (lambda: sqlite3.connect(":memory:").execute("SELECT 1, 'a'"), '[[1, "a"]]'),
    ],
)
def test_any_result_is_encoded(make, text):
    assert returning(make) == text


def test_a_change_in_any_row_that_the_model_saw_is_noticed():
    frame = pd.DataFrame({"n": range(3000)})
    before = returning(lambda: frame)
    frame.loc[1500, "n"] = -1
    assert returning(lambda: frame) != before


@pytest.mark.parametrize(
    "make",
    [
        lambda: "x" * 20_000_000,
        lambda: ["x" * 20_000_000] * 1000,
        itertools.count,
        lambda: np.zeros((3000, 3000)),
        lambda: pd.DataFrame({"n": range(2_000_000)}),
        lambda: functools.reduce(lambda inner, _: [inner, inner], range(100), 0),
    ],
)
def test_a_huge_result_is_cut_with_a_mark(make):
    text = returning(make)
    assert len(text) < LONGEST_RESULT + 100
    assert "[cut at 100,000 characters" in text[-100:]


leaves = st.none() | st.floats() | st.integers() | st.text(st.characters()) | st.binary() | st.datetimes()


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(leaves, inner) | st.frozensets(leaves)))
def test_any_value_survives_the_journal(value):
    assert "can't be shown" not in returning(lambda: value)


SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}


@pytest.mark.parametrize(
    ("arguments", "result"),
    [({"n": 2}, "4"), ({"n": 0}, "$.n: 0 is less than the minimum of 1"), ({}, "'n' is a required property")],
)
def test_a_tool_can_be_made_from_a_json_schema(arguments, result):
    double = tool(lambda **given: given["n"] * 2, effect="read", name="double", description="Twice.", parameters=SCHEMA)
    model = simulate(call(double, **arguments), "{result}")
    assert Agent(model, tools=[double]).run("go").text.endswith(result)
    assert model.requests[0].tools == (ToolSpec("double", "Twice.", SCHEMA),)


def test_a_tool_from_a_schema_is_guarded_like_any_other():
    keys = []

    async def pay(n, idempotency_key):
        keys.append(idempotency_key)

    agent = Agent(simulate(call("pay", n=1), "done"), tools=[tool(pay, effect="write", parameters=SCHEMA)])
    agent.run("go")
    with pytest.raises(RunPausedError, match="already done"):
        agent.run("again")
    assert len(keys) == 1


@pytest.mark.parametrize("parameters", [{"type": "string"}, "n: int", {"type": "object", "properties": 3}])
def test_a_schema_that_is_none_is_refused_at_once(parameters):
    with pytest.raises(UsageError, match="JSON Schema"):
        tool(print, effect="read", parameters=parameters)


def test_a_function_can_be_given_another_name_and_description():
    renamed = tool(lambda city, rate=1: len(city) * rate, effect="read", name="price", description="A city's price.")
    agent = Agent(simulate(call("price", city="Rome"), "{result}"), tools=[functools.partial(renamed, rate=2)])
    [spec] = agent.preview("Rome?").tools
    assert (spec.name, spec.description) == ("price", "A city's price.")
    assert agent.run("Rome?").text == "8"
