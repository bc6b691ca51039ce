"""What a batch would cost."""

import pandas as pd
import pytest

from nbfallback import Agent, resolve_model, tool
from nbfallback.simulator import call, simulate

REVIEWS = pd.DataFrame({"review": [f"The soup on day {day} was {'very ' * (day % 9)}cold." for day in range(40)]})
TEMPLATE = "Label this review: {review}"


def test_it_has_a_row_for_each_candidate_and_sends_and_writes_nothing(unused_url, tmp_path):
    model = simulate("ok", price=2)
    unpriced = resolve_model("openai-chat/any", base_url=unused_url, settings={"max_tokens": 50})
    table = Agent([model, unpriced]).estimate(pd.concat([REVIEWS, REVIEWS]), TEMPLATE)
    assert list(table.columns) == ["model", "rows", "input_tokens", "output_tokens", "cost"]
    assert table["rows"].tolist() == [40, 40]
    assert table["output_tokens"].tolist() == [40 * 300, 40 * 50]
    assert table["cost"][0] == pytest.approx((table["input_tokens"][0] + 40 * 300) * 2e-6, rel=0.01)
    assert pd.isna(table["cost"][1])
    assert "assumed to have 300 tokens" in table.attrs["assumption"]
    assert model.request_count == 0
    assert not list(tmp_path.iterdir())


def test_finished_rows_are_left_out_and_give_the_token_counts_of_a_whole_tool_loop():
    @tool(effect="read")
    def look():
        return "word " * 200

    agent = Agent(simulate(call(look), "one two three", price=3), tools=[look])
    paid = agent.map(REVIEWS[:9], TEMPLATE)["cost"].sum()
    [row] = agent.estimate(REVIEWS, TEMPLATE).itertuples()
    assert row.rows == 31
    assert row.cost == pytest.approx(agent.map(REVIEWS, TEMPLATE)["cost"].sum() - paid, rel=0.05)
    [row] = agent.estimate(REVIEWS, TEMPLATE).itertuples()
    assert row[2:] == (0, 0, 0, 0)


def test_no_rows_cost_nothing():
    assert Agent("sim/ok").estimate(REVIEWS[:0], TEMPLATE)["rows"].tolist() == [0]
