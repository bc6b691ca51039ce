"""Tools with which a model works on the notebook's data: `sql` and `plot` in DuckDB, and `python` in a scratch kernel.

- None of them can change one of the user's variables.
- Equal data gives equal text, because each call is run again on a replay and compared. Pixels are not compared, so
  the text of a figure holds a digest of what it shows.
- The model's code runs in another process, which can be killed when it passes a limit.
"""

import json
import keyword
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from nbfallback.errors import ToolError, UsageError, require_number
from nbfallback.messages import Json
from nbfallback.store.records import ResultEntry
from nbfallback.text import well_formed
from nbfallback.tools import Tool, canonical

MEGABYTE = 2**20
_STOPPED = "It was stopped at its limit of"


@dataclass(frozen=True)
class Limits:
    seconds: float
    megabytes: float

    def __post_init__(self) -> None:
        require_number("seconds", self.seconds, 0.01)
        require_number("megabytes", self.megabytes, 16)

    def out_of_time(self) -> ToolError:
        return ToolError(f"{_STOPPED} {self.seconds:g} seconds. Do less work.")

    def out_of_memory(self) -> ToolError:
        return ToolError(f"{_STOPPED} {self.megabytes:,.0f} MB of memory. Do less work.")


class DataTool(Tool):
    compares_media = False

    def check(self, arguments: str) -> Json:
        """Models often give null for what they mean to leave out."""
        with suppress(ValueError, RecursionError):  # The usual check says what is wrong.
            arguments = json.dumps(canonical(json.loads(arguments)))
        return {name: well_formed(text) for name, text in super().check(arguments).items()}

    def ran_into_limit(self, result: ResultEntry) -> bool:
        return result.outcome == "error" and result.content.startswith(f"ToolError: {_STOPPED}")


def require_extra(*packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise UsageError(f'Working on data needs {" and ".join(missing)}. Run: pip install "nbfallback[data]"')


def require_names(values: Mapping[str, Any]) -> None:
    for name in values:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(f"{name!r} can't be the name of a variable. Use letters, digits and _.")
