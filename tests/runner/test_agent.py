"""The ways to call an agent, structured output, attachments and run ids."""

import asyncio
import dataclasses
import pickle
import threading
from pathlib import Path

import pydantic
import pytest

import nbfallback
from nbfallback import (
    Agent,
    LimitError,
    ModelError,
    ModelStream,
    TextDelta,
    UsageError,
    events,
    resolve_model,
    tool,
    with_model_fallback,
)
from nbfallback.messages import Message, Response, Text
from nbfallback.simulator import call, inject, simulate


@tool(effect="read")
def where_sync():
    return threading.current_thread().name


@tool(effect="read")
async def add_async(a: int, b: int = 1):
    """Add two numbers."""
    await asyncio.sleep(0)
    return a + b


@pytest.fixture
def agent():
    model = simulate([call(where_sync), call(add_async, a=1)], "{add_async} in {where_sync}")
    return Agent(["sim/429", model], tools=[where_sync, add_async])


def test_a_blocking_run_calls_sync_tools_on_the_calling_thread(agent):
    assert agent.run("go").text == f"2 in {threading.current_thread().name}"


@pytest.mark.anyio
async def test_inside_a_running_loop_both_forms_work(agent):
    assert (await agent.arun("go")).text.startswith("2 in")
    assert agent.run("again").text.startswith("2 in")


def test_a_stream_tells_the_story_in_order_and_a_replay_gives_the_text(agent):
    with agent.stream("go") as stream:
        heard = list(stream)
    story = [type(event).__name__ for event in heard if "Delta" not in type(event).__name__]
    attempt = ["AttemptStarted", "AttemptEnded"]
    assert story[:7] == ["RunStarted", "StepStarted", *attempt, *attempt, "Pinned"]
    assert sorted(story[7:11]) == ["ToolEnded"] * 2 + ["ToolStarted"] * 2
    assert story[11:] == ["StepStarted", *attempt]
    for each in (heard, agent.stream("go")):
        assert "".join(event.text for event in each if isinstance(event, TextDelta)) == stream.result().text


def test_leaving_a_stream_interrupts_the_run_and_it_resumes():
    model = simulate("one two", pace=60)
    agent = Agent(model)
    with agent.stream("go") as stream:
        next(event for event in stream if isinstance(event, TextDelta))
    assert stream.run.status == "interrupted"
    assert stream.run.attempts[0].partial_text == "one"
    model.set(pace=0)
    assert agent.resume(stream.run.id).text == "one two"


@pytest.mark.anyio
async def test_an_async_stream_can_be_left_resumed_and_failed():
    model = simulate("one two", pace=60)
    agent = Agent(model)
    async with agent.astream("go") as stream:
        async for event in stream:
            if isinstance(event, TextDelta):
                break
    assert stream.run.status == "interrupted"
    model.set(pace=0)
    again = agent.astream("go")
    assert [event.text async for event in again if isinstance(event, TextDelta)] == ["one", " two"]
    assert (await again.result()).id == stream.run.id
    with pytest.raises(ModelError):
        async for _ in Agent("sim/401").astream("go"):
            pass


@pytest.mark.anyio
async def test_cancelling_at_any_await_releases_the_claim(agent):
    for turns in range(40):
        task = asyncio.create_task(agent.arun(f"go {turns}"))
        for _ in range(turns):
            await asyncio.sleep(0.0001 * (turns % 2))
        task.cancel()
        await asyncio.wait([task])
        assert (await agent.arun(f"go {turns}")).status == "done"


@pytest.mark.anyio
async def test_async_code_records_a_decision_and_resumes_on_its_own_loop():
    loop = asyncio.get_running_loop()

    @tool(effect="write", approval=True)
    async def send():
        return asyncio.get_running_loop() is loop

    agent = Agent(simulate(call(send), "{result}"), tools=[send])
    with pytest.raises(nbfallback.RunPausedError) as raised:
        await agent.arun("go")
    assert (await agent.aresume(raised.value.run.approve(resume=False))).text == "true"


def test_an_interrupt_ends_a_retry_wait():
    with Agent("sim/429:retry_after=50").stream("go") as stream:
        assert next(event.seconds for event in stream if isinstance(event, events.RetryScheduled)) >= 50
    assert stream.run.status == "interrupted"


