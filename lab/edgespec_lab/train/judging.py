"""A DSpark head on held-out answers: its temperatures, and its tokens per pass."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from edgespec_engines.backends.torch.dspark.head import HeadOutput
from edgespec_engines.backends.torch.dspark.source import DSparkSource
from edgespec_lab.train.answers import Answer, Answers
from edgespec_lab.train.dspark import Blocks, Trainee
from edgespec_protocols.draft.source import Demand, DraftContext
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.sampling.options import Options

NUM_NODES = 8
_MAX_ANSWERS = 200
_ANCHORS_AT_ONCE = 64
_TEMPERATURES = torch.logspace(-0.7, 0.7, 57)
_NUM_BINS = 15


@torch.no_grad()
def fit_temperatures(trainee: Trainee, answers: Answers) -> list[float]:
    model, rows = trainee.model, []
    for answer, blocks in _run_all(trainee, answers):
        logits, confidence_logits = model.refine(blocks.logits, blocks.hidden, blocks.previous)
        assert confidence_logits is not None
        hits = logits.argmax(-1) == trainee.columns[answer.top_tokens[blocks.places, 0]]
        rows.append(torch.stack((confidence_logits, hits, blocks.is_inside)).cpu())
    confidence_logits, hits, is_inside = torch.cat(rows, dim=1)
    return scale_sequentially(confidence_logits, hits.cumprod(1), is_inside.bool())


def scale_sequentially(
    confidence_logits: Tensor, survived: Tensor, is_inside: Tensor
) -> list[float]:
    """Sequential Temperature Scaling: left to right, make the product of confidences come true."""
    temperatures, above = [], torch.ones(len(confidence_logits))
    for logits, outcomes, kept in zip(confidence_logits.T, survived.T, is_inside.T, strict=True):
        products = above * torch.sigmoid(logits / _TEMPERATURES[:, None])
        errors = torch.stack([_calibration_error(one[kept], outcomes[kept]) for one in products])
        best = int(errors.argmin()) if kept.any() else len(_TEMPERATURES) // 2
        temperatures.append(round(float(_TEMPERATURES[best]), 3))
        above = products[best]
    return temperatures


@torch.no_grad()
def tokens_per_pass(trainee: Trainee, answers: Answers) -> dict[str, float]:
    """Replay greedy decoding, after each reply's first token, with a tree and with a chain."""
    num_tokens, num_passes = 0, {"tree": 0, "chain": 0}
    for answer, blocks in _run_all(trainee, answers):
        reply = answer.top_tokens[:, 0].tolist()
        num_tokens += len(reply) - 1
        for shape in num_passes:
            done = 1
            while done < len(reply):
                output = HeadOutput(trainee.model, blocks.hidden[done], blocks.logits[done])
                count = _accepted_of_tree if shape == "tree" else _accepted_of_chain
                done += 1 + count(output, reply[done - 1], reply[done:])
                num_passes[shape] += 1
    return {shape: num_tokens / max(count, 1) for shape, count in num_passes.items()}


def _accepted_of_tree(output: HeadOutput, anchor: int, rest: list[int]) -> int:
    tree = DraftTree()
    tree.commit(anchor)
    source = DSparkSource(lambda *_: output)
    source.begin(
        DraftContext([], Options(seed=0, temperature=0), vocab_size=0, end_tokens=()), tree
    )
    source.propose(Demand(price=0.05))
    scored = {node for _, node in islice(tree.by_survival(), NUM_NODES)}
    return len(scored.intersection(tree.root.follow(rest)))


def _accepted_of_chain(output: HeadOutput, anchor: int, rest: list[int]) -> int:
    pairs = list(zip([anchor, *rest], rest, strict=False))[: min(output.depth, NUM_NODES)]
    misses = (
        n for n, (one, token) in enumerate(pairs) if output.guess(n, one)[0].argmax() != token
    )
    return next(misses, len(pairs))


def _run_all(trainee: Trainee, answers: Answers) -> Iterator[tuple[Answer, Blocks]]:
    device = trainee.scales.device
    for index in range(min(len(answers), _MAX_ANSWERS)):
        answer = answers.read(index, device)
        anchors = torch.split(torch.arange(len(answer.top_tokens), device=device), _ANCHORS_AT_ONCE)
        parts = [trainee.run(answer, some) for some in anchors]
        yield answer, Blocks(*map(torch.cat, zip(*parts, strict=True)))


def _calibration_error(chances: Tensor, outcomes: Tensor) -> Tensor:
    bins = (chances * _NUM_BINS).long().clamp(max=_NUM_BINS - 1)
    return torch.zeros(_NUM_BINS).index_add(0, bins, chances - outcomes).abs().sum()
