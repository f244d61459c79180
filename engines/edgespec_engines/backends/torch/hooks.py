"""Where transformers hands over to us: wherever a token reads the tokens before it.

That is attention, for which it has a registry, and three functions that all its recurrent families
spell alike. Each hook gets the pass as the keyword `mixer`. Without one, a model is the library's.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad, softplus
from transformers.activations import ACT2FN

from edgespec_engines.states.recurrence import Convolution, Recurrence, Scan

ATTENTION = "edgespec"
SURVEYED_ATTENTION = "edgespec_survey"
"""The same, but its hook is told each layer's mask. Building those would slow every pass."""


class Mask(NamedTuple):
    """What a model asks for as a layer's mask."""

    window: int | None


class Scoring(NamedTuple):
    """How an attention layer weighs its keys."""

    scaling: float
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each head, the score of a further key that has no value."""


class Mixer(Protocol):
    """Serves the hooks of one pass, in the order of the model's layers."""

    def attend(self, heads: list[Tensor], scoring: Scoring, given: dict[str, object]) -> Tensor:
        """From queries, keys and values `[heads, rows, dim]` to `[rows, heads, dim]`.

        `given` is whatever else the layer has passed, the mask included.
        """

    def recur(self, kind: Recurrence, inputs: Tensor, weights: Tensor | None) -> Tensor:
        """From `[rows, inputs]` to `[rows, outputs]`. A convolution has `[channels, length]`."""


def register_attention() -> str:
    """Return the name under which transformers hands attention over to a `Mixer`."""
    for name in (ATTENTION, SURVEYED_ATTENTION):
        transformers.AttentionInterface.register(name, _attend)
    transformers.AttentionMaskInterface.register(SURVEYED_ATTENTION, _describe_mask)
    return ATTENTION


def install(model: Any) -> None:
    """Make a model's layers call a `Mixer`, in each pass that is given one."""
    register_attention()
    family = sys.modules[type(model).__module__]
    for name, hook in RECURRENCES.items():
        if (own := getattr(family, name, None)) and not hasattr(own, "is_hooked"):
            setattr(family, name, _divert(own, hook))


def _divert(own: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own)
    def diverted(*args: Any, **kwargs: Any) -> Any:
        return (hook if "mixer" in kwargs else own)(*args, **kwargs)

    vars(diverted)["is_hooked"] = True
    return diverted


def _describe_mask(local_size: int | None = None, **_: object) -> Mask:
    return Mask(local_size)


def _attend(
    _module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    mixer: Mixer,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **given: object,
) -> tuple[Tensor, None]:
    size = value.shape[3]
    if size < key.shape[3]:  # as in DeepSeek's attention; the cache has one width for both
        value = pad(value, (0, key.shape[3] - size))
    scoring = Scoring(scaling or key.shape[3] ** -0.5, softcap, s_aux)
    output = mixer.attend([query[0], key[0], value[0]], scoring, given | {"mask": attention_mask})
    return output[None, :, :, :size], None


def _convolve(
    convolution: Any, inputs: Tensor, *_: object, mixer: Mixer, activation: str = "", **__: object
) -> Tensor:
    """Takes and returns `[1, channels, rows]`."""
    weights = convolution.weight[:, 0]
    output = mixer.recur(Convolution(*weights.shape), inputs[0].T.contiguous().float(), weights)
    if convolution.bias is not None:
        output = output + convolution.bias
    return (ACT2FN[activation](output) if activation else output).to(inputs.dtype).T[None]


def _scan_deltas(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    mixer: Mixer,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, None]:
    """Gated DeltaNet. Takes `[1, rows, heads, size]`, and one decay and rate for each head."""
    normalises = use_qk_l2norm_in_kernel
    kind = Scan(key.shape[2], key.shape[3], value.shape[2], value.shape[3], True, normalises)
    output = mixer.recur(kind, _end_to_end(query, key, value, g, beta), None)
    return output.to(value.dtype).view(value.shape), None


def _scan_mamba(
    layer: Any,
    value: Tensor,
    key: Tensor,
    query: Tensor,
    step: Tensor,
    *_: object,
    mixer: Mixer,
    **__: object,
) -> Tensor:
    """Mamba-2, which calls these x, B, C and dt. Takes and returns `[1, rows, all heads]`."""
    kind = Scan(layer.n_groups, layer.ssm_state_size, layer.num_heads, layer.head_dim, False)
    rate = softplus(step + layer.dt_bias).clamp(*layer.time_step_limit).float()
    log_decay = -layer.A_log.float().exp() * rate
    output = mixer.recur(kind, _end_to_end(query, key, value, log_decay, rate), None)
    skipped: Tensor = value.reshape(1, len(output), layer.num_heads, -1) * layer.D.float()[:, None]
    return output + skipped.flatten(2)


def _end_to_end(*parts: Tensor) -> Tensor:
    return torch.cat([part[0].flatten(1) for part in parts], dim=1).float()


RECURRENCES: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolve,
    "torch_chunk_gated_delta_rule": _scan_deltas,
    "mamba2_scan_forward": _scan_mamba,
}
