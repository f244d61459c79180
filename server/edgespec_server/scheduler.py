"""Which draft nodes are worth their place in the next pass."""

from itertools import islice

from edgespec_engines.cost import StepCost
from edgespec_protocols.tree import DraftTree, Node


def choose_nodes(tree: DraftTree, cost: StepCost, max_depth: int) -> list[Node]:
    """Return the nodes, parents first, that maximise the tokens expected per second.

    A pass commits one token for sure, and one more for each scored node that the reply runs
    through. So the best nodes for any size are the likeliest, and only the size is left to choose.
    """
    in_reach = (pair for pair in tree.by_survival() if len(pair[1].path()) <= max_depth)
    ranked = list(islice(in_reach, cost.max_size - 1))
    size = cost.best_size([1.0, *(survival for survival, _ in ranked)])
    return [node for _, node in ranked[: size - 1]]
