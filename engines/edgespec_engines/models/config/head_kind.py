"""Telling a draft head's config.json from that of a language model."""

from typing import Literal

from edgespec_engines.models.config.architecture import Config

HeadKind = Literal["dspark", "eagle3"]
"""Of a head with a folder of its own. DFlash is DSpark without its Markov and confidence heads."""


def head_kind(config: Config) -> HeadKind | None:
    """The first EAGLE-3 heads call themselves Llama models, so keys count as well as names."""
    names = str(config.get("architectures")).lower()
    if "eagle3" in names:
        return "eagle3"
    has_block = "dflash_config" in config or {"block_size", "target_layer_ids"} <= config.keys()
    if has_block or "dspark" in names or "dflash" in names:
        return "dspark"
    return "eagle3" if "draft_vocab_size" in config else None
