"""What a journal has for many requests at once, short of their records."""

from collections.abc import Collection
from typing import NamedTuple

from nbfallback.store.driver import Connection
from nbfallback.store.records import RequestEntry, Status, decode_entry

_LAST_RESPONSE = "records AS last ON last.run_id = runs.run_id AND last.key = 'step:' || steps || ':response'"


class RunSummary(NamedTuple):
    run_id: str
    line: str
    status: Status
    updated_at: float
    cost: float | None
    model: str | None
    text: str | None
    simulated: int
    steps: int
    input_tokens: int
    output_tokens: int
    finish_reason: str | None


def summaries_of_lines(db: Connection, lines: Collection[str]) -> list[RunSummary]:
    """Of these runs, and after them of their branches."""
    columns = ", ".join(f"runs.{name}" for name in RunSummary._fields[:-1])
    select = f"SELECT {columns}, last.outcome FROM runs LEFT JOIN {_LAST_RESPONSE}"
    rows = db.query(f"{select} WHERE runs.run_id IN ({_marks(lines)})", list(lines))
    rows += db.query(f"{select} WHERE line <> runs.run_id AND line IN ({_marks(lines)})", list(lines))
    return [RunSummary(*row) for row in rows]


class StoredAnswer(NamedTuple):
    run_id: str
    line: str
    prompt_key: str
    sample: int
    model: str
    finish_reason: str
    text: str | None
    """None if the run is unfinished."""


def answers_to_prompts(db: Connection, prompt_keys: Collection[str], models: Collection[str]) -> list[StoredAnswer]:
    """The unnamed runs in which one of these models has replied: finished ones first, and then the oldest."""
    rows = db.query(
        f"""SELECT runs.run_id, line, prompt_key, sample, model, last.outcome, text FROM runs JOIN {_LAST_RESPONSE}
        WHERE prompt_key IN ({_marks(prompt_keys)}) AND model IN ({_marks(models)}) AND named = 0
        ORDER BY status <> 'done', created_at, runs.run_id""",
        [*prompt_keys, *models],
    )
    return [StoredAnswer(*row) for row in rows]


def request_of(db: Connection, run_id: str) -> RequestEntry:
    [(body,)] = db.query("SELECT body FROM records WHERE run_id = ? AND key = 'request'", [run_id])
    request = decode_entry(body)
    assert isinstance(request, RequestEntry)
    return request


def _marks(values: Collection[str]) -> str:
    return ", ".join("?" * len(values))
