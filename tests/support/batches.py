"""A batch that is killed three times while its primary is flaky, dies and comes back."""

import pandas as pd

from nbfallback import Agent, Journal, resolve_model
from nbfallback.simulator import fail, simulate
from nbfallback.simulator.server import serve
from tests.support.workers import Worker, wait_until

FLAKY = "429:rate=0.3"


def label_rows(url, journal, rows, jobs):
    models = [resolve_model(f"openai-chat/{name}", base_url=f"{url}/v1") for name in ("primary", "backup")]
    agent = Agent(models, journal=journal, on_rate_limit="fall_back")
    return agent.map(pd.DataFrame({"n": range(rows)}), "Row {n}", jobs=jobs)


def weather_an_outage_and_three_kills(journal, rows, jobs):
    """The weather follows the requests, and a kill finds the server frozen, so that no machine can outrun the story."""
    outage, kills = range(rows * 4 // 10, rows * 6 // 10), [rows // 4, rows // 2, rows * 3 // 4]
    frozen = []

    def primary(request):
        number = int(request.messages[0].text.split()[1])
        return [f"Answer {number}", fail(503 if number in outage else FLAKY)]

    def backup(request):
        number = int(request.messages[0].text.split()[1])
        if kills and number >= kills[0]:
            frozen.append(number)
            return fail("stall")
        return f"Answer {number}"

    with serve(primary=simulate(primary), backup=simulate(backup)) as server:
        finished_by = []
        while kills:
            with Worker(label_rows, server.url, journal, rows, jobs):
                wait_until(lambda: frozen)
            wait_until(lambda: all(entry.outcome != "open" for entry in server.log))
            runs = Journal(journal).runs()
            finished_by.append((len(server.log), set(runs.loc[runs["status"] == "done", "prompt"])))
            del kills[0], frozen[:]
        result = label_rows(server.url, journal, rows, jobs)
        log = server.log
        assert label_rows(server.url, journal, rows, jobs).equals(result)
        assert len(server.log) == len(log)

    assert result["text"].tolist() == [f"Answer {n}" for n in range(rows)]
    for requests, finished in finished_by:
        assert 0 < len(finished) < rows
        assert not finished & {entry.prompt for entry in log[requests:]}
    assert sum(entry.outcome == "ok" for entry in log) <= rows + 3 * jobs
    assert set(result["model"][outage]) == {"openai-chat/backup"}
    assert 0.1 < (result["model"][: outage.start] == "openai-chat/backup").mean() < 1
    assert "openai-chat/primary" in set(result["model"][outage.stop :])
    return sum(entry.outcome == "503" for entry in log)
