"""Which runs are wanted, and the SQL condition that picks them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple, get_args

from nbfallback.errors import UsageError
from nbfallback.store.groups import FAMILY, find_batches, first_ancestors, first_rows
from nbfallback.store.records import Status
from nbfallback.store.retention import parse_age
from nbfallback.store.store import ClaimState, Store, read_claims
from nbfallback.text import clip, did_you_mean, well_formed

When = date | timedelta | str
"""A date, a time or an age, or one of them as text."""

STATUSES: tuple[Status, ...] = get_args(Status)
NO_BATCH = "none"
LONGEST_SEARCH = 1000
_SEARCHED = "run_id || ' ' || prompt || ' ' || coalesce(text, '') || ' ' || coalesce(error, '')"
_LITERAL = str.maketrans({"!": "!!", "%": "!%", "_": "!_", "\0": "\ufffd"})
_UNFINISHED_WRITES = f"""SELECT {", ".join(ClaimState._fields)} FROM runs
WHERE wrote = 1 AND status NOT IN ('done', 'paused') AND EXISTS (
    SELECT 1 FROM records AS call WHERE call.run_id = runs.run_id AND kind = 'intent' AND effect = 'write'
    AND NOT EXISTS (
        SELECT 1 FROM records AS later WHERE later.run_id = call.run_id AND later.step = call.step
        AND later.position = call.position AND later.seq > call.seq AND later.kind IN ('decision', 'result')
    )
)"""


@dataclass(frozen=True)
class RunFilter:
    """`Journal.runs` says what each field picks."""

    status: str | None = None
    model: str | None = None
    search: str | None = None
    tried: str | None = None
    batch: str | None = None
    since: When | None = None
    until: When | None = None
    related_to: str | None = None
    run_ids: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name in ("status", "model", "search", "tried", "batch"):
            if not isinstance(value := getattr(self, name), str | None):
                raise UsageError(f"{name} is a string, not a {type(value).__name__}.")
        if self.status is not None and self.status not in STATUSES:
            hint = did_you_mean(self.status, STATUSES)
            raise UsageError(f"There is no status {self.status!r}.{hint} Use one of: {', '.join(STATUSES)}.")
        if len(self.search or "") > LONGEST_SEARCH:
            raise UsageError(f"A search has {LONGEST_SEARCH:,} characters at most. Give a part of the text.")
        for when in (self.since, self.until):
            if when is not None:
                _timestamp(when)


def _timestamp(when: When) -> float:
    """An age counts back from now. A time with no zone is local, like those that the inspector shows."""
    with suppress(UsageError):
        if isinstance(when, timedelta | str):
            return time.time() - parse_age(when).total_seconds()
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(when, date | str):
            # Through text, because pandas takes a time with no zone for UTC.
            return datetime.fromisoformat(str(when).strip()).timestamp()
    raise UsageError(
        f"{clip(repr(when), 60)} is not a time. Write a date such as '2027-01-31', a time such as "
        "'2027-01-31 14:00', or an age such as '2h' or '7d'."
    )


class Condition(NamedTuple):
    sql: str
    parameters: Sequence[Any] = ()


def is_one_of(column: str, values: Sequence[str]) -> Condition:
    return Condition(f"{column} IN ({', '.join('?' * len(values))})" if values else "1 = 0", values)


def condition_for(store: Store, wanted: RunFilter) -> Condition:
    conditions = list(_conditions(store, wanted))
    sql = " AND ".join(f"({each.sql})" for each in conditions) or "1 = 1"
    return Condition(sql, [parameter for each in conditions for parameter in each.parameters])


def _conditions(store: Store, wanted: RunFilter) -> Iterator[Condition]:
    if wanted.run_ids is not None:
        yield is_one_of("run_id", wanted.run_ids)
    if wanted.status:
        yield _has_status(store, wanted.status)
    if wanted.model is not None:
        yield Condition("model = ?", [well_formed(wanted.model)])
    if wanted.tried is not None:
        # This is "contains", in SQL that both databases read and that heeds letter case.
        contains = "replace(',' || tried || ',', ?, '') <> ',' || tried || ','"
        model = well_formed(wanted.tried)
        yield Condition(f"model = ? OR {contains}", [model, f",{model},"])
    if wanted.batch is not None:
        yield _is_in_batch(store, well_formed(wanted.batch))
    if wanted.since is not None:
        yield Condition("created_at >= ?", [_timestamp(wanted.since)])
    if wanted.until is not None:
        yield Condition("created_at < ?", [_timestamp(wanted.until)])
    if wanted.related_to is not None:
        with store.driver.reading() as db:
            first = first_ancestors(db, [wanted.related_to])[wanted.related_to]
        yield Condition(f"run_id IN ({FAMILY})", [first])
    if text := well_formed(wanted.search or "").strip():
        yield _contains(text)


def _has_status(store: Store, status: str) -> Condition:
    """A worker that was killed had no chance to say so, or to ask about the write that it had begun."""
    if status in ("done", "failed"):
        return Condition("status = ?", [status])
    with store.driver.reading() as db:
        claims = [ClaimState(*row) for row in db.query(_UNFINISHED_WRITES)] if status == "paused" else read_claims(db)
    live = store.live_runs(claims)
    if status == "paused":
        in_doubt = is_one_of("run_id", [claim.run_id for claim in claims if claim.run_id not in live])
        return Condition(f"status = 'paused' OR {in_doubt.sql}", in_doubt.parameters)
    is_live = is_one_of("run_id", sorted(live))
    if status == "running":
        return is_live
    return Condition(f"status IN ('running', 'interrupted') AND NOT ({is_live.sql})", is_live.parameters)


def _is_in_batch(store: Store, id_or_name: str) -> Condition:
    if id_or_name == NO_BATCH:
        return Condition("batch IS NULL")
    with store.driver.reading() as db:
        if first_rows(db, id_or_name, limit=1):
            return Condition("batch = ?", [id_or_name])
    named = [each.batch for each in find_batches(store) if id_or_name.casefold() in each.name.casefold()]
    return is_one_of("batch", named)


def _contains(text: str) -> Condition:
    # SQLite's `lower` knows ASCII alone, so other letters are tried in each usual case.
    cases = text, text.lower(), text.upper(), text.title(), text.capitalize()
    patterns = sorted({f"%{case.encode().lower().decode().translate(_LITERAL)}%" for case in cases})

    def found_in(column: str) -> str:
        return " OR ".join([f"lower({column}) LIKE ? ESCAPE '!'"] * len(patterns))

    in_long_prompt = f"""EXISTS (SELECT 1 FROM long_prompts AS whole
        WHERE whole.run_id = runs.run_id AND ({found_in("whole.prompt")}))"""
    return Condition(f"{found_in(_SEARCHED)} OR {in_long_prompt}", patterns * 2)
