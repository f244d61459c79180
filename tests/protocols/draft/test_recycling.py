import numpy as np
import pytest

from edgespec_protocols.draft.recycled_rows import RecycledRows
from edgespec_protocols.draft.recycling import Recycling
from edgespec_protocols.draft.source import Demand, DraftContext
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.draft.tuning import RecyclingTuning
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Sampler
from edgespec_protocols.wire.block import Block, BlockNode

VOCAB_SIZE = 100


def begin(rows, prompt, owner=None, **options):
    source, options = Recycling(rows), Options(**{"seed": 0, "temperature": 0, **options})
    source.begin(DraftContext(prompt, options, VOCAB_SIZE, (), owner=owner), DraftTree())
    return source


def favouring(*tokens):
    """A row of logits in which these stand out, each a little less than the one before."""
    logits = np.zeros(VOCAB_SIZE, np.float32)
    logits[list(tokens)] = 20 - np.arange(len(tokens))
    return logits


def run_pass(source, root_row, node_rows, committed):
    """`node_rows` has the row after each scored node, by the tokens down to it."""
    tree, nodes = source.tree, []
    for path in node_rows:
        nodes.append(tree.add([tree.root, *tree.root.follow(path[:-1])][-1], path[-1], 0.1))
    logits, old_root = np.array([root_row, *node_rows.values()]), tree.root

    def best(count):
        tokens = np.argsort(-logits, kind="stable")[:, :count]
        return tokens, np.take_along_axis(logits, tokens, 1)

    tree.commit(*committed)
    source.update(old_root, committed)
    source.observe(old_root, committed, nodes, best)


def guesses(source, *path, price=0):
    """Return the children that it gives to a node, likeliest first."""
    source.propose(Demand(price))
    node = [source.tree.root, *source.tree.root.follow(path)][len(path)]
    said = node.guesses.get(source, {})
    return sorted(said, key=said.get, reverse=True)


@pytest.fixture
def rows():
    """They have seen 1 followed by 2, and then 3. A rejected 7 would have been followed by 8."""
    rows = RecycledRows()
    scored = {(2,): favouring(3), (7,): favouring(8), (7, 8): favouring(9)}
    run_pass(begin(rows, [1]), favouring(2), scored, [2, 3])
    return rows


def test_a_later_request_is_guessed_from_accepted_and_from_rejected_nodes(rows):
    assert (guesses(source := begin(rows, [50, 1])), guesses(source, 2)) == ([2], [3])
    assert (guesses(source := begin(rows, [50, 7])), guesses(source, 8)) == ([8], [9])
    assert not source.propose(Demand())


def test_no_owner_is_guessed_from_another_s_rows(rows):
    assert guesses(begin(rows, [1], owner="another key")) == []


def test_a_longer_match_outweighs_a_later_one():
    rows = RecycledRows()
    run_pass(begin(rows, [4, 5, 6]), favouring(10), {}, [10])
    run_pass(begin(rows, [9, 9, 6]), favouring(11), {}, [11])
    assert guesses(begin(rows, [4, 5, 6])) == [10, 11]
    assert guesses(begin(rows, [8, 8, 6])) == [11]


def test_after_a_rejection_the_nearest_wrong_guess_and_the_runner_up_say_what_follows():
    source = begin(RecycledRows(), [1])
    run_pass(source, favouring(20, 21), {(30,): favouring(41), (21,): favouring(40)}, [20])
    assert guesses(source) == [40, 21]
    run_pass(source, favouring(60), {}, [60])
    assert 40 not in guesses(source)


def test_it_goes_on_below_another_source_s_nodes_and_leaves_their_siblings_alone(rows):
    source = begin(rows, [1])
    source.tree.add(source.tree.root, 7, 0.95)
    assert (guesses(source), guesses(source, 7)) == ([], [8])


def test_it_guesses_nothing_that_a_pass_would_have_no_place_for(rows):
    assert guesses(begin(rows, [50, 1]), price=0.9) == []


def test_the_device_s_late_drafts_stand_in_where_the_target_has_no_row(rows):
    source = begin(rows, [50])
    source.tree.commit(60, 61)
    nodes = (0, 1, 0.9), (1, 70, 0.8), (2, 72, 0.2), (2, 71, 0.7)
    source.overhear(Block(1, tuple(BlockNode(*node) for node in nodes)))
    assert guesses(begin(rows, [9, 70])) == [71, 72]
    assert guesses(begin(rows, [9, 1])) == [2]
    assert set(guesses(begin(rows, [60, 1]))) == {2, 70}


def test_a_device_can_add_few_rows_in_a_pass_and_none_for_text_that_is_yet_to_come():
    source, nodes = begin(rows := RecycledRows(), [1]), [BlockNode(n, n, 1) for n in range(100)]
    source.overhear(Block(5, tuple(nodes[:9])))
    assert len(rows) == 0
    for shift in range(0, 5000, 100):
        source.overhear(Block(0, tuple(one._replace(token=one.token + shift) for one in nodes)))
    assert 100 < len(rows) <= 3 * RecyclingTuning.MAX_OVERHEARD


def test_under_sampling_the_reply_s_noise_ranks_the_guesses():
    rows, logits = RecycledRows(), np.zeros(VOCAB_SIZE, np.float32)
    logits[10:18] = 20
    run_pass(begin(rows, [1]), logits, {}, [10])
    for seed in range(20):
        source = begin(rows, [1], seed=seed, temperature=0.8)
        assert guesses(source)[0] == Sampler(source.context.options, [1]).pick(logits, [])


def test_the_rows_that_were_written_longest_ago_give_way(monkeypatch):
    monkeypatch.setattr(RecyclingTuning, "MAX_GRAMS", 3)
    rows = RecycledRows()
    for token in (1, 2, 3, 1, 4):
        rows.add(None, (token,), b"row")
    assert [token for token in range(5) if rows.find(None, (token,))] == [1, 3, 4]
    assert len(rows) == 3
