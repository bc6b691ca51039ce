"""Runs as JSON Lines: a line that opens the export, then each run followed by its records.

The first line counts the runs and each run counts its records, so a cut anywhere is noticed. Exports that
were joined end to end are an export too. Importing runs no code and changes no local run.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from nbfallback.errors import JournalError, UsageError
from nbfallback.messages import Document, Image, Message, Reasoning, Text, ToolCall
from nbfallback.store.driver import Connection
from nbfallback.store.records import (
    AttemptEntry,
    CallEntry,
    Entry,
    Header,
    OriginEntry,
    PinEntry,
    Progress,
    Record,
    RejectionEntry,
    RepairEntry,
    RequestEntry,
    ResponseEntry,
    digest,
    models_tried,
    prompt_key,
)
from nbfallback.store.schema import FORMAT
from nbfallback.store.store import Store, insert_records, insert_run, read_run
from nbfallback.store.writes import note_unknown_cell
from nbfallback.text import nearest_file

LONGEST_LINE = 256 * 2**20


class _Opening(msgspec.Struct, tag="nbfallback"):
    format: int
    runs: int


class _RunLine(msgspec.Struct, tag="run", omit_defaults=True):
    header: Header
    progress: Progress
    stale: str | None = None


_Line = _Opening | _RunLine | Record


class Imported(NamedTuple):
    added: list[str]
    unchanged: list[str]
    """Already here, with the same records."""
    renamed: dict[str, str]
    """From each derived id, under which a run is here, to its id in the export, which another run has."""

    def __repr__(self) -> str:
        return f"{len(self.added)} added ({len(self.renamed)} under a derived id), {len(self.unchanged)} already here"


def export_runs(store: Store, path: Path, run_ids: list[str] | None) -> int:
    target = Path(os.path.realpath(path))
    encode = msgspec.json.Encoder().encode_lines
    with store.driver.reading() as db:
        chosen = _with_what_they_need(db, run_ids)
    try:
        if path.name == "-" or str(target) == store.driver.name or not _may_replace(target):
            raise UsageError(f"{path} is no place for an export: it holds something else. Name a new .jsonl file.")
        # Written beside the target, then renamed, so that a failure leaves an older export whole.
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as folder:
            draft = Path(folder, "runs.jsonl")
            draft.touch(0o600)
            with draft.open("wb") as file:
                file.write(encode([_Opening(FORMAT, len(chosen))]))
                for run_id in chosen:
                    file.write(encode(_lines_of(store, run_id)))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        hint = "" if target.parent.is_dir() else nearest_file(target)
        raise JournalError(f"The export {path} can't be written: {error.strerror}.{hint}") from error
    return len(chosen)


def _lines_of(store: Store, run_id: str) -> list[_Line]:
    """Each run is read in a transaction of its own, so that a long export holds up no worker."""
    run = store.load(run_id)
    if run is None:
        raise JournalError(f"Run {run_id!r} was deleted during the export, so nothing was exported. Try again.")
    status = "interrupted" if run.progress.status == "running" else run.progress.status
    # Whether a run was imported is a fact about one journal, so an export leaves it out.
    return [_RunLine(replace(run.header, imported=0), replace(run.progress, status=status), run.stale), *run.records]


def _may_replace(target: Path) -> bool:
    """An export may take the place of an empty file or an earlier export, and of nothing else."""
    if not target.exists() or (target.is_file() and not target.stat().st_size):
        return True
    if not (target.is_file() and "json" in target.suffix.lower()):
        return False
    with target.open("rb") as file:
        return b'"nbfallback"' in file.read(100)


def _with_what_they_need(db: Connection, run_ids: list[str] | None) -> list[str]:
    """A run replays through its line's first run and its branches, and a follow-up needs its parent."""
    rows = db.query("SELECT run_id, line, parent FROM runs ORDER BY created_at, run_id")
    if run_ids is None:
        return [run_id for run_id, _, _ in rows]
    line_of = {run_id: line for run_id, line, _ in rows}
    parent_of = {line: parent for _, line, parent in rows}
    lines = set()
    for run_id in run_ids:
        while (line := line_of.get(run_id)) and line not in lines:
            lines.add(line)
            run_id = parent_of[line]
    return [run_id for run_id, line, _ in rows if line in lines]


