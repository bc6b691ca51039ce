"""What `map` takes as rows, what each row's message holds, and an agent's settings."""

import datetime
import tracemalloc
import warnings
from pathlib import Path
from typing import Literal

import pandas as pd
import PIL.Image
import polars as pl
import pyarrow as pa
import pytest

from nbfallback import Agent, UsageError, resolve_model, tool, with_model_fallback
from nbfallback.errors import NbfallbackWarning
from nbfallback.messages import Document, Image
from nbfallback.simulator import inject, serve, simulate

ROWS = [
    {"n": 1, "text": "good", "day": datetime.datetime(2027, 1, 2), "share": 0.1},
    {"n": None, "text": None, "day": None, "share": 2.0},
]
REVIEWS = [{"id": 7, "review": "fine", "unit price": 2.5}]


def echoed(template, rows=REVIEWS):
    return Agent("sim/echo").map(rows, template).text[0]


@pytest.mark.parametrize("make", [list, pl.DataFrame, pl.LazyFrame, pa.Table.from_pylist])
def test_the_same_rows_are_the_same_runs_in_any_library(make):
    agent, template = Agent("sim/echo"), "{n} {text} {day:%d %b} {share}"
    first = agent.map(pd.DataFrame(ROWS), template)
    assert list(first.text) == ["1 good 02 Jan 0.1", "(missing) (missing) (missing) 2"]
    pd.testing.assert_frame_equal(agent.map(make(ROWS), template), first)


def test_dicts_may_differ_in_their_keys():
    table = Agent("sim/echo").map([{"id": 2**60 + 1}, {"note": "x"}], "{id} {note}")
    assert list(table.text) == [f"{2**60 + 1} (missing)", "(missing) x"]
    assert Agent("sim/echo").map([], "{id}").empty


@pytest.mark.parametrize(
    ("template", "sent"),
    [
        ("`{review}`", "`fine`"),
        ("```{review}```", "```fine```"),
        ("`say {review} at {unit price:.2f}`", "`say fine at 2.50`"),
        ('```json\n{"text": "{review}", "n": {id}}\n```', '```json\n{"text": "fine", "n": 7}\n```'),
        ("{ review } {\N{NO-BREAK SPACE}review\N{ZERO WIDTH SPACE}} ｛review｝", "fine fine fine"),
        ("{{review}} `{{review}}` \\frac{{id}}{2} {review}", "{review} `{review}` \\frac{id}{2} fine"),
        ("```\nconst {{ id }} = f(`{other}`)\n```", "```\nconst { id } = f(`{other}`)\n```"),
        ('{"review": 1} {review: "...", id: 1} \\frac{a}{b}', '{"review": 1} {review: "...", id: 1} \\frac{a}{b}'),
    ],
)
def test_a_column_is_filled_in_wherever_it_stands(template, sent):
    assert echoed("{id}\n" + template) == f"7\n{sent}"


@pytest.mark.parametrize(
    "slip",
    [
        *["{{ review }}", "{review:s}", "{review | upper}", "{review!r}", "{ reveiw }", "{unit prise}", "`{Review}`"],
        *["`{review[:10]}`", 'f"{review}"', "\\text{review}", "```\nprint(f'{review}')\n```", "```\nx = { id }\n```"],
        "```\n{reveiw}\n```",
    ],
)
def test_a_column_that_would_be_sent_unfilled_is_refused(slip):
    with pytest.raises(UsageError, match=r"(?i)review|unit price|\{id\}"):
        echoed("{id}\n" + slip)
    assert not Path(".nbfallback").exists()


def test_a_python_caller_is_warned_of_what_a_card_would_say():
    large, agent = pd.DataFrame({"n": range(50_000)}), Agent("sim/ok")
    with pytest.warns(NbfallbackWarning) as caught:
        agent.map(REVIEWS, "{review} {large} `{rubric}` { rubric }", variables={"large": large, "rubric": "x"})
    said = "\n".join(str(warning.message) for warning in caught)
    assert all(part in said for part in ("50,000 rows", "in backticks", "spaces inside", "caveat in 1 row"))
    assert {warning.filename for warning in caught} == {__file__}
    with warnings.catch_warnings(action="error"):
        agent.map(REVIEWS, "`{review}`")


def invoices(count, size=100):
    paths = [Path(f"invoice-{n}.pdf") for n in range(count)]
    for n, path in enumerate(paths):
        path.write_bytes(b"%PDF-1.4\n" + bytes([n]) * size)
    return [{"file": path} for path in paths]


