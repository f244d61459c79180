"""Drafts from both sides, simulated on the default pair's real logits in q8.

python -m benchmarks.both_sides prompts.jsonl LOGITS_FOLDER THREADS PART...

A PART is links, shares, sampled or crowd.
"""

import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from edgespec_engines.loading import prepare
from edgespec_engines.models.catalog import DEFAULT_DRAFT, DEFAULT_TARGET
from edgespec_lab.link.shape import parse_shape
from edgespec_lab.prompts import counter, draw, read_prompts
from edgespec_lab.sim import hardware
from edgespec_lab.sim.crowd import speed_per_user
from edgespec_lab.sim.memos import Memos, open_memo
from edgespec_lab.sim.speed import speedups
from edgespec_lab.sim.world import Setup
from edgespec_protocols.draft.recycling import Recycling
from edgespec_protocols.draft.tuning import RecyclingTuning
from edgespec_server.verify.verifier import MAX_NODES

NUM_PROMPTS, MAX_TOKENS, DRAFT_MS = 12, 64, 5
VERIFIERS = {
    "20 ms": hardware.assumed_verifier(20),
    "40 ms": hardware.assumed_verifier(40),
    "20 ms with experts": hardware.assumed_experts(20),
}
NUM_USERS = (8, 16, 32, 64, 128)
MAX_CROWD_PROMPT_TOKENS = 128  # or the crowd would measure prefill


def set_up(link="50", verifier="20 ms", has_model=False, **changes):
    local = hardware.assumed_local_drafter(DRAFT_MS) if has_model else ()
    tables = VERIFIERS[verifier], hardware.assumed_drafter(DRAFT_MS)
    return replace(Setup(*tables, parse_shape(link), local_draft_seconds=local), **changes)


def show(name, memos, setup, drafts=True):
    result = speedups(memos, setup, drafts=drafts)
    print(
        f"{name:58} {result.edgespec:.2f}x, {result.tokens_per_pass:.2f} tokens a pass, "
        f"stop-and-wait {result.stop_and_wait:.2f}x, device at work {result.draft_share:.0%}",
        flush=True,
    )


def compare(memos, verifier, links, has_model=False):
    name = f"{verifier}{', draft model beside it' * has_model}, at {memos.temperature:g}"
    show(f"{name}, no device", memos, set_up("50", verifier, has_model), drafts=False)
    for link in links:
        show(f"{name}, link {link}", memos, set_up(link, verifier, has_model))


def links(memos):
    compare(memos, "20 ms", ["50", "100", "20", "500", "lte"])
    compare(memos, "20 ms", ["50", "100", "20", "500"], has_model=True)
    for verifier in ("40 ms", "20 ms with experts"):
        compare(memos, verifier, ["50", "100", "20", "500"])
        compare(memos, verifier, ["50"], has_model=True)


def shares(memos):
    for names in (["recycling"], ["retrieval"], []):
        show(f"on the verifier only {names}", memos, set_up(local_sources=names))
    with patch.multiple(RecyclingTuning, REJECTED_WEIGHT=0, RUNNER_UP_WEIGHT=0):
        show("without the rows around a rejection", memos, set_up())
    with patch.object(Recycling, "overhear", lambda *_: None):
        show("without recycling the device's drafts", memos, set_up())
    setup = set_up(has_model=True, local_sources=["model"])
    show("the draft model on the verifier, and nothing else", memos, setup, drafts=False)


def sampled(memos):
    compare(replace(memos, temperature=0.8), "20 ms", ["50", "100"])
    compare(replace(memos, temperature=0.8), "20 ms", ["50"], has_model=True)


def crowd(memos):
    count = counter(memos.target.engine.tokenizer)
    short = [text for text in memos.prompts if count(text) <= MAX_CROWD_PROMPT_TOKENS]
    memos, table = replace(memos, prompts=short), hardware.assumed_verifier(20, MAX_NODES)
    modes = {
        "AR": (set_up(verify_seconds=table, local_sources=()), False),
        "free guesses": (set_up(verify_seconds=table), False),
        "draft model on the verifier": (set_up(has_model=True, verify_seconds=table), False),
        "devices alone": (set_up(verify_seconds=table, local_sources=()), True),
        "devices and free guesses": (set_up(verify_seconds=table), True),
    }
    print(f"Tokens per second for each of {NUM_USERS} users, on {len(short)} prompts")
    for name, (setup, drafts) in modes.items():
        speeds = (speed_per_user(memos, setup, count, drafts=drafts) for count in NUM_USERS)
        print(f"{name:30}", *(f"{speed:6.1f}" for speed in speeds), flush=True)


def main(prompts, folder, threads, *parts):
    target, draft = (prepare(name, "q8", engine="cpu") for name in (DEFAULT_TARGET, DEFAULT_DRAFT))
    known = {part.__name__: part for part in (links, shares, sampled, crowd)}
    with (
        open_memo(target, NUM_PROMPTS, Path(folder), int(threads)) as target_memo,
        open_memo(draft, NUM_PROMPTS, Path(folder), int(threads)) as draft_memo,
    ):
        drawn = draw(read_prompts(Path(prompts)), NUM_PROMPTS, counter(draft_memo.engine.tokenizer))
        memos = Memos(target_memo, draft_memo, [one.text for one in drawn], MAX_TOKENS, 0)
        for part in parts:
            known[part](memos)


if __name__ == "__main__":
    main(*sys.argv[1:])
