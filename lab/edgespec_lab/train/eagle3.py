"""Training an EAGLE-3 head, with its paper's *training-time test*.

From the second step on, the head reads its own hidden states, as it will when it drafts. Only the
tokens are the target's.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgespec_engines.heads.networks.attention import Context
from edgespec_engines.heads.networks.eagle3 import (
    LAYER_IDS_KEY,
    Eagle3,
    Eagle3Config,
    usual_layer_ids,
)
from edgespec_engines.heads.stepwise import StepwiseHead
from edgespec_lab.train.answers import Answer, Answers
from edgespec_lab.train.head_trainee import MAX_ANCHORS, HeadTrainee
from edgespec_lab.train.new_parameters import NewParameters

_STEP_DECAY = 0.8  # as in DeepSpec's configs


class Steps(NamedTuple):
    """What the head makes of some anchors, each as `[anchors, steps, ...]`."""

    logits: Tensor
    places: Tensor
    """Which token of the reply each row guesses."""
    is_inside: Tensor


def choose_layers(depth: int) -> list[int]:
    """The usual three. A very shallow target has only some of them."""
    return [min(max(number, -1), depth - 1) for number in usual_layer_ids(depth)]


class Eagle3Trainee(HeadTrainee):
    """An EAGLE-3 head in training."""

    def __init__(self, target: Any, num_steps: int, answers: Answers) -> None:
        super().__init__(target, answers)
        depth, tokens = target.config.num_hidden_layers, self.draft_tokens
        self._num_steps = num_steps
        self.settings |= {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "eagle_config": {LAYER_IDS_KEY: choose_layers(depth), "use_aux_hidden_state": True},
        }
        tables = {"d2t": tokens - torch.arange(len(tokens)), "t2d": self.columns >= 0}
        self.model = NewParameters(self.device, tables)
        self._network = Eagle3(self.model, Eagle3Config.read(self.settings, depth))
        self._share_output_layer(target)

    def forward(self, answer: Answer) -> Tensor:
        """Return the cross-entropy to the target's distribution, on from random anchors."""
        anchors = torch.randperm(max(len(answer.top_tokens) - 1, 1), device=self.device)
        logits, places, is_inside = self.run(answer, anchors[:MAX_ANCHORS])
        logprobs, _ = self._logprobs_of_best(logits, answer.top_tokens[places])
        losses = -(answer.top_probs[places] * logprobs).sum(2)
        weights = is_inside * _STEP_DECAY ** torch.arange(self._num_steps, device=self.device)
        return (losses * weights).sum() / weights.sum().clamp(min=1)  # a reply may be one token

    def run(self, answer: Answer, anchors: Tensor) -> Steps:
        """Guess on from each of these tokens of the reply, as if it were the root."""
        network, last = self._network, len(answer.top_tokens) - 1
        hidden, embedded = network.read_target(self.features(answer)), self.embed(answer.tokens)
        slots, roots = np.arange(len(hidden)), answer.prompt_length + anchors
        earlier, positions = [network.keys_values(hidden, embedded[1:], slots)], roots.cpu() - 1
        hidden, sees, normed = hidden[roots - 1], slots < positions.numpy()[:, None], []
        for number in range(self._num_steps):
            # A row sees the context before its root, and the steps that its own anchor has taken.
            sees = np.hstack((sees, np.eye(len(anchors), dtype=bool)))
            inputs = embedded[(roots + number).clamp(max=len(embedded) - 1)]
            context = Context(len(anchors), earlier, sees)
            step = network.step(hidden, inputs, positions + number, [context])
            hidden, earlier = step.hidden, [torch.cat((*earlier, step.keys_values), dim=3)]
            normed.append(step.normed)
        places = anchors[:, None] + 1 + torch.arange(self._num_steps, device=self.device)
        assert network.lm_head is not None
        logits = network.lm_head(torch.stack(normed, dim=1))
        return Steps(logits, places.clamp(max=last), places <= last)

    def as_head(self, max_sequences: int) -> StepwiseHead:
        return StepwiseHead(self._network, self._host(max_sequences), self.settings["vocab_size"])
