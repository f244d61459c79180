"""Which optional libraries are installed, and the exact command that installs the others."""

import shlex
import sys
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement

from edgespec_engines.models.catalog import EngineName
from edgespec_protocols.errors import ModelError

Part = EngineName | Literal["plot"]

MODULES: dict[Part, tuple[str, ...]] = {
    "cpu": (),
    "llama": ("llama_cpp",),
    "torch": ("torch", "transformers", "accelerate"),
    "mlx": ("mlx", "mlx_lm"),
    "plot": ("matplotlib",),
}


class MissingEngineError(ModelError):
    """An engine would do the job, but is not installed."""

    def __init__(self, need: str, engine: EngineName) -> None:
        """`need` is the subject of "... needs the engine"."""
        super().__init__(
            f"{need} needs the {engine} engine, which is not installed. {how_to_install(engine)}"
        )
        self.engine = engine


def is_installed(part: Part) -> bool:
    return all(map(find_spec, MODULES[part]))


def require(engine: EngineName, need: str) -> None:
    if not is_installed(engine):
        raise MissingEngineError(need, engine)


def how_to_install(part: Part) -> str:
    """Return a sentence that ends in a command, which works from any folder."""
    clone = Path(__file__).parents[3]
    if (clone / "Makefile").exists() and (clone / ".venv").resolve() == Path(sys.prefix).resolve():
        return f"Install it with: {shlex.join(['make', '-C', str(clone), 'install'])}"
    return f"Install it with: {pip_install(*requirements(part))}"


def pip_install(*arguments: str) -> str:
    """Return the command that installs into the environment that we run in."""
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *arguments])


def requirements(part: Part) -> list[str]:
    """Name the libraries themselves, with our ranges: on PyPI, the name edgespec is not ours."""
    found = []
    for requirement in map(Requirement, requires("edgespec") or ()):
        marker, requirement.marker = requirement.marker, None
        is_in_extra = marker and "extra" in str(marker) and marker.evaluate({"extra": part})
        if is_in_extra or (part, requirement.name) == ("llama", "llama-cpp-python"):
            found.append(str(requirement))
    return found
