"""Why an NVIDIA card stays idle, on pretended machines."""

from types import SimpleNamespace

import pytest

from edgespec_engines.machine import gpu, installed
from edgespec_protocols.wire.messages import Placement
from tests.pretend import pretend_nvidia_smi

ON_TORCH, ON_CPU, ON_LLAMA = (Placement(one, "CPU", "bf16") for one in ("torch", "cpu", "llama"))


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def pretend(smi="NVIDIA L4, 580.65.06", cuda="'13.0'", files=(), vendor="0x10de", missing=()):
        pretend_nvidia_smi(monkeypatch, tmp_path, smi)
        texts = {"version.py": f"cuda = {cuda}", "pci/0/vendor": vendor, "pci/0/class": "0x030200"}
        for name, text in (texts | dict.fromkeys(files, "")).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        spec = SimpleNamespace(origin=tmp_path / "__init__.py")
        monkeypatch.setattr(gpu, "find_spec", lambda _: spec)
        monkeypatch.setattr(gpu, "version", lambda _: "2.13.0+cpu")
        monkeypatch.setattr(installed, "is_installed", lambda engine: engine not in missing)
        monkeypatch.setattr(gpu, "_PCI_DEVICES", tmp_path / "pci")
        monkeypatch.setattr(gpu, "_NVIDIA_FILES", tmp_path)

    return pretend


@pytest.mark.parametrize(
    ("facts", "placement", "reason"),
    [
        ({"smi": "NVIDIA L4, 550.54.15"}, ON_TORCH, "needs driver 580 or later, and this is 550"),
        ({"smi": "NVIDIA L4, 550.54.15", "cuda": "'12.8'"}, ON_TORCH, "torch finds no card"),
        ({"cuda": "None"}, ON_CPU, "--force-reinstall torch==2.13.0"),
        ({"missing": ["torch"]}, ON_CPU, "takes the torch engine. Install it with: "),
        ({}, ON_CPU, "Add --engine torch"),
        ({}, Placement("torch", "CPU", "q8"), "Use --dtype bf16"),
        ({}, ON_LLAMA, "built for the CPU. Build it anew: CMAKE_ARGS=-DGGML_CUDA=on"),
        ({"files": ["lib/libggml-cuda.so"]}, ON_LLAMA, "driver 580 may be older"),
        ({"files": ["nvidiactl"]}, ON_TORCH, "nvidia-modprobe"),
        ({"smi": "Failed to initialize NVML: version mismatch"}, ON_TORCH, "version mismatch"),
        ({"smi": None}, ON_CPU, "--gpus all"),
    ],
)
def test_the_reason_is_named(machine, facts, placement, reason):
    machine(**facts)
    assert reason in gpu.explain_idle_card(placement)


def test_a_hidden_card_is_named(machine, monkeypatch):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "NVIDIA L4. CUDA_VISIBLE_DEVICES hides it" in gpu.explain_idle_card(ON_TORCH)


def test_nothing_is_said_of_a_card_that_is_used_or_absent(machine):
    machine()
    assert gpu.explain_idle_card(Placement("torch", "NVIDIA L4", "bf16")) is None
    machine(smi="No devices were found", vendor="0x8086")
    assert gpu.explain_idle_card(ON_CPU) is None
