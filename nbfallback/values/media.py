"""The values that a model looks at rather than reads: figures, images and PDFs.

Optional libraries are never imported here. A value can only be one of theirs if its library is already loaded.
"""

import io
import re
import sys
from typing import Any

from nbfallback.errors import UsageError
from nbfallback.messages import Document, Image, Media

MOST_REDRAWS = 5
LARGEST_PNG = 3_750_000
"""Bytes above which a PIL image is sent as JPEG. In base64 that is the 5 MB that Claude takes for one image."""

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBPVP8", re.DOTALL),
    "application/pdf": re.compile(rb"(?:\xef\xbb\xbf)?\s{0,100}%PDF-\d"),
}


def is_instance(value: object, module: str, name: str) -> bool:
    """Like `isinstance`, for a class whose module may not be installed."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def media_from_bytes(data: bytes, name: str = "") -> Media | None:
    """The image or the PDF that these bytes hold, if they hold one."""
    for media_type, signature in _SIGNATURES.items():
        if signature.match(data):
            return Image(media_type, data) if media_type.startswith("image/") else Document(media_type, data, name)
    return None


def as_media(value: Any) -> Media | None:
    if isinstance(value, Image | Document):
        return value
    if isinstance(value, io.BytesIO):
        value = value.getvalue()
    elif is_instance(value, "IPython.display", "Image"):
        value = value.data
    if isinstance(value, bytes | bytearray | memoryview):
        return media_from_bytes(bytes(value))
    if is_instance(value, "PIL.Image", "Image"):
        return _from_pillow(value)
    if is_instance(value, "matplotlib.artist", "Artist") and value.figure:
        return _from_figure(value.figure.figure)  # The first may be a subfigure.
    if hasattr(type(value), "savefig"):  # as seaborn's grids do
        return _from_figure(getattr(value, "figure", value))
    return None


def _from_figure(figure: Any) -> Image:
    """A tight or constrained layout shifts with its first drawings, so it is drawn until two agree."""
    png = png_of(figure)
    has_layout = hasattr(figure, "get_layout_engine") and figure.get_layout_engine() is not None
    for _ in range(MOST_REDRAWS if has_layout else 0):
        previous, png = png, png_of(figure)
        if png == previous:
            break
    return Image("image/png", png)


def png_of(figure: Any) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", metadata={"Software": None})  # Its version would change the run's id.
    return file.getvalue()


def _from_pillow(image: Any) -> Image:
    from PIL import ImageOps

    # A phone's photo often has a second frame, which is only a preview or a depth map.
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
        raise UsageError(f"the image has {image.n_frames} frames, so pick one with seek() and give its copy()")
    image = ImageOps.exif_transpose(image)  # A phone stores a photo sideways, with a tag that says so.
    if image.mode == "F" or image.mode.startswith("I"):
        image = _stretched_to_bytes(image)
    elif image.mode not in ("1", "L", "RGB"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    png = _saved(image, "PNG")
    if len(png) > LARGEST_PNG and image.mode != "RGBA":
        return Image("image/jpeg", _saved(image, "JPEG", quality=90))
    return Image("image/png", png)


def _stretched_to_bytes(image: Any) -> Any:
    """Pillow's own conversion would turn every value above 255 white."""
    image = image.convert("F")
    low, high = image.getextrema()
    scale = 255 / ((high - low) or 1)
    return image.point(lambda pixel: (pixel - low) * scale).convert("L")


def _saved(image: Any, format: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()
