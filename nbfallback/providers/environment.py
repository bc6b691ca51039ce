"""Reads a provider's variables from the environment and from `./.env`, as people write them.

The file is never loaded into the environment, and `${NAME}` in it is never expanded. It may have come with someone
else's folder, so it must not be able to set a proxy, or to copy one of the user's secrets into a URL.
"""

import io
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from stat import S_ISREG

from nbfallback.messages import Value

MAX_FILE_BYTES = 2**20
_DOTENV = Path(".env")
_BLANKS = " \t\r\n\ufeff\u200b\xa0"
_QUOTED = re.compile(r"""["'`“”„‘’](.*?)["'`“”‘’][;,]?""")


class Variable(Value, frozen=True):
    name: str
    value: str
    in_file: bool = False

    def __repr__(self) -> str:
        """Where it is set. The value is left out, since a verbose traceback would show it."""
        return f"{self.name} in .env" if self.in_file else self.name


def find(names: Sequence[str]) -> Variable | None:
    """The first of these variables that has a value. The environment comes before the file."""
    for name in names:
        if value := unquoted(os.environ.get(name, "")):
            return Variable(name, value)
    in_file = dotenv() if names else {}
    return next((Variable(name, in_file[name], in_file=True) for name in names if in_file.get(name)), None)


def value_of(*names: str) -> str | None:
    found = find(names)
    return found.value if found else None


def trim(text: str) -> str:
    """Drop what a file or the clipboard leaves around a value."""
    return text.strip(_BLANKS)


def unquoted(text: str) -> str:
    """Also drop the quotes and the comment that `%env NAME="value"  # comment` keeps in a value."""
    text = trim(re.split(r"\s#", text, maxsplit=1)[0])
    quoted = _QUOTED.fullmatch(text)
    return trim(quoted[1]) if quoted else text


def dotenv() -> Mapping[str, str]:
    """The variables in `./.env`. A file that can't be read has none, and `why_missing` says so."""
    try:
        return _parse(_text_of(_DOTENV))
    except OSError:
        return {}


def _text_of(path: Path) -> str:
    status = path.stat()
    if not S_ISREG(status.st_mode):  # a virtual environment often has this name
        raise FileNotFoundError
    if status.st_size > MAX_FILE_BYTES:
        raise OSError(f"it is larger than {MAX_FILE_BYTES >> 20} MB")
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), errors="replace")  # PowerShell writes UTF-16


@lru_cache(maxsize=4)
def _parse(text: str) -> Mapping[str, str]:
    from dotenv.parser import parse_stream  # late: most folders have no such file

    lines = parse_stream(io.StringIO(text))
    return {trim(line.key): unquoted(line.value) for line in lines if line.key and line.value is not None}


def why_missing(names: Sequence[str]) -> str | None:
    """A sentence on what the user seems to have done in place of setting one of these variables."""
    return next((reason for name in names for reason in _near_misses(name)), None)


def _near_misses(name: str) -> Iterator[str]:
    for other in os.environ:
        if other == name:
            yield f"{name} is in the environment, but it is empty."
        elif re.sub("[^A-Z]", "", other.upper()) == re.sub("[^A-Z]", "", name.upper()):
            yield f"The environment has {other!r}, which is spelled differently."
    if isinstance(getattr(sys.modules.get("__main__"), name, None), str):
        yield f"{name} is a Python variable here, not an environment variable."
    try:
        for number in _lines_that_mention(name, _DOTENV):
            yield f"Line {number} of .env does not set it. Write that line as {name}=VALUE."
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        yield f"The file .env can't be read: {error.strerror or error}."
    for path in (Path(".env.txt"), Path(".env.local"), Path("../.env"), Path("../../.env")):
        with suppress(OSError):
            if _lines_that_mention(name, path):
                yield f"It is in {path}, but only the file .env in the working folder is read."


def _lines_that_mention(name: str, path: Path) -> list[int]:
    """Their numbers, last first, since a later line overrides an earlier one."""
    lines = enumerate(_text_of(path).splitlines(), start=1)
    return [number for number, line in lines if name.upper() in line.upper()][::-1]
