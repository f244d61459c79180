"""What a tree costs a model with recurrent layers or experts, against one with attention alone.

    python -m benchmarks.hybrid [--engine cpu|torch|mlx] [--dtype D]
    python -m benchmarks.hybrid --gpu

The weights are random, in the shapes of released models. A step with a tree has 8 nodes, of which 2
are accepted, so it includes their replay. All steps of a comparison are interleaved.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from edgespec_engines.backends.torch.engine import TorchEngine
from edgespec_engines.interface import Capacity, SequenceInput
from edgespec_engines.loading import load, prepare
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_lab.bench.summary import interval
from edgespec_lab.random_model import make_random_network, write_random_model
from edgespec_protocols.draft.tree import DraftTree

CAPACITY = Capacity(2048, 8192, max_sequences=4, max_nodes=16, max_batch=16)
CONTEXT_TOKENS = 128
NUM_NODES = 8
NUM_ROUNDS = 30


def shape(family, width, inner, layers, heads, kv_heads, head_size, **more):
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    )
    sizes = dict(zip(names.split(), (width, inner, layers, heads, kv_heads), strict=True))
    return {"model_type": family, "vocab_size": 248320, "head_dim": head_size, **sizes, **more}


TIED = {"tie_word_embeddings": True}
# The first of each has attention alone, and as many weights as the second.
SMALL = {
    "attention, 0.8B": shape("qwen3", 1024, 3584, 24, 32, 4, 128, **TIED),
    "Qwen3.5-0.8B": shape(
        "qwen3_5_text", 1024, 3584, 24, 8, 2, 256, linear_num_value_heads=16, **TIED
    ),
}
LARGE = {
    "attention, 9B": shape("qwen3", 4096, 12288, 36, 32, 8, 128),
    "Qwen3.5-9B": shape("qwen3_5_text", 4096, 12288, 32, 16, 4, 256),
    "Qwen3.5-35B-A3B, 16 of its 40 layers": shape("qwen3_5_moe_text", 2048, 512, 16, 16, 2, 256),
}


def time_step(engine, sequence, num_nodes, length):
    """Returns the seconds, and the trunk's new length."""
    tree = DraftTree()
    nodes = [tree.root]
    for index in range(num_nodes):
        nodes.append(tree.add(nodes[index // 2], token=length + index, chance=1))
    accepted = nodes[4].path() if num_nodes else []
    length += 1 + len(accepted)
    started = time.perf_counter()
    engine.forward([SequenceInput(sequence, [length], nodes[1:])])
    engine.keep(sequence, accepted)
    engine.rewind(sequence, length)
    return time.perf_counter() - started, length


def compare(engines):
    cases = [(name, size) for name in engines for size in (0, NUM_NODES)]
    lengths, seconds = dict.fromkeys(cases, CONTEXT_TOKENS), {case: [] for case in cases}
    for name, size in cases:
        for start in range(0, CONTEXT_TOKENS, CAPACITY.max_batch):
            tokens = range(start, start + CAPACITY.max_batch)
            engines[name].forward([SequenceInput(size, tokens, needs_logits=False)])
    for _ in range(NUM_ROUNDS):
        for case in cases:
            name, size = case
            taken, lengths[case] = time_step(engines[name], size, size, lengths[case])
            seconds[case].append(taken)

    def slowdowns(name):
        return [a / b for a, b in zip(seconds[name, NUM_NODES], seconds[name, 0], strict=True)]

    for name in engines:
        plain, tree = (1000 * statistics.median(seconds[name, size]) for size in (0, NUM_NODES))
        ratios = [a / b for a, b in zip(slowdowns(name), slowdowns(cases[0][0]), strict=True)]
        low, high = interval(ratios, statistics.median)
        print(
            f"{name}: {plain:.1f} ms, and {tree:.1f} ms with a tree. That slowdown is "
            f"{statistics.median(ratios):.2f}x the first's ({low:.2f}-{high:.2f})",
            flush=True,
        )


def on_gpu(root):
    engines = {}
    for number, (name, settings) in enumerate(LARGE.items()):
        network = make_random_network(folder := root / str(number), settings, "cuda")
        for path, fuses in (("fused", True), ("plain", False)):
            tokenizer = FolderTokenizer(folder)
            engines[f"{name}, {path}"] = TorchEngine(name, network, tokenizer, CAPACITY, 1, fuses)
    return engines


def on_cpu(root, engine, dtype):
    for name, settings in SMALL.items():
        write_random_model(root / name, settings, "cpu")
    return {
        name: load(prepare(str(root / name), dtype, engine=engine), CAPACITY, 1) for name in SMALL
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=("cpu", "torch", "mlx"), default="cpu")
    parser.add_argument("--dtype", choices=("f32", "bf16", "q8"), default="q8")
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        compare(on_gpu(Path(root)) if args.gpu else on_cpu(Path(root), args.engine, args.dtype))


if __name__ == "__main__":
    main()
