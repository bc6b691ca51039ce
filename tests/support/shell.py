"""IPython in this process, for what needs no front end. Import the `shell` fixture."""

import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config


class Shell:
    def __init__(self, ipython):
        self.ipython, self.variables = ipython, ipython.user_ns
        self.inserted = []
        """The cells that a magic asked the front end to add."""
        ipython.set_next_input = lambda text, replace=False: self.inserted.append(text)

    def __getitem__(self, name):
        return self.variables[name]

    def execute(self, code):
        with capture_output() as captured:
            outcome = self.ipython.run_cell(code)
        shown = [output.data for output in captured.outputs]
        self.html = "".join(data.get("text/html", "") for data in shown)
        self.text = captured.stdout + captured.stderr + "".join(data.get("text/plain", "") for data in shown)
        self.result = outcome.result
        return outcome.error_in_exec or outcome.error_before_exec

    def run(self, code):
        """Run a cell, and return all that it showed as text."""
        if error := self.execute(code):
            raise error
        return self.text

    def fail(self, code):
        """Run a cell that must fail in a few lines, and return its error."""
        error = self.execute(code)
        assert error, f"The cell did not fail:\n{self.text}"
        assert "Traceback" not in self.text, self.text
        return error


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    ipython = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    made = Shell(ipython)
    assert made.run("%load_ext nbfallback") == ""
    yield made
    InteractiveShell.clear_instance()
