r"""Prompts: templates with `{placeholders}`, and attachments. A template is parsed once, and no code in it is run.

- `{name}`, `{df.shape}`, `{d["k"]}` and `{share:.1%}` insert a value, which is never expanded again.
- `{{name}}` is `{name}` as text. Other braces, as in JSON, LaTeX and code, stay as typed.
- Inside a code fence, only a placeholder that is alone on its line, and defined, is filled.
- In a batch, a column is never sent unfilled by mistake. It is filled in code too, and what may be either is refused.
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from copy import copy
from difflib import get_close_matches
from typing import Any, NamedTuple, Self

from nbfallback.errors import NbfallbackError, UsageError
from nbfallback.messages import LONGEST_PROMPT, Media, Message, Text
from nbfallback.text import as_typed, clip, did_you_mean, well_formed
from nbfallback.values import as_text
from nbfallback.values.attachments import attachment_parts

LONGEST_TEMPLATE = 2_000_000
Note = Callable[[str], None]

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
_F_STRING = re.compile(r"""\b(?:[fF]r?|r[fF])(?:"[^"\n]{0,500}+"|'[^'\n]{0,500}+')""")
_PROSE = re.compile(
    rf"""
      (?<!`)(?P<ticks>`{{1,3}}+)(?!`)(?P<span>[^\n]{{1,500}}?)(?<!`)(?P=ticks)(?!`)  # a code span
    | {_F_STRING.pattern}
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
_BRACED = re.compile(r"\{\{(?P<escaped>[^{}\n]{1,200}+)\}\}|[{｛](?P<inside>[^{}｛｝\n]{1,200}+)[}｝]")
_WITH_UNKNOWN_FORMAT = re.compile(r"([^:|=]++)[:|=][^\s,'\"]*+|(\w++)\s*+\|.*")
MOST_SPELLING_CHECKS = 200
_WAYS_OUT = "To send it as typed, double the braces (or, in a cell, use --raw)."


class _Placeholder(NamedTuple):
    source: str
    root: str
    lookups: tuple[tuple[bool, Any], ...] = ()
    """Whether each is an attribute, and its name or key."""
    format: str | None = None
    may_stay: bool = False
    """It is in a code fence, where a name that is not defined is taken for code."""
    is_code: bool = False
    """A call or a slice: it is refused if it was meant as a placeholder, and is text if not."""
    remark: str = ""
    """If there is one, the text stays as typed. The user may have meant otherwise, and so is told."""


def _ignore(note: str) -> None:
    pass


class Template:
    """A parsed prompt. `columns` are those of a batch, and need not be Python names: `unit price` is one."""

    def __init__(self, source: str, columns: Iterable[str] = ()) -> None:
        if not isinstance(source, str):
            raise UsageError(f"A prompt is a string, not a {type(source).__name__}.")
        if len(source) > LONGEST_TEMPLATE:
            raise UsageError(
                f"The prompt has {len(source):,} characters; the limit is {LONGEST_TEMPLATE:,}. "
                "Put long text in a variable, and insert that."
            )
        self.source = source
        self._columns = frozenset(columns)
        self._spelling_checks = 0
        self.parts = list(self._parse()) if "{" in source or "｛" in source else [source]
        placeholders = [
            part for part in self.parts if isinstance(part, _Placeholder) and not (part.is_code or part.remark)
        ]
        self.names: tuple[str, ...] = tuple(dict.fromkeys(part.root for part in placeholders))
        """The root names that it uses, in order."""

    def render(self, variables: Mapping[str, Any], note: Note = _ignore, media: list[Media] | None = None) -> str:
        """The prompt. `note` hears what the user should know, such as that a table was abridged.

        `media` gets the images and PDFs that the prompt names. They are to be its first attachments.
        """
        pieces, size = [], 0
        media = [] if media is None else media
        for part in self.parts:
            pieces.append(part if isinstance(part, str) else _fill(part, variables, note, media))
            size += len(pieces[-1])
            if size > LONGEST_PROMPT:
                raise UsageError(
                    f"With its values the prompt is over the limit of {LONGEST_PROMPT:,} characters. Send less."
                )
        return "".join(pieces)

    def partial(
        self,
        variables: Mapping[str, Any],
        later: Container[str],
        note: Note = _ignore,
        media: list[Media] | None = None,
    ) -> Self:
        """A copy with all placeholders filled but those whose root is in `later`, to render many times."""
        copied, media = copy(self), [] if media is None else media
        copied.parts = [
            part if isinstance(part, str) or part.root in later else _fill(part, variables, note, media)
            for part in self.parts
        ]
        copied.names = tuple(name for name in self.names if name in later)
        return copied

    def _parse(self) -> Iterator[str | _Placeholder]:
        for text, fenced in _split_fences(self.source):
            at = 0
            for found in (_ALONE if fenced else _PROSE).finditer(text):
                group = "escaped" if found["escaped"] else "inside"
                placeholder = self._placeholder(found[group], fenced) if found[group] else None
                if placeholder:
                    braces = 2 if group == "escaped" else 1
                    yield from self._with_columns(text[at : found.start(group) - braces], fenced)
                    yield placeholder.source if group == "escaped" else placeholder
                    at = found.end()
                elif not fenced:
                    if not (found[group] or found["span"]):
                        self._refuse_columns_in(found[0])
                    yield from (each for each in _remarks(found) if each.root not in self._columns)
            yield from self._with_columns(text[at:], fenced)

    def _with_columns(self, text: str, fenced: bool) -> Iterator[str | _Placeholder]:
        """Text that would stay as typed, were it not for the columns that it names."""
        at = 0
        for f_string in _F_STRING.findall(text) if self._columns else ():
            self._refuse_columns_in(f_string)
        for found in _BRACED.finditer(text) if self._columns else ():
            inside = found["escaped"] or found["inside"]
            column = self._column(inside)
            meant = column.root if column else self._nearest_column(inside)
            if meant is None:
                continue
            yield text[at : found.start()]
            at = found.end()
            is_spaced = inside != inside.strip() and inside not in self._columns
            if found["escaped"] and (fenced or not is_spaced):
                yield f"{{{inside}}}"
            elif column and not found["escaped"] and not (fenced and is_spaced):
                yield column
            else:
                raise UsageError(
                    f"The prompt has {found[0]}, which is not how a column is named. Did you mean {{{meant}}}? "
                    f"To send braces as typed, double them{'' if fenced else ', with no spaces inside'}."
                )
        yield text[at:]

    def _column(self, inside: str) -> _Placeholder | None:
        for spelling in (inside, inside.strip(), as_typed(inside).strip()):
            placeholder = self._placeholder(spelling, fenced=False)
            if placeholder and placeholder.root in self._columns:
                return placeholder
        return None

    def _nearest_column(self, inside: str) -> str | None:
        """For a misspelling such as `{unit prise}` or `{text:s}`. JSON, such as `{text: "..."}`, is none."""
        if formatted := _WITH_UNKNOWN_FORMAT.fullmatch(inside.strip()):
            inside = formatted[1] or formatted[2]
        if re.search(r"""^\s*["']|: """, inside) or self._spelling_checks >= MOST_SPELLING_CHECKS:
            return None
        self._spelling_checks += 1
        spellings = {name.lower(): name for name in sorted(self._columns)}
        near = get_close_matches(inside.strip().lower(), spellings, n=1, cutoff=0.8)
        return spellings[near[0]] if near else None

    def _refuse_columns_in(self, formula: str) -> None:
        for found in _BRACED.finditer(formula) if self._columns else ():
            if found["inside"] and self._column(found["inside"]):
                raise UsageError(
                    f"{found[0]} names a column, but {clip(formula, 60)} looks like a formula or an f-string. "
                    "Move it out to insert the value, or double its braces to send it as typed."
                )

    def _placeholder(self, inside: str, fenced: bool) -> _Placeholder | None:
        source = f"{{{inside}}}"
        if inside in self._columns:
            return _Placeholder(source, inside)
        for name, _, format in (inside.partition(":"), inside.rpartition(":")):
            if name in self._columns and _FORMAT.fullmatch(format):
                return _Placeholder(source, name, format=format)
        if path := _PATH.fullmatch(inside):
            lookups = tuple(_lookup(*groups) for groups in _LOOKUP.findall(path["path"]))
            may_stay = fenced and not (self._columns and self._nearest_column(path["root"]))
            return _Placeholder(source, path["root"], lookups, path["format"], may_stay)
        code = None if fenced else _EXPRESSION.fullmatch(inside)
        return _Placeholder(source, code[1], is_code=True) if code else None


def _lookup(attribute: str, index: str, double_quoted: str, single_quoted: str) -> tuple[bool, Any]:
    if attribute:
        return True, attribute
    return False, int(index) if index else double_quoted or single_quoted


def _remarks(found: re.Match[str]) -> list[_Placeholder]:
    """The names in text that stays as typed. They add no text, but earn a note if they are defined."""
    if found["span"]:
        names = _QUOTED.findall(found["span"]) if _QUOTED.fullmatch(found["span"]) else []
        remark = "`{name}` is in backticks, so it was sent as typed. Remove them to insert the value."
    elif inside := found["inside"] or found["escaped"]:
        names = _QUOTED.findall(f"{{{inside.strip()}}}")
        remark = f"{found[0]} has spaces inside, so it was sent as typed. Write {{name}} to insert the value."
    else:
        names = [name for name in _QUOTED.findall(found[0]) if len(name) > 2]
        remark = "{name} looks like part of a formula or of code, so it was sent as typed. Put a space before it."
    return [_Placeholder("", name, remark=remark.replace("{name}", f"{{{name}}}")) for name in names]


def _split_fences(source: str) -> Iterator[tuple[str, bool]]:
    """Pieces of the source, and whether each is fenced. A fence that is never closed runs to the end."""
    at, opening = 0, ""
    for fence in _FENCE.finditer(source):
        if not opening or (fence[1].startswith(opening) and not fence[2].strip()):
            end = fence.end() if opening else fence.start()
            yield source[at:end], bool(opening)
            at, opening = end, "" if opening else fence[1]
    yield source[at:], bool(opening)


def _fill(placeholder: _Placeholder, variables: Mapping[str, Any], note: Note, media: list[Media]) -> str:
    source, root = placeholder.source, placeholder.root
    if placeholder.remark:
        if root in variables:
            note(placeholder.remark)
        return ""
    if placeholder.is_code:
        if root in variables or root in ("len", "sum", "min", "max", "round", "sorted", "list", "str"):
            raise UsageError(f"{source} is code, and a prompt runs none. Assign it to a variable first. {_WAYS_OUT}")
        return source
    if root not in variables:
        if not placeholder.may_stay:
            hint = did_you_mean(root, (name for name in variables if isinstance(name, str) and name[:1] != "_"))
            raise UsageError(f"The prompt has {source}, but {root!r} is not defined.{hint} {_WAYS_OUT}")
        note(f"{source} in the code block was sent as typed: {root!r} is not defined.")
        return source
    return _insert(placeholder, variables[root], note, media)


def _insert(placeholder: _Placeholder, value: Any, note: Note, media: list[Media]) -> str:
    source = placeholder.source
    try:
        for is_attribute, key in placeholder.lookups:
            value = getattr(value, key) if is_attribute else value[key]
        return format(value, placeholder.format) if placeholder.format else as_text(value, source, note, media)
    except NbfallbackError:
        raise
    except Exception as error:
        hint = ""
        if placeholder.lookups and isinstance(error, AttributeError | KeyError):
            has_keys = not is_attribute and hasattr(value, "keys")
            choices = value.keys() if has_keys else dir(value)
            hint = did_you_mean(str(key), map(str, choices))
        raise UsageError(
            f"{source} can't be inserted: {type(error).__name__}: {clip(str(error), 200)}.{hint}"
        ) from None


def prompt_message(prompt: str, attach: Any = ()) -> Message:
    """The user's turn: a finished prompt, and one attachment or a list of them."""
    if not isinstance(prompt, str):
        raise UsageError(f"A prompt is a string, not a {type(prompt).__name__}.")
    if not prompt or prompt.isspace():
        raise UsageError("The prompt is empty. Write what the model should do.")
    if len(prompt) > LONGEST_PROMPT:
        raise UsageError(f"The prompt has {len(prompt):,} characters; the limit is {LONGEST_PROMPT:,}. Send less.")
    return Message("user", (Text(well_formed(prompt)), *attachment_parts(attach)))
