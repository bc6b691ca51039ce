"""From a type to a schema, and from a reply to a value."""

import datetime
import decimal
import enum
import json
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, TypeAdapter

from nbfallback import Agent, Journal, UsageError
from nbfallback.output import as_output
from nbfallback.simulator import simulate

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
Mood = Literal["positive", "negative"]


class Label(BaseModel):
    mood: Mood
    sure: bool = True
    reason: str | None = None


class Lax(BaseModel):
    city: str | None = None
    price: float = 0


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Point(NamedTuple):
    x: int
    y: int


def outcome(kind, reply):
    """The value, and how many requests it took. A repair is answered with the simulator's own valid value."""
    valid = Agent("sim/ok", output=kind, journal=":memory:").run("x").text
    model = simulate(reply, valid)
    return Agent(model, output=kind, journal=":memory:").run("x").output, model.request_count


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (Mood, "category"),
        (Size, "category"),
        (bool, "boolean"),
        (float, "float64"),
        (Annotated[int, Field(ge=1, le=5)] | None, "Int64"),
        (datetime.date, "datetime64[us]"),
        *[(kind, "object") for kind in (list[Label], list[Tree], dict[Size, int], Point, Label | Lax, decimal.Decimal)],
        (list[Annotated[str, Field(pattern=r"^(?:[A-Z]{2}|x)-\d{4}$")]], "object"),
    ],
    ids=str,
)
def test_any_type_is_answered_replayed_and_a_column(kind, dtype):
    agent, adapter = Agent("sim/ok", output=kind), TypeAdapter(kind)
    run = agent.run("Rate room 4.")
    assert adapter.validate_python(run.output, strict=True) == run.output
    assert len(run.steps) == 1
    assert run.output not in ([], {})
    again = Agent("sim/ok", output=kind).run("Rate room 4.")
    assert (again.replayed, again.output) == (True, run.output)
    table = agent.map([{"n": 4}, {"n": 5}], "Rate room {n}.")
    assert (table.columns[0], str(table.output.dtype), table.run_id[0]) == ("output", dtype, run.id)
    assert table.output.notna().all()


def test_a_journal_alone_gives_the_plain_value():
    agent = Agent(simulate("Sure: ['a', 'b']"), output=list[str])
    agent.run("x", run_id="named")
    agent.journal.export("runs.jsonl")
    elsewhere = Journal("other.db")
    elsewhere.import_("runs.jsonl")
    assert elsewhere["named"].output == ["a", "b"]


def test_the_order_of_choices_is_the_users_own():
    for choices in (("a", "b"), ("b", "a")):
        assert as_output(Literal[choices]).spec.schema["properties"]["output"]["enum"] == list(choices)


@pytest.mark.parametrize("kind", ["Label", ["a", "b"], {"type": "object"}, Lax(), print])
def test_what_is_no_type_is_refused(kind):
    with pytest.raises(UsageError, match="is a type"):
        Agent("sim/ok", output=kind)


def test_every_description_is_in_the_schema():
    @dataclass
    class Inner:
        """Of the dataclass."""

        days: Annotated[int, "Of the annotation."] | None

    class Outer(BaseModel):
        """Of the model."""

        size: Size = Field(description="Of the enum field.")
        inner: Inner = Field(title="Of the title.", alias="Inner")
        note: Annotated[str, "Of the alias."] = Field(alias="Note")

    for kind in (Outer, list[Outer]):
        schema = json.dumps(as_output(Annotated[kind, Field(description="Of the whole.")]).spec.schema)
        for what in ("dataclass", "annotation", "model", "enum field", "title", "alias", "whole"):
            assert f"Of the {what}." in schema


GOOD = '{"mood": "negative", "sure": false}'


@pytest.mark.parametrize(
    "reply",
    [
        f"Here is the label:\n```json\n{GOOD}\n```\nI hope that it helps!",
        f"```JSON\r\n{GOOD}\r\n```",
        f"```json {GOOD}```",
        f"```json\n{GOOD}",
        f"\ufeff{GOOD}<|im_end|>",
        f"The {{mood}} is clear [1], isn't it? {GOOD}",
        f"{GOOD}\nAgain: {GOOD}",
        f'<think>Maybe {{"mood": "positive"}}?</think>{GOOD}',
        f'Maybe {{"mood": "positive"}}?\n</think>\n{GOOD}',
        f"The schema is {json.dumps(Label.model_json_schema())}, so {GOOD}",
        "{'mood': 'negative', 'sure': False, 'reason': None}",
        '{mood: "negative", // it\'s rude\n sure: false, /* } */}',
        "{“mood”: “negative”, “sure”: false}",
        '{"Mood": "Negative", "SURE": false}',
        f"[{GOOD}]",
        f'{{"Label": {GOOD}}}',
        f'{{"properties": {GOOD}}}',
        json.dumps(GOOD),
    ],
)
def test_a_reply_with_one_reading_costs_no_repair(reply):
    assert outcome(Label, reply) == (Label(mood="negative", sure=False), 1)


