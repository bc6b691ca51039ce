"""What runs have written, and which notebook cells asked for them. `runner/write_guard.py` judges these facts.

The table `cells` has a row for each line of runs and each cell that has made or replayed it. Only runs with a guarded
tool are listed, and a script's runs never are.
"""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbfallback.store.driver import Connection
from nbfallback.store.records import ResponseEntry, ResultEntry, decode_entry


class CellExecution(NamedTuple):
    """One execution of one cell. The defaults stand for a cell of which nothing is known."""

    cell: str = ""
    """A digest of the front end's id for the cell or, where it gives none, of its text."""
    has_id: bool = False
    source: str = ""
    """A digest of the cell's text."""
    kernel: str = ""
    execution: str = ""
    previous_execution: str = ""
    """The execution of this cell that last asked for the same run, if any did."""


class EarlierWrite(NamedTuple):
    """A guarded call that began, or that the user said had been made. One that raised `ToolError` is none."""

    run_id: str
    line: str
    prompt_key: str
    batch: str | None
    at: float
    tool: str
    arguments: str
    fingerprint: str | None
    result: str | None
    """None while its outcome is unknown."""
    cells: tuple[CellExecution, ...]
    """For each cell that has asked for its run, the latest execution that did."""


_NOTE_CELL = """INSERT INTO cells (line, cell, has_id, source, kernel, execution, at) VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (line, cell) DO UPDATE SET previous_execution = cells.execution, execution = excluded.execution,
        source = excluded.source, kernel = excluded.kernel, at = excluded.at
    WHERE cells.execution <> excluded.execution"""


def note_cell(db: Connection, lines: Iterable[str], cell: CellExecution) -> None:
    """Note that this execution asks for these runs, whether it will make them or replay them."""
    facts = cell.cell, int(cell.has_id), cell.source, cell.kernel, cell.execution, time.time()
    db.execute_many(_NOTE_CELL, [(line, *facts) for line in sorted(lines)])


def note_unknown_cell(db: Connection, line: str) -> None:
    db.execute("INSERT INTO cells (line) VALUES (?) ON CONFLICT DO NOTHING", [line])


def cells_of(db: Connection, line: str) -> tuple[CellExecution, ...]:
    """The cells that have asked for this line of runs, latest first."""
    rows = db.query(f"SELECT {', '.join(CellExecution._fields)} FROM cells WHERE line = ? ORDER BY at DESC", [line])
    return tuple(CellExecution(*row) for row in rows)


def latest_cell(db: Connection, line: str) -> CellExecution | None:
    """The cell that last asked for the line, although a button or another cell may be resuming it now."""
    return next((cell for cell in cells_of(db, line) if cell.execution), None)


def note_cell_wrote(db: Connection, line: str, cell: CellExecution, was_asked: bool) -> None:
    db.execute(
        "UPDATE cells SET source_that_wrote = ?, was_asked = ? WHERE line = ? AND cell = ?",
        [cell.source, int(was_asked), line, cell.cell],
    )


def text_has_written(db: Connection, cell: CellExecution) -> bool:
    """Whether this very text has written before, so that it can't be a fresh edit of another.

    A write that had to be approved does not count in a kernel that made or replayed it. That is an edited loop, and
    each of its later writes needs a decision too. For a cell with an id, the same text without one is no excuse: it
    was probably this very cell, under another front end.
    """
    sql = """SELECT 1 FROM cells JOIN runs ON runs.line = cells.line AND runs.wrote = 1
        WHERE source_that_wrote = ? AND (was_asked = 0 OR kernel <> ?) AND has_id >= ? LIMIT 1"""
    return bool(db.query(sql, [cell.source, cell.kernel, int(cell.has_id)]))


_JOIN_RESULT = """LEFT JOIN records AS result ON result.run_id = call.run_id
    AND result.key = 'step:' || call.step || ':call:' || call.position || ':result'"""
