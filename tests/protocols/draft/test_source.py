from edgespec_protocols.draft.source import Demand, DraftContext, Source, by_kind
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.sampling.options import Options

END = 0


class Idle(Source):
    def propose(self, demand):
        return False


def begin(**options):
    source = Idle()
    source.begin(DraftContext([1], Options(seed=0, **options), 100, {END}), DraftTree())
    return source, source.tree


def test_by_default_a_source_is_free_and_ready():
    source, _ = begin()
    assert (source.is_free, source.lag, Demand().value_nodes(bool, None)) == (True, 0, {})


def test_likely_nodes_come_best_first_and_include_those_just_proposed():
    (source, tree), walked = begin(), []
    for _, node in source.likely_nodes(min_survival=0.2, max_depth=3):
        walked.append([above.token for above in node.path()])
        tree.propose(source, node, {1: 0.6, 2: 0.3})
    assert walked == [[], [1], [1, 1], [2]]


def test_nothing_is_guessed_below_an_end_token_or_past_the_limit():
    source, tree = begin(max_tokens=3)
    for first in (END, 5):
        tree.add(tree.add(tree.root, first, 0.5), 6, 1)
    assert [node.token for _, node in source.likely_nodes(0, 9)][1:] == [5]


def test_sources_of_one_kind_propose_together_and_each_gets_its_turn():
    class Busy(Source):
        def propose(self, demand):
            asked.append(demand.sequence)
            return True

    asked, sources = [], [Busy(), Idle(), Busy()]
    groups = by_kind({source: Demand(sequence=number) for number, source in enumerate(sources)})
    assert [kind.propose_together(demands) for kind, demands in groups.items()] == [True, False]
    assert asked == [0, 2]


def test_a_source_that_cannot_skip_tokens_is_told_of_them_as_ever():
    class Listening(Source):
        def propose(self, demand):
            return False

        def update(self, old_root, tokens):
            self.heard = old_root, tokens

    source, root = Listening(), DraftTree().root
    source.skip(root, [4, 5])
    assert source.heard == (root, [4, 5])
