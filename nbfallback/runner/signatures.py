"""Reading a function: its name, its parameters' types, and the schema that the model is given."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

from nbfallback.errors import UsageError
from nbfallback.messages import Json, ToolSpec, well_formed
from nbfallback.runner.schemas import normalise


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
