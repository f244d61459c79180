"""Running a head by hand."""

from unittest.mock import patch

from edgespec_engines.heads.head import HeadInput
from edgespec_engines.heads.tuning import HeadTuning
from edgespec_engines.interface import SequenceInput
from edgespec_engines.loading import prepare_target
from edgespec_engines.models.files import no_progress
from edgespec_protocols.draft.tree import DraftTree, Node
from tests.harness import FlatCost, make_timeless_verifier

TOKENS = list(range(40, 60))
TOLERANCE = 2e-4  # for any one value; float32 sums in another order are off by a tenth of that


def beside(target_folder, local_draft, dtype="f32", engine="cpu"):
    return prepare_target(str(target_folder), str(local_draft), dtype, no_progress, engine)


def make_eager_verifier(engine):
    """Its head runs whatever the machine. A tiny target is faster than any head."""
    engine.head.cost = FlatCost(64, seconds=1e-12)
    return make_timeless_verifier(engine, ("model",))


def take_a_detour(engine, stray=1):
    """Leave all of `TOKENS` but the last in sequence 0, and four of `stray` in sequence 1.

    They come from a fork, a rewind and a path out of a tree, in shared passes. `stray` is also the
    token in all the places that must leave no trace.
    """
    engine.forward([SequenceInput(1, [stray] * 3), SequenceInput(2, [*TOKENS[:12], stray, stray])])
    engine.fork(2, 0, 14)
    length = engine.rewind(0, 12)  # which is less if the model has states
    tree = DraftTree()
    nodes = [tree.add(tree.root, stray, 1)]
    for token in TOKENS[17:19]:
        nodes.append(tree.add(nodes[-1] if nodes[1:] else tree.root, token, 1))
    engine.forward([SequenceInput(1, [stray]), SequenceInput(0, TOKENS[length:17], nodes)])
    engine.keep(0, nodes[1:])
    return engine


@patch.object(HeadTuning, "NUM_FETCHED", 2**31)  # all logits, to compare them
def guess_by_levels(engine, trees):
    """Guess below some paths of several sequences, with one pass for each depth.

    `trees` has each sequence's root token and paths. Returns the guesses by sequence and path.
    """
    nodes, states, guesses = {}, {sequence: {} for sequence in trees}, {}
    for sequence, (root, paths) in trees.items():
        for path in sorted(paths, key=len):
            parent = nodes[sequence, path[:-1]] if path else None
            nodes[sequence, path] = Node(path[-1] if path else root, parent=parent)
    for depth in sorted({len(path) for _, path in nodes}):
        keys = [key for key in nodes if len(key[1]) == depth]
        inputs = [
            HeadInput(engine.sequences[sequence], some, states[sequence])
            for sequence in trees
            if (some := [nodes[key] for key in keys if key[0] == sequence])
        ]
        guesses |= zip(keys, engine.head.guess(inputs), strict=True)
    return guesses
