"""The agent: models, tools and a journal, and the ways to run them."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from nbfallback.blocking import block_on
from nbfallback.errors import UsageError
from nbfallback.events import Event
from nbfallback.fallback.chain import Chain, Models, as_chain
from nbfallback.journal import Journal, PathLike
from nbfallback.messages import Request
from nbfallback.output import as_output
from nbfallback.run import Run, entry_point, perform
from nbfallback.runner.config import AgentConfig, Host, Limits, OnRepeat, ignore
from nbfallback.runner.identity import prompt_message, propose, require_same
from nbfallback.runner.live import recall, recorded_chain
from nbfallback.runner.loop import Execution
from nbfallback.runner.recorder import RunRecorder
from nbfallback.streams import AsyncRunStream, RunStream
from nbfallback.text import did_you_mean, well_formed
from nbfallback.tools.functions import toolbox

if TYPE_CHECKING:
    from pandas import DataFrame

    from nbfallback.batch.progress import BatchProgress
    from nbfallback.batch.scheduler import Batch

OnEvent = Callable[[Event], None]
OnProgress = Callable[["BatchProgress"], None]


class Agent:
    """Runs prompts durably.

    Args:
        model: A spec such as `openai/gpt-4o`, a model, or a list to fall back along. The default is
            NBFALLBACK_MODEL. A follow-up inherits this, `tools` and `system` where they are None.
        tools: Functions that the model may call; see `tool`.
        system: The system prompt.
        output: A pydantic model or dataclass that the answer must fit; see `Run.output`.
        journal: A path, `":memory:"`, a PostgreSQL URL or a `Journal`.
        retries: More rounds over the candidates after all have failed.
        max_steps: Model responses that one run may have.
        max_cost: US dollars after which a run, or a whole batch, makes no further request.
        claim_ttl: Seconds after which a silent worker on another host loses its run.
        replay_only: Answer from the journal or fail; never call a model.
    """

    def __init__(
        self,
        model: Models | None = None,
        *,
        tools: Iterable[Callable[..., Any]] | None = None,
        system: str | None = None,
        output: type | None = None,
        journal: PathLike | Journal | None = None,
        retries: int = 2,
        max_steps: int = 50,
        max_cost: float | None = None,
        claim_ttl: float = 30,
        replay_only: bool = False,
    ) -> None:
        if not isinstance(system, str | None):
            raise UsageError(f"The system prompt is a string, not a {type(system).__name__}.")
        self._chain = None if model is None else as_chain(model)
        self._toolbox = None if tools is None else toolbox(tools)
        self._system = system and well_formed(system)
        self._output = None if output is None else as_output(output)
        self._limits = Limits(retries, max_steps, max_cost, claim_ttl, replay_only)
        self._has_own_journal = journal is not None
        self.journal = Journal(journal)
        self.partial: DataFrame | None = None
        """The rows so far, if the latest `map` was interrupted or stopped."""

    @property
    def model(self) -> Chain | None:
        """The candidates that it was given."""
        return self._chain

    def replace(self, **changes: Any) -> "Agent":
        """A copy with some of the constructor's arguments changed."""
        tools, undeclared = self._toolbox or ({}, ())
        given = [each.function if name in undeclared else each for name, each in tools.items()]
        arguments = {
            "model": self._chain,
            "tools": given if self._toolbox else None,
            "system": self._system,
            "output": self._output and self._output.kind,
            "journal": self.journal,
            **vars(self._limits),
        }
        for name in changes.keys() - arguments.keys():
            raise UsageError(f"An agent has no argument {name!r}.{did_you_mean(name, arguments)}")
        copy = Agent(**arguments | changes)
        copy._has_own_journal &= self._has_own_journal or "journal" in changes
        return copy

    def __repr__(self) -> str:
        tools = f" with {', '.join(self._toolbox[0])}" if self._toolbox and self._toolbox[0] else ""
        return f"<Agent {self._chain.spec if self._chain else 'with no model'}{tools}>"

    def run(
        self,
        prompt: str,
        *,
        run_id: str | None = None,
        sample: int = 1,
        after: Run | str | None = None,
        attach: Any = (),
        on_event: OnEvent | None = None,
    ) -> Run:
        """Answer a prompt, from the journal if it has the answer, and from its last record if it has part.

        Args:
            prompt: Sent as it is.
            run_id: A name for the run. Without one, the id is a digest of the request.
            sample: Another number asks for another answer.
            after: The run, or the id of the run, that this one follows up.
            attach: Paths of images and text files, or matplotlib figures.
            on_event: Called with each event, in the event loop's thread, so it must be quick.
        """
        return self._block(self._execution(prompt, run_id, sample, after, attach), on_event)

    async def arun(
        self,
        prompt: str,
        *,
        run_id: str | None = None,
        sample: int = 1,
        after: Run | str | None = None,
        attach: Any = (),
        on_event: OnEvent | None = None,
    ) -> Run:
        """The async form of `run`. Sync tools run in worker threads."""
        return await perform(self._execution(prompt, run_id, sample, after, attach), Host(on_event or ignore))

    def stream(
        self,
        prompt: str,
        *,
        run_id: str | None = None,
        sample: int = 1,
        after: Run | str | None = None,
        attach: Any = (),
    ) -> RunStream:
        """Like `run`, giving the events as they happen."""
        return RunStream(self._execution(prompt, run_id, sample, after, attach))

    def astream(
        self,
        prompt: str,
        *,
        run_id: str | None = None,
        sample: int = 1,
        after: Run | str | None = None,
        attach: Any = (),
    ) -> AsyncRunStream:
        """The async form of `stream`."""
        return AsyncRunStream(self._execution(prompt, run_id, sample, after, attach))

    def resume(self, run: Run | str, *, on_event: OnEvent | None = None) -> Run:
        """Continue a run from the journal, with no need for its prompt."""
        return self._block(self._resumption(run), on_event)

    async def aresume(self, run: Run | str, *, on_event: OnEvent | None = None) -> Run:
        return await perform(self._resumption(run), Host(on_event or ignore))

    def stream_resume(self, run: Run | str) -> RunStream:
        """Like `resume`, giving the events as they happen."""
        return RunStream(self._resumption(run))

    def map(
        self,
        frame: "DataFrame",
        template: str,
        *,
        jobs: int = 8,
        sample: int = 1,
        on_repeat: OnRepeat = "ask",
        variables: Mapping[str, Any] | None = None,
        client: Any = None,
        on_progress: OnProgress | None = None,
    ) -> "DataFrame":
        """One durable run a row. Running it again pays only for the rows that have no answer yet.

        The result has the frame's index, and the columns `text` (or the output type's fields), `model`, `status`,
        `error`, `cost` and `run_id`. A row's failure is that row's `error`; one that would hit every row is raised.
        An interrupt saves the calls in flight, and a second cancels them. The rows so far are then `agent.partial`.

        Args:
            frame: The rows.
            template: The prompt, with `{column}` wherever a row's value goes.
            jobs: How many rows are worked on at once. Sync tools run in worker threads.
            sample: Another number asks for other answers.
            on_repeat: For a write that a run outside this batch has done: pause the row, do it again, or reuse it.
            variables: Values for the placeholders that are not columns.
            client: A Dask client, whose workers must share the journal.
            on_progress: Called with a `BatchProgress` as the batch goes on, and at its end.
        """
        from nbfallback.batch import drive

        batch = self._batch(frame, template, jobs, sample, on_repeat, variables, client)
        return drive.block(batch, on_progress, self._keep_partial)

    async def amap(
        self,
        frame: "DataFrame",
        template: str,
        *,
        jobs: int = 8,
        sample: int = 1,
        on_repeat: OnRepeat = "ask",
        variables: Mapping[str, Any] | None = None,
        client: Any = None,
        on_progress: OnProgress | None = None,
    ) -> "DataFrame":
        """The async form of `map`. Cancelling it cancels the calls in flight."""
        from nbfallback.batch import drive

        batch = self._batch(frame, template, jobs, sample, on_repeat, variables, client)
        return await drive.run(batch, on_progress, self._keep_partial)

    def preview(self, prompt: str, *, after: Run | str | None = None, attach: Any = ()) -> Request:
        """The first request that `run` would send. Nothing is sent or written."""
        recorder, _ = self._propose(prompt, None, 1, after, attach)
        asked = recorder.state.request
        return Request(tuple(recorder.opening_messages()), asked.system, asked.tools, asked.output)

    @staticmethod
    def _block(execution: Execution, on_event: OnEvent | None) -> Run:
        return block_on(lambda task: perform(execution, Host(on_event or ignore, task.on_calling_thread)))

    def _batch(self, *arguments: Any) -> "Batch":
        from nbfallback.batch.scheduler import Batch

        self.partial = None
        return Batch(self.journal, self._config, *arguments)

    def _keep_partial(self, partial: "DataFrame") -> None:
        self.partial = partial

    def _execution(
        self, prompt: str, run_id: str | None, sample: int, after: Run | str | None, attach: Any
    ) -> Execution:
        stale = after.stale_reads if isinstance(after, Run) else ()
        return Execution(*self._propose(prompt, run_id, sample, after, attach), stale)

    def _propose(
        self, prompt: str, run_id: str | None, sample: int, after: Run | str | None, attach: Any
    ) -> tuple[RunRecorder, AgentConfig]:
        message = prompt_message(prompt, attach)
        if after is None:
            return propose(self.journal.store, self._config, message, name=run_id, sample=sample), self._config
        parent, live = self._find(after)
        if parent.id == run_id:
            raise UsageError(f"Run {run_id!r} can't follow itself up. Give the follow-up another name.")
        config = self._inherit(parent, live)
        return propose(parent.store, config, message, name=run_id, sample=sample, parent=parent.state), config

    def _resumption(self, run: Run | str) -> Execution:
        recorder, live = self._find(run)
        config = self._inherit(recorder, live).latest()
        if live and config.output is None:
            config = replace(config, output=live.output)
        if live and self._chain is None and config.limits.max_cost is None:
            config = replace(config, limits=replace(config.limits, max_cost=live.limits.max_cost))
        require_same(recorder.state, msgspec.structs.replace(recorder.state.request, **config.request_fields))
        return Execution(entry_point(recorder), config)

    def _find(self, run: Run | str) -> tuple[RunRecorder, AgentConfig | None]:
        """A run as it is now, and the config that it had in this process."""
        if not isinstance(run, Run | str):
            raise UsageError(f"Give a Run or a run's id, not a {type(run).__name__}.")
        if isinstance(run, str):
            run = self.journal[run]
            return run._recorder, run._config
        recorder = RunRecorder.load(self.journal.store if self._has_own_journal else run._recorder.store, run.id)
        return recorder, run._config or recall(recorder)

    @cached_property
    def _config(self) -> AgentConfig:
        configured = os.environ.get("NBFALLBACK_MODEL", "").strip()
        if not (self._chain or configured):
            raise UsageError(
                "No model is named. Give one, as in Agent('openai/gpt-4o'), or set NBFALLBACK_MODEL. "
                "'sim/ok' needs no key."
            )
        tools, undeclared = self._toolbox or ({}, ())
        chain = self._chain or as_chain(configured)
        return AgentConfig(chain, tools, undeclared, self._system or None, self._output, self._limits)

    def _inherit(self, source: RunRecorder, live: AgentConfig | None) -> AgentConfig:
        recorded = source.state.request
        if self._toolbox is None and live is None and recorded.tools:
            raise UsageError(
                f"Run {source.id!r} had the tools {', '.join(spec.name for spec in recorded.tools)}, and a journal "
                "holds no code. Give the tools, or run its cell again first."
            )
        tools, undeclared = self._toolbox or ((live.latest().tools, live.undeclared) if live else ({}, ()))
        chain = self._chain or (live.chain if live else recorded_chain(source))
        system = recorded.system if self._system is None else self._system or None
        return AgentConfig(chain, tools, undeclared, system, self._output, self._limits)
