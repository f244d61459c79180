"""The flags of the benchmark and the simulator."""

import argparse
from pathlib import Path

from edgespec_tui.arguments.shared import add_connection, add_pair, between

BENCH_MODES = (
    "ar",
    "edgespec",
    "stop-and-wait",
    "draft-alone",
    "model-only",
    "retrieval-only",
    "dspark-only",
    "device-only",
    "transformers",
)
LOAD_MODES = ("ar", "edgespec", "fixed-length", "liar")


def add_bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_prompts(parser)
    _add_links(parser, ["50"])
    add(
        "--temperature",
        type=float,
        nargs="+",
        default=[0.0],
        metavar="X",
        help="(default: 0); each further link or temperature runs with the first of the other",
    )
    add(
        "--modes",
        nargs="+",
        metavar="MODE",
        help=f"of {', '.join(BENCH_MODES)}; or with --clients, of {', '.join(LOAD_MODES)} "
        "(default: the first four, or three); ar always runs",
    )
    add(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=URL",
        help="also run a server with OpenAI's API, at http://[KEY@]HOST:PORT/v1[#MODEL]",
    )
    add(
        "--clients",
        type=between(1, 48),
        nargs="+",
        metavar="N",
        help="measure under load, with so many clients replaying recorded drafts",
    )
    add(
        "--rounds",
        type=between(1, 1000),
        default=4,
        metavar="N",
        help="runs of each mode under load (default: 4)",
    )
    add(
        "--output",
        type=Path,
        default=Path("edgespec-bench.json"),
        metavar="FILE",
        help="the results, from which an interrupted run resumes; a plot goes beside them "
        "(default: %(default)s)",
    )
    add("--json", action="store_true", help="print the summary as JSON instead of a table")
    add(
        "--dspark",
        metavar="MODEL",
        help="a drafter beside the verifier, for edgespec and dspark-only",
    )
    add_pair(parser)


def add_simulate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--traces", type=Path, metavar="FILE", help="(default: the default pair's)")
    source.add_argument(
        "--record",
        type=Path,
        metavar="FILE",
        help="record traces into FILE instead, with the flags for prompts and models",
    )
    _add_links(parser, ["20", "50", "100", "200", "500"])
    add(
        "--step",
        type=between(1, 10**5),
        nargs="+",
        metavar="MS",
        help="assume verifiers with nearly flat costs (default: the recorded one, 40 and 20)",
    )
    add(
        "--draft-step",
        type=between(1, 10**5),
        default=5,
        metavar="MS",
        help="the time in which their drafter expands four leaves (default: 5)",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the figures as SVG or PNG")
    add("--json", action="store_true", help="print the figures as JSON instead of a table")
    _add_prompts(parser)
    add("--temperature", type=float, default=0.0, metavar="X", help="(default: 0)")
    add_connection(parser)


def _add_prompts(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompts", type=Path, metavar="FILE", help="JSON lines (default: a built-in set)")
    add("--num-prompts", type=between(1, 10**6), default=12, metavar="N", help="(default: 12)")
    add("--max-tokens", type=between(2, 10**6), default=64, metavar="N", help="(default: 64)")


def _add_links(parser: argparse.ArgumentParser, default: list[str]) -> None:
    parser.add_argument(
        "--link",
        nargs="+",
        default=default,
        metavar="LINK",
        help="an RTT in ms, or lan, wifi, lte or intercontinental; then any changes, as in "
        f"lte,up=16,cut=30 (default: {' '.join(default)})",
    )
