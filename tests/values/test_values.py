"""What a model gets for a value is the same in a prompt, an attachment and a tool's result."""

import collections
import dataclasses
import datetime
import io
import os
import subprocess
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import polars as pl
import pyarrow as pa
import pydantic
import pytest
from matplotlib.figure import Figure

from nbfallback import Agent, UsageError, tool
from nbfallback.errors import NbfallbackWarning
from nbfallback.messages import Document, Image
from nbfallback.prompts import Template
from nbfallback.simulator import call, simulate

PDF = b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n1 0 obj\n<<>>\nendobj\n%%EOF\n"
LIBRARIES = pytest.mark.parametrize(
    "make", [pl.DataFrame, pl.LazyFrame, pa.table, pa.record_batch], ids=lambda make: make.__name__
)


def listings(rows):
    return {
        "city": [f"city {n}, with a name that is longer than a printed cell" for n in range(rows)],
        "price": [n / 4 if n % 3 else None for n in range(rows)],
        "rooms": list(range(rows)),
        "seen": [datetime.datetime(2027, 1, 1 + n % 28) for n in range(rows)],
    }


def inserted(value):
    """The prompt's text, its media and the notes."""
    media, notes = [], []
    return Template("{v}").render({"v": value}, notes.append, media), media, notes


def returned(value):
    """The result as the model gets it, and the run."""

    @tool(effect="read")
    def give():
        return value

    model = simulate(call("give"), "done")
    agent = Agent(model, tools=[give], journal=":memory:")
    run = agent.run("go")
    assert agent.run("go").replayed
    return model.requests[-1].messages[-1].parts[-1], run


def attached(value):
    return Agent("sim/ok").preview("Look.", attach=value).messages[0].parts[1:]


def plot():
    figure = Figure(figsize=(1, 1))
    figure.subplots(1, 2)[0].plot([1, 2])
    return figure


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@LIBRARIES
@pytest.mark.parametrize("rows", [0, 30, 5000])
def test_any_table_is_treated_as_a_pandas_one(make, rows):
    theirs, ours = make(listings(rows)), pd.DataFrame(listings(rows))
    assert inserted(theirs) == inserted(ours)
    assert inserted({"k": [theirs]}) == inserted({"k": [ours]})
    assert attached(theirs) == attached(ours)
    for wrap in (lambda table: table, lambda table: {"k": [table]}):
        result, run = returned(wrap(theirs))
        assert result.content == returned(wrap(ours))[0].content
        assert run.is_partial == (rows == 5000)


def test_long_integers_beside_a_null_keep_their_digits():
    assert inserted(pl.DataFrame({"id": [2**60 + 1, None], "n": [1, 2]}))[0] == f"id,n\n{2**60 + 1},1\n,2"


def test_series_and_structured_arrays_keep_their_names_and_rows():
    assert inserted(pl.Series("n", range(30)))[0].split() == ["n", *map(str, range(30))]
    assert inserted(pa.array(range(30)))[0].split()[1:] == [*map(str, range(30))]
    assert inserted(np.array([(1, 2.5)], dtype=[("a", int), ("b", float)]))[0] == "a,b\n1,2.5"


def test_a_huge_lazy_frame_is_cut_or_refused_and_never_taken_for_whole():
    lazy = pl.LazyFrame({"n": range(1_000_001)})
    assert returned(lazy)[0].content.endswith("the whole result has over 100,000 rows]")
    with pytest.raises(UsageError, match="lazy frame of over"):
        inserted(lazy)


@dataclasses.dataclass
class Report:
    data: object
    hidden: object = dataclasses.field(default=None, repr=False)


HOLDERS = [
    Report,
    lambda value: Report([Report({"k": value})]),
    collections.namedtuple("Pair", "data"),
    lambda value: pydantic.create_model("Holder", data=(object, ...))(data=value),
    lambda value: types.SimpleNamespace(data=value),
    lambda value: collections.deque([value]),
    lambda value: {"k": value}.values(),
    lambda value: pd.DataFrame({"cell": pd.Series([value, 1], dtype=object)}),
]


