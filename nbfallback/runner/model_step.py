"""One model step: limits, retries, and recording the response with the pin.

The first response and the pin are added together, so no commit holds one without the other. This is the
only retry layer. A conversation that does not fit the model's context is sent again without its oldest turns.
"""

from typing import Literal

import anyio
from msgspec.structs import replace

from nbfallback.errors import LimitError, ModelError, RunMismatchError
from nbfallback.events import AttemptEnded, Delta, Pinned, Restarted, RetryScheduled, StepStarted
from nbfallback.fallback.admission import Traffic, current_traffic
from nbfallback.fallback.attempt import OpenAttempts
from nbfallback.fallback.policy import is_retryable, is_worth_retrying, retry_wait
from nbfallback.messages import REPAIR_OPENING, Attempt, CostTotal, Message, Request, Response
from nbfallback.runner.budget import Budget
from nbfallback.runner.candidates import Candidates, Route
from nbfallback.runner.config import AgentConfig
from nbfallback.runner.context import RunContext
from nbfallback.runner.history import how_many_to_drop
from nbfallback.runner.recorder import RunRecorder
from nbfallback.store.records import AttemptEntry, PinEntry, RejectionEntry, RepairEntry, ResponseEntry

REPAIR_TURNS = 2


class ModelStep:
    def __init__(self, recorder: RunRecorder, config: AgentConfig, context: RunContext) -> None:
        self._recorder, self._state, self._config, self._context = recorder, recorder.state, config, context
        self._parent = recorder.earlier_turns[-1] if recorder.earlier_turns else None
        self._candidates = Candidates(self._state, config, self._parent)
        # What a branch inherited counts against its limit, although it is not counted as its cost.
        spent = CostTotal(attempt for step in self._state.steps for attempt in step.attempts)
        self._budget = context.budget or Budget(config.options.max_cost, f"Run {recorder.id!r}", spent)
        self._start_conversation()
        self._attempts: list[Attempt] = []
        """Those that the present step has made."""
        self._has_output = False

    def _start_conversation(self) -> None:
        self._repairs = 0
        self._leave_out(self._turns_known_not_to_fit())

    def _leave_out(self, turns: int) -> None:
        self._dropped_turns, self._steps_in_history = turns, 0
        self._history: list[Message] = self._recorder.opening_messages(turns)
        """It keeps the same message objects from step to step, so that a codec encodes each only once."""

    def _turns_known_not_to_fit(self) -> int:
        """What was dropped for the latest response stays dropped, unless another model is asked now."""
        latest = self._state.last_response or (self._parent and self._parent.last_response)
        route = self._candidates.route()
        if not (latest and route):
            return 0
        asked_first = route.pin or route.preferred or route.chain.labels[:1]
        return latest.dropped_turns if asked_first[-1] == latest.model else 0

    def check_ready(self) -> None:
        """A winner that is not at hand is left to `ask`, by which time there is a run in the journal to repin."""
        if route := self._candidates.route():
            chain = self._config.chain if self._config.options.pin == "prefer" else route.chain
            chain.check_ready()
            chain.check_request(Request(tuple(self._history), tools=self._state.request.tools))
            self._budget.require_prices(chain)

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
        response = await self._respond_within_context(number)
        try:
            complaint = self._complaint(response)
        except BaseException:  # A validator of the user's has failed, which must not lose what was paid for.
            self._accept(number, response, complaint=None)
            raise
        problem = self._problem(response, complaint)
        label = (*response.via, response.model)[0]
        if problem and self._candidates.falls_back_from(label, problem):
            self._reject(number, label, problem)
            return
        if problem and response.finish_reason == "length":  # A repair would be cut off at the same place.
            self._fail_last_attempt(number, problem)
        else:
            self._accept(number, response, complaint)
        if problem and problem.kind == "invalid_output":
            problem.attempts = tuple(self._attempts)
            raise problem

    async def _respond_within_context(self, number: int) -> Response:
        """What is dropped is recorded with the response, so a run that gets none starts with all its turns again."""
        while True:
            try:
                return await self._respond(number, self.request())
            except ModelError as error:
                # The history of a batch is its examples, which all rows must have alike.
                if error.kind != "context_overflow" or self._state.header.batch:
                    raise
                droppable = self._recorder.turns_before()[self._dropped_turns :]
                if not droppable:
                    if self._dropped_turns:
                        error.advice = f"It does not fit even without the earlier turns. {error.advice}"
                    raise
                self._leave_out(self._dropped_turns + how_many_to_drop(droppable))
                if self._has_output:  # Some servers tell of an overflow only at the end of a reply.
                    self._context.emit(Restarted(error.model or "", error.message))

    def request(self) -> Request:
        """What the next step sends."""
        state, asked = self._state, self._state.request
        for step in state.steps[self._steps_in_history : state.answered]:
            self._history.extend(step.messages())
        self._steps_in_history = state.answered
        request = Request(tuple(self._history), asked.system, asked.tools, asked.output)
        opening = self._context.batch.shared_opening if self._context.batch else None
        return request if opening is None else replace(request, shares_prefix=True, shared_opening=opening)

    def _complaint(self, response: Response) -> str | None:
        """Why a final answer does not fit the output schema."""
        output = self._config.output
        if output is None or response.tool_calls or response.finish_reason == "filtered":
            return None
        return output.complaint(response.text)

    def _problem(self, response: Response, complaint: str | None) -> ModelError | None:
        """What is wrong with a response that no repair turn will put right."""
        advice = None
        kind: Literal["filtered", "invalid_output"] = "invalid_output"
        if response.finish_reason == "filtered" and not response.tool_calls:
            kind, message = "filtered", "The provider's content filter withheld the answer."
        elif complaint and response.finish_reason == "length":
            message = "The answer was cut off at the token limit, before it was complete."
            advice = "Raise max_tokens, which a model's reasoning counts against too, or ask for less."
        elif complaint and self._repairs >= REPAIR_TURNS:
            message = f"After {REPAIR_TURNS} repair turns its answer still does not fit the schema: {complaint}."
        else:
            return None
        error = ModelError(message, kind=kind, model=response.model, partial_text=response.text)
        error.advice = advice or error.advice
        return error

    def _accept(self, number: int, response: Response, complaint: str | None) -> None:
        """The records are added before any observer runs, so that nothing can lose what was paid for."""
        self._recorder.add(AttemptEntry(number, self._attempts[-1]))
        self._recorder.add(
            ResponseEntry(number, response.model, response.message, response.finish_reason, self._dropped_turns)
        )
        pin, route = self._state.pin, (*response.via, response.model)
        # A pin that names only a wrapper is kept by whichever model inside it answers.
        is_new_winner = pin is None or route[: len(pin.route)] != pin.route
        if is_new_winner:
            self._recorder.add(PinEntry(response.model, "moved" if pin else "won", response.via))
        if complaint:
            self._repairs += 1
            repair = f"{REPAIR_OPENING} {complaint}. Reply with the corrected JSON alone."
            self._recorder.add(RepairEntry(number, repair))
        self._context.emit(AttemptEnded(self._attempts[-1]))
        if is_new_winner:
            self._context.emit(Pinned(response.model))

    def _reject(self, number: int, label: str, problem: ModelError) -> None:
        kind: Literal["filtered", "invalid_output"] = "filtered" if problem.kind == "filtered" else "invalid_output"
        self._recorder.add(RejectionEntry(number - 1, label, kind))
        self._start_conversation()
        self._fail_last_attempt(number, problem)
        self._context.emit(Restarted(label, problem.message))

    def _fail_last_attempt(self, number: int, problem: ModelError) -> None:
        failed = {"outcome": problem.kind, "error": problem.message, "partial_text": problem.partial_text}
        self._attempts[-1] = replace(self._attempts[-1], **failed)
        self._recorder.add(AttemptEntry(number, self._attempts[-1]))
        self._context.emit(AttemptEnded(self._attempts[-1]))

    async def _respond(self, number: int, request: Request) -> Response:
        route = self._candidates.route()
        if route is None:
            raise self._winner_is_missing()
        if outage := self._known_outage(route):
            route = self._candidates.route_if_moving(outage, skip_winner=False) or route
        retry = 0
        while True:
            try:
                return await self._round(number, request, route, is_retry=retry > 0)
            except ModelError as error:
                if self._has_output:
                    self._explain(error)
                    raise
                may_retry = retry < self._config.options.retries and is_worth_retrying(error)
                stays_down = not may_retry or self._known_outage(route) is not None
                if route.pin and stays_down and (onward := self._candidates.route_if_moving(error, skip_winner=True)):
                    route, retry = onward, 0
                    continue
                if not may_retry or (stays_down and self._state.origin and self._state.origin.reason == "redo"):
                    self._explain(error)
                    raise
                retry += 1
                wait = retry_wait(retry, error.attempts)
            self._context.emit(RetryScheduled(wait, retry))
            async with self._context.gate.waiting():
                await anyio.sleep(wait)

    def _known_outage(self, route: Route) -> ModelError | None:
        """The latest error of the winner, if the run is pinned and its winner is known to be down."""
        winner = route.chain.candidates[0]
        health = self._context.health.of(winner.label, winner.model)
        failure = health.failure
        return failure.error if route.pin and health.is_down and failure else None

    async def _round(self, number: int, request: Request, route: Route, is_retry: bool) -> Response:
        """One round over the candidates."""
        context = self._context
        traffic = Traffic(
            health=context.health,
            batch=context.traffic,
            preferred=route.preferred,
            may_retry=self._config.options.retries > 0,
            is_retry=is_retry,
            waiting=context.gate.waiting,
        )
        async with self._budget.reserving(route.chain, request, self._attempts, context.gate.waiting):
            await context.gate.before_request()
            if refusal := self._budget.refusal():
                raise refusal
            if not self._attempts:
                context.emit(StepStarted(number))
            before = current_traffic.set(traffic)
            try:
                return await self._stream(number, replace(request, pin=route.pin), route)
            finally:
                current_traffic.reset(before)

    async def _stream(self, number: int, request: Request, route: Route) -> Response:
        """The winner's attempt is not recorded here: whether it counts as an answer depends on its response."""
        open_attempts, self._has_output = OpenAttempts(), False
        answered: Attempt | None = None
        try:
            async with route.chain.stream(request) as stream:
                async for event in stream:
                    open_attempts.see(event)
                    if type(event) is AttemptEnded:
                        if event.attempt.outcome == "ok":
                            self._record(number, answered)
                            answered = event.attempt
                            continue
                        self._record(number, event.attempt)
                    elif isinstance(event, Delta | Restarted):
                        self._has_output = not isinstance(event, Restarted)
                    self._context.emit(event)
                response = await stream.result()
        except BaseException:
            self._record(number, answered)  # A wrapper has failed after the chain inside it had answered.
            raise
        finally:
            cancelled = open_attempts.cancel()
            for attempt in cancelled:
                self._record(number, attempt)
            for attempt in cancelled:
                self._context.emit(AttemptEnded(attempt))
        assert answered
        self._count(answered)
        return response

    def _count(self, attempt: Attempt) -> None:
        self._attempts.append(attempt)
        self._budget.spent.add_attempt(attempt)

    def _record(self, number: int, attempt: Attempt | None) -> None:
        if attempt is None:
            return
        self._count(attempt)
        self._recorder.add(AttemptEntry(number, attempt))
        if attempt.outcome != "skipped":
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
            has_others = len(self._config.chain.labels) > 1
            way_on = "give pin='prefer' (--pin prefer)" if has_others else "add a fallback model and pin='prefer'"
            error.advice = (
                f"The run is pinned to {self._state.pin.model}. Run it again later to continue. "
                f"To go on with another model, {way_on}, or use the run's `repin` method."
            )
