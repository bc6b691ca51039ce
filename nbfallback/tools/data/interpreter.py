"""The process of a scratch kernel that runs the model's code. See `kernel` for the other end.

Its first message is the variables. After that, a string is code to run, and None asks for the variables back.
"""

import ast
import builtins
import io
import os
import pickle
import sys
import traceback
import warnings
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from nbfallback.messages import Image, Media
from nbfallback.text import clip
from nbfallback.tools.data import repeatable
from nbfallback.tools.data.excerpts import Rows, excerpt
from nbfallback.tools.data.isolation import volunteer_for_oom_killer
from nbfallback.tools.data.variables import pickle_into
from nbfallback.values import Content
from nbfallback.values.media import is_instance, png_of
from nbfallback.values.tables import as_table, is_table
from nbfallback.values.writer import ADDRESS, MORE_LEFT_OUT

LONGEST_OUTPUT = 30_000
MOST_ROWS = 100
MOST_FIGURES = 6
_FILE_NAME = "<code>"


class Output(io.TextIOBase):
    """All that the code prints and displays, up to a limit."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._text = io.StringIO()
        self._media: list[Media] = []

    def write(self, text: str) -> int:
        self._text.write(text[: max(LONGEST_OUTPUT + 1 - self._text.tell(), 0)])
        return len(text)

    def display(self, *values: Any) -> None:
        for value in values:
            if is_table(value):
                self._write_block(_table(value))
            elif is_instance(value, "matplotlib.figure", "Figure"):
                self._add_figure(value)
            elif not _is_drawing(value):
                self._write_block(repr(value))

    def show_open_figures(self) -> None:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            for number in pyplot.get_fignums():
                self._add_figure(pyplot.figure(number))

    def _add_figure(self, figure: Any) -> None:
        if len(self._media) == MOST_FIGURES:
            self._write_block(f"[Only the first {MOST_FIGURES} figures{MORE_LEFT_OUT}")
        elif figure.axes:
            self._media.append(Image("image/png", png_of(figure)))
            self._write_block(f"[image {len(self._media)}, of data {repeatable.figure_digest(figure)}]")
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close(figure)

    def _write_block(self, text: str) -> None:
        starts_line = self._text.getvalue()[-1:] in ("", "\n")
        self.write(f"{text}\n" if starts_line else f"\n{text}\n")

    def take(self, error: str) -> Content:
        text, media = self._text.getvalue(), tuple(self._media)
        self._text, self._media = io.StringIO(), []
        if len(text) > LONGEST_OUTPUT:
            text = f"{text[:LONGEST_OUTPUT]}\n[Only the first {LONGEST_OUTPUT:,} characters{MORE_LEFT_OUT}"
        if error:
            text = f"{error}\nBefore that, it printed:\n{text}" if text else error
        return Content(ADDRESS.sub("", text).strip("\n") or "It ran, and printed nothing.", media)


def _table(value: Any) -> str:
    table = as_table(value, MOST_ROWS + 1)
    head = table.take(range(min(table.rows, MOST_ROWS + 1)))
    titles = [" ".join(map(str, label)) if isinstance(label, tuple) else str(label) for label in head.columns]
    rows = [[str(cell) for cell in row] for row in head.itertuples(index=False)]
    if head.index.names != [None] or list(head.index) != list(range(len(head))):
        labels = [label if head.index.nlevels > 1 else (label,) for label in head.index]
        titles = [*("" if name is None else str(name) for name in head.index.names), *titles]
        rows = [[*map(str, label), *row] for label, row in zip(labels, rows, strict=True)]
    return excerpt(Rows(titles, rows), MOST_ROWS)


def _is_drawing(value: Any) -> bool:
    """What a plotting call returns, such as a list of lines. The figure says more."""
    if is_instance(value, "numpy", "ndarray"):
        value = list(value.flat[:1]) if value.dtype == object else None
    first = value[0] if isinstance(value, list | tuple) and value else value
    return is_instance(first, "matplotlib.artist", "Artist") or hasattr(type(value), "savefig")


class Interpreter:
    def __init__(self, values: dict[str, Any]) -> None:
        self._namespace = {"__name__": "__main__", **values}
        self._output = Output()
        self._prepared: set[str] = set()
        sys.stdout = sys.stderr = self._output
        vars(builtins)["display"] = self._output.display
        # The usual form names a file on this machine.
        warnings.formatwarning = lambda message, category, *_, **__: f"{category.__name__}: {message}\n"
        warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
        repeatable.seed()

    def run(self, code: str) -> tuple[Content, bool]:
        """What it showed, and whether it raised."""
        try:
            self._prepare_libraries(code)
            self._execute(code)
            self._output.show_open_figures()
        except BaseException as error:
            return self._output.take(_describe(error, code)), True
        return self._output.take(""), False

    def _execute(self, code: str) -> None:
        module = ast.parse(code, _FILE_NAME)
        last = module.body[-1] if module.body else None
        if isinstance(last, ast.Expr):
            module.body.pop()
        exec(compile(module, _FILE_NAME, "exec"), self._namespace)
        if isinstance(last, ast.Expr):
            value = eval(compile(ast.Expression(last.value), _FILE_NAME, "eval"), self._namespace)
            if value is not None and not code.rstrip().endswith(";"):
                self._output.display(value)

    def _prepare_libraries(self, code: str) -> None:
        """Each is imported only once it seems to be wanted."""
        for name, prepare in {**repeatable.LIBRARIES, "matplotlib": self._hook_pyplot}.items():
            if name not in self._prepared and (name in sys.modules or name in code) and find_spec(name):
                self._prepared.add(name)
                prepare(import_module(name))

    def _hook_pyplot(self, matplotlib: Any) -> None:
        """As in a notebook, what is drawn after `show` goes on a new figure."""
        vars(import_module("matplotlib.pyplot"))["show"] = lambda *args, **kwargs: self._output.show_open_figures()

    def send_variables(self, send: Any) -> None:
        for name, value in list(self._namespace.items()):
            if name.startswith("__") or isinstance(value, ModuleType):
                continue
            try:
                pickle_into(lambda data: _send_in_pieces(data, send), value)
                send((name, None))
            except Exception as error:
                send((name, f"{type(error).__name__}: {error}"))
        send(None)


def _send_in_pieces(data: Any, send: Any) -> None:
    view = pickle.PickleBuffer(data).raw()
    for start in range(0, len(view), 2**20):
        send(bytes(view[start : start + 2**20]))


def _describe(error: BaseException, code: str) -> str:
    """The error, and the line of this code that led to it. The frames of libraries would name paths and versions."""
    if isinstance(error, SyntaxError) and error.filename == _FILE_NAME:
        number, message = error.lineno, error.msg
    else:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _FILE_NAME]
        number, message = frames[0].lineno if frames else None, str(error)
    text = f"{type(error).__name__}: {clip(message, 2000)}".removesuffix(": ")
    lines = code.split("\n")
    return f"{text}\nAt line {number}: {lines[number - 1].strip()}" if number and number <= len(lines) else text


def main() -> None:
    # The pipes move out of the way, so that nothing which the code prints or reads can disturb them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for standard in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), standard)
    volunteer_for_oom_killer()

    def send(message: Any) -> None:
        pickle.dump(message, replies)
        replies.flush()

    try:
        interpreter = Interpreter(pickle.load(requests))
    except Exception as error:
        send(f"{type(error).__name__}: {error}")
        while requests.read(2**20):  # The sender can't read the reply until it has sent everything.
            pass
        return
    send(None)
    while True:
        if (code := pickle.load(requests)) is None:
            interpreter.send_variables(send)
        else:
            send(interpreter.run(code))


if __name__ == "__main__":
    main()
