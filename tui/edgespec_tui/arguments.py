"""The commands and their flags."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from edgespec_engines.catalog import (
    AUTO,
    DEFAULT_CONTEXT_LENGTH,
    DEFAULT_TARGET,
    Dtype,
    EngineName,
)

DEFAULT_PORT = 8765
GATEWAY_PORT = 8766
# Not the benchmark and the simulator, whose figures must follow from their flags alone.
CONFIGURED_COMMANDS = ("chat", "run", "gateway", "serve", "doctor")
BENCH_MODES = (
    "ar",
    "edgespec",
    "stop-and-wait",
    "draft-alone",
    "model-only",
    "retrieval-only",
    "llama-cpp-python",
)
LOAD_MODES = ("ar", "edgespec", "fixed-length", "liar")

SAMPLING_FLAGS: dict[str, tuple[type, str]] = {
    "temperature": (float, "0 is greedy (default: 0.7)"),
    "top_k": (int, "sample from the likeliest N tokens"),
    "top_p": (float, "sample from the likeliest tokens that make up this probability"),
    "min_p": (float, "leave out tokens below this share of the best one's probability"),
    "repetition_penalty": (float, "above 1 discourages tokens of the prompt and the reply"),
    "presence_penalty": (float, "subtracted from tokens that the reply already has"),
    "frequency_penalty": (float, "subtracted once for each time that the reply has a token"),
    "seed": (int, "repeats a reply, up to floating-point rounding (default: random)"),
    "max_tokens": (int, "the longest reply (default: what the context has room for)"),
}


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the parser, and that of each command."""
    parser = argparse.ArgumentParser(
        prog="edgespec",
        description="Faster replies from a self-hosted model: you draft, and it verifies.",
        epilog="A MODEL is a hub id, ID:QUANT for a GGUF file there, a folder or a GGUF file.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_flags in (
        ("chat", "chat in the terminal", _add_chat),
        ("run", "answer one prompt", _add_run),
        ("gateway", "offer OpenAI's API to the tools on this machine", _add_gateway),
        ("serve", "serve a model to devices", _add_serve),
        ("bench", "measure the speed-up over plain streaming", _add_bench),
        ("simulate", "predict the speed-up on other hardware and links", _add_simulate),
        ("doctor", "check this set-up, and say what speed-up to expect", _add_connection),
    ):
        # An abbreviation that works today would break with the next flag.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_flags(command)
        if name in CONFIGURED_COMMANDS:
            _add_config(command, has_profiles=name != "serve")
    return parser, commands.choices


def _add_config(parser: argparse.ArgumentParser, *, has_profiles: bool) -> None:
    group = parser.add_argument_group(
        "configuration",
        "--top-k is also the variable EDGESPEC_TOP_K and the key top_k, and so on. "
        "Flags override variables, which override the file.",
    )
    group.add_argument(
        "--config", metavar="FILE", help="(default: config.toml in your configuration folder)"
    )
    if has_profiles:
        group.add_argument("--profile", metavar="NAME", help="use the file's [profiles.NAME]")


def _add_chat(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system prompt of new chats")
    parser.add_argument(
        "--store", type=Path, metavar="FILE", help="(default: chats.db in your data folder)"
    )
    _add_client(parser)


def _add_gateway(parser: argparse.ArgumentParser) -> None:
    _add_port(parser, GATEWAY_PORT)
    parser.add_argument("--key", type=nonempty_key, help="admit only tools with this API key")
    parser.add_argument(
        "--allow-origin",
        action="append",
        metavar="ORIGIN",
        help="admit web pages from there, such as http://localhost:3000",
    )
    _add_client(parser)


def _add_port(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--port", type=_between(0, 65535), default=default, help="(default: %(default)s)"
    )


def _add_serve(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a hub id, a folder or a GGUF file"
    )
    _add_engine(parser)
    parser.add_argument(
        "--context",
        type=_between(16, 2**24),
        default=DEFAULT_CONTEXT_LENGTH,
        metavar="N",
        help="tokens of prompt and reply, at most the model's own limit (default: %(default)s)",
    )
    parser.add_argument(
        "--cache-tokens",
        type=_between(16, 2**24),
        metavar="N",
        help="tokens of KV cache that all requests share (default: as --context)",
    )
    parser.add_argument(
        "--token-latency",
        type=_between(1, 10**6),
        metavar="MS",
        help="a time per token that no reply is slowed beyond for the sake of others",
    )
    parser.add_argument(
        "--retrieval", action="store_true", help="also draft here, from each prompt and reply"
    )
    parser.add_argument(
        "--recommend",
        metavar="MODEL",
        help="the hub id of a draft model for clients, or none (default: by the vocabulary)",
    )
    parser.add_argument("--host", default="127.0.0.1", help="0.0.0.0 admits other machines")
    _add_port(parser, DEFAULT_PORT)
    parser.add_argument(
        "--api-key", type=nonempty_key, metavar="KEY", help="admit only clients with this key"
    )


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="(default: standard input)")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument("--json", action="store_true", help="print the reply and its stats as JSON")
    parser.add_argument(
        "--logprobs",
        type=int,
        metavar="N",
        help="add each token's log-probability and its N likeliest rivals to the JSON",
    )
    _add_client(parser)


