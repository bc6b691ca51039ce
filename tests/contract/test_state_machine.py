"""Any order of run, edit, change data, interrupt, kill, approve and resume keeps the promises."""

from collections import Counter
from itertools import count

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from nbfallback import Agent, Journal, ModelError, RunPausedError, tool
from nbfallback.simulator import call, simulate
from tests.support.workers import Worker, die, mark, marks


def cell(where, log, prompt, balance, primary_is_up, mishap=None):
    """Read the balance, pay it if approved, read again. `mishap` is a way to stop and a place to do it."""

    def passing(place):
        if mishap and mishap[1] == place:
            if mishap[0] == "kill":
                die()
            raise KeyboardInterrupt

    @tool(effect="read")
    def look():
        passing("look")
        return balance

    @tool(effect="write", approval=True)
    def pay(amount: int):
        passing("before paying")
        mark(log, f"paid|{prompt}|{amount}")
        passing("after paying")

    def reply(request):
        mark(log, f"asked|{prompt}|{[getattr(m.parts[0], 'content', '') for m in request.messages]}")
        step, seen = len(request.messages) // 2, getattr(request.messages[-1].parts[0], "content", "")
        return [call("look"), call("pay", amount=seen), call("look"), f"left with {seen}"][step]

    models = [simulate(reply, name=name) for name in ("primary", "backup")]
    for model in models:
        model.identity = {}  # `reply` closes over the mishap, which is no part of the request
    models[0].set("ok" if primary_is_up else "503")
    try:
        run = Agent(models, tools=[look, pay], journal=where, retries=0).run(prompt)
    except RunPausedError as paused:
        return paused.run.id, None, paused.run.stale
    except ModelError as error:
        assert error.run.model == "sim/primary"  # the pin holds although the backup is up
        assert primary_is_up is False
        return "failed"
    except KeyboardInterrupt:
        return "interrupted"
    return run.id, run.text, run.stale


class Notebook(RuleBasedStateMachine):
    def __init__(self, where, log):
        super().__init__()
        self.where, self.log, self.journal = where, log, Journal(where)
        self.prompt, self.balance, self.primary_is_up = "pay", 1, False
        self.paused = None
        self.allowed = Counter()
        """Payments that the user has agreed to, by prompt."""

    def teardown(self):
        self.journal.store.driver.close()

    def lines(self, kind):
        return [line.split("|")[1:] for line in marks(self.log) if line.startswith(kind)]

    @rule(prompt=st.sampled_from(["pay", "pay now"]))
    def edit(self, prompt):
        self.prompt = prompt
        self.run(None)

    @rule(balance=st.integers(1, 3), primary_is_up=st.booleans())
    def change_data(self, balance, primary_is_up):
        self.balance, self.primary_is_up = balance, primary_is_up
        self.run(None)

    @rule(
        mishap=st.none()
        | st.tuples(st.sampled_from(["kill", "interrupt"]), st.sampled_from(["look", "before paying", "after paying"]))
    )
    def run(self, mishap):
        arguments = self.where, self.log, self.prompt, self.balance, self.primary_is_up, mishap
        outcome = Worker(cell, *arguments).outcome() if mishap and mishap[0] == "kill" else cell(*arguments)
        self.paused = None
        if outcome not in ("killed", "interrupted", "failed"):
            run_id, text, stale = outcome
            assert stale or text in (None, f"left with {self.balance}")
            self.paused = None if text else run_id

    @precondition(lambda self: self.paused)
    @rule(go_ahead=st.booleans(), mishap=st.sampled_from([None, ("kill", "after paying"), ("interrupt", "look")]))
    def decide(self, go_ahead, mishap):
        run = self.journal[self.paused]
        [question] = run.pending
        if go_ahead:
            self.allowed[self.prompt] += 1
            run.retry(resume=False) if question.reason == "doubt" else run.approve(resume=False)
        else:
            run.deny(resume=False) if question.reason == "approval" else run.resolve("skipped", resume=False)
        self.run(mishap)

    @invariant()
    def no_payment_without_consent(self):
        assert Counter(prompt for prompt, _ in self.lines("paid")) <= self.allowed

    @invariant()
    def a_cell_writes_in_one_run_at_most(self):
        assert self.journal.runs().query("wrote").prompt.is_unique

    @invariant()
    def no_recorded_step_is_asked_again(self):
        runs = self.journal.runs().set_index("run_id")
        responses = self.journal.records().query("kind == 'response'")
        assert (responses.groupby("run_id").name.nunique() == 1).all()
        assert responses.groupby("run_id").size().to_dict() == runs.steps[runs.steps > 0].to_dict()
        answered = self.journal.attempts().query("outcome == 'ok'")
        assert len(answered) == (~responses.inherited).sum()
        # The simulator composes a reply before it fails, so failed attempts are in the log too.
        assert len(self.lines("asked")) == len(self.journal.attempts())


def test_any_order_of_mishaps(new_place, thorough):
    logs = (f"log{number}" for number in count())
    chosen = settings(
        max_examples=100 if thorough else 10,
        stateful_step_count=14,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Notebook(new_place(), next(logs)), settings=chosen)
