"""Durable peers and floors. Each takes (url, models, folder, tool). Only nbfallback streams its calls."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from streaming import PROMPT, langchain_models, nbfallback_models, pydantic_model, tls

Tool = Callable[[int, int], int]


class Durable(NamedTuple):
    run: Callable[[str], Awaitable[str]]  # start or resume the run with this id
    rows: Callable[[], list[tuple[str, str]]]  # (run id, answer) of every run


def dbos(url: str, models: list[str], folder: Path, tool: Tool, wal: bool = False) -> Durable:
    from dbos import DBOS, SetWorkflowID
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    path = folder / "runs.sqlite"
    if wal:  # not DBOS's default; the setting persists in the file
        with closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA journal_mode=WAL")
    config: Any = {"name": "bench", "application_version": "1", "enable_otlp": False, "log_level": "ERROR"}
    DBOS(config=config | {"system_database_url": f"sqlite:///{path}"})

    @DBOS.step()
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return tool(a, b)

    agent = Agent(pydantic_model(url, models), name="bench", tools=[add], capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def workflow() -> str:
        return (await agent.run("hi", usage_limits=UsageLimits(request_limit=1000))).output

    DBOS.launch()  # also starts recovering every unfinished run

    async def run(run_id: str) -> str:
        with SetWorkflowID(run_id):
            handle = await DBOS.start_workflow_async(workflow)
        return await handle.get_result(polling_interval_sec=0.02)

    return Durable(run, lambda: [(w.workflow_id, w.output) for w in DBOS.list_workflows(load_input=False)])


def langgraph(url: str, models: list[str], folder: Path, tool: Tool, delta: bool = False) -> Durable:
    from langchain.agents import AgentState, create_agent
    from langchain.agents.middleware import ModelFallbackMiddleware
    from langgraph.channels.delta import DeltaChannel
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph.message import _messages_delta_reducer

    class DeltaState(AgentState):  # opt-in and in beta: checkpoints hold changes, not the history
        messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]

    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return tool(a, b)

    db = sqlite3.connect(folder / "runs.sqlite", check_same_thread=False)
    saver, threads = SqliteSaver(db), ThreadPoolExecutor(128)  # SqliteSaver has no async methods
    saver.setup()
    first, *rest = langchain_models(url, models)
    middleware = [ModelFallbackMiddleware(*rest)] if rest else []
    schema = DeltaState if delta else None
    agent = create_agent(first, [add], checkpointer=saver, middleware=middleware, state_schema=schema)

    def config(run_id: str) -> Any:
        return {"configurable": {"thread_id": run_id}, "recursion_limit": 2000}

    def known(run_id: str) -> bool:
        with saver.cursor(transaction=False) as cursor:
            return bool(cursor.execute("SELECT 1 FROM checkpoints WHERE thread_id=?", (run_id,)).fetchone())

    def invoke(run_id: str) -> str:
        state = agent.invoke(None if known(run_id) else {"messages": PROMPT}, config(run_id), durability="sync")
        return str(state["messages"][-1].content)

    def rows() -> list[tuple[str, str]]:
        ids = [row[0] for row in db.execute("SELECT DISTINCT thread_id FROM checkpoints")]
        return [(i, agent.get_state(config(i)).values["messages"][-1].content) for i in ids]

    return Durable(lambda i: asyncio.wrap_future(threads.submit(invoke, i)), rows)


def bare_sqlite(url: str, models: list[str], folder: Path, tool: Tool) -> Durable:
    """The floor: one flushed row a message and one httpx client a running run, with no locks and no checks."""
    import httpx
    from msgspec.json import decode, encode

    db = sqlite3.connect(folder / "runs.sqlite", isolation_level=None, check_same_thread=False)
    db.executescript("""PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL;
        CREATE TABLE IF NOT EXISTS log(run, seq, body, PRIMARY KEY(run, seq)) WITHOUT ROWID""")
    idle: list[httpx.AsyncClient] = []
    tls()

    async def run(run_id: str) -> str:
        client = idle.pop() if idle else httpx.AsyncClient(base_url=url, verify=tls(), timeout=60)
        log = [decode(body) for (body,) in db.execute("SELECT body FROM log WHERE run=? ORDER BY seq", (run_id,))]
        while True:
            if not log:
                message = PROMPT[0]
            elif log[-1]["role"] != "assistant":
                body = encode({"model": models[-1], "messages": log})
                response = await client.post("/v1/chat/completions", content=body)
                message = decode(response.content)["choices"][0]["message"]
            elif calls := log[-1].get("tool_calls"):
                value = tool(**decode(calls[0]["function"]["arguments"]))
                message = {"role": "tool", "tool_call_id": calls[0]["id"], "content": str(value)}
            else:
                idle.append(client)
                return str(log[-1]["content"])
            db.execute("INSERT INTO log VALUES (?, ?, ?)", (run_id, len(log), encode(message)))
            log.append(message)

    def rows() -> list[tuple[str, str]]:
        last = db.execute("SELECT run, body, max(seq) FROM log GROUP BY run")
        return [(run_id, decode(body)["content"]) for run_id, body, _ in last]

    return Durable(run, rows)


def nbfallback_agent(url: str, models: list[str], folder: Path, tool: Tool) -> Durable:
    import nbfallback

    @nbfallback.tool(effect="idempotent")  # like the peers' tools, it runs again after a crash
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return tool(a, b)

    store = nbfallback.Journal(folder / "runs.sqlite")
    agent = nbfallback.Agent(nbfallback_models(url, models), tools=[add], journal=store, max_steps=1000)

    async def run(run_id: str) -> str:
        return str((await agent.arun("hi", run_id=run_id)).text)

    return Durable(run, lambda: list(store.runs()[["run_id", "text"]].itertuples(index=False, name=None)))


DURABLE: dict[str, Callable[[str, list[str], Path, Tool], Durable]] = {
    "floor": bare_sqlite,
    "dbos": dbos,
    "dbos-wal": partial(dbos, wal=True),
    "langgraph": langgraph,
    "langgraph-delta": partial(langgraph, delta=True),
    "nbfallback": nbfallback_agent,
}