@pytest.mark.parametrize("hold", HOLDERS)
def test_what_is_inside_another_value_is_whole(hold):
    for convert in (lambda value: inserted(value)[0], lambda value: returned(value)[0].content):
        assert "city 15," in convert(hold(pl.DataFrame(listings(30))))
        assert " 1234," in convert(hold(np.arange(2000)))
    assert len(inserted(hold(plot()))[1]) == len(returned(hold(plot()))[0].media) == 1


def test_a_long_answer_inside_another_value_is_whole():
    run = Agent(simulate("word " * 50 + "end")).run("Go.")
    assert inserted(Report(run))[0] == f"Report(data={run.text!r})"


def test_a_supplied_result_says_that_its_image_was_left_out():
    _, run = returned("text")
    assert run.fork(step=1, results={"give": plot()}).is_partial


def test_a_value_keeps_its_own_text_and_what_it_hides():
    report = Report([1, np.arange(3)], hidden=plot())
    report.data.append(report)
    assert inserted(report) == (str(report), [], [])


def test_a_figure_is_one_image_however_it_is_given():
    figure = plot()
    [image] = attached(figure)
    assert PIL.Image.open(io.BytesIO(image.data)).size == (100, 100)
    for value in (plot(), figure.axes[0], image.data, io.BytesIO(image.data), bytearray(image.data)):
        assert attached(value) == (image,)
        assert inserted(value) == ("[image 1]", [image], [])
        result, run = returned(value)
        assert (result.content, result.media, run.warnings) == ("[image 1]", (image,), [])
    assert inserted(figure.axes)[:2] == ("[[image 1], [image 1]]", [image])


def test_a_figure_whose_layout_shifts_as_it_is_drawn_is_the_same_image_each_time():
    figure = Figure(figsize=(3, 2), layout="constrained")
    figure.colorbar(figure.subplots(2, 2)[0, 1].imshow([[1, 2], [3, 4]]))
    assert attached(figure) == attached(figure)


def test_the_text_says_where_each_image_and_document_stood():
    result, _ = returned({"plot": plot(), "invoice": PDF, "photo": PIL.Image.new("RGB", (2, 2)), "n": 1})
    assert result.content == '{"plot": "[image 1]", "invoice": "[document 1]", "photo": "[image 2]", "n": 1}'
    assert [type(part) for part in result.media] == [Image, Document, Image]


def test_a_figure_that_has_changed_is_asked_about_again():
    heights = [1, 2]

    @tool(effect="read")
    def draw():
        return Figure(figsize=(1, 1)).subplots().plot(heights)

    agent = Agent(simulate(call("draw"), "seen"), tools=[draw])
    first = agent.run("go")
    heights.reverse()
    assert agent.run("go").id != first.id


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "HSV", "I", "I;16", "F"])
def test_a_pil_image_of_any_mode_is_attached(mode):
    [image] = attached(PIL.Image.new(mode, (3, 2)))
    assert PIL.Image.open(io.BytesIO(image.data)).size == (3, 2)


def test_a_pil_image_looks_as_it_should():
    def seen(image):
        return PIL.Image.open(io.BytesIO(attached(image)[0].data))

    assert np.array(seen(PIL.Image.fromarray(np.array([[1000, 3000]], "uint16")))).tolist() == [[0, 255]]
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    assert seen(PIL.Image.open(io.BytesIO(saved(PIL.Image.new("RGB", (8, 4)), "JPEG", exif=turned)))).size == (4, 8)
    photo = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (1200, 1200, 3), "uint8"))
    assert seen(photo).format == "JPEG"


