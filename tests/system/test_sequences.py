"""Random sequences of what a user does. After each step, what is on screen must agree with the journal."""

import random
import re
from collections import Counter

import pytest
from playwright.sync_api import expect

from nbfallback import Journal
from tests.support import outbox
from tests.support.kernel import Kernel
from tests.support.lab import FRONT_ENDS, any_lab, lab_server  # noqa: F401

SETUP = (
    outbox.SETUP
    + """
@tool(effect="read")
def look():
    return Path("data").read_text()

model = simulate(
    call("look"), call("send", to="ada{look}"), [call("send", to="bob"), call("send", to="cy")], "All answered"
)
"""
)
CARD, CODE, INSPECTOR = 1, 2, 3
DECISIONS = ["decide_on_the_card", "decide_in_the_inspector", "decide_in_code", "decide_in_another_kernel"]
ACTIONS = ["run", "change_data", "save", "reload", "restart", *DECISIONS]
DATED = re.compile(r"This is how it stood on \d{4}-\d\d-\d\d \d\d:\d\d\. For its present state")


class User:
    def __init__(self, page, other_kernel, chance):
        self.page, self.other_kernel, self.chance = page, other_kernel, chance
        self.journal = Journal(page.folder / ".nbfallback" / "journal.db")
        self.sample = self.executions = 0
        self.saved_execution = None
        self.has_variable = False
        self.is_in_touch = False
        """Whether the kernel can still reach the card. If not, the card may be out of date, but must then say so."""
        self.change_data()

    def current(self):
        """The run that the cell stands for: of its branches, the one that was worked on last."""
        runs = self.journal.runs()
        return self.journal[runs[runs["sample"] == self.sample].sort_values("updated_at").run_id.iloc[-1]]

    def run(self):
        if not self.sample or self.current().status == "done":
            self.sample += 1
        self.page.type(CARD, f"%%agent model --tools look send --sample {self.sample} -o a\nGo")
        self.page.run(CARD)
        self.executions += 1
        self.is_in_touch = self.has_variable = True

    def change_data(self):
        (self.page.folder / "data").write_text(str(self.chance.randrange(10**6)))

    def save(self):
        self.page.save()
        self.saved_execution = self.executions

    def reload(self):
        if self.chance.random() < 0.7:
            self.save()
        self.page.reload()
        self.is_in_touch &= self.saved_execution == self.executions and self.current().status != "done"

    def restart(self):
        self.page.restart()
        self.page.run(0)
        self.is_in_touch = self.has_variable = False

    def ask(self, on_screen=False):
        """Get to an open question. Returns its run, and the answer that is to be given."""
        while not self.current().pending or (on_screen and not self.is_in_touch):
            self.run()
        return self.current(), self.chance.choice(["approve", "approve", "deny"])

    def click(self, within, run, answer):
        approve = "Approve" if run.pending[0].reason == "approval" else "Do it again"
        records = len(self.journal.records())
        button = self.page.button(within, approve if answer == "approve" else "Deny").first
        self.chance.choice([button.click, button.dblclick])()
        self.page.until(lambda: len(self.journal.records()) > records)

    def decide_on_the_card(self):
        run, answer = self.ask(on_screen=True)
        self.check()
        self.click(self.page.output(CARD), run, answer)

    def decide_in_the_inspector(self):
        run, answer = self.ask()
        self.page.type(INSPECTOR, f"%journal {run.id}")
        self.click(self.page.run(INSPECTOR).locator(".nbf-panel"), run, answer)

    def decide_in_code(self):
        run, answer = self.ask()
        target = "a" if self.has_variable and self.chance.random() < 0.5 else f"Journal()[{run.id!r}]"
        self.execute(f"{target}.{answer}(call={run.pending[0].position})")

    def decide_in_another_kernel(self):
        run, answer = self.ask()
        self.other_kernel.run(f"Journal()[{run.id!r}].{answer}(resume=False)")
        if self.chance.random() < 0.5:
            code = f"Agent(model, tools=[look, send]).resume({run.id!r})"
            self.other_kernel.finish(self.other_kernel.start(code))  # It fails if the run pauses again.

    def execute(self, code):
        self.page.type(CODE, code)
        return self.page.run(CODE)

    def check(self):
        # A cell waits its turn, so whatever a click has set going has ended by the time that this one has.
        printed = self.execute("print(a.id, a.status, len(a.pending))" if self.has_variable else "pass")
        run, card = self.current(), self.page.output(CARD)
        if self.has_variable:
            expect(printed).to_have_text(f"{run.id} {run.status} {len(run.pending)}")
        if self.is_in_touch:
            self.check_card(card, run)
        elif (shown := card.inner_text()).strip() and not DATED.search(shown):
            assert self.journal[re.findall(r"run (\w{16})", shown)[-1]].status == "done", shown
            assert "Answered" in shown
        for words in ("model not found", "Loading widget"):
            expect(card).not_to_contain_text(words, use_inner_text=True)
        calls = self.journal.tool_calls().query("tool == 'send' and outcome == 'ok' and not inherited")
        assert len(outbox.sent(self.page.folder)) == len(calls)

    def check_card(self, card, run):
        if run.status == "done":
            status = "Answered"
        elif run.pending:
            status = "Paused"
        else:
            status = "Approved" if any(call.cleared and not call.result for call in run.tool_calls) else "Ready"
        visible = card.locator(".nbf-card:visible")
        expect(visible).to_have_count(1)
        expect(visible).to_contain_text(re.compile(rf"^\W*{status}"))
        expect(visible).to_contain_text(f"run {run.id}")
        expect(self.page.button(card, "Deny")).to_have_count(len(run.pending))
        expect(self.page.button(card, "Continue")).to_have_count(1 if status in ("Approved", "Ready") else 0)


@pytest.mark.timeout(1800)
def test_the_screen_agrees_with_the_journal(any_lab, thorough):  # noqa: F811
    chance = random.Random(FRONT_ENDS.index((any_lab.front_end, any_lab.subshells)))
    actions = [*ACTIONS, *chance.choices(ACTIONS if thorough else DECISIONS, k=70 if thorough else 3)]
    chance.shuffle(actions)
    any_lab.open(SETUP, "", "", "").run(0)
    with Kernel(any_lab.folder) as other_kernel:
        other_kernel.run(SETUP)
        user = User(any_lab, other_kernel, chance)
        for action in ["run", *actions]:
            print(action)
            getattr(user, action)()
            user.check()
    assert Counter(user.journal.records().kind)["decision"] >= len(DECISIONS)
