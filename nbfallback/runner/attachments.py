"""Files and figures as parts of a prompt."""

import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nbfallback.errors import UsageError
from nbfallback.messages import Image, Text
from nbfallback.text import nearest_file

LARGEST_ATTACHMENT = 20 * 2**20
_IMAGE_TYPES = {
    (0, b"\x89PNG\r\n\x1a\n"): "image/png",
    (0, b"\xff\xd8\xff"): "image/jpeg",
    (0, b"GIF87a"): "image/gif",
    (0, b"GIF89a"): "image/gif",
    (8, b"WEBPVP8"): "image/webp",
}


def attachments(sources: Iterable[Any]) -> Iterator[Text | Image]:
    size = 0
    for part in map(attachment, sources):
        size += len(part.data if isinstance(part, Image) else part.text)
        if size > LARGEST_ATTACHMENT:
            raise UsageError(f"Together the attachments are over {LARGEST_ATTACHMENT // 2**20} MB. Attach fewer.")
        yield part


def attachment(source: Any) -> Text | Image:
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
        figure.savefig(png, format="png", metadata={"Software": None})  # its version would change the run's id
        return attachment(png.getvalue())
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
