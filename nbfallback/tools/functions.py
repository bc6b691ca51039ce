"""Python functions as tools: what the model is told of them, and checking what it sends."""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from types import NoneType, SimpleNamespace
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, get_args, get_type_hints, overload

from nbfallback.errors import ToolError, UsageError
from nbfallback.messages import Json, ToolSpec
from nbfallback.store.records import Effect, digest
from nbfallback.text import did_you_mean, well_formed
from nbfallback.tools.schemas import complaints, normalise
from nbfallback.values import describe_exception

P = ParamSpec("P")
R = TypeVar("R")
KEY_PARAMETER = "idempotency_key"
"""A parameter of this name is hidden from the model, and gets the same string on every try of one call."""
EFFECTS = get_args(Effect)


class Tool(Generic[P, R]):
    """A function with a declared effect. Calling it calls the function."""

    def __init__(self, function: Callable[P, R], effect: Effect, approval: bool = False) -> None:
        if effect not in EFFECTS:
            hint = did_you_mean(str(effect), EFFECTS)
            raise UsageError(f"A tool's effect is 'read', 'idempotent' or 'write', not {effect!r}.{hint}")
        if wrapped := _tool_within(function):  # wrapping a tool must not drop its approval
            approval = approval or wrapped.approval
            function = wrapped.function if wrapped is function else function
        described = function.func if isinstance(function, partial) else function
        update_wrapper(self, described, updated=())
        self.function: Callable[P, R] = function
        self.effect: Effect = effect
        self.approval: bool = approval
        self.name = name_of(described)
        self.is_async = inspect.iscoroutinefunction(function)
        self._parameters = parameters_of(function, self.name)
        self._offered = [
            parameter
            for parameter in self._parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and parameter.name not in (KEY_PARAMETER, *getattr(function, "keywords", ()))
        ]
        self._arguments, self.spec = describe(self.name, inspect.getdoc(described) or "", self._offered)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        return self if instance is None else Tool(self.function.__get__(instance), self.effect, self.approval)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tool, (self.function, self.effect, self.approval)

    def __repr__(self) -> str:
        return f"<{self.effect} tool {self.name}({', '.join(self._parameters)})>"

    def latest(self) -> "Tool[..., Any]":
        """The tool as its notebook or module defines it now. One is often mended, or given an approval, mid-run."""
        mine = inspect.unwrap(self.function)
        if not inspect.isfunction(mine) or mine.__qualname__ != self.name:
            return self
        now = mine.__globals__.get(self.name)
        if not callable(now) or inspect.unwrap(now) is mine or getattr(now, "__name__", None) != self.name:
            return self
        return now if isinstance(now, Tool) else Tool(now, self.effect, self.approval)

    def check(self, arguments: str) -> Json:
        """The model's arguments as the function's types, with defaults filled in."""
        from pydantic import ValidationError

        try:
            checked = self._arguments.model_validate_json(arguments.strip() or "{}")
        except ValidationError as error:
            raise ToolError(f"Bad arguments for {self.name}: {complaints(error)}") from None
        except Exception as error:  # from a validator of the user's
            raise ToolError(f"Bad arguments for {self.name}: {describe_exception(error)}") from None
        return {parameter.name: getattr(checked, f"p{at}") for at, parameter in enumerate(self._offered)}

    def fingerprint(self, arguments: str, checked: Json) -> str:
        """Equal for calls that ask for the same. Defaults stay out, since they can be a clock or be added later."""
        given = json.loads(arguments.strip() or "{}")
        scalars = {name: checked[name] for name in given if type(checked[name]) in (str, int, float, bool, NoneType)}
        defaults = {name: self._parameters[name].default for name in scalars}
        usual = [
            name
            for name, default in defaults.items()
            if isinstance(default, str | int | float) and scalars[name] == default
        ]
        return digest(
            self.name, _canonical({name: value for name, value in (given | scalars).items() if name not in usual})
        )

    def invoke(self, arguments: Json, idempotency_key: str) -> R:
        if KEY_PARAMETER in self._parameters:
            arguments = {**arguments, KEY_PARAMETER: idempotency_key}
        parameters = self._parameters
        positional = [name for name in arguments if parameters[name].kind is inspect.Parameter.POSITIONAL_ONLY]
        keywords = {name: value for name, value in arguments.items() if name not in positional}
        function: Callable[..., R] = self.function
        return function(*(arguments[name] for name in positional), **keywords)


