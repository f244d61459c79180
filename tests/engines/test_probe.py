"""Families that are in none of our lists."""

import pytest

from edgespec_engines.backends.torch import hooks
from edgespec_engines.loading import prepare
from edgespec_engines.models.config.families import FAMILIES
from edgespec_protocols.errors import ModelError
from tests.engines.families import MIXED_LAYERS, SHARED_EXPERT, YARN, on_torch, write_family
from tests.engines.test_families import assert_trees_score_as_their_paths

WINDOW_PAST_THE_PROBE = MIXED_LAYERS | {"sliding_window": 14}
UNTESTED = {
    "olmo2": {},
    "olmo3": WINDOW_PAST_THE_PROBE
    | {"rope_scaling": YARN | {"rope_theta": 500000.0}},  # in full layers only
    "qwen2_moe": WINDOW_PAST_THE_PROBE | SHARED_EXPERT | {"use_sliding_window": True},
    "bamba": {
        "attn_layer_indices": [1],
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "mamba_d_state": 8,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": True},
}


@pytest.mark.parametrize(
    ("family", "engine"),
    [
        *((one, "torch") for one in UNTESTED),
        *((one, "mlx") for one in ("olmo2", "olmo3", "lfm2_moe")),
    ],
)
def test_an_untested_family_that_passes_the_probe_is_exact(open_engine, tmp_path, family, engine):
    assert family not in FAMILIES[engine]
    reference = write_family(tmp_path, family, **UNTESTED[family])
    open_engine(prepare(str(tmp_path), "bf16", engine=engine))
    engine = open_engine(prepare(str(tmp_path), "f32", engine=engine))
    assert_trees_score_as_their_paths(engine, reference)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("unhooked", ["causal_conv1d_forward", "mamba2_scan_forward"])
def test_a_layer_that_mixes_tokens_behind_our_back_fails_the_probe(
    open_engine, tmp_path, monkeypatch, unhooked, dtype
):
    from transformers.models.bamba import modeling_bamba

    write_family(tmp_path, "bamba", **UNTESTED["bamba"])
    own = getattr(modeling_bamba, unhooked)
    monkeypatch.setattr(
        modeling_bamba, unhooked, own.__wrapped__ if hasattr(own, "is_hooked") else own
    )
    monkeypatch.delitem(hooks.RECURRENCES, unhooked)
    with pytest.raises(ModelError, match=r"cannot run .* exactly.*% off the library's own.*GGUF"):
        open_engine(on_torch(tmp_path, dtype))


def test_on_mlx_such_a_layer_fails_it_too(open_engine, tmp_path, monkeypatch):
    write_family(tmp_path, "lfm2_moe", **UNTESTED["lfm2_moe"])
    model = prepare(str(tmp_path), "bf16", engine="mlx")
    open_engine(model)
    monkeypatch.setattr("edgespec_engines.backends.mlx.recurrences.Conv1d", type(None))
    with pytest.raises(ModelError, match=r"mlx engine cannot run .* exactly"):
        open_engine(model)


def test_attention_that_changes_further_on_limits_the_context(open_engine, tmp_path):
    sizes = {"intermediate_size_mlp": 96, "num_local_experts": 2, "attention_chunk_size": 40}
    reference = write_family(tmp_path, "llama4_text", **sizes)
    engine = open_engine(on_torch(tmp_path))
    assert engine.capacity.context_length == 40
    assert_trees_score_as_their_paths(engine, reference)


def test_mlx_does_not_guess_which_layers_have_a_window(tmp_path):
    write_family(tmp_path, "starcoder2", sliding_window=100)
    with pytest.raises(ModelError, match=r"which layers have what window\. Use the torch engine"):
        prepare(str(tmp_path), engine="mlx")
