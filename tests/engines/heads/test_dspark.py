"""DSpark and DFlash against a plain reference of the paper's forward pass."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from edgespec_engines.backends.cpu.kernel import FORMATS
from edgespec_engines.backends.torch.engine import TorchEngine
from edgespec_engines.backends.torch.head_arrays import make_host
from edgespec_engines.backends.torch.matmul import PackedLinear
from edgespec_engines.backends.torch.weights import load_network
from edgespec_engines.heads.loading import load_head
from edgespec_engines.heads.networks.attention import Attention
from edgespec_engines.heads.networks.dspark import DSpark
from edgespec_engines.kv.pages import PAGE_SLOTS
from edgespec_engines.kv.sequence import KVSequence
from edgespec_engines.kv.storage import Storage
from edgespec_protocols.errors import ModelError
from edgespec_protocols.sampling.scores import log_softmax
from tests import tiny
from tests.engines.heads.driving import TOKENS, TOLERANCE, beside, guess_by_levels, take_a_detour
from tests.engines.heads.dspark_reference import BLOCK, LAYER_IDS, MASK, reference, write_checkpoint
from tests.engines.heads.mtp_reference import change_tensors

PREVIOUS = [TOKENS[-1], 7, 200, 31]


def read_guesses(engine, stray=1, first_row=0):
    """Return the log-probabilities `[rows, vocab]` and each row's confidence.

    Another request comes first in the head's passes.
    """
    assert engine.head.depth == BLOCK - first_row
    paths = [tuple(PREVIOUS[1 : 1 + depth]) for depth in range(engine.head.depth)]
    trees = {1: (stray, paths[:2]), 0: (PREVIOUS[0], paths)}
    guesses = guess_by_levels(take_a_detour(engine, stray), trees)
    logits, confidences = zip(*(guesses[0, path] for path in paths), strict=True)
    return log_softmax(np.stack(logits)), list(confidences)


def compare(engine, folder, target_folder, first_row=0):
    target = transformers.AutoModelForCausalLM.from_pretrained(target_folder)
    logprobs, confidences = reference(folder, target, TOKENS, PREVIOUS)
    our_logprobs, our_confidences = read_guesses(engine, first_row=first_row)
    error = np.abs(our_logprobs - logprobs[first_row:].numpy()).max()
    assert error < TOLERANCE, "the log-probabilities differ"
    assert our_confidences == pytest.approx(confidences[first_row:], abs=TOLERANCE)


def make_lossless(folder):
    """Move a model's weights to values that both bf16 and q8 hold exactly.

    In a matrix those are whole steps of a power of two, where 127 steps are the most in each block
    of 64 inputs. That makes the step the block's scale.
    """
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.dim() == 2:
            step = 2 ** (2 * tensor.std() / 127).log2().round()
            steps = (tensor / step).round().clamp(-127, 127)
            for block in steps.split(64, dim=1):
                block.scatter_(1, block.abs().argmax(1, keepdim=True), 127)
            tensor = steps * step
        tensors[name] = tensor.bfloat16().float()
    save_file(tensors, folder / "lossless.safetensors")
    (folder / "lossless.safetensors").replace(folder / "model.safetensors")
    return folder


def keep_activations_unrounded(monkeypatch, dtype):
    """Make the CPU kernel's products exact for the weights that it has packed.

    It rounds their inputs, in q8 and on some CPUs in bf16. Over a whole network that is noise as
    large as a real fault. So each product is held to what that rounding can do, and its exact value
    goes on in its place.
    """
    multiply = PackedLinear.forward

    def exactly(linear, inputs):
        assert FORMATS[linear._matrix.format] == dtype
        bias = multiply(linear, torch.zeros(1, inputs.shape[-1]))[0]
        weights = multiply(linear, torch.eye(inputs.shape[-1])) - bias
        exact = inputs @ weights + bias
        # Half a step: of 127 up to the row's largest input, or of bf16's 8 bits.
        sizes = inputs.abs()
        slack = (
            sizes.amax(-1, keepdim=True).expand_as(sizes) / 254 if dtype == "q8" else sizes / 256
        )
        assert ((multiply(linear, inputs) - exact).abs() <= slack @ weights.abs() + 1e-5).all()
        return exact

    monkeypatch.setattr(PackedLinear, "forward", exactly)


@pytest.fixture(params=["f32 cpu", "f32 torch", "bf16 torch", "q8 torch"])
def check_block(request, open_engine, tmp_path, monkeypatch):
    """Compares a block with the reference, in each precision. Only f32 may run on a card."""
    dtype, engine_name = request.param.split()
    if dtype != "f32":
        monkeypatch.setattr("edgespec_engines.backends.torch.weights._device_map", lambda: None)
        keep_activations_unrounded(monkeypatch, dtype)

    def check(has_heads=True):
        target = make_lossless(tiny.write_model(tmp_path / "target"))
        folder = make_lossless(write_checkpoint(tmp_path / "drafter", target, has_heads=has_heads))
        compare(open_engine(beside(target, folder, dtype, engine_name)), folder, target)

    return check


@pytest.mark.parametrize("has_heads", [True, False], ids=["dspark", "dflash"])
def test_a_block_is_the_paper_s(check_block, has_heads):
    check_block(has_heads)


def plant_wrong_position(monkeypatch):
    """The last row of each pass is read one position late."""
    read = DSpark.keys_values

    def late(model, features, positions):
        return read(model, features, [*positions[:-1], positions[-1] + 1])

    monkeypatch.setattr(DSpark, "keys_values", late)


def plant_stale_slot(monkeypatch):
    """Of a kept path, the drafter's last slot still holds what lay there before."""
    copy_later = Storage.copy_later

    def incompletely(storage, group, copies):
        storage.settle()
        array, _ = storage.layer(-1)
        page, place = divmod(max(copies), PAGE_SLOTS)
        stale = array[page, :, place] + 0  # a copy, in either library
        copy_later(storage, group, copies)
        storage.settle()
        array[page, :, place] = stale

    monkeypatch.setattr(Storage, "copy_later", incompletely)


