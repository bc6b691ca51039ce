"""Export, import, delete and prune."""

import json
from pathlib import Path

import pytest

from nbfallback import Agent, Journal, JournalError, RunBusyError, RunPausedError, UsageError, tool
from nbfallback.simulator import call, simulate


class Lesson:
    """A run, its branch, a follow-up of that, a write, and a pause."""

    def __init__(self, journal, **options):
        self.value, self.sent = 1, []

        @tool(effect="read")
        def look():
            return self.value

        @tool(effect="write", approval=True)
        def send(to: str):
            self.sent.append(to)

        self.reader = Agent(
            ["sim/429", simulate(call("look"), "saw {result} ☃")], tools=[look], journal=journal, **options
        )
        self.sender = Agent(simulate(call("send", to="{prompt}"), "sent"), tools=[send], journal=journal, **options)

    def read(self):
        self.value = 1
        self.root = self.reader.run("look", attach=b"GIF89a\0\xff")
        self.value = 2
        self.branch = self.reader.run("look", attach=b"GIF89a\0\xff")
        self.follow_up = self.reader.run("more", after=self.branch)
        return self

    def write(self):
        for to in ("written", "waiting"):
            with pytest.raises(RunPausedError) as raised:
                self.sender.run(to)
            setattr(self, to, raised.value.run)
        self.written.approve()
        return self


def test_an_export_is_lossless_and_replays_with_no_model(journal, new_place):
    Lesson(journal).read().write()
    assert journal.export("all.jsonl") == 5
    copy = Journal(new_place())
    assert len(copy.import_("all.jsonl").added) == 5
    assert len(copy.import_("all.jsonl").unchanged) == 5
    for table in ("runs", "records", "attempts", "tool_calls"):
        assert getattr(copy, table)().equals(getattr(journal, table)())
    student = Lesson(copy, replay_only=True).read()
    assert student.follow_up.replayed is True
    assert student.sender.run("written").text == "sent"
    assert student.sent == []


def test_chosen_runs_bring_what_they_need(journal):
    lesson = Lesson(journal).read().write()
    journal.export("some.jsonl", lesson.follow_up)
    assert Journal(":memory:").import_("some.jsonl").added == [lesson.root.id, lesson.branch.id, lesson.follow_up.id]


def test_a_taken_id_gives_a_derived_one_and_links_follow_it(journal):
    theirs = Journal(":memory:")
    agent = Agent("sim/echo", journal=theirs)
    agent.run("their second", run_id="next", after=agent.run("their first", run_id="r"))
    theirs.export("theirs.jsonl")
    Agent("sim/echo", journal=journal).run("mine", run_id="r")
    before = journal.records("r")
    [(derived, original)] = journal.import_("theirs.jsonl").renamed.items()
    assert original == "r"
    assert journal[derived].text == "their first"
    assert journal.records("r").equals(before)
    assert journal.messages("next").content.iloc[0] == "their first"
    assert journal.import_("theirs.jsonl").added == []


@pytest.fixture
def export():
    source = Journal(":memory:")
    Lesson(source).read()
    source.export("export.jsonl")
    return Path("export.jsonl")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: text.rstrip(),
        lambda text: text + "\ufeff" + text,
        lambda text: "".join(json.dumps(json.loads(line), sort_keys=True) + "\n" for line in text.splitlines()),
    ],
)
def test_an_export_as_people_save_it_is_the_same(journal, export, resave):
    Path("saved.jsonl").write_bytes(resave(export.read_text("utf-8")).encode())
    assert len(journal.import_("saved.jsonl").added) == 3
    assert len(journal.import_(export).unchanged) == 3


def test_an_export_cut_anywhere_is_refused_whole(journal, export):
    lines = export.read_bytes().splitlines(keepends=True)
    for kept in range(len(lines)):
        for tail in (b"", lines[kept][:-20]):
            Path("torn.jsonl").write_bytes(b"".join(lines[:kept]) + tail)
            with pytest.raises(JournalError, match=f"line {kept + 1}: .*Nothing was imported"):
                journal.import_("torn.jsonl")
    assert journal.runs().empty


def test_wrong_files_are_named(journal, export):
    with pytest.raises(JournalError, match=r"Did you mean 'export\.jsonl'"):
        journal.import_("exprot.jsonl")
    export.write_text('{"type":"nbfallback","format":99,"runs":0}')
    with pytest.raises(JournalError, match="Upgrade"):
        journal.import_(export)


@pytest.mark.parametrize("name", ["other.sqlite3", "data.csv", "reviews.jsonl"])
def test_an_export_replaces_only_an_export(journal, export, name):
    Agent("sim/ok", journal=journal).run("hi")
    Path(name).write_text("precious")
    with pytest.raises(UsageError, match="no place for an export"):
        journal.export(name)
    assert Path(name).read_text() == "precious"
    assert journal.export(export) == 1


@pytest.mark.parametrize("paid_in_a_branch", [False, True])
def test_a_write_that_was_imported_is_not_repeated(journal, paid_in_a_branch):
    paid = []

    def cell(where, balance):
        def look():
            return balance

        def pay(amount: int):
            paid.append(amount)

        model = simulate(call("look"), pay_if_due, "done")
        return Agent(model, tools=[tool(look, effect="read"), tool(pay, effect="write")], journal=where).run("go")

    work = Journal(":memory:")
    cell(journal, 0)
    for balance in [0, 5][not paid_in_a_branch :]:
        cell(work, balance)
    work.export("work.jsonl")
    journal.import_("work.jsonl")
    assert cell(journal, 6).stale is True
    assert paid == [5]


def pay_if_due(request):
    balance = int(request.messages[-1].parts[0].content)
    return call("pay", amount=balance) if balance else "nothing is due"


def test_delete_takes_dependants_and_spares_a_paused_run(journal):
    lesson = Lesson(journal).read().write()
    with pytest.raises(UsageError, match="paused"):
        journal.delete([lesson.root, lesson.waiting])
    assert journal.delete(lesson.branch) == [lesson.branch.id, lesson.follow_up.id]
    assert journal.delete(lesson.waiting, force=True) == [lesson.waiting.id]
    assert set(journal.sql("SELECT run_id FROM records").run_id) == {lesson.root.id, lesson.written.id}
    with pytest.raises(UsageError, match="deleted"):
        lesson.waiting.approve()


def test_a_live_run_is_neither_deleted_nor_pruned(journal):
    def tidy():
        with pytest.raises(RunBusyError):
            journal.delete("r")
        return journal.prune("0s", include_writes=True)

    assert Agent(simulate(call("tidy"), "{result}"), tools=[tidy], journal=journal).run("go", run_id="r").text == "[]"


def test_prune_keeps_the_recent_the_paused_and_receipts(journal):
    lesson = Lesson(journal).read().write()
    assert journal.prune("1h") == []
    reads = [lesson.root.id, lesson.branch.id, lesson.follow_up.id]
    assert journal.prune("0s", dry_run=True) == journal.prune("0s") == reads
    assert journal.prune("0s", include_writes=True) == [lesson.written.id]
    assert list(journal.runs().status) == ["paused"]
    with pytest.raises(UsageError, match="'30d'"):
        journal.prune("3 months")


def test_prune_keeps_what_a_kept_run_needs(journal):
    lesson = Lesson(journal).read()
    with pytest.raises(RunPausedError):
        lesson.sender.run("waiting", after=lesson.branch)
    assert journal.prune("0s") == [lesson.follow_up.id]
