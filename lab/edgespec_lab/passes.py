"""What a pass costs: `python -m edgespec_lab.passes [MODEL] [--dtype D] [--threads N]`.

With a model, it compares the cpu engine with llama.cpp. Without one, it needs a GPU, and compares
the fused path with the plain one on random weights in the shape of an 8B Llama.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import torch

from edgespec_engines.backends.torch.engine import TorchEngine
from edgespec_engines.backends.torch.weights import load_network
from edgespec_engines.interface import Capacity, Engine, Output, SequenceInput
from edgespec_engines.loading import load, prepare
from edgespec_engines.models.catalog import Dtype
from edgespec_engines.profiling import time_pass
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_lab.bench.summary import interval
from edgespec_lab.random_model import LLAMA_8B, write_random_model
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.errors import EdgespecError
from edgespec_protocols.wire.block import Block, BlockNode
from edgespec_protocols.wire.messages import ChatMessage, Generate
from edgespec_server.request.request import Request
from edgespec_server.verify.settings import VerifierSettings
from edgespec_server.verify.verifier import Verifier

_CAPACITY = Capacity(1024, cache_tokens=4096, max_sequences=8, max_nodes=128, max_batch=512)
_CONTEXT_TOKENS = 128
_SIZES = (1, 2, 4, 8, 12, 16)
_NUM_ROUNDS = 8
_NUM_ACCEPTED = 3


def compare(engines: Mapping[str, Engine], num_rounds: int = _NUM_ROUNDS) -> Iterator[str]:
    """Yield a line for each size, from interleaved passes. The ratio is the first to the second."""
    for engine in engines.values():
        engine.forward([SequenceInput(0, range(_CONTEXT_TOKENS))])
    for size in _SIZES:
        rounds = [
            [time_pass(engine, size, _CONTEXT_TOKENS) for engine in engines.values()]
            for _ in range(num_rounds)
        ]
        medians = map(statistics.median, zip(*rounds, strict=True))
        times = ", ".join(
            f"{name} {1000 * seconds:.1f} ms"
            for name, seconds in zip(engines, medians, strict=True)
        )
        ratios = [ours / theirs for ours, theirs in rounds]
        low, high = interval(ratios, statistics.median)
        yield f"{size:3} tokens: {times}: {statistics.median(ratios):.2f}x ({low:.2f}-{high:.2f})"
    for engine in engines.values():
        engine.rewind(0, 0)


def overheads(engine: Engine, num_steps: int = 8) -> Iterator[str]:
    """Yield the time of a greedy step outside the engine's pass, for trees of several sizes."""
    model_s, forward = [], engine.forward

    def timed(inputs: Sequence[SequenceInput]) -> list[Output]:
        started = time.perf_counter()
        outputs = forward(inputs)
        model_s.append(time.perf_counter() - started)
        return outputs

    engine.forward = timed  # type: ignore[method-assign]
    verifier = Verifier(
        engine, _FlatCost({1: 1, _CAPACITY.max_batch: 1}), VerifierSettings(sources=())
    )
    (plain,) = _start(verifier, 1, max_tokens=(num_steps + 2) * (_NUM_ACCEPTED + 1))
    while verifier.step():
        pass
    truth = plain.tree.committed
    for num_requests, num_nodes in ((1, 8), (1, 32), (1, 64), (2, 32), (4, 32)):
        requests, times = _start(verifier, num_requests, len(truth)), []
        for _ in range(num_steps):
            for request in requests:
                request.receive(_tree(truth, len(request.tree.committed), num_nodes))
            started = time.perf_counter()
            verifier.step()
            times.append(time.perf_counter() - started - model_s[-1])
        for request in requests:
            request.cancel()
        median_ms = 1000 * statistics.median(times)
        yield f"{num_requests} x {num_nodes:2} nodes: {median_ms:.2f} ms outside the pass"


class _FlatCost(PassCost):
    """Every node looks free to the scheduler, whatever the passes take."""

    def observe(self, size: int, seconds: float) -> None:
        pass


def _start(verifier: Verifier, count: int, max_tokens: int) -> list[Request]:
    chat = (ChatMessage("user", "Tell a long story."),)
    message = Generate(0, chat, {"seed": 0, "temperature": 0, "max_tokens": max_tokens})
    forks = (verifier.calibration.fork() for _ in range(count))
    requests = [verifier.make_request(message, fork, lambda _: None) for fork in forks]
    for request in requests:
        verifier.submit(request)
    while not all(request.tree.committed for request in requests):
        verifier.step()
    return requests


def _tree(truth: list[int], position: int, num_nodes: int) -> Block:
    """A binary tree, in which the reply runs along the second children for a few tokens."""
    nodes, on_path, ahead = [], 0, iter(truth[position : position + _NUM_ACCEPTED])
    for index in range(num_nodes):
        parent, token = index // 2, 3 + index
        if parent == on_path and index % 2:
            on_path, token = index + 1, next(ahead, token)
        nodes.append(BlockNode(parent, token, 0.45))
    return Block(position, tuple(nodes))


def _on_both_engines(model: str, dtype: Dtype, threads: int) -> dict[str, Any]:
    return {
        name: load(prepare(model, dtype, engine=name), _CAPACITY, threads)
        for name in ("cpu", "llama")
    }


def _on_both_paths(folder: Path, dtype: Dtype, threads: int) -> dict[str, Any]:
    network = load_network(prepare(str(folder), dtype, engine="torch"))
    return {
        name: TorchEngine(name, network, FolderTokenizer(folder), _CAPACITY, threads, fuses=fuses)
        for name, fuses in (("fused", True), ("plain", False))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--dtype", choices=get_args(Dtype), default="bf16")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    if not args.model and not torch.cuda.is_available():
        parser.exit(1, "torch sees no CUDA card. Give a MODEL to measure on the CPU.\n")
    try:
        _measure(args)
    except EdgespecError as error:
        parser.exit(1, f"{error}\n")


def _measure(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if args.model:
            engines = _on_both_engines(args.model, args.dtype, args.threads)
        else:
            write_random_model(Path(folder), LLAMA_8B, "cuda")
            engines = _on_both_paths(Path(folder), args.dtype, args.threads)
        for line in chain(compare(engines), overheads(next(iter(engines.values())))):
            print(line, flush=True)


if __name__ == "__main__":
    main()
