"""Python functions as tools: what the model is told of them, and checking what it sends."""

import inspect
import re
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, get_args, overload

from nbfallback.errors import ToolError, UsageError, did_you_mean
from nbfallback.journal.records import Effect
from nbfallback.messages import Json, ToolSpec, well_formed
from nbfallback.runner.schemas import complaints, normalise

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
        if isinstance(function, Tool):  # declaring another effect must not drop an approval
            approval = approval or function.approval
            function = function.function
        described = function.func if isinstance(function, partial) else function
        update_wrapper(self, described, updated=())
        self.function: Callable[P, R] = function
        self.effect: Effect = effect
        self.approval: bool = approval
        self.name = _name_of(described)
        self.is_async = inspect.iscoroutinefunction(function)
        self._signature = _signature_of(function, self.name)
        self._offered = [
            parameter
            for parameter in self._signature.parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and parameter.name not in (KEY_PARAMETER, *getattr(function, "keywords", ()))
        ]
        self._arguments, self.spec = _describe(self.name, inspect.getdoc(described) or "", self._offered)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        return self if instance is None else Tool(self.function.__get__(instance), self.effect, self.approval)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tool, (self.function, self.effect, self.approval)

    def __repr__(self) -> str:
        return f"<{self.effect} tool {self.name}{self._signature}>"

    def check(self, arguments: str) -> Json:
        """The model's arguments as the function's types, with defaults filled in."""
        from pydantic import ValidationError

        try:
            checked = self._arguments.model_validate_json(arguments.strip() or "{}")
        except ValidationError as error:
            raise ToolError(f"Bad arguments for {self.name}: {complaints(error)}") from None
        return {parameter.name: getattr(checked, f"p{at}") for at, parameter in enumerate(self._offered)}

    def invoke(self, arguments: Json, idempotency_key: str) -> R:
        if KEY_PARAMETER in self._signature.parameters:
            arguments = {**arguments, KEY_PARAMETER: idempotency_key}
        parameters = self._signature.parameters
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
        made = given if isinstance(given, Tool) else Tool(given, "write")
        if made.name in box:
            raise UsageError(f"Two tools are named {made.name!r}. Rename one, or list it once.")
        box[made.name] = made
        if made is not given:
            undeclared.append(made.name)
    return box, tuple(undeclared)


def _name_of(function: Callable[..., Any]) -> str:
    if not callable(function):
        raise UsageError(f'A tool is a function, not {function!r:.40}. Write the effect as effect="read".')
    name: str = getattr(function, "__name__", type(function).__name__)
    if not re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII):
        raise UsageError(f"Providers refuse a tool named {name!r}. Use `def`, and up to 64 ASCII letters, digits or _.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"The tool {name} is a generator, whose work would be left undone. Return a list.")
    return name


def _signature_of(function: Callable[..., Any], name: str) -> inspect.Signature:
    try:
        return inspect.signature(function, eval_str=True)
    except (NameError, ValueError) as error:
        raise UsageError(
            f"The signature of {name} can't be read: {error}. Wrap it in a `def` with plain types."
        ) from None


def _describe(name: str, docstring: str, parameters: list[inspect.Parameter]) -> tuple[Any, ToolSpec]:
    import docstring_parser
    from pydantic import ConfigDict, Field, PydanticUserError, create_model
    from pydantic.fields import FieldInfo

    parsed = docstring_parser.parse(well_formed(docstring))
    fields: Json = {}
    for at, parameter in enumerate(parameters):
        kind: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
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
