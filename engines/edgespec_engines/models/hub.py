"""Models on the Hugging Face hub: `owner/name` for safetensors, and `owner/name:quant` for GGUF.

Only weights and settings are fetched, never code.
"""

import json
import logging
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from edgespec_engines.machine.disk_cache import NOT_WRITABLE, cached_file
from edgespec_engines.models.config.architecture import Config
from edgespec_engines.models.config.traits import TRY_GGUF
from edgespec_engines.models.files import SPLIT_SUFFIX, Progress, parts_of
from edgespec_engines.models.folder import read_config, read_json
from edgespec_engines.models.names import explain_bare_name
from edgespec_engines.models.pickled import PICKLED_WEIGHTS
from edgespec_engines.models.snapshots import (
    find_snapshots,
    is_head,
    is_usable,
    is_whole,
    lacks_nothing,
)
from edgespec_protocols.errors import ModelError

logger = logging.getLogger("edgespec")

_WANTED = (
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "*chat_template*.jinja",
    "chat_template.json",
)
_WEIGHTS = "model*.safetensors*"
# Vision projectors, draft heads and calibration data lie beside a model, under the same endings.
_SIDE_FILE = re.compile(
    r"mmproj|^(mtp|dflash|eagle3|dspark)-|^imatrix|imatrix\.gguf$", re.IGNORECASE
)
_CHECK_TIMEOUT_S = 5  # for a model that is here, and can do without the answer
_TIMEOUT_S = 30


def find_cached(model: str) -> Path | None:
    """Return a finished download. If in doubt, the hub is asked once what belongs to it."""
    repo, _, quant = model.partition(":")
    for snapshot in find_snapshots(repo, is_any_revision=bool(quant)):
        if not quant and lacks_nothing(snapshot):
            return snapshot
        with suppress(ModelError, OSError):  # it lacks what is asked for
            sizes = _expected_sizes(repo, snapshot, is_gguf=bool(quant))
            names = _gguf_files(repo, quant, sizes) if quant else _folder_files(repo, sizes)
            if all(is_whole(snapshot / name, sizes.get(name)) for name in names):
                return snapshot / names[0] if quant else snapshot
    return None


def download(model: str, progress: Progress, check_config: Callable[[Config], object]) -> Path:
    """Return the model's folder or its first GGUF file, or raise `ModelError`.

    `check_config` may refuse a folder before gigabytes are spent on it.
    """
    snapshots = [] if ":" in model else find_snapshots(model, is_any_revision=False)
    begun = next((one for one in snapshots if any(one.glob(_WEIGHTS))), None)
    if begun is None or not is_usable(begun):
        # A newer commit would mean all of the weights again.
        return _fetch(model, begun.name if begun else None, progress, check_config)
    try:
        return _fetch(model, begun.name, progress, lambda _: None)
    except ModelError as error:
        logger.warning("Going on with what is here of %s, which lacks a file. %s", model, error)
        return begun


def _fetch(
    model: str, commit: str | None, progress: Progress, check_config: Callable[[Config], object]
) -> Path:
    from huggingface_hub import hf_hub_download, model_info

    repo, _, quant = model.partition(":")
    with _explaining(repo):
        listed = commit or str(model_info(repo, timeout=_TIMEOUT_S).sha)
        sizes = _list_files(repo, listed, _TIMEOUT_S)
    paths: list[Path] = []
    names = _gguf_files(repo, quant, sizes) if quant else _folder_files(repo, sizes)
    for name in names:
        with _explaining(repo):
            bar = _bar(f"Downloading {repo} {name}", progress)
            paths.append(Path(hf_hub_download(repo, name, revision=commit, tqdm_class=bar)))
            if not is_whole(paths[-1], sizes.get(name)):  # the hub client trusts its cache
                logger.warning("%s is cut short, and is fetched again.", paths[-1])
                hf_hub_download(repo, name, revision=commit, tqdm_class=bar, force_download=True)
        if name == "config.json":
            is_model = not is_head(paths[-1].parent)
            if is_model and PICKLED_WEIGHTS in names:
                raise _no_safetensors(repo, sizes)
            if is_model and "tokenizer.json" not in sizes:
                raise ModelError(f"The hub model {repo!r} has no tokenizer.json. {TRY_GGUF}")
            check_config(read_config(paths[-1].parent))
    return paths[0] if quant else paths[0].parent


def _list_files(repo: str, commit: str, timeout_s: float) -> dict[str, int]:
    """Return the size of each file. A commit never changes, so its listing is kept."""
    from huggingface_hub import RepoFile, list_repo_tree, model_info

    def fetch(path: Path) -> None:
        with _explaining(repo):
            model_info(repo, revision=commit, timeout=timeout_s)  # the listing has no timeout
            entries = list_repo_tree(repo, revision=commit, recursive=True)
            sizes = {one.path: one.size for one in entries if isinstance(one, RepoFile)}
        path.write_text(json.dumps(sizes))

    return read_json(cached_file(f"listings/{commit}.json", fetch))


def _expected_sizes(repo: str, snapshot: Path, *, is_gguf: bool) -> dict[str, int]:
    """Without the hub, take a snapshot as it is, unless it plainly lacks something."""
    with suppress(ModelError):
        return _list_files(repo, snapshot.name, _CHECK_TIMEOUT_S)
    files = filter(Path.is_file, snapshot.rglob("*")) if is_gguf or is_usable(snapshot) else ()
    return {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in files}


def _folder_files(repo: str, available: Collection[str]) -> list[str]:
    names = [name for pattern in _WANTED for name in available if fnmatch(name, pattern)]
    weights = [name for name in available if fnmatch(name, _WEIGHTS) and "/" not in name]
    if not weights and PICKLED_WEIGHTS in available:
        weights = [PICKLED_WEIGHTS]  # which will do if the config turns out to be a head's
    if not weights or "config.json" not in names:
        raise _no_safetensors(repo, available)
    return names + weights


def _no_safetensors(repo: str, available: Collection[str]) -> ModelError:
    return ModelError(f"The hub model {repo!r} has no safetensors. {_offer(repo, available)}")


def _gguf_files(repo: str, quant: str, available: Collection[str]) -> list[str]:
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
    files = [name for name in names if name.endswith(".gguf")]
    return [name for name in files if not _SIDE_FILE.search(Path(name).name)]


def _stem(name: str) -> str:
    return SPLIT_SUFFIX.sub("", Path(name).name).removesuffix(".gguf")


def _offer(repo: str, available: Collection[str]) -> str:
    quants = sorted({re.split("[-.]", _stem(name))[-1] for name in _models(available)})
    if not quants:
        return "Choose another repository."
    return f"Name one of its GGUF files, as in {repo}:{quants[-1]}. It has {', '.join(quants)}."


@contextmanager
def _explaining(repo: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library
        raise ModelError(_explain(repo, error)) from None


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
        if "/" not in repo:
            return explain_bare_name(repo)
        return (
            f"The model {repo!r} is neither a local path nor available on the Hugging Face hub. "
            "Check its spelling (owner/name), or run `hf auth login` if it is private."
        )
    if status:
        return f"The hub answered {status} for {repo!r}. Try again later."
    if getattr(error, "errno", None) in NOT_WRITABLE:
        return (
            f"Cannot download {repo!r}, since {constants.HF_HUB_CACHE} cannot be read or written. "
            "Check its permissions, or set HF_HOME to another folder."
        )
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
        """Takes the place of the hub's progress bar, and reports to ours."""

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