def import_runs(store: Store, path: Path) -> Imported:
    report = Imported([], [], {})
    try:
        with path.open(encoding="utf-8-sig") as file:
            reader = _Reader(file, path)
            count = reader.opening(required=True)  # first, so that the wrong file creates no journal
            with store.driver.writing() as db:
                db.lock("import")
                while count is not None:
                    _import_one_export(db, reader, count, report)
                    count = reader.opening(required=False)
    except OSError as error:
        hint = nearest_file(path) if isinstance(error, FileNotFoundError) else ""
        raise JournalError(f"The export {path} can't be read: {error.strerror}.{hint}") from error
    return report


def _import_one_export(db: Connection, reader: "_Reader", count: int, report: Imported) -> None:
    local_ids: dict[str | None, str] = {}
    prompt_keys: dict[str | None, str] = {}
    added = []
    for _ in range(count):
        run, records = reader.run()
        header, progress = run.header, run.progress
        request = records[0].entry
        assert isinstance(request, RequestEntry)
        key = prompt_keys[header.run_id] = prompt_key(request, prompt_keys.get(header.parent, ""))
        run_id, is_here = _place(db, reader, header.run_id, records)
        local_ids[header.run_id] = run_id
        if is_here:
            report.unchanged.append(run_id)
            continue
        # A format 1 export does not list the models that were tried.
        own_entries = [record.entry for record in records if not record.inherited]
        tried = models_tried(entry.attempt for entry in own_entries if isinstance(entry, AttemptEntry))
        progress = replace(progress, tried=tried)
        try:
            insert_run(db, replace(header, run_id=run_id, prompt_key=key, imported=len(records)), progress)
            insert_records(db, run_id, records)
        except OverflowError:
            raise reader.refusal("this run holds a number that is too large") from None
        if run.stale:
            db.execute("UPDATE runs SET stale = ? WHERE run_id = ?", (run.stale, run_id))
        added.append((header, progress))
        report.added.append(run_id)
        if run_id != header.run_id:
            report.renamed[run_id] = header.run_id
    for header, progress in added:
        if header.parent and header.parent not in local_ids:
            raise reader.refusal(f"run {header.run_id!r} follows up {header.parent!r}, which is not in the export")
        _link(db, header, bool(progress.wrote), local_ids)


def _place(db: Connection, reader: "_Reader", run_id: str, records: list[Record]) -> tuple[str, bool]:
    """The id that the run has in this journal, and whether it is here already."""
    derived_id = f"{run_id}~{digest(records)[:8]}"
    for candidate in (run_id, derived_id):
        local = read_run(db, candidate)
        if local is None or local.records == records:
            return candidate, local is not None
    raise reader.refusal(f"both {run_id!r} and {derived_id!r} are here with other records")


def _link(db: Connection, header: Header, wrote: bool, local_ids: dict[str | None, str]) -> None:
    """Point a run that was added at its relatives, which may be here under derived ids."""
    # A run that wrote stays in the local run's line, so that the local cell shows it and does not write again.
    line = header.line if wrote and not header.named else local_ids.get(header.line, header.line)
    parent = local_ids.get(header.parent, header.parent)
    origin = local_ids.get(header.origin, header.origin)
    db.execute(
        "UPDATE runs SET line = ?, parent = ?, origin = ? WHERE run_id = ?",
        (line, parent, origin, local_ids[header.run_id]),
    )
    if wrote:
        note_unknown_cell(db, line)


