"""What prompts and results have in common: the marks, the media, and looking inside a value."""

import dataclasses
import inspect
import re
from abc import ABC, abstractmethod
from collections import UserList, deque
from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from numbers import Number
from types import NoneType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from nbfallback.errors import UsageError
from nbfallback.messages import Image, Media
from nbfallback.values.media import as_media
from nbfallback.values.tables import is_table

if TYPE_CHECKING:
    from pandas import DataFrame

LONGEST_RESULT = 100_000
LARGEST_MEDIA = 20 * 2**20
"""Bytes of images and files in one prompt or one result."""
LONGEST_BINARY = 256
"""Bytes up to which binary data, such as a digest, is written out."""

CUT = f"\n[cut at {LONGEST_RESULT:,} characters; the whole result has "
TOO_DEEP = "<nested too deeply>"
SAMPLE = "too large to include. This is only a sample:"
MORE_LEFT_OUT = "; the rest is left out]"
ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

_UNSHOWN = re.compile(r"<(a \w{1,200} that can't be shown: [^<>\n]{1,200})>")
_PLAIN = {str, int, float, bool, NoneType}
_CHART_LIBRARIES = ("plotly.graph_objs._figure", "altair.", "bokeh.", "holoviews.")


class Answer(ABC):
    """A value that goes into a prompt as its text. A run is one."""

    @property
    @abstractmethod
    def text(self) -> str: ...

    @property
    @abstractmethod
    def stale(self) -> bool: ...


class Content(NamedTuple):
    text: str
    media: tuple[Media, ...] = ()


def is_partial(text: str) -> bool:
    """Whether this prompt or result stands for more data than it holds."""
    return is_cut(text) or bool(unshown_in(text))


def is_cut(text: str) -> bool:
    return any(mark in text for mark in (CUT, TOO_DEEP, SAMPLE, MORE_LEFT_OUT))


def unshown(value: object, reason: str) -> str:
    return f"<a {type(value).__name__} that can't be shown: {reason}>"


def unshown_in(text: str) -> list[str]:
    """What this prompt or result says that it could not show, and why."""
    return list(dict.fromkeys(_UNSHOWN.findall(text))) if "can't be shown" in text else []


def why_unreadable(value: Any) -> str | None:
    """For a value whose text would look like data, but tell a model nothing of it."""
    if isinstance(value, bytes | bytearray) and len(value) > LONGEST_BINARY and 0 in value:
        return "it is binary data, and not a PNG, JPEG, GIF, WebP or PDF"
    if str(type(value).__module__).startswith(_CHART_LIBRARIES):
        return "a browser draws it, so export it as PNG"
    if hasattr(type(value), "__dask_graph__"):
        return "it is lazy, so call its compute() first"
    return None


def has_no_text(value: Any) -> bool:
    """Whether it prints as no more than its type and its address."""
    return inspect.isroutine(value) or bool(re.fullmatch(r"<.* at 0x[0-9a-fA-F]+>+|<[\w.]+ object>", str(value)))


def fields_of(value: Any) -> Mapping[str, Any] | None:
    """The fields of a dataclass, a pydantic model or a named tuple."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_fields"):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return None


class Writer(ABC):
    """Writes one value. Its images and PDFs are added to `media`, which may already hold others of the same turn."""

    def __init__(self, media: list[Media]) -> None:
        self.media = media

    @abstractmethod
    def write(self, value: Any) -> str: ...

    def label(self, value: Any) -> str | None:
        """If the value is a figure, an image or a PDF, keep that and return the name by which the text knows it."""
        part = as_media(value)
        if part is None:
            return None
        if part not in self.media:  # All the axes of one figure give the same image.
            if sum(len(each.data) for each in (*self.media, part)) > LARGEST_MEDIA:
                raise UsageError(f"images and PDFs are limited to {LARGEST_MEDIA // 2**20} MB in all")
            self.media.append(part)
        alike = [each for each in self.media if type(each) is type(part)]
        return f"[{'image' if isinstance(part, Image) else 'document'} {alike.index(part) + 1}]"

    def printed(self, value: Any) -> str:
        """The value's own text, in which each member that prints badly, such as a table, is written properly.

        So the value still decides what it shows, and a field that it hides stays hidden.
        """
        text, pieces, at = str(value), [], 0
        for member in _badly_printed(_members(value), seen={id(value): value}):
            shown = repr(member)
            if (start := text.find(shown, at)) >= 0:
                pieces += [text[at:start], self._mended(member)]
                at = start + len(shown)
        return "".join([*pieces, text[at:]])

    def _mended(self, value: Any) -> str:
        if label := self.label(value):
            return label
        if not is_table(value) and (reason := why_unreadable(value) or (has_no_text(value) and "it has no text")):
            return unshown(value, reason)
        return self.write(value)

    def with_cells_written(self, frame: "DataFrame") -> "DataFrame":
        """A cell can hold any value, such as an image or a long array."""
        from pandas import Series

        frame = frame.copy(deep=False)
        for at, (_, column) in enumerate(list(frame.items())):
            if column.dtype == object and not _PLAIN.issuperset(map(type, column)):
                written: Any = Series([self._cell(cell) for cell in column], frame.index, dtype=object)
                frame.isetitem(at, written)
        return frame

    def _cell(self, cell: Any) -> Any:
        if _prints_badly(cell):
            return self._mended(cell)
        return self.printed(cell) if _members(cell) else cell


def _members(value: Any) -> Iterable[Any]:
    if (fields := fields_of(value)) is not None:
        return fields.values()
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, SimpleNamespace):
        return vars(value).values()
    if hasattr(type(value), "__attrs_attrs__"):
        return [getattr(value, field.name, None) for field in value.__attrs_attrs__]
    return value if isinstance(value, list | tuple | deque | UserList | ItemsView | ValuesView) else ()


def _badly_printed(members: Iterable[Any], seen: dict[int, Any]) -> Iterator[Any]:
    """Each container is opened once, so that a cycle ends. `seen` keeps them alive, so that no id is reused."""
    for member in members:
        if _prints_badly(member):
            yield member
        elif id(member) not in seen and (inner := _members(member)):
            seen[id(member)] = member
            yield from _badly_printed(inner, seen)


def _prints_badly(value: Any) -> bool:
    """Whether its own text leaves data out, or differs from one process to the next."""
    if type(value) in _PLAIN:
        return False
    if isinstance(value, set | frozenset):
        return not all(isinstance(item, Number) for item in value)
    if isinstance(value, Answer) or is_table(value) or why_unreadable(value) or as_media(value):
        return True
    if hasattr(type(value), "__array__"):
        return "..." in repr(value)
    return not _members(value) and has_no_text(value)