def _add_connection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--server", metavar="ws://HOST:PORT", help="(default: start one here)")
    parser.add_argument("--api-key", metavar="KEY", help="the server's key")
    _add_pair(parser)


def _add_client(parser: argparse.ArgumentParser) -> None:
    _add_connection(parser)
    parser.add_argument(
        "--draft-duty",
        type=float,
        default=1.0,
        metavar="X",
        help="the share of the time that the draft model may work; less saves battery (default: 1)",
    )
    group = parser.add_argument_group("sampling")
    for name, (kind, summary) in SAMPLING_FLAGS.items():
        metavar = "N" if kind is int else "X"
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=summary)
    group.add_argument("--stop", action="append", metavar="TEXT", help="end the reply before TEXT")


def _add_bench(parser: argparse.ArgumentParser) -> None:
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
        "--clients",
        type=_between(1, 48),
        nargs="+",
        metavar="N",
        help="measure under load, with so many clients replaying recorded drafts",
    )
    add(
        "--rounds",
        type=_between(1, 1000),
        default=4,
        metavar="N",
        help="runs of each mode under load (default: 4)",
    )
    add(
        "--output",
        type=Path,
        default=Path("edgespec-bench.json"),
        metavar="FILE",
        help="the results, from which an interrupted run resumes (default: %(default)s)",
    )
    add("--json", action="store_true", help="print the summary as JSON instead of a table")
    _add_pair(parser)


def _add_simulate(parser: argparse.ArgumentParser) -> None:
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
        type=_between(1, 10**5),
        nargs="+",
        metavar="MS",
        help="assume verifiers with nearly flat costs (default: the recorded one, 40 and 20)",
    )
    add(
        "--draft-step",
        type=_between(1, 10**5),
        default=5,
        metavar="MS",
        help="the time in which their drafter expands four leaves (default: 5)",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the figures as SVG or PNG")
    add("--json", action="store_true", help="print the figures as JSON instead of a table")
    _add_prompts(parser)
    add("--temperature", type=float, default=0.0, metavar="X", help="(default: 0)")
    _add_connection(parser)


def _add_prompts(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompts", type=Path, metavar="FILE", help="JSON lines (default: a built-in set)")
    add("--num-prompts", type=_between(1, 10**6), default=12, metavar="N", help="(default: 12)")
    add("--max-tokens", type=_between(2, 10**6), default=64, metavar="N", help="(default: 64)")


def _add_links(parser: argparse.ArgumentParser, default: list[str]) -> None:
    parser.add_argument(
        "--link",
        nargs="+",
        default=default,
        metavar="LINK",
        help="an RTT in ms, or lan, wifi, lte or intercontinental; then any changes, as in "
        f"lte,up=16,cut=30 (default: {' '.join(default)})",
    )


def _add_pair(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("draft model")
    group.add_argument(
        "--draft",
        default=AUTO,
        metavar="MODEL",
        help="or retrieval for that alone, or none (default: the one that suits the target)",
    )
    group.add_argument(
        "--draft-engine", choices=get_args(EngineName), help="(default: the best installed)"
    )
    group.add_argument("--draft-threads", type=_between(1, 512), metavar="N")
    group = parser.add_argument_group("verifier on this machine")
    group.add_argument("--model", metavar="MODEL", help=f"(default: {DEFAULT_TARGET})")
    _add_engine(group)


def _add_engine(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--engine", choices=get_args(EngineName), help="(default: the best installed)"
    )
    parser.add_argument("--dtype", choices=get_args(Dtype), help="(default: bf16, or a GGUF's own)")
    parser.add_argument("--threads", type=_between(1, 512), metavar="N")


def nonempty_key(text: str) -> str:
    if not text:  # most likely an unset variable, which must not open the daemon to everyone
        raise argparse.ArgumentTypeError("the key is empty; leave it out to require none")
    return text


def _between(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse
