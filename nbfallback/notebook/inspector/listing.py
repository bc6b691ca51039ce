"""A page of runs as the inspector lists it: relatives under their origin, and a batch's rows under its name."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from nbfallback.render.style import GREY, Mark
from nbfallback.render.view import STATUSES, status_mark
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.view import RunView
from nbfallback.store import groups
from nbfallback.store.filters import RunFilter
from nbfallback.store.queries import RunRow, find_runs
from nbfallback.store.records import SUPERSEDED
from nbfallback.store.store import Store

REPLACED = Mark("–", "Replaced", GREY)
"""The status of an unfinished run that has given way to a branch. It waits for nothing."""
_SAMPLE_ROWS = 3
_LONGEST_PROMPT_END = 10_000
_TOKEN = re.compile(r"\s*(?:\w+|\S)")


class BatchHeading(NamedTuple):
    batch: str
    name: str


class ListedRun(NamedTuple):
    row: RunRow
    status: Mark
    title: str
    relation: str
    """How it came from another run, such as "fork", if it did."""
    depth: int
    """One for being in a batch, and one for being under its origin."""
    is_extra: bool
    """It is not one of the page's runs. It is listed as their origin, or because it is open."""


def families_of(store: Store, rows: Sequence[RunRow], allowed: Sequence[str] | None) -> list[list[RunRow]]:
    """The rows in groups of relatives, each oldest first and led by its origin, which may have to be read."""
    with store.driver.reading() as db:
        origin_of = groups.first_ancestors(db, [row.run_id for row in rows])
    missing = [origin for origin in origin_of.values() if origin not in origin_of]
    missing = [origin for origin in missing if allowed is None or origin in allowed]
    origins = find_runs(store, RunFilter(run_ids=missing)) if missing else []
    families: dict[str, list[RunRow]] = {}
    for row in [*rows, *origins]:
        families.setdefault(origin_of.get(row.run_id, row.run_id), []).append(row)
    return [sorted(family, key=lambda row: row.created_at) for family in families.values()]


def entries_of(store: Store, families: list[list[RunRow]], page: Sequence[RunRow]) -> list[BatchHeading | ListedRun]:
    entries: list[BatchHeading | ListedRun] = []
    on_page = {row.run_id for row in page}
    for batch, in_batch in groupby(families, lambda family: family[0].batch):
        template: set[tuple[str, ...]] = set()
        if batch:
            with store.driver.reading() as db:
                entries.append(BatchHeading(batch, groups.batch_name(db, batch)))
                sample = groups.first_rows(db, batch, _SAMPLE_ROWS)
            template = set.intersection(*(set(_triples(_tokens(store, run_id))) for run_id in sample or [""]))
        for family in in_batch:
            for row in family:
                own_words = _own_words(_tokens(store, row.run_id), template) if batch else ""
                listed = ListedRun(
                    row,
                    status=_status(store, row),
                    title=own_words or row.prompt,
                    relation=_relation(row),
                    depth=bool(batch) + (row is not family[0]),
                    is_extra=row.run_id not in on_page,
                )
                entries.append(listed)
    return entries


def is_replaced(row: RunRow) -> bool:
    return row.stale == SUPERSEDED and row.status not in ("done", "running")


def _status(store: Store, row: RunRow) -> Mark:
    if is_replaced(row):
        return REPLACED
    # Only its records say whether a run that stopped is approved, in doubt, or just interrupted.
    recorder = RunRecorder.find(store, row.run_id) if row.status == "interrupted" else None
    return status_mark(RunView(recorder, None)) if recorder else STATUSES[row.status]


def _relation(row: RunRow) -> str:
    if row.origin:
        return "fork" if row.line == row.run_id else "branch"
    return "follow-up" if row.parent else ""


# The prompts of a batch all begin alike. What a row is about is found by leaving out the phrases that they share.


def _tokens(store: Store, run_id: str) -> list[str]:
    with store.driver.reading() as db:
        prompt = groups.whole_prompt(db, run_id)
    if len(prompt) > 2 * _LONGEST_PROMPT_END:
        prompt = prompt[:_LONGEST_PROMPT_END] + prompt[-_LONGEST_PROMPT_END:]
    return _TOKEN.findall(prompt.strip())


def _triples(tokens: list[str]) -> Iterator[tuple[str, ...]]:
    padded = ["", "", *tokens, "", ""]
    return zip(padded, padded[1:], padded[2:], strict=False)


def _own_words(tokens: list[str], template: set[tuple[str, ...]]) -> str:
    is_shared = [triple in template for triple in _triples(tokens)]
    # The token at a place is in the three triples that start there.
    marked = [(token, any(is_shared[at : at + 3])) for at, token in enumerate(tokens)]
    phrases = [list(phrase) for shared, phrase in groupby(marked, lambda pair: pair[1]) if not shared]
    return " · ".join("".join(token for token, _ in phrase).strip() for phrase in phrases)
