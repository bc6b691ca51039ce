"""One stretch of work on a run, from its start or a decision to its end, pause or failure, as a cell follows it."""

import time
from collections.abc import Iterator
from typing import Any

import anyio
from IPython.core.getipython import get_ipython

from nbfallback.errors import RunUnfinishedError
from nbfallback.events import Event, RunStarted, ToolEnded, ToolStarted
from nbfallback.notebook import clicks, figures, widgets
from nbfallback.notebook.live import LiveState
from nbfallback.run import Run
from nbfallback.runner.context import Gate
from nbfallback.streams import RunStream


class RunWatcher(Gate):
    """Takes in a stream's events. In the background it is also the run's gate, so that no write begins after a Stop."""

    def __init__(self, stream: RunStream, *, has_stop_button: bool) -> None:
        self.stream = stream
        self.state = LiveState()
        self.error: BaseException | None = None
        self.background_cell: dict[str, Any] | None = None
        """While the run is in the background, the request of the cell in which its tools' output belongs."""
        self.is_unseen = False
        """Its cell is being run again. The run may not write until that shows whether it is still wanted."""
        self._has_stop_button = has_stop_button
        self._has_ended = False
        self._events: Iterator[Event] = iter(stream)
        stream.gate = self

    def follow(self, until_live: bool = False) -> bool:
        """Take in events, and keep the error that ends them. Returns whether the run goes on."""
        try:
            return self._take_events(until_live)
        except BaseException as error:
            self.error = self.error or error
            return False

    def _take_events(self, until_live: bool) -> bool:
        # The loop has a function of its own, because in Python 3.11 an interrupt can skip a `try` round a loop.
        for event in self._events:
            if isinstance(event, RunStarted) and not event.replayed and (run := self.stream.run):
                self.state.recall(run.last_seen().steps)
            self.state.add(event)
            if self.background_cell and isinstance(event, ToolStarted | ToolEnded):
                self._keep_output_in_cell(event)
            if until_live and self.state.is_live:
                return True
        return False

    def _keep_output_in_cell(self, event: ToolStarted | ToolEnded) -> None:
        shell: Any = get_ipython()
        if hasattr(shell, "set_thread_parent") and widgets.current_request() is not self.background_cell:
            shell.set_thread_parent(self.background_cell)
        if isinstance(event, ToolStarted):
            figures.before_tool()
        elif not self.state.running_tools():
            figures.after_tool()

    async def before_write(self) -> None:
        self.state.held_since = time.time()
        try:
            if self._has_stop_button:
                await clicks.all_heard()
            while self.is_unseen and not self._has_ended:
                await anyio.sleep(0.02)
        finally:
            self.state.held_since = None
        if self._has_ended:  # A tool's thread can't be stopped, and may have started another run.
            raise RunUnfinishedError("The run that this one works for was stopped, so it begins no write.")

    def end(self) -> Run | None:
        """Stop the stream, and return the run."""
        self.stream.__exit__()
        self._has_ended = self.error is not None
        return self.stream.run
