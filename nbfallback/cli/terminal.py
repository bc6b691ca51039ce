"""Writing text from models and tools, which must not be able to steer a terminal."""

import re
import sys
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    if stream.isatty():
        text = _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text.replace("\r\n", "\n"))
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def note(text: str) -> None:
    write(f"{text}\n", sys.stderr)
