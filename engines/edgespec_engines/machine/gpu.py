"""Whether the engines can use a GPU of this machine, and if an NVIDIA card stays idle, why.

Nothing here imports torch, which the device's process has no other use for.
"""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from edgespec_engines.machine import installed
from edgespec_protocols.wire.messages import Placement

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL
_NVIDIA_FILES = Path("/dev")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_MIN_DRIVER_BY_CUDA = {"12": 525, "13": 580}  # from NVIDIA's table of compatibility
_QUERY = ("--query-gpu=name,driver_version", "--format=csv,noheader")


class _Card(NamedTuple):
    """An NVIDIA card, as far as the system tells of it."""

    name: str
    driver: int = 0
    problem: str | None = None
    """What keeps every program from using it."""


def torch_has_one() -> bool:
    has_driver = shutil.which("nvidia-smi") or any(map(os.path.exists, _DRIVER_FILES))
    return bool(has_driver and (_torch_build("cuda") or _torch_build("hip")))


def llama_has_one() -> bool:
    with suppress(ImportError, OSError, RuntimeError):  # missing, or a build that does not load
        from edgespec_engines.backends.llama.native import gpu_names

        return bool(gpu_names())
    return False


def explain_idle_card(placement: Placement, engine_flag: str = "--engine") -> str | None:
    """Return what to tell the user, if a model runs on the CPU beside an NVIDIA card."""
    device = placement.device.partition(",")[0]  # without the number of ranks
    if device != Placement.CPU or (card := _find_card()) is None:
        return None
    reason = card.problem or _why_hidden()
    if not reason and placement.engine == "llama":
        reason = _why_not_llama(card)
    reason = reason or _why_not_torch(card) or _why_not_chosen(placement, engine_flag)
    return f"The model runs on the CPU, and not on this machine's {card.name}. {reason}"


def _find_card() -> _Card | None:
    try:
        answer = subprocess.run(["nvidia-smi", *_QUERY], capture_output=True, text=True, timeout=10)
        if found := re.match(r"(.+), (\d+)\.", answer.stdout):
            return _Card(found[1], int(found[2]))
        complaint = (answer.stdout + answer.stderr).strip().partition("\n")[0]
        problem = (
            f"Its driver does not work: nvidia-smi says {complaint!r}. Reinstall it, or reboot."
        )
    except subprocess.TimeoutExpired:
        problem = "Its driver does not answer nvidia-smi. Reboot."
    except OSError:
        problem = (
            "There is no nvidia-smi, so no driver. Install NVIDIA's, or if this is a container, "
            "start it with --gpus all."
        )
    return _Card("NVIDIA card", problem=problem) if _is_on_the_bus() else None


def _is_on_the_bus() -> bool:
    with suppress(OSError):
        return any(
            (device / "vendor").read_text().startswith(_NVIDIA_VENDOR)
            and (device / "class").read_text().startswith(_DISPLAY_CLASS)
            for device in _PCI_DEVICES.iterdir()
        )
    return False


def _why_hidden() -> str | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides it. Unset that."
    return None


def _why_not_llama(card: _Card) -> str:
    spec = find_spec("llama_cpp")
    if spec and spec.origin and any(Path(spec.origin).parent.glob("lib/*ggml-cuda*")):
        return _why_no_compute() or (
            f"llama.cpp is built for CUDA but finds no card, so driver {card.driver} may be older "
            "than that CUDA. Upgrade the driver."
        )
    command = installed.pip_install(
        "--force-reinstall", "--no-deps", "--no-cache-dir", *installed.requirements("llama")
    )
    return f"llama.cpp is built for the CPU. Build it anew: CMAKE_ARGS=-DGGML_CUDA=on {command}"


def _why_not_torch(card: _Card) -> str | None:
    if not installed.is_installed("torch"):
        return f"That takes the torch engine. {installed.how_to_install('torch')}"
    if not (cuda := _torch_build("cuda")):
        # Without the local label, such as +cpu, PyPI has the same release built for CUDA.
        release = f"torch=={version('torch').partition('+')[0]}"
        command = installed.pip_install("--force-reinstall", release)
        return f"torch is built without CUDA. Replace it: {command}"
    if card.driver < (needed := _MIN_DRIVER_BY_CUDA.get(cuda.partition(".")[0], 0)):
        return (
            f"torch is built for CUDA {cuda}, which needs driver {needed} or later, and this is "
            f"{card.driver}. Upgrade the driver, or install a torch for an older CUDA, as "
            "pytorch.org describes."
        )
    return None


def _why_not_chosen(placement: Placement, engine_flag: str) -> str:
    if placement.engine != "torch":
        return f"The {placement.engine} engine does not use it. Add {engine_flag} torch."
    if placement.precision == "q8":
        return "torch runs q8 on the CPU only. Use --dtype bf16."
    return _why_no_compute() or (
        "torch finds no card. To hear why, run: python -c 'import torch; torch.cuda.init()'"
    )


def _why_no_compute() -> str | None:
    """CUDA makes this file on first use through a setuid helper, which a service may not run."""
    if (_NVIDIA_FILES / "nvidiactl").exists() and not (_NVIDIA_FILES / "nvidia-uvm").exists():
        return "CUDA needs /dev/nvidia-uvm, which is missing. As root, run: nvidia-modprobe -c0 -u"
    return None


def _torch_build(kind: str) -> str | None:
    """Return the version of "cuda" or "hip" that torch is built for."""
    if not ((spec := find_spec("torch")) and spec.origin):
        return None
    facts = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    found = re.search(rf"^{kind}\b.*= *['\"]([^'\"]+)", facts, re.MULTILINE)
    return found[1] if found else None
