"""Loading a model onto the best device there is."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import transformers

from edgespec_engines.backends.cpu.kernel import load_kernel
from edgespec_engines.backends.torch.network import Network
from edgespec_engines.backends.torch.packing import pack_weights
from edgespec_engines.backends.torch.parallel.group import least_of_ranks
from edgespec_engines.backends.torch.parallel.plan import Plan, on_own_device
from edgespec_engines.models.catalog import Dtype
from edgespec_engines.models.config import quantisation
from edgespec_engines.models.config.architecture import LANGUAGE_MODEL_PREFIXES
from edgespec_engines.models.config.families import is_tested
from edgespec_engines.models.config.traits import TRY_GGUF
from edgespec_engines.models.files import Model
from edgespec_engines.models.folder import read_config
from edgespec_protocols.errors import ModelError

logger = logging.getLogger(__name__)


def load_network(model: Model) -> Network:
    """Raises `ModelError`."""
    # Only our CPU kernel has int8, and each of several ranks has a device of its own.
    device_map = None if model.dtype == "q8" or model.num_ranks > 1 else _device_map()
    method = quantisation.method(read_config(model.path))
    precision, needs_kernel = model.dtype or method or "bf16", method in ("fp8", "mxfp4")
    if needs_kernel and torch.cuda.is_available():
        try:
            return Network(_read(model, device_map), precision)
        except (ModelError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # transformers fetches those kernels from the hub
            logger.warning("The %s weights are widened to bf16, since: %s", method, error)
    with _explaining(model):
        module = _read(model, device_map, widens=needs_kernel)
        is_on_cpu = device_map is None and module.device.type == "cpu"
        if is_on_cpu and model.dtype != "f32" and (needs_kernel or not method):
            _tune_for_cpu(module, model.dtype or "bf16")
        least_of_ranks(0)  # all wait here, since the first pass would give up on a slow reader
        return Network(module, precision)


def load_config(model: Model) -> Any:
    """Return that of the language model, even if a checkpoint has more. Raises `ModelError`."""
    with _explaining(model):
        whole = transformers.AutoConfig.from_pretrained(model.path, trust_remote_code=False)
        config = whole.get_text_config(decoder=True)
    if config is not whole:
        config.tie_word_embeddings |= getattr(whole, "tie_word_embeddings", False)
    if stored := read_config(model.path).get("quantization_config"):
        config.quantization_config = quantisation.for_language_model(stored)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # see `rope.frequencies`
        rope["short_factor"] = rope["long_factor"]
    return config


def load_module(model: Model) -> Any:
    """Return the model as transformers has it, for training. Raises `ModelError`."""
    with _explaining(model):
        return _read(model, device_map=None)


@contextmanager
def _explaining(model: Model) -> Iterator[None]:
    try:
        yield
    except (ModelError, MemoryError, torch.OutOfMemoryError):
        raise
    except NotImplementedError as error:
        raise ModelError(f"The torch engine cannot run {model.name}: {error}. {TRY_GGUF}") from None
    except Exception as error:  # transformers passes on the errors of many libraries
        cause = str(error).partition("\n")[0]
        raise ModelError(f"Could not load {model.path}: {cause} Check its files.") from None


def _device_map() -> Any:
    if torch.cuda.is_available():
        return "auto"  # accelerate spreads the layers over the cards
    return "mps" if torch.backends.mps.is_available() else None


def _read(model: Model, device_map: Any, *, widens: bool = False) -> Any:
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    stored, config = read_config(model.path), load_config(model)
    if widens:
        config.quantization_config["dequantize"] = True
    split = None
    if model.num_ranks > 1:
        has_head = not least_of_ranks(model.head is None)
        split = Plan(model.name, load_config(model)).configure(model.num_ranks, has_head=has_head)
    with on_own_device() if split else nullcontext():
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            model.path,
            config=config,
            dtype=torch.float32 if model.dtype == "f32" else torch.bfloat16,
            key_mapping=LANGUAGE_MODEL_PREFIXES if stored["wrapper"] else None,
            device_map=device_map,
            distributed_config=split,
            use_safetensors=True,
            output_loading_info=True,
        )
    module, report = loaded
    if report["missing_keys"]:  # transformers would fill them with random numbers
        missing = min(report["missing_keys"])
        remedy = "Download it again." if is_tested("torch", stored) else TRY_GGUF
        raise ModelError(f"{model.path} lacks the weights {missing}. {remedy}")
    return module


def _tune_for_cpu(module: Any, dtype: Dtype) -> None:
    kernel = None
    try:
        kernel = load_kernel()
    except ModelError as error:
        if dtype == "q8":
            raise
        logger.warning("Passes will be slow. %s", error)
    if least_of_ranks(kernel is not None) and kernel:  # or the ranks would add up unlike types
        pack_weights(module, kernel, dtype)
