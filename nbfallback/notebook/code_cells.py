"""`-f code`: the code of an answer goes into a new cell, once.

A kernel can add a cell only as another one ends. An answer that a click has led to keeps its code until then.
"""

import ast
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

from nbfallback.run import Run
from nbfallback.runner.view import RunView

_PYTHON = {"python", "python3", "py", "ipython", "ipython3"}
_NOT_CODE = {"", "text", "txt", "plaintext", "output", "console", "pycon"}


def code_of(answer: str) -> str:
    """Its Python, without the prose, shell commands and sample output. Failing that, its code in another language."""
    blocks = _blocks(answer)
    other_language = next((language for language, _ in blocks if language not in _NOT_CODE), "")
    chosen = python_blocks(answer) or [code for language, code in blocks if language == other_language]
    return "\n\n".join(chosen) or answer.strip()


def python_blocks(answer: str) -> list[str]:
    blocks = _blocks(answer)
    marked = [code for language, code in blocks if language in _PYTHON]
    return marked or [code for language, code in blocks if not language and _is_python(code)]


def _blocks(answer: str) -> list[tuple[str, str]]:
    """The language and the code of each fenced block."""
    from markdown_it import MarkdownIt

    # Without the rule for indented code, a fence counts however far it is indented.
    fences = [token for token in MarkdownIt().disable(["code", "html_block"]).parse(answer) if token.type == "fence"]
    return [((*fence.info.lower().split(), "")[0], fence.content.rstrip()) for fence in fences]


def _is_python(code: str) -> bool:
    """Printed output such as `[1, 2]` parses too, but does nothing."""
    try:
        module = ast.parse(TransformerManager().transform_cell(code))  # type: ignore[no-untyped-call]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    has_statement = any(not isinstance(node, ast.Expr) for node in module.body)
    return has_statement or any(isinstance(node, ast.Call) for node in ast.walk(module))


class CodeCells:
    """The runs whose code has yet to get its cell."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._expected: dict[str, Run] = {}
        """By line. The cell in which one of these finishes adds its code."""
        self._missed: set[str] = set()
        """The lines that finished while no cell was running. Their own cell adds the code when it is run again."""

    def is_due(self, run: RunView) -> bool:
        """A replay adds no cell that has been added before, or each Run All would add it once more."""
        return not run.replayed or run.recorder.line in self._missed

    def expect(self, run: Run) -> None:
        if self.is_due(run):
            self._missed.discard(run.recorder.line)
            self._expected[run.recorder.line] = run

    def before_cell(self) -> None:
        self._missed.update(self._take_finished())

    def after_cell(self) -> None:
        if codes := [code_of(run.text) for run in self._take_finished().values()]:
            self._shell.set_next_input("\n\n".join(codes), replace=False)

    def _take_finished(self) -> dict[str, Run]:
        finished = {line: run for line, run in self._expected.copy().items() if run.status == "done"}
        for line in finished:
            del self._expected[line]
        return finished
