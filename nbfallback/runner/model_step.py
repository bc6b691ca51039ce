"""One model step: limits, the pin, retries, and recording the response.

The first response and the pin are added together, so no commit holds one without the other. This is the
only retry layer.
"""

from nbfallback.errors import LimitError, ModelError, RunMismatchError
from nbfallback.events import AttemptEnded, Delta, Pinned, Restarted, RetryScheduled, StepStarted
from nbfallback.fallback.chain import Chain
from nbfallback.fallback.policy import is_retryable, retry_wait
from nbfallback.fallback.request import OpenAttempts
from nbfallback.messages import REPAIR_OPENING, Attempt, CostTotal, Message, Request, Response
from nbfallback.providers.model import Model
from nbfallback.runner.config import AgentConfig
from nbfallback.runner.context import Budget, RunContext
from nbfallback.runner.recorder import RunRecorder
from nbfallback.store.records import AttemptEntry, PinEntry, RepairEntry, ResponseEntry

REPAIR_TURNS = 2


class ModelStep:
    def __init__(self, recorder: RunRecorder, config: AgentConfig, context: RunContext) -> None:
        self._recorder, self._state, self._config, self._context = recorder, recorder.state, config, context
        # What a branch inherited counts against its limit, although it is not counted as its cost.
        spent = CostTotal(attempt for step in self._state.steps for attempt in step.attempts)
        self._budget = context.budget or Budget(config.options.max_cost, f"Run {recorder.id!r}", spent)
        self._history: list[Message] = recorder.opening_messages()
        """It keeps the same message objects from step to step, so that a codec encodes each only once."""
        self._steps_in_history = 0
        self._repairs = 0
        self._attempts: list[Attempt] = []
        """Those that the present step has made."""
        self._has_output = False

    def check_ready(self) -> None:
        """A winner that is not at hand is left to `ask`, by which time there is a run in the journal to repin."""
        if chain := self._chain():
            chain.check_ready()
            chain.check_request(Request((*self._recorder.opening_messages(),), tools=self._state.request.tools))
            self._budget.require_prices(chain)

    def _chain(self) -> Chain | None:
        """The candidates that may still be tried. None if the winner is not at hand."""
        pin, chain, repinned = self._state.pin, self._config.chain, self._config.repinned
        if pin is None:
            return chain
        label = pin.route[0]
        is_listed = label in chain.labels
        if repinned and repinned.spec == label and (pin.reason == "repinned" or not is_listed):
            return repinned
        return chain.only(label) if is_listed else None

    async def ask(self) -> None:
        """Add the next step's response. It is saved by the commit that comes before its first tool."""
        state, max_steps = self._state, self._config.options.max_steps
        await self._recorder.save()
        if state.answered >= max_steps:
            raise LimitError(
                f"Run {self._recorder.id!r} reached max_steps={max_steps} with no answer. "
                "Raise the limit and run it again: it continues from here."
            )
        number, self._attempts = state.answered + 1, []
        response = await self._respond(number, self._request())
        # These are added before any of the user's code runs, so that nothing can lose what was paid for.
        self._recorder.add(ResponseEntry(number, response.model, response.message, response.finish_reason))
        is_first = state.pin is None
        if is_first:
            self._recorder.add(PinEntry(response.model, via=response.via))
        complaint = self._complaint(response)
        if complaint:
            repair = f"{REPAIR_OPENING} {complaint}. Reply with the corrected JSON alone."
            self._recorder.add(RepairEntry(number, repair))
        self._context.emit(AttemptEnded(self._attempts[-1]))
        if is_first:
            self._context.emit(Pinned(response.model))
        if complaint:
            self._count_repair(response, complaint)

    def _request(self) -> Request:
        state, asked = self._state, self._state.request
        for step in state.steps[self._steps_in_history : state.answered]:
            self._history.extend(step.messages())
        self._steps_in_history = state.answered
        pin = state.pin.route if state.pin else ()
        shares_prefix = self._context.batch is not None and len(self._context.batch.lines) > 1
        return Request(tuple(self._history), asked.system, asked.tools, asked.output, pin, shares_prefix)

    def _complaint(self, response: Response) -> str | None:
        """Why a final answer does not fit the output schema."""
        output = self._config.output
        if output is None or response.tool_calls or response.finish_reason == "filtered":
            return None
        return output.complaint(response.text)

    def _count_repair(self, response: Response, complaint: str) -> None:
        self._repairs += 1
        if self._repairs > REPAIR_TURNS:
            message = f"After {REPAIR_TURNS} repair turns its answer still does not fit the schema: {complaint}."
            error = ModelError(message, kind="invalid_output", model=response.model, partial_text=response.text)
            error.attempts = response.attempts
            raise error

    async def _respond(self, number: int, request: Request) -> Response:
        chain, context = self._chain(), self._context
        if chain is None:
            raise self._winner_is_missing()
        retry = 0
        while True:
            await context.gate.before_request(self._state.pinned)
            if refusal := self._budget.refusal():
                raise refusal
            if not retry:
                context.emit(StepStarted(number))
            try:
                # A retry asks every candidate, because a cool-down must not be what fails a row.
                return await self._stream(chain if retry else chain.with_health(context.health), number, request)
            except ModelError as error:
                if self._has_output or not is_retryable(error) or retry >= self._config.options.retries:
                    self._explain(error)
                    raise
                retry += 1
                wait = retry_wait(retry, error.attempts)
            context.emit(RetryScheduled(wait, retry))
            await context.gate.wait_to_retry(wait)

    async def _stream(self, model: Model, number: int, request: Request) -> Response:
        """One round over the candidates. The winner's `AttemptEnded` is held back until its response is recorded."""
        open_attempts, self._has_output = OpenAttempts(), False
        try:
            async with model.stream(request) as stream:
                async for event in stream:
                    open_attempts.see(event)
                    if type(event) is AttemptEnded:
                        self._record(number, event.attempt)
                        if event.attempt.outcome == "ok":
                            continue
                    elif isinstance(event, Delta | Restarted):
                        self._has_output = not isinstance(event, Restarted)
                    self._context.emit(event)
                return await stream.result()
        finally:
            cancelled = open_attempts.cancel()
            for attempt in cancelled:
                self._record(number, attempt)
            for attempt in cancelled:
                self._context.emit(AttemptEnded(attempt))

    def _record(self, number: int, attempt: Attempt) -> None:
        self._attempts.append(attempt)
        self._recorder.add(AttemptEntry(number, attempt))
        self._budget.spent.add_attempt(attempt)
        if self._context.health:
            self._context.health.observe(attempt)
        if attempt.outcome not in ("ok", "skipped"):
            self._recorder.save_soon()

    def _winner_is_missing(self) -> RunMismatchError:
        labels, winner = self._config.chain.labels, self._state.pinned
        return RunMismatchError(
            f"Run {self._recorder.id!r} is pinned to {winner}, which is not among its models ({', '.join(labels)}). "
            f"Choose with the run's `repin({winner!r})` or `repin({labels[0]!r})`."
        )

    def _explain(self, error: ModelError) -> None:
        error.attempts = tuple(self._attempts)
        if self._has_output and is_retryable(error):
            error.advice = "It broke off after its first output, so no other model took over. Run it again."
        elif self._state.pin and is_retryable(error):
            error.advice = (
                f"The run is pinned to {self._state.pin.model}. Run it again later to continue, "
                "or move it to another model with its `repin` method."
            )
