"""The stored format: what a record can say, and the summary that is kept of each run.

A record's entry is the whole truth. Its columns are derived from the entry, for filtering and summing.
"""

import hashlib
from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from nbfallback.messages import Attempt, FinishReason, Media, Message, OutputSpec, Seconds, ToolSpec, Value

PROMPT_PREVIEW = 300
"""How many characters of its prompt a run's row holds."""
SUPERSEDED = "its data has changed, and another run has taken its place"
"""Why a run that gave way to a branch is stale."""

Effect = Literal["read", "idempotent", "write"]
Status = Literal["running", "done", "paused", "failed", "interrupted"]
Reason = Literal["approval", "repeat", "doubt"]
RepeatCause = Literal[
    "arguments",  # another run made the very same call
    "prompt",  # another run of the same prompt wrote: a sample, a fork, or one on other models
    "cell",  # this cell wrote when it was run before
    "unknown cell",  # the tool wrote for a cell that can't be identified, and so may be this one
]
Decision = Literal["approve", "deny", "retry", "resolve", "reuse"]
Outcome = Literal[
    "ok",
    "error",  # the tool raised, and nothing was done
    "invalid",  # the call was cut off, or named no tool, or had bad arguments: it did not run
    "denied",
    "supplied",  # by the user
    "reused",  # from the same call in another run
]


class CandidateInfo(Value, frozen=True):
    """Digests only: endpoints and key names never come out of a journal."""

    label: str
    identity: str
    settings: str


class RequestEntry(Value, frozen=True, gc=False, tag="request"):
    prompt: Message
    candidates: Annotated[tuple[CandidateInfo, ...], msgspec.Meta(min_length=1)]
    system: str | None = None
    tools: tuple[ToolSpec, ...] = ()
    output: OutputSpec | None = None
    sample: int = 1
    parent_digest: str | None = None
    parent_seq: int = 0
    """How many of the parent's records are this run's history."""
    bare_identities: tuple[str, ...] = ()
    """Each candidate's identity without the chain's options, such as `hedge_after`. Empty if the chain has none."""
    history: tuple[Message, ...] = ()
    """Earlier turns that no run made: a user's message and an assistant's, in pairs."""

    @property
    def models(self) -> list[tuple[str, str]]:
        """The label of each candidate, and a digest of its model, endpoint and settings."""
        identities = self.bare_identities or [info.identity for info in self.candidates]
        return [(info.label, identity) for info, identity in zip(self.candidates, identities, strict=False)]


class OriginEntry(Value, frozen=True, gc=False, tag="origin"):
    """The records before this one were copied from the run in the summary's `origin`."""

    reason: Literal["branch", "retry", "empty", "redo", "fork"]
    step: int
    tool: str | None = None
    """The `read` tool whose result had changed, or the tool that is tried again."""
    idempotency_keys: dict[int, str] = msgspec.field(default_factory=dict)
    """By position, the keys of the calls that are tried again."""
    answer_id: str | None = None
    """For a retry, its source's `State.answer_id`."""


class PinEntry(Value, frozen=True, gc=False, tag="pin"):
    model: str
    reason: Literal["won", "repinned", "moved", "inherited"] = "won"
    """Only format 1 has `inherited`, with which a follow-up was held to its parent's winner."""
    via: tuple[str, ...] = ()
    """The labels of the wrappers, if any, through which the model was reached."""

    @property
    def route(self) -> tuple[str, ...]:
        return *self.via, self.model


class AttemptEntry(Value, frozen=True, gc=False, tag="attempt"):
    step: int
    attempt: Attempt


class ResponseEntry(Value, frozen=True, gc=False, tag="response"):
    step: int
    model: str
    message: Message
    finish_reason: FinishReason = "stop"
    dropped_turns: int = 0
    """How many of the conversation's oldest turns the model was not sent, because they did not fit its context."""


class RepairEntry(Value, frozen=True, gc=False, tag="repair"):
    """The step's answer did not fit the output schema; this is what the model is told."""

    step: int
    text: str


class RejectionEntry(Value, frozen=True, gc=False, tag="rejection"):
    """The model's output was no good, so the next candidate starts afresh. This undoes the pin."""

    step: int
    """The steps up to this one, if there are any, are left out of the conversation."""
    model: str
    kind: Literal["invalid_output", "filtered"]


class CallEntry(Value, frozen=True, gc=False):
    step: int
    position: int
    name: str


class IntentEntry(CallEntry, frozen=True, tag="intent"):
    effect: Effect
    idempotency_key: str | None = None
    fingerprint: str | None = None
    """A digest of the tool and its arguments, to find the same call in other runs. Only guarded calls have one."""
    bindings: dict[str, str] = msgspec.field(default_factory=dict)
    """What the tool was bound to, such as a `partial`'s arguments. See `Tool.bindings`."""


class RaisedEntry(CallEntry, frozen=True, tag="fault"):
    """The tool raised after its intent, so its effect may or may not have happened."""

    error: str


class QuestionEntry(CallEntry, frozen=True, tag="question"):
    reason: Reason
    earlier_run: str | None = None
    earlier_at: Seconds | None = None
    earlier_result: str | None = None
    earlier_tool: str | None = None
    earlier_arguments: str | None = None
    cause: RepeatCause | Literal["import", "stale"] | None = None


