"""A byte-level BPE tokenizer from tokenizer.json, as GGUF metadata."""

import json
from pathlib import Path
from typing import Any

import gguf

from edgespec_engines.backends.llama import END_TOKENS_KEY
from edgespec_engines.models.folder import end_tokens

_LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has its pre-tokenizers built in, by name. A wrong name would silently change prompts.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_LLAMA3_SPLIT, "ByteLevel"): "llama-bpe",
}


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    """Write the tokenizer and chat template, or raise `NotImplementedError` with the reason."""
    if not (folder / "tokenizer.json").exists():
        raise NotImplementedError("it has no tokenizer.json")
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(tokenizer))

    entries = {i: (text, gguf.TokenType.NORMAL) for text, i in tokenizer["model"]["vocab"].items()}
    for added in tokenizer.get("added_tokens", ()):
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    size = config["vocab_size"]
    table = [entries.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED)) for i in range(size)]
    writer.add_token_list([text for text, _ in table])
    writer.add_token_types([kind for _, kind in table])

    special = gguf.SpecialVocab(folder, load_merges=True, n_vocab=size)
    special.add_to_gguf(writer, quiet=True)
    ends = end_tokens(folder, config, special.special_token_ids.get("eos"))
    if ends:
        writer.add_string(END_TOKENS_KEY, " ".join(map(str, sorted(ends))))


def _pre_tokenizer(tokenizer: dict[str, Any]) -> str:
    pre = tokenizer.get("pre_tokenizer") or {}
    steps = pre.get("pretokenizers", [pre])
    shape = tuple(step.get("pattern", {}).get("Regex") or step.get("type") for step in steps)
    is_plain = not tokenizer.get("normalizer") and all(
        step.get("individual_digits", True) and not step.get("add_prefix_space") for step in steps
    )
    if tokenizer["model"].get("type") != "BPE" or not is_plain or shape not in _PRE_TOKENIZERS:
        raise NotImplementedError("its tokenizer is not of the SmolLM, Llama 3 or GPT-2 kind")
    return _PRE_TOKENIZERS[shape]
