"""A run as a pure fold over its records, and what to do next. No I/O and no clock.

- A step is one response, the attempts that led to it, and the calls that it asked for.
- A call is known by step and position. It is finished by its result, and by nothing else.
- A `write` that began and has no result is in doubt: its intent is an open question.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from nbfallback.messages import Attempt, Message, Text, ToolCall, ToolResult
from nbfallback.store.records import (
    AttemptEntry,
    CallEntry,
    DecisionEntry,
    Entry,
    FaultEntry,
    Header,
    IntentEntry,
    OriginEntry,
    PinEntry,
    Progress,
    QuestionEntry,
    Reason,
    Record,
    RepairEntry,
    RequestEntry,
    ResponseEntry,
    ResultEntry,
    Status,
    key_stem,
)

Action = Literal["ask", "call", "pause", "finish"]
UNKNOWN_OUTCOME = "This call was interrupted, and its outcome is unknown. Do not assume that it failed."
NOT_RUN = "This call was not run."


@dataclass(slots=True)
class Call:
    step: int
    position: int
    request: ToolCall
    inherited: bool = False
    intent: IntentEntry | None = None
    tries: int = 0
    fault: str | None = None
    question: QuestionEntry | None = None
    """What the call waits for, if anything."""
    question_key: str = ""
    cleared: frozenset[Reason] = frozenset()
    """The questions that were answered with "go ahead"."""
    decisions: tuple[DecisionEntry, ...] = ()
    result: ResultEntry | None = None

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def arguments(self) -> str:
        return self.request.arguments

    @property
    def address(self) -> tuple[int, int, str]:
        """The fields with which each of this call's entries starts."""
        return self.step, self.position, self.request.name

    @property
    def is_runnable(self) -> bool:
        return self.result is None and self.question is None

    def apply(self, entry: CallEntry, record: Record) -> None:
        match entry:
            case ResultEntry():
                self.result, self.question, self.inherited = entry, None, record.inherited
            case IntentEntry():
                self.intent, self.tries, self.fault = entry, self.tries + 1, None
                if entry.effect == "write":
                    self.question, self.question_key = QuestionEntry(*self.address, "doubt"), record.key
            case FaultEntry():
                self.fault = entry.error
            case QuestionEntry():
                self.question, self.question_key, self.cleared = entry, record.key, frozenset()
            case DecisionEntry():
                if self.question and entry.decision in ("approve", "retry"):
                    self.cleared |= {self.question.reason}
                self.question, self.decisions = None, (*self.decisions, entry)

    def as_part(self) -> ToolResult:
        if self.result is None:
            return ToolResult(self.request.id, self.name, UNKNOWN_OUTCOME if self.intent else NOT_RUN, True)
        failed = self.result.outcome in ("error", "invalid", "denied")
        return ToolResult(self.request.id, self.name, self.result.content, failed)


@dataclass(slots=True)
class Step:
    number: int
    attempts: list[Attempt] = field(default_factory=list)
    response: ResponseEntry | None = None
    calls: list[Call] = field(default_factory=list)
    repair: str | None = None
    inherited: bool = False

    def messages(self) -> list[Message]:
        if self.response is None:
            return []
        if self.calls:
            return [self.response.message, Message("tool", tuple(call.as_part() for call in self.calls))]
        if self.repair:
            return [self.response.message, Message("user", (Text(self.repair),))]
        return [self.response.message]


class State:
    def __init__(self, header: Header, records: Iterable[Record] = ()) -> None:
        self.header = header
        self.records: list[Record] = []
        self._keys: set[str] = set()
        self.steps: list[Step] = []
        self.answered = 0
        """How many steps have a response."""
        self.pin: PinEntry | None = None
        self.origin: OriginEntry | None = None
        self.wrote = False
        self.simulated = False
        self.attempts: list[Attempt] = []
        """Its own, like the totals below: what a branch inherits is not spent twice."""
        self.input_tokens = self.output_tokens = 0
        self.known_cost = self.inherited_cost = 0.0
        self.unpriced: str | None = None
        """A model that answered at an unknown price."""
        for record in records:
            self.apply(record)

    @cached_property
    def request(self) -> RequestEntry:
        entry = self.records[0].entry
        assert isinstance(entry, RequestEntry)
        return entry

    def draft(self, entry: Entry, at: float, inherited: bool = False) -> Record:
        """The record that `entry` would be if it came next."""
        key = stem = key_stem(entry)
        number = 1
        while key in self._keys:
            number += 1
            key = f"{stem}:{number}"
        return Record(len(self.records) + 1, key, at, inherited, entry)

    def add(self, entry: Entry, at: float, inherited: bool = False) -> None:
        self.apply(self.draft(entry, at, inherited))

    def apply(self, record: Record) -> None:
        self.records.append(record)
        self._keys.add(record.key)
        match entry := record.entry:
            case CallEntry():
                self.steps[entry.step - 1].calls[entry.position].apply(entry, record)
                # A result that stands in for a write counts: branching would reach the write again.
                self.wrote = self.wrote or getattr(entry, "effect", None) in ("idempotent", "write")
            case AttemptEntry(number, attempt):
                self._step(number).attempts.append(attempt)
                self.simulated = self.simulated or (attempt.simulated and attempt.outcome == "ok")
                if record.inherited:
                    self.inherited_cost += attempt.cost or 0.0
                else:
                    self._spend(attempt)
            case ResponseEntry(number):
                step = self._step(number)
                step.response, step.inherited, self.answered = entry, record.inherited, number
                step.calls = [Call(number, at, call) for at, call in enumerate(entry.message.tool_calls)]
            case RepairEntry(number, text):
                self.steps[number - 1].repair = text
            case PinEntry():
                self.pin = entry
            case OriginEntry():
                self.origin = entry

    def _step(self, number: int) -> Step:
        if number > len(self.steps):
            self.steps.append(Step(number))
        return self.steps[number - 1]

    def _spend(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        self.known_cost += attempt.cost or 0.0
        if attempt.cost is None and attempt.outcome == "ok":
            self.unpriced = attempt.model
        if attempt.usage:
            self.input_tokens += attempt.usage.input_tokens
            self.output_tokens += attempt.usage.output_tokens

    @property
    def pinned(self) -> str | None:
        return self.pin.model if self.pin else None

    @property
    def cost(self) -> float | None:
        return None if self.unpriced else self.known_cost

    @property
    def calls(self) -> list[Call]:
        return [call for step in self.steps for call in step.calls]

    @property
    def waiting(self) -> list[Call]:
        return [call for call in self.steps[-1].calls if call.question] if self.steps else []

    @property
    def answer(self) -> ResponseEntry | None:
        return self.steps[-1].response if self.next_action() == "finish" else None

    def next_action(self) -> Action:
        last = self.steps[-1] if self.steps else None
        if last is None or last.response is None or last.repair:
            return "ask"
        if not last.calls:
            return "finish"
        if any(call.is_runnable for call in last.calls):
            return "call"
        return "pause" if self.waiting else "ask"

    def messages(self) -> list[Message]:
        """This run's part of the conversation. Every call in it has exactly one result."""
        return [self.request.prompt, *(message for step in self.steps for message in step.messages())]

    def progress(self, status: Status, now: float, error: str | None = None) -> Progress:
        answer = self.answer
        return Progress(
            status=status,
            updated_at=now,
            seq=len(self.records),
            model=answer.model if answer else self.pinned,
            text=answer.message.text if answer else None,
            error=error,
            steps=self.answered,
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            cost=self.cost,
            wrote=int(self.wrote),
            simulated=int(self.simulated),
        )
