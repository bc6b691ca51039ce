"""A spoiled export is refused whole, or it imports and every table and card can be made of it."""

import json
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbfallback import Journal, JournalError
from nbfallback.render import mimebundle

LINES = (Path(__file__).parents[1] / "formats/1/export.jsonl").read_text("utf-8").splitlines()
ODD = [
    None,
    -1,
    0,
    2,
    99,
    2**70,
    1e308,
    -1e308,
    "",
    "\0",
    "x" * 300,
    "done",
    "paused",
    "running",
    "result",
    [],
    {},
    True,
]


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


@settings(derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=list(HealthCheck))
@given(st.integers(0, len(LINES) - 1), st.integers(0, 999), st.sampled_from([*ODD, "drop", "swap", "nest"]))
def test_any_one_change(number, place, change):
    lines = list(LINES)
    if change == "swap":
        lines[number], lines[number - 1] = lines[number - 1], lines[number]
    else:
        line = json.loads(lines[number])
        holder, key = (found := list(places(line)))[place % len(found)]
        holder.pop(key) if change == "drop" else holder.__setitem__(key, change)
        lines[number] = json.dumps(line).replace('"nest"', "[" * 100_000 + "]" * 100_000)
    Path("spoiled.jsonl").write_text("\n".join(lines), "utf-8")
    journal = Journal(":memory:")
    try:
        added = journal.import_("spoiled.jsonl").added
    except JournalError as error:
        assert "spoiled.jsonl" in str(error)
        assert journal.count() == 0
        return
    assert sorted(journal.runs().run_id) == sorted(added)
    assert len(journal.attempts()) + len(journal.tool_calls()) < len(journal.records())
    for run_id in added:
        assert mimebundle(journal[run_id])["text/plain"]
        assert len(journal.messages(run_id)) >= len(journal[run_id].state.request.prompt.parts)
