"""Answers as models write them: formulas, prices, tables and code, whole and in pieces."""

import html
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbfallback.notebook.streaming_text import StreamingText
from nbfallback.notebook.widgets import close
from nbfallback.render.highlight import LANGUAGES, highlight
from nbfallback.render.markdown import markdown, split_settled
from tests.notebook.test_card import Inert


def formulas(page):
    return [html.unescape(tex) for tex in re.findall(r'mathjax_process">(.*?)</span>', str(page), re.DOTALL)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\[x = \frac{a}{b}\]", r"\[x = \frac{a}{b}\]"),
        (r"so \[y\] holds", r"\[y\]"),
        ("Then:\n\\[\nx\n- y\n=\nz\n\\]\nDone.", "\\[x\n- y\n=\nz\\]"),
        ("Then:\n$$\na\n+ b\n\n- c\n$$", "\\[a\n+ b\n\n- c\\]"),
        ("It is $$a\n- b$$ here.", "\\[a\n- b\\]"),
        ("It is $$ x $$.", r"\[x\]"),
        ("1. First\n   $$\n   a\n   - b\n   $$\n2. Next", "\\[a\n   - b\\]"),
        ("> $$\n> a\n> > b\n> $$", "\\[a\n > b\\]"),
        (
            "\\begin{align}\na &= 1 \\\\\n- b &= 2\n\\end{align}",
            "\\[\\begin{align}\na &= 1 \\\\\n- b &= 2\n\\end{align}\\]",
        ),
        (r"$$\begin{cases}a \\[2pt] b\end{cases}$$", r"\[\begin{cases}a \\[2pt] b\end{cases}\]"),
        (r"\[a &= 1 \\[2pt] &= 2\]", r"\[\begin{align*}a &= 1 \\[2pt] &= 2\end{align*}\]"),
        ("```math\na - b\n```", r"\[a - b\]"),
        (r"$\text{hourly}$", r"\(\text{hourly}\)"),
        (r"$\operatorname{curl}(F)$", r"\(\operatorname{curl}(F)\)"),
        (r"\( a_1 * b_1 * c \)", r"\(a_1 * b_1 * c\)"),
        ("where $ x^2 $ is", r"\(x^2\)"),
        ("where $ n $ is", r"\(n\)"),
        ("$`a_1`$", r"\(a_1\)"),
        ("**$x$**", r"\(x\)"),
        ("the $n$th", r"\(n\)"),
        (r"2$\times$3", r"\(\times\)"),
        (r"an angle $\alpha $ of", r"\(\alpha\)"),
        ("$P(rain | cloudy)$", r"\(P(rain | cloudy)\)"),
        ("cost=$5, profit=$x$", r"\(x\)"),
        ("H$_2$O", r"\(_2\)"),
        ("of $2x - 1$,", r"\(2x - 1\)"),
        ("$5, and $x$ is", r"\(x\)"),
        (r"$\$5 \times 2$", r"\(\$5 \times 2\)"),
        ("$50% + 1$", r"\(50\% + 1\)"),
        ("$a<b$", r"\(a<b\)"),
        (r"$\color{red}{x}$", r"\(\color{red}{x}\)"),
        ("| a |\n|---|\n| $P(A | B)$ |", r"\(P(A | B)\)"),
    ],
)
def test_a_formula_is_typeset_whole(text, expected):
    assert formulas(markdown(text)) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        "$5 and $6",
        "from $5-$10, or $1,200.50/$2",
        "US$5 or CA$6",
        "5$ here and 6$ there",
        "$5 here and 6$ there",
        "5 $ + 6 $ = 11 $",
        "$ 5 and $ 6",
        "Price ($) and cost ($)",
        "in ($/kg) or ($/lb)",
        "$HOME/$USER and $PATH:$HOME",
        "df$price+df$tax",
        "see http://a.test/?$top=1&$skip=2",
        "rated $$ and the other $$$",
        "Luigi: $$\nMario: $$",
        "$5\nand 6$",
        "$$ is moderate\n$$$ is dear",
    ],
)
def test_money_and_variables_are_left_as_they_are(text):
    page = markdown(text)
    assert not formulas(page)
    assert Inert(page).text.strip() == text


@pytest.mark.parametrize(
    "text",
    [
        "`$x$` and ``a ` $y$``",
        "```sh\necho $$ \\[a\\]\n```\n```\n$$\n```",
        "~~~\n$x$\n~~~",
        "- a\n  ````\n  ```\n  $x$\n  ````",
        "a\n\n    $x$ | `a|b`",
    ],
)
def test_code_holds_no_formula(text):
    page = markdown(text)
    assert not formulas(page)
    assert Inert(page).text.count("$") == text.count("$")


def test_an_address_is_shown_as_it_was_written():
    assert Inert(markdown("<http://a.test/%020%03>")).text.strip() == "http://a.test/%020%03"


def test_escaped_brackets_are_text():
    assert Inert(markdown(r"See \[1\] \[citation needed\], \$5")).text.strip() == "See [1] [citation needed], $5"