def test_each_row_gets_its_own_files_and_only_a_changed_one_is_asked_again():
    model, rows = simulate("seen"), invoices(3)
    agent = Agent(model)
    table = agent.map([*rows, {"file": None}, {"file": "invoice-9.pdf"}], "The total?", attach="file")
    assert list(table.status) == ["done"] * 3 + ["failed"] * 2
    assert "nothing to attach" in table.error[3]
    assert "invoice-9.pdf can't be attached" in table.error[4]
    sent = {request.messages[0].parts[1] for request in model.requests}
    assert sent == {Document("application/pdf", row["file"].read_bytes(), row["file"].name) for row in rows}
    assert agent.run("The total?", attach=rows[0]["file"]).replayed
    rows[1]["file"].write_bytes(b"%PDF-1.7 corrected")
    agent.map(rows, "The total?", attach="file")
    assert model.request_count == 4


def test_a_file_that_goes_during_the_batch_fails_its_own_row():
    rows = invoices(3)

    def remove_the_second(request):
        rows[1]["file"].unlink(missing_ok=True)
        return "seen"

    table = Agent(simulate(remove_the_second)).map(rows, "The total?", attach="file", jobs=1)
    assert list(table.status) == ["done", "failed", "done"]


def test_images_come_from_variables_cells_and_attached_columns():
    model = simulate("seen")
    logo, photo = PIL.Image.new("L", (1, 1)), PIL.Image.new("L", (2, 2))
    rows = [{"photo": photo, "files": [row["file"] for row in invoices(2)]}]
    Agent(model).map(rows, "Is {logo} in {photo}?", attach=["files"], variables={"logo": logo})
    text, *media = model.requests[0].messages[0].parts
    assert text.text == "Is [image 1] in [image 2]?"
    assert [type(part) for part in media] == [Image, Image, Document, Document]


def test_a_broken_image_fails_its_own_row():
    PIL.Image.effect_noise((50, 50), 50).save("whole.png")
    Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:500])
    with PIL.Image.open("whole.png") as whole, PIL.Image.open("cut.png") as cut:
        table = Agent("sim/ok").map([{"photo": whole}, {"photo": cut}], "What is it?", attach="photo")
    assert list(table.status) == ["done", "failed"]
    assert "truncated" in table.error[1]


def test_attach_names_a_column():
    with pytest.raises(UsageError, match="Did you mean 'file'"):
        Agent("sim/ok").map(invoices(1), "The total?", attach="files")


def test_a_folder_is_never_in_memory_at_once():
    model = simulate("seen")
    model.requests = type(model.requests)(maxlen=1)
    agent, rows = Agent(model), invoices(80, size=500_000)
    agent.map(rows[:1], "Import what a batch needs.", attach="file")
    tracemalloc.start()
    try:
        assert set(agent.map(rows, "The total?", attach="file", jobs=2).status) == {"done"}
        assert tracemalloc.get_traced_memory()[1] < 80 * 500_000 / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("provider", ["openai", "openai-responses", "anthropic", "google"])
def test_a_pdf_a_figure_and_a_plain_answer_go_over_each_protocol(provider):
    @tool(effect="read")
    def draw():
        return {"plot": PIL.Image.new("L", (1, 1))}

    with serve() as server:
        url = f"{server.url}/{'v1beta' if provider == 'google' else 'v1'}"
        model = resolve_model(f"{provider}/ok", base_url=url, api_key="test-key")
        table = Agent(model, tools=[draw], output=Literal["paid", "due"]).map(invoices(1), "Paid?", attach="file")
        assert (table.output[0], server.request_count()) == ("paid", 2)


def test_an_agents_settings_reach_every_candidate_and_make_the_same_run_as_a_models_own():
    with serve(simulate("one two three four", name="m")) as server:

        def remote(**settings):
            return resolve_model("openai/m", base_url=f"{server.url}/v1", api_key="test-key", settings=settings)

        def chain(**settings):
            return with_model_fallback(
                [inject(resolve_model("sim/ok", settings=settings), 503), remote(seed=1, **settings)]
            )

        run = Agent(chain(max_tokens=9), settings={"max_tokens": 2}).run("Count.")
        assert run.text == "one two"
        assert Agent(chain(max_tokens=2)).run("Count.").id == run.id


def test_settings_survive_a_copy_and_a_follow_up_and_leave_the_model_as_it_was():
    model = simulate("one two three")
    agent = Agent(model, settings={"max_tokens": 1})
    first = agent.replace(system="Be brief.").run("Count.")
    assert first.text == Agent().run("Again.", after=first).text == "one"
    assert Agent(model).run("Count.").text == "one two three"
    assert model.request_count == 3
    with pytest.raises(UsageError, match="Did you mean 'temperature'"):
        Agent(settings={"temprature": 0})