def test_a_tool_can_run_another_agent():
    @tool(effect="read")
    def ask():
        return Agent("sim/echo").run("inner").text

    assert Agent(simulate(call(ask), "{result}"), tools=[ask]).run("outer").text == "inner"


class Label(pydantic.BaseModel):
    title: str
    stars: int = pydantic.Field(le=5)


@dataclasses.dataclass
class Tree:
    children: list["Tree"]


def test_output_is_validated_after_a_repair_turn():
    model = simulate({"title": "a", "stars": 9}, '```json\n{"title": "a", "stars": 4}\n```')
    for _ in range(2):
        assert Agent(model, output=Label).run("go").output == Label(title="a", stars=4)
    assert model.request_count == 2
    assert "stars: Input should be less than or equal to 5" in model.requests[1].messages[-1].text
    assert list(model.requests[0].output.schema["properties"]) == ["title", "stars"]
    assert Agent(simulate({"children": [{"children": []}]}), output=Tree).run("go").output == Tree([Tree([])])


def test_repair_is_bounded_and_running_again_goes_on():
    model = simulate("no", "no", "no", {"title": "a", "stars": 1})
    with pytest.raises(ModelError, match="does not fit") as raised:
        Agent(model, output=Label).run("go")
    assert raised.value.kind == "invalid_output"
    assert model.request_count == 3
    assert Agent(model, output=Label).run("go").output.stars == 1


def test_a_filtered_answer_is_not_repaired():
    run = Agent("sim/filtered", output=Label).run("go")
    with pytest.raises(ModelError, match="content filter"):
        _ = run.output
    assert len(run.attempts) == 1


class Buggy(Label):
    @pydantic.field_validator("title")
    def look_up(cls, title):
        return {}[title]


def raises_when_it_ends(event):
    if isinstance(event, events.AttemptEnded):
        raise KeyError


@pytest.mark.parametrize(("output", "on_event"), [(Buggy, None), (None, raises_when_it_ends)])
def test_a_bug_of_the_users_loses_no_response(output, on_event):
    agent = Agent(simulate({"title": "a", "stars": 1}), output=output)
    with pytest.raises(KeyError):
        agent.run("go", on_event=on_event)
    assert agent.run("go").replayed


class Own:
    spec = "mine/own"

    def __init__(self, response):
        self.response = response

    def stream(self, request):
        return ModelStream(self.reply())

    async def reply(self):
        yield self.response


@pytest.mark.parametrize(
    "response",
    [
        Response(Message("assistant", (Text("hi"),)), "end_turn"),
        Response(Message("assistant", "hi")),
        Response(Message("assistant", (Text(None),))),
    ],
)
def test_a_malformed_response_from_a_users_model_never_reaches_the_journal(response):
    with pytest.raises(UsageError, match="mine/own gave a malformed response"):
        Agent(Own(response)).run("go")
    assert Agent(Own(Response(Message("assistant", (Text("hi"),))))).run("go").text == "hi"


def test_max_cost_refuses_a_users_model_that_has_no_price():
    with pytest.raises(LimitError, match="price"):
        Agent(Own(None), max_cost=1).run("go")


def test_a_stream_that_was_broken_out_of_can_still_be_finished(agent):
    with agent.stream("go") as stream:
        for _ in stream:
            break
        assert stream.result().status == "done"


def test_a_text_file_is_the_same_however_it_was_saved():
    agent = Agent("sim/echo")
    texts = []
    for saved in (b"a\nb\n", b"\xef\xbb\xbfa\r\nb\r\n\r\n", b"a\rb", "a\r\nb".encode("utf-16")):
        Path("notes.txt").write_bytes(saved)
        texts.append(agent.run("read", attach="notes.txt").text)
    assert len(agent.journal.runs()) == 1
    assert "a\nb" in texts[0]
    with pytest.raises(UsageError, match=r"Did you mean 'notes\.txt'"):
        agent.run("read", attach="note.txt")
    Path("notes.txt").write_text("café", "cp1252")
    with pytest.raises(UsageError, match="UTF-8"):
        agent.run("read", attach="notes.txt")


