"""What writing a request has in common across protocols.

Each turn is encoded once and kept on its `Message`, so a step of a long run costs only a join.
"""

import json
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Sequence
from typing import Any

import msgspec

from nbfallback.messages import Image, Json, Message, Request, Text, ToolResult
from nbfallback.providers.handoff import NO_REPLY, paired_results, portable_turn
from nbfallback.providers.presets import Dialect
from nbfallback.providers.settings import Settings
from nbfallback.text import well_formed


class Writer(ABC):
    history_field: str
    path: str
    id_rule = r"[A-Za-z0-9_-]{1,64}"
    alternates = False
    """A user turn can't follow tool results directly."""

    def __init__(self, spec: str, model: str, settings: Settings, dialect: Dialect) -> None:
        self.spec, self.model, self.settings, self.dialect = spec, model, settings, dialect

    @abstractmethod
    def options(self, request: Request) -> Json:
        """Every field of the body but the history. Those that are None are left out."""

    @abstractmethod
    def user(self, parts: Sequence[Text | Image]) -> Json: ...

    @abstractmethod
    def assistant(self, turn: Message, results: Sequence[ToolResult]) -> list[Json]:
        """A portable turn, followed by the results of its calls."""

    def preamble(self, request: Request) -> list[Json]:
        """What goes into the history ahead of its first turn."""
        return []

    def headers(self, request: Request, given: dict[str, str]) -> dict[str, str]:
        """The endpoint's headers, with any that the protocol adds."""
        return given

    def body(self, request: Request) -> bytes:
        options = encode(_merged(present(self.options(request)), self.settings.extra_body or {}))
        history = b",".join([*map(encode, self.preamble(request)), *self._history(request.messages)])
        rest = b"}" if options == b"{}" else b"," + options[1:]
        return b'{"%b":[%b]%b' % (self.history_field.encode(), history, rest)

    def _history(self, messages: Sequence[Message]) -> list[bytes]:
        encoded: list[bytes] = []
        taken: set[str] = set()
        key = f"{self.spec} {self.history_field}"
        ids: Sequence[str] = ()
        for index, (turn, following) in enumerate(zip(messages, [*messages[1:], None], strict=False)):
            if turn.role == "assistant":
                answer = following if following and following.role == "tool" else None
                # Ids depend on where the turn stands, and one Message may stand in several histories.
                kept = turn.encodings.get(key)
                if kept is None or kept[0] != index or kept[1] is not answer or not taken.isdisjoint(kept[2]):
                    kept = turn.encodings[key] = (index, answer, *self._exchange(turn, answer, index, taken))
                ids = kept[2]
                taken.update(ids)
                encoded.append(kept[3])
            elif turn.role == "user":
                if ids and self.alternates:
                    encoded += map(encode, self.assistant(NO_REPLY, ()))
                ids = ()
                if key not in turn.encodings:
                    turn.encodings[key] = encode(self.user(_said(turn)))
                encoded.append(turn.encodings[key])
        return encoded

    def _exchange(self, turn: Message, answer: Message | None, index: int, taken: set[str]) -> tuple[list[str], bytes]:
        turn = portable_turn(turn, index, self.spec, self.id_rule, taken)
        calls = turn.tool_calls
        return [call.id for call in calls], encode(self.assistant(turn, paired_results(calls, answer)))[1:-1]


def _said(turn: Message) -> list[Text | Image]:
    """A user turn's parts. Providers refuse blank ones."""
    parts = [p for p in turn.parts if isinstance(p, Image) or (isinstance(p, Text) and p.text.strip())]
    return parts or [Text("(empty message)")]


def _merged(body: Json, extra: Json) -> Json:
    for name, value in extra.items():
        if value is None:
            body.pop(name, None)
        elif isinstance(value, dict) and isinstance(body.get(name), dict):
            body[name] = _merged({**body[name]}, value)
        elif name == "tools" and isinstance(value, list | tuple):  # a provider's own tools join the user's
            body[name] = [*body.get(name, ()), *value]
        else:
            body[name] = value
    return body


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return well_formed(json.dumps(value, ensure_ascii=False)).encode()


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def base64(image: Image) -> str:
    return b64encode(image.data).decode()


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{base64(image)}"
