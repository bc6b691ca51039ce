"""How a long answer reaches the page: `python -m tests.benchmarks.page`. It needs Chromium on PATH.

A loopback server sends 20,000 numbered deltas at 2,000 a second to a `%%agent` cell in JupyterLab, which keeps
its default rate limits. A delta's latency runs from its socket to the DOM, not to the paint. It also times
`%load_ext` and a replayed cell in a bare kernel.
"""

import bisect
import statistics
import sys
import tempfile
import time

from playwright.sync_api import expect

from tests.support.kernel import Kernel
from tests.support.lab import Lab, serve_lab
from tests.support.upstream import DONE, END, HEAD, Upstream, answer, chunk, finish, frame, text

DELTAS, RATE, PARAGRAPH = 20_000, 2_000, 100
WATCH = """output => {
    window.seen = [];
    new MutationObserver(() => {
        const blocks = [...output.querySelectorAll(".nbf-text .nbf-html, .nbf-answer")].slice(-2);
        const last = blocks.map(block => block.textContent).join(" ").trim().split(/\\s+/).pop();
        if (/^\\d+$/.test(last) && !(seen.at(-1)?.[0] >= +last)) seen.push([+last, Date.now() / 1000]);
    }).observe(output, {childList: true, subtree: true, characterData: true});
}"""


def measure_stream(folder):
    sent_at = []

    def paced(request):
        yield HEAD
        began = time.time()
        for number in range(DELTAS):
            if (early := began + number / RATE - time.time()) > 0:
                yield early
            sent_at.append(time.time())
            yield chunk(frame(text(f"{number}" + ("\n\n" if number % PARAGRAPH == PARAGRAPH - 1 else " "))))
        yield from (chunk(frame(finish())), chunk(DONE), END)

    with serve_lab(folder) as jupyter, Upstream(answer("Ready"), paced) as server:
        lab, frames = Lab(jupyter), []
        lab.page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: frames.append(len(frame))))
        line = f"%%agent openai/m --api-base {server.url}"
        lab.open("%load_ext nbfallback", f"{line}\nWarm up", "%%agent sim/slow\nWarm up", f"{line}\nCount")
        for index in range(3):
            lab.run(index)
        lab.output(3).evaluate(WATCH)
        frames.clear()
        card = lab.run(3).locator(".nbf-answer")
        expect(card).to_contain_text(str(DELTAS - 1))
        is_whole = card.inner_text().split() == [str(number) for number in range(DELTAS)]
        seen = lab.page.evaluate("seen")
        is_limited = "rate exceeded" in jupyter.log.read_text() + lab.output(3).inner_text()
        lab.close()
    numbers = [number for number, _ in seen]
    delays = [1000 * (seen[bisect.bisect_left(numbers, n)][1] - at) for n, at in enumerate(sent_at)]
    p95, megabytes = statistics.quantiles(delays, n=20)[-1], sum(frames) / 1e6
    print(f"{DELTAS:,} deltas in {sent_at[-1] - sent_at[0]:.1f} s; all arrived: {is_whole}; rate limited: {is_limited}")
    print(f"{len(frames):,} messages, {megabytes:.2f} MB, the final card included")
    print(f"to the page: p50 {statistics.median(delays):.0f} ms, p95 {p95:.0f} ms, most {max(delays):.0f} ms")
    return is_whole and not is_limited and megabytes < 2 and p95 < 100


def measure_cells(folder):
    def milliseconds(code):
        began = time.perf_counter()
        cell = kernel.run(code)
        return 1000 * (time.perf_counter() - began), cell

    with Kernel(folder, load=False) as kernel:
        empty = statistics.median(milliseconds("pass")[0] for _ in range(20))
        loading, _ = milliseconds("%load_ext nbfallback")
        code = "%%agent sim/429,sim/ok\nWhy is the sky blue?"
        kernel.run(code)
        replays = [milliseconds(code) for _ in range(50)]
    assert all("replayed" in cell.text for _, cell in replays)
    replay = statistics.median(took for took, _ in replays)
    print(f"request to idle: an empty cell {empty:.1f} ms, %load_ext {loading:.1f} ms, a replayed cell {replay:.1f} ms")
    return replay < 30


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if all([measure_cells(scratch), measure_stream(scratch)]) else "A target was missed.")
