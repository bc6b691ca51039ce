"""Python functions as tools: what the model is told of them, and checking what it sends."""

import dis
import inspect
import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial, update_wrapper
from types import CodeType, NoneType, SimpleNamespace
from typing import Annotated, Any, Generic, NamedTuple, ParamSpec, TypeVar, get_type_hints, overload

from nbfallback.errors import ToolError, UsageError
from nbfallback.messages import Json, ToolSpec
from nbfallback.providers import keys
from nbfallback.store.records import Effect, digest
from nbfallback.text import clip, well_formed
from nbfallback.tools import (
    KEY_PARAMETER,
    Tool,
    canonical,
    complaints,
    require_effect,
    require_object_schema,
    require_valid_name,
)
from nbfallback.tools.docstrings import read_docstring
from nbfallback.tools.schemas import joined, normalise, schema_of, texts_in
from nbfallback.values import describe_exception, encode_result

P = ParamSpec("P")
R = TypeVar("R")


class FunctionTool(Tool, Generic[P, R]):
    """A tool whose schema comes from a function's signature and docstring. Calling it calls the function."""

    def __init__(
        self,
        function: Callable[P, R],
        effect: Effect,
        approval: bool = False,
        name: str | None = None,
        description: str | None = None,
    ) -> None:
        require_effect(effect)
        if wrapped := _tool_within(function):
            if isinstance(wrapped, FunctionTool):  # A partial of a renamed tool keeps that name.
                name, description = name or wrapped.given[0], description or wrapped.given[1]
            approval = approval or wrapped.approval  # Wrapping a tool must not drop its approval.
            function = wrapped.function if isinstance(function, Tool) else function
        self.given: tuple[str | None, str | None] = name, description
        """The name and the description that stand in for the function's own."""
        described = _without_partial(function)
        name = _name_of(described, name)
        update_wrapper(self, described, updated=())
        self._parameters = _parameters_of(function, name)
        hidden = (KEY_PARAMETER, *getattr(function, "keywords", ()))
        self._offered = [
            parameter
            for parameter in self._parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and parameter.name not in hidden
        ]
        self._require_callable(name, function)
        docstring = read_docstring(_docstring_of(function), self._parameters)
        self._arguments, schema = _describe(name, self._offered, docstring.parameters)
        super().__init__(ToolSpec(name, description or docstring.description, schema), effect, function, approval)

    def _require_callable(self, name: str, function: Callable[..., Any]) -> None:
        variadic = [each for each in self._parameters.values() if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        if variadic and len(variadic) == len(self._parameters) and not isinstance(function, partial):
            raise UsageError(
                f"The tool {name} takes only *args or **kwargs, so a model can't tell what to give it. Name its "
                "parameters, put functools.wraps in its decorator, or give tool() a schema as parameters=."
            )
        given = [*self._offered, *(each for key, each in self._parameters.items() if key == KEY_PARAMETER)]
        keywords = [each.name for each in given if each.kind is not each.POSITIONAL_ONLY]
        _require_takes(name, function, keywords, positional=len(given) - len(keywords))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self.function(*args, **kwargs)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool[..., R]":
        return self if instance is None else self._with_function(self.function.__get__(instance))

    def _with_function(self, function: Callable[..., R]) -> "FunctionTool[..., R]":
        return FunctionTool(function, self.effect, self.approval, *self.given)

    def __reduce__(self) -> tuple[Any, ...]:
        return FunctionTool, (self.function, self.effect, self.approval, *self.given)

    def latest(self) -> Tool:
        """A tool is often mended, or given an approval, while its run is paused."""
        mine = inspect.unwrap(self.function)
        if not inspect.isfunction(mine) or mine.__qualname__ != self.name:
            return self
        now = mine.__globals__.get(self.name)
        if not callable(now) or inspect.unwrap(now) is mine or getattr(now, "__name__", None) != self.name:
            return self
        return now if isinstance(now, Tool) else self._with_function(now)

    def check(self, arguments: str) -> Json:
        """The model's arguments as the function's types, with defaults filled in."""
        from pydantic import ValidationError

        try:
            checked = self._arguments.model_validate_json(arguments.strip() or "{}")
        except ValidationError as error:
            raise ToolError(f"Bad arguments for {self.name}: {complaints(error)}") from None
        except Exception as error:  # It comes from one of the user's validators.
            raise ToolError(f"Bad arguments for {self.name}: {describe_exception(error)}") from None
        return {parameter.name: getattr(checked, f"p{at}") for at, parameter in enumerate(self._offered)}

    def call(self, arguments: Json, idempotency_key: str) -> Any:
        keywords = arguments | {KEY_PARAMETER: idempotency_key} if self.takes_key else dict(arguments)
        positional = [
            keywords.pop(name)
            for name, parameter in self._parameters.items()
            if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        return self.function(*positional, **keywords)

    def fingerprint(self, checked: Json, arguments: str) -> str:
        """Defaults stay out of it, since a default can be a clock, or be added later."""
        asked = json.loads(arguments.strip() or "{}")
        for name in list(asked):
            if type(checked[name]) in (str, int, float, bool, NoneType):
                asked[name], default = checked[name], self._parameters[name].default
                if isinstance(default, str | int | float) and asked[name] == default:
                    del asked[name]
        return digest(self.name, canonical(asked))

    def bindings(self) -> dict[str, str]:
        """A `partial`'s plain arguments, and the strings and paths that the function takes from around it."""
        around = _surroundings(inspect.unwrap(_without_partial(self.function), stop=inspect.ismethod))
        bound = {name: _hidden(value) for name, value in around.items() if isinstance(value, str | os.PathLike)}
        if isinstance(self.function, partial):
            given = inspect.signature(self.function.func).bind_partial(*self.function.args, **self.function.keywords)
            for name, value in (given.arguments | self.function.keywords).items():
                if isinstance(value, str | int | float | os.PathLike):
                    bound[name] = _shown(value)
        # A new key or password does not make a new target.
        return {name: value for name, value in bound.items() if not keys.is_secret_name(name.upper())}


@overload
def tool(
    fn: Callable[P, R],
    *,
    effect: Effect,
    approval: bool = False,
    name: str | None = None,
    description: str | None = None,
) -> FunctionTool[P, R]: ...
@overload
def tool(
    *, effect: Effect, approval: bool = False, name: str | None = None, description: str | None = None
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
@overload
def tool(
    fn: Callable[..., Any], *, effect: Effect, approval: bool = False, name: str, description: str, parameters: Json
) -> Tool: ...
def tool(
    fn: Any = None,
    *,
    effect: Any = None,
    approval: bool = False,
    name: str | None = None,
    description: str | None = None,
    parameters: Json | None = None,
) -> Any:
    """Make a function a tool. Its signature and docstring tell the model how to call it.

    Args:
        fn: A function, sync or async. Leave it out to use `tool` as a decorator.
        effect: `read` changes nothing outside the kernel, and runs again to see whether its data changed.
            `idempotent` is safe to repeat after a crash. `write` is never repeated without asking.
        approval: Pause before each call until the user approves it.
        name: The tool's name in place of the function's.
        description: What the model is told in place of the docstring.
        parameters: The JSON Schema of the arguments, in place of the signature. They arrive as keywords.
    """
    if effect is None:
        raise UsageError('Say what the tool does: @tool(effect="read"), "idempotent" or "write".')
    if fn is None:
        return partial(
            tool, effect=effect, approval=approval, name=name, description=description, parameters=parameters
        )
    if not callable(fn):
        raise UsageError(f'A tool is a function, not {clip(repr(fn), 40)}. Write the effect as effect="read".')
    if parameters is None:
        return FunctionTool(fn, effect, approval, name, description)
    require_object_schema(parameters)
    spec = ToolSpec(_name_of(fn, name), description or _docstring_of(fn), normalise(parameters))
    made = Tool(spec, effect, fn, approval)
    key = [KEY_PARAMETER] if made.takes_key else []
    for keywords in (parameters.get("required", []), parameters.get("properties") or parameters.get("required", [])):
        _require_takes(spec.name, fn, [*keywords, *key])  # the fewest arguments that fit the schema, and the most
    return made


class Toolbox(NamedTuple):
    by_name: dict[str, Tool]
    undeclared: tuple[str, ...] = ()
    """The tools that were given as plain functions. They count as `write`."""


def make_toolbox(tools: Iterable[Tool | Callable[..., Any]]) -> Toolbox:
    by_name: dict[str, Tool] = {}
    undeclared = []
    listed = [tools] if callable(tools) or isinstance(tools, Tool | str) else tools
    # A list within the list is a set of tools, such as `sql_tools` gives.
    for given in (each for item in listed for each in (item if isinstance(item, list) else [item])):
        if not (isinstance(given, Tool) or callable(given)):
            raise UsageError(f"A tool is a function, not the {type(given).__name__} {clip(repr(given), 40)}.")
        declared = _without_partial(given)
        effect = declared.effect if isinstance(declared, Tool) else None
        made = given if isinstance(given, Tool) else FunctionTool(given, effect or "write")
        if isinstance(made, FunctionTool) and next(iter(made.spec.parameters["properties"]), None) in ("self", "cls"):
            raise UsageError(f"The tool {made.name} is a method with no object. Take it from one: obj.{made.name}.")
        if made.name in by_name:
            raise UsageError(f"Two tools are named {made.name!r}. Rename one, or list it once.")
        by_name[made.name] = made
        if effect is None:
            undeclared.append(made.name)
    return Toolbox(by_name, tuple(undeclared))


def _without_partial(function: Any) -> Any:
    return function.func if isinstance(function, partial) else function


def _tool_within(function: Any) -> Tool | None:
    """The tool that a partial or a decorator wraps."""
    while function is not None and not isinstance(function, Tool):
        function = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
    return function


def _name_of(function: Callable[..., Any], given: str | None) -> str:
    name: str = given or getattr(function, "__name__", type(function).__name__)
    require_valid_name(name)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"The tool {name} is a generator, whose work would be left undone. Return a list.")
    return name


def _docstring_of(function: Callable[..., Any]) -> str:
    """With a partial's own, that of an object's `__call__`, and any text in the return type."""
    inner = _without_partial(function)
    call = type(inner).__call__
    is_object = inspect.isfunction(call) and not isinstance(inner, type) and not hasattr(inner, "__wrapped__")
    own = vars(function).get("__doc__") if isinstance(function, partial) else None
    of_call = call.__doc__ if is_object else None
    texts = [inspect.cleandoc(own or ""), inspect.getdoc(inner), inspect.cleandoc(of_call or "")]
    returned = texts_in(getattr(call if is_object else inner, "__annotations__", {}).get("return"))
    return well_formed(joined([*texts, *(f"It returns: {text}" for text in returned)]))


def _require_takes(name: str, function: Callable[..., Any], keywords: list[str], positional: int = 0) -> None:
    """A decorator's wrapper is asked as well as the function that it wraps, since both get the arguments."""
    for follow_wrapped in (True, False):
        try:
            signature = inspect.signature(function, follow_wrapped=follow_wrapped)
        except ValueError:  # It is written in C.
            continue
        try:
            signature.bind(*[None] * positional, **dict.fromkeys(keywords))
        except TypeError as error:
            raise UsageError(
                f"The tool {name} can't be called with what a model would give it ({', '.join(keywords)}): {error}."
            ) from None


def _enclosed(function: Any) -> dict[str, Any]:
    """The variables that a nested function takes from the functions around it."""
    enclosed = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            enclosed[name] = cell.cell_contents
    return enclosed


def _surroundings(function: Any) -> dict[str, Any]:
    """The globals, enclosed variables and attributes of `self` that a function reads and never assigns."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return {}
    plain: Any = function.__func__ if inspect.ismethod(function) else function
    scopes = {
        "LOAD_GLOBAL": plain.__globals__,
        "LOAD_DEREF": _enclosed(plain),
        "LOAD_ATTR": getattr(getattr(function, "__self__", None), "__dict__", {}),
    }
    return {name: scopes[how][name] for how, name in _only_read(plain.__code__) if name in scopes.get(how, ())}


@lru_cache(maxsize=256)
def _only_read(code: CodeType) -> set[tuple[str, str]]:
    uses = {(each.opname, each.argval) for each in dis.get_instructions(code) if isinstance(each.argval, str)}
    assigned = {name for how, name in uses if how.startswith("STORE")}
    return {(how, name) for how, name in uses if name not in assigned}


def _shown(value: Any) -> str:
    """A short word or a path as it is. Anything else could hold a secret."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    is_plain = isinstance(text, str) and re.fullmatch(r"[\w./@ -]{0,60}", text) and not keys.looks_random(text)
    return keys.redact_known(repr(text)) if is_plain or isinstance(text, int | float) else _hidden(value)


def _hidden(value: Any) -> str:
    """A digest that is long enough to notice a change, and too short to confirm a guess at the value."""
    return f"#{digest(encode_result(value))[:4]}"


def _parameters_of(function: Callable[..., Any], name: str) -> dict[str, inspect.Parameter]:
    """With their types evaluated. The return type is left alone, as it may name what only a type checker imports."""
    inner = inspect.unwrap(_without_partial(function))
    inner = inner if inspect.isroutine(inner) else type(inner).__call__
    try:
        parameters = inspect.signature(function).parameters
        written = {key: each.annotation for key, each in parameters.items() if each.annotation is not each.empty}
        local = _enclosed(inner) if inspect.isfunction(inner) else {}
        types = get_type_hints(SimpleNamespace(__annotations__=written), getattr(inner, "__globals__", {}), local, True)
    except Exception as error:
        raise UsageError(
            f"The signature of {name} can't be read: {error}. Use a `def` whose types are defined at the top level."
        ) from None
    return {key: each.replace(annotation=types.get(key, Any)) for key, each in parameters.items()}


def _describe(name: str, parameters: list[inspect.Parameter], descriptions: dict[str, str]) -> tuple[Any, Json]:
    """A pydantic model of the arguments, whose fields are `p0`, `p1` and so on, and its schema."""
    from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, create_model
    from pydantic.fields import FieldInfo

    fields: Json = {}
    for at, parameter in enumerate(parameters):
        kind: Any = parameter.annotation
        options: Json = {"alias": parameter.name}  # pydantic reserves names such as `json` and `_x`.
        if isinstance(parameter.default, FieldInfo):
            kind = Annotated[kind, parameter.default]
        elif isinstance(parameter.default, str | int | float | None):
            options["default"] = parameter.default
        elif parameter.default is not parameter.empty:
            options["default_factory"] = partial(getattr, parameter, "default")
        if descriptions.get(parameter.name):
            kind = Annotated[kind, descriptions[parameter.name]]
        fields[f"p{at}"] = kind, Field(**options)
    try:
        arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        schema = schema_of(TypeAdapter(arguments))
    except PydanticUserError:
        raise UsageError(
            f"A model can't supply the arguments of {name}({', '.join(map(str, parameters))}). Use types that JSON "
            "can hold; the function can reach a DataFrame or a connection through a variable."
        ) from None
    return arguments, schema
