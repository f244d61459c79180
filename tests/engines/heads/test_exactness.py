"""A head changes nothing of what its target computes."""

import numpy as np
import pytest

from edgespec_engines.interface import SequenceInput
from edgespec_protocols.draft.tree import DraftTree
from tests.engines.heads.driving import TOKENS, beside


@pytest.mark.parametrize("dtype", ["f32", "bf16", "q8"])
def test_on_cpu_the_target_s_logits_are_the_same_to_the_bit(open_engine, pair, dtype):
    def run(local_draft):
        engine, tree = open_engine(beside(pair[0], local_draft, dtype)), DraftTree()
        first, second = (tree.add(tree.root, token, 1) for token in (5, 6))
        nodes = [first, second, tree.add(second, 7, 1)]
        prefill = SequenceInput(1, TOKENS[:9], needs_logits=False)
        outputs = engine.forward([prefill, SequenceInput(0, TOKENS, nodes)])
        engine.keep(0, nodes[1:])
        outputs += engine.forward([SequenceInput(0, [8]), SequenceInput(1, TOKENS[9:])])
        assert bool(engine.head_source) == (local_draft != "none")
        return np.vstack([output.logits for output in outputs])

    assert np.array_equal(run(pair[1]), run("none"))
