"""`history=`, chats outside a notebook, and conversations that outgrow a model's context."""

import asyncio
import json
import uuid
from pathlib import Path

import pytest

from nbfallback import (
    Agent,
    Chat,
    Journal,
    JournalError,
    ModelError,
    NbfallbackWarning,
    Restarted,
    RunBusyError,
    RunMismatchError,
    RunPausedError,
    UsageError,
    resolve_model,
    tool,
    with_model_fallback,
)
from nbfallback.render.conversation import run_conversation
from nbfallback.simulator import call, fail, serve, simulate
from tests.support.mail import Office

pytestmark = pytest.mark.filterwarnings("ignore:.*outgrown")


def said(*texts):
    return [{"role": ["user", "assistant"][number % 2], "content": text} for number, text in enumerate(texts)]


HISTORY = said("I am Ada.", "Hello, Ada.")


def prompts_in(request):
    return [message.text for message in request.messages if message.role == "user"]


def echo(name="echo", context=10_000, requests=None):
    """A model that answers with the prompts that it was sent, and has room for so many messages."""
    requests = [] if requests is None else requests

    def reply(request):
        requests.append(request)
        return fail("overflow") if len(request.messages) > context else "|".join(prompts_in(request))

    return simulate(reply, name=name)


@pytest.fixture
def chat():
    return Chat(uuid.uuid4().hex)


def test_history_is_sent_by_every_way_of_asking_and_is_part_of_the_id():
    agent = Agent(echo())
    run = agent.run("Who am I?", history=HISTORY)
    assert (run.text, run.turn) == ("I am Ada.|Who am I?", 2)

    async def asked_async():
        streamed = await agent.astream("Who am I?", history=HISTORY).result()
        return [streamed, await agent.arun("Who am I?", history=tuple(HISTORY))]

    again = [agent.stream("Who am I?", history=HISTORY).result(), *asyncio.run(asked_async())]
    assert {(each.id, each.replayed) for each in again} == {(run.id, True)}
    assert prompts_in(agent.preview("Who am I?", history=HISTORY)) == ["I am Ada.", "Who am I?"]
    plain = agent.run("Who am I?")
    other = agent.run("Who am I?", history=said("I am Ada.", "Hi."))
    assert len({each.state.header.prompt_key for each in (run, plain, other)}) == len({run.id, plain.id, other.id}) == 3
    assert agent.run("Who am I?", history=[]).id == plain.id


@pytest.mark.parametrize("provider", ["openai", "anthropic", "google"])
def test_history_reaches_a_provider(provider):
    with serve() as server:
        base = f"{server.url}/v1beta" if provider == "google" else f"{server.url}/v1"
        model = resolve_model(f"{provider}/ok", base_url=base, api_key="test")
        usage = [Agent(model).run("Who am I?", history=each).usage for each in (None, said("word " * 500, "Yes."))]
    assert usage[1].input_tokens > usage[0].input_tokens + 400


def test_history_is_stored_exported_followed_up_forked_and_shown():
    run = Agent(echo()).run("Who am I?", history=HISTORY)
    Journal().export("runs.jsonl")
    Journal("other.db").import_("runs.jsonl")
    agent = Agent(echo(), journal="other.db")
    imported = agent.run("Who am I?", history=HISTORY)
    assert (imported.replayed, imported.state.header.prompt_key) == (True, run.state.header.prompt_key)
    follow_up = agent.run("Sure?", after=imported)
    assert (follow_up.text, follow_up.turn) == ("I am Ada.|Who am I?|Sure?", 3)
    assert imported.fork(model=echo("other")).text == run.text
    assert [turn.parts[0].text for turn in run_conversation(follow_up, 1)[:2]] == ["I am Ada.", "Hello, Ada."]
    assert list(agent.journal.messages(follow_up.id).content[:3]) == ["I am Ada.", "Hello, Ada.", "Who am I?"]


