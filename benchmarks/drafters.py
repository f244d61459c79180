"""A tuned draft model against the default one, on the default target and with no link delay.

python -m benchmarks.drafters FOLDER prompts.jsonl [prompts.jsonl ...]
"""

import sys
from pathlib import Path

from benchmarks.daemon import serve
from edgespec import Client
from edgespec_engines.models.catalog import DEFAULT_DRAFT, DEFAULT_TARGET
from edgespec_lab.bench.summary import interval
from edgespec_lab.prompts import read_prompts

OPTIONS = {"temperature": 0, "seed": 0, "max_tokens": 64}


def measure(clients, prompts):
    for number, prompt in enumerate(prompts):
        order = clients[:: -1 if number % 2 else 1]
        stats = {client: client.chat(prompt.text, **OPTIONS).stats for client in order}
        yield [stats[client] for client in clients]


def gain(pairs, cost):
    """Both write the same replies, so the ratio of any cost is a speed-up."""

    def ratio(some):
        stock, tuned = (sum(getattr(one, cost) for one in side) for side in zip(*some, strict=True))
        return stock / tuned

    return "{:.2f}x ({:.2f}-{:.2f})".format(ratio(pairs), *interval(pairs, ratio))


def main(folder, *files):
    with (
        serve(DEFAULT_TARGET, "--local-draft=none") as url,
        Client(url, draft=DEFAULT_DRAFT, draft_threads=1) as stock,
        Client(url, draft=folder, draft_threads=1) as tuned,
    ):
        for file in files:
            pairs = list(measure([stock, tuned], read_prompts(Path(file))))
            speed, passes = gain(pairs, "decode_s"), gain(pairs, "verify_passes")
            print(f"{file}: {speed} in speed, {passes} in tokens per pass", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
