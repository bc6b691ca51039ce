"""Claude on Amazon Bedrock: Anthropic's protocol, with the model in the path and the reply in an event stream."""

import re
from functools import cached_property
from urllib.parse import quote

import msgspec

from nbfallback.messages import Json, OutputSpec, Request
from nbfallback.providers.wire import anthropic
from nbfallback.providers.wire.event_stream import EventStreamReader
from nbfallback.providers.wire.reader import WireStruct

VERSION = "bedrock-2023-05-31"
"""Anthropic's SDK sends a later one, which Bedrock refuses for some models."""


class RequestWriter(anthropic.RequestWriter):
    @cached_property
    def path(self) -> str:  # type: ignore[override]
        return f"/model/{quote(self.model, safe=':')}/invoke-with-response-stream"

    def headers(self, request: Request, given: dict[str, str]) -> dict[str, str]:
        return {"accept": "application/json"} | {name: given[name] for name in given if name != "anthropic-beta"}

    def enforced_output(self, request: Request) -> OutputSpec | None:
        is_withheld = re.search(r"claude-(opus-4-1|fable-5)", self.model)  # although Anthropic's own API has it
        return None if is_withheld else super().enforced_output(request)

    def options(self, request: Request) -> Json:
        """What Anthropic takes in headers, Bedrock takes in the body."""
        betas = super().headers(request, {}).get("anthropic-beta")
        versions = {"anthropic_version": VERSION, "anthropic_beta": betas.split(",") if betas else None}
        return {**super().options(request), "model": None, "stream": None, **versions}


class _Chunk(WireStruct):
    data: bytes = msgspec.field(name="bytes", default=b"")


class ReplyReader(EventStreamReader, anthropic.ReplyReader):
    def event_data(self, event_type: str, payload: bytes) -> bytes:
        return msgspec.json.decode(payload, type=_Chunk).data if event_type == "chunk" else b""
