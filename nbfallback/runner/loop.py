"""Taking a run as far as it can go: find it, recheck it, replay it or claim it, then step.

A replay takes no claim and writes nothing, so it needs no key and works on a read-only journal.
"""

from collections.abc import Callable, Sequence

from nbfallback.errors import LimitError
from nbfallback.events import RunStarted, TextDelta
from nbfallback.messages import Attempt
from nbfallback.runner.config import AgentConfig, Host
from nbfallback.runner.decisions import decide, open_questions, paused
from nbfallback.runner.identity import require_same
from nbfallback.runner.live import remember
from nbfallback.runner.model_step import ModelStep
from nbfallback.runner.recheck import Rechecker
from nbfallback.runner.recorder import OvertakenError, RunRecorder
from nbfallback.runner.state import Call, State
from nbfallback.runner.tool_step import ToolStep
from nbfallback.store.records import Entry, QuestionEntry

CLAIM_TRIES = 8


async def amend(recorder: RunRecorder, entries: Callable[[State], list[Entry]], ttl: float) -> RunRecorder:
    """Add to a run, or save a new one, without taking a step. `entries` sees the run as it is now."""
    for tries_left in reversed(range(CLAIM_TRIES)):
        current = RunRecorder.find(recorder.store, recorder.id) or recorder.anew()
        added = entries(current.state)
        if current.seen and not added:
            break
        try:
            async with current.claimed(ttl):
                await current.save(*added)
            break
        except OvertakenError:
            if not tries_left:
                raise
    return current


class Execution:
    def __init__(self, proposed: RunRecorder, config: AgentConfig, parents_stale: Sequence[Call] = ()) -> None:
        self._proposed, self.config = proposed, config
        self._host: Host
        self.recorder: RunRecorder | None = None
        """The run that the request turned out to be, once that is in the journal."""
        self.replayed = False
        self.earlier_attempts: tuple[Attempt, ...] = ()
        self.stale = list(parents_stale)
        self._carried: list[tuple[str, str]] = []
        """The tool and arguments of each call that was approved in a run that has now given way to a branch."""

    async def run(self, host: Host) -> None:
        self._host = host
        rechecker = Rechecker(self.config, self._host)
        for tries_left in reversed(range(CLAIM_TRIES)):
            try:
                return await self._run(rechecker)
            except OvertakenError:
                self.recorder = None
                if not tries_left:
                    raise

    async def _run(self, rechecker: Rechecker) -> None:
        proposed = self._proposed
        recorder = RunRecorder.find(proposed.store, proposed.id)
        if recorder and recorder.state.request != proposed.state.request:
            require_same(recorder.state, proposed.state.request)
        remember(proposed.store, self._host.crew.batch or (recorder or proposed).line, self.config)
        if recorder is None:
            return await self._advance(proposed.anew())
        self.recorder = recorder
        recorder.require_idle()
        if not recorder.state.header.named:
            self.recorder = None  # until its reads are checked, its answer may be an old one
            recorder, stale = await rechecker.follow(recorder)
            self.stale += stale
            while rechecker.left and not self.config.limits.forbids_live_work:
                await self._take_approvals(rechecker.left.pop())
        state = recorder.state
        self.recorder = recorder if recorder.seen else None
        may_have_answers = self._carried or self._host.crew.on_repeat != "ask"
        if answer := state.answer:
            self.replayed = True
            self._host.emit(RunStarted(recorder.id, state.answered, True, answer.model))
            if text := answer.message.text:
                self._host.emit(TextDelta(text))
        elif state.next_action() == "pause" and recorder.status == "paused" and not may_have_answers:
            raise paused(state)
        else:
            await self._advance(recorder)

    async def _advance(self, recorder: RunRecorder) -> None:
        state, limits = recorder.state, self.config.limits
        if limits.forbids_live_work:
            why = "is unfinished" if recorder.seen else "is not in the journal"
            cause = f"{state.origin.tool} now gives another result" if state.origin and not recorder.seen else None
            raise LimitError(
                f"Replay-only mode calls no model, and {cause or f'this request {why}'}. "
                "Undo the change, import a journal that has the run, or turn replay-only off."
            )
        asker, caller = ModelStep(recorder, self.config, self._host), ToolStep(recorder, self.config, self._host)
        if state.next_action() != "pause":
            asker.check_ready()
        recorded_steps = state.answered
        self.earlier_attempts = tuple(each for step in state.steps[recorded_steps:] for each in step.attempts)
        async with recorder.claimed(limits.claim_ttl):
            self.recorder = recorder
            self._host.emit(RunStarted(recorder.id, recorded_steps, False, state.pinned))
            while (action := state.next_action()) != "finish":
                if action == "ask":
                    await asker.ask()
                elif action == "call":
                    await self._host.crew.before_tools()
                    await caller.call_all()
                elif answers := self._standing_answers(state):
                    await recorder.save(*answers)
                else:
                    raise paused(state)

    async def _take_approvals(self, left: RunRecorder) -> None:
        """An unused approval moves to the branch, for the same call only. Left behind, it could fire much later."""
        taken: list[Call] = []

        def ask_again(state: State) -> list[Entry]:
            taken[:] = [call for call in state.calls if call.cleared and not (call.result or call.intent)]
            return [QuestionEntry(*call.address, "approval") for call in taken]

        if ask_again(left.state):
            await amend(left, ask_again, self.config.limits.claim_ttl)
            self._carried += [(call.name, call.arguments) for call in taken]

    def _standing_answers(self, state: State) -> list[Entry]:
        """Decisions that the user has already made: an approval that was carried here, or one for a whole batch."""
        entries = []
        for question in open_questions(state):
            call, for_all = (question.tool, question.arguments), self._host.crew.on_repeat
            if question.reason == "approval" and call in self._carried:
                self._carried.remove(call)
                entries += decide(state, question, "approve")
            elif question.reason == "repeat" and for_all != "ask" and for_all in question.choices:
                needs_approval = for_all == "approve" and self.config.tools[question.tool].approval
                entries += [] if needs_approval else decide(state, question, for_all)
        return entries