def test_the_same_figure_replays():
    from matplotlib.figure import Figure

    def plot(values):
        axes = Figure().subplots()
        axes.plot(values)
        return axes

    agent = Agent("sim/ok")
    assert [agent.run("see", attach=[plot(v)]).replayed for v in ([1, 2], [1, 2], [2, 1])] == [False, True, False]


def run_id(model="sim/ok", **options):
    """Found with no request: a stream knows its run's id before it starts."""
    return Agent(model, **options).stream("hi").line


def test_ids_never_change():
    assert run_id("openai/gpt-4o") == "431ffefae2012be4"
    models = ["anthropic/claude-haiku-4-5", resolve_model("google/gemini-2.5-flash", settings={"temperature": 0})]
    assert run_id(models, system="be brief", tools=[add_async], output=Label) == "a4b70b3fbee96f43"


def test_what_is_in_an_id_and_what_is_not(unused_url):
    def local(**options):
        return resolve_model("openai/m", **{"base_url": unused_url, **options})

    pair = ["sim/429", "sim/ok"]
    assert run_id(local()) == run_id(local(api_key="fake", first_output_timeout=1), retries=0, max_steps=3)
    assert run_id(pair) == run_id(with_model_fallback(pair))
    assert run_id(tools=[where_sync, add_async]) == run_id(tools=[add_async, where_sync])
    different = [
        *(run_id(model) for model in (local(), local(base_url=f"{unused_url}/other"), local(settings={"seed": 1}))),
        *(run_id(model) for model in (pair, pair[::-1], "sim/ok", inject("sim/ok", 429), simulate("a"), simulate("b"))),
        run_id(with_model_fallback(pair, hedge_after=1)),
        run_id(with_model_fallback(pair, restart_midstream=True)),
        run_id(with_model_fallback(pair, fall_back_on=lambda error: True)),
        run_id(with_model_fallback(pair, fall_back_on=lambda error: False)),
        *(run_id(**options) for options in ({"system": "s"}, {"tools": [add_async]}, {"output": Label})),
    ]
    assert len(set(different)) == len(different)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: Agent().run("hi"), "NBFALLBACK_MODEL"),
        (lambda: Agent("opnai/gpt-4o"), "openai"),
        (lambda: Agent("sim/ok").run(" \n"), "empty"),
        (lambda: Agent("sim/ok").run(None), "string"),
        (lambda: Agent("sim/ok").run("hi", sample=0), "sample"),
        (lambda: Agent("sim/ok").run("hi", run_id="a\nb"), "printable"),
        (lambda: Agent("sim/ok").run("hi", after="nowhere"), "no run"),
        (lambda: Agent("sim/ok", max_cost=float("nan")), "max_cost"),
        (lambda: Agent("sim/ok", max_steps="9"), "max_steps"),
        (lambda: Agent("sim/ok", output="int"), "is a type"),
    ],
)
def test_a_mistake_says_what_to_do_and_writes_nothing(mistake, advice):
    with pytest.raises(UsageError, match=advice):
        mistake()
    assert list(Path().iterdir()) == []


def test_errors_cross_processes():
    with pytest.raises(ModelError) as raised:
        Agent(["sim/429", "sim/401"]).run("hi")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert str(copy) == str(raised.value)
    assert copy.kind == "auth"
    assert copy.attempts == raised.value.attempts


def test_the_public_names():
    assert [name for name in nbfallback.__all__ if getattr(nbfallback, name)] == [
        *[
            "Agent",
            "Chat",
            "Journal",
            "JournalError",
            "LimitError",
            "Model",
            "ModelError",
            "ModelStream",
            "NbfallbackError",
        ],
        *["NbfallbackWarning", "ReasoningDelta", "Restarted", "Run", "RunBusyError", "RunMismatchError"],
        *["RunPausedError", "RunUnfinishedError", "TextDelta", "ToolCallDelta", "ToolError", "UsageError"],
        *[
            "WrapperModel",
            "is_retryable",
            "python_tool",
            "recent_cells",
            "register_provider",
            "resolve_model",
            "sql_tools",
            "suggest_fix",
            "tool",
            "with_model_fallback",
        ],
    ]
