"""Rate limits and outages: nbfallback against its peers and the ideal. `python -m tests.benchmarks.outages [CASE...]`

Each contestant runs in a process of its own, with its defaults, and is not told the limit. The provider is the
simulator's server. The peers need the `bench` extra; `--no-peers` leaves them out.
"""

import argparse
import asyncio
import json
import math
import subprocess
import sys
import threading
import time
from collections import Counter

from nbfallback.simulator import RateLimit, serve, simulate
from tests.benchmarks.run import ENVIRONMENT

ROWS, JOBS, LATENCY, DEADLINE = 300, 32, 0.2, 2
PEERS = ["langchain", "litellm", "pydantic_ai"]
TOKENS_A_ROW = 7


def nbfallback(url, names, timeout=120, prices=None, **options):
    from nbfallback import Agent, resolve_model

    access = {"base_url": url, "api_key": "fake", "first_output_timeout": timeout, "prices": prices}
    return Agent([resolve_model(f"openai-chat/{name}", **access) for name in names], **options)


def langchain(url, names, timeout=None):
    from langchain_openai import ChatOpenAI

    first, *rest = (ChatOpenAI(model=name, base_url=url, api_key="fake", timeout=timeout) for name in names)
    model = first.with_fallbacks(rest) if rest else first

    async def ask(prompt):
        return (await model.ainvoke(prompt)).content

    return ask


def litellm(url, names, timeout=None):
    import litellm

    litellm.suppress_debug_info = True
    access = {"api_base": url, "api_key": "fake"}
    models = [{"model_name": name, "litellm_params": {"model": f"openai/{name}", **access}} for name in names]
    router = litellm.Router(models, fallbacks=[{names[0]: names[1:]}] if names[1:] else [], timeout=timeout)

    async def ask(prompt):
        return (await router.acompletion(names[0], [{"role": "user", "content": prompt}])).choices[0].message.content

    return ask


def pydantic_ai(url, names, timeout=None):
    from pydantic_ai import Agent
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    models = [OpenAIChatModel(name, provider=OpenAIProvider(base_url=url, api_key="fake")) for name in names]
    agent = Agent(FallbackModel(*models), model_settings={"timeout": timeout} if timeout else None)

    async def ask(prompt):
        return (await agent.run(prompt)).output

    return ask


async def ask_all(ask, prompts, jobs):
    slots = asyncio.Semaphore(jobs)

    async def one(prompt):
        async with slots:
            try:
                return await ask(prompt)
            except Exception:
                return "failed"

    return await asyncio.gather(*map(one, prompts))


def compete(contestant, url, names, rows, jobs, options):
    """What a contestant's process does. With one job, the rows are separate cells."""
    prompts = [f"row {number:04}" for number in range(rows)]
    client = globals()[contestant](url, names, **options)
    if contestant == "nbfallback":
        import pandas  # noqa: F401 (it is imported before the clock starts, as the peers' libraries are)

        from nbfallback import Journal, LimitError

        client = client.replace(journal=Journal(":memory:"))
    began = time.monotonic()
    if contestant != "nbfallback":
        answers = asyncio.run(ask_all(client, prompts, jobs))
    elif jobs == 1:
        answers = [client.run(prompt).text for prompt in prompts]
    else:
        try:
            answers = client.map([{"row": prompt} for prompt in prompts], "{row}", jobs=jobs)["text"].fillna("failed")
        except LimitError:
            answers = client.partial["text"].dropna()
    print(json.dumps({"seconds": time.monotonic() - began, **Counter(answers)}))


def run(contestant, server, names, rows=ROWS, jobs=JOBS, **options):
    task = json.dumps([contestant, f"{server.url}/v1", names, rows, jobs, options])
    command = [sys.executable, "-W", "ignore", "-m", __spec__.name, "--compete", task]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=900)
    if done.returncode:
        sys.exit(f"{contestant} failed:\n{done.stderr}")
    return Counter(json.loads(done.stdout.splitlines()[-1]))


def provider(**primary):
    return serve(
        primary=simulate("primary", name="primary", latency=LATENCY, **primary),
        backup=simulate("backup", name="backup", latency=LATENCY),
    )


LIMITS = {
    "No hint": RateLimit(requests=20, per=1),
    "`Retry-After`": RateLimit(requests=20, per=1, headers="retry-after"),
    "OpenAI's headers": RateLimit(requests=20, per=1, headers="openai"),
    "Fixed window, no hint": RateLimit(requests=20, per=1, window="fixed"),
    "Tokens, no hint": RateLimit(tokens=20 * TOKENS_A_ROW, per=1),
}


def ideal_seconds(limit):
    periods = ROWS / (limit.requests or limit.tokens / TOKENS_A_ROW)
    return ((math.ceil(periods) if limit.window == "fixed" else periods) - 1) * limit.per + LATENCY


def rate_limits(contestants):
    print("| Limit | Backup | Contestant | On the primary | Failed | 429s | Time over the ideal |\n" + "|---" * 7 + "|")
    for position, (title, limit) in enumerate(LIMITS.items()):
        for names in [["primary", "backup"], ["primary"]] if position < 2 else [["primary", "backup"]]:
            for contestant in contestants:
                with provider(limit=limit) as server:
                    result = run(contestant, server, names)
                    refused = sum(entry.outcome == "429" for entry in server.log)
                figures = (
                    result["primary"],
                    result["failed"],
                    refused,
                    f"{result['seconds'] / ideal_seconds(limit):.2f}",
                )
                cells = [title, "Yes" if names[1:] else "No", contestant, *map(str, figures)]
                print(f"| {' | '.join(cells)} |", flush=True)


def stalled_cells(contestants):
    for contestant in contestants:
        with provider(fault="stall") as server:
            result = run(contestant, server, ["primary", "backup"], rows=10, jobs=1, timeout=DEADLINE)
        waited = (result["seconds"] - 10 * LATENCY) / DEADLINE
        print(f"Ten cells behind a stalled primary, {contestant}: {waited:.1f} deadlines, {result['backup']} answered")


def outage_in_mid_batch(contestants):
    for fault in ("503", "stall"):
        with provider() as server:
            times = {}

            def break_and_heal(server=server, times=times, fault=fault):
                while server.request_count("primary") < 100:
                    time.sleep(0.01)
                server.set("primary", fault)
                times["down"] = time.time()
                time.sleep(45)
                server.set("primary", "ok")
                times["healed"] = time.time()

            threading.Thread(target=break_and_heal, daemon=True).start()
            result = run("nbfallback", server, ["primary", "backup"], rows=3200, jobs=8)
            answered = [entry for entry in server.log if entry.outcome == "ok"]
        moved = min(entry.at for entry in answered if entry.model == "backup") - times["down"]
        back = max(entry.at for entry in answered if entry.model == "backup") - times["healed"]
        print(f"A 45 s outage ({fault}): rows moved after {moved:.0f} s, and were back {back:.0f} s after it ended.")
        assert not result["failed"]


def budget(contestants):
    prices, limit = {"input": 1000, "output": 1000}, 0.3
    with provider() as server:
        result = run("nbfallback", server, ["primary"], rows=2000, jobs=400, prices=prices, max_cost=limit)
    print(f"max_cost with 400 jobs: {result['primary'] * TOKENS_A_ROW / 1000 / limit:.2f} times the limit was spent.")


CASES = {"limits": rate_limits, "stall": stalled_cells, "outage": outage_in_mid_batch, "budget": budget}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--compete", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.compete:
        compete(*json.loads(arguments.compete))
    else:
        for case in arguments.cases or CASES:
            CASES[case](["nbfallback", *([] if arguments.no_peers else PEERS)])
