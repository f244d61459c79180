"""What the hub client's cache has of a model, judged without the hub.

A snapshot is the folder of one commit. Other programs may have left any subset of its files there,
and people edit its settings in place, so a file is judged by its content where that is possible.
"""

import zipfile
from contextlib import suppress
from pathlib import Path

from edgespec_engines.models.config.head_kind import head_kind
from edgespec_engines.models.folder import read_json, read_templates
from edgespec_engines.models.pickled import PICKLED_WEIGHTS
from edgespec_protocols.errors import ModelError


def find_snapshots(repo: str, *, is_any_revision: bool) -> list[Path]:
    """Return that of the main branch, or all with the newest first."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    with suppress(OSError, ValueError):
        if is_any_revision:
            return sorted((folder / "snapshots").iterdir(), key=lambda one: -one.stat().st_mtime)
        return [*(folder / "snapshots").glob((folder / "refs" / "main").read_text().strip())]
    return []


def is_whole(path: Path, listed_size: int | None = None) -> bool:
    """Return whether a file is there and not cut short. `listed_size` is what the hub has."""
    with suppress(OSError, ValueError, LookupError):
        if path.suffix == ".safetensors":
            return path.stat().st_size >= _declared_size(path)
        if path.name == PICKLED_WEIGHTS:  # a zip archive's table of contents is at its end
            return zipfile.is_zipfile(path)
        if path.suffix in (".json", ".jinja") and path.read_bytes().rstrip().endswith(b"}"):
            return True
        return path.suffix != ".json" and path.stat().st_size == listed_size
    return False


def is_usable(snapshot: Path) -> bool:
    """Return whether it has the files that no model can load without."""
    with suppress(OSError, ModelError):
        shards, needed = [*snapshot.glob("model*.safetensors")], ["config.json"]
        if not shards:
            return is_head(snapshot) and is_whole(snapshot / PICKLED_WEIGHTS)
        if not is_head(snapshot):
            needed += ["tokenizer.json", "tokenizer_config.json"]
        _, sharded, total = shards[0].stem.rpartition("-of-")
        if sharded:
            needed.append("model.safetensors.index.json")
        has_all_shards = not sharded or (total.isdigit() and len(shards) == int(total))
        return has_all_shards and all(map(is_whole, [*shards, *map(snapshot.joinpath, needed)]))
    return False


def lacks_nothing(snapshot: Path) -> bool:
    """Return whether it also has what most models have, so that there is no need to ask the hub."""
    with suppress(OSError, ValueError, ModelError):
        extras = [snapshot / "generation_config.json", *snapshot.glob("*.jinja")]
        return is_usable(snapshot) and all(map(is_whole, extras)) and bool(read_templates(snapshot))
    return False


def is_head(snapshot: Path) -> bool:
    """A draft head uses its target's tokenizer."""
    return head_kind(read_json(snapshot / "config.json")) is not None


def _declared_size(path: Path) -> int:
    from gguf.utility import SafetensorsLocal

    ranges = [tensor.data_range for tensor in SafetensorsLocal(path).tensors.values()]
    return max(one.offset + one.size for one in ranges)
