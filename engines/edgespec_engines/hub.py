"""Models on the Hugging Face hub: `owner/name` for safetensors, and `owner/name:quant` for GGUF.

Only weights and settings are fetched, never code.
"""

import re
import threading
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from edgespec_engines.catalog import TORCH_FAMILIES
from edgespec_engines.files import SPLIT_SUFFIX, Progress, parts_of
from edgespec_engines.folder import read_json
from edgespec_protocols.errors import ModelError

_WANTED = ("config.json", "generation_config.json", "tokenizer*.json", "*chat_template*.jinja")
_WEIGHTS = "model*.safetensors*"
_REQUIRED = ("tokenizer.json", "tokenizer_config.json")


def find_cached(model: str) -> Path | None:
    """Return a finished download, so that a start needs no network."""
    from huggingface_hub import constants, try_to_load_from_cache

    repo, _, quant = model.partition(":")
    if quant:
        snapshots = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
        for snapshot in sorted(snapshots.glob("*"), key=lambda path: -path.stat().st_mtime):
            firsts = _first_parts([path.as_posix() for path in snapshot.rglob("*.gguf")], quant)
            parts = parts_of(Path(firsts[0])) if len({*map(_stem, firsts)}) == 1 else []
            if parts and all(part.exists() for part in parts):
                return parts[0]
        return None
    try:
        config = try_to_load_from_cache(repo, "config.json")
    except ValueError:  # not a valid id, which the download will report
        return None
    is_found = isinstance(config, str) and _is_complete(Path(config).parent)
    return Path(str(config)).parent if is_found else None


def download(model: str, progress: Progress) -> Path:
    """Return the model's folder or its first GGUF file, or raise `ModelError`."""
    from huggingface_hub import hf_hub_download, list_repo_files

    repo, _, quant = model.partition(":")
    try:
        available = list_repo_files(repo)
        names = _gguf_files(repo, quant, available) if quant else _folder_files(repo, available)
        paths: list[str] = []
        for name in names:
            bar = _bar(f"Downloading {repo} {name}", progress)
            paths.append(hf_hub_download(repo, name, tqdm_class=bar))
            if name == "config.json":  # before gigabytes are spent on it
                _check_family(repo, Path(paths[-1]))
    except ModelError:
        raise
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library
        raise ModelError(_explain(repo, error)) from None
    return Path(paths[0]) if quant else Path(paths[0]).parent


def _check_family(repo: str, config: Path) -> None:
    if (family := read_json(config).get("model_type")) not in TORCH_FAMILIES:
        raise ModelError(
            f"No engine runs the safetensors of {repo!r}, whose architecture is {family!r}. "
            "Use a GGUF repository of it, as OWNER/NAME:QUANT."
        )


def _is_complete(folder: Path) -> bool:
    # Our downloads fetch the weights last. Other tools may have left any subset of the files.
    shards = list(folder.glob("model*.safetensors"))
    is_dspark = "num_target_layers" in read_json(folder / "config.json")  # which has no tokenizer
    if not shards or not (is_dspark or all((folder / name).exists() for name in _REQUIRED)):
        return False
    _, sharded, total = shards[0].stem.rpartition("-of-")
    has_index = (folder / "model.safetensors.index.json").exists()
    return not sharded or (has_index and total.isdigit() and len(shards) == int(total))


def _folder_files(repo: str, available: Sequence[str]) -> list[str]:
    names = [name for pattern in _WANTED for name in available if fnmatch(name, pattern)]
    weights = [name for name in available if fnmatch(name, _WEIGHTS) and "/" not in name]
    if not weights or "config.json" not in names:
        raise ModelError(f"The hub model {repo!r} has no safetensors. {_offer(repo, available)}")
    return names + weights


def _gguf_files(repo: str, quant: str, available: Sequence[str]) -> list[str]:
    firsts = _first_parts(available, quant)
    if len({_stem(name) for name in firsts}) != 1:
        count = "several GGUF files" if firsts else "no GGUF file"
        offer = _offer(repo, available) if not firsts else f"Use {repo}:{_stem(firsts[0])}."
        raise ModelError(f"The hub model {repo!r} has {count} for {quant!r}. {offer}")
    return [part.as_posix() for part in parts_of(Path(firsts[0]))]


def _first_parts(names: Iterable[str], quant: str) -> list[str]:
    """A whole file comes before the same in parts."""
    ending = re.compile(rf"(^|[-_.]){re.escape(quant.removesuffix('.gguf'))}$", re.IGNORECASE)
    found = [name for name in _models(names) if ending.search(_stem(name))]
    return sorted((name for name in found if parts_of(Path(name))[0] == Path(name)), key=len)


def _models(names: Iterable[str]) -> list[str]:
    """Vision projectors lie beside the models, under the same endings."""
    return [name for name in names if name.endswith(".gguf") and "mmproj" not in Path(name).name]


def _stem(name: str) -> str:
    return SPLIT_SUFFIX.sub("", Path(name).name).removesuffix(".gguf")


def _offer(repo: str, available: Sequence[str]) -> str:
    quants = sorted({re.split("[-.]", _stem(name))[-1] for name in _models(available)})
    if not quants:
        return "Choose another repository."
    return f"Name one of its GGUF files, as in {repo}:{quants[-1]}. It has {', '.join(quants)}."


def _explain(repo: str, error: Exception) -> str:
    from huggingface_hub import constants, errors

    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return (
            f"The model {repo!r} is gated. Accept its terms on huggingface.co, "
            "then run `hf auth login`."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"The model {repo!r} is not downloaded, and HF_HUB_OFFLINE is set. "
            "Unset it once, or give a local path."
        )
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return (
            f"The model {repo!r} is neither a local path nor available on the Hugging Face hub. "
            "Check its spelling (owner/name), or run `hf auth login` if it is private."
        )
    if status:
        return f"The hub answered {status} for {repo!r}. Try again later."
    # The native downloader reports a full disk in words only.
    if re.search("No space left|not enough space|quota exceeded", str(error), re.IGNORECASE):
        return (
            f"There is no room for {repo!r} in {constants.HF_HUB_CACHE}. "
            "Free some disk space, or set HF_HOME to a folder on another disk."
        )
    return f"Could not download {repo!r}: {error}. Check the network, or give a local path."


def _bar(label: str, progress: Progress) -> Any:
    """The hub client reports through a tqdm class, so give it one that draws nothing."""
    from tqdm import tqdm

    class ReportingBar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.total:
                progress(label, int(self.n), int(self.total))

        def update_transfer(self, *_: object, **__: object) -> None:
            """Without these two, the hub client would report through a second bar as well."""

        set_transfer_postfix_str = update_transfer

    # Its own lock would be one between processes, which fails under a full-screen program.
    ReportingBar.set_lock(threading.RLock())
    return ReportingBar
