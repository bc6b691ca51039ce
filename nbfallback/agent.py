"""The agent: models, tools and a journal, and the ways to run them."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from nbfallback.agent_setup import AgentSetup, parent_of
from nbfallback.chat import Chat
from nbfallback.errors import NbfallbackWarning, UsageError
from nbfallback.fallback.admission import OnRateLimit
from nbfallback.fallback.chain import Chain, Models, as_chain
from nbfallback.journal import Journal, PathLike
from nbfallback.messages import Request
from nbfallback.output import as_output
from nbfallback.prompts import prompt_message
from nbfallback.providers.settings import read_settings
from nbfallback.run import Run, execute, execute_blocking, warn_about
from nbfallback.runner.config import AgentOptions, OnRepeat, PinMode
from nbfallback.runner.context import Observer, RunContext, in_worker_thread
from nbfallback.runner.history import History
from nbfallback.runner.model_step import ModelStep
from nbfallback.runner.session import current_session
from nbfallback.streams import AsyncRunStream, RunStream
from nbfallback.text import did_you_mean, well_formed
from nbfallback.tools import Tool
from nbfallback.tools.functions import Toolbox, make_toolbox

if TYPE_CHECKING:
    from pandas import DataFrame

    from nbfallback.batch.progress import BatchProgress
    from nbfallback.batch.rows import Rows
    from nbfallback.batch.scheduler import Batch

OnProgress = Callable[["BatchProgress"], None]


class Agent:
    """Runs prompts durably.

    Args:
        model: A spec such as `openai/gpt-6.2-sol`, a model, or a list to fall back along. The default is
            NBFALLBACK_MODEL. A follow-up inherits this, `tools` and `system` where they are None.
        tools: Functions that the model may call; see `tool`.
        system: The system prompt.
        output: A type that the answer must fit, such as a pydantic model, a list or a `Literal`; see `Run.output`.
        settings: Such as `{"temperature": 0}`, for every candidate. They override a model's own; see `resolve_model`.
        journal: A path, `":memory:"`, a PostgreSQL URL or a `Journal`.
        retries: More rounds over the candidates after all have failed.
        max_steps: Model responses that one run may have.
        max_cost: US dollars after which a run, or a whole batch, makes no further request.
        claim_ttl: Seconds after which a silent worker on another host loses its run.
        replay: False makes every call a new run, for services and for sampling loops.
        replay_only: Answer from the journal or fail; never call a model.
        on_repeat: For a write that may repeat an earlier one: `ask`, `approve` to do it again, or `reuse` its result.
        pin: `strict` keeps a run on the model that answered first. `prefer` moves it on if that model stays down.
        on_rate_limit: In a batch, `wait` paces the rows so that one model answers them all. `fall_back` is faster.
    """

    def __init__(
        self,
        model: Models | None = None,
        *,
        tools: Iterable[Tool | Callable[..., Any]] | None = None,
        system: str | None = None,
        output: Any = None,
        settings: Mapping[str, Any] | None = None,
        journal: PathLike | Journal | None = None,
        retries: int = 2,
        max_steps: int = 50,
        max_cost: float | None = None,
        claim_ttl: float = 30,
        replay: bool = True,
        replay_only: bool = False,
        on_repeat: OnRepeat = "ask",
        pin: PinMode = "strict",
        on_rate_limit: OnRateLimit = "wait",
    ) -> None:
        if not isinstance(system, str | None):
            raise UsageError(f"The system prompt is a string, not a {type(system).__name__}.")
        read_settings(settings)  # so that a mistake is reported at once, even with no model yet
        options = AgentOptions(
            retries=retries,
            max_steps=max_steps,
            max_cost=max_cost,
            claim_ttl=claim_ttl,
            replay=replay,
            replay_only=replay_only,
            on_repeat=on_repeat,
            pin=pin,
            on_rate_limit=on_rate_limit,
        )
        self._setup = AgentSetup(
            chain=None if model is None else as_chain(model),
            toolbox=None if tools is None else make_toolbox(tools),
            system=None if system is None else well_formed(system),
            output=None if output is None else as_output(output),
            settings=dict(settings or {}),
            options=options,
            journal=Journal(journal),
            has_own_journal=journal is not None,
        )
        self.partial: DataFrame | None = None
        """The rows so far, if the latest `map` was interrupted or stopped."""

    @property
    def journal(self) -> Journal:
        return self._setup.journal

    @property
    def model(self) -> Chain | None:
        """The candidates that it was given."""
        return self._setup.chain

    @property
    def tools(self) -> list[Tool | Callable[..., Any]]:
        """The tools that it was given."""
        tools, undeclared = self._setup.toolbox or Toolbox({})
        return [tool.function if name in undeclared else tool for name, tool in tools.items()]

    def replace(self, **changes: Any) -> "Agent":
        """A copy with some of the constructor's arguments changed."""
        arguments = {
            "model": self._setup.chain,
            "tools": self.tools if self._setup.toolbox else None,
            "system": self._setup.system,
            "output": self._setup.output.kind if self._setup.output else None,
            "settings": self._setup.settings,
            "journal": self.journal,
            **asdict(self._setup.options),
        }
        for name in changes:
            if name not in arguments:
                raise UsageError(f"An agent has no argument {name!r}.{did_you_mean(name, arguments)}")
        copy = Agent(**arguments | changes)
        if "journal" not in changes:
            copy._setup.has_own_journal = self._setup.has_own_journal
        return copy

    def __repr__(self) -> str:
        models = self._setup.chain.spec if self._setup.chain else "with no model"
        tools = ", ".join(self._setup.toolbox.by_name) if self._setup.toolbox else ""
        return f"<Agent {models} with {tools}>" if tools else f"<Agent {models}>"

    def run(
        self,
        prompt: str,
        *,
        run_id: str | None = None,
        sample: int = 1,
        after: Run | str | None = None,
        chat: Chat | str | None = None,
        history: History | None = None,
        attach: Any = (),
        on_event: Observer | None = None,
    ) -> Run:
        """Answer a prompt, from the journal if it has the answer, and from its last record if it has part.

        Args:
            prompt: Sent as it is.
            run_id: A name for the run. Without one, the id is a digest of the request.
            sample: Another number asks for another answer.
            after: The run, or the id of the run, that this one follows up.
            chat: The name of a conversation, of which this is the next turn; see `Chat`.
            history: Earlier turns or examples that no run made, as in `[{"role": "user", "content": "Hi"}, ...]`.
            attach: Paths of PDFs, images and text files, or values such as figures, images and tables.
            on_event: Called with each event, in the event loop's thread, so it must be quick.
        """
        request = self._setup.request(prompt_message(prompt, attach), run_id, sample, after, chat, history)
        return warn_about(execute_blocking(request, _new_context(on_event)))

    async def arun(
        self,
        prompt: str,
        *,
        run_id: str | None = None,
        sample: int = 1,
        after: Run | str | None = None,
        chat: Chat | str | None = None,
        history: History | None = None,
        attach: Any = (),
        on_event: Observer | None = None,
    ) -> Run:
        """The async form of `run`. Sync tools run in worker threads."""
        make_request = partial(
            self._setup.request, prompt_message(prompt, attach), run_id, sample, after, chat, history
        )
        context = _new_context(on_event)
        # A follow-up reads its parent from the journal, which must not hold up the event loop.
        request = make_request() if after is None and chat is None else await in_worker_thread(make_request)
        return warn_about(await execute(request, context))

    def stream(
        self,
        prompt: str,
        *,
        run_id: str | None = None,
        sample: int = 1,
        after: Run | str | None = None,
        chat: Chat | str | None = None,
        history: History | None = None,
        attach: Any = (),
    ) -> RunStream:
        """Like `run`, giving the events as they happen."""
        return RunStream(
            self._setup.request(prompt_message(prompt, attach), run_id, sample, after, chat, history), _new_context()
        )

    def astream(
        self,
        prompt: str,
        *,
        run_id: str | None = None,
        sample: int = 1,
        after: Run | str | None = None,
        chat: Chat | str | None = None,
        history: History | None = None,
        attach: Any = (),
    ) -> AsyncRunStream:
        """The async form of `stream`."""
        return AsyncRunStream(
            self._setup.request(prompt_message(prompt, attach), run_id, sample, after, chat, history), _new_context()
        )

    def resume(self, run: Run | str, *, on_event: Observer | None = None) -> Run:
        """Continue a run from the journal, with no need for its prompt."""
        return warn_about(execute_blocking(self._setup.request_to_resume(run), _resume_context(on_event)))

    async def aresume(self, run: Run | str, *, on_event: Observer | None = None) -> Run:
        """The async form of `resume`."""
        request = await in_worker_thread(partial(self._setup.request_to_resume, run))
        return warn_about(await execute(request, _resume_context(on_event)))

    def stream_resume(self, run: Run | str) -> RunStream:
        """Like `resume`, giving the events as they happen."""
        return RunStream(self._setup.request_to_resume(run), _resume_context())

    def map(
        self,
        frame: Any,
        template: str,
        *,
        attach: str | Sequence[str] = (),
        history: History | None = None,
        jobs: int = 8,
        sample: int = 1,
        on_repeat: OnRepeat | None = None,
        on_rate_limit: OnRateLimit | None = None,
        redo: Literal["fallback"] | None = None,
        variables: Mapping[str, Any] | None = None,
        client: Any = None,
        on_progress: OnProgress | None = None,
    ) -> "DataFrame":
        """One durable run a row. Running it again pays only for the rows that have no answer yet.

        The result is a pandas DataFrame with the frame's index. Its columns are `text` (or the output type's fields,
        or `output` for a type that has none), `model`, `status`, `error`, `cost` and `run_id`. A row's failure is
        that row's `error`; one that would hit every row is raised.
        An interrupt saves the calls in flight, and a second cancels them. The rows so far are then `agent.partial`.

        Args:
            frame: The rows: a pandas, polars or pyarrow table, or a list of dicts.
            template: The prompt, with `{column}` wherever a row's value goes.
            attach: A column, or several, with each row's attachments: paths of files, or images.
            history: Examples that go before each row's prompt; see `run`.
            jobs: How many rows are worked on at once. Sync tools run in worker threads.
            sample: Another number asks for other answers.
            on_repeat: In place of the agent's, for this call.
            on_rate_limit: The same.
            redo: `fallback` asks the first model again for the rows that a later one has answered.
            variables: Values for the placeholders that are not columns.
            client: A Dask client, whose workers must share the journal.
            on_progress: Called with a `BatchProgress` as the batch goes on, and at its end.
        """
        rows = _rows(frame, template, variables, attach, on_progress)
        batch = self._batch(rows, history, jobs, sample, redo, client, on_repeat=on_repeat, on_rate_limit=on_rate_limit)
        try:
            result = batch.run(on_progress or _ignore)
        finally:
            self.partial = batch.partial
        _warn_about_rows(batch, result, on_progress)
        return result

    async def amap(
        self,
        frame: Any,
        template: str,
        *,
        attach: str | Sequence[str] = (),
        history: History | None = None,
        jobs: int = 8,
        sample: int = 1,
        on_repeat: OnRepeat | None = None,
        on_rate_limit: OnRateLimit | None = None,
        redo: Literal["fallback"] | None = None,
        variables: Mapping[str, Any] | None = None,
        client: Any = None,
        on_progress: OnProgress | None = None,
    ) -> "DataFrame":
        """The async form of `map`. Cancelling it cancels the calls in flight."""
        rows = _rows(frame, template, variables, attach, on_progress)
        batch = self._batch(rows, history, jobs, sample, redo, client, on_repeat=on_repeat, on_rate_limit=on_rate_limit)
        try:
            result = await batch.arun(on_progress or _ignore)
        finally:
            self.partial = batch.partial
        _warn_about_rows(batch, result, on_progress)
        return result

    def preview(
        self,
        prompt: str,
        *,
        after: Run | str | None = None,
        chat: Chat | str | None = None,
        history: History | None = None,
        attach: Any = (),
    ) -> Request:
        """The first request that `run` would send. Nothing is sent or written."""
        request = self._setup.propose(prompt_message(prompt, attach), None, 1, parent_of(after, chat), history)
        return ModelStep(request.proposed, request.config, RunContext()).request()

    def estimate(
        self,
        frame: Any,
        template: str,
        *,
        attach: str | Sequence[str] = (),
        history: History | None = None,
        sample: int = 1,
        redo: Literal["fallback"] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> "DataFrame":
        """What `map` would still cost. Nothing is sent or written.

        There is a row for each candidate, as if it answered all that is left: `model`, `rows`, `input_tokens`,
        `output_tokens` and `cost`. `attrs["assumption"]` says what the numbers rest on.
        """
        from nbfallback.batch.estimate import estimate
        from nbfallback.batch.scheduler import batch_config

        rows = _rows(frame, template, variables, attach, on_progress=None)
        return estimate(self.journal.store, rows, batch_config(self._setup.config_with(history), rows, sample, redo))

    def _batch(
        self,
        rows: "Rows",
        history: History | None,
        jobs: int,
        sample: int,
        redo: str | None,
        client: Any,
        **options: Any,
    ) -> "Batch":
        """Each of `options` that is not None takes the place of the agent's."""
        from nbfallback.batch.scheduler import Batch, batch_config  # late: a single run does without pandas

        self.partial = None
        given = {name: value for name, value in options.items() if value is not None}
        config = replace(self._setup.config_with(history), options=replace(self._setup.options, **given))
        return Batch(self.journal, batch_config(config, rows, sample, redo), rows, jobs=jobs, client=client)


def _resume_context(on_event: Observer | None = None) -> RunContext:
    return RunContext(observers=() if on_event is None else (on_event,))


def _new_context(on_event: Observer | None = None) -> RunContext:
    return replace(_resume_context(on_event), cell=current_session().current_cell())


def _ignore(progress: "BatchProgress") -> None:
    pass


def _rows(
    frame: Any, template: str, variables: Mapping[str, Any] | None, attach: Any, on_progress: OnProgress | None
) -> "Rows":
    """Its notes are given before anything is paid for."""
    from nbfallback.batch.rows import Rows

    rows = Rows(frame, template, variables, attach)
    for note in () if _shows_notes(on_progress) else rows.notes:
        warnings.warn(note, NbfallbackWarning, stacklevel=3)
    return rows


def _shows_notes(on_progress: OnProgress | None) -> bool:
    """A batch's card says all that the warnings would."""
    return getattr(on_progress, "shows_notes", False)


def _warn_about_rows(batch: "Batch", result: "DataFrame", on_progress: OnProgress | None) -> None:
    for message in () if _shows_notes(on_progress) else batch.warnings(result):
        warnings.warn(message, NbfallbackWarning, stacklevel=3)
