"""A short chat's first token beside another key's load, and the memory of a shared prompt.

python -m benchmarks.fairness [MODEL]
"""

import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.daemon import serve
from edgespec import Client

FLAGS = "--api-key=a,b", "--context=8192", "--cache-tokens=8192", "--local-draft=none"
LOADS = {
    "nothing": (0, 0),
    "two prompts of 4,200 tokens": (2, 4200),
    "128 short prompts": (128, 20),
    "one prompt of 7,000 tokens": (1, 7000),
}
WORDS = ["the", "of", "and", "to", "in", "is", "for", "on", "with", "as", "by", "at"]
ROUNDS = 3

rng = random.Random(0)


def words(count):
    """Each is one token."""
    return " ".join(rng.choices(WORDS, k=count))


def first_token_s(url, count, length):
    with Client(url, api_key="a", draft=None) as busy, Client(url, api_key="b", draft=None) as idle:
        for _ in range(count):
            busy.stream(words(length), max_tokens=64, ignore_eos=True)
        time.sleep(1 + rng.random())
        started = time.perf_counter()
        idle.chat(f"{words(3)}. Why is the sky blue?", max_tokens=1)
        return time.perf_counter() - started


def ask_together(url, chats):
    """Return how many tokens of their prompts were computed."""
    with Client(url, api_key="a", draft=None) as client, ThreadPoolExecutor(len(chats)) as pool:
        replies = pool.map(lambda chat: client.chat(chat, max_tokens=8, ignore_eos=True), chats)
        return sum(one.stats.prompt_tokens - one.stats.cached_tokens for one in replies)


def chats_with(system, count):
    turns = ({"role": "user", "content": words(8)} for _ in range(count))
    return [[{"role": "system", "content": system}, turn] for turn in turns]


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    with serve(model, *FLAGS) as url:
        (daemon,) = psutil.Process().children()
        ask_together(url, ["Hello"])
        empty = daemon.memory_info().rss

        def growth():
            return f"{(daemon.memory_info().rss - empty) / 1e6:.0f} MB more than when empty"

        started, computed = time.perf_counter(), ask_together(url, chats_with(words(2000), 32))
        seconds = time.perf_counter() - started
        print(f"32 with one system prompt: {computed} tokens in {seconds:.0f} s, {growth()}")
        for _ in range(4):
            ask_together(url, [one for _ in range(6) for one in chats_with(words(500), 4)])
            print(f"24 more with six system prompts: {growth()}", flush=True)
        for name, load in LOADS.items():
            times = [first_token_s(url, *load) for _ in range(ROUNDS)]
            middle, most = statistics.median(times), max(times)
            print(f"First token beside {name}: {middle:.2f} s, at most {most:.2f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