@pytest.mark.parametrize("opening", ["$$", "$$x =", r"\[", r"\begin{align}"])
def test_a_formula_that_is_still_arriving_keeps_its_signs(opening):
    assert f"{opening}\na\n- b\n=" in Inert(markdown(f"So:\n{opening}\na\n- b\n=")).text


@pytest.mark.parametrize(
    "tex",
    [
        r"\href{x}{y}",
        r"\style{color:red}{y}",
        r"\bbox[background:image-set('a')]{y}",
        r"\color{red;background:image-set('a')}{y}",
        r"\fcolorbox{red}{a;b}{y}",
        r"\cancel[mathcolor=a]{y}",
        r"\newcommand{\a}{b}",
        r"\hr\label{}ef{x}{y}\require{html}",
    ],
)
def test_tex_that_could_load_or_style_is_shown_as_source(tex):
    for text in (f"${tex}$", f"```math\n{tex}\n```"):
        assert not formulas(markdown(text))
        assert tex in Inert(markdown(text)).text


def test_a_cell_keeps_its_pipes_and_line_breaks():
    page = markdown("| a | b |\n|---|---|\n| `x|y` | one<br>two |")
    assert ">x|y</code>" in page
    assert "one<br>\ntwo" in page


def test_a_table_of_thousands_of_rows_is_a_table():
    rows = "".join(f"|{number}|a|b|c|d|e|\n" for number in range(6000))
    assert markdown(f"|n|a|b|c|d|e|\n|-|-|-|-|-|-|\n{rows}").count("<tr") == 6001


def test_code_is_coloured_and_no_language_changes_it():
    assert re.search(r'color:#\w+">def<', markdown("```Python title=a.py\ndef f(): pass\n```"))
    assert "color:#" not in markdown("```unheard-of\ndef f(): pass\n```")
    code = '\n$ if (a < b) { return "<i>" } # 1\r\n\t/* é'
    for language in LANGUAGES.split():
        assert Inert(highlight(code, language)).text == code
    assert Inert(highlight(code * 500, "python")).text == code * 500


SYNTAX = [*"<>\"'`$[]()!|-*\n \\&#\x02", "```", "```py\n", "](", "javascript:a", "http://a", "img", "&#x3c;", "&#2;"]
SYNTAX += ["$$", r"\[", r"\]", r"\(", r"\)", "x^2", "0", "&#3;", "<br>", r"\begin{align}", r"\end{align}"]


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(st.lists(st.sampled_from(SYNTAX), max_size=40).map("".join))
def test_any_markdown_is_inert_and_is_split_without_loss(text):
    assert not re.search("[\x01-\x03]", Inert(markdown(text)).text)
    settled, rest, continues_block = split_settled(text)
    original = text.replace("\x02", "\ufffd")
    assert original.startswith(settled)
    assert rest.endswith(original[len(settled) :])
    assert continues_block or settled + rest == original


HARD_PIECES = ["word ", "- a\n", "*a", "[", "$a", "$a$ ", "> ", "\\[", "$$\n", "`` `", "\\begin{align}", "```py\n1 "]


@pytest.mark.parametrize(
    "piece", [*HARD_PIECES, "|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 300 + "\n"], ids=range(13)
)
def test_a_long_answer_has_a_bounded_card(piece):
    page = markdown(piece * (3_000_000 // len(piece)))
    assert len(page) < 1_500_000
    assert "more characters" in page


def streamed(text, step):
    """The HTML of each block, once the text has arrived in pieces of this size."""
    view, pieces = StreamingText(as_markdown=True), []
    for start in range(0, len(text), step):
        pieces.append(text[start : start + step])
        view.draw(pieces)
    blocks = [block.value for block in view.root.children[-1].children]
    close(view.root)
    return blocks


@pytest.mark.parametrize("step", [97, 701])
def test_a_streamed_answer_shows_what_the_finished_one_does(step):
    parts = [
        "| n | square |\n|---|---|\n" + "\n".join(f"| {n} | $n^2 = {n * n}$ |" for n in range(200)),
        "$$\n" + "\n\n".join(f"- x_{n}" for n in range(300)) + "\n$$",
        "```python\n" + "\n".join(f"x{n} = {n}  # - $a$" for n in range(250)) + "\n```",
        "\n".join(f"{n}. Item \\(a_{n}\\)\n   - part" for n in range(1, 150)),
        "It costs $5, and $a - b$ is less. " * 150,
    ]
    text = "\n\n".join(parts)
    blocks, whole = streamed(text, step), str(markdown(text))
    assert len(blocks) > 6
    joined = "".join(re.sub("<thead>.*</thead>", "", block, flags=re.DOTALL) for block in blocks)
    assert formulas(joined) == formulas(whole)
    assert ["n", "square", *Inert(joined.replace("</pre>", " ")).text.split()] == Inert(whole).text.split()
    for tag in ("<td", "<li", "color:#"):
        assert joined.count(tag) == whole.count(tag)