# Format 1 gave no fingerprint to an idempotent call, so such a call is also known by its tool.
_WRITES = f"""SELECT runs.run_id, runs.line, runs.prompt_key, runs.batch, call.at, call.fingerprint, call.position,
        response.body, result.body
    FROM runs
    JOIN records AS call ON call.run_id = runs.run_id
    JOIN records AS response ON response.run_id = runs.run_id AND response.key = 'step:' || call.step || ':response'
    {_JOIN_RESULT}
    WHERE runs.wrote = 1 AND runs.run_id <> ? AND call.inherited = 0 AND coalesce(result.outcome, '') <> 'error'
        AND (call.kind = 'intent' AND (call.fingerprint IS NOT NULL OR call.name = ?)
            OR call.kind = 'result' AND call.effect = 'write' AND call.outcome IN ('reused', 'supplied'))"""


class Search(NamedTuple):
    """Which runs or calls to look at."""

    condition: str
    parameters: tuple[Any, ...]


def find_writes(db: Connection, search: Search, run_id: str, tool: str) -> list[EarlierWrite]:
    """The writes of runs other than `run_id`, which is about to call `tool`."""
    writes = []
    rows = db.query(f"{_WRITES} AND {search.condition}", [run_id, tool, *search.parameters])
    for other_run, line, prompt_key, batch, at, fingerprint, position, response_body, result_body in rows:
        response = decode_entry(response_body)
        assert isinstance(response, ResponseEntry)
        call = response.message.tool_calls[position]
        result = decode_entry(result_body) if result_body else None
        write = EarlierWrite(
            run_id=other_run,
            line=line,
            prompt_key=prompt_key,
            batch=batch,
            at=at,
            tool=call.name,
            arguments=call.arguments,
            fingerprint=fingerprint,
            result=result.content if isinstance(result, ResultEntry) else None,
            cells=cells_of(db, line),
        )
        writes.append(write)
    return writes


def by_line(line: str) -> Search:
    return Search("runs.line = ?", (line,))


def by_fingerprint(fingerprint: str) -> Search:
    return Search("call.fingerprint = ?", (fingerprint,))


def by_prompt(prompt_key: str) -> Search:
    return Search("runs.prompt_key = ?", (prompt_key,))


def by_earlier_executions(cell: CellExecution) -> Search:
    # Two ranges of the index, because `<>` would read every row of a long loop for each of its writes.
    lines = """SELECT line FROM cells WHERE cell = ? AND execution < ?
        UNION ALL SELECT line FROM cells WHERE cell = ? AND execution > ?"""
    return Search(f"runs.line IN ({lines})", (cell.cell, cell.execution, cell.cell, cell.execution))


def by_unknown_cells(cell: CellExecution, tool: str) -> Search:
    """The tool's writes that this kernel has not replayed, and whose cell can't be told from this one by its id."""
    lines = """SELECT line FROM cells GROUP BY line
        HAVING max(CASE WHEN kernel = ? OR (has_id = 1 AND ? = 1) THEN 1 ELSE 0 END) = 0"""
    return Search(f"call.name = ? AND runs.line IN ({lines})", (tool, cell.kernel, int(cell.has_id)))


# A run's descendants are its follow-ups and forks, and theirs in turn.
_WITH_DESCENDANTS = """WITH RECURSIVE family (head, run_id, wrote, created_at) AS (
    SELECT run_id, run_id, wrote, created_at FROM runs WHERE run_id = ? OR (line = ? AND line <> run_id)
    UNION
    SELECT head, runs.run_id, runs.wrote, runs.created_at FROM family JOIN runs
    ON runs.parent = family.run_id OR (runs.origin = family.run_id AND runs.line = runs.run_id)
)"""


def run_that_wrote(db: Connection, line: str) -> str | None:
    """Of a run and its branches, the first to begin a write, itself or in a descendant."""
    rows = db.query(f"{_WITH_DESCENDANTS} SELECT head FROM family WHERE wrote = 1 ORDER BY created_at", (line, line))
    return rows[0][0] if rows else None


def tools_called_later(db: Connection, line: str) -> set[str]:
    """The tools that may have had their effect in a descendant of this line, such as a follow-up."""
    rows = db.query(
        f"""{_WITH_DESCENDANTS} SELECT call.name FROM family JOIN records AS call ON call.run_id = family.run_id
        {_JOIN_RESULT} WHERE family.run_id <> head AND call.inherited = 0 AND call.effect IN ('write', 'idempotent')
            AND coalesce(result.outcome, '') <> 'error'""",
        (line, line),
    )
    return {name for (name,) in rows}
