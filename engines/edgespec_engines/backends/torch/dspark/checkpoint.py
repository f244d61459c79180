"""Reading a head's folder, if it was made for this target."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from edgespec_engines.backends.torch.dspark.config import Config
from edgespec_engines.backends.torch.dspark.model import DSpark
from edgespec_engines.backends.torch.network import Network
from edgespec_protocols.errors import ModelError

_NUM_COMPARED_ROWS = 512
_MIN_LIKENESS = 0.9  # which a quantised or lightly tuned target still has


def read_checkpoint(folder: Path, target: Network, dtype: torch.dtype) -> DSpark:
    """Raises `ModelError`."""
    config, tensors = Config.read(folder), dict[str, Tensor]()
    try:
        for path in folder.glob("model*.safetensors"):
            tensors |= load_file(path)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read the head in {folder}: {error}. Fetch it again.") from None
    if reason := _why_not_for(target, config) or _why_head_differs(target, tensors):
        raise ModelError(
            f"The DSpark head in {folder} is for another target: {reason}. "
            "Serve the model that it was trained for, or train one with `edgespec train dspark`."
        )
    model = DSpark(config)
    wanted = {name: one.shape for name, one in model.state_dict().items()}
    # A checkpoint may have copies of these, which would only take memory.
    for name in {"embed_tokens.weight", "lm_head.weight"} - wanted.keys():
        tensors.pop(name, None)
    if odd := wanted.items() ^ {name: one.shape for name, one in tensors.items()}.items():
        raise ModelError(
            f"The head in {folder} does not fit its config.json: {min(odd)[0]} is missing, "
            "unknown or of another shape. Use a DSpark or DFlash checkpoint."
        )
    cast = {
        name: one.to(dtype) if one.is_floating_point() else one for name, one in tensors.items()
    }
    model.load_state_dict(cast, assign=True)
    return model.eval().to(target.device)


def _why_not_for(target: Network, config: Config) -> str | None:
    actual, backbone = target.config, config.backbone
    num_layers = actual.num_hidden_layers
    for name, expected, found in (
        ("a hidden size", backbone.hidden_size, actual.hidden_size),
        ("a vocabulary", backbone.vocab_size, actual.vocab_size),
        ("a depth", config.num_target_layers or num_layers, num_layers),
    ):
        if expected != found:
            return f"it expects {name} of {expected}, and this one has {found}"
    if not all(-1 <= number < num_layers for number in config.target_layer_ids):
        return f"it reads the layers {config.target_layer_ids}, and this one has {num_layers}"
    if config.mask_token_id >= actual.vocab_size:
        return f"this one has no token {config.mask_token_id}"
    return None


@torch.inference_mode()
def _why_head_differs(target: Network, tensors: dict[str, Tensor]) -> str | None:
    """Its copy of the output layer tells a target from another of the same shape."""
    if (head := tensors.get("lm_head.weight")) is None:
        return None
    tokens = tensors.get("draft_tokens", torch.arange(len(head)))[:_NUM_COMPARED_ROWS]
    probes = torch.randn(8, head.shape[1], generator=torch.Generator().manual_seed(0))
    actual = target.unembed(probes.to(target.device, target.stages[0].dtype)).cpu()[:, tokens]
    expected = probes @ head[: len(tokens)].float().T
    likeness = torch.cosine_similarity(actual.float().flatten(), expected.flatten(), dim=0)
    return None if likeness >= _MIN_LIKENESS else "the two have different output layers"