def test_an_export_with_a_broken_history_is_refused():
    Agent("sim/ok").run("Who am I?", history=HISTORY)
    Journal().export("runs.jsonl")
    lines = [json.loads(line) for line in Path("runs.jsonl").read_text().splitlines()]
    lines[2]["entry"]["history"].pop()
    Path("runs.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(JournalError, match="line 3"):
        Journal("other.db").import_("runs.jsonl")


def test_a_run_with_history_resumes_and_keeps_its_name():
    agent = Office(approval=True).agent()
    with pytest.raises(RunPausedError) as paused:
        agent.run("Email ann", history=HISTORY, run_id="mail")
    assert agent.resume(paused.value.run.approve(resume=False)).text == "sent to ann"
    with pytest.raises(RunMismatchError, match="history"):
        agent.run("Email ann", run_id="mail")


def test_an_answer_is_reused_under_a_longer_chain_only_with_the_same_history():
    Agent("sim/ok").run("Who am I?", history=HISTORY)
    longer = Agent("sim/ok,sim/429")
    assert longer.run("Who am I?", history=HISTORY).replayed
    assert not longer.run("Who am I?").replayed


def test_roles_are_made_to_alternate():
    history = [
        {"role": "assistant", "content": "How can I help?", "metadata": None},
        {"role": "user", "content": "One"},
        {"role": "user", "content": "Two"},
    ]
    messages = Agent("sim/ok").preview("Three", history=history).messages
    assert [message.role for message in messages] == ["user", "assistant"] * 2 + ["user"]
    assert [message.text for message in messages[1:3]] == ["How can I help?", "One\n\nTwo"]


@pytest.mark.parametrize(
    ("history", "complaint"),
    [
        ("Hello", "a list such as"),
        (HISTORY[0], "not a dict"),
        ([("user", "Hi")], r"history\[0\] is a tuple"),
        ([{"role": "system", "content": "Be brief."}], r"Agent\(system="),
        ([*HISTORY, {"role": "tool", "content": "3"}], r"history\[2\] is 'user' or 'assistant'"),
        ([{"content": "Hi"}], "not None"),
        ([{"role": "user", "contents": "Hi"}], "Did you mean 'content'"),
        ([{"role": "user", "content": 3}], "not a int"),
        ([{"role": "user", "content": " "}], "is empty"),
        ([{"role": "assistant", "content": "x", "tool_calls": [{}]}], "tool_calls"),
        (said("My key is sk-test-0123456789", "Thanks"), "history holds an API key"),
    ],
)
def test_bad_history_is_refused_before_anything_is_written(history, complaint, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-0123456789")
    with pytest.raises(UsageError, match=complaint):
        Agent("sim/ok").run("Hi", history=history)
    assert not Path(".nbfallback").exists()


def test_what_a_turn_follows_is_said_once(chat):
    agent = Agent("sim/ok")
    first = agent.run("One", chat=chat, history=HISTORY)
    for options in ({"after": first, "history": HISTORY}, {"chat": chat, "history": HISTORY}):
        with pytest.raises(UsageError, match="only with the first turn"):
            agent.run("Two", **options)
    with pytest.raises(UsageError, match="Leave one out"):
        agent.run("Two", chat=chat, after=first)
    with pytest.raises(UsageError, match="A chat's name"):
        agent.run("Two", chat=True)


def test_a_batch_shares_its_examples_with_run_and_never_drops_them():
    agent, rows = Agent(echo(context=3)), [{"text": "a"}, {"text": "b"}]
    tokens = [agent.estimate(rows, "{text}", history=each).input_tokens[0] for each in (None, HISTORY)]
    assert tokens[1] > tokens[0]
    assert list(agent.map(rows, "{text}", history=HISTORY).text) == ["I am Ada.|a", "I am Ada.|b"]
    assert agent.run("a", history=HISTORY).replayed
    assert Agent([echo(context=3), "sim/ok"]).estimate(rows, "{text}", history=HISTORY).rows[0] == 0
    assert list(agent.map(rows, "{text}", history=HISTORY * 2).status) == ["failed", "failed"]


def test_a_chat_goes_on_and_is_rebuilt_from_the_journal(chat):
    agent = Agent(echo())
    agent.run("One", chat=chat)
    assert prompts_in(agent.preview("Other", chat=chat)) == ["One", "Other"]
    assert asyncio.run(Agent().arun("Two", chat=chat.name)).text == "One|Two"
    assert Agent().stream("Two", chat=chat).result().text == "One|Two|Two"
    ids = [run.id for run in chat.turns]
    assert "3 turns" in repr(chat)
    chat.clear()
    again = [agent.replace(replay_only=True).run(prompt, chat=chat) for prompt in ("One", "Two", "Two")]
    assert [(run.id, run.turn) for run in again] == list(zip(ids, (1, 2, 3), strict=True))


def test_a_failed_turn_gives_way_and_a_paused_one_must_be_answered(chat):
    Agent(echo()).run("One", chat=chat)
    with pytest.raises(ModelError):
        Agent("sim/401").run("Lost", chat=chat)
    with pytest.raises(RunPausedError) as paused:
        Office(approval=True).agent().run("Email ann", chat=chat)
    with pytest.raises(UsageError, match=r"Turn 2 .* is paused"):
        Agent(echo()).run("Three", chat=chat)
    paused.value.run.approve()
    assert Agent(echo()).run("Three", chat=chat).text == "One|Email ann|Three"


def test_turns_that_are_asked_at_once_never_lose_each_other(chat):
    agent = Agent("sim/ok:latency=0.05")

    async def ask_all():
        return await asyncio.gather(*(agent.arun(f"Q{n}", chat=chat) for n in range(6)), return_exceptions=True)

    results = asyncio.run(ask_all())
    answered = {each.id for each in results if not isinstance(each, RunBusyError)}
    assert answered
    assert answered == {run.id for run in chat.turns}


def test_a_long_chat_drops_its_oldest_turns_says_so_and_replays(chat):
    requests = []
    agent = Agent(echo(context=13, requests=requests))
    runs = [agent.run(f"Q{number}", chat=chat) for number in range(1, 31)]
    assert [run.dropped_turns for run in runs[:7]] == [0] * 7
    for number, run in enumerate(runs, 1):
        assert run.text.split("|") == [f"Q{each}" for each in range(run.dropped_turns + 1, number + 1)]
        assert number - run.dropped_turns >= min(number, 4)
    assert len(requests) < 45, "A turn starts from what the one before it had to drop."
    assert "was not sent" in run_conversation(runs[7], 1)[2 * runs[7].dropped_turns]

    Journal().export("runs.jsonl")
    Journal("other.db").import_("runs.jsonl")
    chat.clear()
    offline = agent.replace(journal="other.db", replay_only=True)
    with pytest.warns(NbfallbackWarning, match="was not sent turns 1 to"):
        again = [offline.run(f"Q{number}", chat=chat) for number in range(1, 31)]
    assert [(run.id, run.dropped_turns) for run in again] == [(run.id, run.dropped_turns) for run in runs]
    assert Agent(echo("large")).run("Q31", after=runs[-1]).dropped_turns == 0


def test_turns_are_dropped_whole_in_the_middle_of_a_tool_loop():
    @tool(effect="read")
    def look():
        return "seen"

    def reply(request):
        assert request.messages[0].role == "user"
        if len(request.messages) > 9:
            return fail("overflow")
        return "|".join(prompts_in(request)) if request.messages[-1].role == "tool" else call("look")

    agent, run = Agent(simulate(reply), tools=[look]), None
    for prompt in "abc":
        run = agent.run(prompt, after=run)
    assert (run.text, [step.response.dropped_turns for step in run.steps]) == ("b|c", [0, 1])


def test_an_overflow_that_is_reported_after_some_text_starts_the_reply_afresh():
    def reply(request):
        return ["Cut short", fail("overflow", after=1)] if len(request.messages) > 1 else "Whole"

    events = []
    run = Agent(simulate(reply)).run("Hi", history=HISTORY, on_event=events.append)
    assert (run.text, run.dropped_turns) == ("Whole", 1)
    assert any(isinstance(event, Restarted) for event in events)


def test_a_larger_model_is_asked_before_any_turn_is_dropped():
    chain = with_model_fallback([echo(context=1), echo("large")], fall_back_on=["context_overflow"])
    run = Agent(chain).run("Who am I?", history=HISTORY)
    assert (run.model, run.dropped_turns) == ("sim/large", 0)


def test_a_prompt_that_never_fits_fails_and_costs_the_conversation_nothing():
    limit = [0]
    agent = Agent(simulate(lambda request: fail("overflow") if len(request.messages) > limit[0] else "Fits"))
    with pytest.raises(ModelError, match="even without the earlier turns") as failure:
        agent.run("Hi", history=HISTORY * 1000)
    assert len(failure.value.attempts) < 20
    limit[0] = 5000
    assert agent.run("Hi", history=HISTORY * 1000).dropped_turns == 0
