"""A transformers model, with our attention and recurrences in place of its own."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor

from edgespec_engines.backends.torch import hooks
from edgespec_engines.backends.torch.experts import is_experts
from edgespec_engines.backends.torch.hooks import Mixer, Scoring
from edgespec_engines.backends.torch.survey import Layer, Survey
from edgespec_engines.models.config import architecture
from edgespec_engines.states.recurrence import Recurrence
from edgespec_protocols.errors import ModelError
from edgespec_protocols.sampling.sampler import Logits


class Pass(Protocol):
    """What a runner does at each layer that reads earlier tokens."""

    def attend(self, layer: Layer, heads: list[Tensor], scoring: Scoring) -> Tensor:
        """Cache the rows' keys and values, and attend. The shapes are those of `Mixer`."""

    def recur(
        self, layer: Layer, kind: Recurrence, inputs: Tensor, weights: Tensor | None
    ) -> Tensor:
        """Take the pass's walks through a layer."""


class _InTurn:
    """The `Mixer` of a pass. It knows each layer by its turn."""

    def __init__(self, survey: Survey, one_pass: Pass) -> None:
        self._attention_layers = iter(survey.attention_layers)
        self._recurrent_layers = iter(survey.recurrent_layers)
        self._pass = one_pass

    def attend(self, heads: list[Tensor], scoring: Scoring, _given: dict[str, object]) -> Tensor:
        return self._pass.attend(next(self._attention_layers), heads, scoring)

    def recur(self, kind: Recurrence, inputs: Tensor, weights: Tensor | None) -> Tensor:
        return self._pass.recur(next(self._recurrent_layers), kind, inputs, weights)


class Network:
    """Runs packed rows through a transformers model, as the caller's `Pass` mixes them."""

    @torch.inference_mode()
    def __init__(self, module: Any, precision: str) -> None:
        """Raises `NotImplementedError` with the reason, if the model cannot be run in this way."""
        self._module, self.config = module, module.config
        self.precision = precision
        self.context_limit = architecture.context_limit(self.config.to_dict())
        self._own_attention = self.config._attn_implementation
        hooks.install(module)
        self._survey, zero = Survey(), torch.zeros(1, dtype=torch.long, device=module.device)
        self.config._attn_implementation = hooks.SURVEYED_ATTENTION
        self._run(zero, zero, self._survey, None)
        self.config._attn_implementation = hooks.ATTENTION
        self.stages, self.state_stages = self._survey.stages, self._survey.state_stages
        if not self.stages:
            raise NotImplementedError("it has no attention layer of the usual kind")
        self.device = self.stages[0].device

    @property
    def is_on_one_device(self) -> bool:
        return {parameter.device for parameter in self._module.parameters()} == {self.device}

    def run(
        self, tokens: Tensor, positions: Tensor, one_pass: Pass, output_rows: Tensor | None
    ) -> Tensor:
        """Return the logits `[outputs, vocab]` of some rows, or of all."""
        return self._run(tokens, positions, _InTurn(self._survey, one_pass), output_rows)

    @torch.inference_mode()
    def run_plainly(self, tokens: list[int]) -> Logits:
        """Return the logits after each token, as transformers itself computes them."""
        with self._using("_attn_implementation", self._own_attention):
            ids = torch.tensor([tokens], device=self._module.device)
            logits: Tensor = self._module(input_ids=ids, use_cache=False).logits
        return logits[0].float().cpu().numpy()

    def using_experts(self, implementation: str) -> AbstractContextManager[None]:
        """Run with another of transformers' implementations, unless the experts are quantised."""
        if not self._has_plain_experts:
            return nullcontext()
        return self._using("_experts_implementation", implementation)

    def embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self._module.get_input_embeddings()(tokens)
        return embedded.to(self.device)

    def unembed(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._module.get_output_embeddings()(hidden)
        return logits.to(self.device)

    @torch.inference_mode()
    def tap(self, layer_ids: Sequence[int], max_rows: int) -> Tensor:
        """Return `[max_rows, layers * width]`, whose first rows each later pass fills.

        It stays in place, so that a recorded graph can fill it too. As in transformers' hidden
        states, -1 is the embedding, and the last layer's output is normalised.
        """
        body, width = self._module.base_model, self.config.hidden_size
        features = torch.zeros(
            max_rows, len(layer_ids), width, dtype=self.stages[0].dtype, device=self.device
        )

        def keep(index: int, _module: object, _inputs: object, output: Tensor) -> None:
            if output.dim() == 3:  # not when `embed` is called
                features[: output.shape[1], index] = output[0]

        for index, number in enumerate(layer_ids):
            if not all(hasattr(body, name) for name in ("layers", "norm", "embed_tokens")):
                raise ModelError("A draft head cannot read this model's layers. Leave it out.")
            source = [*body.layers[:-1], body.norm, body.embed_tokens][number]
            source.register_forward_hook(partial(keep, index))
        return features.flatten(1)

    @cached_property
    def _has_plain_experts(self) -> bool:
        layers = list(filter(is_experts, self._module.modules()))
        kinds = {getattr(getattr(one, "down_proj", None), "dtype", None) for one in layers}
        return kinds == {self.stages[0].dtype}

    @contextmanager
    def _using(self, setting: str, value: str) -> Iterator[None]:
        usual = getattr(self.config, setting)
        setattr(self.config, setting, value)
        try:
            yield
        finally:
            setattr(self.config, setting, usual)

    def _run(
        self, tokens: Tensor, positions: Tensor, mixer: Mixer, output_rows: Tensor | None
    ) -> Tensor:
        logits: Tensor = self._module(
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=0 if output_rows is None else output_rows,
            use_cache=False,
            mixer=mixer,
        ).logits
        return logits[0]