@pytest.mark.parametrize(
    ("kind", "reply", "value"),
    [
        *[(Mood, reply, "negative") for reply in ("negative", '"negative"', "**Negative**.", '{"answer": "negative"}')],
        (Mood, "I would say:\n```\nnegative\n```", "negative"),
        (Mood | None, "None", None),
        (bool, "False", False),
        (bool, "Yes.", True),
        (float, "0.25", 0.25),
        (datetime.date, "2027-01-02", datetime.date(2027, 1, 2)),
        (list[int], "The numbers:\n[1, 2,]", [1, 2]),
        (list[int], "[]", []),
        (list[Lax], 'They are [{"city": "Oslo"}].', [Lax(city="Oslo")]),
        (dict[str, int], '{"value": 1}', {"value": 1}),
        (str, '{"output": "two\nlines with </think>\n"}', "two\nlines with </think>\n"),
        (Lax, "{}", Lax()),
        (Lax, '{"city": "Oslo", "comment": "nice"}', Lax(city="Oslo")),
    ],
)
def test_a_plain_value_is_read_with_or_without_its_field(kind, reply, value):
    assert outcome(kind, reply) == (value, 1)


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        (Label, f'Either {GOOD} or {{"mood": "positive"}}'),
        (Label, f'For example {GOOD}. My answer: {{"mood": "mixed"}}'),
        (Label, f'For example {GOOD}. My answer: {{"mood": "posi'),
        (Label, f"<think>{GOOD}"),
        (Label, '{"mood": "negative", "mood": "positive"}'),
        (Label, '{"mood": "negative", "Mood": "positive"}'),
        (Tree, '{"name": "root", "children": [{"name": "leaf"}'),
        (Tree, '{name = "root", children = [{"name": "leaf"}]}'),
        (Lax, '{"error": "I cannot help with that"}'),
        (Lax, json.dumps(Lax.model_json_schema())),
        (Lax, '{"city": "Oslo", "prices": 3}'),
        (Lax, '{"price": NaN}'),
        (Lax, "I would return {} here, but I cannot."),
        (list[Lax], '[{"town": "Oslo"}]'),
        (list[int], "I cannot say [1]."),
        (list[int], "[1] Smith, on why I cannot say."),
        (Mood, "not negative"),
        (Mood, "positive or negative"),
        (float, "3 out of 5"),
        (float, "NaN"),
        (float, "true"),
        (bool, "I do not know"),
        (str, "Sorry, I cannot help."),
        (str, '{"error": "no"}'),
        (Lax, "[" * 100_000),
    ],
    ids=lambda value: str(value)[:60],
)
def test_junk_and_a_reply_with_two_readings_are_repaired(kind, reply):
    assert outcome(kind, reply)[1] == 2


names = st.lists(st.sampled_from([*"{}[]\"'\\/#:,\n aé“”", "```", "</think>\n", "True", "// no"]), max_size=6).map(
    "".join
)
trees = st.recursive(
    st.builds(Tree, name=names),
    lambda inner: st.builds(Tree, name=names, children=st.lists(inner, max_size=3)),
    max_leaves=4,
)
spellings = st.sampled_from([json.dumps, lambda value: json.dumps(value, indent=2, ensure_ascii=False), repr])
frames = st.sampled_from(["%s", "Sure! %s", "It's:\n```json\n%s\n```\nThat's [all].", "<think>{'a': 1}</think>%s"])


@seeded
@given(trees, spellings, frames)
def test_any_value_survives_any_habit(tree, spell, frame):
    assert as_output(Tree).parse(frame % spell(tree.model_dump())) == tree


@seeded
@given(trees, spellings, frames, st.floats(0, 1, exclude_max=True))
def test_a_reply_that_is_cut_off_is_never_an_answer(tree, spell, frame, share):
    written = spell(tree.model_dump())
    assert as_output(Tree).complaint(frame.partition("%s")[0] + written[: int(len(written) * share)])


@seeded
@given(st.lists(st.sampled_from([*"{}[]\"':,\\\n #1a“”", "/*", "```", '"city"', "null", "<think>"])).map("".join))
def test_any_text_is_an_answer_or_a_complaint(text):
    for kind in (Lax, list[int], Mood):
        assert isinstance(as_output(kind).complaint(text), str | None)


@pytest.mark.parametrize("piece", ["{", "[", "[ ", '{"', "{'a", "{“", "{a ", "{/*", "[1] ", "```\n", "{} ", " "])
def test_a_long_run_of_syntax_is_read(piece):
    assert as_output(Mood).complaint("So " + piece * (200_000 // len(piece)))
