"""Models with random weights, to time shapes whose real weights are not at hand."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from edgespec_engines.backends.torch.network import Network

Shape = dict[str, Any]

LLAMA_8B: Shape = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def write_random_model(folder: Path, shape: Shape, device: str) -> None:
    _make(shape, device).save_pretrained(folder)
    torch.cuda.empty_cache()  # or the device map would count the card as partly full
    _write_tokenizer(folder)


def make_random_network(folder: Path, shape: Shape, device: str) -> Network:
    """Return one in bf16, for which only the config and the tokenizer are written to `folder`."""
    module = _make(shape, device)
    module.config.save_pretrained(folder)
    _write_tokenizer(folder)
    return Network(module, "bf16")


def _make(shape: Shape, device: str) -> Any:
    config = AutoConfig.for_model(**shape, eos_token_id=None)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]


def _write_tokenizer(folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": "{{ messages[-1].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
