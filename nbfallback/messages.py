"""What is said to a model and what comes back: frozen values that know no provider and no storage."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from nbfallback.text import well_formed

Json = dict[str, Any]
Seconds = Annotated[float, Meta(ge=0, le=1e10)]
"""A duration, or a time since 1970. The bounds are checked when it is read from JSON."""
FinishReason = Literal["stop", "tool_calls", "length", "filtered"]
LONGEST_PROMPT = 20_000_000
UNKNOWN_OUTCOME = "This call was interrupted, and its outcome is unknown. Do not assume that it failed."
REPAIR_OPENING = "That does not fit the schema:"
"""How a user turn starts when it asks for an answer to be corrected, and so is no new prompt."""


class Value(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """Base of every immutable value. Journals hold these as JSON, so field names are part of the format."""


class Citation(Value, frozen=True, gc=False):
    """A page that a provider's own search found. Both fields are the provider's words, and are not checked."""

    url: str
    title: str = ""


class Text(Value, frozen=True, gc=False, tag="text"):
    text: str
    opaque: Json | None = None
    """Provider state, such as a signature, that goes back only to the message's `origin`."""
    citations: tuple[Citation, ...] = ()


class Image(Value, frozen=True, tag="image"):
    media_type: str
    data: bytes


class Document(Value, frozen=True, tag="document"):
    """A file that a model reads as it is, such as a PDF."""

    media_type: str
    data: bytes
    name: str = ""


Media = Image | Document


class Reasoning(Value, frozen=True, gc=False, tag="reasoning"):
    """What a model did on its way to an answer: its thoughts, or a use of one of its provider's own tools."""

    text: str
    opaque: Json | None = None


class ToolCall(Value, frozen=True, gc=False, tag="tool_call"):
    id: str
    name: str
    arguments: str = "{}"
    """JSON text exactly as the model wrote it, so it may be malformed."""
    cut_off: bool = False
    """The reply ended inside this call. It is never repaired or run."""
    opaque: Json | None = None
    rejected: str = ""
    """Why the provider refused this call. It is never run, and the model is told the reason."""


class ToolResult(Value, frozen=True, gc=False, tag="tool_result"):
    call_id: str
    name: str
    content: str
    is_error: bool = False
    media: tuple[Media, ...] = ()


Part = Text | Image | Document | Reasoning | ToolCall | ToolResult


class Message(Value, frozen=True, dict=True):
    """One turn. A `tool` message holds one result for each call of the message before it, in call order."""

    role: Literal["user", "assistant", "tool"]
    parts: tuple[Part, ...]
    origin: str | None = None
    """Which provider and model wrote an assistant turn."""

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Reasoning))

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple(part for part in self.parts if isinstance(part, ToolCall))

    @property
    def citations(self) -> tuple[Citation, ...]:
        """Each page once, in the order in which the text first cites it."""
        by_url: dict[str, Citation] = {}
        for part in self.parts:
            for citation in part.citations if isinstance(part, Text) else ():
                by_url.setdefault(citation.url, citation)
        return tuple(by_url.values())

    @property
    def encodings(self) -> dict[Any, Any]:
        """Where this turn's wire forms and its length are kept, so that a long run works them out once."""
        return self.__dict__


class ToolSpec(Value, frozen=True):
    name: str
    description: str
    parameters: Json


class OutputSpec(Value, frozen=True):
    name: str
    schema: Json


class Request(Value, frozen=True):
    messages: tuple[Message, ...]
    system: str | None = None
    tools: tuple[ToolSpec, ...] = ()
    output: OutputSpec | None = None
    pin: tuple[str, ...] = ()
    """Tells a chain to ask only the candidate with this label. Further labels are for a chain inside that one."""
    shares_prefix: bool = False
    """Other requests will soon start with the same tools and system prompt, as the rows of a batch do."""
    shared_opening: str = ""
    """The text with which their prompts start too, such as a template's instructions."""


class Usage(Value, frozen=True, gc=False):
    """Token counts. Input includes both cache counts and output includes reasoning, for every provider."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    web_searches: int = 0
    """Searches that the provider made, and charges for."""

    @classmethod
    def total(cls, usages: Iterable["Usage | None"]) -> "Usage":
        known = [usage for usage in usages if usage]
        return cls(*(sum(getattr(usage, field) for usage in known) for field in cls.__struct_fields__))


class Attempt(Value, frozen=True, gc=False):
    """One try of one candidate."""

    model: str
    outcome: str
    """`ok`, `cancelled`, `skipped`, or the `kind` of the error."""
    started_at: Seconds
    seconds: Seconds = 0.0
    first_output: Seconds | None = None
    """Seconds until the first text, reasoning or tool call."""
    http_status: int | None = None
    error: str | None = None
    retry_after: float | None = None
    partial_text: str = ""
    served_model: str | None = None
    usage: Usage | None = None
    cost: float | None = None
    """US dollars, or None where unknown."""
    hedged: bool = False
    """It was started while an earlier candidate was still silent."""
    simulated: bool = False
    injected: bool = False
    note: str | None = None
    """Why it was skipped, or why the next candidate was started without waiting for it."""


class Response(Value, frozen=True):
    """A reply that ended with a proper finish signal."""

    message: Message
    finish_reason: FinishReason = "stop"
    model: str = ""
    """The spec of the model that answered."""
    served_model: str | None = None
    """The name that the server gave for itself."""
    usage: Usage | None = None
    cost: float | None = None
    attempts: tuple[Attempt, ...] = ()
    via: tuple[str, ...] = ()
    """If `model` is in a chain inside a wrapper, the labels of the wrappers that lead to it."""

    @property
    def text(self) -> str:
        return self.message.text

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.message.tool_calls


class CostTotal:
    """A sum of US dollars. One answer at an unknown price makes the whole sum unknown."""

    def __init__(self, attempts: Iterable[Attempt] = ()) -> None:
        self.known = 0.0
        self.unpriced: str | None = None
        """A model that answered at an unknown price."""
        for attempt in attempts:
            self.add_attempt(attempt)

    def add(self, cost: float | None, model: str | None = None) -> None:
        if cost is None:
            self.unpriced = model or "an earlier answer"
        else:
            self.known += cost

    def add_attempt(self, attempt: Attempt) -> None:
        """A failed attempt that reported no usage is left out."""
        if attempt.cost is not None or attempt.outcome == "ok":
            self.add(attempt.cost, attempt.model)

    @property
    def value(self) -> float | None:
        return None if self.unpriced else self.known


def as_request(prompt: str | Request) -> Request:
    if isinstance(prompt, Request):
        return prompt
    return Request((Message("user", (Text(well_formed(prompt)),)),))
