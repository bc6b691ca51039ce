"""Finds the JSON objects and arrays in a reply, also where they are written as Python or JavaScript would.

Only spelling is mended: quotes, comments, trailing commas, bare keys, True and None. Nothing is ever added, so JSON
that was cut off stays broken. One pass reads the text, in linear time.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_BRACKET = re.compile(r"[{}\[\]()]")
_STARTS_AS_JSON = re.compile(r"""(?:\[\s*+){0,50}+(?:\{\s*+(?:["'“}]|//|/\*|\w++\s*+:)|(?<=[\[\s])["'“\d\]-])""")
_TOKEN = re.compile(
    r"""
      (?P<skipped>\s++|//[^\n]*+|\#[^\n]*+|/\*.*?(?:\*/|\Z))
    | "(?P<double>(?:[^"\\]|\\.)*+)" | '(?P<single>(?:[^'\\\n]|\\.)*+)' | “(?P<curly>[^“”"\n]*+)”
    | (?P<word>[\w.+-]++)
    | (?P<sign>.)
    """,
    re.VERBOSE | re.DOTALL,
)
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"|[\x00-\x1f]', re.DOTALL)
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class Found(NamedTuple):
    start: int
    end: int
    text: str
    """Its spelling is mended, but it may still be no valid JSON."""


def find_json(text: str) -> Iterator[Found]:
    """The outermost objects and arrays. Brackets that start as no JSON does, such as `[sic]`, are passed over.

    An object inside such brackets raises a `ValueError`, since it may be only a part of the answer.
    """
    at = depth = 0
    while bracket := _BRACKET.search(text, at):
        at = bracket.end()
        if not _STARTS_AS_JSON.match(text, bracket.start()):
            depth = depth + 1 if bracket[0] in "{[(" else max(depth - 1, 0)
            continue
        mended, at = _read_to_closing(text, bracket.start())
        if depth == 0:
            yield Found(bracket.start(), at, mended)
        elif ":" in mended:
            raise ValueError("Invalid JSON: an object stands inside brackets that are not JSON")


def _read_to_closing(text: str, start: int) -> tuple[str, int]:
    pieces: list[str] = []
    depth = 0
    for token in _TOKEN.finditer(text, start):
        kind = str(token.lastgroup)
        if kind == "skipped":
            continue
        piece = _spelt_as_json(kind, token[kind])
        if piece == ":" and pieces[-1].isidentifier():
            pieces[-1] = f'"{pieces[-1]}"'
        if piece in ("}", "]") and pieces[-1] == ",":
            pieces.pop()
        pieces.append(piece)
        depth += (piece in ("{", "[")) - (piece in ("}", "]"))
        if depth == 0:
            return " ".join(pieces), token.end()
    return " ".join(pieces), len(text)


def _spelt_as_json(kind: str, token: str) -> str:
    if kind in ("word", "sign"):
        return _CONSTANTS.get(token, token)
    return f'"{_ESCAPE_OR_QUOTE.sub(_escaped, token)}"'


def _escaped(found: re.Match[str]) -> str:
    if found[0] == "\\'":
        return "'"
    return found[0] if len(found[0]) == 2 else json.dumps(found[0])[1:-1]


def load(text: str) -> Any:
    """Strict JSON. A key that has two values has no one reading, and NaN is no answer."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        raise ValueError(f"Invalid JSON: {error.msg.removesuffix(' at')} near {near!r}") from None
    except RecursionError:
        raise ValueError("Invalid JSON: it is nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    for key, value in pairs if len(values) < len(pairs) else ():
        if values[key] != value:
            raise ValueError(f"{key[:80]}: it is given twice, with different values")
    return values


def _refuse_constant(name: str) -> None:
    raise ValueError(f"Invalid JSON: {name} is not a number")
