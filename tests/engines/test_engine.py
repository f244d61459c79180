import random

import numpy as np
import pytest

from edgespec_engines.interface import SequenceInput
from edgespec_engines.loading import prepare
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.errors import ModelError
from tests import tiny


def assert_as_alone(reference, tokens, logits):
    (alone,) = reference.forward([SequenceInput(0, tokens)])
    reference.rewind(0, 0)
    np.testing.assert_allclose(logits, alone.logits[0], atol=2e-4)


def grow(tree, count, rng):
    new = []
    for _ in range(count):
        parent = rng.choice([tree.root, *tree.root.descendants()])
        token = rng.choice([t for t in range(tiny.VOCAB_SIZE) if t not in parent.children])
        new.append(tree.add(parent, token, 1))
    return new


def tokens_of(node):
    return [above.token for above in node.path()]


def test_trees_of_several_sequences_score_as_each_path_alone(open_engine, target_model):
    engine, reference = open_engine(target_model), open_engine(target_model)
    rng = random.Random(0)
    inputs = [
        SequenceInput(sequence, rng.choices(range(200), k=length), grow(DraftTree(), count, rng))
        for sequence, (length, count) in enumerate([(9, 20), (1, 0), (4, 12)])
    ]
    for seq_input, output in zip(inputs, engine.forward(inputs), strict=True):
        for path, row in zip([[], *map(tokens_of, seq_input.nodes)], output.logits, strict=True):
            assert_as_alone(reference, [*seq_input.tokens, *path], row)


@pytest.mark.parametrize("seed", range(5))
def test_the_cache_stays_right_as_a_tree_grows_rolls_and_rewinds(open_engine, target_model, seed):
    engine, reference = open_engine(target_model), open_engine(target_model)
    rng, tree, trunk = random.Random(seed), DraftTree(), [5, 6, 7]
    engine.forward([SequenceInput(0, trunk)])
    for _ in range(120):  # uses far more lanes than exist, so a leak would show
        action = rng.random()
        if len(trunk) > 25 or action < 0.1:
            trunk, tree = trunk[: rng.randint(0, len(trunk))], DraftTree()
            assert engine.rewind(0, len(trunk)) == len(trunk)
            trunk = [*trunk, 9]
            assert_as_alone(reference, trunk, engine.forward([SequenceInput(0, [9])])[0].logits[0])
        elif tree.num_nodes > 25 or (tree.num_nodes and action < 0.4):
            path = rng.choice(tree.root.descendants()).path()
            engine.keep(0, path)
            for node in path:
                tree.commit(node.token)
                trunk.append(node.token)
        else:
            nodes = grow(tree, rng.randint(1, 6), rng)
            for node, row in zip(
                nodes, engine.forward([SequenceInput(0, nodes=nodes)])[0].logits, strict=True
            ):
                assert_as_alone(reference, trunk + tokens_of(node), row)


def test_a_prefill_in_chunks_equals_one_pass(open_engine, target_model):
    engine = open_engine(target_model)
    assert engine.forward([SequenceInput(1, [3, 4, 5], needs_logits=False)])[0].logits.shape == (
        0,
        tiny.VOCAB_SIZE,
    )
    assert_as_alone(engine, [3, 4, 5, 6], engine.forward([SequenceInput(1, [6])])[0].logits[0])


def test_a_full_cache_is_an_error_that_a_rewind_mends(open_engine, target_path):
    engine = open_engine(target_path)

    def overfill():
        for _ in range(50):
            engine.forward([SequenceInput(1, [3] * 64)])

    with pytest.raises(ModelError, match="A pass of tiny failed"):
        overfill()
    engine.rewind(1, 0)
    assert_as_alone(engine, [3, 4], engine.forward([SequenceInput(1, [3, 4])])[0].logits[0])


@pytest.mark.parametrize("keep_bytes", [0, 100, 100_000])
def test_a_damaged_gguf_file_is_named(open_engine, target_path, tmp_path, keep_bytes):
    path = tmp_path / "cut.gguf"
    path.write_bytes(target_path.read_bytes()[:keep_bytes])
    with pytest.raises(ModelError, match=r"Could not load .*cut\.gguf"):
        open_engine(prepare(str(path)))


def test_a_fork_and_its_source_go_their_own_ways(open_engine, target_model):
    engine, reference = open_engine(target_model), open_engine(target_model)
    engine.forward([SequenceInput(0, [3, 4, 5, 6])])
    assert engine.fork(0, 1, 2) == 2
    source, forked = engine.forward([SequenceInput(0, [7]), SequenceInput(1, [8])])
    assert_as_alone(reference, [3, 4, 5, 6, 7], source.logits[0])
    assert_as_alone(reference, [3, 4, 8], forked.logits[0])
    engine.rewind(0, 0)
    assert_as_alone(reference, [3, 4, 8, 9], engine.forward([SequenceInput(1, [9])])[0].logits[0])
