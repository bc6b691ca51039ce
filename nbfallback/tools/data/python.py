"""The tool `python`. It says what a scratch kernel starts with; the runner gives each run a kernel of its own."""

from collections.abc import Callable, Mapping
from typing import Any

from nbfallback.errors import NbfallbackError, ToolError, UsageError
from nbfallback.messages import Json, ToolSpec
from nbfallback.text import one_line
from nbfallback.tools.data import MEGABYTE, DataTool, Limits, require_extra, require_names
from nbfallback.tools.data.listing import Column, Variable, with_listing
from nbfallback.tools.data.variables import Variables, pickle_into
from nbfallback.values.media import is_instance
from nbfallback.values.tables import as_narwhals, is_table

SECONDS = 60
LONGEST_CODE = 20_000
"""So that a question can always show the whole of it."""

_DESCRIPTION = (
    "Run Python on copies of the variables below. You get what it prints, the value of its last expression, and its "
    "matplotlib figures, and the user sees them too. Import what you need. Variables last from one call to the next, "
    "but a call that raises is undone: it leaves every variable as it was before. The user approves each call, and it "
    "runs again whenever the notebook does, so do not write files, and do not print the time."
)
_PARAMETERS = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "Plain Python, with no magics."}},
    "required": ["code"],
    "additionalProperties": False,
}


def python_tool(**values: Any) -> "PythonTool":
    """A `read` tool with which a model runs Python, once you have approved it. It is not a sandbox.

    Args:
        values: The variables that the code starts with. It gets copies, in a process of the run's own.
    """
    return python_tool_over(values)


def python_tool_over(values: Mapping[str, Any]) -> "PythonTool":
    """Each scratch kernel looks its values up in this mapping as it starts."""
    import psutil

    require_extra("cloudpickle", "matplotlib")
    require_names(values)
    for name, value in values.items():
        try:
            if not is_table(value):  # Trying a large table would take as long as copying it.
                pickle_into(lambda data: None, value)
        except Exception as error:
            raise UsageError(f"{name} can't be copied into a scratch kernel: {error}") from None
    half_of_memory = psutil.virtual_memory().total / 2 / MEGABYTE
    return PythonTool(values, Limits(SECONDS, half_of_memory))


class PythonTool(DataTool):
    def __init__(self, values: Mapping[str, Any], limits: Limits) -> None:
        description = with_listing(_DESCRIPTION, (_describe(name, values[name]) for name in sorted(values)))
        super().__init__(ToolSpec("python", description, _PARAMETERS), "read", _outside_a_run, approval=True)
        self.values, self.limits = values, limits
        self.on_answer: dict[str, Callable[[Variables | NbfallbackError], None]] = {}
        """By a run's line, who gets its variables or the reason why it has none, wherever it is resumed from."""

    def limited(self, *, seconds: float | None = None, megabytes: float | None = None) -> "PythonTool":
        """The same tool, with another limit on each call's time or on the kernel's memory."""
        seconds = self.limits.seconds if seconds is None else seconds
        return PythonTool(self.values, Limits(seconds, self.limits.megabytes if megabytes is None else megabytes))

    def check(self, arguments: str) -> Json:
        checked = super().check(arguments)
        if len(checked["code"]) > LONGEST_CODE:
            raise ToolError(f"The code is over {LONGEST_CODE:,} characters. Split it into several calls.")
        return checked


async def _outside_a_run(code: str) -> None:
    raise UsageError("The python tool runs only in a run of an Agent, which asks for approval first.")


def _describe(name: str, value: Any) -> Variable:
    package = type(value).__module__.partition(".")[0]
    kind = type(value).__name__ if package in ("builtins", "__main__") else f"{package} {type(value).__name__}"
    frame = as_narwhals(value)
    types = []
    if is_instance(value, "pandas", "DataFrame"):
        types = list(value.dtypes.items())
    elif frame is not None:
        # An Enum's type would spell out its values, which are data.
        types = [(label, type(dtype).__name__) for label, dtype in frame.collect_schema().items()]
    columns = [Column(" ".join(str(label).splitlines()), one_line(str(dtype), 80)) for label, dtype in types]
    return Variable(name, kind, columns)
