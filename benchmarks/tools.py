"""Multi-step tasks on the default pair and a local MCP server, with and without early calls.

python -m benchmarks.tools
"""

import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from benchmarks.daemon import serve
from edgespec import Client, Toolbox
from edgespec_engines.models.catalog import DEFAULT_DRAFT, DEFAULT_TARGET
from edgespec_lab.bench.summary import interval

WARM_UP = "Find the customer ann@example.com, then their last order, then its status."
TASKS = [
    "Find the customer bo@example.org, then their last order, then its status.",
    "Get the last order of customer C412, then the status of that order.",
    "Look up chen@example.net, get their last order, and tell me its status.",
    "Find the customer dara@example.com, then get the id of their last order.",
    "Get the last order of customer C958, and then check its status.",
    "Find the customer with the email eli@example.org, their last order, and its status.",
]
EARLY = ["find_customer", "last_order", "order_status"]
BUDGETS = {"off": 0, "on": 4}
# Each call needs the result before it, which a small model does not notice by itself.
OPTIONS = {"temperature": 0, "seed": 0, "max_tokens": 96, "parallel_tool_calls": False}


def run(client, toolbox, task):
    started = time.perf_counter()
    transcript = client.act(task, toolbox, max_steps=4, **OPTIONS)
    return time.perf_counter() - started, transcript


def measure(modes, delay):
    """The warm-up caches the tools' descriptions, and finds how long a call takes to write."""
    delay.write_text("0")
    warm = {name: run(*mode, WARM_UP)[1] for name, mode in modes.items()}
    call_s = statistics.mean(one.stats.decode_s for one in warm["off"].replies if one.tool_calls)
    delay.write_text(str(call_s))
    print(f"Writing a call takes {call_s:.1f} s, and so does each tool.")
    for number, task in enumerate(TASKS):
        order = sorted(modes, reverse=bool(number % 2))
        runs = {name: run(*modes[name], task) for name in order}
        (off_s, off), (on_s, on) = runs["off"], runs["on"]
        print(
            f"{off_s:5.1f} s off, {on_s:5.1f} s on, same transcript: {off.messages == on.messages}"
        )
        print(
            *(f"    {one.call.name} {one.call.arguments}: {one.predictor}" for one in on.results),
            sep="\n",
        )
        print(f"    {on.text}", flush=True)
        yield off_s, on_s, on


def report(rows):
    def saving(some):
        return 1 - sum(on_s for _, on_s, _ in some) / sum(off_s for off_s, _, _ in some)

    low, high = interval(rows, saving)
    num_calls = sum(len(transcript.results) for *_, transcript in rows)
    print(f"{saving(rows):.0%} less time ({low:.0%}-{high:.0%}), over {num_calls} calls")
    early = Counter((one.predictor, one.is_used) for *_, on in rows for one in on.early_calls)
    for name in ("draft", "pattern"):
        print(f"{name}: {early[name, True]} hits, {early[name, False]} wasted")


if __name__ == "__main__":
    with ExitStack() as stack:
        delay = Path(stack.enter_context(tempfile.TemporaryDirectory()), "delay")
        shop = [str(Path(__file__).with_name("shop.py"))]
        servers = {"shop": {"command": sys.executable, "args": shop, "env": {"DELAY": str(delay)}}}
        # Each mode has a key and a drafter of its own, so neither finds the other's tokens cached.
        url, modes = (
            stack.enter_context(serve(DEFAULT_TARGET, "--api-key=off,on", "--local-draft=none")),
            {},
        )
        for name, budget in BUDGETS.items():
            client = Client(url, api_key=name, draft=DEFAULT_DRAFT, draft_threads=1)
            toolbox = Toolbox(mcp_servers=servers, early=EARLY, early_budget=budget)
            modes[name] = stack.enter_context(client), stack.enter_context(toolbox)
        report(list(measure(modes, delay)))
