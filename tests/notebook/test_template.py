import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbfallback import Agent, ModelError, RunUnfinishedError, UsageError
from nbfallback.prompts import LONGEST_TEMPLATE, Template

VARIABLES = {"x": 5, "y": 6, "name": "Ada", "d": {"k": [1, 2], 3: "three"}, "share": 0.256, "größe": 7}
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def fill(source, **variables):
    return Template(source).render(VARIABLES | variables)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("Hi {name}, {x}{y}", "Hi Ada, 56"),
        ("""{d["k"]} {d['k'][-1]} {d[3]} {x.real} {größe}""", "[1, 2] 2 three 5 7"),
        ("{share:.1%} {share:.2f} {x:,}", "25.6% 0.26 5"),
        ("{{name}} {{typo}} {{d.k}}", "{name} {typo} {d.k}"),
        ('{"a": {x}, "b": {"c": {y}}}', '{"a": 5, "b": {"c": 6}}'),
        ("from ${x} to ${y}, or ${x}-${y}", "from $5 to $6, or $5-$6"),
        ("$HOME/{name}/$USER", "$HOME/Ada/$USER"),
        ("$3 for {name} and $4", "$3 for Ada and $4"),
        ("report_{x}.csv in C:\\data\\{name}", "report_5.csv in C:\\data\\Ada"),
        ("`code` then {x} then `more`", "`code` then 5 then `more`"),
        ("```py\n  {x}\nf({x})\n{{x}}\n```\n{y}", "```py\n  5\nf({x})\n{x}\n```\n6"),
        ("```\r\n{x}\r\n```\r\n{y} z", "```\r\n5\r\n```\r\n6 z"),
        ("````\n```\na {x}\n````\na {x}", "````\n```\na {x}\n````\na 5"),
    ],
)
def test_placeholders_are_filled(source, expected):
    assert fill(source) == expected


@pytest.mark.parametrize(
    "source",
    [
        r'explain {"a": 1}, \frac{x}{y} and a lone }',
        r"\sqrt[3]{x} \frac{\sqrt{x}}{y} x^{y} a_{x} \sum_{x}^{y} \begin{align}",
        r"$a + {x}$ and $$ {y} $$ and \( {x} \) and \[ {y} \]",
        "{} {0} { x } {a, b} {a: b} {{ x }} {",
        'use `{x}` or ``{typo}`` or f"Hi {name}"',
        "~~~\nconst a = {x};\nnever closed {y}",
        "function(){return(1)}",
    ],
)
def test_json_latex_and_code_stay_as_typed(source):
    assert fill(source) == source


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{nmae}", "Did you mean 'name'"),
        ("{name.uper}", "Did you mean 'upper'"),
        ('{d["kk"]}', "Did you mean 'k'"),
        ("{name.upper()}", "runs none"),
        ("{len(name)}", "runs none"),
        ("{name.upper}", "no text to insert"),
        ("{name:.2f}", "can't be inserted"),
    ],
)
def test_mistakes_are_named(source, message):
    with pytest.raises(UsageError, match=message):
        fill(source)


def test_an_undefined_name_in_a_fence_is_sent_and_noted():
    notes = []
    assert Template("```jsx\n{children}\n```").render({}, notes.append) == "```jsx\n{children}\n```"
    assert "{children}" in notes[0]


def test_a_variable_in_backticks_is_sent_as_typed_and_noted():
    notes = []
    assert Template("`{x}` `{other}`").render({"x": 1}, notes.append) == "`{x}` `{other}`"
    assert ["`{x}`" in note for note in notes] == [True]


def test_names_and_partial_filling():
    template = Template("{a.b} {unit price:.1f} {0} {x} {a} {{z}}", ["unit price", "0"])
    assert template.names == ("a", "unit price", "0", "x")
    partial = Template("{x} {row}").partial({"x": "{row}"}, {"row"})
    assert partial.names == ("row",)
    assert partial.render({"row": 1}) == "{row} 1"


@seeded
@given(st.text(alphabet="{}x`$\\\n _^.\"'[]"))
def test_inserted_text_is_never_expanded_again(value):
    assert fill("a {v} b {x}", v=value) == f"a {value} b 5"


@seeded
@given(
    st.recursive(
        st.integers() | st.text("ab $`\\") | st.none(), lambda c: st.lists(c) | st.dictionaries(st.text("abx"), c)
    )
)
def test_any_json_stays_as_typed(value):
    for source in (json.dumps(value), json.dumps(value, indent=1)):
        assert fill(source) == source


@seeded
@given(st.lists(st.sampled_from([*'{}x`$\\\n _^."[]():f~', "{x}", "```", "\\frac"])).map("".join))
def test_any_text_loses_nothing_but_its_placeholders(source):
    try:
        filled = fill(source, x="{x}", f="{f}")
    except UsageError:
        return
    assert filled.replace("{", "").replace("}", "") == source.replace("{", "").replace("}", "")


@pytest.mark.parametrize("piece", ["{", "`a``", "$a", "\\(", "\\[", "\\a{{", "f'", "{a.", "```\n", " ", "^{}", "a"])
def test_a_long_run_of_syntax_is_parsed(piece):
    source = "{ " + piece * (100_000 // len(piece))
    assert fill(source) == source


def test_limits():
    with pytest.raises(UsageError, match="limit"):
        Template("a" * (LONGEST_TEMPLATE + 1))
    with pytest.raises(UsageError, match="limit"):
        fill("{v}" * 50, v="a" * 1_000_000)
    loop = []
    loop.append(loop)
    for value in (loop, np.zeros(2_000_000)):
        with pytest.raises(UsageError, match="limit"):
            fill("{v}", v=value)


def test_values_are_whole_and_the_same_in_every_process():
    assert fill("{v}", v=np.arange(2000)) == str(list(range(2000)))
    assert (
        fill("{v}", v={"s": {"b", "c", "a"}, "t": (1,), "n": np.int64(2)})
        == "{'s': {'a', 'b', 'c'}, 't': (1,), 'n': 2}"
    )
    assert fill("{v}", v=np.array(["2020-01-02"], "datetime64[ns]")).startswith("['2020-01-02")
    with pytest.raises(UsageError, match="no text"):
        fill("{v}", v=object())


def test_a_small_table_goes_in_whole():
    frame = pd.DataFrame({"city": [f"c{n}" for n in range(100)], "price": range(100)})
    assert fill("{df}", df=frame) == frame.to_csv(index=False, lineterminator="\n").rstrip()
    assert fill("{df.shape} {df.columns}", df=frame) == "(100, 2) ['city', 'price']"
    assert fill("{s}", s=frame.set_index("city").price).startswith("city,price\nc0,0")


def test_a_large_table_is_a_sample_and_both_sides_are_told():
    notes = []
    frame = pd.DataFrame({"text": ["w" * 1000] * 50_000, "n": range(50_000)})
    prompt = Template("{df}").render({"df": frame}, notes.append)
    assert len(prompt) < 10_000
    assert all(part in prompt for part in ("50,000 rows", "only a sample", "n: int64", "49999"))
    assert "50,000 rows" in notes[0]


def test_a_run_is_its_answer_and_an_unfinished_one_is_refused():
    assert fill("{r}", r=Agent("sim/echo", journal=":memory:").run("hello")) == "hello"
    with pytest.raises(ModelError) as failure:
        Agent("sim/401", journal=":memory:").run("hello")
    with pytest.raises(RunUnfinishedError):
        fill("{r}", r=failure.value.run)
