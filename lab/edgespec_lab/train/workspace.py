"""The folder in which a run keeps what it needs to resume."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from edgespec_engines.models.folder import read_json
from edgespec_protocols.errors import RequestError

FORMAT_VERSION = 1
_MARKER = ".edgespec"
_HELD_OUT_SHARE = 0.1


class Workspace:
    """Gives each stage of training a place, and guards what an earlier run left there."""

    def __init__(self, output: Path) -> None:
        """Raises `RequestError` rather than write over what is not ours."""
        self.output, self.folder = output, output / "training"
        if output.exists() and not (self.folder / _MARKER).exists() and any(output.iterdir()):
            raise RequestError(f"{output} holds other files. Choose a new --output.")
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / _MARKER).touch()

    def claim(self, stage: str, settings: Mapping[str, object]) -> Path:
        """Return a stage's folder, if what it holds was made with the same settings."""
        folder, wanted = self.folder / stage, {"format_version": FORMAT_VERSION, **settings}
        folder.mkdir(exist_ok=True)
        found = read_json(folder / "settings.json")
        if not any(path.suffix in (".safetensors", ".pt") for path in folder.iterdir()):
            write(folder / "settings.json", lambda path: path.write_text(json.dumps(wanted)))
        elif changed := [name for name in wanted if found.get(name) != wanted[name]]:
            raise RequestError(
                f"{folder} is from a run that differs in {changed[0]}. "
                "Choose a new --output, or delete that folder to redo its part."
            )
        return folder


def write(path: Path, save: Callable[[Path], object]) -> None:
    """Whole or not at all, however the run ends."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        save(partial)
    except RuntimeError as error:  # as torch reports a full disk
        raise OSError(str(error).partition("\n")[0]) from None
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def split(prompts: Sequence[str]) -> tuple[list[str], int]:
    """Return the prompts without repeats, in a fixed shuffle, and how many to hold out first."""
    shuffled = sorted(set(prompts), key=digest)
    if len(shuffled) < 2:
        raise RequestError(
            "Training needs two different prompts at least, and gains from thousands."
        )
    return shuffled, max(round(_HELD_OUT_SHARE * len(shuffled)), 1)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
