"""From a head's folder to a head, if it was made for this target."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from edgespec_engines.heads.arrays import Arrays, NumpyArrays
from edgespec_engines.heads.blockwise import BlockHead
from edgespec_engines.heads.checkpoint import Checkpoint
from edgespec_engines.heads.head import Head, Host
from edgespec_engines.heads.networks.dspark import DSpark, DSparkConfig
from edgespec_engines.heads.networks.eagle3 import Eagle3, Eagle3Config
from edgespec_engines.heads.networks.mtp import MTP_FAMILIES, MTP_PREFIX, Mtp
from edgespec_engines.heads.networks.shape import TargetShape
from edgespec_engines.heads.stepwise import StepwiseHead
from edgespec_engines.models.config.architecture import Config
from edgespec_engines.models.config.head_kind import HeadKind, head_kind
from edgespec_engines.models.folder import read_config
from edgespec_engines.models.weights import Weights, as_floats
from edgespec_protocols.errors import ModelError

FORMAT_VERSION = 1
"""Of the heads that `edgespec train` writes."""

_NAMES = {"dspark": "a DSpark or DFlash head", "eagle3": "an EAGLE-3 head", None: "an MTP layer"}
# Copies of the target's two ends, which would only take memory, and the inverse of `d2t`.
_SPARE_TENSORS = {"embed_tokens.weight", "lm_head.weight", "t2d", "d2t"}
_NUM_COMPARED_ROWS = 512
_MIN_LIKENESS = 0.9  # which a quantised or lightly tuned target still has


def has_mtp_layer(folder: Path) -> bool:
    """Return whether a model's checkpoint has one of a kind that we know. Raises `ModelError`."""
    if read_config(folder).get("model_type") not in MTP_FAMILIES:
        return False
    with _explaining(folder, None):
        return any(name.startswith(MTP_PREFIX) for name in Weights(folder))


def check_head(folder: Path, target: Config) -> None:
    """Raise `ModelError` for all that can be told without reading the weights."""
    _read_network(folder, target, _open(folder, NumpyArrays()))


def load_head(folder: Path, target: Config, host: Host) -> Head:
    """`folder` is the target's own for its MTP layer. Raises `ModelError`."""
    checkpoint = _open(folder, host.arrays)
    network = _read_network(folder, target, checkpoint)
    if not isinstance(network, DSpark):
        return StepwiseHead(network, host, target["vocab_size"])
    if checkpoint.has("lm_head.weight") and not _has_targets_output(network, checkpoint, host):
        raise _for_another_target(folder, "dspark", "the two have different output layers")
    return BlockHead(network, host)


def _open(folder: Path, arrays: Arrays) -> Checkpoint:
    try:
        return Checkpoint(folder, arrays)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ModelError(f"Cannot read the head in {folder}: {error}. Fetch it again.") from None


def _read_network(folder: Path, target: Config, checkpoint: Checkpoint) -> Mtp | Eagle3 | DSpark:
    values = read_config(folder)
    kind, shape = head_kind(values), _shape_of(target)
    if values.get("edgespec_format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ModelError(f"The head in {folder} is from a later edgespec. Upgrade it.")
    network: Mtp | Eagle3 | DSpark
    with _explaining(folder, kind):
        if kind is None:
            network = Mtp(checkpoint, values)
            unknown = {name for name in checkpoint.unread if name.startswith(MTP_PREFIX)}
        else:
            config = (DSparkConfig if kind == "dspark" else Eagle3Config).read(values, shape.depth)
            if reason := _why_not_for(shape, config):
                raise _for_another_target(folder, kind, reason)
            if isinstance(config, DSparkConfig):
                network = DSpark(checkpoint, config)
            else:
                network = Eagle3(checkpoint, config)
            unknown = checkpoint.unread - _SPARE_TENSORS
        if unknown:
            raise NotImplementedError(f"it has the unknown weights {min(unknown)}")
        tokens = network.draft_tokens
        if tokens is not None and not 0 <= tokens.min() <= tokens.max() < shape.vocab_size:
            raise ValueError("it guesses tokens beyond its vocabulary")
    return network


def _shape_of(target: Config) -> TargetShape:
    try:
        return TargetShape.read(target)
    except KeyError:  # as GPT-2 has other names for all of it
        raise ModelError("A draft head cannot read this model's layers. Leave it out.") from None


@contextmanager
def _explaining(folder: Path, kind: HeadKind | None) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except NotImplementedError as error:
        raise ModelError(
            f"{folder} has {_NAMES[kind]} of a kind that edgespec cannot run: {error}. "
            "Use another head, or train one with `edgespec train`."
        ) from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ModelError(
            f"What is in {folder} is not {_NAMES[kind]}: {cause}. Check its files."
        ) from None


def _for_another_target(folder: Path, kind: HeadKind, reason: str) -> ModelError:
    return ModelError(
        f"The head in {folder} is for another target: {reason}. "
        f"Serve the model that it was trained for, or train one with `edgespec train {kind}`."
    )


def _why_not_for(target: TargetShape, config: DSparkConfig | Eagle3Config) -> str | None:
    names = "a hidden size", "a vocabulary", "a depth"
    for name, expected, found in zip(names, config.target, target, strict=True):
        if expected != found:
            return f"it expects {name} of {expected}, and this one has {found}"
    if not all(-1 <= number < target.depth for number in config.layer_ids):
        return f"it reads the layers {config.layer_ids}, and this one has {target.depth}"
    return None


def _has_targets_output(network: DSpark, checkpoint: Checkpoint, host: Host) -> bool:
    """DSpark's copy of the output layer tells a target from another of the same shape."""
    tokens, width = network.draft_tokens, network.shape.width
    tokens = np.arange(network.config.vocab_size) if tokens is None else tokens
    rows = as_floats(checkpoint.read("lm_head.weight", len(tokens), width)[:_NUM_COMPARED_ROWS])
    probes = np.random.default_rng(0).standard_normal((8, width), np.float32)
    actual = host.arrays.fetch(host.unembed(host.arrays.array(probes)))[:, tokens[: len(rows)]]
    expected = probes @ rows.T
    scale = np.linalg.norm(actual) * np.linalg.norm(expected)
    return bool((actual * expected).sum() >= _MIN_LIKENESS * scale)
