import pytest

from edgespec_protocols.draft.retrieval import Retrieval
from edgespec_protocols.draft.tree import MAX_TREE_NODES, DraftTree, below
from edgespec_protocols.errors import ProtocolError
from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.wire.block import Block, BlockNode
from tests.harness import chain

BLOCK = Block(
    0, (BlockNode(0, 10, 0.6), BlockNode(1, 11, 1.0), BlockNode(0, 20, 0.4), BlockNode(2, 12, 0.2))
)


def paths(tree):
    return {tuple(above.token for above in node.path()) for node in tree.root.descendants()}


def grown(*blocks, committed=()):
    tree = DraftTree(vocab_size=2**20)
    for token in committed:
        tree.commit(token)
    for block in blocks:
        tree.merge(block)
    return tree


@pytest.mark.parametrize(("token", "num_bytes"), [(65535, 9), (65536, 11)])
def test_blocks_pack_tightly(token, num_bytes):
    block = Block(7, (BlockNode(0, token, 0.2),))
    assert len(block.pack()) == num_bytes
    assert Block.unpack(block.pack()) == block


@pytest.mark.parametrize(
    "data",
    [b"", b"\0\0\0\0\3", b"\0\0\0\0\2\0\0\0", b"\0\0\0\0\2\1\0\0\0", b"\0\0\0\0\2" + bytes(1024)],
    ids=["empty", "width", "cut", "own parent", "too many"],
)
def test_malformed_blocks_are_protocol_errors(data):
    with pytest.raises(ProtocolError):
        Block.unpack(data)


def test_a_commit_keeps_the_subtree_below_it():
    tree = grown(BLOCK)
    assert [node.token for node in tree.root.follow([10, 11, 99, 12])] == [10, 11]
    assert [node.token for node in tree.root.follow([20])] == [20]
    assert [(node.token, after) for node, after in tree.root.verdicts([10, 99, 12])] == [
        (-1, 10),
        (10, 99),
    ]
    tree.commit(10)
    assert (paths(tree), tree.num_nodes) == ({(11,), (11, 12)}, 2)
    tree.commit(99)
    assert (paths(tree), tree.num_nodes) == (set(), 0)


def test_nodes_are_ranked_by_survival_with_parents_first():
    ranked = [(node.token, round(survival, 3)) for survival, node in grown(BLOCK).by_survival()]
    assert ranked == [(10, 0.6), (11, 0.6), (20, 0.4), (12, 0.12)]


def test_ranking_takes_other_chances_and_a_depth_limit():
    ranked = grown(BLOCK).by_survival(
        lambda node: [0.5 / (len(node.path()) + 1)] * len(node.children), 2
    )
    assert [(node.token, value) for value, node in ranked] == [(10, 0.5), (20, 0.5), (11, 0.125)]


@pytest.mark.parametrize(
    ("committed", "expected"), [([10], {(11,), (11, 12)}), ([10, 11], {(12,)}), ([9, 11], set())]
)
def test_a_late_block_is_matched_against_the_committed_tokens(committed, expected):
    assert paths(grown(BLOCK, committed=committed)) == expected


def test_useless_nodes_are_dropped_and_repeats_merge():
    assert paths(grown(chain(1, [5]), chain(0, [2**20, 5]))) == set()
    assert grown(BLOCK, BLOCK).num_nodes == 4


def test_a_block_carries_the_ancestors_of_its_nodes():
    tree = grown(BLOCK)
    block = tree.to_block(tree.root.follow([10, 11, 12])[1:])
    assert len(block.nodes) == 3
    assert paths(grown(block)) == {(10,), (10, 11), (10, 11, 12)}


def test_a_client_cannot_grow_a_tree_without_bound():
    assert grown(*(chain(0, [token] * 200) for token in range(20))).num_nodes == MAX_TREE_NODES


def test_a_source_s_guesses_replace_its_earlier_ones():
    tree, source = DraftTree(), Retrieval()
    tree.propose(source, tree.root, {1: 0.8})
    tree.propose(source, tree.root, {2: 0.9})
    assert [child.chance for child in tree.root.children.values()] == [0, 0.9]


def test_a_guess_that_breaks_the_grammar_never_enters_the_tree():
    tree = DraftTree()
    tree.allowed = lambda node: TokenMask.pack([True, False, node is tree.root])
    assert tree.propose(Retrieval(), tree.root, {1: 0.5, 2: 0.4})
    assert not tree.propose(Retrieval(), tree.root.children[2], {1: 0.5, 2: 0.4})
    assert paths(tree) == {(2,)}


def test_only_what_hangs_below_a_kept_path_stays_cached():
    tree = grown(BLOCK)
    cached = {node: node.token for node in tree.root.descendants()}
    assert list(below(tree.root.children[10], cached).values()) == [11, 12]


def test_a_run_counts_the_likely_guesses_in_a_row_across_commits():
    tree = DraftTree()
    for chances, expected in [([0.9, 0.6], 2), ([0.8], 3), ([0.9, 0.2, 0.7], 1)]:
        node = tree.root
        for chance in chances:
            node = tree.add(node, 1, chance)
        tree.commit(*[1] * len(chances))
        assert tree.root.run == expected
    tree.commit(5)
    assert tree.root.run == 0


def test_a_device_in_doubt_leaves_room_for_the_verifier_s_own_guesses():
    class Own:
        trust = 0

    tree = DraftTree()
    tree.correct_device = lambda stated: {token: one / 50 for token, one in stated.items()}
    tree.add(tree.root, 1, 1.0)
    tree.propose(Own(), tree.root, {2: 0.4})
    assert [node.chance for node in tree.root.children.values()] == pytest.approx(
        [0.02, 0.39], abs=0.01
    )