@pytest.mark.parametrize("value", [object(), b"PK\3\4" + bytes(1000)], ids=["object", "zip"])
def test_what_cannot_be_shown_is_refused_in_a_prompt_and_noted_in_a_result(value):
    with pytest.raises(UsageError, match=r"no text|binary data"):
        inserted(value)
    text, _, notes = inserted(Report(value))
    assert "can't be shown" in text
    assert "can't be shown" in notes[0]
    with pytest.warns(NbfallbackWarning, match="Not shown: give returned a (object|bytes)"):
        result, _ = returned([value])
    assert len(result.content) < 200


def test_too_many_images_are_refused_or_noted():
    large = [b"\x89PNG\r\n\x1a\n" + bytes([n]) * 8_000_000 for n in range(3)]
    with pytest.raises(UsageError, match="20 MB"):
        inserted(large)
    result, run = returned(large)
    assert len(result.media) == 2
    assert "20 MB" in run.warnings[0]


def test_a_sampled_attachment_is_a_warning():
    with pytest.warns(NbfallbackWarning, match="Partial data"):
        Agent("sim/ok").run("Look.", attach=pl.DataFrame(listings(5000)))
    with warnings.catch_warnings(action="error"):
        Agent("sim/ok").run("Look.", attach=pl.DataFrame(listings(30)))


def test_a_subclass_of_str_is_stored_as_text():
    assert returned(np.str_("Oslo"))[0].content == "Oslo"
    assert Agent("sim/echo").run(np.str_("Oslo")).text == "Oslo"


def test_files_are_known_by_their_content():
    Path("scan").write_bytes(PDF)
    Path("photo.png").write_bytes(saved(PIL.Image.new("RGB", (2, 2)), "JPEG"))
    document, image = attached(iter([Path("scan"), "photo.png"]))
    assert document == Document("application/pdf", PDF, "scan")
    assert image.media_type == "image/jpeg"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_csv_in_any_unicode_encoding_is_the_same_text(encoding):
    Path("a.csv").write_bytes("city;price\r\nTromsø;1,5\r\n".encode(encoding))
    assert attached("a.csv")[0].text == "\n\n<file name='a.csv'>\ncity;price\nTromsø;1,5\n</file>"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", b"<html>Please log in</html>", "not the .pdf file"),
        ("a.png", b"", "not the .png file"),
        ("a.docx", b"PK\3\4\x14\0\0\0\xff", "is not a PDF"),
        ("a.csv", "Tromsø".encode("cp1252"), "UTF-8"),
        (".", None, "Attach its files"),
        ("https://example.com/a.pdf", None, "not fetched"),
        ("a\N{NO-BREAK SPACE}b.txt", None, "NO-BREAK SPACE"),
    ],
)
def test_a_file_that_cannot_be_attached_is_refused_with_the_cause(name, content, cause):
    if content is not None:
        Path(name).write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        attached(name)


def test_equal_values_give_equal_ids_in_any_process():
    script = """if True:
        import dataclasses, pandas, polars, PIL.Image
        from matplotlib.figure import Figure
        from nbfallback import Agent
        Box = dataclasses.make_dataclass("Box", ["inside"])
        words = {"a", "b", "c", "d"}
        value = Box([words, object(), Figure(), PIL.Image.new("L", (1, 1)), polars.DataFrame({"a": [1]})])
        print(Agent("sim/ok", journal=":memory:").run("Look.", attach=[value, pandas.Series([words, value])]).id)
    """
    ids = {
        subprocess.check_output([sys.executable, "-Wignore", "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(ids) == 1


def test_an_image_of_several_frames_is_not_sent_as_its_first():
    pages = [PIL.Image.new("L", (2, 2), shade) for shade in (0, 9)]
    pages[0].save("scan.tiff", save_all=True, append_images=pages[1:])
    with PIL.Image.open("scan.tiff") as scan:
        with pytest.raises(UsageError, match="can't be attached: the image has 2 frames"):
            Agent("sim/ok").preview("Read it.", attach=scan)
        assert Agent("sim/ok").preview("Read it.", attach=scan.copy())
