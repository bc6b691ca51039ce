"""Named conversations. Each turn is an ordinary follow-up of the one before it.

Like a variable, a chat lives in the process. Running its cells again builds it again, and each turn then replays.
A turn belongs to the execution of the cell that asked for it. When that cell is run again or deleted, the turn is
dropped, and so are the later ones, which were built on it.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from nbfallback.errors import RunBusyError, UsageError
from nbfallback.messages import Message
from nbfallback.run import Run
from nbfallback.runner.branches import latest_retry
from nbfallback.runner.identity import require_name
from nbfallback.runner.loop import OnRun, RunRequest
from nbfallback.runner.session import Session, current_session
from nbfallback.runner.view import RunView
from nbfallback.store.writes import CellExecution
from nbfallback.text import one_line, plural


class Chat:
    """The conversation that `agent.run(prompt, chat=name)` and `%%agent --chat name` add turns to."""

    def __init__(self, name: str) -> None:
        require_name("chat", name)
        self.name = name

    @property
    def turns(self) -> list[Run]:
        """Its runs, oldest first."""
        return [run for turn in conversation(self).turns if (run := turn.latest_run())]

    def clear(self) -> None:
        """Start afresh. The runs stay in the journal."""
        conversation(self).turns = []

    def __repr__(self) -> str:
        turns = self.turns
        lines = [f"{number}. {one_line(run.prompt, 70)} (run {run.id})" for number, run in enumerate(turns, 1)]
        return "\n".join([f"Chat {self.name!r}: {plural(len(turns), 'turn')}", *lines])


@dataclass(eq=False)
class _Turn:
    prompt: Message
    line: str
    cell: CellExecution | None
    run: Run | None = None
    """None until the journal has it."""

    def latest_run(self) -> Run | None:
        """A write that failed may have been tried again since, and Run All would go on from that try."""
        if self.run and (retried := latest_retry(self.run.recorder)).id != self.run.id:
            self.run = Run(retried, self.run.config)
        return self.run

    def note(self, view: RunView) -> None:
        self.run = Run(view.recorder, view.config, view.info)


class Conversation:
    """What a `Chat` holds."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.turns: list[_Turn] = []
        self.lost_turns = 0
        """How many turns of other cells were dropped since the last one was added."""
        self._at_work: list[_Turn] = []

    def last_answer(self) -> Run | None:
        """The run that the next turn follows up."""
        runs = (turn.latest_run() for turn in reversed(self.turns))
        return next((run for run in runs if run and run.status == "done"), None)

    def add(self, request: RunRequest, cell: CellExecution | None) -> RunRequest:
        """Make the request the next turn. It takes the place of a last turn that has failed."""
        turn = _Turn(request.proposed.state.request.prompt, request.proposed.line, cell)
        turns = self.turns
        if turns and not _is_answered(turns[-1]):
            self._require_replaceable(turns[-1], turn)
            turns = turns[:-1]
        if request.proposed.state.header.parent != (turns[-1].run.id if turns and turns[-1].run else None):
            raise self._overtaken()
        # A cell that is run again attaches to its run in the background, so this request may never be started.
        turn = next((each for each in self._at_work if each.line == turn.line), turn)
        turn.cell = cell
        self.turns, self.lost_turns = [*turns, turn], 0
        return request._replace(watch=lambda: self._working_on(turn))

    def _require_replaceable(self, last: _Turn, new: _Turn) -> None:
        if last.prompt == new.prompt:
            return
        where, status = f"Turn {len(self.turns)} of the chat {self.name!r}", last.run.status if last.run else "failed"
        if last in self._at_work or status == "running":
            raise RunBusyError(f"{where} is still running, and the next turn needs its answer. Wait for it.")
        if status == "paused":
            raise UsageError(f"{where} is paused, and the next turn needs its answer. Approve or deny its call first.")
        if last.cell and new.cell and last.cell.has_id and last.cell.cell != new.cell.cell:
            raise UsageError(f"{where} has no answer to follow up. Run its cell again, or delete that cell.")

    @contextmanager
    def _working_on(self, turn: _Turn) -> Iterator[OnRun]:
        if not any(each.line == turn.line for each in self.turns):
            raise self._overtaken()
        self._at_work.append(turn)
        try:
            yield turn.note
        finally:
            self._at_work.remove(turn)

    def _overtaken(self) -> RunBusyError:
        return RunBusyError(f"The chat {self.name!r} went on before this turn began. Ask one turn at a time.")

    def drop_outdated(self, running: CellExecution | None, deleted: set[str]) -> None:
        for position, turn in enumerate(self.turns):
            cell = turn.cell
            is_run_again = cell and running and cell.cell == running.cell and cell.execution != running.execution
            if cell and (is_run_again or cell.cell in deleted):
                self.lost_turns += sum(later.cell != cell for later in self.turns[position:])
                self.turns = self.turns[:position]
                return


def _is_answered(turn: _Turn) -> bool:
    run = turn.latest_run()
    return run is not None and run.status == "done"


class _Conversations:
    def __init__(self, session: Session) -> None:
        self.by_name: dict[str, Conversation] = {}
        self._session, self._lock = session, threading.Lock()
        self._reported: set[str] = set()
        if session.shell:  # A cell loses its turn even if it no longer names the chat.
            session.shell.events.register("pre_run_cell", self.drop_outdated)

    def drop_outdated(self, *_: object) -> None:
        running, reported = self._session.current_cell(), self._session.deleted_cells()
        with self._lock:
            # Each cell of a Run All repeats the same list, although a cell on it may be back, and have run since.
            deleted, self._reported = reported - self._reported, reported
            for each in list(self.by_name.values()):
                each.drop_outdated(running, deleted)


_conversations_of = lru_cache(maxsize=1)(_Conversations)


def conversation(chat: Chat | str) -> Conversation:
    name = chat.name if isinstance(chat, Chat) else Chat(chat).name
    session = current_session()
    conversations = _conversations_of(session)
    if session.shell:  # In a terminal, a cell can't be identified until it has begun.
        conversations.drop_outdated()
    return conversations.by_name.setdefault(name, Conversation(name))


def chat_names() -> list[str]:
    """Those that have turns."""
    return [name for name, each in _conversations_of(current_session()).by_name.items() if each.turns]
