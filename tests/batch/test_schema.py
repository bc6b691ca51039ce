"""An output type's fields as columns."""

import datetime
import enum
from dataclasses import dataclass
from typing import Annotated, Literal

import pandas as pd
import pytest
from pydantic import BaseModel, Field, field_validator

from nbfallback import Agent
from nbfallback.simulator import fail, simulate

FRAME = pd.DataFrame({"word": ["good", "bad"]}, index=[5, 5])


class Mood(enum.Enum):
    UP = "up"
    DOWN = "down"


class Place(BaseModel):
    city: str


class Label(BaseModel):
    kind: Literal["praise", "complaint"]
    mood: Mood
    stars: Annotated[int, Field(ge=1)] | None
    grade: Literal[1, 2]
    score: float
    urgent: bool = Field(alias="isUrgent")
    day: datetime.date
    text: str
    tags: list[str]
    place: Place


ANSWER = {"kind": "praise", "mood": "up", "stars": 4, "grade": 2, "score": 1, "isUrgent": True, "day": "2020-02-03"}
ANSWER |= {"text": "ok", "tags": ["a"], "place": {"city": "Oslo"}}


def test_fields_are_typed_columns_whichever_rows_are_done():
    agent = Agent(simulate(lambda request: fail(400) if request.messages[0].text == "bad" else ANSWER), output=Label)
    result = agent.map(FRAME, "{word}")
    assert list(result.columns) == [*Label.model_fields, "model", "status", "error", "cost", "run_id"]
    dtypes = ["category", "category", "Int64", "Int64", "float64", "boolean", "datetime64[us]"]
    assert result.dtypes.astype(str).tolist()[:7] == dtypes
    values = ["praise", "up", 4, 2, 1.0, True, pd.Timestamp("2020-02-03"), "ok", ["a"], Place(city="Oslo")]
    assert result.iloc[0].tolist()[:10] == values
    assert result.iloc[1, :10].isna().all()
    assert result["kind"].value_counts().to_dict() == {"praise": 1, "complaint": 0}
    pd.testing.assert_frame_equal(agent.map(FRAME, "{word}"), result)
    for other in (FRAME[:0], FRAME[1:]):
        pd.testing.assert_series_equal(agent.map(other, "{word}").dtypes, result.dtypes)


def test_a_field_never_hides_a_bookkeeping_column_nor_another_field():
    @dataclass
    class Car:
        model: str
        cost: int
        status: str
        output_status: str

    answer = {"model": "T", "cost": 10**30, "status": "sold", "output_status": "other"}
    row = Agent(simulate(answer), output=Car).map(FRAME, "{word}").iloc[0]
    assert row.iloc[:6].to_dict() == {
        "output_model": "T",
        "output_cost": 10**30,
        "output_output_status": "sold",
        "output_status": "other",
        "model": "sim/scripted",
        "status": "done",
    }


def test_an_answer_that_never_fits_is_that_rows_error():
    model = simulate(lambda request: {"city": "Oslo"} if request.messages[0].text == "good" else "no idea")
    result = Agent(model, output=Place).map(FRAME, "{word}")
    assert result["status"].tolist() == ["done", "failed"]
    assert "does not fit the schema" in result["error"].iloc[1]


@pytest.mark.parametrize("exception", [ValueError, KeyError])
def test_a_validator_that_now_rejects_a_recorded_answer_fails_that_row(exception):
    banned = set()

    class Checked(Place):
        @field_validator("city")
        @classmethod
        def allowed(cls, city):
            if city in banned:
                raise exception("banned")
            return city

    agent = Agent(simulate({"city": "{prompt}"}), output=Checked)
    assert agent.map(FRAME, "{word}")["city"].tolist() == ["good", "bad"]
    banned.add("bad")
    result = agent.map(FRAME, "{word}")
    assert result["status"].tolist() == ["done", "failed"]
    assert pd.isna(result["city"].iloc[1])
