"""The card reads tables and variables back out of what a model was sent."""

from hypothesis import given, settings
from hypothesis import strategies as st

from nbfallback.messages import ToolSpec
from nbfallback.tools.data.excerpts import Rows, excerpt, pieces_of
from nbfallback.tools.data.frames import column_names
from nbfallback.tools.data.listing import Column, Variable, data_tools_of, with_listing

quickly = settings(derandomize=True, deadline=None, max_examples=200, database=None)
texts = st.lists(st.sampled_from(["a", "A", "é", " ", ",", '"', "\n", "\r", "(", ")", "<table>", "</table>"])).map(
    "".join
)


@quickly
@given(st.lists(st.lists(texts, min_size=1, max_size=1) | st.lists(texts, min_size=2, max_size=2), min_size=1))
def test_a_table_is_read_back_as_it_was_written(lines):
    table = Rows(lines[0], lines[1:])
    assert list(pieces_of(f"Before\n{excerpt(table, 1000)}\nAfter")) == ["Before", table, "After"]


@quickly
@given(st.lists(texts, max_size=8))
def test_any_column_name_is_read_back_from_a_description(labels):
    tables = [
        Variable(name, "table", [Column(each, "STRUCT(a INT)") for each in column_names(labels)]) for name in "tu"
    ]
    assert data_tools_of([ToolSpec("sql", with_listing("Query.", tables), {})]) == {"sql": tables}
