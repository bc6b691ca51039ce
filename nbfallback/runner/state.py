"""A run as a pure fold over its records, and what to do next. No I/O and no clock.

- A step is one response, the attempts that led to it, and the calls that it asked for.
- A call is known by step and position. It is finished by its result, and by nothing else.
- A `write` that began and has no result is in doubt: its intent is an open question.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from msgspec.structs import replace

from nbfallback.messages import UNKNOWN_OUTCOME, Attempt, CostTotal, Message, Text, ToolCall, ToolResult
from nbfallback.store.records import (
    AttemptEntry,
    CallEntry,
    DecisionEntry,
    Entry,
    Header,
    IntentEntry,
    OriginEntry,
    PinEntry,
    Progress,
    QuestionEntry,
    RaisedEntry,
    Reason,
    Record,
    RejectionEntry,
    RepairEntry,
    RequestEntry,
    ResponseEntry,
    ResultEntry,
    Status,
    key_stem,
    models_tried,
)

Action = Literal["ask", "call", "pause", "finish"]
NOT_RUN = "This call was not run."


@dataclass(slots=True)
class Call:
    step: int
    position: int
    request: ToolCall
    inherited: bool = False
    intent: IntentEntry | None = None
    tries: int = 0
    error: str | None = None
    """What it raised after its intent, which leaves its effect unknown."""
    question: QuestionEntry | None = None
    """What the call waits for, if anything."""
    question_key: str = ""
    last_answered: QuestionEntry | None = None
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

    @property
    def has_failed(self) -> bool:
        """Whether a tool with effects raised `ToolError`, and so did nothing."""
        return self.result is not None and self.result.outcome == "error" and self.result.effect != "read"

    @property
    def wrote(self) -> bool:
        """Whether it may have had an effect. A result that stands in for a write counts as one."""
        if self.result is None:
            return self.intent is not None
        return self.result.effect in ("idempotent", "write") and not self.has_failed

    def apply(self, entry: CallEntry, record: Record) -> None:
        match entry:
            case ResultEntry():
                self.result, self.question, self.inherited = entry, None, record.inherited
            case IntentEntry():
                self.intent, self.error = entry, None
                self.tries += 1
                if entry.effect == "write":
                    self.question, self.question_key = QuestionEntry(*self.address, "doubt"), record.key
            case RaisedEntry():
                self.error = entry.error
            case QuestionEntry():
                self.question, self.question_key, self.cleared = entry, record.key, frozenset()
            case DecisionEntry():
                if self.question and entry.decision in ("approve", "retry"):
                    self.cleared |= {self.question.reason}
                self.last_answered, self.question = self.question, None
                self.decisions = (*self.decisions, entry)

    def forget_approval(self) -> None:
        """If it has not been used, its question is open again."""
        if self.is_runnable and self.last_answered:
            self.question = self.last_answered
            if self.question.reason == "approval":
                self.question = replace(self.question, cause="import")
        self.cleared = frozenset()

    def as_part(self) -> ToolResult:
        if self.result is None:
            return ToolResult(self.request.id, self.name, UNKNOWN_OUTCOME if self.intent else NOT_RUN, is_error=True)
        is_error = self.result.outcome in ("error", "invalid", "denied")
        return ToolResult(self.request.id, self.name, self.result.content, is_error, self.result.media)


@dataclass(slots=True)
class Step:
    number: int
    attempts: list[Attempt] = field(default_factory=list)
    response: ResponseEntry | None = None
    calls: list[Call] = field(default_factory=list)
    repair: str | None = None
    inherited: bool = False
    is_rejected: bool = False
    """Its output was no good, and another model has started afresh."""

    def messages(self) -> list[Message]:
        if self.response is None or self.is_rejected:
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
        self.rejections: list[RejectionEntry] = []
        self.origin: OriginEntry | None = None
        self.is_fork = False
        self.has_approved_a_repeat = False
        self.belongs_elsewhere = False
        """It was imported, and the user has decided nothing about it here. It may be going on where it came from."""
        self.inherited_times: set[float] = set()
        self.simulated = False
        self.attempts: list[Attempt] = []
        """Its own, like the totals below: what a branch inherits is not spent twice."""
        self.input_tokens = self.output_tokens = 0
        self.cost = CostTotal()
        self._writes: set[tuple[int, int]] = set()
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
        if record.inherited:
            self.inherited_times.add(record.at)
        match entry := record.entry:
            case CallEntry():
                self._apply_to_call(entry, record)
            case AttemptEntry(number, attempt):
                self._apply_attempt(number, attempt, record.inherited)
            case ResponseEntry(number):
                step = self._step(number)
                step.response, step.inherited, self.answered = entry, record.inherited, number
                step.calls = [Call(number, at, call) for at, call in enumerate(entry.message.tool_calls)]
            case RepairEntry(number, text):
                self.steps[number - 1].repair = text
            case PinEntry():
                self.pin = entry
            case RejectionEntry():
                self._apply_rejection(entry)
            case OriginEntry():
                self.origin = entry
                self.is_fork |= entry.reason == "fork"
        if record.seq == self.header.imported:
            self._disown_decisions()

    def _apply_rejection(self, entry: RejectionEntry) -> None:
        self.pin = None
        self.rejections.append(entry)
        for step in self.steps[: entry.step]:
            step.is_rejected = True

    def _disown_decisions(self) -> None:
        """The records so far came by import. An approval among them may have been acted on where it was given."""
        self.belongs_elsewhere = True
        for call in self.calls:
            call.forget_approval()

    def _apply_to_call(self, entry: CallEntry, record: Record) -> None:
        call = self.steps[entry.step - 1].calls[entry.position]
        call.apply(entry, record)
        if call.wrote:
            self._writes.add((call.step, call.position))
        else:
            self._writes.discard((call.step, call.position))
        if isinstance(entry, DecisionEntry):
            self.belongs_elsewhere = False
            self.has_approved_a_repeat |= "repeat" in call.cleared

    def _step(self, number: int) -> Step:
        if number > len(self.steps):
            self.steps.append(Step(number))
        return self.steps[number - 1]

    def _apply_attempt(self, number: int, attempt: Attempt, inherited: bool) -> None:
        self._step(number).attempts.append(attempt)
        self.simulated |= attempt.simulated and attempt.outcome == "ok"
        if inherited:
            return
        self.attempts.append(attempt)
        self.cost.add_attempt(attempt)
        if attempt.usage:
            self.input_tokens += attempt.usage.input_tokens
            self.output_tokens += attempt.usage.output_tokens

    @property
    def pinned(self) -> str | None:
        return self.pin.model if self.pin else None

    @property
    def is_named(self) -> bool:
        """Whether the user gave it a name. A fork is stored as named too, because it is never rechecked."""
        return bool(self.header.named) and not self.is_fork

    @property
    def answer_id(self) -> str:
        """The id by which follow-ups know it. A retry that changed nothing keeps its source's, so that they replay."""
        if self.origin and self.origin.answer_id and self.steps[-1].inherited:
            return self.origin.answer_id
        return self.header.run_id

    @property
    def wrote(self) -> bool:
        return bool(self._writes)

    @property
    def failed_calls(self) -> list[Call]:
        """The calls that raised `ToolError` and were never made good by a call of that tool in a later step."""
        failed: list[Call] = []
        for step in self.steps:
            settled = {
                call.name for call in step.calls if call.wrote or (call.result and call.result.outcome == "denied")
            }
            failed = [call for call in failed if call.name not in settled]
            failed += [call for call in step.calls if call.has_failed]
        return failed

    @property
    def calls(self) -> list[Call]:
        return [call for step in self.steps for call in step.calls]

    @property
    def waiting(self) -> list[Call]:
        return [call for call in self.steps[-1].calls if call.question] if self.steps else []

    @property
    def answer(self) -> ResponseEntry | None:
        return self.steps[-1].response if self.next_action() == "finish" else None

    @property
    def last_response(self) -> ResponseEntry | None:
        return self.steps[self.answered - 1].response if self.answered else None

    @property
    def dropped_turns(self) -> int:
        return self.last_response.dropped_turns if self.last_response else 0

    @property
    def has_empty_answer(self) -> bool:
        answer = self.answer
        return answer is not None and answer.finish_reason != "filtered" and not answer.message.text.strip()

    @property
    def can_replace_an_answer(self) -> bool:
        """For a redo: it has a whole answer, or it has done or asked something that must not be hidden."""
        answer = self.answer
        is_whole = answer is not None and answer.finish_reason == "stop" and not self.has_empty_answer
        return is_whole or self.wrote or any(call.question or call.decisions for call in self.calls)

    @property
    def winner(self) -> str | None:
        """The label of the candidate that it is pinned to. For a chain inside a wrapper, that is the wrapper's."""
        return self.pin.route[0] if self.pin else None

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
            cost=self.cost.value,
            wrote=int(self.wrote),
            simulated=int(self.simulated),
            tried=models_tried(self.attempts),
        )
