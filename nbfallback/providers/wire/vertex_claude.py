"""Claude on Google's Vertex AI: Anthropic's protocol, with the model in the path and the version in the body."""

from functools import cached_property
from urllib.parse import quote

from nbfallback.messages import Json, Request
from nbfallback.providers.wire import anthropic

VERSION = "vertex-2023-10-16"
"""Anthropic's SDK sends a later one, under which no model takes `temperature`."""


class RequestWriter(anthropic.RequestWriter):
    @cached_property
    def path(self) -> str:  # type: ignore[override]
        return f"/models/{quote(self.model, safe='@')}:streamRawPredict"

    def headers(self, request: Request, given: dict[str, str]) -> dict[str, str]:
        headers = super().headers(request, given)
        return {name: value for name, value in headers.items() if name != "anthropic-version"}

    def options(self, request: Request) -> Json:
        return {**super().options(request), "model": None, "anthropic_version": VERSION}


ReplyReader = anthropic.ReplyReader
