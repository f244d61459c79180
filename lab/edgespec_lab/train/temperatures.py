"""Fitting the temperatures of a DSpark head's confidences, on held-out answers."""

import torch
from torch import Tensor

from edgespec_lab.train.answers import Answers
from edgespec_lab.train.dspark import DSparkTrainee

_MAX_ANSWERS = 200
_ANCHORS_AT_ONCE = 64
_TEMPERATURES = torch.logspace(-0.7, 0.7, 57)
_NUM_BINS = 15


@torch.no_grad()
def fit_temperatures(trainee: DSparkTrainee, answers: Answers) -> list[float]:
    rows = []
    for index in range(min(len(answers), _MAX_ANSWERS)):
        answer = answers.read(index, trainee.device)
        anchors = torch.arange(len(answer.top_tokens), device=trainee.device)
        for some in torch.split(anchors, _ANCHORS_AT_ONCE):
            blocks = trainee.run(answer, some)
            hits = blocks.logits.argmax(-1) == trainee.columns[answer.top_tokens[blocks.places, 0]]
            rows.append(torch.stack((blocks.confidence_logits, hits, blocks.is_inside)).cpu())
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


def _calibration_error(chances: Tensor, outcomes: Tensor) -> Tensor:
    bins = (chances * _NUM_BINS).long().clamp(max=_NUM_BINS - 1)
    return torch.zeros(_NUM_BINS).index_add(0, bins, chances - outcomes).abs().sum()
