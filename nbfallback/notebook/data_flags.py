"""`--data`, `--python` and `--keep`: the tools that they stand for, and the variables that come back."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from nbfallback.errors import NbfallbackError, ToolError, UsageError
from nbfallback.flags import Options, require_variable_name, split_commas
from nbfallback.notebook.outcome import NoRun
from nbfallback.run import Run
from nbfallback.runner.session import current_session
from nbfallback.streams import RunStream
from nbfallback.text import first_few
from nbfallback.tools import Tool
from nbfallback.tools.data import DataTool
from nbfallback.tools.data.listing import data_tools_of
from nbfallback.tools.data.python import PythonTool, python_tool_over
from nbfallback.tools.data.variables import Variables
from nbfallback.values.tables import is_table

_made_by: WeakKeyDictionary[Tool, Options] = WeakKeyDictionary()
"""The flags that each tool was made from."""


class _Named(Mapping[str, Any]):
    """Some of the notebook's variables. A kernel keeps each cell's tools, which must not keep old frames alive."""

    def __init__(self, namespace: Mapping[str, Any], names: list[str]) -> None:
        self._namespace, self._names = namespace, names

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        if name not in self._namespace:
            raise ToolError(f"The notebook no longer has a variable named {name!r}.")
        return self._namespace[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def data_tools(namespace: Mapping[str, Any], options: Options) -> list[Tool]:
    """With --python, a value that is no table goes to the code alone."""
    from nbfallback.tools.data.frames import is_queryable
    from nbfallback.tools.data.sql import sql_tools_over

    tools: list[Tool] = []
    names = options.data or []
    limit = {} if options.code_timeout is None else {"seconds": options.code_timeout}
    if frames := [name for name in names if is_queryable(namespace[name]) or not options.python]:
        queries = sql_tools_over(_Named(namespace, frames))
        tools += queries.limited(**limit) if limit else queries
    if options.python:
        tools.append(python_tool_over(_Named(namespace, names)).limited(**limit))
    _made_by.update(dict.fromkeys(tools, options))
    return tools


def inherit(options: Options, after: Run) -> list[Any]:
    """Give a follow-up its parent's data flags, so that it sees today's variables. Returns the parent's other tools."""
    config = after.config or current_session().recall(after.recorder.store, after.state.header)
    if config is None:
        return []
    others = []
    for name, tool in config.latest().tools.items():
        if earlier := _made_by.get(tool):
            for flag in ("data", "python", "code_timeout"):
                if getattr(options, flag) is None:
                    setattr(options, flag, getattr(earlier, flag))
        elif not isinstance(tool, DataTool):
            others.append(tool.function if name in config.undeclared else tool)
    return others


def read_names(options: Options) -> list[str]:
    """Tidy the names after --data and --keep, and return the models that stood among them."""
    models = []
    for flag in ("data", "keep"):
        if (words := getattr(options, flag)) is not None:
            models += [word for word in words if "/" in word and not re.search(r"\.[a-z]{2,7}$", word)]
            names = list(dict.fromkeys(split_commas(word for word in words if word not in models)))
            if not names:
                raise UsageError(f"--{flag} needs the name of a variable.")
            for name in names:
                require_variable_name(name, f"--{flag}")
            setattr(options, flag, names)
    for name in options.data or ():
        if name == options.out:
            raise UsageError(f"`-o {name}` would replace the data that the cell reads. Give -o another name.")
    if options.out in (options.keep or ()):
        raise UsageError(f"-o and --keep would both set {options.out}. Give one another name.")
    if options.code_timeout is not None and not (options.data or options.python):
        raise UsageError("--code-timeout limits the calls of --data and --python. Add one of them.")
    return models


def keep_instruction(options: Options) -> str:
    if not options.keep:
        return ""
    names = " and ".join(f"`{name}`" for name in options.keep)
    return f"\n\nUse the python tool, and leave the result in {names}."


def unsent_frames(namespace: Mapping[str, Any], body: str, sent: Iterable[str], stream: RunStream) -> list[str]:
    """A note, if the prompt names a DataFrame of which the model gets nothing."""
    listed = data_tools_of(stream.request.proposed.state.request.tools)
    known = {*sent, *(variable.name for variables in listed.values() for variable in variables)}
    words = dict.fromkeys(re.findall(r"\b[^\W\d_]\w+", body))
    names = [word for word in words if word not in known and _is_frame(namespace.get(word))]
    if not names:
        return []
    return [f"The model has not seen {first_few(names)}. To let it query that, add --data {' '.join(names)}"]


def _is_frame(value: Any) -> bool:
    return is_table(value) and type(value).__name__ != "Series"


class _NotKept(NoRun):
    """Stands in for a value until this run has left one, so that the last run's can't be taken for it."""

    def __init__(self, line: str, why: str) -> None:
        super().__init__("unfinished", why)
        self.line = line


class _Keeper:
    """Binds the names of --keep when a run has its answer, which may be long after its cell has ended."""

    def __init__(self, namespace: dict[str, Any], names: list[str], line: str) -> None:
        self._namespace, self._names, self._line = namespace, names, line
        self.problem: str | None = None
        for name in names:
            namespace[name] = _NotKept(line, f"{name} is set when its run has finished.")

    def __call__(self, variables: Variables | NbfallbackError) -> None:
        for name in self._names:
            held = self._namespace.get(name)
            if isinstance(held, _NotKept) and held.line == self._line:  # Otherwise the name has been reused since.
                self._namespace[name] = self._value(name, variables)

    def _value(self, name: str, variables: Variables | NbfallbackError) -> Any:
        try:
            if isinstance(variables, NbfallbackError):
                raise variables
            return variables[name]
        except NbfallbackError as error:
            self.problem = str(error)
            return _NotKept(self._line, self.problem)


@contextmanager
def keeping(namespace: dict[str, Any], options: Options, stream: RunStream, read: Iterable[str] = ()) -> Iterator[None]:
    """Carry out --keep for the run that this block starts. `read` are the other variables that the cell reads."""
    if not options.keep:
        yield
        return
    tool = stream.request.config.tools.get("python")
    if not isinstance(tool, PythonTool):
        raise UsageError("--keep takes a variable from the model's code. Add --python.")
    for name in options.keep:
        if name in tool.values or name in read:
            raise UsageError(
                f"The cell reads {name}, so `--keep {name}` would change it again each time that the cell runs. "
                f"Keep it under another name, such as new_{name}."
            )
    keeper = tool.on_answer[stream.line] = _Keeper(namespace, options.keep, stream.line)
    yield
    if keeper.problem:
        raise UsageError(f"--keep failed. {keeper.problem}")
