"""Which engine a model gets when the user names none."""

import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from edgespec_engines.loading import prepare
from edgespec_engines.machine import gpu, installed
from edgespec_engines.models import engine_choice
from edgespec_protocols.errors import ModelError
from tests import tiny
from tests.pretend import pretend_missing

CUDA, ROCM = "cuda: Optional[str] = '13.0'", "hip = '7.0'"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def pretend(
        torch="cuda: Optional[str] = None",
        missing=(),
        llama_has_gpu=False,
        is_mac=False,
        compiler=True,
        card=None,
    ):
        (tmp_path / "version.py").write_text(f"__version__ = '2.13.0'\n{torch}\n")
        spec = SimpleNamespace(origin=tmp_path / "__init__.py")
        monkeypatch.setattr(gpu, "find_spec", lambda _: spec)
        monkeypatch.setattr(installed, "MODULES", dict.fromkeys(installed.MODULES, ()))
        pretend_missing(monkeypatch, *missing)
        monkeypatch.setattr(engine_choice, "is_apple_silicon", lambda: is_mac)
        monkeypatch.setattr(gpu, "_DRIVER_FILES", [tmp_path] * (card == "amd"))
        monkeypatch.setattr(gpu, "llama_has_one", lambda: llama_has_gpu)
        monkeypatch.setattr(gpu.shutil, "which", lambda name: name == f"{card}-smi")
        if not compiler:
            monkeypatch.setenv("CXX", "no-such-compiler")

    return pretend


@pytest.mark.parametrize(
    ("facts", "request_", "engine"),
    [
        ({}, {}, "cpu"),
        ({}, {"dtype": "q8"}, "cpu"),
        ({}, {"dtype": "q4"}, "cpu"),
        ({"compiler": None}, {"dtype": "q4"}, "llama"),
        ({}, {"is_draft": True}, "cpu"),
        ({"missing": ["torch", "llama"]}, {}, "cpu"),
        ({"is_mac": True}, {}, "mlx"),
        ({"is_mac": True}, {"is_draft": True, "dtype": "q4"}, "mlx"),
        ({"is_mac": True, "missing": ["mlx"]}, {}, "llama"),
        ({"is_mac": True, "missing": ["mlx", "llama", "torch"]}, {}, "cpu"),
        ({"compiler": None}, {}, "llama"),
        ({"llama_has_gpu": True}, {}, "llama"),
        ({"torch": CUDA}, {}, "cpu"),
        ({"card": "nvidia"}, {}, "cpu"),
        ({"card": "nvidia", "torch": CUDA}, {}, "torch"),
        ({"card": "nvidia", "torch": CUDA}, {"is_draft": True}, "cpu"),
        ({"card": "amd", "torch": ROCM}, {}, "torch"),
        ({"card": "amd", "llama_has_gpu": True}, {}, "llama"),
        ({"card": "nvidia", "torch": CUDA, "llama_has_gpu": True}, {"dtype": "q8"}, "llama"),
    ],
)
def test_the_engine_suits_the_machine_and_the_role(machine, target_folder, facts, request_, engine):
    machine(**facts)
    assert prepare(str(target_folder), **request_).engine == engine


def test_a_family_that_does_not_convert_goes_to_torch_if_it_is_there(machine, tmp_path):
    folder = str(tiny.write_model(tmp_path / "tiny", model_type="gemma2"))
    machine()
    assert prepare(folder).engine == prepare(folder, is_draft=True).engine == "torch"
    machine(missing=["torch"])
    for engine in (None, "torch"):
        with pytest.raises(ModelError, match="tiny needs the torch engine, which is not installed"):
            prepare(folder, engine=engine)


def test_a_tokenizer_that_does_not_convert_goes_to_the_next_engine(machine, tmp_path):
    path = tiny.write_model(tmp_path / "tiny") / "tokenizer.json"
    path.write_text(path.read_text().replace("ByteLevel", "Metaspace"))
    machine(llama_has_gpu=True)
    assert prepare(str(path.parent)).engine == "torch"


def test_without_any_engine_the_compiler_is_asked_for(machine, target_folder):
    machine(compiler=None, missing=["llama", "torch"])
    with pytest.raises(ModelError, match=r"no-such-compiler.*Install a C\+\+ compiler"):
        prepare(str(target_folder))


@pytest.mark.parametrize(
    ("part", "libraries"), [("llama", "llama-cpp-python==0.3"), ("torch", "'torch<3,>=2")]
)
def test_the_install_command_suits_how_edgespec_was_installed(monkeypatch, part, libraries):
    clone = Path(__file__).parents[3]
    monkeypatch.setattr(sys, "prefix", str(clone / ".venv"))
    assert installed.how_to_install(part).endswith(f"make -C {shlex.quote(str(clone))} install")
    monkeypatch.setattr(sys, "prefix", "/elsewhere")
    assert "pip install" in installed.how_to_install(part)
    assert libraries in installed.how_to_install(part)


def test_what_the_others_cannot_read_is_sent_to_the_llama_engine(target_folder, target_path):
    assert prepare(str(target_path)).engine == "llama"
    for engine in ("cpu", "torch"):
        with pytest.raises(ModelError, match="Use the llama engine"):
            prepare(str(target_path), engine=engine)
    with pytest.raises(ModelError, match="Use the cpu or the llama engine"):
        prepare(str(target_folder), "q4", engine="torch")