class DecisionEntry(CallEntry, frozen=True, tag="decision"):
    question: str
    """The key of the question, or of the intent that was in doubt."""
    decision: Decision
    covers_later_calls: bool = False
    """The user has approved all of this run's code."""


class ResultEntry(CallEntry, frozen=True, tag="result"):
    content: str
    outcome: Outcome = "ok"
    effect: Effect | None = None
    seconds: Seconds | None = None
    media: tuple[Media, ...] = ()


Entry = (
    RequestEntry
    | OriginEntry
    | PinEntry
    | AttemptEntry
    | ResponseEntry
    | RepairEntry
    | RejectionEntry
    | IntentEntry
    | RaisedEntry
    | QuestionEntry
    | DecisionEntry
    | ResultEntry
)


class Record(msgspec.Struct, frozen=True, gc=False, tag="record"):
    seq: int
    key: str
    at: Seconds
    inherited: bool
    entry: Entry


class Header(msgspec.Struct, frozen=True):
    """What a run's row says of it from the start."""

    run_id: str
    line: str
    """The id of the first run of this request. Its branches share it; a fork starts a line of its own."""
    created_at: Seconds
    prompt: str
    named: int = 0
    sample: int = 1
    parent: str | None = None
    origin: str | None = None
    batch: str | None = None
    prompt_key: str = ""
    """Equal for runs that were asked the same, whatever their models, tools and sample."""
    imported: int = 0
    """How many of its first records came from an export. The decisions among them were made elsewhere."""
    batch_name: str = ""
    """The template of its batch, shortened."""


class Progress(msgspec.Struct, frozen=True):
    """What a run's row says of it now. It changes in the same transaction as the records."""

    status: Status
    updated_at: Seconds
    seq: int = 0
    model: str | None = None
    text: str | None = None
    error: str | None = None
    steps: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    wrote: int = 0
    simulated: int = 0
    tried: str = ""
    """See `models_tried`."""


def models_tried(attempts: Iterable[Attempt]) -> str:
    """Each model that was asked, once, with commas between them."""
    return ",".join(dict.fromkeys(attempt.model for attempt in attempts if attempt.outcome != "skipped"))


class Columns(NamedTuple):
    kind: str
    step: int | None = None
    position: int | None = None
    name: str | None = None
    """The model, or the tool."""
    outcome: str | None = None
    effect: str | None = None
    fingerprint: str | None = None
    http_status: int | None = None
    seconds: float | None = None
    first_output: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None


def columns_of(entry: Entry) -> Columns:
    kind = kind_of(entry)
    match entry:
        case AttemptEntry(step, attempt):
            return Columns(
                kind,
                step,
                name=attempt.model,
                outcome=attempt.outcome,
                http_status=attempt.http_status,
                seconds=attempt.seconds,
                first_output=attempt.first_output,
                input_tokens=attempt.usage.input_tokens if attempt.usage else None,
                output_tokens=attempt.usage.output_tokens if attempt.usage else None,
                cost=attempt.cost,
            )
        case CallEntry():
            return _call_columns(entry)
        case ResponseEntry(step, model):
            return Columns(kind, step, name=model, outcome=entry.finish_reason)
        case PinEntry(model, reason):
            return Columns(kind, name=model, outcome=reason)
        case RejectionEntry(step, model, outcome):
            return Columns(kind, step, name=model, outcome=outcome)
        case RepairEntry() | OriginEntry():
            return Columns(kind, entry.step)
    return Columns(kind)


def _call_columns(entry: Entry) -> Columns:
    assert isinstance(entry, CallEntry)
    call = partial(Columns, kind_of(entry), entry.step, entry.position, entry.name)
    match entry:
        case ResultEntry():
            return call(outcome=entry.outcome, effect=entry.effect, seconds=entry.seconds)
        case IntentEntry():
            return call(outcome="begun", effect=entry.effect, fingerprint=entry.fingerprint)
        case DecisionEntry():
            return call(outcome=entry.decision)
    return call(outcome="raised" if isinstance(entry, RaisedEntry) else "waiting")


def kind_of(entry: Entry) -> str:
    return str(entry.__struct_config__.tag)


def key_stem(entry: Entry) -> str:
    """A record's key. The second record of a run with the same stem gets `:2`, and so on."""
    if isinstance(entry, CallEntry):
        return f"step:{entry.step}:call:{entry.position}:{kind_of(entry)}"
    if isinstance(entry, AttemptEntry | ResponseEntry | RepairEntry):
        return f"step:{entry.step}:{kind_of(entry)}"
    return "cfg:model" if isinstance(entry, PinEntry) else kind_of(entry)


encode_entry = msgspec.json.Encoder().encode
decode_entry = msgspec.json.Decoder(Entry).decode
_canonical = msgspec.json.Encoder(order="sorted").encode


def digest(*values: Any) -> str:
    """16 hex digits of the SHA-256 of canonical JSON. Run ids are made of these, so it can never change."""
    return hashlib.sha256(_canonical(values)).hexdigest()[:16]


def prompt_key(request: RequestEntry, parents_key: str = "") -> str:
    return key_of_prompt(request.prompt, request.system, parents_key, request.history)


def key_of_prompt(prompt: Message, system: str | None, parents_key: str = "", history: tuple[Message, ...] = ()) -> str:
    return digest(prompt.parts, system, parents_key, *history)
