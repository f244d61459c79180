"""This checkout beside an earlier one, and beside AR, on the reference set-up.

python -m benchmarks.release EARLIER_CHECKOUT prompts.jsonl results.json

The links are 50 ms, one plain step and three. Each has a key and a client of its own, so nothing
that drafts has seen a reply before. benchmarks.both_sides can simulate the file that this writes.
"""

import asyncio
import json
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.daemon import serve
from edgespec._network.dial import Address
from edgespec._runtime.pairing import greet
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.loading import prepare
from edgespec_engines.models.catalog import DEFAULT_DRAFT, DEFAULT_TARGET
from edgespec_lab.bench.summary import interval
from edgespec_lab.link.relay import relay
from edgespec_lab.link.shape import parse_shape
from edgespec_lab.prompts import counter, draw, read_prompts

NUM_PROMPTS = 12
KEYS = ("near", "one-step", "three-steps")
PACKAGE_FOLDERS = ("", "protocols", "engines", "server", "lab", "tui")
# It uses the public interface alone, so any release can run it.
CLIENT = """
import json, sys, edgespec
client = edgespec.Client(**json.loads(sys.argv[1]))
print(flush=True)
for line in sys.stdin:
    reply = client.chat(json.loads(line), temperature=0, max_tokens=64)
    facts = reply.token_ids, reply.stats.decode_s, reply.stats.verify_passes
    print(json.dumps(facts), flush=True)
"""


async def start_client(stack, url, link, environment, **arguments):
    port = await stack.enter_async_context(relay(urlsplit(url).port, parse_shape(link)))
    command = (
        sys.executable,
        "-P",
        "-c",
        CLIENT,
        json.dumps({"server": f"ws://127.0.0.1:{port}", **arguments}),
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(*command, env=environment, **pipes)
    stack.push_async_callback(process.wait)
    stack.callback(process.kill)
    await process.stdout.readline()

    async def ask(text):
        process.stdin.write(json.dumps(text).encode() + b"\n")
        return json.loads(await process.stdout.readline())

    return ask


def speed(runs):
    return sum(len(tokens) - 1 for tokens, _, _ in runs) / sum(seconds for _, seconds, _ in runs)


def tokens_per_pass(runs):
    return sum(len(tokens) - 1 for tokens, _, _ in runs) / sum(count - 1 for _, _, count in runs)


def ratio(pairs):
    ours, theirs = zip(*pairs, strict=True)
    return speed(ours) / speed(theirs)


def report(runs, links, groups):
    for link in links:
        ours = runs["this", link]
        print(f"{link} ms: {speed(ours):.2f} tokens/s, {tokens_per_pass(ours):.2f} a pass")
        for name, others in (("earlier", runs["earlier", link]), ("AR", runs["AR", links[0]])):
            pairs = list(zip(ours, others, strict=True))
            low, high = interval(pairs, ratio)
            num_same = sum(one[0] == other[0] for one, other in pairs)
            print(
                f"  {ratio(pairs):.2f}x ({low:.2f}-{high:.2f}) of {name}, which has "
                f"{tokens_per_pass(others):.2f} a pass and the same tokens in {num_same} replies"
            )
        for group in dict.fromkeys(groups):
            own = [pair for pair, one in zip(pairs, groups, strict=True) if one == group]
            print(f"    {group}: {ratio(own):.2f}x")


async def measure(earlier, prompts):
    paths = os.pathsep.join(str(earlier / name) for name in PACKAGE_FOLDERS)
    environments = {"this": None, "earlier": os.environ | {"PYTHONPATH": paths}}
    model = DraftModel.load(prepare(DEFAULT_DRAFT, is_draft=True), threads=1)
    drawn = draw(read_prompts(Path(prompts)), NUM_PROMPTS, counter(model.engine.tokenizer))
    async with AsyncExitStack() as stack:
        plain = stack.enter_context(serve(DEFAULT_TARGET, "--local-draft=none"))
        step_ms = round(1000 * (await greet(Address(plain))).pass_seconds[0])
        links, urls = ["50", str(step_ms), str(3 * step_ms)], {}
        clients = {("AR", links[0]): await start_client(stack, plain, links[0], None, draft=None)}
        for name, environment in environments.items():
            daemon = serve(DEFAULT_TARGET, f"--api-key={','.join(KEYS)}", environment=environment)
            urls[name] = stack.enter_context(daemon)
        for link, key in zip(links, KEYS, strict=True):
            for name, environment in environments.items():
                arguments = {"api_key": key, "draft": DEFAULT_DRAFT, "draft_threads": 1}
                clients[name, link] = await start_client(
                    stack, urls[name], link, environment, **arguments
                )
        runs = defaultdict(list)
        for number, prompt in enumerate(drawn):
            print(f"Prompt {number + 1} of {len(drawn)}", file=sys.stderr)
            for mode in list(clients)[:: -1 if number % 2 else 1]:
                runs[mode].append(await clients[mode](prompt.text))
        learnt = await greet(Address(urls["this"], KEYS[0]))
    report(runs, links, [prompt.group for prompt in drawn])
    return {
        "verify_seconds": learnt.pass_seconds,
        "draft_seconds": model.cost.table(model.cost.max_size),
        "tokens_per_s": {link: speed(runs["this", link]) for link in links},
    }


def main(earlier, prompts, output):
    Path(output).write_text(json.dumps(asyncio.run(measure(Path(earlier).resolve(), prompts))))


if __name__ == "__main__":
    main(*sys.argv[1:])
