import json

import numpy as np
import pytest
import transformers
from safetensors.torch import load_file, save_file

from edgespec_engines.backends.torch.engine import TorchEngine
from edgespec_engines.backends.torch.weights import load_dspark, load_network
from edgespec_engines.interface import SequenceInput
from edgespec_engines.loading import prepare_target
from edgespec_engines.models.files import no_progress
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.errors import ModelError
from tests import tiny
from tests.engines.backends.torch.dspark_reference import (
    BLOCK,
    LAYER_IDS,
    MASK,
    reference,
    write_checkpoint,
)

TOKENS, PREVIOUS = list(range(40, 60)), [59, 7, 200, 31]


def beside(target_folder, folder, dtype="f32"):
    return prepare_target(str(target_folder), str(folder), dtype, no_progress, None)


def propose_after_a_detour(engine):
    """The context comes from a fork, a rewind and a path out of a tree, in shared passes."""
    engine.forward([SequenceInput(1, [9, 9, 9]), SequenceInput(2, [*TOKENS[:12], 1, 2])])
    engine.fork(2, 0, 13)
    engine.rewind(0, 12)
    tree = DraftTree()
    nodes = [tree.add(tree.root, 3, 1)]
    for token in TOKENS[17:19]:
        nodes.append(tree.add(nodes[-1] if nodes[1:] else tree.root, token, 1))
    engine.forward([SequenceInput(1, [9]), SequenceInput(0, TOKENS[12:17], nodes)])
    engine.keep(0, nodes[1:])
    return engine.propose(0, TOKENS[-1])


def compare(proposal, folder, target_folder, first_row=0, tolerance=1e-3):
    target = transformers.AutoModelForCausalLM.from_pretrained(target_folder)
    logprobs, confidences = reference(folder, target, TOKENS, PREVIOUS)
    assert proposal.depth == BLOCK - first_row
    for row in range(first_row, BLOCK):
        scores, confidence = proposal.guess(row - first_row, PREVIOUS[row])
        assert np.abs(scores - logprobs[row].numpy()).mean() < tolerance
        assert confidence == pytest.approx(confidences[row], abs=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-3), ("bf16", 0.15), ("q8", 0.4)])
@pytest.mark.parametrize("has_heads", [True, False], ids=["dspark", "dflash"])
def test_a_block_is_the_paper_s(open_engine, target_folder, tmp_path, has_heads, dtype, tolerance):
    folder = write_checkpoint(tmp_path / "drafter", target_folder, has_heads=has_heads)
    engine = open_engine(beside(target_folder, folder, dtype))
    compare(propose_after_a_detour(engine), folder, target_folder, tolerance=tolerance)


def test_it_reads_the_fused_path_too(open_engine, target_folder, tmp_path):
    model = beside(target_folder, write_checkpoint(tmp_path / "drafter", target_folder))
    plain, network = open_engine(model), load_network(model)
    dspark = load_dspark(model, network)
    fused = TorchEngine("", network, plain.tokenizer, plain.capacity, 1, True, dspark)
    compare(propose_after_a_detour(fused), tmp_path / "drafter", target_folder)


def test_in_the_original_dflash_layout_the_anchor_guesses_nothing(
    open_engine, target_folder, tmp_path
):
    folder = write_checkpoint(tmp_path / "drafter", target_folder, has_heads=False)
    config = json.loads((folder / "config.json").read_text())
    for key in ("mask_token_id", "target_layer_ids", "markov_rank", "enable_confidence_head"):
        del config[key]
    config["dflash_config"] = {"mask_token_id": MASK, "target_layer_ids": LAYER_IDS}
    (folder / "config.json").write_text(json.dumps(config))
    proposal = propose_after_a_detour(open_engine(beside(target_folder, folder)))
    compare(proposal, folder, target_folder, first_row=1)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"hidden_size": 128}, "hidden size of 128, and this one has 64"),
        ({"vocab_size": 151936}, "vocabulary of 151936"),
        ({"num_target_layers": 36}, "depth of 36"),
        ({"target_layer_ids": [0, 1, 9]}, "reads the layers"),
        ({"markov_head_type": "gated"}, "vanilla"),
        ({"markov_rank": 4}, "confidence_head.proj.weight is missing, unknown or of another"),
        ({"block_size": None}, "not a DSpark or DFlash drafter"),
        ({"edgespec_format_version": 2}, "later edgespec"),
    ],
)
def test_an_unfit_checkpoint_is_refused(open_engine, target_folder, tmp_path, changes, complaint):
    folder = write_checkpoint(tmp_path / "drafter", target_folder, **changes)
    with pytest.raises(ModelError, match=complaint):
        open_engine(beside(target_folder, folder))


def test_another_target_of_the_same_shape_is_told_apart(open_engine, target_folder, tmp_path):
    folder = write_checkpoint(tmp_path / "drafter", tiny.write_model(tmp_path / "other", seed=1))
    with pytest.raises(ModelError, match="another target: the two have different output layers"):
        open_engine(beside(target_folder, folder))
    tensors = load_file(folder / "model.safetensors") | {
        "selector.weight": load_file(folder / "model.safetensors")["norm.weight"]
    }
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "more.safetensors")
    (folder / "more.safetensors").replace(folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"selector\.weight"):
        open_engine(beside(target_folder, folder))
    with pytest.raises(ModelError, match="torch engine only"):
        prepare_target(str(target_folder), str(folder), None, no_progress, "llama")
