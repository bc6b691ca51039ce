"""Every error that nbfallback raises. Each message says what to do next.

NbfallbackError
├── UsageError          a mistake in a name, flag or argument; nothing was sent or written
├── ModelError          a model failed; `kind` says how
├── ToolError           raised by a tool to say that nothing was done
├── JournalError        the journal can't be read or written
├── LimitError          `max_steps`, `max_cost` or replay-only mode stopped a run
├── RunBusyError        another worker has the run
├── RunMismatchError    the name belongs to another request
├── RunPausedError      the run waits for a decision
└── RunUnfinishedError  the answer of a run that has none was asked for
"""

from collections.abc import Sequence
from typing import Any, Literal

from nbfallback.messages import Attempt, Usage
from nbfallback.text import clip, did_you_mean

ErrorKind = Literal[
    "rate_limit",
    "quota",
    "overloaded",
    "server",
    "timeout",
    "network",
    "incomplete",  # the stream ended with no finish signal
    "malformed",  # the reply is not what the protocol promises
    "auth",
    "not_found",
    "context_overflow",
    "filtered",
    "bad_request",
    "invalid_output",  # the answer does not fit the output schema
]


class NbfallbackError(Exception):
    run: Any = None
    """The unfinished `Run`, when the error stopped one."""
    partial: Any = None
    """The rows so far, when it stopped a batch."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A run holds a database connection, which can't cross to another process.
        return type(self), self.args, {name: value for name, value in vars(self).items() if name != "run"}


class UsageError(NbfallbackError, ValueError):
    pass


class ModelError(NbfallbackError):
    def __init__(
        self,
        message: str,
        *,
        kind: ErrorKind = "server",
        http_status: int | None = None,
        retry_after: float | None = None,
        model: str | None = None,
        partial_text: str = "",
        usage: Usage | None = None,
        cost: float | None = None,
        injected: bool = False,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.kind = kind
        self.http_status = http_status
        self.retry_after = retry_after
        self.model = model
        self.partial_text = partial_text
        self.usage = usage
        self.cost = cost
        self.injected = injected
        self.attempts: tuple[Attempt, ...] = ()
        self.advice = _ADVICE.get(kind, "Run it again later, or add a fallback model.")

    def __str__(self) -> str:
        headline = f"{self.model or 'The model'} failed: {describe(self.kind, self.http_status)}. {self.message}"
        if len(self.attempts) < 2:
            return f"{headline}\n{self.advice}"
        tried = dict.fromkeys(f"{each.model} ({describe(each.outcome, each.http_status)})" for each in self.attempts)
        return f"{headline}\n{len(self.attempts)} attempts: {', '.join(tried)}.\n{self.advice}"


class ToolError(NbfallbackError):
    """Raise it in a tool when nothing was done. The model is told, and may try something else."""


class JournalError(NbfallbackError):
    pass


class LimitError(NbfallbackError):
    pass


class RunBusyError(NbfallbackError):
    pass


class RunMismatchError(NbfallbackError):
    pass


class RunPausedError(NbfallbackError):
    pass


class RunUnfinishedError(NbfallbackError):
    pass


class NbfallbackWarning(UserWarning):
    """An answer came back, but it can't be taken at face value: a write failed, say, or its data has changed."""


_ADVICE = {
    "auth": "Check this provider's key. A refused key does not fall back, which would hide it.",
    "not_found": "Check the model's name and the endpoint.",
    "quota": "Top up the account, or add a fallback model.",
    "context_overflow": "Shorten the prompt, or use `fall_back_on` to pass it to a larger model.",
    "filtered": "Reword the prompt.",
    "bad_request": "Change the prompt, tools or settings that the provider refused.",
    "invalid_output": "Run it again for more repair turns, or simplify the schema.",
}


def describe(outcome: str, http_status: int | None = None) -> str:
    """An attempt's outcome in words, such as `429 rate limit`."""
    words = {"server": "server error", "network": "network error", "auth": "key refused"}.get(outcome, outcome)
    return f"{http_status or ''} {words.replace('_', ' ')}".strip()


def require_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        *others, last = map(repr, choices)
        listed = f"{', '.join(others)} or {last}" if others else last
        raise UsageError(f"{name} is {listed}, not {clip(repr(value), 40)}.{did_you_mean(str(value), choices)}")


def require_number(name: str, value: Any, least: float, whole: bool = False) -> None:
    """Refuse an argument that is no number, or too small. NumPy's numbers count."""
    kind, conversion = ("whole number", "__index__") if whole else ("number", "__float__")
    if not (hasattr(value, conversion) and least <= value < 2**53):
        raise UsageError(f"{name} is a {kind}, {least} or more, not {value!r}.")
