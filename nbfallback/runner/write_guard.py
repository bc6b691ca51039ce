"""The guard against doing a write twice. `cause_to_ask` is the whole rule, and the rest of the file feeds it.

A model words the same email differently each time, so equal arguments are only one sign of a repeat. The others are
about where the two runs came from: the same prompt, or the same notebook cell. A call is guarded if its tool is a
`write`, or is `idempotent` and takes a key.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from nbfallback.runner.context import BatchScope
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.state import Call
from nbfallback.store import writes
from nbfallback.store.driver import Connection
from nbfallback.store.records import QuestionEntry, RepeatCause
from nbfallback.store.writes import CellExecution, EarlierWrite


@dataclass(frozen=True)
class NewWrite:
    """A guarded call that is about to be made, and what is known of its run."""

    tool: str
    fingerprint: str
    line: str
    prompt_key: str
    is_named: bool = False
    batch: str | None = None
    batch_lines: Container[str] | None = None
    """The batch's rows. None for a row that is resumed alone."""
    earlier_turns: Container[str] = ()
    """The lines of the runs that this one follows up with a new prompt. The same prompt again is a cell run twice."""
    inherited: Container[float] = ()
    """The times of the records that this run copied from another. Those writes are its own past."""
    cell: CellExecution | None = None
    cell_text_has_written: bool = False
    """Whether a cell with exactly this text has written before, as a job with other parameters has."""


def cause_to_ask(new: NewWrite, earlier: EarlierWrite) -> RepeatCause | None:
    """Why the new write may repeat the earlier one, or None if it does not. The first row that applies decides."""
    same_tool = earlier.tool == new.tool
    cases: list[tuple[bool, RepeatCause | None]] = [
        # A fork or a retry copied the earlier write, so that write is simply its own past.
        (earlier.at in new.inherited, None),
        # After a failed call is tried again, the model may go on to a write that the first try had already made.
        (earlier.line == new.line, "prompt" if same_tool else None),
        # A run of the same name was finished elsewhere. An import stores such a run as `<name>~<digest>`.
        (earlier.run_id.startswith(f"{new.line}~"), "prompt"),
        # By giving a new name, the user has said that this is a new request.
        (new.is_named, None),
        # Each row of a batch is owed its own write, even if two rows are alike.
        (_in_same_batch(new, earlier), None),
        # The very same call, from anywhere.
        (earlier.fingerprint == new.fingerprint, "arguments"),
        # The same prompt, as another sample, as a fork, or with other models or tools.
        (earlier.prompt_key == new.prompt_key, "prompt"),
        # The model can see what an earlier turn of its conversation wrote, and writes again on purpose.
        (earlier.line in new.earlier_turns, None),
        # This cell was edited, or its data has changed.
        (_left_behind_by_this_cell(new.cell, earlier), "cell"),
        # With no id to go by, a text that has never written may be an edit of any cell that has not come up again.
        (same_tool and not new.cell_text_has_written and _may_be_this_cell(new.cell, earlier), "unknown cell"),
    ]
    return next((cause for applies, cause in cases if applies), None)


def _in_same_batch(new: NewWrite, earlier: EarlierWrite) -> bool:
    if new.batch_lines is not None:
        return earlier.line in new.batch_lines
    return new.batch is not None and earlier.batch == new.batch


def _left_behind_by_this_cell(cell: CellExecution | None, earlier: EarlierWrite) -> bool:
    """Whether this cell asked for the earlier run once, and now asks for the new one instead of it.

    Two runs that one execution asked for belong together, as the turns of a loop do.
    """
    if cell is None:
        return False
    for then in earlier.cells:
        # Without an id, a cell is known by its text. In another kernel that is a job with new parameters.
        is_this_cell = then.cell == cell.cell and (cell.has_id or then.kernel == cell.kernel)
        if is_this_cell and then.execution not in (cell.execution, cell.previous_execution):
            return True
    return False


def _may_be_this_cell(cell: CellExecution | None, earlier: EarlierWrite) -> bool:
    """Whether the earlier run came from a cell that this kernel has not met, and that no id tells from this one."""
    if cell is None or not earlier.cells:
        return False
    return not any(then.kernel == cell.kernel or (then.has_id and cell.has_id) for then in earlier.cells)


