"""Cells that were wrapped, or pasted from a web page or a word processor, and the types that --schema takes."""

import random
from pathlib import Path

import pytest

from nbfallback import UsageError
from nbfallback.cli import main
from nbfallback.flags.line import split_line
from tests.support.shell import shell  # noqa: F401

LINE = """%%agent sim/429,sim/echo --system "be brief, it's late" --max-tokens=50 --stop 'a b' --retries 0 -o answer"""
MANGLINGS = [
    {"--": "–"},
    {"--": "—", " -o": " –o"},
    {"--": "–-"},
    {"-": "\N{NON-BREAKING HYPHEN}"},
    {"-": "\N{MINUS SIGN}"},
    {"-": "－", "=": "＝", "429,": "４２９，", "/": "／", "%": "％"},
    {'"be': "“be", 'late"': "late”", "'a b'": "‘a b’"},
    {'"be': "„be", 'late"': "late“"},
    {'"be': "«be", 'late"': "late»"},
    {'late"': "late”"},
    {'"': "＂"},
    {" -": "\N{NO-BREAK SPACE}-", " sim": "\N{NO-BREAK SPACE}sim", " 0": "\N{NARROW NO-BREAK SPACE}0"},
    {" -": "\N{IDEOGRAPHIC SPACE}-", " sim": "\tsim"},
    {" -": "\N{ZERO WIDTH SPACE} \N{ZERO WIDTH SPACE}-", "sim/": "sim/\N{ZERO WIDTH SPACE}"},
    {"%%": "\ufeff%%", "retries": "re\N{SOFT HYPHEN}tries", "answer": "answer\N{LEFT-TO-RIGHT MARK}"},
    {" --": "\n--"},
    {" --": " \\\n    --", " -o": "\r\n\r\n-o"},
    {" sim/429": "\nsim/429"},
]


def mangled(line, *manglings):
    for mangling in manglings:
        for typed, pasted in mangling.items():
            line = line.replace(typed, pasted)
    return line


@pytest.mark.parametrize("mangling", MANGLINGS, ids=ascii)
def test_a_mangled_line_is_the_same_run(shell, mangling):  # noqa: F811
    shell.run(f"{LINE}\n>>> Hi")
    typed = shell.variables.pop("answer")
    shell.run(f"{mangled(LINE, mangling)}\n>>> Hi")
    assert (shell["answer"].id, shell["answer"].text) == (typed.id, ">>> Hi")


def test_manglings_together_give_the_same_run_or_an_error_and_never_another(shell):  # noqa: F811
    shell.run(f"{LINE}\nHi")
    typed, dice = shell["answer"].id, random.Random(0)
    for _ in range(60):
        cell = f"{mangled(LINE, *dice.sample(MANGLINGS, 3))}\nHi"
        error = shell.execute(cell)
        assert isinstance(error, UsageError) if error else shell["answer"].id == typed, ascii(cell)


@pytest.mark.parametrize("text", ["你好，世界", "a–b", "می\N{ZERO WIDTH NON-JOINER}خواهم", "资料（１）.pdf", "it’s"])
def test_texts_and_paths_keep_their_characters(text):
    words = split_line(f'--system {text} --stop="“{text}” – x" --attach a.txt {text}')
    assert words == ["--system", text, f"--stop=“{text}” – x", "--attach", "a.txt", text]


@pytest.mark.parametrize(
    ("flags", "character"),
    [
        ("--dry-ru\N{CYRILLIC SMALL LETTER PE}", "CYRILLIC SMALL LETTER PE"),
        ("--system “be brief", "LEFT DOUBLE QUOTATION MARK"),
        ("--extra-body '{“top_k”: 5}'", "LEFT DOUBLE QUOTATION MARK"),
        ("--retries 2·", "MIDDLE DOT"),
    ],
)
def test_what_cannot_be_mended_is_refused_with_the_characters_name(shell, flags, character):  # noqa: F811
    assert character in str(shell.fail(f"%%agent sim/ok {flags}\nHi"))


def test_the_command_takes_pasted_dashes(capsys):
    assert main(["run", "–model", "sim/echo", "—hello"]) == 0
    assert capsys.readouterr().out == "—hello\n"


@pytest.mark.parametrize("body", ["--dry-run\nHi", "\n  –dry-run\nHi", "--dryrun\nHi", "-dry-run\nHi", "Hi\n--dry-run"])
def test_a_dry_run_on_another_line_sends_nothing(shell, body):  # noqa: F811
    error = shell.execute(f"%%agent sim/ok\n{body}")
    assert "dry-run" in str(error) if error else "Hi" in shell.text
    assert not Path(".nbfallback").exists()


@pytest.mark.parametrize(
    "body",
    [
        "- milk\n- eggs",
        "-- a comment\nSELECT 1",
        "---\ntitle: x",
        "--verbose does what?",
        "—Stop, she said.",
        "a/b or c",
    ],
)
def test_a_prompt_that_starts_with_a_dash_is_a_prompt(shell, body):  # noqa: F811
    shell.run(f"%%agent sim/echo -o answer\n{body}")
    assert shell["answer"].text == body


@pytest.mark.parametrize(
    ("schema", "check"),
    [
        ("bool", "isinstance(value, bool)"),
        ("Mood", "value in ('up', 'down')"),
        ('Literal["1", "very - good"]', "value in ('1', 'very - good')"),
        ("Literal[“up”, “down”]", "value in ('up', 'down')"),
        ("list[Label]", "isinstance(value[0], Label)"),
        ("'dict[str, Label]'", "isinstance(value['1'], Label)"),
        ("tuple[int, ...] | None", "isinstance(value, tuple)"),
    ],
)
def test_schema_takes_any_type(shell, schema, check):  # noqa: F811
    shell.run("import dataclasses, typing\nLabel = dataclasses.make_dataclass('Label', [('n', int)])")
    shell.run("Mood = typing.Literal['up', 'down']")
    shell.run(f"%%agent --schema {schema} sim/ok -o answer\nHow was it?")
    shell.run(f"value = answer.output\nassert {check}")


@pytest.mark.parametrize("schema", ["print(1)", "list[print(1)]", "Literal[print(1)]", "Literal[up]", "d['k']", "d"])
def test_schema_runs_no_code(shell, schema):  # noqa: F811
    shell.run("d = {'k': int}")
    assert isinstance(shell.fail(f"%%agent sim/ok --schema {schema}\nHi"), UsageError)
    assert "1" not in shell.text.splitlines()


def test_a_cell_sends_figures_and_each_rows_file(shell):  # noqa: F811
    Path("a.txt").write_text("ten euros")
    shell.run("import polars, matplotlib.figure\nfig = matplotlib.figure.Figure()")
    shell.run("%%agent sim/echo --attach a.txt -o answer\nExplain {fig}")
    assert [type(part).__name__ for part in shell["answer"].state.request.prompt.parts] == ["Text", "Image", "Text"]
    for rows in ("[{'file': 'a.txt'}]", "polars.DataFrame({'file': ['a.txt']})"):
        shell.run(f"rows = {rows}")
        assert "ten euros" in shell.run("%%agent sim/echo --each rows --attach file --dry-run\nThe total?")
        shell.run("%%agent sim/echo --each rows --attach file -o table\nThe total?")
        assert "ten euros" in shell["table"].text[0]
