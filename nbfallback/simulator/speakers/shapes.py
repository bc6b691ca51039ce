"""Pieces of a request that look alike in several protocols."""

from typing import Annotated

from msgspec import Meta, Struct

from nbfallback.messages import Image, Json, OutputSpec, Part, Text, ToolSpec

Limit = Annotated[int, Meta(ge=1)] | None

IMAGE = Image("image/*", b"")
"""Stands for any attachment. A simulated model counts it, but can't look at it."""


class Content(Struct):
    type: str
    text: str | None = None


class Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, self.description or "", self.parameters or {})


class Format(Struct):
    name: str = "output"
    schema: Json | None = None

    @property
    def spec(self) -> OutputSpec | None:
        return None if self.schema is None else OutputSpec(self.name, self.schema)


def text_of(content: str | list[Content] | None) -> str:
    return content if isinstance(content, str) else "".join(part.text or "" for part in content or ())


def parts_of(content: str | list[Content] | None) -> list[Part]:
    if isinstance(content, list):
        return [IMAGE if part.text is None else Text(part.text) for part in content]
    return [Text(content or "")]
