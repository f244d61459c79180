"""Which engine a model gets when the user names none."""

from types import SimpleNamespace

import pytest

from edgespec_engines import choice
from edgespec_engines.llama import native
from edgespec_engines.loading import prepare
from edgespec_protocols.errors import ModelError
from tests import tiny

CUDA, ROCM = "cuda: Optional[str] = '13.0'", "hip = '7.0'"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def pretend(
        torch="cuda: Optional[str] = None",
        mlx=None,
        llama_has_gpu=False,
        platform="linux",
        compiler="c++",
        card=None,
        cpu="x86_64",
    ):
        (tmp_path / "version.py").write_text(f"__version__ = '2.13.0'\n{torch}\n")
        spec = torch and SimpleNamespace(origin=tmp_path / "__init__.py")
        monkeypatch.setattr(choice, "find_spec", lambda name: mlx if "mlx" in name else spec)
        monkeypatch.setattr(
            choice.platform, "machine", lambda: "arm64" if platform == "darwin" else cpu
        )
        monkeypatch.setattr(choice, "_GPU_DEVICES", [tmp_path] * (card == "amd"))
        monkeypatch.setattr(choice, "sys", type("sys", (), {"platform": platform}))
        if not compiler:
            monkeypatch.setenv("CXX", "no-such-compiler")
            monkeypatch.setattr(choice, "load_kernel", choice.load_kernel.__wrapped__)
        monkeypatch.setattr(native, "has_gpu", lambda: llama_has_gpu)
        monkeypatch.setattr(choice.shutil, "which", lambda name: name == f"{card}-smi")

    return pretend


@pytest.mark.parametrize(
    ("installed", "request_", "engine"),
    [
        ({}, {}, "cpu"),
        ({}, {"dtype": "q8"}, "cpu"),
        ({}, {"dtype": "q4"}, "llama"),
        ({}, {"is_draft": True}, "cpu"),
        ({"cpu": "aarch64"}, {"is_draft": True}, "llama"),
        ({"torch": None, "mlx": True}, {}, "cpu"),
        ({"mlx": True, "platform": "darwin"}, {}, "mlx"),
        ({"mlx": True, "platform": "darwin"}, {"is_draft": True, "dtype": "q4"}, "mlx"),
        ({"compiler": None}, {}, "llama"),
        ({"llama_has_gpu": True}, {}, "llama"),
        ({"llama_has_gpu": True, "torch": CUDA, "platform": "darwin"}, {}, "llama"),
        ({"torch": CUDA}, {}, "cpu"),
        ({"card": "nvidia"}, {}, "cpu"),
        ({"card": "nvidia", "torch": CUDA}, {}, "torch"),
        ({"card": "nvidia", "torch": CUDA}, {"is_draft": True}, "cpu"),
        ({"card": "amd", "torch": ROCM}, {}, "torch"),
        ({"card": "amd", "llama_has_gpu": True}, {}, "llama"),
        ({"card": "nvidia", "torch": CUDA, "llama_has_gpu": True}, {"dtype": "q8"}, "llama"),
    ],
)
def test_the_engine_suits_the_machine_and_the_role(
    machine, target_folder, installed, request_, engine
):
    machine(**installed)
    assert prepare(str(target_folder), **request_).engine == engine


def test_a_family_that_does_not_convert_goes_to_torch_if_it_is_there(machine, tmp_path):
    folder = str(tiny.write_model(tmp_path / "tiny", model_type="gemma2"))
    assert prepare(folder).engine == prepare(folder, is_draft=True).engine == "torch"
    machine(torch=None)
    with pytest.raises(ModelError, match="Use a GGUF file of it, or another engine"):
        prepare(folder)
    with pytest.raises(ModelError, match="Install edgespec's `torch` extra"):
        prepare(folder, engine="torch")


def test_what_the_others_cannot_read_is_sent_to_the_llama_engine(target_folder, target_path):
    assert prepare(str(target_path)).engine == "llama"
    for model, dtype in ((target_folder, "q4"), (target_path, None)):
        for engine in ("cpu", "torch"):
            with pytest.raises(ModelError, match="Use the llama engine"):
                prepare(str(model), dtype, engine=engine)
