"""From what an agent was given to the request for one run. What it leaves open comes from an earlier run."""

import uuid
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import msgspec

from nbfallback.chat import Chat, conversation
from nbfallback.errors import UsageError
from nbfallback.fallback.chain import Chain, as_chain
from nbfallback.journal import Journal
from nbfallback.messages import Message
from nbfallback.output import Output
from nbfallback.providers.registry import default_model
from nbfallback.run import Run
from nbfallback.runner.config import AgentConfig, AgentOptions, recorded_chain
from nbfallback.runner.history import History, read_history
from nbfallback.runner.identity import propose, require_same
from nbfallback.runner.loop import RunRequest
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.reuse import leads_to
from nbfallback.runner.session import current_session
from nbfallback.store.queries import has_run
from nbfallback.tools.functions import Toolbox


@dataclass
class AgentSetup:
    """The checked arguments of an `Agent`. Those that are None were not given."""

    chain: Chain | None
    toolbox: Toolbox | None
    system: str | None
    output: Output | None
    settings: dict[str, Any]
    options: AgentOptions
    journal: Journal
    has_own_journal: bool

    def request(
        self,
        prompt: Message,
        run_id: str | None,
        sample: int,
        after: Run | str | None,
        chat: Chat | str | None,
        history: History | None,
    ) -> RunRequest:
        request = self.propose(prompt, run_id, sample, parent_of(after, chat), history)
        return request if chat is None else conversation(chat).add(request, current_session().current_cell())

    def propose(
        self, prompt: Message, run_id: str | None, sample: int, after: Run | str | None, history: History | None
    ) -> RunRequest:
        duplicate = 0 if self.options.replay else uuid.uuid4().hex
        propose_run = partial(propose, prompt=prompt, name=run_id, sample=sample, duplicate=duplicate)
        if after is None:
            config = self.config_with(history)
            return RunRequest(propose_run(self.journal.store, config), config)
        if read_history(history):
            raise UsageError("A follow-up continues its conversation, so give history only with the first turn.")
        parent, parents_config = self._find(after)
        if parent.id == run_id:
            raise UsageError(f"Run {run_id!r} can't follow itself up. Give the follow-up another name.")
        config = self._inherit(parent, parents_config)
        proposed = propose_run(parent.store, config, parent=parent.state) if parent.state.answered else None
        # Release 0.1.0 let an unfinished run be followed up, and a follow-up that it made still replays.
        if proposed is None or not (parent.state.answer or has_run(parent.store, proposed.id)):
            raise UsageError(
                f"Run {parent.id!r} is {parent.status}, and has no reply to follow up yet. Let it finish first."
            )
        return RunRequest(proposed, config, after.stale_reads if isinstance(after, Run) else ())

    def request_to_resume(self, run: Run | str) -> RunRequest:
        recorder, earlier = self._find(run)
        config = replace(self._inherit(recorder, earlier).latest(), history=recorder.state.request.history)
        if earlier and config.output is None:
            config = replace(config, output=earlier.output)
        if earlier and self.chain is None and config.options.max_cost is None:
            config = replace(config, options=replace(config.options, max_cost=earlier.options.max_cost))
        recorded, winner = recorder.state.request, recorder.state.winner
        asked = msgspec.structs.replace(recorded, **config.request_fields)
        if winner and leads_to(config, recorded, winner):
            asked = msgspec.structs.replace(asked, candidates=recorded.candidates)
        require_same(recorder.state, asked)
        return RunRequest(recorder.first_of_line(), config)

    def _find(self, run: Run | str) -> tuple[RunRecorder, AgentConfig | None]:
        """A run as it is now, and the config that it had in this process."""
        if not isinstance(run, Run | str):
            raise UsageError(f"Give a Run or a run's id, not a {type(run).__name__}.")
        if isinstance(run, str):
            stored = self.journal[run]
            return stored.recorder, stored.config
        recorder = RunRecorder.load(self.journal.store if self.has_own_journal else run.recorder.store, run.id)
        return recorder, run.config or current_session().recall(recorder.store, recorder.state.header)

    @cached_property
    def _config(self) -> AgentConfig:
        configured = default_model()
        if not (self.chain or configured):
            raise UsageError(
                "No model is named. Give one, as in Agent('openai/gpt-6.2-sol'), or set NBFALLBACK_MODEL. "
                "'sim/ok' needs no key."
            )
        return self._make_config(self.chain or as_chain(configured), self.toolbox or Toolbox({}), self.system)

    def config_with(self, history: History | None) -> AgentConfig:
        messages = read_history(history)
        return replace(self._config, history=messages) if messages else self._config

    def _inherit(self, source: RunRecorder, earlier: AgentConfig | None) -> AgentConfig:
        """This agent's config, with what it leaves open taken from an earlier run."""
        recorded = source.state.request
        toolbox = self.toolbox
        if toolbox is None and earlier:
            toolbox = Toolbox(earlier.latest().tools, earlier.undeclared)
        if toolbox is None and recorded.tools:
            raise UsageError(
                f"Run {source.id!r} had the tools {', '.join(spec.name for spec in recorded.tools)}, and a journal "
                "holds no code. Give the tools, or run its cell again first."
            )
        chain = self.chain or (earlier.chain if earlier else recorded_chain(recorded))
        if chain is None:
            raise UsageError(
                f"The models of run {source.id!r} ({', '.join(info.label for info in recorded.candidates)}) had "
                "endpoints or settings of their own, which a journal does not keep. "
                "Name them, or run its cell again first."
            )
        config = self._make_config(
            chain, toolbox or Toolbox({}), recorded.system if self.system is None else self.system
        )
        return replace(config, repinned=earlier.repinned) if earlier else config

    def _make_config(self, chain: Chain, toolbox: Toolbox, system: str | None) -> AgentConfig:
        return AgentConfig(
            chain=chain.with_settings(self.settings) if self.settings else chain,
            tools=toolbox.by_name,
            undeclared=toolbox.undeclared,
            system=system or None,
            output=self.output,
            options=self.options,
        )


def parent_of(after: Run | str | None, chat: Chat | str | None) -> Run | str | None:
    if chat is None:
        return after
    if after is not None:
        raise UsageError("chat and after both say which run to follow up. Leave one out.")
    return conversation(chat).last_answer()
