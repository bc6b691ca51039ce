"""The tables, in SQL that SQLite and PostgreSQL both read.

A released migration is never edited: a change of format is a new item at the end of `MIGRATIONS`.
Each of its steps is a statement, or a function for what SQL can't compute.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from nbfallback.errors import JournalError
from nbfallback.store.driver import Connection
from nbfallback.store.records import PROMPT_PREVIEW, SUPERSEDED, RequestEntry, decode_entry, prompt_key

Migration = list[str | Callable[[Connection], None]]

_FORMAT_1: Migration = [
    "CREATE TABLE nbfallback (format BIGINT NOT NULL)",
    "INSERT INTO nbfallback VALUES (0)",
    """CREATE TABLE runs (
        run_id TEXT PRIMARY KEY,
        line TEXT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        named BIGINT NOT NULL,
        sample BIGINT NOT NULL,
        parent TEXT,
        origin TEXT,
        batch TEXT,
        status TEXT NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL,
        seq BIGINT NOT NULL,
        model TEXT,
        steps BIGINT NOT NULL,
        input_tokens BIGINT NOT NULL,
        output_tokens BIGINT NOT NULL,
        cost DOUBLE PRECISION,
        wrote BIGINT NOT NULL,
        simulated BIGINT NOT NULL,
        epoch BIGINT NOT NULL,
        owner TEXT,
        claim_until DOUBLE PRECISION,
        error TEXT,
        prompt TEXT NOT NULL,
        text TEXT
    )""",
    "CREATE INDEX runs_by_age ON runs (created_at, run_id)",
    "CREATE INDEX branches ON runs (line) WHERE line <> run_id",
    "CREATE INDEX forks ON runs (origin) WHERE origin IS NOT NULL",
    "CREATE INDEX follow_ups ON runs (parent) WHERE parent IS NOT NULL",
    """CREATE TABLE records (
        run_id TEXT NOT NULL,
        key TEXT NOT NULL,
        seq BIGINT NOT NULL,
        at DOUBLE PRECISION NOT NULL,
        inherited BIGINT NOT NULL,
        kind TEXT NOT NULL,
        step BIGINT,
        position BIGINT,
        name TEXT,
        outcome TEXT,
        effect TEXT,
        fingerprint TEXT,
        http_status BIGINT,
        seconds DOUBLE PRECISION,
        first_output DOUBLE PRECISION,
        input_tokens BIGINT,
        output_tokens BIGINT,
        cost DOUBLE PRECISION,
        body TEXT NOT NULL,
        PRIMARY KEY (run_id, key)
    )""",
    """CREATE INDEX spending ON records (name, outcome, seconds, cost, first_output, input_tokens, output_tokens,
        kind, inherited) WHERE kind = 'attempt' AND inherited = 0""",
    "CREATE INDEX writes ON records (fingerprint, at) WHERE fingerprint IS NOT NULL",
    # A branch's inherited attempts are left out, so that a sum counts each request once.
    """CREATE VIEW attempts AS
        SELECT run_id, seq, step, name AS model, outcome, http_status, seconds, first_output,
            input_tokens, output_tokens, cost, at
        FROM records WHERE kind = 'attempt' AND inherited = 0""",
    """CREATE VIEW tool_calls AS
        SELECT run_id, seq, step, position, name AS tool, effect, outcome, seconds, inherited, at
        FROM (
            SELECT run_id, seq, step, position, name, effect, outcome, seconds, inherited, at,
                row_number() OVER (PARTITION BY run_id, step, position ORDER BY seq DESC) AS age
            FROM records WHERE position IS NOT NULL
        ) AS history WHERE age = 1""",
]


def _fill_from_requests(db: Connection) -> None:
    keys: dict[str | None, str] = {}
    # Oldest first, so that a parent's key is known before its follow-up's is made.
    for run_id, parent in db.query("SELECT run_id, parent FROM runs ORDER BY created_at"):
        for (body,) in db.query("SELECT body FROM records WHERE run_id = ? AND key = 'request'", [run_id]):
            with suppress(ValueError):  # A damaged run must not keep the others from opening.
                request = decode_entry(body)
                assert isinstance(request, RequestEntry)
                keys[run_id] = prompt_key(request, keys.get(parent, ""))
                if len(request.prompt.text) > PROMPT_PREVIEW:
                    db.execute("INSERT INTO long_prompts VALUES (?, ?)", [run_id, request.prompt.text])
    db.execute_many("UPDATE runs SET prompt_key = ? WHERE run_id = ?", [(key, run_id) for run_id, key in keys.items()])


def _fill_models_tried(db: Connection) -> None:
    tried: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for run_id, model in db.query("SELECT run_id, model FROM attempts WHERE outcome <> 'skipped' ORDER BY seq"):
        tried[run_id][model] = None
    db.execute_many("UPDATE runs SET tried = ? WHERE run_id = ?", [(",".join(tried[each]), each) for each in tried])


_FORMAT_2: Migration = [
    "ALTER TABLE runs ADD COLUMN prompt_key TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN imported BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE runs ADD COLUMN last_heard DOUBLE PRECISION NOT NULL DEFAULT 0",
    "ALTER TABLE runs ADD COLUMN batch_name TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN tried TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN stale TEXT",
    # For searching. They are kept apart, so that they slow down no other question about the runs.
    "CREATE TABLE long_prompts (run_id TEXT PRIMARY KEY, prompt TEXT NOT NULL)",
    _fill_from_requests,
    _fill_models_tried,
    # In format 1, changed data was the only cause of a branch.
    f"UPDATE runs SET stale = '{SUPERSEDED}' WHERE run_id IN (SELECT origin FROM runs WHERE line <> run_id)",
    "CREATE INDEX batch_rows ON runs (batch, created_at, run_id) WHERE batch IS NOT NULL",
    """CREATE INDEX first_outputs ON records (name, first_output, kind, inherited)
        WHERE kind = 'attempt' AND inherited = 0 AND first_output IS NOT NULL""",
    "CREATE INDEX runs_by_prompt ON runs (prompt_key, wrote)",
    "CREATE INDEX writers_by_line ON runs (line) WHERE wrote = 1",
    # Which notebook cells have asked for a run that can write. `writes.py` explains the columns.
    """CREATE TABLE cells (
        line TEXT NOT NULL,
        cell TEXT NOT NULL DEFAULT '',
        has_id BIGINT NOT NULL DEFAULT 0,
        source TEXT NOT NULL DEFAULT '',
        kernel TEXT NOT NULL DEFAULT '',
        execution TEXT NOT NULL DEFAULT '',
        previous_execution TEXT NOT NULL DEFAULT '',
        at DOUBLE PRECISION NOT NULL DEFAULT 0,
        source_that_wrote TEXT,
        was_asked BIGINT NOT NULL DEFAULT 0,
        PRIMARY KEY (line, cell)
    )""",
    "CREATE INDEX cell_executions ON cells (cell, execution)",
    "CREATE INDEX sources_that_wrote ON cells (source_that_wrote) WHERE source_that_wrote IS NOT NULL",
    # Format 1 did not say where a run came from, so each of its writes belongs to an unknown cell.
    "INSERT INTO cells (line) SELECT DISTINCT line FROM runs WHERE wrote = 1",
]
MIGRATIONS = [_FORMAT_1, _FORMAT_2]
FORMAT = len(MIGRATIONS)


def stored_format(db: Connection, name: str) -> int:
    """The journal's format, or 0 for an empty database. Only reads, so that a refused file is untouched."""
    tables = db.tables()
    if not tables:
        return 0
    rows = db.query("SELECT format FROM nbfallback") if "nbfallback" in tables else []
    if not rows:
        raise JournalError(
            f"{name} is another program's database (it has the table {tables[0]!r}), and was left as it is. "
            "Give the journal a place of its own."
        )
    if rows[0][0] > FORMAT:
        raise JournalError(
            f"{name} is in format {rows[0][0]}, newer than this nbfallback reads ({FORMAT}). Upgrade nbfallback."
        )
    return int(rows[0][0])


def migrate(db: Connection, name: str) -> None:
    """Create the tables, or bring them to today's format, in the caller's transaction."""
    db.lock("schema")
    for migration in MIGRATIONS[stored_format(db, name) :]:
        for step in migration:
            if isinstance(step, str):
                db.execute(step)
            else:
                step(db)
    db.execute("UPDATE nbfallback SET format = ?", (FORMAT,))
