"""The flags of the benchmark and the simulator."""

import argparse
from pathlib import Path

from edgespec_lab.bench.modes import BENCH_MODES, LOAD_MODES
from edgespec_tui.arguments.shared import Flags, add_connection, add_local_draft, add_pair, between


def add_bench(parser: argparse.ArgumentParser) -> None:
    add = Flags(parser)
    _add_prompts(add)
    _add_links(add, ["50"])
    summary = "(default: 0); each further link or temperature runs with the first of the other"
    add("--temperature X", summary, float, nargs="+", default=[0.0])
    modes = f"of {', '.join(BENCH_MODES)}; or with --clients, of {', '.join(LOAD_MODES)}"
    add("--modes MODE", f"{modes} (default: the first four, or three); ar always runs", nargs="+")
    summary = "also run a server with OpenAI's API, at http://[KEY@]HOST:PORT/v1[#MODEL]"
    add("--peer NAME=URL", summary, action="append", default=[])
    summary = "measure under load, with so many clients replaying recorded drafts"
    add("--clients N", summary, between(1, 48), nargs="+")
    add("--rounds N", "runs of each mode under load", between(1, 1000), default=4)
    summary = "the results, from which an interrupted run resumes; a plot goes beside them"
    add("--output FILE", summary, Path, default=Path("edgespec-bench.json"))
    add("--json", "print the summary as JSON instead of a table", action="store_true")
    add_local_draft(add)
    add_pair(parser)


def add_simulate(parser: argparse.ArgumentParser) -> None:
    add, add_either = Flags(parser), Flags(parser.add_mutually_exclusive_group())
    add_either("--traces FILE", "(default: the default pair's)", Path)
    summary = "record traces into FILE instead, with the flags for prompts and models"
    add_either("--record FILE", summary, Path)
    _add_links(add, ["20", "50", "100", "200", "500"])
    summary = "assume verifiers with nearly flat costs (default: the recorded one, 40 and 20)"
    add("--step MS", summary, between(1, 10**5), nargs="+")
    summary = "the time in which their drafter expands four leaves"
    add("--draft-step MS", summary, between(1, 10**5), default=5)
    add("--plot FILE", "draw the figures as SVG or PNG", Path)
    add("--json", "print the figures as JSON instead of a table", action="store_true")
    _add_prompts(add)
    add("--temperature X", "(default: 0)", float, default=0.0)
    add_connection(parser)


def _add_prompts(add: Flags) -> None:
    add("--prompts FILE", "JSON lines (default: a built-in set)", Path)
    add("--num-prompts N", kind=between(1, 10**6), default=12)
    add("--max-tokens N", kind=between(2, 10**6), default=64)


def _add_links(add: Flags, default: list[str]) -> None:
    summary = "an RTT in ms, or lan, wifi, lte or intercontinental; then any changes, as in"
    summary += f" lte,up=16,cut=30 (default: {' '.join(default)})"
    add("--link LINK", summary, nargs="+", default=default)
