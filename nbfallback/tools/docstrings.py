"""A docstring, divided between a tool and its parameters so that no word of it is lost."""

import re
from collections.abc import Mapping
from inspect import Parameter
from typing import Any, NamedTuple

_TYPE_ALONE = re.compile(r"[\w.]+(?:\[.*\])?(?:(?:\s*[,|]\s*| or | of )[\w.]+(?:\[.*\])?)*")
_EMPTY_HEADING = re.compile(
    r"""^(?:Args|Arguments|Parameters|Params|Attributes)
    (?: :[ \t]*(?:\n+(?=\S)|\s*\Z) | [ \t]*\n-{3,}[ \t]*(?:\n{2,}|\s*\Z) )""",
    re.MULTILINE | re.VERBOSE,
)


class Docstring(NamedTuple):
    description: str
    parameters: dict[str, str]


def read_docstring(text: str, signature: Mapping[str, Parameter]) -> Docstring:
    """A type or a default that the signature gives too is not said twice."""
    import docstring_parser

    try:
        parsed = docstring_parser.parse(text)
    except (docstring_parser.ParseError, IndexError):
        return Docstring(text, {})
    rest, parameters = text, dict[str, str]()
    for entry in parsed.params:
        parameter = signature.get(entry.arg_name)
        if parameter is None:
            continue
        said, kind = entry.description or "", (entry.type_name or "").strip()
        if kind and not (parameter.annotation is not Any and _TYPE_ALONE.fullmatch(kind)):
            said = f"({kind}) {said}".rstrip()  # such as `{'mean', 'sum'}`
        parameters[entry.arg_name] = "\n".join(filter(None, [parameters.get(entry.arg_name), said]))
        rest = _without_entry(rest, entry.arg_name, taken=f"{kind} {said} {parameter.default!r} optional default")
    rest = re.sub(r"\n{3,}", "\n\n", _EMPTY_HEADING.sub("", rest)).strip() if parameters else rest
    opening = "\n\n".join(filter(None, [parsed.short_description, parsed.long_description]))
    # Run ids depend on the parser's spacing of the opening, so that is used wherever it is the whole of the rest.
    return Docstring(opening if opening.split() == rest.split() else rest, parameters)


def _without_entry(text: str, name: str, taken: str) -> str:
    """Remove a parameter's lines, in Google's, NumPy's or Sphinx's style, if `taken` holds all that they say."""
    name = re.escape(name)
    start = rf"[:@]\w+ (?:[^:\n]+ )?{name}:|{name}(?:[ \t]*\(.*?\))?[ \t]*(?::|$)"
    entries = re.compile(rf"^([ \t]*)(?:{start})(?P<said>.*(?:\n+\1[ \t]+.*)*)\n?", re.MULTILINE)
    known = _words(taken)
    return entries.sub(lambda entry: "" if _words(entry["said"]) <= known else entry[0], text)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))
