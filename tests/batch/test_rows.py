"""What each row is asked, and what comes back for it."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbfallback import Agent, UsageError, tool
from nbfallback.simulator import call, simulate

COLUMNS = ["text", "model", "status", "error", "cost", "run_id"]


@pytest.fixture
def echo():
    return simulate("{prompt}", price=10)


def prompts(frame, template, **options):
    return Agent("sim/echo", journal=":memory:").map(frame, template, **options)["text"].tolist()


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(["b", "a", "b"], name="key"),
        pd.MultiIndex.from_tuples([("x", 1), ("x", 1), ("y", 0)], names=["outer", None]),
        pd.DatetimeIndex(["2020-01-02", None, "2020-01-01"], tz="UTC"),
    ],
    ids=["repeated", "multi-level", "dates"],
)
def test_the_result_lies_on_the_frames_index(index):
    frame = pd.DataFrame({"n": [3, 1, 2]}, index=index)
    before = frame.copy()
    result = Agent("sim/echo").map(frame, "n={n}")
    pd.testing.assert_index_equal(result.index, index)
    pd.testing.assert_frame_equal(frame, before)
    assert list(result.columns) == COLUMNS
    assert result["text"].tolist() == ["n=3", "n=1", "n=2"]
    assert set(result["status"]) == {"done"}
    assert set(result["model"]) == {"sim/echo"}
    assert result["error"].isna().all()


def test_any_column_name_is_a_placeholder():
    frame = pd.DataFrame([["a", "b", "c", "d", 2.5]], columns=[0, "价格", "review text", ("x", 1), "unit price"])
    assert prompts(frame, "{0} {价格} {review text} {('x', 1)} {unit price:.2f}") == ["a b c d 2.50"]


def test_index_levels_and_variables_fill_what_columns_do_not():
    frame = pd.DataFrame({"city": ["Oslo"]}, index=pd.Index([7], name="id"))
    variables = {"city": "hidden", "tone": "brief"}
    assert prompts(frame, "{id} {city} {tone}", variables=variables) == ["7 Oslo brief"]


def test_a_series_is_a_frame_of_one_column():
    assert prompts(pd.Series(["a", "b"], name="word"), "{word}!") == ["a!", "b!"]


def test_braces_in_data_are_never_expanded():
    frame = pd.DataFrame({"a": ["{b}", "{{", '{"k": 1}'], "b": "secret"})
    assert prompts(frame, '{a} {{a}} {"x": 1}') == [f'{a} {{a}} {{"x": 1}}' for a in frame["a"]]


@pytest.mark.parametrize("dtype", [object, "float64", "Int64", "boolean", "string", "category", "datetime64[ns]"])
def test_every_missing_value_has_one_spelling(dtype):
    frame = pd.DataFrame({"x": pd.Series([None], dtype=dtype)})
    assert prompts(frame, "{x} {x:.1f} {x.year} {x[0]}") == ["(missing) (missing) (missing) (missing)"]


def test_cells_may_hold_lists_and_dicts():
    frame = pd.DataFrame({"tags": [["a", None], []], "info": [{"k": 1}, {"k": 2}]})
    assert prompts(frame, '{tags} {info["k"]}') == ["['a', None] 1", "[] 2"]


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(
    st.one_of(
        st.integers(-(2**53), 2**53),
        st.booleans(),
        st.floats(allow_nan=False),
        st.floats(width=32, allow_nan=False).map(np.float32),
        st.datetimes().filter(lambda at: 1700 < at.year < 2200).map(pd.Timestamp),
    ),
    st.sampled_from([None, "text"]),
)
def test_a_rows_prompt_does_not_depend_on_the_other_rows(value, neighbour):
    alone = pd.DataFrame({"x": [value], "other": [0.5]})
    joined = alone.reindex([0, 1]) if neighbour is None else pd.concat([alone, pd.DataFrame({"x": [neighbour]})])
    assert prompts(joined, "{x}")[0] == prompts(alone, "{x}")[0]


def test_numbers_read_as_they_were_entered():
    frame = pd.DataFrame({"count": [3, None], "narrow": np.array([0.1, 1e30], "float32"), "wide": [0.1 + 0.2, 1e300]})
    assert prompts(frame, "{count} {narrow} {wide}") == ["3 0.1 0.30000000000000004", "(missing) 1e+30 1e+300"]


@pytest.mark.parametrize("frame", [pd.DataFrame({"n": []}), pd.DataFrame()], ids=["no rows", "nothing"])
def test_an_empty_frame_gives_the_usual_columns(frame):
    agent = Agent("sim/echo")
    empty = agent.map(frame, "{n}")
    assert empty.empty
    assert not agent.journal.exists()
    pd.testing.assert_series_equal(empty.dtypes, agent.map(pd.DataFrame({"n": [1]}), "{n}").dtypes)


def test_sorting_filtering_and_appending_pay_only_for_new_rows(echo):
    frame = pd.DataFrame({"n": range(10)})
    first = Agent(echo).map(frame, "n={n}")
    pd.testing.assert_frame_equal(Agent(echo).map(frame, "n={n}", jobs=2), first)
    changed = pd.concat([frame.iloc[::-2], pd.DataFrame({"n": [None, 10]}, dtype=float)]).assign(unused=1)
    second = Agent(echo).map(changed, "n={n}")
    assert second["text"].tolist() == ["n=9", "n=7", "n=5", "n=3", "n=1", "n=(missing)", "n=10"]
    assert echo.request_count == 12
    assert Agent(echo).run("n=4").id == first["run_id"][4]
    assert echo.request_count == 12
    Agent(echo).map(frame, "n={n}", sample=2)
    assert echo.request_count == 22


def test_equal_rows_are_paid_and_costed_once(echo):
    agent = Agent(echo)
    frame = pd.DataFrame({"word": ["a", "b"] * 400})
    for _ in range(2):
        seen = []
        result = agent.map(frame, "{word}", on_progress=seen.append)
        assert result["text"].tolist() == frame["word"].tolist()
        assert result["cost"].sum() == pytest.approx(agent.journal.runs()["cost"].sum()) == seen[-1].cost
        assert seen[-1].done + seen[-1].replayed == 800
    assert echo.request_count == 2
    assert result["cost"].sum() > 0


@pytest.mark.parametrize("effect", ["write", "idempotent"])
def test_with_tools_that_write_equal_rows_are_separate_runs(effect):
    sent = []

    @tool(effect=effect)
    def send(to: str):
        sent.append(to)

    agent = Agent(simulate(call(send, to="{prompt}"), "sent"), tools=[send])
    assert agent.map(pd.DataFrame({"to": list("aab")}), "{to}")["run_id"].is_unique
    assert set(agent.map(pd.DataFrame({"to": list("baaa")}), "{to}")["status"]) == {"done"}
    assert sorted(sent) == list("aaab")


def test_a_row_with_no_prompt_fails_alone():
    result = Agent("sim/echo").map(pd.DataFrame({"d": [{"k": "a"}, {}, {"k": ""}]}), '{d["k"]}')
    assert result["status"].tolist() == ["done", "failed", "failed"]
    assert "KeyError" in result["error"][1]
    assert "empty" in result["error"][2]


@pytest.mark.parametrize(
    ("template", "options", "complaint"),
    [
        ("{reviw}", {}, "Did you mean 'review'"),
        ("{review} {unit prize}", {}, "Did you mean {unit price}"),
        ("{review} {Unit Price}", {}, "Did you mean {unit price}"),
        ("{review[:5]}", {}, "is code"),
        ("{review.typo}", {}, "No row has a prompt"),
        ("{twice}", {}, "2 columns are called 'twice'"),
        ("Label it.", {}, "names no column"),
        (None, {}, "A prompt is a string"),
        ("{review}", {"jobs": 0}, "jobs is a whole number"),
        ("{review}", {"jobs": 10**6}, "the limit is 1,000"),
        ("{review}", {"sample": 0}, "sample is a whole number"),
        ("{review}", {"on_repeat": "aprove"}, "Did you mean 'approve'"),
        ("{review}", {"variables": ["x"]}, "variables is a dict"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent_or_written(echo, template, options, complaint):
    frame = pd.DataFrame([["good", 1, 2, 3]], columns=["review", "unit price", "twice", "twice"])
    agent = Agent(echo)
    with pytest.raises(UsageError) as raised:
        agent.map(frame, template, **options)
    assert complaint in str(raised.value)
    assert echo.request_count == 0
    assert not agent.journal.exists()


def test_other_mistakes_are_refused_too(echo):
    with pytest.raises(UsageError, match="row 0 is a str"):
        Agent(echo).map(["a"], "{0}")
    with pytest.raises(UsageError, match="Say what len_of does"):

        def len_of(text: str): ...

        Agent(echo, tools=[len_of]).map(pd.DataFrame({"a": [1]}), "{a}")


def test_json_that_resembles_a_column_stays_as_typed():
    frame = pd.DataFrame({"unit price": [1]})
    assert prompts(frame, '{unit price} {"unit price": 0}') == ['1 {"unit price": 0}']


def test_dates_and_alignment_are_formatted():
    frame = pd.DataFrame({"when": pd.to_datetime(["2027-01-02 03:04", "2027-02-03 04:05"]), "p": [0.12345, 1.5]})
    labels = Agent("sim/echo").map(frame, "{when:%d %b %H:%M}|{p:.3}|{p:>8}|")
    assert list(labels["text"]) == ["02 Jan 03:04|0.123| 0.12345|", "03 Feb 04:05|1.5|     1.5|"]
