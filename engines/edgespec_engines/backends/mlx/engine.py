"""The `Engine` on MLX."""

import gc
from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from edgespec_engines.backends.mlx.network import Network
from edgespec_engines.backends.mlx.runtime import Memory, guard_thread
from edgespec_engines.backends.mlx.scaled_rope import scale_rope
from edgespec_engines.backends.mlx.slots import Slots
from edgespec_engines.backends.mlx.weights import load_module
from edgespec_engines.interface import (
    Capacity,
    Output,
    SequenceInput,
    Tokenizer,
    split_logits,
    unshared_footprint,
)
from edgespec_engines.models.catalog import DEFAULT_CONTEXT_LENGTH
from edgespec_engines.models.config import architecture, quantisation
from edgespec_engines.models.config.architecture import Config
from edgespec_engines.models.config.families import is_tested
from edgespec_engines.models.config.traits import TRY_GGUF
from edgespec_engines.models.files import Model
from edgespec_engines.models.folder import read_config
from edgespec_engines.probe import Probe
from edgespec_engines.states.cache import StateCache
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_protocols.errors import ModelError
from edgespec_protocols.sampling.sampler import Logits
from edgespec_protocols.wire.messages import Placement


class MlxEngine(Slots):
    """An `Engine` that runs a model of mlx-lm's."""

    head_source = None
    footprint = staticmethod(unshared_footprint)

    def __init__(self, model: Model, capacity: Capacity) -> None:
        """Raises `ModelError`."""
        guard_thread()
        config, self._memory = read_config(model.path), Memory()
        self.name = model.name
        self.tokenizer: Tokenizer = FolderTokenizer(model.path)
        self.backend = f"mlx {mx.default_device()}"
        precision = model.dtype or quantisation.precision(config) or "bf16"
        self.placement = Placement("mlx", _device_name(), precision)
        try:
            self._start(model, config, capacity)
        except ModelError:
            raise
        except Exception as error:  # mlx-lm passes on whatever a bad file causes
            cause = str(error).partition("\n")[0]
            if is_tested("mlx", config):
                raise ModelError(f"Could not load {model.path}: {cause} Check its files.") from None
            raise ModelError(
                f"The mlx engine cannot run {model.name}: {cause}. {TRY_GGUF}"
            ) from None
        self._memory.sweep()  # of the weights as they were stored

    def _start(self, model: Model, config: Config, capacity: Capacity) -> None:
        module, windows = load_module(model, config), architecture.windows(config) or []
        probe = None
        if is_tested("mlx", config):
            scale_rope(module, config, windows)
        else:
            probe = Probe(self.tokenizer, partial(_run_plainly, module))
        self._network: Network | None = Network(module, windows, _embedding_scale(model, config))
        # A pass attends over idle slots too, so a cache of all spare memory would slow it.
        self.capacity = capacity.within(architecture.context_limit(config), DEFAULT_CONTEXT_LENGTH)
        super().__init__(StateCache(self._network.state_stages, self.tokenizer.end_tokens))
        if probe:
            probe.check(self)

    def forward(self, inputs: Sequence[SequenceInput]) -> list[Output]:
        assert self._network is not None, "the engine is closed"
        guard_thread()
        try:
            logits = self._network.run(self.extend(inputs))
        except RuntimeError as error:  # which is what running out of memory raises
            self._network.clear()
            self.clear()
            self._memory.sweep()
            raise ModelError(f"A pass of {self.name} failed: {error}") from None
        self._memory.count_pass(sum(seq_input.size for seq_input in inputs))
        nothing = np.empty((0, len(self.tokenizer.pieces)), np.float32)
        return split_logits(inputs, nothing if logits is None else np.array(logits))

    def close(self) -> None:
        self._network = None
        gc.collect()  # the network and its modules refer to each other
        self._memory.sweep()


def _run_plainly(module: Any, tokens: list[int]) -> Logits:
    return np.array(module(mx.array([tokens]))[0].astype(mx.float32))


def _device_name() -> str:
    is_on_gpu = mx.default_device().type == mx.gpu
    return str(mx.device_info().get("device_name", "GPU")) if is_on_gpu else Placement.CPU


def _embedding_scale(model: Model, config: Config) -> float:
    """mlx-lm rounds Gemma 3's own scale to bf16 even in float32. This undoes that."""
    if (config["model_type"], model.dtype) != ("gemma3_text", "f32"):
        return 1
    exact: float = config["hidden_size"] ** 0.5
    return exact / float(mx.array(exact, mx.bfloat16))
