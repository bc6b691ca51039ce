"""Structured output: from a type to a schema, and from an answer back to the type."""

import re
from functools import lru_cache
from typing import Any

from nbfallback.errors import UsageError
from nbfallback.messages import OutputSpec
from nbfallback.text import clip
from nbfallback.tools import complaints, normalise

_FENCED = re.compile(r"\s*```\w*\n(.*)```\s*", re.DOTALL)


def unfenced(text: str) -> str:
    """Models with no schema mode often wrap their JSON in a code fence."""
    fenced = _FENCED.fullmatch(text)
    return fenced[1] if fenced else text


class Output:
    def __init__(self, kind: type) -> None:
        from pydantic import PydanticUserError, TypeAdapter

        self.kind = kind
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
            schema = normalise(self._adapter.json_schema())
        except PydanticUserError as error:
            raise UsageError(f"{kind.__name__} has no JSON schema: {error.message.splitlines()[0]}") from None
        # A recursive type is a reference to its own definition, and providers want an object at the top.
        if "$ref" in schema:
            schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
        if "properties" not in schema:
            raise UsageError(f"The output type is a pydantic model or a dataclass, and {kind.__name__} is neither.")
        self.spec = OutputSpec(re.sub(r"[^\w-]", "_", kind.__name__, flags=re.ASCII)[:64], schema)

    def __reduce__(self) -> tuple[Any, ...]:
        return Output, (self.kind,)

    def parse(self, text: str) -> Any:
        return self._adapter.validate_json(unfenced(text))

    def complaint(self, text: str) -> str | None:
        """Why the text does not fit, or None if it does."""
        from pydantic import ValidationError

        try:
            self.parse(text)
        except ValidationError as error:
            return complaints(error)
        return None


def as_output(kind: object) -> Output:
    if not isinstance(kind, type):
        raise UsageError(
            f"The output type is a pydantic model or a dataclass (the class itself), not {clip(repr(kind), 60)}."
        )
    return _cached(kind)


_cached = lru_cache(maxsize=32)(Output)
