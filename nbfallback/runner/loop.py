"""Taking a run as far as it can go: find it, recheck it, replay it or claim it, then step.

A replay takes no claim and adds no record, so it needs no key and works on a read-only journal.
"""

import asyncio
import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from nbfallback.errors import JournalError, LimitError, ModelError, describe
from nbfallback.events import RunStarted, TextDelta
from nbfallback.fallback.policy import is_retryable
from nbfallback.runner import branches
from nbfallback.runner.branches import Rechecker
from nbfallback.runner.config import AgentConfig
from nbfallback.runner.context import ClaimHolder, RunContext, in_worker_thread
from nbfallback.runner.decisions import Question, decide, open_questions, paused
from nbfallback.runner.identity import require_same
from nbfallback.runner.model_step import ModelStep
from nbfallback.runner.recorder import CLAIM_TRIES, OvertakenError, RunRecorder
from nbfallback.runner.reuse import Wanted, reusable_lines
from nbfallback.runner.session import current_session
from nbfallback.runner.state import Call, State
from nbfallback.runner.tool_step import ToolStep
from nbfallback.runner.view import ReplayInfo, RunView
from nbfallback.store import writes
from nbfallback.store.records import Entry, QuestionEntry
from nbfallback.store.store import mark_stale
from nbfallback.text import well_formed

OnRun = Callable[[RunView], None]


class RunRequest(NamedTuple):
    proposed: RunRecorder
    """The run as it would be if it were new, or a stored run to resume."""
    config: AgentConfig
    stale_reads: tuple[Call, ...] = ()
    """Those of the run that it follows up."""
    is_new: bool = False
    """A batch has looked all its rows up at once. If it was wrong, the claim fails and the run is read after all."""
    duplicate: int | str = 0
    """What `propose` was given."""
    redo: bool = False
    """If a later candidate has answered it, the first is asked again."""
    watch: Callable[[], AbstractContextManager[OnRun | None]] = nullcontext
    """Entered while the request is worked on. Its value hears which run the request turns out to be."""


class _Approval(NamedTuple):
    tool: str
    arguments: str
    earlier_run: str | None
    """The run whose write the user agreed to repeat, if that was the question."""

    @classmethod
    def of(cls, call: Call) -> "_Approval":
        return cls(call.name, call.arguments, call.last_answered.earlier_run if call.last_answered else None)

    def answers(self, question: Question) -> bool:
        is_same_call = self.tool == question.tool and self.arguments == question.arguments
        if question.reason == "repeat":
            return is_same_call and self.earlier_run == question.earlier_run
        return is_same_call and question.reason == "approval"


