"""From a MODEL (a hub id, a folder or a GGUF file) to files on this machine."""

import errno
import os
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import platformdirs

from edgespec_engines.catalog import Dtype, EngineName
from edgespec_protocols.errors import ModelError

Progress = Callable[[str, int, int], None]
"""Called with what is being done, how many bytes of it are done, and how many there are."""

_WANTED = ("config.json", "generation_config.json", "tokenizer*.json", "chat_template.jinja")
_WEIGHTS = "model*.safetensors*"
_REQUIRED = ("tokenizer.json", "tokenizer_config.json")


@dataclass(frozen=True, slots=True)
class Model:
    """A model that is on this machine, in the form that its engine loads."""

    engine: EngineName
    path: Path
    name: str
    dtype: Dtype | None = None
    """None for a GGUF file of the user's, which has its own."""
    fingerprint: str = ""


def no_progress(_label: str, _done: int, _total: int) -> None:
    """The `Progress` that shows nothing."""


def cache_folder() -> Path:
    """Return where we keep what can be made again."""
    return Path(os.environ.get("EDGESPEC_CACHE_DIR") or platformdirs.user_cache_dir("edgespec"))


def locate(model: str, progress: Progress) -> Path:
    """Return the model's file or folder, downloading it if need be. May raise `ModelError`."""
    path = Path(os.path.expanduser(model))
    if model and os.path.exists(path):
        return path
    if model.endswith(".gguf") or model.startswith((".", "~", "/")) or model.count("/") > 1:
        raise ModelError(f"There is no file or folder {model!r}. Check the path.")
    return _find_cached(model) or _download(model, progress)


def _find_cached(repo: str) -> Path | None:
    """Return a finished download, so that a start needs no network."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repo, "config.json")
    except ValueError:  # not a valid id, which the download will report
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if _is_complete(folder) else None


def _is_complete(folder: Path) -> bool:
    # Our downloads fetch the weights last. Other tools may have left any subset of the files.
    shards = list(folder.glob("model*.safetensors"))
    if not shards or not all((folder / name).exists() for name in _REQUIRED):
        return False
    _, sharded, total = shards[0].stem.rpartition("-of-")
    return not sharded or (total.isdigit() and len(shards) == int(total))


def _download(repo: str, progress: Progress) -> Path:
    from huggingface_hub import errors, hf_hub_download, list_repo_files

    try:
        available = list_repo_files(repo)
        names = [name for pattern in _WANTED for name in available if fnmatch(name, pattern)]
        weights = [name for name in available if fnmatch(name, _WEIGHTS) and "/" not in name]
        if weights and "config.json" in names:
            for name in names + weights:
                bar = _reporting_bar(f"Downloading {repo} {name}", progress)
                path = hf_hub_download(repo, name, tqdm_class=bar)
            return Path(path).parent
    except errors.GatedRepoError:
        raise ModelError(
            f"The model {repo!r} is gated. Accept its terms on huggingface.co, "
            "then run `hf auth login`."
        ) from None
    except (errors.HFValidationError, errors.HfHubHTTPError) as error:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 404
        if status not in (401, 403, 404):
            raise ModelError(f"The hub answered {status} for {repo!r}. Try again later.") from None
        raise ModelError(
            f"The model {repo!r} is neither a local path nor available on the Hugging Face hub. "
            "Check its spelling (owner/name), or run `hf auth login` if it is private."
        ) from None
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library
        is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
        remedy = "Free some disk space" if is_full else "Check the network, or give a local path"
        raise ModelError(f"Could not download {repo!r}: {error}. {remedy}.") from None
    raise ModelError(
        f"The hub model {repo!r} has no safetensors weights. If it has GGUF files, "
        "download one and give its path."
    )


def _reporting_bar(label: str, progress: Progress) -> Any:
    """The hub client reports through a tqdm class, so give it one that draws nothing."""
    from tqdm import tqdm

    class ReportingBar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.total:
                progress(label, int(self.n), int(self.total))

    return ReportingBar
