"""What the board and a worker say to each other: one line of JSON a message."""

from typing import Literal, get_args

import msgspec

from nbfallback.events import Event
from nbfallback.messages import Value


class Job(Value, frozen=True):
    """The first line that a worker reads. A later line lets a held worker go on, and is its next `hold_at`."""

    journal: str
    server: str
    run_id: str
    hold_at: int | None = None


class Held(Value, frozen=True):
    """The worker waits before this step, and keeps its claim."""

    step: int


class Ended(Value, frozen=True):
    how: Literal["done", "refused", "failed", "killed"]
    why: str = ""
    """The kind of a model's error, or else the error's message."""


Report = Event | Held | Ended
_KINDS = {kind.__name__: kind for kind in get_args(Report)}


def encode_report(report: Report) -> bytes:
    return msgspec.json.encode((type(report).__name__, report)) + b"\n"


def decode_report(line: bytes) -> Report:
    kind, fields = msgspec.json.decode(line)
    report: Report = msgspec.convert(fields, _KINDS[kind])
    return report