class Execution:
    def __init__(self, request: RunRequest, context: RunContext, on_run: OnRun) -> None:
        """`on_run` hears of the stored run that the request turns out to be, so that an error can point to it."""
        self._request, self._config, self._context, self._on_run = request, request.config, context, on_run
        self._store, self._session = request.proposed.store, current_session()
        self._replay_only = context.replay_only or request.config.options.replay_only
        self._rechecker = Rechecker(request.config, context)
        self._info = ReplayInfo(stale_reads=request.stale_reads)
        self._is_new = request.is_new
        self._watcher: OnRun | None = None
        self._has_waited = False
        self._retried_step = 0
        self._approved: list[_Approval] = []
        """One for each call that was approved in a run that has given way to a branch."""

    async def run(self) -> RunView:
        """The finished run. Any other ending is an error."""
        with self._request.watch() as self._watcher:
            return await self._find_and_finish()

    async def _find_and_finish(self) -> RunView:
        tries = 1
        while True:
            try:
                return await self._finish(await self._find())
            except OvertakenError:
                self._retried_step = 0
                if tries == CLAIM_TRIES:
                    raise
                tries += 1

    async def _find(self) -> RunRecorder:
        """The run that the request stands for today, at a moment when nobody else is working on it."""
        proposed = self._request.proposed
        while True:
            stored = None if self._is_new else await in_worker_thread(self._look_up)
            self._is_new = False
            if stored is None:
                return proposed.as_new()
            recorder = await self._recheck(stored)
            if recorder.status != "running":
                return recorder
            await self._wait_for_other_task(recorder)
            self._has_waited = True

    def _look_up(self) -> RunRecorder | None:
        """The request's own run or, if no model has replied in that, one that it had under another chain."""
        proposed = self._request.proposed
        header, asked = proposed.state.header, proposed.state.request
        own = RunRecorder.find(self._store, proposed.id)
        if own and own.state.request != asked:
            require_same(own.state, asked)
        if header.named or proposed.is_stored or (own and own.state.answered):
            return own
        wanted = Wanted(header.prompt_key, asked.sample, self._request.duplicate, asked.parent_digest)
        [line] = reusable_lines(self._store, self._config, [wanted])
        return (RunRecorder.find(self._store, line) if line else None) or own

    async def _finish(self, recorder: RunRecorder) -> RunView:
        if self._request.redo and (redone := await self._redo(recorder)):
            return redone
        recorder = self._retry_empty_answer(recorder) or recorder
        while True:
            recorder = self._retry_failed_calls(recorder) or recorder
            if recorder.state.answer:
                return self._replay(recorder)
            await self._advance(recorder)
            # A retry that failed in the same way keeps the old run's later steps, which may hold failures too.
            if not (recorder.state.steps[-1].inherited and self._retryable(recorder.state)):
                return self._report(recorder)

    async def _recheck(self, stored: RunRecorder) -> RunRecorder:
        """The run of this line that fits today's data."""
        if stored.state.answer:
            with suppress(JournalError):  # A read-only journal still replays.
                await self._note_cell(stored)
        else:
            await self._note_cell(stored)
        found = await self._rechecker.follow(stored)
        self._info = found.info._replace(stale_reads=self._request.stale_reads + found.info.stale_reads)
        if not self._replay_only:
            for source in found.left_behind:
                await self._carry_approvals(source)
        await self._note_staleness(found.recorder)
        return found.recorder

    async def _note_staleness(self, recorder: RunRecorder) -> None:
        """The inspector runs no tools, so it is told what a recheck found whenever that is news."""
        why = well_formed("; ".join(self._info.changes)) or None
        if recorder.status == "running" or (recorder.is_stored and recorder.stale == why):
            return
        with suppress(JournalError):  # A read-only journal still replays.
            await self._store.writer.submit(recorder.id, lambda db: mark_stale(db, recorder.line, recorder.id, why))
            recorder.stale = why

    async def _note_cell(self, recorder: RunRecorder) -> None:
        cell = self._context.cell
        if cell and self._config.has_guarded_tools:
            await self._store.writer.submit(recorder.id, lambda db: writes.note_cell(db, [recorder.line], cell))

    async def _wait_for_other_task(self, recorder: RunRecorder) -> None:
        """Equal requests in one process share one run. In any other case, a run that is being worked on is refused."""
        held = self._store.held.get(recorder.id)
        if recorder.is_claimed_by_this_process and held is None:
            return  # It has ended since it was read.
        if held is None or not self._may_wait_for(held.holder, recorder):
            self._report(recorder)
            raise recorder.busy_error()
        error = await asyncio.wrap_future(held.released)
        if error and is_retryable(error):  # Otherwise each waiter would sit through the same outage in turn.
            self._report(await in_worker_thread(partial(RunRecorder.load, self._store, recorder.id)))
            raise copy.copy(error)

    def _may_wait_for(self, holder: ClaimHolder | None, recorder: RunRecorder) -> bool:
        if holder is None or holder.depends_on(ClaimHolder(self._context)):
            return False
        # A batch comes back to a busy row by itself, and meanwhile works on others.
        return holder.is_stopping or not (recorder.state.is_named or self._context.batch)

    def _retryable(self, state: State) -> list[Call]:
        """The calls that raised `ToolError`, and that this execution has yet to try again."""
        if not state.answer or self._replay_only or self._has_waited:
            return []
        untried = [call for call in state.failed_calls if call.step > self._retried_step]
        return [call for call in untried if call.name not in self._info.superseded_tools]

    def _retry_failed_calls(self, recorder: RunRecorder) -> RunRecorder | None:
        """A branch that tries the first step's failed calls again. They did nothing, so they are no answer to keep."""
        failed = self._retryable(recorder.state)
        if not failed:
            return None
        calls = [call for call in failed if call.step == failed[0].step]
        self._retried_step = failed[0].step
        is_stale = any(read.step < failed[0].step for read in self._info.stale_reads)
        if not is_stale:
            self._approved += [_Approval.of(call) for call in calls if call.cleared]
        return branches.retry(recorder, calls, is_stale)

    def _retry_empty_answer(self, recorder: RunRecorder) -> RunRecorder | None:
        """A branch that asks the last step again. Where that can't be done, the empty answer is still an answer."""
        state = recorder.state
        if not state.has_empty_answer or state.wrote or state.failed_calls or self._info.superseded_tools:
            return None
        if self._replay_only or self._has_waited or state.is_fork:
            return None
        try:
            self._config.chain.check_ready()
        except ModelError:  # A replay needs no key.
            return None
        return branches.ask_again(recorder)

    async def _redo(self, recorder: RunRecorder) -> RunView | None:
        """None if the recorded answer stands."""
        first = self._config.chain.labels[0]
        if not recorder.state.answer or recorder.state.winner == first:
            return None
        if await recorder.read(lambda db: writes.run_that_wrote(db, recorder.line)):
            self._info = self._info._replace(not_redone="it has written, and would write again")
            return None
        redone, info = await in_worker_thread(partial(branches.redo, recorder, first)), self._info
        why = f"{first} gave no whole answer"
        try:
            if not redone.state.answer:
                await self._advance(redone)
        except ModelError as error:
            if redone.state.can_replace_an_answer or error.kind in ("auth", "not_found"):
                raise
            why = f"{first} failed again ({describe(error.kind, error.http_status)})"
        if redone.state.can_replace_an_answer:
            return self._report(redone)
        self._info = info._replace(not_redone=why)
        return None

    def _replay(self, recorder: RunRecorder) -> RunView:
        answer = recorder.state.answer
        assert answer
        self._info = self._info._replace(replayed=True)
        view = self._report(recorder)
        self._context.emit(RunStarted(recorder.id, recorder.state.answered, replayed=True, pin=answer.model))
        if answer.message.text:
            self._context.emit(TextDelta(answer.message.text))
        return view

    def _report(self, recorder: RunRecorder) -> RunView:
        """Tell the caller and the session that the request has turned out to be this run."""
        view = RunView(recorder, self._config, self._info)
        self._session.note_used(self._store, [recorder.id])
        if not self._context.batch:  # A batch is remembered once, for all its rows.
            self._session.remember(self._store, recorder.line, self._config, finished=recorder.status == "done")
        if self._watcher:
            self._watcher(view)
        self._on_run(view)
        return view

    async def _advance(self, recorder: RunRecorder) -> None:
        state = recorder.state
        self._keep_repinned_model(state)
        if recorder.is_stored:
            self._report(recorder)
        if recorder.status == "paused" and state.next_action() == "pause" and not self._standing_answers(state):
            raise paused(state)
        if self._replay_only:
            raise _not_replayable(recorder)
        await recorder.load_earlier_turns()
        model_step = ModelStep(recorder, self._config, self._context)
        if state.next_action() != "pause":
            model_step.check_ready()
        failures = tuple(attempt for step in state.steps[state.answered :] for attempt in step.attempts)
        self._info = self._info._replace(earlier_attempts=failures)
        is_new_line = not recorder.is_stored and recorder.id == recorder.line
        async with recorder.claimed(self._config.options.claim_ttl, ClaimHolder(self._context)):
            self._report(recorder)
            if is_new_line:
                await self._note_cell(recorder)
            self._context.emit(RunStarted(recorder.id, state.answered, replayed=False, pin=state.pinned))
            await self._step_until_finished(recorder, model_step)

    async def _step_until_finished(self, recorder: RunRecorder, model_step: ModelStep) -> None:
        state, tool_step = recorder.state, ToolStep(recorder, self._config, self._context)
        while (action := state.next_action()) != "finish":
            if action == "call":
                await tool_step.call_all()
            elif action == "ask":
                if not await branches.keep_later_steps(recorder):
                    await model_step.ask()
            elif answers := self._standing_answers(state):
                await recorder.save(*answers)
                self._approved.clear()
            else:
                raise paused(state)

    def _keep_repinned_model(self, state: State) -> None:
        """The model that `run.repin` was given still holds when the cell is run again with its own models."""
        earlier = self._session.recall(self._store, state.header)
        if earlier and earlier.repinned and not self._config.repinned:
            self._config = replace(self._config, repinned=earlier.repinned)

    async def _carry_approvals(self, source: RunRecorder) -> None:
        """An unused approval moves to the branch, for the same call only. Left behind, it could fire much later."""
        approved: list[Call] = []

        def ask_again(state: State) -> list[Entry]:
            approved[:] = [call for call in state.calls if call.cleared and not (call.result or call.intent)]
            return [QuestionEntry(*call.address, "approval") for call in approved]

        if ask_again(source.state):
            await source.amend(ask_again, self._config.options.claim_ttl)
            self._approved += [_Approval.of(call) for call in approved]

    def _standing_answers(self, state: State) -> list[Entry]:
        """Decisions that the user has made in advance: an approval that was carried here, or `on_repeat`."""
        entries: list[Entry] = []
        approved, on_repeat = list(self._approved), self._config.options.on_repeat
        for question in open_questions(state):
            tool = self._config.tools.get(question.tool)
            # To approve all repeats is not to approve a call that needs approval in its own right.
            needs_approval = tool is None or tool.approval or state.belongs_elsewhere
            if carried := next((each for each in approved if each.answers(question)), None):
                approved.remove(carried)
                entries += decide(state, question, "approve")
            elif question.reason == "repeat" and on_repeat == "reuse" and "reuse" in question.choices:
                entries += decide(state, question, "reuse")
            elif question.reason == "repeat" and on_repeat == "approve" and not needs_approval:
                entries += decide(state, question, "approve")
        return entries


def _not_replayable(recorder: RunRecorder) -> LimitError:
    if recorder.is_stored:
        cause = "this request is unfinished"
    elif recorder.state.origin and recorder.state.origin.reason == "branch":
        cause = f"{recorder.state.origin.tool} now gives another result"
    else:
        cause = "this request is not in the journal"
    return LimitError(
        f"Replay-only mode calls no model, and {cause}. "
        "Undo the change, import a journal that has the run, or turn replay-only off."
    )
