"""A head's config.json: a Qwen3 backbone's, with some more keys."""

from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
import transformers
from msgspec import Meta

from edgespec_engines.models.folder import read_json
from edgespec_protocols.errors import ModelError

FORMAT_VERSION = 1


class Config(msgspec.Struct, kw_only=True):
    """The shape of a DSpark head, and which of the target's layers it reads."""

    backbone: Any
    block_size: Annotated[int, Meta(ge=2, le=64)]
    target_layer_ids: Annotated[list[int], Meta(min_length=1)]
    """Whose outputs it reads. -1 is the embedding, and the last layer's is normalised."""
    mask_token_id: Annotated[int, Meta(ge=0)]
    num_target_layers: int | None = None
    markov_rank: Annotated[int, Meta(ge=0)] = 0
    markov_head_type: str = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False
    sample_from_anchor: bool = True
    """Whether the anchor's own row guesses the next token. If not, each mask guesses itself."""

    # The rest is ours.
    edgespec_format_version: int = FORMAT_VERSION
    draft_vocab_size: Annotated[int, Meta(ge=1)] | None = None
    confidence_temperatures: list[Annotated[float, Meta(gt=0)]] = []
    """From Sequential Temperature Scaling, by depth."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises `ModelError`."""
        values = read_json(folder / "config.json")
        if isinstance(nested := values.get("dflash_config"), dict):  # the original DFlash's layout
            values |= nested
            values.setdefault("sample_from_anchor", "markov_rank" in values)
        if "edgespec_format_version" not in values:  # others use this key, for other tensors
            values.pop("draft_vocab_size", None)
        if values.get("edgespec_format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ModelError(f"The DSpark head in {folder} is from a later edgespec. Upgrade it.")
        try:
            config = msgspec.convert(values | {"backbone": None}, cls)
            own = cls.__struct_fields__
            config.backbone = transformers.Qwen3Config(
                **{key: value for key, value in values.items() if key not in own}
            )
        except Exception as error:  # transformers checks a config in many ways
            raise ModelError(
                f"{folder} is not a DSpark or DFlash head: {error}. Check its config.json."
            ) from None
        if (
            values.get("model_type") != "qwen3"
            or config.markov_head_type != "vanilla"
            or set(config.backbone.layer_types) != {"full_attention"}
        ):
            raise ModelError(
                f"The head in {folder} is of a kind that edgespec cannot run. It needs Qwen3 "
                "layers with full attention, and a vanilla Markov head or none."
            )
        return config

    def to_json(self) -> bytes:
        own = msgspec.structs.asdict(self)
        values = own.pop("backbone").to_diff_dict() | own | {"architectures": ["Qwen3DSparkModel"]}
        return msgspec.json.format(msgspec.json.encode(values)) + b"\n"
