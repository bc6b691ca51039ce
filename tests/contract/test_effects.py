"""What each effect promises when a cell is run again, edited or broken off."""

import asyncio
import functools
import threading
import uuid

import pandas as pd
import pydantic
import pytest

from nbfallback import Agent, Journal, RunPausedError, ToolError, UsageError, tool
from nbfallback.simulator import call, simulate
from tests.support.workers import Worker


def pause(agent, prompt="go", **options):
    with pytest.raises(RunPausedError) as raised:
        agent.run(prompt, **options)
    return raised.value.run


class Bank:
    """Read the balance, then pay it."""

    def __init__(self, journal, approval=False, effect="write"):
        self.money, self.paid, self.trouble = 100, [], None

        def balance():
            return self.money

        def pay(amount: int):
            if isinstance(self.trouble, ToolError):
                raise self.trouble
            self.paid.append(amount)
            if self.trouble:
                raise self.trouble
            return f"paid {amount}"

        self.model = simulate(call("balance"), call("pay", amount="{balance}"), "{pay}")
        tools = [tool(balance, effect="read"), tool(pay, effect=effect, approval=approval)]
        self.agent = Agent(self.model, tools=tools, journal=journal)


def test_changed_data_pays_only_for_the_later_steps_and_changing_it_back_is_free(journal):
    frame = pd.DataFrame({"city": ["Oslo", "Rome"], "price": [10, 20]})

    @tool(effect="read")
    def price(city: str):
        return frame.loc[frame.city == city, "price"].mean()

    model = simulate(call("price", city="Oslo"), call("price", city="Rome"), "Rome: {result}", price=1)
    agent = Agent(["sim/503", model], tools=[price], journal=journal)
    first = agent.run("compare")
    frame.loc[1, "price"] = 21
    branch = agent.run("compare")
    assert first.text == "Rome: 20.0"
    assert branch.text == "Rome: 21.0"
    assert model.request_count == 4
    assert [attempt.model for attempt in branch.attempts] == ["sim/scripted"]
    assert agent.run("compare").id == branch.id
    frame.loc[1, "price"] = 20
    assert agent.run("compare").id == first.id
    assert model.request_count == 4
    assert journal.attempts().cost.sum() == pytest.approx(first.cost + branch.cost)


def test_each_read_runs_once_on_a_replay_and_never_for_a_named_run(journal):
    values, ran = {"a": 1, "b": 1}, []

    @tool(effect="read")
    def get(name: str):
        ran.append(name)
        return values[name]

    agent = Agent(simulate([call("get", name="a"), call("get", name="b")], "{results}"), tools=[get], journal=journal)
    agent.run("go", run_id="named")
    answers = {}
    for a, b in [(1, 1), (2, 1), (2, 2), (1, 2), (2, 2), (1, 1), (2, 1)]:
        values.update(a=a, b=b)
        ran.clear()
        run = agent.run("go")
        assert sorted(ran) == ["a", "b"]
        assert run.replayed == ((a, b) in answers)
        assert answers.setdefault((a, b), run.text) == run.text
    assert len(set(answers.values())) == 4
    ran.clear()
    assert agent.run("go", run_id="named").text == answers[1, 1]
    assert ran == []


@pytest.mark.parametrize("effect", ["write", "idempotent"])
def test_a_run_that_wrote_replays_as_a_receipt_and_never_branches(journal, effect):
    bank = Bank(journal, effect=effect)
    first = bank.agent.run("go")
    assert not bank.agent.run("go").stale
    bank.money = 0
    receipt = bank.agent.run("go")
    assert receipt.id == first.id
    assert receipt.text == "paid 100"
    assert receipt.replayed is True
    assert receipt.stale is True
    assert bank.paid == [100]


def test_the_branch_that_wrote_is_the_receipt_whatever_the_data(journal):
    bank = Bank(journal, approval=True)
    first = pause(bank.agent)
    bank.money = 50
    branch = pause(bank.agent).approve()
    for bank.money in (100, 7):
        assert bank.agent.run("go").id == branch.id
        assert bank.agent.run("go").stale is True
    assert first.approve().id == branch.id
    assert bank.paid == [50]


