"""Training a DSpark head."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from edgespec_engines.backends.torch.dspark.config import Config
from edgespec_engines.backends.torch.dspark.model import DSpark
from edgespec_lab.train.answers import Answer, Answers
from edgespec_lab.train.workspace import write

_CROSS_ENTROPY_WEIGHT, _L1_WEIGHT, _CONFIDENCE_WEIGHT = 0.1, 0.9, 1.0
_DECAY_POSITIONS = 4
_MAX_ANCHORS = 32
_MAX_SURVEYED_ANSWERS = 200
_MIN_DRAFT_MASS = 0.5  # the times that the target must be expected to have said a token


class Design(NamedTuple):
    """The size of the head to train."""

    layers: int
    block_size: int
    markov_rank: int


class Blocks(NamedTuple):
    """What the head makes of some anchors, each as `[anchors, block_size, ...]`."""

    hidden: Tensor
    logits: Tensor
    """Before the Markov head."""
    places: Tensor
    """Which token of the reply each row guesses."""
    is_inside: Tensor
    previous: Tensor


def choose_layers(target: Any) -> list[int]:
    """A third and two thirds of the way up, and the end, which knows the next token best."""
    depth = target.num_hidden_layers
    return sorted({depth // 3, 2 * depth // 3, depth - 1})


class Trainee(nn.Module):
    """A DSpark head in training, between the target's frozen embedding and output layer."""

    embedding: Tensor
    scales: Tensor
    columns: Tensor

    def __init__(self, target: Any, design: Design, answers: Answers) -> None:
        """`target` is the model in transformers, of which this keeps only the two ends."""
        super().__init__()
        vocab_size = target.config.vocab_size
        mass, seen = _count_tokens(answers, vocab_size)
        # Scoring only the tokens that the target uses makes both training and drafting cheaper.
        tokens = (mass >= _MIN_DRAFT_MASS).nonzero()[:, 0]
        torch.manual_seed(0)
        mask_token = vocab_size - 1 - int(seen.flip(0).argmin())
        self.model = DSpark(_configure(target.config, design, len(tokens), mask_token))
        self.model.draft_tokens = tokens
        self.model.lm_head.weight.copy_(target.get_output_embeddings().weight.detach()[tokens])
        if design.markov_rank:
            nn.init.zeros_(self.model.get_parameter("markov_head.markov_w2.weight"))
        with torch.no_grad():
            embedding = target.get_input_embeddings()(torch.arange(vocab_size))
        columns = torch.full((vocab_size,), -1).index_copy(0, tokens, torch.arange(len(tokens)))
        constants = {
            "embedding": embedding,
            "columns": columns,
            "scales": _survey_features(answers),
        }
        for name, tensor in constants.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, answer: Answer) -> Tensor:
        """Return the loss of some blocks, at random anchors."""
        anchors = torch.randperm(len(answer.top_tokens), device=answer.tokens.device)
        blocks = self.run(answer, anchors[:_MAX_ANCHORS])
        logits, confidence_logits = self.model.refine(blocks.logits, blocks.hidden, blocks.previous)
        assert confidence_logits is not None
        columns = self.columns[answer.top_tokens[blocks.places]]
        logprobs = logits.float().log_softmax(-1).gather(2, columns.clamp(min=0)) * (columns >= 0)
        # One minus the total variation, as far as the target's likeliest tokens go.
        shared = torch.minimum(
            logprobs.exp() * (columns >= 0), answer.top_probs[blocks.places]
        ).sum(2)
        losses = (
            _CROSS_ENTROPY_WEIGHT * -logprobs[..., 0]
            + _L1_WEIGHT * 2 * (1 - shared)
            + _CONFIDENCE_WEIGHT
            * binary_cross_entropy_with_logits(
                confidence_logits, shared.detach().clamp(max=1), reduction="none"
            )
        )
        depths = torch.arange(losses.shape[1], device=losses.device)
        weights = blocks.is_inside * torch.exp(-depths / _DECAY_POSITIONS)
        return (losses * weights).sum() / weights.sum()

    def run(self, answer: Answer, firsts: Tensor) -> Blocks:
        """Run the blocks whose first guesses are for these tokens of the reply."""
        model, tokens, length = self.model, answer.tokens, len(answer.top_tokens)
        positions = torch.arange(len(answer.features), device=tokens.device)
        context = model.read_context(answer.features.float() / self.scales, positions)
        starts = answer.prompt_length + firsts - 1
        hidden = model(self.embedding[model.block_tokens(tokens[starts])].float(), starts, context)
        places = firsts[:, None] + torch.arange(hidden.shape[1], device=tokens.device)
        inside = places.clamp(max=length - 1)
        previous = tokens[answer.prompt_length + inside - 1]
        return Blocks(hidden, model.lm_head(hidden), inside, places < length, previous)

    def save(self, output: Path) -> None:
        tensors = self.model.state_dict()
        tensors["fc.weight"] = tensors["fc.weight"] / self.scales
        for name, one in tensors.items():
            tensors[name] = one.to("cpu", torch.bfloat16 if one.is_floating_point() else None)
        write(output / "model.safetensors", partial(save_file, tensors))
        write(output / "config.json", lambda path: path.write_bytes(self.model.config.to_json()))


def _configure(target: Any, design: Design, draft_vocab_size: int, mask_token: int) -> Config:
    width, num_heads = target.hidden_size, target.num_attention_heads
    backbone = transformers.Qwen3Config(
        vocab_size=target.vocab_size,
        hidden_size=width,
        intermediate_size=getattr(target, "intermediate_size", 3 * width),
        num_hidden_layers=design.layers,
        num_attention_heads=num_heads,
        num_key_value_heads=getattr(target, "num_key_value_heads", num_heads),
        head_dim=getattr(target, "head_dim", None) or width // num_heads,
        max_position_embeddings=target.max_position_embeddings,
    )
    return Config(
        backbone=backbone,
        block_size=design.block_size,
        target_layer_ids=choose_layers(target),
        mask_token_id=mask_token,
        num_target_layers=target.num_hidden_layers,
        markov_rank=design.markov_rank,
        enable_confidence_head=True,
        confidence_head_with_markov=design.markov_rank > 0,
        draft_vocab_size=draft_vocab_size,
    )


def _count_tokens(answers: Answers, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Return how often the target would say each token, or has, and how often it has read each."""
    mass, seen = torch.zeros(vocab_size), torch.zeros(vocab_size)
    for answer in answers:
        mass.index_add_(0, answer.top_tokens.flatten(), answer.top_probs.flatten())
        mass[answer.top_tokens[:, 0]] += _MIN_DRAFT_MASS
        seen[answer.tokens] += 1
    return mass, seen


def _survey_features(answers: Answers) -> Tensor:
    """Their sizes differ widely, so we train on them evened out, and fold that into `fc`."""
    sample = (answers.read(index) for index in range(min(len(answers), _MAX_SURVEYED_ANSWERS)))
    rows = torch.cat([one.features[one.prompt_length - 1 :] for one in sample])
    return rows.float().square().mean(0).sqrt().clamp(min=1e-3)
