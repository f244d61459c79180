"""The DSpark head beside a running target.

What it reads of each token is keys and values too. They lie in a further stage of the target's own
sequences, so they are kept, cut and forked with them.
"""

import numpy as np
import torch
from torch import Tensor

from edgespec_engines.backends.torch.dspark.model import DSpark
from edgespec_engines.backends.torch.network import Network
from edgespec_engines.backends.torch.survey import TensorStage
from edgespec_engines.kv.layout import Layout
from edgespec_engines.kv.sequence import KVSequence
from edgespec_protocols.sampling.sampler import Logits


class HeadOutput:
    """What one run of the head gives: guesses for each of the `depth` tokens after its anchor."""

    def __init__(self, model: DSpark, hidden: Tensor, logits: Tensor) -> None:
        self._model, self._hidden, self._logits = model, hidden, logits
        self.depth = len(hidden)

    @torch.inference_mode()
    def guess(self, index: int, previous: int) -> tuple[Logits, float | None]:
        """Return a token's log-probabilities given the one before, and the head's confidence."""
        model, config, hidden = self._model, self._model.config, self._hidden[index]
        token = torch.tensor(previous, device=hidden.device)
        logits, confidence_logits = model.refine(self._logits[index], hidden, token)
        scores = logits.float().log_softmax(-1).cpu().numpy()
        if model.draft_tokens is not None:
            scores, known = np.full(config.backbone.vocab_size, -np.inf, np.float32), scores
            scores[model.draft_tokens.cpu().numpy()] = known
        (temperature,) = config.confidence_temperatures[index : index + 1] or [1.0]
        return scores, None if confidence_logits is None else float(
            torch.sigmoid(confidence_logits / temperature)
        )


class DSparkHead:
    """Caches the target's hidden states after each pass, and drafts a block from them."""

    def __init__(self, model: DSpark, target: Network, max_rows: int) -> None:
        self._model, self._target = model, target
        self._features = target.tap(model.config.target_layer_ids, max_rows)
        shape = model.config.backbone
        self.stage = TensorStage(
            target.device,
            self._features.dtype,
            shape.num_key_value_heads,
            shape.head_dim,
            shape.num_hidden_layers,
        )

    def read(self, layout: Layout) -> None:
        """Take in the pass that the target has just run."""
        positions = torch.tensor(layout.positions, device=self.stage.device)
        context = self._model.read_context(self._features[: len(positions)], positions)
        for sequence, rows in layout.segments:
            slots = slice(sequence.num_slots - len(rows), sequence.num_slots)
            sequence.arrays[-1][:, :, :, slots] = context[:, :, :, rows.start : rows.stop]

    def run(self, sequence: KVSequence, anchor: int) -> HeadOutput:
        model, device, length = self._model, self.stage.device, sequence.trunk_length
        embedded = self._target.embed(model.block_tokens(torch.tensor([anchor], device=device))[0])
        starts = torch.tensor([length], device=device)
        (hidden,) = model(embedded[None], starts, sequence.arrays[-1][:, :, :, :length])
        head = self._target.unembed if model.draft_tokens is None else model.lm_head
        return HeadOutput(model, hidden, head(hidden))
