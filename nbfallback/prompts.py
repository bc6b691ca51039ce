r"""Prompts with `{placeholders}`. Pure: a template is parsed once, and no code in it is ever run.

- `{name}`, `{df.shape}`, `{d["k"]}` and `{share:.1%}` insert a value, which is never expanded again.
- `{{name}}` is `{name}` as text. Other braces, as in JSON, LaTeX and code, stay as typed.
- Inside a code fence, only a placeholder that is alone on its line, and defined, is filled.
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from copy import copy
from typing import Any, NamedTuple, Self

from nbfallback.errors import NbfallbackError, UsageError
from nbfallback.runner.insertion import LONGEST, as_text
from nbfallback.text import did_you_mean

LONGEST_TEMPLATE = 2_000_000

# Every repeat that can fail is bounded, so that time is linear in the template's length.
_NAME = r"[^\W\d]\w{0,199}"
_LOOKUP = re.compile(rf"""\.({_NAME})|\[(?:(-?\d{{1,18}})|"([^"\n]{{0,200}})"|'([^'\n]{{0,200}})')\]""")
# Formats for numbers, alignment and dates. Bare digits are left out, since `{x:1}` is more likely JavaScript.
_FORMAT = re.compile(
    r"(?:[^{}]?[<>^])?[+]?\d{0,3}[,_]?(?:\.\d{1,3})?[dfeEgG%]|(?:[^{}]?[<>^]\d{1,3})?\.\d{1,3}|[^{}]?[<>^]\d{1,3}|[,_]"
    r"|%-?[A-Za-z][^{}]{0,60}"
)
_PATH = re.compile(rf"(?P<root>{_NAME})(?P<path>(?:{_LOOKUP.pattern})*+)(?::(?P<format>{_FORMAT.pattern}))?")
_EXPRESSION = re.compile(rf"({_NAME})(?:\.{_NAME})*+(?:[(\[].*|![rsa])")
_QUOTED = re.compile(rf"\{{({_NAME})\}}")
_GROUP = r"\{(?:[^{}\n]|\{[^{}\n]{0,200}+\}){0,200}+\}"
_PROSE = re.compile(
    rf"""
      (?<!`)(?P<ticks>`{{1,3}}+)(?!`)(?P<span>[^\n]{{1,500}}?)(?<!`)(?P=ticks)(?!`)  # a code span
    | \b(?:[fF]r?|r[fF])(?:"[^"\n]{{0,500}}+"|'[^'\n]{{0,500}}+')                    # an f-string
    | \$\$[^$]{{1,2000}}+\$\$ | \$(?![\s{{\d)/,.])[^$\n]{{1,300}}+(?<!\s)\$(?![\w{{])    # formulas
    | \\\((?:[^\\]|\\[^()]){{1,500}}+\\\) | \\\[(?:[^\\]|\\[^\[\]]){{1,2000}}+\\\]
    | (?:\\(?![nt]\{{)[A-Za-z]++\*?(?:\[[^\]\n]{{0,50}}+\])?[_^]?|\^|\b[A-Za-z]_)
      {_GROUP}(?:[_^]?{_GROUP})*+                                                    # LaTeX arguments
    | \{{\{{(?P<escaped>[^{{}}\n]{{1,500}}+)\}}\}}
    | \{{(?P<inside>[^{{}}\n]{{1,500}}+)\}}
    """,
    re.VERBOSE,
)
_FENCE = re.compile(r"^[ \t]*+(`{3,}+(?=[^`\n]*+$)|~{3,}+)(.*)$", re.MULTILINE)
_ALONE = re.compile(r"^[ \t]*+(?:\{\{(?P<escaped>[^{}\n]++)\}\}|\{(?P<inside>[^{}\n]++)\})(?=[ \t\r]*+$)", re.MULTILINE)
_WAYS_OUT = "To send it as typed, double the braces (or, in a cell, use --raw)."


class _Placeholder(NamedTuple):
    source: str
    root: str
    lookups: tuple[tuple[bool, Any], ...] = ()
    """Whether each is an attribute, and its name or key."""
    format: str | None = None
    fenced: bool = False
    is_code: bool = False
    """A call or a slice: it is refused if it was meant as a placeholder, and is text if not."""
    quoted: bool = False
    """It is in a code span or a formula, so it stays, but the user may have meant otherwise."""


def _ignore(note: str) -> None:
    pass