class _Reader:
    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._decode = msgspec.json.Decoder(_Line).decode
        self._number = 0

    def refusal(self, why: str) -> JournalError:
        return JournalError(f"{self._path}, line {self._number}: {why}. Nothing was imported. Export it again.")

    def _next(self) -> _Line | None:
        while True:
            self._number += 1
            try:
                text = self._file.readline(LONGEST_LINE)
                if len(text) == LONGEST_LINE:
                    raise self.refusal(f"it is over the limit of {LONGEST_LINE // 2**20} MB")
                if not text.isspace():
                    return self._decode(text.lstrip("\ufeff")) if text else None
            except UnicodeDecodeError:
                raise self.refusal("from about here, it is not UTF-8 text") from None
            except (msgspec.DecodeError, RecursionError) as error:
                raise self.refusal(f"it is cut short, or no line of an export ({error})") from None

    def opening(self, required: bool) -> int | None:
        """How many runs follow, or None at the end of the file."""
        line = self._next()
        if line is None and not required:
            return None
        if not isinstance(line, _Opening):
            raise self.refusal("an export should open here" if line else "the file is empty")
        if line.format > FORMAT:
            raise JournalError(f"{self._path} is in format {line.format}, newer than {FORMAT}. Upgrade nbfallback.")
        return line.runs

    def run(self) -> tuple[_RunLine, list[Record]]:
        run = self._next()
        if not isinstance(run, _RunLine):
            raise self.refusal("a run should start here" if run else "the file is cut short")
        if not (run.header.run_id.isprintable() and run.header.run_id.strip() and run.progress.seq > 0):
            raise self.refusal("the run has no usable id, or no records")
        return run, list(self._records(run.progress.seq))

    def _records(self, count: int) -> Iterator[Record]:
        keys: set[str] = set()
        calls: list[int] = []
        for seq in range(1, count + 1):
            line = self._next()
            if not (isinstance(line, Record) and line.seq == seq and line.key not in keys):
                raise self.refusal(f"record {seq} of {count} should be here" if line else "the file is cut short")
            if not _follows(line.entry, seq, calls):
                raise self.refusal("this record does not follow from those before it")
            keys.add(line.key)
            if isinstance(line.entry, ResponseEntry):
                calls.append(len(line.entry.message.tool_calls))
            yield line


def _follows(entry: Entry, seq: int, calls: list[int]) -> bool:
    """Whether the entry can come next, given how many calls each answered step asked for."""
    if seq == 1 or isinstance(entry, RequestEntry):
        if not (seq == 1 and isinstance(entry, RequestEntry)):
            return False
        return _holds(entry.prompt, Text | Image | Document) and bool(entry.prompt.text) and _is_history(entry.history)
    if isinstance(entry, ResponseEntry) and (
        entry.dropped_turns < 0 or not _holds(entry.message, Text | Reasoning | ToolCall)
    ):
        return False
    if isinstance(entry, CallEntry):
        return 0 < entry.step <= len(calls) and 0 <= entry.position < calls[entry.step - 1]
    if isinstance(entry, RepairEntry):
        return 0 < entry.step == len(calls)
    if isinstance(entry, RejectionEntry):
        return entry.step == len(calls)
    return isinstance(entry, OriginEntry | PinEntry) or entry.step == len(calls) + 1


def _is_history(messages: tuple[Message, ...]) -> bool:
    is_in_pairs = [message.role for message in messages] == ["user", "assistant"] * (len(messages) // 2)
    return is_in_pairs and all(_holds(message, Text) for message in messages)


def _holds(message: Message, kinds: Any) -> bool:
    return all(isinstance(part, kinds) for part in message.parts)


def adopt(store: Store, run_id: str) -> None:
    """From now on, the approvals that came with an imported run count as given in this journal."""
    with store.driver.writing() as db:
        db.execute("UPDATE runs SET imported = 0 WHERE run_id = ?", (run_id,))
