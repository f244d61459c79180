import pytest

from edgespec_protocols.draft.batched import BatchedSource
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.source import Demand
from edgespec_protocols.draft.tree import DraftTree


class Noting(BatchedSource):
    """Has run its root and nothing else, and notes the tokens that a pass takes."""

    def __init__(self, cost, values):
        """`values` are by the tokens down to each node."""
        self.cost, self.taken, self.values = PassCost(cost), [], {}
        self.begin(None, DraftTree())
        for path, value in values.items():
            node = self.tree.root
            for token in path:
                node = self.tree.add(node, ord(token), 0.5)
            self.values[node] = value

    def can_expand(self, node):
        return node.parent is not None

    @classmethod
    def expand(cls, nodes):
        for source, own in nodes.items():
            source.taken = "".join(chr(node.token) for node in own)

    def demand(self, min_value=lambda _: 0):
        return Demand(0, lambda *_: self.values, min_value)


DIP = {1: 1.0, 2: 2.0, 3: 2.0, 4: 2.0, 5: 4.0}


@pytest.mark.parametrize(
    ("cost", "values", "expected"),
    [
        (DIP, {"a": 0.9, "b": 1, **dict.fromkeys("cdef", 0.9)}, "bacd"),
        (DIP, {"a": 1, **dict.fromkeys("bcd", 0.3)}, "a"),
        (DIP, {}, []),
        ({1: 1.0, 4: 1.0}, {"abc": 1, "ab": 0.5, "d": 0.2, "e": 0.1}, "abcd"),
        ({1: 1.0, 2: 1.0}, {"abc": 1, "d": 0.2}, "d"),
    ],
    ids=["beyond a dip", "before it", "nothing", "with the way there", "what fits"],
)
def test_a_pass_takes_the_nodes_that_give_most_value_per_second(cost, values, expected):
    source = Noting(cost, values)
    assert source.propose(source.demand()) == bool(expected)
    assert source.taken == expected


def test_replies_compete_for_the_rows_of_one_pass():
    flat = {1: 1.0, 3: 1.0}
    sources = [
        Noting(flat, one) for one in ({"a": 0.9, "b": 0.5}, {"c": 0.7, "d": 0.1}, {"e": 0.2})
    ]
    assert Noting.propose_together({source: source.demand() for source in sources})
    assert [source.taken for source in sources] == ["ab", "c", []]


def test_a_pass_that_no_reply_alone_is_worth_runs_for_several():
    sources = [Noting({1: 1.0, 3: 1.0}, {"a": 0.4}) for _ in range(3)]
    demands = [(source, source.demand(lambda seconds: seconds)) for source in sources]
    assert not Noting.propose_together(dict(demands[:2]))
    assert Noting.propose_together(dict(demands))