def plant_missing_mask_entry(monkeypatch):
    """The block's last row does not see the last token of the context."""

    attend = Attention._attend

    def partly(attention, queries, parts, _sees):
        sees = np.ones((BLOCK, BLOCK + 1), bool)
        sees[-1, 0] = False
        return attend(attention, queries, parts, sees)

    monkeypatch.setattr(Attention, "_attend", partly)


@pytest.mark.parametrize(
    "plant", [plant_wrong_position, plant_stale_slot, plant_missing_mask_entry]
)
def test_the_comparison_catches_a_planted_error(check_block, monkeypatch, plant):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="the log-probabilities differ"):
        check_block()


def keep_without_moving(sequence, path):
    sequence.trunk_length, sequence.nodes = sequence.trunk_length + len(path), {}


@pytest.mark.parametrize("is_stale", [False, True], ids=["sound", "planted stale slot"])
def test_in_torch_s_own_bf16_dropped_tokens_change_no_bit_of_a_block(
    open_engine, target_folder, tmp_path, monkeypatch, is_stale
):
    """A card runs this, and rounds after every operation. Passes of one shape round alike."""
    monkeypatch.setattr("edgespec_engines.backends.torch.weights._tune_for_cpu", lambda *_: None)
    if is_stale:
        monkeypatch.setattr(KVSequence, "keep", keep_without_moving)
    folder = write_checkpoint(tmp_path / "drafter", target_folder)
    model = beside(target_folder, folder, "bf16", "torch")
    first, second = (read_guesses(open_engine(model), stray)[0] for stray in (1, 9))
    assert np.isfinite([first, second]).all()
    assert np.array_equal(first, second) != is_stale


def test_it_reads_the_fused_path_of_torch_too(open_engine, target_folder, tmp_path):
    folder = write_checkpoint(tmp_path / "drafter", target_folder)
    model = beside(target_folder, folder, engine="torch")
    plain, network = open_engine(model), load_network(model)
    head = load_head(folder, network.config.to_dict(), make_host(network, 2))
    fused = TorchEngine("", network, plain.tokenizer, plain.capacity, 1, True, head)
    compare(fused, folder, target_folder)


def test_in_the_original_dflash_layout_the_anchor_guesses_nothing(
    open_engine, target_folder, tmp_path
):
    folder = write_checkpoint(tmp_path / "drafter", target_folder, has_heads=False)
    config = json.loads((folder / "config.json").read_text())
    for key in ("mask_token_id", "target_layer_ids", "markov_rank", "enable_confidence_head"):
        del config[key]
    config["dflash_config"] = {"mask_token_id": MASK, "target_layer_ids": LAYER_IDS}
    (folder / "config.json").write_text(json.dumps(config))
    compare(open_engine(beside(target_folder, folder)), folder, target_folder, first_row=1)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"hidden_size": 128}, "hidden size of 128, and this one has 64"),
        ({"vocab_size": 151936}, "vocabulary of 151936"),
        ({"num_target_layers": 36}, "depth of 36"),
        ({"target_layer_ids": [0, 1, 9]}, "reads the layers"),
        ({"markov_head_type": "gated"}, "vanilla"),
        ({"markov_rank": 4}, "markov_w1.weight.*config.json implies"),
        ({"mask_token_id": 999}, "no token 999"),
        ({"block_size": None}, "not a DSpark or DFlash head"),
        ({"edgespec_format_version": 2}, "later edgespec"),
    ],
)
def test_an_unfit_checkpoint_is_refused(open_engine, target_folder, tmp_path, changes, complaint):
    folder = write_checkpoint(tmp_path / "drafter", target_folder, **changes)
    with pytest.raises(ModelError, match=complaint):
        open_engine(beside(target_folder, folder))


def test_another_target_of_the_same_shape_is_told_apart(
    open_engine, target_folder, tmp_path, engine_name
):
    folder = write_checkpoint(tmp_path / "drafter", tiny.write_model(tmp_path / "other", seed=1))
    with pytest.raises(ModelError, match="another target: the two have different output layers"):
        open_engine(beside(target_folder, folder, engine=engine_name))
    change_tensors(folder, {"selector.weight": torch.ones(64), "lm_head.weight": None})
    with pytest.raises(ModelError, match=r"selector\.weight"):
        beside(target_folder, folder, engine=engine_name)