def test_a_parent_whose_follow_up_wrote_never_branches(journal):
    bank, sent = Bank(journal), []
    stock = {"left": 3}

    @tool(effect="read")
    def count():
        return stock["left"]

    reader = Agent(simulate(call("count"), "{result} left"), tools=[count], journal=journal)
    for stock["left"] in (3, 2):
        parent = reader.run("look")
        sent.append(bank.agent.run("pay", after=parent).id)
    assert parent.stale
    assert len(set(sent)) == 1
    assert bank.paid == [100]


def test_an_edit_pauses_before_it_repeats_a_write(journal):
    bank = Bank(journal)
    first = bank.agent.run("go")
    edited = pause(bank.agent, "go, please")
    assert [(each.reason, each.earlier_run) for each in edited.pending] == [("repeat", first.id)]
    assert edited.reuse().text == "paid 100"
    assert bank.paid == [100]
    bank.money = 0
    assert bank.agent.run("go, please").stale is True
    assert bank.paid == [100]
    bank.money = 100
    assert pause(bank.agent, "go on").approve().status == "done"
    assert bank.paid == [100, 100]


def test_a_new_sample_and_a_fork_ask_and_a_named_run_does_not(journal):
    bank = Bank(journal)
    with pytest.raises(RunPausedError, match="was already done"):
        bank.agent.run("go").fork(2)
    assert pause(bank.agent, sample=2).pending[0].reason == "repeat"
    assert bank.paid == [100]
    bank.agent.run("go", run_id="named")
    assert bank.paid == [100] * 2


@pytest.mark.anyio
async def test_of_two_edits_at_once_only_one_writes(journal):
    bank = Bank(journal)
    outcomes = await asyncio.gather(*(bank.agent.arun(f"go {n}") for n in range(6)), return_exceptions=True)
    assert sum(isinstance(outcome, RunPausedError) for outcome in outcomes) == 5
    assert bank.paid == [100]


@pytest.mark.parametrize("trouble", [TimeoutError("no reply"), SystemExit(1)])
def test_a_write_that_raises_is_in_doubt_and_the_model_is_not_told(journal, trouble):
    bank = Bank(journal)
    bank.trouble = trouble
    for _ in range(2):
        run = pause(bank.agent)
    assert run.pending[0].reason == "doubt"
    assert bank.paid == [100]
    assert bank.model.request_count == 2
    assert type(trouble).__name__ in run.pending[0].error
    with pytest.raises(UsageError, match="retry"):
        run.approve()
    assert run.resolve({"receipt": 7}).text == '{"receipt": 7}'
    assert bank.paid == [100]


def test_retry_runs_a_call_in_doubt_once_more(journal):
    bank = Bank(journal)
    bank.trouble = OSError()
    run = pause(bank.agent)
    with pytest.raises(RunPausedError):
        run.retry()
    bank.trouble = None
    assert run.retry().text == "paid 100"
    assert bank.paid == [100] * 3


def test_tool_error_means_that_nothing_was_done(journal):
    bank = Bank(journal)
    bank.trouble = ToolError("the bank is closed")
    assert "the bank is closed" in bank.agent.run("go").text
    bank.trouble = None
    assert bank.agent.run("go again").text == "paid 100"


def test_an_idempotent_call_is_tried_again_with_the_same_key(journal):
    keys = []

    @tool(effect="idempotent")
    def charge(amount: int, idempotency_key: str):
        keys.append(idempotency_key)
        if len(keys) == 1:
            raise ConnectionError("lost")

    model = simulate(call("charge", amount=1), call("charge", amount=1), "done")
    agent = Agent(model, tools=[charge], journal=journal)
    with pytest.raises(ToolError, match="same idempotency key"):
        agent.run("go")
    assert model.request_count == 1
    assert agent.run("go").text == "done"
    assert keys[0] == keys[1] != keys[2]
    assert list(charge.spec.parameters["properties"]) == ["amount"]


def test_an_interrupt_keeps_the_finished_call_and_leaves_the_other_in_doubt(journal):
    ran = []

    def bump():
        ran.append("bump")

    def slow():
        raise KeyboardInterrupt

    def last():
        ran.append("last")

    model = simulate([call("bump"), call("slow"), call("last")], "done")
    agent = Agent(model, tools=[bump, slow, last], journal=journal)
    with pytest.raises(KeyboardInterrupt):
        agent.run("go", run_id="r")
    assert ran == ["bump"]
    with pytest.raises(UsageError, match="no reply to follow up"):
        Agent("sim/ok", journal=journal).run("what happened?", after="r", run_id="next")
    assert list(journal.tool_calls("r").outcome) == ["ok", "begun", "asked"]
    run = pause(agent, run_id="r")
    assert [each.tool for each in run.pending] == ["slow"]
    assert run.resolve("ok").text == "done"
    assert ran == ["bump", "last"]


@pytest.mark.anyio
async def test_parallel_calls_run_together_and_are_recorded_as_they_end(journal):
    @tool(effect="write")
    async def waits():
        while "ok" not in set(journal.tool_calls().outcome):
            await asyncio.sleep(0.01)

    @tool(effect="write")
    def quick(): ...

    await Agent(simulate([call("waits"), call("quick")], "done"), tools=[waits, quick], journal=journal).arun("go")
    assert list(journal.records().query("kind == 'result'").name) == ["quick", "waits"]


def test_a_denial_reaches_the_model_and_the_first_answer_wins(journal):
    bank = Bank(journal, approval=True)
    one, other = pause(bank.agent), pause(bank.agent)
    assert "denied this call, and it was not run. too much" in one.deny("too much").text
    with pytest.raises(UsageError, match="already answered with deny"):
        other.approve()
    assert bank.agent.run("go").deny("too much").status == "done"
    assert bank.paid == []


def test_an_approval_counts_for_one_call_only(journal):
    sent = []
    send = tool(sender(sent), effect="write", approval=True)
    agent = Agent(simulate(call("send", to="a"), call("send", to="b"), "done"), tools=[send], journal=journal)
    run, old = pause(agent), pause(agent)
    with pytest.raises(RunPausedError, match='"b"'):
        run.approve()
    assert old.approve().status == "paused"
    assert sent == ["a"]
    with pytest.raises(UsageError, match="no open question"):
        Agent("sim/ok", journal=journal).run("hi").approve()


def sender(sent):
    def send(to: str):
        sent.append(to)

    return send


def approve_from_afar(where, run_id):
    return Journal(where)[run_id].approve().notice


def test_a_process_without_the_tools_records_the_decision_and_says_so(where, journal):
    bank = Bank(journal, approval=True)
    run = pause(bank.agent)
    assert "run its cell again" in Worker(approve_from_afar, where, run.id).outcome()
    assert bank.paid == []
    assert bank.agent.run("go").text == "paid 100"
    assert bank.paid == [100]


def test_a_plain_function_is_refused_in_an_unnamed_run(journal):
    def mean_price(city: str): ...

    model = simulate("hi")
    with pytest.raises(UsageError, match=r"@tool\(effect=.*\n.*--tools mean_price:read$"):
        Agent(model, tools=[mean_price], journal=journal).run("go")
    assert model.request_count == 0
    assert journal.exists() is False


def test_a_read_that_became_a_write_is_not_run_again(journal):
    sent = []
    model = simulate(call("send", to="a"), "done")
    for effect in ("read", "write"):
        Agent(model, tools=[tool(sender(sent), effect=effect)], journal=journal).run("go")
    assert sent == ["a"]


def test_a_tool_that_turns_out_to_be_a_read_is_rechecked(journal):
    stock = {}

    def count():
        return stock["left"]

    model = simulate(call("count"), "{result}")
    for effect, stock["left"] in [("idempotent", 3), ("read", 2)]:
        run = Agent(model, tools=[tool(count, effect=effect)], journal=journal).run("go")
    assert run.stale


@pytest.mark.parametrize("wrap", [functools.partial, lambda inner: functools.wraps(inner)(lambda to: inner(to))])
def test_wrapping_a_tool_keeps_its_approval(journal, wrap):
    sent = []
    wrapped = wrap(tool(sender(sent), effect="write", approval=True))
    model = simulate(call("send", to="a"), "done")
    pause(Agent(model, tools=[wrapped], journal=journal), run_id="named")
    pause(Agent(model, tools=[tool(wrapped, effect="write")], journal=journal))
    assert sent == []


