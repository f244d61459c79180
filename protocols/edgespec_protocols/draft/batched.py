"""Sources that run a network. One pass of it expands leaves of many replies."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Self

from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.source import Demand, Source
from edgespec_protocols.draft.tree import Node


class BatchedSource(Source):
    """One reply's share of a network. The sources that propose together have the same network."""

    is_free = False
    cost: PassCost
    """Of the network's pass, by its rows."""

    @abstractmethod
    def can_expand(self, node: Node) -> bool:
        """Return whether the next pass could guess below a node, which no pass has done yet.

        That pass would also take each node above it for which this holds, the root included.
        """

    def num_rows(self, node: Node) -> int:
        """Return how many rows of a pass a node takes."""
        return 1

    @classmethod
    @abstractmethod
    def expand(cls, nodes: Mapping[Self, Sequence[Node]]) -> None:
        """Run one pass, and propose below each of the nodes. Parents come before children."""

    def propose(self, demand: Demand) -> bool:
        return self.propose_together({self: demand})

    @classmethod
    def propose_together(cls, demands: Mapping[Self, Demand]) -> bool:
        if nodes := cls._choose(demands):
            cls.expand(nodes)
        return bool(nodes)

    @classmethod
    def _choose(cls, demands: Mapping[Self, Demand]) -> dict[Self, list[Node]]:
        """Take the most valuable nodes of all replies, as many as give most value per second."""
        cost, values = next(iter(demands)).cost, dict[tuple[Self, Node], float]()
        for source, demand in demands.items():
            for node, value in demand.value_nodes(source.can_expand, cost).items():
                values[source, node] = value
        taken, total, size = dict[tuple[Self, Node], None](), 0.0, 0
        best_rate, best_count = 0.0, 0
        for source, leaf in sorted(values, key=values.__getitem__, reverse=True):
            line = [source.tree.root, *leaf.path()]
            new = [one for one in line if (source, one) not in taken and source.can_expand(one)]
            num_rows = sum(map(source.num_rows, new))
            if new and size + num_rows <= cost.max_size:
                taken |= dict.fromkeys((source, node) for node in new)
                total += sum(values.get((source, node), 0) for node in new)
                seconds = cost.seconds(size := size + num_rows)
                if total / seconds > best_rate and total >= demands[source].min_value(seconds):
                    best_rate, best_count = total / seconds, len(taken)
            if size == cost.max_size:
                break
        chosen: dict[Self, list[Node]] = {}
        for source, node in list(taken)[:best_count]:
            chosen.setdefault(source, []).append(node)
        return chosen
