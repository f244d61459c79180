"""What the training of a DSpark head and of an EAGLE-3 head share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from edgespec_engines.heads.head import Head, Host
from edgespec_engines.heads.loading import FORMAT_VERSION
from edgespec_engines.models.config.architecture import Config
from edgespec_lab.train.answers import Answer, Answers
from edgespec_lab.train.fitting import training_device
from edgespec_lab.train.new_parameters import NewParameters
from edgespec_lab.train.workspace import write

MAX_ANCHORS = 32
"""The places in an answer from which one step of training guesses on."""
_MAX_SURVEYED_ANSWERS = 200
_MIN_DRAFT_MASS = 0.5  # the times that the target must be expected to have said a token


class HeadTrainee(nn.Module, ABC):
    """A head in training, between the target's frozen embedding and output layer."""

    model: NewParameters

    def __init__(self, target: Any, answers: Answers) -> None:
        """`target` is the model in transformers, of which this keeps only the two ends."""
        super().__init__()
        self.device, vocab_size = training_device(), target.config.vocab_size
        # Scoring only the tokens that the target uses makes both training and drafting cheaper.
        self.draft_tokens = tokens = _find_used_tokens(answers, vocab_size)
        places = torch.full((vocab_size,), -1).index_copy(0, tokens, torch.arange(len(tokens)))
        self.columns = places.to(self.device)
        """Where each of the target's tokens is among the head's outputs, or -1."""
        with torch.no_grad():
            embedding = target.get_input_embeddings()(torch.arange(vocab_size))
        self._embedding = embedding.to(self.device)
        self._scales = _survey_features(answers).to(self.device)
        self.settings: Config = _size_like(target.config) | {"draft_vocab_size": len(tokens)}
        """For its config.json."""
        torch.manual_seed(0)

    @abstractmethod
    def as_head(self, max_sequences: int) -> Head:
        """Return it as a verifier would run it, but to read `features`."""

    def features(self, answer: Answer) -> Tensor:
        return answer.features.float() / self._scales

    def embed(self, tokens: Sequence[int] | Tensor) -> Tensor:
        embedded: Tensor = self._embedding[tokens].float()
        return embedded

    def save(self, output: Path) -> None:
        tensors = self.model.state_dict()
        tensors["fc.weight"] = tensors["fc.weight"] / self._scales
        for name, one in tensors.items():
            tensors[name] = one.to("cpu", torch.bfloat16 if one.is_floating_point() else None)
        write(output / "model.safetensors", partial(save_file, tensors))
        text = json.dumps(self.settings, indent=2) + "\n"
        write(output / "config.json", lambda path: path.write_text(text))

    def _share_output_layer(self, target: Any) -> None:
        rows = target.get_output_embeddings().weight.detach()[self.draft_tokens]
        self.model.get_parameter("lm_head.weight").requires_grad_(False).copy_(rows)

    def _host(self, max_sequences: int) -> Host:
        lm_head = self.model.get_submodule("lm_head")
        return Host(self.model.arrays, self.embed, lm_head, max_sequences)

    def _logprobs_of_best(self, logits: Tensor, top_tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return those of the target's likeliest tokens, and which of these the head knows."""
        columns = self.columns[top_tokens]
        logprobs = logits.float().log_softmax(-1).gather(-1, columns.clamp(min=0))
        return logprobs * (columns >= 0), columns >= 0


def _size_like(target: Any) -> Config:
    """Return the settings of a layer that is as large as the target's."""
    width, num_heads = target.hidden_size, target.num_attention_heads
    return {
        "edgespec_format_version": FORMAT_VERSION,
        "num_target_layers": target.num_hidden_layers,
        "vocab_size": target.vocab_size,
        "hidden_size": width,
        "intermediate_size": getattr(target, "intermediate_size", 3 * width),
        "num_attention_heads": num_heads,
        "num_key_value_heads": getattr(target, "num_key_value_heads", num_heads),
        "head_dim": getattr(target, "head_dim", None) or width // num_heads,
        "max_position_embeddings": target.max_position_embeddings,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "tie_word_embeddings": False,
    }


def _find_used_tokens(answers: Answers, vocab_size: int) -> Tensor:
    """Return those that the target has said, or would have."""
    mass = torch.zeros(vocab_size)
    for answer in answers:
        mass.index_add_(0, answer.top_tokens.flatten(), answer.top_probs.flatten())
        mass[answer.top_tokens[:, 0]] += _MIN_DRAFT_MASS
    return (mass >= _MIN_DRAFT_MASS).nonzero()[:, 0]


def _survey_features(answers: Answers) -> Tensor:
    """Their sizes differ widely, so we train on them evened out, and fold that into `fc`."""
    sample = (answers.read(index) for index in range(min(len(answers), _MAX_SURVEYED_ANSWERS)))
    rows = torch.cat([one.features[one.prompt_length - 1 :] for one in sample])
    return rows.float().square().mean(0).sqrt().clamp(min=1e-3)
