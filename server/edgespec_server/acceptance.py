"""The acceptance rule."""

from collections.abc import Iterator, Mapping

from edgespec_protocols.sampling import Logits, Sampler
from edgespec_protocols.tree import DraftTree, Node


def walk(
    tree: DraftTree, scored: Mapping[Node, Logits], sampler: Sampler
) -> Iterator[tuple[int, Logits]]:
    """Commit the target's own picks for as long as this pass has scored them, yielding each.

    A draft never proposes a token here. It only decides whether the logits after the target's pick
    are already at hand, so stopping the iteration early leaves a plain reply's prefix.
    """
    while tree.root in scored:
        logits = scored[tree.root]
        token = sampler.pick(logits, tree.committed)
        tree.commit(token)
        yield token, logits
