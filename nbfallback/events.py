"""What a stream yields. A model yields deltas, a chain adds its attempts, and a run adds the rest."""

from nbfallback.messages import Attempt, Value


class TextDelta(Value, frozen=True, gc=False):
    text: str


class ReasoningDelta(Value, frozen=True, gc=False):
    text: str


class ToolCallDelta(Value, frozen=True, gc=False):
    """A piece of a tool call. `name` is set on its first piece."""

    position: int
    name: str = ""
    arguments: str = ""


class Restarted(Value, frozen=True):
    """Drop this step's output so far: `model` broke off, and the next candidate starts afresh."""

    model: str
    error: str


class AttemptStarted(Value, frozen=True):
    model: str
    hedged: bool = False
    """It joins an attempt that is still silent. Otherwise it is the only one that is open."""
    simulated: bool = False
    injected: bool = False
    note: str | None = None
    """Why it did not wait for the attempt that it joins, unless `hedge_after` is the reason."""


class AttemptEnded(Value, frozen=True):
    attempt: Attempt


class Waiting(Value, frozen=True):
    """A request is held back until the next `AttemptStarted`, for about this many seconds."""

    model: str
    reason: str
    """It completes the words "Waiting for <model>:", as in "it is rate limited"."""
    seconds: float


Delta = TextDelta | ReasoningDelta | ToolCallDelta
"""Never empty: any delta is real output, and commits a chain to its model."""
ModelEvent = Delta | Restarted | AttemptStarted | AttemptEnded | Waiting


class RunStarted(Value, frozen=True):
    run_id: str
    recorded_steps: int = 0
    """How many steps come from the journal."""
    replayed: bool = False
    pin: str | None = None


class StepStarted(Value, frozen=True):
    step: int


class RetryScheduled(Value, frozen=True):
    seconds: float
    round: int


class Pinned(Value, frozen=True):
    model: str


class ToolStarted(Value, frozen=True):
    step: int
    position: int
    name: str
    arguments: str


class ToolEnded(Value, frozen=True):
    step: int
    position: int
    name: str
    outcome: str
    content: str


Event = ModelEvent | RunStarted | StepStarted | RetryScheduled | Pinned | ToolStarted | ToolEnded