@overload
def tool(fn: Callable[P, R], *, effect: Effect, approval: bool = False) -> Tool[P, R]: ...
@overload
def tool(*, effect: Effect, approval: bool = False) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(fn: Any = None, *, effect: Any = None, approval: bool = False) -> Any:
    """Make a function a tool. Its signature and docstring tell the model how to call it.

    Args:
        fn: A function, sync or async. Leave it out to use `tool` as a decorator.
        effect: `read` changes nothing outside the kernel, and runs again to see whether its data changed.
            `idempotent` is safe to repeat after a crash. `write` is never repeated without asking.
        approval: Pause before each call until the user approves it.
    """
    if effect is None:
        raise UsageError('Say what the tool does: @tool(effect="read"), "idempotent" or "write".')
    return partial(tool, effect=effect, approval=approval) if fn is None else Tool(fn, effect, approval)


Toolbox = dict[str, Tool[..., Any]]


def toolbox(tools: Iterable[Callable[..., Any]]) -> tuple[Toolbox, tuple[str, ...]]:
    """Tools by name, and the names of the plain functions among them, which count as `write`."""
    box: Toolbox = {}
    undeclared = []
    for given in [tools] if callable(tools) or isinstance(tools, str) else tools:
        if not callable(given):
            raise UsageError(f"A tool is a function, not the {type(given).__name__} {given!r:.40}.")
        declared = given.func if isinstance(given, partial) else given
        effect = declared.effect if isinstance(declared, Tool) else None
        made = given if isinstance(given, Tool) else Tool(given, effect or "write")
        if made.name in box:
            raise UsageError(f"Two tools are named {made.name!r}. Rename one, or list it once.")
        box[made.name] = made
        if effect is None:
            undeclared.append(made.name)
    return box, tuple(undeclared)


def _tool_within(function: Any) -> "Tool[..., Any] | None":
    """The tool that a partial or a decorator wraps."""
    while function is not None and not isinstance(function, Tool):
        function = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
    return function


def _canonical(value: Any) -> Any:
    """JSON in one spelling: 1.0 is 1, and a field that is null is one that is left out."""
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def name_of(function: Callable[..., Any]) -> str:
    if not callable(function):
        raise UsageError(f'A tool is a function, not {function!r:.40}. Write the effect as effect="read".')
    name: str = getattr(function, "__name__", type(function).__name__)
    if not re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII):
        raise UsageError(f"Providers refuse a tool named {name!r}. Use `def`, and up to 64 ASCII letters, digits or _.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"The tool {name} is a generator, whose work would be left undone. Return a list.")
    return name


def parameters_of(function: Callable[..., Any], name: str) -> dict[str, inspect.Parameter]:
    """With their types evaluated. The return type is left alone, as it may name what only a type checker imports."""
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    inner = inner if inspect.isroutine(inner) else type(inner).__call__
    try:
        parameters = inspect.signature(function).parameters
        written = {key: each.annotation for key, each in parameters.items() if each.annotation is not each.empty}
        enclosing = (
            zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True) if inspect.isfunction(inner) else ()
        )
        local = {key: cell.cell_contents for key, cell in enclosing if key in str(written)}
        types = get_type_hints(SimpleNamespace(__annotations__=written), getattr(inner, "__globals__", {}), local, True)
    except Exception as error:
        raise UsageError(
            f"The signature of {name} can't be read: {error}. Use a `def` whose types are defined at the top level."
        ) from None
    return {key: each.replace(annotation=types.get(key, Any)) for key, each in parameters.items()}


def describe(name: str, docstring: str, parameters: list[inspect.Parameter]) -> tuple[Any, ToolSpec]:
    """A pydantic model of the arguments, whose fields are `p0`, `p1` and so on, and what the model is told."""
    import docstring_parser
    from pydantic import ConfigDict, Field, PydanticUserError, create_model
    from pydantic.fields import FieldInfo

    parsed = docstring_parser.parse(well_formed(docstring))
    fields: Json = {}
    for at, parameter in enumerate(parameters):
        kind: Any = parameter.annotation
        options: Json = {"alias": parameter.name}  # pydantic reserves names such as `json` and `_x`
        if isinstance(parameter.default, FieldInfo):
            kind = Annotated[kind, parameter.default]
        elif isinstance(parameter.default, str | int | float | None):
            options["default"] = parameter.default
        elif parameter.default is not parameter.empty:
            options["default_factory"] = partial(getattr, parameter, "default")
        for documented in parsed.params:
            if documented.arg_name == parameter.name and documented.description:
                options["description"] = documented.description
        fields[f"p{at}"] = kind, Field(**options)
    try:
        arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        schema = normalise(arguments.model_json_schema())
    except PydanticUserError:
        raise UsageError(
            f"A model can't supply the arguments of {name}({', '.join(map(str, parameters))}). Use types that JSON "
            "can hold; the function can reach a DataFrame or a connection through a variable."
        ) from None
    description = "\n\n".join(filter(None, [parsed.short_description, parsed.long_description]))
    return arguments, ToolSpec(name, description, schema)