class Template:
    """A parsed prompt. `names` are further placeholders that are no Python names, such as the column `unit price`."""

    def __init__(self, source: str, names: Iterable[str] = ()) -> None:
        if not isinstance(source, str):
            raise UsageError(f"A prompt is a string, not a {type(source).__name__}.")
        if len(source) > LONGEST_TEMPLATE:
            raise UsageError(
                f"The prompt has {len(source):,} characters; the limit is {LONGEST_TEMPLATE:,}. "
                "Put long text in a variable, and insert that."
            )
        self.source = source
        self._known = frozenset(names)
        self._parts = list(self._parse()) if "{" in source else [source]
        placeholders = [
            part for part in self._parts if isinstance(part, _Placeholder) and not (part.is_code or part.quoted)
        ]
        self.names: tuple[str, ...] = tuple(dict.fromkeys(part.root for part in placeholders))
        """The root names that it uses, in order."""

    def render(self, variables: Mapping[str, Any], note: Callable[[str], None] = _ignore) -> str:
        """The prompt. `note` hears what the user should know, such as that a table was abridged."""
        pieces, size = [], 0
        for part in self._parts:
            pieces.append(part if isinstance(part, str) else _fill(part, variables, note))
            size += len(pieces[-1])
            if size > LONGEST:
                raise UsageError(f"With its values the prompt is over the limit of {LONGEST:,} characters. Send less.")
        return "".join(pieces)

    def partial(
        self, variables: Mapping[str, Any], later: Container[str], note: Callable[[str], None] = _ignore
    ) -> Self:
        """A copy with all placeholders filled but those whose root is in `later`, to render many times."""
        copied = copy(self)
        copied._parts = [
            part if isinstance(part, str) or part.root in later else _fill(part, variables, note)
            for part in self._parts
        ]
        copied.names = tuple(name for name in self.names if name in later)
        return copied

    def _parse(self) -> Iterator[str | _Placeholder]:
        for text, fenced in _split_fences(self.source):
            at = 0
            for found in (_ALONE if fenced else _PROSE).finditer(text):
                group = "escaped" if found["escaped"] else "inside"
                placeholder = found[group] and self._placeholder(found[group], fenced)
                if placeholder:
                    yield text[at : found.start(group) - (2 if group == "escaped" else 1)]
                    yield placeholder.source if group == "escaped" else placeholder
                    at = found.end()
                elif not fenced and found["span"] and (quoted := _QUOTED.fullmatch(found["span"])):
                    yield from (text[at : found.start()], _Placeholder(found[0], quoted[1], quoted=True))
                    at = found.end()
                elif not (fenced or found[group] or found["span"]):  # a formula or an f-string
                    names = [name for name in _QUOTED.findall(found[0]) if len(name) > 2]
                    yield from (_Placeholder("", name, quoted=True) for name in names)
            yield text[at:]

    def _placeholder(self, inside: str, fenced: bool) -> _Placeholder | None:
        source = f"{{{inside}}}"
        if inside in self._known:
            return _Placeholder(source, inside, fenced=fenced)
        for name, _, format in (inside.partition(":"), inside.rpartition(":")):
            if name in self._known and _FORMAT.fullmatch(format):
                return _Placeholder(source, name, format=format, fenced=fenced)
        if path := _PATH.fullmatch(inside):
            lookups = tuple(
                (bool(name), name or (int(index) if index else double or single))
                for name, index, double, single in _LOOKUP.findall(path["path"])
            )
            return _Placeholder(source, path["root"], lookups, path["format"], fenced)
        code = None if fenced else _EXPRESSION.fullmatch(inside)
        return _Placeholder(source, code[1], is_code=True) if code else None


def _split_fences(source: str) -> Iterator[tuple[str, bool]]:
    """Stretches of the source, and whether each is fenced. A fence that is never closed runs to the end."""
    at, opening = 0, ""
    for fence in _FENCE.finditer(source):
        if not opening or (fence[1].startswith(opening) and not fence[2].strip()):
            end = fence.end() if opening else fence.start()
            yield source[at:end], bool(opening)
            at, opening = end, "" if opening else fence[1]
    yield source[at:], bool(opening)


def _fill(placeholder: _Placeholder, variables: Mapping[str, Any], note: Callable[[str], None]) -> str:
    source, root = placeholder.source, placeholder.root
    if placeholder.quoted:
        if root in variables and source:
            note(f"{source} is in backticks, so it was sent as typed. Remove them to insert the value.")
        elif root in variables:
            note(f"{{{root}}} looks like part of a formula or of code, so it was sent as typed. Put a space before it.")
        return source
    if placeholder.is_code:
        if root in variables or root in ("len", "sum", "min", "max", "round", "sorted", "list", "str"):
            raise UsageError(f"{source} is code, and a prompt runs none. Assign it to a variable first. {_WAYS_OUT}")
        return source
    if root not in variables:
        if not placeholder.fenced:
            hint = did_you_mean(root, (name for name in variables if isinstance(name, str) and name[:1] != "_"))
            raise UsageError(f"The prompt has {source}, but {root!r} is not defined.{hint} {_WAYS_OUT}")
        note(f"{source} in the code block was sent as typed: {root!r} is not defined.")
        return source
    value = variables[root]
    try:
        for is_attribute, key in placeholder.lookups:
            value = getattr(value, key) if is_attribute else value[key]
        return format(value, placeholder.format) if placeholder.format else as_text(value, source, note)
    except NbfallbackError:
        raise
    except Exception as error:
        hint = ""
        if placeholder.lookups and isinstance(error, AttributeError | KeyError):
            choices = dir(value) if is_attribute else value.keys() if hasattr(value, "keys") else ()
            hint = did_you_mean(str(key), map(str, choices))
        raise UsageError(f"{source} can't be inserted: {type(error).__name__}: {error!s:.200}.{hint}") from None
