"""The commands and their flags."""

import argparse
import re
import shlex
from importlib.metadata import version

from edgespec_engines.models.catalog import (
    DEFAULT_CONTEXT_LENGTH,
    DEFAULT_MAX_CONNECTIONS,
    DEFAULT_MAX_REQUESTS,
    DEFAULT_TARGET,
)
from edgespec_tui.arguments.lab import add_bench, add_simulate
from edgespec_tui.arguments.shared import (
    add_command,
    add_connection,
    add_engine,
    between,
    nonempty_key,
    user_path,
)
from edgespec_tui.arguments.train import add_train

DEFAULT_PORT = 8765
GATEWAY_PORT = 8766
# Not the benchmark, the simulator and training, whose results must follow from their flags alone.
CONFIGURED_COMMANDS = ("chat", "run", "gateway", "serve", "doctor")

_LIKE_A_MODEL = re.compile(r"\S*[/:.\d]\S+")
_SERVER = "--server ws://HOST:8765 --api-key KEY"
_EXAMPLES = {
    "chat": f"chat {_SERVER}",
    "run": 'run --temperature 0 "Why is the sky blue?"',
    "gateway": f"gateway {_SERVER}",
    "serve": f"serve {DEFAULT_TARGET} --host 0.0.0.0 --api-key KEY",
    "models": "models",
    "bench": "bench --link 50 200 --num-prompts 6",
    "simulate": "simulate --link wifi lte --step 25",
    "train": "train distill prompts.jsonl --output my-draft",
    "doctor": f"doctor {_SERVER}",
}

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
    parser.add_argument("--version", action="version", version=f"edgespec {version('edgespec')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_flags in (
        ("chat", "chat in the terminal", _add_chat),
        ("run", "answer one prompt", _add_run),
        ("gateway", "offer OpenAI's API to the tools on this machine", _add_gateway),
        ("serve", "serve a model to devices", _add_serve),
        ("models", "list the pairs of models that we recommend", lambda _: None),
        ("bench", "measure the speed-up over plain streaming", add_bench),
        ("simulate", "predict the speed-up on other hardware and links", add_simulate),
        ("train", "train a drafter for your own pair", add_train),
        ("doctor", "check this set-up, and say what speed-up to expect", add_connection),
    ):
        command = add_command(commands, name, summary, _EXAMPLES[name])
        add_flags(command)
        if name in CONFIGURED_COMMANDS:
            _add_config(command, has_profiles=name != "serve")
    return parser, commands.choices


def explain_extra(args: argparse.Namespace, extra: list[str]) -> str:
    """Other programs take a model before the prompt, so people try that here too."""
    problem = f"unrecognized arguments: {' '.join(extra)}"
    if args.command not in ("chat", "run", "gateway", "doctor") or extra[0].startswith("-"):
        return problem
    if args.command != "run":
        return f"{problem}. To name a model, use: --model {shlex.quote(extra[0])}"
    first, rest = args.prompt or "", " ".join(extra)
    is_model = _LIKE_A_MODEL.fullmatch(first) or (len(extra) == 1 and " " in rest)
    meant = ["--model", first, rest] if is_model else [f"{first} {rest}"]
    return f"there is room for one prompt, in quotes. Use: edgespec run {shlex.join(meant)}"


def _add_config(parser: argparse.ArgumentParser, *, has_profiles: bool) -> None:
    group = parser.add_argument_group(
        "configuration",
        "--top-k is also the variable EDGESPEC_TOP_K and the key top_k, and so on.\n"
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
        "--store", type=user_path, metavar="FILE", help="(default: chats.db in your data folder)"
    )
    add = parser.add_argument_group("tools").add_argument
    add("--mcp", type=user_path, metavar="FILE", help="use the MCP servers in this JSON file")
    add("--allow-tool", action="append", metavar="NAME", help="run this tool without asking")
    add(
        "--early-tool",
        action="append",
        metavar="NAME",
        help="also run it on a guess; it must change nothing, and sees the guess even if wrong",
    )
    _add_client(parser)


def _add_gateway(parser: argparse.ArgumentParser) -> None:
    _add_port(parser, GATEWAY_PORT)
    parser.add_argument("--key", type=nonempty_key, help="admit only tools with this API key")
    _add_origins(parser)
    _add_client(parser)


def _add_port(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--port", type=between(0, 65535), default=default, help="(default: %(default)s)"
    )


def _add_serve(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a hub id, a folder or a GGUF file"
    )
    add_engine(parser)
    parser.add_argument(
        "--context",
        type=between(16, 2**21),
        default=DEFAULT_CONTEXT_LENGTH,
        metavar="N",
        help="tokens of prompt and reply, at most the model's own limit (default: %(default)s)",
    )
    parser.add_argument(
        "--cache-tokens",
        type=between(16, 2**24),
        metavar="N",
        help="tokens of KV cache that all requests share (default: as --context)",
    )
    parser.add_argument(
        "--token-latency",
        type=between(1, 10**6),
        metavar="MS",
        help="a time per token that no reply is slowed beyond for the sake of others",
    )
    parser.add_argument(
        "--retrieval", action="store_true", help="also draft here, from each prompt and reply"
    )
    parser.add_argument("--dspark", metavar="MODEL", help="also draft here, with this drafter")
    parser.add_argument(
        "--recommend",
        metavar="MODEL",
        help="the hub id of a draft model for clients, or none (default: by the vocabulary)",
    )
    parser.add_argument("--host", default="127.0.0.1", help="0.0.0.0 admits other machines")
    _add_port(parser, DEFAULT_PORT)
    parser.add_argument(
        "--drain-timeout",
        type=between(0, 86400),
        default=30,
        metavar="S",
        help="how long replies may go on after SIGTERM (default: %(default)s)",
    )
    _add_access(parser)


def _add_access(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("access")
    add = group.add_argument
    add(
        "--api-key",
        type=nonempty_key,
        action="append",
        metavar="KEY",
        help="or several, with commas",
    )
    add(
        "--api-key-file",
        type=user_path,
        metavar="FILE",
        help="a key on each line; reloaded as it changes",
    )
    add("--allow-anonymous", action="store_true", help="serve other machines without any key")
    _add_origins(group)
    add("--tls-cert", type=user_path, metavar="FILE", help="serve wss:// with this PEM chain")
    add("--tls-key", type=user_path, metavar="FILE", help="its key (default: in the same file)")
    for name, default in {
        "connections": DEFAULT_MAX_CONNECTIONS,
        "requests": DEFAULT_MAX_REQUESTS,
    }.items():
        summary = f"open {name} per key (default: {default})"
        add(f"--max-{name}", type=between(1, 10**6), default=default, metavar="N", help=summary)


def _add_origins(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--allow-origin",
        action="append",
        metavar="ORIGIN",
        help="admit web pages from there, such as http://localhost:3000",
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
    add = parser.add_argument_group("the reply's form").add_mutually_exclusive_group().add_argument
    add("--json-schema", metavar="FILE", help="JSON that fits this schema, in a file or inline")
    add("--regex", metavar="PATTERN", help="text that matches this as a whole")
    add("--grammar", type=user_path, metavar="FILE", help="text in this Lark or GBNF grammar")
    _add_client(parser)


def _add_client(parser: argparse.ArgumentParser) -> None:
    add_connection(parser)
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
