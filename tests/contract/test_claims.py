"""One worker a run."""

import os
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbfallback import Agent, Journal, RunBusyError, RunPausedError, clock, resolve_model, tool
from nbfallback.simulator import call, serve, simulate
from tests.support.workers import Worker, context, mark, marks, wait_until


def holder(where, effect="write", host=None, fork=False, **options):
    """Runs `r1`, whose tool waits for the file `go`."""
    if host:
        socket.gethostname = lambda: host

    def slow():
        if fork and os.fork() == 0:
            mark("child", os.getpid())
            time.sleep(60)
            os._exit(0)
        mark("began")
        wait_until(lambda: os.path.exists("go"))
        return mark("ended")

    model = simulate(call("slow"), "ended {result}")
    return Agent(model, tools=[tool(slow, effect=effect)], journal=where, **options).run("go", run_id="r1").text


def test_a_second_process_is_refused_and_a_dead_owner_is_replaced_at_once(where):
    with Worker(holder, where, "idempotent", claim_ttl=1000) as owner:
        wait_until(lambda: marks("began"))
        before = Journal(where).records()
        with pytest.raises(RunBusyError, match=f"process {owner.process.pid}"):
            holder(where, "idempotent")
        assert Journal(where).records().equals(before)
        assert list(Journal(where).runs().status) == ["running"]
    wait_until(lambda: list(Journal(where).runs().status) == ["interrupted"])
    mark("go")
    assert holder(where, "idempotent") == "ended 1"


def test_a_second_thread_is_refused(where):
    with ThreadPoolExecutor() as threads:
        owner = threads.submit(holder, where)
        wait_until(lambda: marks("began"))
        assert Journal(where)["r1"].pending == []
        with pytest.raises(RunBusyError):
            holder(where)
        mark("go")
        assert owner.result() == "ended 1"


def claim_until(where):
    return Journal(where).sql("SELECT claim_until FROM runs").claim_until.item()


def stop_between_heartbeats(owner, where):
    """A process that is stopped during a heartbeat holds the file's lock."""
    beaten = claim_until(where)
    wait_until(lambda: claim_until(where) > beaten)
    time.sleep(0.1)
    owner.signal(signal.SIGSTOP)


def test_a_stopped_local_owner_is_not_robbed(where):
    with Worker(holder, where, claim_ttl=2) as owner:
        wait_until(lambda: marks("began"))
        stop_between_heartbeats(owner, where)
        wait_until(lambda: time.time() > claim_until(where) + 0.3)
        with pytest.raises(RunBusyError):
            holder(where, claim_ttl=2)
        mark("go")
        owner.signal(signal.SIGCONT)
        assert owner.outcome() == "ended 1"


def test_a_dead_owners_forked_child_does_not_keep_its_claim(where):
    with Worker(holder, where, fork=True):
        wait_until(lambda: marks("began") and marks("child"))
    try:
        wait_until(lambda: Journal(where)["r1"].status == "interrupted")
        os.kill(int(marks("child")[0]), 0)  # it still lives
        with pytest.raises(RunPausedError, match="in doubt"):
            holder(where)
    finally:
        os.kill(int(marks("child")[0]), signal.SIGKILL)


def test_on_another_host_the_heartbeat_keeps_a_claim_and_silence_loses_it(where):
    journal = Journal(where)
    with Worker(holder, where, "idempotent", host="elsewhere", claim_ttl=2) as owner:
        wait_until(lambda: marks("began"))
        first = claim_until(where)
        wait_until(lambda: time.time() > first)
        with pytest.raises(RunBusyError, match="on elsewhere"):
            holder(where, "idempotent")
        stop_between_heartbeats(owner, where)
        wait_until(lambda: journal["r1"].status == "interrupted")
        mark("go")
        assert holder(where, "idempotent") == "ended 1"
        settled = journal.records()
        owner.signal(signal.SIGCONT)
        assert "late write was rejected" in str(owner.outcome())
    assert journal.records().equals(settled)
    assert journal["r1"].text == "ended 1"


def test_a_heartbeat_comes_when_a_third_of_the_claims_time_has_passed(where):
    def last_heard():
        return Journal(where).sql("SELECT last_heard FROM runs").last_heard.item()

    with ThreadPoolExecutor() as threads:
        owner = threads.submit(holder, where, claim_ttl=90)
        wait_until(lambda: marks("began"))
        claimed_at = last_heard()
        clock.advance(31)
        wait_until(lambda: last_heard() > claimed_at)
        mark("go")
        assert owner.result() == "ended 1"


def racer(where, url, barrier, rounds):
    def bump(prompt: str, n: int):
        mark("bumps", f"{prompt} {n}")

    model = resolve_model("openai-chat/racing", base_url=f"{url}/v1", api_key="fake")
    agent = Agent(model, tools=[tool(bump, effect="write")], journal=where)
    outcomes = []
    for number in range(rounds):
        barrier.wait(60)
        try:
            outcomes.append("replayed" if agent.run(f"race{number}").replayed else "won")
        except RunBusyError:
            outcomes.append("busy")
    return outcomes


def test_eight_processes_race_for_one_run(where, thorough):
    rounds, barrier = 100 if thorough else 15, context.Barrier(8)
    script = simulate(call("bump", prompt="{prompt}", n=1), call("bump", prompt="{prompt}", n=2), "done")
    with serve(racing=script) as server:
        workers = [Worker(racer, where, server.url, barrier, rounds) for _ in range(8)]
        outcomes = [worker.outcome() for worker in workers]
        asked = Counter((entry.prompt, entry.step) for entry in server.log)
    assert [each.count("won") for each in zip(*outcomes, strict=True)] == [1] * rounds
    assert len(asked) == 3 * rounds
    assert set(asked.values()) == {1}
    assert len(marks("bumps")) == len(set(marks("bumps"))) == 2 * rounds


def stepper(where, name, steps, barrier=None):
    def step(): ...

    if barrier:
        barrier.wait(60)
    model = simulate(*[call("step")] * steps, "done")
    return Agent(model, tools=[step], journal=where, max_steps=steps + 1).run("go", run_id=name).text


def test_eight_processes_create_one_journal_and_write_at_once(where):
    barrier = context.Barrier(8)
    workers = [Worker(stepper, where, f"run{n}", 100, barrier) for n in range(8)]
    assert [worker.outcome() for worker in workers] == ["done"] * 8
    assert list(Journal(where).runs().steps) == [101] * 8


def forker(journal_at):
    """The child writes through the object that it inherited, and goes on after its parent has ended."""
    agent = Agent("sim/echo", journal=journal_at)
    agent.run("parent")
    if os.fork() == 0:
        agent.run("child")
        mark("forked")
        wait_until(lambda: marks("parent ended"))
        agent.run("orphan")
        mark("child ended")
        os._exit(0)
    wait_until(lambda: marks("forked"))
    agent.run("parent again")
    agent.journal.close()
    mark("parent ended")


def test_a_forked_child_is_a_worker_of_its_own(where):
    Worker(forker, where).outcome()
    wait_until(lambda: marks("child ended"))
    assert list(Journal(where).runs().text) == ["parent", "child", "parent again", "orphan"]
