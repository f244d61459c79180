"""Choosing what drafts beside a target, and refusing a head that does not fit."""

import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

from edgespec_engines.models.weights import Weights, as_floats
from edgespec_protocols.errors import ModelError
from tests.engines.heads import eagle3_reference as eagle3
from tests.engines.heads.driving import beside
from tests.engines.heads.mtp_reference import change_tensors


def test_auto_takes_the_mtp_layer_where_there_is_one_that_the_engine_runs(pairs, target_folder):
    qwen, _ = pairs["mtp"]
    assert beside(qwen, "auto", engine=None).head == beside(qwen, "mtp").head == str(qwen)
    assert beside(qwen, "none").head is None
    assert beside(qwen, "auto", engine="mlx").head is None
    assert beside(target_folder, "auto").head is None
    with pytest.raises(ModelError, match=r"tiny has no MTP layer.*Leave --local-draft out"):
        beside(target_folder, "mtp")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"mtp.norm.weight": None}, "lacks the weights mtp.norm.weight"),
        ({"mtp.fc.weight": torch.zeros(64, 128, dtype=torch.float8_e4m3fn)}, "is F8_E4M3"),
        ({"mtp.layers.1.input_layernorm.weight": torch.ones(64)}, "unknown weights mtp.layers.1"),
    ],
)
def test_an_unfit_mtp_layer_is_an_error_only_if_it_was_asked_for(
    pairs, tmp_path, caplog, changes, complaint
):
    change_tensors(folder := shutil.copytree(pairs["mtp"][0], tmp_path / "qwen"), changes)
    assert beside(folder, "auto").head is None
    assert complaint in caplog.text
    with pytest.raises(ModelError, match=complaint):
        beside(folder, "mtp")


def test_a_head_gets_an_engine_that_runs_it(pair, target_path, monkeypatch):
    monkeypatch.setattr("edgespec_engines.models.engine_choice.is_apple_silicon", lambda: True)
    assert beside(*pair, engine=None).engine == "torch"
    assert beside(*pair, "q4", engine=None).engine == "cpu"
    for target, dtype, engine, remedy in (
        (pair[0], None, "llama", "Leave --engine out"),
        (target_path, None, None, "not GGUF"),
    ):
        with pytest.raises(ModelError, match=f"cpu or the torch engine only.*{remedy}"):
            beside(target, pair[1], dtype, engine)


def test_any_other_model_is_a_draft_model(target_folder, deep_folder, draft_path):
    for name in (deep_folder, draft_path):
        model = beside(target_folder, name)
        assert (model.head, model.path, model.draft.path) == (None, target_folder, name)


@pytest.mark.parametrize(
    ("config", "tensors", "complaint"),
    [
        ({"hidden_size": 128}, {}, "hidden size of 128, and this one has 64.*train eagle3"),
        ({"vocab_size": 128256}, {}, "vocabulary of 128256"),
        ({"num_target_layers": 36}, {}, "depth of 36"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 18, 33]}, {}, "reads the layers"),
        ({"eagle_aux_hidden_state_layer_ids": "all"}, {}, "not an EAGLE-3 head"),
        ({"norm_output": True}, {}, "later variant of EAGLE-3, with norm_output"),
        ({"layer_types": ["sliding_attention"]}, {}, "sliding window"),
        ({"rope_scaling": {"type": "dynamic"}}, {}, "'dynamic' method"),
        ({"hidden_act": "gelu"}, {}, "not SiLU"),
        ({"num_hidden_layers": 2}, {}, "more than one layer"),
        ({"num_key_value_heads": 3}, {}, "make no sense"),
        ({"edgespec_format_version": 2}, {}, "later edgespec"),
        ({"intermediate_size": 96}, {}, "gate_proj.weight.*config.json implies"),
        ({}, {"d2t": None}, "lacks the weights d2t"),
        ({}, {"d2t": torch.full((eagle3.DRAFT_VOCAB,), 200)}, "beyond its vocabulary"),
        ({}, {"input_norm.weight": torch.ones(192)}, "unknown weights input_norm.weight"),
    ],
)
def test_an_unfit_eagle3_head_is_refused(deep_folder, tmp_path, config, tensors, complaint):
    folder = tmp_path / "head"
    eagle3.write_checkpoint(folder, eagle3.make_tensors(), eagle3.CONFIG | config)
    change_tensors(folder, tensors)
    with pytest.raises(ModelError, match=complaint):
        beside(deep_folder, folder)


def test_a_pickled_state_dict_is_read_as_torch_reads_it(tmp_path):
    layer = torch.nn.Linear(3, 5).bfloat16()
    tensors = layer.state_dict()
    tensors["view"] = torch.arange(12).half().view(4, 3)[1:3]
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    weights = Weights(tmp_path)
    for name, tensor in tensors.items():
        assert as_floats(weights.read(name, *tensor.shape)).tolist() == tensor.tolist()


class MakesFolder:
    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return os.mkdir, (str(self._path),)


def test_a_pickle_that_is_not_just_tensors_is_refused_and_runs_nothing(deep_folder, tmp_path):
    folder = eagle3.write_checkpoint(tmp_path / "head", eagle3.make_tensors(), is_pickled=True)
    path = folder / "pytorch_model.bin"

    def refuse(complaint):
        with pytest.raises(ModelError, match=f"Cannot read the head.*{complaint}.*Fetch it again"):
            beside(deep_folder, folder)

    path.write_bytes(path.read_bytes()[:5000])
    refuse("not a zip file")
    torch.save({"fc.weight": torch.zeros(3, 4).T}, path)
    refuse("end to end")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"fc": MakesFolder(tmp_path / "made")}))
    refuse("would run .*mkdir")
    assert not (tmp_path / "made").exists()


def test_beside_the_cpu_engine_no_head_needs_torch(pairs, deep_folder, tmp_path):
    pickled = eagle3.write_checkpoint(tmp_path / "head", eagle3.make_tensors(), is_pickled=True)
    cases = [tuple(map(str, one)) for one in (*pairs.values(), (deep_folder, pickled))]
    program = f"""
import sys
sys.modules.update(torch=None, transformers=None, safetensors=None)
from edgespec_engines.interface import Capacity
from edgespec_engines.loading import load, prepare_target
for target, head in {cases}:
    model = prepare_target(target, head, None, lambda *_: None, "cpu")
    assert load(model, Capacity(64, 0, 2, 8, 16), 1).head_source()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
