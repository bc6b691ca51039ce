"""Batches at full size."""

import tracemalloc

import pandas as pd
import pytest

from nbfallback import Agent
from nbfallback.simulator import simulate
from tests.support.batches import weather_an_outage_and_three_kills


@pytest.mark.timeout(900)
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_ten_thousand_rows_outlive_an_outage_and_three_kills(database, tmp_path, request):
    journal = str(tmp_path / "j.db") if database == "sqlite" else request.getfixturevalue("postgres_url")
    # The outage lasts for 2,000 rows, and one of the kills falls in it, so it is found out twice.
    assert weather_an_outage_and_three_kills(journal, rows=10_000, jobs=16) < 72


@pytest.mark.timeout(900)
def test_a_hundred_thousand_rows_replay_in_linear_memory_with_no_request():
    model = simulate("{prompt}")
    frame = pd.DataFrame({"n": range(100_000)})
    live = Agent(model).map(frame, "Row {n}", jobs=128)
    assert live["text"].tolist() == [f"Row {n}" for n in range(100_000)]
    peaks = []
    for rows in (10_000, 100_000):
        tracemalloc.start()
        replayed = Agent(model).map(frame[:rows], "Row {n}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        pd.testing.assert_frame_equal(replayed, live[:rows])
    assert model.request_count == 100_000
    assert peaks[1] < 12 * peaks[0]
