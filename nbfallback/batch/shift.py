"""Rows at work: what they share, and how they are brought to a halt.

A halt lets a request or a tool that is under way finish and be saved, and cancels a run wherever it would next
start one or wait. So a halt never loses what was paid for, and never puts a write in doubt.
"""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import anyio
from anyio.lowlevel import checkpoint

from nbfallback.batch.budget import Budget
from nbfallback.batch.outcome import Outcome, answered, hits_every_row, stopped
from nbfallback.errors import LimitError, RunBusyError
from nbfallback.events import Event, Pinned, RetryScheduled, RunStarted
from nbfallback.fallback.health import CircuitBreaker
from nbfallback.messages import Attempt
from nbfallback.run import perform, run_of
from nbfallback.runner.config import AgentConfig, Crew, Host, OnRepeat
from nbfallback.runner.identity import prompt_message, propose
from nbfallback.runner.loop import Execution
from nbfallback.store.store import Store

_jitter = random.SystemRandom()


class Terms(NamedTuple):
    """What holds for every row."""

    config: AgentConfig
    batch: str
    sample: int
    on_repeat: OnRepeat
    run_ids: set[str]
    """Of all its rows, once they are planned."""


class Order(NamedTuple):
    prompt: str
    duplicate: int
    was_done: bool


class Shift:
    def __init__(self, store: Store, terms: Terms) -> None:
        self.store, self.terms = store, terms
        self.weather = CircuitBreaker(terms.config.chain.labels)
        self.budget = Budget(terms.config.limits.max_cost)
        self.halted = False
        self.fault: Exception | None = None
        """The first error that would hit every row."""
        self.first_writes: set[str] = set()
        self._hands: set[Hand] = set()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        yield

    def halt(self, fault: Exception | None = None) -> None:
        """Any thread may call it."""
        self.fault = self.fault or fault
        self.halted = True
        for hand in list(self._hands):
            hand.nudge()

    def may_request(self) -> bool:
        if not self.halted and (refusal := self.budget.refusal()):
            self.halt(refusal)
        return not self.halted

    async def take(self, order: Order, hand: "Hand") -> Outcome | None:
        """None if the row was halted. Raises `RunBusyError` if another worker has it."""
        self._hands.add(hand)
        try:
            with hand.scope:
                return await self._carry_out(order, hand)
            return None
        finally:
            self._hands.discard(hand)

    async def _carry_out(self, order: Order, hand: "Hand") -> Outcome:
        config, batch, sample, *_ = self.terms
        message = prompt_message(order.prompt)
        proposed = propose(self.store, config, message, sample=sample, batch=batch, duplicate=order.duplicate)
        execution = Execution(proposed, config)
        try:
            return answered(await perform(execution, Host(hand.hear, crew=hand)))
        except RunBusyError:
            raise
        except Exception as error:
            if isinstance(error, LimitError):
                if fault := error if config.limits.forbids_live_work else self.budget.refusal():
                    self.halt(fault)
            elif hits_every_row(error):
                self.halt(error)
            return stopped(run_of(execution), error)


class Hand(Crew):
    """One row's part in the shift."""

    def __init__(self, shift: Shift) -> None:
        self.batch, self.on_repeat = shift.terms.batch, shift.terms.on_repeat
        self.run_ids, self.first_writes = shift.terms.run_ids, shift.first_writes
        self.scope = anyio.CancelScope()
        self.attempts: list[Attempt] = []
        self._shift = shift
        self._loop = asyncio.get_running_loop()
        self._pin: str | None = None
        self._waiting = False

    def hear(self, event: Event) -> None:
        if type(event) is RunStarted:
            self._pin = event.pin
        elif type(event) is Pinned:
            self._pin = event.model
        elif type(event) is RetryScheduled:
            self._waiting = True
            self._stop_waiting()

    def nudge(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._stop_waiting)

    def _stop_waiting(self) -> None:
        if self._waiting and self._shift.halted:
            self.scope.cancel()

    async def before_request(self) -> None:
        shift = self._shift
        self._waiting = True
        while shift.may_request() and (seconds := shift.weather.wait(self._pin)) > 0:
            await anyio.sleep(seconds * _jitter.uniform(1, 1.2))  # or all would return in the same instant
        self._waiting = False
        await self.before_tools()

    async def before_tools(self) -> None:
        if self._shift.halted:
            self.scope.cancel()
            await checkpoint()

    def observe(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        self._shift.weather.observe(attempt)
        self._shift.budget.observe(attempt)

    def is_cooling(self, label: str) -> bool:
        return self._shift.weather.skips(label)