class Mail(pydantic.BaseModel):
    to: str
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)


def test_a_repeat_is_known_by_what_the_model_asked_for_not_by_defaults(journal):
    def send(mail: Mail, copies: float = 1, weight: float = 0): ...

    first = simulate(call("send", mail={"to": "a"}, weight=2), "done")
    Agent(first, tools=[tool(send, effect="write")], journal=journal).run("go")

    def send(mail: Mail, copies: float = 1, weight: float = 0, cc: str | None = None): ...

    second = simulate(call("send", weight="2.0", cc=None, copies=1.0, mail={"to": "a"}), "done")
    assert pause(Agent(second, tools=[tool(send, effect="write")], journal=journal)).pending[0].reason == "repeat"


class Clocked:
    """Reads something that keeps changing, then asks to send."""

    def __init__(self, journal, to="a"):
        self.now, self.sent = 0, []

        @tool(effect="read")
        def clock():
            return self.now

        send = tool(sender(self.sent), effect="write", approval=True)
        self.agent = Agent(simulate(call(clock), call(send, to=to), "done"), tools=[clock, send], journal=journal)


def test_an_approval_follows_its_call_to_a_branch(journal):
    office = Clocked(journal)
    run = pause(office.agent)
    office.now = 1
    assert run.approve().text == "done"
    assert office.sent == ["a"]


def test_an_approval_that_was_overtaken_is_void(journal):
    office = Clocked(journal, to="{clock}")
    run = pause(office.agent)
    office.now = 1
    with pytest.raises(RunPausedError, match="clock gave a new result"):
        run.approve()
    run.deny()
    office.now = 0
    assert pause(office.agent).pending[0].arguments == '{"to":"0"}'
    assert office.sent == []


def test_a_fork_inherits_no_unused_approval(journal):
    sent = []

    def look(): ...

    tools = [tool(sender(sent), effect="write", approval=True), tool(look, effect="read")]
    run = pause(Agent(simulate([call("look"), call("send", to="a")], "done"), tools=tools, journal=journal))
    with pytest.raises(RunPausedError):
        run.approve(resume=False).fork(1, results={"look": 1})
    assert sent == []


def test_a_fork_that_wrote_is_not_made_again_when_the_data_changes(journal):
    bank = Bank(journal)
    hesitant = bank.agent.replace(model=simulate(call("balance"), "no", name="hesitant"))
    for bank.money in (100, 50):
        hesitant.run("go").fork(2, model=bank.model)
    assert bank.paid == [100]


def test_a_follow_up_of_a_stale_run_is_stale(journal):
    bank = Bank(journal)
    for bank.money in (100, 0):
        follow_up = Agent("sim/ok", tools=[]).run("so?", after=bank.agent.run("go"))
    assert follow_up.replayed is True
    assert follow_up.stale is True


def test_failures_that_only_look_harmless_leave_a_write_in_doubt(journal):
    @tool(effect="idempotent")
    def flaky():
        raise OSError

    def through_an_inner_agent():
        Agent(simulate(call(flaky)), tools=[flaky], journal=":memory:").run("inner")

    def in_a_lazy_result():
        return map(int, ["1", "x"])

    async def by_cancellation_of_something_else():
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    for fails in (through_an_inner_agent, in_a_lazy_result, by_cancellation_of_something_else):
        run = pause(Agent(simulate(call(fails), "done"), tools=[fails], journal=journal), run_id=fails.__name__)
        assert run.pending[0].reason == "doubt"


@pytest.mark.anyio
async def test_a_write_that_outlives_its_cancelled_run_cannot_be_retried_meanwhile(journal):
    began, may_end = threading.Event(), threading.Event()

    def slow():
        began.set()
        may_end.wait(60)

    task = asyncio.create_task(
        Agent(simulate(call(slow), "done"), tools=[slow], journal=journal).arun("go", run_id="r")
    )
    await asyncio.to_thread(began.wait, 60)
    task.cancel()
    await asyncio.wait([task])
    try:
        with pytest.raises(UsageError, match="still running"):
            journal["r"].retry()
    finally:
        may_end.set()
