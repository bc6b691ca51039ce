r"""Prompts: templates with `{placeholders}`, and attachments. A template is parsed once, and no code in it is run.

- `{name}`, `{df.shape}`, `{d["k"]}` and `{share:.1%}` insert a value, which is never expanded again.
- `{{name}}` is `{name}` as text. Other braces, as in JSON, LaTeX and code, stay as typed.
- Inside a code fence, only a placeholder that is alone on its line, and defined, is filled.
"""

import io
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple, Self

from nbfallback.errors import NbfallbackError, UsageError
from nbfallback.messages import LONGEST_PROMPT, Image, Message, Text
from nbfallback.text import clip, did_you_mean, nearest_file, well_formed
from nbfallback.values import as_text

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
        self.parts = list(self._parse()) if "{" in source else [source]
        placeholders = [
            part for part in self.parts if isinstance(part, _Placeholder) and not (part.is_code or part.quoted)
        ]
        self.names: tuple[str, ...] = tuple(dict.fromkeys(part.root for part in placeholders))
        """The root names that it uses, in order."""

    def render(self, variables: Mapping[str, Any], note: Callable[[str], None] = _ignore) -> str:
        """The prompt. `note` hears what the user should know, such as that a table was abridged."""
        pieces, size = [], 0
        for part in self.parts:
            pieces.append(part if isinstance(part, str) else _fill(part, variables, note))
            size += len(pieces[-1])
            if size > LONGEST_PROMPT:
                raise UsageError(
                    f"With its values the prompt is over the limit of {LONGEST_PROMPT:,} characters. Send less."
                )
        return "".join(pieces)

    def partial(
        self, variables: Mapping[str, Any], later: Container[str], note: Callable[[str], None] = _ignore
    ) -> Self:
        """A copy with all placeholders filled but those whose root is in `later`, to render many times."""
        copied = copy(self)
        copied.parts = [
            part if isinstance(part, str) or part.root in later else _fill(part, variables, note) for part in self.parts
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
                    yield text[at : found.start(group) - braces]
                    yield placeholder.source if group == "escaped" else placeholder
                    at = found.end()
                elif not found[group]:
                    yield from _quoted_names(found)
            yield text[at:]

    def _placeholder(self, inside: str, fenced: bool) -> _Placeholder | None:
        source = f"{{{inside}}}"
        if inside in self._known:
            return _Placeholder(source, inside, fenced=fenced)
        for name, _, format in (inside.partition(":"), inside.rpartition(":")):
            if name in self._known and _FORMAT.fullmatch(format):
                return _Placeholder(source, name, format=format, fenced=fenced)
        if path := _PATH.fullmatch(inside):
            lookups = tuple(_lookup(*groups) for groups in _LOOKUP.findall(path["path"]))
            return _Placeholder(source, path["root"], lookups, path["format"], fenced)
        code = None if fenced else _EXPRESSION.fullmatch(inside)
        return _Placeholder(source, code[1], is_code=True) if code else None


def _lookup(attribute: str, index: str, double_quoted: str, single_quoted: str) -> tuple[bool, Any]:
    if attribute:
        return True, attribute
    return False, int(index) if index else double_quoted or single_quoted


def _quoted_names(found: re.Match[str]) -> list[_Placeholder]:
    """The names in a code span, a formula or an f-string. They add no text, but may earn a note."""
    if not found["span"]:
        return [_Placeholder("", name, quoted=True) for name in _QUOTED.findall(found[0]) if len(name) > 2]
    alone = _QUOTED.fullmatch(found["span"])
    return [_Placeholder(found[0], alone[1], quoted=True)] if alone else []


def _split_fences(source: str) -> Iterator[tuple[str, bool]]:
    """Pieces of the source, and whether each is fenced. A fence that is never closed runs to the end."""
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
        return ""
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
    return _insert(placeholder, variables[root], note)


def _insert(placeholder: _Placeholder, value: Any, note: Callable[[str], None]) -> str:
    source = placeholder.source
    try:
        for is_attribute, key in placeholder.lookups:
            value = getattr(value, key) if is_attribute else value[key]
        return format(value, placeholder.format) if placeholder.format else as_text(value, source, note)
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


LARGEST_ATTACHMENT = 20 * 2**20
_IMAGE_TYPES = {
    (0, b"\x89PNG\r\n\x1a\n"): "image/png",
    (0, b"\xff\xd8\xff"): "image/jpeg",
    (0, b"GIF87a"): "image/gif",
    (0, b"GIF89a"): "image/gif",
    (8, b"WEBPVP8"): "image/webp",
}


def prompt_message(prompt: str, attach: Any = ()) -> Message:
    """The user's turn: a finished prompt, and one attachment or a list of them."""
    if not isinstance(prompt, str):
        raise UsageError(f"A prompt is a string, not a {type(prompt).__name__}.")
    if not prompt or prompt.isspace():
        raise UsageError("The prompt is empty. Write what the model should do.")
    if len(prompt) > LONGEST_PROMPT:
        raise UsageError(f"The prompt has {len(prompt):,} characters; the limit is {LONGEST_PROMPT:,}. Send less.")
    sources = attach if isinstance(attach, list | tuple) else [attach]
    return Message("user", (Text(well_formed(prompt)), *_attachments(sources)))


def _attachments(sources: Iterable[Any]) -> Iterator[Text | Image]:
    size = 0
    for part in map(_attachment, sources):
        size += len(part.data if isinstance(part, Image) else part.text)
        if size > LARGEST_ATTACHMENT:
            raise UsageError(f"Together the attachments are over {LARGEST_ATTACHMENT // 2**20} MB. Attach fewer.")
        yield part


def _attachment(source: Any) -> Text | Image:
    """A path to an image or a text file, an image's bytes, or a matplotlib figure or axes."""
    if isinstance(source, Text | Image):
        return source
    if isinstance(source, str | os.PathLike):
        return _from_file(Path(os.path.expanduser(source)))
    if isinstance(source, bytes) and (image := _as_image(source, "The image")):
        return image
    figure = getattr(source, "figure", source)
    if hasattr(figure, "savefig"):
        png = io.BytesIO()
        figure.savefig(png, format="png", metadata={"Software": None})  # Its version would change the run's id.
        return _attachment(png.getvalue())
    raise UsageError(
        f"This {type(source).__name__} can't be attached. Give a path, a matplotlib figure, "
        "or the bytes of a PNG, JPEG, GIF or WebP image."
    )


def _as_image(data: bytes, name: str) -> Image | None:
    if len(data) > LARGEST_ATTACHMENT:
        raise UsageError(f"{name} is over the limit of {LARGEST_ATTACHMENT // 2**20} MB. Attach a smaller part.")
    kinds = (kind for (offset, magic), kind in _IMAGE_TYPES.items() if data.startswith(magic, offset))
    return next((Image(kind, data) for kind in kinds), None)


def _from_file(path: Path) -> Text | Image:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_ATTACHMENT + 1)
    except OSError as error:
        hint = nearest_file(path) if isinstance(error, FileNotFoundError) else ""
        raise UsageError(f"{path} can't be attached: {error.strerror}.{hint}") from None
    except ValueError as error:
        raise UsageError(f"{str(path)!r} can't be attached: {error}.") from None
    if image := _as_image(data, str(path)):
        return image
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is neither UTF-8 text nor a PNG, JPEG, GIF or WebP image. Save it as one.")
    return Text(f"\n\n<file name={path.name!r}>\n{text.rstrip()}\n</file>")
