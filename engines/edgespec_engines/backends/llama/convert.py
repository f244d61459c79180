"""Llama-architecture safetensors to GGUF, a slice at a time, without torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Quant
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from edgespec_engines.backends.llama import SAMPLING_KEYS, UnconvertibleError
from edgespec_engines.backends.llama.convert_vocabulary import add_vocabulary
from edgespec_engines.models.catalog import Dtype
from edgespec_engines.models.config import architecture
from edgespec_engines.models.config.rope import frequencies, read_rope
from edgespec_engines.models.files import Progress
from edgespec_engines.models.folder import read_json, read_sampling
from edgespec_protocols.errors import ModelError

_FORMATS: dict[Dtype, tuple[Quant, gguf.LlamaFileType]] = {
    "f32": (Quant.F32, gguf.LlamaFileType.ALL_F32),
    "bf16": (Quant.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8": (Quant.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "q4": (Quant.Q4_0, gguf.LlamaFileType.MOSTLY_Q4_0),
}
_SOURCE_QUANTS = {"F32": Quant.F32, "F16": Quant.F16, "BF16": Quant.BF16}
_SLICE_ROWS = 1024  # bounds the float32 copies, and so the memory that a conversion takes


@dataclass(frozen=True, slots=True)
class _Tensor:
    """A tensor to write, and where it comes from."""

    name: str
    source: LocalTensor
    quant: Quant
    num_rotary_heads: int
    """For q and k, whose rows llama.cpp wants in another order. Otherwise 0."""


def convert(folder: Path, path: Path, name: str, dtype: Dtype, progress: Progress) -> None:
    """Write the model in `folder` to `path`, or raise `ModelError` if it is not one we cover."""
    writer = gguf.GGUFWriter(path, "llama")
    try:
        config = read_json(folder / "config.json")
        writer.add_name(name)
        writer.add_file_type(_FORMATS[dtype][1])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        rope_factors = _add_architecture(writer, config)
        add_vocabulary(writer, folder, config)
        for option, value in read_sampling(folder).items():
            writer.add_key_value(SAMPLING_KEYS[option], value, gguf.GGUFValueType.get_type(value))
        tensors = _plan(folder, config, dtype)
        total_bytes = sum(tensor.source.data_range.size for tensor in tensors)
        label = f"Converting {name} to {dtype}"
        _write(writer, tensors, rope_factors, lambda done: progress(label, done, total_bytes))
    except NotImplementedError as error:
        raise UnconvertibleError(
            f"Cannot convert {name}: {error}. Use a GGUF file of it, or another engine."
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(
            f"The files in {folder} are damaged or incomplete ({error!r}). Download them again."
        ) from None
    finally:
        writer.close()


def dtype_of(path: Path) -> Dtype | None:
    """Return the precision of a GGUF file, if it is one that we have a name for."""
    try:
        field = gguf.GGUFReader(path).get_field(gguf.Keys.General.FILE_TYPE)
    except (OSError, ValueError, LookupError):
        raise ModelError(f"{path} is not a readable GGUF file. Download it again.") from None
    return next(
        (d for d, (_, kind) in _FORMATS.items() if field and field.contents() == kind), None
    )


def _add_architecture(
    writer: gguf.GGUFWriter, config: architecture.Config
) -> NDArray[np.float32] | None:
    """Write the model's shape. Returns the divisors of its RoPE frequencies, if it has any."""
    head_dim, rope = architecture.head_size(config), read_rope(config)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(architecture.num_kv_heads(config))
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "default":
        return None
    plain, scaled = (frequencies(one, head_dim) for one in (rope | {"rope_type": "default"}, rope))
    return np.asarray(plain.angles / scaled.angles, np.float32)


def _plan(folder: Path, config: architecture.Config, dtype: Dtype) -> list[_Tensor]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotary_heads = {
        "q_proj": config["num_attention_heads"],
        "k_proj": architecture.num_kv_heads(config),
    }
    tensors = []
    for file in sorted(folder.glob("model*.safetensors")):
        for source_name, source in SafetensorsLocal(file).tensors.items():
            layer, _, kind = source_name.rpartition(".")
            if kind == "inv_freq" or (kind == "bias" and not architecture.has_bias(config, layer)):
                continue
            name = names.get_name(source_name, try_suffixes=(".weight", ".bias"))
            if name is None or source.dtype not in _SOURCE_QUANTS:
                raise NotImplementedError(f"it has a tensor {source_name} in {source.dtype}")
            heads = rotary_heads.get(source_name.split(".")[-2], 0)
            tensors.append(_Tensor(name, source, _choose_quant(name, source.shape, dtype), heads))
    has_output_layer = any(tensor.name == "output.weight" for tensor in tensors)
    if not (has_output_layer or config.get("tie_word_embeddings")):
        raise KeyError("lm_head.weight")  # llama.cpp would use the embeddings in its place
    return tensors


def _choose_quant(name: str, shape: tuple[int, ...], dtype: Dtype) -> Quant:
    quant = _FORMATS[dtype][0]
    if len(shape) == 1 or shape[-1] % gguf.GGML_QUANT_SIZES[quant][0]:
        return Quant.F32
    # Four bits cost the most quality in the layers that face the vocabulary.
    faces_vocabulary = name in ("token_embd.weight", "output.weight")
    return Quant.Q8_0 if quant is Quant.Q4_0 and faces_vocabulary else quant


def _write(
    writer: gguf.GGUFWriter,
    tensors: list[_Tensor],
    rope_factors: NDArray[np.float32] | None,
    report: Callable[[int], None],
) -> None:
    for tensor in tensors:
        shape = gguf.quant_shape_to_byte_shape(tensor.source.shape, tensor.quant)
        writer.add_tensor_info(tensor.name, shape, np.dtype("u1"), math.prod(shape), tensor.quant)
    if rope_factors is not None:
        writer.add_tensor("rope_freqs.weight", rope_factors)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    done_bytes = 0
    for tensor in tensors:
        writer.write_tensor_data(_encode(tensor))
        done_bytes += tensor.source.data_range.size
        report(done_bytes)
    if rope_factors is not None:
        writer.write_tensor_data(rope_factors)


def _encode(tensor: _Tensor) -> NDArray[np.uint8]:
    """Return the tensor's bytes as llama.cpp wants them, one row of the weights per row."""
    rows = tensor.source.mmap_bytes().reshape(tensor.source.shape[0], -1)
    if tensor.num_rotary_heads:
        # transformers rotates the two halves of a head together; llama.cpp rotates neighbours.
        halves = rows.reshape(tensor.num_rotary_heads, 2, -1, rows.shape[1])
        rows = halves.swapaxes(1, 2).reshape(rows.shape)
    source_quant = _SOURCE_QUANTS[tensor.source.dtype]
    if source_quant is tensor.quant:
        return rows
    slices = (np.asarray(rows[i : i + _SLICE_ROWS]) for i in range(0, len(rows), _SLICE_ROWS))
    floats = (gguf.dequantize(piece, source_quant) for piece in slices)
    return np.concatenate([gguf.quantize(piece, tensor.quant).view(np.uint8) for piece in floats])
