"""Training a DSpark head."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from edgespec_engines.heads.blockwise import BlockHead
from edgespec_engines.heads.networks.attention import Context
from edgespec_engines.heads.networks.dspark import DSpark, DSparkConfig
from edgespec_lab.train.answers import Answer, Answers
from edgespec_lab.train.head_trainee import MAX_ANCHORS, HeadTrainee
from edgespec_lab.train.new_parameters import NewParameters

_CROSS_ENTROPY_WEIGHT, _L1_WEIGHT, _CONFIDENCE_WEIGHT = 0.1, 0.9, 1.0
_DECAY_POSITIONS = 4


class Design(NamedTuple):
    """The size of the head to train."""

    layers: int
    block_size: int
    markov_rank: int


class Blocks(NamedTuple):
    """What the head makes of some anchors, each as `[anchors, block_size, ...]`."""

    logits: Tensor
    confidence_logits: Tensor
    places: Tensor
    """Which token of the reply each row guesses."""
    is_inside: Tensor


def choose_layers(depth: int) -> list[int]:
    """A third and two thirds of the way up, and the end, which knows the next token best."""
    return sorted({depth // 3, 2 * depth // 3, depth - 1})


class DSparkTrainee(HeadTrainee):
    """A DSpark head in training."""

    def __init__(self, target: Any, design: Design, answers: Answers) -> None:
        super().__init__(target, answers)
        depth = target.config.num_hidden_layers
        self.settings |= {
            "architectures": ["Qwen3DSparkModel"],
            "model_type": "qwen3",
            "num_hidden_layers": design.layers,
            "block_size": design.block_size,
            "target_layer_ids": choose_layers(depth),
            "mask_token_id": _find_rarest_token(answers, target.config.vocab_size),
            "markov_rank": design.markov_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": design.markov_rank > 0,
        }
        self.model = NewParameters(self.device, {"draft_tokens": self.draft_tokens})
        self._network = DSpark(self.model, DSparkConfig.read(self.settings, depth))
        self._share_output_layer(target)
        if design.markov_rank:
            nn.init.zeros_(self.model.get_parameter("markov_head.markov_w2.weight"))

    def forward(self, answer: Answer) -> Tensor:
        """Return the loss of some blocks, at random anchors."""
        anchors = torch.randperm(len(answer.top_tokens), device=self.device)
        logits, confidence_logits, places, is_inside = self.run(answer, anchors[:MAX_ANCHORS])
        logprobs, is_known = self._logprobs_of_best(logits, answer.top_tokens[places])
        # One minus the total variation, as far as the target's likeliest tokens go.
        shared = torch.minimum(logprobs.exp() * is_known, answer.top_probs[places]).sum(2)
        losses = (
            _CROSS_ENTROPY_WEIGHT * -logprobs[..., 0]
            + _L1_WEIGHT * 2 * (1 - shared)
            + _CONFIDENCE_WEIGHT
            * binary_cross_entropy_with_logits(
                confidence_logits, shared.detach().clamp(max=1), reduction="none"
            )
        )
        depths = torch.arange(losses.shape[1], device=self.device)
        weights = is_inside * torch.exp(-depths / _DECAY_POSITIONS)
        return (losses * weights).sum() / weights.sum()

    def run(self, answer: Answer, firsts: Tensor) -> Blocks:
        """Run the blocks whose first guesses are for these tokens of the reply."""
        network, tokens, length = self._network, answer.tokens, len(answer.top_tokens)
        size, slots = network.config.block_size, np.arange(len(answer.features))
        starts = (answer.prompt_length + firsts - 1).tolist()
        # A block sees the context before its anchor, and itself in both directions.
        owners = np.repeat(starts, size)[:, None]
        sees = np.hstack((slots < owners, owners == owners.T))
        context = Context(len(sees), [network.keys_values(self.features(answer), slots)], sees)
        embedded = self.embed(network.block_tokens(tokens[starts].tolist()))
        hidden = network.run(embedded, starts, [context]).flatten(0, 1)
        places = firsts[:, None] + torch.arange(size, device=self.device)
        inside = places.clamp(max=length - 1)
        previous = tokens[answer.prompt_length + inside - 1].flatten().tolist()
        assert network.lm_head is not None
        logits, confidence_logits = network.refine(network.lm_head(hidden), hidden, previous)
        assert confidence_logits is not None
        by_block = logits.unflatten(0, places.shape), confidence_logits.view_as(places)
        return Blocks(*by_block, inside, places < length)

    def calibrate(self, temperatures: list[float]) -> None:
        self.settings["confidence_temperatures"] = temperatures
        self._network.config.confidence_temperatures = temperatures

    def as_head(self, max_sequences: int) -> BlockHead:
        return BlockHead(self._network, self._host(max_sequences))


def _find_rarest_token(answers: Answers, vocab_size: int) -> int:
    """Return the last of those that the fewest answers have, to serve as the mask."""
    seen = torch.zeros(vocab_size)
    for answer in answers:
        seen[answer.tokens] += 1
    return vocab_size - 1 - int(seen.flip(0).argmin())
