"""One model step: limits, the pin, retries, and recording the response.

The first response and the pin are added together, so no commit holds one without the other. This is the
only retry layer.
"""

from contextlib import aclosing
from functools import cached_property

import anyio

from nbfallback.errors import LimitError, ModelError, RunMismatchError
from nbfallback.events import AttemptEnded, AttemptStarted, Pinned, RetryScheduled, StepStarted
from nbfallback.fallback.chain import Chain
from nbfallback.fallback.policy import is_retryable, retry_wait
from nbfallback.fallback.relay import Relay
from nbfallback.messages import REPAIR_OPENING, Attempt, Message, Request, Response, Usage
from nbfallback.runner.config import AgentConfig, Host
from nbfallback.runner.live import repinned
from nbfallback.runner.recorder import RunRecorder
from nbfallback.store.records import AttemptEntry, PinEntry, RepairEntry, ResponseEntry

REPAIR_TURNS = 2


def require_prices(chain: Chain) -> None:
    for candidate in chain.candidates:
        price = getattr(candidate.model, "price", None)
        if price is None or price(Usage(1, 1)) is None:
            raise unknown_price(candidate.label)


def unknown_price(label: str) -> LimitError:
    return LimitError(
        f"max_cost can't be kept: the price of {label} is unknown. "
        "Give it with `resolve_model(..., prices=...)` or a `price` method, or drop max_cost."
    )


class ModelStep:
    def __init__(self, recorder: RunRecorder, config: AgentConfig, host: Host) -> None:
        self._recorder, self._state, self._config, self._host = recorder, recorder.state, config, host
        self._told = 0
        """How many steps are in `_history`, which keeps its messages so that each is encoded once."""
        self._repairs = 0

    @cached_property
    def _history(self) -> list[Message]:
        return self._recorder.opening_messages()

    def _chain(self) -> Chain | None:
        """The candidates that may still be tried. None if the winner is not at hand."""
        pin, chain = self._state.pin, self._config.chain
        if pin is None:
            return chain
        listed = chain.only(pin.model) if pin.model in chain.labels else None
        chosen = repinned.get((self._recorder.store.token, pin.model))
        return (chosen or listed) if pin.reason == "repinned" else (listed or chosen)

    def _pin_lost(self) -> RunMismatchError:
        labels, winner = self._config.chain.labels, self._state.pinned
        return RunMismatchError(
            f"Run {self._recorder.id!r} is pinned to {winner}, which is not among its models ({', '.join(labels)}). "
            f"Choose with `run.repin({winner!r})` or `run.repin({labels[0]!r})`."
        )

    def check_ready(self) -> None:
        """A lost pin is left to `ask`, by which time there is a run in the journal to repin."""
        if chain := self._chain():
            chain.check_ready()
            if self._config.limits.max_cost is not None:
                require_prices(chain)

    def _check_limits(self) -> None:
        state, limits = self._state, self._config.limits
        if state.answered >= limits.max_steps:
            raise LimitError(
                f"Run {self._recorder.id!r} reached max_steps={limits.max_steps} with no answer. "
                "Raise the limit and run it again: it continues from here."
            )
        if limits.max_cost is None:
            return
        if state.unpriced:
            raise unknown_price(state.unpriced)
        if (spent := state.known_cost + state.inherited_cost) >= limits.max_cost:
            raise LimitError(
                f"Run {self._recorder.id!r} has spent ${spent:.4g}, and max_cost is ${limits.max_cost:g}. "
                "Raise the limit and run it again: it continues from here."
            )

    async def ask(self) -> None:
        """Add the next step's response. It is saved by the commit that comes before its first tool."""
        state, asked = self._state, self._state.request
        for step in state.steps[self._told : state.answered]:
            self._history.extend(step.messages())
        self._told, number = state.answered, state.answered + 1
        await self._recorder.save()
        self._check_limits()
        self._host.emit(StepStarted(number))
        request = Request(tuple(self._history), asked.system, asked.tools, asked.output)
        response, won = await self._respond(number, request)
        # Added before any code of the user's runs, so that nothing can lose what was paid for.
        self._recorder.add(ResponseEntry(number, response.model, response.message, response.finish_reason))
        if first := state.pin is None:
            self._recorder.add(PinEntry(response.model))
        output = None if response.tool_calls or response.finish_reason == "filtered" else self._config.output
        if complaint := output and output.complaint(response.text):
            self._recorder.add(
                RepairEntry(number, f"{REPAIR_OPENING} {complaint}. Reply with the corrected JSON alone.")
            )
        self._host.emit(AttemptEnded(won))
        if first:
            self._host.emit(Pinned(response.model))
        if complaint:
            self._count_repair(response, complaint)

    def _count_repair(self, response: Response, complaint: str) -> None:
        self._repairs += 1
        if self._repairs > REPAIR_TURNS:
            message = f"After {REPAIR_TURNS} repair turns its answer still does not fit the schema: {complaint}."
            error = ModelError(message, kind="invalid_output", model=response.model, partial_text=response.text)
            error.attempts = response.attempts
            raise error

    async def _respond(self, number: int, request: Request) -> tuple[Response, Attempt]:
        chain, host = self._chain(), self._host
        if chain is None:
            raise self._pin_lost()
        attempts: list[Attempt] = []

        def observe(event: AttemptStarted | AttemptEnded) -> None:
            if isinstance(event, AttemptEnded):
                attempts.append(event.attempt)
                self._recorder.add(AttemptEntry(number, event.attempt))
                host.crew.observe(event.attempt)
                if event.attempt.outcome == "ok":
                    return
                if event.attempt.outcome != "skipped":
                    self._recorder.save_soon()
            host.emit(event)

        retry = 0
        while True:
            await host.crew.before_request()
            # A retry asks every candidate: a cool-down must not be what fails a row.
            relay = Relay(chain.candidates, request, observe, None if retry else host.crew.is_cooling)
            try:
                async with aclosing(relay.reply()) as reply:
                    async for item in reply:
                        if isinstance(item, Response):
                            return item, next(each for each in item.attempts if each.outcome == "ok")
                        host.emit(item)
            except ModelError as error:
                if relay.committed or not is_retryable(error) or retry >= self._config.limits.retries:
                    raise self._explained(error, attempts, relay.committed) from error.__cause__
            retry += 1
            wait = retry_wait(retry, relay.attempts)
            host.emit(RetryScheduled(wait, retry))
            await anyio.sleep(wait)
            self._check_limits()

    def _explained(self, error: ModelError, attempts: list[Attempt], committed: bool) -> ModelError:
        error.attempts = tuple(attempts)
        if committed and is_retryable(error):
            error.advice = "It broke off after its first output, so no other model took over. Run it again."
        elif self._state.pin and is_retryable(error):
            error.advice = (
                f"The run is pinned to {self._state.pin.model}. Run it again later to continue, "
                "or move it to another model with `run.repin(spec)`."
            )
        return error
