"""Files and values that go with a prompt."""

import json
import mimetypes
import os
from collections.abc import Iterator
from numbers import Number
from pathlib import Path
from typing import Any

from nbfallback.errors import NbfallbackError, UsageError
from nbfallback.messages import Media, Text
from nbfallback.text import clip, nearest_file, odd_characters, well_formed
from nbfallback.values.insertions import as_text
from nbfallback.values.media import as_media, media_from_bytes
from nbfallback.values.results import describe_exception
from nbfallback.values.tables import is_table
from nbfallback.values.writer import LARGEST_MEDIA

_LIMIT = f"{LARGEST_MEDIA // 2**20} MB"
_KINDS = "a PDF, a PNG, JPEG, GIF or WebP image, or text in UTF-8 or UTF-16"


def attachment_parts(attach: Any) -> list[Text | Media]:
    """One attachment or several. A string is a path, and any other value is sent as it would be in a prompt."""
    parts: list[Text | Media] = []
    size = 0
    for source in _sources(attach):
        try:
            converted = _convert(source, parts)
        except NbfallbackError:
            raise
        except Exception as error:  # such as an image that turns out to be cut short
            raise UsageError(f"This {type(source).__name__} can't be attached: {describe_exception(error)}") from None
        for part in converted:
            size += len(part.text if isinstance(part, Text) else part.data)
            if size > LARGEST_MEDIA:
                raise UsageError(f"Together the attachments are over {_LIMIT}. Attach fewer, or smaller ones.")
            parts.append(part)
    return parts


def _sources(attach: Any) -> Iterator[Any]:
    is_several = type(attach) in (list, tuple) or (isinstance(attach, Iterator) and not hasattr(attach, "read"))
    if is_several:
        for each in attach:
            yield from _sources(each)
    else:
        yield attach


def _convert(source: Any, earlier: list[Text | Media]) -> list[Text | Media]:
    if isinstance(source, Text):
        return [source]
    if isinstance(source, str | os.PathLike):
        return [_from_file(source)]
    try:
        if part := as_media(source):
            return [part]
    except UsageError as error:
        raise UsageError(f"This {type(source).__name__} can't be attached: {error}.") from None
    if source is None or isinstance(source, Number | bytes | bytearray) or hasattr(type(source), "read"):
        raise UsageError(
            f"This {type(source).__name__} can't be attached. Give a path, a table, a figure, an image, "
            "or the bytes of a PDF or of a PNG, JPEG, GIF or WebP image."
        )
    media = [part for part in earlier if not isinstance(part, Text)]
    known = len(media)
    # What is left out is marked in the text, from which the run's warnings say it.
    text = as_text(source, "The attachment", lambda note: None, media)
    tag = "table" if is_table(source) else "value"
    return [Text(well_formed(f"\n\n<{tag}>\n{text}\n</{tag}>")), *media[known:]]


def _from_file(source: "str | os.PathLike[str]") -> Text | Media:
    path = Path(os.path.expanduser(source))
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size or LARGEST_MEDIA  # A pipe has none.
            data = file.read(min(size, LARGEST_MEDIA) + 1)
    except OSError as error:
        raise UsageError(f"{clip(str(source), 300)} can't be attached: {error.strerror}.{_advice(source)}") from None
    except ValueError as error:
        raise UsageError(f"{str(path)!r} can't be attached: {error}.") from None
    if len(data) > LARGEST_MEDIA:
        raise UsageError(f"{path} is over the limit of {_LIMIT}. Attach a smaller part.")
    if media := media_from_bytes(data, well_formed(path.name)):
        return media
    if mimetypes.types_map.get(path.suffix.lower()) in ("application/pdf", "image/png", "image/jpeg", "image/gif"):
        raise UsageError(f"{path} is not the {path.suffix} file that its name says. It may be a failed download.")
    text = decoded(data)
    if text is None:
        cause = "it holds NUL bytes, as binary files do" if 0 in data else "it may be in an older encoding"
        raise UsageError(f"{path} is not {_KINDS}: {cause}. Save it as one of these.")
    return Text(f"\n\n<file name={path.name!r}>\n{text.rstrip()}\n</file>")


def _advice(source: "str | os.PathLike[str]") -> str:
    path = Path(os.path.expanduser(source))
    if "://" in str(source):
        return " A URL is not fetched, so download the file first."
    if os.path.isdir(path):
        return " Attach its files, or ask about each with `map(attach=...)`."
    return "" if os.path.exists(path) else nearest_file(path) or odd_characters(str(source))


def decoded(data: bytes) -> str | None:
    """Text in any encoding of Unicode, with Unix line endings. None for all other bytes."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n")
