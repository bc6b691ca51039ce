"""Whatever is typed after a magic, it works or fails in a few lines."""

import random

import pytest

from nbfallback import NbfallbackError
from nbfallback.notebook.arguments import CELL_PARSER
from tests.support.shell import shell  # noqa: F401

FLAGS = [flag for flag in CELL_PARSER.spellings if flag not in ("--background", "--api-base")]
WORDS = [
    *["sim/ok", "sim/echo,sim/ok", "sim/", "sim/401", "df", "df.n", "f", "f:read", "f:", "a", "Label", "text", "runs"],
    *[
        "0",
        "1",
        "-1",
        "1e999",
        "nan",
        "9" * 30,
        "=",
        ",",
        ":",
        "--",
        "-",
        "'",
        '""',
        "\\",
        "{",
        "$x",
        "猫",
        "a.b.",
        "\0",
    ],
]


@pytest.mark.parametrize(
    ("opening", "flags"),
    [
        ("%%agent sim/ok", FLAGS),
        ("%agent resume", ["--approve", "--result", "--deny", "--max-steps"]),
        ("%agent alias", ["--remove"]),
        ("%journal runs", ["--status", "--model", "--search", "--limit"]),
    ],
)
def test_any_line(shell, opening, flags, thorough):  # noqa: F811
    shell.run("import dataclasses, pandas\ndf = pandas.DataFrame({'n': [1]})\ndef f(n: int): ...")
    shell.run("Label = dataclasses.make_dataclass('Label', [('n', int)])\n%config AgentMagics.retries = 0")
    shell.run("%%agent sim/ok -o a\nHi")
    dice = random.Random(opening)
    for _ in range(5000 if thorough else 200):
        words = [opening]
        for _ in range(dice.randint(0, 3)):
            words += [dice.choice(pool) for pool in (flags, WORDS) if dice.random() < 0.9]
        cell = " ".join(words)
        if opening.startswith("%%"):
            cell += "\nHi"
        error = shell.execute(cell)
        assert isinstance(error, NbfallbackError | None), cell