class WriteGuard:
    """Guards one call. It is made in the event loop, and its methods run wherever the journal is read."""

    def __init__(self, recorder: RunRecorder, call: Call, fingerprint: str, batch: BatchScope | None) -> None:
        state, header = recorder.state, recorder.state.header
        self._call, self._run_id = call, recorder.id
        self._searches = batch.searches if batch else {}
        self._was_asked = state.has_approved_a_repeat
        self._new = NewWrite(
            tool=call.name,
            fingerprint=fingerprint,
            line=header.line,
            prompt_key=header.prompt_key,
            is_named=state.is_named,
            batch=header.batch,
            batch_lines=batch.lines if batch else None,
            earlier_turns={
                turn.header.line for turn in recorder.earlier_turns if turn.request.prompt != state.request.prompt
            },
            inherited=state.inherited_times,
        )

    def question(self, db: Connection) -> QuestionEntry | None:
        """What to ask the user, if the call may repeat an earlier write."""
        cell = writes.latest_cell(db, self._new.line)
        new = replace(
            self._new, cell=cell, cell_text_has_written=cell is not None and writes.text_has_written(db, cell)
        )
        for repeats in self._repeats(db, new):
            if earlier := repeats.closest(new.tool, self._call.arguments):
                return QuestionEntry(
                    *self._call.address,
                    reason="repeat",
                    cause=cause_to_ask(new, earlier),
                    earlier_run=earlier.run_id,
                    earlier_at=earlier.at,
                    earlier_tool=earlier.tool,
                    earlier_arguments=earlier.arguments,
                    earlier_result=earlier.result,
                )
        return None

    def admit(self, db: Connection, repeats_are_approved: bool) -> QuestionEntry | None:
        """Call it in the transaction that saves the intent. A question means that the intent must not be saved."""
        db.lock("writes")  # Otherwise two runs could each find that the other has not written.
        question = None if repeats_are_approved else self.question(db)
        cell = writes.latest_cell(db, self._new.line)
        if cell and not question:
            writes.note_cell_wrote(db, self._new.line, cell, self._was_asked)
        return question

    def _repeats(self, db: Connection, new: NewWrite) -> Iterator["_WriteIndex"]:
        """The earlier writes that the rule objects to, from one search after another, the surest sign first."""
        yield _objectionable(new, writes.find_writes(db, writes.by_line(new.line), self._run_id, new.tool))
        searches = [writes.by_fingerprint(new.fingerprint), writes.by_prompt(new.prompt_key)]
        if new.cell and not new.is_named:
            searches.append(writes.by_earlier_executions(new.cell))
            if not new.cell_text_has_written:
                searches.append(writes.by_unknown_cells(new.cell, new.tool))
        for search in searches:
            key = search, new.tool, new.cell
            if key not in self._searches:
                found = writes.find_writes(db, search, self._run_id, new.tool)
                self._searches[key] = _objectionable(new, [write for write in found if write.line != new.line])
            yield self._searches[key]


def _objectionable(new: NewWrite, found: list[EarlierWrite]) -> "_WriteIndex":
    """A search only narrows down the writes to look at. It is the rule that decides."""
    return _WriteIndex([earlier for earlier in found if cause_to_ask(new, earlier)])


class _WriteIndex:
    """Earlier writes that a new one may repeat, by the words of their arguments.

    An edited batch may repeat any of thousands, and the question must show the one that was for the same row.
    """

    COMMON = 100
    """A word that more writes than this share tells none of them apart."""

    def __init__(self, found: list[EarlierWrite]) -> None:
        self._writes = sorted(found, key=lambda each: each.at)
        self._by_word: defaultdict[str, list[int]] = defaultdict(list)
        for position, write in enumerate(self._writes):
            for word in _words(write.tool, write.arguments):
                self._by_word[word].append(position)

    def closest(self, tool: str, arguments: str) -> EarlierWrite | None:
        """The one that shares the rarest words with this call, and of equals the latest."""
        if not self._writes:
            return None
        scores = defaultdict(float, {len(self._writes) - 1: 0.0})
        for word in _words(tool, arguments):
            sharing = self._by_word.get(word, [])
            if len(sharing) <= self.COMMON:
                for position in sharing:
                    scores[position] += 1 / len(sharing)
        best = max(scores, key=lambda position: (self._writes[position].tool == tool, scores[position], position))
        return self._writes[best]


def _words(tool: str, arguments: str) -> list[str]:
    """Its words, and also each short argument as a whole, so that the same recipient counts for more than a phrase."""
    whole_arguments = re.findall(r'"\w+":\s*(?:"[^"]{0,80}"|[\d.]+)', arguments)
    return sorted({tool, *re.findall(r"[\w@.-]+", arguments), *whole_arguments})
